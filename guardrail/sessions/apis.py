"""Reads and writes the bodies of requests and responses, for each provider's API."""

import json
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pydantic_core

from guardrail.agent.parameters import TOKEN_LIMITS
from guardrail.monitor.spend import context_window
from guardrail.rules.rule import Ability
from guardrail.trajectory import wire
from guardrail.trajectory.messages import (
    BLANK_IMAGE,
    CALLER_LIMIT,
    Json,
    Message,
    blocks_of,
    ending_of,
    get,
    parse_message,
    stop_reason_of,
    to_json,
    usage_in,
)
from guardrail.trajectory.split import call_in_text, ends_turn, has_open_fence, spans, to_steps
from guardrail.trajectory.step import Usage

Api = Literal["chat", "responses", "anthropic"]
# A request that is no step of a run. It asks for a summary, a count of tokens, or something else, such as
# a title or a warm cache.
Side = Literal["compaction", "count", "other"]
TRANSCRIPT_FIELDS = {"chat": "messages", "responses": "input", "anthropic": "messages"}


class Route(NamedTuple):
    api: Api
    side: Side | None = None


_ROUTES = {  # by the end of the path, since gateways put their own parts before it
    "/chat/completions": Route("chat"),
    "/responses": Route("responses"),
    "/responses/compact": Route("responses", "compaction"),
    "/responses/input_tokens": Route("responses", "count"),
    "/v1/messages": Route("anthropic"),
    "/v1/messages/count_tokens": Route("anthropic", "count"),
}
# A model is called through these too: batches, legacy completions, hosted agents, and other APIs.
_UNGUARDED = re.compile(
    r"/(batches|completions|complete|sessions|runs|realtime/(calls|client_secrets))$"
    r"|/(sessions/[^/]+/(events|turns)|submit_tool_outputs|interactions|api/(chat|generate))$"
    r"|/(invoke|invoke-with-response-stream|converse|converse-stream)$|:\w*(rawPredict|generateContent)$",
    re.IGNORECASE,
)
_PARSED = ("parsed", "parsed_output", "parsed_arguments")  # what an SDK's `parse` adds, and no server takes
_MARKED = "guardrail_marked"  # on a message to which the guard has added its response's stop reason


class Restriction(NamedTuple):
    """A way of using a host under which some actions are impossible."""

    cause: str
    cannot: tuple[Ability, ...]


class Sender(NamedTuple):
    """Who sent a request to a server that anyone on the machine can reach."""

    credential: str  # a hash of its key or token
    user: int | None  # the id of its user, where the system tells


@dataclass
class HostRequest:
    """A request as the host would send it."""

    api: Api
    messages: list[Message]
    context: Any  # what options that are functions are given
    model: str | None = None
    body: Json = field(default_factory=dict)  # its parameters, by the API's names
    previous: str | None = None  # the id of the response that it continues on the server
    thread: str | None = None  # the id of a conversation on the server; "" for one that it starts
    has_tools: bool = True
    tool_names: list[str] = field(default_factory=list)
    side: Side | None = None
    is_json: bool = False  # its messages are plain JSON that nobody will change
    ends_by_tool: bool = False  # a call such as `submit` may be the only sign that the run is over
    restrictions: list[Restriction] = field(default_factory=list)
    name: str | None = None  # of its conversation
    session_key: str | None = None  # if the host knows it

    # Only a server sets these.
    is_proxied: bool = False  # the caller cannot be sent an exception, but its replies may carry notices
    sender: Sender | None = None
    socket: int | None = None  # the inode of the sender's, if a journal is to name its process
    size: int = 0  # the bytes of its body
    may_use_workspace: bool = True
    from_known_agent: bool = False  # whose harness compacts, is interrupted, and shows replies to a person
    parent_name: str | None = None  # for a subagent: of the conversation that started it
    awaits_tasks: bool = False  # the harness will call the model again when a background task ends

    @property
    def on_server(self) -> bool:
        """Whether the server keeps the history, so that `messages` are only the new ones."""
        return self.previous is not None or self.thread is not None

    @property
    def server_id(self) -> str | None:
        return self.previous or self.thread

    @property
    def wants_json(self) -> bool:
        """Whether a program will parse the reply's text."""
        body = self.body
        formats = [body.get("response_format"), body.get("output_format")]
        formats += [get(body.get(name), "format") for name in ("text", "output_config")]
        return any(get(each, "type") not in (None, "text") for each in formats)


@dataclass
class ParsedReply:
    messages: list[Message]  # in JSON form, as a caller would send them back
    id: str | None
    usage: Usage | None
    stop_reason: str | None
    response: Any  # all of it, as it was given


