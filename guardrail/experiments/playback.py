"""Play a policy on recorded runs: each fresh start plays another run of the same task.

The rules, limits, retries, rollbacks and forks are the live run's own.
Only the steps and verdicts come from recordings.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import cycle, islice, pairwise

from guardrail.errors import Held, OverBudget, PastBarrier
from guardrail.experiments.figures import Firing, Trial
from guardrail.interventions import fork, rollback
from guardrail.interventions.dispatch import decide, plan_action
from guardrail.monitor.classifier import Classifier, bare_name
from guardrail.monitor.monitor import Reading
from guardrail.monitor.spend import ModelCall
from guardrail.replay import score
from guardrail.rules.match import Match
from guardrail.rules.policy import Policy
from guardrail.rules.rule import Action
from guardrail.state.run_state import NO_READING, History, Plan, RunState
from guardrail.trajectory.readers.sheets import Outcome
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Usage
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import VERDICT_SIGNALS, Verdict
from guardrail.workspace import RunFiles

# No verdict is recorded on unfinished work. When the best attempt is kept, such work is taken to fail.
_REJECTED = Verdict({name: signal.against for name, signal in VERDICT_SIGNALS.items()})
_HELD_BY = {
    OverBudget: "the policy's budget",
    PastBarrier: "a user's message, or a call that cannot be undone",
}


@dataclass(frozen=True, slots=True)
class RecordedStep:
    checkpoint: Checkpoint
    reading: Reading
    signals: dict[str, float]
    tokens: float
    cost: float | None


@dataclass(frozen=True, slots=True)
class RecordedAttempt:
    """A recorded run, scored once, so that many trials can play it."""

    success: bool
    start: Checkpoint
    steps: list[RecordedStep]
    trouble: tuple[str, int] | None = None  # the first symptom, and its step
    model: str = ""  # without its provider
    estimated: bool = False  # its tokens are guessed from the text
    verdict: Verdict = field(default_factory=Verdict)  # on its final answer
    verdict_cost: float = 0.0


def from_run(
    run: RecordedRun, policy: Policy, classifier: Classifier, names: Collection[str]
) -> RecordedAttempt:
    """Score `run`, and keep the signals in `names`. However it ends, its last step is the final answer."""
    signals = []

    def keep_signals(state: RunState, reading: Reading) -> None:
        signals.append({name: value for name, value in state.signals(reading).items() if name in names})

    scored = score(run, policy, classifier, after_step=keep_signals, ends_in_answer=True)
    start, *checkpoints = scored.path
    checkpoints[-1] = replace(checkpoints[-1], open=False, files=run.patch or None)  # only the patch is known
    steps = []
    total = max(scored.spent[-1], 1)
    for at, (before, after) in enumerate(pairwise([0, *scored.spent])):
        share = (after - before) / total  # the provider's totals are shared out as the estimate grew
        cost = None if run.cost is None else run.cost * share
        steps.append(
            RecordedStep(checkpoints[at], scored.readings[at], signals[at], scored.tokens * share, cost)
        )
    trouble = next(((name, step) for step, name in scored.symptoms), None)
    return RecordedAttempt(bool(run.success), start, steps, trouble)


def from_outcome(outcome: Outcome) -> RecordedAttempt:
    """A run of which only the `outcome` is known. Each of its steps costs the same."""
    count = outcome.steps or 1
    cost = None if outcome.cost is None else outcome.cost / count
    step, last = (
        RecordedStep(Checkpoint(final=final), NO_READING, {"final": final}, 0, cost)
        for final in (False, True)
    )
    return RecordedAttempt(bool(outcome.success), Checkpoint(), [*[step] * (count - 1), last])


class RecordedFiles(RunFiles):
    """Here a snapshot is its own diff from the start, and there is nothing to restore."""

    @property
    def can_restore(self) -> bool:
        return True

    def diff(self, old: str | None, new: str | None) -> str | None:
        return new


class Playback:
    """One trial. No decision reads whether a recorded run succeeded.

    Each fresh start plays the first of `attempts` that is unused and by the model due. Where the policy
    names no model, that of the very first is due.
    """

    def __init__(self, policy: Policy, classifier: Classifier, attempts: list[RecordedAttempt]):
        self.state = RunState.new(History(policy, classifier, path=[attempts[0].start]), RecordedFiles())
        self.host = attempts[0].model
        self.unused = list(attempts)
        self.source: dict[int, RecordedAttempt] = {}  # by the number of an executed step
        self.tokens = 0.0
        self.fired: list[Firing] = []
        self.held: set[str] = set()

    def play(self, arm: str, task: str, number: int, held: Counter[str]) -> Trial:
        """Play trial `number` of `task` in `arm`. `held` counts the reasons that held an action back."""
        state = self.state
        while not (state.answered or state.stop or state.limit):
            self._step()
            if not state.answered:
                state.limit = state.limit or state.limit_reached()
        if state.fork:
            fork.end_branch(state, state.fork, "cut", last=True)
        outcome = state.limit or ""
        if state.answered:
            outcome = "finished"
        elif state.stop:
            outcome = f"stopped by {state.stop.rule}"
        for attempt in (*state.retried, state.as_attempt("cut")):
            if not attempt.answered:
                state.verdicts[attempt.path[-1].number] = _REJECTED
        rollback.keep_best(state)

        held.update(self.held)
        trouble = trouble_step = None
        first_symptom = self.source[1].trouble
        if first_symptom and first_symptom[1] <= state.spend.steps:
            trouble, trouble_step = first_symptom
        return Trial(
            arm,
            task,
            number,
            state.answered and self.source[state.history.last.number].success,
            state.spend.steps,
            state.spend.tokens,
            cost=state.spend.priced_cost,
            outcome=outcome,
            fired=tuple(self.fired),
            trouble=trouble,
            trouble_step=trouble_step,
            estimated=any(attempt.estimated for attempt in self.source.values()),
        )

    def _step(self) -> None:
        state = self.state
        path = state.history.path
        under_way = state.fork
        attempt = self.source.get(path[-1].number)
        if not attempt:  # a fresh start
            due = bare_name(state.chosen_model or self.host)
            attempt = self.unused.pop([each.model for each in self.unused].index(due))
        step = attempt.steps[len(path) - 1]
        final = len(path) == len(attempt.steps)

        # The recorded tokens and cost are added, so that the live run's limits see them.
        spend = state.spend
        self.tokens += step.tokens
        spend.steps += 1
        spend.tokens = round(self.tokens)
        number = spend.steps
        usage = step.checkpoint.step.usage or Usage(round(step.tokens), 0)
        spend.calls.append(ModelCall(number, None, usage))
        spend.priced_calls = len(spend.calls)
        if step.cost is None or spend.priced_cost is None:
            spend.priced_cost = None
        elif final:
            spend.priced_cost += step.cost + attempt.verdict_cost
        else:
            spend.priced_cost += step.cost

        self.source[number] = attempt
        if final:
            state.verdicts[number] = attempt.verdict
        state.switch_to([*path, replace(step.checkpoint, number=number)], final)

        signals = {**step.signals, "step": number, "tokens": self.tokens}
        for decision in decide(state, step.reading, signals, self._plan):
            if isinstance(decision.plan, Held):
                self.held.add(_HELD_BY.get(type(decision.plan), str(decision.plan)))
                continue
            # A stop at the final answer saves nothing and loses nothing.
            if not (under_way or (decision.action.stop and state.answered)):
                self.fired.append(Firing(number, decision.match.rule.name, decision.action.name))
            decision.apply(state)
        if under_way:
            fork.after_step(state, under_way, step.reading)

    def _plan(self, state: RunState, match: Match, action: Action) -> Plan:
        if not action.stop and any(checkpoint.person_texts for checkpoint in state.history.path[1:]):
            raise PastBarrier("a live run would go back only as far as the user's message")
        plan = plan_action(state, match, action)
        needed = runs_needed(state.policy, action, state.chosen_model or self.host)
        if needed - Counter(attempt.model for attempt in self.unused):
            raise Held("too few recorded runs")
        return plan


def runs_needed(policy: Policy, action: Action, model: str) -> Counter[str]:
    """The recorded runs, by model, that it takes to play an `action` of `policy` while `model` is at work."""
    starts = action.fork.branches if action.fork else int(action.goes_back)
    named = [policy.resolve_model(name) or model for name in action.models] or [model]
    return Counter(map(bare_name, islice(cycle(named), starts)))
