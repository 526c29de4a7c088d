"""Looks at the arguments of table look-ups and loss functions, just before they run."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch

from nbguard import sources
from nbguard.evidence.loop import Learning, LossForm
from nbguard.inspection.failures import OutOfRange
from nbguard.isolation.operations import Operations

RESHAPING = re.compile("View|Reshape|Squeeze|Unsqueeze|Transpose|Permute|Slice|Select|Clone|ToCopy|Index|Alias")
ELEMENTWISE_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
WRONG_SOURCES = {
    "cross_entropy": {"Softmax": "softmax", "Sigmoid": "sigmoid"},
    "binary_cross_entropy_with_logits": {"Softmax": "softmax", "Sigmoid": "sigmoid"},
    "nll_loss": {"Softmax": "not-log", "Addmm": "not-log"},
}


def _outside(indices: Any, size: int, ignored: int | None = None) -> int | None:
    # Reading a value from XLA would itself look like a fault, and XLA survives a bad index.
    if not torch.is_tensor(indices) or indices.is_floating_point() or indices.device.type in ("xla", "meta"):
        return None
    bad = (indices < 0) | (indices >= size)
    bad = bad if ignored is None else bad & (indices != ignored)
    try:
        return int(indices[bad][0]) if bad.any() else None
    except RuntimeError:  # under vmap
        return None


def _made_by(tensor: torch.Tensor) -> str:
    node = tensor.grad_fn
    while node is not None and RESHAPING.search(node.name()):
        node = node.next_functions[0][0]
    return "" if node is None else node.name().partition("Backward")[0]


class Guards:
    """An index out of range would ruin a CUDA context, so it is stopped here, on every device alike."""

    def __init__(self, trainer: Any, learning: Learning) -> None:
        self._trainer, self._learning = trainer, learning

    def install(self, operations: Operations) -> None:
        operations.observe("embedding", self._embedding)
        operations.observe("gather", self._gather)
        for name in ("cross_entropy", "nll_loss"):
            operations.observe(name, self._targets)
        for name in (*WRONG_SOURCES, *ELEMENTWISE_LOSSES):
            operations.observe(name, functools.partial(self._loss_form, name))

    def _embedding(self, input: Any, weight: Any, *_: Any, **__: Any) -> None:
        if weight.ndim == 2 and (index := _outside(input, len(weight))) is not None:
            modules = self._trainer.model.named_modules()
            table = next((name for name, module in modules if module._parameters.get("weight") is weight), "")
            message = f"index {index} is out of range for the {len(weight)} rows of {table or 'an embedding table'}"
            raise OutOfRange(message, table=table, index=index, size=len(weight))

    def _gather(self, input: Any, dim: Any, index: Any, *_: Any, **__: Any) -> None:
        if isinstance(dim, int) and -input.ndim <= dim < input.ndim:
            if (bad := _outside(index, input.shape[dim])) is not None:
                message = f"index {bad} is out of bounds for dimension {dim} with size {input.shape[dim]}"
                raise OutOfRange(message, index=bad, size=input.shape[dim])

    def _targets(self, input: Any, target: Any, *_: Any, ignore_index: int = -100, **__: Any) -> None:
        if input.ndim > 1 and input.shape[:1] == target.shape[:1] and input.ndim == target.ndim + 1:
            if (index := _outside(target, input.shape[1], ignore_index)) is not None:
                message = f"Target {index} is out of bounds for {input.shape[1]} classes"
                raise OutOfRange(message, target=index, size=input.shape[1])

    def _loss_form(self, function: str, input: Any, target: Any, *_: Any, **__: Any) -> None:
        if not input.requires_grad or any(form.function == function for form in self._learning.loss_forms):
            return
        fault = WRONG_SOURCES.get(function, {}).get(_made_by(input))
        if function in ELEMENTWISE_LOSSES and input.shape != target.shape and input.numel() == target.numel() > 1:
            fits = all(a == b or 1 in (a, b) for a, b in zip(input.shape[::-1], target.shape[::-1]))
            if fits and torch.broadcast_shapes(input.shape, target.shape).numel() > input.numel():
                fault = "broadcast"
        if fault:
            shapes = tuple(input.shape), tuple(target.shape)
            self._learning.loss_forms.append(LossForm(fault, function, shapes, sources.current_user_place()))
