"""Read OpenAI Chat, OpenAI Responses and Anthropic messages, as dicts or SDK objects, into one form.

An item or block of a type that is not named here is opaque: the guard keeps it, never takes it for an
empty reply, and never rolls back across it. A stop reason that is not named here is `unknown`.
"""

import base64
import hashlib
import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from guardrail.trajectory.step import ReplyEnding, Usage

Json = dict[str, Any]

CHARACTERS_PER_TOKEN = 4
BLANK_IMAGE = (  # for a computer call's result, which must be a screenshot
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGP4DwABAQEAsTj2FAAAAABJRU5ErkJggg=="
)
SCREENSHOT_TOKENS = 1300  # about what providers charge for 1280 by 800 pixels
TEXT_BLOCKS = frozenset(("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"))
IMAGE_BLOCKS = frozenset(("image", "image_url", "input_image", "computer_screenshot"))
FILE_BLOCKS = frozenset(("document", "search_result", "file", "input_file", "input_audio"))
# Every message is walked, and `isinstance` is several times quicker with these than with a union or an ABC.
_SCALARS = (str, int, float)
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)
_IMAGE_HEADER = 100_000  # characters of base64 in which to look for an image's width and height
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Content(NamedTuple):
    text: str  # ends with a line for each attachment, which is the same only for the same attachment
    attached: int = 0  # the attachments' size, in characters of text that would cost as much
    opaque: tuple[str, ...] = ()  # the types of the blocks that the guard does not know
    failed: bool = False  # a command in it failed or timed out


def get(holder: Any, name: str) -> Any:
    """The field `name` of `holder`, a dict or an SDK object. None where it has no such field."""
    if isinstance(holder, _MAPPINGS):
        return holder.get(name)
    return getattr(holder, name, None)


def first_field(holder: Any, *names: str) -> Any:
    """The first of these fields of `holder` that is not empty, or None."""
    for name in names:
        if value := get(holder, name):
            return value
    return None


def dig(holder: Any, *keys: str | int) -> Any:
    """The field of the JSON value `holder` that `keys` lead to. None if one of them is missing."""
    for key in keys:
        if isinstance(holder, dict):
            holder = holder.get(key)
        elif isinstance(holder, list) and isinstance(key, int) and -len(holder) <= key < len(holder):
            holder = holder[key]
        else:
            return None
    return holder


def with_changes(request: Mapping[str, Any], changes: Json) -> Json:
    """A copy of `request` with the fields in `changes` replaced, or left out where they are None."""
    changed = {**request, **changes}
    return {name: value for name, value in changed.items() if name not in changes or value is not None}


def to_json(value: Any) -> Any:
    """The JSON form of `value`: a message, or any part of one."""
    if value is None or isinstance(value, _SCALARS):
        return value
    if isinstance(value, _SEQUENCES):
        return [to_json(part) for part in value]
    if isinstance(value, _MAPPINGS):
        return {str(key): part if type(part) is str else to_json(part) for key, part in value.items()}
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True, warnings=False)
    if hasattr(value, "__dict__"):
        return to_json(vars(value))
    return str(value)


def blocks_of(content: Any) -> Sequence[Any]:
    """The blocks in `content`. A string has none."""
    return content if isinstance(content, _SEQUENCES) else ()


