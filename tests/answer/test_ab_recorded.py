import itertools
import json

import pytest

from guardrail import Guard, InputError
from guardrail.experiments.recorded import CONTROL, compare_recorded
from guardrail.testing import ScriptedModel, call

RESTART = {"rollback": {"to": "start", "note": False}}
FORK = {"from": "start", "note": False, "steps": "end", "branches": 2}
TASK = {"role": "user", "content": "Fix it."}


def messages(steps, command="cat file{}.py", answer="Done."):
    model = ScriptedModel([*(call("bash", command=command.format(i)) for i in range(steps - 1)), answer])
    made = [TASK]
    for _ in range(steps):
        made += model.step(made, lambda name, arguments: f"output of {arguments}")
    return made


def patch(line):
    return f"--- a/app.py\n+++ b/app.py\n@@ -1 +1 @@\n-old\n+{line}\n"


def policy(when, do, name="it", **keys):
    return {"name": name, "files": "none", "rules": [{"name": "rule", "when": when, "do": do}], **keys}


@pytest.fixture
def record(tmp_path):
    def write(runs, tasks=("task",)):
        lines = [
            {"run_id": f"{task}-{i}", "task_id": task, "success": success, "messages": made, **dict(*more)}
            for task in tasks
            for i, (success, made, *more) in enumerate(runs)
        ]
        (tmp_path / "runs.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return tmp_path / "runs.jsonl"

    return write


def test_a_stop_loses_the_runs_that_it_cuts_and_saves_their_tokens(record):
    runs = record(
        [(True, messages(2)), (True, messages(3)), (True, messages(6)), (False, messages(9))], "abc"
    )
    found = compare_recorded(runs, [policy({"step": 3}, "stop")])
    (comparison,) = found.comparisons
    assert (found.arms[CONTROL].passes, found.arms["it"].passes, found.arms["it"].steps.mean) == (
        9,
        6,
        11 / 4,
    )
    assert (comparison.fired, comparison.disrupted, comparison.verdict) == (6, 3, "hurts")
    assert comparison.token_change.value < -0.5


def test_a_restart_plays_another_run_of_the_task_and_pays_for_both(record):
    runs = record([(False, messages(9), {"cost": 1.0}), (True, messages(2), {"cost": 1.0})])
    found = compare_recorded(runs, [policy({"step": 4}, RESTART)])
    assert (found.arms["it"].passes, found.arms["it"].steps.mean, found.comparisons[0].recovered) == (2, 4, 1)
    assert 1 < found.arms["it"].cost.mean < 1.25
    assert list(found.arms["it"].pass_at_k) == [1]


def test_a_restart_never_borrows_another_models_run(record):
    runs = record(
        [(False, messages(9), {"model": "weak"})] * 2 + [(True, messages(2), {"model": "strong"})] * 2
    )
    assert compare_recorded(runs, [policy({"step": 4}, RESTART)]).comparisons[0].recovered == 0


@pytest.mark.parametrize(("majority_passes", "passes"), [(True, 3), (False, 0)])
def test_a_fork_chooses_by_its_selector_and_never_by_the_verdict(record, majority_passes, passes):
    runs = [(majority_passes, messages(3), {"patch": patch("same")})] * 2
    runs = record([*runs, (not majority_passes, messages(3), {"patch": patch("odd")})])
    found = compare_recorded(runs, [policy({"final": True}, {"fork": FORK})]).arms["it"]
    assert (found.passes, found.steps.mean) == (passes, 9)


def test_plain_retries_keep_the_rate_and_multiply_the_bill(record):
    runs = record([(i < 2, messages(3 + i)) for i in range(5)])
    found = compare_recorded(runs, [policy({"final": True}, {"fork": {**FORK, "select": []}})])
    assert (found.comparisons[0].difference.value, found.arms["it"].steps.mean) == (0, 15)


@pytest.mark.parametrize(
    "rules",
    [
        policy({"step": {"above": 3}}, [RESTART, "stop"]),
        policy({"loop": True}, RESTART, budget={"interventions": 1}),
        policy({"step": 4}, [RESTART, "stop"], budget={"extra_steps": 3}),
        policy({"final": True}, {"fork": {**FORK, "select": ["shortest"]}}),
        policy({"final": True}, {"fork": FORK}, budget={"extra_steps": 12}),
        policy({"step": 2}, {"fork": {**FORK, "steps": 3, "select": ["risk"]}}),
    ],
)
def test_a_spliced_trial_is_what_the_live_guard_makes_of_the_same_runs(record, rules):
    takes = [messages(2, answer="A"), messages(7, answer="B"), messages(9, "ls", "C")]

    def live(order):
        starts, owners = iter(order), {id(message): take for take in takes for message in take}

        def step(so_far, _):
            playing = next(starts) if len(so_far) == 1 else owners[id(so_far[-1])]
            return playing[len(so_far) : len(so_far) + 2]

        run = Guard({**rules, "on_error": "raise"}).run(step, [TASK])
        return run.steps, run.tokens, not run.stopped_by and run.messages[-1]["content"] == "B"

    def totals(order):
        return tuple(map(sum, zip(*(live(order[i:] + order[:i]) for i in range(3)), strict=True)))

    found = compare_recorded(record([(take is takes[1], take) for take in takes]), [rules]).arms["it"]
    spliced = round(found.steps.mean * 3), round(found.tokens.mean * 3), found.passes
    assert spliced in [totals([takes[0], *rest]) for rest in itertools.permutations(takes[1:])]


def test_nothing_restarts_across_a_call_that_cannot_be_undone(record):
    found = compare_recorded(
        record([(False, messages(5, "git push o b{}"))] * 2), [policy({"step": 3}, RESTART)]
    )
    assert found.comparisons[0].fired == 0
    assert any("held back in 2 trials" in note for note in found.notes)


@pytest.mark.parametrize(
    ("do", "named"),
    [
        ("nudge", "`nudge`"),
        (["stop", "edit_context"], "`edit_context`"),
        ({"rollback": {"note": False}}, "a rollback with `to: good`"),
        ({"rollback": {"to": "start"}}, "a rollback that leaves a note"),
        ({"fork": {**FORK, "from": "here"}}, "a fork with `from: here`"),
        ({"fork": {**FORK, "note": True}}, "a fork that leaves a note"),
        ({"fork": FORK}, "a fork that selects by `check`"),
    ],
)
def test_an_effect_that_recordings_cannot_show_is_refused_by_name(do, named):
    with pytest.raises(InputError, match=f"will not guess the effect of {named}"):
        compare_recorded("never read", [policy({"step": 1}, do, check="make test")])


def test_too_few_repeats_are_refused_and_unlabelled_runs_owned_up_to(record):
    runs = record([(True, messages(2)), (None, messages(2))])
    with pytest.raises(InputError, match=r"takes 2 runs of a task .* no task has more than 1"):
        compare_recorded(runs, [policy({"step": 1}, RESTART)])
    assert "Left out: 1 run without a label." in compare_recorded(runs, [policy({"step": 1}, "stop")]).notes


def test_a_task_that_the_classifier_saw_is_scored_without_it(record):
    task, guard = "django__django-11848", Guard("observe")
    runs, made = record([(True, messages(3))], [task]), messages(3)

    def first_risk(classifier):
        with Guard("observe", classifier=classifier).watch() as run:
            run.step(made[:3])
            return run.risk

    seen, unseen = first_risk(guard.classifier), first_risk(guard.classifier.without(task))
    between = policy({"step": 1, "risk": {"above": (seen + unseen) / 2}}, "stop")
    found = compare_recorded(runs, [between])
    assert "each is scored out of fold" in " ".join(found.notes)
    assert found.comparisons[0].fired == (unseen > seen)


def test_the_command_answers_gates_and_refuses(record, quick_cli, tmp_path):
    runs = record([(True, messages(2)), (True, messages(6))], "abcdef")
    for name, step in ("late", 9), ("early", 3):
        (tmp_path / f"{name}.yaml").write_text(json.dumps(policy({"step": step}, "stop")))
    done = quick_cli("ab", "--recorded", runs, "--policy", tmp_path / "late.yaml", "--json")
    assert json.loads(done.stdout)["arms"]["it"]["passes"] == 12
    (tmp_path / "base.json").write_text(done.stdout)
    gated = quick_cli(
        "ab", "--recorded", runs, "--policy", tmp_path / "early.yaml", "--gate", tmp_path / "base.json"
    )
    assert gated.returncode == 1 and "it hurts" in gated.stdout and "Gate failed" in gated.stdout
    refused = quick_cli("ab", "--recorded", runs, "--policy", "nudge")
    assert (refused.returncode, refused.stdout) == (2, "") and "`nudge`" in refused.stderr


def test_the_json_has_its_documented_keys(record, quick_cli, tmp_path):
    (tmp_path / "stop.yaml").write_text(json.dumps(policy({"step": 3}, "stop")))
    runs = record([(True, messages(2), {"cost": 1}), (True, messages(6), {"cost": 2})], "ab")
    found = json.loads(
        quick_cli("ab", "--recorded", runs, "--policy", tmp_path / "stop.yaml", "--json").stdout
    )
    about = {"format", "name", "design", "cost_unit", "control", "primary", "descriptions"}
    assert found.keys() == about | {"headline", "best", "arms", "comparisons", "notes", "tables", "gate"}
    assert (found["format"], found["best"].keys()) == (1, {"arm", "tied", "dearer"})
    arm = found["arms"]["it"]
    assert arm.keys() >= {
        "trials",
        "passes",
        "errors",
        "success",
        "tokens",
        "cost",
        "cost_per_solved",
        "tasks",
    }
    assert arm["success"].keys() == {"value", "low", "high"}
    assert arm["tokens"].keys() == {"mean", "sd", "p10", "median", "p90"}
    changes = {"difference", "cost_change", "token_change"}
    assert found["comparisons"][0].keys() >= changes | {"arm", "against", "verdict", "sentence", "rules"}
