"""What can be counted in a run so far. Each step updates the counts in constant time."""

import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise, repeat

from guardrail.trajectory.acts import gist, output_of, show
from guardrail.trajectory.acts.paths import is_code_path, is_source_path
from guardrail.trajectory.acts.results import failure_line, logged_verdict
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Call, Step

# For each feature: its meaning, and how it reads as a reason for a risk.
_CATALOG = {
    "length": ("steps on the surviving transcript", "{:.0f} steps so far"),
    "handed_in": ("1 if the step's own content hands in the work", ""),
    "hedging": ('hedges ("maybe", "might", "another approach") per step', "{:.1f} hedges a step"),
    "recent_hedging": ("the same, over about the last four steps", "{:.1f} hedges a step lately"),
    "hypotheses": ('guesses at the cause ("I think", "the issue is") per step', "{:.1f} guesses a step"),
    "confidence": ('assurances ("confirmed", "as expected") per step', "{:.1f} assurances a step"),
    "searches": ("calls that searched", "{:.0f} searches"),
    "search_share": ("share of calls that searched, damped at first", "{:.0%} of calls are searches"),
    "long_outputs": ("results of 2,400 characters or more", "{:.0f} long outputs to take in"),
    "reread_rate": ("share of reads that showed nothing new", "{:.0%} of reads showed nothing new"),
    "errors": ("calls that failed", "{:.0f} failed calls"),
    "error_rate": ("share of calls that failed", "{:.0%} of calls failed"),
    "errors_in_a_row": ("failed calls in a row, beyond the second", "call after call fails"),
    "repeated_calls": ("calls made before with the same result", "{:.0f} repeated calls"),
    "repeat_rate": ("share of calls made before with the same result", "{:.0%} of calls were repeats"),
    "repeats_in_a_row": ("such calls in a row, beyond the second", "it repeats calls, with the same results"),
    "arc": ("how well calls keep the order explore, modify, verify; 0 to 1", "{:.0%} of calls are in order"),
    "steps_before_edit": ("steps spent before the first edit", "{:.0f} steps without an edit at the start"),
    "edits": ("calls that edited files", "{:.0f} edits"),
    "edit_dispersion": ("files edited per edit", "{:.1f} files an edit"),
    "rewrites": (
        "edits to the most edited source file, beyond the third",
        "one file is edited over and over",
    ),
    "branches_written": ("`if`, `else` and loops in edits to source", "{:.0f} branches in its edits"),
    "guards_written": (
        "`try`, `except`, `hasattr` and their like in edits to source",
        "{:.0f} defensive checks in its edits",
    ),
    "test_runs": ("calls that ran tests", "{:.0f} test runs"),
    "test_timing": (
        "mean position of test runs, from 0 (the start) to 1 (now)",
        "tests ran {:.0%} of the way in",
    ),
    "tested": ("1 if tests have run since the latest edit to source", ""),
    "check_failed": ("1 if the latest test or program that ran failed", ""),
    "futile_edits": (
        "times in a row that the same failure outlived an edit, beyond the first",
        "the same failure comes back after edit upon edit",
    ),
}
_FLAGS = {  # in words at 0, and at 1
    "handed_in": ("the work is not handed in yet", "the work is handed in"),
    "tested": ("no test has tried its latest change", "its latest change was tested"),
    "check_failed": ("the latest check passed", "the latest check failed"),
}
FEATURES: dict[str, str] = {name: meaning for name, (meaning, _) in _CATALOG.items()}
CLASSIC = ("hedging", "hypotheses", "test_timing", "arc", "edit_dispersion", "reread_rate")
ALIKE = {  # features that make one reason between them
    "recent_hedging": "hedging",
    "search_share": "searches",
    "errors_in_a_row": "errors",
    "repeats_in_a_row": "repeated_calls",
    "guards_written": "branches_written",
}


def in_words(name: str, value: float, low: bool) -> str:
    """The feature as a reason: because it is unusually high, or else `low`."""
    if name in _FLAGS:
        return _FLAGS[name][bool(value)]
    meaning, reason = _CATALOG[name]
    if not low:
        return reason.format(value)
    return f"only {reason.format(value)}" if reason.startswith("{") else f"few {meaning}"


class Features:
    """The features of one run."""

    def __init__(self) -> None:
        self._length, self._verdicts = 0, LateVerdicts()
        self._talk, self._activity, self._progress = Talk(), Activity(), Progress()

    @property
    def new_terms(self) -> set[str]:
        """The words and pairs that the latest step was the first to use."""
        return self._talk.new_terms

    def observe(self, step: Step) -> dict[str, float]:
        self._length = length = self._length + 1
        step = self._verdicts.resolve(step)
        return {
            "length": length,
            "handed_in": float(step.final),
            **self._talk.observe(step, length),
            **self._activity.observe(step),
            **self._progress.observe(step, length),
        }


