"""Run the branches of a fork at once, each in a copy of the files, in threads or in asyncio tasks."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from guardrail.attempts import Attempt, Ending
from guardrail.interventions import fork as forks
from guardrail.monitor.reading import Reading
from guardrail.state.run_state import Details, ForkState, RunState
from guardrail.trajectory.step_function import AsyncStepFunction, StepFunction, Stepped, acall_step, call_step
from guardrail.util.threads import POLL_SECONDS, in_thread

ProcessStep = Callable[[RunState, Stepped], Reading | None]  # scores a branch's step, and applies stop rules
# In a branch's thread or task, so that its step function reads its own `run.model`.
running_branch: contextvars.ContextVar[RunState | None] = contextvars.ContextVar(
    "running_branch", default=None
)


class ParallelFork:
    """Call `run` or `arun`, and then always `finish`."""

    def __init__(self, state: RunState, fork: ForkState, process: ProcessStep, max_steps: int | None):
        self._state, self._fork, self._process, self._max_steps = state, fork, process, max_steps
        self._indexes = range(1, fork.options.branches + 1)
        self._branches: list[RunState] = []
        self._granted: dict[int, int] = {}  # by running branch: the steps that it has been allowed
        self._in_step: set[int] = set()  # branches whose step function is running
        self._winner: Attempt | None = None
        self._cancelled = False
        self._lock = threading.Lock()

    def run(self, step: StepFunction) -> None:
        def run_branch(index: int) -> None:
            branch = self._open(index)
            running_branch.set(branch)
            while branch and self._may_step(branch):
                try:
                    stepped = call_step(step, branch.history.messages, branch.files.where, branch.model)
                except Exception as error:
                    self._fail(branch, error)
                else:
                    self._after_step(branch, stepped)

        with ThreadPoolExecutor(len(self._indexes), "guardrail-branch") as pool:
            threads = [pool.submit(contextvars.copy_context().run, run_branch, i) for i in self._indexes]
            try:
                for thread in threads:
                    thread.result()
            except BaseException:
                self.cancel()
                while wait(threads, POLL_SECONDS).not_done:
                    self.cancel()
                raise

    async def arun(self, step: AsyncStepFunction) -> None:
        async def run_branch(index: int) -> None:
            branch = await in_thread(self._open, index, interrupt=self.cancel)
            running_branch.set(branch)
            if branch is None:
                return
            while await in_thread(self._may_step, branch, interrupt=self.cancel):
                try:
                    stepped = await acall_step(
                        step, branch.history.messages, branch.files.where, branch.model
                    )
                except Exception as error:
                    await in_thread(self._fail, branch, error)
                else:
                    await in_thread(self._after_step, branch, stepped, interrupt=self.cancel)

        tasks = [asyncio.ensure_future(run_branch(index)) for index in self._indexes]
        try:
            await asyncio.gather(*map(asyncio.shield, tasks))  # so that `cancel` comes before theirs
        except BaseException:
            self.cancel()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise

    def cancel(self) -> None:
        self._cancelled = True
        self._state.files.interrupt()

    def finish(self) -> Details:
        """Install the winner in the workspace itself, and remove the copies."""
        state, fork = self._state, self._fork
        try:
            for branch in self._branches:
                if branch.branch in self._granted:
                    self._end(branch, "cut")
            return forks.conclude(state, fork, self._winner)
        except BaseException:
            state.switch_to(fork.first.path, fork.first.answered)
            forks.abandon(state)
            raise
        finally:
            for branch in self._branches:
                if branch.files.workspace:
                    with state.log.catch("workspace"):
                        branch.files.workspace.close()

    def _open(self, index: int) -> RunState | None:
        with self._state.log.catch("workspace"):
            branch = self._state.copy_for_branch(index, forks.start_of_branch(self._state, self._fork, index))
            branch.use_model(forks.model_of(self._state, self._fork, index))
            with self._lock:
                self._branches.append(branch)
                self._granted[index] = 0
            return branch
        return None

    def _may_step(self, branch: RunState) -> bool:
        """Allow the branch one more step, or end it."""
        state, index = self._state, branch.branch
        with self._lock:
            if index not in self._granted:
                return False
            granted = {**self._granted, index: self._granted[index] + 1}
            steps = state.spend.steps + len(self._in_step)
            over = (
                self._winner or self._cancelled or (self._max_steps is not None and steps >= self._max_steps)
            )
            state.limit = state.limit or state.limit_reached(len(self._in_step))
            if not (over or state.limit) and forks.within_budget(
                state, self._fork, [n for n in granted.values() if n]
            ):
                self._granted = granted
                self._in_step.add(index)
                return True
        self._end(branch, "cut")
        return False

    def _after_step(self, branch: RunState, stepped: Stepped) -> None:
        with self._lock:
            self._in_step.discard(branch.branch)
            reading = self._process(branch, stepped)
            self._state.limit = self._state.limit or branch.limit  # a person's stop ends every branch
        if branch.files.can_restore and not branch.history.last.files:  # without a snapshot it cannot win
            self._end(branch, "raised")
        elif reading and (ending := forks.ending_of(branch, self._fork, reading)):
            self._end(branch, ending)

    def _fail(self, branch: RunState, error: Exception) -> None:
        branch.log.warn_once("branch", "guardrail.branch_failed", error=repr(error))
        self._end(branch, "raised")

    def _end(self, branch: RunState, ending: Ending) -> None:
        attempt, wins = branch.as_attempt(ending), False
        if ending == "barrier" or not self._winner:
            with branch.log.catch("fork"):
                attempt = forks.tested(branch, self._fork, attempt)
                wins = forks.wins_at_once(branch, self._fork, attempt)
        with self._lock:
            del self._granted[attempt.index]
            self._in_step.discard(attempt.index)
            self._fork.branches.append(attempt)
            # What cannot be undone must stay, even if another branch has passed the check.
            if wins and (not self._winner or (ending == "barrier" and self._winner.ending != "barrier")):
                self._winner = attempt
