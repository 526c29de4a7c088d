"""The report as an output of its own, so that it is saved with the notebook and needs no widget front end."""

from __future__ import annotations

import uuid
from typing import TYPE_CHECKING, Any

from nbguard.report import markup, text
from nbguard.report.model import Report
from nbguard.views import View

if TYPE_CHECKING:
    from nbguard.fixes.repair import Repair


class NotebookView(View):
    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub  # the shell's own is muted during a rehearsal
        self._id = uuid.uuid4().hex
        self._is_displayed = False

    def show(self, report: Report) -> None:
        bundle = {"text/html": markup.fragment(report), "text/plain": text.plain(report)}
        self._publisher.publish(bundle, {}, transient={"display_id": self._id}, update=self._is_displayed)
        self._is_displayed = True

    def offer(self, repair: Repair) -> None:
        # Saved widget state troubles other tools, so a report with nothing to act on gets none.
        if repair.report.verdict != "pass" or repair.report.findings or repair.report.changes:
            from nbguard.notebook.widgets import Controls

            self._publisher.publish(Controls(repair, self).bundle(), {})
