"""Cut a list of messages into steps."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from guardrail.trajectory.acts import describe
from guardrail.trajectory.dialects import Message, ParsedMessage, arguments_of, get, view
from guardrail.trajectory.step import TASK_LIMIT, Call, Kind, Step, clip
from guardrail.trajectory.voices import fenced_call, is_person


@dataclass(slots=True)
class Span:
    """A reply and everything up to the next one. The span before the first reply has no reply."""

    messages: list[Message] = field(default_factory=list)
    views: list[ParsedMessage] = field(default_factory=list)
    replies: int = 0  # how many of the messages make up the reply


@dataclass(frozen=True, slots=True)
class ParsedStep:
    """A span's step, and what the span says of the steps to come."""

    step: Step
    length: int  # messages in the reply and its results; the rest of the span merely follows
    said: tuple[str, ...]  # a person's messages after the reply
    style: str  # how the run has called tools so far: "", "fenced" or "native"
    open: bool  # a call still lacks its result


def spans(messages: Sequence[Message]) -> list[Span]:
    """The opening, possibly empty, and then one span for each reply."""
    found = [Span()]
    for message in messages:
        seen, span = view(message), found[-1]
        if seen.role == "assistant":
            if not _continues(span, seen):
                found.append(span := Span())
            span.replies += 1
        span.messages.append(message)
        span.views.append(seen)
    return found


def parse(span: Span, prompt: str, style: str, tools: Mapping[str, Kind]) -> ParsedStep:
    """Read one span. It needs nothing from later ones, so a live run and its replay agree."""
    reply, after = span.views[: span.replies], span.views[span.replies :]
    text = "\n".join(part.text for part in reply if part.text)
    calls, answers = _native_calls(reply, after, tools)
    spoken, may_be_fenced = after, style != "native" and after and after[0].role == "user" and "```" in text
    if calls:
        style = "native"
    elif may_be_fenced and (fenced := fenced_call(text, after[0].text, established=style == "fenced")):
        tool, command, text = fenced
        arguments = {"command" if tool == "bash" else "code": command}
        calls = (describe(tool, arguments, clip(after[0].text), False, tools),)
        style, answers, spoken = "fenced", 1, after[1:]
    step = Step(
        text=text,
        reasoning="\n".join(part.reasoning for part in reply if part.reasoning),
        calls=calls,
        prompt=prompt[:TASK_LIMIT],
        cut_off=any(part.cut_off for part in reply),
        usage=next((part.usage for part in reply if part.usage), None),
    )
    unanswered = any(call.result is None for call in calls)
    return ParsedStep(step, span.replies + answers, said_in(spoken), style, unanswered)


def ends_in_answer(messages: Sequence[Message]) -> bool:
    """A guess from the last message alone, for a transcript that could not be read."""
    return any(get(last, "role") == "assistant" and not _may_call(last) for last in messages[-1:])


def said_in(views: Sequence[ParsedMessage]) -> tuple[str, ...]:
    return tuple(seen.text for seen in views if is_person(seen))


def steps_with_spans(
    messages: Sequence[Message], tools: Mapping[str, Kind] | None = None
) -> Iterator[tuple[Step, Span]]:
    opening, *rest = spans(messages)
    said, style = said_in(opening.views), ""
    for span in rest:
        parsed = parse(span, prompt_from(said), style, tools or {})
        said, style = parsed.said, parsed.style
        yield parsed.step, span


def to_steps(messages: Sequence[Message], tools: Mapping[str, Kind] | None = None) -> list[Step]:
    """The steps of a whole transcript. `tools` gives the kinds of your own tools."""
    return [step for step, _ in steps_with_spans(messages, tools)]


def prompt_from(said: Sequence[str]) -> str:
    """Hosts put their own context ahead of the task, so the latest words come first when space is short."""
    joined = "\n".join(said)
    return joined if len(joined) <= TASK_LIMIT else "\n".join(reversed(said))


def _continues(span: Span, seen: ParsedMessage) -> bool:
    """Whether an assistant's message is part of the reply before it, as Responses items are."""
    if not span.replies or span.replies != len(span.views):
        return False
    last = span.views[-1]
    if last.item and last.item != "message":
        return bool(seen.item) or last.item == "reasoning"
    if seen.item == "message":
        return last.item == "message"
    return bool(seen.item) and not last.requests


def _native_calls(
    reply: Sequence[ParsedMessage], after: Sequence[ParsedMessage], tools: Mapping[str, Kind]
) -> tuple[tuple[Call, ...], int]:
    """The reply's calls, and how many of the messages after it answer them."""
    results = [result for seen in after for result in seen.results]
    calls = []
    for request in (request for part in reply for request in part.requests):
        result = next((r for r in results if r.id == request.id or not r.id), None)
        if result:
            results.remove(result)  # some servers give every call the same id, or none
        text, is_error = (clip(result.text), result.is_error) if result else (None, False)
        calls.append(describe(request.name, arguments_of(request), text, is_error, tools))
    return tuple(calls), max((i + 1 for i, seen in enumerate(after) if seen.results), default=0)


def _may_call(reply: Message) -> bool:
    content = get(reply, "content")
    blocks = content if isinstance(content, list) else ()
    return bool(get(reply, "tool_calls")) or any(get(block, "type") == "tool_use" for block in blocks)
