"""Work that is handed in untested, or while a test fails."""

from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.answers import claim_of_success
from guardrail.monitor.symptoms.files import File
from guardrail.trajectory.acts import is_test_path, output_of, show
from guardrail.trajectory.acts.paths import is_code_path, is_scratch_path
from guardrail.trajectory.acts.results import failure_line
from guardrail.trajectory.step import Call, Step

UNTESTED_EDITS = 5  # so many are a symptom even before the finish


class Verification:
    """What was edited since the tests last ran, and what they said."""

    def __init__(self) -> None:
        self._file = ""
        self._edits = self._edited_since = self._failing_since = 0
        self._awaits, self._edits_in_job = False, 0  # a job is running, and began after so many edits
        self.failure: Call | None = None  # the latest test run, if it failed

    def take(self, call: Call, changed: list[File], number: int) -> None:
        code = [file.path for file in changed if _needs_testing(file)]
        unnamed = call.kind == "edit" and not (call.files or call.failed or call.side_effect or call.command)
        if code or unnamed:
            self._edited_since = self._edited_since if self._edits else number
            self._edits, self._file = self._edits + 1, code[-1] if code else "the code"
        if call.ran_tests and call.result is not None:
            self._failing_since = self._failing_since if self.failure else number
            self.failure = call if call.failed else None
            reads_verdict = call.kind in ("read", "search", "other")
            self._edits = max(self._edits - self._edits_in_job, 0) if reads_verdict and self._awaits else 0
            self._awaits = False
        if call.awaits_verdict and (call.kind != "other" or not self._awaits):
            self._awaits, self._edits_in_job = True, self._edits

    def untested_edits(self, final: bool) -> Symptom | None:
        holds = self._edits >= (1 if final else UNTESTED_EDITS)
        return Symptom(self._edited_since, {"file": self._file}) if holds else None

    def failing_at_finish(self, final: bool) -> Symptom | None:
        if not (final and self.failure):
            return None
        details = {
            "last_call": show(self.failure),
            "seen": failure_line(output_of(self.failure.result or "")),
        }
        return Symptom(self._failing_since, details)

    def false_success(self, step: Step, final: bool) -> Symptom | None:
        if not (final and self.failure and (claim := claim_of_success(step))):
            return None
        return Symptom(self._failing_since, {"last_call": show(self.failure), "seen": claim})


def _needs_testing(file: File) -> bool:
    """Notes, throwaway scripts and the tidying away of the agent's own files need no test."""
    if not is_code_path(file.path) or is_scratch_path(file.path):
        return False
    return not (file.own and (file.deleted or is_test_path(file.path)))
