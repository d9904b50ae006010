"""`ab --recorded` on retries, ladders and recorded verdicts, and the arm that it names."""

import json
import os
import subprocess
import sys

import pytest
from tuning.outcome_kit import save, three_models

from guardrail import Guard, InputError, register
from guardrail.experiments.answer import answer
from guardrail.experiments.figures import Trial
from guardrail.experiments.recorded import CONTROL, compare_recorded
from guardrail.tuning import tune

FAILS = {"final": True, "check_passes": False}
LADDER = {
    "name": "ladder",
    "model": "openai:small",
    "check": "make test",
    "rules": [{"when": FAILS, "times": 1, "do": {"retry": {"model": "medium"}}}],
}
LARGE = {"name": "large", "model": "large"}


@pytest.fixture
def runs(tmp_path):
    return save(tmp_path / "runs.csv", three_models())


def test_a_ladder_meets_its_first_model_and_any_other_arm(runs):
    found = compare_recorded(runs, [LADDER, LARGE], verdict="perfect").comparing("ladder", "large")
    figures = {name: (arm.success.value, round(arm.cost.mean, 6)) for name, arm in found.arms.items()}
    assert figures == {CONTROL: (0.5, 0.02), "ladder": (0.75, 0.06), "large": (0.75, 1)}
    assert (found.comparisons[-1].against, found.comparisons[-1].difference.value) == ("large", 0)
    assert found.headline == (
        "Choose ladder, which ties with large in success, and costs less:"
        " ladder solves 75% at $0.08 per solved task; large solves 75% at $1.33 per solved task."
    )
    assert any("hidden tests" in note for note in found.notes)
    assert compare_recorded(runs, [LADDER], verdict="none", model="large").arms[CONTROL].passes == 90


def test_a_simulated_verdict_turns_down_its_shares(tmp_path):
    runs = save(tmp_path / "runs.csv", three_models(1000))
    (found,) = compare_recorded(runs, [LADDER], verdict="70%/15%").comparisons
    assert (found.recovered / 250, found.disrupted / 500) == pytest.approx((0.7, 0.15), abs=0.08)


@pytest.mark.parametrize(("limits", "steps", "passes"), [({"steps": 15}, 10, 60), ({"cost": 0.009}, 5, 0)])
def test_limits_hold_as_they_do_live(runs, limits, steps, passes):
    arm = compare_recorded(runs, [{**LADDER, "limits": limits}], verdict="perfect").arms["ladder"]
    assert (arm.steps.mean, arm.passes) == (steps, passes)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (LADDER, "needs `check_passes`, which is not recorded"),
        ({"rules": [{"before": {"tool": "bash"}, "do": "stop"}]}, "a `before` rule"),
        ({"model": "smal"}, "did you mean 'small'"),
        ({"rules": [{"when": {"loop": True}, "do": "stop"}]}, "takes transcripts"),
        ({"rules": [{"when": {"step": 2}, "do": "retry"}]}, "takes 2 runs of a task"),
        ({"rules": [{"when": {"step": 2}, "do": {"retry": {"note": True}}}]}, "a retry with a note"),
        ({"rules": [{"when": {"step": 2}, "do": {"switch_model": "large"}}]}, "`switch_model`"),
    ],
)
def test_what_the_record_cannot_show_is_refused(runs, policy, cause):
    with pytest.raises(InputError, match=cause):
        compare_recorded(runs, [policy])


def test_the_verdicts_and_costs_in_journals_are_used(tmp_path):
    register.judge("mine")(lambda attempt: attempt.answer == "Right.")
    policy = {
        "name": "again",
        "judge": "mine",
        "files": "none",
        "prices": {"m": {"input": 1000, "output": 0}},
        "rules": [{"when": {"final": True, "rejected": True}, "times": 1, "do": "retry"}],
    }
    recording = {**policy, "rules": [{"when": {"final": True, "rejected": True}, "do": "stop"}]}
    for task in range(24):
        for reply in ("Right.", "Wrong."):
            with Guard(recording).watch(journal=tmp_path, task_id=f"t{task}", model="m") as run:
                messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": reply}]
                run.step(messages, usage={"input_tokens": 100, "output_tokens": 5})
            run.label(reply == "Right.")
    arm = compare_recorded(tmp_path, [policy]).arms["again"]
    assert (arm.success.value, arm.cost.mean, arm.estimated) == (1, pytest.approx(0.15), 0)
    found = tune(tmp_path).to_json()
    assert (found["ladder"], found["verdict"], found["cost"]["value"]) == (
        ["m", "m"],
        "rejected",
        pytest.approx(0.15),
    )


def trials(arm, solved, cost, **fields):
    return [Trial(arm, f"t{task}", 0, task < solved, 1, 100, cost, **fields) for task in range(60)]


def test_the_headline_names_the_arm_that_solves_most_or_says_that_arms_tie():
    clear = answer(trials("a", 20, 0.1) + trials("b", 50, 1.0), control="a")
    assert clear.headline.startswith("Choose b, which solves most: b solves 83.3% at $1.20 per solved task")
    close = answer(trials("a", 10, 0.1) + trials("b", 50, 1.0) + trials("c", 49, 1.0), control="a")
    assert close.headline.startswith("b and c tie") and close.to_json()["best"]["arm"] is None


def test_estimates_are_called_estimates_wherever_they_appear():
    found = answer(trials("a", 20, None, estimated=True) + trials("b", 50, None), control="a")
    assert (
        "an estimated 300 tokens" in found.headline and "~300" in found.html() and "~120" not in found.html()
    )
    assert found.to_json()["arms"]["a"]["estimated"] == 60 and "estimated from the text" in found.notes[-1]


def test_the_page_is_written_before_anything_is_printed(runs, tmp_path, quick_cli):
    for policy in (LADDER, LARGE):
        (tmp_path / f"{policy['name']}.yaml").write_text(json.dumps(policy))
    words = ["ab", "--recorded", runs, "--verdict", "perfect", "--compare", "ladder", "large"]
    words += ["--policy", tmp_path / "ladder.yaml", "--policy", tmp_path / "large.yaml"]
    reader, closed = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "guardrail", *words, "--html", tmp_path / "answer.html"]
    subprocess.run(command, stdout=closed, check=False)
    os.close(closed)
    assert "ladder against large" in (tmp_path / "answer.html").read_text()
    assert quick_cli(*words).stdout.startswith("Choose ladder")


def test_an_arm_that_starts_with_another_model_is_not_called_the_same_run_as_its_control(tmp_path):
    rows = [f"t{task},{model},{task % 2}" for task in range(4) for model in "ab"]
    (file := tmp_path / "runs.csv").write_text("\n".join(["task_id,model,success", *rows]))
    found = compare_recorded(file, [{"name": "other", "model": "b"}], model="a")
    assert (found.design, found.comparisons[0].recovered) == ("independent", None)
    assert "The arms ran apart" in found.html()
