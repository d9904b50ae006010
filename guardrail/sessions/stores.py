"""Keeps sessions beyond a process: in a SQLite file, in Redis for replicas, or in a user's mapping."""

import json
import os
import re
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from contextlib import closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from guardrail.errors import InputError, too_new
from guardrail.monitor.spend import Spent
from guardrail.sessions.apis import dumps, loads
from guardrail.sessions.session import PENDING, HostConfig, Session
from guardrail.util.log import log_fault
from guardrail.workspace.home import home

FILE_FORMAT = 1  # of the tables; each session in them has a format of its own
MAPPING_FORMAT = 2
REDIS_PREFIX = "guardrail:v2"
KEEP_SECONDS = 7 * 24 * 3600  # after a session's last request
MAX_STORED = 20_000  # sessions in a file; Redis has its own `maxmemory`
REDIS_SECONDS = 2  # for a reply
STORE_PAUSE_SECONDS = 5  # for which a store that failed is left alone
_SAVES_BETWEEN_PRUNES = 1000
_EMPTY_LOG = "pragma wal_checkpoint(truncate)"  # what was deleted stays in the write-ahead log until then
_REDIS_SCHEMES = ("redis://", "rediss://")

# The names of a session's parts. Its steps are further parts, named by number.
SESSION = "conversation"
VERSION = "version"  # it changes with every save
RUN_ID = "run_id"

Parts = Mapping[str, bytes]
T = TypeVar("T")


class Store(Protocol):
    """Holds each session as named parts, so that a step need not write the earlier ones again."""

    is_searchable: bool  # if not, `find` finds nothing, and only sessions with a name are saved

    def find(self, links: Collection[str]) -> list[str]:
        """The keys of the sessions that were last saved with one of `links`."""

    def version(self, key: str) -> bytes | None:
        """The part `VERSION` of the session `key`, or None if it has none."""

    def load(self, key: str) -> Parts:
        """All its parts."""

    def save(
        self, key: str, parts: Parts, links: Collection[str], expected: bytes | None, replace: bool = False
    ) -> bool:
        """Write `parts` as one change, and with `replace` drop all others.

        Returns False, and changes nothing, if the session's version is not `expected`.
        """

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...


