"""The verifiers that a policy sets up. A new kind of verifier is a file beside this one, and a line here."""

from guardrail.attempts import Context, Verifier, Verifiers
from guardrail.verdicts import check, judge


def for_policy(context: Context, has_files: bool = True) -> Verifiers:
    """The verifiers of `context.policy`. A run that has no files of its own gets no check."""
    by_key: dict[str, list[Verifier]] = {}
    if context.policy.check and has_files:
        by_key["check"] = check.verifiers(context)
    if context.policy.judge:
        by_key["judge"] = judge.verifiers(context)
    return Verifiers(context.policy, by_key, context.log, context.cache)
