"""A run's files, as far as its policy needs them: snapshots, or only fingerprints for the journal."""

import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from guardrail.errors import WorkspaceError
from guardrail.trajectory.transcript import Checkpoint
from guardrail.workspace import Restored, Tracker, Where, Workspace, open_workspace
from guardrail.workspace.commands import Commands


@dataclass
class RunFiles:
    where: Where | None = None
    ignore: Sequence[str] = ()
    max_file_size: int | None = None
    workspace: Workspace | None = None  # only where the policy takes snapshots
    tracker: Tracker | None = None  # only where a journal wants fingerprints and there is no workspace
    suspended: Any = None  # the workspace's state, while it is suspended
    interrupted: threading.Event = field(default_factory=threading.Event)
    commands: Commands = field(default_factory=Commands)  # runs the check where there is no `workspace`

    def attach(self, run_id: str, snapshots: bool, own: Sequence[Path]) -> None:
        """Lock the workspace, or else only track it. `own` is the journal, which no rollback may touch."""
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
    def can_restore(self) -> bool:
        return self.workspace is not None

    def captured(self, checkpoint: Checkpoint) -> Checkpoint:
        """The checkpoint with the files as they are now."""
        if not self.workspace:
            return checkpoint
        return replace(checkpoint, files=self.workspace.snapshot(), moment=self.workspace.moment)

    def agent_idle(self) -> AbstractContextManager[None]:
        """Marks the time in which the guard handles a step, when any write is someone else's."""
        return self.workspace.agent_idle() if self.workspace else nullcontext()

    def verdict_key(self, snapshot: str | None) -> str | None:
        """Equal for snapshots that differ only in what was written during checks."""
        return self.workspace.verdict_key(snapshot) if self.workspace and snapshot else snapshot

    def restore(self, checkpoint: Checkpoint, why: str) -> Restored | None:
        if not self.workspace:
            return None
        if checkpoint.files is None:
            raise WorkspaceError(f"the files after step {checkpoint.number} were not captured")
        return self.workspace.restore(checkpoint.files, why, checkpoint.moment)

    def anchor(self, why: str) -> None:
        """Until `settle`, `guardrail undo` takes back all restores as one, even after a crash."""
        if self.workspace:
            self.workspace.anchor(why)

    def settle(self) -> str | None:
        return self.workspace.settle() if self.workspace else None

    def fingerprint(self, snapshot: str | None) -> str | None:
        if self.workspace:
            return self.workspace.fingerprint(snapshot)
        return self.tracker.fingerprint() if self.tracker else None

    def diff(self, old: str | None, new: str | None) -> str | None:
        return self.workspace.diff(old, new) if self.workspace and old and new else None

    def copy(self, snapshot: str | None) -> "RunFiles":
        """Files of its own for a parallel branch."""
        if not (self.workspace and snapshot):
            return self
        copy = self.workspace.copy(snapshot)
        return replace(self, where=copy.where, workspace=copy)

    def release(self, keep: bool) -> None:
        """Unlock the workspace. With `keep`, its snapshots stay for a resume."""
        workspace, self.workspace, self.suspended = self.workspace, None, self.suspended if keep else None
        if not keep:
            self.tracker = None
        if workspace and keep:
            self.suspended = workspace.state()
            workspace.suspend()
        elif workspace:
            workspace.close()

    def interrupt(self) -> None:
        """Kill the checks that are running, here and in copies, and start no more."""
        self.interrupted.set()
        self.commands.cancel()
        if workspace := self.workspace:
            workspace.cancel()
