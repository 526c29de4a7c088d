"""Runs the body of a cell magic as if it were the cell, with the cell's own name and line numbers."""

from __future__ import annotations

import ast
from typing import Any

from nbguard import sources
from nbguard.patching import passing_on


def run_source(shell: Any, raw: str, number: int, label: str) -> Any:
    """Gives the value of a last expression, as a cell does. Unlike `run_cell`, it lets exceptions through."""
    __tracebackhide__ = True
    python, scopes = shell.transform_cell(raw), (shell.user_global_ns, shell.user_ns)
    filename = shell.compile.cache(python, number, raw_code=raw)
    sources.cell_names[filename] = label
    tree = shell.transform_ast(passing_on(shell.compile.ast_parse, python, filename=filename))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    with shell.builtin_trap:
        passing_on(exec, shell.compile(tree, filename, "exec"), *scopes)
        value = last and passing_on(eval, shell.compile(ast.Expression(last.value), filename, "eval"), *scopes)
    return None if raw.rstrip().endswith(";") else value


def run_body(shell: Any, body: str) -> Any:
    __tracebackhide__ = True
    number = len(shell.history_manager.input_hist_raw) - 1
    return run_source(shell, f"# %%trainer_check\n{body}", number, f"Cell In[{number}]")  # the magic's line counts
