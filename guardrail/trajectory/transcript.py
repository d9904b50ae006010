"""The surviving transcript: a path of checkpoints that follows the host's list, and takes the guard's notes.

A note is a user message at the end of the transcript, with two exceptions:

- Anthropic lets only the assistant follow a system message, so a note goes before trailing ones.
- Some chat templates need the user and the assistant to alternate, so a short filler in the assistant's
  role goes before the note.
"""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, count, islice, takewhile
from operator import is_, is_not

from guardrail.trajectory.messages import FILLER, Message, get, parse_message
from guardrail.trajectory.split import Span, parse, person_texts_in, prompt_from, spans
from guardrail.trajectory.step import Kind, Step

KnownSpans = Sequence[tuple[int, Span]]  # the steps that still have messages, each with its depth


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """One step with its messages, up to the next reply, and the snapshot of the files after it."""

    number: int = 0  # of the executed step
    step: Step = field(default_factory=Step)
    messages: tuple[Message, ...] = ()  # as they are sent now
    length: int = 0  # how many of them are the reply and its results
    size: int = 0  # their characters
    person_texts: tuple[str, ...] = ()  # what a person wrote in them
    style: str = ""  # how the run has called tools so far: "", "fenced" or "native"
    open: bool = False  # a call still lacks its result, or the provider has paused the turn
    final: bool = False  # the value of the signal `final` at this step
    handed_in: bool = False  # the host passed `final=True`
    risk: float = 0.0
    alarm: bool = False
    files: str | None = None  # a snapshot's id
    taken_at: int | None = None  # the snapshot's time, which stands for the state of Git too
    summarised_by_host: bool = False  # its summary covers later steps, so no rollback may return here
    before_summary: "Checkpoint | None" = None  # the step as it was before the guard's summary replaced it
    summary: bool = False  # it holds that summary

    @property
    def is_answer(self) -> bool:
        """Whether the reply ends the turn, and nothing follows it."""
        return bool(self.length) and self.step.ends_turn and self.length == len(self.messages)

    @property
    def opaque(self) -> str | None:
        """What the guard does not understand in this step or after it, in words. It is a barrier."""
        if self.step.ending == "unknown":
            return "a stop reason that the guard does not know"
        if kinds := self.opaque_parts:
            return f"a part that the guard cannot read ({kinds[0]})"
        return None

    @property
    def opaque_parts(self) -> Sequence[str]:
        """The types of the parts in its messages that the guard cannot read."""
        return self.step.opaque or [
            kind for message in self.messages for kind in parse_message(message).opaque
        ]

    def with_messages(self, messages: Sequence[Message], length: int | None = None) -> "Checkpoint":
        size = sum(parse_message(message).size for message in messages)
        if length is None:
            length = self.length
        return replace(self, messages=tuple(messages), length=length, size=size)

    def followed_by(self, *messages: Message) -> "Checkpoint":
        size = self.size + sum(parse_message(message).size for message in messages)
        return replace(self, messages=(*self.messages, *messages), size=size)


def requests_in(path: Sequence[Checkpoint]) -> str:
    """All that a person wrote in these checkpoints, as one text."""
    return "\n\n".join(text for checkpoint in path for text in checkpoint.person_texts)


