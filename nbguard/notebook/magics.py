"""`%%trainer_check`, `%trainer_check` and `%nbguard`."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.error import UsageError as MagicUsageError
from IPython.core.magic import Magics, line_cell_magic, line_magic, magics_class, no_var_expand
from IPython.utils.process import arg_split

from nbguard import options, session
from nbguard.errors import NbguardError, UsageError
from nbguard.notebook import cells, commands
from nbguard.withholding import Withheld


def _parser() -> argparse.ArgumentParser:
    parser = options.Parser(prog="%trainer_check", add_help=False, allow_abbrev=False)
    parser.add_argument("expression", nargs="*", help="the Trainer (default: the only one in the notebook)")
    options.add_flags(parser)
    return parser


def _words(line: str) -> list[str]:
    return list(arg_split(f" {line}".partition(" #")[0], strict=False))


@contextlib.contextmanager
def _as_magic_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise MagicUsageError(str(error)) from None


@magics_class
class GuardMagics(Magics):
    @no_var_expand
    @line_cell_magic
    def trainer_check(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        with _as_magic_errors():
            flags = _parser().parse_intermixed_args(_words(line))
            chosen, expression = options.from_flags(flags), " ".join(flags.expression)
            if cell is None:
                return self._check_live(self._named_trainer(expression, {}), chosen, flags.train)
            return self._check_cell(cell, expression, chosen, flags.train)

    trainer_check.__doc__ = (
        "Rehearse a Trainer's run, put everything back, and report.\n\n"
        "As a cell magic it runs the cell, and rehearses its first train() call instead of running it.\n\n"
        + _parser().format_help()
    )

    @no_var_expand
    @line_magic
    def nbguard(self, line: str) -> None:
        with _as_magic_errors():
            commands.run(_words(line), self.shell.user_ns)

    nbguard.__doc__ = commands.help_text()

    def _named_trainer(self, expression: str, before: dict[str, Any]) -> Any:
        if expression:
            try:
                return self.shell.ev(expression)
            except Exception as error:
                raise UsageError(f"{expression} gives {type(error).__name__}: {error}. Name a Trainer.") from None
        trainers = session.trainers_in(self.shell.user_ns)
        made = {name: new for name, new in trainers.items() if all(new is not old for old in before.values())}
        return session.only_trainer(made or trainers)

    def _check_live(self, trainer: Any, chosen: options.Options, then_train: bool) -> Any:
        __tracebackhide__ = True
        kwargs: dict[str, Any] = {}
        session.check(trainer, chosen, self.shell.user_ns, session.view(), kwargs=kwargs).raise_on_fail()
        if not then_train:
            return None
        session.grant_clearance(trainer)
        return trainer.train(**kwargs)

    def _check_cell(self, body: str, expression: str, chosen: options.Options, then_train: bool) -> Any:
        __tracebackhide__ = True
        namespace, view = self.shell.user_ns, session.view()
        before = session.trainers_in(namespace)
        gate, value = session.Gate(chosen, namespace, view, then_train), None
        try:
            with gate.watching():
                value = cells.run_body(self.shell, body)
        except Withheld:
            pass
        except NbguardError:
            raise
        except Exception as error:
            if not gate.has_seen_call:
                session.report_on(error, chosen, namespace, view).raise_on_fail()
            if gate.report is None or not gate.report.withheld:
                raise  # the real run's, or that of a line after it
        if not gate.has_seen_call:
            return self._check_live(self._named_trainer(expression, before), chosen, then_train)
        if gate.report is not None:
            gate.report.raise_on_fail()
        return value
