"""What lies on each device, with repeated layers folded. No value is read, so meta and XLA tensors cost nothing."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from nbguard.evidence.hardware import Holding

LAYER = re.compile(r"(.*?)\.(\d+)(?=\.|$)")
PEFT_PREFIX = "base_model.model."
QUANTISED = {"Params4bit": "4-bit", "Int8Params": "8-bit"}


def _runs(numbers: set[int]) -> str:
    groups = itertools.groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in group] for _, group in groups]
    spans = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(spans if len(spans) <= 4 else [*spans[:2], "…", spans[-1]])


def _part(name: str) -> tuple[str, int | None]:
    if layer := LAYER.match(name):
        return layer[1], int(layer[2])
    words = name.split(".")
    owners = words[:-1] or words
    return ".".join(next((owners[: n + 1] for n, word in enumerate(owners) if word == "embeddings"), owners[:3])), None


def _mapped_device(name: str, device_map: Mapping[str, Any]) -> str | None:
    while name not in device_map and name:
        name = name.rpartition(".")[0]
    target = device_map.get(name)
    return f"cuda:{target}" if isinstance(target, int) else None if target is None else str(target)


def _dtype(tensor: torch.Tensor) -> str:
    return QUANTISED.get(type(tensor).__name__) or str(tensor.dtype).removeprefix("torch.")


def _folded(tensors: Iterable[tuple[str, str, Any]], device_map: Mapping[str, Any]) -> Iterator[Holding]:
    groups: dict[tuple[str, str, str, str], tuple[Holding, set[int]]] = {}
    for name, what, tensor in tensors:
        name = name.removeprefix(PEFT_PREFIX)
        part, layer = _part(name) if what in ("trainable", "frozen") else ("", None)
        values = getattr(tensor, "ds_tensor", tensor)  # ZeRO-3 keeps this rank's share apart
        device = str(values.device)
        if device == "meta" and (mapped := _mapped_device(name, device_map)):
            device = f"{mapped} ({'offloaded' if mapped in ('cpu', 'disk') else 'not loaded'})"
        key = part, what, device, _dtype(tensor)
        if key not in groups:
            groups[key] = Holding(*key, 0), set()
        holding, layers = groups[key]
        holding.size += values.numel() * values.element_size()
        holding.elements += getattr(tensor, "ds_numel", tensor.numel()) * (
            2 * tensor.element_size() if key[3] == "4-bit" else 1
        )
        layers.update([] if layer is None else [layer])
    for holding, layers in groups.values():
        holding.part += f"[{_runs(layers)}]" * bool(layers)
        yield holding


def _tensors(model: torch.nn.Module, optimizer: Any, batch: Any) -> Iterator[tuple[str, str, Any]]:
    seen: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if seen.setdefault(id(parameter), name) == name:
            yield name, "trainable" if parameter.requires_grad else "frozen", parameter
            if parameter.grad is not None:
                yield name, "gradients", parameter.grad
    yield from ((name, "buffers", buffer) for name, buffer in model.named_buffers())
    for state in getattr(optimizer, "state", {}).values():
        values = state.values() if isinstance(state, dict) else ()
        yield from (("", "optimizer state", value) for value in values if torch.is_tensor(value) and value.ndim)
    if isinstance(batch, Mapping):
        yield from (("", "batch", value) for value in batch.values() if torch.is_tensor(value))


def holdings(model: torch.nn.Module, optimizer: Any = None, batch: Any = None) -> list[Holding]:
    """A tied weight is counted once."""
    return list(_folded(_tensors(model, optimizer, batch), getattr(model, "hf_device_map", None) or {}))
