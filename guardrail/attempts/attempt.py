"""An attempt, which is an agent between two steps, and how it gets its verdict from the verifiers."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeGuard, TypeVar, runtime_checkable

from pydantic import TypeAdapter

from guardrail.errors import Held
from guardrail.register import Branch
from guardrail.rules.policy import Agent, Policy
from guardrail.trajectory.messages import Message
from guardrail.trajectory.step import Step
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import (
    CHECK_SIGNALS,
    VERDICT_SIGNALS,
    CheckKind,
    Result,
    Verdict,
    goes_against,
)
from guardrail.util.log import RunLog
from guardrail.workspace import CannotCheck, PrivateCopy, Ran, Remote, RunFiles, Sandbox, Where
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


Verifier = Callable[[Attempt, Attempt], Result]  # of the work and the start
SetUp = Callable[[Attempt], Sequence[Verifier]]  # of the start, whose files say which linters there are
CheckRunner = Callable[[str, Where | None, float], Ran]  # of the command, where, and a time limit
T = TypeVar("T")

_KINDS: dict[str, CheckKind] = {"check": "tests", "judge": "judge", "reviewer": "review"}
_adapter_for = cache(TypeAdapter)


class Ask(Protocol):
    """Gives an agent's reply to a prompt, as `agent.caller.Caller` does."""

    def __call__(self, agent: Agent, prompt: str, copy: PrivateCopy | None = None) -> str: ...


@runtime_checkable
class Background(Protocol):
    """A verifier that examines the start while the agent works."""

    def begin(self, start: Attempt) -> None: ...

    def close(self) -> None: ...


class Cache:
    """All that verifiers remember. `values` is JSON, and is stored with a run's state."""

    # The latest results in this process, for a request that starts where an earlier one ended. Not stored.
    recent: ClassVar[dict[str, Any]] = {}

    def __init__(self, values: Mapping[str, Any] | None = None):
        self.values = dict(values or {})
        self.archives: dict[str, bytes] = {}  # of the caches that tools wrote; not stored
        self.pending: dict[str, Any] = {}  # what is computing a value, for runs that share the cache
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def get(self, key: str, kind: type[T]) -> T | None:
        adapter: TypeAdapter[T] = _adapter_for(kind)  # type: ignore[arg-type]
        if key not in self.values:
            return None
        return adapter.validate_python(self.values[key])

    def once(self, key: str, kind: type[T], compute: Callable[[], T]) -> T:
        """The value under `key`. Of threads that ask for a missing one, the first computes it."""
        adapter: TypeAdapter[T] = _adapter_for(kind)  # type: ignore[arg-type]
        with self._locks[key]:
            if key not in self.values:
                self.values[key] = adapter.dump_python(compute(), mode="json")
            return adapter.validate_python(self.values[key])


@dataclass(frozen=True)
class Context:
    """What a verifier is made from. It needs no run."""

    policy: Policy
    files: RunFiles
    log: RunLog
    ask: Ask
    cache: Cache = field(default_factory=Cache)
    check_runner: CheckRunner | None = None
    progress: dict[str, str] = field(default_factory=dict)  # by check: how far the one being waited for is
    folder_is_idle: bool = False  # no agent works in it, so its installed packages stay as they are

    def checks_locally(self, where: Where | None) -> TypeGuard[str | os.PathLike[str] | None]:
        """Whether the guard itself runs the checks of that folder, on this machine."""
        return not (self.check_runner or isinstance(where, Remote))

    def rejects(self, signals: Mapping[str, bool | None]) -> bool:
        """Whether any of these signals that the policy tests goes against the work."""
        return any(goes_against(name, signals.get(name)) for name in self.policy.counted_verdicts)


