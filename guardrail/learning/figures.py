"""How well risks tell failing runs from passing ones: several scorers, on the same bootstrap draws.

Each figure takes `counts`, a row a draw and a column a run: how often the draw holds that run. The first
row is all ones, so every figure comes back as its value followed by its bootstrap replicates.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from guardrail.analysis.statistics import Floats
from guardrail.learning.examples import RunFeatures, by_agent
from guardrail.report import UNKNOWN, Interval, Table

Flags = NDArray[np.bool_]
DRAWS = 500
RATES = {"5": 0.05, "10": 0.10}
ENOUGH = 20  # passing runs, and failing runs, for an agent to be measured on its own
POOLED = "all runs together"
STEP_COUNT = "step count"
RANKING = ("auroc_mid", "auroc_end", "auroc_task")
ALARMS = ("caught_5", "saved_5", "caught_10", "saved_10")
HEADLINE = (*RANKING, "caught_10", "saved_10")
_TITLES = {
    "auroc_mid": "AUROC mid-run",
    "auroc_end": "AUROC end",
    "auroc_task": "Within task",
    "auprc": "AUPRC",
    "brier": "Brier",
    **{f"{name}_{rate}": f"{name.capitalize()} at {rate}%" for name in ("caught", "saved") for rate in RATES},
}

Curves = Sequence[Floats]  # for each run, the risk after each step
Figures = dict[str, Floats]
Estimates = dict[str, Interval | None]  # None: these runs do not define the figure


def draw_counts(examples: Sequence[RunFeatures]) -> Floats:
    """Tasks are drawn, not runs: runs of one task succeed and fail together."""
    tasks, task_of = np.unique([example.task for example in examples], return_inverse=True)
    draws = np.random.default_rng(0).multinomial(len(tasks), np.full(len(tasks), 1 / len(tasks)), DRAWS)
    return np.vstack([np.ones(len(tasks)), draws])[:, task_of]


def agent_figures(curves: Sequence[Floats], failed: Flags, counts: Floats) -> dict[str, Floats]:
    lengths = np.array([len(curve) for curve in curves])
    middle = max(2, int(np.median(lengths)) // 2)  # one step for all: a share of its length would leak it
    reach = lengths >= middle
    at_middle = np.array([curve[middle - 1] for curve in curves if len(curve) >= middle])
    at_end = np.array([curve[-1] for curve in curves])
    figures = {
        "auroc_mid": auroc(at_middle, failed[reach], counts[:, reach]),
        "auroc_end": auroc(at_end, failed, counts),
        "auprc": auprc(at_end, failed, counts),
        "brier": ratio(counts @ (at_end - failed) ** 2, counts.sum(1)),
    }
    for name, rate in RATES.items():
        figures[f"caught_{name}"], figures[f"saved_{name}"] = alarms(curves, failed, counts, rate)
    return figures


def auroc(scores: Floats, failed: Flags, counts: Floats) -> Floats:
    below = _count_below(scores[~failed], counts[:, ~failed], scores[failed])
    above = _count_below(-scores[~failed], counts[:, ~failed], -scores[failed])
    pairs = counts[:, failed].sum(1) * counts[:, ~failed].sum(1)
    return 0.5 + ratio((counts[:, failed] * (below - above)).sum(1), 2 * pairs)


def auprc(scores: Floats, failed: Flags, counts: Floats) -> Floats:
    """Average precision."""
    failures = counts[:, failed]
    right = failures.sum(1, keepdims=True) - _count_below(scores[failed], failures, scores[failed])
    flagged = counts.sum(1, keepdims=True) - _count_below(scores, counts, scores[failed])
    return ratio((failures * right / np.maximum(flagged, 1)).sum(1), failures.sum(1))


def alarms(curves: Sequence[Floats], failed: Flags, counts: Floats, rate: float) -> tuple[Floats, Floats]:
    """Failures caught, and their steps saved, at the lowest threshold that `rate` of passing runs exceed."""
    peaks = np.array([curve.max() for curve in curves])[~failed]
    order = np.argsort(peaks)
    quiet = counts[:, ~failed][:, order].cumsum(1)
    threshold = peaks[order][(quiet >= (1 - rate) * quiet[:, -1:] - 1e-9).argmax(1)]
    failing = [np.maximum.accumulate(curve) for curve, bad in zip(curves, failed, strict=True) if bad]
    loud = np.array([len(curve) - curve.searchsorted(threshold, "right") for curve in failing]).T
    failures = counts[:, failed]
    caught = ratio((failures * (loud > 0)).sum(1), failures.sum(1))
    return caught, ratio((failures * np.maximum(loud - 1, 0)).sum(1), failures @ list(map(len, failing)))


def mixed_tasks(examples: Sequence[RunFeatures]) -> list[list[int]]:
    """The places of one agent's runs of one task, where those have both outcomes."""
    groups = defaultdict(list)
    for place, example in enumerate(examples):
        groups[example.agent, example.task].append(place)
    return [group for group in groups.values() if len({examples[i].success for i in group}) == 2]


