"""A session is one conversation's runs, one after another, under the options that a user gave an adapter.

It can be saved and resumed in any process.
"""

import os
import threading
import uuid
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar
from weakref import WeakValueDictionary

from guardrail.attempts import Cache
from guardrail.errors import (
    GuardrailError,
    InputError,
    SnapshotsGone,
    WorkspaceError,
    is_host_control_flow,
    too_new,
    unknown,
)
from guardrail.guard import Guard
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.rule import Ability
from guardrail.run import NextStep, Run, Stop
from guardrail.sessions.apis import Restriction, Sender
from guardrail.sessions.models import ModelQuirks
from guardrail.sessions.overlay import OverlayState, ReasoningAuthors, link
from guardrail.state.stored import without_files
from guardrail.trajectory.messages import Json
from guardrail.trajectory.transcript import NOT_RUN, NOTE_MARK
from guardrail.util.log import log_fault, logger
from guardrail.util.process import processes_behind
from guardrail.workspace import Remote, Workspace

T = TypeVar("T")
PerRun: TypeAlias = T | Callable[[Any], T | None] | None  # a value, or a function of the host's context

FORMAT = 2
# For a step after which the host cannot ask the model again, or cannot change what it is sent.
CHANGES: tuple[Ability, ...] = ("nudge", "rollback", "retry", "fork", "edit_context", "switch_model")
# The name under which the guard sees a call that hands in a structured output. Its own would be unknown.
OUTPUT_TOOL = "submit"
PENDING = "reply/"  # begins the name of a source of spending that its run will count at its next step
MAX_CREDENTIALS = 4  # after a token is refreshed, requests with the old one may still be on their way

_UNAVAILABLE = (WorkspaceError, InputError, OSError)
_shared_spends: WeakValueDictionary[str, SharedSpend] = WeakValueDictionary()  # by their keys
_workspace_owners: list["Session"] = []
_owners_lock = threading.RLock()


class HostOptions(TypedDict, total=False):
    """The arguments of `Guard.watch` that every adapter takes."""

    workspace: PerRun[str | os.PathLike[str] | Remote]
    journal: str | os.PathLike[str] | None
    run_id: PerRun[str]
    task_id: PerRun[str]
    tags: Any


class OverlayOptions(HostOptions, total=False):
    """Those of an adapter that applies the guard's edits to each request."""

    conversation: PerRun[str]  # its name
    store: MutableMapping[str, Any] | None  # where named conversations are saved between requests


class RunObserver(Protocol):
    """What a server is told about its runs."""

    def opened(self, run: Run, is_new: bool) -> None:
        """The run has started, or was resumed from the store."""

    def changed(self, run: Run) -> None:
        """It may have taken a step, or ended."""

    def degraded(self) -> None:
        """A run goes on without its workspace or its journal."""


def resolve(option: Any, context: Any) -> Any:
    """The value of `option`, which may be a function of the host's `context`."""
    return option(context) if callable(option) else option


