"""What the sweep learned about one data set."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from nbguard.evidence.failures import Batch

IGNORED = -100
LABEL_COLUMNS = ("labels", "label", "label_ids")


@dataclass
class Extreme:
    value: float
    row: int


@dataclass
class Rows:
    """`count` is exact. `numbers` holds the lowest row numbers, up to a bound."""

    count: int = 0
    numbers: list[int] = field(default_factory=list)
    first_met: int | None = None  # the batch of the epoch that first holds one of them


@dataclass
class Column:
    kind: str = "other"  # int, float, bool, text or other
    shortest: Extreme | None = None
    longest: Extreme | None = None
    lowest: Extreme | None = None
    highest: Extreme | None = None
    lengths: Counter[int] = field(default_factory=Counter)
    classes: Counter[float] = field(default_factory=Counter)  # of a column of few distinct single numbers
    flagged: dict[str, Rows] = field(default_factory=dict)  # missing, not finite, out of range, too long, no target
    by_row: Any = None  # an array of each row's number or length, unless the data set is very large


@dataclass
class TokenRow:
    """One row as the model gets it."""

    ids: list[int]
    mask: list[int] | None = None
    labels: list[int] | None = None

    @property
    def attended(self) -> list[int]:
        return self.ids if self.mask is None else [token for token, seen in zip(self.ids, self.mask) if seen]

    @property
    def targets(self) -> list[int]:
        return [label for label in self.labels or () if label != IGNORED]


@dataclass
class Data:
    name: str
    total: int | None = None
    read: int = 0
    batches: int = 0
    collated: int = 0
    is_stream: bool = False
    is_shuffled: bool = True
    read_ahead: bool = False
    is_spent_after_one_pass: bool = False
    repeated_by_workers: bool = False
    targets_in_rows: tuple[int, int] | None = None  # of one batch: as stored, and as collated
    columns: dict[str, Column] = field(default_factory=dict)
    dropped_columns: dict[str, int] = field(default_factory=dict)  # name: distinct values, if they are numbers
    dropped_rows: int = 0
    kinds: dict[str, Rows] = field(default_factory=dict)  # by the keys and shapes that a row has
    shared_with_training: int = 0
    plan: list[Batch] = field(default_factory=list)
    sampled: list[Batch] = field(default_factory=list)
    sample: list[TokenRow] = field(default_factory=list)
    decoded: list[tuple[str, bool]] = field(default_factory=list)  # text, trained on
    pairs: tuple[int, int] = (0, 0)  # preference pairs sampled, and those with two identical sides
    shapes: int = 0  # of its batches
    all_shapes_counted: bool = False
    seconds_per_batch: float = 0.0

    @property
    def label_column(self) -> Column | None:
        return next((self.columns[name] for name in LABEL_COLUMNS if name in self.columns), None)