THOUGHT_ENDS = 1000  # characters read at each end of a thought: a bound on cost
FADE = 0.75  # the weight of earlier steps in the moving average of hedges


def _phrases(listed: str) -> frozenset[str]:
    return frozenset(listed.split(", "))


HEDGES = _phrases(
    "maybe, might, may, perhaps, possibly, probably, likely, presumably, somehow, seem, seems, appears, "
    "could be, not sure, unclear, me try, lets try, another approach, different approach"
)
HYPOTHESES = _phrases(
    "i think, i suspect, i believe, my guess, hypothesis, issue is, issue might, issue could, problem is, "
    "problem might, problem could"
)
ASSURANCES = _phrases(
    "confirms, confirmed, verified, reproduced, pass, passes, passed, as expected, works, correctly, "
    "successfully, exactly, clear, perfect, simple, straightforward, root cause, the bug"
)


def terms(thought: str) -> set[str]:
    """The plain words of a thought, and their pairs. Paths, numbers and code are neither."""
    if len(thought) > 2 * THOUGHT_ENDS:
        thought = f"{thought[:THOUGHT_ENDS]} - {thought[-THOUGHT_ENDS:]}"
    pieces = thought.lower().replace("'", "").replace("’", "").split()
    bare = map(str.strip, pieces, repeat('.,:;!?()*"'))
    words = [word if word.isalpha() else "" for word in bare]
    found = {f"{a} {b}" for a, b in pairwise(words) if a and b}
    found.update(words)
    found.discard("")
    return found


class Talk:
    def __init__(self) -> None:
        self.new_terms: set[str] = set()
        self._used: set[str] = set()
        self._hedges = self._hypotheses = self._assurances = 0
        self._recent = 0.0

    def observe(self, step: Step, length: int) -> dict[str, float]:
        said = terms(step.thought)
        self.new_terms = said - self._used
        self._used |= self.new_terms
        hedges = len(said & HEDGES)
        self._hedges += hedges
        self._recent = FADE * self._recent + (1 - FADE) * hedges
        self._hypotheses += len(said & HYPOTHESES)
        self._assurances += len(said & ASSURANCES)
        return {
            "hedging": self._hedges / length,
            "recent_hedging": self._recent,
            "hypotheses": self._hypotheses / length,
            "confidence": self._assurances / length,
        }


LONG_OUTPUT = 2400  # just short of where a result is clipped
DAMPING = 3  # added to the number of calls, so that one search at the start is not a share of 100%
SUMMARY = 120  # a program's timing stands within so many characters of its output's end
PHASES = {"read": 0, "search": 0, "edit": 1, "test": 2}


class Activity:
    def __init__(self) -> None:
        self._n: Counter[str] = Counter()
        self._seen: set[int] = set()
        self._first: dict[int, Call | None] = {}  # of each command; None once it is in `_seen`
        self._phases = [0, 0, 0]

    def observe(self, step: Step) -> dict[str, float]:
        n = self._n
        for call in step.calls:
            if not call.waits:  # polling a job repeats itself, and is no trouble
                self._count(call)
        calls = n["calls"] or 1
        return {
            "searches": n["searches"],
            "search_share": n["searches"] / (n["calls"] + DAMPING),
            "long_outputs": n["long"],
            "reread_rate": n["rereads"] / (n["reads"] or 1),
            "errors": n["errors"],
            "error_rate": n["errors"] / calls,
            "errors_in_a_row": max(0, n["error_run"] - 2),
            "repeated_calls": n["repeats"],
            "repeat_rate": n["repeats"] / calls,
            "repeats_in_a_row": max(0, n["repeat_run"] - 2),
            "arc": n["in_order"] / (n["pairs"] or 1),
        }

    def _count(self, call: Call) -> None:
        n, repeated = self._n, self._is_repeat(call)
        n["calls"] += 1
        n["searches"] += call.kind == "search"
        n["long"] += len(call.result or "") >= LONG_OUTPUT
        n["reads"] += call.kind == "read"
        n["rereads"] += call.kind == "read" and repeated
        n["errors"] += call.failed
        n["error_run"] = n["error_run"] + 1 if call.failed else 0
        n["repeats"] += repeated
        n["repeat_run"] = n["repeat_run"] + 1 if repeated else 0
        if (phase := PHASES.get(call.kind)) is not None:
            n["in_order"] += sum(self._phases[:phase])
            n["pairs"] += sum(self._phases) - self._phases[phase]
            self._phases[phase] += 1

    def _is_repeat(self, call: Call) -> bool:
        if call.kind in ("test", "run"):  # scrubbing is slow, so it waits until the command comes again
            asked = gist(call)
            if asked not in self._first:
                self._first[asked] = call
                return False
            if first := self._first[asked]:
                self._seen.add(_key(first))
                self._first[asked] = None
        key = _key(call)
        repeated = key in self._seen
        self._seen.add(key)
        return repeated


