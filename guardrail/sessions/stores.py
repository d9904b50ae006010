"""Where sessions outlive a process: a SQLite file, Redis for several replicas, or a user's own mapping."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from guardrail.errors import InputError, too_new
from guardrail.workspace.home import home

FILE_FORMAT = 1  # of the tables; each session in them has a format of its own
MAPPING_FORMAT = 2
REDIS_PREFIX = "guardrail:v2"
KEEP_SECONDS = 7 * 24 * 3600  # after a session's last request
MAX_STORED = 20_000  # sessions in a file; Redis has its own `maxmemory`
REDIS_SECONDS = 2  # for a reply
_SAVES_BETWEEN_PRUNES = 1000
_REDIS_SCHEMES = ("redis://", "rediss://")

# The names of a session's parts. Its steps are further parts, named by number.
SESSION = "conversation"
VERSION = "version"  # it changes with every save
RUN_ID = "run_id"

Parts = Mapping[str, bytes]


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


class Stored(NamedTuple):
    key: str
    idle: float  # seconds since it was saved
    size: int
    run_id: bytes | None  # as JSON


def open_store(place: str | os.PathLike[str], name: str) -> Store:
    """The store called `name` at `place`, which is a folder or a Redis URL."""
    if str(place).startswith(_REDIS_SCHEMES):
        return RedisStore(str(place), name)
    if "://" in str(place):
        raise InputError("a store is a folder, or a URL that begins with redis:// or rediss://")
    return FileStore(Path(place).expanduser() / f"{name}.sqlite")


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
    removed = []
    for store in _stores_at(place):
        with closing(store):
            for stored in store.listing():
                stored_run = json.loads(stored.run_id or b"null")
                if stored.idle < older_than or run_id not in (None, stored_run):
                    continue
                removed.append((f"conversation of {stored_run or stored.key}", stored.size))
                if not dry_run:
                    store.delete(stored.key)
    return removed


def _stores_at(place: str | None) -> Iterator["FileStore | RedisStore"]:
    folders = {home() / "server", home() / "hooks"}
    if place and place.startswith(_REDIS_SCHEMES):
        yield from RedisStore.all_at(place)
    elif place:
        folders.add(Path(place).expanduser())
    for folder in sorted(folders):
        yield from map(FileStore, folder.glob("conversations*.sqlite"))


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
                self._drop_expired()
            self._saves += 1
        if dropped and "0" not in parts:  # its run is over
            self._empty_log()
        return True

    def delete(self, key: str) -> None:
        with self._lock:
            if self._database.execute("delete from conversations where key = ?", (key,)).rowcount:
                self._empty_log()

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

    def _empty_log(self) -> None:
        """What was deleted stays in the write-ahead log until that is emptied."""
        self._query("pragma wal_checkpoint(truncate)")

    def _drop_expired(self) -> None:
        surplus = "select key from conversations order by saved desc limit -1 offset ?"
        oldest = time.time() - KEEP_SECONDS
        self._query(f"delete from conversations where saved < ? or key in ({surplus})", oldest, MAX_STORED)

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


class RedisStore:
    is_searchable = True

    def __init__(self, url: str, name: str):
        import redis  # slow to import, and most servers run alone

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

    @classmethod
    def all_at(cls, url: str) -> list["RedisStore"]:
        with closing(cls(url, "")) as store:
            keys = store.client.scan_iter(f"{REDIS_PREFIX}:*:conversation:*")
            return [cls(url, name) for name in {key.decode().split(":")[2] for key in keys}]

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
            merged = parts if replace else {**found, **parts}
            texts = {name: value.decode() for name, value in merged.items()}
            self._mapping[key] = json.dumps({"format": MAPPING_FORMAT, "parts": texts})
            return True

    def delete(self, key: str) -> None:
        with self._lock:
            self._mapping.pop(key, None)

    def close(self) -> None:
        """The mapping is the user's to close."""
