"""A reply as each provider sends it: whole, or as the events of a stream."""

import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]


def _chat_body(reply: list[Json], number: int, model: str, read: int, written: int) -> Json:
    reason = "tool_calls" if "tool_calls" in reply[0] else "stop"
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "model": model,
        "choices": [{"index": 0, "message": reply[0], "finish_reason": reason}],
        "usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written},
    }


def _responses_body(reply: list[Json], number: int, model: str, read: int, written: int) -> Json:
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "model": model,
        "status": "completed",
        "output": reply,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": read + written,
        },
    }


def _anthropic_body(reply: list[Json], number: int, model: str, read: int, written: int) -> Json:
    calls = any(block["type"] == "tool_use" for block in reply[0]["content"])
    return {
        "id": f"msg_{number}",
        "type": "message",
        "model": model,
        **reply[0],
        "stop_reason": "tool_use" if calls else "end_turn",
        "stop_sequence": None,
        "usage": {"input_tokens": read, "output_tokens": written},
    }


BODIES = {"chat": _chat_body, "responses": _responses_body, "anthropic": _anthropic_body}


def events(api: str, body: Json, request: Json) -> Iterator[Json]:
    if api == "chat":
        return _chat_events(body, bool((request.get("stream_options") or {}).get("include_usage")))
    return _responses_events(body) if api == "responses" else _anthropic_events(body)


def _chat_events(body: Json, with_usage: bool) -> Iterator[Json]:
    (choice,) = body["choices"]
    message = choice["message"]
    head = {key: body[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    deltas: list[Json] = [{"role": "assistant"}]
    for key in ("reasoning_content", "content"):
        deltas += [{key: piece} for piece in _pieces(message.get(key) or "")]
    for index, made in enumerate(message.get("tool_calls", ())):
        deltas.append(
            {"tool_calls": [{**made, "index": index, "function": made["function"] | {"arguments": ""}}]}
        )
        for piece in _pieces(made["function"]["arguments"]):
            deltas.append({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": body["usage"]}


def _responses_events(body: Json) -> Iterator[Json]:
    begun: Json = body | {"status": "in_progress", "output": [], "usage": None}
    made: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(body["output"]):
        made += [event | {"output_index": index} for event in _item_events(item)]
    made.append({"type": "response.completed", "response": body})
    return (event | {"sequence_number": number} for number, event in enumerate(made))


def _anthropic_events(body: Json) -> Iterator[Json]:
    usage = body["usage"]
    empty = {"content": [], "stop_reason": None, "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": body | empty}
    for index, block in enumerate(body["content"]):
        kind = block["type"]
        if kind == "tool_use":
            start = block | {"input": {}}
            deltas = [
                {"type": "input_json_delta", "partial_json": p} for p in _pieces(json.dumps(block["input"]))
            ]
        else:
            start = dict.fromkeys(block, "") | {"type": kind}
            deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _pieces(block[kind])]
        if "signature" in block:
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": body["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _item_events(item: Json) -> Iterator[Json]:
    own = {"item_id": item["id"]}
    empty = {key: type(item[key])() for key in ("content", "arguments") if key in item}
    yield {"type": "response.output_item.added", "item": item | empty}
    if item["type"] == "message":
        (part,) = item["content"]
        own["content_index"] = 0
        yield own | {"type": "response.content_part.added", "part": part | {"text": ""}}
        for piece in _pieces(part["text"]):
            yield own | {"type": "response.output_text.delta", "delta": piece, "logprobs": []}
        yield own | {"type": "response.output_text.done", "text": part["text"], "logprobs": []}
        yield own | {"type": "response.content_part.done", "part": part}
    elif item["type"] == "function_call":
        for piece in _pieces(item["arguments"]):
            yield own | {"type": "response.function_call_arguments.delta", "delta": piece}
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield own | whole | {"type": "response.function_call_arguments.done"}
    yield {"type": "response.output_item.done", "item": item}


def _pieces(text: str) -> list[str]:
    half = len(text) // 2
    return [piece for piece in (text[:half], text[half:]) if piece]


def sent_event(event: Json) -> bytes:
    """An event in the form of server-sent events."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
