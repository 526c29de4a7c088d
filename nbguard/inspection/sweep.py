"""Reads every row once, or an even sample of them where time runs out."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nbguard import compat, sources
from nbguard.evidence import TRAIN
from nbguard.evidence.data import Data, Rows
from nbguard.evidence.failures import Batch, Failure
from nbguard.inspection import chunks, failures
from nbguard.inspection.columns import Limits, Overlap, Tally, add_rows
from nbguard.inspection.source import Source

MOST_KINDS = 32
HOPELESS = 8  # batches that fail, out of as many, before the rest is taken to fail too
ROWS_PER_CHUNK = 256


class Sweep:
    def __init__(
        self,
        source: Source,
        data: Data,
        limits: Limits,
        overlap: Overlap,
        on_progress: Callable[[Data], None] = lambda data: None,
    ) -> None:
        self._source, self._data, self._limits, self._overlap = source, data, limits, overlap
        self._on_progress = on_progress
        self._tallies: dict[str, Tally] = {}
        self.failures: list[Failure] = []

    def run(self, seconds: float) -> None:
        source, started = self._source, time.monotonic()
        if (arrow := compat.arrow_parts(source.dataset)) is None:
            self.by_rows(started + seconds)
        else:
            self.by_columns(*arrow, started + seconds)
            # A library's collator fails on what the columns show. The user's own may fail on anything.
            if sources.is_user_callable(source.collator):
                self.by_rows(time.monotonic() + seconds / 5, measuring=False)
        for rows in [*self._data.kinds.values(), *(r for c in self._data.columns.values() for r in c.flagged.values())]:
            rows.first_met = source.first_met(rows.numbers)

    def by_columns(self, table: Any, selected: Any, deadline: float) -> None:
        for count, pieces in chunks.arrow_pieces(table, selected):
            self._add(count, pieces)
            if time.monotonic() > deadline:
                break

    def by_rows(self, deadline: float, measuring: bool = True) -> None:
        source = self._source
        unread = np.ones(len(source.batch_of), bool)
        pending: dict[int, Any] = {}

        def keep(numbers: list[int], rows: list[Any]) -> None:
            pending.update((number, row) for number, row in zip(numbers, rows) if measuring and unread[number])
            unread[numbers] = False
            # Images are let go at once. Small rows are measured many at a time, which is faster.
            if len(pending) >= (ROWS_PER_CHUNK if self._has_small_rows() else 1):
                self._add_rows(pending)

        for tried, number in enumerate(chunks.evenly(len(source.batches)), 1):
            keep(*self._read_batch(number))
            if time.monotonic() > deadline or tried == len(source.bad_batches) >= HOPELESS:
                break
        else:
            left_out = np.flatnonzero(unread[: len(source.dataset)]).tolist() if measuring else []
            for row in left_out:
                keep(*self._fetch_each([row], None))
                if time.monotonic() > deadline:
                    break
        self._add_rows(pending)

    def _has_small_rows(self) -> bool:
        columns = self._data.columns.values()
        return bool(columns) and all(column.longest is None or column.longest.value < 8192 for column in columns)

    def collate(self, number: int) -> Any:
        """One real batch, or None if it fails."""
        self._read_batch(number)
        return self._collated

    def _read_batch(self, number: int) -> tuple[list[int], list[Any]]:
        source, self._collated = self._source, None
        numbers = source.batches[number]
        try:
            rows = source.fetch(numbers)
        except Exception as error:
            readable = self._fetch_each(numbers, number)
            if len(readable[0]) == len(numbers):
                self._record(error, "reading a batch", number, [])
            return readable
        try:
            self._collated = source.collate(rows)
            self._data.collated += 1
        except Exception as error:
            self._record(error, "the collator", number, [], rows)
        return numbers, rows

    def _fetch_each(self, numbers: list[int], batch: int | None) -> tuple[list[int], list[Any]]:
        readable = {}
        for number in numbers:
            try:
                [readable[number]] = self._source.fetch([number])
            except Exception as error:
                self._record(error, "reading a row", batch, [number])
        return list(readable), list(readable.values())

    def _record(self, error: Exception, where: str, number: int | None, rows: list[int], fetched: Any = ()) -> None:
        if failures.is_own_bug(error):
            raise error
        source = self._source
        if number is not None:
            source.bad_batches.add(number)
        if (number is None or number >= source.reachable) and source.reachable < len(source.batches):
            return  # the run ends before it gets there
        failure = next((f for f in self.failures if (f.kind, f.where) == (type(error).__name__, where)), None)
        if failure is None:
            self.failures.append(failure := failures.capture(error, "data", where))
            failure.facts |= {"dataset": self._data.name, "batches": 0}
            failure.possible = "a later epoch draws a row that the first one leaves out" * (number is None)
        failure.rows = sorted({*failure.rows, *rows})
        failure.facts["batches"] = len(source.bad_batches)
        if number is not None and (failure.batch is None or number < failure.batch.number):
            failure.batch, failure.possible = Batch(self._data.name, number, source.batches[number]), ""
            failure.facts["rows"] = [{k: failures.describe(v, 0) for k, v in chunks.fields(row)} for row in fetched]

    def _add_rows(self, pending: dict[int, Any]) -> None:
        pieces, kinds = chunks.row_pieces(list(pending), list(pending.values()))
        for kind in dict.fromkeys(kinds):
            if kind in self._data.kinds or len(self._data.kinds) < MOST_KINDS:
                rows = [number for number, own in zip(pending, kinds) if own == kind]
                add_rows(self._data.kinds.setdefault(kind, Rows()), rows)
        self._add(len(pending), pieces)
        pending.clear()

    def _add(self, count: int, pieces: list[chunks.Piece]) -> None:
        data = self._data
        for name, chunk, missing in pieces:
            if name not in self._tallies:
                self._tallies[name] = Tally(name, len(self._source.batch_of), self._limits)
                data.columns[name] = self._tallies[name].column
            self._tallies[name].add(chunk)
            self._tallies[name].flag("missing", missing)
            if name == "input_ids" and chunk.offsets is not None and data.columns[name].kind == "int":
                if chunk.values is not None and len(chunk.values):
                    self._overlap.add(data.name, chunk, is_training=data.name == TRAIN)
        data.read += count
        self._on_progress(data)
