"""A session is one conversation's runs, one after another. It can be saved and resumed in any process."""

import os
import threading
import uuid
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from guardrail.errors import InputError, SnapshotsGone, WorkspaceError, too_new
from guardrail.monitor.shared import SharedSpend
from guardrail.rules.actions import Ability
from guardrail.run import NextStep, Run, Stop
from guardrail.sessions.config import HostConfig, resolve
from guardrail.sessions.models import ReasoningAuthors
from guardrail.sessions.overlay import OverlayState, link
from guardrail.state.stored import without_files
from guardrail.trajectory.notes import NOT_RUN, NOTE_MARK
from guardrail.trajectory.wire import Json
from guardrail.util.log import logger
from guardrail.workspace import Workspace

FORMAT = 2
# For a step after which the host cannot ask the model again, or cannot change what it is sent.
CHANGES: tuple[Ability, ...] = ("nudge", "rollback", "retry", "fork", "edit_context", "switch_model")
# The name under which the guard sees a call that hands in a structured output. Its own would be unknown.
OUTPUT_TOOL = "submit"
MAX_CREDENTIALS = 4  # after a token is refreshed, requests with the old one may still be on their way

_UNAVAILABLE = (WorkspaceError, InputError, OSError)
_shared_spends: WeakValueDictionary[str, SharedSpend] = WeakValueDictionary()  # by their keys
_workspace_owners: list["Session"] = []
_owners_lock = threading.RLock()


class Sender(NamedTuple):
    """Who sent a request to a server that anyone on the machine can reach."""

    credential: str  # a hash of its key or token
    user: int | None  # the id of its user, where the system tells


class StoppedRun(NamedTuple):
    """All that is kept of a stopped run, so that the stop can be repeated until a person writes."""

    outcome: str
    reply: str | None


def closing_text(run: Run) -> str:
    """What stands in place of the answer of `run`, which is done and has none."""
    if run.stopped:
        return run.reply or f"{NOTE_MARK} {run.outcome}"
    return f"{NOTE_MARK} An earlier attempt was kept, since it did better on the checks. It gave no answer."


def deny_all(call_ids: Iterable[str]) -> dict[str, str]:
    """The results for `call_ids` when an adapter's own fault kept the `before` rules from seeing them."""
    return dict.fromkeys(call_ids, f"{NOT_RUN} The guard could not check it.")


