"""Exact, explainable signs of trouble. Each costs constant time a step."""

from guardrail.monitor.late_verdicts import LateVerdicts
from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.answers import promised_more
from guardrail.monitor.symptoms.catalog import PLACEHOLDERS, SYMPTOMS
from guardrail.monitor.symptoms.files import File, SeenFiles
from guardrail.monitor.symptoms.orientation import WastedOrientation
from guardrail.monitor.symptoms.repeats import ErrorStreak, Loop
from guardrail.monitor.symptoms.replies import broken_reply
from guardrail.monitor.symptoms.tampering import Tampering, checks_in, exclusions_in, tests_dropped
from guardrail.monitor.symptoms.target import WrongFile
from guardrail.monitor.symptoms.thrash import edit_thrash
from guardrail.monitor.symptoms.verification import Verification
from guardrail.trajectory.acts import Change, is_test_path, output_of
from guardrail.trajectory.step import Call, Step

__all__ = ["PLACEHOLDERS", "SYMPTOMS", "Symptoms"]


class Symptoms:
    """The symptoms of one run."""

    def __init__(self) -> None:
        self._number = 0
        self._files, self._verdicts = SeenFiles(), LateVerdicts()
        self._loop, self._errors, self._tests = Loop(), ErrorStreak(), Verification()
        self._tampering = Tampering()
        self._orientation, self._target = WastedOrientation(self._files), WrongFile(self._files)

    def observe(self, step: Step, final: bool) -> dict[str, Symptom]:
        """Those that hold after this step."""
        self._number = number = self._number + 1
        step = self._verdicts.resolve(step)
        if step.prompt:
            self._target.read_prompt(step.prompt)
            self._tampering.read_prompt(step.prompt)
        failure = self._tests.failure
        changes = [change for call in step.calls for change in self._take(call)]
        dropped = tests_dropped(changes, number)
        loop, broken = self._loop.observe(step, number), broken_reply(step, number)
        found = {
            "loop": None if broken and not step.calls else loop,  # nothing ran, so no result was repeated
            "error_streak": self._errors.observe(step, number),
            "edit_thrash": edit_thrash(changes, number),
            "wasted_orientation": self._orientation.observe(step, number),
            "wrong_file": self._target.observe([file for file, _ in changes], number),
            "untested_edits": self._tests.untested_edits(final),
            "failing_at_finish": self._tests.failing_at_finish(final),
            "test_tampering": self._tampering.observe(changes, failure, number) or dropped,
            "tests_dropped": dropped,
            "false_success": self._tests.false_success(step, final),
            "promised_more": promised_more(step, final, number),
            "broken_reply": broken,
        }
        return {name: symptom for name, symptom in found.items() if symptom}

    def _take(self, call: Call) -> list[tuple[File, Change]]:
        """Learn what a call shows of the files, and give the changes that it made."""
        changes = self._files.changed_by(call)
        self._tests.take(call, [file for file, _ in changes], self._number)
        if call.failed and (call.ran_tests or call.kind == "run"):
            self._target.read_paths(call.result or "")
        if call.ran_tests or (call.kind in ("read", "search") and not call.failed):
            for file in map(self._files.get, call.files):  # so that overwriting it later is no creation
                if call.kind == "read" and len(call.files) == 1:
                    _read(file, output_of(call.result or ""))
        return changes


def _read(file: File, output: str) -> None:
    if not file.changed and file.first_read is None:
        file.first_read = hash(output.strip("\n"))
    file.exclusions |= exclusions_in(file.path, output)
    if is_test_path(file.path):
        file.checks = max(file.checks, len(checks_in(output)))
