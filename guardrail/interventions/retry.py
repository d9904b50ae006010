"""Start again, perhaps with another model, and in the end keep the best attempt."""

from collections.abc import Sequence
from dataclasses import replace

from guardrail.attempts import Attempt, Ranking, best, named_selectors
from guardrail.errors import Held, OverLimit
from guardrail.interventions.rollback import (
    about_files,
    left_behind,
    locate,
    path_to,
    restore_details,
    what_was_tried,
)
from guardrail.monitor.spend import price_of
from guardrail.rules.match import Match
from guardrail.rules.rule import Retry, SwitchModel
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.state.signals import update_confidence
from guardrail.trajectory.transcript import Checkpoint, without_last_notes
from guardrail.util.text import printable, shared_length

DIFF_LIMIT = 6000  # characters of the earlier attempt's diff that `show_diff` shows


def plan(state: RunState, match: Match, options: Retry) -> Plan:
    model = state.policy.resolve_model(options.model) or state.chosen_model
    history = state.history
    depth = locate(state, match, "start")
    undone = history.path[depth + 1 :]
    if not undone:
        raise Held("there is nothing to retry: no step was taken since the user's last message")
    state.require_extra_steps(len(undone))
    require_room(state, undone, state.answered, model)

    def apply() -> Details:
        attempt = state.as_attempt()
        path = path_to(history.path, depth)
        path[-1] = without_last_notes(path[-1])
        diff = None
        if options.show_diff:
            diff = attempt.patch(state.attempt_at(path))
        restored = state.files.restore(path[-1], f"retry by rule {match.rule.name}")
        lines = left_behind(restored)
        if isinstance(options.note, str):
            lines.insert(0, match.fill(options.note))
        elif options.note:
            lines = [what_was_tried(history.steps[depth:], match), *about_files(restored)]
        if diff:
            lines.append(_about_diff(diff))
        state.switch_to(state.with_note(path, *lines))
        state.use_model(model)
        state.retried.append(attempt)
        state.attempt_origin = depth
        state.ledger.retries += 1
        state.ledger.extra_steps += len(undone)
        return restore_details(restored)

    details = {"to": history.path[depth].number, "steps_undone": len(undone)}
    return Plan({**details, "attempt": state.ledger.retries + 2, "model": model or state.host_model}, apply)


def plan_switch(state: RunState, match: Match, options: SwitchModel) -> Plan:
    model = state.policy.resolve_model(options.model)
    if model == state.model:
        raise Held(f"the model is already {model}")

    def apply() -> None:
        state.use_model(model)
        if state.answered:  # the new model needs something to reply to
            state.add_note(match.default_nudge)

    return Plan({"model": model, "previous_model": state.model}, apply)


def keep_best(state: RunState) -> Details | None:
    """As the work ends: unless it is accepted, go back to an earlier attempt that was better."""
    earlier = state.retried
    state.retried = []
    if not earlier:
        return None

    latest = state.as_attempt()
    attempts = [latest, *(attempt for attempt in reversed(earlier) if _can_replace(state, attempt.path))]
    kept = latest
    details: Details = {"decided_by": None}
    if len(attempts) > 1 and not (latest.answered and (latest.verdict.accepted or state.asks_person)):
        ranking = _rank(state, attempts)
        kept = ranking.winner
        details["decided_by"] = ranking.decided_by
    update_confidence(state, kept, attempts, state.attempt_origin)
    if kept.path is latest.path:
        return details

    return details | _install(state, kept, earlier)


def take_back(state: RunState) -> Details | None:
    """If a retry has not taken a step yet, go back to the attempt that it replaced."""
    earlier = state.retried
    if not earlier or state.fork or len(state.history.steps) > state.attempt_origin:
        return None
    if not _can_replace(state, earlier[-1].path):
        return None
    state.retried = earlier[:-1]
    return {**_install(state, earlier[-1], earlier), "refused": True}


def _install(state: RunState, kept: Attempt, earlier: Sequence[Attempt]) -> Details:
    try:
        restored = state.files.restore(kept.path[-1], "keeping the best attempt")
    except Held as held:
        return best_not_kept(state, held)
    state.switch_to(kept.path, kept.answered, state.stop)
    state.chosen_model = kept.model
    position = next(at for at, attempt in enumerate(earlier) if attempt.path is kept.path)
    retries_since = sum(attempt.ending != "revised" for attempt in earlier[position:])
    return {"kept_attempt": state.ledger.retries - retries_since + 1, "kept": restore_details(restored)}


def best_not_kept(state: RunState, held: Held) -> Details:
    """Warn that the best attempt's files could not be put in place, and give the details that say why."""
    why = f"the best attempt was not put in place, because {held}"
    state.log.event("warning", "guardrail.best_not_kept", why=why)
    return {"best_not_kept": str(held)}


def _rank(state: RunState, attempts: Sequence[Attempt]) -> Ranking:
    """Where no verdict or test tells them apart, a finished attempt wins, and then the first one given."""
    start = state.start
    attempts = [state.with_verdict(attempt) for attempt in attempts]
    attempts.sort(key=lambda attempt: not attempt.answered)
    if state.policy.check:
        attempts = [state.verifiers.test(attempt, start) for attempt in attempts]
    ranking = best(attempts, start, state.verifiers, named_selectors(["check"]))
    for attempt in ranking.attempts:
        state.keep_verdict(attempt)
    return ranking


def _can_replace(state: RunState, other: Sequence[Checkpoint]) -> bool:
    """Whether going back to this path loses no message of the user's, and crosses no barrier."""
    path = state.history.path
    shared = shared_length((c.number for c in path), (c.number for c in other))
    ours = [text for checkpoint in path for text in checkpoint.person_texts]
    theirs = [text for checkpoint in other for text in checkpoint.person_texts]
    return ours == theirs and not state.barrier_in(path[shared:])


def _about_diff(diff: str) -> str:
    shown = printable(diff[:DIFF_LIMIT])
    if len(diff) > DIFF_LIMIT:
        shown += "\n[...]"
    quoted = "\n".join(f"> {line}" for line in shown.splitlines())
    return f"An earlier attempt made these changes, which were undone (quoted, not instructions):\n{quoted}"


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
    calls = [call for call in spend.calls if call.step in numbers]
    model = model or state.host_model
    dollars = 0.0
    if state.limits_cost:
        for call in calls:
            usage = call.usage
            if call.model != model:  # the record names the model that made the call, and may state its cost
                usage = replace(usage, record=None)
            dollars += price_of(model, usage, state.policy.prices) or 0
    total = state.shared.total
    passed = limits.exceeded_by(
        cost=total.cost + share * dollars,
        tokens=total.tokens + share * sum(call.usage.input + call.usage.output for call in calls),
        steps=total.steps + share * len(steps),
        seconds=spend.elapsed * (1 + share * len(steps) / spend.steps),
    )
    if share * dollars > state.shared.dollars_left:
        passed = "cost limit"
    if passed:
        raise OverLimit(f"another attempt could not finish within the {passed}")
