"""Cost is counted, estimates are called estimates, and limits hold."""

import json

import pytest
from scripts import TASK, bash, commands, guard_with, made, rule, shell
from structlog.testing import capture_logs

from guardrail import Guard, InputError, Stepped, register
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs

USAGE = {"input_tokens": 900, "output_tokens": 100}
PRICES = {
    "small": {"input": 100, "output": 100},
    "large": {"input": 1000, "output": 1000},
}  # $0.10, $1 a step
FORK = {"from": "here", "steps": "end", "branches": 3}


def endless(messages, workspace):
    return Stepped(ScriptedModel([bash(f"cat {len(messages)}.py")]).step(messages, shell(None)), usage=USAGE)


def two_steps(messages, workspace):
    return (
        Stepped([{"role": "assistant", "content": "Done."}], usage=USAGE)
        if commands(messages)
        else endless(messages, None)
    )


def one_step(policy, model, usage):
    with Guard(policy).watch(model=model) as run:
        run.step([TASK, {"role": "assistant", "content": "Done."}], usage=usage)
    return run


@pytest.mark.parametrize(
    "usage",
    [
        {
            "input_tokens": 1000,
            "cache_read_input_tokens": 2000,
            "cache_creation_input_tokens": 4000,
            "output_tokens": 8000,
        },
        {
            "input_tokens": 7000,
            "input_tokens_details": {"cached_tokens": 2000, "cache_write_tokens": 4000},
            "output_tokens": 8000,
        },
    ],
)
def test_each_kind_of_token_has_its_own_rate(usage):
    run = one_step(
        {"prices": {"mine": {"input": 1000, "cached": 100, "cache_write": 10, "output": 1}}}, "mine", usage
    )
    assert (run.cost, run.estimated) == (pytest.approx(1 + 0.2 + 0.04 + 0.008), False)


@pytest.mark.parametrize(
    "model", ["gpt-5-mini", "gpt-5-mini-2025-08-07", "openai/gpt-5-mini", "openai:gpt-5-mini"]
)
def test_a_known_model_is_priced_offline(model):
    usage = {
        "prompt_tokens": 3000,
        "prompt_tokens_details": {"cached_tokens": 2000},
        "completion_tokens": 1000,
    }
    assert one_step("observe", model, usage).cost == pytest.approx(
        (1000 * 0.25 + 2000 * 0.025 + 1000 * 2) / 1e6
    )


@pytest.mark.parametrize("model", [None, "my-own-model", "ollama/llama3"])
def test_an_unknown_price_is_unknown_and_a_cost_limit_without_one_is_refused(model):
    assert one_step("observe", model, USAGE).cost is None
    with pytest.raises(InputError, match="needs a price for" if model else "needs to know the model"):
        Guard({"limits": {"cost": "$2"}}).watch(model=model)


@pytest.mark.parametrize(
    "policy",
    [{"model": "mine"}, {"rules": [rule({"step": 1}, {"switch_model": "mine"})]}, {"judge": "openai:mine"}],
)
def test_a_model_in_the_policy_is_refused_as_it_loads(policy):
    with pytest.raises(InputError, match=r"needs a price for '(openai:)?mine'"):
        Guard({"limits": {"cost": 2}, **policy})


def test_each_model_is_priced_by_its_own_rates_and_the_journal_carries_the_cost(tmp_path):
    guard = guard_with(rule({"cost": 0.2}, [{"switch_model": "large"}, "stop"], cooldown=0), prices=PRICES)
    run = guard.run(lambda messages, _, model: endless(messages, _), [TASK], model="small", journal=tmp_path)
    (recorded,) = read_runs([tmp_path])
    assert (made(run), run.cost) == ([(2, "switch_model"), (3, "stop")], 1.2)
    assert (recorded.cost, recorded.estimated) == (1.2, False)
    assert [step.model for step in recorded.guarded.steps] == ["small", "small", "large"]
    assert guard.resume(json.loads(json.dumps(run.state()))).cost == 1.2


def test_estimates_are_marked_and_a_limit_that_rests_on_them_warns_once(tmp_path):
    with capture_logs() as logs:
        run = guard_with(limits={"tokens": 200}).run(
            lambda *given: endless(*given).messages, [TASK], journal=tmp_path
        )
    assert (run.outcome, run.estimated, next(read_runs([tmp_path])).estimated) == ("token limit", True, True)
    assert [log["event"] for log in logs] == ["guardrail.limit_on_estimates"]


def raising(*_):
    raise RuntimeError