@dataclass(frozen=True)
class Verifiers:
    """A policy's verifiers. With none, as for a recorded run, only what an attempt already has is known."""

    policy: Policy
    by_key: Mapping[str, SetUp] = field(default_factory=dict)  # by the policy's key that asks for them
    log: RunLog = field(default_factory=RunLog)
    cache: Cache = field(default_factory=Cache)
    running: Mapping[str, str] = field(default_factory=dict)  # as `Context.progress`
    _made: dict[str, Sequence[Verifier]] = field(default_factory=dict)

    @property
    def progress(self) -> str | None:
        """How far the checks are that a verdict is waiting for. It may be read from any thread."""
        return "; ".join(list(self.running.values())) or None

    def begin(self, start: Attempt) -> None:
        """At the start of a request: let the checks test `start` in the background."""
        if CHECK_SIGNALS & self.policy.counted_verdicts and "check" in self.by_key:
            with self.log.catch("check"):
                for verifier in self.under("check", start):
                    if isinstance(verifier, Background):
                        verifier.begin(start)

    def close(self) -> None:
        """End what runs in the background. Call it before the workspace is released."""
        for verifier in self._made.get("check", ()):
            if isinstance(verifier, Background):
                verifier.close()

    def verify(self, work: Attempt, start: Attempt, signal: str) -> Attempt:
        """`work`, with `signal` in its verdict."""
        key = VERDICT_SIGNALS[signal].key
        if signal in work.verdict.signals or key not in self.by_key:
            return work
        if key == "reviewer":  # a review with no findings is no evidence, so the tests must have their say
            work = self.verify(work, start, "regression")

        results = self.results(key, work, start)
        signals = dict(work.verdict.signals)
        findings = dict(work.verdict.findings)
        for name, about in VERDICT_SIGNALS.items():
            if about.key != key or name not in (signal, *self.policy.counted_verdicts):
                continue
            signals[name] = joint_signal(results, name)
            if found := [result.findings[name] for result in results if name in result.findings]:
                findings[name] = "\n".join(found)

        checks = {check.name: check for check in (*work.verdict.checks, *results)}
        changed = work.changed_files(work.baseline(start)) != {}
        return replace(work, verdict=Verdict(signals, findings, tuple(checks.values()), changed, work.name))

    def verify_all(self, work: Attempt, start: Attempt, signals: Collection[str] | None = None) -> Attempt:
        """`work`, verified by `signals` or all that the policy tests, until one rejects it."""
        wanted = self.policy.counted_verdicts if signals is None else signals
        for name in VERDICT_SIGNALS:
            if name in wanted and work.verdict.status != "rejected":
                work = self.verify(work, start, name)
        return work

    def test(self, work: Attempt, start: Attempt) -> Attempt:
        """`work`, with what the selector `check` ranks by: how it does on the tests of `start`."""
        return with_test_counts(work, self.results("check", work, start))

    def results(self, key: str, work: Attempt, start: Attempt) -> tuple[Result, ...]:
        """What each verifier under the policy's `key` finds. A verifier's own fault gives `unchecked`."""
        if key not in self.by_key:
            return ()
        with self.log.catch(key) as fault:
            try:
                return self._remembered(key, work, work.baseline(start))
            except Held as held:
                fault.error = str(held)
        reason = f"The {key} could not finish: {fault.error}."
        signals = {name: None for name, about in VERDICT_SIGNALS.items() if about.key == key}
        return (Result(_KINDS[key], _KINDS[key], "unchecked", reason=reason, signals=signals),)

    def _remembered(self, key: str, work: Attempt, start: Attempt) -> tuple[Result, ...]:
        if work.files.can_restore and not work.snapshot:
            raise Held("the files were not captured")
        # Only a check depends on the files alone. Other results are kept in the attempt's verdict.
        files = None
        if key == "check":
            files = work.files_key or work.files.fingerprint(None)
        if not files:
            return self._run(key, work, start)
        name = f"{key} {files} {work.environment} {start.files_key}"
        return self.cache.once(name, tuple[Result, ...], lambda: self._run(key, work, start))

    def under(self, key: str, start: Attempt) -> Sequence[Verifier]:
        """The verifiers that the policy's `key` sets up."""
        if key not in self._made:
            self._made.setdefault(key, self.by_key[key](start))
        return self._made[key]

    def _run(self, key: str, work: Attempt, start: Attempt) -> tuple[Result, ...]:
        """Run them side by side. The first has this thread, so that Ctrl-C reaches it."""
        first, *others = self.under(key, start)
        with ThreadPoolExecutor(max(len(others), 1), "guardrail-check") as pool:
            pending = [pool.submit(copy_context().run, verifier, work, start) for verifier in others]
            try:
                return (first(work, start), *(each.result() for each in pending))
            except (KeyboardInterrupt, SystemExit):
                work.files.interrupt()
                raise


def with_test_counts(work: Attempt, results: Sequence[Result]) -> Attempt:
    tests = [result for result in results if result.kind == "tests" and not result.skipped]
    outcomes = {result.passes_start_tests for result in tests}
    if not outcomes or None in outcomes:
        return replace(work, passed=None, tests_passed=0)
    return replace(work, passed=all(outcomes), tests_passed=sum(test.start_tests_passed for test in tests))


def joint_signal(results: Sequence[Result], name: str) -> bool | None:
    """One signal from several verifiers: against the work if any is, and unknown if any cannot tell."""
    against = VERDICT_SIGNALS[name].against
    values = [result.signals[name] for result in results if name in result.signals and not result.skipped]
    if against in values:
        return against
    if not values or None in values:
        return None
    return not against
