"""The rehearsal as one rank among several."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from nbguard import compat
from nbguard.evidence import TRAIN
from nbguard.evidence.distributed import Lane
from nbguard.evidence.failures import Batch
from nbguard.isolation.sandbox import Sandbox
from nbguard.isolation.tensors import checksum
from nbguard.ranks.lockstep import Lockstep, OutOfStep, Peers
from nbguard.rehearsal import paths
from nbguard.rehearsal.loop import Call, Rehearsal
from nbguard.rehearsal.recorder import Recorder

STEPS = 4
COUNTING_SECONDS = 5.0


class RankRehearsal(Rehearsal):
    """Every choice that decides how many collectives there are must come out the same on all ranks."""

    def __init__(
        self,
        trainer: Any,
        tokenizer: Any,
        recorder: Recorder,
        sandbox: Sandbox,
        peers: Peers | None,
        dealt: list[Batch] | None = None,
        while_waiting: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(trainer, tokenizer, recorder, sandbox)
        self._peers, self._dealt, self._while_waiting = peers, dealt, while_waiting or recorder.clock.check
        self.lane = Lane(trainer.args.process_index)
        self.fixed_steps = recorder.options.steps or STEPS

    def run(self, call: Call) -> None:
        lane, evidence = self.lane, self.evidence
        with contextlib.ExitStack() as stack:
            if self._peers is None:  # XLA has no store, so its ranks share no scratch folder either
                self.trainer.args.load_best_model_at_end = False
                self.recorder.note_limit(
                    "the ranks' collectives, and loading the best model: XLA's ranks cannot be compared"
                )
            else:
                lockstep = Lockstep(
                    self._peers, lane, self.trainer.model, lambda: self.recorder.stage, self._while_waiting
                )
                stack.callback(lockstep.leave)
                stack.enter_context(lockstep)
            stack.callback(self._fill_lane)
            with contextlib.suppress(OutOfStep):
                super().run(call)
        if lane.stuck_at is None and evidence.ranks.strategy not in ("ZeRO-3", "FSDP") and evidence.learning.steps:
            trainable = ((name, p) for name, p in self.trainer.model.named_parameters() if p.requires_grad)
            lane.checksums = {name: checksum(parameter) for name, parameter in trainable}
        lane.is_done = True

    def _fill_lane(self) -> None:
        lane, evidence = self.lane, self.evidence
        lane.steps, lane.failures, lane.missed = evidence.learning.steps, list(evidence.failures), dict(evidence.missed)
        # DDP complains one step after the batch at fault.
        steps = [step for step in evidence.learning.micro_steps if step.loss is not None or not lane.failures]
        lane.batch = steps[-1].batch if steps else None
        lane.stage = lane.stuck_at.stage if lane.stuck_at else next(reversed(evidence.reached), "start")

    def choose_batches(self, loader: Any, most: int) -> list[Batch] | None:
        """Unlike rows go to different ranks in the same step. A stream is left to its own order."""
        if loader is None or loader.batch_sampler is None:
            return None
        if isinstance(loader.dataset, torch.utils.data.IterableDataset):
            self._count_own_batches(loader)
            return None
        batches = self._dealt if self._dealt is not None else self._survey_alone(loader, most)
        if not batches:
            return None
        turn = self.lane.rank % len(batches)
        return batches[turn:] + batches[:turn]

    def _survey_alone(self, loader: Any, most: int) -> list[Batch]:
        self.survey.read(TRAIN, loader, self.trainer.train_dataset, most)
        data, run = self.evidence.data[TRAIN], self.evidence.run
        drawn = run.total * run.accumulation * self.evidence.ranks.count if run else 0
        unlike = paths.unlike_batches(data, self.trainer.args.per_device_train_batch_size, drawn)
        return [*(batch for batch, expected in unlike if expected >= 0.5), *data.plan]

    def _count_own_batches(self, loader: Any) -> None:
        run, deadline = self.evidence.run, time.monotonic() + COUNTING_SECONDS
        if run is None or compat.is_dealt_by_main_process(self.trainer):
            return
        needed, rows = run.total * run.accumulation * loader.batch_size, 0
        for rows, _ in enumerate(itertools.islice(loader.dataset, needed), 1):  # noqa: B007
            if time.monotonic() > deadline:
                return
        self.lane.stream_batches = -(-rows // loader.batch_size)

    def progress_lane(self) -> Lane:
        return dataclasses.replace(self.lane, stage=self.recorder.stage, steps=self.evidence.learning.steps)
