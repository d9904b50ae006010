"""OpenHands: a harness's `output.jsonl`, the log of a model call, and the events of 0.x and of its SDK."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from guardrail.trajectory.messages import Json, dig, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import first, recorded, total
from guardrail.trajectory.readers.records import Record, records_in
from guardrail.trajectory.recorded import RecordedRun

_CALL_LOG = re.compile(r"(.+)-(\d{10}\.\d+)\.json")


def is_output(record: Json) -> bool:
    if "history" not in record:
        return False
    if start := dig(record, "history", 0, 0) or dig(record, "history", 0):
        return is_event(start)
    return "instance_id" in record or "issue" in record


def is_call_log(record: Json) -> bool:
    return {"messages", "response", "kwargs"} <= record.keys()


def read_output(record: Json, path: Path) -> Iterator[RecordedRun]:
    # Early versions wrote pairs of an action and its observation.
    events: list[Json] = []
    for entry in record["history"] or ():
        if isinstance(entry, list):
            events += entry
        else:
            events.append(entry)
    task = record.get("instance_id")
    success = dig(record, "report", "resolved")
    if success is None:
        success = record.get("success")
    if isinstance(issue := record.get("issue"), dict):
        task = f"{issue['owner']}__{issue['repo']}-{issue['number']}"
    used = dig(record, "metrics", "accumulated_token_usage")
    given = {
        "task_id": task,
        "success": success,
        "patch": record.get("git_patch") or dig(record, "test_result", "git_patch"),
        "model": dig(record, "metadata", "llm_config", "model") or dig(record, "metadata", "llm", "model"),
        "cost": dig(record, "metrics", "accumulated_cost"),
        "tokens": total(dig(used, key) for key in ("prompt_tokens", "completion_tokens")),
    }
    yield _run_of(events, {key: value for key, value in given.items() if value is not None})


def read_events(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    yield _run_of(list(records), {})


def read_call_log(record: Json, path: Path) -> Iterator[RecordedRun]:
    """The `fncall_` keys hold the same conversation, with its calls as calls and not as text."""
    response = record.get("fncall_response") or record["response"]
    named = _CALL_LOG.fullmatch(path.name)
    run = recorded(
        [*(record.get("fncall_messages") or record["messages"]), chat.reply_from(response)],
        agent="openhands",
        model=response.get("model") or (named and named[1]),
        started=record.get("timestamp"),
    )
    run.tokens = None  # the usage is that of the last call alone
    yield run


def is_superseded(record: Json, path: Path) -> bool:
    """Every model call has a log, and each holds the ones before it: only a run's last one counts."""
    if not (is_call_log(record) and _CALL_LOG.fullmatch(path.name)):
        return False
    times = {file: float(m[2]) for file in path.parent.iterdir() if (m := _CALL_LOG.fullmatch(file.name))}
    later = [file for file in times if times[file] > times[path]]
    if not later:
        return False
    following = next(records_in(min(later, key=times.__getitem__)), Record(0)).value
    # Marks for the prompt cache move from call to call, so only the words of the task are compared.
    task = ("messages", 1, "content")
    return following is not None and text_of(dig(following, *task)) == text_of(dig(record, *task))


def _run_of(events: list[Json], given: Json) -> RecordedRun:
    """The run in `events`. What the harness has `given` about it overrides what they say."""
    conversation = _Conversation()
    for event in events:
        if "kind" in event:
            conversation.add_sdk_event(event)
        elif "action" in event:
            conversation.add_action(event)
        else:
            conversation.add_observation(event)
    known = {
        "agent": "openhands",
        "model": first(events, "tool_call_metadata", "model_response", "model"),
        "started": first(events, "timestamp"),
        "cost": first(reversed(events), "llm_metrics", "accumulated_cost"),
    }
    return recorded(conversation.messages, **known | given)


