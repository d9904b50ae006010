"""Recurring failure modes: each task's clearest divergence point, grouped by what the failing runs did."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from guardrail.analysis.runs import SpooledRuns, action_text
from guardrail.analysis.tasks import DivergencePoint, StepAtColumn, TaskRuns
from guardrail.util.text import shorten

MODES = {
    "search strategy": "looked for it another way",
    "wasted orientation": "kept looking around, where passing runs got on with the work",
    "wrong file": "read or edited another file",
    "early edit": "edited, where passing runs were still finding out",
    "skipped check": "went on, where passing runs ran or tested something",
    "different check": "ran or tested something else",
    "extra checking": "ran or tested something, where passing runs did not need to",
    "set-up detour": "differed over installing or configuring",
    "early answer": "answered or stopped, where passing runs went on",
    "overrun": "went on, where passing runs answered or stopped",
    "reply in mid-run": "replied without a call, and then had to go on",
    "no reply in mid-run": "made a call, where passing runs replied without one and then went on",
    "different tool call": "called another tool, or the same with other arguments",
    "different order": "took the same step at another time",
}
_LOOKS = ("read", "search")
_CHECKS = ("test", "run")
_EXAMPLES = 3


@dataclass(frozen=True, slots=True)
class ModeExample:
    task_id: str
    agent: str
    passing_run: str
    passing_step: int
    passing: str  # what it did there
    failing_run: str
    failing_step: int
    failing: str


@dataclass(frozen=True, slots=True)
class Mode:
    name: str
    meaning: str  # what the failing runs did
    points: int
    share: float
    significant: int  # of its points
    examples: Sequence[ModeExample]


def contrast(point: DivergencePoint) -> str:
    """The name for what the typical failing run did, beside the typical passing one."""
    passing = point.passing[0]
    failing = point.failing[0]
    good = passing.kind
    bad = failing.kind
    on_a_file = failing.move is not None and " " not in failing.move.target
    rules = (
        ("different order", passing.move == failing.move and good == bad),
        ("reply in mid-run", bad == "reply"),
        ("early answer", (bad == "end" and good != "end") or failing.move is None),
        ("overrun", (good == "end" and bad != "end") or passing.move is None),
        ("no reply in mid-run", good == "reply"),
        ("set-up detour", "setup" in (good, bad)),
        ("search strategy", good in _LOOKS and bad in _LOOKS and "search" in (good, bad)),
        ("wrong file", good == bad and good in ("read", "edit") and on_a_file),
        ("search strategy", good == bad == "read"),
        ("wasted orientation", bad in _LOOKS),
        ("different check", good in _CHECKS and bad in _CHECKS),
        ("skipped check", good in _CHECKS),
        ("early edit", bad == "edit" and good in _LOOKS),
        ("extra checking", bad in _CHECKS),
    )
    return next((name for name, holds in rules if holds), "different tool call")


def failure_modes(tasks: Sequence[TaskRuns], spool: SpooledRuns) -> list[Mode]:
    """The commonest comes first."""
    diverging = [task for task in tasks if task.points]
    by_mode = defaultdict(list)
    for task in diverging:
        by_mode[contrast(task.points[0])].append(task)

    def describe(step: StepAtColumn) -> tuple[str, int, str]:
        did = shorten(action_text(spool.step(step.run, step.index))) if step.move else "(had ended)"
        return step.run.run_id, step.number, did

    def example(task: TaskRuns) -> ModeExample:
        point = task.points[0]
        return ModeExample(task.task_id, task.agent, *describe(point.passing[0]), *describe(point.failing[0]))

    modes = []
    for name, own in by_mode.items():
        significant = sum(task.points[0].significant for task in own)
        examples = [example(task) for task in own[:_EXAMPLES]]
        modes.append(Mode(name, MODES[name], len(own), len(own) / len(diverging), significant, examples))
    return sorted(modes, key=lambda mode: (-mode.points, mode.name))
