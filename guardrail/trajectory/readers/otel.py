"""OpenTelemetry traces of model calls: OTLP JSON, or a span a record as the SDK's console exporter prints.

Messages are read from the GenAI conventions, present and earlier, and from OpenInference's.
The calls of one `gen_ai.conversation.id` or `session.id` make a run. Without either, the calls of a trace
that open with the same user message do.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from guardrail.trajectory.messages import Json, dig, parse_message, text_of
from guardrail.trajectory.readers import chat
from guardrail.trajectory.readers.fields import number, recorded, warn
from guardrail.trajectory.recorded import RecordedRun

_MODEL_CALLS = ("chat", "text_completion", "generate_content", "llm")
_ROLES = {"ai": "assistant", "model": "assistant", "human": "user"}
# Where each convention keeps a model call's input and its output.
_INPUTS = ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt")
_OUTPUTS = ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion")
# And its counts of tokens.
_READ = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_WRITTEN = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CACHED = ("gen_ai.usage.cache_read.input_tokens", "llm.token_count.prompt_details.cache_read")


class TraceSpan(NamedTuple):
    trace: str
    start: float  # Unix time
    attributes: Json  # those of its events too
    failed: bool

    def get(self, *keys: str) -> Any:
        return next((self.attributes[key] for key in keys if self.attributes.get(key) is not None), None)

    @property
    def operation(self) -> str:
        """What the span stands for. Spans of agents and chains repeat their model calls' messages."""
        kinds = ("openinference.span.kind", "langsmith.span.kind", "gen_ai.operation.name")
        if kind := self.get(*kinds):
            return str(kind).lower()
        if self.get("gen_ai.request.model", "gen_ai.system", *_OUTPUTS):
            return "chat"
        return ""


def is_trace(record: Json) -> bool:
    has_trace = dig(record, "context", "trace_id") or record.get("context.trace_id") or record.get("traceId")
    return "resourceSpans" in record or "batches" in record or bool(has_trace and "attributes" in record)


def read(records: Iterable[Json], path: Path) -> Iterator[RecordedRun]:
    spans = sorted((span for record in records for span in _spans(record)), key=lambda span: span.start)
    tools = [span for span in spans if span.operation in ("execute_tool", "tool")]
    tool_spans = {(span.trace, span.get("gen_ai.tool.call.id")): span for span in tools}
    conversations: defaultdict[tuple[str, Any], list[TraceSpan]] = defaultdict(list)
    tasks: dict[str, str] = {}
    without_content = 0
    for span in (span for span in spans if span.operation in _MODEL_CALLS):
        if not _messages(span, _OUTPUTS):
            without_content += not span.failed
        elif conversation := span.get("gen_ai.conversation.id", "session.id"):
            conversations[conversation, span.get("gen_ai.agent.name")].append(span)
        else:  # sub-agents and side calls share the trace, but open with other words
            said = [message["content"] for message in _messages(span, _INPUTS) if message["role"] == "user"]
            if said:
                tasks[span.trace] = said[0]
            conversations[span.trace, tasks.get(span.trace, "")].append(span)
    if without_content:
        warn(f"left out {without_content} model calls that hold no messages; turn on content capture", path)
    runs_so_far: defaultdict[str, int] = defaultdict(int)
    for (name, _), calls in conversations.items():
        runs_so_far[name] += 1
        if runs_so_far[name] > 1:
            name = f"{name}-{runs_so_far[name]}"
        yield recorded(
            _transcript(calls, tool_spans),
            run_id=name,
            agent=calls[0].get("gen_ai.agent.name", "service.name"),
            model=calls[0].get("gen_ai.request.model", "gen_ai.response.model", "llm.model_name"),
            started=calls[0].start or None,
        )


def _transcript(calls: list[TraceSpan], tool_spans: dict[tuple[str, Any], TraceSpan]) -> list[Json]:
    """Each call adds what its input holds after the last reply, and then its own reply."""
    messages: list[Json] = []
    if instructions := _parsed(calls[0].get("gen_ai.system_instructions")):
        messages += _chat_messages({"role": "system", "parts": instructions})
    for span in calls:
        sent = _messages(span, _INPUTS)
        replies = [at for at, message in enumerate(sent) if message["role"] == "assistant"]
        if replies and span is not calls[0]:
            sent = sent[replies[-1] + 1 :]
        usage = chat.usage(span.get(*_READ), span.get(*_WRITTEN), span.get(*_CACHED))
        messages += [*sent, {**_messages(span, _OUTPUTS)[0], "role": "assistant", "usage": usage}]
    # No later call holds the results of the last one, but the tools' own spans may.
    trace = calls[-1].trace
    for call in messages[-1].get("tool_calls") or ():
        tool = tool_spans.get((trace, call["id"]))
        if tool and (result := tool.get("gen_ai.tool.call.result")) is not None:
            messages.append(chat.result(call["id"], result))
    for message in messages:
        tool = tool_spans.get((trace, message.get("tool_call_id")))
        if message["role"] == "tool" and tool and tool.failed:
            message["is_error"] = True
    return messages