def within_task(curves: Sequence[Floats], failed: Flags, counts: Floats, groups: list[list[int]]) -> Floats:
    at_end = np.array([curve[-1] for curve in curves])
    each = [auroc(at_end[group], failed[group], np.ones((1, len(group))))[0] for group in groups]
    drawn = counts[:, [group[0] for group in groups]]
    return ratio(drawn @ np.array(each), drawn.sum(1))


def ratio(part: Floats, whole: Floats) -> Floats:
    """NaN where there is nothing to divide by."""
    return np.asarray(part / np.where(whole > 0, whole, np.nan))


def _count_below(scores: Floats, counts: Floats, limits: Floats) -> Floats:
    order = np.argsort(scores)
    running = np.hstack([np.zeros((len(counts), 1)), counts[:, order].cumsum(1)])
    return running[:, scores[order].searchsorted(limits)]


@dataclass(frozen=True, slots=True)
class Scores:
    mean: Estimates  # the plain mean over agents; for `auroc_task`, over their tasks with both outcomes
    agents: dict[str, Estimates]


def estimate(draws: Floats) -> Interval | None:
    """From a figure's value, followed by its replicates in a bootstrap over tasks."""
    replicates = draws[1:][np.isfinite(draws[1:])]
    if not np.isfinite(draws[0]) or not len(replicates):
        return None
    return Interval(*(round(float(x), 4) for x in (draws[0], *np.quantile(replicates, (0.025, 0.975)))))


def measured_agents(examples: Sequence[RunFeatures]) -> dict[str, list[int]]:
    """Pooling agents would reward telling strong ones from weak ones, so it is only the last resort."""

    def enough(places: list[int]) -> bool:
        passed = sum(bool(examples[i].success) for i in places)
        return min(passed, len(places) - passed) >= ENOUGH

    agents = by_agent(examples)
    large = {agent: places for agent, places in agents.items() if enough(places)}
    if large or len(agents) == 1:
        return large or agents
    return {POOLED: list(range(len(examples)))}


def step_counts(examples: Sequence[RunFeatures]) -> Curves:
    return [np.arange(1.0, len(example.features) + 1) for example in examples]


class ScorerComparison:
    def __init__(self, examples: Sequence[RunFeatures]):
        self.examples = examples
        self.agents = measured_agents(examples)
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
        each = self._each.setdefault(scorer, {})
        for agent, places in self.agents.items():
            own = agent_figures([curves[i] for i in places], self.failed[places], self._counts[:, places])
            each[agent] = own
            own["auroc_task"] = within_task(curves, self.failed, self._counts, self.mixed[agent])
            if not probability:
                own["brier"][:] = np.nan
        groups = [group for groups in self.mixed.values() for group in groups]
        over_tasks = within_task(curves, self.failed, self._counts, groups)
        means = {}
        for name in own:
            stack = np.array([figures[name] for figures in each.values()])
            means[name] = ratio(np.nansum(stack, axis=0), np.isfinite(stack).sum(axis=0))
        self.means[scorer] = means | {"auroc_task": over_tasks}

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
        if min(self.failed.sum(), (~self.failed).sum()) < ENOUGH:
            return [f"With fewer than {enough}, the figures are unreliable."]
        return []


def figures_table(title: str, figures: Sequence[str], scorers: Mapping[str, Estimates]) -> Table:
    def cell(name: str, found: Interval | None) -> str:
        if not found:
            return UNKNOWN
        if name in ALARMS:
            return f"{found.value:.0%} ({found.low * 100:.0f}-{found.high * 100:.0f})"
        interval = f"{found.low:.2f}-{found.high:.2f}".replace("0.", ".")  # so that five fit in 80 columns
        return f"{found.value:.2f} ({interval})"

    rows = [[scorer, *(cell(name, own[name]) for name in figures)] for scorer, own in scorers.items()]
    return Table(title, ["", *(_TITLES[name] for name in figures)], rows)
