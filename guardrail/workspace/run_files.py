"""A run's files, as far as its policy needs them: snapshots, or only fingerprints for the journal."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from guardrail.errors import WorkspaceError
from guardrail.trajectory.transcript import Checkpoint
from guardrail.workspace import Restored, Tracker, Where, Workspace, open_workspace, writes

_TIME_TO_EDIT = 0.05  # seconds; after a step that took longer, the files are scanned once more


@dataclass
class RunFiles:
    where: Where | None = None
    ignore: Sequence[str] = ()
    max_file_size: int | None = None
    workspace: Workspace | None = None  # only where the policy takes snapshots
    tracker: Tracker | None = None  # only where a journal wants fingerprints and there is no workspace
    suspended: Any = None  # the workspace's state, while it is suspended
    interrupted: threading.Event = field(default_factory=threading.Event)
    borrowed: bool = False  # the workspace is the caller's to close
    run_id: str = ""
    folder: Path | None = None  # where other agents may work too, even if this run was refused the workspace
    has_tools: bool = False  # the agent has made a call, so it writes only during its calls
    _calls_began: bool = False  # since the last step
    _subagents_finished: bool = False  # at the last step
    _captured_at: float = 0.0

    def attach(self, run_id: str, snapshots: bool, own: Sequence[Path]) -> None:
        """Lock the workspace, or else only track it. `own` is the journal, which no rollback may touch."""
        if self.borrowed:
            return
        assert self.where is not None
        limits: dict[str, Any] = {"ignore": self.ignore, "max_file_size": self.max_file_size}
        if snapshots:
            self.workspace = open_workspace(self.where, run_id, resume=self.suspended, own=own, **limits)
            self.suspended = None
        else:
            self.tracker = Tracker(self.where, own=own, **limits)

    def reopen(self, run_id: str) -> None:
        """Lock the workspace again, if it was suspended."""
        if self.suspended:
            self.attach(run_id, snapshots=True, own=())

    @property
    def root(self) -> Path:
        """The folder as an absolute path. It means something only if the folder is on this machine."""
        return Path(str(self.where or ".")).expanduser().absolute()

    @property
    def can_restore(self) -> bool:
        return self.workspace is not None

    def captured(self, path: Sequence[Checkpoint], subagents_finished: bool = False) -> Checkpoint:
        """The last checkpoint of `path`, with the files as they are now. Call it inside `agent_idle`.

        Args:
            path: The steps so far.
            subagents_finished: Whether each subagent that they started is known to have finished.
        """
        last = path[-1]
        try:
            if not self.workspace:
                return last
            first = len(path) - 1
            while first > 0 and (path[first - 1].files is None or path[first - 1].open):
                first -= 1
            steps = [checkpoint.step for checkpoint in path[first:]]
            snapshot = self.workspace.snapshot(writes.of_steps(steps, besides=self._while_idle(path)))
        finally:
            # After the snapshot, since a kill before that makes the step's files pass for later work.
            if self.folder:
                writes.note_step(self.run_id, self.folder, writes.of_steps([last.step]), not last.is_answer)
        self._subagents_finished = subagents_finished
        self.workspace.agent_writes = self._while_idle(path)
        self._calls_began = False
        self._captured_at = time.monotonic()
        return replace(last, files=snapshot, taken_at=self.workspace.taken_at)

    def before_calls(self, path: Sequence[Checkpoint]) -> None:
        """The model has replied to `path`, and none of its calls has begun. So far the agent was idle."""
        self.has_tools = True
        if self.folder:
            writes.note_step(self.run_id, self.folder, writes.NOTHING, goes_on=True)
        if self.workspace and not (path[-1].open or self._calls_began):
            self._calls_began = True  # if the host repeats its request, some may have run
            self.workspace.snapshot(self._while_idle(path))

    def _while_idle(self, path: Sequence[Checkpoint]) -> writes.Writes:
        if not (self.has_tools or path[-1].style):
            return writes.ANYTHING  # it has made no call, so its program may apply the text of its replies
        return writes.between_calls(path, self._subagents_finished)

    @contextmanager
    def agent_idle(self) -> Iterator[None]:
        """Around the guard's handling of a step. After its snapshot, any write is someone else's."""
        workspace = self.workspace
        if not workspace:
            yield
            return
        try:
            yield
        finally:
            idle = workspace.agent_writes
            workspace.agent_writes = writes.ANYTHING
            if idle != writes.ANYTHING and time.monotonic() - self._captured_at > _TIME_TO_EDIT:
                with suppress(WorkspaceError):  # the run may have ended
                    workspace.snapshot(idle)

    def baseline(self, start: Checkpoint, work: Checkpoint) -> str | None:
        """The snapshot to compare `work` with: that of `start`, with all that is not the agent's own edit."""
        if self.workspace and start.files and start.taken_at and work.files and work.taken_at:
            return self.workspace.baseline(start.files, start.taken_at, work.files, work.taken_at)
        return start.files

    def require_restorable(self, checkpoint: Checkpoint) -> None:
        """Raise `Held` if going to the checkpoint would harm someone else's work, or the repository."""
        if self.workspace and checkpoint.files:
            self.workspace.require_restorable(checkpoint.files, checkpoint.taken_at)

    def restore(self, checkpoint: Checkpoint, why: str) -> Restored | None:
        if not self.workspace:
            return None
        if checkpoint.files is None:
            raise WorkspaceError(f"the files after step {checkpoint.number} were not captured")
        return self.workspace.restore(checkpoint.files, why, checkpoint.taken_at)

    def begin_fork(self, why: str) -> None:
        """Until `end_fork`, `guardrail undo` takes back all restores as one, even after a crash."""
        if self.workspace:
            self.workspace.begin_fork(why)

    def end_fork(self) -> str | None:
        if not self.workspace:
            return None
        return self.workspace.end_fork()

    def fingerprint(self, snapshot: str | None) -> str | None:
        if self.workspace:
            return self.workspace.fingerprint(snapshot)
        if not self.tracker:
            return None
        return self.tracker.fingerprint()

    def diff(self, old: str | None, new: str | None) -> str | None:
        if self.workspace and old and new:
            return self.workspace.diff(old, new)
        return None

    def file_diffs(self, start: str, before: str, after: str) -> dict[str, str]:
        """For each file that differs between the snapshots `before` and `after`, its diff from `start`."""
        if not self.workspace:
            return {}
        return self.workspace.file_diffs(start, after, self.workspace.changed_files(before, after))

    def copy(self, checkpoint: Checkpoint) -> "RunFiles":
        """Files of its own for a parallel branch."""
        if not (self.workspace and checkpoint.files):
            return self
        copy = self.workspace.copy(checkpoint.files, checkpoint.taken_at)
        return replace(self, where=copy.where, workspace=copy, borrowed=False, folder=None)

    def release(self, keep: bool) -> None:
        """Unlock the workspace. With `keep`, its snapshots stay for a resume."""
        if self.folder:
            writes.note_step(self.run_id, self.folder, writes.NOTHING, goes_on=False)
        if self.borrowed:
            return
        workspace = self.workspace
        self.workspace = None
        if not keep:
            self.suspended = None
            self.tracker = None
        if workspace and keep:
            self.suspended = workspace.state()
            workspace.suspend()
        elif workspace:
            workspace.close()

    def interrupt(self) -> None:
        """Kill the checks that are running, here and in copies, and start no more."""
        self.interrupted.set()
        if workspace := self.workspace:
            workspace.cancel()
