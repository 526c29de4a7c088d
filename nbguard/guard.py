"""`%nbguard on`: a check before every `train()` in the kernel."""

from __future__ import annotations

from collections.abc import Mapping
from types import FrameType
from typing import Any

from nbguard import interception, session
from nbguard.options import Options
from nbguard.withholding import Withheld

_settings: tuple[Options, Mapping[str, Any]] | None = None


def _on_train(trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
    __tracebackhide__ = True
    if _settings is None or session.take_clearance(trainer):
        return
    gate = session.Gate(*_settings, session.view(), then_train=True)
    try:
        gate(trainer, args, kwargs, caller)
    except Withheld:
        assert gate.report is not None
        gate.report.raise_on_fail()
    session.take_clearance(trainer)


def is_on() -> bool:
    return _settings is not None


def switch_on(options: Options, namespace: Mapping[str, Any]) -> None:
    global _settings
    switch_off()
    _settings = options, namespace
    interception.add(_on_train)


def switch_off() -> None:
    global _settings
    _settings = None
    session.take_clearance(None)
    interception.remove(_on_train)
