"""What can be read only once is kept as it is read, and handed to the real run again, in order."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import queue
import socket
from collections.abc import Callable, Iterator, MutableMapping
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch

from nbguard import sources
from nbguard.isolation import graph

AHEAD = "_nbguard_ahead"


def fresh(row: Any) -> Any:
    """A copy for a collator, which may change the rows that it is given."""
    if isinstance(row, torch.Tensor):
        return row.clone()
    if isinstance(row, np.ndarray):
        return row.copy()
    if isinstance(row, MutableMapping):
        copied = copy.copy(row)
        for key, value in row.items():
            copied[key] = fresh(value)
        return copied
    if type(row) in (list, tuple):
        return type(row)(row if row and type(row[0]) in graph.ATOMS else map(fresh, row))
    return row


class Replay:
    """An iterator that can be wound back for as long as it is recording."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.kept: list[Any] = []
        self.position = 0
        self.recording = True
        self.error: Exception | None = None

    def __iter__(self) -> Replay:
        return self

    def __next__(self) -> Any:
        if self.position == len(self.kept):
            if self.error is not None:
                raise self.error
            if not self.recording:
                self.kept, self.position = [], 0
                return next(self.source)
            try:
                self.kept.append(next(self.source))
            except Exception as error:  # the end, too
                self.error = error
                raise
        self.position += 1
        return self.kept[self.position - 1]


def _is_plain_iterator(value: object) -> bool:
    kind = type(value)
    plain = kind.__module__ in ("builtins", "itertools", "torch.utils.data.dataloader")
    return kind is Replay or (plain and hasattr(kind, "__next__"))


def _holders(thing: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    """The iterators that the user's own objects and functions hold, each with a way to replace it."""
    table: dict[str, Any] = {}
    names: Any = ()
    if type(thing) is FunctionType and sources.is_user_function(thing):
        table, names = thing.__globals__, sources.global_names(thing.__code__)
        cell: CellType
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):
                if _is_plain_iterator(cell.cell_contents):
                    yield cell.cell_contents, functools.partial(setattr, cell, "cell_contents")
    elif not issubclass(type(thing), type) and sources.is_user_class(type(thing)):
        table = names = graph.attributes(thing) or {}
    for name in [name for name in names if _is_plain_iterator(table.get(name)) and name != AHEAD]:
        yield table[name], functools.partial(table.__setitem__, name)


@contextlib.contextmanager
def rewinding_iterators(objects: list[Any]) -> Iterator[None]:
    replays: dict[int, tuple[Replay, int]] = {}
    placed = []
    for iterator, put in [holder for thing in objects for holder in _holders(thing)]:
        replay = iterator if type(iterator) is Replay else Replay(iterator)
        replay, _ = replays.setdefault(id(iterator), (replay, replay.position))
        replay.recording = True
        put(replay)
        placed.append((replay, put))
    try:
        yield
    finally:
        for replay, position in replays.values():
            replay.position, replay.recording = position, False
        for replay, put in placed:
            if not replay.kept and replay.error is None:
                put(replay.source)


def reads_once(stream: object) -> bool:
    """Whether the stream draws on something that cannot be wound back, such as a generator or a cursor."""
    if AHEAD in (graph.attributes(stream) or {}):
        return True
    once = (queue.Queue, queue.SimpleQueue, socket.socket, io.IOBase)
    kinds = {type(thing) for thing in graph.reachable(stream)}
    return any(hasattr(kind, "__next__") or issubclass(kind, once) for kind in kinds)


class ReadAhead:
    """The passes over a one-shot stream that were begun early. The stream keeps its identity and its attributes."""

    def __init__(self, stream: Any) -> None:
        self._stream, self._class = stream, type(stream)
        self.passes: list[Replay] = []
        self.rehearsing = False
        members = {"__iter__": lambda _: self._next_pass(), "__module__": self._class.__module__}
        stream.__class__ = type(self._class.__name__, (self._class,), members)
        vars(stream)[AHEAD] = self

    @classmethod
    def of(cls, stream: Any) -> ReadAhead:
        return vars(stream).get(AHEAD) or cls(stream)

    def read(self, number: int, enough: Callable[[list[Any]], bool]) -> Replay:
        """Pass `number`, read until it ends, fails or is `enough`."""
        if number == len(self.passes):
            self.passes.append(Replay(self._rows()))
        replay = self.passes[number]
        with contextlib.suppress(Exception):  # kept in `replay.error`, for the report and the real run
            while not enough(replay.kept):
                next(replay)
        replay.position = 0
        return replay

    def _rows(self) -> Iterator[Any]:
        # Not `yield from`, which would call the replaced `__iter__` of a stream that is its own iterator.
        rows = self._class.__iter__(self._stream)
        while True:
            try:
                yield next(rows)
            except StopIteration:
                return

    def _kept_rows(self) -> Iterator[Any]:
        first = self.passes[0]
        yield from map(fresh, first.kept)
        if first.error is not None and not isinstance(first.error, StopIteration):
            raise first.error

    def _next_pass(self) -> Iterator[Any]:
        if self.rehearsing:
            return self._kept_rows()
        replay = self.passes.pop(0)
        replay.recording = False
        if not self.passes:
            self._stream.__class__ = self._class
            del vars(self._stream)[AHEAD]
        return replay
