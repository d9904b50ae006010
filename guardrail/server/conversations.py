"""The server's conversations: the recent ones in memory, and all of them in the store."""

import hashlib
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Any

from guardrail.errors import InputError, WorkspaceError
from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.server.bodies import dumps, loads
from guardrail.server.metrics import Metrics, RunMeter
from guardrail.server.settings import ServerSettings
from guardrail.sessions.config import HostConfig
from guardrail.sessions.links import links_of, links_to
from guardrail.sessions.stores import VERSION, ConversationStore, open_store
from guardrail.sessions.table import LIMIT, ConversationIndex, OverlayConversation
from guardrail.state import stored
from guardrail.trajectory.wire import Json
from guardrail.util.log import log_fault, logger

HOST = "the server"
MAX_BYTES_IN_MEMORY = 256 * 2**20  # of transcripts
STORE_PAUSE_SECONDS = 5  # for which a store that failed is left alone


class Configs:
    """The configs for the runs of one `guard`: with all of `settings`, and for when a part cannot be had."""

    def __init__(self, guard: Guard, settings: ServerSettings):
        named: Any = {
            "run_id": attrgetter("run_id"),
            "task_id": lambda request: request.task_id or settings.task_id,
            "tags": lambda request: {**settings.tags, **request.tags},
        }
        journaled: Any = {**named, "journal": settings.journal}
        self.name = hashlib.sha256(guard.policy.model_dump_json().encode()).hexdigest()[:16]
        self.whole = HostConfig(guard, HOST, {**journaled, "workspace": settings.workspace})
        self.without_workspace = HostConfig(guard, HOST, journaled, ["workspace"])
        self.without_journal = HostConfig(guard, HOST, named, ["workspace"])


