"""Claude Code's hooks. Each event is a new process, so a session is kept in a file between them."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.trajectory.wire import Json
from guardrail.util.atomic import write_atomically
from guardrail.workspace.home import private

from ..common.config import HostConfig, HostOptions
from ..common.conversation import Conversation, is_stopped
from .events import STOP_EVENTS, TOOL_EVENTS, Event, latest_model, messages_of

CANNOT = ("rollback", "edit_context", "fork", "switch_model")
KEPT_FOR = 30 * 86400  # seconds; a session that sends no SessionEnd leaves its file behind


class HookSession(Conversation):
    def __init__(self, config: HostConfig, saved: Json | None = None):
        super().__init__(config, saved)
        notes = (saved or {}).get("notes", {})
        self.turn: int = notes.get("turn", 0)  # 0 before the first and after the session's end
        self.seen_calls: list[str] = notes.get("seen", [])
        self.stop_reason: str | None = notes.get("stopped")

    def save(self) -> Json:
        stopped = {"stopped": self.stop_reason} if self.stop_reason else {}
        return {**super().save(), "notes": {"turn": self.turn, "seen": self.seen_calls, **stopped}}

    def start_turn(self, event: Event, history: list[Json]) -> Run:
        """Open a run for `event`, after `history`. The ids of later turns end in -2, -3 and so on."""
        self.turn, self.seen_calls = self.turn + 1, []
        suffix = f"-{self.turn}" if self.turn > 1 else ""
        return self.start_run(history, event, model="", run_id=f"{self.config.options['run_id']}{suffix}")


def answer(guard: Guard, event: Event, options: HostOptions) -> Json:
    """The hook's output for one `event`, under `guard`. `options` are passed to `Guard.watch`."""
    uses_files = guard.policy.check or guard.policy.takes_snapshots
    options = {"workspace": event.cwd if uses_files else None, "run_id": event.session, **options}
    config, name = HostConfig(guard, "Claude Code", options, CANNOT), event.hook_event_name
    if name not in ("UserPromptSubmit", "SessionEnd", *TOOL_EVENTS, *STOP_EVENTS):
        return {}
    with config.catch_faults(), _open_session(config, event.session) as session:
        run = None if session.finished else session.resume_run(event)
        if name == "SessionEnd":
            session.close()
            session.turn = 0
        elif name == "UserPromptSubmit":
            _on_prompt(session, run, event)
        elif session.stop_reason:  # calls that were under way still report
            return {"continue": False, "stopReason": session.stop_reason}
        elif run or name in TOOL_EVENTS:
            return _on_step(session, run or session.start_turn(event, []), event)
    return {}


def _on_prompt(session: HookSession, run: Run | None, event: Event) -> None:
    prompt = {"role": "user", "content": event.prompt}
    session.stop_reason = None
    if run and run.guard.policy.turns == "many":
        run.step([*run.messages, prompt], final=False)
        return
    if run:  # the person interrupted it, and no Stop follows that
        run.close()
    session.start_turn(event, [prompt])


def _on_step(session: HookSession, run: Run, event: Event) -> Json:
    new, final = messages_of(event, session.seen_calls), event.hook_event_name in STOP_EVENTS
    given = [*run.messages, *new]
    run.host_model = latest_model(event) or run.host_model
    wanted = run.step(given, final=final) if new else given
    if is_stopped(run):
        session.stop_reason = run.reply or f"guardrail: {run.outcome}"
        return {"continue": False, "stopReason": session.stop_reason}
    if wanted == given:
        return {}
    if final:
        return {"decision": "block", "reason": wanted[-1]["content"]}
    added = {"hookEventName": event.hook_event_name, "additionalContext": wanted[-1]["content"]}
    return {"hookSpecificOutput": added}


@contextmanager
def _open_session(config: HostConfig, session_id: str) -> Iterator[HookSession]:
    """Load a session and save it again, under a lock: hooks for parallel calls run at the same time."""
    import fcntl

    folder = private("hooks")
    file = folder / f"{hashlib.sha256(session_id.encode(errors='replace')).hexdigest()[:32]}.json"
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            _remove_old_files(folder)
        session = HookSession(config)
        # After a damaged file, a new run starts.
        with suppress(FileNotFoundError, json.JSONDecodeError):
            session = HookSession(config, json.loads(file.read_bytes()))
        yield session
        session.suspend()
        if session.finished:
            session.forget_run()
        if session.turn:
            write_atomically(file, json.dumps(session.save()).encode())
        else:
            file.unlink(missing_ok=True)


def _remove_old_files(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - KEPT_FOR:
                file.unlink()
