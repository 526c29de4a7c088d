import json
from pathlib import Path

import pytest
import tiny

from nbguard import Report, UsageError

HOSTILE = "<script>alert(1)</script> \x1b[2J [bold]x[/bold] ![a](http://127.0.0.1/a) | ``` {{ 7*7 }}"


def raising(message, **args):
    def metric(prediction):
        raise RuntimeError(message)

    return tiny.check(tiny.classifier(args=args, compute_metrics=metric))


def test_the_users_text_stays_text():
    report = raising(HOSTILE)
    html, markdown, text = report.to_html(), report.to_markdown(), str(report)
    assert "<script" not in html and "&lt;script&gt;alert(1)" in html and "{{ 7*7 }}" in html
    prose, fenced = markdown.split("````text", 1)
    assert "\\<script\\>" in prose and "![a]" not in prose and "<script>" in fenced
    assert "[bold]x[/bold]" in text
    assert all("\x1b" not in output for output in (html, markdown, text))


def test_secrets_never_reach_a_report(monkeypatch):
    secrets = ["given-as-argument", "hf_" + "aB3" * 11, "from-the-environment", "typed-in-a-line"]
    monkeypatch.setenv("WANDB_API_KEY", secrets[2])
    report = raising(f"{secrets[:3]} login(token='{secrets[3]}')", hub_token=secrets[0])
    outputs = report.to_html() + report.to_markdown() + str(report) + json.dumps(report.to_dict())
    assert "[hidden]" in outputs and not [secret for secret in secrets if secret in outputs]


def test_json_opens_whole():
    report = raising("no")
    stored = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (stored["schema"], stored["verdict"]) == (1, "fail")
    assert {"code", "severity", "title", "detail", "fix", "traceback"} <= stored["findings"][0].keys()
    assert Report.from_dict(stored) == report
    with pytest.raises(UsageError, match="schema 1"):
        Report.from_dict({"schema": 99})


def test_a_report_stored_with_schema_1_still_opens():
    stored = json.loads((Path(__file__).parent / "data/report-schema-1.json").read_text())
    report = Report.from_dict(stored)
    assert {key: report.to_dict()[key] for key in stored} == stored
    assert "decode-padded-predictions" in report.to_html()


def test_the_report_says_where_things_are_and_reads_without_styles():
    report = tiny.passes(tiny.classifier())
    body = report.to_html().partition("</style>")[2]
    assert "PASS" in body and "train <b>ok</b>" in body and "restored and verified" in body
    [devices] = [panel for panel in report.panels if panel.title == "Devices"]
    assert all(word in devices.summary for word in ("model", "optimizer", "batches"))