class SavedSessions:
    """Writes sessions to `store`, if there is one, and reads them back. A fault of the store is only logged.

    While Redis fails, a file in the state folder stands in for it, which replicas on one machine share.
    """

    def __init__(self, store: Store | None):
        self.store = store
        self._spare: Store | None = None
        self._failed_at = -float("inf")

    @property
    def works(self) -> bool:
        return time.monotonic() - self._failed_at > STORE_PAUSE_SECONDS

    @property
    def is_searchable(self) -> bool:
        return self.store is not None and self.store.is_searchable

    def find(self, links: Collection[str]) -> list[str]:
        return [key for keys in self._ask(lambda store: store.find(links)) for key in keys]

    def is_outdated(self, session: Session) -> bool:
        """Whether another process has gone on with `session`."""
        return any(self._ask(lambda store: _is_later(store.version(session.key), session.version)))

    def load(self, key: str, config_for: Callable[[str], HostConfig]) -> Session | None:
        """The session `key`. `config_for` is given the id of the policy that it was saved under."""
        found = filter(None, self._ask(lambda store: store.load(key)))
        parts = max(found, key=lambda parts: _count(parts.get(VERSION)), default=None)
        if parts is None:
            return None
        try:
            saved = loads(parts[SESSION])
            run = saved.get("run")
            if run and isinstance(run["checkpoints"], int):
                run["checkpoints"] = [loads(parts[str(at)]) for at in range(run["checkpoints"])]
            session = Session(config_for(saved.get("policy")), {**saved, "key": key})
        except InputError:
            raise
        except (ValueError, LookupError, TypeError) as error:  # it is damaged, so a new run replaces it
            log_fault("store", error)
            self.delete(key)
            return None
        session.version = parts.get(VERSION)
        session.size = sum(map(len, parts.values()))
        session.update_links()
        return session

    def write(self, session: Session) -> bool:
        """Returns False if another process has saved a later state meanwhile."""
        results = self._ask(lambda store: (store, _write(store, session)))
        store, is_latest = next(results, (None, True))
        if self._spare and store is self.store:
            with suppress(sqlite3.Error):
                self._spare.delete(session.key)
        return is_latest

    def delete(self, key: str) -> None:
        list(self._ask(lambda store: store.delete(key)))

    def read_spend(self, session: Session) -> None:
        """Count what other processes have spent on the same request as `session`."""
        if self.is_searchable and session.config.guard.policy.limits.any:
            for parts in self._ask(lambda store: store.load(f"spend/{session.shared.key}")):
                session.shared.report({name: Spent(*json.loads(spent)) for name, spent in parts.items()})

    def write_spend(self, session: Session) -> None:
        """Each source of spending is a part of its own, so processes that share a request never conflict."""
        if not (session.name and self.is_searchable and session.config.guard.policy.limits.any):
            return
        shared = session.shared
        lasting = {
            name: amount for name, amount in shared.unreported().items() if not name.startswith(PENDING)
        }
        parts = {name: json.dumps(amount).encode() for name, amount in lasting.items()}
        if parts and any(list(self._ask(lambda store: store.save(f"spend/{shared.key}", parts, (), None)))):
            shared.report(lasting)

    def close(self) -> None:
        for store in filter(None, (self.store, self._spare)):
            store.close()

    def _ask(self, work: Callable[[Store], T]) -> Iterator[T]:
        """The result of `work` for the store, if that works, and then for any spare."""
        if self.store and self.works:
            try:
                yield work(self.store)
            except InputError:
                raise
            except Exception as error:
                self._failed_at = time.monotonic()
                log_fault("store", error)
                if isinstance(self.store, RedisStore) and not self._spare:
                    with suppress(InputError):  # memory alone then holds the sessions
                        self._spare = open_store(home() / "server", f"{self.store.name}-spare")
        if self._spare:
            with suppress(sqlite3.Error):
                yield work(self._spare)


def _write(store: Store, session: Session) -> bool:
    """Save what has changed. Returns False if another process has saved a later state meanwhile."""
    saved = session.save()
    checkpoints = []
    if run := saved["run"]:
        checkpoints = run["checkpoints"]
        saved["run"] = {**run, "checkpoints": len(checkpoints)}
    version = f"{_count(session.version) + 1}.{secrets.token_hex(4)}".encode()
    parts = {VERSION: version, SESSION: dumps(saved), RUN_ID: dumps(session.run_id)}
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


def _count(version: bytes | None) -> int:
    """How many times a session has been saved. The versions of format 1 do not say."""
    number, dot, _ = (version or b"").partition(b".")
    return int(number) if dot else 0


def _is_later(stored: bytes | None, own: bytes | None) -> bool:
    return stored not in (None, own) and _count(stored) >= _count(own)


class Stored(NamedTuple):
    key: str
    idle: float  # seconds since it was saved
    size: int
    run_id: bytes | None  # as JSON


def open_store(place: str | os.PathLike[str], name: str) -> Store:
    """The store called `name` at `place`, which is a folder or a Redis URL."""
    if str(place).startswith(_REDIS_SCHEMES):
        return RedisStore(str(place), name)
    return FileStore(_folder(place) / f"{name}.sqlite")


def _folder(place: str | os.PathLike[str]) -> Path:
    if re.search(r"^\s*rediss?(:|//)|^\w+:/|://", str(place), re.IGNORECASE):
        raise InputError("a store is a folder, or a URL that begins with redis:// or rediss://")
    return Path(place).expanduser()


