"""The command line. It exits with 0 for pass or warn, 1 for fail, and 2 for incomplete or a wrong call."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from pathlib import Path

from nbguard import __version__, files, options, rules, scripts
from nbguard.errors import UsageError
from nbguard.report.model import Report
from nbguard.report.text import printable
from nbguard.views import TerminalView, View

EXIT = {"pass": 0, "warn": 0, "fail": 1, "incomplete": 2}
INTERRUPTED = 130


def _parser() -> argparse.ArgumentParser:
    parser = options.Parser(
        prog="nbguard", description="Check a Hugging Face Trainer before a long run.", epilog=__doc__.partition(". ")[2]
    )
    parser.add_argument("--version", action="version", version=f"nbguard {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser(
        "run",
        help="run a script or notebook up to its first train(), and check that",
        epilog="What follows -- goes to the script.",
    )
    run.add_argument("file", type=Path, help="a .py or .ipynb file, unchanged")
    options.add_flags(run)
    deepspeed = commands.add_parser("deepspeed", help="check a DeepSpeed configuration alone")
    deepspeed.add_argument("config", help="a JSON file")
    deepspeed.add_argument("--ranks", type=int, metavar="N", help="the number of processes that it will run on")
    checkpoint = commands.add_parser(
        "checkpoint", help="say whether a folder can be loaded, decoded with and resumed from"
    )
    checkpoint.add_argument("path", type=Path)
    for command in (run, deepspeed, checkpoint):
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument("--html", type=Path, metavar="FILE", help="also write the report as a page")
    explain = commands.add_parser("explain", help="show a finding code's page, or list the codes")
    explain.add_argument("code", nargs="?")
    return parser


def _check(flags: argparse.Namespace, passed_on: list[str], view: View) -> Report:
    if flags.command == "run":
        # Standard output is for the JSON alone.
        with contextlib.redirect_stdout(sys.stderr if flags.json else sys.stdout):
            return scripts.run(flags.file, passed_on, options.from_flags(flags), flags.train, view)
    if flags.command == "deepspeed":
        report = files.check_deepspeed(flags.config, options.Options(ranks=flags.ranks).ranks)
    else:
        report = files.check_checkpoint(flags.path)
    view.show(report)
    return report


def _main(words: list[str]) -> int:
    own = words[: words.index("--")] if "--" in words else words
    flags = _parser().parse_args(own)
    if flags.command == "explain":
        titles = (f"{code}: {rule.page.splitlines()[0]}" for code, rule in rules.pages().items())
        print(rules.page_of(flags.code) if flags.code else "\n".join(titles))
        return 0
    if flags.html and not flags.html.parent.is_dir():
        raise UsageError(f"{flags.html} cannot be written: there is no folder {flags.html.parent}.")
    report = _check(flags, words[len(own) + 1 :], View() if flags.json else TerminalView())
    if os.environ.get("RANK", "0") == "0":
        if flags.json:
            print(json.dumps(report.to_dict(), indent=2))
        if flags.html:
            flags.html.write_text(report.to_html(), encoding="utf-8")
    return EXIT[report.verdict]


def main(words: list[str] | None = None) -> int:
    try:
        return _main(sys.argv[1:] if words is None else words)
    except UsageError as error:
        print(f"nbguard: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return INTERRUPTED
