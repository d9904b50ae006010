"""The guard's own failure does not stop the agent."""

import json
import shutil
import subprocess
import threading

import pytest
from scripts import TASK, bash, commands, guard_with, made, play, rule, shell
from structlog.testing import capture_logs

from guardrail import InputError, Intervention, register
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs

SCRIPT = [bash("cat 1.py"), bash("cat 2.py"), bash("cat 3.py"), "Done."]
ALWAYS = rule({"step": {"above": 0}}, "nudge", cooldown=0)


def broken(*_):
    raise RuntimeError("out of order")


@pytest.fixture(autouse=True)
def broken_feature(private_names):
    register.feature("out_of_order")(broken)


FAULTS = {
    "classifier": {"classifier": broken},
    "callback": {"callback": broken},
    "feature": {"rules": [ALWAYS, rule({"out_of_order": 1}, "stop")]},
}


@pytest.mark.parametrize("part", FAULTS)
def test_a_fault_is_logged_once_and_the_messages_go_on_untouched(part):
    with capture_logs() as logs:
        run, _ = play(guard_with(ALWAYS, on_error="log", **FAULTS[part]), SCRIPT)
    assert [(log["event"], log["error"]) for log in logs] == [
        ("guardrail.fault", "RuntimeError: out of order")
    ]
    assert (run.outcome, made(run), len(run.messages)) == ("finished", [], 8)


@pytest.mark.parametrize("part", FAULTS)
def test_on_error_raise_raises(part):
    with pytest.raises(RuntimeError, match="out of order"):
        play(guard_with(ALWAYS, **FAULTS[part]), SCRIPT)


def test_a_limit_still_stops_a_run_whose_classifier_fails():
    run, _ = play(guard_with(rule({"step": 2}, "stop"), on_error="log", classifier=broken), SCRIPT)
    assert made(run) == [(2, "stop")]


def test_a_journal_that_fails_for_a_while_loses_no_step(tmp_path):
    folder, model, messages = tmp_path / "journals", ScriptedModel(SCRIPT), [TASK]
    with capture_logs() as logs, guard_with(on_error="log").watch(journal=folder) as run:
        shutil.rmtree(folder)
        while not run.done:
            given = messages + model.step(messages, shell(None))
            messages = run.step(given)
            assert messages == given
    assert [log["part"] for log in logs] == ["journal"]
    assert [recorded.messages for recorded in read_runs([folder])] == [messages]


def test_messages_that_cannot_be_read_come_back_and_the_run_still_ends():
    run, given = guard_with(on_error="log").watch(), [TASK, 42, {"role": "assistant", "content": "Done."}]
    assert run.step(given) == given
    assert run.done


def test_a_restore_that_fails_moves_neither_messages_nor_files_and_does_not_escalate(folder, monkeypatch):
    from guardrail.workspace import Workspace

    monkeypatch.setattr(Workspace, "restore", broken)
    guard = guard_with(rule({"step": 1}, [{"rollback": {"to": "start"}}, "stop"]), on_error="log")
    run, _ = play(guard, [bash("echo new > a.txt"), "Done."], folder)
    assert (run.outcome, made(run), commands(run.messages)) == ("finished", [], ["echo new > a.txt"])
    assert (folder / "a.txt").read_text() == "new\n"


def test_a_selector_that_fails_leaves_the_last_branch_with_its_own_files(folder):
    register.selector("out_of_order")(broken)
    fork = {"fork": {"branches": 2, "from": "here", "steps": 1, "select": "out_of_order"}}
    script = [bash("ls"), bash("echo one > a.txt"), bash("echo two > a.txt"), "Done."]
    run, _ = play(guard_with(rule({"step": 1}, fork), on_error="log"), script, folder)
    assert (commands(run.messages), (folder / "a.txt").read_text()) == (["ls", "echo two > a.txt"], "two\n")


