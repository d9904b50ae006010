"""The `.traj` files of SWE-agent, and the trajectories of mini-swe-agent 1 and 2."""

import json
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from guardrail.trajectory.messages import Json, dig, parse_message, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, recorded, total
from guardrail.trajectory.recorded import RecordedRun

# SWE-agent's own commands. Any other action goes to the shell.
_VIEWER = ("open", "goto", "scroll_up", "scroll_down")
_COMMANDS = (*_VIEWER, "create", "edit", "insert", "submit", "find_file", "search_dir", "search_file")


def is_trajectory(record: Json) -> bool:
    return isinstance(record.get("trajectory"), list) and ("history" in record or "environment" in record)


def read(record: Json, path: Path) -> Iterator[RecordedRun]:
    history = [entry for entry in record.get("history") or () if not entry.get("is_demo")]
    opening = takewhile(lambda entry: entry["role"] != "assistant", history)
    messages = [chat.prompt(entry["role"], entry["content"]) for entry in opening]
    native = {entry.get("action"): entry["tool_calls"][0] for entry in history if entry.get("tool_calls")}
    for number, step in enumerate(record["trajectory"], 1):
        messages += _messages(step, f"call_{number}", native)
    config = record.get("replay_config")
    if isinstance(config, str):
        config = json.loads(config)
    stats = dig(record, "info", "model_stats") or {}
    yield recorded(
        messages,
        task_id=dig(config, "problem_statement", "id") or path.name.partition(".traj")[0],
        patch=dig(record, "info", "submission"),
        agent="swe-agent",
        model=dig(config, "agent", "model", "name"),
        tokens=total((stats.get("tokens_sent"), stats.get("tokens_received"))),
        cost=stats.get("instance_cost"),
    )


def _messages(step: Json, call_id: str, native: dict[str, Json]) -> list[Json]:
    thought = step.get("thought") or ""
    action = (step["action"] or "").strip()
    if thought.startswith("Exit due to"):  # the harness wrote this step, at a limit or an error
        return []
    if not action:
        return [chat.reply(thought or step.get("response")), chat.system(step.get("observation"))]
    if function := dig(native, step["action"], "function"):
        call = chat.call(call_id, function["name"], function["arguments"])
    else:
        word = action.split(maxsplit=1)[0]
        tool = word if word in _COMMANDS else "bash"
        call = chat.call(call_id, tool, {"command": action})
    return [chat.reply(thought, [call]), chat.result(call_id, step.get("observation"))]


def is_mini_trajectory(record: Json) -> bool:
    if str(record.get("trajectory_format")).startswith("mini-swe-agent"):
        return True
    return "messages" in record and dig(record, "info", "model_stats") is not None


def read_mini(record: Json, path: Path) -> Iterator[RecordedRun]:
    logged = record["messages"]
    info = record.get("info") or {}
    messages: list[Json] = []
    for message in logged:
        messages += _mini_messages(message, dig(messages, -1) or {})
    # After an error, `submission` holds the error's text.
    patch = None
    if info.get("exit_status") == "Submitted":
        patch = info.get("submission")
    yield recorded(
        messages,
        task_id=record.get("instance_id"),
        patch=patch,
        agent="mini-swe-agent",
        model=dig(info, "config", "model", "model_name") or first(logged, "extra", "response", "model"),
        started=first(logged, "extra", "response", "created") or first(logged, "extra", "timestamp"),
        cost=dig(info, "model_stats", "instance_cost"),
    )


def _mini_messages(message: Json, previous: Json) -> list[Json]:
    extra = message.get("extra") or {}
    role = message.get("role")
    if role == "assistant" or message.get("object") == "response":
        return [_reply(message, extra)]
    calls = previous.get("tool_calls")
    if role == "exit":  # it answers the command that submits, and follows a result otherwise
        if previous.get("role") != "assistant":
            return []
        if calls:
            return [chat.result(calls[0]["id"], message["content"])]
        return [chat.user(message["content"])]
    if message.get("type") == "function_call_output":
        return [chat.result(message["call_id"], message["output"])]
    if extra.get("interrupt_type") == "FormatError":
        return [chat.system(message["content"])]
    if role == "user" and calls and "returncode" in extra:
        return [chat.result(calls[0]["id"], message["content"])]
    return [{key: value for key, value in message.items() if key != "extra"}]


def _reply(message: Json, extra: Json) -> Json:
    if message.get("object") == "response":  # a whole response of the Responses API
        items = [parse_message(item) for item in message["output"]]
        return chat.reply(
            [item.text for item in items],
            [chat.call(*request) for item in items for request in item.requests],
            reasoning_content=text_of([item.reasoning for item in items]),
            usage=message.get("usage"),
            finish_reason=message.get("status"),
        )
    text = text_of(message.get("content"))
    calls = message.get("tool_calls")
    actions = extra.get("actions")
    if actions and not calls and "```" not in text:  # a command in markup of the user's own choosing
        calls = [chat.call("action", "bash", {"command": actions[0]["command"]})]
    reply = chat.reply(text, calls, reasoning_content=message.get("reasoning_content"))
    if isinstance(extra.get("response"), dict):  # it adds the usage and the stop reason
        return chat.reply_from(extra["response"]) | reply
    return reply
