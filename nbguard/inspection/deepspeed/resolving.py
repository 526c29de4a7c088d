"""Fills in each "auto", and collects every problem of a configuration at once."""

from __future__ import annotations

import copy
import difflib
import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbguard.evidence.distributed import DeepSpeed, Problem, Setting
from nbguard.inspection.deepspeed import reading, tables
from nbguard.inspection.deepspeed.tables import GATHER, ZERO

AUTO = "auto"
LATER = "filled by the Trainer"


@dataclass
class Context:
    """What is known about the run. Without a Trainer, `arguments` is empty."""

    world_size: int | None = 1
    arguments: Mapping[str, Any] = field(default_factory=dict)
    as_built: Mapping[str, Any] = field(default_factory=dict)  # the configuration as `TrainingArguments()` filled it
    hidden_size: int | None = None
    steps: int | None = None
    warmup: int | None = None
    saves_whole_model: bool = True

    def values(self) -> dict[str, Any]:
        if not (given := self.arguments):
            return {}
        values = {path: given[name] for path, name in tables.FROM_ARGUMENTS.items() if name in given}
        values["train_batch_size"] = (
            (self.world_size or 1) * given["per_device_train_batch_size"] * given["gradient_accumulation_steps"]
        )
        values["optimizer.params.betas"] = [given["adam_beta1"], given["adam_beta2"]]
        values |= {f"{name}.enabled": bool(given[name] or given[f"{name}_full_eval"]) for name in ("fp16", "bf16")}
        values |= {"scheduler.params.total_num_steps": self.steps, "scheduler.params.warmup_num_steps": self.warmup}
        return {path: value for path, value in values.items() if value is not None}


