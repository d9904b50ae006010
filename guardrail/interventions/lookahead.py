"""Whether the guard could act on a final answer that has not come yet. Only then is a stream held back."""

from guardrail import register
from guardrail.rules.conditions import could_hold
from guardrail.state.run_state import RunState

# These are seen in calls and their results, so an answer has none of them.
_SYMPTOMS_OF_CALLS = ("error_streak", "edit_thrash", "wasted_orientation", "test_tampering", "tests_dropped")


def could_act_on_answer(state: RunState, broken: bool) -> bool:
    """Whether the next step, if it is a final answer, might not stand. `broken` is its `broken_reply`."""
    if state.held_out or state.outcome:
        return False
    if state.fork or state.retried:  # another attempt may be kept in its place
        return True
    policy, ledger, step = state.policy, state.ledger, state.spend.steps + 1
    known = {
        **dict.fromkeys(_SYMPTOMS_OF_CALLS, 0),
        "final": 1,
        "broken_reply": int(broken),
        "step": step,
        "attempt": ledger.retries + 1,
        "attempt_step": len(state.history.steps) + 1 - state.attempt_origin,
        "sent_back": ledger.sent_back,
    }
    if not ledger.sent_back and policy.turns == "one":  # no earlier answer can be repeated
        known["loop"] = 0
    known = {name: value for name, value in known.items() if not register.is_users_signal(name)}
    has_budget = ledger.interventions < policy.budget.interventions
    for rule in policy.rules:
        actions = rule.do[ledger.stage_of(rule) :]
        can_act = any(action.stop or (has_budget and not action.edit_context) for action in actions)
        is_due = can_act and not rule.shadow and ledger.is_ready(rule, step)
        if is_due and could_hold(rule.when, known.get, lambda name: name not in known):
            return True
    return False
