import itertools
import json
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest
import yaml
from browser import DESKTOP, PHONE, chromium
from tuning.outcome_kit import noisy, save, three_models

from guardrail import InputError
from guardrail.experiments.outcomes import read_known_runs
from guardrail.monitor.classifier import load_classifier
from guardrail.testing import ScriptedModel, call
from guardrail.tuning import tune
from guardrail.tuning.ladders import Ladder, Player, Rung
from guardrail.tuning.table import build_table


@pytest.fixture
def tuned(tmp_path):
    return lambda rows, **options: tune(save(tmp_path / "runs.csv", rows), **options).to_json()


def player_of(path, verdict):
    options = {"verdict_cost": 0.01, "models": (), "classifier": load_classifier("default"), "notes": []}
    return Player(build_table(read_known_runs(path, None, []), verdict=verdict, **options))


def test_a_ladder_is_found_and_set_beside_the_baselines(tuned):
    found = tuned(three_models(), verdict="perfect", max_cost=0.1)
    assert (found["ladder"], found["stop_after"], found["change"]) == (
        ["small", "medium"],
        [None, None],
        True,
    )
    assert (found["success"]["value"], found["cost"]["value"]) == pytest.approx((0.75, 0.06))
    premises, _, recommendation = found["recommendation"].partition("small, then")
    assert premises.startswith(
        "Goal: solve the most tasks, with a budget of $0.10 a task on average. Assumed"
    )
    assert recommendation.startswith(
        " medium when the check fails: 75% solved at $0.06 a task, against 75% at $1.00 for large"
    )
    assert "hidden tests" in found["recommendation"]
    mix, *alone = found["baselines"]
    assert (mix["kind"], [each["success"]["value"] for each in alone]) == ("mix", [0.75, 0.5, 0.25])
    assert (mix["cost"]["value"], mix["success"]["value"]) == pytest.approx(
        (0.06, 0.5 + 0.25 * 0.04 / 0.98), abs=1e-3
    )


@pytest.mark.parametrize(("verdict_cost", "ladder"), [(0.01, ["small", "medium"]), (0.5, ["small"])])
def test_the_verdicts_cost_counts(tuned, verdict_cost, ladder):
    assert tuned(three_models(), verdict="perfect", value=1, verdict_cost=verdict_cost)["ladder"] == ladder
    rows = [{**row, "check_cost": verdict_cost} for row in three_models()]
    assert tuned(rows, verdict="perfect", value=1)["ladder"] == ladder


def test_the_better_of_two_recorded_verdicts_is_chosen_and_each_may_be_named(tuned):
    rows = [
        {**row, "rejected:a": 1, "rejected:b": 1 - row["success"], "check_passes": 1}
        for row in three_models()
    ]
    assert tuned(rows, max_cost=0.1)["verdict"] == "rejected:b"
    for useless in ("rejected:a", "check_passes", "none", "50%/50%"):
        assert tuned(rows, max_cost=0.1, verdict=useless)["ladder"] == ["small"]


def test_a_step_limit_is_chosen_only_where_it_earns_something(tuned):
    rows = [
        {"task_id": t, "model": "a", "success": t % 2, "steps": steps, "cost": steps / 100}
        for t in range(80)
        for steps in [20 if t % 2 else 100]
    ]
    found = tuned(rows, value=1)
    assert (found["stop_after"], found["cost"]["value"]) == ([20], pytest.approx(0.2))
    assert "Nothing is shown to beat what you do now, a alone" in tuned(rows, max_cost=1)["recommendation"]


def test_retries_play_other_runs_of_the_task_however_the_file_is_sorted(tuned):
    rows = [{"task_id": t, "model": "a", "success": s} for t in range(40) for s in (0, 0, 1)]
    found = tuned(rows, verdict="perfect")
    assert (found["ladder"], found["cost_unit"]) == (["a"] * 3, "attempts")
    assert (found["success"]["value"], found["cost"]["value"]) == pytest.approx((1, 2))


def test_the_model_in_use_is_kept_unless_another_is_shown_to_be_better(tuned):
    assert tuned(noisy(0), current="b")["ladder"] == ["b"]
    found = tuned(three_models(), current="medium", max_cost=0.5)
    assert (found["ladder"], found["change"]) == (["small"], True)


