"""Cut a list of messages into steps.

That takes knowing who speaks in the user's role: a person, a harness, the guard, or a command's output.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from guardrail.trajectory.acts import asks_person, describe
from guardrail.trajectory.content import TEXT_BLOCKS, blocks_of, get
from guardrail.trajectory.dialects import (
    Message,
    ParsedMessage,
    ToolRequest,
    ToolResult,
    arguments_of,
    ending_of,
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


@dataclass(frozen=True, slots=True)
class ParsedStep:
    """A span's step, and what the span says of the steps to come."""

    step: Step
    length: int  # messages in the reply and its results; the rest of the span merely follows
    person_texts: tuple[str, ...]  # a person's messages after the reply
    style: str  # how the run has called tools so far: "", "fenced" or "native"
    open: bool  # a call still lacks its result, or the provider has paused the turn


def spans(messages: Sequence[Message]) -> list[Span]:
    """Cut `messages` into the opening, which may be empty, and then one span for each reply."""
    found = [Span()]
    for message in messages:
        parsed = parse_message(message)
        span = found[-1]
        if _continues(span, parsed):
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
    reply = span.parsed[: span.replies]
    after = span.parsed[span.replies :]
    text = "\n".join(part.text for part in reply if part.text)
    calls, answers = _native_calls(reply, after, tools)
    spoken = after
    in_text = style != "native" and after and after[0].role == "user"
    if any(part.requests for part in reply):
        style = "native"
    elif in_text and (written := call_in_text(text, after[0].text, established=style == "fenced")):
        tool, arguments, text = written
        calls += (describe(tool, arguments, after[0].text, False, tools),)
        style = "fenced"
        answers = 1
        spoken = after[1:]
    ending = _ending(span, calls)
    step = Step(
        text=text,
        reasoning="\n".join(part.reasoning for part in reply if part.reasoning),
        calls=calls,
        prompt=prompt[:TASK_LIMIT],
        cut_off=ending == "cut_off",
        usage=next((part.usage for part in reply if part.usage), None),
        ending=ending,
        opaque=tuple(kind for part in reply for kind in part.opaque),
        has_stop_reason=any(part.has_stop_reason for part in reply),
    )
    person_texts = person_texts_in(spoken)
    waiting = any(call.result is None and not call.hosted for call in calls)
    is_open = waiting or (ending == "paused" and not person_texts)
    replied = tuple(c.result for c in calls if c.result is not None and asks_person(c.name, tools))
    return ParsedStep(step, span.replies + answers, replied + person_texts, style, is_open)


def ends_turn(response: Sequence[Message]) -> bool:
    """Whether `response`, the messages of one response, leaves nothing to answer and nothing to resume."""
    found = spans(response)[1:]
    steps = [parse(span, "", "", {}) for span in found]
    if not steps or any(call.result is None and not call.hosted for one in steps for call in one.step.calls):
        return False
    # Any result in a response is the provider's own.
    return steps[-1].step.ending != "paused" and ending_of(get(response[-1], "finish_reason")) != "paused"


def ends_in_answer(messages: Sequence[Message]) -> bool:
    """A guess from the last of `messages` alone, for a transcript that could not be read."""
    return any(get(last, "role") == "assistant" and not _may_call(last) for last in messages[-1:])


def person_texts_in(messages: Sequence[ParsedMessage]) -> tuple[str, ...]:
    """The text of each of `messages` that a person wrote."""
    return tuple(message.text for message in messages if is_person(message))


def steps_with_spans(
    messages: Sequence[Message], tools: Mapping[str, Kind] | None = None
) -> Iterator[tuple[Step, Span]]:
    """Each step of `messages` with its span. `tools` gives the kinds of your own tools."""
    opening, *rest = spans(messages)
    person_texts = person_texts_in(opening.parsed)
    style = ""
    for span in rest:
        parsed = parse(span, prompt_from(person_texts), style, tools or {})
        person_texts = parsed.person_texts
        style = parsed.style
        yield parsed.step, span


def to_steps(messages: Sequence[Message], tools: Mapping[str, Kind] | None = None) -> list[Step]:
    """The steps of `messages`, a whole transcript. `tools` gives the kinds of your own tools."""
    return [step for step, _ in steps_with_spans(messages, tools)]


