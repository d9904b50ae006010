"""Gives a LangChain chat model's call to the model that the policy chose."""

from collections.abc import Sequence
from typing import Any

from guardrail.agent.parameters import OPTIONAL, without_thinking_edits
from guardrail.errors import InputError
from guardrail.sessions.models import ModelQuirks, is_refusal, split_name
from guardrail.sessions.overlay import ReasoningAuthors
from guardrail.trajectory.messages import Json, get
from guardrail.trajectory.reasoning import thinking_for, without_reasoning_blocks

from .. import needs
from .messages import REFUSED, LangChainMessages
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
        self._quirks = ModelQuirks()
        self._other_providers: dict[str, Any] = {}  # by name

    def prepare(self, model: Any, messages: list[Any], record: GraphRecord) -> tuple[Any, list[Any]]:
        """The chat model to call in place of `model`, and the `messages` for it, as `record` says."""
        if not self.names:
            return model, messages
        # All are made, so that one which cannot be is refused before the first request.
        models = {name: self._switch(model, name) for name in self.names}
        name = record.get("model")
        if name:
            model = models.get(name) or self._switch(model, name)
            model = _changed(model, self._quirks.changes(name, _parameters(model)))

        authors = ReasoningAuthors(record.get("conversation", {}).get("reasoning"))
        sent = [_for_model(message, model, authors.is_foreign(message, name)) for message in messages]
        if get(model, "thinking") and (name or sent != messages):
            changes = {"thinking": thinking_for(model.thinking, LangChainMessages().read(sent))}
            model = _changed(model, changes | without_thinking_edits(_parameters(model) | changes))
        return model, sent

    def after_error(self, model: Any, record: GraphRecord, error: Exception) -> AIMessage | None:
        """What to do when the model that `prepare` gave for `model` raised `error`.

        Returns None to ask again without a parameter. If the policy's model or a retry was refused, it
        returns a reply that says so to the guard's next node. Any other error is raised again.
        """
        name = record.get("model")
        if not ((name or record.get("retries")) and is_refusal(error)):
            raise error
        if name and self._quirks.learn(name, _parameters(self._switch(model, name)), error):
            return None
        return AIMessage("", additional_kwargs={REFUSED: str(error)})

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


def _parameters(model: Any) -> Json:
    fields = (*OPTIONAL, "max_tokens", "thinking", "context_management", "output_config")
    return {name: value for name in fields if (value := get(model, name)) is not None}


def _changed(model: Any, changes: Json) -> Any:
    known = {name: value for name, value in changes.items() if name in type(model).model_fields}
    if "max_completion_tokens" in changes:  # LangChain itself sends `max_tokens` under that name
        known.pop("max_tokens", None)
    return model.model_copy(update=known)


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
