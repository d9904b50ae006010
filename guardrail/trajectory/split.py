"""Cut a list of messages into steps.

That takes knowing who speaks in the user's role: a person, a harness, the guard, or a command's output.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from guardrail.trajectory.acts import asks_person, describe
from guardrail.trajectory.messages import (
    TEXT_BLOCKS,
    Message,
    ParsedMessage,
    ToolRequest,
    ToolResult,
    arguments_of,
    blocks_of,
    ending_of,
    get,
    parse_message,
)
from guardrail.trajectory.step import TASK_LIMIT, Call, Kind, ReplyEnding, Step

RUN_BY_PROVIDER = "run by the provider"


@dataclass(slots=True)
class Span:
    """A reply and everything up to the next one. The span before the first reply has no reply."""

    messages: list[Message] = field(default_factory=list)
    parsed: list[ParsedMessage] = field(default_factory=list)
    replies: int = 0  # how many of the messages make up the reply


class ParsedStep(NamedTuple):
    """A span's step, and what the span says of the steps to come."""

    step: Step
    length: int  # messages in the reply and its results; the rest of the span merely follows
    person_texts: tuple[str, ...]  # a person's messages after the reply
    style: str  # how the run has called tools so far: "", "fenced" or "native"
    open: bool  # a call still lacks its result, or the provider has paused the turn


def spans(messages: Sequence[Message]) -> list[Span]:
    """Cut `messages` into the opening, which may be empty, and then one span for each reply."""
    span = Span()
    found = [span]
    for message in messages:
        parsed = parse_message(message)
        if span.replies == len(span.parsed) > 0 and _continues(span, parsed):
            span.replies += 1
        elif parsed.role == "assistant":
            span = Span(replies=1)
            found.append(span)
        span.messages.append(message)
        span.parsed.append(parsed)
    return found


def parse(span: Span, prompt: str, style: str, tools: Mapping[str, Kind]) -> ParsedStep:
    """Read one span. It needs nothing from later ones, so a live run and its replay agree.

    Args:
        span: A reply and what follows it.
        prompt: What a person said before the reply.
        style: How the run has called tools so far: "", "fenced" or "native".
        tools: The kinds of the user's own tools.
    """
    reply = _joined(span.parsed[: span.replies])
    after = span.parsed[span.replies :]
    results = []
    length = span.replies
    for number, message in enumerate(after, 1):
        if message.results:
            results += message.results
            length = span.replies + number

    calls = []
    hosted_results = list(reply.hosted_results)
    for part in span.parsed[: span.replies]:  # by part, which keeps the two sorts of call in their order
        for request in part.hosted_requests:
            calls.append(_as_hosted(_call(request, hosted_results, tools), tools))
        for request in part.requests:
            calls.append(_call(request, results, tools))
    text = reply.text
    if reply.requests:
        style = "native"
    elif style != "native" and after and after[0].role == "user":
        written = call_in_text(text, after[0].text, established=style == "fenced")
        if written:
            tool, arguments, text = written
            calls.append(describe(tool, arguments, after.pop(0).text, False, tools))
            style = "fenced"
            length = span.replies + 1

    ending = _ending(reply, calls, span)
    step = Step(
        text=text,
        reasoning=reply.reasoning,
        calls=tuple(calls),
        prompt=prompt[:TASK_LIMIT],
        cut_off=ending == "cut_off",
        usage=reply.usage,
        ending=ending,
        opaque=reply.opaque,
        has_stop_reason=reply.has_stop_reason,
    )
    person_texts = person_texts_in(after)
    is_open = ending == "paused" and not person_texts
    answers = []  # a person's, to a tool that asks
    for call in calls:
        if call.result is None:
            is_open = is_open or not call.hosted
        elif asks_person(call.name, tools):
            answers.append(call.result)
    return ParsedStep(step, length, (*answers, *person_texts), style, is_open)


def _joined(parts: Sequence[ParsedMessage]) -> ParsedMessage:
    """The items of one reply as one message."""
    if len(parts) == 1:
        return parts[0]
    reply = ParsedMessage("assistant")
    reply.text = "\n".join(part.text for part in parts if part.text)
    reply.reasoning = "\n".join(part.reasoning for part in parts if part.reasoning)
    for part in parts:
        reply.requests += part.requests
        reply.hosted_results += (*part.hosted_results, *part.results)
        reply.opaque += part.opaque
        reply.usage = reply.usage or part.usage
        reply.in_program |= part.in_program
        reply.has_stop_reason |= part.has_stop_reason
        if part.ending != "complete" and reply.ending != "stopped":
            reply.ending = part.ending
    return reply


def ends_turn(response: Sequence[Message]) -> bool:
    """Whether `response`, the messages of one response, leaves nothing to answer and nothing to resume."""
    steps = [parse(span, "", "", {}).step for span in spans(response)[1:]]
    if not steps or any(call.result is None and not call.hosted for step in steps for call in step.calls):
        return False
    # Any result in a response is the provider's own.
    return steps[-1].ending != "paused" and ending_of(get(response[-1], "finish_reason")) != "paused"


