"""Run a check in a thread of its own, and wait for it. A run can be given less time, or be cancelled."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import wait
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from guardrail.attempts import Attempt, Context
from guardrail.errors import Held
from guardrail.util.text import count
from guardrail.util.threads import POLL_SECONDS, in_background
from guardrail.verdicts import syntax
from guardrail.verdicts.detect import AUTO, Step, describe_steps, plan
from guardrail.verdicts.places import Folder, Place, beside, open_place, runs_alone, secret_variables
from guardrail.verdicts.projects import Files, Member, find_members
from guardrail.verdicts.results import SuiteResults
from guardrail.verdicts.suite import run_steps
from guardrail.workspace.copies import ToolCaches

PROGRESS_SECONDS = 5.0
LONGEST_START = 900.0  # seconds, unless the policy sets `check_timeout`
_WAIT_FOR_A_COPY = 2.0  # seconds


@dataclass(frozen=True)
class Project:
    """One state of the files, and how a check runs on it."""

    attempt: Attempt
    files: Files
    members: list[Member]
    steps: list[Step]
    is_auto: bool
    to_parse: Mapping[str, str] = field(default_factory=dict)  # changed files, each with its earlier text
    compiles_as_start: bool = False  # what Jest made of an unchanged file at the start is still right

    @classmethod
    def of(cls, context: Context, attempt: Attempt, check: str) -> Self:
        where = context.files.where
        if attempt.files.workspace and attempt.snapshot:
            files = Files.of_attempt(attempt)
        else:
            files = Files.of_folder(where)
        members = find_members(files, where)
        steps = plan(check, files, members, where)
        if context.policy.takes_snapshots:  # then such a linter is a verifier of its own
            steps = [step for step in steps if not step.linter]
        return cls(attempt, files, members, steps, check == AUTO)

    @property
    def command(self) -> str:
        return describe_steps(self.steps)

    @property
    def step_commands(self) -> str:
        return " ".join(step.command for step in self.steps)


class Running:
    """One run, which begins at once.

    Args:
        context: Says where it runs.
        project: What runs.
        turn: Held while it does.
        limit: In seconds, from when its turn comes. It may be lowered later.
        files: The test files to run, if not all.
        agent_works: As for `open_place`.
        caches: Likewise.
        then: Is given the results in the run's thread, before anyone else.
    """

    def __init__(
        self,
        context: Context,
        project: Project,
        turn: AbstractContextManager[object],
        limit: float,
        files: Collection[str],
        agent_works: bool,
        caches: ToolCaches,
        then: Callable[[SuiteResults], None] | None,
    ):
        self.limit = limit
        self._has_place = threading.Event()
        self._began: float | None = None
        self._place: Place | None = None
        self._is_cancelled = False

        def run_in(place: Place) -> SuiteResults:
            if isinstance(place, Folder) and project.is_auto:
                place.hidden_variables = secret_variables(context)
            self._place = place
            self._began = time.monotonic()
            self._has_place.set()
            parse = partial(syntax.new_errors, place, project.to_parse, project.files, project.members)
            with beside(place, parse) as syntax_errors:
                results = run_steps(place, project.steps, files, self._seconds_left)
                results.syntax_errors = syntax_errors()
            results.packages_changed = not isinstance(place, Folder) and place.is_outdated()
            return results

        def run() -> SuiteResults:
            try:
                with turn:
                    self._raise_if_stopped(project)
                    with open_place(context, project.attempt, project.members, agent_works, caches) as place:
                        results = run_in(place)
                self._raise_if_stopped(project)
                if then:
                    then(results)
                return results
            finally:
                self._place = None
                self._has_place.set()

        variables = copy_context()
        self.future = in_background(lambda: variables.run(run), BaseException)

    @property
    def seconds(self) -> float:
        if not self._began:
            return 0.0
        return time.monotonic() - self._began

    def wait_for_copy(self) -> None:
        """Wait briefly for its files to be copied. From then on, nothing that the agent does reaches it."""
        self._has_place.wait(_WAIT_FOR_A_COPY)

    def poll(self) -> bool:
        """Wait a moment, and end its commands if their time is up. Returns whether it is done."""
        if self._seconds_left() <= 0 and (place := self._place):
            place.cancel()
        return bool(wait([self.future], POLL_SECONDS).done)

    def cancel(self) -> None:
        """Returns once its copy is gone, unless it is in a `check_runner`, which cannot be stopped."""
        self._is_cancelled = True
        deadline = time.monotonic() + 10
        with suppress(Exception):
            while not self.poll() and time.monotonic() < deadline:
                pass

    def _seconds_left(self) -> float:
        if self._is_cancelled:
            return 0.0
        return self.limit - self.seconds

    def _raise_if_stopped(self, project: Project) -> None:
        if self._is_cancelled or project.attempt.files.interrupted.is_set():
            raise Held("the run was interrupted")


class Runner:
    """Starts the runs of the check `name`, and shows their progress while a verdict waits for them.

    Its methods take the start's results as `before`, if they are known.
    """

    def __init__(self, context: Context, name: str):
        self._context = context
        self._name = name
        self._turns: dict[int, threading.Lock] = defaultdict(threading.Lock)  # by workspace
        self.caches: dict[str, Path] = {}  # as the last run of the start left them

    def limit(self, before: SuiteResults | None) -> float:
        """The time for a run: what the policy sets, or else what the start's own time calls for."""
        policy = self._context.policy
        if "check_timeout" in policy.model_fields_set:
            return policy.check_timeout
        if not before or before.timed_out:
            return LONGEST_START
        return max(policy.check_timeout, 3 * before.seconds)

    def start(
        self,
        project: Project,
        files: Collection[str],
        before: SuiteResults | None,
        agent_works: bool = False,
        then: Callable[[SuiteResults], None] | None = None,
    ) -> Running:
        """Only a run of the start has `then`, and only such a run leaves its caches to others."""
        if then:
            self.caches.pop("jest", None)
            caches = ToolCaches(self.caches, are_written=True)
        elif project.compiles_as_start:
            caches = ToolCaches(self.caches)
        else:
            caches = ToolCaches({tool: path for tool, path in self.caches.copy().items() if tool != "jest"})
        turn = self._turns[id(project.attempt.files)] if runs_alone(self._context) else nullcontext()
        return Running(self._context, project, turn, self.limit(before), files, agent_works, caches, then)

    def run(self, project: Project, files: Collection[str], before: SuiteResults | None) -> SuiteResults:
        running = self.start(project, files, before)
        try:
            self.wait(running, before)
            return running.future.result()
        finally:
            running.cancel()

    def wait(self, running: Running, before: SuiteResults | None, enough: Callable[[], bool] = bool) -> None:
        """Wait for a run to end, or for `enough` to be true."""
        interrupted = self._context.files.interrupted
        tests = "the tests"
        if before and before.is_read:
            tests = count(len(before.tests) + before.unnamed, "test")
        expected = None
        if before and not before.timed_out:
            expected = round(before.seconds)

        told = time.monotonic()
        while not (running.poll() or enough() or interrupted.is_set()):
            seconds = round(running.seconds)
            summary = f"Running {tests}: {seconds} s"
            if expected:
                summary += f" of about {expected} s"
            self._context.progress[self._name] = summary
            if time.monotonic() - told >= PROGRESS_SECONDS:
                told = time.monotonic()
                fields = {"check": self._name, "seconds": seconds, "expected": expected, "summary": summary}
                self._context.log.event("warning", "guardrail.check_running", **fields)
        if interrupted.is_set():
            raise Held("the run was interrupted")