# For an action logged without its model call: the tool that it stands for, and that tool's arguments.
_TOOLS = {
    "run": ("execute_bash", ("command",)),
    "run_ipython": ("execute_ipython_cell", ("code",)),
    "read": ("read", ("path",)),
    "write": ("write", ("path", "content")),
    "edit": ("edit", ("path", "content", "file_text", "old_str", "new_str")),
    "browse": ("web_read", ("url",)),
    "browse_interactive": ("browser", ("browser_actions",)),
    "delegate": ("delegate", ("agent", "inputs")),
    "think": ("think", ()),
    "finish": ("finish", ("final_thought",)),
}
_NO_RESULT = ("null", "agent_state_changed", "recall", "condense")
_SDK_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
_SDK_KINDS = ("SystemPromptEvent", "MessageEvent", "ActionEvent", *_SDK_RESULTS)


def is_event(record: Any) -> bool:
    if not isinstance(record, dict):
        return False
    if isinstance(record.get("action"), str) and record["action"] in ("message", "system", *_TOOLS):
        return ("args" in record and "message" in record) or "wait_for_response" in record
    return record.get("kind") in _SDK_KINDS or {"observation", "content", "extras"} <= record.keys()


class _Conversation:
    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._reply: Json = {}
        self._response_id: Any = None
        self._open: dict[Any, Any] = {}  # an action's event id -> its call's id, until the result comes

    def add_action(self, event: Json) -> None:
        action = event["action"]
        given = event.get("args") or event
        source = event.get("source")
        response = dig(event, "tool_call_metadata", "model_response")
        if action == "system":
            self.messages.append(chat.system(given.get("content")))
        elif action == "message":
            # With no source, the first words are the user's, and so is the answer to a reply.
            asked = not self.messages or (self.messages[-1] is self._reply and not self._open)
            if source == "user" or (source is None and asked):
                self.messages.append(chat.user(given.get("content")))
            elif source in ("agent", None):
                self._begin(chat.reply(given.get("content")), None)
        elif source not in ("agent", None):
            return
        elif response:
            self._begin(chat.reply_from(response), response.get("id"))
            self._open[event.get("id")] = event["tool_call_metadata"]["tool_call_id"]
        elif action in _TOOLS:
            name, keys = _TOOLS[action]
            call_id = f"call_{len(self.messages)}"
            call = chat.call(call_id, name, {key: given[key] for key in keys if given.get(key)})
            self._begin(chat.reply(given.get("thought"), [call]), None)
            self._open[event.get("id")] = call_id

    def add_observation(self, event: Json) -> None:
        kind = event["observation"]
        extras = event.get("extras") or event
        cause = event.get("cause")
        if cause is None:
            cause = next(iter(self._open), None)
        if kind in _NO_RESULT or cause not in self._open:
            return
        text = text_of(extras.get("formatted_output_and_error") or event.get("content"))
        if kind == "run":
            code = extras.get("exit_code", dig(extras, "metadata", "exit_code"))
            text += dig(extras, "metadata", "suffix") or f"\n[Command finished with exit code {code}]"
        self.messages.append(chat.result(self._open.pop(cause), text, kind in ("error", "user_rejected")))

    def add_sdk_event(self, event: Json) -> None:
        kind = event["kind"]
        call_id = event.get("tool_call_id")
        if kind == "SystemPromptEvent":
            self.messages.append(chat.system([event.get("system_prompt") or ""]))
        elif kind == "MessageEvent":
            speak = {"user": chat.user, "agent": chat.reply}.get(event["source"], chat.system)
            self.messages.append(speak(event["llm_message"]["content"]))
        elif kind == "ActionEvent":
            reply = chat.reply(event.get("thought"), reasoning_content=event.get("reasoning_content"))
            self._begin(reply, event.get("llm_response_id"))
            sent = dig(event, "tool_call", "arguments") or event.get("action")
            self._reply.setdefault("tool_calls", []).append(chat.call(call_id, event["tool_name"], sent))
        elif kind == "ObservationEvent":
            seen = event["observation"]
            text = text_of(seen.get("content") or seen.get("output"))
            text += dig(seen, "metadata", "suffix") or ""
            self.messages.append(chat.result(call_id, text, seen.get("is_error")))
        elif kind in _SDK_RESULTS:
            error = event.get("error") or event.get("rejection_reason")
            self.messages.append(chat.result(call_id, error, failed=True))

    def _begin(self, reply: Json, response_id: Any) -> None:
        """Start a step, unless this action came from the same model call as the last one."""
        if not response_id or response_id != self._response_id:
            self.messages.append(reply)
            self._reply = reply
            self._response_id = response_id
            self._open = {}