@dataclass(frozen=True)
class HostConfig:
    """Refuses unknown options, and a policy that asks for an action in `cannot`."""

    guard: Guard
    host: str  # its name in messages
    options: HostOptions
    cannot: Sequence[Ability] = ()
    conversation: PerRun[str] = None
    within: SharedSpend | None = None  # a limit on the cost of all its runs together
    # Only a server has these. With an observer, a run whose workspace or journal cannot be had goes on.
    observer: RunObserver | None = None
    policy_id: str = ""
    cache: Cache | None = None
    quirks: ModelQuirks = field(default_factory=ModelQuirks)

    def __post_init__(self) -> None:
        if extra := sorted(self.options.keys() - HostOptions.__annotations__.keys()):
            raise InputError(unknown("option", extra[0], HostOptions.__annotations__))
        self.guard.require(self.host, self.cannot, self.options.get("workspace"))

    @property
    def has_limits(self) -> bool:
        return self.guard.policy.limits.any or bool(self.within and self.within.limits_cost)

    def report(self, restriction: Restriction) -> None:
        """Warn if the policy needs what `restriction` rules out. The agent is running, so it goes on."""
        try:
            self.guard.require(restriction.cause, restriction.cannot, self.options.get("workspace"))
        except InputError as error:
            self.warn(f"{error}; that action will be held")

    def cannot_guard(self, what: str) -> None:
        """Refuse `what`, a way to call a model, if it would break a promise of the policy. Otherwise warn."""
        policy = self.guard.policy
        if policy.reviews_calls or policy.verdict_names or self.has_limits:
            raise InputError(f"{what} cannot be guarded, and would escape the policy's rules or limits")
        self.warn(f"{what} is not guarded")

    def warn(self, message: str) -> None:
        """Tell the user of something that is not guarded. With `on_error: raise`, `message` is an error."""
        if self.guard.policy.on_error == "raise":
            raise InputError(message)
        warnings.warn(f"guardrail: {message}", stacklevel=2)

    @contextmanager
    def catch_faults(self) -> Iterator[None]:
        """Log an unexpected error and let the agent go on, unless the policy says `on_error: raise`."""
        try:
            yield
        except Exception as error:
            on_purpose = isinstance(error, GuardrailError) or is_host_control_flow(error)
            if on_purpose or self.guard.policy.on_error == "raise":
                raise
            log_fault(self.host, error)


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
        saved = upgraded(saved or {"format": FORMAT})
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
        self.answered_by: str | None = None  # as `chosen_model`, for the latest reply
        self.notices: list[str] = []  # for the person, which no reply has carried yet
        self._processes: tuple[str, ...] = ()  # the one that sent its latest request, then its ancestors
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
    def has_steps(self) -> bool:
        """Whether its run has taken a step, be that in this process or in another."""
        if self._saved_run:
            return len(self._saved_run["checkpoints"]) > 1  # the first is the start
        return bool(self.run and self.run.steps)

    @property
    def has_begun(self) -> bool:
        """False while its first request awaits a reply. Nothing is lost if a retry of that begins anew."""
        state = self.overlay
        return bool(
            self.name or state.reply_key or state.failed or state.edits or self.workspace or self.has_steps
        )

    def update_links(self) -> None:
        names = {link(self.name, credential) for credential in self.credentials if self.name}
        self.links = self.overlay.links() | names

    def note_process(self, socket: int) -> None:
        """If each request has a new process, as with curl, the agent is the one that started them both."""
        assert self.run
        senders = processes_behind(socket)
        known = self._processes or senders
        self.run.requested_by(next((each for each in senders if each in known), None))
        self._processes = senders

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
                state = self._saved_run or (self.run and self.run.state())
                assert state
                self.set_aside()
                self._has_files = False
                self.workspace = None
                self._resume(without_files(state), None, parent)
                self._report_loss(error)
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

    def take_usage(self) -> Any:
        """The usage of the latest reply, for the run to count from now on."""
        usage = self.overlay.usage
        self.overlay.usage = None
        self.shared.leave(PENDING + self.key)
        return usage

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
        run = self._saved_run
        if not run and self.run and not self.stop:
            run = self.run.state()
        return {
            "format": FORMAT,
            "key": self.key,
            "name": self.name,
            "credentials": self.credentials,
            "user": self.user,
            "run_id": self.run_id,
            "policy": self.config.policy_id,
            "run": run,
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
        workspace = None
        if self._has_files:
            workspace = resolve(self.config.options.get("workspace"), context)
            self._claim(workspace)
        parent_run = parent.run if parent else None
        self.run = self.config.guard.resume(
            state, workspace=workspace, shared=self.shared, parent=parent_run, cache=self.config.cache
        )
        self._saved_run = None
        if self.config.observer:
            self.config.observer.opened(self.run, is_new=False)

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
    if run:
        new["run_id"] = run["run_id"]
    if "seen" in notes:
        new["name"] = saved.get("key")
        new["notes"] = {name: notes[name] for name in ("turn", "seen", "reviews_known") if name in notes}
        if text := notes.get("stopped"):
            new["stop"] = [text, text]
        return new

    renamed = {"turn": "request_id", "said": "reply", "reply": "reply_key", "ids": "server_ids"}
    notes.pop("withheld", None)  # they are not numbered, so such an answer is rebuilt from its messages
    new["overlay"] = {renamed.get(name, name): value for name, value in notes.items()}
    if notes.get("named"):
        new["name"] = saved.get("key")
    if notes and run and run["done"] and (run["steering"]["stopped_by"] or run.get("limit")):
        new["stop"] = [run["outcome"], run["steering"]["reply"]]
    return new
