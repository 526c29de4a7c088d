"""What makes a TPU crawl, and what works on a GPU but not on XLA."""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.data import Data
from nbguard.evidence.failures import Failure
from nbguard.evidence.hardware import Sync
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count, duration, listing, quoted
from nbguard.rules.registry import cause, finding, rule

CHANGES_SHAPE = ("nonzero", "masked_select", "unique", "bincount", "repeat_interleave")
SCALAR_READ = "aten::_local_scalar_dense"
WARM_UP_STEPS = 3
MOST_SHAPES = 8


def _has_too_many_shapes(data: Data, evidence: Evidence) -> bool:
    steps = evidence.run.total * evidence.run.accumulation if evidence.run and data.name == TRAIN else data.batches
    return evidence.xla is not None and (data.shapes > MOST_SHAPES or data.shapes > max(steps / 3, 4))


def _every_step(evidence: Evidence) -> list[Sync]:
    steps = evidence.learning.steps
    return [sync for sync in evidence.xla.syncs if len(sync.steps) >= max(0.75 * steps, 2)] if evidence.xla else []


def _changes_shape(sync: Sync) -> bool:
    return any(word in name for name in [*sync.fallbacks, sync.operation] for word in CHANGES_SHAPE)


def _cost(evidence: Evidence) -> str:
    xla = evidence.xla
    if not xla or not any(xla.compilations):
        return ""
    return (
        f" The rehearsed steps compiled {listing(xla.compilations, 12)} times, at "
        f"{duration(xla.seconds_per_compilation)} each."
    )


