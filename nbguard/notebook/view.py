"""The report as an output of its own, so that it is saved with the notebook and needs no widget front end."""

from __future__ import annotations

import uuid
from typing import Any

from nbguard.report import markup, text
from nbguard.report.model import Report
from nbguard.views import View


class NotebookView(View):
    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub  # the shell's own is muted during a rehearsal
        self._id = uuid.uuid4().hex
        self._is_displayed = False

    def show(self, report: Report) -> None:
        bundle = {"text/html": markup.fragment(report), "text/plain": text.plain(report)}
        self._publisher.publish(bundle, {}, transient={"display_id": self._id}, update=self._is_displayed)
        self._is_displayed = True
