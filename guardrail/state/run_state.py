"""Everything that changes during a run."""

import secrets
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from guardrail import register
from guardrail.agent.caller import Caller
from guardrail.attempts import Attempt, Ending, RuleStop, Verifiers
from guardrail.errors import OverBudget
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.divergence import Divergence
from guardrail.monitor.monitor import Monitor, Reading
from guardrail.monitor.self_calibration import Calibration
from guardrail.monitor.spend import SharedSpend, Spend, Spent, price_of
from guardrail.monitor.symptoms import Symptom, is_question
from guardrail.rules.policy import Policy
from guardrail.rules.rule import Ability, Fork, Rule, built_in_symptoms, is_users_signal
from guardrail.trajectory.reasoning import without_reasoning
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import Span
from guardrail.trajectory.step import Step, Usage
from guardrail.trajectory.transcript import Checkpoint, Transcript, add_note, needs_alternation, requests_in
from guardrail.trajectory.verdict import Verdict
from guardrail.util.log import RunLog
from guardrail.workspace import RunFiles
from guardrail.workspace.effects import Subagent, barrier

Details = dict[str, Any]


class Plan(NamedTuple):
    """An action that can be carried out. Nothing changes until `apply`, which may add to the details."""

    details: Details
    apply: Callable[[], Details | None]


NO_READING = Reading(0.0, False, {}, {})  # before the first step, or when the monitor failed
_FAULTED = -1


class History(Transcript):
    """The steps that survive, with the monitor's reading of them.

    A reading depends on the steps alone, so after a rewind it is computed again from the rest.
    """

    def __init__(
        self,
        policy: Policy,
        classifier: Classifier,
        references: Sequence[Sequence[Step]] = (),
        path: Sequence[Checkpoint] = (Checkpoint(),),
    ):
        super().__init__(policy.tools, path)
        self.policy = policy
        self.classifier = classifier
        self.references = references
        self._features = {
            name: f for name, f in register.feature.named.items() if name in policy.signal_names
        }
        self._symptoms = {
            name: f for name, f in register.symptom.named.items() if name in policy.signal_names
        }
        self._no_symptoms = dict.fromkeys([*built_in_symptoms(), *self._symptoms], 0.0)
        self.threshold = classifier.threshold(policy.false_alarms)  # a live run may calibrate its own
        self._observed: int  # steps that the monitor has seen
        self._version: int  # of the transcript that they were on
        self._restart()

    def advance(self, span: Span, spend: Spend, usage: Usage | None = None, model: str | None = None) -> None:
        """Add a step, and count its tokens."""
        reply_size = sum(message.size for message in span.parsed[: span.replies])
        size = self.size + reply_size
        self.add(span, spend.steps + 1)
        spend.charge(usage or self.last.step.usage, size, reply_size, model)
        self.mark_final(None)

    def mark_final(self, final: bool | None) -> None:
        """Set whether the last step hands in the work. With None, its content decides."""
        last = self.last
        if final is None:
            final = last.is_answer or any(call.submits for call in last.step.calls)
        if final != last.final:
            self.path[-1] = replace(last, final=final)
            if self._observed == len(self.steps):  # the monitor has seen the step as it was
                self.version += 1

    @property
    def rewound(self) -> bool:
        """Whether steps have left the path since the last reading."""
        return self._version not in (self.version, _FAULTED)

    def read(self) -> Reading:
        if self._version != self.version:
            self._restart()
        while self._observed < len(self.steps):
            self._version = _FAULTED  # a monitor that raises half way is not used again
            depth = self._observed + 1
            self._reading = self._observe(depth)
            self.path[depth] = replace(self.path[depth], risk=self._reading.risk, alarm=self._reading.alarm)
            self._observed = depth
            self._version = self.version
        return self._reading

    def signals(self, reading: Reading, spend: Spend) -> dict[str, float]:
        """Every value that a rule can test. Without a reading, only the spend and `final`."""
        known = {**spend.signals(self.size), "final": float(self.last.final)}
        if reading is NO_READING:
            return known
        seen = dict.fromkeys(reading.symptoms, 1.0)
        return {
            **reading.features,
            **self._no_symptoms,
            **seen,
            **known,
            "risk": reading.risk,
            "alarm": reading.alarm,
        }

    def _restart(self) -> None:
        self._monitor = Monitor(self.classifier, self.policy.false_alarms)
        self._divergence = Divergence(self.references) if self.references else None
        self._reading = NO_READING
        self._observed = 0
        self._version = self.version

    def _observe(self, depth: int) -> Reading:
        checkpoint = self.path[depth]
        self._monitor.threshold = self.threshold
        reading = self._monitor.observe(checkpoint.step, checkpoint.final)
        if not (self._features or self._symptoms or self._divergence):
            return reading
        steps = self.steps[:depth]
        symptoms = {name: seen for name, seen in reading.symptoms.items() if not is_users_signal(name)}
        features = {name: float(feature(steps)) for name, feature in self._features.items()}
        if self._divergence:
            features["divergence"] = self._divergence.observe(checkpoint.step)
        for name, test in self._symptoms.items():
            if seen := test(steps):
                since = self._reading.symptoms.get(name, Symptom(depth)).since
                details = {"seen": seen} if isinstance(seen, str) else {}
                symptoms[name] = Symptom(since, details)
        return replace(reading, features={**reading.features, **features}, symptoms=symptoms)


