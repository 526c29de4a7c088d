"""Temporary replacement of attributes."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """An attribute that was inherited, or was not there, is deleted again on the way out."""
    before = vars(owner).get(name, _ABSENT)
    if before is _ABSENT and isinstance(getattr(type(owner), name, None), property):
        before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is not _ABSENT:
            setattr(owner, name, before)
        elif name in vars(owner):
            delattr(owner, name)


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
