"""Rules that test verdicts, in a project that starts with a failing test. The models are scripted."""

import json
import sys

import pytest
from scripts import TASK, bash, commands, guard_with, made, notes, play, rule, shell
from structlog.testing import capture_logs

from guardrail import Guard, InputError, register
from guardrail.replay import replay
from guardrail.testing import ScriptedModel, call
from guardrail.trajectory.readers import read_runs

TESTS = """\
import unittest
from pathlib import Path

class Files(unittest.TestCase):
    def test_a(self): self.assertIn("right", Path("a.txt").read_text())
    def test_b(self): self.assertIn("right", Path("b.txt").read_text())
    def test_always_failing(self): self.fail("old trouble")
"""
CHECK = f"{sys.executable} -SB -m unittest -v test_files"
COUNTED = {"check": f"echo >> ../runs.log; {CHECK}", "check_sandbox": False}
FIX, BREAK = bash("echo right > a.txt"), bash("echo wrong > b.txt")
NOT_DONE = {"final": True, "check_passes": False}


@pytest.fixture
def project(folder):
    (folder / "b.txt").write_text("right\n")
    (folder / "test_files.py").write_text(TESTS)
    return folder


def check_runs(project):
    log = project.parent / "runs.log"
    return len(log.read_text()) if log.exists() else 0


def test_the_agent_is_told_what_it_broke_and_not_what_failed_before(project):
    guard = guard_with(rule({"final": True, "regression": True}, "nudge", times=1), check=CHECK)
    run, _ = play(guard, [FIX, BREAK, "Done.", "It had to be."], project)
    (note,) = notes(run.messages)
    assert "test_b" in note and "update the tests or say why" in note
    assert "test_always_failing" not in note
    assert (run.outcome, run.verdict.accepted) == ("finished", False)
    assert "test_b" in run.verdict.reasons[0]


def test_good_work_in_a_red_project_is_accepted(project):
    run, _ = play(
        guard_with(rule({"final": True, "regression": True}, "nudge"), check=CHECK), [FIX, "Done."], project
    )
    assert (made(run), run.verdict.accepted, run.verdict.reasons) == ([], True, ())


def test_a_rollback_to_best_keeps_the_fix_and_undoes_the_break(project):
    guard = guard_with(rule({"final": True, "regression": True}, {"rollback": {"to": "best"}}), check=CHECK)
    run, _ = play(guard, [bash("ls"), FIX, bash("pwd"), BREAK, "Done.", "Done."], project)
    assert commands(run.messages) == ["ls", "echo right > a.txt", "pwd"]
    assert ((project / "b.txt").read_text(), run.verdict.accepted) == ("right\n", True)


def test_a_fork_keeps_the_branch_that_passes_most_tests(project):
    fork = {"fork": {"from": "start", "steps": 1, "select": "check"}}
    play(
        guard_with(rule({"step": 1}, fork), check=CHECK),
        [bash("ls"), BREAK, FIX, bash("touch c"), "Done."],
        project,
    )
    assert (project / "a.txt").read_text() == "right\n"


def test_a_verdict_is_asked_for_last_and_once_for_each_state_of_the_files(project):
    guard = guard_with(rule({"check_passes": False, "final": True}, "nudge", cooldown=0, times=2), **COUNTED)
    run, _ = play(guard, [bash("ls"), FIX, "Done.", bash("cat a.txt"), "Done.", "Done."], project)
    assert (made(run), check_runs(project)) == ([(3, "nudge"), (5, "nudge")], 2)  # one is of the start


def test_any_asks_the_judge_only_if_nothing_cheaper_holds(project):
    asked = []
    register.judge("mine")(lambda attempt: asked.append(attempt) or "It forgot the docs.")
    when = {"final": True, "any": [{"rejected": True}, {"check_passes": False}]}
    guard = guard_with(rule(when, "nudge", cooldown=0, times=2), check="grep -q right a.txt", judge="mine")
    run, _ = play(guard, ["Done.", FIX, "Fixed.", "Really."], project)
    assert [attempt.answer for attempt in asked] == ["Fixed.", "Really."]
    assert "+right" in asked[0].patch
    assert ["forgot the docs" in note for note in notes(run.messages)] == [False, True]


