"""One run of a check in a thread of its own, which can be waited for, given less time, or cancelled."""

import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import wait
from contextlib import AbstractContextManager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Self

from guardrail.attempts import Attempt, Context
from guardrail.errors import Held
from guardrail.util.threads import POLL_SECONDS, in_background
from guardrail.verdicts.detect import AUTO, Step, describe_steps, plan
from guardrail.verdicts.places import Folder, Place, open_place, secret_variables
from guardrail.verdicts.projects import Files, Member, find_members
from guardrail.verdicts.results import SuiteResults
from guardrail.verdicts.suite import run_steps


@dataclass(frozen=True)
class Project:
    """One state of the files, and how a check runs on it."""

    attempt: Attempt
    files: Files
    members: list[Member]
    steps: list[Step]
    is_auto: bool

    @classmethod
    def of(cls, context: Context, attempt: Attempt, check: str) -> Self:
        where = context.files.where
        workspace = attempt.files.workspace
        if workspace and attempt.snapshot:
            files = Files.of_snapshot(workspace, attempt.snapshot)
        else:
            files = Files.of_folder(where)
        members = find_members(files, where)
        return cls(attempt, files, members, plan(check, files, members, where), check == AUTO)

    @property
    def command(self) -> str:
        return describe_steps(self.steps)


class Running:
    """Begins at once.

    Args:
        context: Says where it runs.
        project: What runs.
        turn: Held while it does.
        limit: In seconds, from when its turn comes. It may be lowered later.
        files: The test files to run, if not all.
        agent_works: As for `open_place`.
        then: Gets the results in that thread, and returns those to give.
    """

    def __init__(
        self,
        context: Context,
        project: Project,
        turn: AbstractContextManager[object],
        limit: float,
        files: Collection[str] = (),
        agent_works: bool = False,
        then: Callable[[SuiteResults], SuiteResults] = lambda results: results,
    ):
        self.limit = limit
        self.has_place = threading.Event()  # from then on, nothing that the agent does can reach it
        self._began: float | None = None
        self._place: Place | None = None
        self._is_cancelled = False

        def run() -> SuiteResults:
            try:
                with turn:
                    self._raise_if_cancelled()
                    with open_place(context, project.attempt, project.members, agent_works) as place:
                        if isinstance(place, Folder) and project.is_auto:
                            place.hidden_variables = secret_variables(context)
                        self._place = place
                        self._began = time.monotonic()
                        self.has_place.set()
                        results = run_steps(place, project.steps, files, self._seconds_left)
                        results.packages_changed = not isinstance(place, Folder) and place.is_outdated()
                self._raise_if_cancelled()
                if project.attempt.files.interrupted.is_set():
                    raise Held("the run was interrupted")
                return then(results)
            finally:
                self._place = None
                self.has_place.set()

        variables = copy_context()
        self.future = in_background(lambda: variables.run(run), BaseException)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began if self._began else 0.0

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
        return 0.0 if self._is_cancelled else self.limit - self.seconds

    def _raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise Held("the run was interrupted")
