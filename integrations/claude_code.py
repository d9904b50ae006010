"""Hooks for the Claude Agent SDK."""

from typing import Any, Unpack

from guardrail.guard import Guard
from guardrail.hook.answer import Hook
from guardrail.hook.events import STOP_EVENTS, Event
from guardrail.sessions.session import HostOptions
from guardrail.util.threads import in_thread

from . import needs


def sdk_hooks(guard: Guard, **options: Unpack[HostOptions]) -> Any:
    """The `hooks` for the Claude Agent SDK's `ClaudeAgentOptions`. They run in your own process.

    Args:
        guard: The guard to apply.
        options: See `HostOptions`. Those that are functions are given the hook's `Event`.
    """
    with needs("claude-agent-sdk"):
        from claude_agent_sdk import HookMatcher

    guarded = Hook(guard, options)

    async def hook(payload: Any, tool_use_id: str | None, context: Any) -> Any:
        return await in_thread(guarded.answer, Event.model_validate(payload))

    # A check, or a person who is asked, may take longer than the default minute.
    names = ("UserPromptSubmit", "PreToolUse", "PostToolBatch", *STOP_EVENTS)
    return {name: [HookMatcher(hooks=[hook], timeout=3600)] for name in names}
