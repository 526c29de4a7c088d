"""A Trainer that is built in processes forked by `notebook_launcher` or `torch_xla.launch`.

They inherit the interception of `train()`, check there, and leave the report in a file. The notebook's own process
only reads it, so its runtime is never started.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from nbguard.report.model import Report


class Mailbox:
    def __init__(self) -> None:
        self._owner = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"nbguard-report-{uuid.uuid4().hex}.json")

    @property
    def is_in_child(self) -> bool:
        return os.getpid() != self._owner

    def send(self, report: Report) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(report.to_dict()))
        draft.replace(self._path)

    def leave_quietly(self) -> None:
        """The launcher ends all its processes when one ends, so each waits until the report is out."""
        deadline = time.monotonic() + 10
        while not self._path.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115 (the process is about to end with a needless traceback)

    def receive(self) -> Report | None:
        if not self._path.exists():
            return None
        stored = json.loads(self._path.read_text())
        self._path.unlink()
        return Report.from_dict(stored)

    @contextlib.contextmanager
    def launcher_quieted(self) -> Iterator[None]:
        """The launcher takes a withheld `train()` for a crashed rank, and would say so at length."""
        loggers = [
            logging.getLogger(f"torch.{name}")
            for name in ("distributed.elastic.multiprocessing.api", "multiprocessing.spawn")
        ]

        def is_worth_saying(record: logging.LogRecord) -> bool:
            return not self._path.exists()

        with contextlib.ExitStack() as stack:
            for logger in loggers:
                logger.addFilter(is_worth_saying)
                stack.callback(logger.removeFilter, is_worth_saying)
            yield
