"""Reads the lines after `train()`, which are not run, for what will fail there once the training is over."""

from __future__ import annotations

import ast
import builtins
import difflib
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from nbguard import sources
from nbguard.evidence.setup import Missing, Tail, TailCall

UNKNOWN = object()
PLAIN = (bool, int, float, str, type(None), list, tuple, dict)
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def _after(block: list[ast.stmt], line: int) -> list[ast.stmt]:
    """The statements that follow the one on `line`, out to the end of its function or cell."""
    for position, statement in enumerate(block):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            parts = [getattr(statement, name, []) for name in ("body", "orelse", "finalbody")]
            inner = [following for part in parts for following in _after(part, line)]
            if isinstance(statement, SCOPES) or (inner and isinstance(inner[-1], ast.Return)):
                return inner
            if isinstance(statement, ast.Try):
                inner = statement.finalbody if statement.handlers else inner + statement.finalbody
            return inner + block[position + 1 :]
    return []


def _bound(node: ast.AST) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Load):
            yield part.id
        elif isinstance(part, ast.Attribute) and not isinstance(part.ctx, ast.Load):
            yield f".{part.attr}"
        elif isinstance(part, ast.alias):
            yield (part.asname or part.name).partition(".")[0]
        elif isinstance(part, ast.arg):
            yield part.arg
        elif isinstance(name := getattr(part, "name", None), str):
            yield name


class _Reader:
    def __init__(self, tail: Tail, trainer: Any, frame: FrameType, tree: ast.Module) -> None:
        self._tail, self._trainer, self._filename = tail, trainer, frame.f_code.co_filename
        self._variables = {**vars(builtins), **frame.f_globals, **frame.f_locals}
        statements = _after(tree.body, frame.f_lineno)
        self._rebound = {name for statement in statements for name in _bound(statement)}
        # The statement that trains, and anything that runs other code, may define names that cannot be seen from here.
        at_call = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign | ast.With)]
        self._rebound |= {
            name
            for node in at_call
            if node.lineno <= frame.f_lineno <= (node.end_lineno or 0) and not isinstance(node, ast.With)
            for name in _bound(node)
        }
        self._rebound |= {name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names}
        names = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
        self._sees_all_names = "*" not in self._rebound and names.isdisjoint({"get_ipython", "exec", "globals"})
        self._read(statements, certain=True)

    def _read(self, block: list[ast.stmt], certain: bool) -> bool:
        """Whether the lines after this block are still certain to run."""
        for statement in block:
            if isinstance(statement, ast.If):
                self._expression(statement.test, certain)
                choice = self._decide(statement.test)
                branches = {True: statement.body, False: statement.orelse}
                taken = branches.values() if choice is None else [branches[choice]]
                ends = [self._read(branch, certain and choice is not None) for branch in taken]
                leaves = any(isinstance(node, ast.Return | ast.Raise) for node in ast.walk(statement))
                certain = all(ends) if choice is not None else certain and not leaves
            elif isinstance(statement, ast.With):
                changes_outcome = any(
                    re.search("suppress|Gathered|summon", ast.unparse(item)) for item in statement.items
                )
                for item in statement.items:
                    self._expression(item.context_expr, certain)
                self._read(statement.body, certain and not changes_outcome)
            elif not isinstance(statement, SCOPES):
                is_compound = hasattr(statement, "body") or hasattr(statement, "cases")
                self._expression(statement, certain and not is_compound)
                if isinstance(statement, ast.Return | ast.Raise):
                    return False
        return certain

    def _decide(self, test: ast.expr) -> bool | None:
        """A test is evaluated only if it is made of plain variables and constants, and so runs none of their code."""
        allowed = (ast.Name, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Attribute)
        for node in ast.walk(test):
            if isinstance(node, ast.expr) and not isinstance(node, allowed):
                return None
        leaves = [node for node in ast.walk(test) if isinstance(node, ast.Name | ast.Attribute)]
        inner = {id(node.value) for node in leaves if isinstance(node, ast.Attribute)}
        if "state" in ast.unparse(test) or any(type(self._value(n)) not in PLAIN for n in leaves if id(n) not in inner):
            return None
        try:
            return bool(eval(compile(ast.Expression(test), "<test>", "eval"), dict(self._variables)))
        except TypeError:
            return None

    def _value(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name):
            return UNKNOWN if node.id in self._rebound else self._variables.get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute) and f".{node.attr}" not in self._rebound:
            return getattr(self._value(node.value), "__dict__", {}).get(node.attr, UNKNOWN)
        return UNKNOWN

    def _role(self, value: object) -> str:
        if value is self._trainer:
            return "trainer"
        if issubclass(type(value), PreTrainedTokenizerBase | ProcessorMixin):
            return "tokenizer"
        is_model = issubclass(type(value), torch.nn.Module) and any(value is m for m in self._trainer.model.modules())
        return "model" if is_model else ""

    def _expression(self, node: ast.AST, certain: bool) -> None:
        if isinstance(node, SCOPES):
            return
        if isinstance(node, ast.Name) and certain and self._sees_all_names:
            if node.id not in self._variables and node.id not in self._rebound:
                self._miss(node.id, node, list(self._variables))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            owner, method = self._value(node.func.value), node.func.attr
            if (role := self._role(owner)) and (certain or role == "tokenizer"):
                if hasattr(owner, method) or f".{method}" in self._rebound:
                    self._tail.calls.append(
                        TailCall(
                            role,
                            method,
                            sources.place(self._filename, node.lineno),
                            [str(k.arg) for k in node.keywords],
                        )
                    )
                elif certain:
                    self._miss(method, node, dir(owner), type(owner).__name__, role)
        may_be_skipped = isinstance(node, ast.BoolOp | ast.IfExp | ast.AnnAssign) or hasattr(node, "generators")
        for child in ast.iter_child_nodes(node):
            self._expression(child, certain and not may_be_skipped)

    def _miss(self, name: str, node: ast.expr, known: list[str], owner: str = "", role: str = "") -> None:
        close = difflib.get_close_matches(name, [other for other in known if not other.startswith("_")], n=1)
        place = sources.place(self._filename, node.lineno)
        self._tail.missing.append(Missing(name, place, owner, role, close[0] if close else ""))


def read_tail(trainer: Any, caller: FrameType | None) -> Tail:
    """`caller` is the frame that called `train()`. The functions around it are read too, out to the cell."""
    tail = Tail()
    for frame in sources.user_frames(caller):
        code = frame.f_code
        tail.place = tail.place or sources.place(code.co_filename, frame.f_lineno)
        try:
            _Reader(tail, trainer, frame, ast.parse("".join(linecache.getlines(code.co_filename))))
        except Exception as error:
            tail.gap = f"the lines after `train()`: nbguard failed with {error!r}. That is no fault of your run"
        if code.co_name.startswith(("<module>", "<cell line")):
            break
    return tail
