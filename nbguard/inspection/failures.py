"""Turns a live exception into evidence."""

from __future__ import annotations

import contextlib
import itertools
import os
import traceback
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import numpy as np
import torch

from nbguard import sources
from nbguard.evidence.failures import Failure, Frame, Value
from nbguard.report.words import clipped, count

PASSING_ON = ("passing_on", "__torch_function__", "__torch_dispatch__")
IN_THE_REAL_RUN_TOO = ("nbguard.fixes.", "nbguard.withholding")
MOST_ITEMS = 48
MOST_ELEMENTS = 4_000_000


class OutOfRange(IndexError):
    """Raised in place of an operation that would ruin a CUDA context."""

    def __init__(self, message: str, **facts: object) -> None:
        super().__init__(message)
        self.facts = facts


def describe(value: Any, depth: int = 2) -> Value:
    described = Value(type(value).__name__)
    with contextlib.suppress(Exception):  # a broken device or a strange object must not hide the real error
        _fill(described, value, depth)
    return described


def _fill(described: Value, value: Any, depth: int) -> None:
    if isinstance(value, torch.Tensor | np.ndarray):
        described.shape, described.dtype = tuple(value.shape), str(value.dtype).removeprefix("torch.")
        described.device = str(value.device) if isinstance(value, torch.Tensor) else ""
        if 0 < np.prod(value.shape) <= MOST_ELEMENTS and not described.device.startswith("xla"):
            plain = value.detach() if isinstance(value, torch.Tensor) else value
            described.low, described.high = plain.min().item(), plain.max().item()
    elif isinstance(value, str | bool | int | float | os.PathLike | torch.dtype | np.generic) or value is None:
        described.text = str(value)[:1000]
    elif isinstance(value, Mapping) and depth:
        described.shape = (len(value),)
        items = itertools.islice(value.items(), MOST_ITEMS)
        described.items = {str(key): describe(item, depth - 1) for key, item in items}
    elif isinstance(value, list | tuple):
        described.shape = (len(value),)
        numbers = list(itertools.islice(_numbers(value), 100_000))
        if numbers:
            described.low, described.high = min(numbers), max(numbers)
            described.dtype = "float" if any(isinstance(number, float) for number in numbers) else "int"
        if depth and not (value and isinstance(value[0], int | float)):
            described.items = {str(n): describe(item, depth - 1) for n, item in enumerate(value[:8])}


def _numbers(value: Any) -> Iterator[float]:
    for item in value:
        if isinstance(item, list):
            yield from _numbers(item)
        elif isinstance(item, int | float):
            yield item
        else:
            return


def _frame(frame: FrameType, line: int) -> Frame:
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    is_user = sources.is_user_code(code.co_filename, module)
    variables = {} if frame.f_locals is frame.f_globals else dict(frame.f_locals)
    if is_user:
        used = sorted(sources.global_names(code) & frame.f_globals.keys())
        variables |= {name: frame.f_globals[name] for name in used if name not in variables}
    values = {name: describe(value) for name, value in itertools.islice(variables.items(), MOST_ITEMS)}
    owner = type(variables["self"]).__name__ if "self" in variables else ""
    function = code.co_name
    if function == "__torch_function__" and module.startswith("nbguard"):
        function = str(variables.get("name"))  # stands for the native operation, which has no frame
    return Frame(function, module, sources.place(code.co_filename, line), is_user, owner, values)


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "nbguard"


def is_own_bug(error: BaseException) -> bool:
    """Whether nbguard's code raised it, or called a library on its own account."""
    own = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _is_own(frame)]
    own = [frame for frame in own if not frame.f_globals["__name__"].startswith(IN_THE_REAL_RUN_TOO)]
    while len(own) > 1 and own[-1].f_code.co_name.startswith("__torch_"):
        own.pop()  # whoever asked for the operation answers for it
    return bool(own) and own[-1].f_code.co_name not in PASSING_ON and not isinstance(error, OutOfRange)


def _traceback_text(frames: list[Frame], error: str) -> str:
    lines, hidden = [], 0
    visible = [frame for frame in frames if not frame.module.startswith("nbguard")]
    for frame in visible:
        if not frame.is_user and frame is not visible[-1]:
            hidden += 1
            continue
        lines += [f"… {count(hidden, 'library frame')}"] * (hidden > 0)
        lines += [f"{frame.place}, in {frame.function}", f"    {frame.place.source}"]
        hidden = 0
    return "\n".join([*lines[-40:], error[:2000]])


def capture(error: BaseException, stage: str, where: str = "") -> Failure:
    walked = list(traceback.walk_tb(error.__traceback__))
    walked = walked if len(walked) <= 100 else walked[:40] + walked[-60:]
    frames = [_frame(*at) for at in walked if not _is_own(at[0]) or at[0].f_code.co_name == "__torch_function__"]
    kind = "IndexError" if isinstance(error, OutOfRange) else type(error).__name__
    try:
        message = str(error)
    except Exception:
        message = ""
    failure = Failure(stage, kind, clipped(message, 600), frames, _traceback_text(frames, f"{kind}: {message}"), where)
    failure.facts |= error.facts if isinstance(error, OutOfRange) else {}
    if isinstance(error, OSError) and error.filename:
        failure.facts["path"] = str(error.filename)
    failure.facts["kinds"] = [cls.__name__ for cls in type(error).__mro__]
    return failure


def variable(error: BaseException, name: str) -> Any:
    """The live value of a local variable in the exception's frames, or None."""
    return next(
        (frame.f_locals[name] for frame, _ in traceback.walk_tb(error.__traceback__) if name in frame.f_locals), None
    )
