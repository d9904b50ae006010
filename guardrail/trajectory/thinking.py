"""Anthropic binds a thinking block to all that came before it. After an edit, requests must say so."""

from typing import Any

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
