"""A SWE-bench task in a mini-swe-agent environment of its own."""

import base64
import copy
import functools
import os
import shlex
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, WorkspaceError
from guardrail.experiments.definition import Experiment
from guardrail.experiments.sites import reproducible
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.tasks import packed
from guardrail.util.text import shorten
from guardrail.workspace import Ran, Remote, Where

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


def mini_config(name: str) -> dict[str, Any]:
    """A copy of the configuration file `name` that mini-swe-agent ships."""
    return copy.deepcopy(_config(name))


@functools.cache
def _config(name: str) -> dict[str, Any]:
    os.environ.setdefault("MSWEA_SILENT_STARTUP", "1")
    try:
        from minisweagent.config import builtin_config_dir, get_config_from_spec
    except ImportError:
        raise InputError("this experiment needs mini-swe-agent: pip install mini-swe-agent") from None
    return dict(get_config_from_spec(builtin_config_dir / name))


@contextmanager
def open_environment(
    experiment: Experiment, instance: Mapping[str, Any], sandbox: Sandbox, folder: Path
) -> Iterator["ContainerSite"]:
    """Start the environment of the SWE-bench `instance`. A local clone is checked out into `folder`."""
    settings = mini_config("benchmarks/swebench.yaml")["environment"]
    settings |= {"run_args": ["--rm", "--network", "none"], **experiment.tasks.environment}
    path = settings["cwd"]
    if experiment.tasks.clones:
        _check_out(experiment.tasks.clones / instance["repo"], instance["base_commit"], folder)
        bwrap_arguments = [*sandbox.bwrap_arguments[1:], "--clearenv", "--bind", str(folder), path]
        settings = {"environment_class": "bubblewrap", "cwd": str(folder), "wrapper_args": bwrap_arguments}
        settings["env"] = sandbox.variables
    elif experiment.reproducible:
        settings["env"] = {**settings["env"], **reproducible.VARIABLES}
    from minisweagent.run.benchmarks.swebench import get_sb_environment

    environment = get_sb_environment({"environment": settings}, dict(instance))
    try:
        yield ContainerSite(environment, path, sandbox)
    finally:
        getattr(environment, "cleanup", lambda: None)()


class ContainerSite:
    """A container holds more than files, so another one catches up by running the same commands."""

    def __init__(self, environment: Any, path: str, sandbox: Sandbox):
        self.environment, self.path, self.sandbox = environment, path, sandbox
        self.where = Remote(self._for_guard, path)
        self._commands: list[tuple[str, float]] = []
        self._start = self._own(_TREE).strip()

    def run(self, command: str, timeout: float, step: int) -> Ran:
        self._commands.append((command, timeout))
        return self._execute(command, timeout)

    def check(self, command: str, where: Where | None, timeout: float) -> Ran:
        return self._execute(command, timeout)

    def effects(self) -> list[tuple[str, float]]:
        commands, self._commands = self._commands, []
        return commands

    def repeat(self, effects: Any, *, to_tests: bool = True) -> None:
        for command, timeout in effects:
            self._execute(command, timeout)

    def work(self) -> tuple[str, packed.PackedChanges]:
        diff = f"git diff-tree -p --binary {self._start} {self._own(_TREE).strip()}"
        try:
            return self._exact_output(diff).decode(), {}
        except UnicodeDecodeError:  # a prediction is text, and only a binary patch keeps such bytes in it
            return self._exact_output(f"{_ALL_BINARY} && {diff}").decode(), {}

    def _exact_output(self, command: str) -> bytes:
        """Through base64, since mini's environments decode output and translate its line ends."""
        return base64.b64decode(
            self._own(f"out=$(mktemp) && ({command}) > $out 2>/dev/null && base64 < $out")
        )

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
            raise WorkspaceError(
                f"the environment failed: {shorten(done['exception_info'] or done['output'])}"
            )
        return Ran(done["returncode"], output)

    def _for_guard(self, command: str) -> tuple[int, str]:
        ran = self._execute(command, _OWN_SECONDS)
        return 124 if ran.code is None else ran.code, ran.output

    def _own(self, command: str) -> str:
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
