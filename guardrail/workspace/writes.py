"""What agents can have written: this one, going by its calls, and others in its folder, by their notes."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from guardrail.trajectory.acts.act import MOST_FILES, Act, names
from guardrail.trajectory.acts.calls import KNOWN, UNKNOWN, tool_key
from guardrail.trajectory.acts.shell import commands
from guardrail.trajectory.step import Call, Step
from guardrail.trajectory.transcript import Checkpoint
from guardrail.workspace.disk import SECOND
from guardrail.workspace.home import home, private
from guardrail.workspace.tree import parents

# Programs that write no file, whatever their arguments.
_READERS = names(
    "cat cd cmp cut diff du echo egrep false fgrep grep head ls nl printf pwd sleep stat tail test tr true wc"
    " which ["
)
# Programs that write no file if the whole command has this form.
_READING = re.compile(
    r"sed -n [\d,$p;]+(?: [^-\s]\S*)*"
    r"|(?:find|rg)(?!.* (?:-delete|-exec|-ok|-fls|-fprint|--pre))(?: .*)?"
    r"|git (?:--no-pager )?(?:status|diff|log|show|grep|blame|ls-files|rev-parse)"
    r"(?!.* (?:--output|-O))(?: .*)?"
)
# The tools of well-known agents, as `tool_key` spells them.
STARTS_SUBAGENT = names("task agent spawnagent invokeagent newtask")
CONTINUES_SUBAGENT = names("sendinput resumeagent followuptask")
ENDS_SUBAGENT = names("closeagent interruptagent")
_USES_GIT = re.compile(r"\b(?:git|gh|glab|jj)\b")
_LONGEST_CALL = 600 * SECOND  # a run that has been silent for longer is taken to have ended


class Writes(NamedTuple):
    """What the agent can have written in some span of time."""

    named: frozenset[str] = frozenset()  # the files that its calls say they write, as the calls spell them
    any_file: bool = False
    git: bool = False  # HEAD, a branch or the index
    commands: str | None = ""  # the text of its shell commands, or None if that is unknown

    def paths_in(self, root: str, paths: Iterable[str]) -> set[str]:
        """Those of the `paths` in the workspace `root` that are named, or are folders above a named file."""
        exact = set()
        endings = []  # of names that do not start at the root, since the agent may be in any folder
        for name in map(os.path.expanduser, self.named):
            for spelling in (name, os.path.realpath(os.path.join(root, name))):
                if spelling.startswith(f"{root}/"):
                    exact.add(spelling.removeprefix(f"{root}/").lower())
            if not name.startswith(f"{root}/"):
                endings.append("/" + name.rpartition("../")[2].lstrip("/").lower())
        found = set()
        for path in paths:
            own = f"/{path.lower()}"
            if own[1:] in exact or any(own.endswith(end) or end.endswith(own) for end in endings):
                found |= {path, *parents(path)}
        return found


NOTHING = Writes()
ANYTHING = Writes(any_file=True, git=True, commands=None)


def of_steps(steps: Iterable[Step], besides: Writes = NOTHING) -> Writes:
    """What the calls of these steps can have written, together with the writes `besides`."""
    parts = [besides]
    for step in steps:
        if step.opaque:
            parts.append(ANYTHING)
        else:
            parts += map(_of_call, step.calls)
    texts = [part.commands for part in parts]
    joined = None if None in texts else "\n".join(filter(None, texts))
    return Writes(
        named=frozenset(name for part in parts for name in part.named),
        any_file=any(part.any_file for part in parts),
        git=any(part.git for part in parts),
        commands=joined,
    )


def between_calls(path: Sequence[Checkpoint], subagents_finished: bool) -> Writes:
    """What the jobs and subagents of this request can write while none of its calls is running."""
    writes = NOTHING
    for checkpoint in reversed(path):
        if checkpoint.person_texts and checkpoint is not path[-1]:
            break
        for call in checkpoint.step.calls:
            tool = tool_key(call.name)
            if tool in CONTINUES_SUBAGENT:
                return ANYTHING
            if tool in STARTS_SUBAGENT:
                if call.side_effect and not subagents_finished:
                    return ANYTHING
            elif call.awaits_verdict and not call.ran_tests:  # it left a job running
                writes = Writes(any_file=True)
    return writes


def _of_call(call: Call) -> Writes:
    named = frozenset(call.edited)
    if call.hosted:
        return NOTHING
    if call.side_effect == UNKNOWN:
        return ANYTHING._replace(named=named)
    if call.command is not None:
        if call.name != "exec" and _only_reads(call.command):  # `exec` may hold a patch beside its commands
            return NOTHING
        git = call.kind in ("run", "setup") or bool(_USES_GIT.search(call.command))
        return Writes(named, any_file=True, git=git, commands=call.command)
    built_in = tool_key(call.name) in KNOWN and call.name != "exec"
    if call.kind in ("read", "search") or (built_in and call.kind == "other" and not call.waits):
        return NOTHING
    if built_in and call.kind == "edit" and 0 < len(call.files) < MOST_FILES:
        return Writes(frozenset(call.files))
    return ANYTHING._replace(named=named)


def _only_reads(text: str) -> bool:
    # A redirection writes, and a substitution runs another command.
    if re.search(r"[>`]|[$<]\(", re.sub(r"\d?>&\d|[\d&]?> ?/dev/null", "", text)) or not text.strip():
        return False
    act = Act()
    for command in commands(text, act):
        if not (command.words[0] in _READERS or _READING.fullmatch(" ".join(command.words))):
            return False
    return not act.side_effect


class _StepNote(NamedTuple):
    """A line in a run's file in `agents`. From these, a run knows who else works in its folder."""

    time: int
    folder: str
    named: list[str]  # the files that the step's calls say they write
    wrote: bool  # whether they can have written any
    process: int  # its id while the agent goes on working, and otherwise 0


