"""The DeepSpeed configuration."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from nbguard.evidence import Evidence
from nbguard.evidence.failures import Failure, Value
from nbguard.inspection.deepspeed.resolving import corrected
from nbguard.report.model import Finding, Remedy, Severity
from nbguard.report.words import quoted
from nbguard.rules.registry import cause, finding, rule


def _while_starting(failure: Failure) -> bool:
    """The libraries stop at the first problem, each with a message of its own."""
    return failure.batch is None and any("deepspeed" in f"{frame.module} {frame.function}" for frame in failure.frames)


def _json(changes: dict[str, Any]) -> str:
    removals = [f"# remove {path}" for path, value in changes.items() if value is None]
    additions = corrected({}, {path: value for path, value in changes.items() if value is not None})
    return "\n".join([*removals, *[json.dumps(additions, indent=2)] * bool(additions)])


def _findings(evidence: Evidence, kind: str, title: str, advice: str) -> Iterator[Finding]:
    config = evidence.deepspeed
    if config is None or not (problems := [problem for problem in config.problems if problem.kind == kind]):
        return
    # Another DeepSpeed version may take what the tables refuse, and the rehearsal has then shown so.
    has_run = any(step.loss is not None for step in evidence.learning.micro_steps) and not evidence.failures
    stops = any(problem.stops for problem in problems) and not (
        has_run and (kind != "contradiction" or config.world_size == 1)
    )
    severity: Severity = "fail" if stops else "info" if kind == "unused" else "warn"
    changes: dict[str, Any] = {path: value for problem in problems for path, value in problem.correction.items()}
    yield finding(
        severity,
        title.format(keys=quoted(problem.path for problem in problems), name=config.name),
        " ".join(f"`{problem.path}`: {problem.message}" for problem in problems),
        advice,
        _json(changes),
        remedy=Remedy("correct_deepspeed", {"changes": changes}, all(problem.is_safe for problem in problems)),
    )


@rule("deepspeed-unreadable", "setup", covers=_while_starting)
def deepspeed_unreadable(evidence: Evidence) -> Iterator[Finding]:
    """The Trainer cannot read the configuration.

    It reads plain JSON in UTF-8. DeepSpeed's own reader takes comments, so a file may work with one and not the other.
    """
    for problem in evidence.deepspeed.problems if evidence.deepspeed else ():
        if problem.kind == "unreadable" and evidence.deepspeed:
            title = f"The Trainer cannot read {evidence.deepspeed.name}: {problem.message}."
            yield finding(
                "fail", title, "It must be plain JSON in UTF-8.", "Correct the file, or pass a dict as `deepspeed=`."
            )


@rule("deepspeed-auto-unfilled", "setup", covers=_while_starting)
def deepspeed_auto_unfilled(evidence: Evidence) -> Iterator[Finding]:
    """A value is "auto", and nothing fills it.

    The Trainer and accelerate fill a fixed list of keys. The error for any other asks for a keyword argument that
    `train()` does not have.
    """
    yield from _findings(
        evidence, "auto", 'Nothing fills the "auto" of {keys} in {name}.', "Change the configuration like this."
    )


@rule("deepspeed-wrong-type", "setup", covers=_while_starting)
def deepspeed_wrong_type(evidence: Evidence) -> Iterator[Finding]:
    """A value has the wrong type, most often a number that kept its quotes.

    A string in the scheduler surfaces as "unsupported operand type(s) for -: 'float' and 'str'", which names no key.
    """
    yield from _findings(evidence, "type", "{keys} has the wrong type in {name}.", "Write it like this.")


@rule("deepspeed-key-unknown", "setup", covers=_while_starting)
def deepspeed_key_unknown(evidence: Evidence) -> Iterator[Finding]:
    """A key is misspelt, misplaced or removed, or a required one is absent.

    At the top level DeepSpeed ignores what it does not know, so the setting silently has no effect.
    """
    yield from _findings(
        evidence, "unknown", "DeepSpeed will not use {keys} in {name}.", "Change the configuration like this."
    )
    yield from _findings(
        evidence, "unused", "DeepSpeed ignores {keys} in {name}.", "If another tool reads it, all is well."
    )


@rule("deepspeed-key-repeated", "setup")
def deepspeed_key_repeated(evidence: Evidence) -> Iterator[Finding]:
    """A key is given twice. The Trainer takes the last, and drops a whole earlier section without a word."""
    yield from _findings(
        evidence, "duplicate", "{keys} is given twice in {name}.", "Keep one. This is what counts now."
    )


@rule("deepspeed-contradicts-arguments", "setup", covers=_while_starting)
def deepspeed_contradicts_arguments(evidence: Evidence) -> Iterator[Finding]:
    """An explicit value contradicts the training arguments, or the batch sizes do not multiply out.

    `train_batch_size` depends on the number of processes, so it can be right in the notebook and wrong at the launch.
    """
    yield from _findings(
        evidence, "contradiction", "{keys} in {name} contradicts the run's settings.", "Set it in the arguments alone."
    )


@rule("deepspeed-setting-dropped", "setup")
def deepspeed_setting_dropped(evidence: Evidence) -> Iterator[Finding]:
    """One of your settings silently has no effect.

    Under DeepSpeed, an argument acts only through a key that is "auto". An absent key stays absent.
    """
    yield from _findings(
        evidence,
        "dropped",
        "A setting will have no effect, because of {keys} in {name}.",
        "Change the configuration like this.",
    )


@rule("deepspeed-optimizer-discarded", "setup")
def deepspeed_optimizer_discarded(evidence: Evidence) -> Iterator[Finding]:
    """Under DeepSpeed the Trainer throws away what came in through `optimizers=`, and builds its default."""
    if (
        evidence.ranks.strategy.startswith("ZeRO")
        and evidence.model.optimizer_given
        and not evidence.model.creates_own_optimizer
    ):
        yield finding(
            "warn",
            "Your optimizer will be discarded.",
            "Under DeepSpeed the Trainer replaces what came through `optimizers=` with its own, at the rate "
            f"{evidence.arguments['learning_rate']:g}.",
            "Make it in `create_optimizer` of a Trainer subclass, which is kept.",
            "def create_optimizer(self, model=None):\n    self.optimizer = self.optimizer or "
            "make_optimizer(self.model)\n    return self.optimizer",
        )


@rule("deepspeed-weights-not-gathered", "save")
def deepspeed_weights_not_gathered(evidence: Evidence) -> Iterator[Finding]:
    """ZeRO-3 will save shards and no usable weights.

    `stage3_gather_16bit_weights_on_model_save` is false by default, and so is its "auto".
    """
    advice = "Turn the gathering on, or convert each checkpoint afterwards with its `zero_to_fp32.py`."
    yield from _findings(evidence, "weights", "The checkpoints will hold no weights that can be loaded.", advice)


@rule("deepspeed-saves-placeholders", "finish")
def deepspeed_saves_placeholders(evidence: Evidence) -> Iterator[Finding]:
    """`model.save_pretrained` after a ZeRO-3 run writes empty tensors.

    Outside a forward pass the partitioned weights are placeholders. Only `trainer.save_model` gathers them first.
    """
    saved, call = evidence.saved_by_model, evidence.tail.call("model", "save_pretrained", "push_to_hub")
    if saved and call and (empty := [name for name, shape in saved.tensors.items() if 0 in shape]):
        yield finding(
            "fail",
            f"`{call.method}` will write an empty model after the run.",
            f"ZeRO-3 keeps the weights partitioned, and {len(empty)} of the {len(saved.tensors)} saved tensors "
            "have no values.",
            "Let the Trainer save it, on every rank.",
            f"{evidence.notebook.trainer}.save_model(folder)",
            place=call.place,
        )


def _autos(value: Value, prefix: str = "") -> Iterator[str]:
    for key, item in value.items.items():
        yield from [prefix + key] * (item.text == "auto")
        yield from _autos(item, f"{prefix}{key}.")


@cause("deepspeed-auto-without-trainer")
def deepspeed_auto_without_trainer(failure: Failure, evidence: Evidence) -> Finding | None:
    """A configuration with "auto" is handed straight to DeepSpeed. Only the Trainer and accelerate know that word."""
    configs = (value for name in ("param_dict", "config", "config_params") for value in failure.named(name))
    keys = next((keys for config in configs if (keys := list(_autos(config)))), None)
    if (
        not keys
        or not _while_starting(failure)
        or any(frame.module.startswith("accelerate") for frame in failure.frames)
    ):
        return None
    return finding(
        "fail",
        'DeepSpeed is given "auto", with no Trainer to fill it.',
        f"That is the value of {quoted(keys)}, and it leads to {failure.error}",
        "Write the numbers out, or pass the configuration to `TrainingArguments(deepspeed=...)`.",
    )
