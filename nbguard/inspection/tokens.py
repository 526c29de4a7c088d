"""Reads collated batches of tokens: what the model attends to, and what it is taught."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from nbguard.evidence.data import IGNORED, TokenRow

MOST_SHOWN = 400


def _matrix(batch: Mapping[str, Any], key: str) -> list[list[int]] | None:
    value = batch.get(key)
    is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point()
    return value.tolist() if is_matrix else None  # type: ignore[union-attr]


def token_rows(batch: object) -> list[TokenRow]:
    if not isinstance(batch, Mapping):
        return []
    ids, labels = _matrix(batch, "input_ids"), _matrix(batch, "labels")
    if ids is None:  # speech or images in, text out
        return [TokenRow([], None, row) for row in labels or ()]
    mask = batch.get("attention_mask")
    masks = mask.tolist() if isinstance(mask, torch.Tensor) and mask.shape == batch["input_ids"].shape else None
    nothing = itertools.repeat(None)
    return [TokenRow(*parts) for parts in zip(ids, masks or nothing, labels or nothing)]


def identical_pairs(batch: object, rows: int) -> tuple[int, int]:
    """For preference data: the pairs in this batch, and those whose two sides are the same tokens."""
    if not isinstance(batch, Mapping):
        return 0, 0
    chosen, rejected = _matrix(batch, "chosen_input_ids"), _matrix(batch, "rejected_input_ids")
    both = _matrix(batch, "input_ids")
    if both is not None and len(both) == 2 * rows and "labels" not in batch:
        chosen, rejected = both[:rows], both[rows:]
    return (rows, sum(map(list.__eq__, chosen, rejected))) if chosen and rejected else (0, 0)


def decoded(row: TokenRow, task: str, tokenizer: Any) -> list[tuple[str, bool]]:
    """The row as runs of text, each trained on or not."""
    aligned = row.labels is not None and task != "seq2seq" and len(row.labels) == len(row.ids)
    trained = [label != IGNORED for label in row.labels or ()] if aligned else [False] * len(row.ids)
    seen = row.mask or [1] * len(row.ids)
    tokens = [(token, marked) for token, marked, attended in zip(row.ids, trained, seen) if attended or marked]
    spans = _spans(tokens, tokenizer)
    if task == "seq2seq":
        spans += [("\n→ ", False), *_spans([(label, True) for label in row.targets], tokenizer)]
    return spans


def _spans(tokens: list[tuple[int, bool]], tokenizer: Any) -> list[tuple[str, bool]]:
    if len(tokens) > MOST_SHOWN:
        half = MOST_SHOWN // 2
        return [*_spans(tokens[:half], tokenizer), (" … ", False), *_spans(tokens[-half:], tokenizer)]
    known = [(token, marked) for token, marked in tokens if 0 <= token < len(tokenizer)]
    spans, before, ids = [], "", []
    for marked, run in itertools.groupby(known, key=lambda pair: pair[1]):
        # Each run is decoded after all that precedes it, which keeps the spaces between runs.
        ids += [token for token, _ in run]
        text = tokenizer.decode(ids)
        spans.append((text[len(before) :], marked))
        before = text
    return spans
