"""Find one project's runs: the sessions of Claude Code and Codex in it, and the guard's journals."""

import os
import re
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.journal import find_journals, journal_folders_of
from guardrail.trajectory.messages import dig
from guardrail.trajectory.readers.records import records_in

_JOURNAL_NAME = re.compile(r".+\.[0-9a-f]{8}\.jsonl(?:\.gz)?")
_NOT_SEARCHED = (".git", "node_modules", "site-packages", "__pycache__", "target")
_DEPTH = 4  # of the folders that are searched for journals
_OPENING = 50  # records in which a session names its folder


def logs_of_project(project: Path) -> list[str]:
    """The files of every run that worked in the folder `project`, or below it."""
    claude, codex = session_folders()
    # Claude Code names a folder after the path, and cuts a long name short.
    folder_name = re.sub("[^A-Za-z0-9]", "-", str(project))
    sessions = []
    for folder in sorted(claude.glob(folder_name[:200] + "*")):
        sessions += sorted(folder.rglob("*.jsonl"))
    sessions += sorted(codex.glob("*sessions/**/rollout-*.jsonl*"))
    logs = []
    for session in sessions:
        try:
            worked_here = _working_folder(session).is_relative_to(project)
        except (LookupError, InputError):
            worked_here = session.parent.name == folder_name
        if worked_here:
            logs.append(session)

    for parent, folders, files in os.walk(project):
        logs += [Path(parent, name) for name in sorted(files) if _JOURNAL_NAME.fullmatch(name)]
        if "experiment.json" in files:  # `guardrail ab` names its journals after their trials
            logs += sorted(Path(parent).glob("journals/*/[!.]*.jsonl.gz"))
        goes_deeper = len(Path(parent).relative_to(project).parts) < _DEPTH
        folders[:] = sorted(name for name in folders if goes_deeper and name not in _NOT_SEARCHED)
    for folder in journal_folders_of(project):
        logs += [file for file, start in find_journals(folder) if start.get("project") == str(project)]
    return list(dict.fromkeys(map(str, logs)))


def session_folders() -> tuple[Path, Path]:
    """Where Claude Code keeps its sessions, and where Codex does."""
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    codex = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    return claude / "projects", codex


@lru_cache(maxsize=100_000)
def _working_folder(session: Path) -> Path:
    for record in islice(records_in(session), _OPENING):
        folder = dig(record.value, "cwd") or dig(record.value, "payload", "cwd")
        if isinstance(folder, str):
            with suppress(OSError, ValueError):
                return Path(folder).resolve()
    raise LookupError  # which is not cached, since the session may only just have begun
