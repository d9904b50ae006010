"""The symptom `wasted_orientation`: reading again what is already known."""

from collections import deque

from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.files import MOST_LINES, SeenFiles
from guardrail.trajectory.acts import gist, output_of, show
from guardrail.trajectory.step import Call, Step

WINDOW, REREADS = 10, 3  # so many steps with only stale reads among the latest so many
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
        look = hash((gist(call), output))
        stale = look in self._looks
        self._looks[look] = None
        if len(self._looks) > MOST_LOOKS:
            del self._looks[next(iter(self._looks))]
        if call.kind == "read" and len(call.files) == 1:
            seen, lines = self._files.get(call.files[0]).lines, set(map(hash, output.splitlines()))
            stale = stale or (bool(lines) and lines <= seen)
            if len(seen) < MOST_LINES:
                seen |= lines
        return stale
