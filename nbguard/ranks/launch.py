"""`--ranks N`: starts fresh processes from the live kernel, and watches them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
import signal
import subprocess
import sys
import time
from typing import Any

import torch

from nbguard.errors import CannotRehearse
from nbguard.evidence import TRAIN, Evidence
from nbguard.evidence.distributed import Lane
from nbguard.evidence.failures import Batch
from nbguard.inspection.strategy import launcher_command
from nbguard.isolation.files import Journal
from nbguard.ranks import parcel, worker
from nbguard.rehearsal.loop import Call
from nbguard.rehearsal.recorder import Recorder

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
GRACE_SECONDS = 2.0  # for the peers of a rank that has died to say where they were


def _obstacle(trainer: Any, evidence: Evidence) -> str:
    if any(hasattr(parameter, "ds_id") for parameter in trainer.model.parameters()):
        return (
            "ZeRO-3 partitioned this model as it was loaded, so it cannot be sent. Run "
            f"`{launcher_command(evidence.ranks.count)}`"
        )
    if trainer.args.device.type == "xla" or sys.platform == "win32":
        return "processes cannot be started from here. Check the cell that calls your launcher instead"
    if any(failure.stage in ("data", "train") and not failure.possible for failure in evidence.failures):
        return "the run already fails in one process"
    return ""


def _dealt(evidence: Evidence) -> list[Batch]:
    unlike = [path.batch for path in evidence.ranks.paths if path.expected >= 0.5]
    planned = evidence.data[TRAIN].plan if TRAIN in evidence.data else []
    return [*unlike * (len(unlike) > 1), *(batch for batch in planned if not batch.is_short_last or len(planned) == 1)]


def _environment(rank: int, count: int) -> dict[str, str]:
    group = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    threads = os.environ.get("OMP_NUM_THREADS") or max((os.cpu_count() or 1) // count, 1)
    # The libraries want an address and a port to be named. With the group already made, they use neither.
    network = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": 29500,
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }
    own = group | network | {"OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return {**os.environ, **{name: str(value) for name, value in own.items()}}


class Launch:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._ranks, self._scratch = recorder, recorder.evidence.ranks, recorder.scratch.path
        self._processes: list[subprocess.Popen[bytes]] = []

    def run(self, trainer: Any, call: Call) -> None:
        recorder, evidence, ranks = self._recorder, self._recorder.evidence, self._ranks
        if obstacle := _obstacle(trainer, evidence):
            raise CannotRehearse(obstacle)
        has_gpus = trainer.args.device.type == "cuda" and torch.cuda.device_count() >= ranks.count
        ranks.backend, ranks.were_started = "nccl" if has_gpus else "gloo", True
        (self._scratch / worker.FOLDER).mkdir()
        known = Evidence(evidence.arguments, evidence.model, tail=evidence.tail, resume_from=evidence.resume_from)
        known.ranks = dataclasses.replace(ranks, paths=[])
        parcel.pack(
            parcel.Parcel(trainer, call, recorder.options, known, _dealt(evidence)),
            self._scratch / worker.FOLDER / worker.PARCEL,
        )
        try:
            self._start()
            self._watch()
        finally:
            self._stop()
            evidence.restore.problems += Journal(recorder.scratch).restore()

    def _start(self) -> None:
        command = [sys.executable, "-m", worker.__name__, str(self._scratch), self._ranks.backend]
        for rank in range(self._ranks.count):
            environment = _environment(rank, self._ranks.count)
            environment |= {"CUDA_VISIBLE_DEVICES": ""} if self._ranks.backend == "gloo" else {}
            with worker.lane_file(self._scratch, rank).with_suffix(".log").open("wb") as log:
                streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
                self._processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **streams))

    def _lane(self, rank: int) -> Lane:
        path = worker.lane_file(self._scratch, rank)
        lane: Lane = pickle.loads(path.read_bytes()) if path.exists() else Lane(rank)
        lane.exit_code = None if lane.is_done else self._processes[rank].poll()
        lane.silent_seconds = time.time() - path.stat().st_mtime if path.exists() else 0.0
        return lane

    def _watch(self) -> None:
        clock, give_up_at = self._recorder.clock, float("inf")
        while True:
            lanes = self._ranks.lanes = [self._lane(rank) for rank in range(self._ranks.count)]
            if clock.interrupted:
                raise KeyboardInterrupt
            if all(lane.is_done for lane in lanes) or time.monotonic() > give_up_at:
                return
            if any(lane.exit_code is not None or "start" in lane.missed for lane in lanes):
                give_up_at = min(give_up_at, time.monotonic() + GRACE_SECONDS)
            if clock.remaining <= 0:
                self._take_stacks(lanes)
                clock.check()
            self._recorder.progress(", ".join(f"rank {lane.rank} at {lane.stage}" for lane in lanes))
            time.sleep(0.05)

    def _take_stacks(self, lanes: list[Lane]) -> None:
        running = [lane for lane in lanes if lane.stage != "start" and lane.exit_code is None]
        for lane in running:
            self._processes[lane.rank].send_signal(signal.SIGUSR1)
        time.sleep(0.3)
        for lane in running:
            main_thread = worker.lane_file(self._scratch, lane.rank).with_suffix(".stack").read_text().split("\n\n")[-1]
            lane.stack = "\n".join(line.strip() for line in main_thread.splitlines()[1:] if "/nbguard/" not in line)

    def _stop(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its loader's workers
        for process in self._processes:
            process.communicate()
