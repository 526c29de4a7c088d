"""Rows that cannot be read, or that hold what the model cannot take."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import LABEL_COLUMNS, Data, Rows
from nbguard.evidence.failures import Failure
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count, listing, quoted
from nbguard.rules.phrases import dataset_of, row_numbers, rows_of, tokenizer_name, when_met
from nbguard.rules.registry import cause, finding, rule


def _where(failure: Failure, evidence: Evidence, reason: str, columns: tuple[str, ...]) -> str:
    """The rows that the sweep flagged, or else the batch that failed."""
    name = dataset_of(failure)
    data = evidence.data.get(name, Data(name))
    for column in (data.columns[key] for key in columns if key in data.columns):
        if rows := column.flagged.get(reason):
            return f" It is in {rows_of(rows, name)}.{when_met(evidence, name, rows.first_met)}"
    if failure.batch is None:
        return ""
    return (
        f" It is among {row_numbers(failure.batch.rows)} of `{name}`.{when_met(evidence, name, failure.batch.number)}"
    )


@rule("not-a-dataset", "data", covers=lambda failure: failure.stage == "data" and dataset_of(failure) == TRAIN)
def not_a_dataset(evidence: Evidence) -> Iterator[Finding]:
    """`train_dataset` is a whole `DatasetDict`, a table or an encoding, not rows.

    It has a length and can be printed, so nothing objects until the Trainer asks for row 0.
    """
    kind, keys = evidence.model.dataset_type, evidence.model.dataset_keys
    if keys is None or not any(failure.stage == "data" for failure in evidence.failures):
        return
    if kind.endswith("DatasetDict"):
        split = "train" if "train" in keys or not keys else keys[0]
        title, advice = f"`train_dataset` is a {kind} of all the splits, not one split.", "Pass the training split."
        paste, remedy = (
            f"Trainer(..., train_dataset=dataset[{split!r}])",
            Remedy("take_split", {"split": split}, split == "train"),
        )
    else:
        title, advice = (
            f"`train_dataset` is a {kind}, which is indexed by column, not by row.",
            "Make a `Dataset` of it.",
        )
        paste, remedy = f"Dataset.from_{'pandas(data)' if kind == 'DataFrame' else 'dict(dict(data))'}", None
    yield finding(
        "fail",
        title,
        f"Its keys are {quoted(keys)}, and the Trainer asks for row numbers.",
        advice,
        paste,
        remedy=remedy,
    )


@cause("token-out-of-range")
def token_out_of_range(failure: Failure, evidence: Evidence) -> Finding | None:
    """A token id lies beyond the model's embedding table.

    Tokens were added to the tokenizer without resizing the model, or the tokenizer is another model's. The run lasts
    until such a token is drawn. On a GPU the error is a device-side assert that also ruins the kernel.
    """
    size, tokenizer, model = failure.facts.get("size"), evidence.tokenizer, evidence.model
    index = failure.facts.get("index" if "table" in failure.facts else "target")
    if (
        size is None
        or size != model.vocabulary
        or not isinstance(index, int)
        or "position" in str(failure.facts.get("table"))
    ):
        return None
    if "target" in failure.facts and model.task not in ("causal", "seq2seq", "masked"):
        return None
    where = _where(failure, evidence, "out of range", ("input_ids", "decoder_input_ids", *LABEL_COLUMNS))
    title = f"The token id {index} is not in the model's vocabulary of {size:,}."
    if index < 0:
        advice = "-100 belongs in the labels only. Pad the inputs with the pad token, and mask the labels with -100."
        advice = advice if index == -100 else "Store the ids as int32 or int64: in int16 they overflow past 32,767."
        return finding("fail", title, f"A negative id is no token.{where}", advice)
    if tokenizer is None or tokenizer.size <= index:
        return finding(
            "fail",
            title,
            f"It is beyond the embedding table.{where}",
            "Encode the data with the model's own tokenizer.",
        )
    was_extended = tokenizer.size_before_additions <= (model.vocabulary or 0)
    return finding(
        "fail",
        title,
        f"The tokenizer has {tokenizer.size:,} tokens, and the embedding table {size:,} rows.{where}",
        "Call `resize_token_embeddings` after adding tokens." if was_extended else "Load the model's own tokenizer.",
        f"model.resize_token_embeddings(len({tokenizer.variable}))" * was_extended,
        remedy=Remedy("resize_embeddings", safe=not model.is_peft) if was_extended else None,
    )


@cause("label-out-of-range")
def label_out_of_range(failure: Failure, evidence: Evidence) -> Finding | None:
    """A label is not one of the model's classes.

    Classes are numbered from 0 to `num_labels - 1`. Labels numbered from 1, too small a `num_labels`, and a test split
    whose hidden labels all read -1 each end the run at the first such row.
    """
    label, classes, name = failure.facts.get("target"), failure.facts.get("size"), dataset_of(failure)
    given = failure.batch.values.get("labels") if failure.batch and failure.stage != "data" else None
    if (
        label is None
        and evidence.model.task == "ctc"
        and given
        and (given.high or 0) >= (evidence.model.classes or math.inf)
    ):
        label, classes = given.high, evidence.model.classes  # the model checks these itself
    if not isinstance(label, int) or not isinstance(classes, int):
        return None
    column = evidence.data[name].label_column if name in evidence.data else None
    low, high = (
        (column.lowest.value, column.highest.value) if column and column.lowest and column.highest else (label, label)
    )
    if label < 0 and high < 0:
        advice, paste = (
            "Every label there is negative, as in a test split with hidden labels. Use the validation split.",
            "",
        )
    elif label < 0:
        advice, paste = "Filter out the unlabelled rows, or mark them with -100, which the loss skips.", ""
    elif low == 1 and high == classes:
        advice, paste = "The labels start at 1. Number them from 0.", "labels = labels - 1"
    else:
        setting = "vocab_size" if evidence.model.task == "ctc" else "num_labels"
        advice, paste = "Give the model an output for every class.", f"from_pretrained(..., {setting}={int(high) + 1})"
    return finding(
        "fail",
        f"`{name}` has the label {label}, but the model's {classes} classes are 0 to {classes - 1}.",
        f"Its labels run from {low:g} to {high:g}.{_where(failure, evidence, 'out of range', LABEL_COLUMNS)}",
        advice,
        paste,
    )


@cause("sequence-too-long")
def sequence_too_long(failure: Failure, evidence: Evidence) -> Finding | None:
    """A row is longer than the model's table of positions.

    `truncation=True` cuts nothing if the tokenizer has no maximum length. RoBERTa numbers its positions from the pad id
    onwards, and so takes fewer tokens than `max_position_embeddings`.
    """
    model, limit = evidence.model, evidence.model.positions
    if limit is None or failure.batch is None or failure.stage == "data" or "memory" in failure.message:
        return None
    columns = ("input_ids", "labels") if model.task == "seq2seq" else ("input_ids",)
    shapes = [failure.batch.values[name].shape for name in columns if name in failure.batch.values]
    width = max((shape[-1] for shape in shapes if shape), default=0)
    if width <= limit or failure.kind not in ("IndexError", "RuntimeError", "ValueError"):
        return None
    offset = f" Of its {model.declared_positions} `max_position_embeddings`, the first are reserved."
    return finding(
        "fail",
        f"A row of {width:,} tokens is longer than the model's {limit:,} positions.",
        "The position table ends "
        f"there.{offset * (model.declared_positions != limit)}{_where(failure, evidence, 'too long', columns)}",
        "Truncate to an explicit length when you tokenize, or filter the long rows out.",
        f"{tokenizer_name(evidence)}(texts, truncation=True, max_length={limit})",
    )


@cause("labels-wrong-type")
def labels_wrong_type(failure: Failure, evidence: Evidence) -> Finding | None:
    """The labels' type makes the model choose the wrong loss.

    A classification model guesses its task from the labels: integers mean one class a row, floats mean several classes
    a row, and one output means regression.
    """
    model, labels = evidence.model, failure.batch.values.get("labels") if failure.batch else None
    if (
        model.task != "classification"
        or labels is None
        or not labels.shape
        or failure.stage == "data"
        or model.has_own_loss
    ):
        return None
    is_float, is_matrix = "float" in labels.dtype, labels.shape[1:] == (model.classes,) and model.classes != 1
    data = evidence.data.get(dataset_of(failure))
    values = data.label_column.classes if data and data.label_column else {}
    if not is_float and (is_matrix or model.classes == 1):
        task, wanted, safe = "several classes a row" if is_matrix else "regression", "float32", True
    elif is_float and len(labels.shape) == 1 and model.classes != 1 and values and all(v == int(v) for v in values):
        task, wanted, safe = "one class a row", "int64", True
    elif is_float and len(labels.shape) == 1 and model.classes != 1:
        return finding(
            "fail",
            f"The labels are scores, but the model has {model.classes} classes.",
            f"They are {labels}, so the model chose a loss that does not fit them: {failure.error}",
            "For regression, give the model one output.",
            "from_pretrained(..., num_labels=1)",
        )
    else:
        return None
    feature = f'Sequence(Value("{wanted}"))' if is_matrix else f'Value("{wanted}")'
    return finding(
        "fail",
        f"The labels are {labels.dtype}, but {task} needs {wanted}.",
        f"The model guesses its `problem_type` from the labels, which are {labels}, and chose the wrong loss.",
        f"Convert the labels to {wanted}.",
        f'dataset = dataset.cast_column("labels", {feature})',
        remedy=Remedy("cast_labels", {"dtype": wanted}, safe),
    )


@cause("row-unreadable")
def row_unreadable(failure: Failure, evidence: Evidence) -> Finding | None:
    """Fetching a row raises.

    A damaged image or a missing file is met only when its row is drawn, and the error does not say which row that is.
    """
    if not failure.rows:
        return None
    name = dataset_of(failure)
    data = evidence.data.get(name, Data(name))
    is_everywhere = not data.read and len(failure.rows) > 1
    return finding(
        "fail",
        f"`{name}` cannot give {'any of the rows tried' if is_everywhere else row_numbers(failure.rows)}.",
        f"{failure.error.rstrip('.')}.{when_met(evidence, name, failure.batch.number if failure.batch else None)}",
        "Correct the code that reads a row."
        if is_everywhere
        else "Repair what is unreadable, or leave those rows out.",
        f"dataset = dataset.select([n for n in range(len(dataset)) if n not in {failure.rows[:50]}])"
        * (not is_everywhere and not data.is_stream),
    )


def rows_not_finite(evidence: Evidence) -> Iterator[tuple[str, Rows]]:
    """Columns of the training set whose NaN made a rehearsed loss or gradient NaN too."""
    learning, data = evidence.learning, evidence.data.get(TRAIN, Data(TRAIN))
    batches = [s.batch for s in learning.micro_steps if s.batch and s.loss is not None and not math.isfinite(s.loss)]
    spoiled = {row for batch in [*batches, *learning.bad_gradient_batches] for row in batch.rows}
    for name, column in data.columns.items():
        for reason in ("not finite", "missing"):
            if reason in column.flagged and not spoiled.isdisjoint(column.flagged[reason].numbers):
                yield name, column.flagged[reason]


@rule("data-not-finite", "data")
def data_not_finite(evidence: Evidence) -> Iterator[Finding]:
    """A row holds NaN or infinity, and it reaches the loss.

    One such batch turns every weight into NaN. The Trainer hides NaN in the logged loss, so the run goes on to its end.
    A loss that masks missing values is left alone.
    """
    for name, rows in rows_not_finite(evidence):
        yield finding(
            "fail",
            f"`{name}` is NaN or infinite in {count(rows.count, 'row')}, which will turn the weights into NaN.",
            f"See {rows_of(rows, TRAIN)}.{when_met(evidence, TRAIN, rows.first_met)} The logged loss will not show it.",
            "Drop or fill the missing values.",
            f"dataset = dataset.filter(lambda row: np.isfinite(row[{name!r}]).all())",
        )


@rule("pixels-badly-scaled", "data")
def pixels_badly_scaled(evidence: Evidence) -> Iterator[Finding]:
    """Images reach the model unscaled, or scaled twice.

    `ToTensor` and an image processor each divide by 255. With both, every picture is nearly black. With neither, the
    values are a hundred times what the model was trained on.
    """
    batches = evidence.data[TRAIN].sampled if TRAIN in evidence.data else []
    ranges = [
        (v.low, v.high)
        for b in batches
        if (v := b.values.get("pixel_values")) and v.low is not None and v.high is not None
    ]
    if not ranges or not evidence.model.is_pretrained or not evidence.model.source:
        return
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    # Normalising spreads the three channels' means over about 0.3, so that much is left of a black picture.
    is_flat = 0 < high - low < 0.05 or (high < -0.9 and 0 < high - low < 0.4)
    if is_flat or (low >= 0 and 200 < high <= 255 and evidence.model.rescales_pixels):
        yield finding(
            "warn",
            f"The images are {'divided by 255 twice' if is_flat else 'not scaled'} on their way to the model.",
            f"In {count(len(ranges), 'batch', 'batches')}, `pixel_values` runs from {low:.3g} to {high:.3g}.",
            "Scale once." if is_flat else "Pass the images through the model's image processor.",
            "processor(images, do_rescale=False)" * is_flat,
        )


@rule("no-steps", "data", covers=lambda failure: failure.inside("set_initial_training_values") is not None)
def no_steps(evidence: Evidence) -> Iterator[Finding]:
    """The run takes no step at all.

    The training set is empty, or smaller than one batch with `dataloader_drop_last`, or the number of epochs is 0.
    """
    data, run = evidence.data.get(TRAIN), evidence.run
    is_readable = all(failure.stage != "data" for failure in evidence.failures)
    if data and run and is_readable and (run.total == 0 or (data.total is not None and not data.batches)):
        settings = ("num_train_epochs", "max_steps", "per_device_train_batch_size", "dataloader_drop_last")
        yield finding(
            "fail",
            "This run will end without taking a step.",
            f"It has {count(data.total or 0, 'row')}, with "
            f"{listing(f'`{n}={evidence.arguments[n]}`' for n in settings)}.",
            "Give it at least one whole batch and one epoch.",
        )
