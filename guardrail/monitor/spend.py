"""What a run has cost. Unlike features, this never rewinds."""

import time
from dataclasses import dataclass, field

from guardrail.trajectory.content import CHARACTERS_PER_TOKEN as CHARACTERS_PER_TOKEN
from guardrail.trajectory.step import Usage

SPEND_SIGNALS = {
    "tokens": "tokens read and written so far, by the provider's count or else estimated",
    "context_tokens": "tokens in the next request",
    "elapsed": "seconds since watching began",
}


@dataclass(slots=True)
class Spend:
    steps: int = 0
    tokens: int = 0
    guard_tokens: int = 0  # those of them that the guard's own model calls took
    started: float = field(default_factory=time.time)
    counted_tokens: int = 0  # the provider's latest count of the context
    counted_size: int = 0  # and the characters that the context had then

    def charge(self, usage: Usage | None, size: int) -> None:
        """Pay for one model call. `size` is the characters of its request and its reply."""
        self.steps += 1
        if usage:
            self.counted_tokens, self.counted_size = usage.input + usage.output, size
        self.tokens += self.context_tokens(size)

    def context_tokens(self, size: int) -> int:
        if size < self.counted_size:
            return self.counted_tokens * size // self.counted_size
        return self.counted_tokens + (size - self.counted_size) // CHARACTERS_PER_TOKEN

    def signals(self, size: int) -> dict[str, float]:
        return {
            "step": self.steps,
            "tokens": self.tokens,
            "context_tokens": self.context_tokens(size),
            "elapsed": time.time() - self.started,
        }
