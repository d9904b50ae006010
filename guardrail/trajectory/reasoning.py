"""Signed or encrypted reasoning, which providers accept back only as they wrote it.

Only the model that wrote it may be sent it. Anthropic also binds a thinking block to all that came before
it, so after an edit a request must allow the server to drop the block.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

from guardrail.trajectory.messages import THINKING, Message, blocks_of, get, parse_message, to_json

_FIELDS = ("thinking_blocks", "reasoning_details")  # where LiteLLM and OpenRouter keep it


def fingerprint(message: Message) -> str | None:
    """Identifies the reasoning in `message`, by the fields that callers keep. None if it has none."""
    parts = [part for part in (message, *blocks_of(get(message, "content"))) if _is_reasoning(part)]
    parts += [part for name in _FIELDS for part in blocks_of(get(message, name))]
    if not parts:
        return None
    fields = [get(parts[0], name) or "" for name in ("id", "signature", "data", "thinking", "text")]
    summary = [get(part, "text") for part in blocks_of(get(parts[0], "summary"))]
    return hashlib.blake2b(ascii([fields, summary]).encode(), digest_size=8).hexdigest()


def without_reasoning(
    messages: Sequence[Message], drops: Callable[[Message], object] = fingerprint
) -> list[Message]:
    """`messages` without the reasoning of those for which `drops` is true; by default, without any."""
    kept = []
    after_dropped_item = False
    for message in messages:
        if not drops(message):
            after_dropped_item = after_dropped_item and parse_message(message).role == "assistant"
            if after_dropped_item:
                message = _without_id(message)
            kept.append(message)
        elif get(message, "type") == "reasoning":
            after_dropped_item = True
        else:
            stripped = _stripped(to_json(message))
            if stripped.get("content") or stripped.get("tool_calls"):
                kept.append(stripped)
    return kept


def without_reasoning_blocks(blocks: Sequence[Any]) -> list[Any]:
    """A reply's `blocks`, without those that hold reasoning."""
    kept = [block for block in blocks if not _is_reasoning(block)]
    if any(get(block, "type") == "reasoning" for block in blocks):
        return [_without_id(block) for block in kept]
    return kept


def thinking_for(thinking: Any, messages: Sequence[Message]) -> Any:
    """Anthropic's `thinking` parameter for `messages`, from which another model's thinking was dropped.

    With a fixed budget, the API wants a tool turn to open with thinking. So it is off until the turn ends.
    """
    if get(thinking, "type") == "enabled" and lacks_opening_thinking(messages):
        return {"type": "disabled"}
    return thinking


def lacks_opening_thinking(messages: Sequence[Message]) -> bool:
    """Whether `messages` end in a tool turn whose first reply has no thinking block."""
    opening = None
    for message in map(parse_message, messages):
        if message.role == "assistant" and message.requests:
            opening = opening or message
        elif message.role == "assistant":
            opening = None
    return opening is not None and not opening.signed


def _is_reasoning(part: Any) -> bool:
    return get(part, "type") in (*THINKING, "reasoning")


def _stripped(message: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in message.items() if key not in _FIELDS}
    if isinstance(kept.get("provider_specific_fields"), dict):
        kept["provider_specific_fields"] = _stripped(kept["provider_specific_fields"])
    if isinstance(kept.get("content"), list):
        kept["content"] = without_reasoning_blocks(kept["content"])
    return kept


def _without_id(item: Any) -> Any:
    """OpenAI refuses an item that has its id but not the reasoning item that came before it."""
    if get(item, "type") not in ("message", "text", "function_call", "custom_tool_call"):
        return item
    return {key: value for key, value in to_json(item).items() if key != "id"}


BETA = "thinking-binding-controls-2026-08-01"
ADVICE = "send client.messages.create(**run.request(...)), or set `bound_thinking: hold` on the edit"


def with_drop_block(arguments: dict[str, Any]) -> dict[str, Any]:
    """The `arguments` of a Messages request, changed to let the server drop thinking that no longer fits."""
    thinking = arguments.get("thinking") or {"type": "adaptive"}  # such models think unless told not to
    if thinking.get("type") not in ("enabled", "adaptive"):  # no other type takes `block_binding`
        return arguments
    binding = {**(thinking.get("block_binding") or {}), "prefix_mismatch_behavior": "drop_block"}
    merged = {**arguments, "thinking": {**thinking, "block_binding": binding}}
    if arguments.get("betas"):
        return {**merged, "betas": list(dict.fromkeys([*arguments["betas"], BETA]))}
    headers = dict(arguments.get("extra_headers") or {})
    betas = dict.fromkeys(filter(None, [*headers.get("anthropic-beta", "").split(","), BETA]))
    return {**merged, "extra_headers": {**headers, "anthropic-beta": ",".join(betas)}}
