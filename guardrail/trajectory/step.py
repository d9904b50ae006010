"""A step of a run, in no provider's form."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Kind = Literal["read", "search", "edit", "test", "run", "setup", "question", "other"]
ReplyEnding = Literal[
    "complete",  # the model finished its reply: an answer, or calls
    "paused",  # the provider goes on with this turn at the next request
    "stopped",  # on purpose: a refusal, a content filter, a limit that the caller set, or a full context
    "cut_off",  # at a limit on tokens
    "failed",  # the provider could not finish: a time-out, or a fault of its own
    "unknown",  # for a reason that the guard does not know
]

RESULT_HEAD = 1500
RESULT_TAIL = 1000
TASK_LIMIT = 4000
GAP = "\n[...]\n"


How = Literal["write", "replace", "delete", "restore", "undo", "unknown"]


class Change(NamedTuple):
    """One change to a file. `restore` goes back to the committed content, `undo` by one edit."""

    path: str
    how: How
    old: str = ""
    new: str = ""


@dataclass(frozen=True, slots=True)
class Call:
    """One tool call and what came back."""

    name: str
    arguments: Mapping[str, Any]
    result: str | None  # clipped; None when no result is known
    kind: Kind = "other"
    command: str | None = None  # the shell command or script, for tools that take one
    files: tuple[str, ...] = ()  # every file that it touches
    edited: tuple[str, ...] = ()  # those of them that it writes or deletes
    ran_tests: bool = False  # also true when the same command edits first
    failed: bool = False
    waits: bool = False  # sleeps or polls a job
    submits: bool = False  # hands in the work: `finish`, `submit` and their like
    side_effect: str | None = None  # why restoring files may not undo it: "git push", "unknown tool"
    hosted: bool = False  # the provider ran it, within the reply
    awaits_verdict: bool = False  # it started tests or a job whose verdict a later call may read
    # Not stored with a run's state. `acts.changes_of` works them out again where they are missing.
    changes: tuple[Change, ...] = field(default=(), repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens of one model call. `input` includes `cached` and `cache_write`."""

    input: int
    output: int
    cached: int = 0  # input tokens read from the prompt cache
    cache_write: int = 0  # input tokens written to it
    # The whole usage record as JSON, with the response's model and tier. The price depends on all of it.
    record: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Step:
    """One model reply with all of its tool results."""

    text: str = ""  # the reply's prose
    reasoning: str = ""  # visible reasoning
    calls: tuple[Call, ...] = ()
    prompt: str = ""  # what a person said since the previous reply: for a first step, the task
    cut_off: bool = False  # the provider said that the reply hit its token limit
    usage: Usage | None = None
    ending: ReplyEnding = "complete"
    opaque: tuple[str, ...] = ()  # the types of the reply's parts that the guard cannot read
    has_stop_reason: bool = field(default=False, compare=False)  # the provider stated `ending`

    @property
    def thought(self) -> str:
        if self.reasoning:
            return f"{self.reasoning}\n{self.text}"
        return self.text

    @property
    def final(self) -> bool:
        """Whether the reply, by its own content, hands in the work."""
        for call in self.calls:  # every step is asked several times, and `any` is slower
            if call.submits:
                return True
        return self.ends_turn

    @property
    def answer(self) -> str:
        """What the step hands in: the arguments of a call such as `submit`, or else its text."""
        submitted = (" ".join(map(str, call.arguments.values())) for call in self.calls if call.submits)
        return next(submitted, self.text)

    @property
    def ends_turn(self) -> bool:
        """Whether the reply leaves nothing for the caller to run, and nothing for the provider to resume."""
        for call in self.calls:
            if not call.hosted:
                return False
        return self.ending != "paused"

    @property
    def empty(self) -> bool:
        """Whether the reply holds nothing but, perhaps, reasoning."""
        return not (self.calls or self.opaque or self.text.strip())


def clip(result: str) -> str:
    """The two ends of `result`. The shipped classifiers were trained on no more, and it bounds the cost."""
    if len(result) <= RESULT_HEAD + len(GAP) + RESULT_TAIL:
        return result
    return result[:RESULT_HEAD] + GAP + result[-RESULT_TAIL:]
