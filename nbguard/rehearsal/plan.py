"""Chooses the worst of the real run's batches, and deals them to the real data loader."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from nbguard.evidence.data import LABEL_COLUMNS, Data, Extreme
from nbguard.evidence.failures import Batch
from nbguard.inspection.source import Source
from nbguard.isolation.streams import fresh
from nbguard.patching import passing_on

SUSPECTS = ("too long", "out of range", "not finite", "missing", "no target")


def _is_attained(name: str, extreme: Extreme, plan: list[Batch]) -> bool:
    values = (batch.values.get("labels" if name in LABEL_COLUMNS else name) for batch in plan)
    return any(v and v.low is not None and v.high is not None and v.low <= extreme.value <= v.high for v in values)


def candidates(source: Source, data: Data) -> Iterator[tuple[int | None, str]]:
    """Batch numbers with the reason for each, the most telling first. It reads `data.plan` as that grows."""
    columns = sorted(data.columns.items(), key=lambda pair: -(pair[1].longest.value if pair[1].longest else 0))
    varied = [(name, c) for name, c in columns if c.longest and c.shortest and c.longest.value > c.shortest.value]
    # Columns of the same lengths, such as ids and their mask, have the same longest row.
    varied = [pair for n, pair in enumerate(varied) if all(pair[1].lengths != other.lengths for _, other in varied[:n])]
    good = (number for number in range(source.reachable) if number not in source.bad_batches)
    yield next(good, None), "the first batch"
    for reason in SUSPECTS:
        for name, column in columns:
            if reason in column.flagged:
                yield column.flagged[reason].first_met, f"a row whose `{name}` is {reason.replace('no target', '-100')}"
    last = len(source.batches) - 1
    if source.is_complete and 0 < last < source.reachable and len(source.batches[last]) < len(source.batches[0]):
        yield last, "the last batch of the epoch"
    for name, column in varied:
        yield source.first_met([column.longest.row]), f"the longest `{name}`"  # type: ignore[union-attr]
    for kind, rows in sorted(data.kinds.items(), key=lambda pair: pair[1].count)[:-1]:
        yield rows.first_met, f"a row with {kind}"
    for name, column in columns:
        for word, extreme in (("highest", column.highest), ("lowest", column.lowest)):
            if extreme and not _is_attained(name, extreme, data.plan) and not name.endswith("input_ids"):
                is_sequence_label = name in LABEL_COLUMNS and extreme.value > 1000  # token ids have a known limit
                if not is_sequence_label and (column.kind != "float" or column.longest is None):
                    yield source.first_met([extreme.row]), f"the {word} `{name}`"
    for name, column in varied[:1]:
        yield source.first_met([column.shortest.row]), f"the shortest `{name}`"  # type: ignore[union-attr]


def with_typical(data: Data, most: int, is_xla: bool) -> list[Batch]:
    """Adds an average batch, to time. On XLA it adds more of one shape, which shows what else makes it recompile."""
    planned = {batch.number for batch in data.plan}
    others = [batch for batch in data.sampled if batch.number not in planned]
    if not data.plan or not others:
        return list(data.plan)
    if is_xla:
        return [*data.plan, *(batch for batch in others if batch.size == data.plan[0].size)][:most]
    average = sum(batch.size for batch in data.sampled) / len(data.sampled)
    if any(abs(batch.size - average) < 0.1 * average for batch in data.plan[1:]):
        return list(data.plan)
    return [*data.plan, min(others, key=lambda batch: abs(batch.size - average))][:most]


class Dealer:
    """Knows which planned batch the loop is at, across epochs and whatever the loader has fetched ahead."""

    def __init__(self, plan: list[Batch], length: int | None, repeats: bool) -> None:
        self.plan, self.length, self.repeats = plan, length, repeats
        self.used = 0

    def take(self) -> Batch:
        self.used += 1
        return self.plan[(self.used - 1) % len(self.plan)]

    def upcoming(self) -> Iterator[Batch]:
        start = self.used % len(self.plan) if self.repeats else 0
        if not self.repeats:
            self.used = 0
            return iter(self.plan)
        return itertools.islice(itertools.cycle(self.plan), start, None if self.length is None else start + self.length)


class PlannedSampler:
    def __init__(self, dealer: Dealer, real: Any) -> None:
        self.dealer, self._real = dealer, real

    def __iter__(self) -> Iterator[list[int]]:
        return (batch.rows for batch in self.dealer.upcoming())

    def __len__(self) -> int:
        return len(self._real) if self.dealer.length is None else self.dealer.length

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_real"), name)


class PlannedStream(torch.utils.data.IterableDataset):
    def __init__(self, dealer: Dealer, rows: list[Any], batch_size: int) -> None:
        self.dealer, self._rows, self._batch_size = dealer, rows, batch_size

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        share = itertools.islice(
            self.dealer.upcoming(), worker.id if worker else 0, None, worker and worker.num_workers
        )
        for batch in share:
            yield from (self._rows[row] for row in batch.rows)
            if len(batch.rows) < self._batch_size:
                return  # more rows would fill it up


class SizedPlannedStream(PlannedStream):
    def __len__(self) -> int:
        return (self.dealer.length or 0) * self._batch_size


class OnCopies:
    """A collator that may change its rows without the real run seeing it."""

    def __init__(self, collator: Callable[[list[Any]], Any]) -> None:
        self._collator = collator

    def __call__(self, rows: list[Any]) -> Any:
        return passing_on(self._collator, fresh(rows))


def deal(loader: Any, source: Source | None, dealer: Dealer) -> None:
    """Workers, pinning and device placement stay the loader's own. A DataLoader refuses plain assignment."""
    if isinstance(loader.dataset, torch.utils.data.IterableDataset) and source is not None:
        stream = SizedPlannedStream if hasattr(loader.dataset, "__len__") else PlannedStream
        vars(loader)["dataset"] = stream(dealer, source.dataset, loader.batch_size)
    else:
        vars(loader)["batch_sampler"] = PlannedSampler(dealer, loader.batch_sampler)
    vars(loader)["collate_fn"] = OnCopies(loader.collate_fn)


def dealer_of(loader: Any) -> Dealer | None:
    holders = (getattr(loader, "batch_sampler", None), getattr(loader, "dataset", None))
    return next((holder.dealer for holder in holders if isinstance(holder, PlannedSampler | PlannedStream)), None)
