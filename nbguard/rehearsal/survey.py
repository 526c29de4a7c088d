"""The data stage: sweeps what a loader reads, samples its batches, and plans which of them to rehearse."""

from __future__ import annotations

import contextlib
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nbguard import compat, sources
from nbguard.errors import CannotRehearse
from nbguard.evidence import TRAIN
from nbguard.evidence.data import IGNORED, Data
from nbguard.evidence.failures import Batch
from nbguard.inspection import chunks, failures, source, tokens
from nbguard.inspection.columns import Limits, Overlap
from nbguard.inspection.source import Source
from nbguard.inspection.sweep import Sweep
from nbguard.isolation import graph, process, streams
from nbguard.patching import passing_on
from nbguard.rehearsal import plan
from nbguard.rehearsal.recorder import Recorder

SWEEP_SHARE = 1 / 12  # of the budget, for each data set
MOST_READ_AHEAD = 4096
MOST_STREAMED = 100_000
SAMPLED_ROWS, SAMPLED_BATCHES, SAMPLING_SECONDS = 192, 48, 1.0


def evaluation_sets(trainer: Any) -> dict[str, tuple[str | None, Any]]:
    """By the name that the report uses: the key that the Trainer knows it by, and the data set."""
    given = trainer.eval_dataset
    if isinstance(given, dict):
        return {f"eval_dataset[{key!r}]": (key, dataset) for key, dataset in given.items()}
    return {} if given is None else {"eval_dataset": (None, given)}


@contextlib.contextmanager
def one_shot_streams_read_ahead(trainer: Any, recorder: Recorder) -> Iterator[None]:
    """Comes before the snapshot, since reading such a stream cannot be undone. The rows are replayed instead."""
    datasets = {TRAIN: trainer.train_dataset} | {name: pair[1] for name, pair in evaluation_sets(trainer).items()}
    with contextlib.ExitStack() as stack:
        for name, stream in datasets.items():
            is_stream = isinstance(stream, torch.utils.data.IterableDataset)
            if not is_stream or not streams.reads_once(stream):
                continue
            if trainer.args.dataloader_num_workers:
                raise CannotRehearse(
                    f"`{name}` can be read only once, and rows read by workers could not be given back"
                )
            ahead, random_before = streams.ReadAhead.of(stream), process.host_random_state()
            first = ahead.read(0, source.enough_rows(MOST_READ_AHEAD, recorder.clock.budget * SWEEP_SHARE))
            if first.error is not None:
                ahead.read(1, bool)
            if process.host_random_state() != random_before:
                recorder.evidence.restore.escapes.append(f"drew random numbers for the rows read ahead from `{name}`")
            ahead.rehearsing = True
            stack.callback(setattr, ahead, "rehearsing", False)
        yield


