"""Score a recorded run as if it were live, and see where each rule would fire."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from guardrail.errors import Held
from guardrail.guard import Guard
from guardrail.interventions import context
from guardrail.interventions.files import Files
from guardrail.interventions.points import locate
from guardrail.interventions.scene import Details, Scene
from guardrail.interventions.trail import Trail
from guardrail.monitor.reading import Reading
from guardrail.rules.actions import Action
from guardrail.rules.match import Match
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
    """The run goes on as recorded whatever fires. Only context edits are made, since they move the bill."""
    policy, made, guarded = guard.policy, Replay(recorded.run_id), recorded.guarded
    if guarded and not recorded.messages:  # a journal of numbers only
        kept = [step for step in guarded.steps if step.survived]
        readings = [Reading(step.risk, step.alarm, {}, {}) for step in kept]
        return Replay(recorded.run_id, [Step() for _ in kept], readings, [step.tokens for step in kept])
    policy = policy.model_copy(update={"tools": recorded.tools_with(policy.tools)}) if guarded else policy
    scene = Scene(Trail(policy, guard.classifier), Files(policy, None))
    opening, *rest = spans(recorded.messages)
    scene.trail.take(opening.messages)
    for span in rest:
        scene.trail.advance(span, scene.bill)
        scene.trail.mark_final(scene.trail.last.step.final)
        made.readings.append(scene.trail.read())
        made.tokens.append(scene.bill.tokens)
        if not any(earlier.action == "stop" for earlier in made.interventions[-1:]):
            made.interventions += _fired(scene, made.readings[-1])
    return replace(made, steps=scene.trail.steps)


def _fired(scene: Scene, reading: Reading) -> list[Intervention]:
    signals = scene.trail.signals(reading, scene.bill)
    del signals["elapsed"]  # the time of a replay says nothing of the run's
    for rule, stage, action in scene.ledger.due(scene.policy, signals):
        if scene.ledger.affords(scene.policy, action):
            match = Match(rule, reading, signals, scene.trail.last.step)
            with suppress(Held):
                details = _tried(scene, match, action)
                scene.ledger.spend(rule, stage, scene.bill.steps)
                return [Intervention(scene.bill.steps, action.name, rule.name, match.reason, details)]
    return []


def _tried(scene: Scene, match: Match, action: Action) -> Details:
    if edit := action.edit_context:
        masks = edit.mask_outputs or bool(edit.summarise)  # no model is called
        plan = context.plan(scene, match, edit.model_copy(update={"summarise": None, "mask_outputs": masks}))
        plan.apply()
        return plan.details
    if action.rollback:
        return {"to": locate(scene, match, action.rollback.to)}
    return {"from": locate(scene, match, action.fork.origin)} if action.fork else {}
