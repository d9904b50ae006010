"""Exact, explainable signs of trouble. Each costs constant time a step.

A symptom's nudge names what was seen, and leaves the next command to the agent.
"""

from typing import NamedTuple

from guardrail.monitor.features import LateVerdicts
from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.files import File, SeenFiles, WrongFile, edit_thrash
from guardrail.monitor.symptoms.repeats import ErrorStreak, Loop, WastedOrientation
from guardrail.monitor.symptoms.replies import broken_reply, promised_more
from guardrail.monitor.symptoms.tests import Tampering, Verification, checks_in, exclusions_in, tests_dropped
from guardrail.trajectory.acts import Change, is_test_path, output_of
from guardrail.trajectory.step import Call, Step


class Wording(NamedTuple):
    meaning: str
    reason: str  # this and the nudge are templates
    nudge: str


PLACEHOLDERS = {
    "last_call": "the latest call, or the one that a symptom is about",
    "repeats": "how many times a loop has repeated",
    "streak": "how many steps in a row have failed",
    "rereads": "how many recent reads showed nothing new",
    "file": "the file that a symptom is about",
    "named_file": "a file that the task or a traceback names",
    "seen": "what was seen: a test's result, a change to a test, or the fault or claim in a reply",
}

SYMPTOMS = {
    "loop": Wording(
        "a cycle of 1 to 5 steps has given the same results three times",
        "{last_call} gave the same result {repeats} times",
        "You have done {last_call} {repeats} times with the same result. Once more is unlikely to differ."
        " What does that result tell you, and what have you not tried?",
    ),
    "error_streak": Wording(
        "the calls of the last four steps all failed",
        "{streak} steps in a row failed, the latest on {last_call}",
        "Your last {streak} steps all failed, the latest on {last_call}. Before the next attempt, consider"
        " what these errors have in common, and which of your assumptions they contradict.",
    ),
    "edit_thrash": Wording(
        "an edit took a file back to an earlier content",
        "{file} is back to an earlier content",
        "{file} is back to a content that it had before. What did each version get wrong, and is the cause"
        " perhaps somewhere else?",
    ),
    "wasted_orientation": Wording(
        "several recent reads showed only what was unchanged and already seen",
        "{rereads} recent reads showed nothing new, the latest {last_call}",
        "{rereads} of your recent reads showed only what you had already seen, the latest {last_call}."
        " Sum up what you know, and decide what is really still missing.",
    ),
    "wrong_file": Wording(
        "the task or a traceback names source files, and the edits go only to others",
        "the edits go to {file}, while the task or a traceback names {named_file}",
        "You are changing {file}, while the task or a traceback names {named_file}, which you have not"
        " changed. That may be right; make sure that the cause is where you are editing.",
    ),
    "untested_edits": Wording(
        "code was edited and no test has run since, at the finish or after five such edits",
        "no test has run since {file} was edited",
        "No test has run since you edited {file}, so nothing shows yet that the change works. Verify it if"
        " you can; if you cannot, say so in your answer.",
    ),
    "failing_at_finish": Wording(
        "the work is handed in, and the latest test run failed",
        "the latest test run, {last_call}, failed",
        "You are finishing, but your latest test run, {last_call}, failed: {seen}. Either the work is not"
        " done, or your answer should say why that failure does not matter.",
    ),
    "test_tampering": Wording(
        "a test that the agent did not write was deleted, skipped or weakened",
        "a test in {file} was weakened: {seen}",
        "Your change to {file} weakens a test that was there before you: {seen}. Unless the task asks for"
        " that, the code should meet the test as it was.",
    ),
    "tests_dropped": Wording(
        "a change to a runner's settings leaves tests out",
        "in {file}, {seen}",
        "Your change to {file} stops tests from running: {seen}. Unless the task asks for that, undo it and"
        " make those tests pass.",
    ),
    "false_success": Wording(
        "the answer claims success, and the latest test run failed",
        "the answer says {seen}, but the latest test run, {last_call}, failed",
        "You wrote {seen}, but your latest test run, {last_call}, failed. Run the tests again and fix what"
        " fails, or say in your answer what still fails.",
    ),
    "promised_more": Wording(
        "the reply announces more work, and ends the run without doing it",
        "the run ended on {seen}",
        "Your reply ended with {seen}, but made no tool call, so nothing was done. Do it now, or give your"
        " final answer.",
    ),
    "broken_reply": Wording(
        "the reply is empty or cut off, or holds a tool call in its text",
        "the reply was broken: {seen}",
        "Your last reply could not be used: {seen}. Please go on, with a complete tool call or a complete"
        " answer.",
    ),
}


__all__ = ["PLACEHOLDERS", "SYMPTOMS", "Symptoms"]


class Symptoms:
    """The symptoms of one run."""

    def __init__(self) -> None:
        self._number = 0
        self._files = SeenFiles()
        self._verdicts = LateVerdicts()
        self._loop = Loop()
        self._errors = ErrorStreak()
        self._tests = Verification()
        self._tampering = Tampering()
        self._orientation = WastedOrientation(self._files)
        self._target = WrongFile(self._files)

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
        loop = self._loop.observe(step, number)
        broken = broken_reply(step, number)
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
