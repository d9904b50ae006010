"""What the agent's calls are spent on: searching, reading, failing and repeating."""

from collections import Counter

from guardrail.trajectory.acts import gist, output_of
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Call, Step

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
