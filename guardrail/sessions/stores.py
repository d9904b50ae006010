"""Where conversations outlive a process: a SQLite file, or Redis for several replicas."""

import os
import sqlite3
import threading
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol

from guardrail.errors import InputError, too_new

FORMAT = 1
KEEP_SECONDS = 7 * 24 * 3600  # after a conversation's last request
MAX_STORED = 20_000  # conversations in a file; Redis has its own `maxmemory`
REDIS_SECONDS = 2  # for a reply
_SAVES_BETWEEN_PRUNES = 1000
_REDIS_SCHEMES = ("redis://", "rediss://")
VERSION = "version"  # the part that changes with every save

Parts = Mapping[str, bytes]


class ConversationStore(Protocol):
    """Holds each conversation as named parts, so that a step need not write the earlier ones again."""

    def find(self, links: Collection[str]) -> list[str]:
        """The keys of the conversations that were last saved with one of `links`."""

    def version(self, key: str) -> bytes | None:
        """The part `VERSION` of the conversation `key`, or None if there is no such conversation."""

    def load(self, key: str) -> Parts:
        """All its parts."""

    def save(self, key: str, expected: bytes | None, parts: Parts, links: Collection[str]) -> bool:
        """Add or replace `parts` as one change. Returns False if its version is not `expected`."""

    def delete(self, key: str) -> None: ...

    def close(self) -> None: ...


def open_store(place: str | os.PathLike[str], name: str) -> ConversationStore:
    """The store called `name` at `place`, which is a folder or a Redis URL."""
    if str(place).startswith(_REDIS_SCHEMES):
        return RedisStore(str(place), name)
    if "://" in str(place):
        raise InputError("a store is a folder, or a URL that begins with redis:// or rediss://")
    path = Path(place).expanduser() / f"{name}.sqlite"
    try:
        return FileStore(path)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"cannot keep conversations here: {error}", path) from error


class FileStore:
    _SCHEMA = f"""
        pragma journal_mode = wal; pragma synchronous = normal; pragma foreign_keys = on;
        create table if not exists conversations (key text primary key, saved real);
        create table if not exists parts (
            key text references conversations on delete cascade, name text, value blob,
            primary key (key, name));
        create table if not exists links (
            link text primary key, key text references conversations on delete cascade);
        create index if not exists links_by_key on links (key);
        pragma user_version = {FORMAT};
    """

    def __init__(self, path: Path):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)  # it holds whole transcripts
        self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._lock, self._saves = threading.RLock(), 0
        [(version,)] = self._query("pragma user_version")
        if version > FORMAT:
            raise InputError(too_new(version, FORMAT), path)
        self._database.executescript(self._SCHEMA)

    def find(self, links: Collection[str]) -> list[str]:
        marks = ",".join("?" * len(links))
        return [key for (key,) in self._query(f"select key from links where link in ({marks})", *links)]

    def version(self, key: str) -> bytes | None:
        rows = self._query("select value from parts where key = ? and name = ?", key, VERSION)
        return rows[0][0] if rows else None

    def load(self, key: str) -> Parts:
        return dict(self._query("select name, value from parts where key = ?", key))

    def save(self, key: str, expected: bytes | None, parts: Parts, links: Collection[str]) -> bool:
        with self._lock, self._database as database:
            database.execute("begin immediate")
            if self.version(key) != expected:
                return False
            upsert = (
                "insert into conversations values (?, ?) on conflict do update set saved = excluded.saved"
            )
            database.execute(upsert, (key, time.time()))
            database.executemany(
                "replace into parts values (?, ?, ?)", [(key, *part) for part in parts.items()]
            )
            database.execute("delete from links where key = ?", (key,))
            database.executemany("replace into links values (?, ?)", [(link, key) for link in links])
            if self._saves % _SAVES_BETWEEN_PRUNES == 0:
                self._prune()
            self._saves += 1
            return True

    def delete(self, key: str) -> None:
        self._query("delete from conversations where key = ?", key)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _prune(self) -> None:
        surplus = "select key from conversations order by saved desc limit -1 offset ?"
        oldest = time.time() - KEEP_SECONDS
        self._query(f"delete from conversations where saved < ? or key in ({surplus})", oldest, MAX_STORED)

    def _query(self, statement: str, *values: object) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


class RedisStore:
    def __init__(self, url: str, name: str):
        import redis  # slow to import, and most servers run alone

        self._prefix, self._conflict = f"guardrail:{name}:", redis.WatchError
        try:
            self._redis: Any = redis.Redis.from_url(
                url, socket_timeout=REDIS_SECONDS, socket_connect_timeout=REDIS_SECONDS, max_connections=1000
            )
            self._redis.ping()
        except (redis.RedisError, ValueError) as error:  # the message leaves out the URL, and so its password
            raise InputError(f"cannot use the Redis store ({type(error).__name__})") from None

    def find(self, links: Collection[str]) -> list[str]:
        return [key.decode() for key in self._redis.mget(map(self._link, links)) if key]

    def version(self, key: str) -> bytes | None:
        version: bytes | None = self._redis.hget(self._hash(key), VERSION)
        return version

    def load(self, key: str) -> Parts:
        return {name.decode(): value for name, value in self._redis.hgetall(self._hash(key)).items()}

    def save(self, key: str, expected: bytes | None, parts: Parts, links: Collection[str]) -> bool:
        with self._redis.pipeline() as change:
            change.watch(self._hash(key))
            if change.hget(self._hash(key), VERSION) != expected:
                return False
            change.multi()
            change.hset(self._hash(key), mapping=parts).expire(self._hash(key), KEEP_SECONDS)
            for link in links:
                change.set(self._link(link), key, ex=KEEP_SECONDS)
            try:
                change.execute()
            except self._conflict:
                return False
            return True

    def delete(self, key: str) -> None:
        self._redis.delete(self._hash(key))

    def close(self) -> None:
        self._redis.close()

    def _hash(self, key: str) -> str:
        return f"{self._prefix}conversation:{key}"

    def _link(self, link: str) -> str:
        return f"{self._prefix}link:{link}"
