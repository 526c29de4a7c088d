"""Ctrl-C and the time budget: both stop a rehearsal promptly, and neither can cut its restore short."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from nbguard.errors import CannotRehearse

REPEAT_SECONDS = 1.0  # a stop that the user's code swallowed is raised again, once unwinding has had its time


class Clock:
    """Stops are raised only inside `stoppable()`. Outside it they wait."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.started = time.monotonic()
        self.interrupted = False
        self._open = False
        self._raised_at = -REPEAT_SECONDS

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def remaining(self) -> float:
        return self.budget - self.elapsed

    def check(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt
        if self.remaining <= 0:
            raise CannotRehearse(f"the budget of {self.budget:g} s ran out; raise it with `--budget`")

    @contextlib.contextmanager
    def stoppable(self, allowed: bool = True) -> Iterator[None]:
        before, self._open = self._open, allowed
        try:
            if allowed:
                self.check()
            yield
        finally:
            self._open = before

    @contextlib.contextmanager
    def handling_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with contextlib.ExitStack() as stack:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_signal))
            if hasattr(signal, "setitimer") and not signal.getitimer(signal.ITIMER_REAL)[0]:
                stack.callback(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, self._on_signal))
                stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
                signal.setitimer(signal.ITIMER_REAL, min(max(self.remaining, 0.01), 1e6), REPEAT_SECONDS / 2)
            yield

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.interrupted |= number == signal.SIGINT
        if not self._open or self.elapsed - self._raised_at < REPEAT_SECONDS:
            return
        if number != signal.SIGINT and _is_importing(frame):
            return  # a half-imported module would stay broken
        self._raised_at = self.elapsed
        self.check()


def _is_importing(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None