@pytest.mark.parametrize("value", [True, False])
@pytest.mark.parametrize("signal", ["check_passes", "regression", "rejected"])
def test_an_unknown_verdict_matches_neither_value_and_warns_once(project, signal, value):
    register.judge("down")(lambda attempt: 1 / 0)
    guard = guard_with(rule({signal: value, "step": {"above": 0}}, "stop"), check="pytset", judge="down")
    with capture_logs() as logs:
        run, _ = play(guard, [FIX, BREAK, "Done."], project)
    assert (made(run), run.verdict, len(logs)) == ([], None, 1)


@pytest.mark.parametrize("do", ["rollback", {"rollback": {"to": "best"}}, {"fork": {"from": "start"}}])
def test_a_mistyped_check_holds_an_action_that_could_discard_good_work(project, do):
    run, _ = play(guard_with(rule({"step": 1}, do), check="pytset"), [FIX, "Done."], project)
    assert (made(run), (project / "a.txt").read_text()) == ([], "right\n")
    assert "the check cannot run" in run.held[0].held


@pytest.mark.parametrize("to", ["good", "best"])
def test_the_search_for_a_checkpoint_ends_at_the_first_time_out(project, to):
    check = "echo >> ../runs.log; sleep 60"
    guard = guard_with(
        rule({"step": 5}, {"rollback": {"to": to}}), check=check, check_sandbox=False, check_timeout=0.5
    )
    play(guard, [*(bash(f"echo {n} > a.txt") for n in range(5)), "Done."], project)
    assert check_runs(project) == 2  # the start, and the present files


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"rules": [rule({"regression": True}, "nudge")], "check": "true", "files": "none"}, "`files: none`"),
        ({"rules": [rule({"any": [{"check_passes": False}]}, "nudge")]}, "needs a `check`"),
        ({"rules": [rule({"step": 1}, {"rollback": {"to": "best"}})]}, "needs a `check`"),
        ({"rules": [rule({"rejected": True}, "nudge")]}, "needs a `judge`"),
        ({"judge": "gpt-5"}, "openai:NAME"),
        ({"extends": "verfy"}, "did you mean 'verify'"),
    ],
)
def test_a_verdict_that_could_never_be_had_is_refused_when_the_policy_is_loaded(policy, cause):
    with pytest.raises(InputError, match=cause):
        Guard(policy)


def test_a_users_names_outrank_later_built_in_ones():
    register.feature("cost")(len)
    register.symptom("regression")(lambda steps: len(steps) == 1)
    register.action("retry")(lambda run: {"nudge": "Mine."})
    guard = guard_with(rule({"regression": True}, "retry"), rule({"cost": 3}, "nudge", cooldown=0))
    run, _ = play(guard, [bash(f"cat {n}") for n in range(4)] + ["Done."])
    assert made(run) == [(1, "nudge"), (3, "nudge")]


def test_a_held_out_run_runs_no_check(project):
    run, _ = play(guard_with(rule(NOT_DONE, "nudge"), **COUNTED, holdout=1), [FIX, "Done."], project)
    assert (check_runs(project), run.verdict) == (0, None)


def test_verdicts_are_journaled_and_replay_uses_them(project, tmp_path):
    guard = guard_with(rule({"final": True, "regression": True}, "nudge", times=1), **COUNTED)
    run, _ = play(
        guard,
        [BREAK, "Done.", bash("echo right | tee a.txt > b.txt"), "Done."],
        project,
        journal=tmp_path / "j",
    )
    (recorded,), before = read_runs([tmp_path / "j"]), check_runs(project)
    assert [step.verdict and step.verdict.accepted for step in recorded.guarded.steps] == [
        None,
        False,
        None,
        True,
    ]
    assert [(made.step, made.reason) for made in replay(guard, recorded).interventions] == [
        (2, run.interventions[0].reason)
    ]
    assert check_runs(project) == before


# Retries and models


