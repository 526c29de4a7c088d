"""Takes a few steps through the whole of the real schedule.

The steps are numbered as the real run's milestones: 1, 2, the first log, the end of the first epoch, the last step.
The Trainer's own flow and the user's callbacks then fire exactly where they would, and only if they would.
"""

from __future__ import annotations

import math
from types import FunctionType
from typing import Any

from nbguard import compat, sources
from nbguard.evidence.loop import Run

MOST_INTERVALS = 3


def _interval(given: float | None, total: int) -> int:
    return math.ceil(total * given) if given and given < 1 else int(given or 0)


def _occasions(
    run: Run, strategy: str, every: float | None, delay: float = 0, at_end: bool = False
) -> range | list[int]:
    if strategy == "epoch":
        every, delay, at_end = run.per_epoch or run.total, delay * (run.per_epoch or 0), True
    elif strategy != "steps":
        return []
    interval = _interval(every, run.total) or run.total + 1
    first = max(run.start // interval + 1, math.ceil(delay / interval)) * interval
    steps = range(first, run.total + 1, interval)
    ends = at_end and run.total % interval and run.start < run.total and delay <= run.total
    return [*steps, run.total] if ends else steps


def real_schedule(arguments: dict[str, Any], batches: int | None, start: int) -> Run:
    """`batches` is the length of the training loader, where it has one."""
    accumulation = arguments["gradient_accumulation_steps"]
    per_epoch = None if batches is None else max(math.ceil(batches / accumulation), 1)
    by_epochs = math.ceil(arguments["num_train_epochs"] * (per_epoch or 0))
    run = Run(arguments["max_steps"] if arguments["max_steps"] > 0 else by_epochs, accumulation, per_epoch, start)
    logs = _occasions(run, arguments["logging_strategy"], arguments["logging_steps"])
    delay = arguments["eval_delay"] or 0
    evaluations = _occasions(
        run, arguments["eval_strategy"], arguments["eval_steps"], delay, compat.evaluates_at_the_end()
    )
    saves = _occasions(run, arguments["save_strategy"], arguments["save_steps"], at_end=True)
    saves = evaluations if arguments["save_strategy"] == "best" else saves
    run.first_log, run.first_evaluation, run.first_save = (next(iter(s), None) for s in (logs, evaluations, saves))
    run.evaluations, run.saves = len(evaluations), len(saves)
    return run


def callback_intervals(callbacks: list[Any]) -> list[int]:
    """The whole numbers that the user's callbacks may compare the step with."""
    numbers: list[Any] = []
    for callback in callbacks:
        members = [member for cls in type(callback).__mro__ for member in vars(cls).values()]
        methods = [member for member in members if type(member) is FunctionType and sources.is_user_function(member)]
        stepping = [method for method in methods if "global_step" in method.__code__.co_names]
        for method in stepping:
            numbers += method.__code__.co_consts
            numbers += map(method.__globals__.get, sources.global_names(method.__code__))
            numbers += (
                vars(callback).get(name, getattr(type(callback), name, None)) for name in method.__code__.co_names
            )
    return sorted({number for number in numbers if type(number) is int and number > 2})


def step_numbers(run: Run, intervals: list[int], wanted: int, exact: bool = False) -> list[int]:
    """`wanted` steps, or more to reach every milestone unless the number must be `exact`."""
    milestones = [run.first_evaluation, run.first_save, run.first_log]
    if run.first_evaluation and run.first_save and run.first_save % run.first_evaluation == 0:
        milestones[0] = None  # the evaluation comes with the save
    if run.per_epoch:
        milestones.append((run.start // run.per_epoch + 1) * run.per_epoch)
    milestones += [(run.start // every + 1) * every for every in intervals if every <= run.total][:MOST_INTERVALS]
    chosen = [step for step in dict.fromkeys([run.total, run.start + 1, *milestones]) if step]
    chosen = [step for step in chosen if run.start < step <= run.total][: wanted if exact else None]
    early = (step for step in range(run.start + 1, run.total) if step not in chosen)
    return sorted([*chosen, *(step for step, _ in zip(early, range(wanted - len(chosen))))])


class Steering:
    def __init__(self, run: Run, numbers: list[int]) -> None:
        self.run, self.numbers = run, numbers
        self.taken = 0
        self.has_jumped = False
        self.evaluated = self.saved = self.saved_after_evaluation = False

    @property
    def is_done(self) -> bool:
        return self.taken >= len(self.numbers)

    def before_step_end(self, state: Any) -> None:
        if not self.is_done:
            self.has_jumped |= state.global_step != self.numbers[self.taken]
            state.global_step = self.numbers[self.taken]
        self.taken += 1
        if self.run.per_epoch:
            state.epoch = state.global_step / self.run.per_epoch

    def after_step_end(self, state: Any, control: Any) -> None:
        control.should_training_stop |= self.is_done
        control.should_epoch_stop |= bool(self.run.per_epoch) and state.global_step % (self.run.per_epoch or 1) == 0

    def drop_repeats(self, control: Any) -> bool:
        """Each phase runs once, but a save runs again to write the first metrics. True if a save was dropped."""
        control.should_evaluate &= not self.evaluated
        self.evaluated |= control.should_evaluate
        is_repeat = control.should_save and (self.saved_after_evaluation or (self.saved and not self.evaluated))
        control.should_save &= not is_repeat
        self.saved |= control.should_save
        self.saved_after_evaluation |= control.should_save and self.evaluated
        return bool(is_repeat)
