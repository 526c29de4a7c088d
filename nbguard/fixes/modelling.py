"""Remedies that change the model, its optimizer or its DeepSpeed engine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from nbguard import compat
from nbguard.fixes.actions import Target, action
from nbguard.inspection.deepspeed import reading
from nbguard.inspection.deepspeed.resolving import corrected
from nbguard.isolation import graph
from nbguard.isolation.objects import Snapshot
from nbguard.rehearsal.learning import unwrapped


@contextlib.contextmanager
def _reversibly(target: Target, *roots: object) -> Iterator[None]:
    """For changes that replace layers, tensors or settings, and write to no weight's values."""
    objects = graph.reachable(target.trainer.model, *roots)
    snapshot = Snapshot(objects)
    storages = [(thing, thing.data) for thing in objects if isinstance(thing, torch.nn.Parameter)]
    target.undo.callback(snapshot.restore)
    try:
        yield
    finally:
        snapshot.forget_unchanged()
        for parameter, data in storages:
            if (parameter.shape, parameter.stride()) != (data.shape, data.stride()):
                target.undo.callback(setattr, parameter, "data", data)


@action
def resize_embeddings(target: Target) -> str:
    with _reversibly(target):
        target.trainer.model.resize_token_embeddings(len(target.tokenizer))
    return f"The embeddings now have a row for each of the tokenizer's {len(target.tokenizer):,} tokens."


@action
def tie_weights(target: Target, names: list[str]) -> str:
    with _reversibly(target):
        for name in names:
            target.trainer.model.get_submodule(name).tie_weights()
    return "The embeddings are tied again."


@action
def make_contiguous(target: Target) -> str:
    with _reversibly(target):
        for parameter in target.trainer.model.parameters():
            parameter.data = parameter.data.contiguous()
    return "The weights are now contiguous."


@action
def copy_pad_id(target: Target) -> str:
    with _reversibly(target):
        target.trainer.model.config.pad_token_id = target.tokenizer.pad_token_id
    return f"`config.pad_token_id` is now {target.tokenizer.pad_token_id}."


@action
def require_input_gradients(target: Target) -> str:
    with _reversibly(target):
        target.trainer.model.enable_input_require_grads()
    return "The embeddings' output now requires a gradient."


@action
def register_layers(target: Target, names: list[str]) -> str:
    with _reversibly(target):
        for name in names:
            path, _, attribute = name.rpartition(".")
            owner = target.trainer.model.get_submodule(path)
            layers = vars(owner).pop(attribute)
            container = torch.nn.ModuleDict if isinstance(layers, dict) else torch.nn.ModuleList
            setattr(owner, attribute, container(layers).to(target.trainer.args.device))
    return "The layers are now registered with the model."


@action
def compile_in_place(target: Target) -> str:
    with _reversibly(target):
        for owner in list(target.trainer.model.modules()):
            for name, child in list(owner.named_children()):
                if compat.without_compile(child) is not child:
                    setattr(owner, name, compat.compiled_in_place(child))
    return "The blocks are now compiled in place, under their own names."


@action
def move_generation_settings(target: Target) -> str:
    model = compat.base_model(target.trainer.model)
    with _reversibly(target):
        for name, value in compat.generation_settings_in_config(model).items():
            setattr(model.generation_config, name, value)
            delattr(model.config, name)
        model.generation_config._from_model_config = False
    return "The decoding settings are now on `model.generation_config`."


def _successors(stale: list[Any], missing: list[Any], everything: list[Any]) -> dict[int, Any]:
    """Where every stale tensor has a successor of its shape and in its order, each keeps its group's settings."""
    for candidates in (missing, everything):
        if [old.shape[1:] for old in stale] == [new.shape[1:] for new in candidates]:
            return {id(old): new for old, new in zip(stale, candidates)}
    return {}


@action
def rebuild_optimizer(target: Target) -> str:
    """The optimizer is mended in place, so a scheduler that was made for it stays good."""
    trainer = target.trainer
    optimizer = unwrapped(trainer.optimizer or trainer.create_optimizer())
    everything = list(trainer.model.parameters())
    own, held = set(map(id, everything)), [p for group in optimizer.param_groups for p in group["params"]]
    stale, held_ids = [p for p in held if id(p) not in own], set(map(id, held))
    missing = [p for p in everything if p.requires_grad and id(p) not in held_ids]
    successors = _successors(stale, missing, everything)
    if not successors and len({group["lr"] for group in optimizer.param_groups}) > 1:
        raise ValueError("it has several learning rates, and which is meant for the new weights is not known")
    with _reversibly(target, optimizer):
        for group in optimizer.param_groups:
            group["params"] = [successors.get(id(p), p) for p in group["params"] if id(p) in own or successors]
        optimizer.param_groups[0]["params"] += [] if successors else missing
        for parameter in stale:
            optimizer.state.pop(parameter, None)
    return "The optimizer now holds the model's own weights, with the same settings."


@action
def correct_deepspeed(target: Target, changes: dict[str, Any]) -> str:
    trainer = target.trainer
    # The libraries keep the new plugin in shared state, so the way back is to build the old one again.
    target.undo.callback(compat.rebuild_accelerator, trainer)
    target.set(trainer.args, "deepspeed", corrected(reading.read(trainer.args.deepspeed), changes))
    compat.rebuild_accelerator(trainer)
    return "The Trainer now has a corrected copy of the DeepSpeed configuration. Your file is as it was."