def text_of(content: Any) -> str:
    """Only the words in `content`, which is a string or a list of blocks."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, _SEQUENCES):
        return json.dumps(to_json(content))
    return "\n".join(text for block in content if (text := _block_text(block)))


def read_content(content: Any) -> Content:
    """All that is in `content`: a string, one block, a list of blocks, or any other JSON value."""
    if content is None or isinstance(content, str):
        return Content(content or "")
    texts = []
    commands = []
    attachments = []
    opaque = []
    size = 0
    if not isinstance(content, _SEQUENCES):
        content = [content]
    for block in content:
        kind = get(block, "type")
        if is_command_output(block):
            commands.append(block)
        elif isinstance(block, str) or (isinstance(kind, str) and kind in TEXT_BLOCKS):
            texts.append(_block_text(block))
        elif not isinstance(kind, str):
            texts.append(_block_text(block) or json.dumps(to_json(block)))
        elif kind in IMAGE_BLOCKS:
            source = _image_source(block)
            attachments.append(f"[image {_digest(source)}]")
            size += _image_tokens(block, source) * CHARACTERS_PER_TOKEN
        else:
            fields = {key: part for key, part in to_json(block).items() if key != "cache_control"}
            texts.append(_block_text(block))
            attachments.append(f"[{kind} {_digest(json.dumps(fields, sort_keys=True))}]")
            size += _size_of(fields)
            if kind not in FILE_BLOCKS:
                opaque.append(kind)
    output, failed = _command_output(commands)
    return Content("\n".join(filter(None, [output, *texts, *attachments])), size, tuple(opaque), failed)


def is_command_output(block: Any) -> bool:
    """Whether `block` holds a command's output in fields, as the providers' shell tools give it."""
    return isinstance(get(block, "stdout"), str) or isinstance(get(block, "stderr"), str)


def _size_of(value: Any) -> int:
    """The characters in the JSON `value`. Encoded data counts for no more than a screenshot."""
    if isinstance(value, dict):
        return sum(_size_of(part) for part in value.values())
    if isinstance(value, list):
        return sum(_size_of(part) for part in value)
    if not isinstance(value, str):
        return 0
    if " " in value:
        return len(value)
    return min(len(value), SCREENSHOT_TOKENS * CHARACTERS_PER_TOKEN)


def _block_text(block: Any) -> str:
    if isinstance(block, str):
        return block
    text = first_field(block, "text", "refusal", "stdout", "stderr")
    return text if isinstance(text, str) else ""


def _command_output(commands: Sequence[Any]) -> tuple[str, bool]:
    """The commands' output in the words of a plain shell tool, and whether one of them failed."""
    streams = (get(command, name) for command in commands for name in ("stdout", "stderr"))
    output = "\n".join(stream for stream in streams if isinstance(stream, str) and stream)
    if any(get(get(command, "outcome"), "type") == "timeout" for command in commands):
        return f"Command timed out\n{output}", True
    for command in commands:
        code = get(get(command, "outcome"), "exit_code")
        if code := code or first_field(command, "return_code", "exit_code", "returncode"):
            return f"Exit code: {code}\nOutput:\n{output}", True
    return output, False


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _image_source(block: Any) -> str:
    """The image's data in base64, or else the URL or file id that stands for it."""
    source = get(block, "source") or get(block, "image_url") or block
    if not isinstance(source, str):
        source = str(first_field(source, "data", "base64", "url", "file_id", "image", "path") or "")
    if source.startswith("data:"):
        return source.partition(",")[2]
    return source


def _image_tokens(block: Any, source: str) -> int:
    """Anthropic charges by area and OpenAI by squares of 32 pixels. Both shrink a large image first."""
    if (get(block, "detail") or get(get(block, "image_url"), "detail")) == "low":
        return 85
    try:
        width, height = _dimensions(base64.b64decode(source[:_IMAGE_HEADER]))
    except (ValueError, IndexError, struct.error):
        return SCREENSHOT_TOKENS
    if get(block, "type") == "image":
        scale = 1568 / max(width, height, 1568)
        return min(math.ceil(width * height * scale**2 / 750), 1600)
    return min(math.ceil(width / 32) * math.ceil(height / 32), 1536)


def _dimensions(data: bytes) -> tuple[int, ...]:
    """The width and height in the header of an image, for the four formats that providers accept."""
    if data.startswith(b"\x89PNG") and data[12:16] == b"IHDR":
        return struct.unpack_from(">II", data, 16)
    if data.startswith(b"GIF8"):
        return struct.unpack_from("<HH", data, 6)
    if data.startswith(b"\xff\xd8"):
        at = 2
        while data[at + 1] not in _JPEG_FRAMES:
            at += 2 + struct.unpack_from(">H", data, at + 2)[0]
        height, width = struct.unpack_from(">HH", data, at + 5)
        return width, height
    if data[8:16] == b"WEBPVP8 ":
        return tuple(side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))
    if data[8:16] == b"WEBPVP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    if data[8:16] == b"WEBPVP8X":
        return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
    raise ValueError("not an image of a known format")


Message = Any  # a dict, or an SDK object with the same fields

