"""`before` rules, shadow rules, and steering by a person."""

import json
import threading
import time

import pytest
from scripts import DIALECTS, TASK, bash, commands, guard_with, made, notes, play, rule, shell
from structlog.testing import capture_logs

from guardrail import Guard, InputError, Intervention, register
from guardrail.state.steering import Steering
from guardrail.testing import Reply, ScriptedModel, call
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import spans

REFUND = call("refund", order=7)
TWICE = {"before": {"tool": "refund", "repeated": True}, "do": "deny"}


def reviewed(guard, script, dialect="chat", workspace=None, resume=False, **options):
    """Run the loop with `review`. Returns the run, its last messages, and the calls that ran."""
    model, messages, ran = ScriptedModel(script, dialect), [TASK], []
    run = guard.watch(workspace, **options)
    while not run.done:
        run = guard.resume(json.loads(json.dumps(run.state()))) if resume else run
        new = model.step(messages, lambda *_: "PENDING")
        (step,) = spans(new)[1:]
        denied, text = run.review(messages + new[: step.replies]), json.dumps(new)
        for request in (request for part in step.parsed for request in part.requests):
            ran += [] if request.id in denied else [request.name]
            text = text.replace('"PENDING"', json.dumps(denied.get(request.id, "ok")), 1)
        messages = run.step(messages + json.loads(text))
    return run, messages, ran


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_repeated_call_is_denied_one_by_one_and_the_agent_reads_why(dialect):
    script = [Reply(calls=[REFUND, call("lookup"), REFUND]), call("refund", order=8), REFUND, "Done."]
    run, messages, ran = reviewed(guard_with(TWICE), script, dialect, resume=True)
    assert (ran, made(run)) == (["refund", "lookup", "refund"], [(1, "deny"), (3, "deny")])
    assert str(messages).count("the same call was made before") == 2


def test_a_call_in_an_abandoned_step_still_counts_as_made():
    guard = guard_with(TWICE, rule({"step": 1}, "retry"), tools={"refund": "other"}, files="none")
    run, _, ran = reviewed(guard, [REFUND, REFUND, "Done."])
    assert (ran, made(run)) == (["refund"], [(1, "retry"), (2, "deny")])


@pytest.mark.parametrize(
    ("before", "allowed"),
    [
        ({"tool": "re*"}, ["bash", "send"]),
        ({"tool": "refund, send"}, ["bash"]),
        ({"matches": 'push "origin"'}, ["refund", "send"]),
        ({"irreversible": True}, ["refund"]),
        ({"step": {"above": 1}}, ["refund", "bash"]),
        ({"any": [{"tool": "send"}, {"matches": ["push", "pull"]}]}, ["refund"]),
    ],
)
def test_what_a_before_rule_can_test(before, allowed):
    guard = guard_with(
        {"before": before, "do": "deny"}, irreversible="send", holdout=1, budget={"interventions": 0}
    )
    assert reviewed(guard, [REFUND, bash('git push "origin"'), call("send"), "Done."])[2] == allowed


def test_a_before_rule_can_wait_for_the_check(folder):
    guard = guard_with(
        {"before": {"matches": "git push", "check_passes": False}, "do": "deny"}, check="false", holdout=1
    )
    assert reviewed(guard, [bash("git push"), "Done."], workspace=folder)[2] == []


def test_a_denied_call_is_no_barrier():
    guard = guard_with(
        {"before": {"tool": "send"}, "do": "deny"},
        rule({"step": 1}, "retry"),
        files="none",
        irreversible="send",
    )
    assert made(reviewed(guard, [call("send"), "Done."])[0]) == [(1, "deny"), (1, "retry")]


def test_a_stop_lets_no_call_of_the_reply_run():
    guard = guard_with({"name": "no", "before": {"tool": "refund"}, "do": {"stop": {"reply": "I may not."}}})
    run, messages, ran = reviewed(guard, [Reply(calls=[call("lookup"), REFUND, call("lookup", n=2)])])
    assert (ran, run.outcome, messages[-1]["content"]) == ([], "stopped by rule no", "I may not.")


@pytest.mark.parametrize("answer", [True, False, None, "slow", "raises"])
def test_only_a_yes_in_time_approves(answer):
    def callback(run, event):
        if isinstance(event, Intervention) and event.action == "ask":
            assert event.details["arguments"] == {"order": 7}
            return 1 / 0 if answer == "raises" else time.sleep(5) or True if answer == "slow" else answer
        return None

    ask = {"ask": {"timeout": 0.2 if answer == "slow" else 60}}
    guard = guard_with({"before": {"tool": "refund"}, "do": ask}, callback=callback, on_error="log")
    assert reviewed(guard, [REFUND, "Done."])[2] == (["refund"] if answer is True else [])


def test_a_rule_that_faults_denies_the_calls_that_it_is_about():
    register.feature("broken")(lambda steps: 1 / 0)
    guard = guard_with({"before": {"tool": "refund", "broken": 1}, "do": "deny"}, on_error="log")
    assert reviewed(guard, [call("lookup"), REFUND, call("lookup"), "Done."])[2] == ["lookup", "lookup"]


