"""A private copy of a workspace: where checks, reviewers and parallel attempts run."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from guardrail.workspace.commands import Commands, Ran
from guardrail.workspace.copies import WorkingCopy
from guardrail.workspace.remote import call
from guardrail.workspace.sandbox import CannotCheck, Sandbox, bwrap_arguments


class PrivateCopy:
    """A snapshot's files, with what snapshots leave out. Writes last until the copy is closed."""

    def __init__(self, files: WorkingCopy, sandbox: Sandbox | None, original: str):
        self.files = files
        self._sandbox = sandbox
        self._original = original
        self._commands = Commands()
        self._remote = files.links.remote
        self.path = Path(files.disk.path)  # the project's root, as a command in the copy sees it
        self.scratch = self.path.parent / ".scratch"  # outside the project; commands can write there
        self.hidden_variables: list[str] = []  # the names of the user's variables that commands do not get
        files.disk.shell(f"mkdir {shlex.quote(str(self.scratch))}")

    def run(self, command: str, timeout: float, env: Mapping[str, str] = {}) -> Ran:
        """Run a shell command in the project's root, with the variables `env` added."""
        words = self._words(["bash", "-c", command], env)
        return self._commands.run(self._remote or self.path, shlex.join(words), timeout)

    def start(
        self, words: Sequence[str], env: Mapping[str, str] = {}, **options: Any
    ) -> "subprocess.Popen[Any]":
        """Start a program in the project's root. `options` are those of `Popen`, such as `stdin`."""
        return subprocess.Popen(self._words(words, env), cwd=self.path, start_new_session=True, **options)

    def read(self, path: str | os.PathLike[str]) -> bytes | None:
        """The file at a path in the project or in `scratch`, or None if there is none."""
        if self._remote:
            code, data = call(self._remote, f"cat {shlex.quote(str(self.path / path))}")
            return None if code else data
        file = self.path / path
        return file.read_bytes() if file.is_file() else None

    def write(self, path: str | os.PathLike[str], data: bytes) -> None:
        """Write a file in the project or in `scratch`, and the folders above it."""
        file = self.path / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)

    def snapshot(self) -> str:
        """Capture the copy's files. The id is valid in the workspace."""
        return self.files.capture().id

    def cancel(self) -> None:
        """From any thread: end the commands that are running."""
        self._commands.cancel()

    def _words(self, words: Sequence[str], env: Mapping[str, str]) -> list[str]:
        variables = [f"{name}={value}" for name, value in env.items()]
        if not self._sandbox or self._remote:
            return ["env", *variables, *words]
        if not shutil.which("bwrap"):
            raise CannotCheck("no sandbox can be had; `check_sandbox: false` runs checks with your rights")
        kept = [f"{name}={os.environ[name]}" for name in ("PATH", *self._sandbox.env) if name in os.environ]
        line = bwrap_arguments([Path(self._original), *self._sandbox.mounts])
        line += ["--bind", str(self.path.parent), str(self.path.parent), "--chdir", str(self.path)]
        line += ["--share-net"] if self._sandbox.network else []
        return ["env", "-i", "HOME=/tmp", "LANG=C.UTF-8", *kept, *variables, *line, *words]
