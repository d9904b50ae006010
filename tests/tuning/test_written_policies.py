"""A written policy does what tune forecast: live, with a scripted agent, and in `ab --recorded`."""

from pathlib import Path

import pytest
from tuning.outcome_kit import noisy, save, three_models

from guardrail import Guard, Policy
from guardrail.experiments.outcomes import read_known_runs
from guardrail.experiments.recorded import compare_recorded
from guardrail.monitor.classifier import load_classifier
from guardrail.testing import Provider, ScriptedModel, call
from guardrail.tuning import tune
from guardrail.tuning.ladders import Ladder, Player, Rung
from guardrail.tuning.policy_file import policy_text
from guardrail.tuning.table import build_table

TASK = [{"role": "user", "content": "Set VALUE to 42."}]


def written(folder, text):
    (folder / "tuned.yaml").write_text(text)
    return folder / "tuned.yaml"


def run_live(policy, folder, scripts):
    """`scripts` gives, for each model, the number of edits that it makes and the value that it writes."""
    (project := folder / "project").mkdir()
    (project / "app.py").write_text("VALUE = 42\n")
    (project / "test_app.py").write_text("import app\n\n\ndef test_value():\n    assert app.VALUE == 42\n")
    called = []

    def step(messages, workspace, model):
        called.append(model)
        edits, value = scripts[model]
        Path(workspace, "app.py").write_text(f"VALUE = {value}  # by {model}\n")
        reply = call("bash", command=f"edit {len(messages)}") if len(messages) < 2 * edits else "Done."
        return ScriptedModel(lambda _: reply).step(messages, lambda *_: "ok")

    run = Guard(Policy.load(policy).model_copy(update={"on_error": "raise"})).run(
        step, TASK, workspace=project
    )
    return run, called, (project / "app.py").read_text()


@pytest.mark.parametrize("verdict", ["perfect", "rejected:gpt-5-mini"])
def test_the_written_ladder_runs_as_it_is(tmp_path, monkeypatch, verdict):
    rows = [{**row, verdict: 1 - row["success"]} for row in three_models(40)]
    found = tune(save(tmp_path / "runs.csv", rows), verdict=verdict, max_cost=0.1)
    with Provider(["The value is wrong.\nVerdict: reject", "Verdict: accept"]) as judge:
        monkeypatch.setenv("OPENAI_BASE_URL", judge.openai_url)
        scripts = {"small": (1, 7), "medium": (1, 42)}
        run, called, source = run_live(written(tmp_path, found.policy()), tmp_path, scripts)
    assert (called, source) == (["small"] * 2 + ["medium"] * 2, "VALUE = 42  # by medium\n")
    assert run.outcome == "finished" and len(judge.requests) == 2 * verdict.startswith("rejected")


def test_each_attempt_has_its_own_step_limit(tmp_path):
    ladder = Ladder((Rung("a", 3), Rung("b", 2), Rung("c", 4)))
    policy = written(tmp_path, policy_text(ladder, "tuned", "default", []))
    run, called, _ = run_live(policy, tmp_path, dict.fromkeys("abc", (200, 1)))
    assert ("".join(called), run.stopped_by) == ("aaabbcccc", "attempt-3-too-long")


@pytest.mark.parametrize("verdict", ["rejected", "regression", "check_passes", "loop", "perfect", "none"])
@pytest.mark.parametrize(
    "rungs",
    [
        (Rung("a", 6),),
        (Rung("a"), Rung("b"), Rung("c")),
        (Rung("b", 8), Rung("a", 5), Rung("c")),
    ],
)
def test_tune_and_ab_play_a_ladder_alike(tmp_path, verdict, rungs):
    columns = dict.fromkeys(["rejected", "regression", "check_passes", "loop"], 0.4)
    runs = save(tmp_path / "runs.csv", noisy(3, 40, **columns))
    options = {"verdict_cost": None, "models": (), "classifier": load_classifier("default"), "notes": []}
    table = build_table(read_known_runs(runs, None, []), verdict=verdict, **options)
    ladder = Ladder(rungs, table.verdicts[0]) if len(rungs) > 1 else Ladder(rungs)
    policy = written(tmp_path, policy_text(ladder, "tuned", "default", []))
    arm, played = compare_recorded(runs, [policy], verdict=verdict).arms["tuned"], Player(table).play(ladder)
    assert (arm.success.value, arm.cost.mean) == pytest.approx((played.success.mean(), played.cost.mean()))


@pytest.mark.parametrize("name", ["GPT 5 (high)", "4.10", "no", "qwen3:8b", "模型 {x}", "a\nb: c"])
def test_a_policy_loads_whatever_its_models_are_called(tmp_path, name):
    rows = [{**row, "model": row["model"].replace("medium", name)} for row in three_models(24)]
    rows = [{**row, f"rejected:{name}": 1 - row["success"]} for row in rows]
    found = tune(save(tmp_path / "runs.csv", rows), max_cost=0.1)
    assert Policy.load(written(tmp_path, found.policy())).agent_models == ["small", name]
