"""Steps in when `train()` is called on any Trainer, without importing transformers before the user does."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

from nbguard.patching import passing_on, replaced, wrap_in_family

MODULE = "transformers.trainer"

# Gets the Trainer, the call's arguments and the calling frame. It may change `kwargs`, and raises to withhold the call.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any], FrameType], None]

_handlers: list[Handler] = []
_patches = contextlib.ExitStack()
_thread = threading.local()


def checking() -> contextlib.AbstractContextManager[None]:
    """Inside a check, `train()` is just itself."""
    return replaced(_thread, "is_checking", True)


def is_checking() -> bool:
    return getattr(_thread, "is_checking", False)


def is_suspended() -> bool:
    """True also inside a real `train()`, which may call its parent's."""
    return is_checking() or getattr(_thread, "is_training", False)


def _call_train(real: Callable[..., Any], trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    if not is_suspended():
        for handler in reversed(list(_handlers)):
            handler(trainer, args, kwargs, sys._getframe(2))
    with replaced(_thread, "is_training", True):
        return passing_on(real, trainer, *args, **kwargs)


def _wrap(cls: type, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return _call_train(real, self, args, kwargs)

    return train


def _patch(module: ModuleType) -> None:
    wrap_in_family(_patches, module.Trainer, ["train"], _wrap)


class _OnImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != MODULE:
            return None
        self.remove()
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            del spec.loader.exec_module
            execute(module)
            _patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def _install() -> None:
    if MODULE in sys.modules:
        _patch(sys.modules[MODULE])
    else:
        sys.meta_path.insert(0, finder := _OnImport())
        _patches.callback(finder.remove)


def add(handler: Handler, last: bool = False) -> None:
    """The newest handler is called first, unless it asks to come `last`."""
    if not _handlers:
        _install()
    _handlers.insert(0 if last else len(_handlers), handler)


def remove(handler: Handler) -> None:
    if handler in _handlers:
        _handlers.remove(handler)
        if not _handlers:
            _patches.close()


@contextlib.contextmanager
def handled_by(handler: Handler) -> Iterator[None]:
    add(handler)
    try:
        yield
    finally:
        remove(handler)
