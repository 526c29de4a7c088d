"""Reads a checkpoint folder from its file names and headers. Nothing is unpickled, and no weights are loaded."""

from __future__ import annotations

import json
import re
import zipfile
from pathlib import Path
from typing import Any

import safetensors

from nbguard.evidence.setup import Checkpoint

WEIGHTS = re.compile(r"(adapter_model|model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
VOCABULARY = re.compile(r"tokenizer\.(json|model)|vocab\.(txt|json)|tekken\.json|.*\.(spm|tiktoken)|.*piece.*\.model")
STATE = "trainer_state.json"
LFS_POINTER = b"version https://git-lfs"
ZIP_START = b"PK"


def _read_file(path: Path, checkpoint: Checkpoint) -> Any:
    """Notes what is wrong with the file, and gives the content of a JSON one."""
    with path.open("rb") as file:
        start = file.read(len(LFS_POINTER))
    if start == LFS_POINTER:
        checkpoint.damaged[path.name] = "is a Git LFS pointer, not the file itself"
    elif not start and (path.suffix in (".json", ".pt") or WEIGHTS.fullmatch(path.name)):
        checkpoint.damaged[path.name] = "is empty"
    elif path.suffix == ".safetensors":
        try:
            with safetensors.safe_open(path, "numpy") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
                checkpoint.tensors |= shapes if WEIGHTS.fullmatch(path.name) else {}
        except safetensors.SafetensorError as error:
            checkpoint.damaged[path.name] = f"is cut off or damaged ({error})"
    elif path.suffix in (".bin", ".pt", ".pth") and start.startswith(ZIP_START) and not zipfile.is_zipfile(path):
        checkpoint.damaged[path.name] = "is cut off"
    elif path.suffix == ".json" and path.name != "tokenizer.json":
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            checkpoint.damaged[path.name] = f"is not valid JSON ({error})"
    return None


def read_checkpoint(folder: str | Path) -> Checkpoint:
    path = Path(folder)
    checkpoint = Checkpoint(str(folder), exists=path.exists(), is_file=path.is_file())
    if not path.is_dir():
        return checkpoint
    files = sorted(entry for entry in path.rglob("*") if entry.is_file())
    checkpoint.files = {entry.relative_to(path).as_posix(): entry.stat().st_size for entry in files}
    contents = {entry.name: _read_file(entry, checkpoint) for entry in files if entry.parent == path}
    settings = {name: content for name, content in contents.items() if isinstance(content, dict)}
    for name, index in settings.items():
        if name.endswith(".index.json"):
            for shard in sorted(set(index.get("weight_map", {}).values()) - contents.keys()):
                checkpoint.damaged[shard] = f"is listed in {name} but missing"
    checkpoint.has_weights = any(map(WEIGHTS.fullmatch, contents)) or any(
        name.endswith("/adapter_config.json") for name in checkpoint.files
    )
    checkpoint.is_adapter = "adapter_config.json" in contents
    tokenizer_class = str(settings.get("tokenizer_config.json", {}).get("tokenizer_class"))
    needs_no_file = tokenizer_class.startswith(("ByT5", "Canine", "Perceiver"))
    checkpoint.has_vocabulary = needs_no_file or any(map(VOCABULARY.fullmatch, contents))
    config = settings.get("config.json", {})
    checkpoint.reads_text = "vocab_size" in config or "text_config" in config
    checkpoint.has_zero_shards = any(name.endswith("_optim_states.pt") for name in checkpoint.files)
    step = settings.get(STATE, {}).get("global_step")
    checkpoint.step = step if isinstance(step, int) else None
    has_optimizer = checkpoint.has_zero_shards or any("optimizer" in name for name in checkpoint.files)
    needs = {"the weights": checkpoint.has_weights or checkpoint.has_zero_shards, STATE: STATE in contents}
    needs |= {"optimizer.pt": has_optimizer, "scheduler.pt": "scheduler.pt" in contents or checkpoint.has_zero_shards}
    checkpoint.missing_for_resume = [name for name, present in needs.items() if not present]
    return checkpoint


def checkpoints_in(folder: str | Path) -> list[Path]:
    """The newest first."""
    found = [path for path in Path(folder).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted((path for path in found if path.is_dir()), key=lambda path: -int(path.name.rpartition("-")[2]))


def read_for_resuming(given: object, output_dir: str, shapes: dict[str, tuple[int, ...]]) -> Checkpoint:
    """`given` is what `train()` got. `shapes` are those of the live model's tensors."""
    if given is True and not checkpoints_in(output_dir):
        return Checkpoint(output_dir, exists=False)
    checkpoint = read_checkpoint(checkpoints_in(output_dir)[0] if given is True else str(given))
    if checkpoint.damaged or checkpoint.missing_for_resume:
        nearby = [*checkpoints_in(checkpoint.path), *checkpoints_in(Path(checkpoint.path).parent)]
        whole = (other for other in map(read_checkpoint, nearby) if not other.damaged and not other.missing_for_resume)
        checkpoint.whole_alternative = next((other.path for other in whole), "")
    checkpoint.misfits = [
        f"`{name}` is {list(shape)} there and {list(shapes[name])} in the model"
        for name, shape in checkpoint.tensors.items()
        if shapes.get(name, shape) != shape
    ]
    return checkpoint