class Session:
    """`saved` is the result of `save`, in this release or an earlier one."""

    def __init__(self, config: HostConfig, saved: Json | None = None):
        saved = upgraded(saved) if saved else {}
        self.config = config
        self.key: str = saved.get("key") or uuid.uuid4().hex
        self.name: str | None = saved.get("name")  # without one, it is recognised by its messages
        self.credentials: list[str] = saved.get("credentials", [])  # as in `Sender`, the latest last
        self.user: int | None = saved.get("user")
        self.run: Run | None = None
        self.run_id: str | None = saved.get("run_id")  # of the latest run
        self.stop = StoppedRun(*saved["stop"]) if saved.get("stop") else None
        self.drop_block: bool = saved.get("drop_block", False)  # as in `NextStep`, in any run so far
        self.reasoning = ReasoningAuthors(saved.get("reasoning"))
        self.overlay = OverlayState.model_validate(saved.get("overlay", {}))
        self.notes: Json = saved.get("notes", {})  # the adapter's own
        self.shared = self._shared_from(saved.get("shared"))
        self._saved_run: Json | None = saved.get("run")
        self._has_files: bool = saved.get("has_files", True)

        # These are not saved.
        self.lock = threading.Lock()  # held while the guard works on it
        self.local: Any = None  # the adapter's own, until the run is over
        self.notices: list[str] = []  # for the person, which no reply has carried yet
        self.processes: tuple[str, ...] = ()  # the one that sent its latest request, then its ancestors
        self.links: set[str] = set()  # by which its table finds it
        self.size = 0  # the bytes of its latest request, if a server knows them
        self.version: bytes | None = None  # of its copy in a store or a checkpoint, if there is one
        self.stored_checkpoints: list[Json] = []
        self.workspace: Any = None  # the one that it last claimed
        self.displaced: set[str] = set()  # the keys of the sessions that it took that workspace from

    @property
    def finished(self) -> bool:
        """Whether its next step needs a new run."""
        if self._saved_run:
            return bool(self._saved_run["done"])
        return self.run is None or self.run.done

    @property
    def chosen_model(self) -> str | None:
        """The model that the policy has chosen for the next step. None for the host's own."""
        run = self.run
        if run and not run.done and run.model != run.host_model:
            return run.model
        return None

    @property
    def is_worth_keeping(self) -> bool:
        """Whether a later request needs anything of it."""
        has_edits = self.overlay.edits or self.drop_block or any(self.reasoning.models.values())
        # A subagent or a side request may come after the answer.
        policy = self.config.guard.policy
        shares = self.name and (policy.limits.any or policy.holdout)
        return bool(not self.finished or has_edits or shares or self.stop or self.notes)

    @property
    def has_begun(self) -> bool:
        """False while its first request awaits a reply. Nothing is lost if a retry of that begins anew."""
        state = self.overlay
        has_steps = self.run and self.run.steps
        return bool(
            self.name or state.reply_key or state.failed or state.edits or self.workspace or has_steps
        )

    def update_links(self) -> None:
        names = {link(self.name, credential) for credential in self.credentials if self.name}
        self.links = self.overlay.links() | names

    def add_sender(self, sender: Sender | None) -> None:
        if sender and sender.credential not in self.credentials:
            self.credentials = [*self.credentials, sender.credential][-MAX_CREDENTIALS:]
            self.user = sender.user

    def live_run(self, context: Any, parent: "Session | None" = None) -> Run | None:
        """The run that is under way, ready for a step. Options are resolved on the host's `context`."""
        if self.finished:
            return None
        try:
            if self._saved_run:
                self._resume(self._saved_run, context, parent)
            elif self.run and self._has_files and self not in _workspace_owners:
                self._claim(self.workspace)
        except _UNAVAILABLE as error:
            if self.config.observer:
                self._go_on_without_files(error, parent)
            elif isinstance(error, SnapshotsGone):  # the host went back to a run that has ended since
                logger().warning("guardrail.not_resumed", error=str(error))
                self._saved_run = None
            else:
                raise
        return self.run

    def start_run(
        self,
        history: list[Any],
        context: Any,
        parent: "Session | None" = None,
        has_files: bool = True,
        **overrides: Any,
    ) -> Run:
        """Open a run.

        Args:
            history: The messages before its first step.
            context: What options that are functions are given.
            parent: For a subagent, the session that started it. Only that one checks and restores the files.
            has_files: Whether it may have the workspace.
            overrides: Arguments for `Guard.watch`, in place of the options.
        """
        if parent:
            self.shared = parent.shared
        elif self.shared.held_out is not None:  # it was an earlier run's
            self.shared = self._shared_from(None)
        options = {name: resolve(option, context) for name, option in self.config.options.items()}
        options |= {"history": history, "shared": self.shared, "parent": parent and parent.run, **overrides}
        self.stop = None
        self._saved_run = None
        if parent or not has_files:
            has_files = False
            options["workspace"] = None
        try:
            self.run = self._watch(options, has_files)
        except _UNAVAILABLE as error:
            if not self.config.observer:
                raise
            self.run = self._watch_without_files(options)
            self._report_loss(error)
        self.run_id = self.run.run_id
        if self.config.observer:
            self.config.observer.opened(self.run, is_new=True)
        return self.run

    def advance(
        self, messages: list[Any], final: bool, usage: Any = None, cannot: Collection[Ability] = ()
    ) -> NextStep:
        """As `Run.advance`, for the run that is under way."""
        assert self.run
        step = self.run.advance(messages, final=final, usage=usage, cannot=cannot)
        self.drop_block |= step.drop_block
        return step

    def before_calls(self) -> None:
        """As `Run.before_calls`, if the run has the workspace. In a private copy no person makes edits."""
        if self.run and self in _workspace_owners and not isinstance(self.workspace, Workspace):
            self.run.before_calls()

    def remember_stop(self, step: Stop) -> StoppedRun:
        """For a host that may go on sending the requests of a run that `step` has stopped."""
        self.stop = StoppedRun(step.outcome, step.reply)
        return self.stop

    def record_reasoning(self, messages: list[Any]) -> None:
        """Before a step: credit the model that was called last with the new reasoning in `messages`."""
        if self.config.guard.policy.agent_models:
            self.reasoning.record(messages, self.chosen_model)

    def inherit_edits(self, origin: "Session") -> None:
        """Take over the edits of `origin`, whose messages this one begins with."""
        self.overlay.keys = origin.overlay.keys
        self.overlay.edits = origin.overlay.edits
        self.drop_block = origin.drop_block
        self.reasoning = ReasoningAuthors(origin.reasoning.models)

    def save(self) -> Json:
        shared = self.shared
        return {
            "format": FORMAT,
            "key": self.key,
            "name": self.name,
            "credentials": self.credentials,
            "user": self.user,
            "run_id": self.run_id,
            "policy": self.config.policy_id,
            "run": self._saved_run or (self.run.state() if self.run and not self.stop else None),
            "has_files": self._has_files,
            "stop": self.stop and list(self.stop),
            "drop_block": self.drop_block,
            "reasoning": dict(self.reasoning.models),
            "overlay": self.overlay.model_dump(exclude_defaults=True),
            "notes": self.notes,
            "shared": {"key": shared.key, "started": shared.started, "held_out": shared.held_out},
        }

    def suspend(self) -> None:
        """Unlock the workspace for another process or session. The next step takes it again."""
        if self.run:
            self.run.suspend()

    def set_aside(self) -> None:
        """Let go of the workspace, and leave the run open for whoever loads the saved session."""
        self.suspend()
        with _owners_lock, suppress(ValueError):
            _workspace_owners.remove(self)

    def close(self) -> None:
        """End the run. An answer that waited for a background task is checked now."""
        with _owners_lock:
            is_owner = self in _workspace_owners
            if is_owner:
                _workspace_owners.remove(self)
        # If another session has taken the workspace, closing could replace that one's files.
        if not self.run or (self.workspace is not None and not is_owner):
            return
        try:
            if self.overlay.awaits_tasks and not self.run.done:
                messages = [*self.run.messages, *self.overlay.reply]
                self.advance(messages, final=True, usage=self.overlay.usage, cannot=["send_back"])
        finally:
            self.run.close()
            if self.config.observer:
                self.config.observer.changed(self.run)

    def forget_run(self) -> None:
        """Once the run is over, drop its transcript. A stopped one stays in memory, for `Stopped.run`."""
        self._saved_run = None
        self.local = None
        self.overlay.forget_run()
        if not self.stop:
            self.run = None

    def _shared_from(self, saved: Json | None) -> SharedSpend:
        """In one process, the sessions that were saved with the same one get the same object."""
        shared = SharedSpend(within=self.config.within)
        if saved:
            shared.key = saved["key"]
            shared.started = saved["started"]
            shared.held_out = saved["held_out"]
        return _shared_spends.setdefault(shared.key, shared)

    def _watch(self, options: Json, has_files: bool) -> Run:
        # Another model's reasoning stays in the host's history and is dropped from each request, since a
        # later turn goes back to the host's model.
        cannot = [*self.config.cannot, *options.get("cannot", ()), "drop_reasoning"]
        self._has_files = has_files
        self.workspace = None
        if has_files:
            self._claim(options.get("workspace"))
        else:
            cannot.append("workspace")
        return self.config.guard.watch(**{"cache": self.config.cache, **options, "cannot": cannot})

    def _watch_without_files(self, options: Json) -> Run:
        """If it can, the run still names its folder, so that the folder's owner knows of a second agent."""
        self.set_aside()
        for dropped in ({}, {"workspace": None}):
            with suppress(*_UNAVAILABLE):
                return self._watch(options | dropped, has_files=False)
        # What fails with no journal too, such as a limit on cost with no price, is the caller's to mend.
        return self._watch({**options, "workspace": None, "journal": None}, has_files=False)

    def _resume(self, state: Json, context: Any, parent: "Session | None") -> None:
        workspace = resolve(self.config.options.get("workspace"), context) if self._has_files else None
        self._claim(workspace)
        parent_run = parent.run if parent else None
        self.run = self.config.guard.resume(
            state, workspace=workspace, shared=self.shared, parent=parent_run, cache=self.config.cache
        )
        self._saved_run = None
        if self.config.observer:
            self.config.observer.opened(self.run, is_new=False)

    def _go_on_without_files(self, error: Exception, parent: "Session | None") -> None:
        state = self._saved_run or (self.run and self.run.state())
        assert state
        self.set_aside()
        self._has_files = False
        self.workspace = None
        self._resume(without_files(state), None, parent)
        self._report_loss(error)

    def _report_loss(self, error: Exception) -> None:
        assert self.config.observer
        self.config.observer.degraded()
        why = "this run lost its workspace or journal, and goes on with no check, rollback, retry or fork"
        logger().error("guardrail.no_workspace", error=str(error), why=why)

    def _claim(self, workspace: Any) -> None:
        """Suspend an idle run that holds this workspace, since hosts abandon runs without closing them."""
        if workspace is None or not self.config.guard.policy.takes_snapshots:
            return
        if isinstance(workspace, str | os.PathLike):
            workspace = os.path.realpath(workspace)
        with _owners_lock:
            self.workspace = workspace
            for other in list(_workspace_owners):
                if other is not self and other.workspace == workspace:
                    self._take_workspace_from(other)
            if self not in _workspace_owners:
                _workspace_owners.append(self)

    def _take_workspace_from(self, other: "Session") -> None:
        if not other.finished:
            worked_meanwhile = self.key in other.displaced and other.run and other.run.steps
            if worked_meanwhile or not other.lock.acquire(blocking=False):
                advice = "give each conversation its own: `workspace` may be a function"
                raise WorkspaceError(f"two runs at once need the workspace {self.workspace}; {advice}")
            try:
                other.suspend()
            finally:
                other.lock.release()
            self.displaced = {other.key, *other.displaced} - {self.key}
        _workspace_owners.remove(other)


