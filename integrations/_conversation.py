"""A conversation: one Run after another, which may be put aside and taken up in any process."""

import os
import threading
import uuid
from typing import Any, ClassVar

from guardrail.errors import InputError, WorkspaceError, too_new
from guardrail.run import Run
from guardrail.util.log import logger
from guardrail.workspace import Remote

from ._setup import Setup

FORMAT = 1
Json = dict[str, Any]


class Conversation:
    _holders: ClassVar[dict[object, "Conversation"]] = {}  # by workspace
    _claiming: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, setup: Setup, saved: Json | None = None):
        saved = saved or {}
        if saved.get("format", FORMAT) > FORMAT:
            raise InputError(f"this conversation's {too_new(saved['format'], FORMAT)}")
        self.setup = setup
        self.key: str = saved.get("key") or uuid.uuid4().hex
        self.notes: Json = saved.get("notes", {})  # the adapter's own
        self.run: Run | None = None
        self.working = threading.Lock()  # held while the guard or the model works on it
        self._stored: Json | None = saved.get("run")
        self._drop_block: bool = saved.get("drop_block", False)
        self._place: object = None
        self._displaced: set[str] = set()

    @property
    def over(self) -> bool:
        """Whether its next step needs a new run."""
        return bool(self._stored["done"]) if self._stored else self.run is None or self.run.done

    @property
    def drop_block(self) -> bool:
        """Whether an edit, in this run or an earlier one, has unbound Anthropic's thinking blocks."""
        return self._drop_block or bool(self.run and self.run.drop_block)

    def take_up(self, context: Any) -> Run | None:
        """The latest run, ready for a step unless it is over."""
        if self._stored:
            workspace = self.setup.workspace(context)
            if not self.over:
                self._claim(workspace)
            try:
                self.run = self.setup.guard.resume(self._stored, workspace=workspace)
            except WorkspaceError as error:  # a host may go back to a run that has ended since
                if "are gone" not in str(error):
                    raise
                logger().warning("guardrail.not_resumed", error=str(error))
                self.run = None
            self._stored = None
        elif self.run and not self.run.done and self._holders.get(self._place) is not self:
            self._claim(self.run.workspace)
        return self.run

    def begin(self, history: list[Any], context: Any, model: str | None = None) -> Run:
        self._drop_block, workspace = self.drop_block, self.setup.workspace(context)
        self._claim(workspace)
        self.run, self._stored = self.setup.watch(workspace, history, context, model), None
        return self.run

    def forget_run(self) -> None:
        self._drop_block, self.run = self.drop_block, None

    def save(self) -> Json:
        run = self._stored or (self.run and self.run.state())
        return {
            "format": FORMAT,
            "key": self.key,
            "run": run,
            "drop_block": self.drop_block,
            "notes": self.notes,
        }

    def park(self) -> None:
        """Let go of the workspace, which another process or conversation may need. A step takes it again."""
        if self.run and not self.run.done:
            self.run.suspend()

    def close(self) -> None:
        """A run that made way for another is left alone: closing it might replace that one's files."""
        with self._claiming:
            holds = self._holders.get(self._place) is self
            if holds:
                del self._holders[self._place]
        if self.run and (holds or self._place is None):
            self.run.close()

    def _claim(self, workspace: Any) -> None:
        """Hosts drop runs without a word, so an idle one makes way. Two that are both at work are refused."""
        if workspace is None or not self.setup.guard.policy.takes_snapshots:
            return
        self._place = id(workspace) if isinstance(workspace, Remote) else os.path.realpath(workspace)
        with self._claiming:
            other = self._holders.get(self._place, self)
            if other is not self and not other.over:
                overtaken = self.key in other._displaced and other.run and other.run.steps
                if overtaken or not other.working.acquire(blocking=False):
                    advice = "give each conversation its own: `workspace` may be a function"
                    raise WorkspaceError(f"two runs at once need the workspace {workspace}; {advice}")
                try:
                    other.park()
                finally:
                    other.working.release()
                self._displaced = {other.key, *other._displaced} - {self.key}
            self._holders[self._place] = self
