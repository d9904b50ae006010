"""Reads Claude Code's hook payloads, and turns them into Anthropic messages."""

import json
import os
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, ValidationError

from guardrail.errors import InputError
from guardrail.trajectory.messages import CALLER_LIMIT, Json, blocks_of, get, text_of

TOOL_EVENTS = ("PostToolBatch", "PostToolUse", "PostToolUseFailure")
STOP_EVENTS = ("Stop", "SubagentStop")
TAIL = 500_000  # bytes at the end of the transcript in which to look for a reply
MAX_LINES = 100  # of replies among them
_FAILED = re.compile(r"Exit code [1-9]|<tool_use_error>")


class ToolUse(BaseModel):
    tool_name: str = ""
    tool_input: Any = None
    tool_use_id: str = ""
    tool_response: Any = None
    error: Any = None

    def as_block(self, call_id: str) -> Json:
        return {"type": "tool_use", "id": call_id, "name": self.tool_name, "input": self.tool_input or {}}


class Event(ToolUse):
    hook_event_name: str
    session_id: str
    agent_id: str | None = None
    transcript_path: str | None = None
    cwd: str | None = None
    prompt: str = ""
    tool_calls: list[ToolUse] = []
    last_assistant_message: str | None = None
    agent_transcript_path: str | None = None
    background_tasks: list[Any] | None = None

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
        if self.agent_id:
            return f"{self.session_id}.{self.agent_id}"
        return self.session_id

    @property
    def transcript(self) -> str | None:
        """The file with the replies of the agent or subagent. `transcript_path` is always the session's."""
        if not (self.agent_id and self.transcript_path):
            return self.transcript_path
        beside = f"{self.transcript_path.removesuffix('.jsonl')}/subagents/agent-{self.agent_id}.jsonl"
        return self.agent_transcript_path or beside


def messages_of(event: Event, seen: list[str]) -> list[Json]:
    """The messages of `event`, without the calls whose ids are in `seen`. Adds the new ids to `seen`."""
    if event.hook_event_name == "UserPromptSubmit":
        return [{"role": "user", "content": event.prompt}]
    if event.hook_event_name in STOP_EVENTS:
        # Older versions do not pass the answer on, and an empty one would read as a broken reply.
        answer = event.last_assistant_message
        if answer is None:
            return [{"role": "assistant", "content": "(final answer)"}]
        # The payload has only its text. Its other blocks and stop reason are in the transcript.
        for last in _read_replies(event.transcript)[-1:]:
            if not _call_ids(last) and text_of(last["content"]).split() == answer.split():
                if last["stop_reason"] == "max_tokens":  # which Claude Code sets
                    last["stop_reason"] = CALLER_LIMIT
                return [last]
        return [{"role": "assistant", "content": answer}]

    uses = event.tool_calls if event.hook_event_name == "PostToolBatch" else [event]
    if not (uses := [use for use in uses if use.tool_use_id not in seen]):
        return []
    ids = [use.tool_use_id or f"call_{len(seen) + at}" for at, use in enumerate(uses)]
    replies = (reply for reply in _read_replies(event.transcript) if _call_ids(reply)[:1] == ids[:1])
    reply: Json = next(replies, {"content": [], "usage": None})
    others = [block for block in reply["content"] if get(block, "type") != "tool_use"]
    seen += ids
    calls = [use.as_block(call_id) for call_id, use in zip(ids, uses, strict=True)]
    results = [
        {"type": "tool_result", "tool_use_id": call_id, **_result(use)}
        for call_id, use in zip(ids, uses, strict=True)
    ]
    return [
        {"role": "assistant", "content": [*others, *calls], "usage": reply["usage"]},
        {"role": "user", "content": results},
    ]


def latest_model(event: Event) -> str | None:
    """The model of the latest reply in the transcript of `event`. No payload names it."""
    names = [reply["model"] for reply in _read_replies(event.transcript)]
    return next((name for name in reversed(names) if name and name != "<synthetic>"), None)


def _result(use: ToolUse) -> Json:
    content = use.error
    if content is None:
        content = use.tool_response
    # PostToolBatch has what the model was shown, but PostToolUse has the tool's own record.
    if isinstance(content, dict) and "stdout" in content:
        content = "\n".join(str(content[key]) for key in ("stdout", "stderr") if content.get(key))
    elif get(content, "type") == "image" and (image := get(get(content, "file"), "base64")):
        content = [{"type": "image", "source": {"type": "base64", "data": image}}]
    elif not isinstance(content, list):
        content = text_of(get(get(content, "file"), "content") or content)
    return {"content": content, "is_error": use.error is not None or bool(_FAILED.match(text_of(content)))}


def _read_replies(transcript: str | None) -> list[Json]:
    """The latest replies in the transcript file, which has a line for each block and may lag behind."""
    replies: dict[str, Json] = {}
    with suppress(OSError), open(os.path.expanduser(transcript or ""), "rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL, 0))
        lines = [line for line in file if b'"assistant"' in line]
        for line in lines[-MAX_LINES:]:
            with suppress(ValueError, LookupError, TypeError):  # a line cut at either end, or of another kind
                message = json.loads(line)["message"]
                reply = replies.setdefault(message["id"], {"role": "assistant", "content": []})
                reply |= {name: message.get(name) for name in ("usage", "stop_reason", "model")}
                reply["content"] += blocks_of(message["content"])
    return list(replies.values())


def _call_ids(reply: Json) -> list[str]:
    return [get(block, "id") for block in reply["content"] if get(block, "type") == "tool_use"]
