"""What runs have spent, each by itself and together against a limit. Unlike features, this never rewinds."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeGuard

from guardrail.trajectory.messages import CHARACTERS_PER_TOKEN, dig, usage_of
from guardrail.trajectory.step import Usage

if TYPE_CHECKING:
    from genai_prices.types import PriceCalculation, Provider


_PRICING = threading.Lock()  # any thread may read a run's cost
US_ONLY_SURCHARGE = 0.1  # Anthropic's, on tokens; genai-prices does not list it
SPEND_SIGNALS = {
    "tokens": "tokens read and written so far, by the provider's count or else estimated",
    "context_tokens": "tokens in the next request",
    "elapsed": "seconds since watching began",
}
# The fields of a usage record in which a gateway such as OpenRouter, or xAI, states what it billed.
STATED_COST = ("cost", "cost_details", "is_byok", "cost_in_usd_ticks")
TICKS_PER_DOLLAR = 1e10
# Counts that the providers' extractors in genai-prices miss, and where LangChain, LiteLLM or a response has
# them. pydantic-ai uses the units' own names.
_FRAMEWORK_COUNTS = {
    "cache_write_1h_tokens": (
        "cache_creation.ephemeral_1h_input_tokens",
        "input_token_details.ephemeral_1h_input_tokens",
        "prompt_tokens_details.cache_creation_token_details.ephemeral_1h_input_tokens",
    ),
    "input_audio_tokens": ("input_token_details.audio",),
    "output_audio_tokens": ("output_token_details.audio",),
    "web_searches": ("server_tool_use.web_search_requests", "tool_usage.web_search.num_requests"),
    "storage_searches": (),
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
    step_costs: dict[int, float | None] = field(default_factory=dict)  # of those priced in this process

    def charge(self, usage: Usage | None, size: int, reply_size: int = 0, model: str | None = None) -> None:
        """Count one step. `size` is the characters of its request and its reply together."""
        self.steps += 1
        if usage:
            self.counted_tokens = usage.input + usage.output
            self.counted_size = size
        else:
            total = self.context_tokens(size)
            written = min(reply_size // CHARACTERS_PER_TOKEN, total)
            usage = Usage(total - written, written)
            self.estimated = True
        self._add(ModelCall(self.steps, model, usage))

    def charge_unread(self, model: str | None, usage: Usage | None, size: int) -> None:
        """Count a step whose messages could not be read. `size` is the characters of the last known ones."""
        self.unread_steps += 1
        if not usage:
            usage = Usage(self.context_tokens(size), 0)
            self.estimated = True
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
                step, model, usage = self.calls[self.priced_calls]
                dollars = self.step_costs[step] = price(model, usage)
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
    """The cost of one model call in dollars, or None if the model's price is unknown.

    Args:
        model: The model that was asked, perhaps after its provider, as in `openai:gpt-5` or `openai/gpt-5`.
        usage: What the call used.
        prices: Rates by model. They come first, then a cost that `usage` states, then genai-prices' list.
    """
    asked = model or ""
    provider, _, rest = asked.replace(":", "/", 1).partition("/")
    asked_provider = provider if rest else None
    total = 0.0
    for part in _billed_parts(usage):
        record = part.record or {}
        names = [name for name in (record.get("model"), asked) if name and isinstance(name, str)]
        own_names = names[:1] if record.get("other_model") else [*names, rest]
        if own := next((prices[name] for name in own_names if name in prices), None):
            total += own.of(part)
        elif (stated := _stated_cost(record)) is not None:
            return stated  # only the first part can have one, and it covers them all
        elif listed := next(filter(None, (_listed(name, asked_provider) for name in names)), None):
            total += _list_price(listed, part)
        else:
            return None
    return total


def context_window(model: str) -> int | None:
    """The most tokens that a request to `model` and its reply can have together, if that is listed."""
    listed = _listed(model, None)
    return listed.model.context_window if listed else None


def _billed_parts(usage: Usage) -> list[Usage]:
    """The call itself, and the calls that Anthropic made for it but leaves out of its counts.

    Those are compactions, an advisor's replies, and the output of a model that declined before a fallback.
    """
    record = usage.record or {}
    iterations = record.get("iterations") or ()
    fallback = next((entry["model"] for entry in iterations if entry["type"] == "fallback_message"), None)
    parts = [usage]
    if fallback:
        parts = [replace(usage, record={**record, "model": fallback})]
    shared = {key: record.get(key) for key in ("model", "service_tier", "speed", "inference_geo")}
    for entry in iterations:
        declined = fallback and entry.get("model") not in (fallback, None) and entry.get("output_tokens")
        if entry["type"] not in ("message", "fallback_message") or declined:
            part = usage_of({**shared, **entry, "other_model": bool(entry.get("model"))})
            if part:
                parts.append(part)
    return parts


def _stated_cost(record: Mapping[str, Any]) -> float | None:
    """The dollars that were billed for a call, if its usage `record` says."""
    if _is_amount(ticks := record.get("cost_in_usd_ticks")):
        return ticks / TICKS_PER_DOLLAR
    cost = record.get("cost")
    if isinstance(cost, dict):  # Perplexity's
        cost = cost.get("total_cost")
    if not _is_amount(cost):
        return None
    # With the user's own key for the provider, `cost` is only the gateway's fee. Otherwise it includes this.
    upstream = dig(record, "cost_details", "upstream_inference_cost")
    if _is_amount(upstream) and record.get("is_byok", upstream > cost):
        return cost + upstream
    if record.get("is_byok"):
        return None
    return cost


def _is_amount(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf


@lru_cache
def _listed(model: str, asked_provider: str | None) -> "PriceCalculation | None":
    """The entry of genai-prices for a model, if it has rates. To have none is not to be free."""
    import genai_prices  # slow to import, and many runs never ask for a cost

    provider, _, rest = model.replace(":", "/", 1).partition("/")
    ways = [(rest, provider), (model, asked_provider), (model, None), (model, "aws"), (rest, None)]
    for name, provider_id in ways:
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), name, provider_id=provider_id)
            if found.model_price.input_mtok is None:
                return None
            return found
    return None


def _list_price(listed: "PriceCalculation", usage: Usage) -> float:
    import genai_prices

    record = dict(usage.record or {})
    totals = {
        "input_tokens": max(usage.input, usage.cached + usage.cache_write),
        "output_tokens": usage.output,
        "cache_read_tokens": usage.cached,
        "cache_write_tokens": usage.cache_write,
    }
    counts = _detailed_counts(listed.provider, record, totals)
    tier = record.get("service_tier")
    for name in ("priority", "flex"):  # LangChain names the tier only in its counts
        if dig(record, "input_token_details", name) is not None:
            tier = name
    context = {"service_tier": tier, "speed": record.get("speed"), "processing": tier}
    price = partial(
        listed.model.calc_price,
        provider=listed.provider,
        price_context={key: value for key, value in context.items() if value},
    )
    try:
        billed = price(genai_prices.Usage(**counts))
    except ValueError:  # the details add up to more than the totals
        billed = price(genai_prices.Usage(**totals))
    dollars = float(billed.total_price)
    if record.get("inference_geo") == "us":
        dollars += US_ONLY_SURCHARGE * float(billed.input_price + billed.output_price)
    return dollars


def _detailed_counts(provider: "Provider", record: dict[str, Any], totals: dict[str, int]) -> dict[str, Any]:
    """All that `record` counts, in the units of genai-prices."""
    counts: dict[str, Any] = dict(totals)
    flavors = ("default", "chat") if "prompt_tokens" in record else ("default", "responses", "anthropic")
    for extractor in provider.extractors or ():
        if extractor.api_flavor in flavors:
            with suppress(ValueError):  # the record is of another API
                for unit, number in vars(extractor.extract({"usage": record})[1]).items():
                    counts[unit] = max(number, counts.get(unit, 0))
    for unit, paths in _FRAMEWORK_COUNTS.items():
        for path in (unit, *paths):
            counts[unit] = counts.get(unit) or dig(record, *path.split(".")) or 0
    # Chat Completions does not say how much of the audio was cached, so take the least that is possible.
    if counts["input_audio_tokens"]:
        overlap = counts["input_audio_tokens"] + counts["cache_read_tokens"] - counts["input_tokens"]
        counts["cache_audio_read_tokens"] = record.get("cache_audio_read_tokens") or max(overlap, 0)
        return counts
    return {unit: number for unit, number in counts.items() if number or unit in totals}  # each costs time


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


MAX_WAIT_SECONDS = 120  # for other model calls to end, so that a stalled one does not hold up the rest


class Spent(NamedTuple):
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0  # in dollars


Source = Callable[[], Spent]  # it is asked only when a limit needs it, since prices are slow to load
ExceededBy = Callable[[float, float, float, float], str | None]  # as `Limits.exceeded_by`


class SharedSpend:
    """What the runs and other model calls on one request have spent. Any thread may use it.

    The runs that draw on it apply their policy's `limits` to the total, and are held out together.

    Args:
        max_cost: A further limit in dollars on the total, whatever the policies say.
        within: A wider one that this is part of. Only its `max_cost` applies here.
    """

    def __init__(self, max_cost: float | None = None, within: "SharedSpend | None" = None):
        self.max_cost = max_cost
        self.within = within
        self.key = uuid.uuid4().hex
        self.started = time.time()
        self.held_out: bool | None = None  # the first run decides
        self.largest_call = Spent()
        self._sources: dict[str, Source] = {}
        self._reported: dict[str, Spent] = {}
        self._reserved: dict[str, Spent] = {}
        self._changed: threading.Condition = within._changed if within else threading.Condition()  # noqa: SLF001

    def join(self, name: str, source: Source) -> None:
        """Count what `source` gives from now on. It replaces an earlier source of that `name`."""
        with self._changed:
            self._sources[name] = source
        if self.within:
            self.within.join(name, source)

    def leave(self, name: str) -> None:
        with self._changed:
            self._sources.pop(name, None)
        if self.within:
            self.within.leave(name)

    def add(self, cost: float, tokens: int = 0) -> None:
        """Count a model call that is part of no run."""
        self.join(uuid.uuid4().hex, lambda: Spent(0, tokens, cost))

    def report(self, by_source: Mapping[str, Spent]) -> None:
        """Count what other processes have seen. For each source, the larger figure is the later one."""
        with self._changed:
            self._reported.update(by_source)

    def unreported(self) -> dict[str, Spent]:
        """The sources that have spent more than `report` was told."""
        with self._changed:
            now = {name: source() for name, source in self._sources.items()}
            return {name: spent for name, spent in now.items() if spent > self._reported.get(name, Spent())}

    @property
    def total(self) -> Spent:
        with self._changed:
            return _sum({**self._reported, **self.unreported()}.values())

    @property
    def limits_cost(self) -> bool:
        """Whether a `max_cost` applies, here or in a wider one."""
        return self.max_cost is not None or bool(self.within and self.within.limits_cost)

    @property
    def dollars_left(self) -> float:
        """Under the tightest `max_cost`. Infinite if there is none."""
        left = self.within.dollars_left if self.within else float("inf")
        if self.max_cost is None:
            return left
        return min(left, self.max_cost - self.total.cost)

    def limit_reached(self, exceeded_by: ExceededBy, more: Spent | None = None) -> str | None:
        """The limit that leaves no room for another step, once `more` is spent too."""
        more = more or Spent()
        if self.dollars_left - more.cost < 1e-9:
            return "cost limit"
        total = _sum([self.total, more])
        # There is room only if the least that a step can add still fits.
        return exceeded_by(total.cost + 1e-9, total.tokens + 1, total.steps + 1, time.time() - self.started)

    def reserve(self, name: str, estimate: Spent, exceeded_by: ExceededBy) -> None:
        """Announce a model call, until `release`. First wait for those under way, if they may reach a limit.

        Otherwise many calls that begin at once would each find the same room.
        """

        def outcome_is_known() -> bool:
            if self.limit_reached(exceeded_by):
                return True
            return self._has_room() and not self.limit_reached(exceeded_by, _sum(self._reserved.values()))

        with self._changed:
            self._changed.wait_for(outcome_is_known, MAX_WAIT_SECONDS)
            self._set_reserved(name, estimate)

    def release(self, name: str) -> None:
        with self._changed:
            self._set_reserved(name, None)
            self._changed.notify_all()

    def _has_room(self) -> bool:
        if self.within and not self.within._has_room():  # noqa: SLF001 (the same class)
            return False
        return self.max_cost is None or self.total.cost + _sum(self._reserved.values()).cost < self.max_cost

    def _set_reserved(self, name: str, estimate: Spent | None) -> None:
        if estimate is None:
            self._reserved.pop(name, None)
        else:
            self._reserved[name] = estimate
        if self.within:
            self.within._set_reserved(name, estimate)  # noqa: SLF001 (the same class)


def _sum(amounts: Iterable[Spent]) -> Spent:
    total = Spent()
    for spent in amounts:
        total = Spent(total.steps + spent.steps, total.tokens + spent.tokens, total.cost + spent.cost)
    return total