def route_of(path: str) -> Route | None:
    """What a POST to `path` asks for, if it carries a transcript that the guard can read."""
    tidy = "/" + "/".join(part for part in path.split("/") if part)
    return next((route for ending, route in _ROUTES.items() if tidy.endswith(ending)), None)


def calls_model(path: str) -> bool:
    """Whether a POST to `path`, which has no `Route`, makes a model work."""
    return bool(_UNGUARDED.search(path.rstrip("/")))


def loads(text: bytes) -> Any:
    """A faster `json.loads`. It falls back on that one, which alone accepts half of a surrogate pair."""
    try:
        return pydantic_core.from_json(text, cache_strings="keys")
    except ValueError:
        return json.loads(text)


def dumps(value: Any) -> bytes:
    """The reverse of `loads`. JavaScript agents cut emoji in half, which leaves such a surrogate."""
    try:
        return pydantic_core.to_json(value)
    except ValueError:
        return json.dumps(value).encode()


def parse_request(route: Route, body: Json) -> HostRequest:
    """Read the `body` of a request to `route`."""
    given = body.get(TRANSCRIPT_FIELDS[route.api]) or []
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    request = HostRequest(
        route.api, list(given), body, body.get("model"), body, side=route.side, ends_by_tool=True
    )

    request.has_tools = bool(body.get("tools") or body.get("functions"))
    for tool in blocks_of(body.get("tools")):
        name = get(get(tool, "function") or get(tool, "custom") or tool, "name")
        if isinstance(name, str):
            request.tool_names.append(name)

    if thread := body.get("thread"):
        request.previous = get(thread, "previous_message_id")
        request.thread = ""
    elif route.api == "responses":
        request.previous = body.get("previous_response_id")
        request.thread = get(body.get("conversation"), "id") or body.get("conversation")

    asks_for_no_reply = body.get("max_tokens") == 0 or body.get("generate") is False
    if asks_for_no_reply or get(body.get("prompt_cache_options"), "prewarm"):
        request.side = "other"
    return request


def parse_reply(api: Api, response: Any) -> ParsedReply:
    """Read a whole `response` of `api`, as JSON or as an SDK's object."""
    if api == "chat":
        messages = [get(choice, "message") for choice in (get(response, "choices") or ())[:1]]
    elif api == "responses":
        messages = get(response, "output") or []
    else:
        messages = [{"role": "assistant", "content": get(response, "content") or []}]
    sendable = [message for message in to_json(messages) if message]
    for message in sendable:
        calls = [call.get("function") for call in message.get("tool_calls") or ()]
        for holder in (message, *calls, *blocks_of(message.get("content"))):
            if isinstance(holder, dict):
                for key in _PARSED:
                    holder.pop(key, None)
        if not calls:
            message.pop("tool_calls", None)
    return ParsedReply(sendable, get(response, "id"), usage_in(response), stop_reason_of(response), response)


def final_step(
    request: HostRequest, reply: ParsedReply, model: str | None, tools: Mapping[str, Any]
) -> list[Message]:
    """The messages of the run's last step if the `reply` of `model` ends the run, and otherwise none."""
    reason = reply.stop_reason
    ending = ending_of(reason)
    if ending == "paused" or not (reply.messages or reason):
        return []
    messages = list(reply.messages)
    if len(spans(messages)) == 1:  # there is no reply among them, but the turn is over
        if messages:  # such as a changed setting, so the response is not empty
            reason = "no_reply"
            ending = "unknown"
        messages.append({"role": "assistant", "content": ""})
    if ending == "cut_off" and any(request.body.get(name) is not None for name in TOKEN_LIMITS):
        reason = CALLER_LIMIT
    elif ending == "cut_off" and reply.usage:
        # OpenAI gives the same stop reason for a full context as for a long reply.
        window = context_window(model or "")
        if window and reply.usage.input + reply.usage.output >= 0.99 * window:
            reason = "model_context_window_exceeded"
    # Without its stop reason, a whole answer with an open fence would be taken to be cut off.
    if ending != "complete" or (reason and has_open_fence(parse_message(messages[-1]).text)):
        messages[-1] = with_stop_reason(messages[-1], reason)

    steps = to_steps(messages, tools)
    if ends_turn(messages):
        if not request.has_tools and call_in_text(steps[-1].text, "", established=False):
            return []
        return messages
    calls = [call for step in steps for call in step.calls if not call.hosted]
    if request.ends_by_tool and calls and all(call.submits for call in calls):
        results = dict.fromkeys(call_ids(messages), "(This call was not run.)")
        return [*messages, *tool_results(request.api, results, messages)]
    return []


