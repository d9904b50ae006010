"""The legal cuts in a transcript, all in one place.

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

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from guardrail.interventions.points import barrier
from guardrail.rules.policy import Policy
from guardrail.trajectory.acts import asks_person
from guardrail.trajectory.content import blocks_of, get, is_command_output, read_content, to_json
from guardrail.trajectory.dialects import Message, parse_message
from guardrail.trajectory.step import Kind
from guardrail.trajectory.transcript import Checkpoint

MASK = "[guardrail] Old output removed to save space."
# A computer call's output has to be an image, so it is masked with one of a single pixel.
_BLANK_IMAGE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
_TEXT_OUTPUTS = (
    *("function_call_output", "custom_tool_call_output", "local_shell_call_output"),
    *("apply_patch_call_output", "mcp_call"),
)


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
    return checkpoint if unchanged else checkpoint.with_messages([*messages, *after])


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
    if kind == "computer_call_output" and get(get(message, "output"), "image_url") != _BLANK_IMAGE:
        return _with(message, "output", {"type": "computer_screenshot", "image_url": _BLANK_IMAGE})
    return message


def _masked_block(block: Any, questions: Collection[str]) -> Any:
    kind = get(block, "type")
    content = get(block, "content")
    if kind in ("tool_result", "mcp_tool_result"):
        return block if get(block, "tool_use_id") in questions else _masked_field(block, "content")
    if kind in ("bash_code_execution_tool_result", "code_execution_tool_result"):
        shorter = _masked_streams(content)
        return block if shorter is content else _with(block, "content", shorter)
    return block


def _masked_streams(output: Any) -> Any:
    """A command's output keeps its other fields, such as the exit code."""
    return _masked_field(_masked_field(output, "stdout"), "stderr") if is_command_output(output) else output


def _masked_field(holder: Any, key: str) -> Any:
    content = read_content(get(holder, key))
    if content.opaque or len(content.text) + content.attached <= 2 * len(MASK):
        return holder
    return _with(holder, key, MASK)


def _with_parts(holder: Any, key: str, parts: list[Any]) -> Any:
    """`holder` itself if `parts` are the very ones that it has under `key`."""
    same = all(new is old for new, old in zip(parts, blocks_of(get(holder, key)), strict=True))
    return holder if same else _with(holder, key, parts)


def _with(holder: Any, key: str, value: object) -> Any:
    return {**(holder if isinstance(holder, dict) else to_json(holder)), key: value}
