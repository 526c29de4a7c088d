"""`%%trainer_check` and `%trainer_check`."""

from __future__ import annotations

import argparse
from typing import Any

from IPython.core.error import UsageError as MagicUsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from IPython.utils.process import arg_split

from nbguard import interception, options, session
from nbguard.errors import NbguardError, UsageError
from nbguard.notebook import cells
from nbguard.withholding import Withheld


def _parser() -> argparse.ArgumentParser:
    parser = options.Parser(prog="%trainer_check", add_help=False, allow_abbrev=False)
    parser.add_argument("expression", nargs="*", help="the Trainer (default: the only one in the notebook)")
    options.add_flags(parser)
    return parser


@magics_class
class GuardMagics(Magics):
    @no_var_expand
    @line_cell_magic
    def trainer_check(self, line: str, cell: str | None = None) -> Any:
        __tracebackhide__ = True
        try:
            flags = _parser().parse_intermixed_args(arg_split(line.partition(" #")[0]))
            chosen, expression = options.from_flags(flags), " ".join(flags.expression)
            if cell is None:
                return self._check_live(self._named_trainer(expression, {}), chosen, flags.train)
            return self._check_cell(cell, expression, chosen, flags.train)
        except UsageError as error:
            raise MagicUsageError(str(error)) from None

    trainer_check.__doc__ = (
        "Rehearse a Trainer's run, put everything back, and report.\n\n"
        "As a cell magic it runs the cell, and rehearses its first train() call instead of running it.\n\n"
        + _parser().format_help()
    )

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
        return trainer.train(**kwargs) if then_train else None

    def _check_cell(self, body: str, expression: str, chosen: options.Options, then_train: bool) -> Any:
        __tracebackhide__ = True
        namespace, view = self.shell.user_ns, session.view()
        before = session.trainers_in(namespace)
        gate, value = session.Gate(chosen, namespace, view, then_train), None
        try:
            with interception.handled_by(gate):
                value = cells.run_body(self.shell, body)
        except Withheld:
            pass
        except NbguardError:
            raise
        except Exception as error:
            if gate.has_seen_call:
                raise  # the real run's, or that of a line after it
            session.report_on(error, chosen, namespace, view).raise_on_fail()
            raise
        if not gate.has_seen_call:
            return self._check_live(self._named_trainer(expression, before), chosen, then_train)
        if gate.report is not None:
            gate.report.raise_on_fail()
        return value
