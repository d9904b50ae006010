"""A sample of every item, block and stop reason that the installed SDKs declare, and of invented ones.

The types are found by introspection, so those of a later SDK are covered too.
"""

import collections.abc
import types
import typing
from dataclasses import dataclass, field
from typing import Annotated, Literal, Union, get_args, get_origin

import pydantic
import typing_extensions
from anthropic.types import beta as anthropic_types
from openai.types import chat as chat_types
from openai.types import responses as responses_types
from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
from openai.types.beta.beta_response_output_item import BetaResponseOutputItem
from openai.types.chat.chat_completion import Choice
from openai.types.responses.response import IncompleteDetails

CALL_ID = "call_sample"
TEXT = "A sample."
INVENTED = "hologram"


@dataclass(frozen=True)
class Case:
    """One exchange. All of it is JSON, in the form that a caller sends back."""

    name: str
    api: str  # chat, responses or anthropic
    reply: list  # the messages or items of the provider's response
    after: list = field(default_factory=list)  # what the caller adds before its next request
    stop_reason: str | None = None  # None: the usual one for such a reply

    def __str__(self):
        return f"{self.api}-{self.name}"

    def response(self, number=1):
        """The body of the provider's response."""
        return _BODIES[self.api](self, number)


def members(annotation):
    """The alternatives of a union, without its wrappers."""
    annotation = getattr(annotation, "__value__", annotation)
    origin = get_origin(annotation)
    if origin in (Annotated, typing_extensions.Required, typing_extensions.NotRequired):
        return members(get_args(annotation)[0])
    if origin in (Union, types.UnionType):
        return [member for part in get_args(annotation) for member in members(part)]
    return [] if annotation is type(None) else [annotation]


def literals(annotation):
    """The values that a union of literals allows."""
    return [value for one in members(annotation) if get_origin(one) is Literal for value in get_args(one)]


def fields_of(declared):
    """Each field's annotation, and whether it is required. Empty for a type that has no fields."""
    if isinstance(declared, type) and issubclass(declared, pydantic.BaseModel):
        declared.model_rebuild()
        return {f.alias or name: (f.annotation, f.is_required()) for name, f in declared.model_fields.items()}
    if typing_extensions.is_typeddict(declared):
        hints = typing_extensions.get_type_hints(declared, include_extras=True)
        return {name: (hint, get_origin(hint) is typing_extensions.Required) for name, hint in hints.items()}
    return {}


def sample(annotation, name=""):
    """A JSON value of this type, with its required fields and those that identify it."""
    if values := literals(annotation):
        return "completed" if "completed" in values else values[0]
    declared = members(annotation)[0]
    if fields := fields_of(declared):
        wanted = {key: hint for key, (hint, required) in fields.items() if required or key in _IDENTIFYING}
        return {key: sample(hint, key) for key, hint in wanted.items()}
    if get_origin(declared) in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [sample(get_args(declared)[0])]
    if declared is str:
        return _STRINGS.get(name, TEXT)
    if declared in (bool, int, float):
        return declared(0)
    return {} if get_origin(declared) or declared in (object, typing.Any) else TEXT


def by_type(*unions):
    """One sample for each value of `type` in these unions."""
    found = {}
    for declared in (member for union in unions for member in members(union)):
        if "type" in fields_of(declared):
            made = sample(declared)
            found.setdefault(made["type"], made)
    return found


_IDENTIFYING = ("type", "call_id")
_STRINGS = {"call_id": CALL_ID, "tool_use_id": CALL_ID, "id": CALL_ID, "name": "lookup", "arguments": "{}"}


def answer(api, text="Done.", number=0):
    """A plain answer."""
    if api == "responses":
        content = [{"type": "output_text", "text": text, "annotations": []}]
        ids = {"type": "message", "id": f"msg_sample_{number}", "status": "completed"}
        return {**ids, "role": "assistant", "content": content}
    return {"role": "assistant", "content": text if api == "chat" else [{"type": "text", "text": text}]}


