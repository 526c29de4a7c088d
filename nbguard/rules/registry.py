"""How a rule is declared. Its docstring is its page in the docs and in `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from nbguard.evidence import Evidence
from nbguard.evidence.failures import Failure
from nbguard.report.model import Finding, Place, Remedy, Severity

Check = TypeVar("Check", bound=Callable[[Evidence], Iterable[Finding]])
Explanation = TypeVar("Explanation", bound=Callable[[Failure, Evidence], Finding | None])


@dataclass(frozen=True)
class Rule:
    code: str
    function: Callable[..., Any]
    stage: str = ""
    covers: Callable[[Failure], bool] = lambda failure: False

    @property
    def page(self) -> str:
        return inspect.getdoc(self.function) or ""

    @property
    def topic(self) -> str:
        return self.function.__module__.rpartition(".")[2]


RULES: list[Rule] = []
CAUSES: list[Rule] = []


def rule(code: str, stage: str, covers: Callable[[Failure], bool] = Rule.covers) -> Callable[[Check], Check]:
    """A rule looks at all the evidence. When it fires, it also accounts for the exceptions that it `covers`."""

    def register(function: Check) -> Check:
        RULES.append(Rule(code, function, stage, covers))
        return function

    return register


def cause(code: str) -> Callable[[Explanation], Explanation]:
    """A cause is offered each exception. The first that knows it explains it."""

    def register(function: Explanation) -> Explanation:
        CAUSES.append(Rule(code, function))
        return function

    return register


def finding(
    severity: Severity,
    title: str,
    detail: str,
    advice: str,
    paste: str = "",
    place: Place | None = None,
    remedy: Remedy | None = None,
) -> Finding:
    fix = " ".join(advice.split()) + (f"\n\n{paste}" if paste else "")
    return Finding("", severity, title, detail, fix, place=place, remedy=remedy)
