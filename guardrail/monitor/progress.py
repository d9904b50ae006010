"""What the agent has changed, and what came of trying it."""

import re
from collections import Counter

from guardrail.trajectory.acts import gist, output_of, show
from guardrail.trajectory.acts.paths import is_source_path
from guardrail.trajectory.acts.results import failure_line
from guardrail.trajectory.step import Call, Step

EDIT_READ = 4000  # characters of an edit: a bound on cost
BRANCHES = ("if", "elif", "else", "for", "while")
GUARDS = ("try", "except", "catch", "hasattr", "getattr", "isinstance", "instanceof", "typeof")
_KEYWORD = re.compile(rf"\W({'|'.join(BRANCHES + GUARDS)})\b")
_NUMBER = re.compile(r"0x[\da-f]+|\d+")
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
        failure, count = _NUMBER.sub("", line), _FAILING.search(line)
        failing = int(count[1] or count[2]) if count else 0
        if failure == self._failure and failing >= n["fewest"]:
            n["futile"] += n["changed"]
        else:
            n["futile"], n["fewest"] = 0, failing
        self._failure, self._failing_call, n["changed"] = failure, gist(call), 0