def ends_in_answer(messages: Sequence[Message]) -> bool:
    """A guess from the last of `messages` alone, for a transcript that could not be read."""
    if not messages or get(messages[-1], "role") != "assistant" or get(messages[-1], "tool_calls"):
        return False
    return all(get(block, "type") != "tool_use" for block in blocks_of(get(messages[-1], "content")))


def person_texts_in(messages: Sequence[ParsedMessage]) -> tuple[str, ...]:
    """The text of each of `messages` that a person wrote."""
    return tuple([_without_context(message.text) for message in messages if is_person(message)])


def _without_context(text: str) -> str:
    """Claude Code joins private notes and Git's log to a request, but they are no part of it."""

    def keep_words(context: re.Match[str]) -> str:
        if not _PERSON_BREAKS_IN.search(context[0]):
            return ""
        return context[0]

    words = _CONTEXT.sub(keep_words, text)
    if words == text:
        return text
    return words.strip()


def to_steps(messages: Sequence[Message], tools: Mapping[str, Kind] | None = None) -> list[Step]:
    """The steps of `messages`, a whole transcript. `tools` gives the kinds of your own tools."""
    opening, *rest = spans(messages)
    person_texts = person_texts_in(opening.parsed)
    style = ""
    steps = []
    for span in rest:
        parsed = parse(span, prompt_from(person_texts), style, tools or {})
        person_texts = parsed.person_texts
        style = parsed.style
        steps.append(parsed.step)
    return steps


def prompt_from(person_texts: Sequence[str]) -> str:
    """`person_texts` as one text. If it is too long, the latest part comes first: hosts put the task last."""
    joined = "\n".join(person_texts)
    if len(joined) <= TASK_LIMIT:
        return joined
    return "\n".join(reversed(person_texts))


def _continues(span: Span, parsed: ParsedMessage) -> bool:
    """Whether a message is part of the reply before it, as Responses items are."""
    last = span.parsed[-1]
    if not parsed.item:
        return parsed.role == "assistant" and last.item == "reasoning"
    if parsed.role == "tool":  # the output of a hosted call may not say that it is one
        hosted = {request.id for part in span.parsed for request in part.hosted_requests}
        return parsed.results[0].id in hosted
    if last.item and last.item != "message":
        return True
    if parsed.item == "message":
        return last.item == "message"
    return not last.requests


def _ending(reply: ParsedMessage, calls: Sequence[Call], span: Span) -> ReplyEnding:
    """How the reply ended. A caller seldom keeps the stop reason, so a pause is also told by the content."""
    if reply.ending != "complete":
        return reply.ending
    if reply.in_program or ("compaction" in reply.opaque and not (calls or reply.text)):
        return "paused"
    for call in calls:
        if call.hosted and call.result is None:  # the provider is still at it, unless an answer follows
            content = get(span.messages[span.replies - 1], "content")
            last = blocks_of(content)[-1:]
            ends_in_text = isinstance(content, str) or any(get(b, "type") in TEXT_BLOCKS for b in last)
            if ends_in_text and all(call.hosted for call in calls):
                return "complete"
            return "paused"
    return "complete"


def take_result(request: ToolRequest, results: list[ToolResult]) -> ToolResult | None:
    """Remove the result of `request` from `results`. Some servers give every call the same id, or none."""
    for at, result in enumerate(results):
        if result.id == request.id or not result.id or not request.id:
            return results.pop(at)
    return None


def _call(request: ToolRequest, results: list[ToolResult], tools: Mapping[str, Kind]) -> Call:
    result = take_result(request, results)
    if not result:
        return describe(request.name, arguments_of(request), None, False, tools)
    return describe(request.name, arguments_of(request), result.text, result.is_error, tools)


def _as_hosted(call: Call, tools: Mapping[str, Kind]) -> Call:
    """A call that the provider ran touched none of our files, so restoring them does not undo it."""
    harmless = call.name in tools or call.kind in ("read", "search")
    side_effect = call.side_effect
    if not (side_effect or harmless):
        side_effect = RUN_BY_PROVIDER
    return replace(call, hosted=True, files=(), edited=(), submits=False, side_effect=side_effect)


