"""What the agent says: its words and word pairs, and three kinds of them that are counted."""

from itertools import pairwise, repeat

from guardrail.trajectory.step import Step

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
