"""The patches that can be switched on and off. Each applies once, is listed, and says when it acts."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from nbguard import interception
from nbguard.options import require_known


@dataclass
class Patch:
    name: str
    purpose: str
    is_on: bool = False
    actions: int = 0
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def note_action(self, what: str) -> None:
        if not interception.is_checking():
            self.actions += 1
            if self.actions == 1:
                print(f"nbguard: the {self.name} patch {what}. %nbguard counts how often.", file=sys.stderr)

    def __str__(self) -> str:
        state = f"on, acted {self.actions} time{'s' * (self.actions != 1)}" if self.is_on else "off"
        return f"{self.name} patch: {state} ({self.purpose})"


DECODE = Patch("decode", "tokenizers take -100 for padding")
METRICS = Patch("metrics", "results fit for JSON, and a checkpoint if compute_metrics raises")
PATCHES = {patch.name: patch for patch in (DECODE, METRICS)}

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def guard_metric(trainer: Any, *_: object) -> None:
    from nbguard.fixes.metric import GuardedMetric

    if trainer.compute_metrics is not None and not isinstance(trainer.compute_metrics, GuardedMetric):
        trainer.compute_metrics = GuardedMetric(trainer.compute_metrics, trainer, METRICS.note_action)
        _guarded.add(trainer)


def _unguard_metrics() -> None:
    from nbguard.fixes.metric import GuardedMetric

    for trainer in _guarded:
        if isinstance(trainer.compute_metrics, GuardedMetric):
            trainer.compute_metrics = trainer.compute_metrics.metric
    _guarded.clear()


def _chosen(names: Iterable[str]) -> list[Patch]:
    for name in names:
        require_known(name, PATCHES, "patch", f"There are {' and '.join(PATCHES)}.")
    return [PATCHES[name] for name in names or PATCHES]


def apply(names: Iterable[str], trainers: Iterable[Any]) -> None:
    """No names means all. A Trainer made later gets the metric patch when it trains or is checked."""
    for patch in _chosen(names):
        if patch is DECODE and not patch.is_on:
            from nbguard.fixes import decoding

            decoding.install(patch.undo, patch.note_action)
        elif patch is METRICS:
            if not patch.is_on:
                patch.undo.enter_context(interception.handled_by(guard_metric))
                patch.undo.callback(_unguard_metrics)
            for trainer in trainers:
                guard_metric(trainer)
        patch.is_on = True


def remove(names: Iterable[str] = ()) -> None:
    for patch in _chosen(names):
        patch.undo.close()
        patch.is_on, patch.actions = False, 0


def listing() -> list[str]:
    return [str(patch) for patch in PATCHES.values()]
