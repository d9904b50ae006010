"""A run config for the OpenAI Agents SDK.

The config's input filter sees each request, but a final answer is followed by none. So the model is hooked
too: it tells the guard of each reply, and asks again when an answer is sent back.
"""

import inspect
from dataclasses import replace
from typing import Any, Unpack

from guardrail.guard import Guard
from guardrail.sessions.table import ConversationIndex, OverlayOptions

from ..extras import needs
from .model import GuardedTurn, current_turn, hook

with needs("agents"):
    from agents import Model, ModelProvider, RunConfig
    from agents.run_config import CallModelData, ModelInputData


def guarded_config(
    guard: Guard, config: RunConfig | None = None, **options: Unpack[OverlayOptions]
) -> RunConfig:
    """Return a run config under which every run is guarded.

    Args:
        guard: The guard to apply.
        config: Your own config, which is copied.
        options: See `OverlayOptions`. Those that are functions are given the `context` of `Runner.run`.
    """
    config = config or RunConfig()
    index = ConversationIndex(guard, "the OpenAI Agents SDK", options, cannot=["drop_block"])
    own_filter = config.call_model_input_filter

    async def before_model(data: CallModelData[Any]) -> ModelInputData:
        given = own_filter(data) if own_filter else data.model_data
        if isinstance(model := config.model or data.agent.model, Model):
            hook(model)
        current_turn.set(GuardedTurn(index, data.agent, data.context, config.model_provider))
        return await given if inspect.isawaitable(given) else given

    return replace(
        config, call_model_input_filter=before_model, model_provider=HookedProvider(config.model_provider)
    )


class HookedProvider(ModelProvider):
    def __init__(self, provider: ModelProvider):
        self.provider = provider

    def get_model(self, model_name: str | None) -> Model:
        return hook(self.provider.get_model(model_name))

    async def aclose(self) -> None:
        await self.provider.aclose()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "provider"), name)
