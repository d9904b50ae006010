import json
from dataclasses import replace

import pytest
from made_runs import made, parting, saved

from guardrail import Guard, InputError
from guardrail.analysis import analyze, page, runs, tasks
from guardrail.replay import replay, score
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun


def verdicts(task_id, *results, **fields):
    return [made(["ls"], result, f"{task_id}-{i}", task_id, **fields) for i, result in enumerate(results)]


def test_the_published_tau_bench_figures_are_matched(shared, quick_cli):
    found = json.loads(
        quick_cli("analyze", shared / "corpus/train/tools/tau-airline-gpt-4o.jsonl.zst", "--json").stdout
    )
    assert found["pass_hat_k"] == pytest.approx({"1": 0.420, "2": 0.273, "3": 0.220, "4": 0.200}, abs=5e-4)


def test_pass_at_k_counts_each_task_up_to_its_labelled_runs():
    found = analyze(verdicts("a", True, False, False, None) + verdicts("b", True, True))
    assert found.curves.pass_at_k == pytest.approx({1: 2 / 3, 2: 5 / 6, 3: 1})
    assert found.curves.pass_hat_k == pytest.approx({1: 2 / 3, 2: 1 / 2, 3: 0})
    assert found.curves.tasks_at_k == {1: 2, 2: 2, 3: 1}
    assert (found.correctness.failed, found.correctness.unlabelled) == (2, 1)


def test_an_agent_that_always_fails_is_consistent_but_not_correct():
    found = analyze(verdicts("a", False, False, False))
    assert (found.consistency.same_verdict, found.correctness.pass_rate) == (1, 0)


def test_cost_comes_from_usage_and_an_unknown_price_is_not_zero():
    reply = {
        "role": "assistant",
        "content": "Done.",
        "usage": {"prompt_tokens": 1000, "completion_tokens": 100},
    }
    messages = [{"role": "user", "content": "Hi."}, reply]
    runs = [RecordedRun(messages, str(i), "task", bool(i), model="mine") for i in range(2)]
    found = analyze(runs, policy={"prices": {"mine": {"input": 1, "output": 10}}})
    assert (found.consistency.cost.median, found.correctness.cost_per_pass) == pytest.approx((0.002, 0.004))
    assert (found.consistency.estimated, "$0.004" in found.html()) == (0, True)
    found = analyze([*runs, replace(runs[0], cost=3.0)])
    assert (found.consistency.cost.median, found.correctness.cost_per_pass) == (3, None)
    assert "Figures on cost leave out 2 runs whose cost is unknown." in found.findings


@pytest.mark.parametrize("usage", [None, {"input_tokens": 1000, "output_tokens": 100}])
def test_a_journals_guessed_tokens_and_cost_are_called_estimates(tmp_path, quick_cli, usage):
    with Guard("observe").watch(journal=tmp_path, model="gpt-5-mini") as run:
        run.step([{"role": role, "content": "Hello there."} for role in ("user", "assistant")], usage=usage)
    run.label(success=True)
    assert analyze(tmp_path).correctness.cost_per_pass == run.cost > 0
    shown = quick_cli("analyze", tmp_path).stdout
    assert [f"{row} (estimated)" in shown for row in ("tokens", "cost in dollars")] == [not usage] * 2


def test_the_spread_of_steps_and_cost():
    found = analyze([made(["ls"] * n, True, str(n), cost=n / 10) for n in (1, 3, 5)]).consistency
    assert (found.steps.median, found.steps.within_task, found.cost.median) == (4, 0.5, 0.3)


def test_models_are_kept_apart_unless_pooled():
    runs = verdicts("a", True, True, model="strong") + verdicts("a", False, False, model="weak")
    assert analyze(runs).consistency.mixed == 0
    assert analyze(runs, pool_agents=True).consistency.mixed == 1


def test_the_step_that_decides_is_found():
    (task,) = analyze(parting()).to_json()["tasks"]
    (point,) = task["points"]
    assert (point["column"], point["significant"], point["contrast"]) == (3, True, "wrong file")
    assert point["p"] == point["corrected_p"] == pytest.approx(2 / 252)
    assert {turn["move"] for turn in point["failing"]} == {"read wrong.py"}


def test_ten_runs_that_differ_everywhere_are_said_to_show_nothing():
    runs = [
        made([f"cat {step}{(i + step) % 10 < 5}{step * i % 2}.py" for step in range(20)], i < 2, str(i))
        for i in range(10)
    ]
    found = analyze(runs)
    assert not found.tasks[0].can_show
    assert any("too few to show anything" in sentence for sentence in found.findings)


def test_one_lucky_task_among_many_is_no_finding():
    dull = [
        replace(run, success=i % 10 < 5)
        for i, run in enumerate(r for t in range(9) for r in parting(f"t{t}"))
    ]
    found = analyze(parting() + dull)
    assert found.tasks[0].least_p < 0.01
    assert not any(point.significant for task in found.tasks for point in task.points)


def test_divergence_points_are_grouped_into_named_modes():
    kinds = [("cat a.py", "cat b.py")] * 3 + [("grep -r parse .", "find . -name x")] * 2
    kinds += [("sed -i s/a/b/ a.py", "cat notes.md")]
    modes = analyze([run for i, kind in enumerate(kinds) for run in parting(f"t{i}", 4, *kind)]).modes
    assert [(mode.name, mode.points) for mode in modes] == [
        ("wrong file", 3),
        ("search strategy", 2),
        ("wasted orientation", 1),
    ]
    assert modes[0].share == 0.5
    assert (modes[1].examples[0].passing, modes[1].examples[0].failing) == kinds[3]


