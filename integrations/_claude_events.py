"""Claude Code's hook payloads, as steps in Anthropic's form."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from guardrail.errors import InputError
from guardrail.trajectory.dialects import get, text_of

STEPS, FINISHES = ("PostToolBatch", "PostToolUse", "PostToolUseFailure"), ("Stop", "SubagentStop")
TAIL = 500_000  # bytes of the transcript in which to look for a reply's words
_FAILED = re.compile(r"Exit code [1-9]|<tool_use_error>")
Json = dict[str, Any]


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
        """A subagent's run is its own."""
        return f"{self.session_id}.{self.agent_id}" if self.agent_id else self.session_id


def step_of(event: Event, seen: list[str]) -> list[Json]:
    """The event's messages, without the calls in `seen`, to which its own are added."""
    if event.hook_event_name in FINISHES:
        # Older versions do not pass the answer on, and an empty one would read as a broken reply.
        said = event.last_assistant_message
        return [{"role": "assistant", "content": "(final answer)" if said is None else said}]
    uses = event.tool_calls if event.hook_event_name == "PostToolBatch" else [event]
    if not (uses := [use for use in uses if use.tool_use_id not in seen]):
        return []
    ids = [use.tool_use_id or f"call_{len(seen) + at}" for at, use in enumerate(uses)]
    words, usage = _reply(event.transcript_path, ids[0])
    seen += ids
    calls = [
        {"type": "tool_use", "id": own, "name": use.tool_name, "input": use.tool_input or {}}
        for own, use in zip(ids, uses, strict=True)
    ]
    results = [
        {"type": "tool_result", "tool_use_id": own, **_result(use)}
        for own, use in zip(ids, uses, strict=True)
    ]
    return [
        {"role": "assistant", "content": [*words, *calls], "usage": usage},
        {"role": "user", "content": results},
    ]


def _result(use: ToolUse) -> Json:
    response = use.tool_response if use.error is None else use.error
    if isinstance(response, dict) and "stdout" in response:  # PostToolUse has the tool's own record
        response = "\n".join(str(response[key]) for key in ("stdout", "stderr") if response.get(key))
    text = text_of(get(get(response, "file"), "content") or response)
    return {"content": text, "is_error": use.error is not None or bool(_FAILED.match(text))}


def _reply(transcript: str | None, call_id: str) -> tuple[list[Json], Any]:
    """The words and usage of the reply that opens with a call. No payload has them, and the file may lag."""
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