# Anything not known to be a notice counts as a person, since a person's words are never dropped.
_NOTICE = re.compile(
    r"\s*(?:\[guardrail\]|<(?:system_warning|environment_context|returncode|warning)>"
    r"|<(?:user_instructions|turn_aborted|task-notification|subagent_notification)>|# AGENTS\.md instructions"
    r"|Please always provide EXACTLY ONE action|Format error:|Tool call error:|Invalid tool payload"
    r"|Please continue working on the task on whatever approach|SYSTEM WARNING:|litellm\.\w+Error"
    r"|Your output was not formatted correctly|No \w+ code block was found|Could not extract function"
    r"|The last command <command>|Stop hook feedback:|Previous response had parsing errors:"
    r"|Another language model started to solve this problem|Attached media from tool result:"
    r"|Continue if you have next steps, or stop and ask|What did we do so far\?\Z)"
)
# Claude Code joins these to whatever else the message holds, which may be a person's own words.
_PREAMBLE = re.compile(
    r"\s*(?:<(system-reminder|local-command-\w+|command-(?:name|message|args))>.*?(?:</\1>|\Z)"
    r"|Tool loaded\.)",
    re.DOTALL,
)
_CONTEXT = re.compile(r"^<(system-reminder|local-command-\w+)>.*?</\1>", re.DOTALL | re.MULTILINE)
_SKILL = "Base directory for this skill:"
_PERSON_BREAKS_IN = re.compile(
    r"The user sent a new message while you were working|\[Request interrupted by user"
)
_OUTPUT = re.compile(
    r"<returncode>|<output>|^\W{0,3}(?:observation|(?:code |test |command )?output|stdout|stderr"
    r"|execution (?:result|logs)|exit[ _]?(?:code|status)|return[ _]?code)\b"
    r"|^Traceback \(most recent|^\(Open file:|^bash-\$",
    re.IGNORECASE | re.MULTILINE,
)
_FENCE = re.compile(r"^[ \t]{0,8}```([\w+-]{0,40})[ \t]{0,8}\r?$", re.MULTILINE)
_TOOL_OF_FENCE = dict.fromkeys(("bash", "sh", "shell", "zsh", "console", "mswea_bash_command"), "bash") | {
    "": "bash",
    "py": "python",
    "python": "python",
}


def is_notice(text: str) -> bool:
    """Whether `text`, a user message's, comes from a harness or from the guard."""
    start = 0
    while preamble := _PREAMBLE.match(text, start):
        start = preamble.end()
    if start or text.startswith(_SKILL):
        rest = text[start:].strip()
        return (not rest or rest.startswith(_SKILL)) and not _PERSON_BREAKS_IN.search(text)
    return bool(_NOTICE.match(text))


def is_person(message: ParsedMessage) -> bool:
    """Whether `message`, which is not a fenced command's output, holds a person's words."""
    spoken = message.role == "user" or (message.role == "tool" and bool(message.text))
    return spoken and not is_notice(message.text)


def call_in_text(reply: str, answer: str, established: bool) -> tuple[str, dict[str, str], str] | None:
    """The tool, arguments and remaining prose of a call that `reply` makes in Terminus's JSON or a fence.

    `answer` and `established` are as for `fenced_call`.
    """
    if '"commands"' in reply:
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            sent, _ = json.JSONDecoder().raw_decode(reply, reply.index("{"))
            keys = "".join(command["keystrokes"] for command in sent["commands"])
            prose = f"{sent['analysis']}\n{sent['plan']}"
            if keys or not sent.get("task_complete"):  # or else it only says that it is done
                return "bash", {"keystrokes": keys}, prose
    if "```" in reply and (fenced := fenced_call(reply, answer, established)):
        tool, command, prose = fenced
        argument = "command" if tool == "bash" else "code"
        return tool, {argument: command}, prose
    return None


def has_open_fence(text: str) -> bool:
    """Whether `text` ends inside a code block."""
    return text.count("```") % 2 == 1 and f"\n{text}".count("\n```") % 2 == 1


def fenced_call(reply: str, answer: str, established: bool) -> tuple[str, str, str] | None:
    """The tool, the command and the remaining prose, if `answer` is the output of a fence in `reply`.

    A shell fence always counts. Other code is often only shown to a person, so it counts only if the
    answer looks like output, or if `established` says that the run has used fenced commands before.
    """
    reads_as_output = bool(_OUTPUT.search(answer[:300]) or _OUTPUT.search(answer[-300:]))
    if is_notice(answer) and not reads_as_output and not answer.startswith("The last command"):
        return None
    marks = list(_FENCE.finditer(reply))
    if len(marks) % 2 and reads_as_output:  # small models often end without closing the fence
        reply = reply.removesuffix("```") + "\n```"
        marks = list(_FENCE.finditer(reply))
    fences = [(a, b) for a, b in zip(marks[::2], marks[1::2], strict=False) if a[1] in _TOOL_OF_FENCE]
    shell = [(a, b) for a, b in fences if a[1] and _TOOL_OF_FENCE[a[1]] == "bash"]
    if not shell and not (fences and (established or reads_as_output)):
        return None
    opening, closing = (shell or fences)[-1]
    prose = reply[: opening.start()] + reply[closing.end() :]
    return _TOOL_OF_FENCE[opening[1]], reply[opening.end() : closing.start()].strip(), prose.strip()
