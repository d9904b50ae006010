"""What is listed about each run, and how runs are chosen, ordered and added up."""

import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple, get_args

from guardrail.errors import InputError, unknown
from guardrail.guard import Guard
from guardrail.monitor.spend import price_of
from guardrail.monitor.symptoms import says_done
from guardrail.replay import ScoredRun, score
from guardrail.report.run import own_request
from guardrail.trajectory.messages import Json, dig
from guardrail.trajectory.recorded import Guarded, Intervention, RecordedRun
from guardrail.util.process import is_gone
from guardrail.util.redaction import Redactor
from guardrail.util.text import count, shorten

State = Literal["waiting", "running", "unfinished", "crashed", "stopped", "finished"]
STATES: tuple[str, ...] = get_args(State)
SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
LIVE_SECONDS = 600  # a run that has been silent for longer is not called running
PROMPT_LIMIT = 120
OWN_CALLS = "the guard's own calls"  # stands in for a model: the judge, the reviewer and summaries
# What a person would act on, each as the end of a sentence about some runs.
PROBLEMS = {
    "failing": 'said "done" while the last test run had failed',
    "untested": 'said "done" without running a test after the last edit',
    "looped": "repeated the same calls with the same results",
    "weakened": "weakened a test that was there before",
}
_IN_SHORT = {"failing": "tests failed", "untested": "edits untested", "weakened": "test weakened"}
_PROGRAMS = {"claude-code": "claude", "codex": "codex", "opencode": "opencode"}


class RuleAction(NamedTuple):
    """A rule's action, carried out or held."""

    step: int
    rule: str
    action: str
    marked_wrong: bool


class ModelShare(NamedTuple):
    """The part of a run that one model made."""

    model: str | None
    steps: int
    tokens: int
    cost: float | None


