"""Score a recorded run as a live guard would have, and see where each rule would fire."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from guardrail.errors import Held
from guardrail.guard import Guard
from guardrail.interventions import context
from guardrail.interventions.dispatch import decide, plan_action
from guardrail.interventions.rollback import locate
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.monitor import Monitor, Reading
from guardrail.monitor.spend import Spend, total_price
from guardrail.rules.match import Match
from guardrail.rules.policy import Policy
from guardrail.rules.rule import Action, is_users_signal
from guardrail.state.run_state import History, Plan, RunState
from guardrail.trajectory.messages import Message
from guardrail.trajectory.recorded import Intervention, RecordedRun
from guardrail.trajectory.split import Span, parse, prompt_from, spans
from guardrail.trajectory.step import Kind, Step
from guardrail.trajectory.transcript import Checkpoint, Transcript


@dataclass
class ScoredRun:
    """The steps of a recorded run that survived, and the monitor's reading after each."""

    run: RecordedRun
    policy: Policy
    steps: list[Step] = field(default_factory=list)
    path: list[Checkpoint] = field(default_factory=list)  # with `after_step`: the start, and each step
    readings: list[Reading] = field(default_factory=list)
    spent: list[int] = field(default_factory=list)  # tokens so far, after each step
    interventions: list[Intervention] = field(default_factory=list)  # filled in by `replay`

    @property
    def risk(self) -> list[float]:
        return [reading.risk for reading in self.readings]

    @property
    def alarm_step(self) -> int | None:
        return next((step for step, reading in enumerate(self.readings, 1) if reading.alarm), None)

    @property
    def symptoms(self) -> list[tuple[int, str]]:
        """Each step at which a symptom holds, with its name."""
        return [(step, name) for step, reading in enumerate(self.readings, 1) for name in reading.symptoms]

    @property
    def tokens(self) -> int:
        """Of the whole run: the log's own total, or else the sum over its steps."""
        if self.run.tokens:
            return self.run.tokens
        if self.run.guarded:
            return max((step.tokens for step in self.run.guarded.steps), default=0)
        return max(self.spent, default=0)

    @property
    def estimated(self) -> bool:
        """Whether `tokens` is partly guessed from the text."""
        if self.run.estimated:
            return True
        return not self.run.tokens and not all(step.usage for step in self.steps)

    @property
    def cost(self) -> float | None:
        """In dollars: the log's own figure, or else the price of each step's usage."""
        if self.run.cost is not None or self.run.guarded or not self.steps:
            return self.run.cost
        return total_price(self.run.model, (step.usage for step in self.steps), self.policy.prices)


def score(
    run: RecordedRun,
    policy: Policy,
    classifier: Classifier,
    *,
    after_step: Callable[[RunState, Reading], None] | None = None,
    ends_in_answer: bool = False,
) -> ScoredRun:
    """Read a recorded run with the code that reads a live one.

    Args:
        run: A log or a journal. A journal without text gives the risks that it recorded, and empty steps.
        policy: Gives the kinds of tools, the rate of false alarms and the prices.
        classifier: Gives the risk.
        after_step: Called after each step, with the state that a live run would have had.
        ends_in_answer: Take the last step, and no other, as the final answer.
    """
    scored = ScoredRun(run, policy)
    if run.guarded and not run.messages:
        survivors = [step for step in run.guarded.steps if step.survived]
        scored.steps = [Step() for _ in survivors]
        scored.readings = [Reading(step.risk, step.alarm, {}, {}) for step in survivors]
        scored.spent = [step.tokens for step in survivors]
        return scored
    if run.guarded:
        policy = policy.model_copy(update={"tools": run.tools_with(policy.tools)})

    opening, *replies = spans(run.messages)
    if run.guarded:  # its first step also holds the conversation's earlier turns, which are no steps of it
        first = next((step.messages for step in run.guarded.steps if step.survived), ())
        for _ in spans(first)[2:]:
            turn = replies.pop(0)
            opening.messages += turn.messages
    if not (after_step or ends_in_answer or any(map(is_users_signal, policy.signal_names))):
        _read_without_checkpoints(scored, opening.messages, replies, policy.tools)
        scored.readings = Monitor(classifier, policy.false_alarms).observe_all(scored.steps)
        return scored

    state = RunState.new(History(policy, classifier))
    history = state.history
    history.begin_with(opening.messages)
    for span in replies:
        history.advance(span, state.spend, model=run.model)
        if ends_in_answer:
            history.mark_final(span is replies[-1])
        else:
            history.mark_final(history.last.step.final)
        reading = history.read()
        scored.readings.append(reading)
        scored.spent.append(state.spend.tokens)
        if after_step:
            after_step(state, reading)
    scored.steps = history.steps
    scored.path = history.path
    return scored


def _read_without_checkpoints(
    scored: ScoredRun, opening: Sequence[Message], replies: Sequence[Span], tools: Mapping[str, Kind]
) -> None:
    """Only rules need a checkpoint at each step, and making them takes a fifth of the time."""
    start = Transcript(tools)
    start.begin_with(opening)
    size = start.size
    person_texts = start.last.person_texts
    spend = Spend()
    style = ""
    for span in replies:
        step, _, person_texts, style, _ = parse(span, prompt_from(person_texts), style, tools)
        for message in span.parsed[: span.replies]:
            size += message.size
        if step.usage:
            spend.charge(step.usage, size)
        else:  # no price is asked for, so the estimate need not be split into read and written
            spend.tokens += spend.context_tokens(size)
        for message in span.parsed[span.replies :]:
            size += message.size
        scored.steps.append(step)
        scored.spent.append(spend.tokens)


def replay(guard: Guard, run: RecordedRun) -> ScoredRun:
    """Score `run`, and note what the guard's rules would have done.

    The run goes on as recorded whatever fires. Only context edits are made, which change the tokens.
    """
    journaled = []
    if run.guarded:
        journaled = [step for step in run.guarded.steps if step.survived]
    verdicts = {number: step.verdict for number, step in enumerate(journaled, 1) if step.verdict}
    interventions: list[Intervention] = []

    def apply_rules(state: RunState, reading: Reading) -> None:
        if state.stop:
            return
        state.verdicts = verdicts
        signals = state.signals(reading)
        del signals["elapsed"]  # the time of a replay says nothing of the run's
        for decision in decide(state, reading, signals, _plan_without_effect):
            if not isinstance(decision.plan, Held):
                interventions.append(decision.apply(state))

    scored = score(run, guard.policy, guard.classifier, after_step=apply_rules)
    scored.interventions = interventions
    return scored


def _plan_without_effect(state: RunState, match: Match, action: Action) -> Plan:
    if action.stop:
        return plan_action(state, match, action)
    if edit := action.edit_context:
        masks = edit.mask_outputs or bool(edit.summarise)  # no model is called
        return context.plan(state, edit.model_copy(update={"summarise": None, "mask_outputs": masks}))
    details = {}
    if action.rollback:
        details["to"] = locate(state, match, "good" if action.rollback.to == "best" else action.rollback.to)
    elif action.retry:
        details["to"] = locate(state, match, "start")
    elif action.fork:
        details["from"] = locate(state, match, action.fork.origin)
    return Plan(details, lambda: None)