def _spans(record: Json) -> Iterator[TraceSpan]:
    for group in record.get("resourceSpans") or record.get("batches") or ():
        shared = _attributes(dig(group, "resource", "attributes"))
        yield from (_span(span, shared) for scope in group["scopeSpans"] for span in scope.get("spans") or ())
    if "attributes" in record:
        yield _span(record, _attributes(dig(record, "resource", "attributes")))


def _span(span: Json, shared: Json) -> TraceSpan:
    attributes = shared | _attributes(span.get("attributes"))
    sent = []
    for event in span.get("events") or ():
        name = event["name"]
        fields = _attributes(event.get("attributes"))
        if name == "gen_ai.choice":
            reply = _parsed(fields.get("message"))
            if not isinstance(reply, dict):
                reply = {"content": reply}
            attributes.setdefault("gen_ai.completion", [reply])
        elif name.startswith("gen_ai.") and name.endswith(".message"):
            sent.append({"role": name.split(".")[1], **fields})
        elif name.startswith("gen_ai."):
            attributes |= fields
    if sent:
        attributes.setdefault("gen_ai.prompt", sent)
    start = span.get("start_time")
    if isinstance(start, str):
        start = datetime.fromisoformat(start).timestamp()
    status = dig(span, "status", "code") or dig(span, "status", "status_code") or span.get("status_code")
    return TraceSpan(
        str(span.get("traceId") or span.get("context.trace_id") or span["context"]["trace_id"]),
        number(start) or int(span.get("startTimeUnixNano", 0)) / 1e9,
        attributes,
        failed=status in (2, "STATUS_CODE_ERROR", "ERROR"),
    )


def _attributes(given: Any) -> Json:
    """OTLP lists keys with typed values. Other exporters write a plain object."""
    if isinstance(given, list):
        return {pair["key"]: _value(pair.get("value") or {}) for pair in given}
    return dict(given or {})


def _value(typed: Json) -> Any:
    if "arrayValue" in typed:
        return [_value(item) for item in typed["arrayValue"].get("values", ())]
    if "kvlistValue" in typed:
        return _attributes(typed["kvlistValue"].get("values"))
    return next(iter(typed.values()), None)


def _messages(span: TraceSpan, keys: tuple[str, ...]) -> list[Json]:
    for key in keys:
        if found := _parsed(span.get(key)) or _indexed(span.attributes, key):
            if isinstance(found, dict):  # the whole request or response
                found = found.get("messages") or found.get("choices") or [found]
            elif isinstance(found, str):
                found = [{"content": found}]
            return [message for entry in found for message in _chat_messages(entry)]
    return []


def _indexed(attributes: Json, name: str) -> list[Json]:
    """The list that is spelt out as `NAME.0.role`, `NAME.0.content`, `NAME.1.role` and so on."""
    items: defaultdict[int, Json] = defaultdict(dict)
    for key, value in attributes.items():
        if key.startswith(f"{name}."):
            index, _, field = key[len(name) + 1 :].partition(".")
            if index.isdecimal():
                items[int(index)][field.removeprefix("message.").removeprefix("tool_call.")] = value
    return [items[index] for index in sorted(items)]


def _chat_messages(entry: Json) -> Iterator[Json]:
    entry = entry.get("message") or entry
    role = entry.get("role") or "user"
    role = _ROLES.get(role, role)
    parts = entry.get("parts") or []
    texts = [part.get("content") for part in parts if part["type"] == "text"]
    texts += [part.get("message_content.text") for part in _indexed(entry, "contents")]
    text = text_of([text_of(entry.get("content")), *texts])
    requests = [part for part in parts if part["type"] == "tool_call"]
    requests += _parsed(entry.get("tool_calls")) or _indexed(entry, "tool_calls")
    calls = [chat.call(call.get("id"), _field(call, "name"), _field(call, "arguments")) for call in requests]
    answers = [part for part in parts if part["type"] == "tool_call_response"]
    results = [chat.result(part.get("id"), part.get("response", part.get("result"))) for part in answers]
    if isinstance(entry.get("content"), list):  # Anthropic's blocks, as they were sent
        blocks = parse_message({"role": role, "content": entry["content"]})
        calls += [chat.call(*request) for request in blocks.requests]
        results += [chat.result(*result) for result in blocks.results]
    yield from results
    if role == "assistant" or calls:
        reasoning = text_of([part.get("content") for part in parts if part["type"] == "reasoning"])
        cut_off = "length" if entry.get("finish_reason") == "length" else None
        yield chat.reply(text, calls, reasoning_content=reasoning, finish_reason=cut_off)
    elif role == "tool" and not results:
        yield chat.result(entry.get("tool_call_id") or entry.get("id"), text)
    elif text:
        yield chat.prompt(role, text)


def _field(call: Json, field: str) -> Any:
    return call.get(field) or call.get(f"function.{field}") or dig(call, "function", field)


def _parsed(value: Any) -> Any:
    """An attribute cannot hold an object in every SDK, so many hold JSON text."""
    if isinstance(value, str) and value.startswith(("[{", "[\n", '{"', "[]")):
        return json.loads(value)
    return value
