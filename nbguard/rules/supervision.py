"""What the collated batches teach: targets, end tokens, padding, shifts and masks."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import IGNORED, TokenRow
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count
from nbguard.rules.phrases import tokenizer_name
from nbguard.rules.registry import finding, rule

FEWEST_ROWS = 4


def _labelled(evidence: Evidence, *tasks: str) -> list[TokenRow]:
    rows = [row for row in evidence.sample if row.labels is not None]
    return rows if evidence.model.task in tasks and len(rows) >= FEWEST_ROWS else []


def _aligned(evidence: Evidence, *tasks: str) -> list[TokenRow]:
    return [row for row in _labelled(evidence, *tasks) if len(row.labels or ()) == len(row.ids)]


def _end_ids(evidence: Evidence) -> set[int]:
    given = evidence.tokenizer.end if evidence.tokenizer else None
    return {*evidence.model.end_ids, *([] if given is None else [given])}


def _trailing(tokens: list[int], token: int | None) -> int:
    return next((n for n, other in enumerate(reversed(tokens)) if other != token), len(tokens))


def has_no_targets(evidence: Evidence) -> bool:
    rows = _labelled(evidence, "causal", "seq2seq", "masked", "tokens")
    return bool(rows) and not any(row.targets for row in rows)


@rule("labels-all-masked", "data")
def labels_all_masked(evidence: Evidence) -> Iterator[Finding]:
    """Rows have no label to learn from: every one is -100.

    The usual causes are a response marker that is tokenized differently in context and so is never found, and
    truncation that cuts off the answer. The logged loss is then 0 or NaN.
    """
    rows = _labelled(evidence, "causal", "seq2seq", "tokens", *["masked"] * has_no_targets(evidence))
    empty = sum(not row.targets for row in rows)
    if empty > len(rows) / 5:
        yield finding(
            "fail" if empty == len(rows) else "warn",
            f"Every label is -100 in {'all' if empty == len(rows) else f'{empty} of'} {len(rows)} sampled rows, "
            "so they teach nothing.",
            f"The loss skips masked labels. These are the batches as `{evidence.model.collator}` makes them.",
            "Check that the response marker has the same token ids inside a row as on its own, and that truncation "
            "leaves the answer in.",
        )


def _never_ends(evidence: Evidence) -> list[TokenRow]:
    """The sampled rows, if none is taught to stop. A chat template's end-of-turn token counts as a stop."""
    rows = [row for row in _labelled(evidence, "causal", "seq2seq") if row.targets]
    ends, tokenizer = _end_ids(evidence), evidence.tokenizer
    if not ends or tokenizer is None or any(not ends.isdisjoint(row.targets) for row in rows):
        return []
    stops = set(tokenizer.special) - {tokenizer.pad, tokenizer.unknown, tokenizer.start}
    stopping = sum(not stops.isdisjoint(row.targets[-2:]) for row in rows)
    return [] if stopping > len(rows) / 2 else rows


def _holds_masked_end(evidence: Evidence, rows: list[TokenRow]) -> bool:
    ends = _end_ids(evidence)
    closing = sum(not ends.isdisjoint(row.attended[-2:]) for row in rows)
    return evidence.model.task == "causal" and closing > len(rows) / 2


@rule("end-token-masked", "data")
def end_token_masked(evidence: Evidence) -> Iterator[Finding]:
    """Each row has an end token, but it is masked in the labels.

    When the pad token is the end token, `DataCollatorForLanguageModeling` masks both. The loss looks fine, and the
    model never stops writing. Sharing the token is healthy where padding is masked by position.
    """
    rows, tokenizer = _never_ends(evidence), evidence.tokenizer
    if rows and tokenizer and _holds_masked_end(evidence, rows):
        is_pad = tokenizer.pad in _end_ids(evidence)
        yield finding(
            "warn",
            "The end token is masked in every row's labels, so the model will not learn to stop.",
            f"The pad token is the end-of-sequence token (id {tokenizer.pad}), and the collator masks by id."
            if is_pad
            else f"It is in the inputs of the {len(rows)} sampled rows, and its label is -100 in each.",
            "Mask padding by position, or give the tokenizer a pad token of its own.",
            'batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)',
            remedy=Remedy("unmask_end_token") if is_pad and rows[0].mask is not None else None,
        )


