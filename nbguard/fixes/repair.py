"""Tries a fix by rehearsing again, and keeps it only if the finding is gone and no new one came."""

from __future__ import annotations

import contextlib

from nbguard import checking
from nbguard.fixes import collating, modelling, patches  # noqa: F401 (the first two add their actions)
from nbguard.fixes.actions import ACTIONS, Target
from nbguard.inspection.setup import find_tokenizer
from nbguard.isolation import process
from nbguard.report.model import Change, Finding, Report
from nbguard.report.text import split_fix
from nbguard.report.words import clipped, quoted

MOST_ROUNDS = 3  # a crash can hide a second fault that has a safe fix too


def _alarms(report: Report) -> set[str]:
    return {finding.code for finding in report.findings if finding.severity != "info"}


def _unchecked(report: Report) -> set[str]:
    return {stage.name for stage in report.stages if stage.status == "not checked"}


def _safely_fixable(report: Report, codes: set[str]) -> list[Finding]:
    found = {f.code: f for f in report.findings if f.code in codes and f.remedy and f.remedy.safe}
    return list(found.values())


def _objection(before: Report, after: Report, findings: list[Finding]) -> str:
    if remaining := {finding.code for finding in findings} & {finding.code for finding in after.findings}:
        return f"{quoted(sorted(remaining))} was still there"
    if new := _alarms(after) - _alarms(before):
        return f"{quoted(sorted(new))} came up"
    if unseen := _unchecked(after) & ({finding.stage for finding in findings} | {"train"}):
        return f"the {sorted(unseen)[0]} stage could not be rehearsed"
    return ""


class Repair:
    """One Trainer's latest report, and the fixes that are in place on it."""

    def __init__(self, request: checking.Request) -> None:
        self.request = request
        self.report = Report()
        self._kept: dict[str, tuple[Change, Target]] = {}
        self._rejected: dict[str, Change] = {}

    def _rehearse(self) -> Report:
        if patches.METRICS.is_on:
            patches.guard_metric(self.request.trainer)
        return checking.run_check(self.request)

    def _settle(self, report: Report, seconds: float) -> Report:
        report.changes = [change for change, _ in self._kept.values()] + list(self._rejected.values())
        report.withheld, report.seconds, self.report = self.report.withheld, seconds, report
        return report

    def check(self) -> Report:
        report = self._rehearse()
        return self._settle(report, report.seconds)

    def apply_safe_fixes(self) -> Report:
        findings = _safely_fixable(self.report, _alarms(self.report))
        if findings and not self.attempt(findings) and len(findings) > 1:
            for finding in findings:
                if finding.code in _alarms(self.report):
                    self.attempt([finding])
        return self.report

    def attempt(self, findings: list[Finding]) -> bool:
        before = after = self.report
        tried: dict[str, tuple[Change, Target]] = {}
        fixed, seconds, objection = [], before.seconds, ""
        with contextlib.ExitStack() as rollback:
            for _ in range(MOST_ROUNDS):
                for finding in findings:
                    change, target = tried[finding.code] = self._prepare(finding)
                    rollback.callback(target.undo.close)
                    objection = objection or self._act(finding, change, target)
                if objection:
                    break
                fixed += findings
                after = self._rehearse()
                seconds += after.seconds
                findings = _safely_fixable(after, _alarms(after) - _alarms(before) - tried.keys())
                if not findings:
                    break
            if not (objection := objection or _objection(before, after, fixed)):
                rollback.pop_all()
        for code, (change, target) in tried.items():
            change.kept = not objection
            change.outcome = (
                f"That was undone, because {objection}." if objection else "A second rehearsal confirmed it."
            )
            self._rejected.pop(code, None)
            if objection:
                self._rejected[code] = change
            else:
                self._kept[code] = change, target
        self._settle(before if objection else after, seconds)
        return not objection

    def _prepare(self, finding: Finding) -> tuple[Change, Target]:
        request = self.request
        _, tokenizer = find_tokenizer(request.trainer, request.namespace)
        change = Change(finding.code, False, "The fix was tried.", "", split_fix(finding.fix)[1])
        return change, Target(request.trainer, tokenizer, request.call.kwargs)

    def _act(self, finding: Finding, change: Change, target: Target) -> str:
        assert finding.remedy is not None
        try:
            with process.silence(), process.random_states(target.trainer.args.device):
                change.what = ACTIONS[finding.remedy.action](target, **finding.remedy.arguments)
        except Exception as error:
            return f"it could not be applied ({type(error).__name__}: {clipped(str(error), 160)})"
        return ""

    def undo(self, code: str) -> Report:
        """Later fixes may stand on this one, so they are taken off first and then tried again by their buttons."""
        while code in self._kept:
            _, (_, target) = self._kept.popitem()
            target.undo.close()
        return self.check()
