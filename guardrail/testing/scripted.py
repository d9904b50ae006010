"""A model that replies from a script, in any of the three dialects."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from guardrail.errors import GuardrailError
from guardrail.testing.checkers import check_anthropic, check_chat, check_responses, sign
from guardrail.trajectory.messages import Json, to_json

Dialect = Literal["chat", "responses", "anthropic"]


class ToolCall(NamedTuple):
    name: str
    arguments: Json


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A call of the tool `name` with `arguments`. In a script it stands for a reply with that one call."""
    return ToolCall(name, arguments)


@dataclass(frozen=True)
class Reply:
    """What the model says in one step. Several calls are parallel ones."""

    text: str = ""
    calls: Sequence[ToolCall] = ()
    thinking: str = ""


Line = Reply | ToolCall | str
Script = Iterable[Line] | Callable[[list[Json]], Line]


class ScriptedModel:
    """Answers from a list of replies in turn, or from a function of the messages.

    Args:
        script: The replies, or a function that takes the messages and returns one.
        dialect: The form of its messages: "chat", "responses" or "anthropic".
    """

    def __init__(self, script: Script, dialect: Dialect = "chat"):
        self.dialect = dialect
        self.seen: list[list[Json]] = []  # the messages of each call so far
        self._script = script if callable(script) else iter(script)
        self._numbers = itertools.count(1)

    def reply(self, messages: Sequence[Any], dialect: Dialect | None = None) -> list[Json]:
        """The next reply: one message, or the items of one response.

        Args:
            messages: The transcript so far. It is not checked.
            dialect: The form of the reply, if not the model's own.
        """
        given = to_json(list(messages))
        self.seen.append(given)
        line: Line | None
        if callable(self._script):
            line = self._script(given)
        elif (line := next(self._script, None)) is None:
            raise GuardrailError("the scripted model has no reply left")
        if isinstance(line, str):
            line = Reply(line)
        elif not isinstance(line, Reply):
            line = Reply(calls=[line])
        return _WRITERS[dialect or self.dialect](line, next(self._numbers), given)

    def step(
        self, messages: Sequence[Any], execute: Callable[[str, Json], str], **options: bool
    ) -> list[Json]:
        """Check the messages, then return the next reply and the results of its calls.

        Args:
            messages: The transcript so far.
            execute: Takes a tool's name and arguments, and returns its result.
            options: Passed to the dialect's checker: `thinking` and `drop_block`, or `alternate`.
        """
        _CHECKERS[self.dialect](messages, **options)
        reply = self.reply(messages)
        if self.dialect == "chat":
            calls = [{"id": made["id"], **made["function"]} for made in reply[0].get("tool_calls", ())]
        elif self.dialect == "responses":
            calls = [{**item, "id": item["call_id"]} for item in reply if item["type"] == "function_call"]
        else:
            calls = [block for block in reply[0]["content"] if block["type"] == "tool_use"]
        results: list[Json] = []
        for made in calls:
            arguments = made["input"] if "input" in made else json.loads(made["arguments"])
            output = execute(made["name"], arguments) or "(no output)"
            results.append(_RESULTS[self.dialect](made["id"], output))
        if results and self.dialect == "anthropic":
            results = [{"role": "user", "content": results}]
        return reply + results


def _chat(reply: Reply, number: int, _: list[Json]) -> list[Json]:
    message: Json = {"role": "assistant", "content": reply.text or ""}
    if reply.calls and not reply.text:
        message["content"] = None
    if reply.thinking:
        message["reasoning_content"] = reply.thinking
    for at, (name, arguments) in enumerate(reply.calls):
        function = {"name": name, "arguments": json.dumps(arguments)}
        made = {"id": f"call_{number}_{at}", "type": "function", "function": function}
        message.setdefault("tool_calls", []).append(made)
    return [message]


def _responses(reply: Reply, number: int, _: list[Json]) -> list[Json]:
    items: list[Json] = []
    if reply.text or not reply.calls:
        content = [{"type": "output_text", "text": reply.text, "annotations": []}]
        items.append({"type": "message", "id": f"msg_{number}", "role": "assistant", "content": content})
    for at, (name, arguments) in enumerate(reply.calls):
        ids = {"id": f"fc_{number}_{at}", "call_id": f"call_{number}_{at}"}
        items.append({"type": "function_call", **ids, "name": name, "arguments": json.dumps(arguments)})
    items = [{**item, "status": "completed"} for item in items]
    if reply.thinking:
        own_id = f"rs_scripted_{number}"
        summary = [{"type": "summary_text", "text": reply.thinking}]
        items[0]["id"] += f"_{own_id}"  # so that the checker can tell when the two are parted
        items.insert(0, {"type": "reasoning", "id": own_id, "summary": summary})
    return items


def _anthropic(reply: Reply, number: int, messages: list[Json]) -> list[Json]:
    content: list[Json] = []
    if thought := reply.thinking:
        content.append({"type": "thinking", "thinking": thought, "signature": sign(messages, thought)})
    if reply.text:
        content.append({"type": "text", "text": reply.text})
    for at, (name, arguments) in enumerate(reply.calls):
        content.append({"type": "tool_use", "id": f"toolu_{number}_{at}", "name": name, "input": arguments})
    return [{"role": "assistant", "content": content}]


_WRITERS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic}
_RESULTS: dict[str, Callable[[str, str], Json]] = {
    "chat": lambda call_id, text: {"role": "tool", "tool_call_id": call_id, "content": text},
    "responses": lambda call_id, text: {"type": "function_call_output", "call_id": call_id, "output": text},
    "anthropic": lambda call_id, text: {"type": "tool_result", "tool_use_id": call_id, "content": text},
}
_CHECKERS: dict[str, Callable[..., None]] = {
    "chat": check_chat,
    "responses": check_responses,
    "anthropic": check_anthropic,
}
