"""Reads the arguments, the model, the tokenizer and the notebook's variables."""

from __future__ import annotations

import contextlib
import enum
import inspect
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments

from nbguard import compat, sources
from nbguard.evidence.setup import Model, Notebook, Tokenizer
from nbguard.report.redaction import SECRET_NAME

POSITION_TABLE = re.compile(r"(^|\.)(position_embeddings|wpe|embed_positions|positions_embed)$")
TASKS = {"ForMaskedLM": "masked", "ForTokenClassification": "tokens", "Classification": "classification"}
# Arguments that every construction fills in anew.
VOLATILE_ARGUMENTS = {"logging_dir", "run_name", "local_rank"}


def plain_arguments(args: Any) -> dict[str, Any]:
    values = {name: v.value if isinstance(v, enum.Enum) else v for name, v in vars(args).items()}
    simple = {name: v for name, v in values.items() if isinstance(v, str | int | float | None)}
    return {name: value for name, value in simple.items() if not SECRET_NAME.search(name) and name[0] != "_"}


def _task(model: Any) -> str:
    names = [cls.__name__ for cls in type(model).__mro__]
    for ending, task in TASKS.items():
        if any(name.endswith(ending) for name in names):
            return task
    if isinstance(model, PreTrainedModel) and model.can_generate():
        return "seq2seq" if model.config.is_encoder_decoder else "causal"
    return "other"


def _rows(embedding: Any) -> int | None:
    weight = getattr(embedding, "weight", None)
    return None if weight is None else int(getattr(weight, "ds_shape", weight.shape)[0])


def _vocabulary(model: Any) -> int | None:
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if inner is None or inner.main_input_name != "input_ids" and not inner.can_generate():
        return None
    with contextlib.suppress(NotImplementedError, AttributeError):
        return _rows(inner.get_input_embeddings())
    return None


def _positions(model: Any) -> tuple[int | None, int | None]:
    """How many tokens the learned position table can take, and its declared size. Rotary models have no table."""
    tables = [
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Embedding) and POSITION_TABLE.search(name) and "vision" not in name
    ]
    if not tables:
        return None, None
    table = min(tables, key=lambda module: module.num_embeddings)
    declared = table.num_embeddings - getattr(table, "offset", 0)
    return declared - (0 if table.padding_idx is None else table.padding_idx + 1), declared


def _end_ids(model: Any) -> list[int]:
    ids = [getattr(getattr(model, name, None), "eos_token_id", None) for name in ("generation_config", "config")]
    return sorted({end for given in ids for end in (given if isinstance(given, list) else [given]) if end is not None})


def parameter_count(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def read_model(trainer: Any) -> Model:
    model, base = trainer.model, compat.base_model(trainer.model)
    config = getattr(base, "config", None)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    task = _task(base)
    positions, declared = _positions(base)
    own_loss = [type(trainer).compute_loss, type(trainer).training_step, type(base).forward]
    rates = [group["lr"] for group in getattr(trainer.optimizer, "param_groups", ())]
    initial = [group.get("initial_lr", group["lr"]) for group in getattr(trainer.optimizer, "param_groups", ())]
    return Model(
        name=type(base).__name__,
        task=task,
        is_pretrained=isinstance(base, PreTrainedModel),
        is_peft=base is not compat.without_compile(model),
        vocabulary=_vocabulary(base),
        positions=positions,
        declared_positions=declared,
        classes=getattr(config, "num_labels", None) if task in ("classification", "tokens") else None,
        problem_type=getattr(config, "problem_type", None),
        forward_arguments=list(inspect.signature(base.forward).parameters),
        label_names=list(trainer.label_names),
        end_ids=_end_ids(base),
        parameters=sum(map(parameter_count, model.parameters())),
        trainable=sum(map(parameter_count, trainable)),
        trainable_dtypes=sorted({str(parameter.dtype).removeprefix("torch.") for parameter in trainable}),
        has_own_loss=trainer.compute_loss_func is not None or any(map(sources.is_user_function, own_loss)),
        is_compiled=bool(trainer.args.torch_compile) or any("_orig_mod" in name for name, _ in model.named_modules()),
        compiled_parts=[name[:-10] for name, _ in model.named_modules() if name.endswith("._orig_mod")],
        trainer_class=type(trainer).__name__,
        collator=getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__),
        has_metric=trainer.compute_metrics is not None,
        has_trained=trainer.state.global_step > 0,
        optimizer_given=trainer.optimizer is not None and trainer.state.global_step == 0,
        optimizer_rate=float(max(initial)) if rates else None,
        saves_tokenizer=own_tokenizer(trainer) is not None,
    )


