"""The panel of devices."""

from __future__ import annotations

from collections import Counter

from nbguard.evidence.hardware import Device, Holding
from nbguard.report.model import Panel
from nbguard.report.words import amount, listing, size

MOST_ROWS = 28
WEIGHTS = ("trainable", "frozen")


def _where(holdings: list[Holding], *what: str) -> str:
    return listing(dict.fromkeys(holding.device for holding in holdings if holding.what in what), 3)


def _gauges(devices: list[Device], holdings: list[Holding]) -> list[list[object]]:
    held: Counter[str] = Counter()
    for holding in holdings:
        held[holding.device.partition(" ")[0]] += holding.size
    known = {device.name: device for device in devices}
    gauges: list[list[object]] = []
    for name in dict.fromkeys([*known, *held]):
        device = known.get(name, Device(name, ""))
        about = f" ({device.kind} {device.model})" if device.kind else ""
        capacity = f" of {size(device.memory)}" if device.memory else ""
        share = held[name] / (device.memory or max(held.values(), default=0) or 1)
        gauges.append([f"{name}{about}: {size(held[name])}{capacity}", round(share, 4)])
    return gauges


def panel(
    title: str, devices: list[Device], holdings: list[Holding], tied: list[list[str]], peak: int | None = None
) -> Panel:
    weights = [holding for holding in holdings if holding.what in WEIGHTS]
    parts = []
    if weights:
        dtypes = listing(dict.fromkeys(holding.dtype for holding in weights), 2)
        parts.append(f"model {amount(sum(h.elements for h in weights))} {dtypes} on {_where(holdings, *WEIGHTS)}")
    parts += [
        f"{name} {at}"
        for name, what in (("optimizer", "optimizer state"), ("batches", "batch"))
        if (at := _where(holdings, what))
    ]
    parts += [f"peak {size(peak)}"] if peak else []
    ordered = sorted(holdings, key=lambda holding: holding.what not in WEIGHTS)
    shown = sorted(holdings, key=lambda holding: -holding.size)[:MOST_ROWS]
    rows = [[h.part or "all", h.what, h.device, h.dtype, size(h.size)] for h in ordered if h in shown]
    notes = [f"Tied, and counted once: {listing(f'`{name}`' for name in group)}." for group in tied[:3]]
    if rest := [holding for holding in holdings if holding not in shown]:
        notes.append(f"{len(rest)} smaller parts, of {size(sum(h.size for h in rest))} in all, are not listed.")
    summary = " · ".join(parts) or listing((f"{device.kind} {device.model}" for device in devices), 4)
    return Panel(
        title, summary, ["part", "what", "device", "type", "size"], rows, _gauges(devices, holdings), notes=notes
    )
