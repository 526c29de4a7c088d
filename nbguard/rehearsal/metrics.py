"""Stands between the evaluation loop and `compute_metrics`, and tries the metric on what a long run will give it."""

from __future__ import annotations

import json
import numbers
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from transformers import EvalPrediction
from transformers.trainer_utils import denumpify_detensorize

from nbguard.evidence.failures import Failure
from nbguard.inspection import failures
from nbguard.patching import passing_on
from nbguard.rehearsal import predictions
from nbguard.rehearsal.recorder import AlreadyRecorded, Doubt, Recorder

MOST_BYTES = 256 * 2**20
CHEAP_SECONDS = 0.25
CIRCUMSTANCES = {
    "untrained": "the model still predicts as badly as it does after a few steps",
    "empty": "the model generates an empty text for a row",
    "one class": "the model predicts the same class for every row",
    "ragged": "one batch's generations come out longer than another's",
}


@dataclass
class Partial:
    """What is known about the rows that were not evaluated."""

    rows: list[int]
    total: int
    labels: Any = None

    def has_true_labels(self, evaluated: Any) -> bool:
        if self.labels is None or not isinstance(evaluated, np.ndarray) or evaluated.size != len(self.rows):
            return False
        return bool(np.isfinite(self.labels).all() and np.allclose(self.labels[self.rows], evaluated.ravel()))


@dataclass
class Gathered:
    predictions: Any
    labels: Any
    extras: dict[str, Any]
    is_whole: bool  # in its length and its labels

    def extended(self, partial: Partial) -> Gathered | None:
        """To the length of the whole evaluation set, with the true labels where the sweep has them."""
        everything = (self.predictions, self.labels, self.extras)
        if not predictions.have_equal_rows(everything):
            return None
        if predictions.byte_count(everything) * partial.total > MOST_BYTES * len(partial.rows):
            return None
        longer = Gathered(*predictions.repeated(everything, partial.total), is_whole=False)  # type: ignore[misc]
        if partial.has_true_labels(self.labels):
            true = partial.labels[: partial.total].astype(self.labels.dtype).reshape(longer.labels.shape)
            return replace(longer, labels=true, is_whole=True)
        return longer


@dataclass
class Trial:
    results: Any = None
    failure: Failure | None = None
    seconds: float = 0.0


def _numbers(results: Any) -> dict[str, float]:
    plain = denumpify_detensorize(results) if isinstance(results, Mapping) else {}
    return {str(name): float(value) for name, value in plain.items() if isinstance(value, numbers.Real)}