def test_a_selector_that_hangs_is_passed_over(folder):
    release = threading.Event()
    register.selector("slow")(lambda branches: release.wait(60))
    register.selector("latest")(lambda branches: [branch.index for branch in branches])
    fork = {"fork": {"branches": 2, "from": "here", "steps": 1, "select": "slow, latest", "timeout": 0.5}}
    script = [bash("ls"), bash("echo one > a.txt"), bash("echo two > a.txt"), "Done."]
    with capture_logs() as logs:
        run, _ = play(guard_with(rule({"step": 1}, fork)), script, folder)
    release.set()
    assert run.interventions[0].details["winner"] == 2
    assert "guardrail.selector_timed_out" in [log["event"] for log in logs]


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize(
    "commands_run",
    [
        ["git clean -fdq", "true"],
        ["git stash -uq", "git stash pop -q"],
        ["rm runs/*", "rm -r runs"],
    ],
)
def test_a_journal_that_the_agent_removes_is_written_again_whole(folder, commands_run, resumed):
    setup = "git init -q; git config user.email a@b; git config user.name a; git add .; git commit -qm a"
    subprocess.run(setup, shell=True, cwd=folder, check=True)
    guard, messages = guard_with(rule({"step": 4}, "nudge")), [TASK]
    model = ScriptedModel([bash("ls"), *map(bash, commands_run), bash("pwd"), "Done."])
    (folder / "runs").mkdir()  # or Git would ignore it
    run = guard.watch(folder, journal=folder / "runs")
    while not run.done:
        run = guard.resume(json.loads(json.dumps(run.state()))) if resumed else run
        messages = run.step(messages + model.step(messages, shell(folder)))
    shutil.rmtree(folder / "runs")
    run.label(success=True)
    assert made(run) == [(4, "nudge")]
    assert "exit code" not in str(messages)
    assert [(r.messages, r.success) for r in read_runs([folder / "runs"])] == [(messages, True)]


def test_a_journal_that_cannot_be_written_does_not_stop_the_rules(tmp_path):
    model, messages = ScriptedModel(SCRIPT), [TASK]
    with guard_with(rule({"step": 2}, "nudge"), on_error="log").watch(journal=tmp_path / "runs") as run:
        shutil.rmtree(tmp_path / "runs")
        (tmp_path / "runs").write_text("a file is in the way")
        while not run.done:
            messages = run.step(messages + model.step(messages, shell(None)))
    assert made(run) == [(2, "nudge")]


def test_a_folder_that_takes_no_journal_is_refused_at_set_up():
    with pytest.raises(InputError, match="cannot be a folder of journals"):
        guard_with().watch(journal="/proc")  # not even root can create a file there


@pytest.mark.parametrize("only_on_interventions", [False, True])
def test_a_failing_callback_holds_other_actions_but_never_a_stop(tmp_path, only_on_interventions):
    def callback(run, event):
        if isinstance(event, Intervention) or not only_on_interventions:
            broken()

    guard = guard_with(ALWAYS, rule({"step": 2}, "stop"), callback=callback, on_error="log")
    run, _ = play(guard, SCRIPT, journal=tmp_path)
    (recorded,) = read_runs([tmp_path])
    assert made(run) == [(2, "stop")]
    assert [held.held for held in recorded.guarded.held] == [
        "the callback failed: RuntimeError: out of order"
    ]


def test_a_hosts_interrupt_passes_through_and_the_step_is_decided_when_it_comes_again():
    from langgraph.errors import GraphInterrupt

    asked = []

    def callback(run, event):
        if isinstance(event, Intervention):
            asked.append(event)
            if len(asked) == 1:
                raise GraphInterrupt

    run = guard_with(rule({"step": 1}, "nudge"), callback=callback, on_error="log").watch()
    messages = [TASK, *ScriptedModel(SCRIPT).step([TASK], shell(None))]
    with pytest.raises(GraphInterrupt):
        run.step(messages)
    assert (len(run.step(messages)), made(run)) == (len(messages) + 1, [(1, "nudge")])
