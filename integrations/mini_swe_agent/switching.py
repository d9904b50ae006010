"""Gives a call of mini-swe-agent's model to the model that the policy chose."""

from collections.abc import Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.sessions.models import ReasoningAuthors, litellm_name, split_name
from guardrail.trajectory.content import get
from guardrail.trajectory.reasoning import lacks_opening_thinking
from guardrail.trajectory.wire import Json

from .messages import parts_of

_THINKING_ARGUMENTS = ("thinking", "reasoning_effort")
_OF_ONE_PROVIDER = ("api_base", "base_url", "api_key", "api_version", "extra_headers", "custom_llm_provider")


def require_reachable(names: Sequence[str], config: Any) -> None:
    """Refuse the models `names` if the agent's model, whose config is `config`, has no name to change."""
    if names and not hasattr(config, "model_name"):
        raise InputError(f"the policy asks for {names[0]!r}, but the agent's model has no `model_name`")


def for_model(messages: list[Json], name: str | None, authors: ReasoningAuthors) -> list[Json]:
    """The agent's `messages` without the reasoning that, by `authors`, the model `name` did not write."""
    kept = []
    for message in messages:
        if message.get("object") == "response":
            kept.append({**message, "output": authors.for_model(message["output"], name)})
        else:
            kept += authors.for_model([message], name)
    return kept


def switched_config(config: Any, name: str | None, messages: list[Json], dropped_reasoning: bool) -> Any:
    """The model's `config`, changed to send `messages` to the model `name`, or with None to its own.

    `dropped_reasoning` says that another model's reasoning was taken out of them.
    """
    changes, arguments = {}, dict(getattr(config, "model_kwargs", {}))
    if name and hasattr(config, "litellm_model_registry"):
        changes["model_name"], same_provider = litellm_name(name, config.model_name)
        arguments["drop_params"] = True  # LiteLLM leaves out what the model does not take
        if not same_provider:
            for key in (*_OF_ONE_PROVIDER, "allowed_openai_params"):
                arguments.pop(key, None)
    elif name:
        changes["model_name"] = split_name(name)[1]
    if dropped_reasoning and _has_thinking_budget(changes.get("model_name", config.model_name), arguments):
        parts = [part for message in messages for part in parts_of(message)]
        if lacks_opening_thinking(parts):
            arguments = {key: value for key, value in arguments.items() if key not in _THINKING_ARGUMENTS}
    return config.model_copy(update={**changes, "model_kwargs": arguments})


def _has_thinking_budget(name: str, arguments: Json) -> bool:
    """LiteLLM turns any request for thinking into a fixed budget, unless the model thinks adaptively."""
    import litellm  # slow to import, and not every model class uses it

    bare = name.rpartition("/")[2]
    adaptive = litellm.model_cost.get(bare, {}).get("supports_adaptive_thinking")
    is_anthropic = name.startswith("anthropic/") or "claude" in bare
    return get(arguments.get("thinking"), "type") == "enabled" or (is_anthropic and not adaptive)
