"""What each provider refuses. They do not use the guard's parser, so that they can catch its faults.

A scripted thinking block has a signature that binds it to its text and to all before it, as Anthropic's do.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from itertools import cycle, pairwise
from typing import Any

from guardrail.errors import GuardrailError
from guardrail.trajectory.messages import Json, to_json

MAX_CACHE_MARKS = 4
_SCRIPTED_REASONING = re.compile(r"rs_scripted_\d+$")
_OPENAI_ROLES = ("system", "developer", "user", "assistant")
_CALLS = (
    *("function_call", "custom_tool_call", "computer_call"),
    *("local_shell_call", "shell_call", "apply_patch_call"),
)
THINKING = ("thinking", "redacted_thinking")
_MEANING = ("type", "text", "id", "name", "input", "tool_use_id", "source")


class InvalidTranscript(GuardrailError):
    """The provider would answer these messages with a 400."""


def check_chat(messages: Sequence[Any], *, alternate: bool = False) -> None:
    """Raise `InvalidTranscript` unless OpenAI's Chat Completions accepts these messages.

    Args:
        messages: The request's messages.
        alternate: Also require, as Gemma's and Mistral's chat templates do, that the user and the
            assistant take turns. Tool calls and their results do not count as turns.
    """
    listed = _listed(messages)
    waiting: list[str] = []
    for at, message in enumerate(listed):
        role = message.get("role")
        content = message.get("content")
        if role == "tool":
            _need(message.get("tool_call_id") in waiting, at, "a tool message answers no call just before it")
            _need(content is not None, at, "a tool message has no content")
            waiting.remove(message["tool_call_id"])
            continue
        _need(role in (*_OPENAI_ROLES, "function"), at, f"unknown role {role!r}")
        _need(not waiting, at, f"a {role} message comes before the results of {waiting}")
        waiting = [call.get("id") for call in message.get("tool_calls") or ()]
        _need(role == "assistant" or not waiting, at, "only the assistant calls tools")
        _need(message.get("tool_calls") != [], at, "tool_calls is an empty list")
        instead = any(message.get(key) for key in ("tool_calls", "function_call", "refusal", "audio"))
        _need(content is not None or instead or role == "function", at, "a message has no content")
    _need(not waiting, len(messages) - 1, f"no results for {waiting}")
    if alternate:
        spoken = [(at, message["role"]) for at, message in enumerate(listed) if not message.get("tool_calls")]
        turns = [(at, role) for at, role in spoken if role in ("user", "assistant")]
        for (at, role), expected in zip(turns, cycle(("user", "assistant"))):
            _need(role == expected, at, "the roles user and assistant must alternate")


def check_responses(items: Sequence[Any]) -> None:
    """Raise `InvalidTranscript` unless OpenAI's Responses accepts `items` as its input."""
    listed = _listed(items)
    waiting: list[str] = []  # calls that the caller must answer
    has_references = any(item.get("type") == "item_reference" for item in listed)  # one may be a call
    ids: set[str] = set()
    for at, (item, after) in enumerate(pairwise([*listed, {"role": "user"}])):
        kind = item.get("type") or "message"
        own_id = item.get("id") or ""
        if kind != "local_shell_call_output":  # its id is that of its call
            _need(own_id not in ids, at, f"the id {own_id} is used twice")
            if own_id:
                ids.add(own_id)
        if kind == "message":
            role = item.get("role")
            _need(role in _OPENAI_ROLES, at, f"unknown role {role!r}")
            _need(item.get("content") is not None, at, "a message has no content")
            _need(role == "assistant" or not waiting, at, f"a message comes before the outputs of {waiting}")
        elif kind == "reasoning":
            own = after.get("role", "assistant") == "assistant" and not _is_output(after)
            if _SCRIPTED_REASONING.match(own_id):
                own = own and (after.get("id") or own_id).endswith(own_id)
            _need(own, at, "a reasoning item lacks the item that followed it")
        elif kind == "mcp_approval_response":
            _need(item.get("approval_request_id") in ids, at, "an approval answers no request")
        elif kind.removesuffix("_output") in _CALLS and _is_output(item):
            call_id = item.get("call_id") or own_id
            _need(call_id in waiting or has_references, at, "an output answers no call")
            _need(kind.startswith("apply") or item.get("output") is not None, at, "an item has no output")
            if call_id in waiting:
                waiting.remove(call_id)
        elif kind in _CALLS:
            waiting.append(item.get("call_id") or "")
        if kind != "reasoning" and (reasoning := _SCRIPTED_REASONING.search(own_id)):
            _need(at and listed[at - 1].get("id") == reasoning[0], at, "an item lacks its reasoning item")
    _need(not waiting, len(items) - 1, f"no outputs for {waiting}")