class ServerConversation(OverlayConversation):
    """If its workspace or journal cannot be had, its run goes on without them, and nothing is raised."""

    config: HostConfig
    run: Run | None
    workspace: Any
    _saved_run: Json | None

    def __init__(self, index: "ServerIndex", saved: Json | None = None):
        self._index, self._meter = index, RunMeter(index.metrics)
        self._configs = index.configs_named((saved or {}).get("policy"))
        super().__init__(self._configs.whole, saved)
        if (saved or {}).get("without_workspace"):
            self.config = self._configs.without_workspace
        self.links: set[str] = links_of(self.state)
        self.size = 0  # the bytes of its latest request
        self.version: bytes | None = None  # in the store, when it was last loaded or saved
        self.dumped: stored.Dumped = {}
        self._stored_checkpoints: list[Json] = []

    def start_run(self, history: list[Any], context: Any, **overrides: Any) -> Run:
        configs = self._configs = self._index.latest_configs()
        self.size = context.size
        first = configs.whole if context.owns_workspace else configs.without_workspace
        errors: list[Exception] = []
        for config in (first, configs.without_workspace, configs.without_journal):
            self.config = config
            try:
                run: Run = super().start_run(history, context, **overrides)
                break
            except (WorkspaceError, InputError, OSError) as error:
                errors.append(error)
                self._give_up_workspace()
        else:
            raise errors[-1]  # such as a limit on cost with no price, which no run could keep
        if errors:
            self._warn_of_loss(errors[0])
        self._watch(run, is_new=True)
        return run

    def resume_run(self, context: Any) -> Run | None:
        self.size, before, saved = context.size, self.run, self._saved_run
        try:
            super().resume_run(context)
            if saved and not self.run:
                raise WorkspaceError("the run's snapshots are gone")
        except (WorkspaceError, InputError, OSError) as error:
            if not (state := saved or (self.run and self.run.state())):
                raise
            self.config, self._saved_run = self._configs.without_workspace, None
            self._give_up_workspace()
            self.run = self.config.guard.resume(stored.without_files(state))
            self._warn_of_loss(error)
        if self.run and self.run is not before:
            self._watch(self.run, is_new=False)
        return self.run

    def close(self) -> None:
        super().close()
        self.count()

    def set_aside(self) -> None:
        """Let go of the workspace, and leave the run open for whoever loads it from the store."""
        self.suspend()
        with self._owners_lock, suppress(ValueError):
            self._owners.remove(self)

    def count(self) -> None:
        """Add what its run has done since the last call to the metrics."""
        with self.config.catch_faults():
            self._meter.update()

    @property
    def is_worth_saving(self) -> bool:
        """Not while its first request awaits a reply and there is nothing to lose. A retry begins anew."""
        state, run = self.state, self.run
        has_begun = state.reply_key or state.failed or state.edits or self.workspace or (run and run.steps)
        return bool(self.version or has_begun)

    def write_to(self, store: ConversationStore) -> bool:
        """Save what has changed. Returns False if another server has saved it meanwhile."""
        saved = {**self.save(), "policy": self._configs.name}
        saved["without_workspace"] = self.config is not self._configs.whole
        checkpoints, known = saved["run"]["checkpoints"] if saved["run"] else [], self._stored_checkpoints
        saved["run"] = saved["run"] and {**saved["run"], "checkpoints": len(checkpoints)}
        parts = {VERSION: secrets.token_hex(8).encode(), "conversation": dumps(saved)}
        for at, checkpoint in enumerate(checkpoints):
            if at >= len(known) or checkpoint is not known[at]:
                parts[str(at)] = dumps(checkpoint)
        if store.save(self.key, self.version, parts, self.links):
            self.version, self._stored_checkpoints = parts[VERSION], checkpoints
            return True
        if self.version is None or store.version(self.key) is not None:
            return False
        self.version, self._stored_checkpoints = None, []  # the store has lost it
        return self.write_to(store)

    @classmethod
    def read_from(
        cls, store: ConversationStore, key: str, index: "ServerIndex"
    ) -> "ServerConversation | None":
        parts = store.load(key)
        if not parts:
            return None
        saved = loads(parts["conversation"])
        if run := saved["run"]:
            run["checkpoints"] = [loads(parts[str(at)]) for at in range(run["checkpoints"])]
        conversation = cls(index, saved)
        conversation.version, conversation.size = parts[VERSION], sum(map(len, parts.values()))
        return conversation

    def _watch(self, run: Run, is_new: bool) -> None:
        self._meter.follow(run, is_new)
        if self._index.settings.on_run:
            self._index.settings.on_run(run)

    def _give_up_workspace(self) -> None:
        self.set_aside()
        self.workspace = None

    def _warn_of_loss(self, error: Exception) -> None:
        self._index.metrics.degraded.inc()
        why = "this run goes on with no check, rollback, retry or fork"
        why += ", and with no journal" if self.config is self._configs.without_journal else ""
        logger().error("guardrail.no_workspace", error=str(error), why=why)