def play_with_models(guard, scripts, workspace, resume=False, **options):
    """Each model has a script of its own. Returns the run, its last messages, and the models called."""
    models, messages, called = {name: ScriptedModel(s) for name, s in scripts.items()}, [TASK], []
    run = guard.watch(workspace, model="small", **options)
    while not run.done:
        run = guard.resume(json.loads(json.dumps(run.state()))) if resume else run
        called.append(run.model)
        messages = run.step(messages + models[run.model].step(messages, shell(workspace)))
    return run, messages, called


@pytest.mark.parametrize("resume", [False, True])
def test_work_that_is_sent_back_and_fails_again_is_retried_on_another_model(project, resume):
    do = ["nudge", {"retry": {"model": "large"}}]
    guard = guard_with(rule({"final": True, "regression": True}, do, cooldown=0), check=CHECK)
    scripts = {"small": [BREAK, "Done.", "Done, really."], "large": [FIX, "Fixed."]}
    run, messages, called = play_with_models(guard, scripts, project, resume)
    assert (called, made(run)) == (["small"] * 3 + ["large"] * 2, [(2, "nudge"), (3, "retry")])
    assert (commands(messages), notes(messages), run.verdict.accepted) == (["echo right > a.txt"], [], True)
    assert [(project / name).read_text() for name in ("a.txt", "b.txt")] == ["right\n"] * 2


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ([FIX, "First.", BREAK, "Second.", "Third."], "First."),
        ([FIX, "First.", FIX, "Second.", BREAK, "Third."], "Second."),
        (["First.", "Second.", "Third."], "Third."),
    ],
)
def test_if_every_attempt_is_turned_down_the_best_stays(project, tmp_path, script, kept, resume):
    guard = guard_with(rule(NOT_DONE, "retry", cooldown=0, times=2), check=CHECK)
    run, messages, _ = play_with_models(guard, {"small": script}, project, resume, journal=tmp_path / "j")
    assert (messages[-1]["content"], run.outcome, run.verdict.accepted) == (kept, "finished", False)
    assert (project / "a.txt").read_text() == ("start\n" if kept == "Third." else "right\n")
    assert (project / "b.txt").read_text() == "right\n"
    (recorded,) = read_runs([tmp_path / "j"])
    assert (recorded.messages, recorded.guarded.verdict) == (messages, run.verdict)


def test_a_run_that_is_closed_during_a_retry_keeps_the_finished_attempt(project):
    run, _ = play(
        guard_with(rule(NOT_DONE, "retry"), check=CHECK), [FIX, "First.", bash("ls")], project, steps=3
    )
    assert (run.messages[-1]["content"], (project / "a.txt").read_text()) == ("First.", "right\n")


def test_neither_a_retry_nor_keeping_the_best_crosses_a_barrier(project):
    guard = guard_with(rule(NOT_DONE, "retry", cooldown=0), check=CHECK, irreversible="send_*")
    run, _ = play(guard, [FIX, "First.", call("send_email"), "Second."], project)
    assert (made(run), run.messages[-1]["content"]) == ([(2, "retry")], "Second.")
    assert "irreversible" in run.held[0].held


def test_a_retry_goes_back_no_further_than_the_users_last_message(project):
    person = {"role": "user", "content": "Leave b.txt as it is now."}
    model, messages = ScriptedModel([BREAK, bash("ls"), "Done."]), [TASK]
    with guard_with(rule(NOT_DONE, "retry"), check=CHECK).watch(project) as run:
        messages = run.step([*messages, *model.step(messages, shell(project)), person])
        for _ in range(2):
            messages = run.step(messages + model.step(messages, shell(project)))
        assert (messages[-1], (project / "b.txt").read_text()) == (person, "wrong\n")


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({}, None),
        ({"note": True}, "tried and undone"),
        ({"note": "Try {rule}."}, "Try rule-2."),
        ({"show_diff": True}, "> +wrong"),
    ],
)
def test_a_retry_drops_earlier_notes_and_says_only_what_it_is_asked_to(project, options, shown):
    guard = guard_with(
        rule({"step": 1}, {"rollback": {"to": "start"}}), rule({"step": 2}, {"retry": options})
    )
    _, model = play(guard, [FIX, BREAK, "Done."], project)
    assert [shown in note for note in notes(model.seen[-1])] == ([True] if shown else [])


