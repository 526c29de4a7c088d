"""Evaluation, `compute_metrics` and the choice of the best model."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Iterator
from typing import Any

from nbguard.evidence import Evidence
from nbguard.evidence.data import IGNORED
from nbguard.evidence.failures import Failure, Value
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import listing, quoted
from nbguard.rules.phrases import row_numbers, rows_of, tokenizer_name
from nbguard.rules.registry import cause, finding, rule

LOWER_IS_BETTER = re.compile(r"(^|_)(wer|cer|ter|mer|r?mse|mae|s?mape|rmsle|error|perplexity|ppl|brier|ece)($|_)", re.I)
TIMINGS = re.compile("runtime|per_second|preparation_time|^epoch$")


def _decoded(failure: Failure) -> Value | None:
    """The ids that a tokenizer was decoding."""
    if not failure.inside("decode", "batch_decode", "_decode"):
        return None
    values = (value for name in ("token_ids", "sequences") for value in failure.named(name))
    return next((value for value in values if value.low is not None), Value(""))


def _variable_with_filler(failure: Failure, otherwise: str) -> str:
    for frame in reversed(failure.frames):
        if frame.is_user:
            words = re.findall(r"\w+", frame.place.source.partition("decode")[2] or frame.place.source)
            return next(
                (word for word in words if word in frame.values and frame.values[word].low == IGNORED), otherwise
            )
    return otherwise


def _filler_finding(failure: Failure, evidence: Evidence, array: str, why: str) -> Finding:
    name, is_decoded = _variable_with_filler(failure, array), _decoded(failure) is not None
    return finding(
        "fail",
        f"{f'`{failure.where}`' if failure.stage == 'metrics' else 'This line'} "
        f"{'decodes' if is_decoded else 'fails on'} {array} that hold -100.",
        f"{why} -100 is no token and no class, so this raises {failure.kind}.",
        f"Replace the -100 in the {array} before this line." if is_decoded else "Leave out the places that hold -100.",
        f"{name} = np.where({name} == -100, {tokenizer_name(evidence)}.pad_token_id, {name})"
        if is_decoded
        else "keep = labels != -100",
        remedy=Remedy("patch_decoding") if is_decoded else None,
    )


@cause("decode-padded-predictions")
def decode_padded_predictions(failure: Failure, evidence: Evidence) -> Finding | None:
    """Predictions that can hold -100 are decoded.

    The Trainer joins the evaluation batches into one array, and fills the narrower ones with -100. Generated batches
    differ in width only once the model has learned to stop, so a short trial run never shows it. Replace -100 with the
    pad id in the predictions, as you do in the labels.
    """
    culprits: Any = failure.facts.get("filler")
    ids = _decoded(failure)
    by_value = culprits is None and ids is not None and ids.low == IGNORED and ids.dtype.startswith("int")
    if "predictions" not in (culprits or ()) and not (by_value and "label" not in _variable_with_filler(failure, "")):
        return None
    widths: Any = failure.facts.get("widths")
    here = f", here {widths[0]} and {widths[1]} tokens" if widths else ""
    why = f"The Trainer fills with -100 when it joins batches of different widths{here}."
    return _filler_finding(failure, evidence, "predictions", why)


@cause("decode-masked-labels")
def decode_masked_labels(failure: Failure, evidence: Evidence) -> Finding | None:
    """Labels that hold -100 are decoded or looked up.

    The collator marks padding and prompts with -100 so that the loss skips them, and the metric gets those labels.
    Replace -100 with the pad id before decoding.
    """
    ids = _decoded(failure)
    if not failure.facts.get("filler") and not (ids and ids.low == IGNORED and ids.dtype.startswith("int")):
        return None
    return _filler_finding(failure, evidence, "labels", "The collator marks the places that the loss skips with -100.")


@cause("decode-logits")
def decode_logits(failure: Failure, evidence: Evidence) -> Finding | None:
    """Scores are decoded as if they were token ids.

    Without generation, `compute_metrics` gets a score for every token of the vocabulary at every place. Use a
    `Seq2SeqTrainer` with `predict_with_generate=True`, or take the argmax.
    """
    ids, given = _decoded(failure), failure.facts.get("predictions")
    scores = next(iter(given.items.values()), given) if isinstance(given, Value) else ids
    if ids is None or scores is None or not scores.dtype.startswith(("float", "bfloat")):
        return None
    generates = evidence.model.task == "seq2seq"
    return finding(
        "fail",
        "The tokenizer is given logits to decode, not token ids.",
        f"The predictions are {scores}: a score for every token of the vocabulary.",
        "Have the evaluation generate text, with a `Seq2SeqTrainer`." if generates else "Turn the scores into ids.",
        "Seq2SeqTrainingArguments(..., predict_with_generate=True)"
        if generates
        else "Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))",
    )


@cause("predictions-lose-a-row")
def predictions_lose_a_row(failure: Failure, evidence: Evidence) -> Finding | None:
    """`compute_loss` returns a bare tensor where the model's outputs belong.

    Evaluation drops item 0 of what comes second, taking it for the loss. Of a tensor, that is the batch's first row.
    """
    if failure.stage != "metrics" or evidence.evaluation.rows_lost is None:
        return None
    rows, predicted = evidence.evaluation.rows_lost
    return finding(
        "fail",
        "`compute_loss` returns the logits where the Trainer expects the model's outputs.",
        f"The Trainer drops their first item, so a batch of {rows} rows gave {predicted} predictions, and the metric "
        f"raised {failure.error}",
        "Return the whole `outputs` object from `compute_loss`.",
        "return (loss, outputs) if return_outputs else loss",
    )


@cause("output-cannot-be-gathered")
def output_cannot_be_gathered(failure: Failure, evidence: Evidence) -> Finding | None:
    """The model returns something besides tensors, which evaluation cannot gather.

    Training reads only the loss. Evaluation gathers every other output, a cache or a None included.
    """
    frame = failure.inside("recursively_apply", "nested_concat", "nested_numpify")
    culprit = frame and (frame.values.get("data") or frame.values.get("tensors"))
    if (
        failure.stage != "evaluate"
        or not culprit
        or culprit.device
        or failure.kind not in ("TypeError", "AttributeError")
    ):
        return None
    return finding(
        "fail",
        f"The model's outputs include a {culprit.kind}, which the evaluation cannot gather.",
        "The Trainer gathers everything that the model returns besides the loss, and takes only tensors.",
        "Leave it out of the outputs, with `use_cache=False` for a cache, or have the Trainer skip its key.",
        'trainer.train(ignore_keys_for_eval=["its key"])',
    )


@cause("predictions-are-a-tuple")
def predictions_are_a_tuple(failure: Failure, evidence: Evidence) -> Finding | None:
    """The metric takes the predictions for one array, but they are a tuple.

    The Trainer passes on everything that the model returns besides the loss. BART and T5 also return the encoder's
    hidden states. The logits come first.
    """
    given = failure.facts.get("predictions")
    if not isinstance(given, Value) or given.kind != "tuple" or not failure.facts.get("first_alone_works"):
        return None
    return finding(
        "fail",
        "`compute_metrics` treats the predictions as one array, but they are a tuple.",
        f"`{evidence.model.name}` returns more than its logits: {listing(given.items.values())}. "
        f"With the first of them alone, the metric works.",
        "Take the logits out of the tuple. Doing so before they are gathered also saves memory.",
        "Trainer(..., preprocess_logits_for_metrics=lambda outputs, labels: outputs[0])",
        remedy=Remedy("keep_first_output"),
    )


@cause("metric-assumes-two-classes")
def metric_assumes_two_classes(failure: Failure, evidence: Evidence) -> Finding | None:
    """A scikit-learn score is left at `average="binary"` for more than two classes.

    A validation file that is sorted by class looks binary in its first batches.
    """
    frame = failure.inside("_check_set_wise_labels")
    if frame is None or frame.values.get("average", Value("")).text != "binary":
        return None
    classes = evidence.model.classes
    return finding(
        "fail",
        "`compute_metrics` asks for a two-class score, but the task is not binary.",
        f'scikit-learn\'s default is `average="binary"`{f", and the model has {classes} classes" if classes else ""}.',
        'Say how to average over the classes: "macro" counts each class alike, "weighted" by its rows.',
        'f1_score(labels, predictions, average="macro")',
    )


@cause("metric-lacks-a-class")
def metric_lacks_a_class(failure: Failure, evidence: Evidence) -> Finding | None:
    """`classification_report` gets more names than there are classes in the evaluation.

    It counts the classes that occur in the labels and predictions. A rare class may be in neither.
    """
    frame = failure.inside("classification_report")
    names, present = (frame.values.get(name) if frame else None for name in ("target_names", "labels"))
    if not (names and names.shape and present and present.shape and present.shape[0] < names.shape[0]):
        return None
    return finding(
        "fail",
        "`classification_report` is given a name for a class that is absent from the evaluation.",
        f"It has {names.shape[0]} `target_names`, but only {present.shape[0]} classes occur in the labels and "
        "predictions.",
        "Pass every class with `labels=`, and consider a stratified split so that each class is evaluated.",
        f"classification_report(..., labels=list(range({names.shape[0]})), zero_division=0)",
    )


@rule("metric-not-json", "metrics", covers=lambda failure: failure.inside("save_to_json") is not None)
def metric_not_json(evidence: Evidence) -> Iterator[Finding]:
    """`compute_metrics` returns a value that JSON cannot hold.

    Results go into the log history, which each checkpoint writes as JSON. The run then fails in the saving code, far
    from the metric, and leaves a cut-off `trainer_state.json`. Return single numbers.
    """
    if not (values := evidence.evaluation.not_json):
        return
    name, value = next(iter(values.items()))
    crashes = any(failure.inside("save_to_json") for failure in evidence.failures)
    yield finding(
        "fail" if crashes else "info",
        f"`compute_metrics` returns {quoted(values)} as {value.kind}, which a checkpoint cannot store.",
        f"The value is {value}. Results are written to `trainer_state.json` with the next checkpoint"
        + (", and JSON takes no arrays or objects." if crashes else ". This run saves none after an evaluation."),
        "Return a single number under each name, or convert an array with `.tolist()`.",
        f"results[{name!r}] = results[{name!r}].tolist()" if value.dtype else "",
        remedy=Remedy("patch_metric"),
    )


def _best_metric(evidence: Evidence) -> str:
    name = evidence.arguments.get("metric_for_best_model")
    return f"eval_{name.removeprefix('eval_')}" if name else ""


def _lacks_best_metric(failure: Failure) -> bool:
    return failure.kind == "KeyError" and next(failure.named("metric_to_check"), None) is not None


@rule("metrics-never-computed", "metrics", covers=_lacks_best_metric)
def metrics_never_computed(evidence: Evidence) -> Iterator[Finding]:
    """The evaluation runs, but yields no loss and no metric.

    The Trainer calls `compute_metrics` only if a batch has every key in `label_names`. It guesses those from the
    arguments of the model's `forward`, and says nothing when it finds none.
    """
    evaluation, model = evidence.evaluation, evidence.model
    reported = [name for name in evaluation.results if not TIMINGS.search(name)]
    if not evaluation.results or evaluation.metric_called or (reported and not model.has_metric):
        return
    if any(failure.stage == "train" and failure.batch for failure in evidence.failures):
        return  # training lacks the same labels, and its finding says so
    if evaluation.gave_labels and not evidence.arguments.get("prediction_loss_only") or set(reported) - {"eval_loss"}:
        return
    keys = next((list(batch.values) for batch, _ in evaluation.batches if batch), [])
    crashes = any(map(_lacks_best_metric, evidence.failures))
    if evaluation.gave_labels:
        detail, paste = "`prediction_loss_only=True` keeps the predictions from it.", "prediction_loss_only=False"
    else:
        detail = f"The Trainer looks for the labels under {model.label_names}, and the batches hold {keys}."
        likely = [key for key in keys if re.search("label|target|^y$", key)]
        paste = f"label_names={likely or ['labels']}"
    yield finding(
        "fail" if crashes else "warn",
        "`compute_metrics` is never called." if model.has_metric else "The evaluation yields no loss.",
        f"{detail} Only timings{' and the loss' * bool(reported)} are logged.",
        "Give the evaluation rows their labels, and tell the Trainer their key.",
        f"TrainingArguments(..., {paste})",
    )


@cause("best-metric-missing")
def best_metric_missing(failure: Failure, evidence: Evidence) -> Finding | None:
    """`metric_for_best_model` names a metric that the evaluation does not produce.

    The name is first looked up after the first evaluation. With a dict of evaluation sets, it includes the set's name.
    """
    if not _lacks_best_metric(failure):
        return None
    wanted, given = next(failure.named("metric_to_check")).text, next(failure.named("metrics"), Value("")).items
    names = [name for name in given if not TIMINGS.search(name)]
    close = difflib.get_close_matches(wanted, names, n=1, cutoff=0)
    return finding(
        "fail",
        f"`metric_for_best_model` asks for `{wanted}`, which the evaluation does not produce.",
        f"It produces {quoted(names, 8) or 'only timings'}.",
        "Name one of those, or return the missing one from `compute_metrics`.",
        f"TrainingArguments(..., metric_for_best_model={close[0]!r})" if close else "",
        remedy=Remedy("set_argument", {"name": "metric_for_best_model", "value": close[0]}, False) if close else None,
    )


@rule("best-metric-backwards", "metrics")
def best_metric_backwards(evidence: Evidence) -> Iterator[Finding]:
    """The best model is chosen by a metric in the wrong direction.

    `greater_is_better` defaults to true for every name that does not end in "loss", error rates included. The run then
    keeps its worst checkpoint. nbguard scores good and poor predictions with your metric to see which way it points.
    """
    name, greater = _best_metric(evidence), evidence.arguments.get("greater_is_better")
    if name not in evidence.evaluation.results or greater is None:
        return
    short = name.removeprefix("eval_")
    good, poor = (
        results.get(short) for results in (evidence.evaluation.good_results, evidence.evaluation.poor_results)
    )
    if good is not None and poor is not None and math.isfinite(good + poor) and good != poor:
        rises, seen = good > poor, f"It is {good:.4g} for nearly perfect predictions and {poor:.4g} for poor ones"
    elif LOWER_IS_BETTER.search(short) and "neg" not in short or short.endswith("loss"):
        rises, seen = False, "It measures error"
    else:
        return
    if rises != greater:
        yield finding(
            "warn",
            f"The run will keep the checkpoint with the worst `{short}`.",
            f"{seen}, but `greater_is_better` is {greater}.",
            "Turn the direction round.",
            f"TrainingArguments(..., greater_is_better={rises})",
            remedy=Remedy("set_argument", {"name": "greater_is_better", "value": rises}, safe=False),
        )


@rule("evaluation-loss-not-finite", "evaluate")
def evaluation_loss_not_finite(evidence: Evidence) -> Iterator[Finding]:
    """`eval_loss` is NaN.

    One batch without any target, or with a missing value, makes the mean NaN, and then no checkpoint is ever the best.
    Newer transformers versions leave such batches out, and then this rule is quiet.
    """
    losses = [value for name, value in evidence.evaluation.results.items() if name.endswith("_loss")]
    batches = evidence.evaluation.not_finite
    if not batches or all(loss is None or math.isfinite(loss) for loss in losses):
        return
    if any(step.loss is not None and not math.isfinite(step.loss) for step in evidence.learning.micro_steps):
        return
    data = evidence.data.get(batches[0].dataset)
    flagged = data.label_column.flagged if data and data.label_column else {}
    if rows := flagged.get("no target"):
        why = (
            f"Every label is -100 in {rows_of(rows, batches[0].dataset)}, as happens when truncation cuts "
            "the answer off."
        )
    else:
        why = f"The loss is not finite for {row_numbers(batches[0].rows)} of `{batches[0].dataset}`."
    yield finding(
        "warn",
        "`eval_loss` will be NaN at every evaluation.",
        why + " No checkpoint can then be chosen as the best." * _best_metric(evidence).endswith("loss"),
        "Filter those rows out, or raise the length limit.",
        'eval_dataset = eval_dataset.filter(lambda row: any(label != -100 for label in row["labels"]))' * bool(rows),
    )


@rule("generation-too-short", "evaluate")
def generation_too_short(evidence: Evidence) -> Iterator[Finding]:
    """Evaluation stops generating before the references end.

    The default is about 20 tokens. The score then levels off below what the model can do, and checkpoints are compared
    by their opening words.
    """
    limit, is_default = evidence.evaluation.generation_limit, evidence.evaluation.generation_limit_is_default
    evaluated = [row for data in evidence.data.values() if data.name.startswith("eval") for row in data.sample]
    pad = evidence.tokenizer.pad if evidence.tokenizer else None
    lengths = sorted(sum(token != pad for token in row.targets) for row in evaluated)
    if limit is None or not lengths or evidence.model.task != "seq2seq":
        return
    share = sum(length > 1.1 * limit for length in lengths) / len(lengths)
    if share >= (0.25 if is_default else 0.5):
        yield finding(
            "warn",
            f"Evaluation cuts its generations at {limit} tokens, short of {share:.0%} of the references.",
            f"The references have a median of {lengths[len(lengths) // 2]} tokens and reach {lengths[-1]}."
            + " No `generation_max_length` is set, so the model's default applies." * is_default,
            "Let the model write as much as the references hold.",
            f"Seq2SeqTrainingArguments(..., generation_max_length={lengths[-1] + 2})",
            remedy=Remedy("set_argument", {"name": "generation_max_length", "value": lengths[-1] + 2}, safe=False),
        )
