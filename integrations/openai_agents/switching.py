"""Finds the Agents SDK model for a name that the policy chose."""

import copy
from collections.abc import Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.sessions.models import litellm_name, require_api, split_name

from ..extras import needs

with needs("agents"):
    from agents import OpenAIChatCompletionsModel, OpenAIResponsesModel

_ROUTED = ("litellm/", "any-llm/")  # the SDK's own prefixes for other providers' models
_HOOKED = ("get_response", "stream_response", "_cleanup_on_run_end")


def require_reachable(names: Sequence[str], model: Any) -> None:
    """Refuse any of the models `names` that cannot take the place of the agent's `model`."""
    names = [name for name in names if not name.startswith(_ROUTED)]
    if _is_openai(model):
        require_api(names, "openai", "an OpenAI model of the Agents SDK (try 'litellm/PROVIDER/NAME')")
    elif names and not isinstance(getattr(model, "model", None), str):
        raise InputError(f"the policy asks for {names[0]!r}, but this {type(model).__name__} has no `model`")


def other_model(model: Any, name: str, provider: Any) -> Any:
    """A model like the agent's `model` that calls `name`. The config's `provider` makes a routed one."""
    if name.startswith(_ROUTED):
        return provider.get_model(name)
    other = copy.copy(model)
    for method in _HOOKED:  # they are bound to the original
        vars(other).pop(method, None)
    if _is_openai(model):
        other.model = split_name(name)[1]
        return other
    other.model, same_provider = litellm_name(name, model.model)
    if not same_provider:
        other.base_url = other.api_key = None
    return other


def _is_openai(model: Any) -> bool:
    return isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel)
