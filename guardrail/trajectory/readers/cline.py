"""Cline's sessions: the CLI's `*.messages.json`, and the extension's `api_conversation_history.json`."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guardrail.trajectory.messages import Json, dig, parse_message, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, recorded, total
from guardrail.trajectory.readers.records import value_in
from guardrail.trajectory.recorded import RecordedRun

_HISTORY = "api_conversation_history.json"
_CONTEXT = ("<environment_details>", "[SYSTEM]", "[ERROR]", "[TASK RESUMPTION]")
_PERSON = re.compile(r"<(task|user_input|feedback|user_message|answer)(?: [^<>]{0,80})?>")
_RESULT = re.compile(r"\[(\w{1,60})\b.{0,10000}?\] Result:\s*", re.DOTALL)
_TAG = re.compile(r"<([a-z_]{1,60})>")
_TOOLS = re.compile(
    r"<(execute_command|read_file|write_to_file|replace_in_file|apply_diff|search_files|list_files|web_fetch"
    r"|list_code_definition_names|browser_action|use_mcp_tool|access_mcp_resource|ask_followup_question"
    r"|attempt_completion|new_task|plan_mode_respond)>\s*(?=<)"
)


def is_session(record: Json) -> bool:
    return {"version", "updated_at", "sessionId", "messages"} <= record.keys()


def is_task(record: Json) -> bool:
    """Whether this message opens one of the extension's histories."""
    text = dig(record, "content", 0, "text") or record.get("content")
    return record.get("role") == "user" and isinstance(text, str) and text.startswith("<task>")


def read_session(record: Json, path: Path) -> Iterator[RecordedRun]:
    logged = record["messages"]
    yield recorded(
        _messages(logged),
        run_id=record["sessionId"],
        agent="cline",
        model=first(logged, "modelInfo", "id"),
        started=first(logged, "ts"),
        cost=total(dig(message, "metrics", "cost") for message in logged),
    )


def read_history(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    logged = list(records)
    run_id = None
    if path.name == _HISTORY:
        run_id = path.resolve().parent.name
    elif "<environment_details>" not in text_of(logged[0]["content"]):
        yield recorded(logged)  # another agent's prompt that happens to use the same tag
        return
    # The extension keeps the usage and the model in two files beside the history.
    shown = value_in(path.with_name("ui_messages.json")) or []
    requests = [json.loads(event["text"]) for event in shown if event.get("say") == "api_req_started"]
    counts = ("tokensIn", "tokensOut", "cacheReads", "cacheWrites")
    metadata = value_in(path.with_name("task_metadata.json"))
    yield recorded(
        _messages(logged),
        run_id=run_id,
        agent="cline",
        model=first(logged, "modelInfo", "modelId") or dig(metadata, "model_usage", 0, "model_id"),
        started=first([*logged, *shown], "ts"),
        tokens=total(request.get(key) for request in requests for key in counts),
        cost=total(request.get("cost") for request in requests),
    )


def _messages(logged: list[Json]) -> list[Json]:
    messages: list[Json] = []
    for number, message in enumerate(logged):
        if message["role"] == "assistant":
            messages.append(_reply(message, f"call_{number}"))
        else:
            messages += _results_and_words(message["content"], dig(messages, -1, "tool_calls", 0, "id"))
    return messages


def _reply(message: Json, call_id: str) -> Json:
    seen = parse_message(message)
    metrics = message.get("metrics") or {}
    text = seen.text
    calls = [chat.call(*request) for request in seen.requests]
    if not calls and (tool := _TOOLS.search(text)):  # without native calls, one is written as XML
        arguments = {}
        at = tool.end()
        while (tag := _TAG.search(text, at)) and (at := text.find(f"</{tag[1]}>", tag.end())) >= 0:
            arguments[tag[1]] = text[tag.end() : at].strip("\n")
        calls = [chat.call(call_id, tool[1], arguments)]
        text = text[: tool.start()].strip()
    usage = chat.usage(
        *map(metrics.get, ("inputTokens", "outputTokens", "cacheReadTokens", "cacheWriteTokens"))
    )
    return chat.reply(text, calls, reasoning_content=seen.reasoning, usage=usage)


def _results_and_words(content: Any, open_call: str | None) -> Iterator[Json]:
    """Results, a person's words and the editor's context all come in the user's role."""
    blocks = chat.blocks(content)
    results = [block for block in blocks if block["type"] == "tool_result"]
    for block in results:
        output, failed = _output(block.get("content"))
        yield chat.result(block["tool_use_id"], output, failed or block.get("is_error"))
    texts = [block["text"] for block in blocks if block["type"] == "text"]
    text = text_of([text for text in texts if not text.startswith(_CONTEXT)])
    text = text.partition("\n<environment_details>")[0]
    if open_call and not results and _RESULT.match(text):
        yield chat.result(open_call, *_output(text))
        if "<feedback>" not in text[:500]:  # any other tag in it is a file's content
            return
    if tag := _PERSON.search(text):
        yield chat.user(text[tag.end() :].partition(f"</{tag[1]}>")[0].strip())
    elif text and results:
        yield chat.system(text)
    elif text:
        yield chat.user(text)


def _output(content: Any) -> tuple[str, bool]:
    """A result's text, and whether it failed. The CLI gives an object for each command or file of a call."""
    if isinstance(content, list) and content and all(dig(part, "query") for part in content):
        output = text_of([part.get("result") or part.get("error") for part in content])
        return output, any(part.get("success") is False for part in content)
    text = text_of(content)
    failed = text.startswith('{"query"') and text.endswith('"success":false}')
    if header := _RESULT.match(text):
        text = text[header.end() :]
    return text, failed
