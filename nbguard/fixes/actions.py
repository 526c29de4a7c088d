"""What a finding's remedy does to the live objects. Each action says what it changed, and can be undone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

from nbguard import compat
from nbguard.fixes import patches
from nbguard.patching import passing_on, replaced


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


@action
def give_tokenizer(target: Target) -> str:
    for owner in (target.trainer, target.trainer.callback_handler):
        target.set(owner, "processing_class", target.tokenizer)
    return "The tokenizer is now the Trainer's `processing_class`."


@action
def forget_tokenizer_option(target: Target, name: str) -> str:
    kept = {key: value for key, value in target.tokenizer.init_kwargs.items() if key != name}
    target.set(target.tokenizer, "init_kwargs", kept)
    return f"The tokenizer no longer holds `{name}`."


@action
def take_split(target: Target, split: str) -> str:
    target.set(target.trainer, "train_dataset", target.trainer.train_dataset[split])
    return f"`train_dataset` is now the split {split!r}."


@action
def resume_from(target: Target, path: str) -> str:
    target.undo.enter_context(mock.patch.dict(target.train_arguments, resume_from_checkpoint=path))
    return f"`train()` is now called with `resume_from_checkpoint={path!r}`."


@action
def load_in_main_process(target: Target) -> str:
    for name, value in {"num_workers": 0, "persistent_workers": False, "prefetch_factor": None}.items():
        target.set(target.trainer.args, f"dataloader_{name}", value)
    return "The data is now loaded without workers."


@action
def let_trainer_scale_loss(target: Target) -> str:
    target.set(target.trainer, "model_accepts_loss_kwargs", False)
    return "The Trainer now divides the loss by the accumulation steps itself."


@action
def drop_loss_argument(target: Target) -> str:
    real = target.trainer.compute_loss

    def compute_loss(*args: Any, num_items_in_batch: object = None, **kwargs: Any) -> Any:
        return passing_on(real, *args, **kwargs)

    target.set(target.trainer, "compute_loss", compute_loss)
    return f"`compute_loss` is now called without `num_items_in_batch`. {let_trainer_scale_loss(target)}"


@action
def split_batches(target: Target, rows: int, steps: int) -> str:
    trainer = target.trainer
    target.set(trainer.args, "per_device_train_batch_size", rows)
    target.set(trainer.args, "gradient_accumulation_steps", steps)
    target.set(trainer, compat.BATCH_SIZE, trainer.args.train_batch_size)
    return f"A step now accumulates {steps} batches of {rows}."