def walk(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key by its path, sections too."""
    for key, value in section.items():
        yield f"{prefix}{key}", value
        if isinstance(value, dict):
            yield from walk(value, f"{prefix}{key}.")


def corrected(config: Mapping[str, Any], corrections: Mapping[str, Any]) -> dict[str, Any]:
    result: dict[str, Any] = json.loads(json.dumps(config))
    for path, value in corrections.items():
        *parents, key = [path] if path in result else path.split(".")
        section = result
        for parent in parents:
            if not isinstance(section.get(parent), dict):
                section[parent] = {}
            section = section[parent]
        section.pop(key, None) if value is None else section.update({key: copy.deepcopy(value)})
    return result


def _literal(text: str) -> Any:
    """The number or truth value that a string spells, or None."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        number = float(text)
    except ValueError:
        return None
    return None if not math.isfinite(number) else int(number) if number.is_integer() and abs(number) >= 1 else number


def _fill(path: str, context: Context) -> tuple[Any, str] | None:
    if path in tables.FROM_ARGUMENTS:
        return context.values().get(path, LATER), tables.FROM_ARGUMENTS[path]
    if path == tables.FILLED_WITH_ZERO:
        return 0, "the Trainer's default"
    if path in tables.FROM_HIDDEN_SIZE:
        factor, power = tables.FROM_HIDDEN_SIZE[path]
        if context.hidden_size is None:
            return None if context.arguments else (LATER, "the model's hidden size")
        return int(factor * context.hidden_size**power), "the model's hidden size"
    if path in tables.FROM_ENVIRONMENT:
        default, variable = tables.FROM_ENVIRONMENT[path]
        if (given := os.environ.get(variable)) is None:
            return default, "accelerate's default"
        return given if _literal(given) is None else _literal(given), variable
    return None


def _unfilled(path: str, keys: Mapping[str, Any]) -> Problem:
    if path.startswith("bfloat16."):
        message = 'The Trainer fills "auto" under `bf16` only, and not under its old name `bfloat16`.'
        return Problem("auto", path, message, True, {"bfloat16": None, "bf16": keys["bfloat16"]}, "bf16" not in keys)
    if path in tables.FROM_HIDDEN_SIZE:
        return Problem(
            "auto",
            path,
            "It is filled from the model's `hidden_size`, and this model has none.",
            True,
            {path: None},
            True,
        )
    alias = tables.ALIASES.get(path)
    if alias in tables.FROM_HIDDEN_SIZE or alias == GATHER:
        return Problem(
            "auto", path, f'"auto" is filled only under the name `{alias}`.', True, {path: None, alias: AUTO}, True
        )
    return Problem(
        "auto",
        path,
        'Nothing fills "auto" here. Give a value, or leave the key out for its default.',
        True,
        {path: None},
    )


def _unknown(path: str, value: Any, keys: Mapping[str, Any]) -> Problem | None:
    section, _, key = path.rpartition(".")
    scheduler = tables.SCHEDULERS.get(str(keys.get("scheduler.type")))
    known = {
        "": tables.TOP_LEVEL,
        "scheduler.params": scheduler,
        "bfloat16": tables.STRICT["bf16"],
        **tables.STRICT,
    }.get(section)
    if path in tables.REMOVED:
        return Problem("unknown", path, "DeepSpeed has removed this feature, and refuses the key.", True, {path: None})
    if known is None or key in known or (not section and key.startswith(("_", "#", "//"))):
        return None
    meant = [f"{section}.{close}".lstrip(".") for close in difflib.get_close_matches(key, known, n=1, cutoff=0.75)]
    meant = meant or [f"{ZERO}.{key}"] * (not section and key in tables.STRICT[ZERO])
    if not section and not meant:
        return Problem("unused", path, "DeepSpeed does not know this key, and ignores it.", False, {path: None})
    effect = "refuses it" if section else "ignores it without a word"
    message = f"DeepSpeed does not know this key, and {effect}." + (f" Did you mean `{meant[0]}`?" if meant else "")
    return Problem(
        "unknown",
        path,
        message,
        bool(section),
        {path: None, **dict.fromkeys(meant if value is not None else [], value)},
    )


def _wrong_type(path: str, value: Any) -> Problem | None:
    section, _, key = path.rpartition(".")
    if path in tables.SECTIONS and not isinstance(value, dict):
        instead = {"enabled": value} if path.endswith("16") else {"stage": value} if path == ZERO else {}
        return Problem(
            "type",
            path,
            f"It must be an object, not {json.dumps(value)}.",
            True,
            {path: None if value is None else instead},
        )
    if path == f"{ZERO}.stage" and str(value) not in ("0", "1", "2", "3", AUTO):
        return Problem("type", path, f"The stages are 0 to 3, not {json.dumps(value)}.", True, {path: 2})
    if (
        path == "scheduler.type"
        and str(value) not in tables.SCHEDULERS
        and not str(value).endswith(("LR", "Restarts", "Plateau"))
    ):
        close = difflib.get_close_matches(str(value), tables.SCHEDULERS, n=1, cutoff=0)[0]
        return Problem("type", path, f"DeepSpeed has no scheduler {json.dumps(value)}.", True, {path: close})
    is_numeric = path in tables.FROM_ARGUMENTS or path in tables.FROM_HIDDEN_SIZE or section.endswith(".params")
    texts = [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
    if (
        not texts
        or key in tables.TEXT_KEYS
        or not (is_numeric or section in tables.STRICT or path == "steps_per_print")
    ):
        return None
    if isinstance(value, str) and value.lower() == AUTO:
        return Problem("type", path, 'Only the lower-case word "auto" is filled.', True, {path: AUTO}, True)
    is_coerced = section in tables.STRICT and path not in tables.FROM_ARGUMENTS and key != "stage"
    if is_coerced and (texts[0].isdigit() or isinstance(_literal(texts[0]), bool | float)):
        return None  # DeepSpeed's own models convert these
    parsed = [_literal(v) if isinstance(v, str) else v for v in value] if isinstance(value, list) else _literal(value)
    is_known = parsed is not None and not (isinstance(parsed, list) and None in parsed)
    message = f"It is the string {json.dumps(value)}, where a number or a truth value belongs. Nothing converts it."
    return Problem("type", path, message, True, {path: parsed if is_known else None}, is_known)


def _contradictions(keys: Mapping[str, Any], context: Context) -> Iterator[Problem]:
    for path, wanted in context.values().items():
        if keys.get(path) is not None and not isinstance(keys[path], str) and keys[path] != wanted:
            message = f"It is {json.dumps(keys[path])}, but {tables.FROM_ARGUMENTS[path]} gives {json.dumps(wanted)}."
            yield Problem("contradiction", path, message, True, {path: AUTO})
    total, micro, steps = (keys.get(path) for path in list(tables.FROM_ARGUMENTS)[2::-1])
    if not context.arguments and context.world_size and all(isinstance(n, int) for n in (total, micro, steps)):
        if total != micro * steps * context.world_size:  # type: ignore[operator]
            message = f"It is {total}, but {context.world_size} processes × {steps} × {micro} is not."
            yield Problem("contradiction", "train_batch_size", message, True, {"train_batch_size": AUTO})
    if keys.get("fp16.enabled") is True and keys.get("bf16.enabled") is True:
        yield Problem(
            "contradiction",
            "fp16.enabled",
            "`bf16` is enabled too.",
            True,
            {"fp16.enabled": AUTO, "bf16.enabled": AUTO},
        )


def _dropped(keys: Mapping[str, Any], context: Context, misspelt: set[str]) -> Iterator[Problem]:
    def missing(path: str, message: str) -> Iterator[Problem]:
        if path not in keys and path not in misspelt:
            yield Problem("dropped", path, message, False, {path: AUTO}, True)

    given = context.arguments
    if keys.get("bfloat16.enabled") is True and not given.get("bf16") and "bf16" not in keys:
        message = "accelerate adds a disabled `bf16` block, which wins: without `bf16=True` the run is in float32."
        yield Problem("dropped", "bfloat16", message, False, {"bfloat16": None, "bf16": {"enabled": AUTO}})
    if not given:
        return
    if given["max_grad_norm"] not in (0, 1, None):
        yield from missing(
            "gradient_clipping", f"It is absent, so `max_grad_norm={given['max_grad_norm']}` has no effect."
        )
    if "optimizer" in keys and "scheduler.params.warmup_max_lr" not in keys:
        yield from missing(
            "optimizer.params.lr", f"It is absent, so `learning_rate={given['learning_rate']}` has no effect."
        )
    if "optimizer" in keys and given["weight_decay"]:
        yield from missing(
            "optimizer.params.weight_decay", f"It is absent, so `weight_decay={given['weight_decay']}` has no effect."
        )
    if (
        "scheduler" in keys
        and given["lr_scheduler_type"] not in ("linear", "constant_with_warmup")
        and "Cosine" not in str(keys.get("scheduler.type"))
    ):
        yield Problem(
            "dropped",
            "scheduler",
            f"It replaces `lr_scheduler_type={given['lr_scheduler_type']!r}`.",
            False,
            {"scheduler": None},
        )
    built = dict(walk(context.as_built))
    for path in ("gradient_clipping", "optimizer.params.lr"):
        if keys.get(path) == AUTO and built.get(path, AUTO) not in (AUTO, context.values().get(path)):
            message = (
                f"It was filled with {built[path]} when the arguments were made. The later change to "
                f"`{tables.FROM_ARGUMENTS[path]}` has no effect."
            )
            yield Problem("dropped", path, message, False, {path: AUTO}, True)


def resolve(given: Any, context: Context) -> DeepSpeed:
    is_path = isinstance(given, str | os.PathLike) and len(str(given)) < 300 and "{" not in str(given)
    result = DeepSpeed(str(given) if is_path else "the DeepSpeed configuration", context.world_size or 1)
    try:
        config = reading.read(given)
    except reading.Unreadable as error:
        result.problems.append(Problem("unreadable", "", str(error), True))
        return result
    result.written, keys, problems = corrected(config, {}), dict(walk(config)), result.problems
    for prefix, section in [("", config), *((f"{path}.", value) for path, value in keys.items())]:
        for key in getattr(section, "repeated", ()):
            message = f"It is given more than once, and only the last counts: {json.dumps(section[key])}."
            problems.append(Problem("duplicate", prefix + key, message, False, {prefix + key: section[key]}))
    for path, value in keys.items():
        filled = _fill(path, context) if value == AUTO else (value, "")
        problem = _unknown(path, value, keys)
        problem = problem or (
            _unfilled(path, keys) if filled is None else None if value == AUTO else _wrong_type(path, value)
        )
        problems += filter(None, [problem])
        if not isinstance(value, dict):
            result.settings.append(Setting(path, value, *(filled or (AUTO, "nothing"))))
    resolved = {setting.path: setting.resolved for setting in result.settings}
    result.stage = int(stage) if (stage := str(resolved.get(f"{ZERO}.stage"))) in ("1", "2", "3") else 0
    misspelt = {path for problem in problems for path, value in problem.correction.items() if value is not None}
    if ZERO not in keys and ZERO not in misspelt:
        problems.append(
            Problem("unknown", ZERO, "It is absent, and accelerate requires it.", True, {ZERO: {"stage": 0}})
        )
    problems += [*_contradictions(keys, context), *_dropped(keys, context, misspelt)]
    gathers = any(
        resolved.get(path) in (True, "true")
        for path in [GATHER, *(a for a, b in tables.ALIASES.items() if b == GATHER)]
    )
    if result.stage == 3 and not gathers and context.saves_whole_model:
        message = "It is not true, so ZeRO-3 saves only its shards, which `from_pretrained` cannot load."
        problems.append(Problem("weights", GATHER, message, False, {GATHER: True}, True))
    return result
