"""Gives a LangChain chat model's call to the model that the policy chose."""

from collections.abc import Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.sessions.models import ReasoningAuthors, split_name
from guardrail.trajectory.content import get
from guardrail.trajectory.reasoning import thinking_for, without_reasoning_blocks

from ..extras import needs
from .messages import LangChainMessages
from .steps import GraphRecord

with needs("langgraph"):
    from langchain.chat_models import init_chat_model
    from langchain_core.messages import AIMessage

_NAME_FIELDS = ("model_name", "model", "model_id")


def name_of(model: Any) -> str | None:
    """The name of the LangChain chat `model`, if it has one."""
    return next((name for field in _NAME_FIELDS if isinstance(name := get(model, field), str)), None)


class ModelSwitcher:
    """Makes the chat models for a policy that may choose any of `names`."""

    def __init__(self, names: Sequence[str]):
        self.names = names
        self._other_providers: dict[str, Any] = {}  # by name

    def prepare(self, model: Any, messages: list[Any], record: GraphRecord) -> tuple[Any, list[Any]]:
        """The chat model to call in place of `model`, and the `messages` for it, as `record` says."""
        if not self.names:
            return model, messages
        # All are made, so that one which cannot be is refused before the first request.
        models = {name: self._switch(model, name) for name in self.names}
        name = record.get("model")
        model = (models.get(name) or self._switch(model, name)) if name else model
        authors = ReasoningAuthors(record.get("conversation", {}).get("reasoning"))
        sent = [_for_model(message, model, authors.is_foreign(message, name)) for message in messages]
        if get(model, "thinking") and sent != messages:
            thinking = thinking_for(model.thinking, LangChainMessages().read(sent))
            model = model.model_copy(update={"thinking": thinking})
        return model, sent

    def _switch(self, model: Any, name: str) -> Any:
        api, bare = split_name(name)
        provider = _provider_of(model)
        # A cloud's or a gateway's class may serve a family that is named without a prefix.
        if api in (None, provider) or (bare == name and provider not in ("openai", "anthropic")):
            field = next((field for field in _NAME_FIELDS if field in type(model).model_fields), None)
            if field is None or get(model, "deployment_name"):
                kind = type(model).__name__
                raise InputError(f"the policy asks for {name!r}, but this {kind} is tied to one model")
            return model.model_copy(update={field: bare})
        if name not in self._other_providers:
            try:
                self._other_providers[name] = init_chat_model(f"{api}:{bare}")
            except Exception as error:  # its package or its key is missing
                raise InputError(
                    f"the policy asks for {name!r}, which LangChain cannot load: {error}"
                ) from error
        return self._other_providers[name]


def _provider_of(model: Any) -> str:
    packages = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return next(name for name in packages if name.startswith("langchain_")).removeprefix("langchain_")


def _for_model(message: Any, model: Any, has_foreign_reasoning: bool) -> Any:
    if not isinstance(message, AIMessage) or isinstance(message.content, str):
        return message
    providers = {message.response_metadata.get("model_provider"), _provider_of(model)}
    if providers == {"openai", "anthropic"}:  # neither reads the other's blocks
        calls = {"tool_calls": message.tool_calls, "invalid_tool_calls": message.invalid_tool_calls}
        return AIMessage(str(message.text), id=message.id, **calls)
    if has_foreign_reasoning:
        return message.model_copy(update={"content": without_reasoning_blocks(message.content)})
    return message