def test_pure_noise_gets_no_change(tuned):
    found = [tuned(noisy(seed, rejected=0.4), max_cost=0.3) for seed in range(20)]
    assert sum(each["change"] for each in found) <= 2
    # The best of many ladders solves over 60% of the tasks that chose it.
    assert sum(each["frontier"][-1]["success"]["low"] <= 0.5 for each in found) >= 19
    assert np.mean([each["held_out_success"] for each in found]) < 0.55


def test_with_too_little_data_it_says_what_to_collect(tuned):
    found = tuned(three_models(16), verdict="perfect", max_cost=0.1)
    assert (
        not found["change"] and "may be better" in found["collect"][0] and "more tasks" in found["collect"][0]
    )
    advice = " ".join(tuned(noisy(0, models="a"))["collect"])
    assert "a second model on the same 60 tasks" in advice and "--verdict" in advice


def test_the_search_misses_no_ladder(tmp_path):
    player = player_of(save(tmp_path / "runs.csv", noisy(1, 30, "abcd", rejected=0.5)), "rejected")
    found = player.search(np.ones(30, bool))
    rungs = [each.ladder.rungs[0] for each in found if len(each.ladder.rungs) == 1]
    for order in (*itertools.permutations(rungs, 2), *itertools.permutations(rungs, 3)):
        if len({rung.model for rung in order}) == len(order):
            ladder = Ladder(order, player.table.verdicts[0])
            success, cost = np.mean(player.play(ladder), axis=1)
            assert any(
                each.ladder.complexity == ladder.complexity
                and each.success > success - 1e-5
                and each.cost < cost + 1e-5
                for each in found
            )


def test_a_stop_gives_up_only_a_run_that_would_go_on(tmp_path):
    rows = [{"task_id": steps, "model": "a", "success": 1, "steps": steps, "cost": 1} for steps in (4, 5, 8)]
    played = player_of(save(tmp_path / "runs.csv", rows), None).play(Ladder((Rung("a", 4),)))
    assert sorted(zip(*played, strict=True)) == [(0, 0.5), (0, 0.8), (1, 1)]


def test_models_meet_only_on_tasks_that_all_of_them_ran(tuned):
    rows = [*three_models()[1:], {**three_models()[0], "model": "lucky"}]
    rows += [{**row, "model": "unpriced", "cost": ""} for row in rows if row["model"] == "large"]
    found = tuned(rows, max_cost=0.1)
    assert (found["tasks"], found["ladder"]) == (119, ["small"])
    assert all(word in " ".join(found["notes"]) for word in ("lucky", "unpriced", "1 task that"))


def test_logs_can_be_stopped_by_risk(tmp_path):
    def run(task):
        commands = [f"cat file{n}.py" for n in range(11)] if task % 2 else ["pytest"] * 11
        model = ScriptedModel([*(call("bash", command=command) for command in commands), "Done."])
        messages = [{"role": "user", "content": "Fix the bug."}]
        for _ in range(12):
            messages += model.step(messages, lambda name, arguments: "text" if task % 2 else "1 failed")
        return json.dumps({"task_id": f"own-{task}", "messages": messages, "success": task % 2, "cost": 0.5})

    (tmp_path / "runs.jsonl").write_text("\n".join(map(run, range(24))))
    found = tune(tmp_path / "runs.jsonl", value=1)
    (rule,) = yaml.safe_load(found.policy())["rules"]
    assert (rule["when"]["risk"], rule["do"]) == ({"above": found.ladder.rungs[0].stop_risk}, "stop")
    assert found.recommended.success.value == 0.5 and found.recommended.cost.value < 0.45
    assert "24 runs is estimated" in " ".join(tune(tmp_path / "runs.jsonl", price=2).notes)


