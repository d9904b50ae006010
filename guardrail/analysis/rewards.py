"""`export rewards`: a reward for every step, from the change in risk."""

from collections.abc import Iterator
from typing import Any

from guardrail.analysis.collect import (
    ClassifierSource,
    File,
    PolicySource,
    Runs,
    profiler_for,
    recorded,
)
from guardrail.analysis.profile import Profiler
from guardrail.monitor.divergence import move_of
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.redaction import Redactor

COLUMNS = ("run_id", "task_id", "success", "step", "move", "risk", "reward")


def export_rewards(
    runs: Runs,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    classifier: ClassifierSource = None,
) -> Iterator[dict[str, Any]]:
    """A row for each step. Its reward is the fall in risk; the first step, with none before it, gets 0."""
    profiler = profiler_for(policy, classifier)
    return (row for run in recorded(runs, labels) for row in _rows(run, profiler))


def _rows(run: RecordedRun, profiler: Profiler) -> Iterator[dict[str, Any]]:
    steps = run.steps(profiler.policy.tools)
    risks = [reading.risk for reading in profiler.readings(steps)]
    moves = Redactor().json([str(move_of(step)) for step in steps])
    if run.guarded and not steps:  # a journal without text still has its risks
        risks = [step.risk for step in run.guarded.steps if step.survived]
        moves = [""] * len(risks)
    for number, (move, before, risk) in enumerate(zip(moves, risks[:1] + risks, risks, strict=False), 1):
        values = run.run_id, run.task_id, run.success, number, move, risk, before - risk
        yield dict(zip(COLUMNS, values, strict=True))
