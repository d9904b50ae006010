"""Where each provider's API keeps what the guard needs, in a request and in a reply."""

from typing import Any, Literal

from guardrail.trajectory import wire
from guardrail.trajectory.dialects import Message, get, plain

from ._exchange import Exchange, Request
from ._replies import Heard

Api = Literal["chat", "responses", "anthropic"]
Json = dict[str, Any]

PATHS: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/v1/messages": "anthropic"}
_PARSED = ("parsed", "parsed_output", "parsed_arguments")  # what an SDK's `parse` adds, and no server takes


def request_of(api: Api, body: Json) -> Request:
    """From a request's body, less the arguments that were left out."""
    given = body.get("input" if api == "responses" else "messages", [])
    messages = [{"role": "user", "content": given}] if isinstance(given, str) else list(given)
    request = Request(messages, body, body.get("model"), has_tools=bool(body.get("tools")), ends_by_tool=True)
    if thread := body.get("thread"):
        request.previous, request.thread = get(thread, "previous_message_id"), ""
    elif api == "responses":
        named = body.get("conversation")
        request.previous, request.thread = body.get("previous_response_id"), get(named, "id") or named
    return request


def body_for(api: Api, body: Json, exchange: Exchange) -> Json:
    body = dict(body)
    if exchange.messages is not None:
        body["input" if api == "responses" else "messages"] = exchange.messages
    if exchange.previous != exchange.request.previous:
        if api == "responses":
            body["previous_response_id"] = exchange.previous
        else:
            continued = {"type": "continue", "previous_message_id": exchange.previous}
            body["thread"] = continued if exchange.previous else {"type": "create"}
    return body


def heard_in(api: Api, response: Any) -> Heard:
    """From a whole response: the SDK's object, or its JSON."""
    if api == "chat":
        choice = get(response, "choices")[0]
        messages, ending = [get(choice, "message")], get(choice, "finish_reason")
    elif api == "responses":
        messages, ending = get(response, "output") or [], get(response, "status")
    else:
        messages, ending = (
            [{"role": "assistant", "content": get(response, "content")}],
            get(response, "stop_reason"),
        )
    return Heard(
        [_sendable(message) for message in plain(messages)],
        get(response, "id"),
        plain(get(response, "usage")),
        cut_off=ending in ("length", "max_tokens", "incomplete"),
        pending=ending in ("queued", "in_progress", "pause_turn", "compaction"),
    )


def response_for(api: Api, answer: Heard, model: str | None) -> Json:
    """A response that no provider sent, and that used no tokens."""
    reply = answer.messages
    if isinstance(text := reply[0].get("content"), str) and api == "anthropic":
        reply = [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
    elif isinstance(text, str) and api == "responses":
        content = [{"type": "output_text", "text": text, "annotations": []}]
        reply = [
            {
                "type": "message",
                "id": f"msg_{answer.id}",
                "role": "assistant",
                "status": "completed",
                "content": content,
            }
        ]
    return wire.BODIES[api](reply, 0, model or "", 0, 0) | {"id": answer.id}


def _sendable(message: Json) -> Message:
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    content = message.get("content")
    for holder in (message, *calls, *(content if isinstance(content, list) else ())):
        for key in _PARSED if isinstance(holder, dict) else ():
            holder.pop(key, None)
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    return message
