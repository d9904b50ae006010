"""Measure a classifier beside the baselines, on tasks that it has not seen."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from guardrail.learning.calibration import AlarmRate, Peak, alarm_rates, rates_table
from guardrail.learning.examples import RunFeatures, Tally, Tools, labelled_examples, require_outcomes
from guardrail.learning.figures import (
    ALARMS,
    HEADLINE,
    RANKING,
    RATES,
    STEP_COUNT,
    Curves,
    ScorerComparison,
    Scores,
    figures_table,
    step_counts,
)
from guardrail.learning.fit import Fitter, fit, fit_folds
from guardrail.learning.loop_rules import LOOP_RULES
from guardrail.monitor.classifier import Model, Source, Weights, load_classifier
from guardrail.monitor.features import CLASSIC
from guardrail.report import Part, Report, Sentence, Table
from guardrail.trajectory.recorded import RecordedRun

CLASSIFIER = "classifier"
SIX = "six classic features"
BINS = 10


@dataclass(frozen=True, slots=True)
class Bin:
    """A row of the reliability table: the runs whose last risk lies from `low` to `high`."""

    low: float
    high: float
    runs: int
    risk: float
    failed: float


@dataclass(frozen=True, slots=True)
class Evaluation:
    classifier: str
    runs: int
    mixed_tasks: int
    scores: dict[str, Scores]
    agent_left_out: dict[str, Scores]  # of models fitted without the agent, as well as without the task
    reliability: list[Bin]
    false_alarms: dict[str, list[AlarmRate]]  # by the rate asked, in percent
    notes: tuple[str, ...]

    def report(self) -> Report:
        agents = self.scores[CLASSIFIER].agents
        means = {name: scores.mean for name, scores in self.scores.items()}
        left_out = {name: scores.mean for name, scores in self.agent_left_out.items()}
        parts: list[Part] = [
            Sentence(
                f"{self.classifier} on {self.runs:,} runs. Agents: {len(agents)}; tasks with both outcomes:"
                f" {self.mixed_tasks}. In brackets: 95% intervals, bootstrapped over tasks."
            ),
            figures_table("Ranking, as a mean over agents", (*RANKING, "auprc", "brier"), means),
            figures_table(
                "Failures caught and their steps saved, by the false alarms allowed", ALARMS, means
            ),
            figures_table(
                "One agent left out at a time: refitted from scratch on the others", HEADLINE, left_out
            ),
        ]
        if len(agents) > 1:
            for agent in agents:
                own = {name: scores.agents[agent] for name, scores in self.scores.items()}
                parts.append(figures_table(agent, HEADLINE, own))
        bins = [
            (f"{b.low:.1f}-{b.high:.1f}", b.runs, f"{b.risk:.0%}", f"{b.failed:.0%}")
            for b in self.reliability
        ]
        parts.append(Table("Reliability", ["Last risk", "Runs", "Mean risk", "Failed"], bins))
        parts.append(rates_table("False alarms, with 10% asked", self.false_alarms["10"]))
        parts += [Sentence(note) for note in self.notes]
        return Report("How well the classifier does", parts, lambda: asdict(self))


def evaluate(
    runs: Iterable[RecordedRun],
    classifier: Source = "default",
    *,
    train_on: Iterable[RecordedRun] | None = None,
    tools: Tools = None,
) -> Evaluation:
    """Measure a classifier and the baselines, each on tasks that it was not fitted to.

    Args:
        runs: Labelled runs, as `read_runs` gives them.
        classifier: A shipped name, a file, a classifier, or a function of the features.
        train_on: The runs to fit the baselines and the agent-left-out models to. By default, `runs`.
        tools: The kinds of your own tools, as in a policy's `tools`.
    """
    loaded = load_classifier(classifier)
    tally = Tally()
    examples = labelled_examples(runs, tally, tools)
    require_outcomes(examples, 1, "evaluate", tally)
    training = examples
    if train_on is not None:
        unused = Tally()
        training = labelled_examples(train_on, unused, tools)
        require_outcomes(training, 1, "fit the baselines", unused)
    for example in examples:
        if loaded.trained_on(example.task):
            scored = "by the fold that left it out" if loaded.folds else "by weights that have seen it"
            tally.add(f"of a task that {loaded.name} was trained on: scored {scored}")

    curves = [example.risks(loaded.without(example.task).model) for example in examples]
    comparison = ScorerComparison(examples)
    comparison.add(CLASSIFIER, curves)
    comparison.add(STEP_COUNT, step_counts(examples), probability=False)
    classic = fit_folds(training, _classic)
    comparison.add(SIX, [example.risks(classic[example.fold]) for example in examples])
    for rule in LOOP_RULES:
        fired = [np.arange(1, len(e.features) + 1) >= (e.loops[rule] or np.inf) for e in examples]
        comparison.add(rule, [curve.astype(float) for curve in fired], probability=False)

    left_out = ScorerComparison(examples)
    if len({example.agent for example in training} | set(left_out.agents)) > 1 and not left_out.pooled:
        left_out.add(CLASSIFIER, _without_agent(left_out, training, lambda some, _: fit(some)))
        left_out.add(STEP_COUNT, step_counts(examples), probability=False)
        left_out.add(SIX, _without_agent(left_out, training, _classic))

    measured = sorted(place for places in comparison.agents.values() for place in places)
    peaks = [Peak.of(examples[i], curves[i].max()) for i in measured if examples[i].success]
    risks = np.array([curves[i][-1] for i in measured])
    failed = comparison.failed[measured]
    bins = np.minimum(risks * BINS, BINS - 1).astype(int)
    reliability = []
    for number in sorted(set(bins.tolist())):
        inside = bins == number
        means = (round(float(values[inside].mean()), 4) for values in (risks, failed))
        reliability.append(Bin(number / BINS, (number + 1) / BINS, int(inside.sum()), *means))
    return Evaluation(
        loaded.identity,
        len(examples),
        sum(map(len, comparison.mixed.values())),
        comparison.scores(),
        left_out.scores(),
        reliability,
        {name: alarm_rates(peaks, loaded.threshold(r), r, together=False) for name, r in RATES.items()},
        (*tally.notes(), *comparison.notes()),
    )


def _classic(examples: Sequence[RunFeatures], fold: int) -> Model:
    return fit(examples, Weights(), CLASSIC, words=False)


def _without_agent(comparison: ScorerComparison, training: Sequence[RunFeatures], fitter: Fitter) -> Curves:
    curves = list(step_counts(comparison.examples))  # those of unmeasured agents are never read
    fitted: dict[int, list[Model]] = {}
    for agent, places in comparison.agents.items():
        others = [example for example in training if example.agent != agent]
        # Agents outside the training runs share their models.
        key = places[0] if len(others) < len(training) else -1
        if key not in fitted:
            fitted[key] = fit_folds(others, fitter)
        for place in places:
            curves[place] = comparison.examples[place].risks(fitted[key][comparison.examples[place].fold])
    return curves
