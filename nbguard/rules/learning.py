"""The loss, the gradients and the optimizer."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.failures import Failure
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import amount, count, quoted
from nbguard.rules.phrases import row_numbers
from nbguard.rules.registry import cause, finding, rule
from nbguard.rules.rows import rows_not_finite
from nbguard.rules.supervision import has_no_targets

SOMETIMES_UNUSED = re.compile(r"pooler|expert")
INPUT_GRADIENTS = "model.enable_input_require_grads()"


def _has_no_graph(failure: Failure) -> bool:
    return failure.inside("backward") is not None and "require grad" in failure.message


@rule("nothing-trainable", "train", covers=lambda failure: failure.stage == "train")
def nothing_trainable(evidence: Evidence) -> Iterator[Finding]:
    """Every weight is frozen.

    `PeftModel.from_pretrained` loads an adapter for inference. With gradient checkpointing the backward pass still
    succeeds, and the adapter is saved as it was loaded.
    """
    model = evidence.model
    if model.parameters and not model.trainable and not evidence.learning.sizes:
        yield finding(
            "fail",
            "The model has no trainable weights.",
            f"All {amount(model.parameters)} parameters are frozen, with `requires_grad=False`.",
            "Load the adapter for training." if model.is_peft else "Unfreeze the layers that are to learn.",
            "PeftModel.from_pretrained(base, path, is_trainable=True)"
            if model.is_peft
            else "model.requires_grad_(True)",
        )


@cause("loss-has-no-gradient")
def loss_has_no_gradient(failure: Failure, evidence: Evidence) -> Finding | None:
    """The loss is not connected to any trainable weight.

    Reentrant gradient checkpointing cuts the graph where a block's input needs no gradient, as under LoRA with frozen
    embeddings. So do `argmax`, `.item()`, `.detach()` and NumPy in a loss.
    """
    if not _has_no_graph(failure):
        return None
    title = "The loss is cut off from every trainable weight."
    if evidence.uses_checkpointing or evidence.learning.reentrant_checkpointing:
        detail = (
            "The embeddings are frozen, and reentrant gradient checkpointing tracks a block only if its "
            "input needs a gradient."
        )
        advice = "Make the inputs require gradients, or checkpoint with `use_reentrant=False`."
        return finding("fail", title, detail, advice, INPUT_GRADIENTS, remedy=Remedy("require_input_gradients"))
    advice = (
        "Compute it from the logits with torch operations: no `argmax`, `.item()`, `.detach()`, `no_grad` or NumPy."
    )
    return finding("fail", title, "It has no `grad_fn`, so `backward()` raises.", advice)


@cause("loss-not-one-number")
def loss_not_one_number(failure: Failure, evidence: Evidence) -> Finding | None:
    """The loss is a tensor of several numbers.

    It was computed with `reduction="none"`, or the model returns a tuple whose first item is the logits.
    """
    loss = next(failure.named("loss"), None) if failure.inside("backward") else None
    if loss is None or not loss.shape or math.prod(loss.shape) == 1:
        return None
    return finding(
        "fail",
        "The loss is not a single number.",
        f"It is {loss}. The Trainer takes the item `loss` of a dict, or the first item of a tuple.",
        "Return the loss first, averaged over the batch.",
        'return {"loss": loss.mean(), "logits": logits}',
    )


@rule("gradients-cut", "train")
def gradients_cut(evidence: Evidence) -> Iterator[Finding]:
    """Trainable layers run, but get no gradient.

    Frozen embeddings under reentrant checkpointing do this to the whole encoder, and only the head trains. So does a
    `.detach()`. An unused pooler, a rarely chosen expert and a part under `no_grad` are left alone.
    """
    learning = evidence.learning
    checkpointed = learning.reentrant_checkpointing and not any("embed" in name for name in learning.sizes)
    cut = [
        n for n in (learning.without_gradient if checkpointed else learning.cut_off) if not SOMETIMES_UNUSED.search(n)
    ]
    size, total = sum(learning.sizes[name] for name in cut), sum(learning.sizes.values())
    if size > 0.3 * total:
        yield finding(
            "fail" if len(learning.without_gradient) == len(learning.sizes) else "warn",
            f"{size / total:.0%} of the trainable weights get no gradient, and will not train.",
            f"Among them are {quoted(cut, 2)}."
            + " The embeddings are frozen, and reentrant gradient checkpointing then cuts the graph." * checkpointed,
            "Make the inputs require gradients, or checkpoint with `use_reentrant=False`."
            if checkpointed
            else (
                "Look for `.detach()`, `.data` or `torch.tensor(...)` between them and the loss. Freeze them if "
                "that is meant."
            ),
            INPUT_GRADIENTS * checkpointed,
            remedy=Remedy("require_input_gradients") if checkpointed else None,
        )


@rule("layers-not-registered", "train")
def layers_not_registered(evidence: Evidence) -> Iterator[Finding]:
    """Layers are kept in a plain Python list or dict.

    They are no part of the model's parameters, so they are not trained, saved or moved to the device. The reloaded
    model has other random ones.
    """
    if names := evidence.learning.unregistered:
        yield finding(
            "fail",
            f"The layers in {quoted(names)} will be neither trained nor saved.",
            "They run in the forward pass, but a plain list or dict does not register them with the model.",
            "Hold them in an `nn.ModuleList` or `nn.ModuleDict`.",
            f"self.{names[0].rpartition('.')[2]} = nn.ModuleList(...)",
            remedy=Remedy("register_layers", {"names": names}, safe=False),
        )


@rule("optimizer-misses-weights", "train")
def optimizer_misses_weights(evidence: Evidence) -> Iterator[Finding]:
    """Weights get gradients, but the optimizer does not hold them.

    It was built before a layer was replaced, the vocabulary was resized or the model was moved to an XLA device. A
    second `train()` also keeps the first one's optimizer, without the layers that were unfrozen since.
    """
    learning, missed = evidence.learning, evidence.learning.outside_optimizer
    if not missed:
        return
    is_everything = len(missed) + len(learning.without_gradient) == len(learning.sizes)
    last = next(name for name in reversed(learning.sizes) if name not in learning.without_gradient)
    if learning.strangers_in_optimizer:
        why = (
            f"It holds {count(learning.strangers_in_optimizer, 'stale tensor')} on {learning.strangers_device} "
            "instead: it was built before the layers were replaced or moved."
        )
    elif evidence.model.has_trained:
        why = "A second `train()` keeps the optimizer of the first, which was built before they were unfrozen."
    else:
        why = "They were left out when it was built, or added afterwards."
    is_likely_meant = not learning.strangers_in_optimizer and not evidence.model.has_trained and last not in missed
    yield finding(
        "fail" if is_everything else "info" if is_likely_meant else "warn",
        f"The optimizer does not hold {'any of the model’s weights' if is_everything else quoted(missed, 2)}, "
        "which will never be updated.",
        why,
        "Build the optimizer last, from the finished model on its device. Freeze what is meant to stay as it is.",
        "trainer.optimizer = trainer.lr_scheduler = None"
        if evidence.model.has_trained
        else (
            f"optimizer = torch.optim.{learning.optimizer}(model.parameters(), lr=...)  # after every change "
            "to the model"
        ),
        remedy=Remedy("rebuild_optimizer", safe=bool(learning.strangers_in_optimizer)),
    )


@rule("weights-become-nan", "train")
def weights_become_nan(evidence: Evidence) -> Iterator[Finding]:
    """The loss, the gradients or the weights stop being finite within the first steps.

    With float16 weights, Adam's state is float16 too, and squared gradients round to zero. The Trainer hides NaN in the
    logged loss. The first steps of a gradient scaler, which overflow on purpose, are left alone.
    """
    learning, model = evidence.learning, evidence.model
    spoiled = [s for s in learning.micro_steps if s.loss is not None and not math.isfinite(s.loss)]
    always = bool(spoiled) and len(spoiled) == len(learning.micro_steps)
    was_seen = bool(learning.bad_weights or learning.bad_gradients or always)
    if any(rows_not_finite(evidence)) or has_no_targets(evidence) or not (was_seen or learning.underflowed > 0.1):
        return
    if "float16" in model.trainable_dtypes:
        detail = "The trainable weights are float16, so the optimizer's state is too, and its updates explode."
        detail += f" {learning.underflowed:.0%} of its squared gradients have already rounded to zero." * (not was_seen)
        advice, paste = (
            "Load the model in float32 and let `fp16=True` do the mixing, or use bfloat16.",
            "from_pretrained(..., dtype=torch.float32)",
        )
    else:
        batch = next((step.batch for step in spoiled), None) or next(iter(learning.bad_gradient_batches), None)
        what = (
            "The loss is"
            if spoiled
            else f"The gradient of `{learning.bad_gradients[0]}` is"
            if learning.bad_gradients
            else f"`{learning.bad_weights[0]}` is"
        )
        detail = (
            f"{what} not finite{f' for {row_numbers(batch.rows)} of `{TRAIN}`' if batch else ''}. The logged "
            "loss will not show it."
        )
        advice = (
            "Use `bf16=True` or full precision."
            if evidence.arguments.get("fp16")
            else "Look for a log, root or division of zero in the loss, and check the learning rate."
        )
        paste = ""
        if model.task == "ctc":
            advice = (
                "The CTC loss is infinite where a clip is too short for its text. Drop such clips, or zero their loss."
            )
            paste = "from_pretrained(..., ctc_zero_infinity=True)"
    title = (
        "The loss is NaN at every step." if always and not learning.bad_weights else "The weights will turn into NaN."
    )
    yield finding("fail" if was_seen else "warn", title, detail, advice, paste)


@cause("half-weights-with-scaler")
def half_weights_with_scaler(failure: Failure, evidence: Evidence) -> Finding | None:
    """`fp16=True` meets trainable weights that are already in half precision.

    Mixed precision keeps the trained weights in float32 and only computes in float16.
    """
    halves = [dtype for dtype in evidence.model.trainable_dtypes if dtype.endswith("float16")]
    if not halves or not failure.inside("unscale_", "_unscale_grads_"):
        return None
    return finding(
        "fail",
        f"`fp16=True` cannot train weights that are {halves[0]}.",
        "The gradient scaler needs float32 gradients.",
        "Keep the trainable weights in float32. Frozen ones may stay as they are.",
        "for p in model.parameters():\n    if p.requires_grad:\n        p.data = p.data.float()",
    )


@rule("weights-do-not-move", "train")
def weights_do_not_move(evidence: Evidence) -> Iterator[Finding]:
    """The updates are lost.

    In bfloat16 a weight has 8 significant bits, and an update smaller than its last bit is rounded away. Without a
    float32 copy, a small learning rate then trains almost nothing.
    """
    learning, peak = evidence.learning, max((rate for _, rate in evidence.learning.rates), default=0)
    if learning.rounded_away > 0.5 and "Adam" in learning.optimizer and "torch" in str(evidence.arguments.get("optim")):
        yield finding(
            "warn" if learning.rounded_away > 0.85 else "info",
            f"Updates to {learning.rounded_away:.0%} of the weights will be rounded away.",
            f"The weights are {' and '.join(evidence.model.trainable_dtypes)}, and a step of {peak:.1g} is below "
            "their last bit.",
            "Load the model in float32 and let `bf16=True` do the mixing, or raise the learning rate.",
            "from_pretrained(..., dtype=torch.float32)",
        )
    elif (
        learning.has_signal
        and learning.has_moved is False
        and not learning.outside_optimizer
        and "Adam" in learning.optimizer
    ):
        yield finding(
            "warn",
            f"No weight changed in {count(learning.steps, 'step')}, although there were gradients.",
            f"`{learning.optimizer}.step()` ran at a learning rate above zero.",
            "Check the learning rate, and that nothing clears the gradients before the optimizer's step.",
        )


@rule("accumulation-scales-loss", "train")
def accumulation_scales_loss(evidence: Evidence) -> Iterator[Finding]:
    """With gradient accumulation, the loss and gradient are not those of the whole batch.

    The Trainer does not divide the loss if `forward` takes `**kwargs`, trusting it to use `num_items_in_batch`.
    Where it does not, the logged loss is too large by the number of accumulation steps, and clipping bites harder.
    """
    if (ratios := evidence.learning.accumulation_ratios) and evidence.run and not 0.7 < ratios[1] < 1.4:
        steps = evidence.run.accumulation
        is_large = ratios[1] > 1
        yield finding(
            "warn",
            f"With {steps} accumulation steps, the loss and gradient will be about {steps} times too "
            f"{'large' if is_large else 'small'}.",
            f"Two accumulated copies of a batch gave {ratios[0]:.2f} times its loss and {ratios[1]:.2f} times its "
            "gradient, where both should be 1."
            + " The loss ignores `num_items_in_batch`, and the Trainer assumes that it uses it."
            * is_large,
            "Tell the Trainer to divide the loss itself."
            if is_large
            else "Do not divide by the accumulation steps yourself.",
            "trainer.model_accepts_loss_kwargs = False" * is_large,
            remedy=Remedy("let_trainer_scale_loss", safe=False) if is_large else None,
        )


@rule("loss-gets-probabilities", "train")
def loss_gets_probabilities(evidence: Evidence) -> Iterator[Finding]:
    """A loss function gets scores in the wrong form.

    Cross-entropy applies a softmax itself, and the "with logits" loss a sigmoid. Given probabilities, the loss cannot
    get near zero and confident mistakes get no gradient. `nll_loss` needs log-probabilities.
    """
    for form in evidence.learning.loss_forms:
        if form.fault != "broadcast":
            needs_log = form.fault == "not-log"
            yield finding(
                "warn",
                f"`{form.function}` is not given log-probabilities."
                if needs_log
                else f"`{form.function}` is given probabilities, where it expects logits.",
                "Its input does not come from a `log_softmax`."
                if needs_log
                else f"Its input comes straight from a {form.fault}, and it applies its own on top.",
                "Pass the raw logits to `cross_entropy`."
                if needs_log
                else f"Remove the {form.fault} before the loss, and apply it only to predictions.",
                place=form.place,
            )


@rule("loss-broadcasts", "train")
def loss_broadcasts(evidence: Evidence) -> Iterator[Finding]:
    """A regression loss compares every prediction with every target.

    A column of scores and a flat vector of targets broadcast to a square. The best answer to that is the mean.
    """
    for form in evidence.learning.loss_forms:
        if form.fault == "broadcast":
            yield finding(
                "fail",
                f"`{form.function}` broadcasts, so the model will learn to predict one value for every row.",
                f"The predictions have the shape {list(form.shapes[0])} and the targets {list(form.shapes[1])}.",
                "Give both the same shape.",
                "loss_function(scores.view(-1), labels.view(-1))",
                place=form.place,
            )


@rule("one-output-for-two-classes", "train")
def one_output_for_two_classes(evidence: Evidence) -> Iterator[Finding]:
    """A yes-or-no task has `num_labels=1`, which makes the model a regressor.

    The argmax over its single column is always 0. This is a warning where your metric cannot tell right predictions
    from wrong ones.
    """
    column = evidence.data[TRAIN].label_column if TRAIN in evidence.data else None
    if evidence.model.classes == 1 and column and set(column.classes) == {0, 1} and not evidence.model.has_own_loss:
        is_blind = (
            bool(evidence.evaluation.good_results)
            and evidence.evaluation.good_results == evidence.evaluation.poor_results
        )
        yield finding(
            "warn" if is_blind else "info",
            "The labels are 0 and 1, but `num_labels=1` makes this a regression.",
            "The argmax of a single output is always 0."
            + " `compute_metrics` gives the same result for right and for wrong predictions." * is_blind,
            "Use two outputs and integer labels, or compare the one output with 0.5.",
            "from_pretrained(..., num_labels=2)",
        )


@rule("new-tokens-frozen", "train")
def new_tokens_frozen(evidence: Evidence) -> Iterator[Finding]:
    """Tokens were added, but their embeddings are frozen.

    LoRA does not train the embedding table, so the new rows keep their first values and the model cannot learn them.
    """
    model = evidence.model
    new = {
        t for row in evidence.sample for t in row.attended if model.source_vocabulary and t >= model.source_vocabulary
    }
    learns_them = any(re.search("embed|wte|shared|token", name) for name in evidence.learning.sizes)
    if new and model.is_peft and evidence.learning.sizes and not learns_them and max(new) < (model.vocabulary or 0):
        yield finding(
            "warn",
            f"The data uses {count(len(new), 'added token')}, but the embeddings are frozen.",
            f"The base model has {model.source_vocabulary:,} tokens. The rows added since will stay untrained.",
            "Train the embeddings and the output layer with the adapter.",
            'LoraConfig(..., modules_to_save=["embed_tokens", "lm_head"])',
        )
