"""A reply as each provider sends it: whole, or as the events of a stream."""

import json
from collections.abc import Iterator

from guardrail.trajectory.messages import Json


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
    reason = "tool_use" if any(block["type"] == "tool_use" for block in reply[0]["content"]) else "end_turn"
    return {
        "id": f"msg_{number}",
        "type": "message",
        "model": model,
        **reply[0],
        "stop_reason": reason,
        "stop_sequence": None,
        "usage": {"input_tokens": read, "output_tokens": written},
    }


BODIES = {"chat": _chat_body, "responses": _responses_body, "anthropic": _anthropic_body}


def events(api: str, body: Json, request: Json) -> Iterator[Json]:
    """The stream in which `api` would send the response `body`, for a `request` with that body.

    Text and arguments come in pieces. Any other field, block or item comes whole.
    """
    if api == "chat":
        return _chat_events(body, bool((request.get("stream_options") or {}).get("include_usage")))
    if api == "responses":
        return _responses_events(body)
    return _anthropic_events(body)


def _chat_events(body: Json, with_usage: bool) -> Iterator[Json]:
    head = {key: body.get(key) for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for choice in body["choices"]:
        index = choice.get("index", 0)
        for delta in _chat_deltas(choice["message"]):
            yield head | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]}
        yield head | {"choices": [{"index": index, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": body.get("usage")}


def _chat_deltas(message: Json) -> Iterator[Json]:
    texts = [key for key in ("reasoning_content", "content") if isinstance(message.get(key), str)]
    yield {key: value for key, value in message.items() if key not in (*texts, "tool_calls") and value}
    for key in texts:
        yield from ({key: piece} for piece in _pieces(message[key]))
    for index, call in enumerate(message.get("tool_calls") or ()):
        if not (function := call.get("function")):
            yield {"tool_calls": [{**call, "index": index}]}
            continue
        yield {"tool_calls": [{**call, "index": index, "function": function | {"arguments": ""}}]}
        for piece in _pieces(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def _responses_events(body: Json) -> Iterator[Json]:
    begun: Json = body | {"status": "in_progress", "output": [], "usage": None}
    made: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(body["output"]):
        made += [event | {"output_index": index} for event in _item_events(item)]
    status = body["status"] if body.get("status") in ("incomplete", "failed") else "completed"
    made.append({"type": f"response.{status}", "response": body})
    return (event | {"sequence_number": number} for number, event in enumerate(made))


def _item_events(item: Json) -> Iterator[Json]:
    about = {"item_id": item.get("id")}
    if item["type"] == "message":
        yield {"type": "response.output_item.added", "item": item | {"content": []}}
        for index, part in enumerate(item["content"]):
            yield from (about | {"content_index": index} | event for event in _part_events(part))
    elif item["type"] == "function_call":
        yield {"type": "response.output_item.added", "item": item | {"arguments": ""}}
        for piece in _pieces(item["arguments"]):
            yield about | {"type": "response.function_call_arguments.delta", "delta": piece}
        whole = {"name": item["name"], "arguments": item["arguments"]}
        yield about | whole | {"type": "response.function_call_arguments.done"}
    else:
        yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: Json) -> Iterator[Json]:
    if part["type"] == "output_text":
        yield {"type": "response.content_part.added", "part": part | {"text": ""}}
        for piece in _pieces(part["text"]):
            yield {"type": "response.output_text.delta", "delta": piece, "logprobs": []}
        yield {"type": "response.output_text.done", "text": part["text"], "logprobs": []}
    else:
        yield {"type": "response.content_part.added", "part": part}
    yield {"type": "response.content_part.done", "part": part}


def _anthropic_events(body: Json) -> Iterator[Json]:
    usage = body["usage"]
    ending = {key: body[key] for key in ("stop_reason", "stop_sequence", "stop_details") if key in body}
    empty: Json = dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    yield {"type": "message_start", "message": body | empty}
    for index, block in enumerate(body["content"]):
        start, deltas = _block_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _block_pieces(block: Json) -> tuple[Json, list[Json]]:
    """What a block starts as, and the deltas that complete it."""
    kind = block["type"]
    if kind in ("tool_use", "server_tool_use", "mcp_tool_use"):
        pieces = _pieces(json.dumps(block["input"]))
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
    if kind not in ("text", "thinking"):
        return block, []
    start = block | {kind: ""}
    deltas = [{"type": f"{kind}_delta", kind: piece} for piece in _pieces(block[kind])]
    if "signature" in block:
        start["signature"] = ""
        deltas.append({"type": "signature_delta", "signature": block["signature"]})
    return start, deltas


def _pieces(text: str) -> list[str]:
    half = len(text) // 2
    return [piece for piece in (text[:half], text[half:]) if piece]


def sent_event(event: Json) -> bytes:
    """The `event` in the form of server-sent events."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()
