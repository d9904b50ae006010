"""Has any arm got worse since a stored answer?

A suite runs the same tasks each time, so here, unlike between arms, only the luck of trials is noise.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from guardrail.analysis.statistics import chances
from guardrail.errors import InputError, too_new
from guardrail.experiments.answer import FORMAT, Answer
from guardrail.experiments.figures import TaskResult
from guardrail.experiments.statistics import ALPHA
from guardrail.trajectory.readers import Where

MAX_BYTES = 256 * 2**20
TaskResults = Mapping[str, TaskResult]
Change = tuple[TaskResult, TaskResult]  # before, now


@dataclass(frozen=True, slots=True)
class Baseline:
    arms: Mapping[str, TaskResults]
    file: Path


class _StoredArm(BaseModel):
    tasks: dict[str, TaskResult]


class _StoredAnswer(BaseModel):
    format: int
    arms: dict[str, _StoredArm]


def read_baseline(path: Where) -> Baseline:
    """Read the file at `path`, which holds what `guardrail ab --json` printed."""
    path = Path(path)
    advice = "a baseline is the saved output of `guardrail ab --json`"
    if not path.is_file():
        raise InputError(f"no such file; {advice}", path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES // 2**20} MB; {advice}", path)
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "unreadable text")
        raise InputError(f"not JSON ({cause}); {advice}", path, getattr(error, "lineno", None)) from None
    if isinstance(data, dict) and isinstance(version := data.get("format"), int) and version > FORMAT:
        raise InputError(too_new(version, FORMAT), path)
    try:
        arms = {name: arm.tasks for name, arm in _StoredAnswer.model_validate(data).arms.items()}
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the top level"
        raise InputError(f"{place} is missing or wrong; {advice}", path) from None
    for task, result in (item for tasks in arms.values() for item in tasks.items()):
        if not 0 <= result.passes <= result.trials:
            raise InputError(f"{task} cannot have {result.passes} passes in {result.trials} trials", path)
    return Baseline(arms, path)


def regressions(answer: Answer, baseline: Baseline) -> list[str]:
    """A sentence for each way in which `answer` is worse than `baseline`. With none, the gate passes."""
    arms = {name: arm.tasks for name, arm in answer.arms.items() if name in baseline.arms}
    if not arms:
        cause = f"its arms ({', '.join(baseline.arms)}) include none of {', '.join(answer.arms)}"
        raise InputError(cause, baseline.file)
    found = []
    for name, now in arms.items():
        before = baseline.arms[name]
        if answer.design == "holdout":  # live traffic brings new tasks
            before = {"": _total(list(before.values()))}
            now = {"": _total(list(now.values()))}
        if not before.keys() & now.keys():
            raise InputError(f"it has no task in common with this run of {name}", baseline.file)
        found += [f"{name}: {regression}" for regression in _regressions(before, now, ALPHA / len(arms))]
    return found


def _regressions(before: TaskResults, now: TaskResults, alpha: float) -> Iterator[str]:
    changes = {task: (before[task], result) for task, result in now.items() if task in before}
    if lost := [task for task, (old, new) in changes.items() if old.trials and not new.trials]:
        yield f"no grade this time, so no proof, for {', '.join(lost)}."
    if gone := [task for task, old in before.items() if old.kind == "regression" and task not in now]:
        yield f"regression tasks of the baseline were not run: {', '.join(gone)}."
    changes = {task: change for task, change in changes.items() if change[0].trials and change[1].trials}
    guarded = {task: change for task, change in changes.items() if change[1].kind == "regression"}
    for task, (old, new) in guarded.items():
        if old.passes == old.trials and new.passes * 2 <= new.trials:
            yield f"regression task {task} {_describe([(old, new)])}."
    suites = {"all tasks": changes}
    if 0 < len(guarded) < len(changes):
        suites["regression tasks"] = guarded
    for name, suite in suites.items():
        # Fisher's exact test, stratified by task: the chance of so few passes if nothing had changed.
        odds = np.ones(1)
        for old, new in suite.values():
            odds = np.convolve(odds, chances(old.trials + new.trials, old.passes + new.passes, new.trials))
        chance = odds[: sum(new.passes for _, new in suite.values()) + 1].sum()
        if chance <= alpha / len(suites):
            yield f"{name} together {_describe(list(suite.values()))} (p = {chance:.2g})."


def _total(results: Sequence[TaskResult]) -> TaskResult:
    return TaskResult(sum(r.passes for r in results), sum(r.trials for r in results), "capability")


def _describe(changes: Sequence[Change]) -> str:
    old, new = (_total(side) for side in zip(*changes, strict=True))
    return f"passed {new.passes} of {new.trials} trials, down from {old.passes} of {old.trials}"
