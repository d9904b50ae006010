"""What a model call costs: by the policy's `prices`, or else by the offline list of genai-prices."""

from collections.abc import Iterable, Mapping

from guardrail.errors import InputError
from guardrail.rules.policy import Policy, Price
from guardrail.trajectory.step import Usage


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


def require_price(policy: Policy, model: str | None) -> None:
    """Refuse a limit on cost that could not be kept, because this model has no price."""
    if policy.limits.cost is None or price_of(model, Usage(1, 1), policy.prices) is not None:
        return
    if not model:
        raise InputError(
            "`limits: {cost: ...}` needs to know the model: pass model=, or set `model` in the policy"
        )
    example = f"prices: {{{model}: {{input: 1.25, output: 10}}}}"
    raise InputError(f"`limits: {{cost: ...}}` needs a price for {model!r}; add one, as in `{example}`")
