"""Where one attempt works: a fresh folder, or a mini-swe-agent environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from guardrail.experiments.definition import Experiment
from guardrail.experiments.sites import reproducible
from guardrail.experiments.sites.environment import open_environment
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.tasks import packed
from guardrail.experiments.tasks.loading import ExperimentTask
from guardrail.trajectory.acts import is_test_path
from guardrail.workspace import Ran, Where
from guardrail.workspace.claim import remove_tree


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
    try:
        if task.instance:
            instance = {"docker_image": task.image, **task.instance}
            with open_environment(experiment, instance, sandbox, folder) as site:
                yield site
        else:
            yield _FolderSite(folder, task.files, sandbox, experiment.reproducible)
    finally:
        remove_tree(folder)


class _FolderSite:
    def __init__(self, where: Path, start: packed.PackedFiles, sandbox: Sandbox, fixes_times: bool):
        self.where, self.start, self.sandbox, self.fixes_times = where, start, sandbox, fixes_times
        self._seen = start
        packed.write(where, start)
        if fixes_times:
            reproducible.fix_times(where, 0)

    def run(self, command: str, timeout: float, step: int) -> Ran:
        if self.fixes_times:
            reproducible.fix_times(self.where, step)
        return self.sandbox.run(command, self.where, timeout)

    def check(self, command: str, where: Any, timeout: float) -> Ran:
        return self.sandbox.run(command, Path(where), timeout)

    def effects(self) -> packed.PackedChanges:
        before, self._seen = self._seen, packed.read(self.where)
        return packed.changes(before, self._seen)

    def repeat(self, effects: Any, *, to_tests: bool = True) -> None:
        wanted = [path for path in effects if to_tests or not is_test_path(path)]
        packed.write(
            self.where, {path: effects[path] and packed.PackedFile(*effects[path]) for path in wanted}
        )

    def work(self) -> tuple[str, packed.PackedChanges]:
        made = packed.changes(self.start, packed.read(self.where))
        return packed.patch(self.start, made), made
