"""Turn the signals that held up into a policy to test."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from guardrail.analysis.effects import Effect, comparable, effect_of
from guardrail.analysis.profile import FIRST_STEP, Profile
from guardrail.analysis.tasks import TaskRuns
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.report import percent, points
from guardrail.rules.policy import Policy

_MAX_RULES = 5
_PREAMBLE = (
    "Suggested by `guardrail analyze` from {runs:,} labelled runs. The evidence is association, measured on"
    " the runs that set the thresholds. A rule that spots failing runs may still do harm when it acts, so"
    " compare this policy with no guard, by `guardrail ab`, before you rely on it."
)


@dataclass(frozen=True, slots=True)
class Suggestion:
    signal: str
    when: dict[str, Any]
    do: str | dict[str, str]
    failing: float  # the share of failing runs in which it would have fired
    passing: float
    evidence: str


@dataclass(frozen=True, slots=True)
class _Trigger:
    when: dict[str, Any]
    fires: Callable[[Profile], bool]


def suggest(effects: Sequence[Effect], tasks: Sequence[TaskRuns], false_alarms: float) -> list[Suggestion]:
    """A rule for each signal that held up, if it catches failures that the rules before it miss."""
    mixed = [task for task in tasks if task.mixed]
    runs = [run for task in tasks for run in comparable(task)]
    passing, failing = [run for run in runs if run.success], [run for run in runs if not run.success]
    candidates = []
    for effect in (effect for effect in effects if effect.held):
        for trigger in _triggers(effect, passing, false_alarms):
            # The effect was measured at each task's own median, so test the single threshold again.
            own = effect_of(effect.feature, mixed, trigger.fires)
            if own and own.effect < 0 and own.p <= 0.05:
                candidates.append((effect, trigger, own))

    found: list[Suggestion] = []
    caught: set[int] = set()

    def gain(candidate: tuple[Effect, _Trigger, Effect]) -> float:
        def new(run: Profile) -> bool:
            return run.place not in caught and candidate[1].fires(run)

        return _share(failing, new) - _share(passing, new)

    while candidates and len(found) < _MAX_RULES and gain(best := max(candidates, key=gain)) > 0.01:
        effect, trigger, own = best
        candidates = [candidate for candidate in candidates if candidate[0] is not effect]
        caught.update(run.place for run in runs if trigger.fires(run))
        shares = _share(failing, trigger.fires), _share(passing, trigger.fires)
        evidence = _evidence(effect, own, *shares)
        found.append(Suggestion(effect.feature, trigger.when, _nudge(effect), *shares, evidence))
    return found


def policy_text(suggestions: Sequence[Suggestion], base: Policy, classifier: str | None, runs: int) -> str:
    """The suggestions as YAML, with the settings of `base` that the signals were measured with."""
    settings: dict[str, Any] = {
        "classifier": classifier or base.classifier,
        "false_alarms": base.false_alarms,
    }
    if base.tools:
        settings["tools"] = dict(base.tools)
    parts = [_comment(_PREAMBLE.format(runs=runs)), yaml.safe_dump(settings, sort_keys=False)]
    if not suggestions:
        return "".join(
            [*parts, _comment("No signal held up as a rule, so this policy only watches."), "rules: []\n"]
        )
    parts.append("rules:\n")
    for found in suggestions:
        when = yaml.safe_dump(found.when, default_flow_style=True, sort_keys=False, width=math.inf)
        do = yaml.safe_dump({"do": found.do}, width=100, allow_unicode=True)
        name = yaml.safe_dump({"name": found.signal.replace("_", "-")})
        rule = f"- {name}" + textwrap.indent(f"when: {when}times: 1\n{do}", "  ")
        parts.append(textwrap.indent(_comment(found.evidence) + rule, "  "))
    return "".join(parts)


def _triggers(effect: Effect, passing: Sequence[Profile], false_alarms: float) -> Iterator[_Trigger]:
    """The ways to write a rule for a signal, with thresholds that few passing runs cross."""
    name, settled = effect.feature, {"step": {"above": FIRST_STEP - 1}}
    if name in SYMPTOMS or name == "alarm":
        if effect.effect < 0:
            when = {name: True, **(settled if name == "alarm" else {})}
            yield _Trigger(when, lambda run: run.signals[name] > 0)
        return
    # A value that is too low can only be judged at the end. One that is too high can fire earlier.
    sign, word = (1, "above") if effect.effect < 0 else (-1, "below")

    def at_finish(run: Profile) -> float:
        return max((sign * value for value in run.finals.get(name, ())), default=-math.inf)

    def at_peak(run: Profile) -> float:
        return run.peaks.get(name, -math.inf)

    if math.isfinite(peak := _limit(passing, at_peak, false_alarms)) and sign > 0:
        yield _Trigger({name: {word: peak}, **settled}, lambda run: at_peak(run) > peak)
    if math.isfinite(last := _limit(passing, at_finish, false_alarms)):
        yield _Trigger({"final": True, name: {word: sign * last + 0}}, lambda run: at_finish(run) > last)


def _limit(passing: Sequence[Profile], value: Callable[[Profile], float], share: float) -> float:
    """A round value that at most `share` of the passing runs exceed."""
    values = sorted(filter(math.isfinite, map(value, passing)), reverse=True)
    if not values:
        return math.inf
    limit = values[min(int(share * len(passing)), len(values) - 1)]
    return int(limit) if limit == int(limit) else math.ceil(limit * 1000) / 1000


def _share(runs: Sequence[Profile], fires: Callable[[Profile], bool]) -> float:
    return sum(map(fires, runs)) / len(runs)


def _nudge(effect: Effect) -> str | dict[str, str]:
    if effect.feature in (*SYMPTOMS, "alarm", "risk"):
        return "nudge"
    what = effect.meaning.replace("{", "{{").replace("}", "}}")
    return {
        "nudge": f"Runs that pass are mostly {'lower' if effect.effect < 0 else 'higher'} than this one on:"
        f" {what} (now {{{effect.feature}}}). Review what you have verified and what you only assumed."
    }


def _evidence(effect: Effect, own: Effect, failing: float, passing: float) -> str:
    return (
        f"{effect.feature}: {effect.meaning}. Above a task's median the pass rate changes by"
        f" {points(effect.effect)} points (95% interval {points(effect.low)} to {points(effect.high)};"
        f" {effect.tasks} tasks; corrected p = {effect.corrected_p:.2g}; halves"
        f" {' and '.join(map(points, effect.halves))}). This rule matches {percent(failing)} of the failing"
        f" runs and {percent(passing)} of the passing ones; within a task, runs that it matches pass"
        f" {-100 * own.effect:.0f} points less often."
    )


def _comment(text: str) -> str:
    return "".join(f"# {line}\n" for line in textwrap.wrap(text, 100))
