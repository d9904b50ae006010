"""The automatic graders. They run after the agent has ended, from its stored artifact."""

import json
import os
import shlex
import stat
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from guardrail.agent.model import Json, Model
from guardrail.errors import GuardrailError
from guardrail.experiments.definition import CommandGrader, Graders, RubricGrader, digest
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import TrialRow
from guardrail.experiments.tasks import packed
from guardrail.experiments.tasks.loading import ExperimentTask
from guardrail.register import Branch
from guardrail.rules.policy import Judge
from guardrail.trajectory.acts import is_test_path
from guardrail.trajectory.dialects import parse_message
from guardrail.util.redaction import Redactor
from guardrail.verdicts.judge import judge
from guardrail.workspace.claim import remove_tree

AUTOMATIC = ("command", "golden", "rubric")
DETAIL = 300
# A file of such a name would stand in for the test runner, or change what it does.
_RUNNERS = {"unittest", "pytest", "_pytest", "conftest", "sitecustomize"}


@dataclass
class Grade:
    verdicts: dict[str, bool] = field(default_factory=dict)
    votes: tuple[bool, ...] = ()
    detail: str = ""


def fingerprint(graders: Graders, task: ExperimentTask) -> str:
    """A digest of everything that decides the verdicts of `task`."""
    settings = graders.model_dump(exclude={"person": True, "rubric": {"base_url"}}, exclude_defaults=True)
    return digest([settings, task.test and task.test.model_dump(), task.hidden, task.golden])[:12]


def grade(graders: Graders, task: ExperimentTask, artifact: bytes, sandbox: Sandbox, folder: Path) -> Grade:
    """Run every automatic grader on the `artifact` of `task`. `folder` is for their temporary files."""
    run, grade = json.loads(artifact), Grade()
    changes, failures = files_of(artifact), {}
    if graders.command:
        failures["command"] = by_command(graders.command, task, changes, sandbox, folder / "graded")
    if graders.golden is not None:
        failures["golden"] = _by_golden(graders.golden, task, changes, folder)
    if graders.rubric:
        grade.votes = _votes(graders.rubric, task.instruction, run)
        failures["rubric"] = "" if sum(grade.votes) * 2 > len(grade.votes) else "no majority for a pass"
    grade.verdicts = {name: not failure for name, failure in failures.items()}
    grade.detail = next((f"{name}: {failure}" for name, failure in failures.items() if failure), "")
    return grade


def graded(row: TrialRow, grade: Grade | TrialRow, by: str) -> TrialRow:
    """`row` with the verdicts of `grade`, and any imported ones. `by` is the graders' fingerprint."""
    imported = {name: verdict for name, verdict in row.verdicts.items() if name not in AUTOMATIC}
    return replace(row, graded=by, verdicts=imported | grade.verdicts, votes=grade.votes, detail=grade.detail)


def success(row: TrialRow, graders: Graders) -> bool | None:
    """Every grader must pass. A person's verdict counts only where `graders` names the person."""
    counted = {name: verdict for name, verdict in row.verdicts.items() if name != "person" or graders.person}
    awaited = graders.person and "person" not in counted
    return all(counted.values()) if row.graded and counted and not awaited else None


def files_of(artifact: bytes) -> packed.PackedChanges:
    return {
        path: entry and packed.PackedFile(*entry) for path, entry in json.loads(artifact)["files"].items()
    }


def by_command(
    given: CommandGrader, task: ExperimentTask, changes: packed.PackedChanges, sandbox: Sandbox, folder: Path
) -> str:
    """Run the test of `task` on its files with `changes`. Returns why it failed, or "" if it passed."""
    command = (task.test or given).model_copy(update=given.model_dump(exclude_unset=True))
    assert command.run
    if task.hidden:
        changes = {path: entry for path, entry in changes.items() if not _affects_tests(path)}
    folder.mkdir()
    try:
        for layer in (task.files, changes, task.hidden):
            packed.write(folder, layer)
        ran = sandbox.run(command.run, folder, command.timeout)
        program = command.run.split()[0]
        lacking = ran.code == 127 and program.replace("-", "").isidentifier()
        if lacking and sandbox.run(f"command -v {shlex.quote(program)}", folder, command.timeout).code:
            raise GuardrailError(f"the grader's {program} is not in the sandbox; add its folder to `mounts`")
    finally:
        remove_tree(folder)
    if ran.code is None:
        return f"timed out after {command.timeout:g} s"
    if ran.code:
        return f"exit {ran.code}: {Redactor().text(ran.output).strip()[-DETAIL:]}"
    return "" if (command.expect or "") in ran.output else f"the output lacks {command.expect!r}"


def golden_files(
    names: tuple[str, ...], task: ExperimentTask, changes: packed.PackedChanges
) -> dict[str, packed.PackedFile | None]:
    """What the agent left at each path that is compared; None where that is no regular file."""
    paths = names or [path for path, entry in task.golden.items() if stat.S_ISREG(entry.mode)]
    found = {path: changes.get(path, task.files.get(path)) for path in paths}
    return {path: entry if entry and stat.S_ISREG(entry.mode) else None for path, entry in found.items()}


def _by_golden(
    names: tuple[str, ...], task: ExperimentTask, changes: packed.PackedChanges, folder: Path
) -> str:
    found = golden_files(names, task, changes)
    for path, entry in found.items():
        if path not in task.golden:
            return f"the golden file {path} is missing; --update-goldens writes it"
        if entry is None:
            return f"the agent left no file {path}"
        (folder / "golden").write_bytes(task.golden[path].content)
        (folder / "actual").write_bytes(entry.content)
        command = ["git", "diff", "--no-index", "--no-ext-diff", "--no-color", "golden", "actual"]
        no_settings = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        done = subprocess.run(command, cwd=folder, env=no_settings, capture_output=True, check=False)
        if done.returncode not in (0, 1):
            raise GuardrailError(f"git diff failed: {done.stderr.decode(errors='replace')}")
        if done.returncode:
            diff = Redactor().text(done.stdout.decode(errors="replace"))
            return f"{path} differs: {diff.partition('@@')[2][:DETAIL]}"
    return "" if found else "the task has no golden file"


def _affects_tests(path: str) -> bool:
    return is_test_path(path) or any(part.split(".")[0] in _RUNNERS for part in PurePosixPath(path).parts)


def _votes(rubric: RubricGrader, instruction: str, run: Json) -> tuple[bool, ...]:
    """The model sees neither the transcript nor the arm, so a guard's notes cannot sway it."""
    sampling = {} if rubric.temperature is None else {"temperature": rubric.temperature}
    model = Model(rubric.model, rubric.base_url, sampling)

    def ask(prompt: str) -> str:
        return parse_message(model.ask([{"role": "user", "content": Redactor().text(prompt)}])).text

    config = Judge(model=rubric.model, rubric=rubric.text)
    work = Branch(0, patch=run["patch"], answer=final_answer(run))
    return tuple(not judge(config, work, instruction, None, ask).rejected for _ in range(rubric.samples))


def final_answer(run: Json) -> str:
    last = parse_message(run["messages"][-1])
    return last.text if last.role == "assistant" else ""
