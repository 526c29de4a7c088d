"""Runs an unchanged script or notebook up to its first `train()`."""

from __future__ import annotations

import functools
import json
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nbguard import session
from nbguard.errors import NbguardError, UsageError
from nbguard.options import Options
from nbguard.patching import passing_on, replaced
from nbguard.report.model import Report
from nbguard.report.words import clipped
from nbguard.views import View
from nbguard.withholding import Withheld

OWN_MAGIC = re.compile(r"^%%?trainer_check\b.*|^%nbguard on\b.*", re.M)


def _code_cells(path: Path, content: bytes) -> list[str]:
    import nbformat

    try:
        notebook = nbformat.reads(json.dumps(json.loads(content)), as_version=4)
        return [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is no notebook, because it is not valid JSON: {clipped(str(error), 120)}.") from None
    except Exception as error:
        why = str(error) or "a value has a type that the notebook format does not allow"
        raise UsageError(f"{path} is JSON, but no notebook: {clipped(why, 120)}.") from None


def _notebook(path: Path, content: bytes) -> tuple[Callable[[], Any], dict[str, Any]]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    from nbguard.notebook.cells import run_source

    cells = _code_cells(path, content)
    shell = InteractiveShell.instance(config=Config(HistoryManager={"hist_file": ":memory:"}))
    shell.enable_gui = lambda gui=None: None  # for `%matplotlib`, there being no event loop

    def run_cells() -> dict[str, Any]:
        for number, cell in enumerate(cells, 1):
            # The command line's flags take the place of the notebook's own.
            run_source(shell, OWN_MAGIC.sub("# nbguard", cell), number, f"{path.name}, code cell {number}")
        return dict(shell.user_ns)

    return run_cells, shell.user_ns


def _script(path: Path, content: bytes) -> tuple[Callable[[], Any], dict[str, Any]]:
    try:
        compile(content, str(path), "exec")
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{path} is not Python source: {clipped(str(error), 120)}.") from None
    return functools.partial(passing_on, runpy.run_path, str(path), run_name="__main__"), {}


def run(path: Path, arguments: list[str], options: Options, then_train: bool, view: View) -> Report:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {str(error.strerror).lower()}.") from None
    execute, namespace = (_notebook if path.suffix.lower() == ".ipynb" else _script)(path, content)
    gate = session.Gate(options, namespace, view, then_train)
    with replaced(sys, "argv", [str(path), *arguments]), replaced(sys, "path", [str(path.resolve().parent), *sys.path]):
        try:
            with gate.watching():
                namespace = execute()
        except Withheld:
            pass
        except SystemExit as stop:
            if gate.report is None:
                raise UsageError(f"{path} exited with {stop.code or 0} before it called train().") from None
            if stop.code and not gate.report.withheld:
                raise
        except Exception as error:
            if not gate.has_seen_call and not isinstance(error, NbguardError):
                return session.report_on(error, options, namespace, view)
            if gate.report is None or not gate.report.withheld:
                raise
        if gate.report is not None:
            return gate.report
        if len(trainers := session.trainers_in(namespace)) != 1:
            raise UsageError(f"{path} ended without calling train() on a Trainer.")
        return session.check(session.only_trainer(trainers), options, namespace, view)
