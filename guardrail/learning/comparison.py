"""Several scorers on the same runs and the same bootstrap draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from guardrail.learning.examples import Floats, RunFeatures, by_agent
from guardrail.learning.figures import agent_figures, draw_counts, mixed_tasks, ratio, within_task

ENOUGH = 20  # passing runs, and failing runs, for an agent to be measured on its own
POOLED = "all runs together"
STEP_COUNT = "step count"
Curves = Sequence[Floats]  # for each run, the risk after each step
Figures = dict[str, Floats]


@dataclass(frozen=True, slots=True)
class Estimate:
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


Estimates = dict[str, Estimate | None]  # None: these runs do not define the figure


@dataclass(frozen=True, slots=True)
class Scores:
    mean: Estimates  # the plain mean over agents; for `auroc_task`, over their tasks with both outcomes
    agents: dict[str, Estimates]


def estimate(draws: Floats) -> Estimate | None:
    """From a figure's value, followed by its replicates in a bootstrap over tasks."""
    replicates = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(replicates):
        return None
    return Estimate(*(round(float(x), 4) for x in (draws[0], *np.quantile(replicates, (0.025, 0.975)))))


def measured_agents(examples: Sequence[RunFeatures]) -> dict[str, list[int]]:
    """Pooling agents would reward telling strong ones from weak ones, so it is only the last resort."""

    def enough(places: list[int]) -> bool:
        passed = sum(bool(examples[i].success) for i in places)
        return min(passed, len(places) - passed) >= ENOUGH

    agents = by_agent(examples)
    large = {agent: places for agent, places in agents.items() if enough(places)}
    return large or (agents if len(agents) == 1 else {POOLED: list(range(len(examples)))})


def step_counts(examples: Sequence[RunFeatures]) -> Curves:
    return [np.arange(1.0, len(example.features) + 1) for example in examples]


class ScorerComparison:
    def __init__(self, examples: Sequence[RunFeatures]):
        self.examples, self.agents = examples, measured_agents(examples)
        self.pooled = POOLED in self.agents
        self.failed = np.array([not example.success for example in examples])
        self.mixed = {
            agent: [[places[i] for i in group] for group in mixed_tasks([examples[i] for i in places])]
            for agent, places in self.agents.items()
        }
        self.means: dict[str, Figures] = {}
        self._each: dict[str, dict[str, Figures]] = {}
        self._counts = draw_counts(examples)

    def add(self, scorer: str, curves: Curves, probability: bool = True) -> None:
        """Measure one more scorer. Only a `probability` has a Brier score."""
        each = self._each[scorer] = {}
        for agent, places in self.agents.items():
            own = each[agent] = agent_figures(
                [curves[i] for i in places], self.failed[places], self._counts[:, places]
            )
            own["auroc_task"] = within_task(curves, self.failed, self._counts, self.mixed[agent])
            if not probability:
                own["brier"][:] = np.nan
        groups = [group for groups in self.mixed.values() for group in groups]
        over_tasks = within_task(curves, self.failed, self._counts, groups)
        self.means[scorer] = _mean(list(each.values())) | {"auroc_task": over_tasks}

    def scores(self) -> dict[str, Scores]:
        def estimates(figures: Figures) -> Estimates:
            return {name: estimate(draws) for name, draws in figures.items()}

        return {
            scorer: Scores(estimates(self.means[scorer]), {agent: estimates(f) for agent, f in each.items()})
            for scorer, each in self._each.items()
        }

    def notes(self) -> list[str]:
        enough = f"{ENOUGH} passing and {ENOUGH} failing runs"
        if self.pooled:
            return [f"No agent has {enough}, so they are pooled, which rewards telling one from another."]
        if rest := len(self.examples) - sum(map(len, self.agents.values())):
            return [f"The figures leave out {rest} runs, of agents without {enough}."]
        few = min(self.failed.sum(), (~self.failed).sum()) < ENOUGH
        return [f"With fewer than {enough}, the figures are unreliable."] if few else []


def _mean(agents: Sequence[Mapping[str, Floats]]) -> Figures:
    stacks = {name: np.array([figures[name] for figures in agents]) for name in agents[0]}
    return {name: ratio(np.nansum(s, axis=0), np.isfinite(s).sum(axis=0)) for name, s in stacks.items()}
