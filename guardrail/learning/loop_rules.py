"""The loop rules of OpenHands and of Gemini CLI, as baselines. Each gives the step where it first fires.

OpenHands, within 20 events: one action and result 4 times, one action failing 3 times, 3 equal replies,
or A B A B A B. Gemini CLI: a cycle of 1 to 5 calls, 5 times over, whatever the results.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

from guardrail.trajectory.step import Call, Step

WINDOW = 20  # OpenHands' events: an action and its observation are two


class _Exchange(NamedTuple):
    action: int
    observation: int | None  # None for a reply with no action
    error: bool = False


def openhands(steps: Sequence[Step]) -> int | None:
    pairs: list[_Exchange] = []
    for number, step in enumerate(steps, 1):
        if step.prompt:
            pairs = []  # it looks back no further than a person's last message
        new = [_Exchange(hash((step.thought, _asked(c))), hash(c.result), c.failed) for c in step.calls]
        for pair in new or [_Exchange(hash(step.thought), None)]:
            pairs = [*pairs[1 - WINDOW // 2 :], pair]
            acted = [each for each in pairs if each.observation is not None]
            errs = _cycles([each.action for each in acted], 1, 3) and all(each.error for each in acted[-3:])
            talks = pair.observation is None and _cycles(pairs, 1, 3)
            if errs or talks or _cycles(acted, 1, 4) or _cycles(acted, 2, 3):
                return number
    return None


def gemini_cli(steps: Sequence[Step]) -> int | None:
    calls: list[int] = []
    for number, step in enumerate(steps, 1):
        for call in step.calls:
            calls.append(_asked(call))
            if any(_cycles(calls, length, 5) for length in range(1, 6)):
                return number
    return None


LOOP_RULES = {"OpenHands loop rule": openhands, "Gemini CLI loop rule": gemini_cli}


def _cycles(items: Sequence[object], length: int, times: int) -> bool:
    return len(items) >= length * times and list(items[-length * times :]) == list(items[-length:]) * times


def _asked(call: Call) -> int:
    return hash((call.name, json.dumps(call.arguments, default=str)))