def _responses_cases():
    invented = {INVENTED: {"type": INVENTED, "id": CALL_ID, "frames": [TEXT]}}
    for kind in (f"{INVENTED}_call", f"{INVENTED}_call_output"):
        invented[kind] = {"type": kind, "id": CALL_ID, "call_id": CALL_ID, "output": TEXT}
    outputs = by_type(responses_types.ResponseOutputItem, BetaResponseOutputItem) | invented
    inputs = by_type(responses_types.ResponseInputItemParam, BetaResponseInputItemParam) | invented

    def result_of(kind, items):
        found = items.get(f"{kind}_output") or items.get(f"{kind.removesuffix('_call')}_output")
        if kind.endswith("_request"):
            found = items[f"{kind.removesuffix('_request')}_response"] | {"approval_request_id": CALL_ID}
        # A result's own id is no call's, unless that is all that it has to name its call by.
        names_call = found and ("call_id" in found or "approval_request_id" in found)
        return found | {"id": "result_sample"} if names_call else found

    for kind, item in outputs.items():
        if kind.endswith(("_output", "_response")):
            continue  # each comes with its call
        if result := result_of(kind, inputs):
            if kind != "program" and not kind.startswith(("clock", "multi_agent")):
                side = {"execution": "client"} if "execution" in item else {}
                yield Case(kind, "responses", [item | side], [result | side])
            if not kind.endswith("_request") and (result := result_of(kind, outputs)):
                side = {"execution": "server"} if "execution" in item else {}
                yield Case(f"{kind}-hosted", "responses", [item | side, result | side, answer("responses")])
            continue
        yield Case(f"{kind}-then-answer", "responses", [item, answer("responses")])
        if kind != "reasoning":  # the API refuses it alone
            yield Case(kind, "responses", [item])
    call = {"type": "function_call", "id": "fc_sample", "call_id": "c", "name": "grep", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": TEXT}
    for kind in sorted(inputs.keys() - outputs.keys()):
        yield Case(f"input-{kind}", "responses", [call], [result, inputs[kind]])
    yield Case(f"input-{INVENTED}", "responses", [call], [result, invented[INVENTED], _user(TEXT)])
    parts = by_type(responses_types.ResponseFunctionCallOutputItemParam) | {INVENTED: {"type": INVENTED}}
    for kind, part in parts.items():
        yield Case(f"result-{kind}", "responses", [call], [result | {"output": [part]}])
        yield Case(f"user-{kind}", "responses", [call], [result, _user([part])])
    yield Case(f"part-{INVENTED}", "responses", [answer("responses") | {"content": [{"type": INVENTED}]}])
    reasons = literals(responses_types.ResponseStatus) + _incomplete_reasons()
    for reason in (*reasons, INVENTED):
        yield Case(f"stop-{reason}", "responses", [answer("responses", "Half an")], stop_reason=reason)


def _anthropic_cases():
    invented = {INVENTED: {"type": INVENTED, "frames": [TEXT]}}
    outputs = by_type(anthropic_types.BetaContentBlock) | invented
    text = {"type": "text", "text": "Done."}
    use = {"type": "tool_use", "id": CALL_ID, "name": "grep", "input": {}}
    result = {"type": "tool_result", "tool_use_id": CALL_ID, "content": TEXT}
    calling = [{"role": "assistant", "content": [use]}]

    def case(name, *blocks, **more):
        return Case(name, "anthropic", [{"role": "assistant", "content": list(blocks)}], **more)

    for kind, block in outputs.items():
        if kind == "tool_use":
            yield case(kind, block, after=[_user([result])])
        elif kind.endswith("_tool_use"):
            yield case(kind, block, stop_reason="pause_turn")
        elif kind.endswith("_tool_result"):
            call = outputs["mcp_tool_use" if kind.startswith("mcp") else "server_tool_use"]
            yield case(kind, call, block)
            yield case(f"{kind}-then-answer", call, block, text)
        else:
            yield case(f"{kind}-then-answer", block, text)
            if "thinking" not in kind:  # the API refuses it alone
                yield case(kind, block, stop_reason="compaction" if kind == "compaction" else None)
    inputs = by_type(anthropic_types.BetaContentBlockParam)
    for kind in (*sorted(inputs.keys() - outputs.keys() - {"tool_result"}), INVENTED):
        block = (inputs | invented)[kind]
        role = "system" if kind.startswith("tool_") else "user"
        yield Case(
            f"input-{kind}", "anthropic", calling, [_user([result]), {"role": role, "content": [block]}]
        )
    (listed,) = (one for one in members(_field(anthropic_types.BetaToolResultBlockParam)) if one is not str)
    for kind, block in (by_type(get_args(listed)[0]) | invented).items():
        yield Case(f"result-{kind}", "anthropic", calling, [_user([result | {"content": [block]}])])
    yield Case("system", "anthropic", calling, [_user([result]), {"role": "system", "content": TEXT}])
    program = outputs["server_tool_use"] | {"id": "srvtoolu_sample", "name": "code_execution"}
    caller = {"type": "code_execution_20260120", "tool_id": "srvtoolu_sample"}
    yield case("programmatic-call", program, use | {"caller": caller}, after=[_user([result])])
    for reason in (*literals(anthropic_types.BetaStopReason), INVENTED):
        yield case(f"stop-{reason}", text | {"text": "Half an"}, stop_reason=reason)
    yield case("empty-refusal", stop_reason="refusal")


def _chat_cases():
    def case(name, after=(), stop_reason=None, **fields):
        reply = {"role": "assistant", "content": None, **fields}
        return Case(name, "chat", [reply], list(after), stop_reason)

    result = {"role": "tool", "tool_call_id": CALL_ID, "content": TEXT}
    calls = by_type(chat_types.ChatCompletionMessageToolCallUnion)
    for kind, call in (calls | {INVENTED: {"type": INVENTED, "id": CALL_ID, INVENTED: {}}}).items():
        yield case(f"call-{kind}", [result], tool_calls=[call])
    for name, (annotation, _) in fields_of(chat_types.ChatCompletionMessage).items():
        if name == "function_call":
            legacy = {"role": "function", "name": "lookup", "content": TEXT}
            yield case(name, [legacy], "function_call", function_call=sample(annotation))
        elif name not in ("role", "tool_calls"):
            yield case(name, **{"content": "", name: sample(annotation)})
    yield case(f"field-{INVENTED}", content="", **{INVENTED: {"frames": [TEXT]}})
    yield case(f"part-{INVENTED}", content=[{"type": INVENTED}])
    parts = by_type(chat_types.ChatCompletionContentPartParam) | {INVENTED: {"type": INVENTED}}
    for kind, part in parts.items():
        yield case(f"user-{kind}", [result, _user([part])], tool_calls=[calls["function"]])
    for reason in (*literals(Choice.model_fields["finish_reason"].annotation), INVENTED):
        yield case(f"stop-{reason}", content="Half an", stop_reason=reason)
    yield case("empty-filtered", stop_reason="content_filter")


def _user(content):
    return {"role": "user", "content": content}


def _field(declared):
    return fields_of(declared)["content"][0]


def _incomplete_reasons():
    return literals(IncompleteDetails.model_fields["reason"].annotation)


def _chat_body(case, number):
    reason = case.stop_reason or ("tool_calls" if case.after else "stop")
    return {
        "id": f"chatcmpl-{number}",
        "object": "chat.completion",
        "created": 1,
        "model": "m",
        "choices": [{"index": 0, "message": case.reply[0], "finish_reason": reason}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110},
    }


def _responses_body(case, number):
    reason = case.stop_reason or "completed"
    is_status = reason in literals(responses_types.ResponseStatus)
    return {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "model": "m",
        "status": reason if is_status else "incomplete",
        "incomplete_details": None if is_status else {"reason": reason},
        "output": case.reply,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 100,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": 10,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": 110,
        },
    }


def _anthropic_body(case, number):
    return {
        "id": f"msg_{number}",
        "type": "message",
        "model": "m",
        **case.reply[0],
        "stop_reason": case.stop_reason or ("tool_use" if case.after else "end_turn"),
        "stop_sequence": None,
        "usage": {"input_tokens": 100, "output_tokens": 10},
    }


_BODIES = {"chat": _chat_body, "responses": _responses_body, "anthropic": _anthropic_body}
CASES = [*_chat_cases(), *_responses_cases(), *_anthropic_cases()]