def prune(
    older_than: float | None, run_id: str | None, dry_run: bool, place: str | None = None
) -> list[tuple[str, int]]:
    """Remove sessions from the stores in the state folder, and return the name and size of each.

    Args:
        older_than: Seconds for which a session must have been idle. With neither this nor `run_id`, a week.
        run_id: Remove only the session of this run.
        dry_run: Remove nothing.
        place: One more folder of stores, or a Redis URL.
    """
    if older_than is None:
        older_than = 0 if run_id else KEEP_SECONDS
    folders = {home() / "server", home() / "hooks"}
    stores: list[FileStore | RedisStore] = []
    if place and place.startswith(_REDIS_SCHEMES):
        with closing(RedisStore(place, "")) as first:
            keys = first.client.scan_iter(f"{REDIS_PREFIX}:*:conversation:*")
            stores += [RedisStore(place, name) for name in {key.decode().split(":")[2] for key in keys}]
    elif place:
        folders.add(_folder(place))
    files = [path for folder in sorted(folders) for path in folder.glob("conversations*.sqlite")]

    removed = []
    for store in chain(stores, map(FileStore, files)):
        with closing(store):
            for stored in store.listing():
                stored_run = json.loads(stored.run_id or b"null")
                if stored.idle < older_than or run_id not in (None, stored_run):
                    continue
                removed.append((f"conversation of {stored_run or stored.key}", stored.size))
                if not dry_run:
                    store.delete(stored.key)
    return removed


