"""`%nbguard devices`: the machine, and where the notebook's models lie."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from nbguard import session
from nbguard.inspection.devices import machine_devices
from nbguard.report import placement
from nbguard.report.model import Report
from nbguard.report.words import count


def _models(namespace: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Each with its optimizer, if it has one. A part of another model is not listed again."""
    found = {f"{name}.model": (t.model, t.optimizer) for name, t in session.trainers_in(namespace).items()}
    torch = sys.modules.get("torch")
    for name, value in list(namespace.items()) if torch else ():
        if torch and issubclass(type(value), torch.nn.Module) and not name.startswith("_"):
            if not any(value is part for model, _ in found.values() for part in model.modules()):
                found[name] = value, None
    return found


def devices_report(namespace: Mapping[str, Any]) -> Report:
    devices, panels = machine_devices(), []
    for name, (model, optimizer) in _models(namespace).items():
        from nbguard.inspection.placement import holdings
        from nbguard.inspection.setup import tied_names

        if held := holdings(model, optimizer):
            panels.append(placement.panel(name, devices, held, tied_names(model)))
    headline = f"{count(len(panels), 'model')}, on a machine with {count(len(devices) - 1, 'accelerator')}."
    return Report(headline, panels=panels or [placement.panel("Devices", devices, [], [])])
