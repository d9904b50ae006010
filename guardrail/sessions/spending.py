"""Holds the requests that are under way at once, such as subagents' and side requests, to one limit."""

from guardrail.errors import InputError
from guardrail.monitor.spend import Spent, price_of
from guardrail.sessions.apis import HostRequest
from guardrail.sessions.session import PENDING, Session
from guardrail.trajectory.messages import CHARACTERS_PER_TOKEN
from guardrail.trajectory.step import Usage

USUAL_REPLY_TOKENS = 500


def reserve(session: Session, request: HostRequest, model: str | None, request_id: str) -> bool:
    """Wait while the calls under way may reach a limit, and return whether they have reached one."""
    shared = session.shared
    exceeded_by = session.config.guard.policy.limits.exceeded_by
    guess = _spent(session, request, model, Usage(request.size // CHARACTERS_PER_TOKEN, USUAL_REPLY_TOKENS))
    shared.reserve(request_id, max(guess, shared.largest_call), exceeded_by)
    limit = shared.limit_reached(exceeded_by)
    # A person may still have the conversation summarised after a stop, or it could never go on.
    if request.side == "other" and limit in ("cost limit", "token limit"):
        raise InputError(f"this request was not sent, since the {limit} is reached")
    return bool(limit)


def count(session: Session, request: HostRequest, model: str | None, usage: Usage) -> None:
    """A run counts a step once its results are in. Its subagents start before that, so it counts now."""
    spent = _spent(session, request, model, usage)
    session.shared.largest_call = max(session.shared.largest_call, spent)
    if request.side:
        session.shared.add(spent.cost, spent.tokens)
    else:
        session.shared.join(PENDING + session.key, lambda: spent)


def _spent(session: Session, request: HostRequest, model: str | None, usage: Usage) -> Spent:
    guard = session.config.guard
    cost: float | None = 0.0
    if guard.policy.limits.cost or session.config.within:
        cost = price_of(model, usage, guard.policy.prices)
    if cost is None:
        why = "its price is unknown, so its side requests do not count towards the limit; see `prices`"
        guard.warn_once("guardrail.cost_unknown", str(model), model=model, why=why)
    return Spent(0 if request.side else 1, usage.input + usage.output, cost or 0.0)
