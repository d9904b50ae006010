"""Everything that changes during a run."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from guardrail.agent.ask import complete
from guardrail.agent.model import ModelError
from guardrail.errors import Held, OverBudget
from guardrail.monitor.reading import Reading
from guardrail.monitor.self_calibration import Calibration
from guardrail.monitor.spend import Spend, price_of
from guardrail.register import Branch
from guardrail.rules.actions import Fork
from guardrail.rules.ledger import Ledger
from guardrail.rules.policy import Policy
from guardrail.state.history import History
from guardrail.trajectory import notes
from guardrail.trajectory.reasoning import without_reasoning
from guardrail.trajectory.recorded import Intervention, Verdict
from guardrail.trajectory.transcript import Checkpoint
from guardrail.util.log import RunLog
from guardrail.verdicts.check import Checker, CheckResult, CheckRunner
from guardrail.workspace.run_files import RunFiles

Details = dict[str, Any]
Ending = Literal[
    "barrier",  # it did something that cannot be undone, or the user wrote in it
    "finished",  # it gave a final answer
    "steps",  # it took as many steps as the fork allows
    "forked",  # it was still under way when the fork began
    "cut",  # the budget ran out, or the run ended
    "hopeless",  # it loops, or its answer is empty or broken
    "stopped",  # a rule stopped it
    "raised",  # the agent raised an exception
]


class Plan(NamedTuple):
    """An action that can be carried out. Nothing changes until `apply`, which may add to the details."""

    details: Details
    apply: Callable[[], Details | None]


class RuleStop(NamedTuple):
    rule: str
    reply: str | None = None


@dataclass(frozen=True)
class Attempt:
    """A branch that has ended, or the work that a retry replaced."""

    index: int  # from 1; 0 is the attempt that was under way when the fork began
    path: Sequence[Checkpoint]
    ending: Ending
    answered: bool = False
    stop: RuleStop | None = None
    passed: bool | None = None  # whether `check` passes on its files, if that was asked
    tests_passed: int = 0
    model: str | None = None  # that the policy chose for it

    @property
    def files(self) -> str | None:
        return self.path[-1].files

    @property
    def answer(self) -> str | None:
        return self.path[-1].step.answer if self.answered else None


@dataclass
class ForkState:
    """A fork under way."""

    rule: str
    options: Fork
    origin: int  # the depth that every branch starts from
    first: Attempt  # the run as it was when the fork began
    lesson: str  # what each branch is told about the first attempt
    hints: list[str]
    branches: list[Attempt] = field(default_factory=list)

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
    checker: Checker
    answered: bool = False  # the transcript ends in a final answer that stands
    stop: RuleStop | None = None
    branch: int = 0  # which branch of the fork this is; 0 outside a branch
    chosen_model: str | None = None  # by the policy, in place of the host's

    # What never rewinds. Parallel branches share it.
    log: RunLog = field(default_factory=RunLog)
    spend: Spend = field(default_factory=Spend)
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
    limit: str | None = None  # the limit, or the person's stop, that ends the run
    outcome: str | None = None  # set when the run ends
    drop_block: bool = False  # an edit changed messages that Anthropic's thinking blocks are bound to

    # How the run was set up.
    task_id: str | None = None
    host_model: str | None = None  # what the host calls unless the policy chooses another
    computes_verdicts: bool = False  # if not, as in a replay, only those already in `verdicts` are known
    held_out: bool = False
    cannot: Collection[str] = ()  # actions, `send_back` or `drop_block`: what the host lacks
    driven: bool = False  # the guard owns the loop, so branches can run in parallel

    @classmethod
    def new(
        cls,
        history: History,
        files: RunFiles | None = None,
        log: RunLog | None = None,
        check_runner: CheckRunner | None = None,
    ) -> "RunState":
        files, log = files or RunFiles(), log or RunLog()
        checker = Checker(history.policy, files, log, check_runner)
        return cls(history, files, checker, chosen_model=history.policy.model, log=log)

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
        before, self.chosen_model = self.model, name
        if self.model != before and "drop_reasoning" not in self.cannot:
            self.history.rewrite([_without_reasoning(checkpoint) for checkpoint in self.history.path])

    @property
    def cost(self) -> float | None:
        if not (self.model or self.spend.calls):
            return None
        return self.spend.cost(lambda model, usage: price_of(model, usage, self.policy.prices))

    def limit_reached(self, steps_in_flight: int = 0) -> str | None:
        """The limit that leaves no room for another step, if there is one."""
        limits, spend = self.policy.limits, self.spend
        if self.limit or not limits.any:
            return self.limit
        cost = self.cost if limits.cost and spend.calls else 0
        if cost is None:
            why = "a model's name or price is unknown, so the limit on cost cannot be kept; see `prices`"
            self.log.warn_once("cost", "guardrail.cost_unknown", model=self.model, why=why)
            return "cost limit"
        cost, tokens = cost + spend.shared_cost, spend.tokens + spend.shared_tokens
        steps = spend.steps + spend.unread_steps + steps_in_flight
        # There is room only if the least that a step can add still fits.
        return limits.exceeded_by(cost + 1e-9, tokens + 1, steps + 1, spend.elapsed)

    def ask(self, model: str, prompt: str, timeout: float) -> str:
        """One of the guard's own model calls, redacted and counted. Raises `ModelError`."""
        if limit := self.limit_reached():
            raise ModelError(f"{model} was not asked, since the run is ending ({limit})")
        text, usage = complete(model, self.log.redactor.text(prompt), timeout)
        self.spend.charge_guard(model, usage)
        return text

    @property
    def verdict(self) -> Verdict | None:
        verdict = self.verdicts.get(self.history.last.number)
        return verdict if verdict and verdict.known else None

    @property
    def confidence(self) -> float | None:
        last = self.history.last
        return self.confidences.get(last.number, 1 - last.risk) if self.answered else None

    def set_verdict(self, checkpoint: Checkpoint, verdict: Verdict) -> None:
        self.verdicts[checkpoint.number] = verdict
        if checkpoint.number not in self.new_verdicts:
            self.new_verdicts.append(checkpoint.number)

    def check_result(self, checkpoint: Checkpoint) -> CheckResult:
        """What `check` says of the files at a checkpoint, compared with the start of the run."""
        if self.files.can_restore and not checkpoint.files:
            raise Held(f"the files after step {checkpoint.number} were not captured")
        return self.checker.result(checkpoint.files, self.history.path[0].files)

    def as_attempt(self, ending: Ending | None = None) -> Attempt:
        """The present work. By default it is `finished` if it ends in an answer, and otherwise `cut`."""
        path, ending = list(self.history.path), ending or ("finished" if self.answered else "cut")
        return Attempt(self.branch, path, ending, self.answered, self.stop, model=self.chosen_model)

    def describe(self, attempt: Attempt, origin: int = 0, votes: int = 1) -> Branch:
        """An attempt as selectors and judges see it."""
        last = attempt.path[-1]
        return Branch(
            index=attempt.index,
            steps=[checkpoint.step for checkpoint in attempt.path[origin + 1 :]],
            messages=[message for checkpoint in attempt.path for message in checkpoint.messages],
            patch=self.files.diff(attempt.path[0].files, last.files),
            answer=attempt.answer,
            risk=last.risk,
            passed=attempt.passed,
            votes=votes,
            tests_passed=attempt.tests_passed,
        )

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
        return notes.needs_alternation(self.model)

    def with_note(self, path: Sequence[Checkpoint], text: str) -> list[Checkpoint]:
        return notes.add_note(path, text, self.alternates)

    def add_note(self, text: str) -> None:
        self.history.amend(self.with_note(self.history.path, text)[-1])
        self.answered = False

    def switch_to(
        self, path: Sequence[Checkpoint], answered: bool = False, stop: RuleStop | None = None
    ) -> None:
        """Go on from other messages. The caller has restored their files."""
        self.history.install(path)
        self.answered, self.stop = answered, stop

    def copy_for_branch(self, index: int, path: Sequence[Checkpoint]) -> "RunState":
        """The state of a parallel branch that starts at `path`, in a copy of the files."""
        history = History(self.policy, self.history.classifier, self.history.references, path)
        files = self.files.copy(path[-1].files)
        return replace(
            self, history=history, files=files, checker=replace(self.checker, files=files), branch=index
        )


def _without_reasoning(checkpoint: Checkpoint) -> Checkpoint:
    step = without_reasoning(checkpoint.messages[: checkpoint.length])
    rest = without_reasoning(checkpoint.messages[checkpoint.length :])
    return checkpoint.with_messages([*step, *rest], len(step))