class ServerIndex(ConversationIndex):
    """The conversations of a server with `settings`, whose runs count in `metrics`."""

    _known: dict[str, ServerConversation]  # type: ignore[assignment]

    def __init__(self, settings: ServerSettings, metrics: Metrics):
        self.settings, self.metrics = settings, metrics
        self._latest = Configs(settings.guard, settings)
        self._configs = {self._latest.name: self._latest}
        options: Any = {"workspace": settings.workspace, "conversation": attrgetter("conversation")}
        super().__init__(settings.guard, HOST, options)
        self._shared = open_store(settings.store, _store_name(settings)) if settings.store else None
        self._store_failed_at = -float("inf")

    @property
    def store_works(self) -> bool:
        return time.monotonic() - self._store_failed_at > STORE_PAUSE_SECONDS

    def latest_configs(self) -> Configs:
        """The configs for a new run, after a look at whether the policy has changed."""
        try:
            if self.settings.reload and (guard := self.settings.reload()):
                self._latest = Configs(guard, self.settings)
                self._configs[self._latest.name], self.config = self._latest, self._latest.whole
                logger().warning("guardrail.policy_reloaded", policy=guard.policy.name)
        except (InputError, OSError) as error:
            logger().error("guardrail.policy_not_reloaded", error=str(error))
        return self._latest

    def configs_named(self, name: str | None) -> Configs:
        """The configs that a stored run began with, if this process has had that policy."""
        return self._configs.get(name or "", self._latest)

    def is_paused_reply(self, key: str) -> bool:
        self._load_linked(links_to([key], None))
        return bool(super().is_paused_reply(key))

    def is_outdated(self, conversation: ServerConversation) -> bool:  # type: ignore[override]
        with self._using_store() as store:
            return store is not None and store.version(conversation.key) not in (None, conversation.version)
        return False

    def close(self) -> None:
        """Save the open runs, after any check that is under way. If they are to be closed, do not wait."""
        keeps_runs = self._shared is not None and not self.settings.close_runs
        for conversation in list(self._known.values()):
            if not keeps_runs and conversation.lock.locked() and conversation.run:
                conversation.run.interrupt()
            conversation.lock.acquire()
            if keeps_runs and conversation.version:
                conversation.set_aside()
                conversation.lock.release()
                continue
            with self.config.catch_faults():
                conversation.close()
            self.release(conversation)
        if self._shared:
            self._shared.close()

    def _new(self, saved: Json | None = None) -> ServerConversation:
        return ServerConversation(self, saved)

    def _candidates(self, name: str | None, keys: list[str], server_id: str | None) -> Sequence[str]:
        if name is not None:
            self._refresh([name])
            return [name]
        return self._load_linked(links_to(keys, server_id))

    def _load_linked(self, links: set[str]) -> list[str]:
        """The keys of the conversations with one of `links`. Afterwards they are in memory, up to date."""
        with self._lock:
            found = [key for key, known in self._known.items() if not links.isdisjoint(known.links)]
        stored_keys: list[str] = []
        with self._using_store() as store:
            stored_keys = store.find(links) if store else []
        self._refresh(list(dict.fromkeys(stored_keys)))
        return list(dict.fromkeys([*found, *stored_keys]))

    def _refresh(self, keys: list[str]) -> None:
        with self._using_store() as store:
            if store is None:
                return
            for key in keys:
                with self._lock:
                    if known := self._known.pop(key, None):  # put last, so that it stays in memory for now
                        self._known[key] = known
                if known and (known.lock.locked() or not self.is_outdated(known)):
                    continue
                loaded = ServerConversation.read_from(store, key, self)
                with self._lock:
                    if loaded is None or self._known.get(key) is not known:
                        continue
                    self._known[key] = loaded
                if known:
                    known.set_aside()

    def _keep(self, conversation: ServerConversation, forget: bool) -> None:  # type: ignore[override]
        conversation.count()
        conversation.links = links_of(conversation.state)
        with self._using_store() as store:
            if store and forget:
                store.delete(conversation.key)
            elif store and conversation.is_worth_saving and not conversation.write_to(store):
                forget = True  # the other server's state is loaded at the next request
                conversation.set_aside()
        with self._lock:
            if forget and self._known.get(conversation.key) is conversation:
                del self._known[conversation.key]
            surplus = self._take_surplus()
        for oldest in surplus:
            with self._using_store() as store:
                if store and not oldest.version:
                    oldest.write_to(store)
            if oldest.version:
                oldest.set_aside()
            else:
                oldest.close()

    def _take_surplus(self) -> list[ServerConversation]:
        """Remove and return the least recently used conversations, as far as memory is past its limits."""
        surplus, size = [], sum(known.size for known in self._known.values())
        count = len(self._known)
        for known in self._known.values():
            if count <= LIMIT and size <= MAX_BYTES_IN_MEMORY:
                break
            if not known.lock.locked():
                surplus.append(known)
                count, size = count - 1, size - known.size
        return [self._known.pop(known.key) for known in surplus]

    @contextmanager
    def _using_store(self) -> Iterator[ConversationStore | None]:
        """The store, if there is one and it works. Meanwhile, memory alone holds the conversations."""
        try:
            yield self._shared if self.store_works else None
        except Exception as error:
            self._store_failed_at = time.monotonic()
            log_fault("store", error)


def _store_name(settings: ServerSettings) -> str:
    """Servers share conversations only if they have the same workspace, or none."""
    if settings.workspace is None:
        return "conversations"
    path = os.fsencode(os.path.realpath(settings.workspace))
    return f"conversations-{hashlib.sha256(path).hexdigest()[:16]}"
