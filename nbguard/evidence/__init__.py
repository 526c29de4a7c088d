"""What the stages saw, as plain data. Rules read it, and ranks send it home."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from nbguard.evidence.data import Data, TokenRow
from nbguard.evidence.distributed import DeepSpeed, Ranks
from nbguard.evidence.failures import Failure
from nbguard.evidence.hardware import Hardware, Xla
from nbguard.evidence.loop import Evaluation, Learning, Reload, Restore, Run
from nbguard.evidence.setup import Checkpoint, Model, Notebook, Tail, Tokenizer

TRAIN = "train_dataset"


@dataclass
class Evidence:
    arguments: dict[str, Any] = field(default_factory=dict)
    model: Model = field(default_factory=Model)
    tokenizer: Tokenizer | None = None
    notebook: Notebook = field(default_factory=Notebook)
    tail: Tail = field(default_factory=Tail)
    resume_from: Checkpoint | None = None
    folder: Checkpoint | None = None  # one that is checked on its own
    resume_asked: bool = False
    output_problem: str = ""
    hardware: Hardware = field(default_factory=Hardware)
    deepspeed: DeepSpeed | None = None
    ranks: Ranks = field(default_factory=Ranks)

    data: dict[str, Data] = field(default_factory=dict)
    run: Run | None = None
    learning: Learning = field(default_factory=Learning)
    evaluation: Evaluation = field(default_factory=Evaluation)
    xla: Xla | None = None
    checkpoint: Checkpoint | None = None
    save_seconds: float = 0.0
    saved_by_model: Checkpoint | None = None  # what a later `model.save_pretrained` writes
    reload: Reload | None = None
    restore: Restore = field(default_factory=Restore)
    failures: list[Failure] = field(default_factory=list)

    reached: dict[str, float] = field(default_factory=dict)  # stage: seconds
    missed: dict[str, str] = field(default_factory=dict)  # stage: why
    gaps: list[str] = field(default_factory=list)  # nbguard's own failures
    limits: list[str] = field(default_factory=list)  # what it knowingly left out

    @property
    def sample(self) -> list[TokenRow]:
        return self.data[TRAIN].sample if TRAIN in self.data else []

    @property
    def uses_checkpointing(self) -> bool:
        return any(self.arguments.get(f"{word}_checkpointing") for word in ("activation", "gradient"))