def note_step(run_id: str, folder: Path, writes: Writes, goes_on: bool) -> None:
    """Tell other runs what this one did in a folder, if any has snapshots with which it could undo that."""
    name = _file_name(run_id)
    if not (next((home() / "runs").glob("*"), None) or (home() / "agents" / name).exists()):
        return
    wrote = writes.any_file or bool(writes.named)
    process = os.getpid() if goes_on else 0
    entry = _StepNote(time.time_ns(), os.path.realpath(folder), sorted(writes.named), wrote, process)
    with suppress(OSError), open(private("agents") / name, "a") as file:
        file.write(json.dumps(entry) + "\n")


def others_writes(run_id: str, folder: str, since: int) -> Writes | None:
    """What other runs name as written in the folder since that time, or None if none can have written."""
    found = False
    named: set[str] = set()
    oldest = time.time_ns() - _LONGEST_CALL
    for file in (home() / "agents").glob("*.1.jsonl"):
        notes = []
        with suppress(FileNotFoundError, ValueError):  # it was just removed, or a full disk cut it short
            if file.name != _file_name(run_id) and file.stat().st_mtime_ns > min(since, oldest):
                notes = [_StepNote(*json.loads(line)) for line in file.read_text().split("\n")[:-1]]
        if not notes:
            continue
        last = notes[-1]
        if Path(last.folder).is_relative_to(folder) or Path(folder).is_relative_to(last.folder):
            steps = [note for note in notes if note.time > since and note.wrote]
            named.update(name for note in steps for name in note.named)
            found = found or bool(steps)
            if last.process and last.time > oldest:
                with suppress(OSError):
                    os.kill(last.process, 0)  # it is still alive, so a call may be under way
                    found = True
    if not found:
        return None
    return Writes(frozenset(named), any_file=True)


def _file_name(run_id: str) -> str:
    return hashlib.sha256(run_id.encode(errors="replace")).hexdigest()[:32] + ".1.jsonl"  # 1 is the format
