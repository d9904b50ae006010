"""The verifiers that a policy sets up. A new kind of verifier is a file beside this one, and a line here."""

from functools import partial

from guardrail.attempts import Attempt, Context, Verifier, Verifiers
from guardrail.attempts.verifiers import SetUp
from guardrail.verdicts import judge, linters, reviewer
from guardrail.verdicts.check import Tests


def for_policy(context: Context, has_files: bool = True) -> Verifiers:
    """The verifiers of `context.policy`. A run that has no files of its own gets no check."""
    by_key: dict[str, SetUp] = {}
    if context.policy.check and has_files:
        by_key["check"] = partial(_checks, context)
    if context.policy.judge:
        by_key["judge"] = lambda _: judge.verifiers(context)
    if context.policy.reviewer and has_files:
        by_key["reviewer"] = lambda _: reviewer.verifiers(context)
    return Verifiers(context.policy, by_key, context.log, context.cache, context.progress)


def _checks(context: Context, start: Attempt) -> list[Verifier]:
    """One for each of the policy's checks, and for each linter that those find at the start."""
    found = linters.verifiers(context, start)
    taken = {linter.name for linter in found if not linter.optional}
    checks = context.policy.checks.items()
    tests = [Tests(context, name, check) for name, check in checks if name not in taken]
    return [*tests, *found]