SETTINGS = {
    "plain": {},
    "held out": {"holdout": 1},
    "behind a rule": {
        "rules": [rule({"step": {"above": 0}}, "nudge", cooldown=0)],
        "budget": {"interventions": 99},
    },
    "a callback that vetoes": {"callback": lambda *_: False},
    "a callback that fails": {"callback": raising, "on_error": "log"},
    "a classifier that fails": {"classifier": raising, "on_error": "log"},
    "a fork": {"rules": [rule({"step": 1}, {"fork": FORK})]},
    "a parallel fork": {"rules": [rule({"step": 1}, {"fork": {**FORK, "parallel": True}})]},
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    ("limits", "outcome"),
    [({"cost": 0.6}, "cost limit"), ({"tokens": "5.5k"}, "token limit"), ({"steps": 6}, "step limit")],
)
def test_a_limit_holds(setting, limits, outcome):
    guard = guard_with(limits=limits, prices=PRICES, files="none", **SETTINGS[setting])
    run = guard.run(endless, [TASK], model="small", max_steps=50)
    in_flight = 2 if setting == "a parallel fork" and outcome != "step limit" else 0
    assert (run.outcome, run.stopped, run.stopped_by, run.forking) == (outcome, True, None, False)
    assert 6 <= run.steps <= 6 + in_flight


def test_the_time_limit_holds():
    with guard_with(limits={"minutes": 30}).watch() as run:
        messages = run.step([TASK, *endless([TASK], None).messages])
        assert not run.done
        run.add_elapsed(30 * 60)
        run.step([*messages, *endless(messages, None).messages])
    assert run.outcome == "time limit"


def test_an_answer_at_the_last_allowed_step_finishes_the_run():
    assert guard_with(limits={"steps": 2}).run(two_steps, [TASK]).outcome == "finished"


def test_past_a_limit_no_model_of_the_guards_is_asked():
    register.model("advisor")(raising)
    guard = guard_with(rule({"step": 2}, {"nudge": {"advisor": "advisor"}}), limits={"steps": 2})
    run = guard.run(two_steps, [TASK])
    assert (run.outcome, run.guard_tokens, run.held[0].held) == (
        "step limit",
        0,
        "the run has reached its step limit",
    )


@pytest.mark.parametrize(
    ("do", "limits", "steps"),
    [
        ("retry", {"steps": 3}, 2),
        ("retry", {"steps": 4}, 4),
        ({"retry": {"model": "large"}}, {"cost": 1}, 2),
        ({"retry": {"model": "large"}}, {"cost": 3}, 4),
        ({"fork": {**FORK, "from": "start"}}, {"tokens": 3000}, 2),
        ({"fork": {**FORK, "from": "start"}}, {"tokens": 7000}, 6),
    ],
)
def test_an_attempt_that_cannot_finish_within_the_limits_does_not_start(do, limits, steps):
    guard = guard_with(rule({"final": True}, do, times=1), limits=limits, prices=PRICES, files="none")
    run = guard.run(lambda messages, _, model: two_steps(messages, _), [TASK], model="small")
    assert (run.outcome, run.steps) == ("finished", steps)
    assert ["could not finish within" in held.held for held in run.held] == [True] * (steps == 2)


@pytest.mark.parametrize("stated", [{"model": "small"}, {"cost": 0.001}])
def test_the_next_attempt_is_priced_for_its_own_model_whatever_the_last_reply_states(stated):
    def step(messages, _, model):
        return Stepped(two_steps(messages, None).messages, usage={**USAGE, **stated})

    retry = rule({"final": True}, {"retry": {"model": "gpt-5-pro"}}, times=1)
    prices = {"small": {"input": 1, "output": 1}}
    guard = guard_with(retry, limits={"cost": 0.02}, prices=prices, files="none")
    run = guard.run(step, [TASK], model="small")
    assert (run.outcome, run.steps) == ("finished", 2)
    assert "could not finish within" in run.held[0].held


def test_a_step_that_cannot_be_read_counts_and_leaves_the_journal_readable(tmp_path):
    with guard_with(limits={"steps": 3}, on_error="log").watch(journal=tmp_path) as run:
        messages = run.step([TASK, *endless([TASK], None).messages], usage=USAGE)
        run.step([*messages, 42], usage=USAGE)
        messages = run.step([*messages, *endless(messages, None).messages], usage=USAGE)
    (recorded,) = read_runs([tmp_path])
    assert (run.outcome, recorded.messages, recorded.tokens) == ("step limit", messages, 3000)


@pytest.mark.parametrize(
    ("holdout", "own", "used"), [("100%", "large", "large"), ("100%", None, "small"), (0, "large", "small")]
)
def test_a_held_out_run_keeps_the_agents_own_model(holdout, own, used):
    assert Guard({"model": "small", "holdout": holdout}).watch(model=own).model == used
