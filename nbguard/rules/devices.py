"""Is the run on the accelerator, and will it fit in memory, on the disk and in the session?"""

from __future__ import annotations

from collections.abc import Iterator

from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.failures import Failure
from nbguard.evidence.hardware import Device
from nbguard.forecast import forecast
from nbguard.report.model import Finding, Remedy
from nbguard.report.words import count, duration, listing, quoted, size
from nbguard.rules.calls import operands, variables_like
from nbguard.rules.phrases import shapes
from nbguard.rules.registry import cause, finding, rule

KINDS = {"cuda": "CUDA", "mps": "MPS", "xla": "TPU"}


def _accelerator(evidence: Evidence) -> Device | None:
    hardware = evidence.hardware
    kind = None if hardware.xla_backend == "CPU" else KINDS.get(hardware.used)
    return next((device for device in hardware.devices if device.kind == kind), None)


@cause("out-of-memory")
def out_of_memory(failure: Failure, evidence: Evidence) -> Finding | None:
    """A batch does not fit in memory.

    The rehearsal runs the largest batch after the optimizer's state exists, which is the peak that the real run meets
    only when it draws that batch. The memory is given back afterwards.
    """
    if not failure.is_out_of_memory:
        return None
    title, detail = (
        f"The {'evaluation' if failure.stage == 'evaluate' else 'run'} runs out of memory.",
        failure.error + shapes(failure.batch),
    )
    if failure.stage == "evaluate":
        smaller = max(evidence.arguments["per_device_eval_batch_size"] // 2, 1)
        paste = f"TrainingArguments(..., per_device_eval_batch_size={smaller}, eval_accumulation_steps=1)"
        return finding(
            "fail", title, detail, "Evaluate in smaller batches, and move each result off the device.", paste
        )
    rows = evidence.arguments.get("per_device_train_batch_size", 1)
    if rows == 1 or failure.stage != "train":
        advice = "Shorten the rows, turn on gradient checkpointing, or train an adapter on a quantised model."
        return finding("fail", title, detail, advice)
    smaller = next(n for n in range(rows // 2, 0, -1) if rows % n == 0)
    steps = evidence.arguments["gradient_accumulation_steps"] * rows // smaller
    return finding(
        "fail",
        title,
        detail,
        f"Use smaller batches, and accumulate them to the same {smaller * steps} rows a step.",
        f"TrainingArguments(..., per_device_train_batch_size={smaller}, gradient_accumulation_steps={steps})",
        remedy=Remedy("split_batches", {"rows": smaller, "steps": steps}, safe=False),
    )


@cause("tensor-on-wrong-device")
def tensor_on_wrong_device(failure: Failure, evidence: Evidence) -> Finding | None:
    """An operation gets tensors from two devices.

    The Trainer moves the model and each batch. A tensor of your own, such as class weights, stays on the CPU.
    """
    devices = {name: value.device for name, value in operands(failure).items()}
    if len(set(devices.values())) < 2 or failure.kind not in ("RuntimeError", "NotImplementedError"):
        return None
    odd = next((device for device in devices.values() if not device.startswith(evidence.hardware.used)), None)
    odd = odd or list(devices.values())[-1]
    usual = next(device for device in devices.values() if device != odd)
    named = variables_like(failure, "device", odd)
    return finding(
        "fail",
        f"{quoted(named[:2]) or 'A tensor'} is on {odd}, and meets a tensor on {usual}.",
        f"In `{failure.frames[-1].function}`, "
        f"{listing(f'`{name}` is on {device}' for name, device in devices.items())}.",
        "Move it to the device of the tensor that it is used with, or register it as a buffer of the model.",
        f"{named[0]} = {named[0]}.to(model.device)" if named else "",
    )


@rule("accelerator-unused", "setup")
def accelerator_unused(evidence: Evidence) -> Iterator[Finding]:
    """A GPU or TPU is attached, and the run will use the CPU.

    torch was installed without CUDA, or torch-xla is missing or has fallen back to its CPU backend.
    """
    hardware = evidence.hardware
    idle = [device for device in hardware.devices if device.kind != "CPU"]
    if idle and (hardware.used == "cpu" or hardware.xla_backend == "CPU"):
        if hardware.hidden_on_purpose and hardware.used == "cpu":
            advice = "If that is not meant, remove `use_cpu=True` or the environment variable that hides the device."
        elif idle[0].kind == "TPU":
            advice = "Install `torch_xla[tpu]`, set `PJRT_DEVICE=TPU`, and restart the kernel."
        else:
            advice = "Install a build of torch for this GPU, check `torch.cuda.is_available()`, and restart the kernel."
        yield finding(
            "info" if hardware.hidden_on_purpose and hardware.used == "cpu" else "warn",
            f"The run will use the CPU, although a {idle[0].kind} {idle[0].model} is attached.",
            "XLA is running on its CPU backend." if hardware.xla_backend else "The Trainer's device is `cpu`.",
            advice,
        )


@rule("precision-unsupported", "setup")
def precision_unsupported(evidence: Evidence) -> Iterator[Finding]:
    """The run asks for a precision that the device lacks.

    GPUs before Ampere, such as the T4, only emulate bfloat16, slowly. A TPU has no float16.
    """
    if (device := _accelerator(evidence)) is None:
        return
    is_old_gpu = device.capability is not None and device.capability < 8
    lacking, other = ("bf16", "fp16") if is_old_gpu else ("fp16", "bf16") if device.kind == "TPU" else ("", "")
    dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(lacking)
    if evidence.arguments.get(lacking) or dtype in evidence.model.trainable_dtypes:
        yield finding(
            "warn",
            f"The {device.kind} {device.model} has no {dtype} arithmetic.",
            f"`{lacking}=True` is set." if evidence.arguments.get(lacking) else f"The trainable weights are {dtype}.",
            f"Keep the trainable weights in float32, and compute in `{other}`.",
            f"TrainingArguments(..., {lacking}=False, {other}=True)",
        )


@rule("data-parallel", "setup")
def data_parallel(evidence: Evidence) -> Iterator[Finding]:
    """Several GPUs are visible to one process, so the Trainer silently uses `DataParallel`.

    The batch is multiplied by the number of GPUs, and all outputs are gathered on the first.
    """
    if gpus := evidence.hardware.parallel_gpus:
        rows = evidence.arguments["per_device_train_batch_size"]
        yield finding(
            "warn",
            f"The Trainer will spread each batch over {gpus} GPUs with `DataParallel`.",
            f"A batch then has {rows * gpus} rows and not {rows}, and the first GPU holds all the outputs.",
            "Launch one process for each GPU with `notebook_launcher`, or show only one before importing torch.",
            'os.environ["CUDA_VISIBLE_DEVICES"] = "0"',
        )


@rule("memory-nearly-full", "train")
def memory_nearly_full(evidence: Evidence) -> Iterator[Finding]:
    """The worst batch fits, but with under 3% of the device's memory to spare, which fragmentation can use up."""
    device, peak = _accelerator(evidence), evidence.hardware.peak
    if device and device.memory and peak and peak > 0.97 * device.memory and TRAIN in evidence.data:
        if not any(failure.is_out_of_memory for failure in evidence.failures):
            detail = f"The rehearsal's peak was {size(peak)} of {size(device.memory)}."
            yield finding(
                "warn",
                "The run leaves almost no memory free.",
                detail,
                "Halve the batch, and double the accumulation steps.",
            )


@rule("evaluation-will-not-fit", "evaluate")
def evaluation_will_not_fit(evidence: Evidence) -> Iterator[Finding]:
    """A whole evaluation gathers more than the memory holds.

    With `compute_metrics`, the Trainer keeps every row's logits until the end, and needs their size twice to join them.
    For a language model that is rows times tokens times the vocabulary.
    """
    hardware, needed, device = evidence.hardware, evidence.evaluation.gathered_bytes, _accelerator(evidence)
    room, where = hardware.free_ram, "RAM"
    if device and device.memory and not evidence.arguments.get("eval_accumulation_steps"):
        held = sum(
            holding.size
            for holding in hardware.holdings
            if holding.device == device.name and holding.what != "gradients"
        )
        room, where = min((device.memory - held, device.name), (2 * room, where))
    if needed and 2 * needed > room:
        yield finding(
            "fail" if needed > room else "warn",
            f"A whole evaluation will gather {size(needed)}, and run out of memory.",
            f"Joining the batches takes twice that, and {size(room)} is free on {where}. The predictions are "
            f"{evidence.evaluation.predictions} for the rows tried.",
            "Reduce each batch's logits to what the metric needs before they are gathered.",
            "Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))",
        )


@rule("disk-will-fill", "save")
def disk_will_fill(evidence: Evidence) -> Iterator[Finding]:
    """The checkpoints that the run keeps need more than the free disk.

    Without `save_total_limit`, every one is kept, and each holds the optimizer's state too.
    """
    expected, free = forecast(evidence), evidence.hardware.free_disk
    if expected and free is not None and expected.checkpoint * expected.kept > free:
        fitting = free // expected.checkpoint
        may_stop_early = evidence.model.has_own_callbacks and fitting > 0
        yield finding(
            "warn" if may_stop_early else "fail",
            f"The disk will be full at checkpoint {fitting + 1:,}.",
            f"{count(expected.kept, 'checkpoint')} of {size(expected.checkpoint)} need "
            f"{size(expected.checkpoint * expected.kept)}, and {size(free)} is free.",
            "Keep fewer checkpoints, or leave the optimizer out of them with `save_only_model=True`.",
            f"TrainingArguments(..., save_total_limit={min(max(fitting - 1, 1), 2)})",
        )


@rule("run-outlasts-session", "train")
def run_outlasts_session(evidence: Evidence) -> Iterator[Finding]:
    """On Colab or Kaggle, the run is forecast to take longer than the 12 hours that a session usually lasts."""
    expected, hours = forecast(evidence), evidence.hardware.hours_allowed
    if expected and expected.step and hours and expected.seconds > 1.25 * hours * 3600:
        is_safe = expected.run.saves > 1 and evidence.hardware.free_disk is None
        yield finding(
            "info" if is_safe else "warn",
            f"The run will take about {duration(expected.seconds)}, and the session may end after {hours:g} h.",
            f"That is {count(expected.run.total, 'step')} of {expected.step:.2g} s, with the evaluations and saves.",
            "Save checkpoints to a mounted drive, and continue with `train(resume_from_checkpoint=True)`.",
        )