class Transcript:
    """The checkpoints from the start to the present. The first holds the opening messages and no step."""

    def __init__(self, tools: Mapping[str, Kind], path: Sequence[Checkpoint] = (Checkpoint(),)):
        self.tools = tools
        self.version = 0  # rises whenever a step that was on the path changes or leaves it
        self.install(path)

    def install(self, path: Sequence[Checkpoint]) -> None:
        """Replace all the checkpoints with `path`."""
        self.path = list(path)
        self.steps = [checkpoint.step for checkpoint in path[1:]]
        self.messages = [message for checkpoint in path for message in checkpoint.messages]
        self.size = sum(checkpoint.size for checkpoint in path)
        self.version += 1

    def rewrite(self, path: Sequence[Checkpoint]) -> None:
        """Install `path`, which has other messages for the same steps."""
        version = self.version
        self.install(path)
        self.version = version

    @property
    def last(self) -> Checkpoint:
        return self.path[-1]

    def amend(self, checkpoint: Checkpoint) -> None:
        """Replace the last checkpoint with `checkpoint`."""
        if checkpoint.step is not self.last.step:
            self.steps[-1] = checkpoint.step
            self.version += 1
        self.messages[len(self.messages) - len(self.last.messages) :] = checkpoint.messages
        self.size += checkpoint.size - self.last.size
        self.path[-1] = checkpoint

    def begin_with(self, history: Sequence[Message]) -> None:
        """Start from `history`, the messages of earlier turns. The task is what a person said last."""
        found = spans(history)
        task = next(filter(None, (person_texts_in(span.parsed) for span in reversed(found))), ())
        size = sum(parsed.size for span in found for parsed in span.parsed)
        self.amend(replace(self.last, messages=tuple(history), size=size, person_texts=task))

    def take(self, messages: list[Message]) -> list[Span]:
        """Update the known steps from `messages`, the host's list, and return the new ones for `add`."""
        known = len(self.messages)
        if messages[:known] != self.messages and not self._take_edits(messages):
            return self._rebase(spans(messages))
        lead, *new = spans(messages[known:])
        if lead.messages:
            self._extend(lead)
        return new

    def adopt(self, messages: Sequence[Message]) -> None:
        """Keep the objects in `messages`, the host's list, in place of equal ones."""
        if all(map(is_, messages, self.messages)):
            return
        given = iter(messages)
        self.path = [replace(c, messages=tuple(islice(given, len(c.messages)))) for c in self.path]
        self.messages = list(messages)

    def add(self, span: Span, number: int) -> None:
        """Append the step in `span`. `number` counts the executed steps, abandoned ones included."""
        self.path.append(self._read(span, self.last, number))
        self.steps.append(self.last.step)
        self.messages += span.messages
        self.size += self.last.size

    def _extend(self, lead: Span) -> None:
        """Add messages that came after the last known step and before any new reply."""
        last = self.last
        if last.length and (last.open or last.is_answer):  # these may be its results
            self.amend(self._reread(spans([*last.messages, *lead.messages])[1], len(self.path) - 1))
        else:
            person_texts = last.person_texts + person_texts_in(lead.parsed)
            self.amend(replace(last.followed_by(*lead.messages), person_texts=person_texts))

    def _read(self, span: Span, before: Checkpoint, number: int) -> Checkpoint:
        parsed = parse(span, prompt_from(before.person_texts), before.style, self.tools)
        return Checkpoint(
            number=number,
            step=parsed.step,
            messages=tuple(span.messages),
            length=parsed.length,
            size=sum(seen.size for seen in span.parsed),
            person_texts=parsed.person_texts,
            style=parsed.style,
            open=parsed.open,
        )

    def _reread(self, span: Span, depth: int) -> Checkpoint:
        """The checkpoint at `depth` with new messages. Its step changes only when results arrive."""
        old = self.path[depth]
        new = self._read(span, self.path[depth - 1], old.number)
        step = old.step
        awaited = not step.calls or any(call.result is None for call in step.calls)
        if awaited and new.step.calls != step.calls:
            step = replace(new.step, usage=step.usage)
        return replace(
            old,
            step=step,
            messages=new.messages,
            length=new.length,
            size=new.size,
            person_texts=new.person_texts,
            style=new.style,
            open=new.open,
        )

    def _take_edits(self, messages: list[Message]) -> bool:
        """Follow a host that added messages and rewrote some old ones in place, as masking does.

        Only the rewritten steps are read again. Returns False, and changes nothing, if the host did more.
        """
        if len(messages) <= len(self.messages):
            return False
        replaced = compress(count(), map(is_not, messages, self.messages))
        changed = [at for at in replaced if messages[at] != self.messages[at]]
        edits = {}
        depth = len(self.path)
        start = len(self.messages)
        while changed:
            depth -= 1
            end = start
            start -= len(self.path[depth].messages)
            if changed[-1] >= start:
                if not (edited := self._edited(depth, messages[start:end])):
                    return False
                edits[depth] = edited
                del changed[bisect_left(changed, start) :]
        for depth, edited in edits.items():
            self.size += edited.size - self.path[depth].size
            self.path[depth] = edited
        self.messages[start:] = messages[start : len(self.messages)]
        return True

    def _edited(self, depth: int, messages: Sequence[Message]) -> Checkpoint | None:
        """The checkpoint at `depth` with rewritten messages. None if they are not the same step's."""
        checkpoint = self.path[depth]
        old = spans(checkpoint.messages)
        new = spans(messages)
        if [*map(_outline, old)] != [*map(_outline, new)]:
            return None
        if not checkpoint.length:  # new words in the opening may be the host's summary of later steps
            if _texts(new) - _texts(old):
                return None
            return checkpoint.with_messages(messages)
        edited = self._reread(new[1], depth)
        if len(new) == 2 and edited.step is checkpoint.step:
            return edited
        return None

    def _rebase(self, found: list[Span]) -> list[Span]:
        """The host trimmed, summarised, edited or rewound its history. Its list replaces ours."""
        earlier = spans(self.path[0].messages)
        known = [(depth, spans(c.messages[: c.length])[-1]) for depth, c in enumerate(self.path) if c.length]
        opening, rest = _split_opening(found, earlier, known)
        depths = _recognise(known, rest)
        # Steps that the host cut from the middle stay on the path. Those that it cut from the end do not.
        rewound = bool(depths) and depths[-1] < known[-1][0]
        kept = self.path[: depths[-1] + 1] if rewound else self.path
        path = [replace(c.with_messages((), 0), open=False, before_summary=None, summary=False) for c in kept]
        path[0] = replace(
            path[0].with_messages(opening.messages),
            person_texts=kept[0].person_texts or person_texts_in(opening.parsed),
        )
        for span, depth in zip(rest, depths, strict=False):
            path[depth] = replace(self._reread(span, depth), before_summary=None, summary=False)
        if _texts([opening]) - _texts(earlier):
            covered = min(depths, default=len(path)) - 1
            path[:covered] = [replace(checkpoint, summarised_by_host=True) for checkpoint in path[:covered]]
        if [checkpoint.step for checkpoint in path[1:]] == self.steps:
            self.rewrite(path)
        else:
            self.install(path)
        return list(rest[len(depths) :])


