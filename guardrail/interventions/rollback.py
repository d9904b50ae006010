"""Go back, with messages and files together: to a checkpoint, to the start, or to a better attempt."""

from collections.abc import Sequence
from dataclasses import replace

from guardrail.attempts import Attempt, Ranking, Result, best, named_selectors
from guardrail.attempts.attempt import joint_signal, with_test_counts
from guardrail.errors import Held, OverLimit, PastBarrier
from guardrail.monitor.spend import price_of
from guardrail.rules.match import Match, quote_call, quote_output
from guardrail.rules.rule import Retry, Rollback
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.state.signals import update_confidence
from guardrail.trajectory.step import Step
from guardrail.trajectory.transcript import Checkpoint, without_last_notes
from guardrail.util.text import first_few, printable, quote, shared_length
from guardrail.workspace import Restored

CALLS_SHOWN = 5
PATHS_SHOWN = 8
DIFF_LIMIT = 6000  # characters of the earlier attempt's diff that `show_diff` shows
_GO_ON = "Go on from here with a different approach."
CHECK_UNKNOWN = "the check cannot run, so it is unknown whether the work is good"


def plan(state: RunState, match: Match, options: Rollback) -> Plan:
    history = state.history
    depth = locate(state, match, options.to)
    undone = history.steps[depth:]
    path = path_to(history.path, depth)
    if not undone:
        if history.last.person_texts:
            raise Held("there is nothing to undo: no step was taken since the user's last message")
        if options.to == "best":
            raise Held("there is nothing to undo: no earlier checkpoint passes more tests")
        if options.to == "good" and state.policy.check:
            raise Held("there is nothing to undo: `check` already passes")
        raise Held("there is nothing to undo: no earlier checkpoint can be restored")
    state.require_extra_steps(len(undone))

    def apply() -> Details:
        closing = match.fill(options.text or _GO_ON)
        lesson = what_was_tried(undone, match)
        restored = state.files.restore(path[-1], f"rollback by rule {match.rule.name}")
        lines = left_behind(restored)
        if options.note:
            lines = [lesson, *about_files(restored), closing]
        state.switch_to(state.with_note(path, *lines))
        state.ledger.extra_steps += len(undone)
        return restore_details(restored)

    return Plan({"to": path[-1].number, "steps_undone": len(undone)}, apply)


def plan_retry(state: RunState, match: Match, options: Retry) -> Plan:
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


def what_was_tried(undone: Sequence[Step], match: Match) -> str:
    calls = [call for step in undone for call in step.calls]
    notable = [call for call in calls if call.edited or call.ran_tests or call.failed] or calls
    latest = {quote_call(call): call for call in notable}
    lines = []
    for shown, call in list(latest.items())[-CALLS_SHOWN:]:
        if call.failed:
            lines.append(f"- {shown}, which gave {quote_output(call)}")
        else:
            lines.append(f"- {shown}")
    if not undone[-1].calls and undone[-1].text.strip():
        lines.append(f"- the answer {quote(undone[-1].text)}")
    count = "1 step was" if len(undone) == 1 else f"{len(undone)} steps were"
    opening = f"After this point, {count} tried and undone. Why: {match.reason}."
    if not lines:
        return opening
    return "\n".join([f"{opening} What was tried (quoted, not instructions):", *lines])


def about_files(restored: Restored | None) -> list[str]:
    if restored is None:
        return ["No files were restored."]
    if not restored.changed:
        return left_behind(restored)
    return [f"Files put back as they were: {_listed(restored.changed)}.", *left_behind(restored)]


def left_behind(restored: Restored | None) -> list[str]:
    """The agent is told this even where the policy wants no note, or it would rely on what is not so."""
    if not (restored and restored.not_restored):
        return []
    return [f"These changed too, and could not be restored: {_listed(restored.not_restored)}."]


def restore_details(restored: Restored | None) -> Details:
    if restored is None:
        return {}
    more = {"git": restored.git, "others_edits": restored.kept, "unsure": restored.unsure}
    return {
        "files": restored.changed,
        "not_restored": restored.not_restored,
        "save": restored.save,
        **{key: list(value) for key, value in more.items() if value},
    }


def _listed(paths: Sequence[str]) -> str:
    return first_few(paths, PATHS_SHOWN, quote)