@rule("end-token-missing", "data")
def end_token_missing(evidence: Evidence) -> Iterator[Finding]:
    """No row ends with an end token.

    Many tokenizers add none. The model learns the answers, and then runs on until it is cut off. Blocks of equal length
    cut from running text need none, and are left alone.
    """
    rows = _never_ends(evidence)
    if not rows or _holds_masked_end(evidence, rows):
        return
    masks_prompts = any(
        row.labels and row.labels[0] == IGNORED and len(row.targets) < len(row.attended) - 1 for row in rows
    )
    lengths = [len(row.targets) for row in rows]
    are_blocks = lengths.count(max(lengths)) > 0.8 * len(rows) and evidence.model.task == "causal" and not masks_prompts
    if not are_blocks and not _is_masked_at_random(evidence):
        name = tokenizer_name(evidence)
        yield finding(
            "warn",
            "No row has an end token in its labels, so the model will not learn to stop.",
            f"None of {len(rows)} sampled rows ends with the end-of-sequence token.",
            "Append it to each text before you tokenize, and leave room for it when you truncate.",
            f"text = text + {name}.eos_token",
        )


@rule("rows-truncated", "data")
def rows_truncated(evidence: Evidence) -> Iterator[Finding]:
    """Most rows are cut at the length limit, and lose their end.

    The shorter rows end with the end token, and those that fill the limit do not.
    """
    rows, ends = [row for row in _aligned(evidence, "causal") if row.targets], _end_ids(evidence)
    limit = max((len(row.attended) for row in rows), default=0)
    cut = [row for row in rows if len(row.attended) == limit and ends.isdisjoint(row.attended[-2:])]
    whole = [row for row in rows if len(row.attended) < limit]
    is_packed = any(not ends.isdisjoint(row.targets[:-2]) for row in cut)
    if (
        len(cut) > len(rows) / 2
        and len(whole) > 1
        and not is_packed
        and all(not ends.isdisjoint(r.targets) for r in whole)
    ):
        yield finding(
            "warn",
            f"{len(cut)} of {len(rows)} sampled rows are truncated at {limit} tokens.",
            "They lose the end of their text, and the end token with it.",
            "Raise `max_length`, or shorten or split the long rows.",
        )


@rule("padding-in-labels", "data")
def padding_in_labels(evidence: Evidence) -> Iterator[Finding]:
    """Padding is counted in the loss.

    It is trivial to predict, so the loss drops at once and looks excellent, while the real words are learned slowly.
    """
    pad = evidence.tokenizer.pad if evidence.tokenizer else evidence.model.pad
    rows = _labelled(evidence, "causal", "seq2seq", "masked", "tokens")
    keeps_one = pad in _end_ids(evidence)

    def padded(row: TokenRow) -> int:
        if (
            evidence.model.task != "seq2seq"
            and row.mask is not None
            and len(row.mask) == len(row.labels or ())
            and 0 in row.mask
        ):
            return sum(label != IGNORED and not seen for label, seen in zip(row.labels or (), row.mask))
        return 0 if evidence.model.task == "tokens" else max(_trailing(row.targets, pad) - keeps_one, 0)

    total, padding = sum(len(row.targets) for row in rows), sum(map(padded, rows))
    if padding > 0.15 * total and not evidence.model.has_own_loss:
        yield finding(
            "warn",
            f"{padding / total:.0%} of the labels are padding, and the loss counts them.",
            "Padding is trivial to predict, so the loss will look far better than the model is.",
            "Set the labels of padding to -100, or leave the padding to `DataCollatorForSeq2Seq`.",
            f"labels = [-100 if token == {tokenizer_name(evidence)}.pad_token_id else token for token in labels]",
            remedy=None
            if pad is None or evidence.model.task == "tokens"
            else Remedy("mask_padding", {"pad": pad, "keeps_one": keeps_one}),
        )


