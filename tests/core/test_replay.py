import json
from dataclasses import replace
from itertools import islice

import pytest
from scripts import TASK, bash, guard_with, play, rule

from guardrail import Guard
from guardrail.replay import replay
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import spans


@pytest.fixture
def runs(tmp_path):
    stuck, _ = play(Guard("observe"), [*[bash("cat \x1b[2J[red]missing")] * 4, "Gave up."])
    records = [
        {
            "run_id": "stuck",
            "success": False,
            "model": "own",
            "started": "2026-01-02T03:04:05",
            "messages": stuck.messages,
        },
        {"run_id": "quick", "messages": [TASK, {"role": "assistant", "content": "Done."}]},
    ]
    (file := tmp_path / "runs.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def sample(shared, each):
    return (
        run for file in sorted(shared.glob("corpus/*/*/*.zst")) for run in islice(read_runs([file]), each)
    )


def test_json_has_a_line_for_each_run(runs, quick_cli):
    stuck, quick = map(json.loads, quick_cli("replay", runs, "--json").stdout.splitlines())
    assert list(stuck) == ["run_id", "risk", "alarm_step", "symptoms", "interventions"]
    assert (len(stuck["risk"]), stuck["symptoms"][0]["name"], quick["interventions"]) == (5, "loop", [])
    assert [(made["rule"], made["action"]) for made in stuck["interventions"]] == [("stuck", "nudge")]


def test_the_summary_shows_alarms_by_model_and_by_day_and_no_label_is_no_failure(runs, quick_cli):
    shown = quick_cli("replay", runs).stdout
    assert "Scored 2 runs (1 failing, 1 unlabelled), 6 steps." in shown
    assert all(part in shown for part in ("own *", "2026-01-02", "stuck: nudge"))


def test_one_run_is_shown_step_by_step_and_its_text_stays_text(runs, quick_cli):
    shown = quick_cli("replay", runs, "--run", "stuck").stdout
    assert "cat \\x1b[2J[red]missing" in shown
    assert "\x1b" not in shown
    assert quick_cli("replay", runs, "--run", "other").returncode == 2


def test_a_broken_line_is_named_by_number(runs, quick_cli):
    runs.write_text(runs.read_text() + "{oops\n" + runs.read_text())
    ran = quick_cli("replay", runs)
    assert (ran.returncode, ran.stderr.startswith(f"{runs}:3: ")) == (2, True)


def test_fed_step_by_step_a_real_run_gives_the_risks_of_replay_and_fires_at_its_alarm_step(shared):
    guard = guard_with(rule({"alarm": True}, "stop"), turns="many", false_alarms=0.3, self_calibrate=False)
    alarms = 0
    for recorded in sample(shared, 5):
        replayed, run, risks = replay(guard, recorded), guard.watch(), []
        opening, *steps = spans(recorded.messages)
        messages = opening.messages
        for span in steps:
            messages = run.step(messages + span.messages)
            risks.append(run.risk)
        assert risks == replayed.risk
        assert [made.step for made in run.interventions] == [replayed.alarm_step][: bool(replayed.alarm_step)]
        alarms += bool(replayed.alarm_step)
    assert alarms > 5


def test_cutting_a_real_run_short_changes_nothing_before_the_cut(shared):
    guard = Guard("nudge")
    for recorded in sample(shared, 2):
        whole, parts = replay(guard, recorded), spans(recorded.messages)
        half = len(parts) // 2
        cut = replay(
            guard, replace(recorded, messages=[m for span in parts[: half + 1] for m in span.messages])
        )
        assert cut.readings == whole.readings[:half]
        assert cut.interventions == [made for made in whole.interventions if made.step <= half]
