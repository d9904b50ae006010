"""Codex's session files (`rollout-*.jsonl`), and what `codex exec --json` prints."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guardrail.trajectory.dialects import ParsedMessage, text_of, view
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import Json, dig, recorded, total
from guardrail.trajectory.recorded import RecordedRun

_CHANGES = {"add": "Add", "delete": "Delete"}


def is_session(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def is_event(record: Json) -> bool:
    return record.get("type") in ("thread.started", "item.started", "item.completed")


def read_session(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    messages: list[Json] = []
    latest: Json = {}  # the latest reply
    known: Json = {}
    for record in records:
        kind, payload = record.get("type"), record.get("payload")
        if kind == "session_meta" and "run_id" not in known:
            known |= {"run_id": dig(payload, "id"), "started": dig(payload, "timestamp")}
        elif kind == "turn_context":
            known.setdefault("model", dig(payload, "model"))
        elif kind == "response_item":
            _add_item(messages, view(payload))
            latest = messages[-1] if dig(messages, -1, "role") == "assistant" else latest
        elif tokens := dig(payload, "info", "total_token_usage", "total_tokens"):
            if tokens != known.get("tokens"):  # each count is written twice
                latest.setdefault("usage", dig(payload, "info", "last_token_usage"))
            known["tokens"] = tokens
    yield recorded(messages, agent="codex", **known)


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    """Replies are not marked, so each action is a step, with the words that came before it."""
    messages: list[Json] = []
    words: list[Json] = []
    thread, tokens = None, []
    for record in records:
        kind, item = record.get("type"), record.get("item") or {}
        if kind == "thread.started":
            thread = thread or record.get("thread_id")
        elif kind == "item.completed" and item["type"] in ("agent_message", "reasoning"):
            words.append(item)
        elif kind == "item.completed" and (action := _action(item)):
            name, arguments, output = action
            failed = item.get("status") in ("failed", "declined") and not item.get("exit_code")
            messages += _reply(words, [chat.call(item["id"], name, arguments)])
            messages.append(chat.result(item["id"], output, failed))
        elif kind == "turn.completed":
            messages += _reply(words, [])
            tokens += [dig(record, "usage", key) for key in ("input_tokens", "output_tokens")]
    yield recorded(messages, run_id=thread, agent="codex", tokens=total(tokens))


def _add_item(messages: list[Json], item: ParsedMessage) -> None:
    """A reply's items share no id: it is all that comes between two results."""
    if item.role == "tool":
        messages += [chat.result(*result) for result in item.results]
    elif item.role != "assistant":
        messages.append((chat.user if item.role == "user" else chat.system)(item.text))
    elif item.text or item.reasoning or item.requests:
        if dig(messages, -1, "role") != "assistant":
            messages.append(chat.reply(""))
        reply = messages[-1]
        reply["content"] = text_of([reply["content"], item.text])
        if item.reasoning:
            reply["reasoning_content"] = text_of([reply.get("reasoning_content", ""), item.reasoning])
        for request in item.requests:
            reply.setdefault("tool_calls", []).append(chat.call(*request))


def _reply(words: list[Json], calls: list[Json]) -> list[Json]:
    """The reply that takes up the words so far."""
    text, reasoning = (text_of([w for w in words if w["type"] == k]) for k in ("agent_message", "reasoning"))
    words.clear()
    return [chat.reply(text, calls, reasoning_content=reasoning)] if text or calls else []


def _action(item: Json) -> tuple[str, Any, Any] | None:
    """The tool, its arguments and its result, in the words of a session file."""
    if item["type"] == "command_execution":
        output = f"Process exited with code {item.get('exit_code')}\nOutput:\n{item['aggregated_output']}"
        return "exec_command", {"cmd": item["command"]}, output
    if item["type"] == "file_change":
        files = [f"*** {_CHANGES.get(c['kind'], 'Update')} File: {c['path']}" for c in item["changes"]]
        # The log leaves out the lines. Without the id, two edits of one file would look like a repeat.
        patch = "\n".join(("*** Begin Patch", *files, f"+{item['id']}", "*** End Patch"))
        return "apply_patch", patch, item.get("status")
    if item["type"] == "mcp_tool_call":
        return item["tool"], item.get("arguments"), dig(item, "result", "content") or item.get("error")
    if item["type"] == "web_search":
        return "web_search", {"query": item.get("query")}, ""
    return None
