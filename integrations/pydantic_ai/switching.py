"""Gives a pydantic-ai request to the model that the policy chose."""

from dataclasses import replace
from typing import Any

from guardrail.errors import InputError
from guardrail.sessions.models import split_name
from guardrail.trajectory.wire import Json

from ..extras import needs

with needs("pydantic-ai"):
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.messages import ModelResponse, ThinkingPart
    from pydantic_ai.models import infer_model
    from pydantic_ai.providers import infer_provider_class


def other_model(model: Any, name: str) -> Any:
    """The model `name`. If its provider is that of the agent's `model`, it has the same client."""
    api, bare = split_name(name)
    prefix, _, rest = name.partition(":")
    if api is None and rest and _is_provider(prefix):
        api, bare = prefix, rest
    # A cloud's or a gateway's client may serve a family that is named without a prefix.
    same = api in (None, model.system) or (bare == name and model.system not in ("openai", "anthropic"))
    try:
        if same:
            return type(model)(bare, provider=model.provider, settings=model.settings)
        return infer_model(f"{api}:{bare}")
    except (UserError, ImportError, TypeError) as error:  # no key, no package, or a model with no provider
        raise InputError(f"the policy asks for {name!r}, which pydantic-ai cannot load: {error}") from error


def reasoning_of(message: Any) -> Json:
    """The signed or encrypted reasoning in `message`, in a form that `ReasoningAuthors` reads."""
    parts = message.parts if isinstance(message, ModelResponse) else ()
    thoughts = [part for part in parts if isinstance(part, ThinkingPart)]
    bound = [part for part in thoughts if part.signature or (part.id or "").startswith("rs_")]  # or stored
    return {"content": [{"type": "thinking", "id": part.id, "signature": part.signature} for part in bound]}


def without_thinking(response: Any) -> Any:
    """`response` without its thinking, and without the ids that tie OpenAI's other items to it."""
    parts = [part for part in response.parts if not isinstance(part, ThinkingPart)]
    tied = ("text", "tool-call")
    return replace(response, parts=[replace(p, id=None) if p.part_kind in tied else p for p in parts])


def _is_provider(name: str) -> bool:
    try:
        infer_provider_class(name)
    except ValueError:
        return False
    except ImportError:
        pass
    return True
