"""The folded sections under the findings."""

from __future__ import annotations

import json

from nbguard.evidence import TRAIN, Evidence
from nbguard.forecast import forecast
from nbguard.report import placement
from nbguard.report.model import Panel
from nbguard.report.words import count, duration, listing, size
from nbguard.rules.phrases import row_numbers
from nbguard.rules.ranks import doing

METHOD = (
    "Times are those of the rehearsed batches nearest in size to the data's average, scaled to it. Expect them to be "
    "within about a quarter. Generation varies more, since its length changes as the model learns."
)


def _devices(evidence: Evidence) -> Panel | None:
    hardware = evidence.hardware
    if not hardware.holdings:
        return None
    return placement.panel("Devices", hardware.devices, hardware.holdings, evidence.model.tied, hardware.peak)


def _batch(evidence: Evidence) -> Panel | None:
    data = evidence.data.get(TRAIN)
    if data is None or not data.plan:
        return None
    rows = [[name, str(value)] for name, value in data.plan[0].values.items()]
    marked = any(trained for _, trained in data.decoded)
    summary = "one collated row, decoded" + ", with the trained-on tokens marked" * marked
    summary = summary if data.decoded else f"{count(len(data.plan[0].rows), 'row')} as the model gets them"
    return Panel("Batch", summary, ["key", "type and shape"], rows, spans=[list(span) for span in data.decoded])


def _forecast(evidence: Evidence) -> Panel | None:
    if (expected := forecast(evidence)) is None:
        return None
    run, free, gathered = expected.run, evidence.hardware.free_disk, evidence.evaluation.gathered_bytes
    summary = [
        count(run.total - run.start, "step") + (f", about {duration(expected.seconds)}" if expected.step else "")
    ]
    rows = [["a step", f"{expected.step:.3g} s"]] if expected.step else []
    for name, first, times, seconds in (
        ("evaluations", run.first_evaluation, run.evaluations, expected.evaluation),
        ("saves", run.first_save, run.saves, expected.save),
    ):
        if first:
            timing = (
                f", {duration(expected.seconds_until(first))} in; {duration(seconds)} each" if expected.step else ""
            )
            rows.append([name, f"{times:,}, the first at step {first:,}{timing}"])
    rows += [["an evaluation gathers", size(gathered)]] * bool(gathered)
    notes = [METHOD if expected.step else "No time is forecast: no step could be timed, as XLA computes out of sight."]
    if expected.checkpoint and expected.kept:
        needed = size(expected.checkpoint * expected.kept)
        summary.append(
            f"{count(expected.kept, 'checkpoint')}, {needed}" + ("" if free is None else f" of {size(free)} free")
        )
        rows.append(["a checkpoint", size(expected.checkpoint)])
        notes += ["`output_dir` is on a mounted drive, whose speed and free space are unknown."] * (free is None)
    curve = [[step, rate] for step, rate in evidence.learning.rates]
    return Panel(
        "Forecast",
        " · ".join(summary),
        ["what", "expected"],
        rows,
        curve=curve,
        notes=notes[: 2 * bool(evidence.learning.steps)],
    )


def _xla(evidence: Evidence) -> Panel | None:
    if (xla := evidence.xla) is None or not xla.compilations:
        return None
    names = [*(f"batch {number + 1}" for number in range(len(xla.compilations))), "evaluation"]
    counts = zip(names, [*xla.compilations, xla.evaluation_compilations], [*xla.fallbacks, xla.evaluation_fallbacks])
    rows = [[name, str(n), ", ".join(f"{op} × {times}" for op, times in ops.items())] for name, n, ops in counts]
    summary = f"compilations by batch: {listing(xla.compilations, 16)}, on the {evidence.hardware.xla_backend} backend"
    note = "The first three steps and the first log, evaluation and save compile in any run."
    return Panel("XLA", summary, ["part", "compilations", "fallbacks"], rows, notes=[note])


def _deepspeed(evidence: Evidence) -> Panel | None:
    if (config := evidence.deepspeed) is None or config.written is None:
        return None
    rows = [[s.path, json.dumps(s.written), json.dumps(s.resolved) * bool(s.origin), s.origin] for s in config.settings]
    summary = f"ZeRO stage {config.stage}, resolved for {count(config.world_size, 'process', 'processes')}"
    return Panel("DeepSpeed", summary, ["key", "written", "resolved", "from"], rows)


def _ranks(evidence: Evidence) -> Panel | None:
    ranks = evidence.ranks
    if not ranks.lanes:
        return None
    rows = []
    for lane in ranks.lanes:
        outcome = (
            lane.failures[0].kind
            if lane.failures
            else doing(lane.stuck_at).replace("`", "")
            if lane.is_done
            else f"stopped in {lane.stage}"
        )
        batch = row_numbers(list(dict.fromkeys(lane.batch.rows))) if lane.batch else ""
        rows.append([f"rank {lane.rank}", str(lane.steps), str(lane.collectives), batch, outcome])
    summary = f"{ranks.count} processes under {ranks.strategy}, on {ranks.backend}"
    notes = [
        f"Stack of rank {lane.rank}: {'; '.join(lane.stack.splitlines()[:6])}" for lane in ranks.lanes if lane.stack
    ]
    return Panel("Ranks", summary, ["lane", "steps", "collectives", "last batch", "at the end"], rows, notes=notes)


def all_of(evidence: Evidence) -> list[Panel]:
    return [panel for build in (_devices, _xla, _deepspeed, _ranks, _batch, _forecast) if (panel := build(evidence))]
