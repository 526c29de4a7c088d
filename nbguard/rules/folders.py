"""A checkpoint folder on its own, as `nbguard checkpoint` reads it."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from nbguard.evidence import Evidence
from nbguard.evidence.setup import Checkpoint
from nbguard.report.model import Finding
from nbguard.report.words import listing
from nbguard.rules.registry import finding, rule

FOR_RESUMING = ("optimizer", "scheduler", "rng_state", "trainer_state", "scaler", "training_args")


def _damage(folder: Checkpoint, for_resuming: bool) -> list[str]:
    return [f"`{name}` {how}" for name, how in folder.damaged.items() if name.startswith(FOR_RESUMING) == for_resuming]


@rule("folder-cannot-be-loaded", "reload")
def folder_cannot_be_loaded(evidence: Evidence) -> Iterator[Finding]:
    """`from_pretrained` will fail on this path, or load nothing.

    It is a file and not its folder, a Git LFS pointer, a cut-off or missing shard, an empty adapter, or ZeRO shards
    that were never gathered.
    """
    if (folder := evidence.folder) is None:
        return
    empty = [name for name, shape in folder.tensors.items() if 0 in shape]
    if folder.is_file:
        detail, advice = (
            "It is a file, which would be read as the JSON config.",
            f"Pass its folder, `{Path(folder.path).parent}`.",
        )
    elif damage := _damage(folder, for_resuming=False):
        detail = f"{listing(damage)}."
        advice = (
            "Run `git lfs pull` there."
            if "LFS" in detail
            else "Copy or download it again, or use an earlier checkpoint."
        )
    elif not folder.has_weights and folder.has_zero_shards:
        detail, advice = (
            "It holds ZeRO shards that were never gathered.",
            "Run `python zero_to_fp32.py . . --safe_serialization` in it.",
        )
    elif not folder.has_weights:
        detail = "It holds no weights file."
        advice = (
            f"Pass one of its checkpoints, such as `{folder.whole_alternative}`."
            if folder.whole_alternative
            else "Pass the folder that was saved to."
        )
    elif empty or (folder.is_adapter and not folder.tensors and "adapter_model.safetensors" in folder.files):
        detail = (
            f"The {'adapter' if folder.is_adapter else 'model'} is empty: {len(empty)} of its "
            f"{len(folder.tensors)} tensors have no values."
        )
        advice = "Save with `trainer.save_model`, which gathers partitioned weights first."
    elif not folder.is_adapter and "config.json" not in folder.files:
        detail = "It has weights but no `config.json`, as a plain torch module is saved."
        yield finding(
            "warn",
            f"`{folder.path}` cannot be loaded with `from_pretrained`.",
            detail,
            "Build the model, and call `load_state_dict`.",
        )
        return
    else:
        return
    yield finding("fail", f"`{folder.path}` cannot be loaded.", detail, advice)


@rule("folder-has-no-vocabulary", "reload")
def folder_has_no_vocabulary(evidence: Evidence) -> Iterator[Finding]:
    """A text model's folder holds no tokenizer. `AutoTokenizer` may build a near-empty one from it without a word."""
    if (folder := evidence.folder) and folder.reads_text and not folder.has_vocabulary:
        yield finding(
            "warn",
            f"`{folder.path}` has no vocabulary to decode with.",
            "Its model reads text, and none of its files is a tokenizer's.",
            "Save the tokenizer that it was trained with into it.",
            f"tokenizer.save_pretrained({folder.path!r})",
        )


@rule("folder-cannot-be-resumed", "resume")
def folder_cannot_be_resumed(evidence: Evidence) -> Iterator[Finding]:
    """A run cannot be continued from this folder. That is normal for a final model, and a warning for a checkpoint."""
    if (folder := evidence.folder) is None or not (folder.has_weights or folder.has_zero_shards):
        return
    problems = _damage(folder, for_resuming=True) + [f"it lacks {listing(folder.missing_for_resume)}"] * bool(
        folder.missing_for_resume
    )
    if problems:
        yield finding(
            "warn" if Path(folder.path).name.startswith("checkpoint-") or folder.step is not None else "info",
            f"A run cannot be resumed from `{folder.path}`.",
            f"In that folder, {listing(problems)}.",
            f"`{folder.whole_alternative}` is whole."
            if folder.whole_alternative
            else "Start a new run from its weights.",
        )
