"""An experiment's tasks: folders, rows of a file or a list, or HumanEval and SWE-bench files."""

import ast
import copy
import fnmatch
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, unknown
from guardrail.experiments import packed
from guardrail.experiments.definition import CommandGrader, TaskSource
from guardrail.experiments.figures import TaskKind
from guardrail.experiments.packed import PackedFile, PackedFiles
from guardrail.trajectory.readers.records import records_in
from guardrail.trajectory.readers.sheets import SUFFIXES, column_of, find_sheet, read_content
from guardrail.util import yaml_file

INSTRUCTION = "instruction.md"
MAX_BYTES = 100_000_000  # of a CSV
_ID_NAMES = ("task_id", "id")
_HUMANEVAL = ("task_id", "prompt", "entry_point", "test")
_SWE_BENCH = ("instance_id", "problem_statement", "repo", "base_commit")
VISIBLE_ASSERTIONS = 2
_PASSED = "All checks passed."
# Under another name than __main__, so that a solution's own demonstration does not run.
_HARNESS = """\
import sys

try:
    exec(compile(open("solution.py").read(), "solution.py", "exec"), _loaded := {{"__name__": "solution"}})
except SystemExit:
    sys.exit("solution.py exited while it was being loaded")
globals().update({{name: value for name, value in _loaded.items() if not name.startswith("__")}})

{test}

check(_loaded[{entry_point!r}])
print({passed!r})
"""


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
    fields: Mapping[str, Any] | None = None  # all of a row, for the user's own functions

    def for_user(self) -> dict[str, Any]:
        """A copy, so that a function that changes it spoils no other trial."""
        return copy.deepcopy(dict(self.fields or {"task_id": self.id, "instruction": self.instruction}))


class _TaskFile(yaml_file.Section):
    test: CommandGrader | None = None
    check: str | None = None
    file: str | None = None
    kind: TaskKind = "capability"


def load_tasks(source: TaskSource) -> list[ExperimentTask]:
    if not source.path:
        read = _rows(((None, row) for row in source.rows), None)
    elif source.path.is_dir():
        read = _folders(source.path)
    elif source.path.suffix.lower() in SUFFIXES:
        read = _rows(_sheet_rows(source.path), source.path)
    else:
        read = _rows(_json_rows(source.path), source.path)
    found = {task.id: task for task in read}
    if not found:
        raise InputError("holds no tasks", source.path)
    chosen = _matching(found, source.only or list(found), source) - _matching(found, source.skip, source)
    for name in _matching(found, source.regression, source):
        found[name] = replace(found[name], kind="regression")
    tasks = [task for task in found.values() if task.id in chosen][source.offset :][: source.limit]
    if not tasks:
        raise InputError(f"no task is left of the {len(found)} here", source.path)
    return tasks


def _matching(ids: Mapping[str, ExperimentTask], patterns: Sequence[str], source: TaskSource) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        some = [pattern] if pattern in ids else fnmatch.filter(ids, pattern)
        if not some:
            raise InputError(unknown("task", pattern, ids)[:400], source.path)
        matched.update(some)
    return matched


def _folders(path: Path) -> Iterator[ExperimentTask]:
    folders = [folder for folder in sorted(path.iterdir()) if folder.is_dir() and folder.name[0] not in "._"]
    if (path / INSTRUCTION).exists():
        folders = [path]
    for folder in folders:
        try:
            instruction = (folder / INSTRUCTION).read_text(encoding="utf-8-sig").strip()
        except FileNotFoundError:
            raise InputError(f"a task's folder needs an {INSTRUCTION}", folder) from None
        except UnicodeError:
            raise InputError("not UTF-8 text; save it as UTF-8", folder / INSTRUCTION) from None
        if not instruction:
            raise InputError("the instruction is empty", folder / INSTRUCTION)
        parts: dict[str, Any] = {}
        if (folder / "task.yaml").exists():
            parts.update(yaml_file.load(folder / "task.yaml", _TaskFile))
        for part in ("files", "hidden", "solution", "golden"):
            if (folder / part).is_dir():
                parts[part] = packed.read(folder / part)
                for name, file in parts[part].items():  # modes as git keeps them, alike in every checkout
                    permissions = 0o755 if file.mode & stat.S_IXUSR else 0o644
                    parts[part][name] = file._replace(mode=stat.S_IFMT(file.mode) | permissions)
        yield ExperimentTask(folder.name, instruction, folder=folder, **parts)