def _split_opening(
    found: Sequence[Span], earlier_turns: Sequence[Span], known: KnownSpans
) -> tuple[Span, Sequence[Span]]:
    """The opening, and the steps. Replies of earlier turns or before the first known step are no steps."""
    earlier = map(_key, earlier_turns[1:])  # an iterator, so that they match only in order
    start = 1 + len(list(takewhile(lambda span: _key(span) in earlier, found[1:])))
    keys = {_key(span) for _, span in known}
    start = next((at for at in range(start, len(found)) if _key(found[at]) in keys), start)
    messages = [message for span in found[:start] for message in span.messages]
    return Span(messages, [parsed for span in found[:start] for parsed in span.parsed]), found[start:]


def _recognise(known: KnownSpans, found: Sequence[Span]) -> list[int]:
    """The depth of each leading span in `found` that is a step already on the path."""
    by_identity = {id(span.messages[0]): depth for depth, span in known}
    same = list(takewhile(bool, (by_identity.get(id(span.messages[0]), 0) for span in found)))
    if same and same == sorted(set(same)) and same[-1] == known[-1][0]:
        return same
    ours = [(depth, _key(span)) for depth, span in known]
    given = [_key(span) for span in found]
    for length in range(min(len(given), len(ours)), 0, -1):
        if given[length - 1] == ours[-1][1]:
            # Find each of them in order, as late as possible.
            latest_first = reversed(ours)
            depths = [next((at for at, our in latest_first if our == key), 0) for key in given[:length][::-1]]
            if all(depths):
                return depths[::-1]
    pairs = takewhile(lambda pair: pair[0][1] == pair[1], zip(ours, given, strict=False))
    return [depth for (depth, _), _ in pairs]


def _key(span: Span) -> Hashable:
    """What identifies a reply after the host has copied it, or has masked its results."""
    reply = span.parsed[: span.replies]
    requests = (request for part in reply for request in (*part.hosted_requests, *part.requests))
    calls = tuple((request.id, request.name) for request in requests)
    return calls, "".join(part.text for part in reply).strip()


