"""A wrapper for `compute_metrics` that keeps a run's work when the metric lets it down."""

from __future__ import annotations

import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbguard import compat, interception
from nbguard.patching import passing_on
from nbguard.rehearsal.predictions import arrays

MOST_ELEMENTS_NAMED = 100
KEPT_FILE = "failed_metric_input.npz"


def _plain(value: Any) -> Any:
    if hasattr(value, "_asdict") or hasattr(value, "to_dict"):
        value = value._asdict() if hasattr(value, "_asdict") else value.to_dict()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else repr(value)


def _is_fit(value: Any) -> bool:
    if getattr(value, "ndim", None) == 0:
        return True  # the Trainer converts these itself
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def fit_for_json(results: Mapping[str, Any]) -> dict[str, Any]:
    """An array becomes a list. Trackers plot only single numbers, so each of a short one also gets a name."""
    fitted = dict(results)
    for name, value in results.items():
        if not _is_fit(value):
            fitted[name] = plain = _plain(value)
            if getattr(value, "ndim", None) == 1 and isinstance(plain, list) and len(plain) <= MOST_ELEMENTS_NAMED:
                for position, element in enumerate(plain):
                    fitted.setdefault(f"{str(name).replace('_per_', '_')}_{position}", element)
    return fitted


class GuardedMetric:
    """`failed_input` holds what the metric was given when it last raised."""

    def __init__(self, metric: Callable[..., Any], trainer: Any, on_action: Callable[[str], None]) -> None:
        functools.update_wrapper(self, metric, updated=())
        self.metric, self._trainer, self._on_action = metric, trainer, on_action
        self.failed_input: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("metric"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            results = passing_on(self.metric, *args, **kwargs)
        except Exception:
            if args and not interception.is_checking():
                self._rescue(args[0])
            raise
        if not isinstance(results, Mapping) or all(map(_is_fit, results.values())):
            return results
        self._on_action(f"made {', '.join(str(name) for name, v in results.items() if not _is_fit(v))} fit for JSON")
        return fit_for_json(results)

    def _rescue(self, given: Any) -> None:
        trainer, self.failed_input = self._trainer, given
        message = "nbguard: compute_metrics raised. Its input is kept in trainer.compute_metrics.failed_input."
        if trainer.is_in_train and trainer.state.global_step:
            folder = compat.checkpoint_folder(trainer)
            try:
                compat.save_checkpoint(trainer)
                message += f" The run so far is saved in {folder}."
                if trainer.args.should_save:
                    named = {name: arrays(getattr(given, name, None)) for name in ("predictions", "label_ids")}
                    kept = {f"{name}_{n}": a for name, found in named.items() for n, a in enumerate(found)}
                    np.savez(folder / KEPT_FILE, **{name: a for name, a in kept.items() if isinstance(a, np.ndarray)})
            except Exception as error:  # the metric's own error is the one to go on
                message += f" Saving failed too: {error!r}."
        print(message, file=sys.stderr)