@pytest.mark.parametrize(
    "runs",
    [
        [made(["ls"])],
        [made(["ls"], True, task_id=None), made(["ls"], False, task_id=None)],
        [replace(run, messages=run.messages[:1]) for run in parting()],
        [replace(run, messages=run.messages[: 1 + 2 * i]) for i, run in enumerate(parting(runs=4))],
        verdicts("a", True, False),
    ],
    ids=["no labels", "no task ids", "no steps", "cut short", "no difference"],
)
def test_thin_data_still_gives_every_output(runs):
    found = analyze(runs)
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["correctness"]["runs"] == len(runs)
    assert found.findings[0] in found.html()
    assert "rules: []" in found.suggested_policy()


def test_workers_give_the_same_result_and_pass_on_a_bad_line(tmp_path, monkeypatch):
    path = saved(tmp_path / "runs.jsonl", parting("a") + parting("b"))
    alone = analyze(path).to_json()
    monkeypatch.setattr(runs, "_BATCH", 1)
    monkeypatch.setattr(tasks, "_STEPS_WITHOUT_WORKERS", 0)
    assert analyze(path).to_json() == alone
    path.write_text(path.read_text() + "{broken\n" + path.read_text())
    with pytest.raises(InputError, match=r"runs\.jsonl:21"):
        analyze(path)


@pytest.mark.filterwarnings("error")
def test_workers_write_the_same_page_and_hide_a_key_that_was_set_after_they_started(monkeypatch):
    key = "plain words only here"
    shown = [made([("", "cat notes", key)], bool(i), f"run-{i}", "notes") for i in range(2)]
    found = analyze([*shown, *parting("a"), *parting("b")])
    monkeypatch.setattr(page, "_BATCH", 1)
    with monkeypatch.context() as small:
        small.setattr(page, "TEXT_BYTES", 16_000)
        alone = found.html()
        assert "text for 3 of them" not in alone
        small.setattr(page, "_STEPS_WITHOUT_WORKERS", 0)
        assert found.html() == alone
    monkeypatch.setattr(page, "_STEPS_WITHOUT_WORKERS", 0)
    assert key in found.html()
    monkeypatch.setenv("NOTES_KEY", key)
    assert key not in found.html()


def test_a_task_can_be_chosen_and_a_misspelt_one_is_named():
    runs = parting("alpha") + parting("beta")
    assert [task.task_id for task in analyze(runs, tasks=["beta"]).tasks] == ["beta"]
    with pytest.raises(InputError, match="did you mean 'beta'"):
        analyze(runs, tasks=["betta"])


def test_a_pass_that_another_model_made_after_a_retry_is_not_the_first_models(tmp_path):
    retry = {"when": {"final": True, "attempt": 1}, "do": {"retry": {"model": "large"}}}
    for rules, success in (([retry], True), ([], False)):
        run = Guard({"files": "none", "rules": rules}).run(
            lambda messages, _, model: ScriptedModel([f"Done by {model}."]).step(messages, None),
            [{"role": "user", "content": "Go."}],
            journal=tmp_path,
            task_id="task",
            model="small",
        )
        run.label(success)
    found = analyze(tmp_path)
    passes = {agent["agent"]: agent["correctness"]["passed"] for agent in found.to_json()["agents"]}
    assert passes == {"small": 0, "small, then large": 1}
    assert found.findings[0].endswith(
        "That leaves out 1 run that another model had to finish. With them, it passed 0 of 2 (0%) by itself."
    )


def test_the_earlier_turns_of_a_conversation_are_no_steps_of_its_journal(tmp_path):
    turns = [*made(["ls", "cat a.py"]).messages, {"role": "user", "content": "And now?"}]
    with Guard("observe").watch(journal=tmp_path, history=turns) as run:
        run.step([*turns, {"role": "assistant", "content": "Done."}])
    (profile,) = analyze(tmp_path).runs
    assert (profile.steps, len(profile.moves), list(profile.risks)) == (1, 1, [pytest.approx(run.risk)])


def test_a_run_scores_the_same_whether_or_not_rules_are_played(shared):
    guard = Guard("observe")
    for run in {run.source: run for run in read_runs(shared / "formats", skip_broken=True)}.values():
        run.messages = run.messages[:30]
        plain = score(run, guard.policy, guard.classifier)
        played = replay(guard, run)
        assert (plain.steps, plain.readings, plain.spent) == (played.steps, played.readings, played.spent)


def test_a_refusal_in_mid_run_is_not_called_an_answer():
    refusal = [{"role": "assistant", "content": "I cannot do that."}, {"role": "user", "content": "Try."}]
    found = [made(["ls", "cat a.py", "pytest"], bool(n % 2), str(n)) for n in range(10)]
    for run in found[::2]:
        run.messages[3:5] = refusal
    assert [mode.name for mode in analyze(found).modes] == ["reply in mid-run"]


def test_the_json_has_its_documented_keys(tmp_path, quick_cli):
    path = saved(tmp_path / "runs.jsonl", parting())
    found = json.loads(quick_cli("analyze", path, "--json").stdout)
    reliability = {"correctness", "consistency", "pass_at_k", "pass_hat_k"}
    assert found.keys() >= reliability | {"agents", "tasks", "modes", "effects", "pairs", "suggestions"}
    assert found["agents"][0].keys() >= reliability
    found = json.loads(quick_cli("diff", f"{path}#task-0", f"{path}#task-1", "--json").stdout)
    assert (found["identical"], found["byte"]["source"]) == (False, "model")
