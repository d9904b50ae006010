"""The symptoms `loop` and `error_streak`: steps that repeat, and steps that keep failing."""

from collections import deque

from guardrail.monitor.reading import Symptom
from guardrail.trajectory.acts import gist, show
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Step, clip

LONGEST_CYCLE, ROUNDS, ROUNDS_WHEN_WAITING = 5, 3, 30
STREAK = 4


class _Turn:
    """What a step did and what it got."""

    def __init__(self, step: Step, prompt: str):
        self.did = hash((prompt, *(map(gist, step.calls) if step.calls else clip(step.text).split())))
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
