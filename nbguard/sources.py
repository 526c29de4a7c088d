"""Tells the user's code from the libraries', and names a file the way the user knows it."""

from __future__ import annotations

import dis
import functools
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from nbguard.report.model import Place

# By name too, because an editable install lies outside site-packages.
LIBRARIES = {"nbguard", "transformers", "accelerate", "trl", "peft", "torch", "torch_xla", "datasets", "deepspeed"}
STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
OWN_FOLDER = os.path.dirname(__file__) + os.sep  # for its programs, which run as `__main__`

cell_names: dict[str, str] = {}


def shell() -> Any:
    """The running IPython shell, or None."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def is_user_code(filename: str, module: object) -> bool:
    if str(module).partition(".")[0] in LIBRARIES or filename.startswith(OWN_FOLDER):
        return False
    if filename.startswith("<"):
        return module == "__main__" or filename in cell_names
    return not (filename.startswith(STANDARD_LIBRARY) or re.search(r"(site|dist)-packages", filename))


def is_user_function(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and is_user_code(code.co_filename, function.__globals__.get("__name__"))


def is_user_callable(thing: Any) -> bool:
    return is_user_function(getattr(thing, "func", thing)) or is_user_class(type(thing))


def is_user_class(cls: type) -> bool:
    return is_user_module(str(cls.__module__))


@functools.cache
def is_user_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return name == "__main__"
    filename = vars(sys.modules[name]).get("__file__")
    return isinstance(filename, str) and is_user_code(filename, name)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def global_names(code: CodeType) -> set[str]:
    instructions = (step for part in code_objects(code) for step in dis.get_instructions(part))
    return {step.argval for step in instructions if step.opname.endswith("_GLOBAL") or step.opname == "LOAD_NAME"}


def file_label(filename: str) -> str:
    if filename in cell_names:
        return cell_names[filename]
    if (ipython := shell()) is not None and "ipy" in filename:
        text = "".join(linecache.getlines(filename)).strip()
        numbered = re.match(r"<ipython-input-(\d+)-", filename)
        cells = [n for n, cell in enumerate(ipython.history_manager.input_hist_parsed) if text and cell.strip() == text]
        if numbered or cells:
            return f"Cell In[{numbered[1] if numbered else cells[-1]}]"
    return re.split(r"(?:site|dist)-packages.", filename)[-1].removeprefix(os.getcwd() + os.sep)


def place(filename: str, line: int) -> Place:
    return Place(file_label(filename), line, linecache.getline(filename, line).strip())


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """From the innermost outwards, as far as the start of the check."""
    while frame is not None and frame.f_globals.get("__name__") != "nbguard.checking":
        if is_user_code(frame.f_code.co_filename, frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def current_user_place() -> Place | None:
    frame = next(user_frames(sys._getframe()), None)
    return place(frame.f_code.co_filename, frame.f_lineno) if frame else None
