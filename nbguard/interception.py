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

from nbguard.patching import passing_on, replaced

MODULE = "transformers.trainer"

# Gets the Trainer, the call's arguments and the calling frame. It may change `kwargs`, and raises to withhold the call.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any], FrameType], None]

_handlers: list[Handler] = []
_patches = contextlib.ExitStack()
_thread = threading.local()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Inside a check, or inside a `train()` that calls its parent's, `train()` is just itself."""
    with replaced(_thread, "is_suspended", True):
        yield


def is_suspended() -> bool:
    return getattr(_thread, "is_suspended", False)


def _wrap(cls: type) -> None:
    if (real := vars(cls).get("train")) is not None:

        @functools.wraps(real)
        def train(self: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if not is_suspended():
                for handler in reversed(list(_handlers)):
                    handler(self, args, kwargs, sys._getframe(1))
            with suspended():
                return passing_on(real, self, *args, **kwargs)

        _patches.enter_context(replaced(cls, "train", train))


def _patch(module: ModuleType) -> None:
    def on_subclass(cls: type, **kwargs: Any) -> None:
        super(module.Trainer, cls).__init_subclass__(**kwargs)
        _wrap(cls)

    classes = [module.Trainer]
    for cls in classes:
        classes += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        _wrap(cls)
    _patches.enter_context(replaced(module.Trainer, "__init_subclass__", classmethod(on_subclass)))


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
