"""Choose runs, put them in order and add them up. `guardrail runs` and the page both use this."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from guardrail.errors import InputError, unknown
from guardrail.viewer.summary import RunOverview, State, seconds_of

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
STATES: tuple[str, ...] = get_args(State)


@dataclass(frozen=True)
class RunFilter:
    """A run must meet every part that is given.

    Args:
        since: The earliest start: an age such as `2h`, or a date or time in ISO form.
        until: The time before which it started, in the same forms.
        tags: Each is `NAME` or `NAME=VALUE`.
        rule: The name of a rule that acted in it.
        held: Whether `rule` also counts where its action was held back.
        state: One of `STATES`.
        text: Part of its id, task or model.
    """

    since: str | None = None
    until: str | None = None
    tags: Sequence[str] = ()
    rule: str | None = None
    held: bool = False
    state: str | None = None
    text: str | None = None

    def apply(self, runs: Iterable[RunOverview]) -> list[RunOverview]:
        """Those of `runs` that match: the ones that most need attention first, and then the newest."""
        if self.state and self.state not in STATES:
            raise InputError(unknown("state", self.state, STATES))
        earliest = _moment(self.since) if self.since else float("-inf")
        latest = _moment(self.until) if self.until else float("inf")
        chosen = [run for run in runs if earliest <= run.started < latest and self._matches(run)]
        return sorted(chosen, key=lambda run: (run.attention[0], -run.started, run.run_id, run.key))

    def _matches(self, run: RunOverview) -> bool:
        decisions = (*run.fired, *run.held) if self.held else run.fired
        if self.rule and not any(decision.rule == self.rule for decision in decisions):
            return False
        names = (run.run_id, run.task_id or "", run.model or "", run.prompt)
        if self.text and not any(self.text.casefold() in name.casefold() for name in names):
            return False
        if self.state and run.state != self.state:
            return False
        return all(_has_tag(run, tag) for tag in self.tags)


def totals(runs: Sequence[RunOverview]) -> dict[str, Any]:
    """The sums over `runs`, and the same for each rule and each model."""
    by_model: dict[str | None, list[RunOverview]] = defaultdict(list)
    for run in runs:
        by_model[run.model].append(run)
    states = Counter[str](run.state for run in runs)
    return {
        **_spent(runs),
        "states": {state: states[state] for state in STATES if states[state]},
        "interventions": sum(len(run.fired) for run in runs),
        "rules": _by_rule(runs),
        "models": [{"model": model, **_spent(by_model[model])} for model in sorted(by_model, key=str)],
    }


def _spent(runs: Sequence[RunOverview]) -> dict[str, Any]:
    costs = [run.cost for run in runs if run.cost is not None]
    return {
        "runs": len(runs),
        "passed": sum(run.success is True for run in runs),
        "failed": sum(run.success is False for run in runs),
        "steps": sum(run.steps for run in runs),
        "tokens": sum(run.tokens for run in runs),
        "cost": sum(costs) if costs else None,
        "unpriced": len(runs) - len(costs),
        "estimated": sum(run.estimated for run in runs),
    }


def _by_rule(runs: Iterable[RunOverview]) -> list[dict[str, Any]]:
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for run in runs:
        for name, decisions in (("fired", run.fired), ("held", run.held)):
            for decision in decisions:
                counts[decision.rule, decision.action][name] += 1
                counts[decision.rule, decision.action]["marked_wrong"] += decision.marked_wrong
        for pair in {(decision.rule, decision.action) for decision in run.fired}:
            counts[pair]["runs"] += 1
    names = ("fired", "runs", "held", "marked_wrong")
    return [
        {"rule": rule, "action": action, **{name: count[name] for name in names}}
        for (rule, action), count in sorted(counts.items(), key=lambda item: (-item[1]["fired"], item[0]))
    ]


def _has_tag(run: RunOverview, tag: str) -> bool:
    name, _, wanted = tag.partition("=")
    if tag in run.tags:
        return True
    return name in run.tags and wanted in (str(run.tags[name]), json.dumps(run.tags[name]))


def _moment(text: str) -> float:
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip().lower()):
        return time.time() - float(age[1]) * SECONDS[age[2]]
    if (seconds := seconds_of(text.strip())) is None:
        raise InputError(
            f"a time is an age such as 30m, 12h or 7d, or a date such as 2026-01-31, not {text!r}"
        )
    return seconds
