"""An agent between two steps: its messages, its files and its model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from guardrail.register import Branch
from guardrail.trajectory.messages import Message
from guardrail.trajectory.step import Step
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import Verdict
from guardrail.workspace import CannotCheck, PrivateCopy, RunFiles, Sandbox
from guardrail.workspace.snapshots import Changes

Ending = Literal[
    "barrier",  # it did something that cannot be undone, or the user wrote in it
    "finished",  # it gave a final answer
    "revised",  # it gave a final answer, and was sent a review's findings
    "steps",  # it took as many steps as the fork allows
    "forked",  # it was still under way when the fork began
    "cut",  # the budget ran out, or the run ended
    "hopeless",  # it loops, or its answer is empty or broken
    "stopped",  # a rule stopped it
    "raised",  # the agent raised an exception
]


class RuleStop(NamedTuple):
    rule: str
    reply: str | None = None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """It refers to no run, so any attempt can be verified and ranked. The start of the work is one too."""

    name: str = "."
    task: str = ""  # all that the user asked for since the start
    path: Sequence[Checkpoint] = ()  # its steps and messages; empty if the guard did not see them
    answer: str | None = None
    model: str | None = None  # that the policy chose for it

    files: RunFiles = field(default_factory=RunFiles)  # where its snapshot is kept
    snapshot: str | None = None
    recorded_patch: str | None = None  # stands in for the files of a recorded run
    # Differs whenever something that snapshots leave out, such as an installed package, may have changed.
    environment: str = ""

    index: int = 0  # in a fork, from 1; 0 is the attempt that was under way when the fork began
    ending: Ending = "finished"
    answered: bool = True  # it ends in a final answer
    stop: RuleStop | None = None

    verdict: Verdict = field(default_factory=Verdict)  # what the verifiers have said so far
    passed: bool | None = None  # whether the start's tests pass on its files, if that was asked
    tests_passed: int = 0  # how many of them do
    votes: int = 1  # how many attempts reached these files

    @property
    def messages(self) -> list[Message]:
        return [message for checkpoint in self.path for message in checkpoint.messages]

    @property
    def steps(self) -> list[Step]:
        return [checkpoint.step for checkpoint in self.path[1:]]

    @property
    def risk(self) -> float:
        if not self.path:
            return 0.0
        return self.path[-1].risk

    @property
    def files_key(self) -> str | None:
        """Equal for attempts with the same files. None where the files are not known."""
        return self.snapshot or self.recorded_patch

    def baseline(self, start: "Attempt") -> "Attempt":
        """`start`, with what has changed since and is not the agent's own edit, such as a person's edits."""
        if not (self.path and start.path and start.snapshot):
            return start
        return replace(start, snapshot=self.files.baseline(start.path[-1], self.path[-1]))

    def changed_files(self, start: "Attempt") -> Changes | None:
        """The files that differ from those of `start`. Folders do not count. None if either is not known."""
        workspace = self.files.workspace
        if not (workspace and self.snapshot and start.snapshot):
            return None
        return workspace.file_changes(start.snapshot, self.snapshot)

    def patch(self, start: "Attempt") -> str | None:
        """Its changes since `start`, as a unified diff. None where there are no files."""
        if self.recorded_patch is not None:
            return self.recorded_patch
        return self.files.diff(self.baseline(start).snapshot, self.snapshot)

    def with_paths_from(self, other: "Attempt", chosen: Callable[[str], bool]) -> "Attempt":
        """This attempt, with the chosen paths as they are in `other`."""
        workspace = self.files.workspace
        assert workspace and self.snapshot and other.snapshot
        return replace(self, snapshot=workspace.with_paths_from(self.snapshot, other.snapshot, chosen))

    def copy(self, sandbox: Sandbox | None = None) -> AbstractContextManager[PrivateCopy]:
        """A private copy of its files, in which commands run."""
        if not (self.files.workspace and self.snapshot):
            raise CannotCheck("The files of this attempt were not captured.")
        return self.files.workspace.private_copy(self.snapshot, sandbox)

    def as_branch(self, start: "Attempt", origin: int = 0) -> Branch:
        """The attempt as a user's selector or judge sees it, with its steps after the depth `origin`."""
        return Branch(
            index=self.index,
            steps=self.steps[origin:],
            messages=self.messages,
            patch=self.patch(start),
            answer=self.answer,
            risk=self.risk,
            passed=self.passed,
            votes=self.votes,
            tests_passed=self.tests_passed,
        )
