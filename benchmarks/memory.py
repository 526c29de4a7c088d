"""Peak memory of a check against plain steps, each in a process of its own, and growth over 50 checks."""

import gc
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import torch
import workloads

import nbguard

MEBIBYTE = 2**20


def own_memory():
    """Without mapped files, which the system can drop at any time."""
    info = psutil.Process().memory_info()
    return info.rss - info.shared


def peak_of(kind, mode):
    trainer = workloads.trainer(
        "distilbert", 400, 32, lora=kind == "LoRA", **{"max_steps": 4, "save_strategy": "no"} if mode == "plain" else {}
    )
    peak = 0

    def watch():
        nonlocal peak
        while True:
            peak = max(peak, own_memory())
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    with workloads.quietly():
        trainer.train() if mode == "plain" else workloads.check_with_evidence(
            trainer, skip="reload" if mode == "short" else ()
        )
    print(peak, sum(p.numel() * p.element_size() for p in trainer.model.parameters() if p.requires_grad))


def growth():
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
    import tiny

    trainer, seen = tiny.classifier(compute_metrics=tiny.accuracy), []
    for _ in range(55):
        nbguard.check(trainer, show=False)
        gc.collect()
        hooks = sum(len(table) for name, table in vars(torch.nn.modules.module).items() if name.endswith("_hooks"))
        seen.append((own_memory() / MEBIBYTE, threading.active_count(), psutil.Process().num_fds(), hooks))
    print(
        "over 50 checks: {:+.1f} MiB, {:+} threads, {:+} files, {:+} hooks".format(
            *(b - a for a, b in zip(seen[4], seen[-1]))
        )
    )


with workloads.in_scratch_folder():
    if sys.argv[1:]:
        peak_of(*sys.argv[1:])
        sys.exit()
    for kind in ("full", "LoRA"):
        runs = [
            subprocess.check_output([sys.executable, __file__, kind, mode]).split()[-2:]
            for mode in ("plain", "short", "whole")
        ]
        (plain, trainable), (short, _), (whole, _) = ([int(word) / MEBIBYTE for word in run] for run in runs)
        print(
            f"{kind}: plain {plain:.0f} MiB, check {short - plain:+.0f} MiB, with the reload {whole - plain:+.0f} "
            f"MiB; trainable {trainable:.0f} MiB"
        )
    growth()
