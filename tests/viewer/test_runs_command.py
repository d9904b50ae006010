"""`guardrail runs`, its index, and what `label` and `replay` do with journals."""

import json
import os
import shutil
import time
from pathlib import Path

import pytest
from fleet import STUCK, OpenRun, finished, forked, listed, retried
from made_runs import made, saved
from scripts import rule

from guardrail.trajectory.readers import read_runs
from guardrail.viewer import index
from guardrail.viewer.index import RunIndex
from guardrail.workspace.home import home


@pytest.fixture
def journals(tmp_path):
    folder = tmp_path / "journals"
    finished(folder, "nudged", STUCK, tags={"team": "shop", "retries": 2}, success=True)
    finished(folder, "shadowed", {**STUCK, "shadow": True}, tags=["night"], usage=None)
    finished(folder, "unpriced", model="unheard-of", success=False)
    OpenRun(folder, "limited", limits={"steps": 2}).step(2)
    OpenRun(folder, "live").step()
    return folder


def ids(cli, *arguments):
    return [run["run_id"] for run in listed(cli, *arguments)["runs"]]


def age(file, seconds):
    os.utime(file, (time.time() - seconds,) * 2)


def test_each_run_has_its_state_and_those_that_need_attention_come_first(journals, cli):
    OpenRun(journals, "silent").step()
    age(next(journals.glob("silent.*")), 3600)
    with pytest.raises(KeyError), OpenRun(journals, "crashed").step().run:
        raise KeyError
    runs = [(run["run_id"], run["state"]) for run in listed(cli, journals)["runs"]]
    assert runs[0] == ("live", "running")
    assert set(runs[1:3]) == {("crashed", "crashed"), ("limited", "stopped")}
    assert runs[3:] == [
        ("silent", "unfinished"),
        *((n, "finished") for n in ("shadowed", "unpriced", "nudged")),
    ]


def test_the_totals_count_only_what_fired_and_an_unknown_price_is_not_zero(journals, cli):
    found = listed(cli, journals)
    runs, totals = {run["run_id"]: run for run in found["runs"]}, found["totals"]
    assert runs["nudged"]["fired"] == [{"step": 3, "rule": "stuck", "action": "nudge", "marked_wrong": False}]
    assert (runs["shadowed"]["fired"], runs["unpriced"]["cost"]) == ([], None)
    assert totals["rules"] == [
        {"rule": "stuck", "action": "nudge", "fired": 1, "runs": 1, "held": 1, "marked_wrong": 0}
    ]
    assert totals["cost"] == pytest.approx(7 * 0.002 + runs["shadowed"]["cost"])
    assert (totals["steps"], totals["unpriced"], totals["estimated"]) == (15, 1, 1)
    shown = cli("runs", journals).stdout
    assert "~$" in next(line for line in shown.partition("\nRuns\n")[2].splitlines() if "shadowed" in line)
    assert "leaves out 1 run whose price is unknown" in shown


def test_a_forks_abandoned_steps_count_and_its_verdict_is_shown(tmp_path, cli):
    forked(tmp_path / "j", tmp_path / "work")
    (run,) = listed(cli, tmp_path / "j")["runs"]
    assert (run["steps"], run["verdict"], run["success"]) == (5, "accepted", None)


def test_a_verdict_is_shown_with_its_evidence_and_cost_by_model_adds_up_the_steps(tmp_path, cli):
    list(retried(tmp_path / "j", tmp_path / "work"))
    found = listed(cli, tmp_path / "j")
    (check,) = found["runs"][0]["evidence"]["checks"]
    assert (found["runs"][0]["status"], check["command"]) == ("accepted", "grep -q right a.txt")
    assert found["runs"][0]["evidence"]["description"] in cli("runs", tmp_path / "j").stdout
    assert [(row["model"], row["steps"], row["cost"]) for row in found["totals"]["models"]] == [
        ("large", 2, pytest.approx(2 * 0.02)),
        ("mine", 2, pytest.approx(2 * 0.002)),
    ]


