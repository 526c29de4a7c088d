"""Columns and collators: from rows to a batch that the model accepts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import LABEL_COLUMNS, Data
from nbguard.evidence.failures import Failure, Value
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count, listing, quoted
from nbguard.rules.phrases import dataset_of, row_numbers, rows_of, tokenizer_name, when_met
from nbguard.rules.registry import cause, finding, rule

STOCK_COLLATORS = ("default_data_collator", "DefaultDataCollator", "DataCollatorWithPadding")
PADS_LABELS = {"tokens": "DataCollatorForTokenClassification"} | dict.fromkeys(
    ("causal", "seq2seq"), "DataCollatorForSeq2Seq"
)
KEEP_COLUMNS = Remedy("set_argument", {"name": "remove_unused_columns", "value": False})


def _data(failure: Failure, evidence: Evidence) -> Data:
    return evidence.data.get(dataset_of(failure), Data(dataset_of(failure)))


def _column_at_fault(failure: Failure) -> tuple[str, list[Value]]:
    """The column that the collator was at, or else the first that looks wrong, with its value in each row."""
    rows: Any = failure.facts.get("rows") or [{}]
    columns = {name: [row.get(name, Value("absent")) for row in rows] for row in rows for name in row}
    named = [value.text for variable in ("key", "k") for value in failure.named(variable)]
    named += ["label"] * ("labels" in named)
    uneven = [name for name, values in columns.items() if len({(v.kind, v.shape) for v in values}) > 1]
    uneven.sort(key=lambda name: len({value.kind for value in columns[name]}) == 1)
    text_labels = [name for name in LABEL_COLUMNS if name in columns and columns[name][0].kind == "str"]
    name = next((name for name in [*named, *text_labels, *uneven] if name in columns), "")
    return name, columns.get(name, [])


@cause("column-removed")
def column_removed(failure: Failure, evidence: Evidence) -> Finding | None:
    """A transform, collator or loss asks for a column that the Trainer has removed.

    By default the Trainer drops every column that is not an argument of the model's `forward`, before your code sees
    the row. Each row looks right when you print it yourself.
    """
    data, key = _data(failure, evidence), failure.message.strip("'\"")
    is_unused = key in data.columns and key not in evidence.model.forward_arguments and key not in LABEL_COLUMNS
    was_dropped = failure.kind == "KeyError" and (key in data.dropped_columns or is_unused)
    lost_all = failure.inside("_remove_unused_columns") and evidence.model.reads_raw_columns
    if not evidence.arguments.get("remove_unused_columns") or not (was_dropped or lost_all):
        return None
    return finding(
        "fail",
        f"The Trainer removes {f'the column `{key}`' if was_dropped else 'every column'} before your code can read it.",
        f"`remove_unused_columns` keeps only the arguments of `{evidence.model.name}.forward`.",
        "Tell it to keep them.",
        "TrainingArguments(..., remove_unused_columns=False)",
        remedy=KEEP_COLUMNS,
    )


@cause("data-not-encoded")
def data_not_encoded(failure: Failure, evidence: Evidence) -> Finding | None:
    """None of the data's columns is an input of the model.

    The raw data set was passed in place of the tokenized one, or the result of `map` was not kept.
    """
    data, model = _data(failure, evidence), evidence.model
    kept = set(data.columns) & set(model.forward_arguments) - set(LABEL_COLUMNS)
    is_bare = bool(data.columns) and not kept and model.collator.startswith(("DataCollator", "default_", "Default"))
    if not failure.inside("_remove_unused_columns") and not (is_bare and failure.stage in ("data", "train")):
        return None
    ignored = next(failure.named("ignored_columns"), Value("")).items.values()
    columns = sorted({*data.columns, *data.dropped_columns, *(value.text for value in ignored)})
    return finding(
        "fail",
        f"`{data.name}` has no column that the model takes as input.",
        f"It has {quoted(columns, 8)}, and `{model.name}.forward` takes {quoted(model.forward_arguments)}.",
        "Tokenize or preprocess it, and pass what `map` returns.",
        f'dataset = dataset.map(lambda rows: {tokenizer_name(evidence)}(rows["text"], truncation=True), batched=True)',
    )


@cause("no-pad-token")
def no_pad_token(failure: Failure, evidence: Evidence) -> Finding | None:
    """A batch must be padded, and there is no pad token.

    GPT-2 and Llama ship without one. A decoder that classifies needs it in its config too, to find each row's end.
    """
    tokenizer, name = evidence.tokenizer, tokenizer_name(evidence)
    if failure.inside("_get_padding_truncation_strategies") and (tokenizer is None or tokenizer.pad is None):
        return finding(
            "fail",
            "The tokenizer has no pad token, so batches cannot be padded.",
            "Its `pad_token` is None.",
            "Give it one. If that is the end token, mask padding in the labels by position and not by id.",
            f"{name}.pad_token = {name}.unk_token or {name}.eos_token",
        )
    if evidence.model.task == "classification" and evidence.model.pad is None and "padding token" in failure.message:
        return finding(
            "fail",
            "The model's config has no `pad_token_id`, so it cannot classify a batch of several rows.",
            "It needs the pad id to find the last token of each row.",
            "Copy it from the tokenizer.",
            f"model.config.pad_token_id = {name}.pad_token_id",
            remedy=Remedy("copy_pad_id") if tokenizer and tokenizer.pad is not None else None,
        )
    return None


@cause("collator-changes-rows")
def collator_changes_rows(failure: Failure, evidence: Evidence) -> Finding | None:
    """The collator changes the data set's own rows, and then fails on them in the second epoch.

    A list of dicts hands out the same objects each time, so `row.pop("label")` works once.
    """
    if not failure.facts.get("second_pass"):
        return None
    return finding(
        "fail",
        "The collator changes the rows that it is given, and fails when it meets them again in the second epoch.",
        f"The second pass raises {failure.error}.",
        "Work on copies of the rows.",
        "rows = [dict(row) for row in rows]",
    )


@cause("collator-gets-text")
def collator_gets_text(failure: Failure, evidence: Evidence) -> Finding | None:
    """A column of strings reaches a collator that makes tensors.

    Its error advises padding and truncation, which are not the trouble.
    """
    name, values = _column_at_fault(failure)
    if not values or any(value.kind != "str" for value in values):
        return None
    if name in LABEL_COLUMNS:
        advice, paste, remedy = (
            "Turn the names into class numbers.",
            f"dataset = dataset.class_encode_column({name!r})",
            None,
        )
    else:
        advice, paste = "Remove it, or leave `remove_unused_columns` on.", f"dataset = dataset.remove_columns({name!r})"
        remedy = Remedy("hide_text_columns", safe=name not in evidence.model.forward_arguments)
    title = f"The column `{name}` holds strings, which the collator cannot make a tensor of."
    return finding("fail", title, f"It reaches `{evidence.model.collator}` as text.", advice, paste, remedy=remedy)


@cause("value-missing")
def value_missing(failure: Failure, evidence: Evidence) -> Finding | None:
    """A few rows lack a value that the others have, and the collator fails on their batch."""
    name, values = _column_at_fault(failure)
    if failure.batch is None or not any(value.kind in ("NoneType", "absent") for value in values):
        return None
    data = _data(failure, evidence)
    lacking = [row for row, value in zip(failure.batch.rows, values) if value.kind in ("NoneType", "absent")]
    flagged = data.columns[name].flagged.get("missing") if name in data.columns else None
    return finding(
        "fail",
        f"`{name}` is missing or None in "
        f"{rows_of(flagged, data.name) if flagged else f'{row_numbers(lacking)} of `{data.name}`'}.",
        f"The collator raises {failure.error.rstrip('.')}.{when_met(evidence, data.name, failure.batch.number)}",
        "Fill the value in, or filter those rows out.",
        f"dataset = dataset.filter(lambda row: row.get({name!r}) is not None)",
    )


@cause("collator-does-not-pad")
def collator_does_not_pad(failure: Failure, evidence: Evidence) -> Finding | None:
    """A column's rows differ in length, and the collator does not pad it.

    The default collator pads nothing. `DataCollatorWithPadding` and `DataCollatorForLanguageModeling` pad the inputs
    but not a `labels` column. Where nearly all rows agree, the run lasts until the odd one is drawn.
    """
    name, values = _column_at_fault(failure)
    shapes = [value.shape for value in values if value.shape]
    if failure.batch is None or len(set(shapes)) < 2 or failure.kind not in ("ValueError", "RuntimeError"):
        return None
    model, data = evidence.model, _data(failure, evidence)
    # Where the rows differ in their number of dimensions, that is the fault, whatever their lengths.
    forms = [len(shape) for shape in shapes] if len(set(map(len, shapes))) > 1 else shapes
    usual_form = max(forms, key=forms.count)  # type: ignore[arg-type]
    usual = shapes[forms.index(usual_form)]  # type: ignore[arg-type]
    odd = [row for row, form in zip(failure.batch.rows, forms) if form != usual_form]
    seen = f"One batch has the lengths {listing(sorted({shape[0] for shape in shapes}), 6)}."
    if len(odd) < len(shapes) / 2 or len(usual) > 1:
        other = shapes[failure.batch.rows.index(odd[0])]
        seen = f"In `{data.name}`, {row_numbers(odd)} has the shape {list(other)} where the others have {list(usual)}."
    has_sequence_labels = data.label_column is not None and data.label_column.longest is not None
    better = PADS_LABELS.get(model.task) if has_sequence_labels else None
    better = better or ("DataCollatorWithPadding" if name not in LABEL_COLUMNS and model.task != "masked" else None)
    is_stock = model.collator in STOCK_COLLATORS or (model.collator, model.task) == (
        "DataCollatorForLanguageModeling",
        "causal",
    )
    if len(usual) > 1 or name not in ("input_ids", "attention_mask", "token_type_ids", *LABEL_COLUMNS) or not better:
        advice, paste, remedy = "Pad or convert those rows to one shape, or filter them out.", "", None
    else:
        advice, paste = (
            "Use a collator that pads it, or filter out the odd rows.",
            f"data_collator={better}({tokenizer_name(evidence)})",
        )
        remedy = Remedy("use_collator", {"name": better}, is_stock) if evidence.tokenizer else None
    return finding(
        "fail",
        f"The rows of `{name}` differ in {'shape' if len(usual) > 1 else 'length'}, and the collator "
        f"`{model.collator}` does not pad them.",
        seen + when_met(evidence, data.name, failure.batch.number),
        advice,
        paste,
        remedy=remedy,
    )


@cause("labels-missing")
def labels_missing(failure: Failure, evidence: Evidence) -> Finding | None:
    """No labels reach the model, so it returns no loss.

    A column under any other name than `label` or `labels` is dropped without a word.
    """
    model, data = evidence.model, _data(failure, evidence)
    wanted = model.label_names or ["labels"]
    has_no_loss = failure.frames and failure.frames[-1].function == "compute_loss" and not failure.frames[-1].is_user
    lacks_key = failure.kind == "KeyError" and failure.message.strip("'") in wanted
    needs_decoder = model.task == "seq2seq" and "decoder_input" in failure.message
    if failure.batch is None or failure.stage == "data" or set(wanted) <= set(failure.batch.values):
        return None
    if not ((has_no_loss and failure.kind == "ValueError") or lacks_key or needs_decoder):
        return None
    dropped = data.dropped_columns
    likely = sorted((n for n in dropped if dropped[n]), key=lambda n: abs(dropped[n] - (model.classes or 0)))
    if model.task in ("causal", "masked"):
        advice = "Use the collator that makes the labels from the inputs."
        paste = (
            f"data_collator=DataCollatorForLanguageModeling({tokenizer_name(evidence)}, mlm={model.task == 'masked'})"
        )
    else:
        advice = f"If `{likely[0]}` holds the labels, rename it." if likely else f"Add {quoted(wanted)} to each row."
        paste = f"dataset = dataset.rename_column({likely[0]!r}, {wanted[0]!r})" if likely else ""
    return finding(
        "fail",
        f"The batches hold no {quoted(wanted)}, so the model returns no loss.",
        f"They hold {quoted(failure.batch.values, 6)}."
        + f" The Trainer dropped {quoted(dropped, 6)}, which the model does not take." * bool(dropped),
        advice,
        paste,
    )


@cause("labels-misaligned")
def labels_misaligned(failure: Failure, evidence: Evidence) -> Finding | None:
    """A model that predicts at every token gets labels of another length than its inputs.

    Word labels must be spread over the sub-word tokens. A causal model needs the prompt and the answer in one sequence.
    """
    values = failure.batch.values if failure.batch and failure.stage != "data" else {}
    ids, labels = values.get("input_ids"), values.get("labels")
    if evidence.model.task not in ("causal", "masked", "tokens") or not ids or not labels or ids.shape == labels.shape:
        return None
    if failure.kind not in ("ValueError", "RuntimeError", "IndexError"):
        return None
    return finding(
        "fail",
        "The labels do not line up with the tokens.",
        f"`input_ids` is {ids} and `labels` is {labels}, but `{evidence.model.name}` needs one label for each token.",
        "Align the word labels with `word_ids()`, with -100 for special tokens."
        if evidence.model.task == "tokens"
        else "Join prompt and answer into one sequence, copy it to the labels, and set the prompt's labels to -100.",
    )


@cause("last-batch-too-small")
def last_batch_too_small(failure: Failure, evidence: Evidence) -> Finding | None:
    """Only the small last batch of the epoch fails.

    With a single row, `squeeze()` also removes the batch dimension, and BatchNorm has nothing to average over.
    """
    batch = failure.batch
    passed = [step.batch for step in evidence.learning.micro_steps if step.loss is not None]
    passed += [other for other, _ in evidence.evaluation.batches]
    if "size" in failure.facts or failure.kind not in ("ValueError", "RuntimeError", "IndexError", "TypeError"):
        return None
    if (
        batch is None
        or not batch.is_short_last
        or not any(other and other.dataset == batch.dataset for other in passed)
    ):
        return None
    is_training, is_norm = batch.dataset == TRAIN, failure.inside("batch_norm") is not None
    return finding(
        "fail",
        f"The last batch of `{batch.dataset}` has only {count(len(batch.rows), 'row')}, and the model fails on it.",
        "Full batches pass. This one raises "
        f"{failure.error.rstrip('.')}.{when_met(evidence, batch.dataset, batch.number)}",
        "Drop the last batch, since BatchNorm needs more than one value."
        if is_norm
        else "Look for a bare `squeeze()` or a fixed batch size: `squeeze(-1)` keeps the batch dimension."
        + " Or drop the last batch." * is_training,
        "TrainingArguments(..., dataloader_drop_last=True)" * is_training,
        remedy=Remedy("set_argument", {"name": "dataloader_drop_last", "value": True}, False) if is_training else None,
    )


@cause("workers-cannot-start")
def workers_cannot_start(failure: Failure, evidence: Evidence) -> Finding | None:
    """Data loader workers cannot be sent the collator or the data set.

    On macOS and Windows workers are spawned and get them by pickle. A lambda, a nested function and anything defined in
    a notebook cannot be loaded there.
    """
    was_sending = any(frame.module == "multiprocessing.reduction" for frame in failure.frames)
    if not evidence.arguments.get("dataloader_num_workers") or not (
        was_sending or "exited unexpectedly" in failure.message
    ):
        return None
    return finding(
        "fail",
        "The data loader's workers cannot be given the collator or the data set."
        if was_sending
        else "The data loader's workers die.",
        f"A spawned worker gets both by pickle, and must be able to import them. {failure.error}",
        "Move the collator and the data set's class to the top level of a .py file, or load in the main process.",
        "TrainingArguments(..., dataloader_num_workers=0)",
        remedy=Remedy("load_in_main_process", safe=False),
    )


@rule("rows-dropped", "data")
def rows_dropped(evidence: Evidence) -> Iterator[Finding]:
    """The trainer has dropped many rows, because truncation left them nothing to learn from.

    `SFTTrainer` does so without a count. The run then trains on the short prompts alone.
    """
    for data in evidence.data.values():
        given = data.dropped_rows + (data.total or 0)
        if data.dropped_rows:
            yield finding(
                "warn" if data.dropped_rows > given / 10 else "info",
                f"{data.dropped_rows:,} of the {given:,} rows of `{data.name}` were dropped without a word.",
                f"Truncation to `max_length={evidence.arguments.get('max_length')}` cut off their whole answer.",
                "Raise `max_length`, or shorten the prompts.",
            )
