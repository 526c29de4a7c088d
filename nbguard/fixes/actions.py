"""What a finding's remedy does to the live objects. Each action says what it changed, and can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbguard.fixes import patches
from nbguard.patching import replaced


@dataclass
class Target:
    trainer: Any
    tokenizer: Any
    train_arguments: dict[str, Any]
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def set(self, owner: Any, name: str, value: object) -> None:
        self.undo.enter_context(replaced(owner, name, value))


ACTIONS: dict[str, Callable[..., str]] = {}


def action(function: Callable[..., str]) -> Callable[..., str]:
    ACTIONS[function.__name__] = function
    return function


def _switch_on(target: Target, patch: patches.Patch) -> None:
    if not patch.is_on:
        target.undo.callback(patches.remove, [patch.name])
    patches.apply([patch.name], [target.trainer])


@action
def patch_decoding(target: Target) -> str:
    _switch_on(target, patches.DECODE)
    return "The decode patch is on: tokenizers now take -100 for padding."


@action
def patch_metric(target: Target) -> str:
    _switch_on(target, patches.METRICS)
    return "The metrics patch is on: arrays in the results become lists and single numbers."


@action
def set_argument(target: Target, name: str, value: object) -> str:
    target.set(target.trainer.args, name, value)
    return f"`{name}` is now {value!r}."


@action
def keep_first_output(target: Target) -> str:
    then = target.trainer.preprocess_logits_for_metrics

    def first_output(outputs: Any, labels: Any) -> Any:
        outputs = outputs if then is None else then(outputs, labels)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    target.set(target.trainer, "preprocess_logits_for_metrics", first_output)
    return "`preprocess_logits_for_metrics` now keeps only the logits."
