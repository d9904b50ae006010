"""Where a trial works: a fresh folder, or a mini-swe-agent environment for a SWE-bench task."""

import base64
import copy
import functools
import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from guardrail.errors import InputError, WorkspaceError
from guardrail.experiments import packed
from guardrail.experiments.definition import Experiment
from guardrail.experiments.sandbox import Sandbox
from guardrail.experiments.tasks import ExperimentTask
from guardrail.trajectory.acts import is_test_path
from guardrail.trajectory.messages import Json, parse_message
from guardrail.trajectory.scrub import scrub
from guardrail.util.text import shorten
from guardrail.workspace import Ran, Remote, Where, remove_tree

_OWN_SECONDS = 600  # for commands that are not the agent's
# An index of our own, so that the agent's `git status` stays as it was.
_TREE = (
    'export GIT_INDEX_FILE="$(mktemp -u)" && git read-tree HEAD && git add -A 2>/dev/null'
    ' && git write-tree && rm "$GIT_INDEX_FILE"'
)
# An empty work tree, whose attributes make git treat every file as binary.
_ALL_BINARY = (
    'GIT_DIR="$(git rev-parse --absolute-git-dir)" && cd "$(mktemp -d)" && echo "* -diff" > .gitattributes'
    ' && export GIT_DIR GIT_WORK_TREE="$PWD" GIT_INDEX_FILE="$PWD/index"'
)
EPOCH = 1_577_836_800  # the start of 2020
REPRODUCIBLE_VARIABLES = {"PYTHONHASHSEED": "0", "TZ": "UTC", "SOURCE_DATE_EPOCH": str(EPOCH)}
_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
_TEXTS = ("content", "text", "output")


class Site(Protocol):
    @property
    def where(self) -> Where: ...

    def run(self, command: str, timeout: float, step: int) -> Ran:
        """Run one of the agent's commands, as part of `step`."""

    def check(self, command: str, where: Where | None, timeout: float) -> Ran:
        """Run one of the guard's commands."""

    def effects(self) -> Any:
        """What the agent did since the last call, as JSON."""

    def repeat(self, effects: Any, *, to_tests: bool = True) -> None:
        """Apply the `effects` of another site of the same task. `to_tests=False` leaves test files alone."""

    def work(self) -> tuple[str, packed.PackedChanges]:
        """The change from the start: as a patch, and as files where the site is a folder."""


@contextmanager
def open_site(experiment: Experiment, task: ExperimentTask, sandbox: Sandbox, folder: Path) -> Iterator[Site]:
    """A fresh site for `task` in `folder`, which is created now and removed afterwards."""
    folder.mkdir()
    with ExitStack() as cleanup:
        cleanup.callback(remove_tree, folder)
        if not task.instance:
            yield _FolderSite(folder, task.files, sandbox, experiment.reproducible)
            return
        settings = copy.deepcopy(mini_config("benchmarks/swebench.yaml")["environment"])
        settings |= {"run_args": ["--rm", "--network", "none"], **experiment.tasks.environment}
        path = settings["cwd"]
        if experiment.tasks.clones:
            _check_out(experiment.tasks.clones / task.instance["repo"], task.instance["base_commit"], folder)
            scratch = tempfile.TemporaryDirectory(prefix="guardrail-", ignore_cleanup_errors=True)
            if not sandbox.has_namespaces:
                path = str(folder)
            environment: Any = _Checkout(sandbox, folder, path, Path(cleanup.enter_context(scratch)))
        else:
            from minisweagent.run.benchmarks.swebench import get_sb_environment

            if experiment.reproducible:
                settings["env"] = {**settings["env"], **REPRODUCIBLE_VARIABLES}
            instance = {"docker_image": task.image, **task.instance}
            environment = get_sb_environment({"environment": settings}, instance)
            cleanup.callback(getattr(environment, "cleanup", lambda: None))
        yield _ContainerSite(environment, path, sandbox)


def sandbox_for(experiment: Experiment, isolated: bool) -> Sandbox:
    """A sandbox that hides the tasks of `experiment`. Unless `isolated`, it confines nothing."""
    if experiment.agent.run and not experiment.graders.command:
        isolated = False  # the experiment runs no command
    hidden = filter(None, (experiment.tasks.path, experiment.tasks.clones))
    variables = REPRODUCIBLE_VARIABLES if experiment.reproducible else None
    return Sandbox(isolated, mounts=experiment.mounts, hidden=hidden, variables=variables)


class _FolderSite:
    def __init__(self, where: Path, start: packed.PackedFiles, sandbox: Sandbox, fixes_times: bool):
        self.where = where
        self.start = start
        self.sandbox = sandbox
        self.fixes_times = fixes_times
        self._seen = start
        packed.write(where, start)
        if fixes_times:
            _fix_times(where, 0)

    def run(self, command: str, timeout: float, step: int) -> Ran:
        if self.fixes_times:
            _fix_times(self.where, step)
        return self.sandbox.run(command, self.where, timeout)

    def check(self, command: str, where: Any, timeout: float) -> Ran:
        return self.sandbox.run(command, Path(where), timeout)

    def effects(self) -> packed.PackedChanges:
        before = self._seen
        self._seen = packed.read(self.where)
        return packed.changes(before, self._seen)

    def repeat(self, effects: Any, *, to_tests: bool = True) -> None:
        wanted = {path: file for path, file in effects.items() if to_tests or not is_test_path(path)}
        packed.write(self.where, packed.from_json(wanted))

    def work(self) -> tuple[str, packed.PackedChanges]:
        made = packed.changes(self.start, packed.read(self.where))
        return packed.patch(self.start, made), made


