"""One check: the order of the stages, and the time budget."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from nbguard import compat, interception
from nbguard.errors import CannotRehearse
from nbguard.evidence import Evidence
from nbguard.evidence.setup import Tail
from nbguard.inspection import checkpoint, devices, failures, placement, setup, strategy
from nbguard.inspection.deepspeed.resolving import Context, resolve
from nbguard.isolation import process
from nbguard.isolation.interrupts import Clock
from nbguard.isolation.sandbox import Sandbox, memory_given_back
from nbguard.isolation.scratch import Scratch
from nbguard.options import Options
from nbguard.ranks.launch import Launch
from nbguard.ranks.member import RankRehearsal
from nbguard.ranks.team import Team, merge_lanes
from nbguard.rehearsal.loop import Call, Rehearsal
from nbguard.rehearsal.recorder import Recorder
from nbguard.rehearsal.survey import one_shot_streams_read_ahead
from nbguard.report import assembly, redaction
from nbguard.report.model import Report


@dataclass
class Request:
    trainer: Any
    options: Options
    namespace: Mapping[str, Any]
    call: Call = field(default_factory=Call)
    tail: Tail = field(default_factory=Tail)
    show: Callable[[Report], None] = lambda report: None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, passed on once everything is back in place."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report

    def _render_traceback_(self) -> list[str]:
        return ["KeyboardInterrupt: the check was stopped"]


def run_check(request: Request) -> Report:
    trainer, evidence, clock = request.trainer, Evidence(), Clock(request.options.budget)
    secrets = redaction.secrets_in(vars(trainer.args)) | redaction.secrets_in(request.namespace)
    team = Team(clock) if trainer.args.world_size > 1 and torch.distributed.is_initialized() else None

    def show_progress(stage: str, detail: str) -> None:
        request.show(assembly.in_progress(evidence, stage, detail))

    stopped = ""
    with clock.handling_signals(), interception.checking(), memory_given_back(trainer.args.device):
        try:
            with contextlib.ExitStack() as stack:
                scratch = stack.enter_context(team.sharing_scratch() if team else contextlib.closing(Scratch()))
                _gather(request, Recorder(evidence, request.options, clock, scratch, show_progress), team)
        except (CannotRehearse, KeyboardInterrupt) as stop:
            stopped = str(stop) or "interrupted"
        except Exception as error:
            stopped = f"nbguard failed with {failures.capture(error, 'setup').error}. That is no fault of your run"
            evidence.gaps.append(stopped)
        try:
            merge_lanes(evidence)
            report = assembly.assemble(evidence, request.options, stopped, secrets)
        except Exception as error:  # a bug of nbguard's own must not block the training
            report = Report(f"nbguard failed with {type(error).__name__}. That is no fault of your run.", gaps=True)
        report.versions, report.seconds = compat.versions(), clock.elapsed
        report = team.first_ranks(report) if team else report
    if clock.interrupted or stopped == "interrupted":
        raise Interrupted(report)
    return report


def _gather(request: Request, recorder: Recorder, team: Team | None) -> None:
    trainer, evidence = request.trainer, recorder.evidence
    with process.silence(), process.settings(), process.random_states(trainer.args.device):
        with recorder.in_stage("setup"):
            tokenizer = _inspect(request, recorder)
        with one_shot_streams_read_ahead(trainer, recorder):
            sandbox = Sandbox(trainer, recorder.scratch, evidence.restore)
            with sandbox.entered(tokenizer, request.call.args, request.call.kwargs), recorder.clock.stoppable():
                if trainer.args.world_size == 1:
                    Rehearsal(trainer, tokenizer, recorder, sandbox).run(request.call)
                else:
                    rehearsal = RankRehearsal(trainer, tokenizer, recorder, sandbox, team.peers if team else None)
                    if team is not None:
                        sandbox.before_restore = functools.partial(team.meet, rehearsal.lane, evidence)
                    rehearsal.run(request.call)
        if evidence.ranks.count > trainer.args.world_size == 1 and not recorder.skips("ranks"):
            with recorder.in_stage("ranks"):
                Launch(recorder).run(trainer, request.call)


def _inspect(request: Request, recorder: Recorder) -> Any:
    """Gives the tokenizer, if there is one."""
    trainer, evidence = request.trainer, recorder.evidence
    evidence.arguments = setup.plain_arguments(trainer.args)
    variable, tokenizer = setup.find_tokenizer(trainer, request.namespace)
    with recorder.optional("the model"):
        evidence.model = setup.read_model(trainer)
    with recorder.optional("the tokenizer"):
        evidence.tokenizer = None if tokenizer is None else setup.read_tokenizer(variable, tokenizer)
    with recorder.optional("the notebook's variables"):
        evidence.notebook = setup.read_notebook(trainer, request.namespace)
    with recorder.optional("the devices"):
        evidence.hardware = devices.read_hardware(trainer.args)
        evidence.hardware.holdings = placement.holdings(trainer.model, trainer.optimizer)
    with recorder.optional("the distributed set-up"):
        count = trainer.args.world_size if trainer.args.world_size > 1 else request.options.ranks or 1
        evidence.ranks = strategy.read_ranks(trainer, evidence, count)
        evidence.deepspeed = strategy.read_deepspeed(trainer, evidence, count)
    evidence.tail = request.tail
    evidence.gaps += filter(None, [request.tail.gap])
    evidence.output_problem = setup.output_problem(trainer.args.output_dir)
    if resume := request.call.resume(trainer.train):
        evidence.resume_asked = True
        with recorder.optional("the checkpoint to resume from"):
            tensors = trainer.model.state_dict().items()
            shapes = {name: tuple(t.shape) for name, t in tensors if torch.is_tensor(t) and t.numel()}
            evidence.resume_from = checkpoint.read_for_resuming(resume, trainer.args.output_dir, shapes)
    return tokenizer


def report_on(error: BaseException, options: Options, namespace: Mapping[str, Any]) -> Report:
    """The report for an exception that came from the notebook itself, not from a rehearsal."""
    evidence = Evidence(failures=[failures.capture(error, "setup", "the cell")], reached={"setup": 0.0})
    if (config := failures.variable(error, "config_file_or_dict")) is not None:
        evidence.deepspeed = resolve(config, Context(options.ranks or 1))
    report = assembly.assemble(evidence, options, "the cell stopped before it", redaction.secrets_in(namespace))
    report.versions = compat.versions() if "transformers" in sys.modules else {}
    return report