def test_an_earlier_releases_journal_is_charged_by_model_too(cli):
    found = listed(cli, Path(__file__).parents[1] / "formats/1-added/journal-with-retry.jsonl")
    assert {row["model"]: row["cost"] for row in found["totals"]["models"]} == {
        "small": 0.001,
        "large": 0.002,
    }


def test_labelling_a_journal_calibrates_the_alarm(tmp_path, cli):
    for name in "ab":
        finished(tmp_path, name, false_alarms=0.5)
    assert finished(tmp_path, "c", false_alarms=0.5).calibration.basis == "all runs"
    cli("label", tmp_path, "a", "pass")
    assert finished(tmp_path, "d", false_alarms=0.5).calibration.basis == "passing runs"


def test_filters(journals, cli):
    assert ids(cli, journals, "--tag", "team=shop", "--tag", "retries=2") == ["nudged"]
    assert ids(cli, journals, "--tag", "night") == ["shadowed"]
    assert ids(cli, journals, "--tag", "team=other") == []
    assert ids(cli, journals, "--rule", "stuck") == ["nudged"]
    assert ids(cli, journals, "--rule", "stuck", "--held") == ["shadowed", "nudged"]
    assert ids(cli, journals, "--state", "running") == ["live"]
    file = next(journals.glob("live.*"))
    start, *rest = file.read_text().splitlines(keepends=True)
    file.write_text(
        json.dumps({**json.loads(start), "started": "2020-05-05T12:00:00+00:00"}) + "\n" + "".join(rest)
    )
    assert len(ids(cli, journals, "--since", "1h")) == 4
    assert ids(cli, journals, "--until", "yesterday") == ["live"]
    assert ids(cli, journals, "--since", "2020-05-01", "--until", "7d") == ["live"]
    for option, cause in (("--since", "such as 30m"), ("--state", "did you mean 'running'")):
        ran = cli("runs", journals, option, "runing")
        assert (ran.returncode, cause in ran.stderr) == (2, True)


def test_a_broken_file_is_an_error_each_time_unless_it_is_skipped(journals, cli, caplog):
    (journals / "bad.jsonl").write_text('{"messages": [oops\n')
    for _ in range(2):
        assert len(ids(cli, journals, "--skip-broken")) == 5
        ran = cli("runs", journals)
        assert (ran.returncode, "bad.jsonl:1" in ran.stderr, "--skip-broken" in ran.stderr) == (2, True, True)
    assert "bad.jsonl" in caplog.text
    assert cli("runs", journals / "missing").returncode == 2


def test_other_logs_are_scored_and_take_labels(tmp_path, cli):
    saved(tmp_path / "runs.jsonl", [made(["ls"], None, "a"), made(["ls", "pwd"], True, "b")])
    (labels := tmp_path / "labels.csv").write_text("run_id,success\na,false\n")
    runs = listed(cli, tmp_path, "--labels", labels)["runs"]
    assert [(run["run_id"], run["steps"], run["verdict"]) for run in runs] == [
        ("a", 2, "fail"),
        ("b", 3, "pass"),
    ]
    assert all(0 < run["risk"] < 1 and run["estimated"] for run in runs)
    assert listed(cli, tmp_path)["totals"]["failed"] == 0


def test_the_index_finds_and_opens_the_runs_of_every_published_format(shared):
    found = RunIndex([shared / "formats"])
    runs, expected = found.refresh(), list(read_runs(shared / "formats", skip_broken=True))
    assert sorted(run.file for run in runs) == sorted(run.source for run in expected)
    for run in {run.file: run for run in runs}.values():
        assert found.open(run).run_id == run.run_id


def test_journals_of_the_first_release_are_listed(cli):
    files = list((Path(__file__).parents[1] / "formats/1").rglob("*.jsonl.gz"))
    assert len(listed(cli, *files)["runs"]) == len(files) > 0


