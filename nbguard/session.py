"""What every front door shares: finding the Trainer, checking it, and deciding whether its `train()` may go on."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from nbguard import interception, sources, withholding
from nbguard.errors import UsageError
from nbguard.launching import Mailbox
from nbguard.options import Options
from nbguard.patching import python_random_kept
from nbguard.report.model import Report
from nbguard.report.words import listing
from nbguard.views import TerminalView, View

latest: Report | None = None
_cleared: int | None = None


@python_random_kept()
def view(show: bool = True) -> View:
    if not show:
        return View()
    if hasattr(shell := sources.shell(), "kernel"):
        from nbguard.notebook.view import NotebookView

        return NotebookView(shell)
    return TerminalView()


def is_trainer(thing: object) -> bool:
    module = sys.modules.get(interception.MODULE)
    return module is not None and issubclass(type(thing), module.Trainer)


def trainers_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """Each Trainer once, under its first name. Names with an underscore are IPython's history."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in list(namespace.items()):
        if is_trainer(value) and not name.startswith("_"):
            found.setdefault(id(value), (name, value))
    return dict(found.values())


def only_trainer(trainers: Mapping[str, Any]) -> Any:
    if not trainers:
        raise UsageError(
            "There is no Trainer to check. Make one, then run %trainer_check, or put %%trainer_check on top of "
            "the cell that calls train()."
        )
    if len(trainers) > 1:
        raise UsageError(
            f"There are several Trainers: {listing(trainers, 8)}. Name one, as in %trainer_check "
            f"{next(iter(trainers))}."
        )
    return next(iter(trainers.values()))


@python_random_kept()
def publish(report: Report, view: View) -> Report:
    global latest
    latest = report
    view.show(report)
    return report


@python_random_kept()
def check(
    trainer: Any,
    options: Options,
    namespace: Mapping[str, Any],
    view: View,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    caller: FrameType | None = None,
    then_train: bool | None = None,
) -> Report:
    """`then_train` is None where no `train()` call is waiting for the verdict."""
    if not is_trainer(trainer):
        what = f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        raise UsageError(
            f"nbguard checks a transformers Trainer, and this is {what}. Pass the object that you call train() on."
        )
    view = view if trainer.is_world_process_zero() else View()
    from nbguard import checking
    from nbguard.fixes.repair import Repair
    from nbguard.inspection.tail import read_tail
    from nbguard.rehearsal.loop import Call

    call = Call(args, {} if kwargs is None else kwargs)
    repair = Repair(checking.Request(trainer, options, namespace, call, read_tail(trainer, caller), view.show))
    try:
        report = repair.check()
        if options.fix:
            report = repair.apply_safe_fixes()
    except checking.Interrupted as interrupted:
        interrupted.report.withheld = then_train is not None
        publish(interrupted.report, view)
        raise
    report.withheld = then_train is False or (then_train is True and report.verdict == "fail")
    publish(report, view)
    view.offer(repair)
    return report


def grant_clearance(trainer: Any) -> None:
    """The `train()` call that comes next has just been checked."""
    global _cleared
    _cleared = id(trainer)


def take_clearance(trainer: Any) -> bool:
    global _cleared
    is_cleared, _cleared = _cleared == id(trainer), None
    return is_cleared


class Gate:
    """Checks the first `train()` call that it sees, and withholds it unless it is to go on."""

    def __init__(self, options: Options, namespace: Mapping[str, Any], view: View, then_train: bool) -> None:
        self._options, self._namespace, self._view, self._then_train = options, namespace, view, then_train
        self.mailbox = Mailbox()
        self.report: Report | None = None
        self.has_seen_call = False

    def __call__(self, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> None:
        __tracebackhide__ = True
        try:
            if is_first := not self.has_seen_call:
                self.has_seen_call = True
                self.report = self._check(trainer, args, kwargs, caller)
        finally:
            if self.report is None or self.report.withheld:
                withholding.protect(trainer)
        if self.report is None or self.report.withheld:
            raise withholding.Withheld
        if is_first:
            grant_clearance(trainer)

    def _check(self, trainer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Report:
        namespace, is_child = {**self._namespace, **caller.f_globals, **caller.f_locals}, self.mailbox.is_in_child
        view = View() if is_child else self._view
        report = check(trainer, self._options, namespace, view, args, kwargs, caller, self._then_train)
        if is_child:
            if trainer.is_world_process_zero():
                if not report.withheld:
                    print(f"nbguard: {report.verdict}. {report.headline}", flush=True)
                self.mailbox.send(report)
            if report.withheld:
                self.mailbox.leave_quietly()
        return report

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """In this process, and in those that a launcher forks from it."""
        __tracebackhide__ = True
        try:
            with interception.handled_by(self), self.mailbox.launcher_quieted():
                yield
        finally:
            if not self.has_seen_call and (report := self.mailbox.receive()) is not None:
                self.has_seen_call, self.report = True, publish(report, self._view)


@python_random_kept()
def report_on(error: BaseException, options: Options, namespace: Mapping[str, Any], view: View) -> Report:
    from nbguard import checking

    return publish(checking.report_on(error, options, namespace), view)
