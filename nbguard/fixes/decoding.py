"""Makes `decode` and `batch_decode` accept the -100 that the Trainer fills with.

The classes are patched, not the tokenizers, which therefore pickle, save and hash as before.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from nbguard import sources
from nbguard.evidence.data import IGNORED
from nbguard.patching import wrap_in_family

FIRST_ARGUMENT = {"decode": "token_ids", "batch_decode": "sequences"}

_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_thread = threading.local()


def _refuse_scores(what: str) -> TypeError:
    return TypeError(f"decode was given {what}, which are not token ids. If these are logits, take argmax(-1) first.")


def _check_range(tokenizer: Any, low: int, high: int) -> None:
    if high >= _sizes.get(tokenizer, 0):  # tokens may have been added since the last look
        _sizes[tokenizer] = max(tokenizer.get_vocab().values()) + 1
    if low < 0 or high >= _sizes[tokenizer]:
        raise ValueError(
            f"decode was given the id {low if low < 0 else high}, but this tokenizer's ids are 0 to "
            f"{_sizes[tokenizer] - 1}. Only -100 is taken for filler."
        )


def _clean_array(tokenizer: Any, ids: Any) -> Any:
    array = ids.detach().cpu() if isinstance(ids, torch.Tensor) else ids
    if not np.prod(array.shape):
        return ids
    if array.is_floating_point() if isinstance(array, torch.Tensor) else array.dtype.kind == "f":
        raise _refuse_scores(f"floats of shape {list(array.shape)}")
    array = np.asarray(array)
    if array.dtype.kind == "O":
        return clean(tokenizer, array.tolist())
    low = array.min()
    if low == IGNORED:
        if (pad := tokenizer.pad_token_id) is None:
            return clean(tokenizer, array.tolist())
        ids = array = np.where(array == IGNORED, pad, array)
        low = array.min()
    _check_range(tokenizer, int(low), int(array.max()))
    return ids


def clean(tokenizer: Any, ids: Any) -> Any:
    """`ids` itself if it holds no -100. Filler becomes the pad token, or is left out where there is none."""
    if isinstance(ids, np.ndarray | torch.Tensor):
        return _clean_array(tokenizer, ids)
    if isinstance(ids, int | np.integer):
        cleaned = clean(tokenizer, [ids])
        return cleaned[0] if cleaned else cleaned
    if not isinstance(ids, list | tuple) or not ids:
        return ids
    if isinstance(ids[0], float | np.floating):
        raise _refuse_scores("floats")
    if not isinstance(ids[0], int | np.integer):
        rows = [clean(tokenizer, row) for row in ids]
        return ids if all(new is old for new, old in zip(rows, ids)) else rows
    if (low := min(ids)) == IGNORED:
        pad = tokenizer.pad_token_id
        ids = [token for token in ids if token != IGNORED] if pad is None else [pad if t == IGNORED else t for t in ids]
        low = min(ids, default=0)
    _check_range(tokenizer, low, max(ids, default=0))
    return ids


def install(stack: contextlib.ExitStack, on_action: Callable[[str], None]) -> None:
    def wrap(cls: type, real: Callable[..., Any]) -> Callable[..., Any] | None:
        keyword = FIRST_ARGUMENT[real.__name__]

        @functools.wraps(real)
        def decode(self: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(_thread, "is_clean", False) or not (args or keyword in kwargs):
                return real(self, *args, **kwargs)
            given = args[0] if args else kwargs.pop(keyword)
            if (ids := clean(self, given)) is not given:
                on_action("took -100 in the ids for padding")
            _thread.is_clean = True  # one of these methods calls the other
            try:
                return real(self, ids, *args[1:], **kwargs)
            finally:
                _thread.is_clean = False

        # A class of the user's own is pickled with its methods, and reaches ours through its parent.
        return None if sources.is_user_class(cls) else decode

    wrap_in_family(stack, PreTrainedTokenizerBase, list(FIRST_ARGUMENT), wrap)