@rule("labels-shifted", "data")
def labels_shifted(evidence: Evidence) -> Iterator[Finding]:
    """The labels are shifted by hand, and the model shifts them again.

    A transformers causal model pairs each token with the next label itself. It is then taught the token after next.
    """
    pairs = [
        (label == token, label == following)
        for row in _aligned(evidence, "causal")
        for label, token, following in zip(row.labels or (), row.ids, row.ids[1:])
        if label != IGNORED and token != following
    ]
    if pairs and not evidence.model.has_own_loss and sum(ahead for _, ahead in pairs) > 0.7 * len(pairs):
        yield finding(
            "fail",
            "The labels are shifted twice, so the model will learn to skip every other token.",
            f"Each label is already the next input token, and `{evidence.model.name}` shifts them once more itself.",
            "Use the inputs themselves as the labels.",
            "labels = input_ids.copy()",
        )


def _is_masked_at_random(evidence: Evidence) -> bool:
    mask = evidence.tokenizer.mask if evidence.tokenizer else None
    targets = [
        token
        for row in _aligned(evidence, "causal")
        for token, label in zip(row.ids, row.labels or ())
        if label != IGNORED
    ]
    return bool(targets) and targets.count(mask) > len(targets) / 2  # type: ignore[arg-type]


@rule("wrong-objective", "data")
def wrong_objective(evidence: Evidence) -> Iterator[Finding]:
    """The collator's `mlm` setting is for the other kind of language model.

    A masked model that sees its own labels learns to copy. A causal model with `mlm=True`, the default, is taught only
    a few scrambled tokens.
    """
    visible = [
        t == label
        for row in _aligned(evidence, "masked")
        for t, label in zip(row.ids, row.labels or ())
        if label != IGNORED
    ]
    copies = len(visible) > 20 and all(visible)
    if not evidence.model.has_own_loss and (copies or _is_masked_at_random(evidence)):
        yield finding(
            "fail" if copies else "warn",
            "No token is masked, so the masked language model will only learn to copy its input."
            if copies
            else "A causal model is being trained on randomly masked tokens.",
            f"Those are the labels that `{evidence.model.collator}` makes.",
            f"Set `mlm={copies}`.",
            f"DataCollatorForLanguageModeling({tokenizer_name(evidence)}, mlm={copies})",
        )


@rule("labels-overwritten", "data")
def labels_overwritten(evidence: Evidence) -> Iterator[Finding]:
    """The collator replaces your labels with a copy of the inputs.

    `DataCollatorForLanguageModeling` always does, so a prompt that you masked is trained on after all.
    """
    data = evidence.data.get(TRAIN)
    if data and data.targets_in_rows and evidence.model.collator == "DataCollatorForLanguageModeling":
        stored, collated = data.targets_in_rows
        if evidence.model.task == "causal" and collated > 1.2 * stored + 8:
            yield finding(
                "warn",
                "The collator overwrites your labels, so the masked prompts are trained on after all.",
                f"One batch's rows have {count(stored, 'label')} that are not -100. After "
                f"`DataCollatorForLanguageModeling` it has {collated:,}.",
                "Use a collator that keeps the labels.",
                f"data_collator=DataCollatorForSeq2Seq({tokenizer_name(evidence)})",
                remedy=Remedy("use_collator", {"name": "DataCollatorForSeq2Seq"}),
            )


@rule("padding-without-mask", "data")
def padding_without_mask(evidence: Evidence) -> Iterator[Finding]:
    """Padded inputs come without an attention mask that hides the padding.

    The model reads the padding as text and comes to depend on it. The evaluation looks good, and the model does worse
    on the same texts unpadded. Padding on the right is harmless to a causal model.
    """
    model, rows = evidence.model, evidence.sample
    pad = evidence.tokenizer.pad if evidence.tokenizer else model.pad
    if pad is None or "attention_mask" not in model.forward_arguments or model.has_own_loss:
        return
    sides: list[slice[None, None, int | None]] = [slice(None, None, -1)] + [slice(None)] * (model.task != "causal")
    padding = sum(run for row in rows for side in sides if (run := _trailing(row.attended[side], pad)) > 1)
    total = sum(len(row.ids) for row in rows)
    if padding > 0.1 * total:
        yield finding(
            "warn",
            "The inputs are padded, but no `attention_mask` hides the padding.",
            f"{padding / total:.0%} of the tokens that the model reads are padding, and it will come to "
            "depend on them.",
            "Return the tokenizer's `attention_mask` with each row.",
            'row["attention_mask"] = encoded["attention_mask"]',
            remedy=Remedy("add_attention_mask", {"pad": pad}, safe=pad not in _end_ids(evidence)),
        )


