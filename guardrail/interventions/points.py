"""Find the checkpoint that `start`, `good`, `best`, `here` or a number of steps back refers to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from guardrail.attempts import Result, best, named_selectors
from guardrail.attempts.verifiers import joint_signal
from guardrail.errors import Held, PastBarrier
from guardrail.rules.match import Match
from guardrail.rules.policy import Policy
from guardrail.state.run_state import RunState, Subagent
from guardrail.trajectory.acts.calls import tool_key
from guardrail.trajectory.notes import NOT_RUN
from guardrail.trajectory.step import Call
from guardrail.trajectory.transcript import Checkpoint
from guardrail.workspace.writes import CONTINUES_SUBAGENT, ENDS_SUBAGENT, STARTS_SUBAGENT

CHECK_UNKNOWN = "the check cannot run, so it is unknown whether the work is good"
_SUBAGENT_TOOLS = STARTS_SUBAGENT | CONTINUES_SUBAGENT | ENDS_SUBAGENT


def barrier(path: Sequence[Checkpoint], policy: Policy, subagents: Mapping[str, Subagent] = {}) -> str | None:
    """Describe a call in these steps that restoring files would not undo, if there is one.

    A call to a subagent is none if the guard has seen all that the subagent did, and that holds none.
    """
    seen, all_seen = _subagents_of(path, subagents)
    for subagent in seen:
        if subagent.barrier:
            return f"a subagent's {subagent.barrier}"
        if not subagent.finished:
            return "a subagent is still at work"
    for checkpoint in reversed(path):
        for call in checkpoint.step.calls:
            if (call.result or "").startswith(NOT_RUN):
                continue
            if policy.is_irreversible(call.name):
                return f"step {checkpoint.number} called {call.name}, which is irreversible"
            if call.side_effect and not (all_seen and _is_to_subagent(call, _SUBAGENT_TOOLS)):
                return f"step {checkpoint.number} cannot be undone ({call.side_effect}: {call.name})"
        # Codex gives a subagent's report as an item of its own.
        is_report = all_seen and set(checkpoint.opaque_parts) == {"agent_message"}
        if checkpoint.opaque and (checkpoint.step.ending == "unknown" or not is_report):
            return f"step {checkpoint.number} has {checkpoint.opaque}"
    return None


def subagents_finished(state: RunState) -> bool:
    """Whether every subagent that the steps so far have started is known to have finished."""
    seen, all_seen = _subagents_of(state.history.path, state.subagents)
    return all_seen and all(subagent.finished for subagent in seen)


def report_to_parent(state: RunState) -> None:
    """After each step of a subagent's run: tell the run that started it whether it can still be undone."""
    if parent := state.parent:
        cause = barrier(state.history.path[1:], state.policy, state.subagents)
        finished = state.answered or bool(state.stop or state.limit)
        earlier = parent.subagents.get(state.log.run_id)
        subagent = Subagent(parent.spend.steps, finished, (earlier and earlier.barrier) or cause)
        parent.subagents[state.log.run_id] = subagent


def _subagents_of(
    path: Sequence[Checkpoint], subagents: Mapping[str, Subagent]
) -> tuple[list[Subagent], bool]:
    """The subagents that worked during these steps, and whether each call that starts one has one."""
    if not subagents:
        return [], False
    calls = [(checkpoint.number, call) for checkpoint in path for call in checkpoint.step.calls]
    numbers = [number for number, call in calls if _is_to_subagent(call, _SUBAGENT_TOOLS)]
    if not numbers:
        return [], False
    # A step is counted once its results are in, which is after its subagent has begun.
    seen = [subagent for subagent in list(subagents.values()) if subagent.seen_at >= numbers[0] - 1]
    started = sum(_is_to_subagent(call, STARTS_SUBAGENT) for _, call in calls)
    return seen, len(seen) >= max(started, 1)


def _is_to_subagent(call: Call, tools: Collection[str]) -> bool:
    """Whether the call ran, and is to one of the agent's own `tools`. A server's tool may have any name."""
    ran = not (call.result or "").startswith(NOT_RUN)
    return ran and tool_key(call.name) in tools and not (call.name.startswith("mcp__") or call.hosted)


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
    if cause := barrier(path[depth + 1 :], state.policy, state.subagents):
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
        results = _results_at(state, depth)
        if any(result.timed_out for result in results):  # a check that hangs may hang on every state
            break
        attempt = state.verifiers.test(state.attempt_at(path[: depth + 1]), start)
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