def _sheet_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    sheet = find_sheet(read_content(path, MAX_BYTES), path, (_ID_NAMES, ["instruction"]))
    if not sheet:
        raise InputError("needs a header with the columns task_id and instruction", path)
    names = list(sheet.header)
    names[column_of(names, _ID_NAMES) or 0] = "task_id"
    names[column_of(names, ["instruction"]) or 0] = "instruction"
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"two columns are named {twice[0]!r}", path, sheet.line)
    for line, cells in sheet.rows:
        yield line, {name: cell for name, cell in zip(names, cells, strict=True) if name}


def _json_rows(path: Path) -> Iterator[tuple[int | None, Any]]:
    for record in records_in(path):
        if record.fault:
            raise InputError(record.fault, path, record.line)
        if isinstance(record.value, list):
            yield from ((None, row) for row in record.value)
        else:
            yield record.line, record.value


def _rows(rows: Iterable[tuple[int | None, Any]], path: Path | None) -> Iterator[ExperimentTask]:
    """`rows` are each task's line in the file, if it has one, and its fields."""
    seen: dict[str, str] = {}
    for position, (line, row) in enumerate(rows, 1):
        try:
            task = _task_of(row)
            if task.id in seen:
                raise ValueError(f"task {task.id!r} is repeated; it is also {seen[task.id]}")
        except ValueError as error:
            if line:
                raise InputError(str(error), path, line) from None
            raise InputError(f"task number {position}: {error}", path) from None
        seen[task.id] = f"on line {line}" if line else f"task number {position}"
        yield task


def _task_of(row: Any) -> ExperimentTask:
    def require_text(*keys: str) -> None:
        for key in keys:
            if not isinstance(row.get(key), str) or not row[key].strip():
                raise ValueError(f"a task needs text under {key!r}")

    if not isinstance(row, Mapping):
        raise ValueError(f"a task has the keys task_id and instruction, and is no {type(row).__name__}")
    if "instruction" not in row and "instance_id" in row:  # the reference patch and its tests stay behind
        require_text(*_SWE_BENCH)
        kept = {key: row[key] for key in (*_SWE_BENCH, "image_name", "docker_image") if key in row}
        return ExperimentTask(
            row["instance_id"], row["problem_statement"], instance=kept, image=row.get("image")
        )
    if "instruction" not in row and "entry_point" in row:
        require_text(*_HUMANEVAL)
        return _humaneval_task(row)
    if type(row.get("task_id")) is not int:
        require_text("task_id")
    require_text("instruction")
    return ExperimentTask(str(row["task_id"]), row["instruction"], fields=row)


def _humaneval_task(row: Mapping[str, Any]) -> ExperimentTask:
    """A file to complete, a visible check, and the hidden tests."""

    def test_file(test: str) -> PackedFile:
        return PackedFile(
            text=_HARNESS.format(test=test.strip(), entry_point=row["entry_point"], passed=_PASSED)
        )

    try:
        visible = _first_assertions(row["test"])
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"the test of task {row['task_id']!r} cannot be read: {error}") from None
    prompt = row["prompt"]
    solution = {}
    if isinstance(reference := row.get("canonical_solution"), str):
        solution["solution.py"] = PackedFile(text=prompt + reference)
    return ExperimentTask(
        id=row["task_id"],
        instruction=f"Complete `{row['entry_point']}` in solution.py:\n\n```python\n{prompt.strip()}\n```",
        files={"solution.py": PackedFile(text=prompt), "test_visible.py": test_file(visible)},
        hidden={"test_hidden.py": test_file(row["test"])},
        solution=solution,
        test=CommandGrader(run="python3 -I test_hidden.py", expect=_PASSED),
        check="python3 test_visible.py",
        file="solution.py",
    )


def _first_assertions(test: str) -> str:
    """The test, with `check` cut off after the first statements that assert something."""
    module = ast.parse(test)
    check = next((n for n in module.body if isinstance(n, ast.FunctionDef) and n.name == "check"), None)
    if check is None:
        raise ValueError("it defines no check(candidate)")
    asserting = []
    for index, statement in enumerate(check.body):
        tested = [node.test for node in ast.walk(statement) if isinstance(node, ast.Assert)]
        if not all(isinstance(each, ast.Constant) for each in tested):
            asserting.append(index)
    if asserting:
        del check.body[asserting[:VISIBLE_ASSERTIONS][-1] + 1 :]
    return ast.unparse(module)
