"""Several processes: hangs, and what goes wrong only there."""

from __future__ import annotations

import math
import signal
from collections import Counter
from collections.abc import Iterator

from nbguard.evidence import Evidence
from nbguard.evidence.distributed import Collective, Lane, Path
from nbguard.evidence.failures import Failure
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count, listing, quoted
from nbguard.rules.phrases import row_numbers
from nbguard.rules.registry import cause, finding, rule

VERBS = {
    "allgather": "gathers",
    "allreduce": "sums",
    "reduce": "reduces",
    "broadcast": "broadcasts",
    "barrier": "waits at a barrier",
}
FIND_UNUSED = "TrainingArguments(..., ddp_find_unused_parameters=True)"
STUCK_SECONDS = 5


def doing(collective: Collective | None) -> str:
    if collective is None:
        return "has finished"
    verb = next((verb for word, verb in VERBS.items() if word in collective.operation), collective.operation)
    what = (
        f" `{collective.module}`"
        if collective.module
        else f" {count(collective.sizes[-1], 'value')}"
        if collective.sizes
        else ""
    )
    return f"{verb}{what} in the {collective.stage} stage"


def _mismatch(evidence: Evidence) -> str:
    lanes = evidence.ranks.lanes
    if not any(lane.stuck_at for lane in lanes):
        return ""
    return listing((f"rank {lane.rank} {doing(lane.stuck_at)}" for lane in lanes), 4)


def _parts(names: list[str], others: list[str]) -> list[str]:
    """The outermost modules that hold only these."""
    shared = {name.rsplit(".", depth)[0] for name in others for depth in range(name.count(".") + 1)}
    prefixes = ([name.rsplit(".", depth)[0] for depth in range(name.count("."), -1, -1)] for name in names)
    return list(
        dict.fromkeys(next((prefix for prefix in options if prefix not in shared), options[-1]) for options in prefixes)
    )


def _divergence(evidence: Evidence) -> tuple[Path, str] | None:
    """A path that the strategy cannot bear beside the fullest one, and how it differs."""
    ranks = evidence.ranks
    cares_for_all = ranks.strategy in ("ZeRO-3", "FSDP")
    if not (cares_for_all or ranks.strategy == "ZeRO-2" or (ranks.strategy == "DDP" and not ranks.finds_unused)):
        return None
    for path in sorted(ranks.paths[1:], key=lambda path: -path.expected):
        full, own = (p.modules if cares_for_all else p.trainable for p in (ranks.paths[0], path))
        if skipped := [name for name in full if name not in own]:
            return path, f"skips {quoted(_parts(skipped, path.modules))}"
        if full != own:
            differing = list((Counter(full) - Counter(own)) + (Counter(own) - Counter(full)))
            return (
                path,
                f"runs {quoted(_parts(differing, []))} another number of times"
                if differing
                else "runs the modules in another order",
            )
    return None


def _is_ddp_complaint(failure: Failure) -> bool:
    return "finished reduction" in failure.message


@rule("rows-take-different-paths", "ranks", covers=_is_ddp_complaint)
def rows_take_different_paths(evidence: Evidence) -> Iterator[Finding]:
    """Some rows run other modules than the rest, and the ranks will wait for each other for ever.

    Text-only rows skip a vision tower, a head is used only for some rows, or experts are chosen by the data. ZeRO-3
    needs the same modules in the same order on every rank. ZeRO-2 needs the same gradients, and so does DDP unless it
    looks for unused parameters.
    """
    ranks, mismatch = evidence.ranks, _mismatch(evidence)
    if (found := _divergence(evidence)) is None:
        return
    path, how = found
    was_dealt = path.expected >= 0.5 and bool(ranks.lanes) and all(lane.is_done and lane.steps for lane in ranks.lanes)
    if was_dealt and not mismatch and not any(lane.failures for lane in ranks.lanes):
        return  # the real ranks have borne it
    if ranks.strategy == "DDP":
        advice, paste = "Have DDP look for the weights that a batch did not use.", FIND_UNUSED
    elif "expert" in how and ranks.strategy == "ZeRO-3":
        advice, paste = (
            "Have ZeRO-3 gather each block of experts as a whole.",
            "deepspeed.utils.set_z3_leaf_modules(model, [TheMoeBlock])",
        )
    else:
        advice, paste = (
            "Make every batch run every module: send a blank, masked input through, and weight its loss by zero.",
            "",
        )
    rows = row_numbers(list(dict.fromkeys(path.batch.rows)))
    kind = (
        f"A batch like {rows}, which {path.batch.reason},"
        if path.batch.reason.startswith("has")
        else f"The batch of {rows}"
    )
    yield finding(
        "info" if ranks.count == 1 else "fail" if path.expected >= 0.5 else "warn",
        f"Under {ranks.strategy}, the ranks will hang when one of them {how}.",
        f"{kind} does so, and others do not."
        + (
            f" On {ranks.count} real ranks, {mismatch}."
            if mismatch
            else f" The run can expect {path.expected:.2g} such batches."
        ),
        advice,
        paste,
        remedy=Remedy("set_argument", {"name": "ddp_find_unused_parameters", "value": True})
        if paste == FIND_UNUSED
        else None,
    )


