"""Codex's session files (`rollout-*.jsonl`), and what `codex exec --json` prints."""

import shlex
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.trajectory.messages import Json, ParsedMessage, dig, parse_message, text_of, usage_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import DAMAGED, first, recorded, total
from guardrail.trajectory.recorded import RecordedRun

_CHANGES = {"add": "Add", "delete": "Delete"}
_SCRIPT_TOOLS = ("exec", "wait")  # one starts a script that calls the real tools, and one waits for it
_PAUSE = timedelta(seconds=1)  # longer than it takes to copy a line


class _Action(NamedTuple):
    tool: str
    arguments: Any
    output: Any
    refused: bool


def is_session(record: Json) -> bool:
    return record.get("type") in ("session_meta", "response_item") and "payload" in record


def is_event(record: Json) -> bool:
    return record.get("type") in ("thread.started", "item.started", "item.completed")


def read_session(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    lines = list(records)
    # A fork may repeat its parent's record after its own.
    sessions = [line["payload"] for line in lines if line.get("type") == "session_meta"]
    meta: Json = next(iter(sessions), {})
    is_fork = (
        meta.get("forked_from_id")
        or meta.get("subagent_history_start_ordinal")
        or any(session.get("id") != meta.get("id") for session in sessions)
    )
    if is_fork and not meta.get("history_base"):  # with a base, it only refers to its parent's file
        lines = _after_copied_lines(lines, meta["id"])

    messages: list[Json] = []
    reply: Json = {}  # the latest
    actions: list[_Action] = []  # what the running script has done
    models: list[str | None] = []  # of each turn
    tokens = 0  # the running total
    inherited = 0  # a fork's total starts from its parent's
    for line in lines:
        kind = line.get("type")
        payload: Any = line.get("payload")
        count = dig(payload, "info", "total_token_usage", "total_tokens")
        if line is DAMAGED and reply.get("tool_calls") and messages[-1] is reply:
            messages.append(chat.system(""))  # it may have been the result, which ends a reply
        elif kind == "turn_context":
            models.append(dig(payload, "model"))
        elif kind == "response_item":
            item = parse_message(payload)
            if not (actions and _replace_script(messages, reply, item, actions)):
                _add_item(messages, item)
            actions = []
            if dig(messages, -1, "role") == "assistant":
                reply = messages[-1]
        elif dig(payload, "type") == "item_completed" and (action := _script_action(payload["item"])):
            actions.append(action)
        elif count and count != tokens and reply:  # each count is written again before the next reply
            used = reply.setdefault("usage", payload["info"].get("last_token_usage"))
            if is_fork and not tokens and (own := usage_of(used)):
                inherited = count - own.input - own.output
            if len(set(models)) > 1:
                reply.setdefault("model", models[-1])
            tokens = count
    yield recorded(
        messages,
        run_id=meta.get("id"),
        agent="codex",
        model=first(models),
        started=meta.get("timestamp"),
        tokens=tokens - inherited,
    )


def _after_copied_lines(lines: list[Json], session: str) -> list[Json]:
    """A fork's own lines. Those that it copied from its parent belong to the parent's run.

    Copies are stamped with the time of the fork, but a turn's id tells when that turn really began.
    """
    forked = _time_in(session)
    for at, line in enumerate(lines):
        if forked and _time_in(dig(line, "payload", "turn_id")) >= forked:
            return lines[at:]
    # Early versions have no such ids. They write all the copies at once, and then wait for the user.
    times = [(at, datetime.fromisoformat(line["timestamp"])) for at, line in enumerate(lines) if line]
    return next((lines[at:] for (_, before), (at, time) in pairwise(times) if time - before > _PAUSE), [])


def _time_in(uuid: str | None) -> int:
    """The Unix milliseconds with which a version 7 UUID begins. 0 for any other id."""
    if not uuid or uuid[13:15] != "-7":
        return 0
    return int(uuid[:13].replace("-", ""), 16)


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


def _replace_script(messages: list[Json], reply: Json, item: ParsedMessage, actions: list[_Action]) -> bool:
    """If `item` is a script's output, put the calls that the script made in place of the script."""
    calls = reply.get("tool_calls", [])
    answered = [result.id for result in item.results]
    for at, script in enumerate(calls):
        if script["id"] in answered and script["function"]["name"] in _SCRIPT_TOOLS:
            made = []
            for number, action in enumerate(actions):
                call_id = f"{script['id']}_{number}"
                made.append(chat.call(call_id, action.tool, action.arguments))
                messages.append(chat.result(call_id, action.output, action.refused))
            calls[at : at + 1] = made
            return True
    return False


def _script_action(item: Json) -> _Action | None:
    streams = [item.get("stdout"), item.get("stderr")]
    if item["type"] == "CommandExecution":
        command = item["command"]
        if isinstance(command, list):
            is_shell_script = len(command) > 2 and command[-2] in ("-c", "-lc", "-Command")
            command = command[-1] if is_shell_script else shlex.join(command)
        output = chat.command_output(item.get("exit_code"), item.get("aggregated_output") or streams)
        return _Action("exec_command", {"cmd": command}, output, _is_refused(item))
    if item["type"] == "FileChange":
        patch = ["*** Begin Patch"]
        for path, change in item["changes"].items():
            patch.append(f"*** {_CHANGES.get(change['type'], 'Update')} File: {path}")
            if diff := change.get("unified_diff"):
                patch += diff.splitlines()
            elif change["type"] == "add":
                patch += [f"+{line}" for line in change.get("content", "").splitlines()]
        return _Action("apply_patch", "\n".join([*patch, "*** End Patch"]), streams, _is_refused(item))
    if item["type"] == "McpToolCall":
        return _mcp_action(f"mcp__{item['server']}__{item['tool']}", item)
    return None


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    """Replies are not marked, so each action is a step, with the words that came before it."""
    messages: list[Json] = []
    words: list[Json] = []
    thread = None
    tokens = []

    def end_reply(*calls: Json) -> None:
        text = text_of([item for item in words if item["type"] == "agent_message"])
        reasoning = text_of([item for item in words if item["type"] == "reasoning"])
        if text or calls:
            messages.append(chat.reply(text, list(calls), reasoning_content=reasoning))
        words.clear()

    for record in records:
        kind = record.get("type")
        item = record.get("item") or {}
        if kind == "thread.started":
            thread = thread or record.get("thread_id")
        elif kind == "item.completed" and item["type"] in ("agent_message", "reasoning"):
            words.append(item)
        elif kind == "item.completed" and (action := _event_action(item)):
            end_reply(chat.call(item["id"], action.tool, action.arguments))
            messages.append(chat.result(item["id"], action.output, action.refused))
        elif kind == "turn.completed":
            end_reply()
            tokens += [dig(record, "usage", key) for key in ("input_tokens", "output_tokens")]
    yield recorded(messages, run_id=thread, agent="codex", tokens=total(tokens))


def _event_action(item: Json) -> _Action | None:
    """What an event did, under the names of a session file."""
    if item["type"] == "command_execution":
        output = chat.command_output(item.get("exit_code"), item["aggregated_output"])
        return _Action("exec_command", {"cmd": item["command"]}, output, _is_refused(item))
    if item["type"] == "file_change":
        files = [f"*** {_CHANGES.get(c['kind'], 'Update')} File: {c['path']}" for c in item["changes"]]
        # The log leaves out the lines. Without the id, two edits of one file would look like a repeat.
        patch = "\n".join(("*** Begin Patch", *files, f"+{item['id']}", "*** End Patch"))
        return _Action("apply_patch", patch, item.get("status"), _is_refused(item))
    if item["type"] == "mcp_tool_call":
        return _mcp_action(item["tool"], item)
    if item["type"] == "web_search":
        return _Action("web_search", {"query": item.get("query")}, "", _is_refused(item))
    return None


def _mcp_action(tool: str, item: Json) -> _Action:
    output = dig(item, "result", "content") or item.get("error")
    return _Action(tool, item.get("arguments"), output, _is_refused(item))


def _is_refused(item: Json) -> bool:
    return item.get("status") in ("failed", "declined") and not item.get("exit_code")