def with_stop_reason(message: Message, reason: str | None) -> Message:
    """`message` with its response's stop `reason`, since a run reads only messages."""
    return {**message, "finish_reason": reason, _MARKED: True}


def without_stop_reason(message: Message) -> Message:
    if not (isinstance(message, dict) and _MARKED in message):
        return message
    return {key: value for key, value in message.items() if key not in ("finish_reason", _MARKED)}


def own_reply(request: HostRequest, messages: list[Message]) -> ParsedReply:
    """A reply to `request` that holds `messages`, came from no provider and used no tokens."""
    response_id = f"guardrail_{uuid.uuid4().hex}"
    text = messages[0].get("content")
    if isinstance(text, str) and request.api == "anthropic":
        messages = [{"role": "assistant", "content": [{"type": "text", "text": text}]}]
    elif isinstance(text, str) and request.api == "responses":
        item = {"type": "message", "id": f"msg_{response_id}", "role": "assistant", "status": "completed"}
        messages = [{**item, "content": [{"type": "output_text", "text": text, "annotations": []}]}]
    response = wire.BODIES[request.api](messages, 0, request.model or "", 0, 0) | {"id": response_id}
    return parse_reply(request.api, response)


def tool_results(api: Api, texts: dict[str, str], reply: Sequence[Message] = ()) -> list[Message]:
    """The messages of `api` that give `texts`, by call id, as the results of the calls in `reply`."""
    if api == "chat":
        if reply and "" in texts and (legacy := get(reply[-1], "function_call")):  # it has no id
            return [{"role": "function", "name": get(legacy, "name"), "content": texts[""]}]
        return [{"role": "tool", "tool_call_id": call, "content": text} for call, text in texts.items()]
    if api == "responses":
        kinds = {call: get(item, "type") for item in reply for call in call_ids([item])}
        return [_output_item(kinds.get(call), call, text) for call, text in texts.items()]
    results = [{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in texts.items()]
    return [{"role": "user", "content": results}]


def _output_item(kind: str | None, call_id: str, text: str) -> Json:
    """For a call that was not run. The Responses API refuses an output of another `kind` than its call."""
    item = {"type": f"{kind}_output", "call_id": call_id, "output": text}
    if kind == "custom_tool_call":
        return item
    if kind == "apply_patch_call":
        return {**item, "status": "failed"}
    if kind == "shell_call":
        outcome = {"type": "exit", "exit_code": 1}
        return {**item, "output": [{"stdout": "", "stderr": text, "outcome": outcome}]}
    if kind == "computer_call":
        return {**item, "output": {"type": "computer_screenshot", "image_url": BLANK_IMAGE}}
    if kind == "local_shell_call":
        return {**item, "id": call_id}
    if kind == "mcp_approval_request":
        refusal = {"approval_request_id": call_id, "approve": False, "reason": text}
        return {"type": "mcp_approval_response", **refusal}
    return {**item, "type": "function_call_output"}


def call_ids(messages: Sequence[Message]) -> list[str]:
    """The ids of the calls in `messages` that the caller must answer."""
    return [request.id for message in messages for request in parse_message(message).requests]


def without_calls(api: Api, response: Any, denied: Collection[str]) -> Json:
    """A JSON copy of a whole `response` of `api`, without the calls whose ids are `denied`."""
    body: Json = to_json(response)
    if api == "chat":
        message = body["choices"][0]["message"]
        message["tool_calls"] = [call for call in message["tool_calls"] if call.get("id") not in denied]
    elif api == "responses":
        body["output"] = [item for item in body["output"] if set(call_ids([item])).isdisjoint(denied)]
    else:
        body["content"] = [block for block in body["content"] if block.get("id") not in denied]
    return body


def with_denied_calls(
    api: Api, messages: list[Message], reply: list[Message], denied: dict[str, str]
) -> list[Message]:
    """The caller's `messages` with the whole `reply` in place of its part, and the `denied` results."""
    made = set(call_ids(reply))
    end = len(messages)
    for span in reversed(spans(messages)):
        start = end - len(span.messages)
        results = list(span.messages[span.replies :])
        if results and not made.isdisjoint(call_ids(span.messages)):
            answered = {result.id for parsed in span.parsed for result in parsed.results}
            if not answered.isdisjoint(denied):  # the request is a retry, and has them already
                return messages
            added = tool_results(api, denied, reply)
            if api == "anthropic":  # all the results go in one message
                first = results.pop(0)
                added = [{**first, "content": [*added[0]["content"], *first["content"]]}]
            return [*messages[:start], *reply, *added, *results, *messages[end:]]
        end = start
    return messages
