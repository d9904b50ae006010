"""A run read from disk, whatever format it was in."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from guardrail.trajectory.messages import Message
from guardrail.trajectory.split import person_texts_in, spans, to_steps
from guardrail.trajectory.step import Kind, Step
from guardrail.trajectory.verdict import Verdict

_OPENING = 50  # messages in which a log states its request
# What the editor extensions of Claude Code and Codex put in front of a request.
_EDITOR_CONTEXT = re.compile(
    r"\A(?:\s*<(ide_\w+)>.*?</\1>)+\s*|\A\s*# .*?^## My request(?: for Codex)?:\s*", re.DOTALL | re.MULTILINE
)


@dataclass(frozen=True, slots=True)
class Intervention:
    """What a rule did, and why."""

    step: int
    action: str  # nudge, rollback, edit_context, fork, retry, switch_model, stop, deny or ask
    rule: str
    reason: str
    details: Mapping[str, Any] = field(default_factory=dict)
    held: str | None = None  # why it was not carried out, if it was not


@dataclass(frozen=True, slots=True)
class JournalStep:
    """An executed step of a guarded run, abandoned or not."""

    number: int
    parent: int  # the step that it followed; 0 for the start
    messages: Sequence[Message]  # what came after the parent's results, then this reply and its results
    risk: float
    alarm: bool
    tokens: int  # spent so far
    elapsed: float
    files: str | None  # fingerprint of the canonical diff from the start, where files were watched
    survived: bool
    model: str | None = None
    cost: float | None = None  # dollars so far
    verdict: Verdict | None = None
    symptoms: Sequence[str] = ()
    own_tokens: int = 0  # of this step's model call alone
    own_cost: float | None = None
    # For each file that this step changed, its diff from the start. None where no snapshot was taken.
    diffs: Mapping[str, str] | None = None


@dataclass(frozen=True, slots=True)
class LaunchedAttempt:
    """The work of one copy of an agent, as `launch` checked it once the agent had exited."""

    name: str
    run_ids: tuple[str, ...]
    verdict: Verdict
    patch: str | None = None


@dataclass(frozen=True, slots=True)
class LaunchResult:
    attempts: tuple[LaunchedAttempt, ...]  # the best first
    own: int  # the index of the one that this run belongs to
    why: str = ""  # the first one won


@dataclass(frozen=True, slots=True)
class Guarded:
    """What a journal knows beyond the surviving messages."""

    policy: str
    classifier: str
    tools: Mapping[str, Kind]
    held_out: bool  # watched, but left untouched by the policy's `holdout`
    steps: Sequence[JournalStep]
    interventions: Sequence[Intervention]  # carried out
    held: Sequence[Intervention]  # matched, but held back
    outcome: str | None
    stopped: bool
    holdout: float = 0.0  # the policy's share
    process: str | None = None  # the one that wrote the last step
    client: str | None = None  # the agent's own, if that one is a proxy
    launch: LaunchResult | None = None

    @property
    def verdict(self) -> Verdict | None:
        """Of the work that stands."""
        if self.launch:
            return self.launch.attempts[self.launch.own].verdict
        return next((step.verdict for step in reversed(self.steps) if step.survived), None)

    def patch_at(self, number: int) -> str | None:
        """The diff from the start to the files after this step, if the journal has it."""
        path = self.path_to(number)
        if path and path[-1].diffs is None:
            return None
        diffs = {file: diff for step in path for file, diff in (step.diffs or {}).items()}
        return "".join(sorted(diffs.values()))

    def path_to(self, number: int) -> list[JournalStep]:
        """The steps from the start to this one."""
        path: list[JournalStep] = []
        while number:
            path.append(self.steps[number - 1])
            number = path[-1].parent
        return path[::-1]


@dataclass(slots=True)
class RecordedRun:
    messages: Sequence[Message]  # for a journal, the surviving transcript
    run_id: str = ""
    task_id: str | None = None
    success: bool | None = None  # None is unlabelled, never a failure
    patch: str | None = None
    agent: str | None = None
    model: str | None = None
    benchmark: str | None = None
    condition: str | None = None
    trial: int | None = None
    started: str | None = None  # ISO 8601
    tokens: int | None = None  # as the provider counted them
    cost: float | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)
    source: str = ""  # the file that it came from
    guarded: Guarded | None = None
    estimated: bool = False  # `tokens` and `cost` rest partly on guesses from the text

    @property
    def request(self) -> str:
        """What the person asked for. A journal's first step may also hold the turns before that."""
        if self.guarded and self.guarded.steps:
            found = spans(self.guarded.steps[0].messages)[-2::-1]
        else:
            found = spans(self.messages[:_OPENING])
        text = next((texts[-1] for span in found if (texts := person_texts_in(span.parsed))), "")
        return _EDITOR_CONTEXT.sub("", text)

    def steps(self, tools: Mapping[str, Kind] | None = None) -> list[Step]:
        return to_steps(self.messages, self.tools_with(tools))

    def tools_with(self, tools: Mapping[str, Kind] | None) -> Mapping[str, Kind]:
        """The kinds that its journal records, overridden by these."""
        recorded = self.guarded.tools if self.guarded else {}
        return {**recorded, **(tools or {})}
