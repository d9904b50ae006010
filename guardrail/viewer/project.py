"""Find one project's runs: the sessions of Claude Code and Codex in it, and the guard's journals."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.content import dig
from guardrail.trajectory.journal import find_journals, journal_folders_of
from guardrail.trajectory.readers.records import records_in

_JOURNAL_NAME = re.compile(r".+\.[0-9a-f]{8}\.jsonl(?:\.gz)?")
_NOT_SEARCHED = (".git", "node_modules", "site-packages", "__pycache__", "target")
_DEPTH = 4  # of the folders that are searched for journals
_OPENING = 50  # records in which a session names its folder


def logs_of_project(project: Path) -> list[str]:
    """The files of every run that worked in the folder `project`, or below it."""
    logs = [file for file in _sessions(project) if _worked_in(file, project)]
    logs += _journals_inside(project)
    for folder in journal_folders_of(project):
        logs += [file for file, start in find_journals(folder) if start.get("project") == str(project)]
    return list(dict.fromkeys(map(str, logs)))


def session_folders() -> tuple[Path, Path]:
    """Where Claude Code keeps its sessions, and where Codex does."""
    claude = Path(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude").expanduser()
    codex = Path(os.environ.get("CODEX_HOME") or "~/.codex").expanduser()
    return claude / "projects", codex


def _sessions(project: Path) -> Iterator[Path]:
    claude, codex = session_folders()
    # Claude Code names a folder after the path, and cuts a long name short.
    for folder in sorted(claude.glob(_as_folder_name(project)[:200] + "*")):
        yield from sorted(folder.rglob("*.jsonl"))
    yield from sorted(codex.glob("*sessions/**/rollout-*.jsonl*"))


def _as_folder_name(project: Path) -> str:
    return re.sub("[^A-Za-z0-9]", "-", str(project))


def _worked_in(session: Path, project: Path) -> bool:
    try:
        return _working_folder(session).is_relative_to(project)
    except (LookupError, InputError):
        return session.parent.name == _as_folder_name(project)


@lru_cache(maxsize=100_000)
def _working_folder(session: Path) -> Path:
    for record in islice(records_in(session), _OPENING):
        folder = dig(record.value, "cwd") or dig(record.value, "payload", "cwd")
        if isinstance(folder, str):
            with suppress(OSError, ValueError):
                return Path(folder).resolve()
    raise LookupError  # which is not cached, since the session may only just have begun


def _journals_inside(project: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(project):
        yield from (Path(parent, name) for name in sorted(files) if _JOURNAL_NAME.fullmatch(name))
        if "experiment.json" in files:  # `guardrail ab` names its journals after their trials
            yield from sorted(Path(parent).glob("journals/*/[!.]*.jsonl.gz"))
        too_deep = len(Path(parent).relative_to(project).parts) >= _DEPTH
        folders[:] = [] if too_deep else sorted(name for name in folders if name not in _NOT_SEARCHED)
