"""The learning rate over the whole run, from the real scheduler."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.evidence import Evidence
from nbguard.report.model import Finding, Remedy
from nbguard.rules.registry import finding, rule

FEWEST_STEPS = 8  # a shorter run is a trial, whose schedule does not matter


def _rates(evidence: Evidence) -> list[tuple[int, float]]:
    return evidence.learning.rates if evidence.run and evidence.run.total - evidence.run.start >= FEWEST_STEPS else []


@rule("warmup-longer-than-run", "train")
def warmup_longer_than_run(evidence: Evidence) -> Iterator[Finding]:
    """The run ends before its warm-up does.

    Settings from a long recipe were kept for a small data set, so the learning rate never nears its value.
    """
    rates, run, learning = [rate for _, rate in _rates(evidence)], evidence.run, evidence.learning
    if run and rates and rates == sorted(rates) and rates[0] < rates[-1] < 0.9 * learning.nominal_rate:
        warmup = f"The warm-up is {learning.warmup:,} steps, and the" if learning.warmup > run.total else "The"
        yield finding(
            "warn",
            "The run ends while the learning rate is still warming up.",
            f"{warmup} run has {run.total:,} steps. The rate gets to {rates[-1]:.2g}, of the "
            f"{learning.nominal_rate:.2g} that you set.",
            "Warm up for about a tenth of the run.",
            f"TrainingArguments(..., warmup_steps={run.total // 10})",
            remedy=Remedy("set_argument", {"name": "warmup_steps", "value": run.total // 10}, safe=False),
        )


@rule("schedule-ends-early", "train")
def schedule_ends_early(evidence: Evidence) -> Iterator[Finding]:
    """The learning rate is zero, or nearly, for most of the run.

    The Trainer steps a scheduler after every batch. One that was made for epochs, or spent in an earlier run, is over
    almost at once.
    """
    rates, run, learning = _rates(evidence), evidence.run, evidence.learning
    if not run or not rates:
        return
    peak = max(rate for _, rate in rates)
    alive = max((step for step, rate in rates if rate > peak / 1000), default=run.start - 1) + 1
    is_short = learning.scheduler_steps is not None and learning.scheduler_steps < run.total / 4
    if alive - run.start < (run.total - run.start) / 2 and rates[-1][0] > alive or is_short:
        made_for = (
            f" The scheduler was made for {learning.scheduler_steps:,} steps." if learning.scheduler_steps else ""
        )
        yield finding(
            "warn" if peak else "fail",
            f"The learning rate falls to about zero by step {min(alive, learning.scheduler_steps or alive):,} of "
            f"{run.total:,}."
            if peak
            else "The learning rate is zero for the whole run.",
            f"The Trainer steps the scheduler after every optimizer step, not once an epoch.{made_for}",
            "Make a new scheduler that counts optimizer steps, with a rate above zero, or let the Trainer make it.",
            f"num_training_steps={run.total}",
        )


@rule("learning-rate-huge", "train")
def learning_rate_huge(evidence: Evidence) -> Iterator[Finding]:
    """Adam's learning rate is larger than the weights that it updates.

    Adam moves each weight by about the rate at every step, so this is usually a lost minus sign or exponent. Prompt
    tuning does use such rates, so adapters are left alone unless the rate is above 1.
    """
    learning, model = evidence.learning, evidence.model
    peak = max((rate for _, rate in learning.rates), default=0)
    limit = 1 if model.is_peft or not model.is_pretrained or model.trainable < model.parameters / 2 else 0.05
    if learning.optimizer in ("Adam", "AdamW") and peak > limit:
        yield finding(
            "warn",
            f"A learning rate of {peak:g} will wipe out the model's weights.",
            f"`{learning.optimizer}` moves each weight by about that much at every step, and a transformer's "
            "weights are near 0.02.",
            "Check `learning_rate`. Fine-tuning usually takes 1e-5 to 1e-3.",
        )