def check_anthropic(messages: Sequence[Any], *, thinking: bool = False, drop_block: bool = False) -> None:
    """Raise `InvalidTranscript` unless Anthropic's Messages accepts these messages.

    Args:
        messages: The request's messages.
        thinking: Thinking is enabled, so an open tool turn must begin with a thinking block.
        drop_block: The request carries `drop_block`. Without it, a `ScriptedModel`'s thinking is bound
            to the messages before it.
    """
    listed = _listed(messages)
    waiting: list[str] = []
    ids: list[str] = []
    opens = listed[0].get("role") == "user" or _of_type(listed[0], "compaction")
    _need(opens, 0, "the first message is not the user's")
    for at, message in enumerate(listed):
        _check_blocks(message, at)
        if at:
            _check_order(listed, at)
        answered = [block.get("tool_use_id") for block in _of_type(message, "tool_result")]
        _need(sorted(answered, key=str) == sorted(waiting), at, f"results for {answered}, not for {waiting}")
        waiting = [block["id"] for block in _of_type(message, "tool_use")]
        ids += waiting
    last = len(listed) - 1
    _need(not waiting, last, f"no results for {waiting}")
    _need(len(ids) == len(set(ids)), last, "a tool_use id is used twice")
    marks = sum(bool(block.get("cache_control")) for message in listed for block in blocks(message))
    _need(marks <= MAX_CACHE_MARKS, last, f"{marks} cache_control marks; at most {MAX_CACHE_MARKS}")
    opening = None  # of the open turn: the first reply since the user last spoke alone
    for at, message in enumerate(listed[:-1]):
        if _of_type(message, "tool_use"):
            opening = opening or at
        elif message["role"] == "assistant":
            opening = None
    if thinking and opening is not None and listed[-1]["role"] != "assistant":
        first = blocks(listed[opening])[0]
        _need(first["type"] in THINKING, opening, "an open tool turn lacks its opening thinking block")
    if fault := broken_binding(listed, drop_block):
        _need(False, *fault)


def _check_blocks(message: Json, at: int) -> None:
    role = message.get("role")
    content = blocks(message)
    kinds = [block.get("type") for block in content]
    _need(role in ("user", "assistant", "system"), at, f"unknown role {role!r}")
    _need(content or message.get("output_config"), at, "a message has no content")
    foreign = ("tool_result",) if role == "assistant" else ("tool_use", *THINKING)
    _need(not set(kinds) & set(foreign), at, f"a block that the {role} cannot send")
    results = _of_type(message, "tool_result")
    _need(content[: len(results)] == results, at, "tool results must come first")
    nested = [result for result in results if isinstance(result.get("content"), list)]
    for block in (block for holder in (message, *nested) for block in _of_type(holder, "text")):
        _need((block.get("text") or "").strip(), at, "a text block is empty")
    for block in _of_type(message, "thinking"):
        _need(block.get("signature"), at, "a thinking block has no signature")


def _check_order(messages: list[Json], at: int) -> None:
    """What may follow a system message, and a call that a program made."""
    before = messages[at - 1]
    message = messages[at]
    if message["role"] == "system":
        paused = before["role"] == "assistant" and blocks(before)[-1].get("type") != "text"
        _need(before["role"] != "assistant" or paused, at, "a system message must follow the user's turn")
    if message["role"] != "user":
        return
    _need(before["role"] != "system", at, "only the assistant may follow a system message")
    reply = next((earlier for earlier in reversed(messages[:at]) if earlier["role"] == "assistant"), {})
    callers = [(call.get("caller") or {}).get("type", "direct") for call in _of_type(reply, "tool_use")]
    if any(caller != "direct" for caller in callers):
        only_results = blocks(message) == _of_type(message, "tool_result")
        _need(only_results, at, "only tool results may answer a programmatic tool call")


def _of_type(message: Json, kind: str) -> list[Json]:
    return [block for block in blocks(message) if block.get("type") == kind]


def _is_output(item: Json) -> bool:
    return str(item.get("type")).endswith("_output")


def _listed(messages: Sequence[Any]) -> list[Json]:
    listed: list[Json] = to_json(list(messages))
    _need(listed, 0, "there are no messages")
    for at, message in enumerate(listed):
        _need(isinstance(message, dict), at, "not a message")
    return listed


def _need(holds: object, at: int, cause: str) -> None:
    if not holds:
        raise InvalidTranscript(f"messages[{at}]: {cause}")


def blocks(message: Json) -> list[Json]:
    content = message.get("content") or []
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if isinstance(content, list):
        return content
    return [content]


def sign(messages: list[Json], thought: str) -> str:
    """The signature of a thought that opens the reply to `messages`."""
    opening = {"role": "assistant", "content": [{"type": "thinking", "thinking": thought}]}
    *_, (_, _, prefix, previous) = _thoughts([*messages, opening])
    return f"scripted.{_digest(thought)}.{prefix}.{previous}"


def broken_binding(messages: list[Json], drop_block: bool) -> tuple[int, str] | None:
    """The place and cause of the first scripted thinking block that no longer fits."""
    for at, block, prefix, previous in _thoughts(messages):
        if not block.get("signature", "").startswith("scripted."):
            continue
        _, text, signed_prefix, signed_previous = block["signature"].split(".")
        if text != _digest(block["thinking"]):
            return at, "a thinking block was changed"
        if prefix != signed_prefix and not drop_block:
            return at, "the messages before a thinking block have changed"
        if previous not in ("", signed_previous) and not drop_block:
            return at, "thinking was dropped from the middle of the history"
    return None


def _thoughts(messages: list[Json]) -> Iterator[tuple[int, Json, str, str]]:
    """Each thinking block, with digests of the other blocks before it and of the thought before it."""
    prefix = ""
    previous = ""
    for at, message in enumerate(messages):
        for block in blocks(message):
            if block.get("type") in THINKING:
                yield at, block, prefix, previous
                previous = _digest(prefix + block.get("thinking", ""))
            else:
                prefix = _digest(json.dumps([prefix, message["role"], _meaning(block)], sort_keys=True))


def _meaning(block: Json) -> list[Any]:
    """What the model reads of a block: cache marks and a string's form as a block do not count."""
    return [*(block.get(key) for key in _MEANING), *map(_meaning, blocks(block))]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
