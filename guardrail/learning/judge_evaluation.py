"""Measure a judge on labelled runs, beside the classifier's alarm."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import scipy

from guardrail.agent.caller import Caller
from guardrail.agent.model import ModelError
from guardrail.analysis.statistics import mean_or_none
from guardrail.errors import InputError, too_new
from guardrail.guard import Guard
from guardrail.learning.calibration import peak_of
from guardrail.learning.examples import Tally
from guardrail.monitor.spend import price_of
from guardrail.register import Branch
from guardrail.report import Interval, Part, Report, Sentence, Table, with_interval
from guardrail.rules.policy import Judge, Policy
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Usage
from guardrail.util.files import write_atomically
from guardrail.util.redaction import Redactor
from guardrail.verdicts.judge import judge
from guardrail.workspace.home import private

CACHE_FORMAT = 2
FAILURES_IN_A_ROW = 5  # at the start, so many mean that the model cannot be reached


class JudgedRun(NamedTuple):
    task: str
    success: bool
    rejected: bool
    alarm: bool


@dataclass(frozen=True)
class JudgeEvaluation:
    judge: str
    failing: int
    passing: int
    unknown: int  # runs with no usable reply, which count as not turned down
    caught: dict[str, Interval]  # by `judge`, `alarm`, `either` and `both`: of failing runs
    false_alarms: dict[str, Interval]  # the same, of passing runs
    cost_per_run: float | None
    cached: int
    notes: list[str]

    def report(self) -> Report:
        finding = (
            f"{self.judge} rejected {self.caught['judge'].value:.0%} of {self.failing:,} failing runs,"
            f" and {self.false_alarms['judge'].value:.0%} of {self.passing:,} passing ones."
        )
        share = "{:.0%}".format
        rows = [
            (name, with_interval(self.caught[name], share), with_interval(self.false_alarms[name], share))
            for name in self.caught
        ]
        columns = ["By", "Failing (caught)", "Passing (false alarms)"]
        cost = "unknown" if self.cost_per_run is None else f"${self.cost_per_run:.4f}"
        counts = f"Cost a run: {cost}. Replies from the cache: {self.cached:,}. No verdict: {self.unknown:,}."
        table = Table("Runs rejected by the judge and by the risk's alarm, with 95% intervals", columns, rows)
        parts: list[Part] = [Sentence(finding, "finding"), table, *map(Sentence, [counts, *self.notes])]
        return Report("How well the judge does", parts, lambda: asdict(self))


_TURNS_DOWN: dict[str, Callable[[JudgedRun], bool]] = {
    "judge": lambda run: run.rejected,
    "alarm": lambda run: run.alarm,
    "either": lambda run: run.rejected or run.alarm,
    "both": lambda run: run.rejected and run.alarm,
}


@dataclass
class _CachedJudge:
    config: Judge
    policy: Policy
    redactor: Redactor
    costs: list[float] = field(default_factory=list)  # of each reply whose cost is known
    hits: int = 0

    def ask(self, prompt: str) -> str:
        key = json.dumps([self.config.name, self.redactor.text(prompt)])
        file = private("judge") / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        if file.exists():
            self.hits += 1
        else:
            calls = []

            def charge(model: str, usage: Usage) -> None:
                calls.append([model, usage.input, usage.output, usage.cached, usage.cache_write])

            text = Caller(self.redactor, charge)(self.config, prompt)
            write_atomically(
                file, json.dumps({"format": CACHE_FORMAT, "text": text, "calls": calls}).encode()
            )

        reply = json.loads(file.read_bytes())
        if reply["format"] > CACHE_FORMAT:
            raise InputError(too_new(reply["format"], CACHE_FORMAT), file)
        if reply["format"] == 1:
            reply["calls"] = [[self.config.name, *reply["usage"]]]
        costs = [price_of(model, Usage(*tokens), self.policy.prices) for model, *tokens in reply["calls"]]
        if costs and None not in costs:
            self.costs.append(sum(filter(None, costs)))
        return str(reply["text"])


def evaluate_judge(runs: Iterable[RecordedRun], guard: Guard) -> JudgeEvaluation:
    """Measure how much wrong and right work a judge turns down. A model's replies are cached on disk.

    Args:
        runs: Labelled runs, as `read_runs` gives them.
        guard: Its policy gives the `judge`, and the classifier and `false_alarms` of the alarm.
    """
    policy = guard.policy
    tally = Tally()
    if not policy.judge:
        raise InputError("the policy has no `judge` to measure")
    model = _CachedJudge(policy.judge, policy, Redactor(guard.redact))
    threshold = guard.classifier.threshold(policy.false_alarms)
    judged: list[JudgedRun] = []
    errors = Counter[str]()
    for number, run in enumerate(runs):
        steps = run.steps(policy.tools)
        if not steps:
            tally.add("left out: no steps")
            continue
        if run.success is None:
            tally.add("left out: no label")
            continue
        if not (peak := peak_of(run, number, guard.classifier, tally, policy.tools)):
            continue
        answer = steps[-1].answer if steps[-1].final else None
        attempt = Branch(0, steps, run.messages, run.patch, answer)
        task = "\n\n".join(step.prompt for step in steps if step.prompt)
        rejected = False
        try:
            rejected = judge(policy.judge, replace(attempt, risk=peak.risk), task, None, model.ask).rejected
        except ModelError as error:
            errors[str(error)] += 1
            if errors.total() == FAILURES_IN_A_ROW == len(judged) + 1:
                cause = f"the judge gave no verdict on the first {FAILURES_IN_A_ROW} runs"
                raise InputError(f"{cause}: {error}") from None
        judged.append(JudgedRun(peak.task, run.success, rejected, peak.risk > threshold))
    failing = [run for run in judged if not run.success]
    passing = [run for run in judged if run.success]
    if not (failing and passing):
        raise InputError(" ".join(["measuring a judge needs both passing and failing runs.", *tally.notes()]))
    return JudgeEvaluation(
        judge=policy.judge.name,
        failing=len(failing),
        passing=len(passing),
        unknown=errors.total(),
        caught={name: _rate(failing, test) for name, test in _TURNS_DOWN.items()},
        false_alarms={name: _rate(passing, test) for name, test in _TURNS_DOWN.items()},
        cost_per_run=mean_or_none(model.costs),
        cached=model.hits,
        notes=tally.notes() + [f"No verdict, for example: {error}" for error, _ in errors.most_common(1)],
    )


def _rate(runs: Sequence[JudgedRun], test: Callable[[JudgedRun], bool]) -> Interval:
    """The share of `runs` that pass the `test`, with an interval that counts each task once."""
    value = sum(map(test, runs)) / len(runs)
    tasks = len({run.task for run in runs})
    low, high = scipy.stats.binomtest(round(value * tasks), tasks).proportion_ci(method="wilson")
    return Interval(value, min(float(low), value), max(float(high), value))
