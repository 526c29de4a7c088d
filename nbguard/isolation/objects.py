"""Records Python objects and puts them back in place, so that every reference to them stays good."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from nbguard import compat, sources
from nbguard.isolation import graph

ABSENT = object()
LARGEST_ARRAY = 16 * 2**20  # a larger one is made read-only instead of being copied
ALL_ARRAYS = 256 * 2**20


def _identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Record:
    """One piece of state: how to read it, compare it and write it back."""

    __slots__ = ("owner", "read", "write", "same", "saved")

    def __init__(
        self,
        owner: object,
        read: Callable[[], Any],
        write: Callable[[Any], object],
        same: Callable[[Any, Any], bool] = _identical,
    ) -> None:
        self.owner, self.read, self.write, self.same = owner, read, write, same
        self.saved = read()

    def changed(self) -> bool:
        return not self.same(self.saved, self.read())


def _read_dict(mapping: dict[Any, Any]) -> list[Any]:
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    return [*base.keys(mapping), *base.values(mapping)]


def _write_dict(mapping: dict[Any, Any], saved: list[Any]) -> None:
    # Through the base class, since subclasses give `update` other meanings.
    base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
    base.clear(mapping)
    for key, value in zip(saved, saved[len(saved) // 2 :]):
        base.__setitem__(mapping, key, value)


def _write_collection(collection: Any, saved: list[Any]) -> None:
    collection.clear()
    (collection.update if isinstance(collection, set) else collection.extend)(saved)


def _bindings(owner: object, names: Callable[[], Iterable[str]], table: Any, target: Any = None) -> Record:
    """Some names of a namespace. `target` is set through its attributes, where `table` is a read-only view."""

    def write(saved: dict[str, Any]) -> None:
        for name in {*saved, *names()}:
            value = saved.get(name, ABSENT)
            if table.get(name, ABSENT) is value:
                continue
            if value is ABSENT:
                table.pop(name) if target is None else delattr(target, name)
            else:
                table.__setitem__(name, value) if target is None else setattr(target, name, value)

    def same(saved: dict[str, Any], now: dict[str, Any]) -> bool:
        return saved.keys() == now.keys() and all(now[name] is value for name, value in saved.items())

    return Record(owner, lambda: {name: table[name] for name in names() if name in table}, write, same)


def _attribute(owner: object, name: str, same: Callable[[Any, Any], bool] = operator.is_) -> Record:
    def read() -> Any:
        try:
            return object.__getattribute__(owner, name)
        except (AttributeError, ValueError):
            return ABSENT

    def write(saved: Any) -> None:
        object.__delattr__(owner, name) if saved is ABSENT else object.__setattr__(owner, name, saved)

    return Record(owner, read, write, same)


def _same_repr(first: object, second: object) -> bool:
    with np.printoptions(threshold=10_000):
        return repr(first) == repr(second)


def _data_rows(rows: list[Any]) -> Record:
    def write(saved: list[Any]) -> None:
        for row, items in saved:
            _write_dict(row, items)

    def same(saved: list[Any], _: object) -> bool:
        return all(_identical(items, _read_dict(row)) for row, items in saved)

    record = Record(rows, list, write, same)
    record.saved = [(row, _read_dict(row)) for row in rows if type(row) is dict]
    return record


def _open_file(file: Any) -> Record:
    def read() -> tuple[int, int]:
        if not file.writable():
            return file.tell(), -1
        file.flush()
        return file.tell(), len(file.getvalue()) if hasattr(file, "getvalue") else os.fstat(file.fileno()).st_size

    def write(saved: tuple[int, int]) -> None:
        if file.writable():
            file.truncate(saved[1])
        file.seek(saved[0])

    return Record(file, read, write, operator.eq)


def _random_state(thing: Any) -> Record | None:
    if isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        return Record(thing, thing.getstate, thing.setstate, operator.eq)
    if isinstance(thing, np.random.RandomState):
        return Record(thing, thing.get_state, thing.set_state, _same_repr)
    if isinstance(thing, np.random.Generator):
        return _attribute(thing.bit_generator, "state", _same_repr)
    if isinstance(thing, torch.Generator):
        return Record(thing, thing.get_state, thing.set_state, torch.equal)
    return None


def _public_names(namespace: Any) -> list[str]:
    return [name for name in vars(namespace) if not name.startswith(("__", "_abc_"))]


class Snapshot:
    """The state of the given objects. The values inside tensors are left to `tensors.Weights`."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self._array_bytes = 0
        self._large_arrays: list[Any] = []
        self._files: list[Any] = []
        self._records = [record for thing in objects for record in self._record(thing)]

    @contextlib.contextmanager
    def shielding(self) -> Iterator[None]:
        """Prevent what could not be undone: writing to an array that has no copy, and closing a file."""
        for array in self._large_arrays:
            array.flags.writeable = False
        for file in self._files:
            file.close = file.flush
        try:
            yield
        finally:
            for array in sorted(self._large_arrays, key=lambda array: array.base is not None):
                array.flags.writeable = True
            for file in self._files:
                del file.close

    def restore(self) -> list[str]:
        """Put everything back, read it again, and name what still differs."""
        problems = []
        for record in self._records:
            try:
                if record.changed():
                    record.write(record.saved)
                    if record.changed():
                        problems.append(f"a {type(record.owner).__name__} was changed")
            except Exception as error:
                problems.append(f"a {type(record.owner).__name__} could not be put back ({error})")
        return problems

    def forget_unchanged(self) -> None:
        self._records = [record for record in self._records if record.changed()]

    def _record(self, thing: Any) -> Iterator[Record]:
        kind = type(thing)
        if issubclass(kind, dict):
            yield Record(thing, partial(_read_dict, thing), partial(_write_dict, thing))
        elif issubclass(kind, list | deque):
            yield Record(thing, partial(list, thing), partial(_write_collection, thing))
            if len(thing) > graph.BULK and type(thing[0]) is dict:
                yield _data_rows(thing)
        elif issubclass(kind, set):
            yield Record(thing, partial(set, thing), partial(_write_collection, thing), operator.eq)
        elif kind is CellType:
            yield _attribute(thing, "cell_contents")
        elif kind is FunctionType:
            if sources.is_user_function(thing):
                yield _bindings(thing, sources.global_names(thing.__code__).copy, thing.__globals__)
        elif issubclass(kind, type):
            if sources.is_user_class(thing):
                yield _bindings(thing, partial(_public_names, thing), vars(thing), thing)
        elif issubclass(kind, ModuleType):
            if thing.__name__ != "__main__" and sources.is_user_module(thing.__name__):
                yield _bindings(thing, partial(_public_names, thing), vars(thing))
        else:
            yield from self._record_instance(thing)

    def _record_instance(self, thing: Any) -> Iterator[Record]:
        kind = type(thing)
        if issubclass(kind, np.ndarray):
            yield from self._record_array(thing)
        elif issubclass(kind, io.IOBase):
            with contextlib.suppress(OSError, ValueError):  # closed, or a pipe
                if thing.seekable() and getattr(thing, "name", None) not in (1, 2, "<stdout>", "<stderr>"):
                    yield _open_file(thing)
                    self._files.append(thing)
        elif compat.is_data_frame(thing):
            if thing.size * 8 <= LARGEST_ARRAY:
                yield Record(thing, thing.copy, partial(compat.overwrite_data_frame, thing), kind.equals)
        elif compat.is_rust_tokenizer(thing):
            read, write = partial(compat.tokenizer_settings, thing), partial(compat.set_tokenizer_settings, thing)
            yield Record(thing, read, write, operator.eq)
        elif not graph.is_foreign(thing):
            yield from filter(None, [_random_state(thing)])
            yield from (_attribute(thing, slot.__name__, _same_slot) for slot in graph.slots(thing))
            if graph.attributes(thing) is not None:
                yield Record(thing, partial(type, thing), partial(object.__setattr__, thing, "__class__"), operator.is_)
                yield _attribute(thing, "__dict__")

    def _record_array(self, array: Any) -> Iterator[Record]:
        if not array.flags.writeable:
            return
        if array.nbytes > LARGEST_ARRAY or self._array_bytes + array.nbytes > ALL_ARRAYS:
            # NumPy would not make an array writable again whose memory is another library's.
            owner = array.base if isinstance(array.base, np.ndarray) else array
            self._large_arrays += [array] * (owner.flags.owndata and owner.flags.writeable)
            return
        self._array_bytes += array.nbytes
        yield Record(array, array.copy, partial(np.copyto, array), lambda old, new: old.tobytes() == new.tobytes())


def _same_slot(first: object, second: object) -> bool:
    return first is second or (type(first) in graph.ATOMS and type(first) is type(second) and first == second)