class Survey:
    def __init__(self, trainer: Any, tokenizer: Any, recorder: Recorder) -> None:
        self._trainer, self._tokenizer, self._recorder = trainer, tokenizer, recorder
        self._overlap = Overlap()
        self.sources: dict[str, Source] = {}

    def read(self, name: str, loader: Any, given: Any, most_planned: int, most_batches: int | None = None) -> None:
        """Adds to `sources`, unless the loader is of a kind whose batches cannot be chosen."""
        recorder, evidence = self._recorder, self._recorder.evidence
        data = evidence.data[name] = Data(name)
        if loader is None or loader.batch_sampler is None:
            recorder.note_limit(f"the rows of `{name}`: its loader is of a kind that nbguard cannot take apart")
            return
        with recorder.attempt("data", f"reading `{name}`"):
            self._note_what_the_trainer_dropped(data, given, loader.dataset)
            found = self._open(loader, data, most_batches)
            data.batches = len(found.batches)
            sweep = Sweep(found, data, Limits.of(evidence.model), self._overlap, self._show)
            if not recorder.skips("data"):
                sweep.run(recorder.clock.budget * SWEEP_SHARE)
                self._sample(found, data, sweep)
            self._plan(found, data, sweep, most_planned)
            if data.plan and name == TRAIN:
                self._look_at_collator(found, data, loader)
            for failure in sweep.failures:
                recorder.record(failure)
            self.sources[name] = found
        for other in evidence.data.values() if name == TRAIN else ():
            other.shared_with_training = self._overlap.shared(other.name)

    def _show(self, data: Data) -> None:
        self._recorder.progress(f"{data.read:,} of {data.total or 'many':{',' if data.total else ''}} rows read")

    def _open(self, loader: Any, data: Data, most_batches: int | None) -> Source:
        stream = loader.dataset
        if not isinstance(stream, torch.utils.data.IterableDataset):
            return source.of_indexed(loader, data, most_batches)
        wanted = min(MOST_STREAMED, (most_batches or MOST_STREAMED) * loader.batch_size + 1)
        rows: list[Any] = []
        with self._recorder.attempt("data", "reading a row") as reading:
            source.read_stream(
                stream, data, source.enough_rows(wanted, self._recorder.clock.budget * SWEEP_SHARE), rows
            )
        if reading.failure is not None:
            reading.failure.rows, reading.failure.facts["dataset"] = [len(rows)], data.name
        data.read_ahead = streams.AHEAD in (graph.attributes(stream) or {})
        data.repeated_by_workers = loader.num_workers > 1 and _ignores_workers(stream)
        return source.of_stream(loader, data, rows, most_batches)

    def _note_what_the_trainer_dropped(self, data: Data, given: Any, kept: Any) -> None:
        if not compat.is_instance(given, "datasets", "Dataset") or not hasattr(kept, "column_names"):
            return
        for name in given.column_names:
            if name not in kept.column_names:
                some = given.data.column(name)[:1000]
                is_number = str(some.type).startswith(("int", "uint", "float", "double", "bool"))
                data.dropped_columns[name] = len(some.unique()) if is_number else 0
        arrow = compat.arrow_parts(given)
        if (
            compat.prepares_its_data(self._trainer)
            and arrow
            and arrow[1] is not None
            and "labels" in given.column_names
        ):
            table, selected = arrow
            left_out = np.setdiff1d(np.arange(table.num_rows), selected)
            some = table["labels"].take(left_out[:64]).to_pylist()
            if all(isinstance(labels, list) and set(labels) <= {IGNORED} for labels in some):
                data.dropped_rows = len(left_out)

    def _batch(self, found: Source, data: Data, number: int, collated: Any, reason: str = "") -> Batch:
        rows = found.batches[number]
        is_short = number == len(found.batches) - 1 and len(rows) < len(found.batches[0])
        return Batch(data.name, number, rows, reason, is_short, failures.describe(collated, 1).items)

    def _sample(self, found: Source, data: Data, sweep: Sweep) -> None:
        started = time.perf_counter()
        for number in itertools.islice(chunks.evenly(found.reachable), SAMPLED_BATCHES):
            before = time.perf_counter()
            collated = sweep.collate(number)
            data.seconds_per_batch += time.perf_counter() - before
            if collated is not None:
                data.sampled.append(self._batch(found, data, number, collated))
                if len(data.sample) < SAMPLED_ROWS:
                    data.sample += tokens.token_rows(collated)
                    pairs = tokens.identical_pairs(collated, len(found.batches[number]))
                    data.pairs = data.pairs[0] + pairs[0], data.pairs[1] + pairs[1]
            if time.perf_counter() - started > SAMPLING_SECONDS:
                break
        data.seconds_per_batch /= max(len(data.sampled), 1)
        if self._recorder.evidence.xla is not None:
            _count_shapes(found, data)
        if data.sample and data.name == TRAIN and self._tokenizer is not None:
            with self._recorder.optional("decoding a row"):
                data.decoded = tokens.decoded(data.sample[0], self._recorder.evidence.model.task, self._tokenizer)

    def _plan(self, found: Source, data: Data, sweep: Sweep, most: int) -> None:
        for number, reason in plan.candidates(found, data):
            if len(data.plan) < most:
                self._add_to_plan(found, data, sweep, number, reason)
        if data.name != TRAIN and found.batches:
            # Accelerate trims the last batch that it sees to the size of the real last one.
            few = range(len(found.batches)) if len(found.batches) <= most + 1 else [len(found.batches) - 1]
            for number in few:
                self._add_to_plan(found, data, sweep, number, "")
            data.plan.sort(key=lambda batch: batch.number)

    def _look_at_collator(self, found: Source, data: Data, loader: Any) -> None:
        batch, run = data.plan[0], self._recorder.evidence.run
        rows = found.fetch(batch.rows)
        if stored := [dict(chunks.fields(row)).get("labels") for row in rows if data.sample]:
            targets = sum(int((np.asarray(labels) != IGNORED).sum()) for labels in stored if labels is not None)
            collated = sum(len(row.targets) for row in tokens.token_rows(found.collate(rows)))
            data.targets_in_rows = (targets, collated) if targets else None
        comes_again = run is not None and run.total > (run.per_epoch or run.total) and not loader.num_workers
        if comes_again and not data.is_stream and rows[0] is found.fetch(batch.rows)[0]:
            copies = streams.fresh(rows)
            passing_on(found.collator, copies)
            with self._recorder.attempt("data", "the collator") as second:
                passing_on(found.collator, copies)
            if second.failure is not None:
                second.failure.facts["second_pass"] = True

    def _add_to_plan(self, found: Source, data: Data, sweep: Sweep, number: int | None, reason: str) -> None:
        if number is not None and number not in found.bad_batches and all(b.number != number for b in data.plan):
            if (collated := sweep.collate(number)) is not None:
                data.plan.append(self._batch(found, data, number, collated, reason))


def _count_shapes(found: Source, data: Data) -> None:
    """Over all the batches, where the sampled ones show that each is as wide as its longest row."""
    data.shapes = len({tuple(value.shape for value in batch.values.values()) for batch in data.sampled})
    data.all_shapes_counted = len(data.sampled) == found.reachable
    lengths = {name: c.by_row for name, c in data.columns.items() if c.longest and c.by_row is not None}

    def is_own_width(name: str, batch: Batch) -> bool:
        return name in batch.values and (batch.values[name].shape or ())[1:] == (lengths[name][batch.rows].max(),)

    tight = [name for name in lengths if all(is_own_width(name, batch) for batch in data.sampled)]
    if tight and data.read == data.total:
        batches = found.batches[: found.reachable]
        counted = len({(len(rows), *(lengths[name][rows].max() for name in tight)) for rows in batches})
        data.shapes, data.all_shapes_counted = max(counted, data.shapes), counted >= data.shapes


def _ignores_workers(stream: Any) -> bool:
    """Whether every worker would yield the same rows: the stream never asks which worker it is, nor draws at random."""
    if not sources.is_user_class(type(stream)):
        return False
    parts = graph.reachable(stream)
    if "datasets" in sys.modules and any(compat.is_instance(part, "datasets", "IterableDataset") for part in parts):
        return False
    codes = [code for part in parts if sources.is_user_function(part) for code in sources.code_objects(part.__code__)]
    names = " ".join(name for code in codes for name in code.co_names)
    return not any(word in names for word in ("worker", "rand", "shuffle", "sample", "choice", "getpid"))
