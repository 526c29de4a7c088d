"""Check a Hugging Face Trainer in seconds, before a run of hours.

Importing this imports neither torch nor transformers.
"""

from __future__ import annotations

from typing import Any

from nbguard.api import check, last_report, patch, unpatch
from nbguard.errors import CheckFailed, UsageError
from nbguard.report.model import Report

__version__ = "0.1.0"
__all__ = ["CheckFailed", "Report", "UsageError", "check", "last_report", "patch", "unpatch"]


def load_ipython_extension(shell: Any) -> None:
    from nbguard.notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: Any) -> None:
    from nbguard.notebook import extension

    extension.unload(shell)
