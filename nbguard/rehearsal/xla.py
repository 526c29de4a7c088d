"""Counts XLA's compilations and fallbacks, and finds the lines at which it has to stop and compute."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterator
from types import FrameType

from nbguard import sources
from nbguard.evidence.hardware import Sync, Xla
from nbguard.isolation.operations import Operations

STEPS = 8  # enough to tell warming up from recompiling without end


def _caller() -> FrameType:
    """The nearest frame outside torch and nbguard."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "nbguard", "contextlib"):
        frame = frame.f_back
    return frame


class XlaProbe:
    def __init__(self, evidence: Xla, operations: Operations) -> None:
        from torch_xla.debug import metrics

        self._metrics, self._evidence, self._operations = metrics, evidence, operations
        self._at_step_start: tuple[int, Counter[str]] | None = None
        self._is_quiet = True

    def _compilations(self) -> int:
        return self._metrics.counter_value("UncachedCompile") or 0

    def _executions(self) -> int:
        return self._compilations() + (self._metrics.counter_value("CachedCompile") or 0)

    def _fallbacks(self) -> Counter[str]:
        names = [name for name in self._metrics.counter_names() if name.startswith("aten::")]
        return Counter({name: self._metrics.counter_value(name) or 0 for name in names})

    def end_quiet(self) -> None:
        """A log, an evaluation or a save compiles graphs of its own."""
        self._is_quiet = False

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """A step is computed when the next batch is fetched, so it is counted up to the start of the next."""
        evidence, now = self._evidence, (self._compilations(), self._fallbacks())
        if self._at_step_start is not None:
            evidence.compilations.append(now[0] - self._at_step_start[0])
            evidence.fallbacks.append(dict(now[1] - self._at_step_start[1]))
            evidence.quiet_steps += self._is_quiet
        self._at_step_start = now
        if timing := self._metrics.metric_data("CompileTime"):
            evidence.seconds_per_compilation = timing[1] / max(timing[0], 1) / 1e9
        executions, fallbacks = self._executions(), now[1]

        def after(operation: str) -> None:
            nonlocal executions, fallbacks
            if self._executions() != executions:
                executions, before, fallbacks = self._executions(), fallbacks, self._fallbacks()
                self._note_sync(operation, sorted(fallbacks - before), number)

        self._operations.after = after
        try:
            yield
        finally:
            self._operations.after = None

    def _note_sync(self, operation: str, fallbacks: list[str], step: int) -> None:
        frame = _caller()
        place = sources.place(frame.f_code.co_filename, frame.f_lineno)
        sync = next((known for known in self._evidence.syncs if known.place == place), None)
        if sync is None:
            is_user = sources.is_user_code(frame.f_code.co_filename, frame.f_globals.get("__name__"))
            self._evidence.syncs.append(sync := Sync(place, operation, is_user, fallbacks))
        sync.steps.add(step)
        sync.times += 1

    @contextlib.contextmanager
    def evaluation_step(self) -> Iterator[None]:
        evidence, before = self._evidence, (self._compilations(), self._executions(), self._fallbacks())
        try:
            yield
        finally:
            evidence.evaluation_compilations += self._compilations() - before[0]
            evidence.evaluation_executions = max(evidence.evaluation_executions, self._executions() - before[1])
            evidence.evaluation_fallbacks = dict(
                Counter(evidence.evaluation_fallbacks) + (self._fallbacks() - before[2])
            )
