"""Play a policy on recorded runs: each fresh start plays another run of the same task.

The rules, the rollback and the fork are the live run's own. Only the steps come from recordings.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

from guardrail.errors import Held, OverBudget, PastBarrier
from guardrail.experiments.results.trial import Firing, Trial
from guardrail.interventions import fork
from guardrail.interventions.dispatch import decide, plan_action
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.reading import Reading
from guardrail.rules.actions import Action
from guardrail.rules.match import Match
from guardrail.rules.policy import Policy
from guardrail.state.history import History
from guardrail.state.run_state import Plan, RunState
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import spans
from guardrail.trajectory.transcript import Checkpoint
from guardrail.workspace.run_files import RunFiles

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
    trouble: tuple[str, int] | None  # the first symptom or alarm, and its step


def score(
    run: RecordedRun, policy: Policy, classifier: Classifier, names: Collection[str]
) -> RecordedAttempt:
    """Keeps the signals in `names`. However the recording ends, its last step counts as the final answer."""
    state = RunState.new(History(policy, classifier))
    history, spend = state.history, state.spend
    opening, *rest = spans(run.messages)
    history.take(opening.messages)
    steps, trouble = [], None
    for span in rest:
        before, final = spend.tokens, span is rest[-1]
        history.advance(span, spend)
        history.mark_final(final)
        reading = history.read()
        signals = {name: value for name, value in state.signals(reading).items() if name in names}
        # Only the last checkpoint has files: the run's patch.
        checkpoint = replace(history.last, open=False, files=run.patch or None) if final else history.last
        steps.append(RecordedStep(checkpoint, reading, signals, spend.tokens - before, None))
        if not trouble and (seen := next(iter(reading.symptoms), "alarm" if reading.alarm else None)):
            trouble = seen, spend.steps
    if spend.tokens:  # the provider's totals are shared out as the estimate grew
        scale = (run.tokens or spend.tokens) / spend.tokens
        price = None if run.cost is None else run.cost / spend.tokens
        steps = [replace(s, tokens=s.tokens * scale, cost=price and s.tokens * price) for s in steps]
    return RecordedAttempt(bool(run.success), history.path[0], steps, trouble)


class RecordedFiles(RunFiles):
    """Here a snapshot is its own diff from the start, and there is nothing to restore."""

    @property
    def can_restore(self) -> bool:
        return True

    def diff(self, old: str | None, new: str | None) -> str | None:
        return new


class Playback:
    """One trial. No decision reads whether a recorded run succeeded."""

    def __init__(self, policy: Policy, classifier: Classifier, attempts: list[RecordedAttempt]):
        self.state = RunState.new(History(policy, classifier, path=[attempts[0].start]), RecordedFiles())
        self.first, self.unused = attempts[0], list(attempts)
        self.source: dict[int, RecordedAttempt] = {}  # by the number of an executed step
        self.tokens = 0.0
        self.cost: float | None = 0.0
        self.fired: list[Firing] = []
        self.held: set[str] = set()

    def play(self, arm: str, task: str, number: int, price: float | None, held: Counter[str]) -> Trial:
        """`held` counts an arm's trials by the reason that held an action back."""
        state = self.state
        while not (state.answered or state.stop):
            self._step()
        held.update(self.held)
        trouble = self.first.trouble
        name, step = trouble if trouble and trouble[1] <= state.spend.steps else (None, None)
        return Trial(
            arm,
            task,
            number,
            state.answered and self.source[state.history.last.number].success,
            state.spend.steps,
            round(self.tokens),
            cost=self.cost if price is None else self.tokens * price / 1e6,
            outcome=f"stopped by {state.stop.rule}" if state.stop and not state.answered else "finished",
            fired=tuple(self.fired),
            trouble=name,
            trouble_step=step,
        )

    def _step(self) -> None:
        state, path, under_way = self.state, self.state.history.path, self.state.fork
        attempt = self.source.get(path[-1].number) or self.unused.pop(0)
        step = attempt.steps[len(path) - 1]
        state.spend.steps += 1
        self.source[state.spend.steps] = attempt
        self.tokens += step.tokens
        self.cost = None if self.cost is None or step.cost is None else self.cost + step.cost
        state.switch_to(
            [*path, replace(step.checkpoint, number=state.spend.steps)], step is attempt.steps[-1]
        )

        signals = {**step.signals, "step": state.spend.steps, "tokens": self.tokens}
        for decision in decide(state, step.reading, signals, self._plan):
            if isinstance(decision.plan, Held):
                self.held.add(_HELD_BY.get(type(decision.plan), str(decision.plan)))
                continue
            # A stop at the final answer saves nothing and loses nothing.
            if not (under_way or (decision.action.stop and state.answered)):
                self.fired.append(Firing(state.spend.steps, decision.match.rule.name, decision.action.name))
            decision.apply(state)
        if under_way:
            fork.after_step(state, under_way, step.reading)

    def _plan(self, state: RunState, match: Match, action: Action) -> Plan:
        if not action.stop and any(checkpoint.person_texts for checkpoint in state.history.path[1:]):
            raise PastBarrier("a live run would go back only as far as the user's message")
        plan = plan_action(state, match, action)
        if len(self.unused) < attempts_of(action):
            raise Held("too few recorded runs")
        return plan


def attempts_of(action: Action) -> int:
    """How many more recorded runs it takes to play an action."""
    return action.fork.branches if action.fork else int(bool(action.rollback))
