"""Remedies that change what the collator makes. The wrapper is a module-level class, so that workers can pickle it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

from nbguard.evidence.data import IGNORED
from nbguard.fixes.actions import Target, action
from nbguard.patching import passing_on


class Adjusted:
    def __init__(self, collator: Any, before: Callable[[Any], Any] | None, after: Callable[[Any], None] | None) -> None:
        self.collator, self._before, self._after = collator, before, after
        self.__name__ = getattr(collator, "__name__", type(collator).__name__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("collator"), name)

    def __call__(self, rows: list[Any]) -> Any:
        batch = passing_on(self.collator, rows if self._before is None else list(map(self._before, rows)))
        if self._after is not None:
            self._after(batch)
        return batch


def _adjust(
    target: Target, before: Callable[[Any], Any] | None = None, after: Callable[[Any], None] | None = None
) -> None:
    target.set(target.trainer, "data_collator", Adjusted(target.trainer.data_collator, before, after))


@action
def use_collator(target: Target, name: str, **options: object) -> str:
    multiple = getattr(target.trainer.data_collator, "pad_to_multiple_of", None)
    target.set(
        target.trainer,
        "data_collator",
        getattr(transformers, name)(target.tokenizer, pad_to_multiple_of=multiple, **options),
    )
    return f"The collator is now a `{name}`."


def _without_text(row: Any) -> dict[str, Any]:
    return {name: value for name, value in row.items() if not isinstance(value, str)}


@action
def hide_text_columns(target: Target) -> str:
    _adjust(target, before=_without_text)
    return "Columns of text no longer reach the collator."


def _cast_labels(dtype: str, batch: Any) -> None:
    batch["labels"] = batch["labels"].to(getattr(torch, dtype))


@action
def cast_labels(target: Target, dtype: str) -> str:
    _adjust(target, after=functools.partial(_cast_labels, dtype))
    return f"Each batch's labels are now converted to {dtype}."


def _unmask_end_token(end: int, batch: Any) -> None:
    """Only an end token that follows a trained-on token: one that closes a masked prompt stays masked."""
    ids, labels = batch["input_ids"], batch["labels"]
    closes = (ids[:, 1:] == end) & batch["attention_mask"][:, 1:].bool() & (labels[:, :-1] != IGNORED)
    batch["labels"] = torch.cat([labels[:, :1], labels[:, 1:].masked_fill(closes, end)], dim=1)


@action
def unmask_end_token(target: Target) -> str:
    _adjust(target, after=functools.partial(_unmask_end_token, target.tokenizer.pad_token_id))
    return "Real end tokens now stay in the labels, and only padding is masked."


def _trailing(tokens: torch.Tensor, token: int) -> torch.Tensor:
    return ((tokens == token) | (tokens == IGNORED)).flip(1).cumprod(1).flip(1).bool()


def _mask_padding(pad: int, keeps_one: bool, is_aligned: bool, batch: Any) -> None:
    labels = batch["labels"]
    padding = _trailing(labels, pad)
    if is_aligned and "attention_mask" in batch and not batch["attention_mask"].all():
        padding = batch["attention_mask"] == 0
    elif keeps_one:
        padding &= padding.cumsum(1) > 1
    batch["labels"] = labels.masked_fill(padding, IGNORED)


@action
def mask_padding(target: Target, pad: int, keeps_one: bool) -> str:
    is_aligned = not target.trainer.model.config.is_encoder_decoder
    _adjust(target, after=functools.partial(_mask_padding, pad, keeps_one, is_aligned))
    return "The labels of padding are now -100."


def _add_attention_mask(pad: int, batch: Any) -> None:
    batch["attention_mask"] = (batch["input_ids"] != pad).long()


@action
def add_attention_mask(target: Target, pad: int) -> str:
    _adjust(target, after=functools.partial(_add_attention_mask, pad))
    return "Each batch now has an `attention_mask` that hides the padding."


@action
def pad_to_width(target: Target, width: int) -> str:
    target.set(target.trainer.data_collator, "pad_to_multiple_of", width)
    return f"Every batch is now padded to {width} tokens."
