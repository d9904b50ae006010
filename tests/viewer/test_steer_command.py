import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from fleet import Asking, OpenRun, finished, in_own_process, listed
from scripts import notes, rule


def test_a_run_is_nudged_from_another_process_and_then_stopped(tmp_path, cli):
    live, other = OpenRun(tmp_path, "live").step(), OpenRun(tmp_path, "other").step()
    subprocess.run(
        [sys.executable, "-m", "guardrail", "steer", "nudge", tmp_path, "live", "Try b."], check=True
    )
    assert (notes(live.step().messages), notes(other.step().messages)) == (["[guardrail] Try b."], [])
    assert cli("steer", "stop", tmp_path, "live").returncode == 0
    assert (live.step().run.outcome, other.step().run.done) == ("stopped by a person", False)
    assert listed(cli, tmp_path)["totals"]["states"] == {"running": 1, "stopped": 1}


def test_a_pause_holds_the_rules_in_folders_below_too(tmp_path, cli):
    live = OpenRun(tmp_path / "team", "live", rule({"step": {"above": 1}}, "nudge", cooldown=0)).step()
    cli("steer", "pause", tmp_path)
    assert notes(live.step().messages) == [] and "paused" in cli("runs", tmp_path).stdout
    cli("steer", "resume", tmp_path)
    assert len(notes(live.step().messages)) == 1 and listed(cli, tmp_path)["paused"] == []


@pytest.mark.parametrize("word", ["approve", "deny", "stop"])
def test_a_question_is_listed_and_answered(tmp_path, cli, word):
    asking = Asking(tmp_path)
    assert "asking waits for" in cli("runs", tmp_path).stdout
    assert cli("steer", "approve", tmp_path, "asking", "--question", "other").returncode == 2
    assert cli("steer", word, tmp_path, "asking").returncode == 0
    asking.join(60)
    assert bool(asking.denied) == (word != "approve")
    assert "not waiting" in cli("steer", "approve", tmp_path, "asking").stderr


def test_what_cannot_be_steered_is_refused_with_the_cause(tmp_path, cli):
    finished(tmp_path, "over")
    for name in ("live", "twin", "twin"):
        OpenRun(tmp_path, name).step()
    for words, cause in (
        (["stop", tmp_path, "over"], "already ended"),
        (["stop", tmp_path, "liev"], "did you mean 'live'"),
        (["stop", tmp_path, "twin"], "2 live runs"),
        (["nudge", tmp_path, "live", " "], "needs a text"),
        (["pause", tmp_path / "missing"], "no such file"),
    ):
        ran = cli("steer", *words)
        assert (ran.returncode, cause in ran.stderr) == (2, True), ran.stderr
    assert cli("steer", "stop", min(tmp_path.glob("twin.*")), "twin").returncode == 0


def test_a_pause_reaches_a_folder_that_is_made_after_it(tmp_path, cli):
    cli("steer", "pause", tmp_path)
    live = OpenRun(tmp_path / "new/team", "live", rule({"step": {"above": 0}}, "nudge", cooldown=0))
    assert notes(live.step().messages) == []
    assert f"steer resume {tmp_path}" in cli("steer", "resume", tmp_path / "new").stderr
    cli("steer", "resume", tmp_path)
    assert len(notes(live.step().messages)) == 1


def test_a_stop_is_shown_as_not_received_until_the_run_takes_it(tmp_path, cli):
    live = OpenRun(tmp_path, "live").step()
    assert "not received yet" in cli("steer", "stop", tmp_path, "live").stdout
    assert listed(cli, tmp_path)["runs"][0]["unreceived"] == ["stop"]
    live.step()
    assert listed(cli, tmp_path)["runs"][0]["unreceived"] == []


def test_nothing_is_confirmed_to_a_run_that_has_hung_or_died(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("guardrail.state.steering.RECEIPT_SECONDS", 0.2)
    with in_own_process(tmp_path, "OpenRun(journal, 'live').step(); Asking(journal)") as process:
        assert listed(cli, tmp_path)["totals"]["states"] == {"waiting": 1, "running": 1}
        process.send_signal(signal.SIGSTOP)
        assert "nobody received the answer" in cli("steer", "approve", tmp_path, "asking").stderr
        assert not list(tmp_path.rglob("answer-*"))
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert listed(cli, tmp_path)["totals"]["states"] == {"unfinished": 2}
        assert "nobody received the stop" in cli("steer", "stop", tmp_path, "live").stderr


def test_an_agent_cannot_approve_its_own_call_by_a_file_or_by_the_command(tmp_path, cli, monkeypatch):
    asking = Asking(tmp_path / "journals", workspace=tmp_path)
    (question,) = tmp_path.rglob("question-*.json")
    question.with_name(question.name.replace("question", "answer")).write_text('{"approved": true}')
    approve = f"env -u GUARDRAIL_AGENT {sys.executable} -m guardrail steer approve {tmp_path} asking; true"
    ran = subprocess.run(approve, shell=True, env={**os.environ, "GUARDRAIL_AGENT": "1"}, capture_output=True)
    assert b"only a person" in ran.stderr and asking.is_alive()
    assert cli("steer", "approve", tmp_path, "asking").returncode == 0
    asking.join(60)
    assert asking.denied == {}


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to another user")
def test_a_strangers_files_in_a_folder_that_anyone_can_write_steer_nothing(tmp_path, cli):
    live = OpenRun(tmp_path, "live", rule({"step": 2}, {"nudge": "The rule's."})).step()
    cli("steer", "nudge", tmp_path, "live", "A stranger's.")
    cli("steer", "pause", tmp_path)
    for file in (tmp_path / ".steering").rglob("*"):
        os.chown(file, 65534, 65534)
    assert notes(live.step().messages) == ["[guardrail] The rule's."]


def test_steering_files_of_format_1_are_obeyed_and_newer_ones_are_refused(tmp_path, cli):
    live = OpenRun(tmp_path, "live").step()
    inbox = tmp_path / ".steering" / next(tmp_path.glob("live.*")).stem
    shutil.copytree(Path(__file__).parents[1] / "formats/1-added/steering", inbox)
    assert notes(live.step().messages) == ["[guardrail] With no version.", "[guardrail] With one."]
    (inbox / "command-3.json").write_text(json.dumps({"guardrail_steering": 2, "action": "other"}))
    assert "needs a newer guardrail" in cli("runs", tmp_path).stderr
