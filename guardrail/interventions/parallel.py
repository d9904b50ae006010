"""Keep track of the branches of a fork that run at once, each in a copy of the files."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from typing import Any

from guardrail.attempts import Attempt, Ending
from guardrail.interventions import fork as forks
from guardrail.monitor.monitor import Reading
from guardrail.state.run_state import Details, ForkState, RunState
from guardrail.trajectory.messages import Message
from guardrail.util.threads import in_background

# Scores a branch's step and applies stop rules, given its messages, `final` and `usage`.
ProcessStep = Callable[[RunState, list[Message], bool | None, Any], Reading | None]
# In a branch's thread or task, so that its step function reads its own `run.model`.
running_branch: contextvars.ContextVar[RunState | None] = contextvars.ContextVar(
    "running_branch", default=None
)


def prepare_copies(state: RunState) -> None:
    """Write the branches' files while the agent works, so that a fork need not wait for them."""
    planned = [action.fork for _, action in state.policy.actions() if action.fork and action.fork.parallel]
    if planned and state.files.workspace:
        state.files.workspace.prepare_copies(max(each.branches for each in planned))


class ParallelFork:
    """The loop opens each branch and steps it for as long as it may, and then always calls `finish`."""

    def __init__(self, state: RunState, fork: ForkState, process: ProcessStep, max_steps: int | None):
        self._state = state
        self._fork = fork
        self._process = process
        self._max_steps = max_steps
        self.indexes = range(1, fork.options.branches + 1)
        self._branches: list[RunState] = []
        self._granted: dict[int, int] = {}  # by running branch: the steps that it has been allowed
        self._in_step: set[int] = set()  # branches whose step function is running
        self._winner: Attempt | None = None
        self._cancelled = False
        self._lock = threading.Lock()

    def cancel(self) -> None:
        self._cancelled = True
        self._state.files.interrupt()

    def finish(self) -> Details:
        """Install the winner in the workspace itself, and remove the copies."""
        state = self._state
        fork = self._fork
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
            copies = [branch.files.workspace for branch in self._branches if branch.files.workspace]
            for removal in [in_background(copy.close, Exception) for copy in copies]:
                with state.log.catch("workspace"):
                    removal.result()

    def open(self, index: int) -> RunState | None:
        with self._state.log.catch("workspace"):
            branch = self._state.copy_for_branch(index, forks.start_of_branch(self._state, self._fork, index))
            branch.use_model(forks.model_of(self._state, self._fork, index))
            with self._lock:
                self._branches.append(branch)
                self._granted[index] = 0
            return branch
        return None

    def may_step(self, branch: RunState) -> bool:
        """Allow the branch one more step, or end it."""
        state = self._state
        index = branch.branch
        with self._lock:
            if index not in self._granted:
                return False
            granted = {**self._granted, index: self._granted[index] + 1}
            steps = state.spend.steps + len(self._in_step)
            out_of_steps = self._max_steps is not None and steps >= self._max_steps
            state.limit = state.limit or state.limit_reached(len(self._in_step))
            is_over = self._winner or self._cancelled or out_of_steps or state.limit
            lengths = [length for length in granted.values() if length]
            if not is_over and forks.within_budget(state, self._fork, lengths):
                self._granted = granted
                self._in_step.add(index)
                return True
        self._end(branch, "cut")
        return False

    def after_step(self, branch: RunState, new: Sequence[Message], final: bool | None, usage: Any) -> None:
        with self._lock:
            self._in_step.discard(branch.branch)
            reading = self._process(branch, [*branch.history.messages, *new], final, usage)
            self._state.limit = self._state.limit or branch.limit  # a person's stop ends every branch
        if branch.files.can_restore and not branch.history.last.files:  # without a snapshot it cannot win
            self._end(branch, "raised")
        elif reading and (ending := forks.ending_of(branch, self._fork, reading)):
            self._end(branch, ending)

    def fail(self, branch: RunState, error: Exception) -> None:
        branch.log.warn_once("branch", "guardrail.branch_failed", error=repr(error))
        self._end(branch, "raised")

    def _end(self, branch: RunState, ending: Ending) -> None:
        attempt = branch.as_attempt(ending)
        wins = False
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
