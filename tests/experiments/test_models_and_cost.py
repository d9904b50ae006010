"""Experiments follow the policy's models, verdicts and limits. The model is scripted."""

import pytest
from experiments.trial_kit import SOLVE, bash, commands_in, experiment, model, rows

from guardrail import InputError
from guardrail.experiments import ab
from guardrail.testing import Provider

CHECK = "grep -qx 42 answer.txt"
PRICES = {"scripted": {"input": 1, "output": 1}, "strong": {"input": 100, "output": 100}}


def test_a_retry_on_a_failed_check_calls_the_next_model_at_its_own_price(tmp_path):
    def script(messages):
        if provider.requests[-1].json["model"] == "strong":
            return "Done." if commands_in(messages) else bash(SOLVE)
        return model(messages)

    rule = {"when": {"final": True, "check_passes": False}, "do": {"retry": {"model": "strong"}}}
    arms = {"control": "none", "ladder": {"policy": {"check": CHECK, "prices": PRICES, "rules": [rule]}}}
    with Provider(script) as provider:
        ab(experiment(tmp_path, provider, arms=arms, agent={"prices": PRICES["scripted"]}))
    assert [request.json["model"] for request in provider.requests].count("scripted") == 2 + 5
    found = rows(tmp_path / "e.results")
    control, ladder = found["hard", 1, "control"], found["hard", 1, "ladder"]
    assert (control["success"], ladder["success"], found["easy", 1, "ladder"]["owner"]) == (
        False,
        True,
        "control",
    )
    assert ladder["cost"] == pytest.approx(
        (control["tokens"] + 100 * (ladder["tokens"] - control["tokens"])) / 1e6
    )


def test_a_policys_limit_ends_a_trial_that_shares_its_steps(tmp_path):
    arms = {"control": "none", "capped": {"policy": {"limits": {"steps": 3}}}}
    with Provider(model) as provider:
        ab(experiment(tmp_path, provider, ["hard"], arms=arms))
    capped = rows(tmp_path / "e.results")["hard", 1, "capped"]
    assert (capped["steps"], capped["outcome"], len(provider.requests)) == (3, "step limit", 5)


def test_an_agent_that_gives_no_usage_has_estimated_tokens_and_gets_the_policys_model(tmp_path):
    def step(messages, workspace, model):
        called.append(model)
        return [{"role": "assistant", "content": "Done."}]

    experiment(tmp_path, None, ["easy"])
    called, arms = [], {"control": "none", "other": {"policy": {"model": "strong"}}}
    found = ab({"tasks": tmp_path / "tasks", "agent": step, "arms": arms}, tmp_path / "out")
    assert called == [None, "strong"] and found.arms["control"].estimated == 1


@pytest.mark.parametrize(
    ("agent", "policy", "cause"),
    [
        ({"model": "openai:m"}, {"model": "anthropic:m"}, "only openai's API"),
        ({"model": "openai:unheard-of"}, {"limits": {"cost": 1}}, "needs a price"),
        (lambda messages, workspace: [], {"model": "m"}, "needs a parameter `model` or `trial`"),
    ],
)
def test_a_policy_that_could_not_be_followed_is_refused_at_once(tmp_path, agent, policy, cause):
    experiment(tmp_path, None, ["easy"])
    with pytest.raises(InputError, match=f"arm it: .*{cause}"):
        ab(
            {"tasks": tmp_path / "tasks", "agent": agent, "arms": {"it": {"policy": policy}}},
            tmp_path / "out",
        )
