"""The surviving transcript, as a path of checkpoints that follows whatever list the host passes in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import is_

from guardrail.trajectory.dialects import Message, view
from guardrail.trajectory.recognition import recognise, split_opening, words
from guardrail.trajectory.split import Span, parse, prompt_from, said_in, spans
from guardrail.trajectory.step import Kind, Step


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """The state after a step: its reply, its results, all that followed before the next reply, the files."""

    number: int = 0  # of the executed step
    step: Step = field(default_factory=Step)
    messages: tuple[Message, ...] = ()  # as they are sent now
    length: int = 0  # how many of them are the reply and its results
    size: int = 0  # their characters
    said: tuple[str, ...] = ()  # a person's words among them
    style: str = ""
    open: bool = False  # a call still lacks its result, or the provider has paused the turn
    final: bool = False  # what rules were told
    handed_in: bool = False  # the host said so, with `final=True`
    risk: float = 0.0
    alarm: bool = False
    files: str | None = None  # a snapshot's id
    moment: int | None = None  # when it was taken
    sealed: bool = False  # the host's own summary covers later steps, so there is no returning here
    folded: "Checkpoint | None" = None  # what it was before a summary of ours stood in for it
    summary: bool = False  # it holds that summary

    @property
    def unanswered(self) -> bool:
        """A reply that ends the turn and has nothing after it."""
        return bool(self.length) and self.step.ends_turn and self.length == len(self.messages)

    @property
    def opaque(self) -> str | None:
        """What the guard does not understand in this step or after it, in words. It is a barrier."""
        if self.step.ending == "unknown":
            return "a stop reason that the guard does not know"
        kinds = self.step.opaque or [kind for message in self.messages for kind in view(message).opaque]
        return f"a part that the guard cannot read ({kinds[0]})" if kinds else None

    def holding(self, messages: Sequence[Message], length: int | None = None) -> "Checkpoint":
        size = sum(view(message).size for message in messages)
        length = self.length if length is None else length
        return replace(self, messages=tuple(messages), length=length, size=size)

    def followed_by(self, *messages: Message) -> "Checkpoint":
        size = self.size + sum(view(message).size for message in messages)
        return replace(self, messages=(*self.messages, *messages), size=size)


class Transcript:
    def __init__(self, tools: Mapping[str, Kind], path: Sequence[Checkpoint] = (Checkpoint(),)):
        self.tools = tools
        self.version = 0  # rises whenever a step that was on the path changes or leaves it
        self.install(path)

    def install(self, path: Sequence[Checkpoint]) -> None:
        self.path = list(path)
        self.steps = [checkpoint.step for checkpoint in path[1:]]
        self.messages = [message for checkpoint in path for message in checkpoint.messages]
        self.size = sum(checkpoint.size for checkpoint in path)
        self.version += 1

    def rewrite(self, path: Sequence[Checkpoint]) -> None:
        """Install other messages for the same steps."""
        version = self.version
        self.install(path)
        self.version = version

    @property
    def last(self) -> Checkpoint:
        return self.path[-1]

    def amend(self, checkpoint: Checkpoint) -> None:
        """Replace the last checkpoint."""
        if checkpoint.step is not self.last.step:
            self.steps[-1] = checkpoint.step
            self.version += 1
        self.messages[len(self.messages) - len(self.last.messages) :] = checkpoint.messages
        self.size += checkpoint.size - self.last.size
        self.path[-1] = checkpoint

    def begin_with(self, history: Sequence[Message]) -> None:
        """Take earlier turns as the start. The task is what a person said last."""
        said = next((said for span in reversed(spans(history)) if (said := said_in(span.views))), ())
        self.amend(replace(self.last.holding(history), said=said))

    def take(self, messages: list[Message]) -> list[Span]:
        """Catch up with the host's list as far as its known steps. Returns the new ones, for `add`."""
        known = len(self.messages)
        if messages[:known] != self.messages:
            return self._rebase(spans(messages))
        lead, *new = spans(messages[known:])
        if lead.messages:
            self._extend(lead)
        return new

    def adopt(self, messages: Sequence[Message]) -> None:
        """Hold the host's own objects in place of equal ones."""
        if all(map(is_, messages, self.messages)):
            return
        given = iter(messages)
        self.path = [replace(c, messages=tuple(islice(given, len(c.messages)))) for c in self.path]
        self.messages = list(messages)

    def add(self, span: Span, number: int) -> None:
        self.path.append(self._read(span, self.last, Checkpoint(number)))
        self.steps.append(self.last.step)
        self.messages += span.messages
        self.size += self.last.size

    def _extend(self, lead: Span) -> None:
        last = self.last
        if last.length and (last.open or last.unanswered):  # these may be its results
            self.amend(self._reread(spans([*last.messages, *lead.messages])[1], len(self.path) - 1))
        else:
            self.amend(replace(last.followed_by(*lead.messages), said=last.said + said_in(lead.views)))

    def _read(self, span: Span, before: Checkpoint, into: Checkpoint) -> Checkpoint:
        parsed = parse(span, prompt_from(before.said), before.style, self.tools)
        return replace(
            into,
            step=parsed.step,
            messages=tuple(span.messages),
            length=parsed.length,
            size=sum(seen.size for seen in span.views),
            said=parsed.said,
            style=parsed.style,
            open=parsed.open,
        )

    def _reread(self, span: Span, depth: int) -> Checkpoint:
        """New messages for a known step. The step itself changes only when its results arrive."""
        old = self.path[depth]
        new = self._read(span, self.path[depth - 1], old)
        awaited = not old.step.calls or any(call.result is None for call in old.step.calls)
        answered = awaited and new.step.calls != old.step.calls
        return replace(new, step=replace(new.step, usage=old.step.usage) if answered else old.step)

    def _rebase(self, found: list[Span]) -> list[Span]:
        """The host trimmed, summarised, edited or rewound its history. Its list is the truth."""
        earlier = spans(self.path[0].messages)
        shown = [(depth, spans(c.messages[: c.length])[-1]) for depth, c in enumerate(self.path) if c.length]
        opening, rest = split_opening(found, earlier, shown)
        depths = recognise(shown, rest)
        # A step that the host cut out still happened; one that it went back behind did not.
        rewound = bool(depths) and depths[-1] < shown[-1][0]
        kept = self.path[: depths[-1] + 1] if rewound else self.path
        path = [replace(c.holding((), 0), open=False, folded=None, summary=False) for c in kept]
        path[0] = replace(path[0].holding(opening.messages), said=kept[0].said or said_in(opening.views))
        for span, depth in zip(rest, depths, strict=False):
            path[depth] = replace(self._reread(span, depth), folded=None, summary=False)
        if words([opening]) - words(earlier):
            covered = (depths[0] if depths else len(path)) - 1
            path[:covered] = [replace(checkpoint, sealed=True) for checkpoint in path[:covered]]
        same_steps = [checkpoint.step for checkpoint in path[1:]] == self.steps
        (self.rewrite if same_steps else self.install)(path)
        return list(rest[len(depths) :])