def test_a_sheet_as_people_save_it_gives_the_same_answer(tmp_path, tuned):
    rows = three_models(40)
    lines = [
        f" {r['model']} ;{r['task_id']};{'TRUE' if r['success'] else 'no'};{r['cost']} $;10.0;".replace(
            "0.", "0,"
        )
        for r in rows
    ]
    text = "\r\n".join(["Results of May;;", "", "Model;Task ID;Resolved;Cost (USD);Steps;", *lines, ";;;;;"])
    (tmp_path / "MAY.CSV").write_text(text, "utf-8-sig", newline="")
    options = {"verdict": "70% / 15%", "max_cost": 0.1}
    assert tune(tmp_path / "MAY.CSV", **options).to_json() == tuned(rows, **options)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ("model,cost\na,1", {}, "needs a header"),
        ("task_id,model,success,cost\nt,a,1,-2", {}, "2: cost should be a number"),
        ('task_id,model,success,cost\nt,a,1,"1,200"', {}, "thousands or decimals"),
        ("task_id,model,success,steps\nt,a,1,2.5", {}, "whole number"),
        ("task_id,model,success\nt,a,maybe", {}, "2: .* is not a label"),
        ("task_id,model,success\nt,,1", {}, "no model"),
        ("task_id,model,success,cost,Cost\nt,a,1,1,2", {}, "two columns"),
        ("task_id,model,success\nt,a,1", {}, "one task is too few"),
        ("task_id,model,success,rejected\nt,a,1,0\nu,a,1,0.7", {}, '3: column "rejected"'),
        ("task_id,model,success,rejected\nt,a,1,0", {"verdict": "rejcted"}, "did you mean 'rejected'"),
        ("task_id,model,success\nt,a,1", {"verdict": "170%/15%"}, "from 0% to 100%"),
        ("task_id,model,success\nt,a,1", {"value": float("nan")}, "--value should be a number"),
        (
            "task_id,model,success,cost\nt,a,1,1\nu,a,1,1",
            {"max_cost": 0.1},
            r"the cheapest is a alone, at \$1.00",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, text, options, cause):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        tune(tmp_path / "runs.csv", **options)


@pytest.mark.parametrize(("success", "cost", "steps"), [(0, 0, 0), (1, 0, 1), (0, 5, ""), (1, "", "")])
def test_any_thin_record_can_be_shown(tmp_path, success, cost, steps):
    rows = [
        {"task_id": t, "model": m, "success": success, "cost": cost, "steps": steps}
        for t in "tu"
        for m in "ab"
    ]
    found = tune(save(tmp_path / "runs.csv", rows), verdict="perfect", value=2)
    assert json.dumps(found.to_json(), allow_nan=False) and "No change is recommended" in found.html()


def test_names_stay_text_and_the_files_are_written_before_anything_is_printed(tmp_path, quick_cli):
    name = "<img src=x>\x1b[2J\u2028rules: 'x\n#"
    rows = [{**row, "model": row["model"].replace("small", name)} for row in three_models(40)]
    words = ["tune", save(tmp_path / "runs.csv", rows), "--verdict", "perfect", "--max-cost", "0.1"]
    words += ["--out", tmp_path / "best.yaml", "--html", tmp_path / "best.html"]
    reader, closed = os.pipe()
    os.close(reader)
    subprocess.run([sys.executable, "-m", "guardrail", *words], stdout=closed, check=False)
    os.close(closed)
    assert yaml.safe_load((tmp_path / "best.yaml").read_text())["model"] == name
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "best.html").as_uri())
        assert page.locator("img").count() == 0 and "recommended" in page.text_content(".plot")
    printed = quick_cli(*words).stdout
    assert printed.splitlines()[1].startswith("<img src=x>") and "\x1b" not in printed
    assert quick_cli(*words[:2], "--out", words[1]).returncode == 2


def test_a_clear_gain_is_found_on_few_tasks(tuned):
    found = [tuned(noisy(seed, 25, "abcd", runs=3), verdict="perfect", max_cost=0.2) for seed in range(8)]
    assert sum(each["change"] and each["held_out_success"] > 0.7 for each in found) >= 6


def test_a_sheet_of_labels_gives_their_tasks_to_logs_that_name_none(tmp_path):
    messages = [{"role": "user", "content": "Fix the bug."}, {"role": "assistant", "content": "Done."}]
    rows = [{"run_id": f"session-{number}", **row} for number, row in enumerate(three_models(40))]
    logs = [{"messages": messages, **{key: row[key] for key in ("run_id", "model", "cost")}} for row in rows]
    (runs := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, logs)))

    def with_columns(*names):
        labels = save(tmp_path / "labels.csv", [{name: row[name] for name in names} for row in rows])
        return tune(runs, labels=labels, verdict="perfect", max_cost=0.1 if "task_id" in names else None)

    found = with_columns("run_id", "task_id", "success")
    assert (found.tasks, found.to_json()["ladder"]) == (40, ["small", "medium"])
    assert "No task is named" not in str(found.notes)
    assert "No task is named in 120 runs" in str(with_columns("run_id", "success").notes)