def _never_used(evidence: Evidence) -> list[str]:
    is_strict = evidence.ranks.strategy == "DDP" and not evidence.ranks.finds_unused
    return evidence.learning.without_gradient if is_strict and _divergence(evidence) is None else []


@rule("ddp-unused-weights", "ranks", covers=_is_ddp_complaint)
def ddp_unused_weights(evidence: Evidence) -> Iterator[Finding]:
    """Trainable weights never get a gradient, and DDP is told not to look for such, so it waits for them."""
    if unused := _never_used(evidence):
        yield finding(
            "fail",
            f"DDP will wait for the gradients of {quoted(unused, 2)}, which never come.",
            "`ddp_find_unused_parameters` is off, as it is by default with gradient checkpointing.",
            "Freeze those weights, or have DDP look for them.",
            FIND_UNUSED,
            remedy=Remedy("set_argument", {"name": "ddp_find_unused_parameters", "value": True}),
        )


@rule("stream-shards-uneven", "ranks")
def stream_shards_uneven(evidence: Evidence) -> Iterator[Finding]:
    """Each rank streams its own share, and the shares differ in length.

    The rank with the shortest ends its epoch, and evaluates or saves, while the others are still training.
    """
    counts = [lane.stream_batches for lane in evidence.ranks.lanes]
    if len(set(counts)) > 1 and None not in counts:
        by_epoch = [name for name in ("eval", "save", "logging") if evidence.arguments[f"{name}_strategy"] == "epoch"]
        yield finding(
            "fail" if by_epoch else "info",
            "The ranks' shards of the stream are uneven"
            + (", so they will hang at the first epoch's end." if by_epoch else "."),
            f"They have {listing(counts, 8)} batches."
            + (f' With `{by_epoch[0]}_strategy="epoch"`, one rank goes there alone.' if by_epoch else ""),
            "Let the main process deal the batches out, or evaluate, save and log by steps.",
            'TrainingArguments(..., accelerator_config={"dispatch_batches": True})',
        )


@rule("ranks-out-of-step", "ranks", covers=_is_ddp_complaint)
def ranks_out_of_step(evidence: Evidence) -> Iterator[Finding]:
    """The ranks issue different collectives, and would hang.

    Evaluating, saving under DeepSpeed and gathering must be done by every rank, not under `if rank == 0`.
    """
    lanes, mismatch = evidence.ranks.lanes, _mismatch(evidence)
    complaints = [_is_ddp_complaint(failure) for lane in lanes for failure in lane.failures]
    is_explained = _divergence(evidence) or _never_used(evidence) or not all(complaints)
    was_cut = any("out of step" not in why for lane in lanes if not lane.stuck_at for why in lane.missed.values())
    if mismatch and not is_explained and not was_cut and all(lane.is_done for lane in lanes):
        rows = [
            f"rank {lane.rank} has {row_numbers(lane.batch.rows[:1])}, which {lane.batch.reason}"
            for lane in lanes
            if lane.batch and lane.batch.reason.startswith("has")
        ]
        yield finding(
            "fail",
            "The ranks will hang, because they no longer do the same thing.",
            f"After {count(lanes[0].steps, 'step')}, {mismatch}." + f" In that step {listing(rows)}." * bool(rows),
            "Have every rank run the same code, and guard only the printing and writing with `is_world_process_zero`.",
            FIND_UNUSED * bool(complaints),
            place=next((lane.stuck_at.place for lane in lanes if lane.stuck_at and lane.stuck_at.place), None),
        )