CALLER_LIMIT = "caller_limit"  # a stop reason of our own: the reply was cut at a limit that the caller set
# Stands in the assistant's role before a note, where two user messages in a row would be refused.
FILLER = "[guardrail] (no reply)"
_STOP_REASONS: dict[ReplyEnding, str] = {
    "complete": "stop end_turn stop_sequence completed tool_calls tool_use function_call eos eos_token",
    "paused": "pause_turn compaction queued in_progress steered",
    "stopped": f"refusal content_filter content_filtered guardrail_intervened safety cancelled max_messages"
    f" {CALLER_LIMIT} model_context_window_exceeded model_length",  # a note would make it fuller
    "cut_off": "length max_tokens max_output_tokens incomplete",
    "failed": "server_timeout schema_enforcement_failed failed error"
    " reasoning_deadline_exceeded malformed_function_call",
}
_ENDINGS = {reason: ending for ending, reasons in _STOP_REASONS.items() for reason in reasons.split()}

THINKING = ("thinking", "redacted_thinking")
# Responses items. The caller runs the first kind, and the provider the second, whose result is in the item.
_CALLER_TOOLS = ("function", "custom_tool", "local_shell", "shell", "apply_patch", "computer")
_HOSTED_TOOLS = ("web_search", "file_search", "mcp", "code_interpreter", "image_generation")
_KNOWN_ITEMS = {
    "reasoning",
    *(f"{tool}_call" for tool in (*_CALLER_TOOLS, *_HOSTED_TOOLS)),
    *(f"{tool}_call_output" for tool in _CALLER_TOOLS),
}
# The provider runs these too, and gives the result as another item.
_HOSTED_PAIRS = (
    *("program", "program_output", "clock_call", "clock_call_output"),
    *("multi_agent_call", "multi_agent_call_output"),
)
# These are no reply, though they have no role, or any role.
SETTINGS_ITEMS = (
    *("additional_tools", "configuration_update", "compaction_trigger", "item_reference"),
    *("current_time_reminder", "reasoning_deadline", "agent_message"),
)
# Fields of a reply that may be filled though the reply is empty.
_BOOKKEEPING = (
    *("usage", "extra", "provider_specific_fields", "provider_data", "stop_details", "context_management"),
    *("reasoning", "reasoning_details", "thinking_blocks", "container", "diagnostics", "metadata"),
    "langchain",  # where that adapter keeps the rest of a message
)

_INPUT_DETAILS = ("prompt_tokens_details", "input_tokens_details", "input_token_details")
_CACHED = (
    *("cached_tokens", "cache_read_input_tokens", "cache_read_tokens", "cached_input_tokens"),
    *("prompt_cache_hit_tokens", "cache_read", "priority_cache_read", "flex_cache_read"),
)
_CACHE_WRITE = (
    *("cache_write_tokens", "cache_creation_input_tokens"),
    *("cache_creation", "priority_cache_creation", "flex_cache_creation"),
)
_CACHE_LIFETIMES = ("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")


class ToolRequest(NamedTuple):
    id: str
    name: str
    arguments: Any  # as sent: JSON text, free text or a mapping


class ToolResult(NamedTuple):
    id: str
    text: str
    is_error: bool = False


