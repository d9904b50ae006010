"""Reads Claude Code's hook payloads, and turns them into Anthropic messages."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from guardrail.errors import InputError
from guardrail.trajectory.dialects import get, text_of
from guardrail.trajectory.wire import Json

TOOL_EVENTS = ("PostToolBatch", "PostToolUse", "PostToolUseFailure")
STOP_EVENTS = ("Stop", "SubagentStop")
TAIL = 500_000  # bytes at the end of the transcript in which to look for a reply
_FAILED = re.compile(r"Exit code [1-9]|<tool_use_error>")


class ToolUse(BaseModel):
    tool_name: str = ""
    tool_input: Any = None
    tool_use_id: str = ""
    tool_response: Any = None
    error: Any = None


class Event(ToolUse):
    hook_event_name: str
    session_id: str
    agent_id: str | None = None
    transcript_path: str | None = None
    cwd: str | None = None
    prompt: str = ""
    tool_calls: list[ToolUse] = []
    last_assistant_message: str | None = None

    @classmethod
    def read(cls, payload: bytes) -> "Event":
        """Parse the `payload` that a hook gets on standard input."""
        try:
            return cls.model_validate(json.loads(payload))
        except ValidationError as error:
            first = error.errors()[0]
            cause = f"{'.'.join(map(str, first['loc'])) or 'it'}: {first['msg']}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        raise InputError(f"standard input is not a Claude Code hook's payload ({cause})")

    @property
    def session(self) -> str:
        """The session's id, extended for a subagent so that it gets its own run."""
        return f"{self.session_id}.{self.agent_id}" if self.agent_id else self.session_id


def messages_of(event: Event, seen: list[str]) -> list[Json]:
    """The messages of `event`, without the calls whose ids are in `seen`. Adds the new ids to `seen`."""
    if event.hook_event_name in STOP_EVENTS:
        # Older versions do not pass the answer on, and an empty one would read as a broken reply.
        answer = event.last_assistant_message
        return [{"role": "assistant", "content": "(final answer)" if answer is None else answer}]
    uses = event.tool_calls if event.hook_event_name == "PostToolBatch" else [event]
    if not (uses := [use for use in uses if use.tool_use_id not in seen]):
        return []
    ids = [use.tool_use_id or f"call_{len(seen) + at}" for at, use in enumerate(uses)]
    text, usage = _read_reply(event.transcript_path, ids[0])
    seen += ids
    calls = [
        {"type": "tool_use", "id": call_id, "name": use.tool_name, "input": use.tool_input or {}}
        for call_id, use in zip(ids, uses, strict=True)
    ]
    results = [
        {"type": "tool_result", "tool_use_id": call_id, **_result(use)}
        for call_id, use in zip(ids, uses, strict=True)
    ]
    return [
        {"role": "assistant", "content": [*text, *calls], "usage": usage},
        {"role": "user", "content": results},
    ]


def _result(use: ToolUse) -> Json:
    response = use.tool_response if use.error is None else use.error
    if isinstance(response, dict) and "stdout" in response:  # PostToolUse has the tool's own record
        response = "\n".join(str(response[key]) for key in ("stdout", "stderr") if response.get(key))
    text = text_of(get(get(response, "file"), "content") or response)
    return {"content": text, "is_error": use.error is not None or bool(_FAILED.match(text))}


def _read_reply(transcript: str | None, call_id: str) -> tuple[list[Json], Any]:
    """The text and usage of the reply whose first call is `call_id`, if the transcript file has it yet."""
    replies: dict[str, Json] = {}
    with suppress(OSError), open(os.path.expanduser(transcript or ""), "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL, 0))
        for line in file:
            with suppress(ValueError, LookupError, TypeError):  # a line cut at either end, or of another kind
                message = json.loads(line)["message"]
                reply = replies.setdefault(message["id"], {"content": [], "usage": message.get("usage")})
                reply["content"] += message["content"]
    for reply in replies.values():
        blocks = reply["content"]
        if [get(block, "id") for block in blocks if get(block, "type") == "tool_use"][:1] == [call_id]:
            return [block for block in blocks if get(block, "type") in ("text", "thinking")], reply["usage"]
    return [], None
