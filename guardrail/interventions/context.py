"""Rewrite old steps, in one batch and for good, so that the prompt cache is lost once and not each step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from guardrail.agent.ask import UNTRUSTED, digest
from guardrail.agent.model import ModelError
from guardrail.errors import Held
from guardrail.interventions.cuts import can_drop, dropped, is_signed, masked
from guardrail.rules.actions import EditContext
from guardrail.rules.match import show_call
from guardrail.rules.policy import Agent
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.trajectory.notes import with_fillers
from guardrail.trajectory.scrub import scrub
from guardrail.trajectory.step import TASK_LIMIT, Step
from guardrail.trajectory.transcript import Checkpoint
from guardrail.util.text import quote

SUMMARY_LIMIT = 4000
STEPS_SUMMARISED = 200
_PROMPT = """An agent's early steps are about to leave its context. {untrusted}

Its task: {task}

The steps:
{steps}

Summarise in at most 300 words what it learned, which files it changed, and what failed."""


def plan(state: RunState, options: EditContext) -> Plan:
    before = state.history.path
    path, details = _edited(state, options)
    changed = [depth for depth, checkpoint in enumerate(path) if checkpoint is not before[depth]]
    path = with_fillers(path, [depth for depth in changed if not path[depth].length], state.alternates)
    size = sum(checkpoint.size for checkpoint in path)
    tokens = state.spend.context_tokens
    freed = tokens(state.history.size) - tokens(size)
    restates = options.restate_task and not state.answered and bool(state.task)
    if not (changed or restates):
        raise Held("there is nothing to edit")
    if changed and freed < options.min_tokens:
        raise Held(f"the edit would free fewer than {options.min_tokens} tokens")
    breaks_binding = bool(changed) and any(map(is_signed, path[changed[0] + 1 :]))
    if breaks_binding and (options.bound_thinking == "hold" or "drop_block" in state.cannot):
        raise Held("thinking blocks are bound to the messages that it would change")
    # The provider had cached up to the latest reply, and must read again all that follows the first change.
    forfeited = tokens(sum(checkpoint.size for checkpoint in path[changed[0] : -1])) if changed else 0
    if restates:
        path = state.with_note(path, f"A reminder of the task, as it was given:\n{state.task[:TASK_LIMIT]}")

    def apply() -> None:
        state.history.rewrite(path)
        state.drop_block |= breaks_binding

    return Plan({**details, "tokens_freed": freed, "cached_tokens_forfeited": forfeited}, apply)


def _edited(state: RunState, options: EditContext) -> tuple[list[Checkpoint], Details]:
    path = list(state.history.path)
    old = range(1, len(path) - options.keep_last)
    # The latest step is what the agent answers next, so it may be masked but never goes.
    droppable = [depth for depth in old if depth < len(path) - 1 and can_drop(path, depth, state.policy)]
    unwanted = {
        *(_repeats(path) if options.drop_repeats else ()),
        *(depth for depth in droppable if options.drop_dead_ends and _is_dead_end(path[depth].step)),
    }.intersection(droppable)
    details: Details = {"steps_dropped": len(unwanted)}
    for depth in unwanted:
        path[depth] = dropped(path[depth])
    masks = options.mask_outputs
    if options.summarise and (folded := [d for d in droppable if d not in unwanted][:STEPS_SUMMARISED]):
        try:
            _summarise(state, path, folded, options.summarise, options.timeout)
            details["steps_summarised"] = len(folded)
        except ModelError as error:
            details["error"] = str(error)
            masks = True
    shorter = {
        depth: new
        for depth in old
        if masks and (new := masked(path[depth], state.policy.tools)) is not path[depth]
    }
    details["steps_masked"] = len(shorter)
    return [shorter.get(depth, checkpoint) for depth, checkpoint in enumerate(path)], details


def _repeats(path: Sequence[Checkpoint]) -> Iterator[int]:
    """Steps that changed nothing, and that a later step made again with the same results."""
    later = set()
    for depth in range(len(path) - 1, 0, -1):
        calls = path[depth].step.calls
        key = tuple((show_call(call), scrub(call.result or "")) for call in calls)
        if key in later and not any(call.kind == "edit" and not call.failed for call in calls):
            yield depth
        if path[depth].length:
            later.add(key)


def _is_dead_end(step: Step) -> bool:
    """Every call failed or found nothing. A failing test is a finding, and a script may have written."""
    return all(
        (call.failed and not call.ran_tests and not (call.edited and call.command))
        or (call.kind == "search" and not (call.result or "").strip())
        for call in step.calls
    )


def _summarise(
    state: RunState, path: list[Checkpoint], depths: list[int], model: str, timeout: float
) -> None:
    steps = digest([path[depth].step for depth in depths])
    task = quote(state.task, 2000)
    prompt = _PROMPT.format(untrusted=UNTRUSTED, task=task, steps=steps)
    summary = state.ask(Agent(model=model, timeout=timeout), prompt)
    for depth in depths:
        path[depth] = replace(dropped(path[depth]), before_summary=path[depth])
    text = f"A model's summary of {len(depths)} earlier steps: {summary[:SUMMARY_LIMIT]}"
    path[depths[-1]] = replace(state.with_note(path[: depths[-1] + 1], text)[-1], summary=True)
