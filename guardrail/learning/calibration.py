"""Keep a classifier's weights, and set its thresholds from the highest risk of each of an agent's runs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from guardrail.errors import InputError
from guardrail.learning.examples import (
    CUT_SHORT,
    RunFeatures,
    Tally,
    Tools,
    agent_of,
    task_of,
    to_example,
    usable,
)
from guardrail.monitor.classifier import (
    FOLDS,
    Classifier,
    Source,
    conformal,
    fold_of,
    load_classifier,
    runs_needed,
)
from guardrail.report import Table
from guardrail.trajectory.recorded import RecordedRun


@dataclass(frozen=True, slots=True)
class Peak:
    risk: float
    task: str
    agent: str
    model: str | None

    @classmethod
    def of(cls, example: RunFeatures, risk: float) -> "Peak":
        return cls(float(risk), example.task, example.agent, example.model)


@dataclass(frozen=True, slots=True)
class AlarmRate:
    """The share of one agent's runs that ever alarm."""

    agent: str
    runs: int
    before: float  # at the classifier's own threshold
    after: float | None  # at thresholds set on other tasks' runs; None when those are too few


def peak_of(run: RecordedRun, number: int, classifier: Classifier, tally: Tally, tools: Tools) -> Peak | None:
    if not usable(run, tally):
        return None
    if run.guarded and run.guarded.steps and not any(step.messages for step in run.guarded.steps):
        if run.guarded.classifier.rpartition("@")[2] != classifier.identity.rpartition("@")[2]:
            tally.add(f"left out: numbers only, from {run.guarded.classifier} and not {classifier.identity}")
            return None
        last = min((made.step for made in run.guarded.interventions), default=len(run.guarded.steps))
        risk = max((step.risk for step in run.guarded.steps[:last]), default=0.0)
        return Peak(risk, task_of(run, number), agent_of(run), run.model)
    if not (example := to_example(run, number, tools)):
        tally.add("left out: no steps")
        return None
    models = [classifier.model]
    if classifier.trained_on(example.task) and (example.model or "") in classifier.training.models:
        models.append(classifier.without(example.task).model)  # a run that it learned from looks too safe
    return Peak.of(example, max(example.risks(model).max() for model in models))


def alarm_rates(peaks: Sequence[Peak], threshold: float, rate: float, together: bool) -> list[AlarmRate]:
    """Before calibration and after it: on all agents `together`, or on each alone."""
    agents = defaultdict(list)
    for peak in peaks:
        agents[peak.agent].append(peak)
    rates = []
    for agent, own in sorted(agents.items()):
        pool = peaks if together else own
        others = [outside(pool, fold) for fold in range(FOLDS)]
        limits = [conformal(risks, rate) for risks in others]
        before = sum(peak.risk > threshold for peak in own) / len(own)
        after = None
        if min(map(len, others)) >= runs_needed(rate):
            after = round(sum(peak.risk > limits[fold_of(peak.task)] for peak in own) / len(own), 4)
        rates.append(AlarmRate(agent, len(own), round(before, 4), after))
    return rates


def rates_table(title: str, rates: Sequence[AlarmRate], kind: str = "Passing runs") -> Table:
    rows = []
    for rate in rates:
        after = "too few" if rate.after is None else f"{rate.after:.1%}"
        rows.append((rate.agent, rate.runs, f"{rate.before:.1%}", after))
    columns = ["Agent", kind, "Uncalibrated", "Calibrated"]
    return Table(f"{title} (calibrated: by the runs of other tasks)", columns, rows)


def outside(peaks: Sequence[Peak], fold: int | None) -> tuple[float, ...]:
    """The risks of the other folds' runs, in rising order."""
    return tuple(sorted(peak.risk for peak in peaks if fold_of(peak.task) != fold))


@dataclass(frozen=True, slots=True)
class Calibrated:
    classifier: Classifier
    labelled: bool  # the thresholds come from passing runs; else from all runs
    rates: list[AlarmRate]
    notes: tuple[str, ...]


def calibrate(
    runs: Iterable[RecordedRun],
    classifier: Source = "default",
    *,
    false_alarms: float = 0.1,
    name: str = "calibrated",
    tools: Tools = None,
) -> Calibrated:
    """Set a classifier's thresholds from an agent's runs. The result serves any rate with enough runs.

    Args:
        runs: The agent's runs. If any has a label, the passing ones are used; otherwise all are.
        classifier: A shipped name, a file, a classifier, or a function of the features.
        false_alarms: The share of runs that may alarm. Too few runs for it is an error.
        name: The name of the new classifier.
        tools: The kinds of your own tools, as in a policy's `tools`.
    """
    if not 0 < false_alarms < 1:
        raise InputError(f"false_alarms must lie between 0 and 1, not {false_alarms:g}")
    before = load_classifier(classifier)
    tally = Tally()
    labelled = False
    passing: list[Peak] = []
    unknown: list[Peak] = []
    for number, run in enumerate(runs):
        labelled = labelled or run.success is not None
        if run.success is False:
            continue
        peak = peak_of(run, number, before, tally, tools)
        if peak and run.success:
            passing.append(peak)
        elif peak:
            unknown.append(peak)
    peaks = unknown
    kind = "runs"
    if labelled:
        peaks = passing
        kind = "passing runs"
        if unknown:
            tally["left out: no label"] = len(unknown)
    asked = f"{false_alarms * 100:g}%"
    needed = runs_needed(false_alarms)
    if len(peaks) < needed:
        lack = f"{asked} false alarms needs at least {needed} {kind}, and there are {len(peaks)}."
        raise InputError(" ".join(["too few runs:", lack, *tally.notes()]))
    spread = 2 * (false_alarms * (1 - false_alarms) / (len(peaks) + 2)) ** 0.5
    notes = [
        *tally.notes(),
        f"Calibrated on {len(peaks)} {kind}; {asked} needs at least {needed}. With this many, the rate on new"
        f" runs may be off by about {spread * 100:.0f} points either way.",
    ]
    if not labelled:
        notes.append(
            f"No run has a label, so all were used: about {asked} of all runs will alarm, passing or failing."
            " If failing runs score higher, fewer passing runs alarm than that, and fewer failures are caught"
            " than with labels."
        )
    if tally[CUT_SHORT]:
        notes.append("Runs cut short may have gone on to higher risks. Runs under `observe` calibrate best.")
    if len({peak.agent for peak in peaks}) > 1:
        notes.append("The rate holds for this mix of agents. To have it for each, calibrate on each alone.")
    rates = alarm_rates(peaks, before.threshold(false_alarms), false_alarms, together=True)
    return Calibrated(with_thresholds(replace(before, name=name), peaks), labelled, rates, tuple(notes))


def with_thresholds(classifier: Classifier, peaks: Sequence[Peak]) -> Classifier:
    models = tuple(sorted({peak.model for peak in peaks if peak.model}))
    folds = tuple(
        replace(fold, name=classifier.name, peaks=outside(peaks, number), calibrated_on=models)
        for number, fold in enumerate(classifier.folds)
    )
    return replace(classifier, peaks=outside(peaks, None), calibrated_on=models, folds=folds)
