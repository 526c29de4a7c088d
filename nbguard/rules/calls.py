"""Calls that do not fit the installed libraries: renamed arguments, old signatures, wrong paths and mixed types."""

from __future__ import annotations

import re

from nbguard.evidence import Evidence
from nbguard.evidence.failures import Failure, Value
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import listing, quoted
from nbguard.rules.registry import cause, finding

# The keyword is in no frame, because the call never began.
UNEXPECTED = re.compile(r"(?:(\w+)\.)?(\w+)\(\) got an unexpected keyword argument '(\w+)'")
TOO_MANY = re.compile(r"(?:(\w+)\.)?(\w+)\(\) takes .*positional arguments? but")
RENAMED = {
    "evaluation_strategy": "Use `eval_strategy`.",
    "warmup_ratio": "Use `warmup_steps`, which takes a fraction of the run as well.",
    "group_by_length": 'Use `train_sampling_strategy="group_by_length"`.',
    "no_cuda": "Use `use_cpu`.",
    "logging_dir": "Set the environment variable `TENSORBOARD_LOGGING_DIR`.",
    "overwrite_output_dir": "Remove it: the Trainer never read it.",
    "save_safetensors": "Remove it: weights are always saved as safetensors.",
    "per_gpu_train_batch_size": "Use `per_device_train_batch_size`.",
    "per_gpu_eval_batch_size": "Use `per_device_eval_batch_size`.",
    "include_inputs_for_metrics": 'Use `include_for_metrics=["inputs"]`.',
    "push_to_hub_model_id": "Use `hub_model_id`.",
    "tokenizer": "Use `processing_class`.",
    "max_seq_length": "Use `max_length`, in `SFTConfig`.",
    "dataset_text_field": "Pass it to `SFTConfig`, not to the trainer.",
    "packing": "Pass it to `SFTConfig`, not to the trainer.",
    "predict_with_generate": "It belongs to `Seq2SeqTrainingArguments`, which go with a `Seq2SeqTrainer`.",
    "generation_max_length": "It belongs to `Seq2SeqTrainingArguments`, which go with a `Seq2SeqTrainer`.",
}
SIGNATURES = {
    "compute_loss": "self, model, inputs, return_outputs=False, num_items_in_batch=None",
    "training_step": "self, model, inputs, num_items_in_batch=None",
    "log": "self, logs, start_time=None",
}
WEIGHTS_FILE = re.compile(r".*\.(bin|safetensors|pt|pth|ckpt|h5)")


@cause("override-signature-outdated")
def override_signature_outdated(failure: Failure, evidence: Evidence) -> Finding | None:
    """A method of your Trainer subclass does not take an argument that the Trainer now passes.

    `compute_loss` and `training_step` have gained `num_items_in_batch`, and `log` has gained `start_time`.
    """
    match = UNEXPECTED.search(failure.message) or TOO_MANY.search(failure.message)
    if failure.kind != "TypeError" or match is None or match[2] in ("__init__", "forward"):
        return None
    if failure.frames and failure.frames[-1].is_user or failure.where == "the cell" and not failure.inside("train"):
        return None
    method, lacking = match[2], f"`{match[3]}`" if match.re is UNEXPECTED else "all the arguments"
    return finding(
        "fail",
        f"Your override of `{method}` does not accept {lacking} that the Trainer passes.",
        f"Its signature is from an older transformers: {failure.error}",
        "Add the argument, or take `*args, **kwargs` and pass them on.",
        f"def {method}({SIGNATURES.get(method, 'self, *args, **kwargs')}):",
        remedy=Remedy("drop_loss_argument") if method == "compute_loss" else None,
    )


@cause("argument-unknown")
def argument_unknown(failure: Failure, evidence: Evidence) -> Finding | None:
    """A keyword argument has been renamed or removed, or a batch has a key that the model does not take.

    The error names the old keyword but not its successor.
    """
    match = UNEXPECTED.search(failure.message)
    if failure.kind != "TypeError" or match is None:
        return None
    owner, function, name = match[1] or match[2], match[2], match[3]
    if function == "forward" and failure.batch and name in failure.batch.values:
        detail = f"`{owner}.forward` takes {quoted(evidence.model.forward_arguments, 6)}."
        return finding(
            "fail",
            f"The batches hold `{name}`, which the model does not take.",
            detail,
            "Remove that column, or leave `remove_unused_columns` on.",
        )
    if name not in RENAMED or not re.search("Trainer|Arguments|Config", owner):
        return None
    return finding(
        "fail",
        f"`{owner}` does not take `{name}` in the installed version.",
        "The code was written for another version.",
        RENAMED[name],
    )


