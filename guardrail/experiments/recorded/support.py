"""What recordings cannot tell: anything that would have made the agent act differently."""

import os
from collections.abc import Iterator

from guardrail.errors import InputError
from guardrail.rules.actions import Action
from guardrail.rules.policy import Policy

_UNRECORDED = ("elapsed", "divergence")
_ADVICE = (
    "Recordings can answer only for a stop, or a rollback or fork from the start with `note: false`;"
    " for the rest, run an experiment"
)


def refuse_guesses(policy: Policy, file: str | os.PathLike[str] | None) -> None:
    for rule, action in policy.actions():
        if what := _unknowable(policy, action):
            raise InputError(f"rule {rule.name!r}: will not guess the effect of {what}. {_ADVICE}", file)
        if signal := next((name for name in _UNRECORDED if name in rule.when), None):
            raise InputError(
                f"rule {rule.name!r}: recordings do not say what `{signal}` was at each step", file
            )


def _unknowable(policy: Policy, action: Action) -> str | None:
    if rollback := action.rollback:
        if rollback.to != "start":
            return f"a rollback with `to: {rollback.to}`"
        return "a rollback that leaves a note" if rollback.note else None
    if fork := action.fork:
        if fork.origin != "start":
            return f"a fork with `from: {fork.origin}`"
        if fork.note:
            return "a fork that leaves a note"
        if "judge" in fork.select or ("check" in fork.select and policy.check):
            return f"a fork that selects by `{'judge' if 'judge' in fork.select else 'check'}`"
    return None if action.stop or fork else f"`{action.name}`"


def caveats(policy: Policy) -> Iterator[str]:
    """Where a live run could come out otherwise."""
    for rule, action in policy.actions():
        if action.stop:
            yield "A stopped run counts as failed, though its files may have been right already."
        at_end = "final" in rule.when and rule.when["final"].equals
        if action.fork and "agreement" in action.fork.select and not (at_end and action.fork.steps == "end"):
            yield "Only final patches are recorded, so `agreement` takes an unfinished attempt to have none."
