"""The report as HTML and as Markdown. Whatever came from the user is escaped on the way."""

from __future__ import annotations

import functools
import re

import jinja2
from markupsafe import Markup, escape

from nbguard.report import text
from nbguard.report.model import Report

INLINE_CODE = re.compile(r"`([^`\n]+)`")
CURVE_WIDTH, CURVE_HEIGHT = 560, 90


def _html_prose(prose: str) -> Markup:
    return Markup(INLINE_CODE.sub(r"<code>\1</code>", str(escape(text.printable(prose)))))


def _markdown_literal(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&#~$!@])", r"\\\1", text.printable(words).replace("\n", " "))


def _markdown_prose(prose: str) -> str:
    parts = INLINE_CODE.split(prose)
    spans = (f"`{text.printable(part)}`" if n % 2 else _markdown_literal(part) for n, part in enumerate(parts))
    return "".join(spans)


def _fenced(code: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{text.printable(code)}\n{fence}"


def _polyline(curve: list[list[float]]) -> str:
    first, last, peak = curve[0][0], curve[-1][0], max(rate for _, rate in curve) or 1
    across = CURVE_WIDTH / max(last - first, 1)
    return " ".join(f"{(step - first) * across:.1f},{CURVE_HEIGHT * (1 - rate / peak):.1f}" for step, rate in curve)


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nbguard.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        prose=_html_prose,
        printable=text.printable,
        literal=_markdown_literal,
        markdown=_markdown_prose,
        fenced=_fenced,
        polyline=_polyline,
    )
    environment.globals.update(
        label=text.label, aside=text.aside, split_fix=text.split_fix, width=CURVE_WIDTH, height=CURVE_HEIGHT
    )
    return environment


def fragment(report: Report) -> str:
    return _templates().get_template("report.html").render(report=report)


def page(report: Report) -> str:
    return _templates().get_template("page.html").render(report=report)


def markdown(report: Report) -> str:
    return _templates().get_template("report.md").render(report=report)
