"""Running statistics of one column. Both ways of sweeping feed it the same flat arrays, a chunk at a time."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbguard.evidence.data import IGNORED, LABEL_COLUMNS, Column, Extreme, Rows
from nbguard.evidence.setup import Model

MOST_FLAGGED = 10_000
MOST_CLASSES = 1000
MOST_KEPT_BY_ROW = 200_000
KINDS = {"i": "int", "u": "int", "f": "float", "b": "bool"}


@dataclass
class Limits:
    """What the model can take. A row beyond a limit is a suspect: the rehearsal decides."""

    values: dict[str, int] = field(default_factory=dict)  # column: the first value that is too high
    lengths: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model) -> Limits:
        limits = cls()
        writes = model.task in ("causal", "seq2seq", "masked")
        if model.vocabulary:
            limits.values |= dict.fromkeys(
                ("input_ids", "decoder_input_ids", *LABEL_COLUMNS * writes), model.vocabulary
            )
        if model.classes and model.classes > 1:
            limits.values |= dict.fromkeys(LABEL_COLUMNS, model.classes)
        if model.positions:
            limits.lengths |= dict.fromkeys(("input_ids", *LABEL_COLUMNS * (model.task == "seq2seq")), model.positions)
        return limits


@dataclass
class Chunk:
    """Some rows of a column. The values of row `rows[n]` are `values[offsets[n]:offsets[n + 1]]`."""

    rows: Any
    lengths: Any = None  # None where each row is a single number
    values: Any = None
    offsets: Any = None
    is_text: bool = False

    def rows_at(self, positions: Any) -> Any:
        return self.rows[positions if self.offsets is None else np.searchsorted(self.offsets, positions, "right") - 1]


class Overlap:
    """Counts the evaluation rows that training also holds. A cheap signature spares most rows the exact look."""

    def __init__(self) -> None:
        self._signatures: list[Any] = []
        self._evaluation: dict[str, Counter[int]] = {}
        self._training: Counter[int] = Counter()

    @staticmethod
    def _signature(chunk: Chunk) -> tuple[Any, Any]:
        filled = np.flatnonzero(np.diff(chunk.offsets))
        starts, lengths = chunk.offsets[filled], np.diff(chunk.offsets)[filled]
        signature = np.add.reduceat(chunk.values, starts, dtype=np.int32).astype(np.int64)
        for part in (lengths, chunk.values[starts + lengths // 4], chunk.values[starts + lengths // 2]):
            signature = signature * 1_000_003 + part
        return filled, signature

    @staticmethod
    def _exact(chunk: Chunk, positions: Any) -> list[int]:
        spans = zip(chunk.offsets[positions].tolist(), chunk.offsets[positions + 1].tolist())
        return [hash(chunk.values[start:end].astype(np.int64).tobytes()) for start, end in spans]

    def add(self, dataset: str, chunk: Chunk, is_training: bool) -> None:
        if is_training and not self._signatures:
            return
        positions, signature = self._signature(chunk)
        if not is_training:
            self._signatures.append(signature)
            self._evaluation.setdefault(dataset, Counter()).update(self._exact(chunk, positions))
        elif self._training.total() < MOST_KEPT_BY_ROW:
            if len(self._signatures) > 1 or not self._training:
                self._signatures = [np.unique(np.concatenate(self._signatures))]
            known = self._signatures[0]
            hits = known[np.searchsorted(known, signature).clip(max=len(known) - 1)] == signature
            self._training.update(self._exact(chunk, positions[hits]))

    def shared(self, dataset: str) -> int:
        """A row that training itself holds many times is a common input, not a leak."""
        rows = self._evaluation.get(dataset, Counter())
        return sum(number for row, number in rows.items() if 0 < self._training[row] <= 3)


def add_rows(rows: Rows, numbers: Any) -> None:
    if len(numbers):
        rows.count += len(numbers)
        if len(rows.numbers) < MOST_FLAGGED or np.min(numbers) < rows.numbers[-1]:
            rows.numbers = sorted([*rows.numbers, *np.sort(numbers)[:MOST_FLAGGED].tolist()])[:MOST_FLAGGED]


def _further(known: Extreme | None, value: Any, row: Any, direction: int) -> Extreme:
    return Extreme(value.item(), int(row)) if known is None or direction * (value.item() - known.value) > 0 else known


class Tally:
    def __init__(self, name: str, total: int, limits: Limits) -> None:
        self.column = Column(by_row=np.full(total, np.nan) if total <= MOST_KEPT_BY_ROW else None)
        self._is_label = name in LABEL_COLUMNS
        self._too_high, self._too_long = limits.values.get(name), limits.lengths.get(name)
        self._has_classes = True

    def flag(self, reason: str, rows: Any) -> None:
        if len(rows):
            add_rows(self.column.flagged.setdefault(reason, Rows()), np.unique(rows))

    def add(self, chunk: Chunk) -> None:
        if not len(chunk.rows):
            return
        column = self.column
        has_values = chunk.values is not None and len(chunk.values) > 0
        if chunk.is_text or (has_values and column.kind != "float"):
            column.kind = "text" if chunk.is_text else KINDS[chunk.values.dtype.kind]
        if chunk.lengths is not None:
            self._add_lengths(chunk)
        elif has_values:
            self._add_single_numbers(chunk)
        if has_values:
            self._add_values(chunk)

    def _add_lengths(self, chunk: Chunk) -> None:
        column, lengths = self.column, chunk.lengths
        column.shortest = _further(column.shortest, lengths.min(), chunk.rows[lengths.argmin()], -1)
        column.longest = _further(column.longest, lengths.max(), chunk.rows[lengths.argmax()], 1)
        column.lengths.update(dict(zip(*(part.tolist() for part in np.unique(lengths, return_counts=True)))))
        if self._too_long is not None:
            self.flag("too long", chunk.rows[lengths > self._too_long])
        if column.by_row is not None:
            column.by_row[chunk.rows] = lengths

    def _add_single_numbers(self, chunk: Chunk) -> None:
        column = self.column
        if column.by_row is not None:
            column.by_row[chunk.rows] = chunk.values
        if self._has_classes:
            distinct = np.unique(chunk.values[np.isfinite(chunk.values)], return_counts=True)
            column.classes.update(dict(zip(*(part[: MOST_CLASSES + 1].tolist() for part in distinct))))
            if len(column.classes) > MOST_CLASSES:
                self._has_classes = False
                column.classes.clear()

    def _add_values(self, chunk: Chunk) -> None:
        column, values = self.column, chunk.values
        low, high = values.min(), values.max()
        counted = None
        if not (np.isfinite(low) and np.isfinite(high)):
            counted = np.isfinite(values)
            self.flag("not finite", chunk.rows_at(np.flatnonzero(~counted)))
        elif self._is_label and values.dtype.kind == "i" and low <= IGNORED:
            counted = values != IGNORED
            self.flag("no target", self._rows_without(counted, chunk))
        if counted is not None:
            if not counted.any():
                return
            values = np.where(counted, values, values[counted.argmax()])
            low, high = values.min(), values.max()
        for name, value, direction in (("lowest", low, -1), ("highest", high, 1)):
            known = getattr(column, name)
            if known is None or direction * (float(value) - known.value) > 0:
                setattr(column, name, Extreme(value.item(), int(chunk.rows_at((chunk.values == value).argmax()))))
        if self._too_high is not None and values.dtype.kind in "iu" and (low < 0 or int(high) >= self._too_high):
            outside = (values < 0) | (values.astype(np.int64) >= self._too_high)
            self.flag("out of range", chunk.rows_at(np.flatnonzero(outside if counted is None else outside & counted)))

    @staticmethod
    def _rows_without(counted: Any, chunk: Chunk) -> Any:
        if chunk.offsets is None:
            return chunk.rows[~counted]
        filled = np.flatnonzero(np.diff(chunk.offsets))
        return chunk.rows[filled[~np.logical_or.reduceat(counted, chunk.offsets[filled])]]
