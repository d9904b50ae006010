"""The sessions of one adapter object or server: the recent ones in memory, and all of them in its store."""

import json
import secrets
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.monitor.shared import SharedSpend, Spent
from guardrail.rules.actions import Ability
from guardrail.sessions.apis import dumps, loads
from guardrail.sessions.config import HostConfig, OverlayOptions
from guardrail.sessions.session import Session
from guardrail.sessions.stores import RUN_ID, SESSION, VERSION, MappingStore, Store
from guardrail.util.log import log_fault

MAX_SESSIONS = 512  # in memory
MAX_BYTES = 256 * 2**20  # of their transcripts
STORE_PAUSE_SECONDS = 5  # for which a store that failed is left alone
PENDING = "reply/"  # begins the name of a source of spending that its run will count at its next step


class SessionTable:
    """Any thread may use it.

    Args:
        config: For new runs. It may be replaced with `use`.
        store: Where the sessions outlive the process.
        shares_workspace: Unlock a run's workspace between requests, since another process may get the next.
    """

    def __init__(self, config: HostConfig, store: Store | None = None, shares_workspace: bool = False):
        self.config = config
        self._configs = {config.policy_id: config}
        self._store = store
        self._shares_workspace = shares_workspace
        self._store_failed_at = -float("inf")
        self._sessions: dict[str, Session] = {}  # the least recently used first
        self._lock = threading.RLock()

    @classmethod
    def for_options(
        cls, guard: Guard, host: str, options: OverlayOptions, cannot: Sequence[Ability] = ()
    ) -> "SessionTable":
        """The table of an adapter that takes `OverlayOptions`. The arguments are those of `HostConfig`."""
        rest: Any = dict(options)
        conversation = rest.pop("conversation", None)
        mapping = rest.pop("store", None)
        if mapping is not None and conversation is None:
            raise InputError("`store` needs `conversation`: a key, or a function that gives one")
        config = HostConfig(guard, host, rest, cannot, conversation)
        if mapping is None:
            return cls(config)
        return cls(config, MappingStore(mapping), shares_workspace=True)

    def use(self, config: HostConfig) -> None:
        """Give new runs another config. Those under way keep theirs."""
        self.config = config
        self._configs[config.policy_id] = config

    @property
    def store_works(self) -> bool:
        return time.monotonic() - self._store_failed_at > STORE_PAUSE_SECONDS

    # Finding a session

    def get(self, key: str) -> Session | None:
        """The session `key`. It is read from the store if that has a later state of it."""
        with self._lock:
            known = self._sessions.pop(key, None)
            if known:  # put last, so that it stays in memory for now
                self._sessions[key] = known
        if known and (known.lock.locked() or not self.is_outdated(known)):
            return known
        loaded = self._load(key)
        with self._lock:
            if loaded is None or self._sessions.get(key) is not known:
                return self._sessions.get(key)
            self._sessions[key] = loaded
        if known:
            known.set_aside()
        return loaded

    def linked(self, links: Collection[str]) -> list[Session]:
        """The sessions that have one of `links`."""
        keys = [key for key, session in self.in_memory().items() if not session.links.isdisjoint(links)]
        with self._using_store() as store:
            keys += store.find(links) if store else []
        found = map(self.get, dict.fromkeys(keys))
        return [session for session in found if session]

    def in_memory(self) -> dict[str, Session]:
        with self._lock:
            return dict(self._sessions)

    def is_outdated(self, session: Session) -> bool:
        """Whether another process has gone on with `session`."""
        with self._using_store() as store:
            return store is not None and _is_later(store.version(session.key), session.version)
        return False

    # Working on a session

    def acquire(self, choose: Callable[[], Session]) -> Session:
        """Lock the session that `choose` finds or makes, until `release`. No two threads choose at once."""
        with self._lock:
            session = choose()
            session = self._sessions.setdefault(session.key, session)
            is_free = session.lock.acquire(blocking=False)
        if not is_free:
            session.lock.acquire()
        if session.finished:
            session.config = self.config
        return session

    def release(self, session: Session) -> None:
        try:
            self.put(session)
        finally:
            session.lock.release()

    def take(self, key: str) -> Session | None:
        """Remove a session from memory, so that nobody else gets it until `put`."""
        with self._lock:
            return self._sessions.pop(key, None)

    def put(self, session: Session, key: str | None = None) -> None:
        """Save `session`, and keep it under `key` or its own. Forget it if no later request needs it."""
        key = key or session.key
        if session.run and session.config.observer:
            session.config.observer.changed(session.run)
        if session.finished:
            session.close()
            session.forget_run()
        elif self._shares_workspace:
            session.suspend()
        session.update_links()

        keeps = session.is_worth_keeping
        with self._using_store() as store:
            if store and (session.name or store.is_searchable):
                self._write_spend(store, session)
                if not keeps:
                    store.delete(session.key)
                elif session.has_begun and not self._write(store, session):
                    keeps = False  # the other process's state is loaded at the next request
                    session.set_aside()
        with self._lock:
            if keeps:
                self._sessions.setdefault(key, session)
            elif self._sessions.get(key) is session:
                del self._sessions[key]
            surplus = self._take_surplus()
        for oldest in surplus:
            self._evict(oldest)

    def read_spend(self, shared: SharedSpend) -> None:
        """Count in `shared` what other processes have spent on the same request."""
        with self._using_store() as store:
            if store and store.is_searchable and self.config.guard.policy.limits.any:
                parts = store.load(f"spend/{shared.key}")
                shared.report({name: Spent(*json.loads(spent)) for name, spent in parts.items()})

    def close(self, ends_runs: bool = False) -> None:
        """End the runs that no store holds, or with `ends_runs` all of them, without waiting for a check."""
        for session in self.in_memory().values():
            ends = ends_runs or self._store is None
            if ends and session.run and session.lock.locked():
                session.run.interrupt()
            session.lock.acquire()
            if session.version and not ends:
                session.set_aside()
                session.lock.release()
                continue
            with self.config.catch_faults():
                session.close()
            self.release(session)
        with self._lock:
            self._sessions.clear()
        if self._store:
            self._store.close()

    def _take_surplus(self) -> list[Session]:
        """Remove the least recently used sessions, as far as memory is past its limits."""
        surplus = []
        size = sum(session.size for session in self._sessions.values())
        for key, session in list(self._sessions.items()):
            if len(self._sessions) <= MAX_SESSIONS and size <= MAX_BYTES:
                break
            if not session.lock.locked():
                surplus.append(self._sessions.pop(key))
                size -= session.size
        return surplus

    def _evict(self, session: Session) -> None:
        with self._using_store() as store:
            if store and store.is_searchable and not session.version:
                self._write(store, session)
        if session.version:
            session.set_aside()
        else:
            session.close()

    # The store

    @contextmanager
    def _using_store(self) -> Iterator[Store | None]:
        """The store, if there is one and it works. Meanwhile, memory alone holds the sessions."""
        try:
            yield self._store if self.store_works else None
        except InputError:
            raise
        except Exception as error:
            self._store_failed_at = time.monotonic()
            log_fault("store", error)

    def _load(self, key: str) -> Session | None:
        parts = None
        with self._using_store() as store:
            parts = store.load(key) if store else None
        if not parts:
            return None
        try:
            saved = loads(parts[SESSION])
            run = saved.get("run")
            if run and isinstance(run["checkpoints"], int):
                run["checkpoints"] = [loads(parts[str(at)]) for at in range(run["checkpoints"])]
            session = Session(self._configs.get(saved.get("policy"), self.config), {**saved, "key": key})
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:  # it is damaged, so a new run replaces it
            log_fault("store", error)
            with self._using_store() as store:
                if store:
                    store.delete(key)
            return None
        session.version = parts.get(VERSION)
        session.size = sum(map(len, parts.values()))
        session.update_links()
        return session

    def _write(self, store: Store, session: Session) -> bool:
        """Save what has changed. Returns False if another process has saved a later state meanwhile."""
        saved = session.save()
        run = saved["run"]
        checkpoints = run["checkpoints"] if run else []
        version = f"{_count(session.version) + 1}.{secrets.token_hex(4)}".encode()
        parts = {
            VERSION: version,
            SESSION: dumps({**saved, "run": run and {**run, "checkpoints": len(checkpoints)}}),
            RUN_ID: dumps(session.run_id),
        }
        known = session.stored_checkpoints
        changed = {
            str(at): dumps(checkpoint)
            for at, checkpoint in enumerate(checkpoints)
            if at >= len(known) or checkpoint is not known[at]
        }
        drops_steps = not known or len(checkpoints) < len(known)
        if drops_steps or not store.save(session.key, parts | changed, session.links, session.version):
            # It is also written whole where the store has lost it, or has gone back to an earlier state.
            found = store.version(session.key)
            if _is_later(found, session.version):
                return False
            parts |= {str(at): dumps(checkpoint) for at, checkpoint in enumerate(checkpoints)}
            if not store.save(session.key, parts, session.links, found, replace=True):
                return False
        session.version = version
        session.stored_checkpoints = checkpoints
        return True

    def _write_spend(self, store: Store, session: Session) -> None:
        """Each source of spending is a part of its own, so processes that share a request never conflict."""
        if not (session.name and store.is_searchable and session.config.guard.policy.limits.any):
            return
        spent = session.shared.unreported()
        lasting = {name: amount for name, amount in spent.items() if not name.startswith(PENDING)}
        if lasting:
            parts = {name: json.dumps(amount).encode() for name, amount in lasting.items()}
            store.save(f"spend/{session.shared.key}", parts, (), None)
            session.shared.report(lasting)


def _count(version: bytes | None) -> int:
    """How many times a session has been saved. The versions of format 1 do not say."""
    number, dot, _ = (version or b"").partition(b".")
    return int(number) if dot else 0


def _is_later(stored: bytes | None, own: bytes | None) -> bool:
    return stored not in (None, own) and _count(stored) >= _count(own)
