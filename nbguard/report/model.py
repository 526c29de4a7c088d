"""A report as plain data. `to_dict` is the stored format, described in docs/reference.md."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from nbguard.errors import CheckFailed, UsageError
from nbguard.patching import python_random_kept

SCHEMA = 1
SEVERITIES = ("fail", "warn", "info")  # in the order in which findings are shown

Severity = Literal["info", "warn", "fail"]
Status = Literal["waiting", "running", "ok", "warn", "fail", "not checked", "not in this run"]
Verdict = Literal["pass", "warn", "fail", "incomplete"]


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    source: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass
class Remedy:
    """Names an action of `nbguard.fixes`. Only a safe one is applied without being asked for by name."""

    action: str
    arguments: dict[str, Any] = field(default_factory=dict)
    safe: bool = True


@dataclass
class Finding:
    """`fix` is advice, then after a blank line the code to paste."""

    code: str
    severity: Severity
    title: str
    detail: str
    fix: str
    stage: str = "setup"
    place: Place | None = None
    traceback: str = ""
    remedy: Remedy | None = None


@dataclass
class Stage:
    """A report is incomplete when a required stage was not checked."""

    name: str
    status: Status = "waiting"
    note: str = ""
    required: bool = False


@dataclass
class Panel:
    """A folded section: a summary line, and any of a table, gauges, marked text and a curve."""

    title: str
    summary: str
    columns: list[str] = field(default_factory=list)
    rows: list[list[str]] = field(default_factory=list)
    gauges: list[list[Any]] = field(default_factory=list)  # label, share from 0 to 1
    spans: list[list[Any]] = field(default_factory=list)  # text, marked
    curve: list[list[float]] = field(default_factory=list)  # step, learning rate
    notes: list[str] = field(default_factory=list)


@dataclass
class Change:
    """A fix that was tried on the live objects."""

    code: str
    kept: bool
    what: str
    outcome: str
    permanent: str


@dataclass(repr=False)
class Report:
    """What a check found."""

    headline: str = ""
    findings: list[Finding] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    panels: list[Panel] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    finished: bool = True
    gaps: bool = False
    withheld: bool = False
    restored: bool | None = None

    @property
    def verdict(self) -> Verdict:
        severities = {finding.severity for finding in self.findings}
        if "fail" in severities:
            return "fail"
        missed = any(stage.required and stage.status == "not checked" for stage in self.stages)
        if missed or self.gaps or not self.finished:
            return "incomplete"
        return "warn" if "warn" in severities else "pass"

    @python_random_kept()
    def raise_on_fail(self) -> None:
        """Raise `CheckFailed`, with a message of one line, if the verdict is `fail`."""
        if self.verdict == "fail":
            from nbguard.report.text import printable

            codes = dict.fromkeys(finding.code for finding in self.findings if finding.severity == "fail")
            raise CheckFailed(f"{printable(self.headline)} ({', '.join(codes)})")

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, "verdict": self.verdict, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Report:
        """Open what `to_dict` gave."""
        if stored.get("schema") != SCHEMA:
            raise UsageError(f"This nbguard reads reports of schema {SCHEMA}, not {stored.get('schema')!r}.")
        values = {key: value for key, value in stored.items() if key not in ("schema", "verdict")}
        values["findings"] = [_finding(**finding) for finding in stored["findings"]]
        for key, kind in (("stages", Stage), ("panels", Panel), ("changes", Change)):
            values[key] = [kind(**part) for part in stored[key]]
        return cls(**values)

    @python_random_kept()
    def to_html(self) -> str:
        """One page that needs no other file."""
        from nbguard.report.markup import page

        return page(self)

    @python_random_kept()
    def to_markdown(self) -> str:
        from nbguard.report.markup import markdown

        return markdown(self)

    @python_random_kept()
    def __str__(self) -> str:
        from nbguard.report.text import plain

        return plain(self)

    def __repr__(self) -> str:
        return f"<Report {self.verdict}: {', '.join(finding.code for finding in self.findings) or 'no findings'}>"


def _finding(place: dict[str, Any] | None, remedy: dict[str, Any] | None, **rest: Any) -> Finding:
    return Finding(place=Place(**place) if place else None, remedy=Remedy(**remedy) if remedy else None, **rest)
