"""A model whose `train()` was withheld must not be saved or pushed by accident, as "Run all" would."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from nbguard import interception
from nbguard.errors import UntrainedModel
from nbguard.patching import replaced

METHODS = ("save_model", "save_pretrained", "push_to_hub")

_untrained: weakref.WeakSet[Any] = weakref.WeakSet()
_patches = contextlib.ExitStack()
_patched: set[tuple[type, str]] = set()


class Withheld(BaseException):
    """Ends the cell at its `train()` call. The user's `except Exception` must not take it for a failure."""

    def _render_traceback_(self) -> list[str]:
        return ["nbguard withheld train(), so the rest of the cell was not run."]


def _is_withheld(thing: Any) -> bool:
    return thing in _untrained or vars(thing).get("model") in _untrained


def _refusing(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not interception.is_suspended() and _is_withheld(self):
            lift()
            raise UntrainedModel(
                f"{real.__name__}() was refused, because nbguard only rehearsed train() and this model is not trained. "
                "Train first (%%trainer_check --train), or call it again to go ahead anyway."
            )
        return real(self, *args, **kwargs)

    return method


def _on_train(trainer: Any, *_: object) -> None:
    _untrained.difference_update(trainer.model.modules())
    if not _untrained:
        lift()


def protect(trainer: Any) -> None:
    """Classes are patched and not the objects, which must still pickle and copy."""
    savers = [module for module in trainer.model.modules() if hasattr(type(module), "save_pretrained")]
    _untrained.update([trainer.model, *savers])
    for cls in {type(thing) for thing in (trainer, *savers)}:
        for name in METHODS:
            if hasattr(cls, name) and (cls, name) not in _patched:
                _patches.enter_context(replaced(cls, name, _refusing(getattr(cls, name))))
                _patched.add((cls, name))
    interception.remove(_on_train)
    interception.add(_on_train, last=True)


def lift() -> None:
    _untrained.clear()
    _patched.clear()
    _patches.close()
    interception.remove(_on_train)
