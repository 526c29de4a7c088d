"""The report for a terminal."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from nbguard.report.model import Finding, Panel, Report
from nbguard.report.words import duration

STYLES = {"pass": "green", "ok": "green", "warn": "yellow", "fail": "bold red", "incomplete": "cyan", "info": "blue"}
CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Data must not move the cursor or recolour the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def label(report: Report) -> str:
    if not report.stages and not report.findings and not report.gaps:
        return "INFO"  # a view, not a check
    return report.verdict.upper() if report.finished else "CHECKING"


def aside(report: Report) -> str:
    if not report.finished or not report.seconds:
        return ""
    parts = [f"checked in {duration(report.seconds)}"]
    parts += ["state restored and verified"] * bool(report.restored) + ["model not trained"] * report.withheld
    return ", ".join(parts)


def split_fix(fix: str) -> tuple[str, str]:
    advice, _, code = fix.partition("\n\n")
    return advice, code


def _line(text: str, style: str = "", indent: int = 0) -> RenderableType:
    return Padding(Text(printable(text), style, overflow="fold"), (0, 0, 0, indent), expand=False)


def _finding(finding: Finding) -> Iterator[RenderableType]:
    where = f"  {finding.place}" if finding.place else ""
    yield Text.assemble("\n", (finding.severity.upper(), STYLES[finding.severity]), " ", finding.code, printable(where))
    yield _line(finding.title, "bold", 5)
    yield _line(finding.detail, indent=5)
    if finding.place and finding.place.source:
        yield _line(f"> {finding.place.source}", "dim", 5)
    advice, code = split_fix(finding.fix)
    yield _line(f"Fix: {advice}", indent=5)
    if code:
        yield _line(code, "green", 9)
    if finding.traceback:
        yield _line(finding.traceback, "dim", 5)


def _panel(panel: Panel, unfolded: bool) -> Iterator[RenderableType]:
    yield Text.assemble((f"{panel.title}: ", "bold"), printable(panel.summary))
    if unfolded and panel.rows:
        table = Table(box=None, padding=(0, 0, 0, 2))
        for column in panel.columns:
            table.add_column(Text(column), overflow="fold")
        for row in panel.rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        yield table
    if unfolded:
        yield from (_line(note, "dim", 2) for note in [*(name for name, _ in panel.gauges), *panel.notes])


def renderable(report: Report) -> RenderableType:
    style = STYLES[report.verdict]
    parts: list[RenderableType] = [Text.assemble((label(report), style), "  ", printable(report.headline))]
    parts.append(_line(aside(report), "dim"))
    strip = [Text.assemble(f"{s.name} ", (s.status, STYLES.get(s.status, "dim"))) for s in report.stages]
    parts += [Text(" | ").join(strip)] * bool(strip)
    for change in report.changes:
        parts.append(_line(f"\n{'FIXED' if change.kept else 'NOT FIXED'} {change.code}"))
        parts.append(_line(f"{change.what} {change.outcome}", indent=5))
        parts += [_line(change.permanent, "green", 9)] * change.kept
    parts += [part for finding in report.findings for part in _finding(finding)]
    parts.append(Text())
    parts += [part for panel in report.panels for part in _panel(panel, unfolded=not report.seconds)]
    parts += [_line(f"Ran: {'; '.join(report.ran)}")] * bool(report.ran)
    parts += [_line(f"Not checked: {reason}") for reason in report.not_checked]
    return Group(*parts)


def plain(report: Report) -> str:
    buffer = io.StringIO()
    Console(file=buffer, width=120, color_system=None, force_jupyter=False).print(renderable(report))
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
