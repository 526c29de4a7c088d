"""The save, reload and resume stages, in the scratch folder."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from transformers import DefaultFlowCallback, Trainer

from nbguard import compat
from nbguard.inspection.checkpoint import checkpoints_in, read_checkpoint
from nbguard.isolation.tensors import byte_count
from nbguard.patching import passing_on
from nbguard.rehearsal.learning import unwrapped
from nbguard.rehearsal.recorder import Recorder
from nbguard.rehearsal.reload import reload_checkpoint
from nbguard.report.words import size

MOST_MIRRORED_FILES, LARGEST_MIRRORED = 200, 2**20


def mirror(real: Path, scratch: Path) -> None:
    """A callback may count on the folders and small files that are already under `output_dir`."""
    scratch.mkdir(parents=True, exist_ok=True)
    left = MOST_MIRRORED_FILES
    for folder, folders, files in os.walk(real):
        folders[:] = [name for name in folders if not name.startswith(("checkpoint-", "."))]
        target = scratch / Path(folder).relative_to(real)
        with contextlib.suppress(OSError):
            target.mkdir(exist_ok=True)
            for name in files[: max(left, 0)]:
                if Path(folder, name).stat().st_size <= LARGEST_MIRRORED:
                    shutil.copyfile(Path(folder, name), target / name)
        if (left := left - len(files) - 1) <= 0:
            return


class Saving:
    def __init__(self, trainer: Any, tokenizer: Any, recorder: Recorder) -> None:
        self._trainer, self._tokenizer, self._recorder = trainer, tokenizer, recorder
        self.inputs: Mapping[str, Any] | None = None
        self.last: Path | None = None
        self.has_failed = False

    def _has_room(self) -> bool:
        trainer, scratch = self._trainer, self._recorder.scratch
        trainable = byte_count(parameter for parameter in trainer.model.parameters() if parameter.requires_grad)
        weights = trainable if self._recorder.evidence.model.is_peft else byte_count(trainer.model.parameters())
        needed = weights + 2 * trainable * (not trainer.args.save_only_model)
        if needed > scratch.free_bytes():
            reason = f"a checkpoint takes about {size(needed)}, and the scratch disk has {size(scratch.free_bytes())}"
            self._recorder.miss("save", f"{reason}; set TMPDIR to a larger one")
        return needed <= scratch.free_bytes()

    def save_checkpoint(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        folder = compat.checkpoint_folder(self._trainer)
        if self._save(lambda: passing_on(real, *args, **kwargs), folder, "saving a checkpoint"):
            self.last = folder

    def save_model(self) -> None:
        """For a run that keeps no checkpoints and saves in the lines after `train()`."""
        folder = self._recorder.scratch.path / "final"
        self._save(lambda: passing_on(self._trainer.save_model, str(folder)), folder, "saving the model")

    def save_pretrained(self) -> None:
        """Where the model's own save can differ from the Trainer's, and the lines after `train()` call it as it is."""
        trainer, recorder, tail = self._trainer, self._recorder, self._recorder.evidence.tail
        call = tail.call("model", "save_pretrained", "push_to_hub")
        if call is None or "state_dict" in call.keywords or tail.call("model", "cpu", "to") or recorder.skips("save"):
            return
        if (trainer.args.device.type == "xla" or trainer.is_deepspeed_enabled) and hasattr(
            trainer.model, "save_pretrained"
        ):
            folder = recorder.scratch.path / "pretrained"
            with recorder.attempt("finish", "save_pretrained"):
                passing_on(trainer.model.save_pretrained, folder)
                recorder.evidence.saved_by_model = read_checkpoint(folder)

    def _save(self, save: Callable[[], None], folder: Path, where: str) -> bool:
        recorder, evidence = self._recorder, self._recorder.evidence
        self.has_failed = True
        if recorder.skips("save") or not self._has_room():
            return False
        started = time.perf_counter()
        with recorder.attempt("save", where) as attempt:
            save()
        evidence.save_seconds = time.perf_counter() - started
        self.has_failed = attempt.failure is not None
        if self.has_failed or not folder.is_dir() or not self._trainer.args.should_save:
            return not self.has_failed and folder.is_dir()
        evidence.checkpoint = read_checkpoint(folder)
        if evidence.reload is None and self._trainer.args.world_size == 1 and not recorder.skips("reload"):
            with recorder.in_stage("reload"), recorder.optional("reloading the checkpoint"):
                evidence.reload = reload_checkpoint(self._trainer, evidence.checkpoint, self._tokenizer, self.inputs)
        return True

    def stand_in_for_save(self) -> None:
        """A callback may look for the checkpoint of a save that was not repeated."""
        folder = compat.checkpoint_folder(self._trainer)
        if self.last is not None and self.last.is_dir() and not folder.exists():
            with contextlib.suppress(OSError):
                shutil.copytree(self.last, folder, copy_function=os.link)

    def resume(self, steer: Callable[[int], None]) -> None:
        trainer, recorder = self._trainer, self._recorder
        folders = checkpoints_in(trainer.args.output_dir)
        if self.last is None or not folders or trainer.args.save_only_model or recorder.skips("resume"):
            return
        if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled or trainer.args.world_size > 1:
            recorder.miss("resume", "a distributed engine cannot be started twice in one process")
            return
        checkpoint = read_checkpoint(self.last if self.last.is_dir() else folders[0])
        steer(checkpoint.step or 0)
        handler = trainer.callback_handler
        handler.callbacks = [callback for callback in handler.callbacks if isinstance(callback, DefaultFlowCallback)]
        trainer.args.load_best_model_at_end = trainer.args.eval_on_start = False
        unwrapped(trainer.optimizer).state.clear()
        with recorder.attempt("resume", "resuming from the checkpoint"):
            passing_on(Trainer.train, trainer, resume_from_checkpoint=checkpoint.path)
