"""What a check may be told, from Python, a magic or the command line."""

from __future__ import annotations

import argparse
import difflib
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NoReturn

from nbguard.errors import UsageError

STAGES = ("setup", "data", "train", "evaluate", "metrics", "save", "finish", "reload", "resume", "ranks")
SKIPPABLE = tuple(stage for stage in STAGES if stage not in ("setup", "finish"))
DEFAULT_BUDGET = 120.0


@dataclass(frozen=True)
class Options:
    steps: int | None = None
    budget: float = DEFAULT_BUDGET
    ignore: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    fix: bool = False
    ranks: int | None = None

    def __post_init__(self) -> None:
        from nbguard.rules import pages

        for name in ("steps", "ranks"):
            count = getattr(self, name)
            if count is not None and (not isinstance(count, int) or count < 1):
                raise UsageError(f"{name} must be a whole number of 1 or more, not {count!r}.")
        if not isinstance(self.budget, int | float) or not self.budget > 0:
            raise UsageError(f"budget must be a number of seconds above 0, not {self.budget!r}.")
        for stage in self.skip:
            require_known(stage, SKIPPABLE, "stage to skip", f"Choose from {', '.join(SKIPPABLE)}.")
        for code in self.ignore:
            require_known(code, pages(), "finding code", "Use the code as the report shows it.")


def require_known(name: str, known: Collection[str], what: str, otherwise: str) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        raise UsageError(f"{name!r} is no {what}. " + (f"Did you mean {close[0]}?" if close else otherwise))


def names(given: str | Iterable[str]) -> tuple[str, ...]:
    """One name, several, or several with commas between them."""
    parts = [given] if isinstance(given, str) else given
    return tuple(name.strip() for part in parts for name in part.split(",") if name.strip())


class Parser(argparse.ArgumentParser):
    """Reports a wrong call in one line."""

    def error(self, message: str) -> NoReturn:
        flags = ", ".join(flag for flag in self._option_string_actions if flag.startswith("--"))
        raise UsageError(f"{message}. {self.prog} takes {flags}.")


def add_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--train", action="store_true", help="unless the verdict is fail, go on to the real training")
    flag("--fix", action="store_true", help="apply the safe fixes that a second rehearsal confirms")
    flag("--ranks", type=int, metavar="N", help="also rehearse on N real processes")
    flag("--steps", type=int, metavar="N", help="optimizer steps to rehearse (default: what the data needs, 3 to 8)")
    flag("--budget", type=float, default=DEFAULT_BUDGET, metavar="SECONDS", help="time limit (default: %(default)g)")
    flag("--ignore", action="append", default=[], metavar="CODE", help="silence a finding; may be repeated")
    flag("--skip", action="append", default=[], metavar="STAGE", help=f"leave out one of {', '.join(SKIPPABLE)}")


def from_flags(flags: argparse.Namespace) -> Options:
    return Options(flags.steps, flags.budget, names(flags.ignore), names(flags.skip), flags.fix, flags.ranks)
