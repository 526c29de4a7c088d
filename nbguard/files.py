"""Checks of a file or folder alone, without a Trainer."""

from __future__ import annotations

from pathlib import Path

from nbguard import __version__, rules
from nbguard.errors import UsageError
from nbguard.evidence import Evidence
from nbguard.inspection.checkpoint import read_for_resuming
from nbguard.inspection.deepspeed.resolving import Context, resolve
from nbguard.report import panels
from nbguard.report.model import SEVERITIES, Panel, Report, Stage
from nbguard.report.redaction import redacted
from nbguard.report.words import count, size


def _report(evidence: Evidence, stages: dict[str, tuple[str, ...]], all_is_well: str) -> Report:
    """`stages` names the finding codes, or their beginnings, that belong to each."""
    judgement = rules.judge(evidence)
    findings = sorted(judgement.findings, key=lambda finding: SEVERITIES.index(finding.severity))
    report = Report(findings=findings, not_checked=judgement.broken_rules, gaps=bool(judgement.broken_rules))
    for name, codes in stages.items():
        severities = {finding.severity for finding in findings if finding.code.startswith(codes)}
        report.stages.append(Stage(name, "fail" if "fail" in severities else "warn" if "warn" in severities else "ok"))
    report.headline = all_is_well if report.verdict == "pass" or not findings else findings[0].title
    report.panels, report.versions = panels.all_of(evidence), {"nbguard": __version__}
    return Report.from_dict(redacted(report.to_dict(), ()))


def check_deepspeed(path: str, ranks: int | None) -> Report:
    config = resolve(path, Context(ranks))
    if config.written is None:
        raise UsageError(f"The Trainer cannot read {config.name}: {config.problems[0].message}.")
    report = _report(
        Evidence(deepspeed=config), {"configuration": ("deepspeed",)}, f"No fault was found in {config.name}."
    )
    report.not_checked.append("agreement with the training arguments: `nbguard run` checks that")
    report.not_checked += ["`train_batch_size` against the number of processes: add `--ranks N`"] * (ranks is None)
    return report


def check_checkpoint(path: Path) -> Report:
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    try:
        folder = read_for_resuming(path, "", {})
    except OSError as error:
        raise UsageError(f"{error.filename or path} cannot be read: {str(error.strerror).lower()}.") from None
    stages: dict[str, tuple[str, ...]] = {
        "load": ("folder-cannot-be-loaded",),
        "decode": ("folder-has-no-vocabulary",),
        "resume": ("folder-cannot-be-resumed",),
    }
    can = (
        "loaded" + ", and decoded with" * folder.has_vocabulary + ", and resumed from" * (not folder.missing_for_resume)
    )
    report = _report(Evidence(folder=folder), stages, f"{path} can be {can}.")
    for stage, applies in zip(report.stages[1:], (folder.has_vocabulary, not folder.missing_for_resume)):
        stage.status = (
            "not checked" if stage.status == "ok" and (not applies or report.verdict == "fail") else stage.status
        )
    rows = [[name, size(length)] for name, length in list(folder.files.items())[:40]]
    summary = (
        f"{count(len(folder.files), 'file')}, {size(sum(folder.files.values()))}, "
        f"{count(len(folder.tensors), 'tensor')} in safetensors headers"
    )
    report.panels += [Panel("Files", summary, ["name", "size"], rows)] * bool(rows)
    report.not_checked.append("the values of the weights: only names and headers are read")
    return report
