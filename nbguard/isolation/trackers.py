"""Keeps the rehearsal away from experiment trackers and the hub, whoever calls them."""

from __future__ import annotations

import abc
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from nbguard import sources
from nbguard.patching import replaced

SENDS = re.compile(
    r"(log|add_|set_tag|report_|upload|track|record|save|finish|alert|define_metric|watch|link_|use_)\w*"
    r"|init|start_run|end_run|end|stop|flush|close|update|__setitem__|__setattr__"
)
# module: the classes in it whose methods send. The module's own functions are covered too.
TRACKERS = {
    "wandb": (),
    "wandb.sdk.wandb_run": ("Run",),
    "wandb.sdk.wandb_config": ("Config",),
    "wandb.sdk.wandb_summary": ("SummaryDict",),
    "torch.utils.tensorboard.writer": ("SummaryWriter",),
    "tensorboardX.writer": ("SummaryWriter",),
    "mlflow": ("MlflowClient",),
    "comet_ml": ("Experiment", "CometExperiment"),
    "clearml": ("Logger",),
    "trackio": (),
    "swanlab": (),
}
HUB_WRITES = re.compile(r"(create|upload|preupload|delete|update|move|super_squash)_\w+|push_to_hub")
HUB_USERS = ("huggingface_hub", "transformers", "peft", "trl", "datasets")
METACLASSES = (type, abc.ABCMeta)
DISABLED = {"WANDB_MODE": "disabled", "COMET_MODE": "disabled", "SWANLAB_MODE": "disabled"}


def _silent(*args: Any, **kwargs: Any) -> Any:
    return mock.MagicMock()


def _does_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _senders() -> Iterator[tuple[Any, str, Any]]:
    """Each as its owner, its name and its stand-in."""
    for module_name, class_names in TRACKERS.items():
        if (module := sys.modules.get(module_name)) is None:
            continue
        classes = [vars(module)[name] for name in class_names if name in vars(module)]
        for owner in [module] * ("." not in module_name) + classes:
            for name, value in list(vars(owner).items()):
                if SENDS.fullmatch(name) and callable(value) and (owner.__name__, name) != ("Run", "__setattr__"):
                    yield owner, name, _silent
            if owner.__name__ == "SummaryWriter":
                yield owner, "_get_file_writer", _silent
    if (hub := sys.modules.get("huggingface_hub.hf_api")) is not None:
        yield from ((hub.HfApi, name, _silent) for name in vars(hub.HfApi) if HUB_WRITES.fullmatch(name))


def _pushers(libraries: list[dict[str, Any]]) -> Iterator[tuple[Any, str, Any]]:
    """`push_to_hub` also reads from the hub, so it is replaced whole."""
    classes = {value for namespace in libraries for value in list(namespace.values()) if type(value) in METACLASSES}
    return (
        (cls, "push_to_hub", _silent) for cls in classes if "push_to_hub" in vars(cls) and callable(cls.push_to_hub)
    )


def _aliases(namespace: dict[str, Any], originals: set[int]) -> Iterator[str]:
    """Names that were bound to a sender before it was replaced, as `from wandb import log` does."""
    for name, value in list(namespace.items()):
        kind = type(value).__name__
        if id(value) in originals or (kind == "method" and id(value.__func__) in originals):
            yield name


@contextlib.contextmanager
def muted(user_namespaces: list[dict[str, Any]], wandb_expected: bool) -> Iterator[None]:
    senders = list(_senders())
    originals = {id(vars(owner)[name]) for owner, name, _ in senders if name in vars(owner)}
    libraries = [
        vars(module)
        for name, module in list(sys.modules.items())
        if module and name.startswith(HUB_USERS) and ".models." not in name and not sources.is_user_module(name)
    ]
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, DISABLED))
        for namespace in [*libraries, *user_namespaces]:
            for name in list(_aliases(namespace, originals)):
                stack.callback(namespace.__setitem__, name, namespace[name])
                namespace[name] = _silent
        for owner, name, stand_in in [*senders, *_pushers(libraries)]:
            stack.enter_context(replaced(owner, name, _does_nothing if name.startswith("__") else stand_in))
        if wandb_expected and (wandb := sys.modules.get("wandb")) and wandb.run is None:
            # The removed callback would have started a run, and the user's code counts on it.
            for name in ("run", "config", "summary"):
                stack.enter_context(replaced(wandb, name, mock.MagicMock()))
        yield
