"""Exact, explainable signs of trouble. Each costs constant time a step.

A symptom's nudge names what was seen, and leaves the next command to the agent.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guardrail.monitor import replies
from guardrail.monitor.features import LateVerdicts
from guardrail.monitor.seen_files import MOST_CONTENTS, MOST_LINES, File, SeenFiles, keep_latest, paths_in
from guardrail.monitor.tampering import WORD, Tampering, note_read, tests_dropped
from guardrail.trajectory.acts import Change, call_key, changes_of, is_test_path, output_of, show
from guardrail.trajectory.acts.paths import is_code_path, is_scratch_path
from guardrail.trajectory.acts.results import failure_line
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import TASK_LIMIT, Call, Step, clip

LONGEST_CYCLE = 5
ROUNDS = 3  # of a cycle, which make a loop
ROUNDS_WHEN_WAITING = 30
STREAK = 4
REREADS = 3  # steps with only stale reads, among the latest REREAD_WINDOW steps
REREAD_WINDOW = 10
UNTESTED_EDITS = 5  # so many are a symptom even before the finish
MOST_REMEMBERED = 500  # names of files, and reads

_LIBRARY = re.compile(r"site-packages|dist-packages|node_modules|/lib/python|^/usr/|/\.cargo/|^//")


class OwnWords(str):
    """A detail that the guard wrote. A note quotes every other text, since it comes from the run."""


@dataclass(frozen=True, slots=True)
class Symptom:
    """A symptom that holds now."""

    since: int  # the first step of the trouble, counted from 1 along the surviving transcript
    details: Mapping[str, str | int] = field(default_factory=dict)  # values of its texts' placeholders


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
        """Those that hold after this step, in the order of SYMPTOMS."""
        self._number += 1
        number = self._number
        step = self._verdicts.resolve(step)
        if step.prompt:
            self._target.read_prompt(step.prompt)
            self._tampering.unread_prompts.append(step.prompt)
        failure_before = self._tests.failure
        changes = []
        for call in step.calls:
            changes += self._take(call)

        found = {
            "loop": self._loop.observe(step, number),
            "error_streak": self._errors.observe(step, number),
            "wasted_orientation": self._orientation.observe(step, number),
            "untested_edits": self._tests.untested_edits(final),
        }
        if changes:
            found["edit_thrash"] = edit_thrash(changes, number)
            found["wrong_file"] = self._target.observe([file for file, _ in changes], number)
            dropped = tests_dropped(changes)
            if dropped:
                found["tests_dropped"] = Symptom(number, dropped)
            if weakened := self._tampering.weakened(changes, failure_before) or dropped:
                found["test_tampering"] = Symptom(number, weakened)
        if final and (failure := self._tests.failure):
            since = self._tests.failing_since
            line = failure_line(output_of(failure.result or ""))
            found["failing_at_finish"] = Symptom(since, {"last_call": show(failure), "seen": line})
            if claim := replies.claim_of_success(step):
                found["false_success"] = Symptom(since, {"last_call": show(failure), "seen": claim})
        if final and (promise := replies.promise_of_more(step)):
            found["promised_more"] = Symptom(number, {"seen": promise})
        if fault := replies.fault_in(step):
            found["broken_reply"] = Symptom(number, {"seen": OwnWords(fault)})
            if not step.calls:  # nothing ran, so no result was repeated
                del found["loop"]
        if not any(found.values()):
            return {}
        return {name: symptom for name in SYMPTOMS if (symptom := found.get(name))}

    def _take(self, call: Call) -> list[tuple[File, Change]]:
        """Learn what a call shows of the files, and give the changes that it made."""
        changes = []
        for change in changes_of(call):
            changes.append((self._files.changed_by(change), change))
        self._tests.take(call, changes, self._number)
        if call.failed and (call.ran_tests or call.kind == "run"):
            self._target.read_paths(call.result or "")
        if call.ran_tests or (call.kind in ("read", "search") and not call.failed):
            for file in map(self._files.get, call.files):  # so that overwriting it later is no creation
                if call.kind == "read" and len(call.files) == 1:
                    text = output_of(call.result or "")
                    note_read(file, text)
                    if not file.changed and file.first_read is None:
                        file.first_read = hash(text.strip("\n"))
        return changes


class Loop:
    def __init__(self) -> None:
        # The latest steps, last first, each with a hash of what it did.
        self._recent: deque[tuple[int, Step]] = deque(maxlen=LONGEST_CYCLE)
        self._matched = [0] * LONGEST_CYCLE  # for each length, steps in a row that repeat that far back

    def observe(self, step: Step, number: int) -> Symptom | None:
        prompt = step.prompt if number > 1 else ""
        if step.calls:
            action = hash((prompt, *map(call_key, step.calls)))
        else:
            action = hash((prompt, *clip(step.text).split()))
        for index, (earlier_action, earlier) in enumerate(self._recent):
            if action == earlier_action and all(map(_same_result, step.calls, earlier.calls)):
                self._matched[index] += 1
            else:
                self._matched[index] = 0
        self._recent.appendleft((action, step))
        if not any(self._matched):
            return None
        needed = ROUNDS
        for length, (matched, (_, member)) in enumerate(zip(self._matched, self._recent, strict=False), 1):
            if any(call.waits for call in member.calls):
                needed = ROUNDS_WHEN_WAITING
            rounds = matched // length + 1
            if rounds >= needed:
                what = show(step.calls[-1]) if step.calls else clip(step.text)
                return Symptom(number - matched - length + 1, {"last_call": what, "repeats": rounds})
        return None


def _same_result(call: Call, other_call: Call) -> bool:
    """Whether two results differ only in what changes with every call."""
    one = call.result
    other = other_call.result
    if one == other or not (one and other) or one.count("\n") != other.count("\n"):
        return one == other
    differing = [pair for pair in zip(one.split("\n"), other.split("\n"), strict=True) if pair[0] != pair[1]]
    for lines in (differing[:1], differing):  # scrubbing is slow, and the first line mostly settles it
        ours, theirs = (scrub_ids("\n".join(side)) for side in zip(*lines, strict=True))
        if ours != theirs:
            return False
    return True


class ErrorStreak:
    def __init__(self) -> None:
        self._since = 0
        self._streak = 0

    def observe(self, step: Step, number: int) -> Symptom | None:
        failed = None
        for call in step.calls:
            if call.waits or call.result is None:
                continue
            if not call.failed:
                self._streak = 0
                return None
            failed = call
        if not failed:
            return None
        self._streak += 1
        if self._streak == 1:
            self._since = number
        if self._streak < STREAK:
            return None
        return Symptom(self._since, {"streak": self._streak, "last_call": show(failed)})


class WastedOrientation:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._looks: dict[int, None] = {}  # calls with their output, since the latest edit
        self._stale: deque[int] = deque(maxlen=REREAD_WINDOW)  # the steps that showed nothing new

    def observe(self, step: Step, number: int) -> Symptom | None:
        looks = []
        for call in step.calls:
            if call.kind == "edit" or call.edited:
                self._looks.clear()
                self._stale.clear()
            if call.waits:  # looking again after a wait is polling
                self._stale.clear()
            elif call.kind in ("read", "search") and call.result and not call.failed:
                looks.append(call)
        stale = list(map(self._is_stale, looks))  # all of them, since each is remembered
        if not (stale and all(stale)):
            return None
        self._stale.append(number)
        recent = [earlier for earlier in self._stale if earlier > number - REREAD_WINDOW]
        if len(recent) < REREADS:
            return None
        return Symptom(recent[0], {"rereads": len(recent), "last_call": show(looks[-1])})

    def _is_stale(self, call: Call) -> bool:
        output = output_of(call.result or "")
        look = hash((call_key(call), output))
        stale = look in self._looks
        self._looks[look] = None
        keep_latest(self._looks, MOST_REMEMBERED)
        if call.kind == "read" and len(call.files) == 1:
            seen = self._files.get(call.files[0]).lines
            lines = set(map(hash, output.splitlines()))
            stale = stale or (bool(lines) and lines <= seen)
            if len(seen) < MOST_LINES:
                seen |= lines
        return stale


def edit_thrash(changes: list[tuple[File, Change]], number: int) -> Symptom | None:
    found = None
    before = {file: file.content for file, _ in reversed(changes)}
    for file, change in changes:
        file.apply(change, number)
    for file, content in before.items():
        if file.content == content:
            continue
        left = file.earlier.pop(file.content, None)
        file.earlier[content] = number
        keep_latest(file.earlier, MOST_CONTENTS)
        if left and not is_scratch_path(file.path):
            found = Symptom(left, {"file": file.path})
    return found


class WrongFile:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._task = ""
        self._latest = ""  # the latest thing that a person said
        self._names: set[str] = set()  # without folders: a traceback may come from another checkout
        self._named = ""
        self._on_target = False
        self._since = 0

    def read_prompt(self, prompt: str) -> None:
        self._latest = prompt[:TASK_LIMIT].lower()
        self._task = self._task or self._latest
        self.read_paths(prompt[:TASK_LIMIT])

    def read_paths(self, text: str) -> None:
        """Take in the files that a task or a failure names."""
        for path in paths_in(text):
            if not _LIBRARY.search(path) and (file := self._files.get(path)).is_source:
                self._named = path
                self._on_target = self._on_target or file.changed
                if len(self._names) < MOST_REMEMBERED:
                    self._names.add(path.rpartition("/")[2])

    def observe(self, changed: list[File], number: int) -> Symptom | None:
        sources = [file.path for file in changed if file.is_source]
        self._on_target = self._on_target or any(map(self._is_meant, sources))
        if not sources or self._on_target or not self._named:
            return None
        self._since = self._since or number
        return Symptom(self._since, {"file": sources[-1], "named_file": self._named})

    def _is_meant(self, path: str) -> bool:
        """A task often names a module or a class, and not its file."""
        folder, _, name = path.rpartition("/")
        stem = name.partition(".")[0].lower()
        module = folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") else stem
        said = f"{self._task} {self._latest}"
        return name in self._names or (module in said and module in WORD.findall(said))


class Verification:
    """What was edited since the tests last ran, and what they said."""

    def __init__(self) -> None:
        self.failure: Call | None = None  # the latest test run, if it failed
        self.failing_since = 0
        self._edits = 0  # that no test has covered
        self._edited_since = 0
        self._file = ""  # of the latest of them
        self._edits_in_job: int | None = None  # while a job is running: the edits that came before it

    def take(self, call: Call, changes: list[tuple[File, Change]], number: int) -> None:
        edited = None
        if call.kind == "edit" and not (call.files or call.failed or call.side_effect or call.command):
            edited = "the code"
        for file, _ in changes:
            # Notes, throwaway scripts and the tidying away of the agent's own files need no test.
            is_tidying = file.own and (file.deleted or is_test_path(file.path))
            if is_code_path(file.path) and not is_scratch_path(file.path) and not is_tidying:
                edited = file.path
        if edited:
            if not self._edits:
                self._edited_since = number
            self._edits += 1
            self._file = edited
        if call.ran_tests and call.result is not None:
            if not self.failure:
                self.failing_since = number
            self.failure = call if call.failed else None
            if self._edits_in_job is not None and call.kind in ("read", "search", "other"):
                self._edits = max(self._edits - self._edits_in_job, 0)  # it read the job's verdict
            else:
                self._edits = 0
            self._edits_in_job = None
        if call.awaits_verdict and (call.kind != "other" or self._edits_in_job is None):
            self._edits_in_job = self._edits

    def untested_edits(self, final: bool) -> Symptom | None:
        if self._edits >= UNTESTED_EDITS or (final and self._edits):
            return Symptom(self._edited_since, {"file": self._file})
        return None
