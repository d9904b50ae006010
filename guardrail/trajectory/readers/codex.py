"""Codex's session files (`rollout-*.jsonl`), and what `codex exec --json` prints."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.trajectory.content import dig, text_of
from guardrail.trajectory.dialects import ParsedMessage, parse_message, usage_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import DAMAGED, Json, first, recorded, total
from guardrail.trajectory.readers.records import records_in
from guardrail.trajectory.recorded import RecordedRun

_CHANGES = {"add": "Add", "delete": "Delete"}
_SCRIPT_TOOLS = ("exec", "wait")  # one starts a script that calls the real tools, and one waits for it

Action = tuple[str, Any, Any, bool]  # a tool, its arguments, its result, and whether it was refused


def is_session(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def is_event(record: Json) -> bool:
    return record.get("type") in ("thread.started", "item.started", "item.completed")


def read_session(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    lines = list(records)
    meta: Json = next((line["payload"] for line in lines if line.get("type") == "session_meta"), {})
    messages: list[Json] = []
    latest: Json = {}  # the latest reply
    actions: list[Action] = []  # what the running script has done
    models: list[str | None] = []  # of each turn
    tokens = 0
    copied = _copied_tokens(lines, meta, path)
    for line in lines:
        kind = line.get("type")
        payload = line.get("payload")
        if line is DAMAGED and latest.get("tool_calls") and messages[-1] is latest:
            messages.append(chat.system(""))  # it may have been the result, which ends a reply
        elif kind == "turn_context":
            models.append(dig(payload, "model"))
        elif kind == "response_item":
            item = parse_message(payload)
            if not (actions and _replace_script(messages, latest, item, actions)):
                _add_item(messages, item)
            actions = []
            latest = messages[-1] if dig(messages, -1, "role") == "assistant" else latest
        elif dig(payload, "type") == "item_completed":
            actions += _script_actions(line["payload"]["item"])
        elif count := _total_tokens(line):
            if count != tokens and count > copied:  # each count is written twice
                latest.setdefault("usage", dig(payload, "info", "last_token_usage"))
                if len(set(models)) > 1:
                    latest.setdefault("model", models[-1])
            tokens = count
    known = {"run_id": meta.get("id"), "started": meta.get("timestamp"), "model": first(models)}
    yield recorded(messages, agent="codex", tokens=max(tokens - copied, 0), **known)


def _total_tokens(line: Json) -> Any:
    return dig(line, "payload", "info", "total_token_usage", "total_tokens")


def _copied_tokens(lines: list[Json], meta: Json, path: Path) -> int:
    """A fork's running total starts from its parent's. Older versions also copy the parent's lines."""
    parent = meta.get("forked_from_id") or dig(meta, "source", "subagent", "thread_spawn", "parent_thread_id")
    counts = [line["payload"]["info"] for line in lines if parent and _total_tokens(line)]
    if not counts:
        return 0
    own = usage_of(counts[0].get("last_token_usage"))
    copied = counts[0]["total_token_usage"]["total_tokens"] - own.input - own.output if own else 0
    if "history_base" not in meta:
        for ours, theirs in zip(_totals(lines), _totals(_session_lines(parent, path)), strict=False):
            if ours != theirs:
                break
            copied = ours[0]
    return max(int(copied), 0)


def _totals(lines: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each new running total, with the user's latest message."""
    said = None
    latest = None
    for line in lines:
        if dig(line, "payload", "role") == "user":
            said = dig(line, "payload", "content")
        elif (count := _total_tokens(line)) and count != latest:
            latest = count
            yield count, said


def _session_lines(session: str, near: Path) -> Iterator[Any]:
    """The lines of another session, if its file is among Codex's sessions, or else beside this one."""
    near = near.resolve()
    home = next((up.parent for up in near.parents if up.name in ("sessions", "archived_sessions")), None)
    files = [*home.glob("*sessions/**/*.jsonl*")] if home else [*near.parent.glob("*.jsonl*")]
    for file in sorted(files, key=lambda file: (session not in file.name, file)):
        values = (record.value for record in records_in(file))
        try:
            if dig(start := next(values, None), "payload", "id") == session:
                yield from chain([start], values)
                return
        except InputError:  # that file is reported when it is read for itself
            continue


def _replace_script(messages: list[Json], reply: Json, item: ParsedMessage, actions: list[Action]) -> bool:
    """If `item` is a script's output, put the calls that the script made in place of the script."""
    calls = reply.get("tool_calls", [])
    answered = [result.id for result in item.results]
    for at, script in enumerate(calls):
        if script["id"] in answered and script["function"]["name"] in _SCRIPT_TOOLS:
            made = []
            for number, (name, arguments, output, refused) in enumerate(actions):
                made.append(chat.call(f"{script['id']}_{number}", name, arguments))
                messages.append(chat.result(made[-1]["id"], output, refused))
            calls[at : at + 1] = made
            return True
    return False


def _script_actions(item: Json) -> list[Action]:
    refused = item.get("status") in ("failed", "declined") and not item.get("exit_code")
    if item["type"] == "CommandExecution":
        words = item["command"]
        if isinstance(words, list):
            is_shell_script = len(words) > 2 and words[-2] in ("-c", "-lc", "-Command")
            words = words[-1] if is_shell_script else shlex.join(words)
        output = item.get("aggregated_output") or [item.get("stdout"), item.get("stderr")]
        return [("exec_command", {"cmd": words}, chat.command_output(item.get("exit_code"), output), refused)]
    if item["type"] == "FileChange":
        patch = "\n".join(["*** Begin Patch", *map(_file_patch, item["changes"].items()), "*** End Patch"])
        return [("apply_patch", patch, [item.get("stdout"), item.get("stderr")], refused)]
    if item["type"] == "McpToolCall":
        result = dig(item, "result", "content") or item.get("error")
        return [(f"mcp__{item['server']}__{item['tool']}", item.get("arguments"), result, refused)]
    return []


def _file_patch(change: tuple[str, Json]) -> str:
    path, how = change
    added = [f"+{line}" for line in how.get("content", "").splitlines()] if how["type"] == "add" else []
    lines = how.get("unified_diff", "").splitlines() or added
    return "\n".join([f"*** {_CHANGES.get(how['type'], 'Update')} File: {path}", *lines])


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    """Replies are not marked, so each action is a step, with the words that came before it."""
    messages: list[Json] = []
    words: list[Json] = []
    thread = None
    tokens = []
    for record in records:
        kind = record.get("type")
        item = record.get("item") or {}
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
        messages.append(chat.prompt(item.role, item.text))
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
        output = chat.command_output(item.get("exit_code"), item["aggregated_output"])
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
