"""Answers Claude Code's hook events."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import cast

from guardrail.guard import Guard
from guardrail.hook.events import STOP_EVENTS, TOOL_EVENTS, Event, latest_model, messages_of
from guardrail.rules.rule import Ability
from guardrail.run import Answer, Replace, Run, Stop
from guardrail.sessions.notices import NOT_CHECKED_YET, verdict_lines
from guardrail.sessions.session import HostConfig, HostOptions, Session, StoppedRun, deny_all, resolve
from guardrail.sessions.stores import KEEP_SECONDS, SESSION, VERSION, FileStore
from guardrail.sessions.table import SessionTable
from guardrail.trajectory.messages import Json
from guardrail.trajectory.recorded import Intervention
from guardrail.util.text import printable
from guardrail.workspace.home import private

CANNOT: tuple[Ability, ...] = ("rollback", "edit_context", "fork", "switch_model")
EVENTS = ("UserPromptSubmit", "PreToolUse", *TOOL_EVENTS, *STOP_EVENTS, "SessionEnd")
NOT_REVIEWED = "guardrail: the policy's `before` rules are off; name `guardrail hook` for PreToolUse too"


@dataclass
class Notes:
    """What the hook keeps in a session, beside its run."""

    turn: int = 0  # 0 before the first and after the session's end
    seen: list[str] = field(default_factory=list)  # the ids of this turn's calls
    reviews_known: bool = False  # a PreToolUse event has come, or the user has been warned that none does


class Hook:
    """Answers events with `guard`. Its sessions are saved after each one, so any process may get the next.

    Args:
        guard: The guard to apply.
        options: Arguments for `Guard.watch`. Those that are functions are given the `Event`.
    """

    def __init__(self, guard: Guard, options: HostOptions):
        self.guard = guard
        self.options = options
        self.folder = private("hooks")
        defaults: HostOptions = {"run_id": lambda event: event.session}
        if guard.policy.check or guard.policy.takes_snapshots:
            defaults["workspace"] = lambda event: event.cwd
        config = HostConfig(guard, "Claude Code", defaults | options, CANNOT)
        self._store = FileStore(self.folder / "conversations.sqlite")
        self._table = SessionTable(config, self._store, shares_workspace=True)

    def answer(self, event: Event) -> Json:
        """The hook's output for `event`."""
        name = event.hook_event_name
        if name not in EVENTS:
            return {}
        if name == "PreToolUse" and not self.guard.policy.reviews_calls:
            return {}
        with self._table.config.catch_faults(), self._opened(event) as session:
            notes = Notes(**session.notes)
            try:
                return self._answer(session, notes, event)
            finally:
                session.notes = asdict(notes) if notes.turn else {}
        if name == "PreToolUse":  # after a fault
            return _permission("deny", deny_all([""])[""])
        return {}

    def close(self) -> None:
        """Leave the open runs in the store."""
        self._table.close()

    def _answer(self, session: Session, notes: Notes, event: Event) -> Json:
        name = event.hook_event_name
        parent = self._table.get(event.session_id) if event.agent_id else None
        run = session.live_run(event, parent)
        if name == "SessionEnd":
            session.close()
            session.stop = None
            notes.turn = 0
            return _verdict_of(run)
        is_from_task = event.prompt.lstrip().startswith("<task-notification>")  # and not from a person
        if name == "UserPromptSubmit" and not (is_from_task and (run or session.stop)):
            prompt = {"role": "user", "content": event.prompt}
            if run and not run.done and run.guard.policy.turns == "many":
                session.overlay.awaits_tasks = False
                session.advance([*run.messages, prompt], final=False)
                return {}
            session.close()  # the person interrupted it, or wrote while it waited for a background task
            self._start_turn(session, notes, event, [prompt], None)
            return _verdict_of(run)
        if stop := session.stop or (parent and parent.stop):  # calls that were under way still report
            return _stop(stop, event)
        if run is None and name in STOP_EVENTS:
            return {}

        run = run or self._start_turn(session, notes, event, [], parent)
        self._table.saved.read_spend(session)
        if name == "PreToolUse":
            notes.reviews_known = True
            return _on_proposed_call(session, run, event)
        return _on_step(session, notes, run, event)

    def _start_turn(
        self, session: Session, notes: Notes, event: Event, history: list[Json], parent: Session | None
    ) -> Run:
        """The ids of later turns end in -2, -3 and so on."""
        notes.turn += 1
        notes.seen = []
        session.overlay.forget_run()
        run_id = resolve(session.config.options["run_id"], event)
        if notes.turn > 1:
            run_id = f"{run_id}-{notes.turn}"
        return session.start_run(history, event, parent, model="", run_id=run_id)

    @contextmanager
    def _opened(self, event: Event) -> Iterator[Session]:
        """The event's session. It is locked across processes, since parallel calls' hooks run at once."""
        import fcntl  # Windows lacks it

        key = event.session
        stem = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
        with (self.folder / f"{stem}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            session = self._table.get(key) or self._new_session(key, self.folder / f"{stem}.json")
            session = self._table.acquire(lambda: session)
            try:
                yield session
            finally:
                self._table.release(session)

    def _new_session(self, key: str, old_file: Path) -> Session:
        """An earlier release kept each session in a file, which is now moved into the store."""
        with suppress(FileNotFoundError):
            self._store.save(key, {SESSION: old_file.read_bytes(), VERSION: b"0"}, (), None)
            old_file.unlink()
        for lock in self.folder.glob("*.lock"):
            with suppress(FileNotFoundError):
                if lock.stat().st_mtime < time.time() - KEEP_SECONDS:
                    lock.unlink()
        return self._table.get(key) or self._table.new_session(key, None)


def _on_proposed_call(session: Session, run: Run, event: Event) -> Json:
    questions: list[Intervention] = []

    def leave_to_claude_code(question: Intervention) -> bool:
        cast(Json, question.details)["left_to_host"] = True  # so the journal does not call it approved
        questions.append(question)
        return True

    proposed = {"role": "assistant", "content": [event.as_block(event.tool_use_id)]}
    denied = run.review([*run.messages, proposed], approve=leave_to_claude_code)
    if run.stopped_by and isinstance(step := run.close(), Stop):
        return _stop(session.remember_stop(step), event)
    if denied:
        return _permission("deny", denied[event.tool_use_id])
    if questions:
        return _permission("ask", f"guardrail, rule {questions[0].rule}: {questions[0].reason}")
    return {}  # not "allow", which would skip Claude Code's own permission prompts


def _on_step(session: Session, notes: Notes, run: Run, event: Event) -> Json:
    name = event.hook_event_name
    policy = run.guard.policy
    output: Json = {}
    if policy.reviews_calls and name in TOOL_EVENTS and not notes.reviews_known:
        notes.reviews_known = True
        output["systemMessage"] = NOT_REVIEWED
    new = messages_of(event, notes.seen)
    if not new:
        return output

    run.host_model = latest_model(event) or run.host_model
    session.overlay.awaits_tasks = False
    # A Stop while background tasks run is a pause.
    is_final = name == "SubagentStop" or (name == "Stop" and not event.background_tasks)
    step = session.advance([*run.messages, *new], final=is_final)
    if isinstance(step, Stop):
        return _stop(session.remember_stop(step), event) | _verdict_of(run)
    if isinstance(step, Replace) and name in STOP_EVENTS:
        return {"decision": "block", "reason": step.messages[-1]["content"]}
    if isinstance(step, Replace):
        added = {"hookEventName": name, "additionalContext": step.messages[-1]["content"]}
        return {**output, "hookSpecificOutput": added}
    if isinstance(step, Answer) and name == "Stop":
        return _verdict_of(run)
    if name == "Stop" and policy.verdict_names:
        session.overlay.awaits_tasks = True
        return {"systemMessage": f"guardrail: {NOT_CHECKED_YET}"}
    return output


def _verdict_of(run: Run | None) -> Json:
    if not (run and run.evidence):
        return {}
    return {"systemMessage": printable("guardrail: " + "\n".join(verdict_lines(run.evidence)))}


def _stop(stop: StoppedRun, event: Event) -> Json:
    reason = stop.reply or f"guardrail: {stop.outcome}"
    output = {"continue": False, "stopReason": reason}
    if event.hook_event_name == "PreToolUse":
        return output | _permission("deny", reason)
    return output


def _permission(decision: str, reason: str) -> Json:
    output = {"permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **output}}
