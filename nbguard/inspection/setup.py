"""Reads the arguments, the model, the tokenizer and the notebook's variables."""

from __future__ import annotations

import contextlib
import enum
import inspect
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer
from transformers.utils import cached_file

from nbguard import compat, sources
from nbguard.evidence.setup import Model, Notebook, Tokenizer
from nbguard.report.redaction import SECRET_NAME

POSITION_TABLE = re.compile(r"(^|\.)(position_embeddings|wpe|embed_positions|positions_embed)$")
TASKS = {
    "ForMaskedLM": "masked",
    "ForTokenClassification": "tokens",
    "Classification": "classification",
    "ForCTC": "ctc",
}
CLASSES_SETTING = {"classification": "num_labels", "tokens": "num_labels", "ctc": "vocab_size"}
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


def source_folder(model: Any) -> Path | None:
    """The folder on this disk that the model was loaded from."""
    if not isinstance(model, PreTrainedModel) or not model.name_or_path:
        return None
    try:
        return Path(cached_file(model.name_or_path, "config.json", local_files_only=True)).parent
    except (OSError, ValueError, TypeError):
        return None


def _source_vocabulary(model: Any) -> int | None:
    folder = source_folder(model)
    return json.loads((folder / "config.json").read_bytes()).get("vocab_size") if folder else None


def tied_names(model: Any) -> list[list[str]]:
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def _is_untied(module: Any) -> bool:
    if not isinstance(module, PreTrainedModel) or not getattr(module.config, "tie_word_embeddings", False):
        return False
    output = getattr(module.get_output_embeddings(), "weight", None)
    return output is not None and output.device.type == "xla" and output is not module.get_input_embeddings().weight


def parameter_count(parameter: torch.Tensor) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def read_model(trainer: Any) -> Model:
    model, base = trainer.model, compat.base_model(trainer.model)
    config = getattr(base, "config", None)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    task, data = _task(base), trainer.train_dataset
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
        classes=getattr(config, CLASSES_SETTING.get(task, ""), None),
        problem_type=getattr(config, "problem_type", None),
        forward_arguments=list(inspect.signature(base.forward).parameters),
        label_names=list(trainer.label_names),
        end_ids=_end_ids(base),
        parameters=sum(map(parameter_count, model.parameters())),
        trainable=sum(map(parameter_count, trainable)),
        trainable_dtypes=sorted({str(parameter.dtype).removeprefix("torch.") for parameter in trainable}),
        has_own_loss=trainer.compute_loss_func is not None or any(map(sources.is_user_function, own_loss)),
        is_compiled=bool(trainer.args.torch_compile) or any("_orig_mod" in name for name, _ in model.named_modules()),
        trainer_class=type(trainer).__name__,
        collator=getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__),
        has_metric=trainer.compute_metrics is not None,
        has_trained=trainer.state.global_step > 0,
        optimizer_given=trainer.optimizer is not None and trainer.state.global_step == 0,
        creates_own_optimizer=sources.is_user_function(type(trainer).create_optimizer),
        optimizer_rate=float(max(initial)) if rates else None,
        saves_tokenizer=own_tokenizer(trainer) is not None,
        pad=getattr(config, "pad_token_id", None),
        decoder_start=getattr(config, "decoder_start_token_id", None),
        modality="audio" if getattr(base, "main_input_name", "") in ("input_features", "input_values") else "",
        source=str(getattr(base, "name_or_path", "")),
        source_vocabulary=_source_vocabulary(base),
        tied=tied_names(model),
        untied=[name for name, module in model.named_modules() if name and _is_untied(module)],
        collator_pads=hasattr(trainer.data_collator, "pad_to_multiple_of"),
        has_own_callbacks=any(
            sources.is_user_class(type(c)) or "Stopping" in type(c).__name__ for c in trainer.callback_handler.callbacks
        ),
        not_contiguous=[name for name, parameter in model.named_parameters() if not parameter.is_contiguous()],
        generation_settings_in_config=compat.generation_settings_in_config(base),
        rescales_pixels=getattr(trainer.processing_class, "do_rescale", False) is True,
        dataset_type=type(data).__name__,
        dataset_keys=[str(key) for key in data][:50]
        if isinstance(data, Mapping) or compat.is_data_frame(data)
        else None,
        reads_raw_columns=compat.has_transform(data) or sources.is_user_callable(trainer.data_collator),
        evaluates_on_training_set=data is trainer.eval_dataset,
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
    return Tokenizer(
        len(tokenizer),
        *ids,
        special,
        variable,
        tokenizer.vocab_size,
        tokenizer.mask_token_id,
        str(tokenizer.name_or_path),
    )


def _is_newer(variable: str, than: str) -> bool:
    """Whether the notebook's history assigns to one variable later than to the other."""
    history = "\n".join(shell.history_manager.input_hist_raw) if (shell := sources.shell()) else ""

    def last_assigned(name: str) -> int:
        pattern = rf"^[ \t]*(\w+, *)*{re.escape(name)}(, *\w+)* *=(?!=)(?!.*,$)"
        return max((match.start() for match in re.finditer(pattern, history, re.M)), default=-1)

    return last_assigned(variable) > last_assigned(than) >= 0


def read_notebook(trainer: Any, namespace: Mapping[str, Any]) -> Notebook:
    variables = {name: value for name, value in list(namespace.items()) if name[0] != "_"}
    notebook = Notebook(next((name for name, value in variables.items() if value is trainer), "trainer"))
    named = {id(value) for value in variables.values()}
    if any(issubclass(type(value), Trainer) and value is not trainer for value in variables.values()):
        return notebook  # with several Trainers, a variable may well belong to another
    model: Any = variables.get("model")
    if issubclass(type(model), torch.nn.Module) and trainer.model_init is None and id(trainer.model) not in named:
        shared = {id(parameter) for parameter in trainer.model.parameters()}
        if shared.isdisjoint(map(id, model.parameters())) and _is_newer("model", notebook.trainer):
            notebook.drifted.append("model")
    for name, value in variables.items() if id(trainer.args) not in named else ():
        if type(value) is type(trainer.args) and _is_newer(name, notebook.trainer):
            held, meant = plain_arguments(trainer.args), plain_arguments(value)
            names = [key for key in held.keys() & meant.keys() - VOLATILE_ARGUMENTS if held[key] != meant[key]]
            notebook.drifted_arguments = {key: (held[key], meant[key]) for key in sorted(names)}
    return notebook


def output_problem(output_dir: str) -> str:
    """Why the folder cannot be written, found without writing."""
    folder = Path(output_dir).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        return f"`{nearest}` is not a folder"
    return "" if os.access(nearest, os.W_OK | os.X_OK) else f"`{nearest}` is read-only for this process"