def prompt_from(person_texts: Sequence[str]) -> str:
    """`person_texts` as one text. If it is too long, the latest part comes first: hosts put the task last."""
    joined = "\n".join(person_texts)
    return joined if len(joined) <= TASK_LIMIT else "\n".join(reversed(person_texts))


def _continues(span: Span, parsed: ParsedMessage) -> bool:
    """Whether a message is part of the reply before it, as Responses items are."""
    if not span.replies or span.replies != len(span.parsed):
        return False
    if parsed.role == "tool":  # the output of a hosted call may not say that it is one
        hosted = {request.id for part in span.parsed for request in part.hosted_requests}
        return bool(parsed.item) and parsed.results[0].id in hosted
    if parsed.role != "assistant" and not parsed.item:
        return False
    last = span.parsed[-1]
    if last.item and last.item != "message":
        return bool(parsed.item) or last.item == "reasoning"
    if parsed.item == "message":
        return last.item == "message"
    return bool(parsed.item) and not last.requests


def _ending(span: Span, calls: Sequence[Call]) -> ReplyEnding:
    """How the reply ended. A caller seldom keeps the stop reason, so a pause is also told by the content."""
    reply = span.parsed[: span.replies]
    stated = [part.ending for part in reply if part.ending != "complete"]
    if stated:
        return "stopped" if "stopped" in stated else stated[-1]
    if any(part.in_program for part in reply):
        return "paused"
    if any(call.hosted and call.result is None for call in calls):
        answered = all(call.hosted for call in calls) and _ends_with_text(span.messages[span.replies - 1])
        return "complete" if answered else "paused"
    if not calls and any("compaction" in part.opaque for part in reply):
        return "complete" if any(part.text for part in reply) else "paused"
    return "complete"


def _ends_with_text(message: Message) -> bool:
    content = get(message, "content")
    return isinstance(content, str) or any(get(b, "type") in TEXT_BLOCKS for b in blocks_of(content)[-1:])


def _native_calls(
    reply: Sequence[ParsedMessage], after: Sequence[ParsedMessage], tools: Mapping[str, Kind]
) -> tuple[tuple[Call, ...], int]:
    """The reply's calls, and how many of the messages after it answer them."""
    results = [result for part in after for result in part.results]
    hosted_results = [result for part in reply for result in (*part.hosted_results, *part.results)]
    calls = []
    for part in reply:
        for request in part.hosted_requests:
            calls.append(_as_hosted(_call(request, hosted_results, tools), tools))
        for request in part.requests:
            calls.append(_call(request, results, tools))
    return tuple(calls), max((i + 1 for i, part in enumerate(after) if part.results), default=0)


def take_result(request: ToolRequest, results: list[ToolResult]) -> ToolResult | None:
    """Remove the result of `request` from `results`. Some servers give every call the same id, or none."""
    result = next((r for r in results if r.id == request.id or not r.id or not request.id), None)
    if result:
        results.remove(result)
    return result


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


def _may_call(reply: Message) -> bool:
    blocks = blocks_of(get(reply, "content"))
    return bool(get(reply, "tool_calls")) or any(get(block, "type") == "tool_use" for block in blocks)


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
    if typed := _terminus_call(reply):
        keys, prose = typed
        return "bash", {"keystrokes": keys}, prose
    if "```" in reply and (fenced := fenced_call(reply, answer, established)):
        tool, command, prose = fenced
        argument = "command" if tool == "bash" else "code"
        return tool, {argument: command}, prose
    return None


def has_open_fence(text: str) -> bool:
    """Whether `text` ends inside a code block."""
    return text.count("```") % 2 == 1 and f"\n{text}".count("\n```") % 2 == 1


def _terminus_call(reply: str) -> tuple[str, str] | None:
    """The keys to type and the prose, if `reply` is Terminus's JSON and does more than say it is done."""
    if '"commands"' not in reply:
        return None
    try:
        sent, _ = json.JSONDecoder().raw_decode(reply, reply.index("{"))
        keys = "".join(command["keystrokes"] for command in sent["commands"])
        prose = f"{sent['analysis']}\n{sent['plan']}"
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return None if sent.get("task_complete") and not keys else (keys, prose)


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
