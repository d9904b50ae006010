"""A call costs what genai-prices says, for every field and tier that the providers report."""

import genai_prices
import pytest

from guardrail.monitor.spend import price_of
from guardrail.rules.policy import Price
from guardrail.trajectory.messages import usage_of

CLAUDE = {"input_tokens": 9000, "output_tokens": 700}
CHAT = {"prompt_tokens": 9000, "completion_tokens": 700}
ONE_HOUR = {"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 4000}


def cost(model, response, prices=None):
    return price_of(model, usage_of(response), prices or {})


def listed(model, context=None, **counts):
    usage = genai_prices.Usage(**{**CLAUDE, **counts})
    return float(genai_prices.calc_price(usage, model, price_context=context).total_price)


@pytest.mark.parametrize(
    ("provider", "flavor", "model", "usage"),
    [
        ("anthropic", "default", "claude-sonnet-4-6", {**CLAUDE, "cache_read_input_tokens": 50_000}),
        (
            "anthropic",
            "default",
            "claude-sonnet-4-6",
            {**CLAUDE, "cache_creation_input_tokens": 5000, "cache_creation": ONE_HOUR},
        ),
        (
            "anthropic",
            "default",
            "claude-haiku-4-5",
            {**CLAUDE, "server_tool_use": {"web_search_requests": 8}},
        ),
        ("anthropic", "default", "claude-sonnet-4-5", {**CLAUDE, "input_tokens": 400_000}),
        ("openai", "chat", "gpt-5", {**CHAT, "prompt_tokens_details": {"cached_tokens": 8000}}),
        (
            "openai",
            "chat",
            "gpt-audio",
            {
                **CHAT,
                "prompt_tokens_details": {"audio_tokens": 8000},
                "completion_tokens_details": {"audio_tokens": 600},
            },
        ),
        ("openai", "responses", "gpt-5", {**CLAUDE, "input_tokens_details": {"cached_tokens": 8000}}),
        ("x-ai", "chat", "grok-4", {**CHAT, "completion_tokens_details": {"reasoning_tokens": 20_000}}),
    ],
)
def test_a_providers_record_is_priced_whole(provider, flavor, model, usage):
    response = {"model": model, "usage": usage}
    extracted = genai_prices.extract_usage(response, provider_id=provider, api_flavor=flavor)
    assert cost(model, response) == pytest.approx(float(extracted.calc_price().total_price))


@pytest.mark.parametrize(
    ("model", "response", "context"),
    [
        ("claude-opus-5", {**CLAUDE, "speed": "fast"}, {"speed": "fast"}),
        ("claude-opus-5", {**CLAUDE, "service_tier": "batch"}, {"processing": "batch"}),
        ("gpt-5.4", {"usage": CHAT, "service_tier": "priority"}, {"service_tier": "priority"}),
        ("gpt-5.4", {"usage": CLAUDE, "service_tier": "flex"}, {"service_tier": "flex"}),
        ("gpt-5.4", {**CLAUDE, "input_token_details": {"priority": 9000}}, {"service_tier": "priority"}),
    ],
)
def test_the_tier_sets_the_rate(model, response, context):
    assert cost(model, response) == pytest.approx(listed(model, context))
    assert cost(model, response) != pytest.approx(listed(model))


@pytest.mark.parametrize(
    "usage",
    [
        {**CLAUDE, "input_token_details": {"cache_creation": 0, **ONE_HOUR}},
        {**CLAUDE, "cache_write_tokens": 5000, "cache_write_1h_tokens": 4000},
        {
            **CHAT,
            "cache_creation_input_tokens": 5000,
            "prompt_tokens_details": {"cache_creation_token_details": ONE_HOUR},
        },
    ],
    ids=["langchain", "pydantic-ai", "litellm"],
)
def test_the_one_hour_cache_is_found_in_a_frameworks_record(usage):
    expected = listed("claude-sonnet-4-6", cache_write_tokens=5000, cache_write_1h_tokens=4000)
    assert cost("anthropic/claude-sonnet-4-6", usage) == pytest.approx(expected)


def test_hosted_searches_are_charged_and_opening_a_page_is_not():
    actions = [{"type": "web_search_call", "action": {"type": kind}} for kind in ("search", "open_page")]
    response = {"usage": CLAUDE, "output": [*actions, {"type": "file_search_call"}]}
    assert cost("gpt-5", response) == pytest.approx(listed("gpt-5", web_searches=1, storage_searches=1))
    response["tool_usage"] = {"web_search": {"num_requests": 3}}
    assert cost("gpt-5", response) == pytest.approx(listed("gpt-5", web_searches=3, storage_searches=1))


def test_a_compaction_and_an_advisor_are_charged_at_their_own_models_rates():
    iterations = [
        {"type": "compaction", "input_tokens": 150_000, "output_tokens": 700},
        {"type": "advisor_message", "model": "claude-opus-5", **CLAUDE},
        {"type": "message", **CLAUDE},
    ]
    small = "claude-haiku-4-5"
    expected = listed(small, input_tokens=150_000) + listed("claude-opus-5") + listed(small)
    assert cost(small, {**CLAUDE, "iterations": iterations}) == pytest.approx(expected)


@pytest.mark.parametrize("written", [0, 700])
def test_a_model_that_declined_is_charged_only_if_it_wrote_something(written):
    iterations = [
        {"type": "message", "model": "claude-opus-5", "input_tokens": 9000, "output_tokens": written},
        {"type": "fallback_message", "model": "claude-haiku-4-5", **CLAUDE},
    ]
    expected = listed("claude-haiku-4-5") + (listed("claude-opus-5") if written else 0)
    assert cost("claude-opus-5", {**CLAUDE, "iterations": iterations}) == pytest.approx(expected)


def test_the_model_that_answered_is_charged_unless_the_policy_prices_the_one_that_was_asked():
    response = {"model": "gpt-5-mini", "usage": CHAT}
    assert cost("my-deployment", response) == pytest.approx(listed("gpt-5-mini"))
    assert cost("my-deployment", response, {"my-deployment": Price(input=1, output=10)}) == 0.016
    assert cost("gpt-5", {"model": "unlisted", "usage": CHAT}) == pytest.approx(listed("gpt-5"))
    assert cost("unlisted", CHAT) is None


def test_thinking_that_only_the_total_counts_is_billed_as_output():
    assert cost("gemini-2.5-pro", {**CHAT, "total_tokens": 12_000}) == listed(
        "gemini-2.5-pro", output_tokens=3000
    )


def test_inference_that_is_kept_in_the_us_costs_a_tenth_more():
    usual = listed("claude-opus-4-6")
    assert cost("claude-opus-4-6", {**CLAUDE, "inference_geo": "us"}) == pytest.approx(1.1 * usual)
    assert cost("claude-opus-4-6", {**CLAUDE, "inference_geo": "global"}) == usual


@pytest.mark.parametrize(
    ("stated", "dollars"),
    [
        ({"cost": 0.5}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": 0.5, "is_byok": False, "cost_details": {"upstream_inference_cost": 0.5}}, 0.5),
        ({"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 10}}, 10.5),
        ({"cost": 0.5, "cost_details": {"upstream_inference_cost": 10}}, 10.5),
        ({"cost": {"request_cost": 0.25, "total_cost": 0.5}}, 0.5),
        ({"cost_in_usd_ticks": 5_000_000_000}, 0.5),
    ],
)
def test_a_cost_that_the_reply_states_replaces_the_list_price_but_not_the_policys(stated, dollars):
    assert cost("gpt-5", CHAT | stated) == cost("unlisted", CHAT | stated) == dollars
    assert cost("gpt-5", CHAT | stated, {"gpt-5": Price(input=1, output=10)}) == 0.016


@pytest.mark.parametrize(
    "stated",
    [*({"cost": bad} for bad in (None, -1, "free", True, float("nan"))), {"cost": 0, "is_byok": True}],
)
def test_a_stated_cost_that_is_no_whole_bill_leaves_the_list_price(stated):
    assert cost("gpt-5", CHAT | stated) == pytest.approx(listed("gpt-5"))