def _outline(span: Span) -> Hashable:
    return _key(span), tuple(parsed.role for parsed in span.parsed)


def _texts(found: Sequence[Span]) -> set[str]:
    return {
        parsed.text for span in found for parsed in span.parsed if parsed.text and parsed.role != "system"
    }


NOTE_MARK = "[guardrail]"
NOT_RUN = f"{NOTE_MARK} This call was not run."  # opens the result of a denied call
_FILLER = {"role": "assistant", "content": FILLER}
_ALTERNATING_MODELS = (
    *("gemma", "mistral", "mixtral", "ministral", "magistral", "devstral", "codestral", "pixtral"),
    "llama-2",
)


def note(text: str) -> Message:
    """`text` as a message from the guard, in the one form that all three dialects accept."""
    return {"role": "user", "content": f"{NOTE_MARK} {text}"}


def needs_alternation(model: str | None) -> bool:
    """Whether the name `model` is that of a family whose chat template needs roles to alternate."""
    return any(family in (model or "").lower() for family in _ALTERNATING_MODELS)


def add_note(path: Sequence[Checkpoint], text: str, alternate: bool) -> list[Checkpoint]:
    """A copy of `path` that ends with a note. An empty last reply is dropped, since providers refuse one.

    Args:
        path: The transcript.
        text: What the note says.
        alternate: Whether the user and the assistant must alternate.
    """
    last = path[-1]
    if last.step.empty:
        last = last.with_messages(last.messages[last.length :], 0)
    at = len(last.messages)
    while at > last.length and parse_message(last.messages[at - 1]).role == "system":
        at -= 1
    if len(path) == 1 and not at:  # nothing but the system prompt
        return [last.followed_by(note(text))]
    added = [note(text)]
    before = last.messages[at - 1] if at else _last_message(path[:-1])
    if _needs_filler(before, alternate):
        added.insert(0, dict(_FILLER))
    return [*path[:-1], last.with_messages([*last.messages[:at], *added, *last.messages[at:]])]


def with_fillers(path: Sequence[Checkpoint], depths: Sequence[int], alternate: bool) -> list[Checkpoint]:
    """A copy of `path` in which the notes that dropped steps left behind may follow what they now follow.

    Args:
        path: The transcript.
        depths: The steps whose reply and results were dropped, in order.
        alternate: Whether the user and the assistant must alternate.
    """
    path = list(path)
    for depth in depths:
        messages = path[depth].messages
        starts_with_note = bool(messages) and get(messages[0], "role") == "user"
        if starts_with_note and _needs_filler(_last_message(path[:depth]), alternate):
            path[depth] = path[depth].with_messages([dict(_FILLER), *messages])
    return path


def alternating(messages: Sequence[Message]) -> list[Message]:
    """`messages` with a filler before each note that needs one for the roles to alternate."""
    filled: list[Message] = []
    for message in messages:
        if filled and _is_note(message) and _needs_filler(filled[-1], alternate=True):
            filled.append(dict(_FILLER))
        filled.append(message)
    return filled


def _is_note(message: Message) -> bool:
    content = get(message, "content")
    return get(message, "role") == "user" and isinstance(content, str) and content.startswith(NOTE_MARK)


def _needs_filler(before: Message | None, alternate: bool) -> bool:
    role = get(before, "role")
    is_output = str(get(before, "type")).endswith("_output")  # the Agents SDK may send it as a Chat message
    return role == "system" or (alternate and (is_output or role in ("user", "tool", "function")))


def _last_message(path: Sequence[Checkpoint]) -> Message | None:
    return next((checkpoint.messages[-1] for checkpoint in reversed(path) if checkpoint.messages), None)


def without_last_notes(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint without the notes, and their fillers, at its end."""
    kept = list(checkpoint.messages)
    for at in reversed(range(checkpoint.length, len(kept))):
        if get(kept[at], "content") == FILLER or _is_note(kept[at]):
            del kept[at]
        elif get(kept[at], "role") != "system":
            break
    if len(kept) == len(checkpoint.messages):
        return checkpoint
    return checkpoint.with_messages(kept)