@dataclass(slots=True)
class ParsedMessage:
    """What one message holds. `role` is `tool` for anything that carries the caller's results."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    reasoning: str = ""
    requests: list[ToolRequest] = field(default_factory=list)  # calls that the caller must answer
    results: list[ToolResult] = field(default_factory=list)
    hosted_requests: tuple[ToolRequest, ...] = ()  # calls that the provider runs
    hosted_results: tuple[ToolResult, ...] = ()
    item: str | None = None  # the type of a Responses item: several of them make one reply
    opaque: tuple[str, ...] = ()  # the types of the parts that the guard cannot read
    attached: int = 0  # the size of images, files and opaque parts, in characters that would cost as much
    signed: bool = False  # holds an Anthropic thinking block
    in_program: bool = False  # a program that the provider runs made one of `requests`, and waits for it
    ending: ReplyEnding = "complete"
    has_stop_reason: bool = False
    usage: Usage | None = None

    @property
    def cut_off(self) -> bool:
        return self.ending == "cut_off"

    @property
    def size(self) -> int:
        """Characters that the model reads."""
        size = len(self.text) + len(self.reasoning) + self.attached
        for request in (*self.requests, *self.hosted_requests):
            size += len(request.name) + _length(request.arguments)
        for result in (*self.results, *self.hosted_results):
            size += len(result.text)
        return size


def parse_message(message: Message) -> ParsedMessage:
    """Read `message`, which is a message or a Responses item in any of the three dialects."""
    # Every message passes here, and a dict's own method is much the quicker.
    read: Callable[[str], Any] = message.get if isinstance(message, dict) else partial(get, message)
    role = read("role")
    kind = read("type")
    if role is None and not isinstance(kind, str):
        raise TypeError(f"not a message: a {type(message).__name__} with neither a role nor a type")
    if role is None or kind in SETTINGS_ITEMS:
        return _read_item(message, kind)
    if role == "assistant":
        return _read_reply(message, read)
    content = read("content")
    if role in ("tool", "function"):
        parsed = ParsedMessage("tool")
        failed = read("status") == "error" or read("is_error") is True
        parsed.results.append(_read_result(parsed, read("tool_call_id"), content, failed))
        return parsed
    parsed = ParsedMessage("system")
    if role == "user":
        parsed.role = "user"
        for block in blocks_of(content):
            if get(block, "type") == "tool_result":
                failed = bool(get(block, "is_error"))
                result = _read_result(parsed, get(block, "tool_use_id"), get(block, "content"), failed)
                parsed.results.append(result)
    if parsed.results:
        parsed.role = "tool"
        content = [block for block in content if get(block, "type") != "tool_result"]
    parsed.text = _read_result(parsed, None, content).text
    if kind not in (None, "message") and content is None:
        _keep_opaque(parsed, message)
    return parsed


def ending_of(reason: Any) -> ReplyEnding:
    """How a reply ended, from `reason`: a provider's stop reason, or None if it gave none."""
    if not reason:
        return "complete"
    return _ENDINGS.get(str(reason).lower(), "unknown")


def stop_reason_of(response: Any) -> str | None:
    """The stop reason in `response`, a whole response of any of the three APIs, as an object or as JSON."""
    if choices := get(response, "choices"):
        reason = get(choices[0], "finish_reason")
    else:
        reason = get(response, "stop_reason") or get(get(response, "incomplete_details"), "reason")
    return reason or get(response, "status") or None


def usage_of(usage: Any) -> Usage | None:
    """Read `usage`: a provider's or a framework's usage record, or a whole response. None if it is empty."""
    if usage is None or isinstance(usage, Usage):
        return usage
    record = _as_record(usage)
    if get(record, "usage") is not None:
        return usage_in(record)
    # Anthropic counts cached tokens apart from its input tokens; the others count them within.
    parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    read = get(usage, "prompt_tokens") or sum(get(usage, part) or 0 for part in parts)
    written = get(usage, "completion_tokens") or get(usage, "output_tokens") or 0
    # Gemini's and xAI's Chat APIs bill thinking as output, but count it only in the total.
    if isinstance(get(usage, "prompt_tokens"), int) and not any(get(usage, part) for part in parts):
        written = max(written, (get(usage, "total_tokens") or 0) - read)
    if not (read or written):
        return None
    records = [record, *(record[key] for key in _INPUT_DETAILS if record.get(key))]
    # LangChain gives Anthropic's cache writes by lifetime in place of their total.
    cache_write = _count(records, _CACHE_WRITE) or sum(_count(records, [key]) for key in _CACHE_LIFETIMES)
    return Usage(read, written, _count(records, _CACHED), cache_write, record)


def usage_in(response: Any) -> Usage | None:
    """The usage of a whole `response`, with what else in it bears on the price: model, tier and searches."""
    usage = get(response, "usage")
    if usage is None or isinstance(usage, Usage):
        return usage
    record = _as_record(usage)
    for name in ("model", "service_tier", "tool_usage"):
        if value := get(response, name):
            record[name] = to_json(value)
    for item in blocks_of(get(response, "output")):
        kind = get(item, "type")
        if kind == "file_search_call":
            record["storage_searches"] = record.get("storage_searches", 0) + 1
        elif kind == "web_search_call" and "tool_usage" not in record:
            is_billed = get(get(item, "action"), "type") in ("search", None)  # opening a page is free
            record["web_searches"] = record.get("web_searches", 0) + is_billed
    return usage_of(record)


def _as_record(usage: Any) -> Any:
    if isinstance(usage, dict):
        return dict(usage)
    return to_json(usage)