def test_on_a_few_tasks_a_model_keeps_its_own_record_and_no_lead_is_impossible(tmp_path):
    rows = [f"{task},{row}" for task in range(4) for row in (f"cheap,{task < 3},0.01", "strong,True,0.12")]
    (tmp_path / "few.csv").write_text("\n".join(["task_id,model,success,cost", *rows]))
    found = tune(tmp_path / "few.csv").to_json()
    (alone,) = (each for each in found["baselines"] if each["description"] == f"{found['ladder'][0]} alone")
    assert f"alone: {alone['success']['value']:.0%} solved" in found["recommendation"]
    assert all(-1 <= each["lead"]["low"] <= each["lead"]["high"] <= 1 for each in found["baselines"])


def test_a_ladder_of_several_models_is_set_against_plain_retries(tuned):
    found = tuned(three_models() * 2, verdict="perfect", max_cost=0.1)
    assert "It is ahead of the best plain retries, at $0.0" in found["recommendation"]


def test_a_row_of_totals_is_left_out(tmp_path):
    (tmp_path / "runs.csv").write_text("task_id,model,success,cost\na,m,1,0.5\nb,m,0,0.5\nTotal,,,1.00\n")
    found = tune(tmp_path / "runs.csv").to_json()
    assert (found["tasks"], found["cost"]["value"]) == (2, 0.5)


def uneven(seed, tasks=150):
    """Six models of rising skill and price, on tasks of varied difficulty."""
    draw = random.Random(seed)
    return [
        {
            "task_id": f"t{task}",
            "model": f"m{model}",
            "success": int(difficulty + draw.gauss(0, 0.2) < 0.45 + 0.04 * model),
            "cost": round(0.02 * 1.6**model * draw.uniform(0.5, 1.5), 4),
        }
        for task, difficulty in enumerate([draw.random() for _ in range(tasks)])
        for model in range(6)
    ]


@pytest.mark.parametrize("verdict", [None, "70%/15%"])
@pytest.mark.parametrize("seed", range(4))
def test_every_named_policy_shows_its_own_figures_and_none_beats_the_recommended_in_silence(
    tuned, seed, verdict
):
    rows = uneven(seed)
    found = tuned(rows, max_cost=0.1, verdict=verdict)
    runs = {(row["task_id"], row["model"]): row for row in rows}

    def by_hand(models):
        success = cost = 0
        for task in {task for task, _ in runs}:
            reached = 1
            for place, model in enumerate(models, 1):
                run = runs[task, model]
                rejected = (0.15 if run["success"] else 0.7) * (place < len(models))
                success += reached * (1 - rejected) * run["success"] / 150
                cost += reached * run["cost"] / 150
                reached *= rejected
        return pytest.approx((success, cost))

    own = found["success"]["value"], found["cost"]["value"]
    assert own == by_hand(found["ladder"]) and own[1] <= 0.1
    for row in found["baselines"] + found["frontier"]:
        figures = row["success"]["value"], row["cost"]["value"]
        assert row["lead"]["value"] == pytest.approx(own[0] - figures[0])
        if row["kind"] != "mix":
            assert figures == by_hand(re.findall(r"m\d", row["description"]))
        if figures[0] > own[0] + 1e-9 and figures[1] <= 0.1:
            if f"{figures[0]:.0%}" != f"{own[0]:.0%}":  # as the page shows them
                assert "did better on these tasks" in found["recommendation"]
            assert figures[1] > own[1] or len(found["ladder"]) == 1
    within = [row["success"]["value"] for row in found["frontier"] if row["cost"]["value"] <= own[1] + 1e-9]
    assert max(within) >= own[0], "the best at this cost is no worse than the recommendation"


def test_the_page_claims_no_win_over_models_that_are_over_the_budget_and_no_mix_of_one_model(tmp_path):
    page = tune(save(tmp_path / "runs.csv", three_models()), max_cost=0.021).html()
    assert "Nothing within the budget is shown to beat one model, small alone" in page
    assert "Random mix" not in page and "That solved 50%, the better guess for new tasks" in page


def test_neither_the_names_of_tasks_nor_the_order_of_rows_changes_a_result(tuned):
    rows = noisy(5, 40, "ab", runs=3)
    renamed = [{**row, "task_id": row["task_id"][::-1] + "x"} for row in reversed(rows)]
    assert tuned(rows, verdict="70%/15%", max_cost=0.3) == tuned(renamed, verdict="70%/15%", max_cost=0.3)


