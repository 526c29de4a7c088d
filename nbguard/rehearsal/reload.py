"""Loads the rehearsal's checkpoint as the user later will, and compares it with the live model."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import safetensors
import torch
from transformers import AutoTokenizer, PreTrainedModel

from nbguard import compat
from nbguard.evidence.loop import Reload
from nbguard.evidence.setup import Checkpoint
from nbguard.inspection.checkpoint import WEIGHTS
from nbguard.inspection.setup import source_folder
from nbguard.isolation.tensors import byte_count
from nbguard.report.words import clipped

LARGEST_RELOADED = 4 * 2**30  # reading more would take longer than the whole check
PROBE_TEXT = "The 3 quick foxes, déjà vu!"


def _can_load_again(model: Any) -> bool:
    size = byte_count(model.parameters())
    is_plain = not getattr(model, "is_quantized", False) and not any(p.is_meta for p in model.parameters())
    return is_plain and size < LARGEST_RELOADED and 3 * size < psutil.virtual_memory().available


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    first = compat.local_values(first).cpu()
    second = second.to(first.dtype)
    return first.shape == second.shape and (torch.equal(first, second) or torch.allclose(first, second, equal_nan=True))


def _named_tensors(model: Any) -> dict[str, torch.Tensor]:
    tensors = model.state_dict().items()
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors if torch.is_tensor(tensor)}


def _compare(live: Any, loaded: Any, reload: Reload) -> None:
    ours, theirs = _named_tensors(live), _named_tensors(loaded)
    differing = [name for name, tensor in ours.items() if name in theirs and not _is_same(tensor, theirs[name])]
    reload.different = [name for name in differing if name not in reload.missing]


def _output_difference(live: Any, loaded: Any, inputs: Mapping[str, Any] | None) -> float | None:
    """Relative to the size of the outputs. Only on the CPU in full precision, where both must agree."""
    if not inputs or any(p.dtype != torch.float32 or not p.is_cpu for p in live.parameters()):
        return None
    accepted = inspect.signature(compat.base_model(loaded).forward).parameters
    inputs = {key: value for key, value in inputs.items() if key in accepted}
    modes = [(module, module.training) for module in live.modules()]
    try:
        with torch.no_grad():
            outputs = [model.eval()(**inputs) for model in (live, loaded)]
    except Exception:  # a Trainer of the user's own may call the model in another way
        return None
    finally:
        for module, mode in modes:
            module.training = mode
    first, second = (
        next((v for k, v in dict(o).items() if "logits" in k), None) if isinstance(o, Mapping) else None
        for o in outputs
    )
    if first is None or second is None or first.shape != second.shape:
        return None
    return float((first - second).abs().max() / first.abs().max().clamp(min=1e-6))


def _saved_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in sorted(folder.glob("*.safetensors")):
        if WEIGHTS.fullmatch(path.name):
            with safetensors.safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118


def _tensor_by_tensor(model: Any, checkpoint: Checkpoint, expected: dict[str, torch.Tensor]) -> Reload:
    reload = Reload("compared one tensor at a time")
    for name, tensor in _saved_tensors(Path(checkpoint.path)):
        if "_orig_mod." in name and isinstance(model, PreTrainedModel):
            reload.unexpected.append(name)
            reload.missing.append(name.replace("_orig_mod.", ""))
        elif name in expected and not _is_same(expected[name], tensor):
            reload.different.append(name)
    return reload


def _needs_own_arguments(cls: type) -> bool:
    parameters = list(inspect.signature(cls.__init__).parameters.values())[2:]  # type: ignore[misc]
    return any(p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters)


def _whole_model(model: Any, checkpoint: Checkpoint, inputs: Mapping[str, Any] | None, **settings: object) -> Reload:
    reload = Reload(f"loaded with `{type(model).__name__}.from_pretrained`", forgotten_settings=settings)
    options = {"output_loading_info": True, "local_files_only": True, "ignore_mismatched_sizes": True}
    try:
        loaded, info = type(model).from_pretrained(checkpoint.path, dtype=model.dtype, **options, **settings)
    except Exception as error:
        reload.error = f"{type(error).__name__}: {clipped(str(error))}"
        return reload
    reload.missing, reload.unexpected = sorted(info["missing_keys"]), sorted(info["unexpected_keys"])
    if misfits := sorted(key if isinstance(key, str) else key[0] for key in info["mismatched_keys"]):
        if not settings and loaded.config.num_labels != model.config.num_labels:
            return _whole_model(model, checkpoint, inputs, num_labels=model.config.num_labels)
        reload.error = f"the saved `{misfits[0]}` has another shape than the saved config describes"
        return reload
    _compare(model, loaded, reload)
    reload.output_difference = _output_difference(model, loaded, inputs)
    return reload


def _base_keys(base: Any) -> set[str] | None:
    """The tensor names of the checkpoint that the base model came from, if it is on this disk."""
    if (folder := source_folder(base)) is None:
        return None
    names: set[str] = set()
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            names.update(file.keys())
    return names or None


def _adapter(model: Any, checkpoint: Checkpoint, inputs: Mapping[str, Any] | None) -> Reload:
    from peft import PeftModel, get_peft_model_state_dict

    base = model.get_base_model()
    base_keys = _base_keys(base)
    expected = get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)
    reload = _tensor_by_tensor(model, checkpoint, expected)
    if not checkpoint.is_adapter:
        return reload
    saved = {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in checkpoint.tensors}
    body = set(map(id, base.base_model.parameters())) if base_keys else set()
    for name, parameter in base.named_parameters():
        plain = name.replace(".base_layer", "").replace(".original_module", "")
        is_adapters = f".{model.active_adapter}" in name
        is_new_head = base_keys and id(parameter) not in body and not any(k.endswith(plain) for k in base_keys)
        is_new_head = is_new_head and base.get_output_embeddings() is None
        if not is_adapters and plain not in saved and ".original_module" not in name:
            reload.missing += [plain] * bool(parameter.requires_grad or is_new_head)
    if base_keys and not reload.missing and not _needs_own_arguments(type(base)) and _can_load_again(base):
        options = {"config": copy.deepcopy(base.config), "dtype": base.dtype, "ignore_mismatched_sizes": True}
        fresh = type(base).from_pretrained(base.name_or_path, local_files_only=True, **options)
        loaded = PeftModel.from_pretrained(fresh, checkpoint.path, torch_device="cpu")
        reload.method = "loaded with `PeftModel.from_pretrained`"
        reload.output_difference = _output_difference(model, loaded, inputs)
    return reload


def _tokenizer_problem(tokenizer: Any, folder: str) -> str:
    try:
        loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
    except Exception:
        try:  # a model of the user's own has no config to name the class
            loaded = type(tokenizer).from_pretrained(folder, local_files_only=True)
        except Exception as error:
            return f"loading it raises {type(error).__name__}: {clipped(str(error), 160)}"
    some = tokenizer.decode(range(len(tokenizer) // 2, min(len(tokenizer) // 2 + 8, len(tokenizer))))
    for text in (PROBE_TEXT, some):
        before, after = (t(text, add_special_tokens=False)["input_ids"] for t in (tokenizer, loaded))
        if before != after:
            return f"it turns {text!r} into {after[:12]}, where the live one gives {before[:12]}"
    return ""


def reload_checkpoint(trainer: Any, checkpoint: Checkpoint, tokenizer: Any, inputs: Mapping[str, Any] | None) -> Reload:
    model = compat.without_compile(trainer.model)
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        reload = Reload("read by its file names and tensor shapes")
    elif compat.base_model(model) is not model:
        reload = _adapter(model, checkpoint, inputs)
    elif isinstance(model, PreTrainedModel) and not _needs_own_arguments(type(model)) and _can_load_again(model):
        reload = _whole_model(model, checkpoint, inputs)
    else:
        reload = _tensor_by_tensor(model, checkpoint, model.state_dict())
    if tokenizer is not None and checkpoint.has_vocabulary and type(tokenizer).__module__.startswith("transformers."):
        try:
            tokenizer(PROBE_TEXT)
        except Exception:  # it takes more than text, such as boxes
            return reload
        reload.tokenizer_problem = _tokenizer_problem(tokenizer, checkpoint.path)
    return reload