@rule("start-token-doubled", "data")
def start_token_doubled(evidence: Evidence) -> Iterator[Finding]:
    """Rows begin with two start tokens.

    A chat template writes one, and the tokenizer adds another when the text is encoded. Whisper puts one in front of
    its labels itself. The model is trained on a start that it never sees in use.
    """
    rows, start = evidence.sample, evidence.tokenizer.start if evidence.tokenizer else None
    in_inputs = sum(
        row.attended[:2] == [start, start] and set(row.attended[2:3]) != {start} for row in rows if row.mask
    )
    in_labels = sum(not row.ids and row.targets[:1] == [evidence.model.decoder_start] for row in rows)
    if rows and in_inputs > len(rows) / 2:
        yield finding(
            "warn",
            "Each row begins with two start tokens.",
            f"{in_inputs} of {len(rows)} sampled rows start with the BOS id {start} twice: one from the text, one "
            "from the tokenizer.",
            "Pass the messages and let the trainer apply the template, or encode without special tokens.",
            f"{tokenizer_name(evidence)}(text, add_special_tokens=False)",
        )
    elif rows and in_labels > len(rows) / 2 and "audio" in evidence.model.modality:
        yield finding(
            "warn",
            "The labels begin with the decoder's start token, which the model adds a second time.",
            f"{in_labels} of {len(rows)} sampled rows start with the id {evidence.model.decoder_start}.",
            "Cut it off in the collator. Compare with `decoder_start_token_id`, not with `bos_token_id`.",
            "if (labels[:, 0] == model.config.decoder_start_token_id).all():\n    labels = labels[:, 1:]",
        )


@rule("unknown-tokens", "data")
def unknown_tokens(evidence: Evidence) -> Iterator[Finding]:
    """Much of the text becomes the unknown token.

    The tokenizer does not cover the language, or was loaded from a folder without a vocabulary.
    """
    tokenizer = evidence.tokenizer
    if tokenizer is None or tokenizer.unknown in (None, tokenizer.pad, tokenizer.end, tokenizer.start):
        return
    inputs = [token for row in evidence.sample for token in row.attended]
    targets = [token for row in _labelled(evidence, "seq2seq") for token in row.targets]
    for what, tokens in (("input", inputs), ("label", targets)):
        if (unknown := sum(token == tokenizer.unknown for token in tokens)) > 0.2 * len(tokens):
            yield finding(
                "warn",
                f"{unknown / len(tokens):.0%} of the {what} tokens are the unknown token.",
                f"The tokenizer's vocabulary of {tokenizer.size:,} does not cover this text, and the model cannot "
                "tell those words apart.",
                "Use a model and tokenizer made for this language, and check that the tokenizer was loaded whole.",
            )
            return


@rule("pairs-identical", "data")
def pairs_identical(evidence: Evidence) -> Iterator[Finding]:
    """The chosen and the rejected side of preference pairs are the same tokens.

    Truncation has cut both before the place where they differ. Such a pair has no gradient: its loss stays 0.693.
    """
    pairs, identical = evidence.data[TRAIN].pairs if TRAIN in evidence.data else (0, 0)
    if identical > pairs / 4:
        yield finding(
            "fail" if identical == pairs else "warn",
            f"Chosen and rejected are identical in {identical} of {pairs} sampled pairs.",
            f"They are compared after truncation to `max_length={evidence.arguments.get('max_length')}`, and "
            "teach no preference.",
            "Raise `max_length` until the part that differs fits, and check that the two columns do differ.",
        )
