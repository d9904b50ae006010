"""`analyze` and its result."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from guardrail.analysis.collect import (
    ClassifierSource,
    File,
    PolicySource,
    Runs,
    collect,
    make_profiler,
    recorded,
)
from guardrail.analysis.consistency import curves
from guardrail.analysis.figures import Figures
from guardrail.analysis.findings import findings
from guardrail.analysis.modes import contrast
from guardrail.analysis.page import page
from guardrail.analysis.states import final_states
from guardrail.analysis.tasks import DivergencePoint, TaskRuns, tasks_of
from guardrail.errors import InputError


def analyze(
    runs: Runs,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    classifier: ClassifierSource = None,
    tasks: Sequence[str] = (),
    pool_agents: bool = False,
) -> "Analysis":
    """Find where runs of a task diverge, and whether it matters.

    Args:
        runs: A file or folder of recorded runs, or a list of paths and of runs from `read_runs`.
        labels: A SWE-bench report or a CSV that says which runs passed.
        policy: A policy whose `tools`, `classifier`, `false_alarms` and `prices` are used to read the runs.
        classifier: The source of `risk` and `alarm`, in place of the policy's.
        tasks: Task ids to keep. By default, all.
        pool_agents: Compare a task's runs across agents and models, not separately for each.
    """
    profiler = make_profiler(policy, classifier)
    profiles, shelf = collect(recorded(runs, labels, tasks), profiler)
    if not profiles:
        raise InputError("there are no runs to analyse")
    named = None
    if isinstance(classifier, str | os.PathLike):
        named = os.path.abspath(classifier) if os.path.isfile(classifier) else os.fspath(classifier)
    return Analysis(tasks_of(profiles, pool_agents), profiler, shelf, named)


class Analysis(Figures):
    """What `analyze` returns: the figures, and the same as sentences, a page or JSON."""

    @cached_property
    def findings(self) -> list[str]:
        return findings(self)

    def html(self) -> str:
        """The report, as one page that opens offline."""
        return page(self)

    def to_json(self) -> dict[str, Any]:
        """What `guardrail analyze --json` prints."""
        return {
            "findings": self.findings,
            **_curves_json(self.tasks),
            "correctness": asdict(self.correctness),
            "consistency": asdict(self.consistency),
            "agents": [
                {
                    "agent": name,
                    **_curves_json(own.tasks),
                    "correctness": asdict(own.correctness),
                    "consistency": asdict(own.consistency),
                    "effects": [asdict(effect) for effect in own.effects],
                }
                for name, own in self.by_agent.items()
            ],
            "effects": [asdict(effect) for effect in self.effects],
            "modes": [asdict(mode) for mode in self.modes],
            "pairs": self.pairs,
            "suggestions": [asdict(suggestion) for suggestion in self.suggestions],
            "tasks": [_task_json(task) for task in self.tasks],
        }


def _curves_json(tasks: Sequence[TaskRuns]) -> dict[str, Any]:
    found: Sequence[Mapping[int, float]] = curves((task.labelled, task.passes) for task in tasks)
    names = ("pass_at_k", "pass_hat_k", "tasks_at_k")
    return {name: {str(k): v for k, v in curve.items()} for name, curve in zip(names, found, strict=True)}


def _task_json(task: TaskRuns) -> dict[str, Any]:
    return {
        "task_id": task.task_id,
        "agent": task.agent,
        "runs": len(task.runs),
        "passed": task.passes,
        "failed": task.labelled - task.passes,
        "final_states": len(set(final_states(task.runs)) - {None}) or None,
        "can_show": task.can_show,
        "points": [_point_json(point) for point in task.points],
        "pairs": [{"course": c, "stake": stake, "pairs": n} for (c, stake), n in task.states.pairs.items()],
        "attractors": [asdict(attractor) for attractor in task.states.attractors],
    }


def _point_json(point: DivergencePoint) -> dict[str, Any]:
    return {
        "column": point.column.index + 1,
        "contrast": contrast(point),
        "p": point.column.p,
        "corrected_p": point.column.corrected,
        "significant": point.significant,
        **{
            side: [
                {"run_id": t.run.run_id, "step": t.index + 1, "move": t.move and str(t.move)} for t in turns
            ]
            for side, turns in (("passing", point.passing), ("failing", point.failing))
        },
    }
