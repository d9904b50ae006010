"""Which rule may act now: cooldowns, escalation and budgets. None of it rewinds."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from guardrail.rules.actions import Action
from guardrail.rules.policy import Policy, Rule


@dataclass(slots=True)
class Ledger:
    interventions: int = 0
    extra_steps: int = 0
    acted_at: int = 0  # the step of the latest intervention
    fired: dict[str, int] = field(default_factory=dict)  # by rule: how often
    stage: dict[str, int] = field(default_factory=dict)  # by rule: its next action
    rests_until: dict[str, int] = field(default_factory=dict)  # by rule: the last step of its cooldown

    def due(self, policy: Policy, signals: Mapping[str, float]) -> Iterator[tuple[Rule, int, Action]]:
        """The actions to try, in order, until one can be carried out."""
        for rule in policy.rules if signals["step"] > self.acted_at else ():
            rested = signals["step"] > self.rests_until.get(rule.name, 0)
            left = rule.times is None or self.fired.get(rule.name, 0) < rule.times
            if rested and left and all(test.holds(signals.get(name)) for name, test in rule.when.items()):
                for stage in range(self.stage.get(rule.name, 0), len(rule.do)):
                    yield rule, stage, rule.do[stage]

    def stops(self, policy: Policy, signals: Mapping[str, float]) -> Iterator[tuple[Rule, int, Action]]:
        """Of those, the stops that no milder action comes before."""
        due = self.due(policy, signals)
        return ((rule, at, do) for rule, at, do in due if do.stop and at == self.stage.get(rule.name, 0))

    def affords(self, policy: Policy, action: Action) -> bool:
        return bool(action.stop) or self.interventions < policy.budget.interventions

    def spend(self, rule: Rule, stage: int, step: int) -> None:
        self.interventions, self.acted_at = self.interventions + 1, step
        self.fired[rule.name] = self.fired.get(rule.name, 0) + 1
        self.stage[rule.name] = min(stage + 1, len(rule.do) - 1)
        self.rest(rule, step)

    def rest(self, rule: Rule, step: int) -> None:
        self.rests_until[rule.name] = step + rule.cooldown
