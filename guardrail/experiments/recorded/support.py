"""What recordings cannot tell: anything that would have made the agent act differently."""

import os
from collections.abc import Collection, Iterator, Sequence

from guardrail.errors import InputError
from guardrail.experiments.recorded.sources import KnownRun
from guardrail.rules.actions import Action
from guardrail.rules.conditions import all_tests
from guardrail.rules.policy import Policy

_UNRECORDED = ("elapsed", "divergence")
_IN_OUTCOMES = {"step", "final", "cost", "attempt", "attempt_step", "sent_back"}
_ADVICE = (
    "Recordings can answer only for a stop, a retry, or a rollback or fork from the start, each with no note;"
    " for the rest, run an experiment"
)


def refuse_guesses(policy: Policy, file: str | os.PathLike[str] | None) -> None:
    """Raise if `policy`, read from `file`, does something whose effect no recording shows."""
    if policy.reviews_calls:
        raise InputError("will not guess the effect of a `before` rule: every recorded call was run", file)
    if policy.limits.minutes:
        raise InputError("recordings do not say how long each step took, so `minutes` cannot be played", file)
    for rule, action in policy.actions():
        if what := _unknowable(policy, action):
            raise InputError(f"rule {rule.name!r}: will not guess the effect of {what}. {_ADVICE}", file)
        if signal := next((name for name in _UNRECORDED if name in dict(all_tests(rule.when))), None):
            raise InputError(
                f"rule {rule.name!r}: recordings do not say what `{signal}` was at each step", file
            )


def refuse_unknowns(policy: Policy, runs: Sequence[KnownRun], supplied: Collection[str]) -> None:
    """Raise if `policy` needs what some of `runs` lack. The signals `supplied` come from a verdict."""
    tested, limits = {name for rule in policy.rules for name, _ in all_tests(rule.when)}, policy.limits
    rows = [each.outcome for each in runs if not each.run]
    lacking = None
    if verdicts := sorted(policy.verdict_names - set(supplied)):
        lacking = f"`{verdicts[0]}`, which is not recorded; say what turns an attempt down with --verdict"
    elif (limits.cost or "cost" in tested) and any(each.outcome.cost is None for each in runs):
        lacking = "the cost, which some runs do not record"
    elif (limits.steps or {"step", "attempt_step"} & tested) and any(row.steps is None for row in rows):
        lacking = "the steps, which some rows do not give"
    elif rows and (others := sorted(tested - _IN_OUTCOMES - set(supplied))):
        lacking = f"`{others[0]}`, which takes transcripts and not a CSV of outcomes"
    elif rows and (limits.tokens or any(action.fork for _, action in policy.actions())):
        lacking = "transcripts, for a fork or a limit on tokens, and not a CSV of outcomes"
    if lacking:
        raise InputError(f"policy {policy.name!r} needs {lacking}")


def _unknowable(policy: Policy, action: Action) -> str | None:
    if retry := action.retry:
        return "a retry with a note or a diff" if retry.note or retry.show_diff else None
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
    """Where a live run of `policy` could come out otherwise."""
    if policy.limits.any:
        yield "A run that reaches a limit counts as failed, though its files may have been right already."
    for rule, action in policy.actions():
        if action.stop:
            yield "A stopped run counts as failed, though its files may have been right already."
        at_end = "final" in rule.when and rule.when["final"].equals
        if rule.tests_a_verdict and not at_end:
            yield "Verdicts are played only at a final answer, so a rule does not see one earlier."
        if action.fork and "agreement" in action.fork.select and not (at_end and action.fork.steps == "end"):
            yield "Only final patches are recorded, so `agreement` takes an unfinished attempt to have none."