def test_a_loop_that_never_reviews_is_warned_and_one_that_cannot_is_refused():
    with capture_logs() as logs:
        play(guard_with(TWICE), [REFUND, REFUND, "Done."])
    assert [log["event"] for log in logs].count("guardrail.not_reviewed") == 1
    with pytest.raises(InputError, match="cannot see a call before it runs"):
        guard_with(TWICE).run(lambda *_: [], [TASK])


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ({"when": {"tool": "refund"}, "do": "stop"}, "write `before` in place of `when`"),
        ({"when": {"loop": True}, "do": "deny"}, "write `before` in place of `when`"),
        ({"before": {"tool": "refund"}, "do": "nudge"}, "can deny, ask or stop"),
        ({"before": {"tool": None}, "do": "deny"}, "needs a value"),
        ({"before": {"tool": "a"}, "when": {"loop": True}, "do": "deny"}, "not both"),
        ({"do": "stop"}, "needs `when`"),
    ],
)
def test_a_rule_that_mixes_the_two_kinds_is_refused(written, cause):
    with pytest.raises(InputError, match=cause):
        Guard({"rules": [written]})


def test_a_shadow_rule_is_journaled_and_neither_acts_nor_blocks_another(tmp_path):
    shadow = rule({"step": {"above": 0}}, ["rollback", "stop"], shadow=True, cooldown=0, times=2)
    guard = guard_with(
        shadow, {**TWICE, "shadow": True}, rule({"step": 1}, "nudge"), budget={"interventions": 1}
    )
    run, _, ran = reviewed(guard, [REFUND, REFUND, "Done."], journal=tmp_path)
    (recorded,) = read_runs([tmp_path])
    assert (made(run), ran, run.outcome) == ([(1, "nudge")], ["refund"] * 2, "finished")
    assert [(held.step, held.action) for held in recorded.guarded.held] == [
        (1, "rollback"),
        (2, "deny"),
        (2, "stop"),
    ]


# Steering through the journal folder


def journal_in(folder):
    return next(folder.glob("*.jsonl"))


def test_a_person_can_pause_nudge_and_stop(tmp_path):
    steering, model, messages = Steering(tmp_path), ScriptedModel(lambda m: bash(f"cat {len(m)}")), [TASK]
    steering.pause(True)
    with guard_with(rule({"step": {"above": 0}}, {"nudge": "By rule."}, cooldown=0)).watch(
        journal=tmp_path
    ) as run:
        for command in (
            lambda: None,
            lambda: steering.send(journal_in(tmp_path), "nudge", "Look at {b}.txt."),
            lambda: steering.pause(False),
            lambda: steering.send(journal_in(tmp_path), "stop"),
        ):
            command()
            messages = run.step(messages + model.step(messages, shell(None)))
        assert notes(messages) == ["[guardrail] Look at {b}.txt.", "[guardrail] By rule."]
        assert (run.outcome, run.stopped, run.held[0].held) == (
            "stopped by a person",
            True,
            "interventions are paused",
        )


def test_a_persons_stop_ends_every_parallel_branch(folder, tmp_path):
    def step(messages, workspace):
        if len(commands(messages)) == 2:
            Steering(tmp_path / "j").send(journal_in(tmp_path / "j"), "stop")
        return ScriptedModel([bash(f"cat {len(messages)}")]).step(messages, shell(None))

    guard = guard_with(rule({"step": 1}, {"fork": {"from": "here", "steps": "end", "parallel": True}}))
    run = guard.run(step, [TASK], workspace=folder, journal=tmp_path / "j", max_steps=60)
    assert (run.outcome, run.steps < 15) == ("stopped by a person", True)


def test_a_persons_stop_ends_a_fork_with_its_best_branch(folder, tmp_path):
    def script(messages):
        if len(model.seen) == 3:
            Steering(tmp_path / "j").send(journal_in(tmp_path / "j"), "stop")
        return bash(f"echo {['first', 'right', 'wrong'][len(model.seen) - 1]} > a.txt")

    fork = {"fork": {"from": "start", "steps": 1, "end_early": False}}
    model = ScriptedModel(script)
    guard = guard_with(rule({"step": 1}, fork), check="grep -q right a.txt")
    run = guard.run(lambda m, w: model.step(m, shell(w)), [TASK], workspace=folder, journal=tmp_path / "j")
    assert (run.outcome, commands(run.messages)) == ("stopped by a person", ["echo right > a.txt"])


@pytest.mark.parametrize("approved", [True, False, None])
def test_a_person_answers_a_question_through_the_journal_folder(tmp_path, approved):
    steering = Steering(tmp_path)

    def person():
        while not (found := [q for file in tmp_path.glob("*.jsonl") for q in steering.questions(file)]):
            time.sleep(0.02)
        steering.answer(journal_in(tmp_path), found[0]["id"], approved)

    if approved is not None:
        threading.Thread(target=person, daemon=True).start()
    guard = guard_with(
        {"before": {"tool": "refund"}, "do": {"ask": {"timeout": 0.2 if approved is None else 60}}}
    )
    run, _, ran = reviewed(guard, [REFUND, "Done."], journal=tmp_path)
    assert (ran, run.interventions[0].details["approved"]) == (["refund"] if approved else [], bool(approved))


def test_a_repeated_call_is_known_by_its_values_however_they_are_written():
    guard = guard_with({"before": {"tool": "refund", "repeated": True}, "do": "deny"})
    amounts = [{"cents": [40]}, {"cents": [40.0], "note": None}, {"cents": [40.5]}]
    calls = [
        {"id": str(n), "type": "function", "function": {"name": "refund", "arguments": json.dumps(amount)}}
        for n, amount in enumerate(amounts)
    ]
    with guard.watch() as run:
        assert list(run.review([TASK, {"role": "assistant", "tool_calls": calls}])) == ["1"]