def test_only_changed_files_are_read_again_even_by_another_process(journals, monkeypatch):
    live = OpenRun(journals, "growing").step()
    before = {run.run_id: run for run in RunIndex([journals]).refresh()}
    read, read_log = [], index.read_log
    monkeypatch.setattr(
        index, "read_log", lambda path, *rest: read.append(path.name) or read_log(path, *rest)
    )
    live.step().run.close()
    next(journals.glob("unpriced.*")).unlink()
    after = {run.run_id: run for run in RunIndex([journals]).refresh()}
    assert [name.split(".")[0] for name in read] == ["growing"]
    assert (after["growing"].steps, after["growing"].key) == (2, before["growing"].key)
    assert after["nudged"] == before["nudged"] and "unpriced" not in after


def test_a_damaged_index_is_made_again_and_prune_empties_it(journals, cli):
    assert len(ids(cli, journals)) == 5
    (file,) = (home() / "index").iterdir()
    file.write_text(file.read_text()[:500])
    assert len(ids(cli, journals)) == 5
    cli("prune", journals, "--run", "nudged")
    assert ('"nudged"' in file.read_text(), '"live"' in file.read_text()) == (False, True)
    shutil.rmtree(journals)
    cli("prune")
    assert not file.exists()


@pytest.mark.parametrize("width", [40, 80, 120])
def test_names_stay_whole_and_stay_text_at_any_width(tmp_path, cli, monkeypatch, width):
    name, model = "django__django-11099.attempt-2", "claude-sonnet-4-5-20250929"
    finished(tmp_path, name, {**STUCK, "name": "stuck"}, model=model)
    finished(tmp_path, "\x1b[2J[red]")
    monkeypatch.setenv("COLUMNS", str(width))
    shown = cli("runs", tmp_path).stdout
    assert name in shown and model in shown and "\\x1b[2J[red]" in shown and "\x1b" not in shown
    assert all(
        len(line) <= width for line in shown.partition("\nRuns\n")[2].partition("2 runs")[0].splitlines()
    )


def verdicts(journals):
    return {run.run_id: run.success for run in read_runs(journals)}


def test_label_takes_many_runs_and_a_mistyped_one_changes_nothing(journals, cli):
    before = verdicts(journals)
    assert cli("label", journals, "live", "limitde", "pass").returncode == 2
    assert cli("label", journals, "live", "limited").returncode == 2
    assert verdicts(journals) == before
    assert cli("label", journals, "live", "limited", "FAIL").stdout == "live: fail\nlimited: fail\n"
    assert verdicts(journals) == {**before, "live": False, "limited": False}


def test_label_takes_a_file_and_does_not_make_a_dead_run_look_live(journals, cli, tmp_path):
    age(next(journals.glob("live.*")), 3600)
    (labels := tmp_path / "labels.csv").write_text("run_id,success\nlive,pass\nnudged,fail\n")
    assert len(cli("label", journals, "--labels", labels, "--json").stdout.splitlines()) == 2
    assert (verdicts(journals)["live"], verdicts(journals)["nudged"]) == (True, False)
    assert ids(cli, journals, "--state", "unfinished") == ["live"]


def test_replay_tells_what_happened_from_what_a_policy_would_do(tmp_path, cli):
    finished(tmp_path, "own", rule({"step": 1}, "nudge", name="early"))
    shown, steps = cli("replay", tmp_path).stdout, cli("replay", tmp_path, "--run", "own").stdout
    assert "really acted" in shown and "early: nudge" in shown and "early: nudge" in steps
    assert "stuck" not in shown + steps and "would" not in shown + steps
    plain, supposed = (
        json.loads(cli("replay", tmp_path, "--json", *more).stdout) for more in ([], ["--policy", "default"])
    )
    assert [[made["rule"] for made in each["interventions"]] for each in (plain, supposed)] == [
        ["early"],
        ["stuck"],
    ]
    assert supposed["fired"] == plain["fired"] == plain["interventions"]
    assert "a rule of default would act" in cli("replay", tmp_path, "--policy", "default").stdout
