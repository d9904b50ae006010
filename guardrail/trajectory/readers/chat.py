"""Build OpenAI Chat messages, for logs that hold events in place of messages."""

import json
from typing import Any

from guardrail.trajectory.messages import Json, dig, read_content, text_of
from guardrail.trajectory.readers.fields import number

# What coding agents write in the user's role, though no person said it.
_INJECTED = (
    "# AGENTS.md instructions",
    "<environment_context>",
    "<user_instructions>",
    "<turn_aborted>",
    "<local-command-",
    "<task-notification>",
    "<session_context>",
    # A shell command that a person ran beside the conversation.
    *("<bash-input>", "<bash-stdout>", "<bash-stderr>", "<user_shell_command>"),
)


def blocks(content: Any) -> Any:
    """`content` as a list of blocks, which it may be already."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content


def system(content: Any) -> Json:
    return {"role": "system", "content": text_of(content)}


def user(content: Any) -> Json:
    text = text_of(content)
    if text.startswith(_INJECTED):
        return system(text)
    return {"role": "user", "content": text}


def prompt(role: Any, content: Any) -> Json:
    """A message that is no reply or result. Every role but the user's counts as the system's."""
    if role == "user":
        return user(content)
    return system(content)


def reply(content: Any, calls: list[Json] | None = None, **more: Any) -> Json:
    """`more` may hold `reasoning_content`, `usage` and `finish_reason`."""
    known = {key: value for key, value in {"tool_calls": calls, **more}.items() if value}
    return {"role": "assistant", "content": text_of(content), **known}


def reply_from(response: Json) -> Json:
    """The reply in a Chat Completions response, with the response's usage."""
    message = dig(response, "choices", 0, "message") or {}
    return reply(
        message.get("content"),
        message.get("tool_calls"),
        reasoning_content=message.get("reasoning_content") or message.get("reasoning"),
        usage=response.get("usage"),
        finish_reason=dig(response, "choices", 0, "finish_reason"),
    )


def call(call_id: Any, name: Any, arguments: Any) -> Json:
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments or {}, ensure_ascii=False)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id: Any, content: Any, failed: Any = False) -> Json:
    message: Json = {"role": "tool", "tool_call_id": call_id, "content": read_content(content).text}
    if failed:
        message["is_error"] = True
    return message


def command_output(exit_code: Any, output: Any) -> str:
    return f"Process exited with code {exit_code}\nOutput:\n{text_of(output)}"


def usage(read: Any, written: Any, cached: Any = None, cache_write: Any = None) -> Json | None:
    """A reply's usage in OpenAI's form. `read` includes `cached` and `cache_write`."""
    if not (number(read) or number(written)):
        return None
    details = {"cached_tokens": _count(cached), "cache_write_tokens": _count(cache_write)}
    return {
        "prompt_tokens": _count(read),
        "completion_tokens": _count(written),
        "prompt_tokens_details": details,
    }


def _count(value: Any) -> int:
    return int(number(value) or 0)
