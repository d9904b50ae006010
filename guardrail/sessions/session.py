"""A conversation is a sequence of runs. It can be saved as JSON and resumed in any process."""

import os
import threading
import uuid
from collections.abc import Iterable
from typing import Any, ClassVar

from guardrail.errors import InputError, SnapshotsGone, WorkspaceError, too_new
from guardrail.run import Run
from guardrail.sessions.config import HostConfig, resolve
from guardrail.sessions.models import ReasoningAuthors
from guardrail.state.stored import Dumped
from guardrail.trajectory.notes import NOT_RUN, NOTE_MARK
from guardrail.trajectory.wire import Json
from guardrail.util.log import logger
from guardrail.workspace import Remote

FORMAT = 1
MAX_IN_MEMORY = 512  # conversations, for each adapter object
# For a run's `cannot`. An adapter leaves another model's reasoning in the host's history, and drops it from
# each request, since a later turn goes back to the host's model.
KEEPS_REASONING = "drop_reasoning"
# The name under which the guard sees a call that hands in a structured output. Its own would be unknown.
OUTPUT_TOOL = "submit"


def chosen_model(run: Run | None) -> str | None:
    """The model that the policy has chosen for the next step of `run`. None for the host's own."""
    return run.model if run and run.model != run.host_model else None


def is_stopped(run: Run) -> bool:
    """Whether `run` ends as a stop. A limit does not take away a final answer that stands."""
    return bool(run.stopped_by) or (run.stopped and not run.answered)


def closing_text(run: Run) -> str:
    """What stands in place of the answer of `run`, which is done and has none."""
    kept = "an earlier attempt was kept, since it did better on the checks; it gave no final answer"
    return run.reply or f"{NOTE_MARK} {run.outcome if run.stopped else kept}"


def deny_all(call_ids: Iterable[str]) -> dict[str, str]:
    """The results for `call_ids` when an adapter's own fault kept the `before` rules from seeing them."""
    return dict.fromkeys(call_ids, f"{NOT_RUN} The guard could not check it.")


class Conversation:
    """`saved` is the result of `save`. A subclass keeps its own state under the key `notes`."""

    _owners: ClassVar[list["Conversation"]] = []  # those that hold a workspace
    _owners_lock: ClassVar[threading.RLock] = threading.RLock()

    def __init__(self, config: HostConfig, saved: Json | None = None):
        saved = saved or {}
        if saved.get("format", FORMAT) > FORMAT:
            raise InputError(f"this conversation's {too_new(saved['format'], FORMAT)}")
        self.config = config
        self.key: str = saved.get("key") or uuid.uuid4().hex
        self.run: Run | None = None
        self.lock = threading.Lock()  # held while the guard works on it
        self.workspace: str | Remote | None = None  # the one that it last claimed
        self.displaced: set[str] = set()  # the keys of the conversations that it took that workspace from
        self.reasoning = ReasoningAuthors(saved.get("reasoning"))
        self.dumped: Dumped | None = None  # as for `Run.state`
        self._saved_run: Json | None = saved.get("run")
        self._drop_block: bool = saved.get("drop_block", False)

    @property
    def finished(self) -> bool:
        """Whether its next step needs a new run."""
        return bool(self._saved_run["done"]) if self._saved_run else self.run is None or self.run.done

    @property
    def drop_block(self) -> bool:
        """Whether an edit, in this run or an earlier one, has unbound Anthropic's thinking blocks."""
        return self._drop_block or bool(self.run and self.run.drop_block)

    def start_run(self, history: list[Any], context: Any, **overrides: Any) -> Run:
        """Open a run after `history`. Options are resolved on `context`; `overrides` replace some."""
        options = {name: resolve(option, context) for name, option in self.config.options.items()}
        self._drop_block = self.drop_block
        self._claim(options.get("workspace"))
        cannot = (*self.config.cannot, KEEPS_REASONING)
        self.run = self.config.guard.watch(history=history, cannot=cannot, **options | overrides)
        self._saved_run = None
        return self.run

    def resume_run(self, context: Any) -> Run | None:
        """The latest run, ready for a step unless it is done. The workspace is resolved on `context`."""
        if self._saved_run:
            workspace = resolve(self.config.options.get("workspace"), context)
            if not self.finished:
                self._claim(workspace)
            try:
                self.run = self.config.guard.resume(self._saved_run, workspace=workspace)
            except SnapshotsGone as error:  # the host went back to a run that has ended since
                logger().warning("guardrail.not_resumed", error=str(error))
                self.run = None
            self._saved_run = None
        elif self.run and not self.run.done and self not in self._owners:
            self._claim(self.run.workspace)
        return self.run

    def record_reasoning(self, messages: list[Any]) -> None:
        """Before a step: credit the model that was called last with the new reasoning in `messages`."""
        if self.config.guard.policy.agent_models:
            self.reasoning.record(messages, None if self.finished else chosen_model(self.run))

    def inherit_from(self, origin: "Conversation") -> None:
        """Take over what is known of the reasoning in `origin`, whose messages this one begins with."""
        self._drop_block, self.reasoning = origin.drop_block, ReasoningAuthors(dict(origin.reasoning.models))

    def forget_run(self) -> None:
        self._drop_block, self.run = self.drop_block, None

    def save(self) -> Json:
        run = self._saved_run or (self.run and self.run.state())
        saved = {"format": FORMAT, "key": self.key, "run": run, "drop_block": self.drop_block}
        return {**saved, "reasoning": dict(self.reasoning.models)}

    def suspend(self) -> None:
        """Release the workspace for another process or conversation. The next step takes it again."""
        if self.run and not self.run.done:
            self.run.suspend()

    def close(self) -> None:
        """Close the run, unless it lost its workspace: closing it could replace the new owner's files."""
        with self._owners_lock:
            is_owner = self in self._owners
            if is_owner:
                self._owners.remove(self)
        if self.run and (is_owner or self.workspace is None):
            self.run.close()

    def _claim(self, workspace: Any) -> None:
        """Suspend an idle run that holds this workspace, since hosts abandon runs without closing them."""
        if workspace is None or not self.config.guard.policy.takes_snapshots:
            return
        with self._owners_lock:
            self.workspace = workspace if isinstance(workspace, Remote) else os.path.realpath(workspace)
            others = [owner for owner in self._owners if owner is not self]
            other = next((owner for owner in others if owner.workspace == self.workspace), None)
            if other and not other.finished:
                worked_meanwhile = self.key in other.displaced and other.run and other.run.steps
                if worked_meanwhile or not other.lock.acquire(blocking=False):
                    advice = "give each conversation its own: `workspace` may be a function"
                    raise WorkspaceError(f"two runs at once need the workspace {workspace}; {advice}")
                try:
                    other.suspend()
                finally:
                    other.lock.release()
                self.displaced = {other.key, *other.displaced} - {self.key}
            self._owners[:] = [self, *(owner for owner in others if owner is not other)]
