"""Temporary replacement of attributes."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


class replaced:
    """An attribute that was inherited, or was not there, is deleted again on the way out.

    Not a generator, which would also undo a kept fix when it is garbage-collected.
    """

    def __init__(self, owner: Any, name: str, value: object) -> None:
        self._owner, self._name, self._value = owner, name, value

    def __enter__(self) -> None:
        owner, name = self._owner, self._name
        self._before = vars(owner).get(name, _ABSENT)
        if self._before is _ABSENT and isinstance(getattr(type(owner), name, None), property):
            self._before = getattr(owner, name)
        setattr(owner, name, self._value)

    def __exit__(self, *_: object) -> None:
        if self._before is not _ABSENT:
            setattr(self._owner, self._name, self._before)
        elif self._name in vars(self._owner):
            delattr(self._owner, self._name)


def passing_on(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the user's or a library's code. An exception below a frame of this name is theirs, not nbguard's."""
    __tracebackhide__ = True
    return function(*args, **kwargs)


@contextlib.contextmanager
def python_random_kept() -> Iterator[None]:
    """Rich draws from Python's global generator, even on import. That must not change the user's run."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


def wrap_in_family(
    stack: contextlib.ExitStack,
    base: type,
    names: list[str],
    wrap: Callable[[type, Callable[..., Any]], Callable[..., Any] | None],
) -> None:
    """Wrap methods in `base` and in every subclass that overrides them, also those defined while `stack` is open."""
    inherited = vars(base).get("__init_subclass__")

    def wrap_own(cls: type) -> None:
        for name in names:
            if callable(vars(cls).get(name)) and (wrapper := wrap(cls, vars(cls)[name])) is not None:
                stack.enter_context(replaced(cls, name, wrapper))

    def on_subclass(cls: Any, **kwargs: Any) -> None:
        parent: Any = super(base, cls)
        (parent.__init_subclass__ if inherited is None else inherited.__get__(None, cls))(**kwargs)
        wrap_own(cls)

    classes: list[Any] = [base]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        wrap_own(cls)
    stack.enter_context(replaced(base, "__init_subclass__", classmethod(on_subclass)))
