"""From a reading to an intervention: try what is due, in order, until something can be carried out."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

from guardrail import register
from guardrail.errors import Held
from guardrail.interventions import context, fork, nudge, rollback
from guardrail.interventions.fork import Forking
from guardrail.interventions.scene import Details, Plan, Scene
from guardrail.live.recorder import Recorder
from guardrail.monitor.reading import Reading
from guardrail.rules.actions import Action
from guardrail.rules.match import Match
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.util import yaml_file


@dataclass
class Steering:
    scene: Scene
    recorder: Recorder
    tell: Callable[[Reading | Intervention], object]  # the user's callback
    resolve: Callable[[register.CustomAction], object]  # calls a custom action with the run
    held_out: bool = False
    parallel: bool = False  # whether a loop of ours is there to run branches at once
    fork: Forking | None = None
    interventions: list[Intervention] = field(default_factory=list)
    held: list[Intervention] = field(default_factory=list)
    answered: bool = False  # the transcript ends in a final answer that stands
    stopped_by: str | None = None
    reply: str | None = None

    def decide(self, reading: Reading, given: list[Message], faulted: bool, cannot: Collection[str]) -> None:
        scene, policy = self.scene, self.scene.policy
        signals = scene.trail.signals(reading, scene.bill)
        for rule, stage, written in (scene.ledger.stops if faulted else scene.ledger.due)(policy, signals):
            scene.trail.adopt(given)
            match = Match(rule, reading, signals, scene.trail.last.step)
            if not (action := self._custom(written.custom) if written.custom else written):
                continue
            made = Intervention(scene.bill.steps, action.name, rule.name, match.reason)
            try:
                plan = self._plan(match, action, cannot)
            except Held as held:
                self._hold(made, str(held))
                continue
            made = replace(made, details=plan.details)
            scene.ledger.rest(rule, made.step)  # after a veto or a fault too, so neither recurs each step
            if self.held_out:
                scene.ledger.spend(rule, stage, made.step)
                self._hold(made, "the run is held out")
            elif self.tell(made) is False:
                self._hold(made, "the callback vetoed it")
            else:
                details = {**plan.details, **(plan.apply() or {})}
                scene.ledger.spend(rule, stage, made.step)
                self.answered &= bool(action.edit_context or action.stop)
                self.record(replace(made, details=details), scene)
            return

    def _plan(self, match: Match, action: Action, cannot: Collection[str]) -> Plan:
        scene, policy = self.scene, self.scene.policy
        if action.name in cannot:
            raise Held(f"this host cannot {action.name}")
        if not scene.ledger.affords(policy, action):
            raise Held(f"the budget of {policy.budget.interventions} interventions is spent")
        if self.held_out:
            return Plan({}, dict)
        if action.stop:
            return Plan({}, lambda: self._stop(match, action))
        if scene.trail.last.open:
            raise Held("a call still lacks its result")
        if action.edit_context:
            if self.answered and policy.turns == "one":
                raise Held("the run is ending")
            holds = {"bound_thinking": "hold"} if "drop_block" in cannot else {}
            return context.plan(scene, match, action.edit_context.model_copy(update=holds), self.answered)
        if self.answered and "send_back" in cannot:
            raise Held("this host cannot send a final answer back")
        if action.nudge:
            return nudge.plan(scene, match, action.nudge)
        if not scene.files.workspace and policy.files != "none":
            raise Held("the policy takes no snapshots; a custom action needs `files: always`")
        if action.rollback:
            return rollback.plan(scene, match, action.rollback)
        assert action.fork
        return fork.plan(scene, match, action.fork, self.answered, self._begin)

    def _begin(self, forking: Forking) -> Details:
        at_once = forking.options.parallel and self.parallel
        if forking.options.parallel and not at_once:
            self.recorder.once(
                "parallel", "warning", "guardrail.branches_in_turn", why="parallel needs guard.run"
            )
        self.scene.files.anchor(f"fork by rule {forking.rule}")
        details = {} if at_once else forking.begin_next(self.scene)
        self.fork = forking
        return details

    def _stop(self, match: Match, action: Action) -> None:
        self.stopped_by, self.reply = match.rule.name, match.reply(action)

    def _custom(self, name: str) -> Action | None:
        chosen = self.resolve(register.action.named[name])
        return None if chosen is None else yaml_file.validate(chosen, Action)

    def _hold(self, made: Intervention, why: str) -> None:
        """Say why once, and not at each step while it stays so."""
        repeated = any((h.rule, h.action, h.held) == (made.rule, made.action, why) for h in self.held)
        if self.held_out or not repeated:
            self.record(held := replace(made, held=why), self.scene)
            self.tell(held)

    def record(self, made: Intervention, scene: Scene) -> None:
        (self.held if made.held else self.interventions).append(made)
        self.recorder.decision(made, scene.trail.last.number)
