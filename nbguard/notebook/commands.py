"""The words of `%nbguard`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from nbguard import guard, options, rules, session
from nbguard.errors import CheckFailed, UsageError
from nbguard.fixes import patches
from nbguard.overview import devices_report

Namespace = Mapping[str, Any]


def on(words: list[str], namespace: Namespace) -> None:
    """on [FLAGS]: check before every train() in this kernel, with the flags of %%trainer_check"""
    parser = options.Parser(prog="%nbguard on", add_help=False, allow_abbrev=False)
    options.add_flags(parser)
    guard.switch_on(options.from_flags(parser.parse_args(words)), namespace)
    print("nbguard now checks before every train(), and stops it if the verdict is fail.")


def off(words: list[str], namespace: Namespace) -> None:
    """off: stop doing so"""
    guard.switch_off()
    print("nbguard no longer checks before train().")


def patch(words: list[str], namespace: Namespace) -> None:
    """patch [decode] [metrics]: switch patches on"""
    patches.apply(words, session.trainers_in(namespace).values())
    print(*patches.listing(), sep="\n")


def unpatch(words: list[str], namespace: Namespace) -> None:
    """unpatch [decode] [metrics]: switch patches off"""
    patches.remove(words)
    print(*patches.listing(), sep="\n")


def devices(words: list[str], namespace: Namespace) -> None:
    """devices: the machine's devices, and what lies on each"""
    session.view().show(devices_report(namespace))


def explain(words: list[str], namespace: Namespace) -> None:
    """explain [CODE]: a rule's page, or the cause of the last exception"""
    if words:
        print(rules.page_of(words[0]))
    elif (error := getattr(sys, "last_value", None)) is None:
        raise UsageError("No exception has been raised yet. For a rule's page, add its code.")
    elif isinstance(error, CheckFailed) and session.latest is not None:
        session.view().show(session.latest)
    else:
        session.report_on(error, options.Options(), namespace, session.view())


COMMANDS: dict[str, Callable[[list[str], Namespace], None]] = {
    command.__name__: command for command in (on, off, patch, unpatch, devices, explain)
}


def help_text() -> str:
    lines = [f"%nbguard {command.__doc__}" for command in COMMANDS.values()]
    return "\n".join(["Alone, it lists what is switched on.", "", *lines])


def run(words: list[str], namespace: Namespace) -> None:
    if not words:
        print(f"guard: {'on' if guard.is_on() else 'off'} (a check before every train())", *patches.listing(), sep="\n")
        return
    options.require_known(words[0], COMMANDS, "command of %nbguard", f"It takes {', '.join(COMMANDS)}.")
    COMMANDS[words[0]](words[1:], namespace)