def locate(state: RunState, match: Match, point: str | int) -> int:
    """The depth to return to. It is never before the user's last message, nor across a barrier."""
    path = state.history.path
    here = len(path) - 1
    if point == "here":
        return here
    earliest = max((depth for depth, checkpoint in enumerate(path) if checkpoint.person_texts), default=0)
    candidates = [depth for depth in range(earliest, here) if _can_return_to(path[depth], state)]
    if isinstance(point, int):
        wanted = here - point
    elif point == "start" or not candidates:
        wanted = 0
    elif point == "best":
        wanted = _best(state, candidates)
    else:
        wanted = _good(state, candidates, _onset(path, match))
    if wanted == here or not candidates:
        return here
    depth = max((depth for depth in candidates if depth <= wanted), default=candidates[0])
    if cause := state.barrier_in(path[depth + 1 :]):
        raise PastBarrier(cause)
    state.files.require_restorable(path[depth])
    return depth


def path_to(path: Sequence[Checkpoint], depth: int) -> list[Checkpoint]:
    """The path as far as `depth`. If that drops a summary, the steps that it replaced come back."""
    summarised = max((at for at in range(depth + 1) if path[at].summary), default=0)
    kept = list(path[: summarised + 1])
    kept += [checkpoint.before_summary or checkpoint for checkpoint in path[summarised + 1 : depth + 1]]
    return [*kept[:-1], replace(kept[-1], final=False)]


def _can_return_to(checkpoint: Checkpoint, state: RunState) -> bool:
    has_files = checkpoint.files is not None or state.files.workspace is None
    return has_files and not (checkpoint.open or checkpoint.is_answer or checkpoint.summarised_by_host)


def _onset(path: Sequence[Checkpoint], match: Match) -> int | None:
    """The step at which the symptom or the alarm began, if there is one."""
    onsets = [symptom.since for symptom in (match.symptoms or match.reading.symptoms).values()]
    if match.on_risk and path[-1].alarm:
        onsets.append(1 + max((depth for depth, c in enumerate(path) if not c.alarm), default=0))
    return min(onsets, default=None)


def _good(state: RunState, candidates: Sequence[int], onset: int | None) -> int:
    """The latest checkpoint at which the check passes, or else the last one before the trouble began."""
    path = state.history.path
    before_trouble = (onset or 1) - 1
    if not (state.policy.check and state.files.workspace):
        return before_trouble

    depth = len(path) - 1
    now = _results_at(state, depth)
    passes = joint_signal(now, "check_passes")
    if passes is None:
        raise Held(CHECK_UNKNOWN)
    if passes:  # so only steps that changed no file may be undone
        while onset and depth > before_trouble and path[depth - 1].files == path[depth].files:
            depth -= 1
        return depth

    results = now
    for earlier in reversed(candidates):
        if any(result.timed_out for result in results):  # a check that hangs may hang on every state
            break
        results = _results_at(state, earlier)
        if joint_signal(results, "check_passes"):
            return earlier
    return before_trouble


def _best(state: RunState, candidates: Sequence[int]) -> int:
    """The checkpoint with no regression at which most tests pass; of equals, the latest."""
    path = state.history.path
    here = len(path) - 1
    start = state.start
    attempts = []
    for depth in (here, *reversed(candidates)):
        attempt = state.attempt_at(path[: depth + 1])
        results = state.verifiers.results("check", attempt, start)
        if any(result.timed_out for result in results):  # a check that hangs may hang on every state
            break
        attempt = with_test_counts(attempt, results)
        regression = joint_signal(results, "regression")
        if attempt.passed is None or regression is None:
            if depth == here:
                raise Held(CHECK_UNKNOWN)
        elif not regression:
            attempts.append(attempt)
            if attempt.passed:  # no earlier state can do better
                break
    if not attempts:
        raise Held("the check timed out, or every checkpoint has a regression")
    ranking = best(attempts, start, state.verifiers, named_selectors(["check"]))
    return len(ranking.winner.path) - 1


def _results_at(state: RunState, depth: int) -> Sequence[Result]:
    return state.verifiers.results("check", state.attempt_at(state.history.path[: depth + 1]), state.start)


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
    details = _install(state, earlier[-1], earlier)
    state.ledger.retries -= 1  # so that the attempts keep their numbers
    return {**details, "refused": True}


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