class FileStore:
    is_searchable = True
    _SCHEMA = f"""
        pragma journal_mode = wal; pragma synchronous = normal; pragma foreign_keys = on;
        pragma secure_delete = on;
        create table if not exists conversations (key text primary key, saved real);
        create table if not exists parts (
            key text references conversations on delete cascade, name text, value blob,
            primary key (key, name));
        create table if not exists links (
            link text primary key, key text references conversations on delete cascade);
        create index if not exists links_by_key on links (key);
        pragma user_version = {FILE_FORMAT};
    """

    def __init__(self, path: Path):
        self._lock = threading.RLock()
        self._saves = 0
        try:
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            if not path.exists():  # closing the file again would drop this process's locks on it
                path.touch(0o600)  # it holds the transcripts of the runs under way
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            [(version,)] = self._query("pragma user_version")
            if version > FILE_FORMAT:
                raise InputError(too_new(version, FILE_FORMAT), path)
            self._database.executescript(self._SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot keep conversations here: {error}", path) from error

    def find(self, links: Collection[str]) -> list[str]:
        marks = ",".join("?" * len(links))
        return [key for (key,) in self._query(f"select key from links where link in ({marks})", *links)]

    def version(self, key: str) -> bytes | None:
        rows = self._query("select value from parts where key = ? and name = ?", key, VERSION)
        return rows[0][0] if rows else None

    def load(self, key: str) -> Parts:
        return dict(self._query("select name, value from parts where key = ?", key))

    def save(
        self, key: str, parts: Parts, links: Collection[str], expected: bytes | None, replace: bool = False
    ) -> bool:
        with self._lock, self._database as database:
            database.execute("begin immediate")
            if self.version(key) != expected:
                return False
            database.execute(
                "insert into conversations values (?, ?) on conflict do update set saved = excluded.saved",
                (key, time.time()),
            )
            dropped = replace and database.execute("delete from parts where key = ?", (key,)).rowcount
            database.executemany("replace into parts values (?, ?, ?)", [(key, *p) for p in parts.items()])
            database.execute("delete from links where key = ?", (key,))
            database.executemany("replace into links values (?, ?)", [(link, key) for link in links])
            if self._saves % _SAVES_BETWEEN_PRUNES == 0:
                surplus = "select key from conversations order by saved desc limit -1 offset ?"
                expired = f"delete from conversations where saved < ? or key in ({surplus})"
                database.execute(expired, (time.time() - KEEP_SECONDS, MAX_STORED))
            self._saves += 1
        if dropped and "0" not in parts:  # its run is over
            self._query(_EMPTY_LOG)
        return True

    def delete(self, key: str) -> None:
        with self._lock:
            if self._database.execute("delete from conversations where key = ?", (key,)).rowcount:
                self._query(_EMPTY_LOG)

    def listing(self) -> list[Stored]:
        rows = self._query(
            "select key, ? - saved, sum(length(value)), max(iif(name = ?, value, null))"
            " from conversations join parts using (key) group by key",
            time.time(),
            RUN_ID,
        )
        return [Stored(*row) for row in rows]

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


class RedisStore:
    is_searchable = True

    def __init__(self, url: str, name: str):
        import redis  # slow to import, and most servers run alone

        self.name = name
        self._prefix = f"{REDIS_PREFIX}:{name}:"
        self._old_prefix = f"guardrail:{name}:"  # format 1 had no version in its keys
        self._conflict = redis.WatchError
        try:
            self.client: Any = redis.Redis.from_url(
                url, socket_timeout=REDIS_SECONDS, socket_connect_timeout=REDIS_SECONDS, max_connections=1000
            )
            self.client.ping()
        except (redis.RedisError, ValueError) as error:  # the message leaves out the URL, and so its password
            raise InputError(f"cannot use the Redis store ({type(error).__name__})") from None

    def find(self, links: Collection[str]) -> list[str]:
        names = [f"{prefix}link:{link}" for prefix in (self._prefix, self._old_prefix) for link in links]
        return [key.decode() for key in self.client.mget(names) if key]

    def version(self, key: str) -> bytes | None:
        version: bytes | None = self.client.hget(self._hash(key), VERSION)
        return version

    def load(self, key: str) -> Parts:
        fields = self.client.hgetall(self._hash(key))
        old = f"{self._old_prefix}conversation:{key}"
        if not fields and self.client.exists(old):
            self.client.renamenx(old, self._hash(key))
            fields = self.client.hgetall(self._hash(key))
        return {name.decode(): value for name, value in fields.items()}

    def save(
        self, key: str, parts: Parts, links: Collection[str], expected: bytes | None, replace: bool = False
    ) -> bool:
        with self.client.pipeline() as change:
            if VERSION in parts:
                change.watch(self._hash(key))
                if change.hget(self._hash(key), VERSION) != expected:
                    return False
                change.multi()
            if replace:
                change.delete(self._hash(key))
            change.hset(self._hash(key), mapping=parts).expire(self._hash(key), KEEP_SECONDS)
            for link in links:
                change.set(f"{self._prefix}link:{link}", key, ex=KEEP_SECONDS)
            try:
                change.execute()
            except self._conflict:
                return False
            return True

    def delete(self, key: str) -> None:
        self.client.delete(self._hash(key))

    def listing(self) -> Iterator[Stored]:
        for name in self.client.scan_iter(self._hash("*")):
            key = name.decode().removeprefix(self._hash(""))
            idle = KEEP_SECONDS - self.client.ttl(name)
            yield Stored(key, idle, self.client.memory_usage(name) or 0, self.client.hget(name, RUN_ID))

    def close(self) -> None:
        self.client.close()

    def _hash(self, key: str) -> str:
        return f"{self._prefix}conversation:{key}"


class MappingStore:
    """Keeps each session as one string in a user's `mapping`, such as a `shelve`."""

    is_searchable = False

    def __init__(self, mapping: MutableMapping[str, Any]):
        self._mapping = mapping
        self._lock = threading.RLock()

    def find(self, links: Collection[str]) -> list[str]:
        return []

    def version(self, key: str) -> bytes | None:
        return self.load(key).get(VERSION)

    def load(self, key: str) -> Parts:
        with self._lock:
            text = self._mapping.get(key)
        if not text:
            return {}
        stored = json.loads(text)
        if stored["format"] > MAPPING_FORMAT:
            raise InputError(f"this conversation's {too_new(stored['format'], MAPPING_FORMAT)}")
        if stored["format"] == 1:  # it is the session alone
            return {SESSION: text.encode(), VERSION: b"0"}
        return {name: value.encode() for name, value in stored["parts"].items()}

    def save(
        self, key: str, parts: Parts, links: Collection[str], expected: bytes | None, replace: bool = False
    ) -> bool:
        with self._lock:
            found = self.load(key)
            if found.get(VERSION) != expected:
                return False
            if not replace:
                parts = {**found, **parts}
            texts = {name: value.decode() for name, value in parts.items()}
            self._mapping[key] = json.dumps({"format": MAPPING_FORMAT, "parts": texts})
            return True

    def delete(self, key: str) -> None:
        with self._lock:
            self._mapping.pop(key, None)

    def close(self) -> None:
        """The mapping is the user's to close."""