def _as_tokenizer(thing: Any) -> Any:
    for candidate in (thing, getattr(thing, "__dict__", {}).get("tokenizer")):
        if issubclass(type(candidate), PreTrainedTokenizerBase):
            return candidate
    return None


def own_tokenizer(trainer: Any) -> Any:
    """The tokenizer that the Trainer saves with its checkpoints."""
    holder = trainer.data_collator if trainer.processing_class is None else trainer.processing_class
    return _as_tokenizer(holder)


def tokenizers_in(namespace: Mapping[str, Any]) -> dict[str, Any]:
    """The notebook's distinct tokenizers, and those inside its processors, by the expression that names them."""
    found: dict[int, tuple[str, Any]] = {}
    for name, value in list(namespace.items()):
        if issubclass(type(value), PreTrainedTokenizerBase) and name[0] != "_":
            found[id(value)] = name, value
        elif type(value).__name__.endswith("Processor") and name[0] != "_" and _as_tokenizer(value) is not None:
            found.setdefault(id(value.tokenizer), (f"{name}.tokenizer", value.tokenizer))
    return dict(found.values())


def find_tokenizer(trainer: Any, namespace: Mapping[str, Any]) -> tuple[str, Any]:
    """The Trainer's tokenizer, or else the notebook's only one."""
    named, own = tokenizers_in(namespace), own_tokenizer(trainer)
    if own is None:
        own = _as_tokenizer(trainer.data_collator)
    if own is None:
        return next(iter(named.items())) if len(named) == 1 else ("tokenizer", None)
    return next((name for name, tokenizer in named.items() if tokenizer is own), "tokenizer"), own


def read_tokenizer(variable: str, tokenizer: Any) -> Tokenizer:
    ids = tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id
    added = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    special = sorted({*tokenizer.all_special_ids, *added})
    return Tokenizer(len(tokenizer), *ids, special, tokenizer.padding_side == "left", variable, tokenizer.vocab_size)


def read_notebook(trainer: Any, namespace: Mapping[str, Any]) -> Notebook:
    variables = {name: value for name, value in list(namespace.items()) if name[0] != "_"}
    notebook = Notebook(next((name for name, value in variables.items() if value is trainer), "trainer"))
    named = {id(value) for value in variables.values()}
    others = [value for value in variables.values() if issubclass(type(value), Trainer) and value is not trainer]
    if others:
        return notebook  # with several Trainers, a variable may well belong to another
    model = variables.get("model")
    if issubclass(type(model), torch.nn.Module) and trainer.model_init is None and id(trainer.model) not in named:
        shared = {id(parameter) for parameter in trainer.model.parameters()}
        is_twin = type(compat.base_model(model)) is type(compat.base_model(trainer.model))
        if is_twin and shared.isdisjoint(map(id, model.parameters())):  # type: ignore[union-attr]
            notebook.drifted.append("model")
    arguments = [value for value in variables.values() if type(value) is type(trainer.args)]
    if len(arguments) == 1 and id(trainer.args) not in named and isinstance(trainer.args, TrainingArguments):
        held, meant = plain_arguments(trainer.args), plain_arguments(arguments[0])
        if held["output_dir"] == meant["output_dir"]:
            names = [name for name in held.keys() & meant.keys() - VOLATILE_ARGUMENTS if held[name] != meant[name]]
            notebook.drifted_arguments = {name: (held[name], meant[name]) for name in sorted(names)}
    return notebook


def output_problem(output_dir: str) -> str:
    """Why the folder cannot be written, found without writing."""
    folder = Path(output_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"`{nearest}` is not a folder"
    return "" if os.access(nearest, os.W_OK | os.X_OK) else f"`{nearest}` is read-only for this process"
