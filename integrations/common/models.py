"""What a request needs when the policy gives it to another model than the host's."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.content import blocks_of, get, to_json
from guardrail.trajectory.dialects import THINKING, Message, parse_message
from guardrail.trajectory.wire import Json

_FAMILIES = {"openai": re.compile(r"gpt-|chatgpt-|codex-|o\d"), "anthropic": re.compile(r"claude-")}
_REASONING_FIELDS = ("thinking_blocks", "reasoning_details")  # where LiteLLM and OpenRouter keep it
_UNSUPPORTED = ("unsupported_parameter", "unsupported_value")  # OpenAI's error codes
_OPTIONAL = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "reasoning", "reasoning_effort")


def split_name(name: str) -> tuple[str | None, str]:
    """The API of the model `name`, if a prefix such as `openai:` or its family tells, and the bare name."""
    prefix, _, rest = name.partition(":")
    if rest and prefix in _FAMILIES:
        return prefix, rest
    return next((api for api, family in _FAMILIES.items() if family.match(name)), None), name


def require_api(names: Iterable[str], api: str, host: str) -> None:
    """Refuse any of the models `names` that `host` cannot reach, because it speaks only `api`."""
    for name in names:
        own_api, bare = split_name(name)
        if own_api not in (None, api):
            raise InputError(
                f"the policy asks for {name!r}, a model of the {own_api} API, which {host} cannot reach; "
                f"if your server offers it through the {api} API, write '{api}:{bare}'"
            )


def litellm_name(name: str, own: str) -> tuple[str, bool]:
    """LiteLLM's name for the model `name`, and whether its provider is that of the host's model, `own`.

    If it is not, the host's address and key must not be used for it.
    """
    own_provider = own.partition("/")[0] if "/" in own else split_name(own)[0]
    api, bare = split_name(name)
    if bare == name and "/" in name:
        return name, name.partition("/")[0] == own_provider
    if bare == name and own_provider not in _FAMILIES:  # a cloud or a gateway may serve any family
        api = None
    provider = api or own_provider
    return f"{provider}/{bare}" if provider else bare, provider == own_provider


def refused_parameter(error: Any) -> str | None:
    """The optional parameter that OpenAI's `error` says the model does not take, such as `temperature`."""
    name = str(get(error, "param")).partition(".")[0]
    return name if get(error, "code") in _UNSUPPORTED and name in _OPTIONAL else None


class ReasoningAuthors:
    """Knows which model wrote each signed or encrypted piece of reasoning, since no other may be sent it.

    `models` is what it knew before. There and in the methods, None stands for the host's own model.
    """

    def __init__(self, models: dict[str, str | None] | None = None):
        self.models = dict(models or {})  # by the reasoning's fingerprint

    def record(self, messages: Iterable[Message], model: str | None) -> None:
        """Credit `model` with the reasoning in `messages` that has no author yet."""
        for message in messages:
            if fingerprint := _fingerprint(message):
                self.models.setdefault(fingerprint, model)

    def is_foreign(self, message: Message, model: str | None) -> bool:
        """Whether `message` holds reasoning that `model` did not write."""
        fingerprint = _fingerprint(message) if model or self.models else None
        return fingerprint is not None and self.models.get(fingerprint) != model

    def for_model(self, messages: Sequence[Message], model: str | None) -> list[Message]:
        """`messages` without the reasoning that `model` did not write. The others are the same objects."""
        kept, after_dropped_item = [], False
        for message in messages:
            if not self.is_foreign(message, model):
                after_dropped_item = after_dropped_item and parse_message(message).role == "assistant"
                kept.append(_without_id(message) if after_dropped_item else message)
            elif get(message, "type") == "reasoning":
                after_dropped_item = True
            else:
                stripped = _without_reasoning(to_json(message))
                if stripped.get("content") or stripped.get("tool_calls"):
                    kept.append(stripped)
        return kept


def without_reasoning_blocks(blocks: Sequence[Any]) -> list[Any]:
    """A reply's `blocks` or Responses items, without those that hold reasoning."""
    kept = [block for block in blocks if not _is_reasoning(block)]
    return list(map(_without_id, kept)) if any(get(b, "type") == "reasoning" for b in blocks) else kept


def thinking_for(thinking: Any, messages: Sequence[Message]) -> Any:
    """Anthropic's `thinking` parameter for `messages`, from which another model's thinking was dropped.

    With a fixed budget, the API wants a tool turn to open with thinking. So it is off until the turn ends.
    """
    opening = None
    for message in map(parse_message, messages):
        if message.role == "assistant":
            opening = (opening or message) if message.requests else None
    if get(thinking, "type") == "enabled" and opening and not opening.signed:
        return {"type": "disabled"}
    return thinking


def _is_reasoning(part: Any) -> bool:
    return get(part, "type") in (*THINKING, "reasoning")


def _fingerprint(message: Message) -> str | None:
    parts = [part for part in (message, *blocks_of(get(message, "content"))) if _is_reasoning(part)]
    parts += [part for name in _REASONING_FIELDS for part in blocks_of(get(message, name))]
    if not parts:
        return None
    # Only the fields that a caller keeps when it stores a reply.
    fields = [get(parts[0], name) or "" for name in ("id", "signature", "data", "thinking", "text")]
    summary = [get(part, "text") for part in blocks_of(get(parts[0], "summary"))]
    return hashlib.blake2b(ascii([fields, summary]).encode(), digest_size=8).hexdigest()


def _without_reasoning(message: Json) -> Json:
    kept = {key: value for key, value in message.items() if key not in _REASONING_FIELDS}
    if isinstance(kept.get("provider_specific_fields"), dict):
        kept["provider_specific_fields"] = _without_reasoning(kept["provider_specific_fields"])
    if isinstance(kept.get("content"), list):
        kept["content"] = without_reasoning_blocks(kept["content"])
    return kept


def _without_id(item: Any) -> Any:
    """OpenAI refuses an item that has its id but not the reasoning item that came before it."""
    if get(item, "type") not in ("message", "text", "function_call", "custom_tool_call"):
        return item
    return {key: value for key, value in to_json(item).items() if key != "id"}
