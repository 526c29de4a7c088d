"""The functions that the package offers."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from nbguard import session
from nbguard.fixes import patches
from nbguard.options import DEFAULT_BUDGET, Options, names
from nbguard.report.model import Report


def check(
    trainer: object,
    *,
    steps: int | None = None,
    budget: float = DEFAULT_BUDGET,
    ignore: str | Iterable[str] = (),
    skip: str | Iterable[str] = (),
    fix: bool = False,
    ranks: int | None = None,
    resume_from_checkpoint: str | bool | None = None,
    show: bool = True,
) -> Report:
    """Rehearse `trainer.train()`, put everything back, and report.

    The options are those of `%%trainer_check`. A failed check does not raise: call `raise_on_fail()` on the report.
    """
    options = Options(steps, budget, names(ignore), names(skip), fix, ranks)
    caller = sys._getframe(1)
    kwargs = {"resume_from_checkpoint": resume_from_checkpoint} if resume_from_checkpoint else {}
    namespace = {**caller.f_globals, **caller.f_locals}
    return session.check(trainer, options, namespace, session.view(show), kwargs=kwargs)


def last_report() -> Report | None:
    """The report of the latest check in this process."""
    return session.latest


def patch(*names: str) -> list[str]:
    """Switch on the "decode" and "metrics" patches, or those named. Gives a line on the state of each."""
    caller = sys._getframe(1)
    patches.apply(names, session.trainers_in({**caller.f_globals, **caller.f_locals}).values())
    return patches.listing()


def unpatch(*names: str) -> list[str]:
    """Undo `patch`."""
    patches.remove(names)
    return patches.listing()