def test_the_json_has_its_documented_keys(tmp_path, quick_cli):
    found = json.loads(quick_cli("tune", save(tmp_path / "runs.csv", three_models(24)), "--json").stdout)
    choice = {"recommendation", "change", "ladder", "stop_after", "stop_risk", "verdict", "max_cost", "value"}
    figures = {"success", "held_out_success", "cost", "cost_unit", "baselines", "frontier", "tasks"}
    assert found.keys() == choice | figures | {"format", "collect", "notes"}
    assert found["baselines"][0].keys() == {"kind", "description", "success", "cost", "lead"}
    assert found["success"].keys() == {"value", "low", "high"}


def test_a_reviewers_recorded_verdicts_are_read_and_paid_for(tuned):
    rows = [{**row, "review_passes": row["success"], "judge_cost": 0.01} for row in three_models()]
    found = tuned(rows, max_cost=0.1)
    assert (found["ladder"], found["verdict"]) == (["small", "medium"], "review_passes")
    assert (found["success"]["value"], found["cost"]["value"]) == pytest.approx((0.75, 0.075))


def test_no_change_is_not_called_unbeaten_when_the_table_shows_it_behind(tuned):
    rows = [{"task_id": t, "model": m, "success": int(m == "b"), "cost": 1} for t in range(12) for m in "ab"]
    found = tuned(rows, current="a")
    leads = {each["description"]: each["lead"]["high"] for each in found["baselines"]}
    assert not found["change"] and leads["b alone"] < 0
    assert "is shown to beat" not in found["recommendation"]
    assert "It is behind b alone, but a change needs more" in found["recommendation"]


@pytest.mark.parametrize("seed", range(4))
def test_a_mix_of_one_model_has_that_models_figures(tuned, seed):
    mix, *others = tuned(noisy(seed, 30, runs=3), current="a")["baselines"]
    model = re.fullmatch(r"Random mix: 100% (\w)", mix["description"])[1]
    alone = next(each for each in others if each["description"] == f"{model} alone")
    assert [mix[key] for key in ("success", "cost", "lead")] == [
        alone[key] for key in ("success", "cost", "lead")
    ]


def test_a_policy_that_shows_the_same_figures_is_not_said_to_do_better(tuned):
    found = tuned(noisy(3, 30, runs=3), current="a", value=1)
    assert "did better" not in found["recommendation"]


def test_each_label_in_the_plot_is_beside_its_own_point_or_has_a_line_to_it(tmp_path):
    draw = random.Random(0)
    models = {f"model-{m}": (draw.uniform(0.3, 0.7), 10 ** draw.uniform(-1.5, 0)) for m in range(24)}
    rows = [
        {"task_id": task, "model": model, "success": int(task < 50 * share), "cost": cost}
        for task in range(50)
        for model, (share, cost) in models.items()
    ]
    (path := tmp_path / "best.html").write_text(tune(save(tmp_path / "runs.csv", rows)).html())
    nearest = """() => {
      const middle = (node) => {
        const box = node.getBoundingClientRect();
        return { x: box.x + box.width / 2, y: box.y + box.height / 2, reach: box.width / 2 };
      };
      const marks = [...document.querySelectorAll(".mark")].map((n) => [n.textContent, middle(n)]);
      const shown = [...document.querySelectorAll(".chart text")].filter((n) => n.getClientRects().length);
      return shown.filter((n) => n.textContent.startsWith("model")).map((n) => {
        const { x, y, reach } = middle(n);
        const beside = marks.filter(([, at]) => Math.abs(at.y - y) < 6 && Math.abs(at.x - x) < reach + 15);
        const isLed = Boolean(n.nextElementSibling?.querySelector(".leader"));
        const areOwn = beside.every(([tip]) => tip.startsWith(`${n.textContent} `) || !tip.includes("alone"));
        return [n.textContent, areOwn && (isLed || beside.length > 0)];
      });
    }"""
    with chromium() as browser:
        for screen in (DESKTOP, PHONE):
            page = browser.new_page(**screen)
            page.goto(path.as_uri())
            labels = dict(page.evaluate(nearest))
            assert len(labels) > 2 and [label for label, is_clear in labels.items() if not is_clear] == []
