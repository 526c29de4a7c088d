"""The program of a rank that a check has started: `python -m nbguard.ranks.worker SCRATCH BACKEND`."""

from __future__ import annotations

import faulthandler
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from nbguard.evidence.distributed import Lane

FOLDER = "ranks"
PARCEL = "parcel.pt"


def lane_file(scratch: Path, rank: int) -> Path:
    return scratch / FOLDER / f"{rank}.lane"


def _publish(scratch: Path, lane: Lane) -> None:
    draft = lane_file(scratch, lane.rank).with_suffix(".draft")
    draft.write_bytes(pickle.dumps(lane))
    draft.replace(lane_file(scratch, lane.rank))


def _end_with_the_kernel(scratch: Path, rank: int) -> None:
    """Standard input closes when the kernel dies. The first rank then clears up in its stead."""
    os.read(0, 1)
    try:
        if rank == 0:
            from nbguard.isolation.files import Journal
            from nbguard.isolation.scratch import Scratch

            time.sleep(0.5)  # for the others to end
            Journal(shared := Scratch(scratch)).restore()
            shared.close()
    finally:
        os.killpg(0, signal.SIGKILL)


def _rehearse(scratch: Path, rank: int, backend: str) -> Lane:
    import torch
    import torch.distributed as dist

    from nbguard import interception
    from nbguard.isolation import process
    from nbguard.isolation.interrupts import Clock
    from nbguard.isolation.sandbox import Sandbox
    from nbguard.isolation.scratch import Scratch
    from nbguard.ranks import parcel
    from nbguard.ranks.lockstep import Peers
    from nbguard.ranks.member import RankRehearsal
    from nbguard.rehearsal.recorder import Recorder

    if backend == "nccl":
        torch.cuda.set_device(rank)
    # A file for the rendezvous needs no port, and leaves nothing listening but the backend on loopback.
    dist.init_process_group(
        backend, (scratch / FOLDER / "store").as_uri(), rank=rank, world_size=int(os.environ["WORLD_SIZE"])
    )
    sent = parcel.unpack(scratch / FOLDER / PARCEL, use_cpu=backend == "gloo")
    shared, rehearsal = Scratch(scratch), None
    shared.output = scratch / FOLDER / "output"

    def on_progress(*_: object) -> None:
        if rehearsal is not None:
            _publish(scratch, rehearsal.progress_lane())

    recorder = Recorder(sent.evidence, sent.options, Clock(float("inf")), shared, on_progress)
    sandbox = Sandbox(sent.trainer, shared, sent.evidence.restore)
    with interception.checking(), process.settings(), sandbox.entered_for_good():
        rehearsal = RankRehearsal(sent.trainer, None, recorder, sandbox, Peers(), sent.dealt)
        rehearsal.run(sent.call)
    return rehearsal.lane


def main() -> None:
    scratch, backend, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ["RANK"])
    threading.Thread(target=_end_with_the_kernel, args=(scratch, rank), daemon=True).start()
    with lane_file(scratch, rank).with_suffix(".stack").open("w") as stack_file:
        faulthandler.register(signal.SIGUSR1, stack_file, all_threads=True)
        try:
            lane = _rehearse(scratch, rank, backend)
        except BaseException as error:
            traceback.print_exc()
            lane = Lane(rank, missed={"start": f"{type(error).__name__}: {error}"}, is_done=True)
        _publish(scratch, lane)
        signal.pause()  # a peer may still be reading from this rank; the check ends all of them together


if __name__ == "__main__":
    main()
