import subprocess
import sys

import pytest
from fleet import Asking, OpenRun, finished, listed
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
