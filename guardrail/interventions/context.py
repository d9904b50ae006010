"""Rewrite old steps, in one batch and for good, so that the prompt cache is lost once and not each step.

These cuts are legal:

- A reply and its results go together or not at all, which also keeps a Responses reasoning item with
  the item after it.
- A masked result keeps its id and a text that is not empty.
- A person's words stay, also as the result of a question tool.
- A step that cannot be undone stays: the agent must not do it again.
- An item or block that the guard cannot read stays, a compaction above all, and so does its step.
- A step of a turn that the provider paused stays, and so does the step that resumes it.
- The thinking block that opens an Anthropic turn stays.
- Notes that follow a step stay when the step goes.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from guardrail.agent.ask import UNTRUSTED, digest
from guardrail.agent.model import ModelError
from guardrail.errors import Held
from guardrail.rules.match import show_call
from guardrail.rules.policy import Agent, Policy
from guardrail.rules.rule import EditContext
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.trajectory.acts import asks_person
from guardrail.trajectory.messages import (
    BLANK_IMAGE,
    Message,
    blocks_of,
    get,
    is_command_output,
    parse_message,
    read_content,
    to_json,
)
from guardrail.trajectory.scrub import scrub
from guardrail.trajectory.step import TASK_LIMIT, Kind, Step
from guardrail.trajectory.transcript import Checkpoint, with_fillers
from guardrail.util.text import quote
from guardrail.workspace.effects import barrier

SUMMARY_LIMIT = 4000
STEPS_SUMMARISED = 200
_PROMPT = """An agent's early steps are about to leave its context. {untrusted}

Its task: {task}

The steps:
{steps}

Summarise in at most 300 words what it learned, which files it changed, and what failed."""
MASK = "[guardrail] Old output removed to save space."
# A computer call's output has to be an image, so it is masked with one of a single pixel.
_TEXT_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
    "mcp_call",
)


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
    forfeited = 0
    if changed:
        forfeited = tokens(sum(checkpoint.size for checkpoint in path[changed[0] : -1]))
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
    unwanted: set[int] = set()
    if options.drop_repeats:
        unwanted.update(depth for depth in _repeats(path) if depth in droppable)
    if options.drop_dead_ends:
        unwanted.update(depth for depth in droppable if _is_dead_end(path[depth].step))
    details: Details = {"steps_dropped": len(unwanted)}
    for depth in unwanted:
        path[depth] = dropped(path[depth])
    masks = options.mask_outputs
    folded = [depth for depth in droppable if depth not in unwanted][:STEPS_SUMMARISED]
    if options.summarise and folded:
        try:
            _summarise(state, path, folded, options.summarise, options.timeout)
            details["steps_summarised"] = len(folded)
        except ModelError as error:
            details["error"] = str(error)
            masks = True
    details["steps_masked"] = 0
    if masks:
        for depth in old:
            shorter = masked(path[depth], state.policy.tools)
            if shorter is not path[depth]:
                path[depth] = shorter
                details["steps_masked"] += 1
    return path, details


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


def can_drop(path: Sequence[Checkpoint], depth: int, policy: Policy) -> bool:
    """Whether the step at `depth` of `path` may leave the context. `policy` names the irreversible tools."""
    checkpoint = path[depth]
    before = path[depth - 1]
    if not checkpoint.length or checkpoint.step.ends_turn or checkpoint.open or checkpoint.person_texts:
        return False
    if before.step.ending == "paused" or checkpoint.opaque or barrier([checkpoint], policy):
        return False
    opens_turn = bool(before.person_texts) or before.step.ends_turn
    return not (opens_turn and is_signed(checkpoint))


def dropped(checkpoint: Checkpoint) -> Checkpoint:
    """`checkpoint` without its reply and results."""
    return checkpoint.with_messages(checkpoint.messages[checkpoint.length :], 0)


def masked(checkpoint: Checkpoint, tools: Mapping[str, Kind]) -> Checkpoint:
    """`checkpoint` with its long results masked, or itself if it has none. `tools` is the policy's."""
    own = checkpoint.messages[: checkpoint.length]
    after = checkpoint.messages[checkpoint.length :]
    questions = set()
    if checkpoint.person_texts:
        requests = (request for message in own for request in parse_message(message).requests)
        questions = {request.id for request in requests if asks_person(request.name, tools)}
    messages = [_masked(message, checkpoint.style == "fenced", questions) for message in own]
    unchanged = all(new is old for new, old in zip(messages, own, strict=True))
    if unchanged:
        return checkpoint
    return checkpoint.with_messages([*messages, *after])


def is_signed(checkpoint: Checkpoint) -> bool:
    """Whether `checkpoint` holds an Anthropic thinking block."""
    return any(parse_message(message).signed for message in checkpoint.messages)


def _masked(message: Message, fenced: bool, questions: Collection[str]) -> Message:
    role = get(message, "role")
    kind = get(message, "type")
    if role == "user" and fenced:
        return _masked_field(message, "content")
    if role in ("user", "assistant"):
        old = blocks_of(get(message, "content"))
        return _with_parts(message, "content", [_masked_block(block, questions) for block in old])
    if questions and any(
        result.id in questions or not result.id for result in parse_message(message).results
    ):
        return message
    if role in ("tool", "function"):
        return _masked_field(message, "content")
    if kind in _TEXT_OUTPUTS:
        return _masked_field(message, "output")
    if kind == "shell_call_output":
        output = get(message, "output")
        if isinstance(output, str):
            return _masked_field(message, "output")
        return _with_parts(message, "output", [_masked_streams(part) for part in blocks_of(output)])
    if kind == "computer_call_output" and get(get(message, "output"), "image_url") != BLANK_IMAGE:
        return _with(message, "output", {"type": "computer_screenshot", "image_url": BLANK_IMAGE})
    return message


def _masked_block(block: Any, questions: Collection[str]) -> Any:
    kind = get(block, "type")
    content = get(block, "content")
    if kind in ("tool_result", "mcp_tool_result"):
        if get(block, "tool_use_id") in questions:
            return block
        return _masked_field(block, "content")
    if kind in ("bash_code_execution_tool_result", "code_execution_tool_result"):
        shorter = _masked_streams(content)
        if shorter is content:
            return block
        return _with(block, "content", shorter)
    return block


def _masked_streams(output: Any) -> Any:
    """A command's output keeps its other fields, such as the exit code."""
    if not is_command_output(output):
        return output
    return _masked_field(_masked_field(output, "stdout"), "stderr")


def _masked_field(holder: Any, key: str) -> Any:
    content = read_content(get(holder, key))
    if content.opaque or len(content.text) + content.attached <= 2 * len(MASK):
        return holder
    return _with(holder, key, MASK)


def _with_parts(holder: Any, key: str, parts: list[Any]) -> Any:
    """`holder` itself if `parts` are the very ones that it has under `key`."""
    same = all(new is old for new, old in zip(parts, blocks_of(get(holder, key)), strict=True))
    if same:
        return holder
    return _with(holder, key, parts)


def _with(holder: Any, key: str, value: object) -> Any:
    if not isinstance(holder, dict):
        holder = to_json(holder)
    return {**holder, key: value}
