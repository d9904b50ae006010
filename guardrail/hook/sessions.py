"""Keeps a Claude Code session between hook events, in a file and in this process's memory."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guardrail.hook.events import Event
from guardrail.run import Run
from guardrail.sessions.config import HostConfig, resolve
from guardrail.sessions.session import Conversation
from guardrail.trajectory.wire import Json
from guardrail.util.atomic import write_atomically
from guardrail.workspace.home import private

KEPT_FOR = 30 * 86400  # seconds; a session that sends no SessionEnd leaves its file behind
SHORT_RUN = 10  # steps; a run this short is quick to write after every event


class HookSession(Conversation):
    """The main agent's runs in a session, or one subagent's."""

    def __init__(self, config: HostConfig, saved: Json | None = None):
        super().__init__(config, saved)
        notes = (saved or {}).get("notes", {})
        self.turn: int = notes.get("turn", 0)  # 0 before the first and after the session's end
        self.seen_calls: list[str] = notes.get("seen", [])
        self.stop_reason: str | None = notes.get("stopped")
        # Whether a PreToolUse event has come, or the user has been warned that none does.
        self.reviews_known: bool = notes.get("reviews_known", False)
        # In the main agent's session: this turn's tokens and dollars, by subagent and under "" its own.
        self.spent: dict[str, tuple[int, float]] = notes.get("spent", {})

    def save(self) -> Json:
        notes = {"turn": self.turn, "seen": self.seen_calls, "reviews_known": self.reviews_known}
        stopped = {"stopped": self.stop_reason} if self.stop_reason else {}
        return {**super().save(), "notes": {**notes, **stopped, "spent": self.spent}}

    def start_turn(self, event: Event, history: list[Json]) -> Run:
        """Open a run for `event`, after `history`. The ids of later turns end in -2, -3 and so on."""
        self.turn, self.seen_calls, self.spent = self.turn + 1, [], {}
        suffix = f"-{self.turn}" if self.turn > 1 else ""
        run_id = resolve(self.config.options["run_id"], event)
        return self.start_run(history, event, model="", run_id=f"{run_id}{suffix}")


class SessionStore:
    """Once `in_memory` is set, sessions stay open between events, and only `flush` writes long ones.

    That is for a process that gets all the events of its sessions: reading and writing one takes time in
    proportion to its length.
    """

    def __init__(self) -> None:
        self.in_memory = False
        self._open: dict[Path, HookSession] = {}
        self._changed: set[Path] = set()

    @contextmanager
    def open(self, config: HostConfig, session_id: str) -> Iterator[HookSession]:
        """The session `session_id`, under `config`. It is locked, since parallel calls' hooks run at once."""
        folder = private("hooks")
        file = folder / f"{hashlib.sha256(session_id.encode(errors='replace')).hexdigest()[:32]}.json"
        with _locked(file):
            session = self._open.get(file)
            if session is None:
                session = _read(file, config)
            elif _settings(session.config) != _settings(config):  # such as after an edit to the policy
                session = HookSession(config, json.loads(json.dumps(session.save())))
            try:
                yield session
            finally:
                session.suspend()
                if session.finished:
                    session.forget_run()
                if self.in_memory:
                    self._open[file] = session
                if self.in_memory and session.run and session.run.steps > SHORT_RUN:
                    self._changed.add(file)
                else:
                    _write(file, session)

    def flush(self) -> None:
        """Write the sessions that have changed."""
        while self._changed:
            with _locked(file := self._changed.pop()):
                _write(file, self._open[file])


def _settings(config: HostConfig) -> object:
    return config.guard.policy, config.guard.classifier.identity, config.options


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    import fcntl  # Windows lacks it

    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _read(file: Path, config: HostConfig) -> HookSession:
    if not file.exists():
        _remove_old_files(file.parent)
    with suppress(FileNotFoundError, json.JSONDecodeError):  # after a damaged file, a new run starts
        return HookSession(config, json.loads(file.read_bytes()))
    return HookSession(config)


def _write(file: Path, session: HookSession) -> None:
    if session.turn:
        write_atomically(file, json.dumps(session.save()).encode())
    else:
        file.unlink(missing_ok=True)


def _remove_old_files(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - KEPT_FOR:
                file.unlink()
