"""Claude Code's hooks. Each event is a new process, so a session's run waits in a file between them."""

import hashlib
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.util.atomic import write_atomically
from guardrail.workspace.home import private

from ._claude_events import FINISHES, STEPS, Event, step_of
from ._conversation import Conversation
from ._setup import Options, Setup

CANNOT = ("rollback", "edit_context", "fork")
KEPT_FOR = 30 * 86400  # seconds; a session that ends without a word leaves its file behind
Json = dict[str, Any]


def answer(guard: Guard, event: Event, options: Options) -> Json:
    """The hook's output for one event."""
    uses_files = guard.policy.check or guard.policy.takes_snapshots
    options = {"workspace": event.cwd if uses_files else None, "run_id": event.session, **options}
    setup, name = Setup(guard, "Claude Code", options, CANNOT), event.hook_event_name
    if name not in ("UserPromptSubmit", "SessionEnd", *STEPS, *FINISHES):
        return {}
    with setup.shield(), _session(setup, event.session) as talk:
        run = None if talk.over else talk.take_up(event)
        if name == "SessionEnd":
            talk.close()
            talk.notes.clear()
        elif name == "UserPromptSubmit":
            _prompted(talk, run, event)
        elif "stopped" in talk.notes:  # calls that were under way still report
            return {"continue": False, "stopReason": talk.notes["stopped"]}
        elif run or name in STEPS:
            return _stepped(talk, run or _begin(talk, event, []), event)
    return {}


def _prompted(talk: Conversation, run: Run | None, event: Event) -> None:
    prompt = {"role": "user", "content": event.prompt}
    talk.notes.pop("stopped", None)
    if run and run.guard.policy.turns == "many":
        run.step([*run.messages, prompt], final=False)
        return
    if run:  # the person interrupted it, and no Stop follows that
        run.close()
    _begin(talk, event, [prompt])


def _begin(talk: Conversation, event: Event, history: list[Json]) -> Run:
    """The run ids of a session's later turns end in -2, -3 and so on."""
    turn = talk.notes["turn"] = talk.notes.get("turn", 0) + 1
    talk.setup.options["run_id"] = f"{talk.setup.options['run_id']}{f'-{turn}' * (turn > 1)}"
    talk.notes["seen"] = []
    return talk.begin(history, event)


def _stepped(talk: Conversation, run: Run, event: Event) -> Json:
    new, final = step_of(event, talk.notes["seen"]), event.hook_event_name in FINISHES
    given = [*run.messages, *new]
    wanted = run.step(given, final=final) if new else given
    if run.stopped_by:
        talk.notes["stopped"] = run.reply or f"guardrail: {run.outcome}"
        return {"continue": False, "stopReason": talk.notes["stopped"]}
    if wanted == given:
        return {}
    if final:
        return {"decision": "block", "reason": wanted[-1]["content"]}
    added = {"hookEventName": event.hook_event_name, "additionalContext": wanted[-1]["content"]}
    return {"hookSpecificOutput": added}


@contextmanager
def _session(setup: Setup, session: str) -> Iterator[Conversation]:
    """Hooks for parallel calls run at the same time, so they take turns."""
    import fcntl

    folder = private("hooks")
    file = folder / f"{hashlib.sha256(session.encode(errors='replace')).hexdigest()[:32]}.json"
    with file.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not file.exists():
            _sweep(folder)
        talk = Conversation(setup)
        # a damaged file costs one run, not the session
        with suppress(FileNotFoundError, json.JSONDecodeError):
            talk = Conversation(setup, json.loads(file.read_bytes()))
        yield talk
        talk.park()
        if talk.over:
            talk.forget_run()
        if talk.notes:
            write_atomically(file, json.dumps(talk.save()).encode())
        else:
            file.unlink(missing_ok=True)


def _sweep(folder: Path) -> None:
    for file in folder.iterdir():
        with suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - KEPT_FOR:
                file.unlink()
