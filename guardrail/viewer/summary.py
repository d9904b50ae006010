"""What is listed about each run, and how runs are chosen, ordered and added up."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, get_args

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.trajectory.recorded import Guarded, Intervention, RecordedRun
from guardrail.trajectory.split import person_texts_in, spans
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

State = Literal["waiting", "running", "unfinished", "crashed", "stopped", "finished"]
LIVE_SECONDS = 600  # an unfinished journal that was written within this time counts as running
PROMPT_LIMIT = 120


class Fired(NamedTuple):
    """A rule's action, carried out or held."""

    step: int
    rule: str
    action: str
    marked_wrong: bool


@dataclass
class RunOverview:
    """One row of the list. The fields from `policy` on are known only for a journal."""

    key: str  # names the run in an index, since ids can repeat
    file: str
    position: int  # among the runs of its file
    run_id: str
    task_id: str | None
    trial: int | None
    prompt: str  # the beginning of the task
    model: str | None
    tags: dict[str, Any]
    started: float  # seconds since the epoch; where a log does not say, when its file was written
    written: float
    success: bool | None
    steps: int = 0  # abandoned ones too
    risk: float | None = None  # at the last step that stands
    alarm: bool = False
    tokens: int = 0
    cost: float | None = None
    estimated: bool = False  # tokens and cost were partly guessed from the text
    policy: str | None = None
    holdout: float = 0.0
    held_out: bool = False
    outcome: str | None = None
    stopped: bool = False
    accepted: bool | None = None  # by the check and the judge
    fired: Sequence[Fired] = ()
    held: Sequence[Fired] = ()
    questions: list[dict[str, Any]] = field(default_factory=list)  # what it is waiting to be told now

    @property
    def is_journal(self) -> bool:
        return self.policy is not None

    @property
    def is_open(self) -> bool:
        """Whether it is a journal that has no end yet, so that the run can be steered."""
        return self.is_journal and self.outcome is None

    @property
    def state(self) -> State:
        if self.questions:
            return "waiting"
        if self.is_open:
            return "running" if time.time() - self.written < LIVE_SECONDS else "unfinished"
        if self.stopped:
            return "stopped"
        return "crashed" if (self.outcome or "").startswith("raised") else "finished"

    @property
    def verdict(self) -> str | None:
        """The label if there is one, and otherwise what the check and the judge said."""
        if self.success is not None:
            return "pass" if self.success else "fail"
        return {True: "accepted", False: "turned down", None: None}[self.accepted]

    @property
    def attention(self) -> tuple[int, str]:
        """How soon a person should look, from 0, and why."""
        state, unlabelled = self.state, self.success is None
        cases = (
            (state == "waiting", "needs approval"),
            (state == "running" and self.alarm, "high risk"),
            (state == "running" and bool(self.fired), "a rule acted"),
            (state == "running", ""),
            (unlabelled and state in ("crashed", "stopped"), self.outcome or ""),
            (unlabelled and state == "unfinished", "no recent step"),
            (unlabelled and self.accepted is False, "work turned down"),
            (unlabelled and self.alarm, "high risk"),
            (self.success is False, ""),
            (unlabelled, ""),
        )
        return next(((rank, why) for rank, (holds, why) in enumerate(cases) if holds), (len(cases), ""))

    def to_json(self) -> dict[str, Any]:
        return {
            **vars(self),
            "started": _iso(self.started),
            "written": _iso(self.written),
            "fired": [fired._asdict() for fired in self.fired],
            "held": [held._asdict() for held in self.held],
            "state": self.state,
            "verdict": self.verdict,
            "attention": self.attention[1],
        }


def summarise(run: RecordedRun, key: str, position: int, written: float, guard: Guard) -> RunOverview:
    """The row for a run.

    Args:
        run: The run, as read.
        key: Its name in the index.
        position: Its place among the runs of its file.
        written: When that file was last written.
        guard: Scores and prices a log that is not a journal.
    """
    prompts = person_texts_in(spans(run.messages[:8])[0].parsed)
    prompt = shorten(Redactor().text(prompts[-1][: PROMPT_LIMIT * 10]), PROMPT_LIMIT) if prompts else ""
    summary = RunOverview(
        key=key,
        file=run.source,
        position=position,
        run_id=run.run_id,
        task_id=run.task_id,
        trial=run.trial,
        prompt=prompt,
        model=run.model,
        tags=dict(run.tags),
        started=seconds_of(run.started or "") or written,
        written=written,
        success=run.success,
    )
    if run.guarded:
        _add_journal(summary, run, run.guarded)
    else:
        _add_scores(summary, run, guard)
    return summary


def seconds_of(iso_time: str) -> float | None:
    """Seconds since the epoch, or None if `iso_time` is no time. One without a zone is local."""
    try:
        return datetime.fromisoformat(iso_time).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _add_journal(summary: RunOverview, run: RecordedRun, guarded: Guarded) -> None:
    summary.steps, summary.tokens = len(guarded.steps), run.tokens or 0
    summary.cost, summary.estimated = run.cost, run.estimated
    summary.policy, summary.holdout, summary.held_out = guarded.policy, guarded.holdout, guarded.held_out
    summary.outcome = guarded.outcome
    summary.stopped = guarded.stopped or (guarded.outcome or "").endswith((" limit", "by a person"))
    summary.fired, summary.held = _fired(guarded.interventions), _fired(guarded.held)
    if last := next((step for step in reversed(guarded.steps) if step.survived), None):
        summary.risk, summary.alarm, summary.model = round(last.risk, 3), last.alarm, last.model or run.model
    if guarded.verdict and guarded.verdict.known:
        summary.accepted = guarded.verdict.accepted


def _add_scores(summary: RunOverview, run: RecordedRun, guard: Guard) -> None:
    from guardrail.analysis.runs import Profiler  # slow to import, and a folder of journals needs none

    profile = Profiler(guard.policy, guard.classifier).profile(run)
    summary.steps, summary.tokens = profile.steps, profile.tokens
    summary.cost, summary.estimated = profile.cost, profile.estimated
    if profile.risks:
        summary.risk = round(profile.risks[-1], 3)
        summary.alarm = profile.risks[-1] > guard.classifier.threshold(guard.policy.false_alarms)


def _fired(decisions: Sequence[Intervention]) -> list[Fired]:
    return [Fired(d.step, d.rule, d.action, bool(d.details.get("marked_wrong"))) for d in decisions]


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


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