def test_the_policys_model_comes_first_and_a_switch_goes_on_from_where_it_is():
    guard = guard_with(rule({"step": 1}, {"switch_model": "large"}), model="medium")
    _, messages, called = play_with_models(guard, {"medium": [bash("ls")], "large": ["Done."]}, None)
    assert (called, commands(messages)) == (["medium", "large"], ["ls"])


@pytest.mark.parametrize("parallel", [False, True])
def test_a_fork_gives_each_branch_its_model_and_the_winners_goes_on(project, parallel):
    def step(messages, workspace, model):
        reply = f"Done by {model}." if commands(messages) else bash(f"echo {model} > a.txt")
        return ScriptedModel([reply]).step(messages, shell(workspace))

    fork = {"from": "start", "steps": 1, "models": "poor, right", "end_early": False, "parallel": parallel}
    guard = guard_with(rule({"step": 1}, {"fork": fork}), check="grep -q right a.txt")
    run = guard.run(step, [TASK], workspace=project, model="small")
    attempts = sorted(run.interventions[0].details["attempts"], key=lambda attempt: attempt["index"])
    assert [attempt["model"] for attempt in attempts] == [None, "poor", "right", "poor"]
    assert run.messages[-1]["content"] == "Done by right."


# The presets


@pytest.mark.parametrize("preset", ["verify", "retry", "ladder"])
def test_no_preset_discards_work_whose_only_fault_is_a_test_that_it_updated(folder, preset):
    (folder / "test_a.sh").write_text("grep -q start a.txt")
    script = [FIX, "Done.", bash("echo 'grep -q right a.txt' > test_a.sh"), "The test was outdated."]
    run, _ = play(Guard({"extends": preset, "check": "sh test_a.sh", "on_error": "raise"}), script, folder)
    assert (made(run), (folder / "a.txt").read_text()) == ([(2, "nudge")], "right\n")
    assert not run.verdict.accepted


@pytest.mark.parametrize("stronger", ["large", None])
def test_the_ladder_preset_uses_the_stronger_model_or_says_how_to_name_one(folder, stronger):
    guard = Guard({"extends": "ladder", "stronger_model": stronger, "check": "grep -q right a.txt"})
    scripts = {"small": ["Done.", "Done.", FIX, "Fixed."], "large": [FIX, "Fixed."]}
    with capture_logs() as logs:
        run, _, called = play_with_models(guard, scripts, folder)
    assert (made(run), called[-1], run.verdict.accepted) == (
        [(1, "nudge"), (2, "retry")],
        stronger or "small",
        True,
    )
    assert ("`stronger_model: NAME`" in str(logs)) == (stronger is None)


def test_a_run_that_is_suspended_between_steps_is_still_checked(project):
    guard = guard_with(rule(NOT_DONE, "nudge", cooldown=0, times=2), check=CHECK)
    model = ScriptedModel([FIX, "Done.", bash("echo more >> b.txt"), "Done again.", "It cannot be done."])
    messages = [TASK]
    with guard.watch(project, history=messages) as run:
        while not run.done:
            run.suspend()
            messages = run.step(messages + model.step(messages, shell(project)))
    assert (made(run), run.evidence.status) == ([(2, "nudge"), (4, "nudge")], "rejected")


def test_a_run_that_is_suspended_between_steps_is_still_linted(project):
    check = {"lint": f"{sys.executable} -m ruff check --select F401 ."}
    guard = guard_with(rule({"final": True, "regression": True}, "nudge", times=1), check=check)
    model = ScriptedModel([bash("echo import os > new.py"), "Done.", "Done again."])
    messages = [TASK]
    with guard.watch(project, history=messages) as run:
        while not run.done:
            run.suspend()
            messages = run.step(messages + model.step(messages, shell(project)))
    assert run.evidence.status == "rejected" and "F401" in json.dumps(run.evidence.as_json())
