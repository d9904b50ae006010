"""Which rule may act now: cooldowns, escalation and what has been spent of the budget."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from guardrail.rules.actions import Action
from guardrail.rules.conditions import Lookup, Test, matching
from guardrail.rules.policy import Policy, Rule


@dataclass(slots=True)
class Ledger:
    interventions: int = 0
    extra_steps: int = 0
    retries: int = 0
    sent_back: int = 0  # final answers that an action did not let stand
    acted_at: int = 0  # the step of the latest intervention
    fired: dict[str, int] = field(default_factory=dict)  # by rule: how often
    stage: dict[str, int] = field(default_factory=dict)  # by rule: its next action
    cooldown_until: dict[str, int] = field(default_factory=dict)  # by rule: the last step of its cooldown

    def due(
        self, policy: Policy, step: int, value: Lookup, stops_only: bool = False
    ) -> Iterator[tuple[Rule, dict[str, Test], int, Action]]:
        """The actions to try, in order, each with its rule, the tests that hold, and its place in `do`.

        With `stops_only`, only rules whose next action is a stop are looked at.
        """
        if step <= self.acted_at:
            return
        for rule in policy.rules:
            first = self.stage_of(rule)
            if not self.is_ready(rule, step) or (stops_only and not rule.do[first].stop):
                continue
            tests = matching(rule.when, value)
            if tests is None:
                continue
            for stage in range(first, len(rule.do)):
                yield rule, tests, stage, rule.do[stage]
                if stops_only or rule.shadow:
                    break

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
