"""Sends a live Trainer, with the classes and functions that cells defined, to fresh processes."""

from __future__ import annotations

import contextlib
import linecache
import marshal
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import cloudpickle
import torch

from nbguard import compat, sources
from nbguard.errors import CannotRehearse
from nbguard.evidence import Evidence
from nbguard.evidence.failures import Batch
from nbguard.fixes import patches
from nbguard.isolation import graph
from nbguard.options import Options
from nbguard.rehearsal.loop import Call
from nbguard.report.words import clipped


@dataclass
class Parcel:
    trainer: Any
    call: Call
    options: Options
    evidence: Evidence
    dealt: list[Batch]
    cells: dict[str, tuple[str, list[str]]] = field(default_factory=dict)  # filename: its label and its lines
    deepspeed_ops: dict[str, bool] = field(default_factory=dict)
    decodes_filler: bool = False


class _Pickler(cloudpickle.Pickler):
    """cloudpickle drops a function's file name, without which a finding cannot name the cell and line."""

    def reducer_override(self, thing: Any) -> Any:
        return (marshal.loads, (marshal.dumps(thing),)) if type(thing) is CodeType else super().reducer_override(thing)


def _culprit(trainer: Any) -> str:
    parts = {name: value for name, value in vars(trainer).items() if name not in ("callback_handler", "model_wrapped")}
    parts |= {type(callback).__name__: callback for callback in trainer.callback_handler.callbacks}
    for name, part in parts.items():
        try:
            if not isinstance(part, torch.nn.Module):
                cloudpickle.dumps(part)
        except Exception:
            return name
    return "model"


def pack(parcel: Parcel, path: Path) -> None:
    files = {part.__code__.co_filename for part in graph.reachable(parcel.trainer) if sources.is_user_function(part)}
    parcel.cells = {name: (sources.file_label(name), linecache.getlines(name)) for name in files}
    parcel.deepspeed_ops, parcel.decodes_filler = compat.deepspeed_ops(), patches.DECODE.is_on
    with contextlib.ExitStack() as stack:
        compat.detach_from_process(parcel.trainer, stack)
        try:
            torch.save(
                parcel, path, pickle_module=SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler), pickle_protocol=4
            )
        except Exception as error:
            reason = f"{type(error).__name__}: {clipped(str(error), 160)}"
            raise CannotRehearse(
                f"`{_culprit(parcel.trainer)}` cannot be sent to other processes ({reason})"
            ) from error


def unpack(path: Path, use_cpu: bool) -> Parcel:
    parcel: Parcel = torch.load(path, map_location="cpu", weights_only=False, mmap=sys.platform != "win32")
    for filename, (label, lines) in parcel.cells.items():
        sources.cell_names[filename] = label
        linecache.cache[filename] = sum(map(len, lines)), None, lines, filename
    if parcel.deepspeed_ops:
        import deepspeed  # noqa: F401

        compat.deepspeed_ops(parcel.deepspeed_ops)
    if parcel.decodes_filler:
        patches.apply(["decode"], [])
    compat.attach_to_process(parcel.trainer, use_cpu)
    return parcel
