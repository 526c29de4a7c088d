"""Keeps secrets out of reports, since notebooks get shared."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "[hidden]"
SECRET_NAME = re.compile(
    r"(^|[_.-])((hub|hf|auth|access|api|github|hub_auth)_token|api_?key|(access|secret)_key|secret|passw(or)?d)$"
    r"|^token$",
    re.I,
)
SECRET_VARIABLE = re.compile(r"TOKEN$|SECRET|PASSW|API_?KEY|ACCESS_KEY")
KNOWN_FORMS = re.compile(r"\b(hf_|ghp_|wandb_v1_)[A-Za-z0-9]{16,}\w*|\bsk-[\w-]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
ASSIGNED = re.compile(r"""(?P<name>[\w.-]+)(?P<between>["']?\]?\s*[=:]\s*)(?P<quote>["'])[^"'\n]{6,}(?P=quote)""")
SHORTEST = 6  # a shorter value, such as "true", would blank out ordinary words


def secrets_in(settings: Mapping[Any, Any]) -> set[str]:
    found = set()
    for name, value in settings.items():
        if isinstance(value, dict) and len(value) < 100:
            found |= secrets_in({key: item for key, item in value.items() if not isinstance(item, dict)})
        elif isinstance(value, str) and len(value) >= SHORTEST and SECRET_NAME.search(str(name)):
            found.add(value)
    return found


def redacted(data: Any, secrets: Iterable[str]) -> Any:
    """JSON-like data with every secret blanked out of every string."""
    variables = [value for name, value in os.environ.items() if SECRET_VARIABLE.search(name) and len(value) >= SHORTEST]
    known = sorted({*secrets, *variables}, key=len, reverse=True)

    def hide_assigned(match: re.Match[str]) -> str:
        kept = f"{match['name']}{match['between']}{match['quote']}{HIDDEN}{match['quote']}"
        return kept if SECRET_NAME.search(match["name"]) else match[0]

    def clean(item: Any) -> Any:
        if isinstance(item, str):
            for secret in known:
                item = item.replace(secret, HIDDEN)
            return ASSIGNED.sub(hide_assigned, KNOWN_FORMS.sub(HIDDEN, item))
        if isinstance(item, dict):
            return {key: clean(value) for key, value in item.items()}
        return [clean(part) for part in item] if isinstance(item, list | tuple) else item

    return clean(data)
