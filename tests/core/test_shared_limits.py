"""Limits that several runs draw on, and a model that the provider refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripts import TASK, bash, guard_with, play, rule, shell

from guardrail import InputError
from guardrail.monitor.spend import SharedSpend, Spent
from guardrail.rules.policy import Limits
from guardrail.run import Answer, Replace
from guardrail.testing import ScriptedModel

PRICES = {"m": {"input": 1e6, "output": 1e6}}


def endless(messages):
    return bash(f"cat f{len(messages)}")


def test_subagents_draw_on_their_parents_limit():
    guard = guard_with(limits={"steps": 5})
    parent, _ = play(guard, [bash("ls"), "Done."])
    subagent, _ = play(guard, endless, parent=parent)
    assert (subagent.steps, subagent.outcome, parent.shared.total.steps) == (3, "step limit", 5)


def test_a_subagent_is_held_out_with_its_parent():
    guard = guard_with(rule({"step": 1}, "nudge", times=1), holdout=0.5)
    seen = set()
    for number in range(8):
        parent, _ = play(guard, [bash("ls"), "Done."], run_id=f"parent{number}")
        subagent, _ = play(guard, [bash("ls"), "Done."], run_id=f"subagent{number}", parent=parent)
        seen.add((len(parent.interventions), len(subagent.interventions)))
    assert seen == {(0, 0), (1, 1)}


def test_a_wider_limit_on_cost_holds_across_requests_whose_own_limits_stay_apart():
    guard = guard_with(limits={"steps": 2}, prices=PRICES)
    first, _ = play(guard, endless, model="m")
    wider = SharedSpend(max_cost=first.cost + 2)
    wider.add(1)
    runs = [play(guard, endless, model="m", shared=SharedSpend(within=wider))[0] for _ in range(2)]
    assert [(run.steps, run.outcome) for run in runs] == [(2, "step limit"), (1, "cost limit")]
    with pytest.raises(InputError, match="needs a price for 'unlisted'"):
        guard.watch(model="unlisted", shared=wider)


def test_a_call_waits_for_those_under_way_only_if_they_may_reach_the_limit():
    shared = SharedSpend()
    exceeded_by = Limits(cost=5).exceeded_by
    shared.reserve("first", Spent(cost=3), exceeded_by)
    shared.reserve("second", Spent(cost=3), exceeded_by)
    admitted = threading.Event()
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: shared.reserve("third", Spent(cost=3), exceeded_by) or admitted.set())
        assert not admitted.wait(0.05)
        shared.release("first")
        assert admitted.wait(10)


@pytest.mark.parametrize("answered", [True, False])
def test_a_refused_retry_brings_back_the_earlier_attempt(answered, tmp_path):
    guard = guard_with(rule({"step": 2}, {"retry": {"model": "other"}}))
    model = ScriptedModel([bash("echo work > a.txt"), "Done." if answered else bash("ls")])
    messages = [TASK]
    with guard.watch(tmp_path, model="m", history=messages) as run:
        for _ in range(2):
            messages = run.step(messages + model.step(messages, shell(tmp_path)))
        assert (run.model, list(tmp_path.iterdir())) == ("other", [])
        step = run.request_refused(ValueError("no such model"))
        assert (type(step), run.done) == ((Answer, True) if answered else (Replace, False))
        assert (run.model, (tmp_path / "a.txt").read_text()) == ("m", "work\n")
        assert run.request_refused(ValueError("the host's own request")) is None