class MetricProbe:
    def __init__(
        self,
        metric: Callable[..., Any],
        recorder: Recorder,
        generation: Callable[[], predictions.Generation | None],
        raggedness: Callable[[], tuple[int, int, bool] | None],
        doubt: Doubt,
    ) -> None:
        self._metric, self._recorder = metric, recorder
        self._generation, self._raggedness, self._doubt = generation, raggedness, doubt
        self.partial: Partial | None = None
        self.in_loop = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_metric"), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder, evaluation = self._recorder, self._recorder.evidence.evaluation
        evaluation.metric_called = True
        if recorder.skips("metrics"):
            raise AlreadyRecorded
        with recorder.attempt("metrics", "compute_metrics", doubt=self._doubt) as attempt:
            if self.in_loop and not kwargs:
                results = self._probe(*args)
            else:
                results = passing_on(self._metric, *args, **kwargs)
            self._note_results(results)
        if attempt.failure is not None:
            raise AlreadyRecorded
        return results

    def _note_results(self, results: Any) -> None:
        evaluation = self._recorder.evidence.evaluation
        for name, value in (denumpify_detensorize(results) if isinstance(results, Mapping) else {}).items():
            try:
                json.dumps(value)
            except (TypeError, ValueError):
                evaluation.not_json[str(name)] = failures.describe(value, 1)

    def _try(self, given: Gathered) -> Trial:
        copies = predictions.mapped(np.copy, (given.predictions, given.labels, given.extras))
        started = time.perf_counter()
        try:
            results = passing_on(self._metric, EvalPrediction(copies[0], copies[1], **copies[2]))
        except (Exception, SystemExit) as error:
            failure = self._recorder.capture(error, "metrics", "compute_metrics")
            failure.facts |= {"whole": given.is_whole, "predictions": failures.describe(given.predictions)}
            return Trial(failure=failure)
        return Trial(results, seconds=time.perf_counter() - started)

    def _probe(self, prediction: Any) -> Any:
        evaluation, partial = self._recorder.evidence.evaluation, self.partial
        extras = {name: getattr(prediction, name) for name in ("inputs", "losses")}
        given = Gathered(prediction.predictions, prediction.label_ids, extras, is_whole=partial is None)
        evaluation.predictions, evaluation.labels = map(failures.describe, (given.predictions, given.labels))
        actual = self._try(given)
        scale = partial.total / len(partial.rows) if partial else 1
        evaluation.metric_seconds = actual.seconds * scale
        # A first call is slow with imports, so a metric on single numbers is always worth the whole set.
        if partial and (actual.failure or evaluation.metric_seconds < CHEAP_SECONDS or partial.labels is not None):
            if longer := given.extended(partial):
                given, actual = longer, self._try(longer)
                evaluation.metric_seconds = actual.seconds
        evaluation.metric_rows = next(map(len, predictions.arrays(given.labels)), 0)
        task, generation = self._recorder.evidence.model.task, self._generation()
        made = predictions.variants(given.predictions, given.labels, task, generation)
        trials = {name: self._try(replace(given, predictions=variant)) for name, variant in made}
        evaluation.probes = list(trials)
        return self._judge(given, actual, trials)

    def _judge(self, given: Gathered, actual: Trial, trials: dict[str, Trial]) -> Any:
        evaluation, good = self._recorder.evidence.evaluation, trials.get("good")
        if actual.failure is not None:
            self._blame_filler(given, actual.failure)
            if isinstance(given.predictions, tuple):
                first_alone = self._try(replace(given, predictions=given.predictions[0]))
                actual.failure.facts["first_alone_works"] = first_alone.failure is None
            if good and not good.failure and "filler" not in actual.failure.facts:
                actual.failure.possible = CIRCUMSTANCES["untrained"]
            self._recorder.record(actual.failure, self._doubt)
            if not good or good.failure:
                raise AlreadyRecorded
            return good.results
        if good and good.failure:
            good.failure.facts["trained"] = True
            self._recorder.record(good.failure, self._doubt)
        elif good:
            poor = trials.get("empty") or trials["wrong"]
            evaluation.good_results, evaluation.poor_results = _numbers(good.results), _numbers(poor.results)
            for name, trial in trials.items():
                if trial.failure is not None and name in CIRCUMSTANCES:
                    self._record_possible(name, trial.failure)
        return actual.results

    def _blame_filler(self, given: Gathered, failure: Failure) -> None:
        """Finds out by experiment whether -100 is the cause, and in which of the two arrays."""
        cleaned = {
            name: predictions.without_filler(getattr(given, name), 0)
            for name in ("predictions", "labels")
            if predictions.has_filler(getattr(given, name))
        }
        for names in [[name] for name in cleaned] + [list(cleaned)] * (len(cleaned) == 2):
            if self._try(replace(given, **{name: cleaned[name] for name in names})).failure is None:
                failure.facts["filler"] = names
                if self._generation() and (widths := self._raggedness()):
                    failure.facts["widths"] = widths[:2]
                return

    def _record_possible(self, name: str, failure: Failure) -> None:
        failure.possible = CIRCUMSTANCES[name]
        if name == "ragged":
            if (widths := self._raggedness()) is None:
                return  # every batch is padded to one width
            failure.facts |= {"filler": ["predictions"], "widths": widths[:2]}
            failure.possible = "" if widths[2] else failure.possible
        self._recorder.record(failure)
