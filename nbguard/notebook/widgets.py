"""The buttons under a report. Core ipywidgets only, since any other kind switches Colab's widget manager."""

from __future__ import annotations

import base64
import functools
import html
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from nbguard import session
from nbguard.fixes import patches
from nbguard.fixes.repair import Repair
from nbguard.report.model import Finding
from nbguard.views import View

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
NEEDS_A_WAITING_CALL = {"resume_from"}


def _unused_path(suffix: str) -> Path:
    names = (f"nbguard-report{f'-{number}' if number > 1 else ''}{suffix}" for number in itertools.count(1))
    return next(path for path in map(Path, names) if not path.exists())


class Controls:
    def __init__(self, repair: Repair, view: View) -> None:
        self._repair, self._view = repair, view
        row = widgets.Layout(flex_flow="row wrap", align_items="center")
        self._snug = widgets.Layout(width="auto")
        self._fixes, self._status = widgets.HBox(layout=row), widgets.HTML()
        self._switches = {name: self._switch(patch) for name, patch in patches.PATCHES.items()}
        self._tools = [
            self._button("Check again", self._check_again),
            self._button("Export HTML", functools.partial(self._export, ".html")),
            self._button("Export Markdown", functools.partial(self._export, ".md")),
        ]
        tools = widgets.HBox([*self._tools, *self._switches.values()], layout=row)
        self.box = widgets.VBox([self._fixes, tools, self._status])
        self._refresh()

    def bundle(self) -> dict[str, Any]:
        """Its plain form is empty, so that a front end without widgets shows nothing at all."""
        return {WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": self.box.model_id}, "text/plain": ""}

    def _button(self, label: str, act: Callable[[], str], style: str = "") -> Any:
        button = widgets.Button(description=label, button_style=style, layout=self._snug)
        button.on_click(lambda _: self._perform(act))
        return button

    def _switch(self, patch: patches.Patch) -> Any:
        def on_change(change: dict[str, Any]) -> None:
            if change["new"] == patch.is_on:
                return
            if change["new"]:
                patches.apply([patch.name], [self._repair.request.trainer])
            else:
                patches.remove([patch.name])
            self._status.value = html.escape(str(patch))

        layout = widgets.Layout(width="auto", margin="6px 0 0 14px")
        switch = widgets.Checkbox(patch.is_on, description=f"{patch.name} patch", indent=False, layout=layout)
        switch.observe(on_change, "value")
        return switch

    def _perform(self, act: Callable[[], str]) -> None:
        for button in [*self._tools, *self._fixes.children]:
            button.disabled = True
        try:
            self._status.value = act()
        except (Exception, KeyboardInterrupt) as error:  # it would vanish in the front end's log
            self._status.value = html.escape(f"{type(error).__name__}: {error}")
        finally:
            self._refresh()

    def _refresh(self) -> None:
        report, old = self._repair.report, self._fixes.children
        fixable = {f.code: f for f in report.findings if f.remedy and f.remedy.action not in NEEDS_A_WAITING_CALL}
        self._fixes.children = [
            *(
                self._button(f"Apply: {code}", functools.partial(self._apply, f), "primary")
                for code, f in fixable.items()
            ),
            *(self._button(f"Undo: {c.code}", functools.partial(self._undo, c.code)) for c in report.changes if c.kept),
        ]
        for button in old:
            button.close()
        for button in self._tools:
            button.disabled = False
        for name, switch in self._switches.items():
            switch.value = patches.PATCHES[name].is_on

    def _publish(self, work: Callable[[], object]) -> None:
        try:
            work()
        finally:
            session.publish(self._repair.report, self._view)

    def _apply(self, finding: Finding) -> str:
        self._publish(lambda: self._repair.attempt([finding]))
        if any(change.kept and change.code == finding.code for change in self._repair.report.changes):
            return "Applied to the live objects. Call <code>train()</code> on this Trainer in a new cell."
        return "That fix did not hold, and was undone."

    def _undo(self, code: str) -> str:
        self._publish(lambda: self._repair.undo(code))
        return "Undone."

    def _check_again(self) -> str:
        self._publish(self._repair.check)
        return ""

    def _export(self, suffix: str) -> str:
        report, path = self._repair.report, _unused_path(suffix)
        content = (report.to_html() if suffix == ".html" else report.to_markdown()).encode()
        path.write_bytes(content)
        address = f"data:application/octet-stream;base64,{base64.b64encode(content).decode()}"
        return f'Saved as {path}. <a download="{path}" href="{address}"><u>Download it</u></a>'
