"""Sentences that many rules need."""

from __future__ import annotations

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import Rows
from nbguard.evidence.failures import Batch, Failure
from nbguard.report.words import listing


def row_numbers(numbers: list[int], total: int | None = None) -> str:
    return f"row{'s' * ((total or len(numbers)) != 1)} {listing(numbers[:5], 5, total or len(numbers))}"


def rows_of(rows: Rows, dataset: str) -> str:
    return f"{row_numbers(rows.numbers, rows.count)} of `{dataset}`"


def step_of(evidence: Evidence, dataset: str, batch_number: int | None) -> int | None:
    """The optimizer step at which the real run gets to this batch."""
    if evidence.run is None or batch_number is None:
        return None
    return batch_number // evidence.run.accumulation + 1 if dataset == TRAIN else evidence.run.first_evaluation


def when_met(evidence: Evidence, dataset: str, batch_number: int | None) -> str:
    step = step_of(evidence, dataset, batch_number)
    if step is None or evidence.run is None:
        return ""
    occasion = "" if dataset == TRAIN else "in its first evaluation, "
    return f" The run gets there {occasion}at step {step:,} of {evidence.run.total:,}."


def shapes(batch: Batch | None) -> str:
    if batch is None:
        return ""
    held = ", ".join(f"`{name}` {value}" for name, value in batch.values.items())
    return f" The batch is {row_numbers(batch.rows)} of `{batch.dataset}`" + (f", with {held}." if held else ".")


def dataset_of(failure: Failure) -> str:
    return failure.batch.dataset if failure.batch else str(failure.facts.get("dataset", TRAIN))


def tokenizer_name(evidence: Evidence) -> str:
    return evidence.tokenizer.variable if evidence.tokenizer else "tokenizer"
