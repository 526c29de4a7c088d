"""Takes the real evaluation through a few chosen batches."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import psutil
import torch

from nbguard import compat
from nbguard.evidence.data import Data
from nbguard.evidence.failures import Batch, Failure
from nbguard.patching import passing_on, replaced
from nbguard.rehearsal import plan, predictions
from nbguard.rehearsal.metrics import MOST_BYTES, MetricProbe, Partial
from nbguard.rehearsal.recorder import AlreadyRecorded, Recorder
from nbguard.rehearsal.survey import Survey, evaluation_sets

MOST_BATCHES = 3
# What a metric raises when a class or a row is absent. Other errors do not depend on which rows it got.
DEPENDS_ON_ROWS = {"ValueError", "ZeroDivisionError", "AssertionError", "IndexError", "KeyError", "StatisticsError"}
DEFAULT_GENERATION_LENGTH = 20


class Evaluations:
    def __init__(self, trainer: Any, tokenizer: Any, survey: Survey, recorder: Recorder) -> None:
        self._trainer, self._tokenizer, self._survey, self._recorder = trainer, tokenizer, survey, recorder
        self._evidence = recorder.evidence.evaluation
        self._real_loader, self._real_step = trainer.get_eval_dataloader, trainer.prediction_step
        self._dealer: plan.Dealer | None = None
        self._data: Data | None = None
        self._last_step: tuple[Any, Any] | None = None
        self._rows_in_loader = 0
        self._wants_whole = self._runs_whole = False
        self.loaders: list[Any] = []
        self.around_step: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._metric = trainer.compute_metrics and MetricProbe(
            trainer.compute_metrics, recorder, self._generation, self._raggedness, self._doubt
        )

    def install(self) -> None:
        trainer = self._trainer
        trainer.get_eval_dataloader = functools.partial(self._loader, self._real_loader)
        trainer.get_test_dataloader = functools.partial(self._loader, trainer.get_test_dataloader)
        trainer.prediction_step = self._prediction_step
        trainer.evaluation_loop = functools.partial(self._loop, trainer.evaluation_loop)
        trainer.compute_metrics = self._metric
        setattr(trainer, compat.EVALUATE, functools.partial(self.evaluate, getattr(trainer, compat.EVALUATE)))

    def survey(self) -> None:
        for name, (key, dataset) in evaluation_sets(self._trainer).items():
            with self._recorder.attempt("data", f"making the loader of `{name}`") as attempt:
                loader = compat.torch_loader(passing_on(self._real_loader, key))
                self._survey.read(name, loader, dataset, MOST_BATCHES)
            if attempt.failure is not None:
                attempt.failure.facts["dataset"] = name
        compat.forget_cached_loaders(self._trainer)

    def evaluate(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Where a failure may come from the rows that were left out, all rows are tried, if there is time."""
        recorder = self._recorder
        if not recorder.skips("evaluate"):
            for self._runs_whole in (False, True):
                self._wants_whole, missed_before = False, dict(recorder.evidence.missed)
                with recorder.attempt("evaluate", "the evaluation", doubt=self._doubt) as attempt:
                    results = passing_on(real, *args, **kwargs)
                if self._wants_whole and not self._runs_whole and self._can_afford_whole():
                    recorder.evidence.missed = missed_before
                    compat.forget_cached_loaders(self._trainer)
                elif attempt.failure is None:
                    self._evidence.results |= {k: v if isinstance(v, float | int) else None for k, v in results.items()}
                    return results
                else:
                    break
        # A stand-in that never leaves the rehearsal, so that the choice of the best model and the save still run.
        name = (self._trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        return {f"eval_{name}": 0.0}

    def _can_afford_whole(self) -> bool:
        timed = [seconds for _, seconds in self._evidence.batches]
        timed = timed or [step.seconds for step in self._recorder.evidence.learning.micro_steps]
        seconds = np.mean(timed or [math.inf])
        if self._trainer.args.world_size > 1:
            return False  # the ranks might not agree
        fits = self._evidence.gathered_bytes * 3 < psutil.virtual_memory().available
        return fits and seconds * self._evidence.total_batches < self._recorder.clock.remaining / 2

    def _doubt(self, failure: Failure) -> str:
        has_known_cause = failure.facts.get("filler") or failure.facts.get("first_alone_works")
        is_structural = failure.kind not in DEPENDS_ON_ROWS or has_known_cause or self._evidence.rows_lost
        in_users_code = failure.place is not None or failure.stage == "metrics"
        if self._evidence.is_whole or failure.facts.get("whole") or is_structural or not in_users_code:
            return ""
        self._wants_whole = True
        return "only some of the evaluation rows were run, which may be the reason; raise `--budget` to run them all"

    def _loader(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = passing_on(real, *args, **kwargs)
        base = compat.torch_loader(loader)
        self.loaders.append(base)
        if base is None or base.batch_sampler is None:
            self._dealer = self._data = None
            return loader
        given = next(iter([*args, *kwargs.values()]), None)
        sets = evaluation_sets(self._trainer).items()
        name = next((name for name, (key, dataset) in sets if given is dataset or given is key or given == key), "")
        self._data, self._dealer = self._recorder.evidence.data.get(name), plan.dealer_of(base)
        if self._dealer is None:
            self._deal(base, name)
        return loader

    def _deal(self, loader: Any, name: str) -> None:
        source, data = self._survey.sources.get(name), self._data
        if data is not None and source is not None:
            everything = [Batch(name, n, rows) for n, rows in enumerate(source.batches) if n not in source.bad_batches]
            batches, total = everything if self._runs_whole else data.plan, len(source.batches)
            is_whole = len(batches) == total and source.is_complete
        elif hasattr(loader.dataset, "__len__") and not isinstance(loader.dataset, torch.utils.data.IterableDataset):
            everything = [Batch("a data set", number, rows) for number, rows in enumerate(loader.batch_sampler)]
            self._rows_in_loader = len(loader.dataset)
            few = len(everything) <= MOST_BATCHES or self._runs_whole
            batches, total, is_whole = everything if few else [everything[0], everything[-1]], len(everything), few
        else:
            return
        if total and not batches:
            self._recorder.miss("evaluate", "none of its batches could be made")
            raise AlreadyRecorded
        if batches:
            self._dealer = plan.Dealer(batches, len(batches), repeats=False)
            plan.deal(loader, source, self._dealer)
            self._evidence.total_batches += total if name else 0
            self._evidence.is_whole = is_whole and (self._evidence.is_whole or self._runs_whole)

    def _partial(self) -> Partial | None:
        if self._dealer is None or self._evidence.is_whole:
            return None
        rows = [row for batch in self._dealer.plan for row in batch.rows]
        source = self._survey.sources.get(self._data.name) if self._data else None
        total = sum(map(len, source.batches)) if source else self._rows_in_loader
        column = self._data.label_column if self._data else None
        has_labels = column is not None and column.longest is None and source is not None and source.is_complete
        return Partial(rows, total, column.by_row if column and has_labels else None) if len(rows) < total else None

    def _loop(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        partial = self._partial()
        with contextlib.ExitStack() as stack:
            if self._metric:
                stack.enter_context(replaced(self._metric, "partial", partial))
                stack.enter_context(replaced(self._metric, "in_loop", True))
            output = passing_on(real, *args, **kwargs)
        gathered = output.predictions, output.label_ids
        scale = partial.total / len(partial.rows) if partial else 1
        self._evidence.gathered_bytes = max(
            self._evidence.gathered_bytes, int(predictions.byte_count(gathered) * scale)
        )
        if partial and predictions.have_equal_rows(gathered):
            if predictions.byte_count(gathered) * scale <= MOST_BYTES:
                # Code that scores after the loop, as question answering does, counts on a prediction for every row.
                longer = predictions.repeated(gathered, partial.total)
                return output._replace(predictions=longer[0], label_ids=longer[1])
        return output

    def _prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        evidence, batch = self._evidence, self._dealer.take() if self._dealer else None
        self._recorder.progress(f"batch {len(evidence.batches) + 1}")
        self._last_step = model, dict(inputs) if isinstance(inputs, Mapping) else None
        if self._generates() and evidence.generation_limit is None:
            self._note_generation_limit()
        started = time.perf_counter()
        with self._recorder.attempt("evaluate", "the evaluation step", batch) as attempt, self.around_step():
            loss, logits, labels = passing_on(self._real_step, model, inputs, *args, **kwargs)
            is_finite = loss is None or loss.device.type == "xla" or bool(loss.isfinite().all())
        if attempt.failure is not None:
            raise AlreadyRecorded
        evidence.batches.append((batch, time.perf_counter() - started))
        evidence.gave_labels |= labels is not None or loss is not None
        if batch and not is_finite and not self._recorder.evidence.learning.bad_weights:
            evidence.not_finite.append(batch)
        if torch.is_tensor(logits) and torch.is_tensor(labels) and logits.ndim and labels.ndim:
            if len(logits) == len(labels) - 1:
                evidence.rows_lost = len(labels), len(logits)
        return loss, logits, labels

    def _generates(self) -> bool:
        return bool(getattr(self._trainer.args, "predict_with_generate", False)) and self._metric is not None

    def _note_generation_limit(self) -> None:
        settings, config = compat.generation_arguments(self._trainer), self._trainer.model.generation_config
        new_tokens = settings.get("max_new_tokens") or config.max_new_tokens
        limit = new_tokens + 1 if new_tokens else settings.get("max_length") or config.max_length
        self._evidence.generation_limit = limit or DEFAULT_GENERATION_LENGTH
        self._evidence.generation_limit_is_default = not (new_tokens or settings.get("max_length"))

    def _generation(self) -> predictions.Generation | None:
        if not self._generates():
            return None
        holder = self._trainer.model.generation_config if self._tokenizer is None else self._tokenizer
        end = holder.eos_token_id[0] if isinstance(holder.eos_token_id, list) else holder.eos_token_id
        return predictions.Generation(next(i for i in (holder.pad_token_id, end, 0) if i is not None), end)

    def _raggedness(self) -> tuple[int, int, bool] | None:
        """Two widths that generated batches can have, and whether the references themselves call for both."""
        source = self._survey.sources.get(self._data.name) if self._data else None
        limit, column = self._evidence.generation_limit, self._data and self._data.label_column
        if source is None or limit is None or len(source.batches) < 2:
            return None
        if column and column.by_row is not None:
            longest = [np.nanmax([0, *column.by_row[rows]]) + 1 for rows in source.batches]
            narrow, wide = (self._width_for(min(int(length), limit)) for length in (min(longest), max(longest)))
            if narrow != wide:
                return narrow, wide, True
        shortest = max(self._trainer.model.generation_config.min_length or 0, 2)
        narrow, wide = self._width_for(min(shortest, limit)), self._width_for(limit)
        return (narrow, wide, False) if narrow != wide else None

    def _width_for(self, generated: int) -> int:
        """Asks the real `prediction_step` how wide it makes a batch in which the model wrote this many tokens."""
        model, inputs = self._last_step or (None, {})
        row = {key: value[:1] if torch.is_tensor(value) else value for key, value in inputs.items()}
        tokens = torch.zeros(1, generated, dtype=torch.long, device=self._trainer.args.device)
        with replaced(self._trainer.model, "generate", lambda *args, **kwargs: tokens):
            return int(self._real_step(model, row, False)[1].shape[1])
