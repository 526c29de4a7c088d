"""The DeepSpeed configuration, the paths that rows take through the model, and what each rank did."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbguard.evidence.failures import Batch, Failure
from nbguard.report.model import Place


@dataclass
class Problem:
    """`correction` maps key paths to their new values. None removes a key."""

    kind: str
    path: str
    message: str
    stops: bool
    correction: dict[str, Any] = field(default_factory=dict)
    is_safe: bool = False


@dataclass
class Setting:
    path: str
    written: Any
    resolved: Any
    origin: str = ""


@dataclass
class DeepSpeed:
    name: str
    world_size: int = 1
    written: dict[str, Any] | None = None
    stage: int = 0
    settings: list[Setting] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


@dataclass
class Path:
    """The modules with weights that a batch runs, in order."""

    batch: Batch
    modules: list[str]
    trainable: list[str]
    expected: float  # how many such batches the run will draw


@dataclass
class Collective:
    operation: str
    stage: str = ""
    sizes: list[int] = field(default_factory=list)
    module: str = ""
    place: Place | None = field(default=None, compare=False)  # ranks may get to one collective from different lines


@dataclass
class Lane:
    rank: int
    stage: str = "start"
    steps: int = 0
    collectives: int = 0
    batch: Batch | None = None
    stuck_at: Collective | None = None  # where the ranks no longer agreed
    failures: list[Failure] = field(default_factory=list)
    missed: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    stream_batches: int | None = None
    is_done: bool = False
    exit_code: int | None = None
    stack: str = ""
    silent_seconds: float = 0.0


@dataclass
class Ranks:
    count: int = 1
    strategy: str = ""  # DDP, FSDP, or ZeRO-0 to ZeRO-3
    finds_unused: bool = True
    backend: str = ""
    were_started: bool = False  # by the check, and not by a launcher
    paths: list[Path] = field(default_factory=list)
    lanes: list[Lane] = field(default_factory=list)
