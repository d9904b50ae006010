"""Tasks, from folders or from JSON Lines."""

import fnmatch
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.experiments.definition import CommandGrader, TaskSource
from guardrail.experiments.figures import TaskKind
from guardrail.experiments.tasks import humaneval, packed
from guardrail.experiments.tasks.packed import PackedFiles
from guardrail.trajectory.readers.records import records_in
from guardrail.util import yaml_file

INSTRUCTION = "instruction.md"
_HUMANEVAL = ("task_id", "prompt", "entry_point", "test")
_SWE_BENCH = ("instance_id", "problem_statement", "repo", "base_commit")


@dataclass(frozen=True)
class ExperimentTask:
    id: str
    instruction: str
    files: PackedFiles = field(default_factory=dict)  # what the agent starts with
    hidden: PackedFiles = field(default_factory=dict)  # laid over its work to grade it
    solution: PackedFiles = field(default_factory=dict)
    golden: PackedFiles = field(default_factory=dict)
    test: CommandGrader | None = None
    check: str | None = None  # a command that the agent may see
    file: str | None = None  # where the write-function agent's code goes
    kind: TaskKind = "capability"
    folder: Path | None = None
    instance: Mapping[str, Any] | None = None  # SWE-bench: what an environment is made from
    image: str | None = None  # SWE-bench: the task's own container image


class _TaskFile(yaml_file.Section):
    test: CommandGrader | None = None
    check: str | None = None
    file: str | None = None
    kind: TaskKind = "capability"


def load_tasks(source: TaskSource) -> list[ExperimentTask]:
    found = {task.id: task for task in (_folders if source.path.is_dir() else _lines)(source.path)}
    if not found:
        raise InputError("holds no tasks", source.path)
    chosen = _matching(found, source.only, source) if source.only else set(found)
    chosen -= _matching(found, source.skip, source)
    marked = _matching(found, source.regression, source)
    tasks = [replace(t, kind="regression") if t.id in marked else t for t in found.values() if t.id in chosen]
    if not (tasks := tasks[source.offset :][: source.limit]):
        raise InputError(f"no task is left of the {len(found)} here", source.path)
    return tasks


def _matching(ids: Mapping[str, ExperimentTask], patterns: Sequence[str], source: TaskSource) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (some := [pattern] if pattern in ids else fnmatch.filter(ids, pattern)):
            raise InputError(unknown("task", pattern, ids)[:400], source.path)
        matched.update(some)
    return matched


def _folders(path: Path) -> Iterator[ExperimentTask]:
    inner = [folder for folder in sorted(path.iterdir()) if folder.is_dir() and folder.name[0] not in "._"]
    for folder in [path] if (path / INSTRUCTION).exists() else inner:
        try:
            instruction = (folder / INSTRUCTION).read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            raise InputError(f"a task's folder needs an {INSTRUCTION}", folder) from None
        except UnicodeError:
            raise InputError("not UTF-8 text; save it as UTF-8", folder / INSTRUCTION) from None
        if not instruction:
            raise InputError("the instruction is empty", folder / INSTRUCTION)
        settings = folder / "task.yaml"
        given = yaml_file.load(settings, _TaskFile) if settings.exists() else _TaskFile()
        parts = {name: _tree(folder / name) for name in ("files", "hidden", "solution", "golden")}
        yield ExperimentTask(folder.name, instruction, folder=folder, **{**parts, **dict(given)})


def _tree(folder: Path) -> PackedFiles:
    """Modes as git keeps them, so that a task is the same in every checkout."""
    tree = packed.read(folder) if folder.is_dir() else {}
    return {
        path: entry._replace(mode=stat.S_IFMT(entry.mode) | (0o755 if entry.mode & 0o100 else 0o644))
        for path, entry in tree.items()
    }


def _lines(path: Path) -> Iterator[ExperimentTask]:
    seen: dict[str, int] = {}
    for line, record, _, fault, *_ in records_in(path):
        if fault:
            raise InputError(fault, path, line)
        if isinstance(record, list):
            raise InputError("a JSON list; write one task on each line", path, line)
        if not isinstance(record, dict) or not {"task_id", "instance_id"} & set(record):
            raise InputError(
                "neither a HumanEval task (task_id) nor a SWE-bench one (instance_id)", path, line
            )
        keys = _SWE_BENCH if "instance_id" in record else _HUMANEVAL
        if lacking := [key for key in keys if not isinstance(record.get(key), str) or not record[key]]:
            raise InputError(f"a task needs text under {lacking[0]!r}", path, line)
        if (first := seen.setdefault(name := record[keys[0]], line)) != line:
            raise InputError(f"task {name!r} is repeated; it is also on line {first}", path, line)
        if keys is _SWE_BENCH:  # the reference patch and its tests stay behind
            kept = {key: record[key] for key in (*keys, "image_name", "docker_image") if key in record}
            yield ExperimentTask(name, record["problem_statement"], instance=kept, image=record.get("image"))
            continue
        try:
            yield ExperimentTask(name, **humaneval.parts(record))
        except (SyntaxError, ValueError) as error:
            raise InputError(f"the test of task {name!r} cannot be read: {error}", path, line) from None
