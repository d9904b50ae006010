"""Whether another attempt can finish within the policy's `limits`."""

from collections.abc import Sequence

from guardrail.errors import OverLimit
from guardrail.monitor.spend import price_of
from guardrail.state.run_state import RunState
from guardrail.trajectory.transcript import Checkpoint


def require_room(state: RunState, steps: Sequence[Checkpoint], finished: bool, model: str | None) -> None:
    """Raise `OverLimit` if doing these steps again with this model would plainly pass a limit.

    If they `finished` the work, the new attempt is expected to take as much. If not, it may well be
    shorter, so it needs room for half.
    """
    spend = state.spend
    limits = state.policy.limits
    if not ((limits.any or state.limits_cost) and steps):
        return
    numbers = {checkpoint.number for checkpoint in steps}
    share = 1 if finished else 0.5
    usages = [call.usage for call in spend.calls if call.step in numbers]
    priced = usages if state.limits_cost else []
    dollars = sum(price_of(model or state.host_model, usage, state.policy.prices) or 0 for usage in priced)
    total = state.shared.total
    passed = limits.exceeded_by(
        cost=total.cost + share * dollars,
        tokens=total.tokens + share * sum(usage.input + usage.output for usage in usages),
        steps=total.steps + share * len(steps),
        seconds=spend.elapsed * (1 + share * len(steps) / spend.steps),
    )
    if share * dollars > state.shared.dollars_left:
        passed = "cost limit"
    if passed:
        raise OverLimit(f"another attempt could not finish within the {passed}")
