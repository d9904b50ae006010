"""Claude Code's transcripts, and what `claude -p --output-format stream-json` prints."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from guardrail.trajectory.content import dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import Json, first, recorded, total
from guardrail.trajectory.recorded import RecordedRun

_TOKENS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
_COMMAND = re.compile(r"\s*<command-(?:name|message)>")
_COMMAND_PART = re.compile(r"<command-(?:name|args)>([^<]*+(?:<(?!/command-)[^<]*+)*+)")


def is_line(record: Json) -> bool:
    in_session = "sessionId" in record or "session_id" in record
    return (
        in_session and record.get("type") in ("user", "assistant") and isinstance(record.get("message"), dict)
    )


def read(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    lines: list[Json] = []
    totals: list[Json] = []
    for record in records:
        if record.get("type") in ("user", "assistant"):
            lines.append(record)
        elif record.get("type") == "result":
            totals.append(record)
    # A subagent's lines are no steps of the session, but its own file is a run of its own.
    main = [line for line in lines if not line.get("isSidechain") and not line.get("parent_tool_use_id")]
    session = first(reversed(lines), "sessionId") or first(lines, "session_id")
    lines = [line for line in main or lines if dig(line, "message", "model") != "<synthetic>"]
    yield recorded(
        _with_commands(_messages([_without_copied_usage(line, session, path) for line in lines])),
        run_id=session if main else f"{session}/{first(lines, 'agentId') or path.stem}",
        agent="claude-code",
        model=first(lines, "message", "model"),
        started=first(lines, "timestamp"),
        tokens=total(dig(record, "usage", key) for record in totals for key in _TOKENS),
        cost=first(reversed(totals), "total_cost_usd"),
    )


def _without_copied_usage(line: Json, session: str | None, path: Path) -> Json:
    """A fork opens with copies of its parent's lines, which the parent paid for."""
    owner = line.get("sessionId") or session
    if line.get("forkedFrom") or (owner != session and (path.parent / f"{owner}.jsonl").is_file()):
        return {**line, "message": {**line["message"], "usage": None}}
    return line


def _with_commands(messages: list[Json]) -> list[Json]:
    """A slash command is for the program, unless the model answers it, as it does a command of your own."""
    answered = False
    for message in reversed(messages):
        text = message["content"] if isinstance(message["content"], str) else ""
        if message["role"] == "user" and _COMMAND.match(text):
            typed = " ".join(_COMMAND_PART.findall(text)).strip()
            message |= {"role": "user" if answered else "system", "content": typed}
            answered = False
        elif message["role"] != "system" or text.startswith("<local-command-std"):
            answered = message["role"] == "assistant"
    return messages


def _messages(lines: list[Json]) -> list[Json]:
    """Each block of a reply has its own line, and a result may be written before the reply's next call."""
    messages: list[Json] = []
    reply: Json = {}
    reply_id = None
    seen = set()
    for line in lines:
        if line.get("uuid") and line["uuid"] in seen:  # a resumed session writes lines again
            continue
        seen.add(line.get("uuid"))
        message = line["message"]
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if line["type"] == "assistant":
            if not reply_id or message.get("id") != reply_id:
                reply = {"role": "assistant", "content": []}
                reply_id = message.get("id")
                messages.append(reply)
            reply["content"] += blocks
            reply |= {key: message[key] for key in ("usage", "stop_reason", "model") if message.get(key)}
        elif any(block["type"] == "tool_result" for block in blocks):
            if messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], list):
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": "user", "content": list(blocks)})
        elif line.get("isMeta") or line.get("isCompactSummary") or line.get("isSynthetic"):
            messages.append(chat.system(blocks))
        else:
            messages.append(chat.user(text_of(blocks)))
    return messages