@dataclass(slots=True)
class Ledger:
    """What the rules have done: their cooldowns, their escalation, and what is spent of the budget."""

    interventions: int = 0
    extra_steps: int = 0
    retries: int = 0
    sent_back: int = 0  # final answers that an action did not let stand
    acted_at: int = 0  # the step of the latest intervention
    fired: dict[str, int] = field(default_factory=dict)  # by rule: how often
    stage: dict[str, int] = field(default_factory=dict)  # by rule: its next action
    cooldown_until: dict[str, int] = field(default_factory=dict)  # by rule: the last step of its cooldown

    def stage_of(self, rule: Rule) -> int:
        """The place in `do` of the rule's next action. A resumed run's policy may have a shorter list."""
        return min(self.stage.get(rule.name, 0), len(rule.do) - 1)

    def is_ready(self, rule: Rule, step: int) -> bool:
        """Whether the rule's `when` is to be tested at this step."""
        return rule.before is None and step > self.cooldown_until.get(rule.name, 0) and self.may_act(rule)

    def may_act(self, rule: Rule) -> bool:
        return rule.times is None or self.fired.get(rule.name, 0) < rule.times

    def spend(self, rule: Rule, stage: int, step: int) -> None:
        self.interventions += 1
        self.acted_at = step
        self.escalate(rule, stage)

    def escalate(self, rule: Rule, stage: int) -> None:
        self.fired[rule.name] = self.fired.get(rule.name, 0) + 1
        self.stage[rule.name] = min(stage + 1, len(rule.do) - 1)

    def start_cooldown(self, rule: Rule, step: int) -> None:
        self.cooldown_until[rule.name] = step + rule.cooldown


@dataclass
class ForkState:
    """A fork under way."""

    rule: str
    options: Fork
    origin: int  # the depth that every branch starts from
    first: Attempt  # the run as it was when the fork began
    lesson: str  # what each branch is told about the first attempt
    hints: Sequence[str]
    branches: list[Attempt] = field(default_factory=list)
    restored: Details = field(default_factory=dict)  # what its restores did so far, to be told at its end

    @property
    def base(self) -> Checkpoint:
        return self.first.path[self.origin]

    @property
    def attempts(self) -> list[Attempt]:
        return [self.first, *self.branches]

    def length(self, attempt: Attempt) -> int:
        return max(len(attempt.path) - 1 - self.origin, 0)


