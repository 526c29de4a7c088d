"""How the run is, or will be, spread over processes."""

from __future__ import annotations

from typing import Any

from nbguard import compat
from nbguard.evidence import Evidence
from nbguard.evidence.distributed import DeepSpeed, Ranks
from nbguard.inspection.deepspeed.resolving import Context, resolve
from nbguard.rehearsal.steering import real_schedule

ATTRIBUTES_WITH_SIZE = ("hidden_size", "hidden_sizes")


def _hidden_size(model: Any) -> int | None:
    config = getattr(model, "config", None)
    sizes = (
        getattr(part, name, None)
        for part in (config, getattr(config, "text_config", None))
        for name in ATTRIBUTES_WITH_SIZE
    )
    return next((max(size) if isinstance(size, list | tuple) else size for size in sizes if size), None)


def _steps(trainer: Any, evidence: Evidence, world_size: int) -> int | None:
    """None where only the Trainer's own loader can tell."""
    arguments, data = evidence.arguments, trainer.train_dataset
    if arguments["max_steps"] > 0:
        return int(arguments["max_steps"])
    if not hasattr(data, "__len__") or compat.prepares_its_data(trainer) or arguments["dataloader_drop_last"]:
        return None
    return real_schedule(arguments, -(-len(data) // (arguments["per_device_train_batch_size"] * world_size)), 0).total


def read_deepspeed(trainer: Any, evidence: Evidence, world_size: int) -> DeepSpeed | None:
    args = trainer.args
    if not args.deepspeed:
        return None
    steps, built = _steps(trainer, evidence, world_size), args.hf_deepspeed_config.config
    warmup = None if steps is None else compat.deepspeed_warmup(args.get_warmup_steps(steps))
    context = Context(
        world_size, evidence.arguments, built, _hidden_size(trainer.model), steps, warmup, not evidence.model.is_peft
    )
    return resolve(args.deepspeed, context)


def read_ranks(trainer: Any, evidence: Evidence, count: int) -> Ranks:
    args, model = trainer.args, trainer.model
    strategy = "FSDP" if trainer.is_fsdp_enabled else "DDP" if count > 1 and args.device.type != "xla" else ""
    if trainer.is_deepspeed_enabled:
        strategy = f"ZeRO-{trainer.accelerator.state.deepspeed_plugin.zero_stage}"
    checkpoints = evidence.uses_checkpointing or getattr(model, "is_gradient_checkpointing", False)
    by_default = not (checkpoints and evidence.model.is_pretrained and not evidence.model.is_peft)
    return Ranks(
        count, strategy, by_default if args.ddp_find_unused_parameters is None else args.ddp_find_unused_parameters
    )


def launcher_command(count: int) -> str:
    return f"torchrun --nproc_per_node {count} -m nbguard run your_script.py"
