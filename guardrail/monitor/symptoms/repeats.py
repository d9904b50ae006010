"""The symptoms `loop`, `error_streak` and `wasted_orientation`: steps that make no progress."""

from collections import deque

from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.files import MOST_LINES, SeenFiles
from guardrail.trajectory.acts import call_key, output_of, show
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Call, Step, clip

LONGEST_CYCLE = 5
ROUNDS = 3
ROUNDS_WHEN_WAITING = 30
STREAK = 4


class _Turn:
    """What a step did and what it got."""

    def __init__(self, step: Step, prompt: str):
        self.did = hash((prompt, *(map(call_key, step.calls) if step.calls else clip(step.text).split())))
        self.got = [call.result for call in step.calls]
        self.waits = any(call.waits for call in step.calls)

    def repeats(self, other: "_Turn") -> bool:
        return self.did == other.did and all(map(_alike, self.got, other.got))


def _alike(one: str | None, other: str | None) -> bool:
    """Whether two results differ only in what changes with every call."""
    if one == other or not (one and other) or one.count("\n") != other.count("\n"):
        return one == other
    differing = [pair for pair in zip(one.split("\n"), other.split("\n"), strict=True) if pair[0] != pair[1]]
    for lines in (differing[:1], differing):  # scrubbing is slow, and the first line mostly settles it
        ours, theirs = (scrub_ids("\n".join(side)) for side in zip(*lines, strict=True))
        if ours != theirs:
            return False
    return True


class Loop:
    def __init__(self) -> None:
        self._recent: deque[_Turn] = deque(maxlen=LONGEST_CYCLE)  # the latest first
        self._matched = [0] * LONGEST_CYCLE  # for each length, steps in a row that repeat that far back

    def observe(self, step: Step, number: int) -> Symptom | None:
        turn = _Turn(step, step.prompt if number > 1 else "")
        for index, earlier in enumerate(self._recent):
            self._matched[index] = self._matched[index] + 1 if turn.repeats(earlier) else 0
        self._recent.appendleft(turn)
        waiting = False
        for length, (matched, member) in enumerate(zip(self._matched, self._recent, strict=False), 1):
            waiting = waiting or member.waits
            rounds = matched // length + 1
            if rounds >= (ROUNDS_WHEN_WAITING if waiting else ROUNDS):
                what = show(step.calls[-1]) if step.calls else clip(step.text)
                return Symptom(number - matched - length + 1, {"last_call": what, "repeats": rounds})
        return None


class ErrorStreak:
    def __init__(self) -> None:
        self._since = self._streak = 0

    def observe(self, step: Step, number: int) -> Symptom | None:
        calls = [call for call in step.calls if not call.waits and call.result is not None]
        if not calls:
            return None
        self._streak = self._streak + 1 if all(call.failed for call in calls) else 0
        if self._streak == 1:
            self._since = number
        if self._streak < STREAK:
            return None
        return Symptom(self._since, {"streak": self._streak, "last_call": show(calls[-1])})


# so many steps with only stale reads among the latest so many
WINDOW = 10
REREADS = 3
MOST_LOOKS = 500


class WastedOrientation:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._looks: dict[int, None] = {}  # calls with their output, since the latest edit
        self._stale: deque[int] = deque(maxlen=WINDOW)

    def observe(self, step: Step, number: int) -> Symptom | None:
        if any(call.kind == "edit" or call.edited for call in step.calls):
            self._looks.clear()
            self._stale.clear()
        elif any(call.waits for call in step.calls):  # looking again after a wait is polling
            self._stale.clear()
        looks = [
            c for c in step.calls if c.kind in ("read", "search") and c.result and not (c.failed or c.waits)
        ]
        stale = [call for call in looks if self._is_stale(call)]
        if not stale or len(stale) < len(looks):
            return None
        self._stale.append(number)
        recent = [earlier for earlier in self._stale if earlier > number - WINDOW]
        if len(recent) < REREADS:
            return None
        return Symptom(recent[0], {"rereads": len(recent), "last_call": show(stale[-1])})

    def _is_stale(self, call: Call) -> bool:
        output = output_of(call.result or "")
        look = hash((call_key(call), output))
        stale = look in self._looks
        self._looks[look] = None
        if len(self._looks) > MOST_LOOKS:
            del self._looks[next(iter(self._looks))]
        if call.kind == "read" and len(call.files) == 1:
            seen = self._files.get(call.files[0]).lines
            lines = set(map(hash, output.splitlines()))
            stale = stale or (bool(lines) and lines <= seen)
            if len(seen) < MOST_LINES:
                seen |= lines
        return stale