@rule("ranks-weights-differ", "ranks")
def ranks_weights_differ(evidence: Evidence) -> Iterator[Finding]:
    """After a few steps the ranks hold different weights, and only the first rank's are saved.

    A loss that calls `self.model` in place of its `model` argument bypasses DDP, so no gradient is shared.
    """
    lanes = evidence.ranks.lanes
    if lanes and all(lane.checksums and not lane.failures for lane in lanes):
        if differing := [
            name for name, own in lanes[0].checksums.items() if any(lane.checksums.get(name) != own for lane in lanes)
        ]:
            yield finding(
                "fail" if len(differing) > len(lanes[0].checksums) / 2 else "warn",
                f"Each rank trains its own copy of {count(len(differing), 'weight')}.",
                f"After {count(lanes[0].steps, 'step')}, {quoted(differing, 2)} differ between the ranks.",
                "In `compute_loss`, call the `model` argument and not `self.model` or `model.module`. Change "
                "weights on every rank alike.",
            )


def hung(lane: Lane) -> bool:
    return bool(lane.stack) and not lane.is_done and lane.silent_seconds > STUCK_SECONDS


def _patience(evidence: Evidence) -> float:
    """How long a healthy rank may be silent. Nothing says how slow a model that was timed on a GPU is on the CPU."""
    if evidence.hardware.used == "cpu":
        return 3 * max(evidence.reached.get(stage, 0) for stage in ("train", "evaluate", "save"))
    return 60 if evidence.ranks.backend == "nccl" else math.inf


@rule("rank-stuck", "ranks")
def rank_stuck(evidence: Evidence) -> Iterator[Finding]:
    """The ranks had made no progress for a while when the budget ran out. The finding has every rank's stack."""
    lanes = evidence.ranks.lanes
    waiting = [lane for lane in lanes if not lane.is_done]
    if waiting and all(hung(lane) and lane.silent_seconds > _patience(evidence) for lane in waiting):
        found = finding(
            "warn",
            f"The ranks made no progress for {waiting[0].silent_seconds:.0f} s, and were stopped.",
            f"{listing(f'Rank {lane.rank} was in the {lane.stage} stage' for lane in waiting)}.",
            "Open the traceback: it has each rank's stack, the innermost call first.",
        )
        found.traceback = "\n\n".join(f"rank {lane.rank}\n{lane.stack}" for lane in lanes)
        yield found


@rule("rank-died", "ranks")
def rank_died(evidence: Evidence) -> Iterator[Finding]:
    """A rank's process ended without an exception. The system kills one that runs out of RAM."""
    for lane in [lane for lane in evidence.ranks.lanes if lane.exit_code is not None and lane.stage != "start"][:1]:
        code = lane.exit_code or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with the status {code}"
        yield finding(
            "warn",
            f"Rank {lane.rank} {how} in the {lane.stage} stage.",
            "Each rank holds its own copy of the model and the data, and in a check so does the kernel.",
            "Check the free RAM, and look for `os._exit` or native code in the callbacks.",
        )


@cause("attribute-of-wrapper")
def attribute_of_wrapper(failure: Failure, evidence: Evidence) -> Finding | None:
    """Your code reads an attribute from the `model` argument, which on several processes is a wrapper.

    `DistributedDataParallel` and `DataParallel` do not pass attributes through. In one process there is no wrapper.
    """
    frame = failure.inside("__getattr__")
    if (
        failure.kind != "AttributeError"
        or frame is None
        or not frame.owner.endswith("DataParallel")
        or failure.place is None
    ):
        return None
    name, user = frame.values["name"].text, next(f for f in reversed(failure.frames) if f.is_user)
    return finding(
        "fail",
        f"`{user.function}` reads `{name}` from the `{frame.owner}` wrapper.",
        "On several processes, `model` there is the wrapper, which does not pass attributes through.",
        "Read attributes from `self.model`, and keep calling `model` for the forward pass.",
        f"self.model.{name}",
    )
