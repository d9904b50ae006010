"""The figures of an analysis, which the findings, the tables and the report are made from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import median_low

from guardrail.analysis.collect import SpooledRuns
from guardrail.analysis.consistency import Consistency, Correctness, consistency, correctness, curves
from guardrail.analysis.effects import Effect, feature_effects
from guardrail.analysis.modes import Mode, failure_modes
from guardrail.analysis.profile import Profiler
from guardrail.analysis.states import COURSES, STAKES
from guardrail.analysis.suggestion import Suggestion, policy_text, suggest
from guardrail.analysis.tasks import TaskRuns


@dataclass(repr=False)
class Figures:
    """Each figure is computed on first use."""

    tasks: Sequence[TaskRuns]
    profiler: Profiler
    shelf: SpooledRuns
    classifier: str | None  # the name or path to write in a suggested policy, if it overrides the policy's
    pass_at_k: dict[int, float] = field(init=False)
    pass_hat_k: dict[int, float] = field(init=False)
    tasks_at_k: dict[int, int] = field(init=False)

    def __post_init__(self) -> None:
        counts = ((task.labelled, task.passes) for task in self.tasks)
        self.pass_at_k, self.pass_hat_k, self.tasks_at_k = curves(counts)

    @cached_property
    def correctness(self) -> Correctness:
        return correctness(self.tasks)

    @cached_property
    def consistency(self) -> Consistency:
        return consistency(self.tasks)

    @cached_property
    def agents(self) -> dict[str, tuple[Correctness, Consistency]]:
        return {name: (own.correctness, own.consistency) for name, own in self.by_agent.items()}

    @cached_property
    def by_agent(self) -> dict[str, "Figures"]:
        """The same figures for each agent's runs alone. Sentences, tables and plots are made from these."""
        names = sorted({task.agent for task in self.tasks})
        if len(names) == 1:
            return {names[0]: self}
        groups = {name: [task for task in self.tasks if task.agent == name] for name in names}
        return {
            name: Figures(own, self.profiler, self.shelf, self.classifier) for name, own in groups.items()
        }

    @cached_property
    def level_curves(self) -> tuple[dict[int, float], dict[int, float], int]:
        """pass@k and pass^k over one set of tasks for every k, and the number of those tasks."""
        depth = median_low([task.labelled for task in self.tasks if task.labelled > 1] or [1])
        counts = [(task.labelled, task.passes) for task in self.tasks if task.labelled >= depth]
        any_of, all_of, _ = curves(counts, depth)
        return any_of, all_of, len(counts)

    @cached_property
    def task_count(self) -> int:
        """A task that several agents ran counts once."""
        runs = [task.runs[0] for task in self.tasks]
        named = {(run.task_id, run.benchmark) for run in runs if run.task_id is not None}
        return len(named) + sum(run.task_id is None for run in runs)

    @cached_property
    def effects(self) -> list[Effect]:
        return feature_effects(self.tasks)

    @cached_property
    def modes(self) -> list[Mode]:
        return failure_modes(self.tasks, self.shelf)

    @cached_property
    def pairs(self) -> dict[str, dict[str, int]]:
        """Pairs of runs of one task, by the course of their files and then by their verdicts."""
        total = sum((task.states.pairs for task in self.tasks), Counter[tuple[str, str]]())
        return {course: {stake: total[course, stake] for stake in STAKES} for course in COURSES}

    @cached_property
    def suggestions(self) -> list[Suggestion]:
        return suggest(self.effects, self.tasks, self.profiler.policy.false_alarms)

    def suggested_policy(self) -> str:
        """YAML, with each rule's evidence in a comment."""
        labelled = self.correctness.passed + self.correctness.failed
        return policy_text(self.suggestions, self.profiler.policy, self.classifier, labelled)