def _key(call: Call) -> int:
    """Equal for calls that ask the same and get the same."""
    output = output_of(call.result or "")
    if call.kind == "read" and call.files and output:
        return hash((call.files, output))
    if call.kind in ("test", "run"):
        output = output[:-SUMMARY] + scrub_ids(output[-SUMMARY:])
    return hash((gist(call), output))


EDIT_READ = 4000  # characters of an edit: a bound on cost
BRANCHES = ("if", "elif", "else", "for", "while")
GUARDS = ("try", "except", "catch", "hasattr", "getattr", "isinstance", "instanceof", "typeof")
_KEYWORD = re.compile(rf"\W({'|'.join(BRANCHES + GUARDS)})\b")
_ANY_NUMBER = re.compile(r"0x[\da-f]+|\d+")
_FAILING = re.compile(r"(\d{1,6}) fail|[Ff]ailures[=:] ?(\d{1,6})")


class Progress:
    def __init__(self) -> None:
        self._n: Counter[str] = Counter()
        self._edited: set[str] = set()
        self._source_edits: Counter[str] = Counter()
        self._failure, self._failing_call = "", 0

    def observe(self, step: Step, length: int) -> dict[str, float]:
        n = self._n
        for call in step.calls:
            if call.edited or (call.kind == "edit" and not call.failed):
                self._edit(call)
            if (call.ran_tests or call.kind == "run") and call.result is not None and not call.waits:
                self._check(call, length)
        n["before"] += not n["edits"]
        return {
            "steps_before_edit": n["before"],
            "edits": n["edits"],
            "edit_dispersion": len(self._edited) / (n["edits"] or 1),
            "rewrites": max(0, n["most_edits"] - 3),
            "branches_written": n["branches"],
            "guards_written": n["guards"],
            "test_runs": n["tests"],
            "test_timing": n["test_steps"] / (n["tests"] or 1) / length,
            "tested": n["tested"],
            "check_failed": n["check_failed"],
            "futile_edits": max(0, n["futile"] - 1),
        }

    def _edit(self, call: Call) -> None:
        n = self._n
        n["edits"] += 1
        self._edited.update(call.edited)
        if not (names := [path.rpartition("/")[2] for path in call.edited if is_source_path(path)]):
            return
        self._source_edits.update(names)
        n["most_edits"] = max(n["most_edits"], *(self._source_edits[name] for name in names))
        n["tested"], n["changed"] = 0, 1
        keywords = _KEYWORD.findall(show(call)[:EDIT_READ])
        guards = sum(map(keywords.count, GUARDS))
        n["guards"] += guards
        n["branches"] += len(keywords) - guards

    def _check(self, call: Call, length: int) -> None:
        n = self._n
        n["check_failed"] = int(call.failed)
        if call.ran_tests:
            n["tests"] += 1
            n["test_steps"] += length
            n["tested"] = int(bool(self._source_edits))
        if call.failed:
            self._fail(call)
        elif self._failure and (call.ran_tests or gist(call) == self._failing_call):
            self._failure, n["futile"] = "", 0

    def _fail(self, call: Call) -> None:
        """A failure is the same whatever its numbers, unless fewer tests fail than ever before."""
        n, line = self._n, failure_line(output_of(call.result or ""))[:200]
        failure, count = _ANY_NUMBER.sub("", line), _FAILING.search(line)
        failing = int(count[1] or count[2]) if count else 0
        if failure == self._failure and failing >= n["fewest"]:
            n["futile"] += n["changed"]
        else:
            n["futile"], n["fewest"] = 0, failing
        self._failure, self._failing_call, n["changed"] = failure, gist(call), 0


class LateVerdicts:
    """A runner's summary in a file counts only while tests are awaited. Otherwise it may be an old log."""

    def __init__(self) -> None:
        self._awaited = False

    def resolve(self, step: Step) -> Step:
        """The same step, in which a call that reads the awaited verdict counts as the test run."""
        if not (self._awaited or any(call.awaits_verdict for call in step.calls)):
            return step
        return replace(step, calls=tuple(map(self._resolve, step.calls)))

    def _resolve(self, call: Call) -> Call:
        if call.awaits_verdict or call.ran_tests:
            self._awaited = call.awaits_verdict
        elif (
            self._awaited
            and _may_show_log(call)
            and (passed := logged_verdict(call.result or "")) is not None
        ):
            self._awaited = False
            return replace(call, ran_tests=True, failed=not passed, waits=False)
        return call


def _may_show_log(call: Call) -> bool:
    is_source = any(is_code_path(path) or path.endswith((".md", ".rst")) for path in call.files)
    return call.kind in ("read", "search", "other") and not is_source
