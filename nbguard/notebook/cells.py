"""Runs the body of a cell magic as if it were the cell, with the cell's own name and line numbers."""

from __future__ import annotations

import ast
from typing import Any

from nbguard import sources
from nbguard.patching import passing_on


def run_body(shell: Any, body: str) -> Any:
    """Gives the value of a last expression, as a cell does."""
    __tracebackhide__ = True
    raw = f"# %%trainer_check\n{body}"  # stands for the magic's line
    python, number = shell.transform_cell(raw), len(shell.history_manager.input_hist_raw) - 1
    filename = shell.compile.cache(python, number, raw_code=raw)
    sources.cell_names[filename] = f"Cell In[{number}]"
    tree = shell.transform_ast(passing_on(shell.compile.ast_parse, python, filename=filename))
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    passing_on(exec, shell.compile(tree, filename, "exec"), shell.user_global_ns, shell.user_ns)
    if last is None:
        return None
    value = passing_on(
        eval, shell.compile(ast.Expression(last.value), filename, "eval"), shell.user_global_ns, shell.user_ns
    )
    return None if body.rstrip().endswith(";") else value
