"""Score a recorded run as if it were live, and see where each rule would fire."""

from dataclasses import dataclass, field, replace

from guardrail.errors import Held
from guardrail.guard import Guard
from guardrail.interventions import context
from guardrail.interventions.dispatch import decide, plan_action
from guardrail.interventions.points import locate
from guardrail.monitor.reading import Reading
from guardrail.rules.actions import Action
from guardrail.rules.match import Match
from guardrail.state.history import History
from guardrail.state.run_state import Plan, RunState
from guardrail.trajectory.recorded import Intervention, RecordedRun
from guardrail.trajectory.split import spans
from guardrail.trajectory.step import Step


@dataclass
class Replay:
    run_id: str
    steps: list[Step] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)  # spent so far, after each step
    interventions: list[Intervention] = field(default_factory=list)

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


def replay(guard: Guard, recorded: RecordedRun) -> Replay:
    """The run goes on as recorded whatever fires. Only context edits are made, which change the tokens."""
    policy, result, guarded = guard.policy, Replay(recorded.run_id), recorded.guarded
    if guarded and not recorded.messages:  # a journal of numbers only
        kept = [step for step in guarded.steps if step.survived]
        readings = [Reading(step.risk, step.alarm, {}, {}) for step in kept]
        return Replay(recorded.run_id, [Step() for _ in kept], readings, [step.tokens for step in kept])
    policy = policy.model_copy(update={"tools": recorded.tools_with(policy.tools)}) if guarded else policy
    state = RunState.new(History(policy, guard.classifier))
    history = state.history
    journaled = [step for step in guarded.steps if step.survived] if guarded else []
    state.verdicts = {number: step.verdict for number, step in enumerate(journaled, 1) if step.verdict}
    opening, *rest = spans(recorded.messages)
    history.take(opening.messages)
    for span in rest:
        history.advance(span, state.spend, model=recorded.model)
        history.mark_final(history.last.step.final)
        reading = history.read()
        result.readings.append(reading)
        result.tokens.append(state.spend.tokens)
        if state.stop:
            continue
        signals = state.signals(reading)
        del signals["elapsed"]  # the time of a replay says nothing of the run's
        for decision in decide(state, reading, signals, _plan_without_effect):
            if not isinstance(decision.plan, Held):
                result.interventions.append(decision.apply(state))
    return replace(result, steps=history.steps)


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