@functools.cache
def mini_config(name: str) -> Mapping[str, Any]:
    """The configuration file `name` that mini-swe-agent ships."""
    os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
    try:
        from minisweagent.config import builtin_config_dir, get_config_from_spec
    except ImportError:
        raise InputError("this experiment needs mini-swe-agent: pip install mini-swe-agent") from None
    return dict(get_config_from_spec(builtin_config_dir / name))


@dataclass
class _Checkout:
    """A local checkout in the sandbox, used like one of mini-swe-agent's environments."""

    sandbox: Sandbox
    folder: Path
    path: str
    temporary: Path  # it lasts between commands, since checks run in copies there

    def execute(self, action: Mapping[str, str], timeout: float) -> dict[str, Any]:
        ran = self.sandbox.run(action["command"], self.folder, timeout, self.path, {"/tmp": self.temporary})
        problem = "it timed out" if ran.code is None else ""
        return {"output": ran.output, "returncode": ran.code, "exception_info": problem}


class _ContainerSite:
    """A container holds more than files, so another one catches up by running the same commands."""

    def __init__(self, environment: Any, path: str, sandbox: Sandbox):
        self.environment = environment
        self.path = path
        self.sandbox = sandbox
        self.where = Remote(self._for_guard, path)
        self._commands: list[tuple[str, float]] = []
        self._start = self._run_git(_TREE).strip()

    def run(self, command: str, timeout: float, step: int) -> Ran:
        self._commands.append((command, timeout))
        return self._execute(command, timeout)

    def check(self, command: str, where: Where | None, timeout: float) -> Ran:
        return self._execute(command, timeout)

    def effects(self) -> list[tuple[str, float]]:
        commands = self._commands
        self._commands = []
        return commands

    def repeat(self, effects: Any, *, to_tests: bool = True) -> None:
        for command, timeout in effects:
            self._execute(command, timeout)

    def work(self) -> tuple[str, packed.PackedChanges]:
        def exact_output(command: str) -> bytes:
            """Through base64, since mini's environments decode output and translate its line ends."""
            script = f"out=$(mktemp) && ({command}) > $out 2>/dev/null && base64 < $out"
            return base64.b64decode(self._run_git(script))

        diff = f"git diff-tree -p --binary {self._start} {self._run_git(_TREE).strip()}"
        try:
            return exact_output(diff).decode(), {}
        except UnicodeDecodeError:  # a prediction is text, and only a binary patch keeps such bytes in it
            return exact_output(f"{_ALL_BINARY} && {diff}").decode(), {}

    def _execute(self, command: str, timeout: float) -> Ran:
        self.sandbox.stop_if_cancelled()
        # Our first line of output shows that the environment is alive, and hides mini's signal to submit.
        script = f"cd {shlex.quote(self.path)} && echo = || exit\n{command}"
        began = time.monotonic()
        done = self.environment.execute({"command": script}, timeout=timeout)
        self.sandbox.stop_if_cancelled()
        _, alive, output = done["output"].partition("=\n")
        if done.get("exception_info") and time.monotonic() - began >= timeout:
            return Ran(None, output)
        if not alive:
            cause = shorten(done["exception_info"] or done["output"])
            raise WorkspaceError(f"the environment failed: {cause}")
        return Ran(done["returncode"], output)

    def _for_guard(self, command: str) -> tuple[int, str]:
        ran = self._execute(command, _OWN_SECONDS)
        if ran.code is None:
            return 124, ran.output
        return ran.code, ran.output

    def _run_git(self, command: str) -> str:
        code, output = self._for_guard(command)
        if code:
            raise WorkspaceError(f"git failed in the environment: {shorten(output)}")
        return output


def _check_out(repository: Path, commit: str, folder: Path) -> None:
    """Fetch only that commit, since later history would hold the fix."""
    fetch = ["fetch", "-q", "--depth=1", "--", repository.as_uri(), commit]
    for arguments in (["init", "-q"], fetch, ["checkout", "-q", "FETCH_HEAD"]):
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            raise WorkspaceError(f"cannot check out {commit} of {repository}: {shorten(done.stderr)}")


def normalise(messages: list[Json], step: int) -> list[Json]:
    """For reproducible mode: one step's messages, with its call ids numbered and its tool output scrubbed."""
    views = [parse_message(message) for message in messages]
    requests = [request for seen in views for request in seen.requests]
    ids = {request.id: f"call_{step}_{index}" for index, request in enumerate(requests, 1)}
    return [_normalise(m, ids, seen.role != "assistant") for m, seen in zip(messages, views, strict=True)]


def _fix_times(folder: Path, step: int) -> None:
    """Date each changed file by its step, so that build tools still see which is newer."""
    for path in (folder, *folder.rglob("*")):
        if not EPOCH <= os.lstat(path).st_mtime <= EPOCH + step:
            os.utime(path, (EPOCH + step, EPOCH + step), follow_symlinks=False)


def _normalise(value: Any, ids: dict[str, str], is_output: bool, key: str = "") -> Any:
    if isinstance(value, dict) and key != "input":  # a call's arguments are the model's own words
        return {name: _normalise(part, ids, is_output, name) for name, part in value.items()}
    if isinstance(value, list):
        return [_normalise(part, ids, is_output, key) for part in value]
    if isinstance(value, str) and key in _IDS:
        return ids.get(value, value)
    if isinstance(value, str) and is_output and key in _TEXTS:
        return scrub(value)
    return value