@rule("xla-shapes-vary", "train")
def xla_shapes_vary(evidence: Evidence) -> Iterator[Finding]:
    """The batches come in many shapes, and XLA compiles the whole step again for each.

    Padding each batch to its own longest row is right on a GPU. On a TPU the run spends its time in the compiler.
    """
    varying = [data for data in evidence.data.values() if _has_too_many_shapes(data, evidence)]
    if not varying:
        return
    worst = max(varying, key=lambda data: data.shapes)
    columns = (data.columns.get(name) for data in evidence.data.values() for name in ("input_ids", "labels"))
    longest = int(max((column.longest.value for column in columns if column and column.longest), default=0))
    width = min(-(-longest // 8) * 8, evidence.model.positions or longest + 8)
    is_known = longest > 0 and all(data.read == data.total for data in evidence.data.values())
    yield finding(
        "warn",
        f"The batches of `{worst.name}` have {'' if worst.all_shapes_counted else 'at least '}{worst.shapes} "
        "different shapes, and XLA compiles again for each.",
        f"Each is padded to its own longest row.{_cost(evidence)}",
        f"Pad every batch to one width{f': {width} fits the longest row' if longest else ''}.",
        f"data_collator.pad_to_multiple_of = {width}" * (evidence.model.collator_pads and longest > 0),
        remedy=Remedy("pad_to_width", {"width": width}, is_known) if evidence.model.collator_pads and longest else None,
    )


@rule("xla-generation-recompiles", "evaluate")
def xla_generation_recompiles(evidence: Evidence) -> Iterator[Finding]:
    """Evaluation calls `generate()`, for which XLA compiles new graphs at every position."""
    xla, limit = evidence.xla, evidence.evaluation.generation_limit
    if xla and evidence.arguments.get("predict_with_generate") and limit and xla.evaluation_executions >= 4:
        yield finding(
            "warn",
            "The evaluation will seem to freeze: XLA compiles `generate()` anew for every token position.",
            f"One batch ran {xla.evaluation_executions} separate graphs, and the rehearsed batches compiled "
            f"{count(xla.evaluation_compilations, 'time')}. Generations may reach {limit} tokens.",
            "Evaluate the loss on the TPU, and generate from the saved model on a CPU or GPU afterwards.",
            "Seq2SeqTrainingArguments(..., predict_with_generate=False)  # and no compute_metrics",
        )


@rule("xla-data-dependent-shape", "train")
def xla_data_dependent_shape(evidence: Evidence) -> Iterator[Finding]:
    """A tensor's shape depends on the data, as with a boolean mask or `nonzero`.

    Each new count is a round trip to the host and a new compilation, however well the batches are padded.
    """
    for sync in _every_step(evidence):
        if _changes_shape(sync) and (sync.is_user or _keeps_compiling(evidence)):
            yield finding(
                "warn",
                "This line makes a tensor whose shape depends on the data, so XLA compiles again and again.",
                f"It falls back to {quoted(sync.fallbacks or [sync.operation])} on the host at every step, as "
                f"indexing with a boolean mask does.{_cost(evidence)}",
                "Keep the shape fixed: multiply by the mask, use `torch.where`, or let the loss skip -100.",
                place=sync.place,
            )
            return


@rule("xla-host-sync", "train")
def xla_host_sync(evidence: Evidence) -> Iterator[Finding]:
    """Your code reads a value from the device at every step.

    `.item()`, `bool`, printing and `.cpu()` each cut the lazy graph and wait for it. The library's own one or two reads
    a step are left alone.
    """
    for sync in _every_step(evidence):
        if sync.is_user and not _changes_shape(sync) and set(sync.fallbacks) <= {SCALAR_READ}:
            yield finding(
                "warn",
                f"`{sync.operation.strip('_')}()` makes the TPU stop and wait for the host at every step.",
                f"This line cut the graph {count(sync.times, 'time')} in {count(len(sync.steps), 'step')}.",
                "Keep the values as tensors, and read them only now and then, in a step closure.",
                "xm.add_step_closure(lambda value: print(value.item()), args=(loss.detach(),))",
                place=sync.place,
            )


@rule("xla-operation-falls-back", "train")
def xla_operation_falls_back(evidence: Evidence) -> Iterator[Finding]:
    """An operation that XLA lacks is run on the CPU at every step, such as `ctc_loss` or `EmbeddingBag`."""
    counts = evidence.xla.fallbacks if evidence.xla else []
    always = set.intersection(*map(set, counts)) - {SCALAR_READ} if len(counts) > 1 else set()
    if names := sorted(name for name in always if not any(word in name for word in CHANGES_SHAPE)):
        sync = next((sync for sync in _every_step(evidence) if set(sync.fallbacks) & set(names)), None)
        yield finding(
            "warn" if sync is None or sync.is_user or "loss" in names[0] else "info",
            f"{quoted(names)} runs on the CPU at every step.",
            "XLA has no kernel for it, so the graph is cut and the tensors go to the host and back.",
            "Express it with operations that XLA has, or train this model on a GPU.",
            place=sync.place if sync else None,
        )


def _keeps_compiling(evidence: Evidence) -> bool:
    quiet = (
        evidence.xla.compilations[WARM_UP_STEPS * min(evidence.run.accumulation, 2) : evidence.xla.quiet_steps]
        if evidence.xla and evidence.run
        else []
    )
    return len(quiet) > 1 and all(quiet)


@rule("xla-keeps-compiling", "train")
def xla_keeps_compiling(evidence: Evidence) -> Iterator[Finding]:
    """XLA still compiles at every step after the warm-up, although the batches have few shapes.

    The graph itself changes: Python control flow that depends on the step or on chance, such as LayerDrop.
    """
    has_cause = any(map(_changes_shape, _every_step(evidence))) or any(
        data.shapes > 2 for data in evidence.data.values()
    )
    if _keeps_compiling(evidence) and not has_cause:
        advice = "Look for branches, slices or loop counts that change from step to step, and set `layerdrop` to 0."
        yield finding(
            "warn",
            "XLA compiles a new graph at every step.",
            f"The batches' shapes are steady.{_cost(evidence)}",
            advice,
        )


@rule("xla-weights-untied", "train")
def xla_weights_untied(evidence: Evidence) -> Iterator[Finding]:
    """Moving to an XLA device has untied the input and output embeddings.

    The Trainer ties them again only through the outer model's `tie_weights`, which a module of your own lacks.
    """
    if evidence.xla is not None and (names := evidence.model.untied):
        yield finding(
            "warn",
            f"The embeddings of `{names[0]}` are no longer tied, and will be trained as two.",
            "Its config ties them, but the move to XLA made two parameters of them.",
            "Tie them again after the Trainer is made.",
            f"trainer.model.{names[0]}.tie_weights()",
            remedy=Remedy("tie_weights", {"names": names}),
        )


@cause("xla-fused-optimizer")
def xla_fused_optimizer(failure: Failure, evidence: Evidence) -> Finding | None:
    """The Trainer's default optimizer is fused, and XLA has no fused kernels."""
    if evidence.xla is None or "fused" not in failure.message or not failure.inside("step"):
        return None
    return finding(
        "fail",
        "The fused optimizer does not run on XLA.",
        f"`optim` is {evidence.arguments['optim']!r}, and its first step raises {failure.kind}.",
        "Use the same AdamW without fusing.",
        'TrainingArguments(..., optim="adamw_torch")',
        remedy=None
        if evidence.model.optimizer_given
        else Remedy("set_argument", {"name": "optim", "value": "adamw_torch"}),
    )


@cause("xla-checkpointing")
def xla_checkpointing(failure: Failure, evidence: Evidence) -> Finding | None:
    """torch's gradient checkpointing looks for a module `torch.xla`, which does not exist."""
    in_checkpoint = any(frame.module == "torch.utils.checkpoint" for frame in failure.frames[-4:])
    if evidence.xla is None or not in_checkpoint or failure.kind != "AttributeError":
        return None
    return finding(
        "fail",
        "torch's gradient checkpointing does not work on XLA.",
        f"It raises {failure.error}. Nothing is wrong with the installation.",
        "Train without it, or have the model use `torch_xla.utils.checkpoint`.",
        "TrainingArguments(..., gradient_checkpointing=False)",
    )


@cause("xla-save-pretrained")
def xla_save_pretrained(failure: Failure, evidence: Evidence) -> Finding | None:
    """`model.save_pretrained` after the run fails, because tensors on an XLA device have no storage to inspect."""
    call = evidence.tail.call("model", "save_pretrained", "push_to_hub")
    if evidence.xla is None or call is None or "save_pretrained" not in failure.where:
        return None
    return finding(
        "fail",
        "`save_pretrained` will fail after the run, because the model is on an XLA device.",
        f"It raises {failure.error}",
        "Let the Trainer save it, which copies the weights to the host first.",
        f"{evidence.notebook.trainer}.save_model(folder)",
        place=call.place,
    )
