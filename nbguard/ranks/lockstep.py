"""Before each collective, the ranks tell each other what they are about to do.

Where they differ, none of them issues it. A hang thus becomes a named cause, and the process group stays usable.
"""

from __future__ import annotations

import pickle
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from nbguard import sources
from nbguard.errors import CannotRehearse
from nbguard.evidence.distributed import Collective, Lane

LEFT = "has finished"
POINT_TO_POINT = ("send", "recv")
UNEQUAL_BY_DESIGN = ("gather_", "scatter_", "alltoall", "barrier", "monitored_barrier")


class OutOfStep(CannotRehearse):
    pass


class Peers:
    """Messages between the ranks, through the group's key-value store and so apart from its collectives."""

    checks = 0  # the store outlives a check, so each has keys of its own

    def __init__(self) -> None:
        Peers.checks += 1
        self.rank, self.count = dist.get_rank(), dist.get_world_size()
        self._store = dist.PrefixStore(f"nbguard-{Peers.checks}", dist.distributed_c10d._get_default_store())

    def post(self, topic: str, value: object) -> None:
        self._store.set(f"{topic}/{self.rank}", pickle.dumps(value))

    def exchange(self, topic: str, value: object, while_waiting: Callable[[], None]) -> list[Any]:
        """Every rank's value, in order."""
        self.post(topic, value)
        keys, pause = [f"{topic}/{rank}" for rank in range(self.count)], 0.0001
        while not self._store.check(keys):
            while_waiting()
            time.sleep(pause := min(1.5 * pause, 0.02))
        return [pickle.loads(self._store.get(key)) for key in keys]


def _gathered_module(frame: FrameType | None) -> object:
    """ZeRO-3's gathers of two modules often have equal sizes, so only the module tells them apart."""
    while frame is not None:
        if "sub_module" in frame.f_code.co_varnames and str(frame.f_globals.get("__name__")).startswith("deepspeed"):
            return frame.f_locals.get("sub_module")
        frame = frame.f_back
    return None


class Lockstep(TorchDispatchMode):
    """A dispatch mode sees DDP's all-reduces too, which are issued from C++."""

    def __init__(
        self, peers: Peers, lane: Lane, model: Any, stage: Callable[[], str], while_waiting: Callable[[], None]
    ) -> None:
        super().__init__()
        self._peers, self._lane, self._stage, self._while_waiting = peers, lane, stage, while_waiting
        self._names = {id(module): name for name, module in model.named_modules()}
        self._has_parted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "c10d" and not func.__name__.startswith(POINT_TO_POINT) and self._involves_all(args):
            operation = func.__name__.partition(".")[0]
            tensors = [part for part in torch.utils._pytree.tree_leaves(args) if isinstance(part, torch.Tensor)]
            sizes = [] if operation.startswith(UNEQUAL_BY_DESIGN) else [tensor.numel() for tensor in tensors]
            module = self._names.get(id(_gathered_module(sys._getframe())), "")
            self._agree(Collective(operation.strip("_"), self._stage(), sizes, module, sources.current_user_place()))
        return func(*args, **(kwargs or {}))

    def _involves_all(self, args: Any) -> bool:
        group = next((part for part in args if isinstance(part, torch.ScriptObject)), None)
        return group is None or dist.ProcessGroup.unbox(group).size() == self._peers.count

    def _agree(self, mine: Collective) -> None:
        if not self._has_parted:
            self._lane.collectives += 1
            everyone = self._peers.exchange(f"collective-{self._lane.collectives}", mine, self._while_waiting)
            if all(mine == theirs for theirs in everyone):
                return
            self._lane.stuck_at, self._has_parted = mine, True
        raise OutOfStep("the ranks were out of step")

    def leave(self) -> None:
        """A rank that still waits for a collective learns that this one will issue no more."""
        if not self._has_parted:
            self._has_parted = True
            self._peers.post(f"collective-{self._lane.collectives + 1}", Collective(LEFT))