def _count(records: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> int:
    """The first count that is not zero under any of these keys."""
    for record in records:
        for key in keys:
            if key in record and isinstance(count := record[key], int) and count:
                return count
    return 0


def arguments_of(request: ToolRequest) -> Mapping[str, Any]:
    """The arguments of `request` as a mapping. Free text, and JSON that does not parse, go under `input`."""
    arguments = request.arguments
    if isinstance(arguments, str):
        try:
            arguments = _decoded(arguments or "{}")
        except (ValueError, RecursionError):
            return {"input": request.arguments}
    if arguments is None or isinstance(arguments, dict):
        return arguments or {}
    return {"input": request.arguments}


def _decoded(text: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except (ValueError, TypeError):  # the slower decoder also takes half of a surrogate pair
        return json.loads(text)


def _read_reply(message: Message, read: Callable[[str], Any]) -> ParsedMessage:
    """A message in the assistant's role. `read` gives its fields."""
    content = read("content")
    parsed = ParsedMessage("assistant", text_of(content))
    if isinstance(reasoning := read("reasoning_content") or read("reasoning"), str):
        parsed.reasoning = reasoning
    parsed.signed = bool(read("thinking_blocks"))  # where LiteLLM keeps Anthropic's
    if read("usage") is not None:
        parsed.usage = usage_in(message)
    reason = read("finish_reason") or read("stop_reason")
    status = read("status")
    if reason or status:
        parsed.ending = _ending_in(reason, status)
        parsed.has_stop_reason = bool(reason) or status == "completed"
    if refusal := read("refusal"):
        parsed.text = parsed.text or refusal
        parsed.ending = "stopped"
    if read("type") == "message" and read("model") is None:  # Anthropic's Message has this type too
        parsed.item = "message"
    for call in read("tool_calls") or ():
        tool = get(call, "function") or get(call, "custom")
        arguments = get(tool, "arguments") or get(tool, "input")
        parsed.requests.append(ToolRequest(get(call, "id") or "", get(tool, "name") or "", arguments))
    if not parsed.requests and (legacy := read("function_call")):
        parsed.requests.append(ToolRequest("", get(legacy, "name") or "", get(legacy, "arguments")))
    for block in blocks_of(content):
        _read_block(parsed, block)
    if parsed.text == FILLER and not parsed.requests:
        return ParsedMessage("system", FILLER)
    if not (parsed.text or parsed.requests or content):
        _read_other_fields(parsed, message)
    return parsed


def _read_other_fields(parsed: ParsedMessage, message: Message) -> None:
    """A reply with no text and no call may hold its answer in another field, such as `audio` or `images`."""
    for name, value in to_json(message).items():
        if value and isinstance(value, dict | list) and name not in _BOOKKEEPING:
            parsed.opaque += (name,)
            parsed.attached += _size_of(value)
    parsed.text = get(get(message, "audio"), "transcript") or ""
    if get(message, "type") not in (None, "message") and get(message, "content") is None:
        _keep_opaque(parsed, message)
    # With `max_tokens=0` a caller asks for no reply, to warm the cache.
    if "max_tokens" in (get(message, "stop_reason"), get(message, "finish_reason")):
        parsed.ending = "stopped"


def _read_block(parsed: ParsedMessage, block: Any) -> None:
    """Add one block of a reply, other than its text."""
    kind = str(get(block, "type") or "text")
    if kind == "refusal":
        parsed.ending = "stopped"
    elif kind in THINKING:
        thought = get(block, "thinking") or ""
        if isinstance(thought, list):  # from Mistral
            thought = text_of(thought)
        parsed.reasoning += thought
        parsed.signed = True
    elif kind == "tool_use":
        parsed.requests.append(ToolRequest(get(block, "id"), get(block, "name"), get(block, "input")))
        parsed.in_program |= _has_program_caller(block)
    elif kind in ("server_tool_use", "mcp_tool_use"):
        parsed.hosted_requests += (ToolRequest(get(block, "id"), get(block, "name"), get(block, "input")),)
    elif kind.endswith("_tool_result") and (call_id := get(block, "tool_use_id")):
        content = get(block, "content")
        failed = bool(get(block, "is_error")) or str(get(content, "type")).endswith("_error")
        parsed.hosted_results += (_read_result(parsed, call_id, content, failed, hosted=True),)
        if not any(request.id == call_id for request in parsed.hosted_requests):
            parsed.opaque += (kind,)  # its call is in an earlier reply, or is of an unknown type
    elif kind not in TEXT_BLOCKS:
        _keep_opaque(parsed, block)


def _read_item(item: Message, kind: str) -> ParsedMessage:
    ending = _ending_in(first_field(item, "finish_reason", "stop_reason"), get(item, "status"))
    parsed = ParsedMessage("assistant", item=kind, ending=ending)
    call_id = first_field(item, "call_id", "id") or ""
    failed = get(item, "status") == "failed"
    if kind not in _KNOWN_ITEMS:
        parsed.opaque = (kind,)
    if kind == "reasoning":
        parsed.reasoning = text_of(get(item, "summary")) or text_of(get(item, "content"))
        # Where the Agents SDK keeps Anthropic's, by way of LiteLLM.
        parsed.signed = bool(get(get(item, "provider_data"), "thinking_blocks"))
    elif kind == "mcp_approval_request":
        arguments = {"name": get(item, "name"), "arguments": get(item, "arguments")}
        parsed.requests.append(ToolRequest(call_id, kind, arguments))
    elif kind == "mcp_approval_response":
        parsed.role = "tool"
        answer = "approved" if get(item, "approve") else "not approved"
        parsed.results.append(ToolResult(get(item, "approval_request_id"), answer))
    elif kind.endswith("_output") and _is_hosted(item, kind):
        parsed.hosted_results = (_read_result(parsed, call_id, _output_of(item), failed, hosted=True),)
    elif kind.endswith("_output") and (get(item, "call_id") or kind in _KNOWN_ITEMS):
        parsed.role = "tool"
        parsed.results.append(_read_result(parsed, call_id, _output_of(item), failed))
    elif kind.removesuffix("_call") in _HOSTED_TOOLS:
        parsed.hosted_requests = (_item_request(item, kind, call_id),)
        error = get(item, "error")
        result = _read_result(parsed, call_id, error or _output_of(item), failed or bool(error), hosted=True)
        parsed.hosted_results = (result,)
    elif _is_hosted(item, kind):
        parsed.hosted_requests = (_item_request(item, kind, call_id),)
    elif kind in _KNOWN_ITEMS or (kind.endswith("_call") and get(item, "call_id")):
        parsed.requests.append(_item_request(item, kind, call_id))
        parsed.in_program = _has_program_caller(item)
    else:
        parsed.role = "system" if kind in SETTINGS_ITEMS else "assistant"
        parsed.attached = _size_of(to_json(item))
    return parsed


def _ending_in(reason: Any, status: Any) -> ReplyEnding:
    if not reason and status == "incomplete":
        return "cut_off"
    return ending_of(reason)


def _read_result(
    parsed: ParsedMessage, call_id: Any, content: Any, failed: bool = False, hosted: bool = False
) -> ToolResult:
    """Read a result, and count its attachments and opaque blocks as those of `parsed`."""
    if isinstance(content, str):
        return ToolResult(call_id or "", content, failed)
    read = read_content(content)
    parsed.attached += read.attached
    if not hosted:  # each hosted tool has blocks of its own, and its name says whether it can be undone
        parsed.opaque += read.opaque
    return ToolResult(call_id or "", read.text, failed or read.failed)


def _keep_opaque(parsed: ParsedMessage, part: Any) -> None:
    parsed.opaque += (str(get(part, "type")),)
    parsed.attached += _size_of(to_json(part))


def _item_request(item: Message, kind: str, call_id: str) -> ToolRequest:
    arguments = first_field(item, "arguments", "input", "action", "operation", "actions", "queries", "code")
    return ToolRequest(call_id, get(item, "name") or kind.removesuffix("_call"), to_json(arguments))


def _output_of(item: Message) -> Any:
    if get(item, "type") == "image_generation_call":
        return {"type": "input_image", "data": get(item, "result")}
    return first_field(item, "output", "outputs", "result", "results", "tools")


def _is_hosted(item: Message, kind: str) -> bool:
    if kind == "shell_call":
        return get(get(item, "environment"), "type") not in (None, "local")
    return kind in _HOSTED_PAIRS or get(item, "execution") == "server"


def _has_program_caller(call: Any) -> bool:
    caller = get(call, "caller")
    return caller is not None and get(caller, "type") != "direct"


def _length(value: Any) -> int:
    if isinstance(value, dict):
        return sum(len(key) + _length(part) for key, part in value.items())
    return len(str(value or ""))
