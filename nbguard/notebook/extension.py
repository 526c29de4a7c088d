"""What `%load_ext` adds and `%unload_ext` removes."""

from __future__ import annotations

from typing import Any

from nbguard import guard, withholding
from nbguard.fixes import patches
from nbguard.isolation.scratch import clear_abandoned
from nbguard.notebook.magics import GuardMagics


def load(shell: Any) -> None:
    shell.register_magics(GuardMagics)
    for message in clear_abandoned():
        print(message)


def unload(shell: Any) -> None:
    guard.switch_off()
    patches.remove()
    withholding.lift()
    manager = shell.magics_manager
    if (magics := manager.registry.pop(GuardMagics.__name__, None)) is not None:
        for kind, table in magics.magics.items():
            for name in table:
                manager.magics[kind].pop(name, None)
