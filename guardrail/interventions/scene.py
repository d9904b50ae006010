"""What an intervention works on, and what it hands back."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardrail.errors import Held
from guardrail.interventions.files import Files
from guardrail.interventions.trail import Trail
from guardrail.monitor.spend import Spend
from guardrail.rules.ledger import Ledger
from guardrail.rules.policy import Policy
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.voices import note
from guardrail.util.redaction import Redactor

Details = dict[str, Any]


class Plan(NamedTuple):
    """An action that can be carried out. Nothing changes until `apply`, which may add to the details."""

    details: Details
    apply: Callable[[], Details | None]


@dataclass
class Scene:
    """The messages and files of one line of work. Parallel branches share the rest."""

    trail: Trail
    files: Files
    bill: Spend = field(default_factory=Spend)
    ledger: Ledger = field(default_factory=Ledger)
    redactor: Redactor = field(default_factory=Redactor)
    drop_block: bool = False  # an edit has unbound Anthropic thinking blocks

    @property
    def policy(self) -> Policy:
        return self.trail.policy

    @property
    def steps_left(self) -> int:
        return self.policy.budget.extra_steps - self.ledger.extra_steps

    def afford(self, abandoned: int) -> None:
        if abandoned > self.steps_left:
            raise Held(
                f"the budget has {max(self.steps_left, 0)} extra steps left, and this needs {abandoned}"
            )


def told(checkpoint: Checkpoint, text: str) -> Checkpoint:
    """With a note after it. Providers refuse an empty reply in the history, so that makes way."""
    if not checkpoint.step.calls and not checkpoint.step.text.strip():
        checkpoint = checkpoint.holding(checkpoint.messages[checkpoint.length :], 0)
    return checkpoint.followed_by(note(text))
