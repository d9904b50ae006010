"""Find the steps that restoring files would not undo. No rollback, retry or fork crosses one."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from guardrail.rules.policy import Policy
from guardrail.trajectory.acts.calls import tool_key
from guardrail.trajectory.step import Call
from guardrail.trajectory.transcript import NOT_RUN, Checkpoint
from guardrail.workspace.writes import CONTINUES_SUBAGENT, ENDS_SUBAGENT, STARTS_SUBAGENT

_SUBAGENT_TOOLS = STARTS_SUBAGENT | CONTINUES_SUBAGENT | ENDS_SUBAGENT


class Subagent(NamedTuple):
    """What a subagent's run has told the run that started it."""

    seen_at: int  # how many steps the latter had taken by then
    finished: bool
    barrier: str | None  # a step of its own that cannot be undone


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


def subagents_finished(path: Sequence[Checkpoint], subagents: Mapping[str, Subagent]) -> bool:
    """Whether every subagent that these steps have started is known to have finished."""
    seen, all_seen = _subagents_of(path, subagents)
    return all_seen and all(subagent.finished for subagent in seen)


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
