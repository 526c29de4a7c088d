"""A data loader taken apart: the rows, the collator, and the batches in the order of the real first epoch."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from nbguard.evidence.data import Data
from nbguard.inspection.chunks import fields
from nbguard.isolation import graph
from nbguard.isolation.streams import AHEAD, fresh
from nbguard.patching import passing_on

MOST_STREAMED_BYTES = 128 * 2**20
MOST_BATCHES_WITHOUT_LENGTH = 100_000


@dataclass
class Source:
    dataset: Any
    collator: Callable[[list[Any]], Any]
    batches: list[list[int]]
    reachable: int  # how many of the batches the run gets to
    is_complete: bool = True
    bad_batches: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        rows = np.fromiter(itertools.chain.from_iterable(self.batches), np.int64)
        numbers = np.repeat(np.arange(len(self.batches)), list(map(len, self.batches)))
        self.batch_of = np.full(max(len(self.dataset), rows.max(initial=-1) + 1), -1)
        self.batch_of[rows[::-1]] = numbers[::-1]

    def fetch(self, rows: list[int]) -> list[Any]:
        if getattr(self.dataset, "__getitems__", None):
            return list(passing_on(self.dataset.__getitems__, rows))
        return [passing_on(self.dataset.__getitem__, row) for row in rows]

    def collate(self, rows: list[Any]) -> Any:
        return passing_on(self.collator, fresh(rows))

    def first_met(self, rows: list[int]) -> int | None:
        numbers = self.batch_of[rows]
        numbers = numbers[(numbers >= 0) & (numbers < self.reachable)]
        return int(numbers.min()) if len(numbers) else None


def enough_rows(most: int, seconds: float) -> Callable[[list[Any]], bool]:
    """Bounds the reading of a stream by rows, time and memory."""
    deadline = time.monotonic() + seconds

    def enough(rows: list[Any]) -> bool:
        if not rows:
            return False
        sizes = (
            getattr(v, "nbytes", 0) or 8 * len(v) * isinstance(v, list | str) for _, v in fields(rows[0]) if _sized(v)
        )
        too_large = len(rows) * sum(sizes) > MOST_STREAMED_BYTES
        return len(rows) >= most or too_large or (time.monotonic() > deadline and len(rows) >= 64)

    return enough


def _sized(value: Any) -> bool:
    return isinstance(value, list | str | np.ndarray | torch.Tensor)


def of_indexed(loader: Any, data: Data, most_batches: int | None) -> Source:
    sampler = loader.batch_sampler
    length = len(sampler) if hasattr(sampler, "__len__") else MOST_BATCHES_WITHOUT_LENGTH
    batches = passing_on(list, itertools.islice(passing_on(iter, sampler), length))
    data.total = len(loader.dataset)
    first = list(itertools.chain.from_iterable(batches[:64]))
    data.is_shuffled = first != sorted(first)
    return Source(loader.dataset, loader.collate_fn, batches, min(most_batches or len(batches), len(batches)))


def read_stream(stream: Any, data: Data, enough: Callable[[list[Any]], bool], rows: list[Any]) -> None:
    """Fills `rows`, which stay useful should the stream raise."""
    data.is_stream, data.is_shuffled = True, False
    iterator, end = passing_on(iter, stream), object()
    while not enough(rows):
        if (row := passing_on(next, iterator, end)) is end:
            break
        rows.append(fresh(row))
    else:
        return
    if (ahead := (graph.attributes(stream) or {}).get(AHEAD)) is None:
        data.total, data.is_spent_after_one_pass = len(rows), passing_on(next, passing_on(iter, stream), end) is end
    elif ahead.passes[0].error is not None:
        data.total, data.is_spent_after_one_pass = len(rows), not ahead.passes[1].kept


def of_stream(loader: Any, data: Data, rows: list[Any], most_batches: int | None) -> Source:
    size = loader.batch_size
    batches = [list(range(start, min(start + size, len(rows)))) for start in range(0, len(rows), size)]
    if batches and len(batches[-1]) < size and (data.total is None or loader.drop_last):
        batches.pop()
    reachable = min(most_batches or len(batches), len(batches))
    return Source(rows, loader.collate_fn, batches, reachable, is_complete=data.total is not None)
