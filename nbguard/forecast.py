"""Time, memory and disk of the real run, scaled up from the rehearsal's measurements."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import Data
from nbguard.evidence.failures import Batch
from nbguard.evidence.loop import Run


@dataclass
class Forecast:
    run: Run
    step: float | None  # seconds
    evaluation: float
    save: float
    checkpoint: int  # bytes
    kept: int  # checkpoints on the disk at once

    def seconds_until(self, step: int) -> float:
        run = self.run
        done = max(step - run.start, 0)
        share = done / max(run.total - run.start, 1)
        # What happens at `step` itself has not happened yet, unless the whole run is meant.
        before = (lambda times: times) if step > run.total else (lambda times: max(int(times * share - 1e-9), 0))
        steps = min(done, run.total - run.start)
        return (self.step or 0) * steps + self.evaluation * before(run.evaluations) + self.save * before(run.saves)

    @property
    def seconds(self) -> float:
        return self.seconds_until(self.run.total + 1)


def _per_batch(timed: list[tuple[Batch | None, float]], data: Data | None, is_loading_hidden: bool) -> float | None:
    """Scales the timed batches that are nearest in size to the data's average batch."""
    if not timed:
        return None
    timed = timed[1:] or timed  # the first pays for warming up
    if data is None or not data.sampled or any(batch is None for batch, _ in timed):
        return statistics.median(seconds for _, seconds in timed)
    average = statistics.fmean(batch.size for batch in data.sampled)
    scaled = [(abs(batch.size - average), seconds * average / batch.size) for batch, seconds in timed if batch]
    nearest = sorted(scaled)[:3]
    return statistics.median(seconds for _, seconds in nearest) + data.seconds_per_batch * (not is_loading_hidden)


def forecast(evidence: Evidence) -> Forecast | None:
    if (run := evidence.run) is None:
        return None
    learning, has_workers = evidence.learning, bool(evidence.arguments["dataloader_num_workers"])
    steps = [(step.batch, step.seconds) for step in learning.micro_steps if step.loss is not None]
    micro = _per_batch(steps, evidence.data.get(TRAIN), has_workers)
    # XLA only records a step when it is called, so its times say nothing.
    is_timed = micro is not None and learning.update_seconds and evidence.hardware.used != "xla"
    step = (micro or 0) * run.accumulation + min(learning.update_seconds) if is_timed else None
    evaluation = evidence.evaluation.metric_seconds
    for data in evidence.data.values():
        timed = [
            (batch, seconds) for batch, seconds in evidence.evaluation.batches if batch and batch.dataset == data.name
        ]
        evaluation += (_per_batch(list(timed), data, has_workers) or 0) * data.batches
    limit = evidence.arguments["save_total_limit"]
    # The new checkpoint is written before the oldest goes, and the best one is kept besides.
    kept = min(run.saves, max(limit, 1 + evidence.arguments["load_best_model_at_end"]) + 1) if limit else run.saves
    checkpoint = sum(evidence.checkpoint.files.values()) if evidence.checkpoint else 0
    return Forecast(run, step, evaluation, evidence.save_seconds, checkpoint, kept)
