"""Makes, from a few evaluated batches, the predictions that a long run will hand to the metric."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbguard.evidence.data import IGNORED

CONFIDENT = 8.0


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, tuple | list):
        return type(nested)(mapped(function, part) for part in nested)
    if isinstance(nested, dict):
        return {key: mapped(function, part) for key, part in nested.items()}
    return function(nested) if hasattr(nested, "shape") else nested


def arrays(nested: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nested)
    return found


def byte_count(nested: Any) -> int:
    return sum(array.nbytes for array in arrays(nested))


def have_equal_rows(nested: Any) -> bool:
    found = arrays(nested)
    return all(isinstance(array, np.ndarray) and array.ndim for array in found) and len(set(map(len, found))) == 1


def repeated(nested: Any, rows: int) -> Any:
    return mapped(lambda array: array[np.arange(rows) % len(array)], nested)


def without_filler(nested: Any, pad: int) -> Any:
    return mapped(lambda array: np.where(array == IGNORED, pad, array), nested)


def has_filler(nested: Any) -> bool:
    return any(isinstance(a, np.ndarray) and a.dtype.kind == "i" and (a == IGNORED).any() for a in arrays(nested))


@dataclass
class Generation:
    pad: int
    end: int | None


def _nearly(labels: Any) -> Any:
    """The labels with one mistake, since perfection has failures of its own that no run meets."""
    guesses = labels.copy()
    if labels.ndim == 1 and len(set(labels.tolist())) > 1:
        values, counts = np.unique(labels, return_counts=True)
        commonest = values[counts.argmax()]
        guesses[(labels == commonest).argmax()] = values[values != commonest][0] if counts.max() > 1 else commonest
    return guesses


def _as_scores(classes: Any, like: Any) -> Any:
    scores = np.where(like == IGNORED, like, 0)
    np.put_along_axis(scores, classes.clip(0, like.shape[-1] - 1)[..., None], CONFIDENT, -1)
    return scores


def variants(predictions: Any, labels: Any, task: str, generation: Generation | None) -> Iterator[tuple[str, Any]]:
    """By name: `good` is what a trained model gives, and the others are what one can give on the way there."""
    if not isinstance(predictions, np.ndarray) or not isinstance(labels, np.ndarray) or len(predictions) != len(labels):
        return
    if generation is not None:
        if labels.ndim == predictions.ndim == 2 and task == "seq2seq":
            good = without_filler(labels, generation.pad)
            empty = good.copy()
            empty[::2] = generation.pad
            empty[::2, min(1, empty.shape[1] - 1)] = generation.pad if generation.end is None else generation.end
            ragged = np.pad(good, ((0, 0), (0, 2)), constant_values=generation.pad)
            ragged[: max(len(ragged) // 2, 1), -2:] = IGNORED
            yield from (("good", good), ("ragged", ragged), ("empty", empty))
    elif labels.dtype.kind == "i" and predictions.shape[:-1] == labels.shape and predictions.dtype.kind == "f":
        if task != "causal" and 1 < predictions.shape[-1] <= 4096:
            yield "good", _as_scores(_nearly(labels), predictions)
            yield (
                "one class",
                _as_scores(np.full_like(labels, labels[labels >= 0].min(initial=labels.max())), predictions),
            )
            yield "wrong", _as_scores((labels + 1) % predictions.shape[-1], predictions)
    elif predictions.dtype.kind != "f" or predictions.size != labels.size:
        return
    elif labels.size == len(labels):
        scores = labels.reshape(predictions.shape).astype(predictions.dtype)
        yield "good", scores + 0.1 * (scores.mean() - scores)
        yield "wrong", scores.max() + scores.min() - scores
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all():
        good = ((2 * labels - 1) * CONFIDENT).astype(predictions.dtype)
        yield from (("good", good), ("one class", np.full_like(good, -CONFIDENT)), ("wrong", -good))