@dataclass
class RunOverview:
    """One row of the list. The fields from `policy` on are known only for a journal."""

    key: str  # names the run in an index, since ids can repeat
    file: str
    position: int  # among the runs of its file
    run_id: str
    task_id: str | None
    trial: int | None
    prompt: str  # the beginning of the request
    agent: str | None
    model: str | None
    tags: Json
    started: float  # seconds since the epoch; where a log does not say, when its file was written
    written: float
    success: bool | None
    steps: int = 0  # abandoned ones too
    risk: float | None = None  # at the last step that stands
    alarm: bool = False
    tokens: int = 0
    cost: float | None = None
    estimated: bool = False  # tokens and cost were partly guessed from the text
    models: Sequence[ModelShare] = ()
    problems: Sequence[str] = ()  # names in PROBLEMS
    policy: str | None = None
    holdout: float = 0.0
    held_out: bool = False
    outcome: str | None = None
    stopped: bool = False
    unanswered: bool = False  # it was closed in mid-work, as when `launch`'s agent dies
    evidence: Json | None = None  # the verdict on the work that stands, as `check --json` has it
    attempt: str | None = None  # its place among those of `launch --attempts`, in words
    not_chosen: bool = False
    fired: Sequence[RuleAction] = ()
    held: Sequence[RuleAction] = ()
    process: str | None = None  # the one that took its last step
    client: str | None = None  # the agent's own, if `process` is a proxy
    # These two change while the journal does not.
    questions: list[Json] = field(default_factory=list)  # what it is waiting to be told
    unreceived: list[str] = field(default_factory=list)  # a person's commands that it has not taken yet

    @property
    def is_journal(self) -> bool:
        return self.policy is not None

    @property
    def is_open(self) -> bool:
        """Whether it is a journal that has no end yet, so that the run can be steered."""
        return self.is_journal and self.outcome is None

    @property
    def process_gone(self) -> bool:
        return self.is_open and not self.questions and (is_gone(self.process) or is_gone(self.client))

    @property
    def state(self) -> State:
        if self.questions:
            return "waiting"
        if self.is_open and (time.time() - self.written > LIVE_SECONDS or self.process_gone):
            return "unfinished"
        if self.is_open:
            return "running"
        if self.stopped:
            return "stopped"
        if (self.outcome or "").startswith("raised"):
            return "crashed"
        return "finished"

    @property
    def status(self) -> str | None:
        return self.evidence["status"] if self.evidence else None

    @property
    def verdict(self) -> str | None:
        """The label if there is one, and otherwise the status of the work."""
        return {True: "pass", False: "fail", None: self.status}[self.success]

    @property
    def attention(self) -> tuple[int, str]:
        """How soon a person should look, from 0, and why."""
        state = self.state
        undecided = self.success is None and not self.not_chosen
        problems = ", ".join(_IN_SHORT.get(name, name) for name in self.problems)
        cases = (
            (state == "waiting", "needs approval"),
            (state == "running" and self.alarm, "high risk"),
            (state == "running" and bool(self.fired), "a rule acted"),
            (state == "running", ""),
            (undecided and state in ("crashed", "stopped"), self.outcome or ""),
            (undecided and self.process_gone, "its process has ended"),
            (undecided and state == "unfinished", "no recent step"),
            (undecided and self.status in ("rejected", "unchecked"), f"work {self.status}"),
            (undecided and self.unanswered, "ended with no final answer"),
            (undecided and bool(problems), problems),
            (undecided and self.alarm, "high risk"),
            (self.success is False, ""),
            (undecided, ""),
        )
        return next(((rank, why) for rank, (holds, why) in enumerate(cases) if holds), (len(cases), ""))

    def to_json(self) -> Json:
        return {
            **vars(self),
            "started": _iso(self.started),
            "written": _iso(self.written),
            "models": [share._asdict() for share in self.models],
            "fired": [fired._asdict() for fired in self.fired],
            "held": [held._asdict() for held in self.held],
            "state": self.state,
            "status": self.status,
            "accepted": {"accepted": True, "rejected": False}.get(self.status or ""),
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
    request = own_request(run)
    row = RunOverview(
        key=key,
        file=run.source,
        position=position,
        run_id=run.run_id,
        task_id=run.task_id,
        trial=run.trial,
        prompt=shorten(Redactor().text(request[: PROMPT_LIMIT * 10]), PROMPT_LIMIT),
        agent=run.agent,
        model=run.model,
        tags=dict(run.tags),
        started=_seconds_of(run.started or "") or written,
        written=written,
        success=run.success,
    )
    if run.guarded:
        _add_journal(row, run, run.guarded)
    else:
        _add_scores(row, score(run, guard.policy, guard.classifier))
    return row


def _add_journal(row: RunOverview, run: RecordedRun, guarded: Guarded) -> None:
    row.steps = len(guarded.steps)
    row.tokens = run.tokens or 0
    row.cost = run.cost
    row.estimated = run.estimated
    row.policy = guarded.policy
    row.holdout = guarded.holdout
    row.held_out = guarded.held_out
    row.outcome = guarded.outcome
    row.stopped = guarded.stopped or (guarded.outcome or "").endswith((" limit", "by a person"))
    row.fired = _fired(guarded.interventions)
    row.held = _fired(guarded.held)
    row.process = guarded.process
    row.client = guarded.client
    if (launch := guarded.launch) and len(launch.attempts) > 1:
        place = f"the best of {len(launch.attempts)}"
        if launch.own > 0:
            row.not_chosen = True
            place = "not chosen"
        row.attempt = f"attempt {launch.attempts[launch.own].name}, {place}"
    elif "attempt" in run.tags:  # until `launch` has ranked them, nothing else tells them apart
        row.attempt = f"attempt {run.tags['attempt']}"
    if guarded.verdict:
        row.evidence = {**guarded.verdict.as_json(), "description": guarded.verdict.describe()}

    shares = [
        ModelShare(step.model or run.model, 1, step.own_tokens, step.own_cost) for step in guarded.steps
    ]
    if run.cost is None:  # the models' costs must add up to the runs'
        shares = [share._replace(cost=None) for share in shares]
    other_tokens = row.tokens - sum(share.tokens for share in shares)
    other_cost = run.cost and round(run.cost - sum(share.cost or 0 for share in shares), 9)
    if other_tokens > 0 or (other_cost or 0) > 0:
        shares.append(ModelShare(OWN_CALLS, 0, other_tokens, other_cost))
    row.models = _by_model(shares)

    standing = [step for step in guarded.steps if step.survived]
    if standing:
        last = standing[-1]
        row.risk = round(last.risk, 3)
        row.alarm = last.alarm
        row.model = last.model or run.model
        if guarded.outcome not in (None, "finished"):
            row.unanswered = not all(step.final for step in run.steps()[-1:])
        # An answer that was sent back is not the run's, and an accepted one has been tested by the guard.
        done = guarded.outcome == "finished" and row.status not in ("accepted", "unchanged")
        done = done and all(map(says_done, run.steps()[-1:]))
        row.problems = _problems([(step.symptoms, done and step is last) for step in standing])


def _add_scores(row: RunOverview, scored: ScoredRun) -> None:
    run = scored.run
    prices = scored.policy.prices
    row.steps = len(scored.steps)
    row.tokens = scored.tokens
    row.estimated = scored.estimated
    if scored.readings:
        row.risk = round(scored.readings[-1].risk, 3)
        row.alarm = scored.readings[-1].alarm
    is_subagent = run.agent == "claude-code" and "/" in run.run_id  # it answers to its parent
    said_done = [not is_subagent and step.final and says_done(step) for step in scored.steps]
    row.problems = _problems([(r.symptoms, done) for r, done in zip(scored.readings, said_done, strict=True)])

    shares = []
    for step in scored.steps:
        if usage := step.usage:
            model = dig(usage.record, "model") or run.model
            shares.append(ModelShare(model, 1, usage.input + usage.output, price_of(model, usage, prices)))
        else:  # such as a step that a forked session copied
            shares.append(ModelShare(run.model, 1, 0, None))
    costs = [share.cost for share in shares if share.tokens]
    listed = None if None in costs else _known_sum(costs)
    row.cost = run.cost
    if run.cost is None:
        row.cost = listed
    row.models = _by_model(shares)
    if len(row.models) > 1 and listed:
        # Where the log gives its own total, the price list only says how that is shared.
        scale = (row.cost or 0) / listed
        row.models = [share._replace(cost=(share.cost or 0) * scale) for share in row.models]
    elif len(row.models) > 1 and row.cost is None:
        row.models = [share._replace(cost=None) for share in row.models]
    else:
        row.models = [ModelShare(run.model, row.steps, row.tokens, row.cost)]


def _known_sum(costs: Iterable[float | None]) -> float | None:
    known = [cost for cost in costs if cost is not None]
    if not known:
        return None
    return sum(known)


def _problems(steps: Sequence[tuple[Iterable[str], bool]]) -> list[str]:
    """From the symptoms of each step, and whether the agent said there that it was done."""
    anywhere = {name for symptoms, _ in steps for name in symptoms}
    at_done = {name for symptoms, done in steps if done for name in symptoms}
    found = {
        "failing": "failing_at_finish" in at_done,
        "untested": "untested_edits" in at_done and "failing_at_finish" not in at_done,
        "looped": "loop" in anywhere,
        "weakened": "test_tampering" in anywhere,
    }
    return [name for name, holds in found.items() if holds]


def _by_model(shares: Iterable[ModelShare]) -> list[ModelShare]:
    """The sum for each model. Its cost is that of the shares that have one."""
    groups: dict[str | None, list[ModelShare]] = defaultdict(list)
    for share in shares:
        groups[share.model].append(share)
    sums = []
    for model, group in groups.items():
        steps = sum(share.steps for share in group)
        tokens = sum(share.tokens for share in group)
        sums.append(ModelShare(model, steps, tokens, _known_sum(share.cost for share in group)))
    return sums


def _fired(decisions: Sequence[Intervention]) -> list[RuleAction]:
    return [RuleAction(d.step, d.rule, d.action, bool(d.details.get("marked_wrong"))) for d in decisions]


@dataclass(frozen=True)
class RunFilter:
    """A run must meet every part that is given.

    Args:
        since: The earliest start: an age such as `2h`, `today`, `yesterday`, or a date or time in ISO form.
        until: The time before which it started, in the same forms.
        tags: Each is `NAME` or `NAME=VALUE`.
        rule: The name of a rule that acted in it.
        held: Whether `rule` also counts where its action was held back.
        state: One of `STATES`.
        text: Part of its id, task, request or models.
        problem: One of `PROBLEMS`.
        model: A model that took some of its steps.
    """

    since: str | None = None
    until: str | None = None
    tags: Sequence[str] = ()
    rule: str | None = None
    held: bool = False
    state: str | None = None
    text: str | None = None
    problem: str | None = None
    model: str | None = None

    def apply(self, runs: Iterable[RunOverview]) -> list[RunOverview]:
        """Those of `runs` that match: the ones that most need attention first, and then the newest."""
        if self.state and self.state not in STATES:
            raise InputError(unknown("state", self.state, STATES))
        if self.problem and self.problem not in PROBLEMS:
            raise InputError(unknown("problem", self.problem, PROBLEMS))
        if self.since:
            earliest = _time_in(self.since)
            runs = [run for run in runs if run.started >= earliest]
        if self.until:
            latest = _time_in(self.until)
            runs = [run for run in runs if run.started < latest]
        chosen = filter(self._matches, runs)
        return sorted(chosen, key=lambda run: (run.attention[0], -run.started, run.run_id, run.key))

    def _matches(self, run: RunOverview) -> bool:
        rules = {decision.rule for decision in run.fired}
        if self.held:
            rules.update(decision.rule for decision in run.held)
        models = [share.model or "" for share in run.models]
        for wanted, own in ((self.rule, rules), (self.model, models), (self.problem, run.problems)):
            if wanted and wanted not in own:
                return False
        names = (run.run_id, run.task_id or "", run.prompt, *models)
        if self.text and not any(self.text.casefold() in name.casefold() for name in names):
            return False
        for tag in self.tags:
            name, _, value = tag.partition("=")
            has_value = name in run.tags and value in (str(run.tags[name]), json.dumps(run.tags[name]))
            if not (has_value or tag in run.tags):
                return False
        return not self.state or run.state == self.state


def totals(runs: Sequence[RunOverview]) -> Json:
    """The sums over `runs`, and the same for each rule and each model."""
    states = Counter[str](run.state for run in runs)
    models = []
    for share in _by_model(share for run in runs for share in run.models):
        its_runs = [run for run in runs if any(each.model == share.model for each in run.models)]
        models.append({**share._asdict(), **_counts(its_runs)})
    return {
        **_counts(runs),
        "steps": sum(run.steps for run in runs),
        "tokens": sum(run.tokens for run in runs),
        "cost": _known_sum(run.cost for run in runs),
        "states": {state: states[state] for state in STATES if states[state]},
        "interventions": sum(len(run.fired) for run in runs),
        "rules": _by_rule(runs),
        "models": sorted(models, key=lambda row: (-(row["cost"] or 0), str(row["model"]))),
    }


def findings(runs: Sequence[RunOverview]) -> list[Json]:
    """Each of the PROBLEMS that some of `runs` have, with a sentence, the runs' ids and their cost."""
    found = []
    for name, wording in PROBLEMS.items():
        if affected := [run for run in runs if name in run.problems]:
            sentence = f"{len(affected):,} of {count(len(runs), 'run')} {wording}."
            run_ids = [run.run_id for run in affected]
            cost = sum(run.cost or 0 for run in affected)
            found.append({"problem": name, "sentence": sentence, "run_ids": run_ids, "cost": cost})
    return found


def remedy(runs: Sequence[RunOverview]) -> dict[str, str] | None:
    """The one command that would have met the most problems of those `runs` that had no guard."""
    troubled = [run for run in runs if run.problems and not run.is_journal]
    programs = Counter(_PROGRAMS.get(run.agent or "", "YOUR_AGENT") for run in troubled)
    if not programs:
        return None
    program, covered = programs.most_common(1)[0]
    command = f"guardrail launch -- {program}"
    return {
        "command": command,
        "sentence": f"`{command}` would have guarded {covered:,} of these runs. It runs your tests when the"
        ' agent says "done", sends back work that broke one, and nudges a loop.',
    }


def _counts(runs: Sequence[RunOverview]) -> dict[str, int]:
    return {
        "runs": len(runs),
        "passed": sum(run.success is True for run in runs),
        "failed": sum(run.success is False for run in runs),
        "unpriced": sum(run.cost is None for run in runs),
        "estimated": sum(run.estimated for run in runs),
    }


def _by_rule(runs: Iterable[RunOverview]) -> list[Json]:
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
        {"rule": rule, "action": action, **{name: counted[name] for name in names}}
        for (rule, action), counted in sorted(counts.items(), key=lambda item: (-item[1]["fired"], item[0]))
    ]


def _time_in(text: str) -> float:
    word = text.strip().lower()
    if age := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", word):
        return time.time() - float(age[1]) * SECONDS[age[2]]
    days = {"today": date.today(), "yesterday": date.today() - timedelta(days=1)}
    seconds = _seconds_of(str(days.get(word, text.strip())))
    if seconds is None:
        forms = "an age such as 30m, 12h or 7d, a date such as 2026-01-31, today or yesterday"
        raise InputError(f"a time is {forms}, not {text!r}")
    return seconds


def _seconds_of(iso_time: str) -> float | None:
    """Seconds since the epoch, or None if `iso_time` is no time. One without a zone is local."""
    try:
        return datetime.fromisoformat(iso_time).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        return None


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
