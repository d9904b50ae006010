"""What can be counted in a run so far. Each step updates the counts in constant time."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from guardrail.trajectory.acts import call_key, output_of, show
from guardrail.trajectory.acts.act import failure_line, logged_verdict
from guardrail.trajectory.acts.paths import is_code_path, is_source_path
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Call, Step
from guardrail.util.text import count, quote

FEATURES = {
    "length": "steps on the surviving transcript",
    "handed_in": "1 if the step's own content hands in the work",
    "hedging": 'hedges ("maybe", "might", "another approach") per step',
    "recent_hedging": "hedges per step, over about the last four steps",
    "hypotheses": 'guesses at the cause ("I think", "the issue is") per step',
    "confidence": 'assurances ("confirmed", "as expected") per step',
    "searches": "calls that searched",
    "search_share": "share of calls that searched, damped at first",
    "long_outputs": "results of 2,400 characters or more",
    "reread_rate": "share of reads that showed nothing new",
    "errors": "calls that failed",
    "error_rate": "share of calls that failed",
    "errors_in_a_row": "failed calls in a row, beyond the second",
    "repeated_calls": "calls made before with the same result",
    "repeat_rate": "share of calls made before with the same result",
    "repeats_in_a_row": "repeated calls in a row, beyond the second",
    "arc": "how well calls keep the order explore, modify, verify; 0 to 1",
    "steps_before_edit": "steps spent before the first edit",
    "edits": "calls that edited files",
    "edit_dispersion": "files edited per edit",
    "rewrites": "edits to the most edited source file, beyond the third",
    "branches_written": "`if`, `else` and loops in edits to source",
    "guards_written": "`try`, `except`, `hasattr` and their like in edits to source",
    "test_runs": "calls that ran tests",
    "test_timing": "mean position of test runs, from 0 (the start) to 1 (now)",
    "tested": "1 if tests have run since the latest edit to source",
    "check_failed": "1 if the latest test or program that ran failed",
    "futile_edits": "times in a row that the same failure outlived an edit, beyond the first",
}
CLASSIC = ("hedging", "hypotheses", "test_timing", "arc", "edit_dispersion", "reread_rate")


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
_PHRASES = HEDGES | HYPOTHESES | ASSURANCES
BRANCHES = ("if", "elif", "else", "for", "while")
GUARDS = ("try", "except", "catch", "hasattr", "getattr", "isinstance", "instanceof", "typeof")
PHASES = {"read": 0, "search": 0, "edit": 1, "test": 2}

THOUGHT_ENDS = 1000  # characters read at each end of a thought, which bounds the cost
EDIT_READ = 4000  # characters read of an edit
FADE = 0.75  # the weight of earlier steps in the moving average of hedges
LONG_OUTPUT = 2400  # just short of where a result is clipped
DAMPING = 3  # added to the number of calls, so that one search at the start is not a share of 100%
TIMING_AT_END = 120  # a program prints its timing within so many characters of its output's end

# A pattern that opens with letters is the quicker, so each word looks back for what comes before it.
_KEYWORD = re.compile("|".join(rf"{word}(?<=\W{word})\b" for word in BRANCHES + GUARDS))
_NUMBER = re.compile(r"0x[\da-f]+|\d+")
_FAILING = re.compile(r"(\d{1,6}) fail|[Ff]ailures[=:] ?(\d{1,6})")


@dataclass(slots=True)
class Counts:
    """What a run has done so far. Calls that only wait for a job are counted apart, as `polls`."""

    steps: int = 0
    hedges: int = 0
    hedging_steps: int = 0
    recent_hedges: float = 0.0
    hypotheses: int = 0
    assurances: int = 0
    calls: int = 0
    polls: int = 0
    searches: int = 0
    long_outputs: int = 0
    reads: int = 0
    rereads: int = 0
    errors: int = 0
    errors_in_a_row: int = 0
    repeats: int = 0
    repeats_in_a_row: int = 0
    phase_pairs: int = 0  # pairs of calls from two different PHASES
    pairs_in_order: int = 0
    steps_before_edit: int = 0
    edits: int = 0
    most_edited: str = ""  # the source file with the most edits
    most_edits: int = 0
    branches: int = 0
    guards: int = 0
    test_runs: int = 0
    test_step_sum: int = 0
    tested: int = 0
    check_failed: int = 0
    futile_edits: int = 0


snapshot = attrgetter(*(field.name for field in fields(Counts)))  # much quicker than a copy


class Features:
    """The features of one run."""

    def __init__(self) -> None:
        self.counts = Counts()
        self.new_terms = frozenset[str]()  # the words and pairs that the latest step was the first to use
        self._terms: set[str] = set()
        self._verdicts = LateVerdicts()
        self._seen_calls: set[int] = set()
        self._first_runs: dict[int, Call | None] = {}  # of each command; None once it is in `_seen_calls`
        self._calls_by_phase = [0, 0, 0]
        self._edited: set[str] = set()
        self._source_edits: Counter[str] = Counter()
        self._failure = ""  # the line that tells of the present failure, without its numbers
        self._failing_call = 0
        self._fewest_failing = 0
        self._edited_since_failure = False

    def observe(self, step: Step) -> dict[str, float]:
        """The features after one more step."""
        counts = self.counts
        counts.steps += 1
        step = self._verdicts.resolve(step)
        self._count_words(step)
        for call in step.calls:
            if call.edited or (call.kind == "edit" and not call.failed):
                self._count_edit(call)
            if call.waits:  # polling a job repeats itself, and is no trouble
                counts.polls += 1
                continue
            self._count_call(call)
            if (call.ran_tests or call.kind == "run") and call.result is not None:
                self._count_check(call)
        if not counts.edits:
            counts.steps_before_edit += 1
        calls = counts.calls or 1
        return {
            "length": counts.steps,
            "handed_in": float(step.final),
            "hedging": counts.hedges / counts.steps,
            "recent_hedging": counts.recent_hedges,
            "hypotheses": counts.hypotheses / counts.steps,
            "confidence": counts.assurances / counts.steps,
            "searches": counts.searches,
            "search_share": counts.searches / (counts.calls + DAMPING),
            "long_outputs": counts.long_outputs,
            "reread_rate": counts.rereads / (counts.reads or 1),
            "errors": counts.errors,
            "error_rate": counts.errors / calls,
            "errors_in_a_row": counts.errors_in_a_row - 2 if counts.errors_in_a_row > 2 else 0,
            "repeated_calls": counts.repeats,
            "repeat_rate": counts.repeats / calls,
            "repeats_in_a_row": counts.repeats_in_a_row - 2 if counts.repeats_in_a_row > 2 else 0,
            "arc": counts.pairs_in_order / (counts.phase_pairs or 1),
            "steps_before_edit": counts.steps_before_edit,
            "edits": counts.edits,
            "edit_dispersion": len(self._edited) / (counts.edits or 1),
            "rewrites": counts.most_edits - 3 if counts.most_edits > 3 else 0,
            "branches_written": counts.branches,
            "guards_written": counts.guards,
            "test_runs": counts.test_runs,
            "test_timing": counts.test_step_sum / (counts.test_runs or 1) / counts.steps,
            "tested": counts.tested,
            "check_failed": counts.check_failed,
            "futile_edits": counts.futile_edits - 1 if counts.futile_edits > 1 else 0,
        }

    def _count_words(self, step: Step) -> None:
        counts = self.counts
        said = terms(step.thought)
        self.new_terms = said - self._terms
        self._terms |= self.new_terms
        counts.recent_hedges *= FADE
        if phrases := said & _PHRASES:
            hedges = len(phrases & HEDGES)
            counts.hedges += hedges
            counts.hedging_steps += hedges > 0
            counts.recent_hedges += (1 - FADE) * hedges
            counts.hypotheses += len(phrases & HYPOTHESES)
            counts.assurances += len(phrases & ASSURANCES)

    def _count_call(self, call: Call) -> None:
        counts = self.counts
        repeated = self._is_repeat(call)
        counts.calls += 1
        counts.searches += call.kind == "search"
        counts.long_outputs += len(call.result or "") >= LONG_OUTPUT
        counts.reads += call.kind == "read"
        counts.rereads += call.kind == "read" and repeated
        counts.errors += call.failed
        counts.errors_in_a_row = counts.errors_in_a_row + 1 if call.failed else 0
        counts.repeats += repeated
        counts.repeats_in_a_row = counts.repeats_in_a_row + 1 if repeated else 0
        phase = PHASES.get(call.kind)
        if phase is not None:
            counts.pairs_in_order += sum(self._calls_by_phase[:phase])
            counts.phase_pairs += sum(self._calls_by_phase) - self._calls_by_phase[phase]
            self._calls_by_phase[phase] += 1

    def _is_repeat(self, call: Call) -> bool:
        if call.kind in ("test", "run"):  # scrubbing is slow, so it waits until the command comes again
            asked = call_key(call)
            if asked not in self._first_runs:
                self._first_runs[asked] = call
                return False
            if first := self._first_runs[asked]:
                if first.result == call.result:
                    return True
                self._seen_calls.add(_call_and_result(first))
                self._first_runs[asked] = None
        key = _call_and_result(call)
        repeated = key in self._seen_calls
        self._seen_calls.add(key)
        return repeated

    def _count_edit(self, call: Call) -> None:
        counts = self.counts
        counts.edits += 1
        self._edited.update(call.edited)
        names = [path.rpartition("/")[2] for path in call.edited if is_source_path(path)]
        if not names:
            return
        for name in names:
            self._source_edits[name] += 1
            if self._source_edits[name] > counts.most_edits:
                counts.most_edited = name
                counts.most_edits = self._source_edits[name]
        counts.tested = 0
        self._edited_since_failure = True
        keywords = _KEYWORD.findall(show(call)[:EDIT_READ])
        guards = sum(map(keywords.count, GUARDS))
        counts.guards += guards
        counts.branches += len(keywords) - guards

    def _count_check(self, call: Call) -> None:
        """Count a test run, or a run of any other program."""
        counts = self.counts
        counts.check_failed = int(call.failed)
        if call.ran_tests:
            counts.test_runs += 1
            counts.test_step_sum += counts.steps
            counts.tested = int(bool(self._source_edits))
        if not call.failed:
            if self._failure and (call.ran_tests or call_key(call) == self._failing_call):
                self._failure = ""
                counts.futile_edits = 0
            return
        # A failure is the same whatever its numbers, unless fewer tests fail than ever before.
        line = failure_line(output_of(call.result or ""))[:200]
        failure = _NUMBER.sub("", line)
        stated = _FAILING.search(line)
        failing = int(stated[1] or stated[2]) if stated else 0
        if failure == self._failure and failing >= self._fewest_failing:
            counts.futile_edits += self._edited_since_failure
        else:
            counts.futile_edits = 0
            self._fewest_failing = failing
        self._failure = failure
        self._failing_call = call_key(call)
        self._edited_since_failure = False


def facts(counted: Sequence[Any]) -> dict[tuple[str, ...], str]:
    """What happened in a run, in words, by the features that each fact raises or lowers.

    `counted` is a `snapshot` of `Counts`. A feature that would tell a person nothing has no fact.
    """
    counts = Counts(*counted)
    steps = count(counts.steps, "step")
    calls = count(counts.calls, "call")
    if counts.polls:
        calls += ", apart from waits,"
    found: dict[tuple[str, ...], str] = {}
    if counts.steps > 1:
        found["length",] = f"{steps} so far"
    if counts.hedging_steps:
        found["hedging", "recent_hedging"] = f"{counts.hedging_steps} of {steps} used words of doubt"
    if counts.searches:
        found["searches", "search_share"] = f"{counts.searches} of {calls} searched"
    if counts.long_outputs:
        found["long_outputs",] = f"{counts.long_outputs} of {calls} gave {LONG_OUTPUT:,} characters or more"
    if counts.errors:
        found["errors", "error_rate", "errors_in_a_row"] = f"{counts.errors} of {calls} failed"
    if counts.repeats:
        fact = f"{counts.repeats} of {calls} repeated an earlier one, with the same result"
        found["repeated_calls", "repeat_rate", "repeats_in_a_row", "reread_rate"] = fact
    if counts.most_edits > 3:
        found["rewrites",] = f"{quote(counts.most_edited)} was edited {counts.most_edits} times"
    if counts.most_edits and not counts.tested:
        found["tested",] = "no test has run since the last edit"
    if counts.check_failed:
        found["check_failed",] = "the last test or program that ran failed"
    if counts.futile_edits > 1:
        found["futile_edits",] = f"the same failure came back after an edit {counts.futile_edits} times"
    return found


@lru_cache(maxsize=256)  # runs of one task say many of the same things
def terms(thought: str) -> frozenset[str]:
    """The plain words of a thought, and their pairs. Paths, numbers and code are neither."""
    if len(thought) > 2 * THOUGHT_ENDS:
        thought = f"{thought[:THOUGHT_ENDS]} - {thought[-THOUGHT_ENDS:]}"
    pieces = thought.lower().replace("'", "").replace("’", "").split()
    found = []
    before = ""
    for word in pieces:
        if not word.isalpha():
            word = word.strip('.,:;!?()*"')
            if not word.isalpha():
                before = ""
                continue
        found.append(word)
        if before:
            found.append(f"{before} {word}")
        before = word
    return frozenset(found)


def _call_and_result(call: Call) -> int:
    """Equal for calls that ask the same and get the same."""
    output = output_of(call.result or "")
    if call.kind == "read" and call.files and output:
        return hash((call.files, output))
    if call.kind in ("test", "run"):
        output = output[:-TIMING_AT_END] + scrub_ids(output[-TIMING_AT_END:])
    return hash((call_key(call), output))


class LateVerdicts:
    """Follows tests that run in the background, or into a file, and whose result a later call reads.

    A runner's summary in a file counts only while tests are awaited. Otherwise it may be an old log.
    """

    def __init__(self) -> None:
        self._awaited = False

    def resolve(self, step: Step) -> Step:
        """The same step, in which a call that reads the awaited verdict counts as the test run."""
        for at, call in enumerate(step.calls):
            if call.awaits_verdict or call.ran_tests:
                self._awaited = call.awaits_verdict
            elif self._awaited and call.kind in ("read", "search", "other"):
                is_source = any(is_code_path(path) or path.endswith((".md", ".rst")) for path in call.files)
                if not is_source and (passed := logged_verdict(call.result or "")) is not None:
                    self._awaited = False
                    run = replace(call, ran_tests=True, failed=not passed, waits=False)
                    step = replace(step, calls=(*step.calls[:at], run, *step.calls[at + 1 :]))
        return step
