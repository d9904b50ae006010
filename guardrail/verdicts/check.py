"""Run the policy's `check` on a state of the files, once for each state."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

from guardrail.errors import Held
from guardrail.rules.policy import Policy
from guardrail.util.log import RunLog
from guardrail.verdicts.protected import is_part_of_check
from guardrail.workspace import Ran, Where, run_command
from guardrail.workspace.run_files import RunFiles

CheckRunner = Callable[[str, Where | None, float], Ran]  # the command, where, and a time limit


@dataclass
class Checker:
    policy: Policy
    files: RunFiles
    log: RunLog
    runner: CheckRunner | None = None
    results: dict[str, bool] = field(default_factory=dict)  # by snapshot

    def passes(self, snapshot: str | None, tests_from: str | None = None) -> bool | None:
        """Whether `check` passes on a snapshot, with the tests as they are in `tests_from`."""
        workspace = self.files.workspace
        if not self.policy.check:
            return None
        if workspace and snapshot and tests_from:
            snapshot = workspace.graft(snapshot, tests_from, self._is_protected)
        if snapshot in self.results:
            return self.results[snapshot]
        self._raise_if_interrupted()
        with workspace.visiting(snapshot) if workspace and snapshot else nullcontext():
            passed = self._run(self.policy.check).code == 0
        self._raise_if_interrupted()
        if snapshot:
            self.results[snapshot] = passed
        return passed

    def _is_protected(self, path: str) -> bool:
        return is_part_of_check(path, self.policy.check or "", self.policy.protect)

    def _raise_if_interrupted(self) -> None:
        if self.files.interrupted.is_set():
            raise Held("the run was interrupted")

    def _run(self, command: str) -> Ran:
        if self.runner:
            return self.runner(command, self.files.where, self.policy.check_timeout)
        if self.files.workspace:
            return self.files.workspace.run(command, self.policy.check_timeout)
        return run_command(self.files.where, command, self.policy.check_timeout)
