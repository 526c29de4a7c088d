"""Records which modules each kind of row runs. Ranks that run different ones wait for each other for ever."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.nn.modules.module import register_module_forward_pre_hook

from nbguard import compat
from nbguard.evidence.data import Data
from nbguard.evidence.distributed import Path
from nbguard.evidence.failures import Batch
from nbguard.inspection.source import Source

MOST_KINDS = 10
FEW_CLASSES = 8
NEGLIGIBLE = 0.01  # batches in the whole run


def _kinds(data: Data) -> Iterator[tuple[int, int, str]]:
    """A row of each kind, how many such rows there are, and what marks them."""
    keys = {kind: set(re.findall(r"(?:^|, )([\w.]+)", kind)) for kind in data.kinds}
    for kind, rows in data.kinds.items() if len(keys) > 1 else ():
        lacking = sorted(set().union(*keys.values()) - keys[kind])
        yield rows.numbers[0], rows.count, f"has no `{lacking[0]}`" if lacking else f"has {kind}"
    for name, column in data.columns.items():
        if not data.kinds and (missing := column.flagged.get("missing")):
            yield missing.numbers[0], missing.count, f"has no `{name}`"
        for extreme in (column.lowest, column.highest) if 1 < len(column.classes) <= FEW_CLASSES else ():
            if extreme:
                yield extreme.row, column.classes[extreme.value], f"has `{name}` = {extreme.value}"
    for name, column in list(data.columns.items())[:1]:
        for extreme in (column.shortest, column.longest) if len(column.lengths) > 1 else ():
            if extreme:
                yield extreme.row, column.lengths[int(extreme.value)], f"has `{name}` of length {extreme.value}"


def unlike_batches(data: Data, size: int, drawn: int) -> list[tuple[Batch, float]]:
    """Batches of one kind of row each, with how many of them a run of `drawn` batches can expect."""
    found = []
    for row, count, reason in _kinds(data):
        chance = math.prod(max(count - n, 0) / max(data.read - n, 1) for n in range(size))
        if chance * drawn > NEGLIGIBLE:
            found.append((Batch(data.name, 0, [row] * size, reason), chance * drawn))
    return found[:MOST_KINDS]


def _modules_run(trainer: Any, inputs: Any) -> list[torch.nn.Module]:
    calls: list[torch.nn.Module] = []
    trainer.model_wrapped.train()
    torch.manual_seed(0)  # so that a layer dropped by chance is dropped for every batch alike
    np.random.seed(0)
    with register_module_forward_pre_hook(lambda module, _: calls.append(module)), torch.no_grad():
        trainer.compute_loss(trainer.model_wrapped, send_to_device(inputs, trainer.args.device))
    return calls


def record_paths(trainer: Any, source: Source, batches: list[tuple[Batch, float]]) -> list[Path]:
    """One for each distinct path, the longest first."""
    leaves = tuple(f"{name}." for name, module in trainer.model.named_modules() if compat.is_zero3_leaf(module))
    names = {id(m): name for name, m in trainer.model.named_modules() if any(True for _ in m.parameters(recurse=False))}
    paths: dict[tuple[str, ...], Path] = {}
    for batch, expected in batches:
        try:
            calls = [m for m in _modules_run(trainer, source.collate(source.fetch(batch.rows))) if id(m) in names]
        except Exception:  # a made-up batch, or a trainer that prepares its inputs in another way
            continue
        calls = [module for module in calls if not names[id(module)].startswith(leaves)]
        modules = [names[id(module)] for module in calls]
        trained = {names[id(m)] for m in calls if any(p.requires_grad for p in m.parameters(recurse=False))}
        path = paths.setdefault(tuple(modules), Path(batch, modules, sorted(trained), expected))
        path.expected = max(path.expected, expected)
    return sorted(paths.values(), key=lambda path: -len(path.modules))
