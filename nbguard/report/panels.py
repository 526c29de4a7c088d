"""The folded sections under the findings."""

from __future__ import annotations

from nbguard.evidence import TRAIN, Evidence
from nbguard.report.model import Panel
from nbguard.report.words import amount, count


def seconds_until(evidence: Evidence, step: int) -> float:
    return 0.0


def _devices(evidence: Evidence) -> Panel | None:
    devices, model = evidence.learning.devices, evidence.model
    if "model" not in devices:
        return None
    parts = [f"model {amount(model.parameters)} on {devices['model']}"]
    parts += [f"{name} {devices[name]}" for name in ("optimizer", "batches") if devices.get(name)]
    return Panel("Devices", " · ".join(parts))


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
    if evidence.run is None:
        return None
    curve = [[step, rate] for step, rate in evidence.learning.rates]
    return Panel("Forecast", count(evidence.run.total, "step"), curve=curve)


def all_of(evidence: Evidence) -> list[Panel]:
    return [panel for build in (_devices, _batch, _forecast) if (panel := build(evidence))]
