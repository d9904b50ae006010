"""Reads and writes the bodies of requests and responses, for each provider's API."""

import uuid
from dataclasses import dataclass, field
from typing import Any, Literal

from guardrail.sessions.config import Restriction
from guardrail.trajectory import wire
from guardrail.trajectory.content import blocks_of, get, to_json
from guardrail.trajectory.dialects import Message, stop_reason_of
from guardrail.trajectory.wire import Json

Api = Literal["chat", "responses", "anthropic"]
PATHS: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/v1/messages": "anthropic"}
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PARSED = ("parsed", "parsed_output", "parsed_arguments")  # what an SDK's `parse` adds, and no server takes


@dataclass
class HostRequest:
    """A request as the host would send it."""

    api: Api
    messages: list[Message]
    context: Any  # what options that are functions are given
    model: str | None = None
    previous: str | None = None  # the id of the response that it continues on the server
    thread: str | None = None  # the id of a conversation on the server; "" for one that it starts
    thinking: Any = None  # Anthropic's parameter
    has_tools: bool = True
    choices: int = 1  # replies that it asks for; the guard reads the first
    tool_names: list[str] = field(default_factory=list)
    is_json: bool = False  # its messages are plain JSON that nobody will change
    limits_tokens: bool = False  # the caller set a limit on the reply's length
    awaits_usage: bool = False  # its Chat stream has one more chunk after the stop reason
    stops_by_reply: bool = False  # the caller cannot be sent an exception
    ends_by_tool: bool = False  # a call such as `submit` may be the only sign that the run is over
    restrictions: list[Restriction] = field(default_factory=list)
    conversation_key: str | None = None  # if the host knows it

    @property
    def on_server(self) -> bool:
        """Whether the server keeps the history, so that `messages` are only the new ones."""
        return self.previous is not None or self.thread is not None


@dataclass
class ParsedReply:
    messages: list[Message]  # in JSON form, as a caller would send them back
    id: str | None
    usage: Json | None
    stop_reason: str | None
    response: Any  # all of it, as it was given


def parse_request(api: Api, body: Json) -> HostRequest:
    """Read the `body` of a request to `api`."""
    given = body.get("input" if api == "responses" else "messages", [])
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    request = HostRequest(api, messages, body, body.get("model"), ends_by_tool=True)
    request.choices = body.get("n") or 1
    request.thinking = body.get("thinking")
    request.has_tools = bool(body.get("tools") or body.get("functions"))
    tools = body.get("tools")
    names = (get(get(tool, "function") or get(tool, "custom") or tool, "name") for tool in blocks_of(tools))
    request.tool_names = [name for name in names if isinstance(name, str)]
    request.limits_tokens = any(body.get(name) is not None for name in _TOKEN_LIMITS)
    request.awaits_usage = bool(get(body.get("stream_options"), "include_usage"))
    if thread := body.get("thread"):
        request.previous, request.thread = get(thread, "previous_message_id"), ""
    elif api == "responses":
        named = body.get("conversation")
        request.previous, request.thread = body.get("previous_response_id"), get(named, "id") or named
    return request


def changed_fields(request: HostRequest, messages: list[Message] | None, previous: str | None) -> Json:
    """The fields to replace in the body of `request`, so that it sends `messages` (None: its own) and
    continues the response `previous`."""
    fields: Json = {}
    if messages is not None:
        fields["input" if request.api == "responses" else "messages"] = messages
    if previous != request.previous and request.api == "responses":
        fields["previous_response_id"] = previous
    elif previous != request.previous:
        continued = {"type": "continue", "previous_message_id": previous}
        fields["thread"] = continued if previous else {"type": "create"}
    return fields


def with_changes(body: Json, changes: Json) -> Json:
    """A copy of `body` with the fields in `changes` replaced, or left out where they are None."""
    return {key: value for key, value in {**body, **changes}.items() if changes.get(key, True) is not None}


def parse_reply(api: Api, response: Any) -> ParsedReply:
    """Read a whole `response` of `api`, as JSON or as an SDK's object."""
    if api == "chat":
        messages = [get(choice, "message") for choice in (get(response, "choices") or ())[:1]]
    elif api == "responses":
        messages = get(response, "output") or []
    else:
        messages = [{"role": "assistant", "content": get(response, "content") or []}]
    sendable = [_sendable(message) for message in to_json(messages) if message]
    usage = to_json(get(response, "usage"))
    return ParsedReply(sendable, get(response, "id"), usage, stop_reason_of(response), response)


def own_reply(request: HostRequest, messages: list[Message]) -> ParsedReply:
    """A reply to `request` that holds `messages`, came from no provider and used no tokens."""
    response_id, text = f"guardrail_{uuid.uuid4().hex}", messages[0].get("content")
    if isinstance(text, str) and request.api == "anthropic":
        messages = [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
    elif isinstance(text, str) and request.api == "responses":
        item = {"type": "message", "id": f"msg_{response_id}", "role": "assistant", "status": "completed"}
        messages = [{**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}]
    response = wire.BODIES[request.api](messages, 0, request.model or "", 0, 0) | {"id": response_id}
    return parse_reply(request.api, response)


def tool_results(api: Api, texts: dict[str, str]) -> list[Message]:
    """The messages of `api` that give `texts`, by call id, as results."""
    if api == "chat":
        return [{"role": "tool", "tool_call_id": call, "content": text} for call, text in texts.items()]
    if api == "responses":
        return [
            {"type": "function_call_output", "call_id": call, "output": text} for call, text in texts.items()
        ]
    results = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in texts.items()]
    return [{"role": "user", "content": results}]


def _sendable(message: Json) -> Message:
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    content = message.get("content")
    for holder in (message, *calls, *(content if isinstance(content, list) else ())):
        for key in _PARSED if isinstance(holder, dict) else ():
            holder.pop(key, None)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message
