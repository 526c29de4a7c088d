"""Resuming from a checkpoint, and a Trainer that has drifted from the notebook."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.evidence import Evidence
from nbguard.evidence.failures import Failure
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import listing
from nbguard.rules.registry import finding, rule

DEFAULT_RATE = 5e-5


def _is_loading(failure: Failure) -> bool:
    return failure.stage == "train" and failure.batch is None and failure.place is None or failure.where == ""


@rule("resume-checkpoint-unusable", "setup", covers=_is_loading)
def resume_checkpoint_unusable(evidence: Evidence) -> Iterator[Finding]:
    """The checkpoint to resume from is absent, incomplete, or made for another model.

    A run that is cut off while saving leaves a partial folder, and `resume_from_checkpoint=True` picks it because its
    number is the highest. Without the optimizer's file, the Trainer restarts the schedule without a word.
    """
    if (checkpoint := evidence.resume_from) is None:
        return
    other, crashes = checkpoint.whole_alternative, any(map(_is_loading, evidence.failures))
    if not checkpoint.exists:
        title, detail = (
            f"There is no checkpoint at `{checkpoint.path}` to resume from.",
            "The folder is absent or holds none.",
        )
    elif checkpoint.misfits:
        title, detail = f"`{checkpoint.path}` was saved from another model.", f"{listing(checkpoint.misfits, 2)}."
    elif checkpoint.damaged or checkpoint.missing_for_resume:
        problems = [f"`{name}` {how}" for name, how in checkpoint.damaged.items()]
        problems += [f"it lacks {listing(checkpoint.missing_for_resume)}"] * bool(checkpoint.missing_for_resume)
        title = f"The checkpoint `{checkpoint.path}` is incomplete."
        detail = f"In that folder, {listing(problems)}." + " The optimizer and the schedule will start anew." * (
            not crashes
        )
    else:
        return
    yield finding(
        "fail" if crashes else "warn",
        title,
        detail,
        "Resume from this earlier one, which is whole."
        if other
        else "Name a whole checkpoint of this model, or start without resuming.",
        f"trainer.train(resume_from_checkpoint={other!r})" * bool(other),
        place=evidence.tail.place,
        remedy=Remedy("resume_from", {"path": other}, safe=False) if other else None,
    )


@rule("resume-has-nothing-to-do", "setup")
def resume_has_nothing_to_do(evidence: Evidence) -> Iterator[Finding]:
    """The checkpoint has already reached the run's last step.

    `num_train_epochs` and `max_steps` are totals. The Trainer takes no step, and reports success.
    """
    if (run := evidence.run) and evidence.resume_asked and run.start >= run.total > 0:
        setting = "max_steps" if evidence.arguments["max_steps"] > 0 else "num_train_epochs"
        yield finding(
            "fail",
            "The resumed run will train nothing.",
            f"The checkpoint is already at step {run.start:,}, and `{setting}={evidence.arguments[setting]:g}` is "
            f"a total of {run.total:,} steps.",
            f"Raise `{setting}` by as much as you want to add.",
            place=evidence.tail.place,
        )


@rule("resume-argument-ignored", "setup")
def resume_argument_ignored(evidence: Evidence) -> Iterator[Finding]:
    """`resume_from_checkpoint` is set in the training arguments, where `train()` never reads it.

    The run starts again from step 0, and overwrites the checkpoints that it was meant to continue from.
    """
    path = evidence.arguments.get("resume_from_checkpoint")
    if path and not evidence.resume_asked and evidence.tail.place and evidence.run and not evidence.run.start:
        yield finding(
            "warn",
            "The run will start from step 0, and overwrite the checkpoints that it was meant to resume from.",
            f"`resume_from_checkpoint={path!r}` is in the training arguments, which `train()` ignores.",
            "Pass it to `train()`.",
            f"trainer.train(resume_from_checkpoint={path!r})",
            place=evidence.tail.place,
            remedy=Remedy("resume_from", {"path": path}),
        )


@rule("trainer-out-of-date", "setup")
def trainer_out_of_date(evidence: Evidence) -> Iterator[Finding]:
    """The Trainer holds an older model or older settings than the notebook shows.

    Running an earlier cell again makes new objects, and the Trainer keeps the old. A second `train()` also keeps its
    optimizer, so a new `learning_rate` has no effect.
    """
    notebook, model, rate = evidence.notebook, evidence.model, evidence.arguments.get("learning_rate")
    advice = "Run the cell that makes the Trainer again."
    if notebook.drifted:
        detail = "They share no weight, so `model` will be untrained when you save or use it."
        yield finding("warn", "The variable `model` is not the model that the Trainer holds.", detail, advice)
    if notebook.drifted_arguments:
        changes = (f"`{name}` is {held!r}, not {meant!r}" for name, (held, meant) in notebook.drifted_arguments.items())
        yield finding(
            "warn",
            "The Trainer holds older arguments than the notebook's.",
            f"In the Trainer, {listing(changes)}.",
            advice,
        )
    if (
        model.has_trained
        and model.optimizer_rate
        and rate != DEFAULT_RATE
        and rate != model.optimizer_rate
        and not evidence.resume_asked
    ):
        if evidence.learning.nominal_rate == model.optimizer_rate:
            yield finding(
                "warn",
                f"The new `learning_rate` of {rate:g} will have no effect.",
                f"A second `train()` keeps the old optimizer, whose rate is {model.optimizer_rate:g}.",
                "Let the Trainer make a new one.",
                f"{notebook.trainer}.optimizer = {notebook.trainer}.lr_scheduler = None",
            )


@rule("tokenizer-of-another-model", "setup")
def tokenizer_of_another_model(evidence: Evidence) -> Iterator[Finding]:
    """The tokenizer comes from another checkpoint than the model, and has another vocabulary.

    Its ids all fit the embedding table, so nothing raises, but they stand for other words there.
    """
    model, tokenizer = evidence.model, evidence.tokenizer
    if tokenizer and tokenizer.source and model.source and tokenizer.source != model.source and model.source_vocabulary:
        if model.source_vocabulary == model.vocabulary and tokenizer.size < 0.96 * model.source_vocabulary:
            yield finding(
                "warn",
                "The tokenizer belongs to another model.",
                f"It is from `{tokenizer.source}`, with {tokenizer.size:,} tokens. The model is from "
                f"`{model.source}`, with a vocabulary of {model.vocabulary:,}.",
                "Load both from the same place, and tokenize the data again.",
                f"AutoTokenizer.from_pretrained({model.source!r})",
            )
