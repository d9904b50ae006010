"""What is listed about one run: its state, what fired and what it cost."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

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
    from guardrail.analysis.profile import Profiler  # slow to import, and a folder of journals needs none

    profile = Profiler(guard.policy, guard.classifier)(run)
    summary.steps, summary.tokens = profile.steps, profile.tokens
    summary.cost, summary.estimated = profile.cost, profile.estimated
    if profile.risks:
        summary.risk = round(profile.risks[-1], 3)
        summary.alarm = profile.risks[-1] > guard.classifier.threshold(guard.policy.false_alarms)


def _fired(decisions: Sequence[Intervention]) -> list[Fired]:
    return [Fired(d.step, d.rule, d.action, bool(d.details.get("marked_wrong"))) for d in decisions]


def _iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")