@dataclass
class RunState:
    """`Run` owns one. Interventions change it, and recorded runs are played on one too."""

    # What a rollback or a fork replaces. Each parallel branch has its own.
    history: History
    files: RunFiles
    verifiers: Verifiers
    answered: bool = False  # the transcript ends in a final answer that stands
    stop: RuleStop | None = None
    branch: int = 0  # which branch of the fork this is; 0 outside a branch
    chosen_model: str | None = None  # by the policy, in place of the host's
    environment: str = ""  # as for `Attempt`

    # What never rewinds. Parallel branches share it.
    log: RunLog = field(default_factory=RunLog)
    spend: Spend = field(default_factory=Spend)
    shared: SharedSpend = field(default_factory=SharedSpend)  # with the other runs on the same request
    ledger: Ledger = field(default_factory=Ledger)
    interventions: list[Intervention] = field(default_factory=list)
    held: list[Intervention] = field(default_factory=list)
    fork: ForkState | None = None
    retried: list[Attempt] = field(default_factory=list)  # kept in case no later attempt is better
    attempt_origin: int = 0  # the depth at which the latest retry began
    verdicts: dict[int, Verdict] = field(default_factory=dict)  # by the step's number
    new_verdicts: list[int] = field(default_factory=list)  # those not yet in the journal
    confidences: dict[int, float] = field(default_factory=dict)  # by step, where other attempts bear on it
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # by model
    calls_made: set[str] = field(default_factory=set)  # hashes, for `before` rules that test `repeated`
    reviewed: dict[str, str | None] = field(default_factory=dict)  # calls not yet run: why each is denied
    subagents: dict[str, Subagent] = field(default_factory=dict)  # by their run ids
    limit: str | None = None  # the limit, or the person's stop, that ends the run
    outcome: str | None = None  # set when the run ends
    drop_block: bool = False  # an edit changed messages that Anthropic's thinking blocks are bound to

    # How the run was set up.
    task_id: str | None = None
    host_model: str | None = None  # what the host calls unless the policy chooses another
    held_out: bool = False
    parent: "RunState | None" = None  # for a subagent: the run that started it, if this process has it
    cannot: Collection[Ability] = ()  # what the host lacks
    driven: bool = False  # the guard owns the loop, so branches can run in parallel

    @classmethod
    def new(cls, history: History, files: RunFiles | None = None, log: RunLog | None = None) -> "RunState":
        """A state with no verifiers. As in a replay, only the verdicts that are put in it are known."""
        policy = history.policy
        state = cls(
            history, files or RunFiles(), Verifiers(policy), chosen_model=policy.model, log=log or RunLog()
        )
        state.draw_on(state.shared)
        return state

    @property
    def computes_verdicts(self) -> bool:
        """A run that is held out gets none, unless a `before` rule needs one."""
        return not self.held_out or self.policy.checks_before_calls

    @property
    def policy(self) -> Policy:
        return self.history.policy

    @property
    def task(self) -> str:
        return next(
            (checkpoint.person_texts[-1] for checkpoint in self.history.path if checkpoint.person_texts), ""
        )

    @property
    def model(self) -> str | None:
        return self.chosen_model or self.host_model

    def use_model(self, name: str | None) -> None:
        """Give the next steps to this model, or with None to the host's own.

        Another model would refuse the reasoning in the history, so that is dropped.
        """
        before = self.model
        self.chosen_model = name
        if self.model != before and "drop_reasoning" not in self.cannot:
            self.history.rewrite([_without_reasoning(checkpoint) for checkpoint in self.history.path])

    @property
    def cost(self) -> float | None:
        if not (self.model or self.spend.calls):
            return None
        return self.spend.cost(lambda model, usage: price_of(model, usage, self.policy.prices))

    def draw_on(self, shared: SharedSpend) -> None:
        """Count this run's spending in `shared`, and apply the limits to its total."""
        self.shared = shared
        if self.policy.limits.any or shared.limits_cost:
            shared.join(f"{self.log.run_id}@{self.spend.started}", self._spent)

    def _spent(self) -> Spent:
        spend = self.spend
        cost = self.cost if self.limits_cost and spend.calls else 0
        return Spent(spend.steps + spend.unread_steps, spend.tokens, cost or 0)

    @property
    def limits_cost(self) -> bool:
        return bool(self.policy.limits.cost) or self.shared.limits_cost

    @property
    def dollars_left(self) -> float:
        """For the whole request. Infinite if its cost has no limit."""
        left = self.shared.dollars_left
        if self.policy.limits.cost:
            left = min(left, self.policy.limits.cost - self.shared.total.cost)
        return left

    def limit_reached(self, steps_in_flight: int = 0) -> str | None:
        """The limit that leaves no room for another step, if there is one."""
        limits = self.policy.limits
        if self.limit or not (limits.any or self.limits_cost):
            return self.limit
        if self.limits_cost and self.spend.calls and self.cost is None:
            why = "a model's name or price is unknown, so the limit on cost cannot be kept; see `prices`"
            self.log.warn_once("cost", "guardrail.cost_unknown", model=self.model, why=why)
            return "cost limit"
        reached = self.shared.limit_reached(limits.exceeded_by, Spent(steps=steps_in_flight))
        return reached or limits.exceeded_by(0, 0, 0, self.spend.elapsed)

    @property
    def ask(self) -> Caller:
        """Makes the guard's own model calls, which count as this run's."""
        return Caller(
            self.log.redactor,
            self.spend.charge_guard,
            self.limit_reached,
            lambda: self.dollars_left,
            self.files.interrupted,
        )

    @property
    def evidence(self) -> Verdict | None:
        """What was found about the present work, if any verdict was asked for."""
        return self.verdicts.get(self.history.last.number)

    @property
    def verdict(self) -> Verdict | None:
        """The same, if it accepts or rejects the work."""
        evidence = self.evidence
        return evidence if evidence and evidence.known else None

    @property
    def confidence(self) -> float | None:
        if not self.answered:
            return None
        last = self.history.last
        return self.confidences.get(last.number, 1 - last.risk)

    def attempt_at(self, path: Sequence[Checkpoint], answered: bool = False) -> Attempt:
        """The work up to the end of `path`, with any verdict that it already has."""
        last = path[-1]
        number = self.branch if self.fork else self.ledger.retries + 1
        attempt = Attempt(
            name=str(number),
            task=requests_in(path[self._turn_start(path) :]),
            path=list(path),
            model=self.chosen_model,
            files=self.files,
            snapshot=last.files,
            environment=self.environment,
            index=self.branch,
            ending="cut",
            answered=False,
            verdict=self.verdicts.get(last.number, Verdict()),
        )
        if answered:
            return replace(attempt, ending="finished", answered=True, answer=last.step.answer)
        return attempt

    def as_attempt(self, ending: Ending | None = None) -> Attempt:
        """The present work. By default it is `finished` if it ends in an answer, and otherwise `cut`."""
        attempt = self.attempt_at(self.history.path, self.answered)
        return replace(attempt, ending=ending or attempt.ending, stop=self.stop)

    @property
    def start(self) -> Attempt:
        """The work as it was before the first step of this turn."""
        return self.start_at(self._turn_start(self.history.path))

    def start_at(self, depth: int) -> Attempt:
        """The work at this depth, as the start that later work is compared with."""
        return replace(self.attempt_at(self.history.path[: depth + 1]), name="start", environment="")

    def _turn_start(self, path: Sequence[Checkpoint]) -> int:
        """The depth at which the user last replied to an answer with changed files, and so let them stand.

        An agent that asks a question has not finished, and nothing was sent back to it.
        """
        start = 0
        for depth, each in enumerate(path if self.policy.turns == "many" else ()):
            replied = each.person_texts and (each.step.ends_turn or each.handed_in)
            if replied and each.files not in (None, path[start].files) and not is_question(each.step.text):
                start = depth
        return start

    @property
    def asks_person(self) -> bool:
        """Whether an agent with files has ended its turn to ask the user something."""
        last = self.history.last
        return (
            self.answered and self.files.where is not None and last.is_answer and is_question(last.step.text)
        )

    def barrier_in(self, path: Sequence[Checkpoint]) -> str | None:
        """Describe a step of `path` that cannot be undone, if there is one."""
        return barrier(path, self.policy, self.subagents)

    def report_to_parent(self) -> None:
        """After each step of a subagent's run: tell the run that started it whether it can be undone."""
        if not self.parent:
            return
        earlier = self.parent.subagents.get(self.log.run_id)
        cause = (earlier and earlier.barrier) or self.barrier_in(self.history.path[1:])
        finished = self.answered or bool(self.stop or self.limit)
        self.parent.subagents[self.log.run_id] = Subagent(self.parent.spend.steps, finished, cause)

    def keep_verdict(self, attempt: Attempt) -> None:
        """Remember what the verifiers have said of an attempt, for rules, `run.verdicts` and the journal."""
        number = attempt.path[-1].number
        if attempt.verdict.signals and attempt.verdict != self.verdicts.get(number):
            self.verdicts[number] = attempt.verdict
            if number not in self.new_verdicts:
                self.new_verdicts.append(number)

    def with_verdict(self, attempt: Attempt) -> Attempt:
        """The attempt with what has been found about it since it was set aside."""
        return replace(attempt, verdict=self.verdicts.get(attempt.path[-1].number, attempt.verdict))

    @cached_property
    def counts_verdicts(self) -> bool:
        """Whether any verdict can reject the work. Every step asks, so it is worked out once."""
        return bool(self.policy.counted_verdicts)

    def environment_may_have_changed(self) -> None:
        """No result of a check is reused after this, even for the same files."""
        if self.policy.check:
            self.environment = secrets.token_hex(4)

    @property
    def extra_steps_left(self) -> int:
        return self.policy.budget.extra_steps - self.ledger.extra_steps

    def require_extra_steps(self, steps: int) -> None:
        if steps > self.extra_steps_left:
            left = max(self.extra_steps_left, 0)
            raise OverBudget(f"the budget has {left} extra steps left, and this needs {steps}")

    def signals(self, reading: Reading) -> dict[str, float]:
        return self.history.signals(reading, self.spend)

    @property
    def alternates(self) -> bool:
        """Whether the server may refuse a transcript in which the user and the assistant do not alternate."""
        if self.policy.alternate_roles is not None:
            return self.policy.alternate_roles
        if not self.model:  # commands in code fences are typical of small models behind such servers
            return self.history.last.style == "fenced"
        return needs_alternation(self.model)

    def with_note(self, path: Sequence[Checkpoint], *lines: str) -> list[Checkpoint]:
        """`path` with a note from the guard at its end, if there are any `lines`."""
        if not lines:
            return list(path)
        return add_note(path, "\n".join(lines), self.alternates)

    def add_note(self, text: str) -> None:
        self.history.amend(self.with_note(self.history.path, text)[-1])
        self.answered = False

    def switch_to(
        self, path: Sequence[Checkpoint], answered: bool = False, stop: RuleStop | None = None
    ) -> None:
        """Go on from other messages. The caller has restored their files."""
        self.history.install(path)
        self.answered = answered
        self.stop = stop

    def copy_for_branch(self, index: int, path: Sequence[Checkpoint]) -> "RunState":
        """The state of a parallel branch that starts at `path`, in a copy of the files."""
        history = History(self.policy, self.history.classifier, self.history.references, path)
        files = self.files.copy(path[-1])
        return replace(self, history=history, files=files, branch=index)


def _without_reasoning(checkpoint: Checkpoint) -> Checkpoint:
    step = without_reasoning(checkpoint.messages[: checkpoint.length])
    rest = without_reasoning(checkpoint.messages[checkpoint.length :])
    return checkpoint.with_messages([*step, *rest], len(step))