@cause("accelerator-state-reset")
def accelerator_state_reset(failure: Failure, evidence: Evidence) -> Finding | None:
    """`TrainingArguments` were made after the Trainer, which wipes the state that its accelerator shares."""
    frame = failure.inside("__getattr__")
    if failure.kind != "AttributeError" or frame is None or frame.owner not in ("AcceleratorState", "PartialState"):
        return None
    return finding(
        "fail",
        "The Trainer's accelerator has lost its state.",
        "Making `TrainingArguments` resets that state, and some were made after this Trainer.",
        "Make the Trainer again, after the arguments.",
    )


@cause("weights-file-as-model-path")
def weights_file_as_model_path(failure: Failure, evidence: Evidence) -> Finding | None:
    """`from_pretrained` is given a weights file where it needs the folder.

    It takes any file for the JSON config, and complains that the config is broken.
    """
    path = next((v.text for v in failure.named("pretrained_model_name_or_path") if WEIGHTS_FILE.fullmatch(v.text)), "")
    if not path:
        return None
    folder = re.sub(r"[/\\]?[^/\\]*$", "", path) or "."
    return finding(
        "fail",
        f"`{path}` is a weights file, and `from_pretrained` needs the folder that holds it.",
        "It tried to read the weights as the JSON config.",
        "Pass the folder, which must also have `config.json`.",
        f"from_pretrained({folder!r})",
    )


def operands(failure: Failure) -> dict[str, Value]:
    """The tensors that the failing operation was given."""
    values = failure.frames[-1].values if failure.frames and not failure.frames[-1].is_user else {}
    nested = {
        f"argument {key}": item
        for name in ("args", "kwargs")
        for key, item in values.get(name, Value("")).items.items()
    }
    nested |= {f"{name}[{key}]": item for name, value in nested.items() for key, item in value.items.items()}
    return {name: value for name, value in (values | nested).items() if value.device and value.shape != ()}


def variables_like(failure: Failure, attribute: str, wanted: str) -> list[str]:
    """The user's variables and the batch's keys that have this dtype or device."""
    scopes = [frame.values for frame in reversed(failure.frames) if frame.is_user]
    scopes += [failure.batch.values] if failure.batch and attribute == "dtype" else []
    return list(
        dict.fromkeys(n for scope in scopes for n, v in scope.items() if v.device and getattr(v, attribute) == wanted)
    )


@cause("mixed-dtypes")
def mixed_dtypes(failure: Failure, evidence: Evidence) -> Finding | None:
    """An operation gets tensors of different float types.

    NumPy and scikit-learn make float64, and a model is float32 or less. The error names the types but not the tensor.
    """
    floats = {name: value.dtype for name, value in operands(failure).items() if "float" in value.dtype}
    if failure.kind != "RuntimeError" or len(set(floats.values())) < 2 or not re.search("type", failure.message):
        return None
    usual = next(iter(evidence.model.trainable_dtypes), "float32")
    odd = next(dtype for dtype in floats.values() if dtype != usual)
    named = variables_like(failure, "dtype", odd)
    return finding(
        "fail",
        f"{quoted(named[:2]) or 'A tensor'} is {odd}, and meets {usual} in `{failure.frames[-1].function}`.",
        f"There, {listing(f'`{name}` is {dtype}' for name, dtype in floats.items())}.",
        f"Convert it to {usual}.",
        f"{named[0]} = {named[0]}.to(torch.{usual})" if named else "",
    )


@cause("metric-returns-no-dict")
def metric_returns_no_dict(failure: Failure, evidence: Evidence) -> Finding | None:
    """`compute_metrics` returns a number or nothing, where the Trainer needs a dict."""
    frame = failure.frames[-1] if failure.frames else None
    results = frame.values.get("metrics") if frame and frame.function == "evaluation_loop" else None
    if results is None or results.kind == "dict" or not evidence.evaluation.metric_called:
        return None
    title = f"`compute_metrics` returns {results.kind}, not a dict."
    return finding("fail", title, failure.error, "Return each score under a name.", 'return {"accuracy": accuracy}')
