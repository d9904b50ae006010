"""What a run has spent, in tokens and dollars. Unlike features, this never rewinds."""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from guardrail.trajectory.content import CHARACTERS_PER_TOKEN
from guardrail.trajectory.step import Usage

_PRICING = threading.Lock()  # any thread may read a run's cost
SPEND_SIGNALS = {
    "tokens": "tokens read and written so far, by the provider's count or else estimated",
    "context_tokens": "tokens in the next request",
    "elapsed": "seconds since watching began",
}


class Price(Protocol):
    """A policy's own rates for one model."""

    def of(self, usage: Usage) -> float: ...


class ModelCall(NamedTuple):
    step: int  # 0 for one of the guard's own, or for a step that could not be read
    model: str | None
    usage: Usage


@dataclass(slots=True)
class Spend:
    steps: int = 0
    unread_steps: int = 0  # they count towards limits, but have no number and are in no journal
    tokens: int = 0
    guard_tokens: int = 0  # those of them that the guard's own model calls took
    started: float = field(default_factory=time.time)
    counted_tokens: int = 0  # the provider's latest count of the context
    counted_size: int = 0  # and the characters that the context had then
    estimated: bool = False  # some step came without the provider's usage
    calls: list[ModelCall] = field(default_factory=list)
    priced_calls: int = 0  # calls are priced only when someone asks, since the price list is slow to load
    priced_cost: float | None = 0.0
    # What other runs on the same task spent, such as subagents. It counts only towards the limits.
    shared_tokens: int = 0
    shared_cost: float = 0.0

    def charge(self, usage: Usage | None, size: int, reply_size: int = 0, model: str | None = None) -> None:
        """Count one step. `size` is the characters of its request and its reply together."""
        self.steps += 1
        if usage:
            self.counted_tokens, self.counted_size = usage.input + usage.output, size
        else:
            total = self.context_tokens(size)
            written = min(reply_size // CHARACTERS_PER_TOKEN, total)
            usage, self.estimated = Usage(total - written, written), True
        self._add(ModelCall(self.steps, model, usage))

    def charge_unread(self, model: str | None, usage: Usage | None, size: int) -> None:
        """Count a step whose messages could not be read. `size` is the characters of the last known ones."""
        self.unread_steps += 1
        if not usage:
            usage, self.estimated = Usage(self.context_tokens(size), 0), True
        self._add(ModelCall(0, model, usage))

    def charge_guard(self, model: str, usage: Usage) -> None:
        self.guard_tokens += usage.input + usage.output
        self._add(ModelCall(0, model, usage))

    def _add(self, call: ModelCall) -> None:
        self.tokens += call.usage.input + call.usage.output
        self.calls.append(call)

    def cost(self, price: Callable[[str | None, Usage], float | None]) -> float | None:
        """Dollars so far, or None if any call's price is unknown."""
        with _PRICING:
            while self.priced_cost is not None and self.priced_calls < len(self.calls):
                _, model, usage = self.calls[self.priced_calls]
                dollars = price(model, usage)
                self.priced_cost = None if dollars is None else round(self.priced_cost + dollars, 12)
                self.priced_calls += 1
            return self.priced_cost

    def context_tokens(self, size: int) -> int:
        if size < self.counted_size:
            return self.counted_tokens * size // self.counted_size
        return self.counted_tokens + (size - self.counted_size) // CHARACTERS_PER_TOKEN

    @property
    def elapsed(self) -> float:
        return time.time() - self.started

    def signals(self, size: int) -> dict[str, float]:
        return {
            "step": self.steps,
            "tokens": self.tokens,
            "context_tokens": self.context_tokens(size),
            "elapsed": self.elapsed,
        }


def price_of(model: str | None, usage: Usage, prices: Mapping[str, Price]) -> float | None:
    """The cost in dollars, or None if the model's price is unknown.

    Args:
        model: The model's name, perhaps after its provider's, as in `openai:gpt-5` or `openai/gpt-5`.
        usage: The call's tokens.
        prices: Rates that replace the list's, by model.
    """
    if not model:
        return None
    provider, _, rest = model.replace(":", "/", 1).partition("/")
    if price := prices.get(model) or prices.get(rest):
        return price.of(usage)

    import genai_prices  # slow to import, and many runs never ask for a cost

    tokens = genai_prices.Usage(
        input_tokens=max(usage.input, usage.cached + usage.cache_write),
        output_tokens=usage.output,
        cache_read_tokens=usage.cached,
        cache_write_tokens=usage.cache_write,
    )
    for name, provider_id in ((rest, provider), (model, None), (model, "aws"), (rest, None)):
        try:
            found = genai_prices.calc_price(tokens, name, provider_id=provider_id)
        except LookupError:
            continue
        # Some entries have no rates at all, which is not the same as free.
        return float(found.total_price) if found.model_price.input_mtok is not None else None
    return None


def total_price(
    model: str | None, usages: Iterable[Usage | None], prices: Mapping[str, Price]
) -> float | None:
    """The cost of several calls of `model`, or None if its price or any of the `usages` is unknown."""
    total = 0.0
    for usage in usages:
        if usage is None or (dollars := price_of(model, usage, prices)) is None:
            return None
        total += dollars
    return total
