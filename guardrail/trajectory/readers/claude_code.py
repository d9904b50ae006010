"""Claude Code's transcripts, and what `claude -p --output-format stream-json` prints."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from guardrail.trajectory.messages import CHARACTERS_PER_TOKEN, Json, dig, parse_message
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, recorded, total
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
    logged = list(records)
    lines = [record for record in logged if record.get("type") in ("user", "assistant")]
    totals = [record for record in logged if record.get("type") == "result"]  # only in printed output
    session = first(reversed(lines), "sessionId") or first(lines, "session_id")
    run_id = session
    # A subagent's lines are no steps of the session, but its own file is a run of its own.
    if main := [line for line in lines if not (line.get("isSidechain") or line.get("parent_tool_use_id"))]:
        lines = main
    else:
        run_id = f"{session}/{first(lines, 'agentId') or path.stem}"
    lines = [line for line in lines if _is_own(line, session, path)]
    messages = _messages(lines)
    _read_slash_commands(messages)
    estimated = _estimate_output_tokens(messages)
    run = recorded(
        messages,
        run_id=run_id,
        agent="claude-code",
        model=first(lines, "message", "model"),
        started=first(lines, "timestamp"),
        tokens=total(dig(record, "usage", key) for record in totals for key in _TOKENS),
        cost=first(reversed(totals), "total_cost_usd"),
    )
    run.estimated = estimated and not totals
    yield run


def _is_own(line: Json, session: str | None, path: Path) -> bool:
    """False for a reply that no model wrote, and for the lines that a fork copied from its parent."""
    if line.get("forkedFrom") or dig(line, "message", "model") == "<synthetic>":
        return False
    owner = line.get("sessionId") or session
    return owner == session or not (path.parent / f"{owner}.jsonl").is_file()


def _estimate_output_tokens(messages: list[Json]) -> bool:
    """A reply with no stop reason was logged as it began, with a few tokens. Returns whether any was."""
    estimated = False
    for message in messages:
        counted = dig(message, "usage", "output_tokens")
        if counted is not None and "stop_reason" not in message:
            tokens = parse_message(message).size // CHARACTERS_PER_TOKEN
            if tokens > counted:
                message["usage"] = {**message["usage"], "output_tokens": tokens}
                estimated = True
    return estimated


def _read_slash_commands(messages: list[Json]) -> None:
    """A slash command is for the program, unless the model answers it, as it does a command of your own."""
    answered = False
    for message in reversed(messages):
        text = ""
        if isinstance(message["content"], str):
            text = message["content"]
        if message["role"] == "user" and _COMMAND.match(text):
            message["content"] = " ".join(_COMMAND_PART.findall(text)).strip()
            if not answered:
                message["role"] = "system"
            answered = False
        elif message["role"] != "system" or text.startswith("<local-command-std"):
            answered = message["role"] == "assistant"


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
        blocks = chat.blocks(message["content"])
        if line["type"] == "assistant":
            if not reply_id or message.get("id") != reply_id:
                reply = {"role": "assistant", "content": []}
                reply_id = message.get("id")
                messages.append(reply)
            reply["content"] += blocks
            reply |= {key: message[key] for key in ("usage", "stop_reason", "model") if message.get(key)}
        elif any(block["type"] == "tool_result" for block in blocks):
            if dig(messages, -1, "role") == "user" and isinstance(messages[-1]["content"], list):
                messages[-1]["content"] += blocks
            else:
                messages.append({"role": "user", "content": list(blocks)})
        elif line.get("isMeta") or line.get("isCompactSummary") or line.get("isSynthetic"):
            messages.append(chat.system(blocks))
        else:
            messages.append(chat.user(blocks))
    return messages
