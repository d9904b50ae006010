"""What a request needs when the policy gives it to another model than the host's."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.reasoning import fingerprint, without_reasoning

_FAMILIES = {"openai": re.compile(r"gpt-|chatgpt-|codex-|o\d"), "anthropic": re.compile(r"claude-")}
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
            if key := fingerprint(message):
                self.models.setdefault(key, model)

    def is_foreign(self, message: Message, model: str | None) -> bool:
        """Whether `message` holds reasoning that `model` did not write."""
        key = fingerprint(message) if model or self.models else None
        return key is not None and self.models.get(key) != model

    def for_model(self, messages: Sequence[Message], model: str | None) -> list[Message]:
        """`messages` without the reasoning that `model` did not write."""
        if not (model or self.models):
            return list(messages)
        return without_reasoning(messages, lambda message: self.is_foreign(message, model))