def upgraded(saved: Json) -> Json:
    """A session that any release saved, in today's format."""
    if saved["format"] > FORMAT:
        raise InputError(f"this conversation's {too_new(saved['format'], FORMAT)}")
    if saved["format"] == FORMAT:
        return saved

    # Format 1 kept the overlay, or the hook's own state, under `notes`.
    notes = dict(saved.get("notes", {}))
    run = saved.get("run")
    new = {**saved, "format": FORMAT, "notes": {}, "has_files": not saved.get("without_workspace")}
    new["run_id"] = run["run_id"] if run else None
    if "seen" in notes:
        new["name"] = saved.get("key")
        new["notes"] = {name: notes[name] for name in ("turn", "seen", "reviews_known") if name in notes}
        if text := notes.get("stopped"):
            new["stop"] = [text, text]
        return new

    renamed = {"turn": "request_id", "said": "reply", "reply": "reply_key", "ids": "server_ids"}
    notes.pop("withheld", None)  # they are not numbered, so such an answer is rebuilt from its messages
    new["overlay"] = {renamed.get(name, name): value for name, value in notes.items()}
    new["name"] = saved.get("key") if notes.get("named") else None
    if notes and run and run["done"] and (run["steering"]["stopped_by"] or run.get("limit")):
        new["stop"] = [run["outcome"], run["steering"]["reply"]]
    return new
