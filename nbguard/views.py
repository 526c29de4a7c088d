"""Where a report is shown while it fills in, and when it is done."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TextIO

from nbguard.report.model import Report

if TYPE_CHECKING:
    from nbguard.fixes.repair import Repair


class View:
    """Shows nothing."""

    def show(self, report: Report) -> None:
        pass

    def offer(self, repair: Repair) -> None:
        """Offer the finished report's fixes, where there is a way to."""


class TerminalView(View):
    """Colour and progress only on a real terminal."""

    def __init__(self, file: TextIO | None = None) -> None:
        from rich.console import Console
        from rich.live import Live

        self._file = file or sys.stdout
        self._console = Console(file=self._file, force_jupyter=False)
        self._live = Live(
            console=self._console, transient=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )

    def show(self, report: Report) -> None:
        from nbguard.report import text

        if not self._file.isatty():
            if report.finished:
                print(text.plain(report), file=self._file, flush=True)
        elif report.finished:
            self._live.stop()
            self._console.print(text.renderable(report))
        else:
            self._live.start()
            self._live.update(text.renderable(report), refresh=True)
