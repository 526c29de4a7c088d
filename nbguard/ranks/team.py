"""A check that is called on ranks that are already running, as under `torchrun` or `notebook_launcher`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from nbguard.errors import CannotRehearse
from nbguard.evidence import Evidence
from nbguard.evidence.distributed import Collective, Lane
from nbguard.evidence.failures import Frame
from nbguard.isolation.interrupts import Clock
from nbguard.isolation.scratch import Scratch
from nbguard.ranks.lockstep import LEFT, Peers
from nbguard.report.model import Report
from nbguard.report.words import clipped

PATIENCE_SECONDS = 60  # past the budget, for the slowest rank to put its state back


class Team:
    def __init__(self, clock: Clock) -> None:
        self.peers, self._clock = Peers(), clock
        self._owns_scratch = self._has_met = False

    def _exchange(self, topic: str, value: object) -> list[Any]:
        def while_waiting() -> None:
            if self._clock.remaining < -PATIENCE_SECONDS:
                raise CannotRehearse("another rank did not answer; call the check on every rank")

        return self.peers.exchange(topic, value, while_waiting)

    @contextlib.contextmanager
    def sharing_scratch(self) -> Iterator[Scratch]:
        """The ranks of one machine save into one folder, as they will in the real run."""
        with contextlib.closing(Scratch()) as own:
            first = next(Path(path) for path in self._exchange("scratch", str(own.path)) if Path(path).is_dir())
            self._owns_scratch = first == own.path
            try:
                yield own if self._owns_scratch else Scratch(first)
            finally:
                if not self._has_met:  # this rank never began, and the others must not wait for it
                    self.peers.post("collective-1", Collective(LEFT))
                    self.meet(Lane(self.peers.rank, missed={"start": "its rehearsal could not begin"}), Evidence())

    def meet(self, lane: Lane, evidence: Evidence) -> bool:
        """Once all have ended their rehearsal, one of them may put the files back."""
        self._has_met, lane.is_done = True, True
        with contextlib.suppress(CannotRehearse):
            evidence.ranks.lanes, evidence.ranks.backend = self._exchange("lane", lane), dist.get_backend()
        evidence.reached["ranks"] = 0.0
        return self._owns_scratch

    def first_ranks(self, report: Report) -> Report:
        """Every rank must come to the same verdict, or some would train and others not."""
        with contextlib.suppress(CannotRehearse):
            return Report.from_dict(self._exchange("report", report.to_dict())[0])
        return report


def _is_distributed(frame: Frame) -> bool:
    """Every traceback passes through the wrappers' `forward`. Other functions of theirs mean a complaint."""
    is_library = frame.module.startswith(("deepspeed", "torch.distributed", "torch.nn.parallel", "accelerate.utils"))
    return is_library and not re.search("forward$|wrapped_fn|__call__", frame.function.replace("_pre_forward", "check"))


def merge_lanes(evidence: Evidence) -> None:
    """What only the ranks met joins the evidence. A failure that follows from a peer's death does not."""
    lanes = evidence.ranks.lanes
    has_death = any(lane.exit_code is not None for lane in lanes)
    for lane in lanes:
        for failure in () if has_death else lane.failures:
            if (
                not failure.place
                and not any(map(_is_distributed, failure.frames))
                and not failure.is_out_of_memory
                and evidence.ranks.were_started
            ):
                reason = "which may come from sending the Trainer there"
                evidence.missed["ranks"] = f"rank {lane.rank} raised {clipped(failure.error, 160)}, {reason}"
            elif all((known.kind, known.place) != (failure.kind, failure.place) for known in evidence.failures):
                failure.rank = lane.rank
                evidence.failures.append(failure)
        reasons = [why for stage, why in lane.missed.items() if stage in ("start", "train", "evaluate", "save")]
        if lane.exit_code is not None:
            evidence.missed["ranks"] = f"rank {lane.rank} ended with the status {lane.exit_code}"
        elif reasons and lane.stuck_at is None and not has_death:
            evidence.missed.setdefault("ranks", f"on rank {lane.rank}, {reasons[0]}")
