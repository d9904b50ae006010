import gzip
import json
import os
import shutil
import threading
from collections import Counter
from pathlib import Path

import pytest
from experiments.trial_kit import (
    NUDGE,
    bash,
    command,
    experiment,
    interrupt,
    model,
    rows,
    sleeping,
    start,
    until,
    verdicts,
    wait_for_sleep,
    write,
)

from guardrail import GuardrailError, InputError
from guardrail.experiments import ab
from guardrail.testing import Provider

SAMPLE = Path(__file__).parents[1] / "formats/1/experiment"


def test_a_killed_experiment_goes_on_without_repeating_or_losing_a_trial(tmp_path):
    stuck = threading.Event()
    stuck.set()

    def script(messages):
        return bash("sleep 7302") if stuck.is_set() and "[guardrail]" in str(messages) else model(messages)

    with Provider(script) as provider:
        file = experiment(tmp_path, provider, trials=2)
        (temporary := tmp_path / "temporary").mkdir()
        for end in (interrupt, lambda process: (process.kill(), process.communicate())):
            process = start("ab", file, "--jobs", 1, env={**os.environ, "TMPDIR": str(temporary)})
            wait_for_sleep(process, 7302)
            with pytest.raises(InputError, match="another `guardrail ab`"):
                ab(file)
            end(process)
            until(lambda: not sleeping(7302), 5)
            assert process.returncode == -9 or (process.returncode == 130 and not os.listdir(temporary))
        with (tmp_path / "e.results/trials.jsonl").open("a") as lines:
            lines.write('{"trial": {"arm": "nud')
        stuck.clear()
        done = command("ab", file, "--json", "--html", tmp_path / "answer.html")
    assert json.loads(done.stdout)["control"] == "control" and (tmp_path / "answer.html").exists()
    expected = {
        (t, n, a): (t, a) != ("hard", "control")
        for t in ("easy", "hard")
        for n in (1, 2)
        for a in ("control", "nudge")
    }
    assert verdicts(tmp_path / "e.results") == expected
    assert len(provider.requests) == 2 * (2 + 5 + 2) + 2  # and the two calls that were cut short


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("seed", {"seed": 1}),
        ("trials", {"trials": 2}),
        ("limits", {"limits": {"steps": 9}}),
        ("arms", {"arms": {"control": "none", "nudge": {"policy": {**NUDGE, "false_alarms": 0.2}}}}),
        ("arms", {"agent": {"sampling": {"temperature": 1}}}),
        ("tasks", {"names": ["easy", "easy too"]}),
    ],
)
def test_a_changed_definition_is_refused_by_name(tmp_path, part, change):
    with Provider(["Done."]) as provider:
        ab(experiment(tmp_path, provider, ["easy"]))
        before = (tmp_path / "e.results/trials.jsonl").read_bytes()
        with pytest.raises(InputError, match=rf"definition has changed since these results \({part}\)"):
            ab(experiment(tmp_path, provider, **{"names": ["easy"], **change}))
    assert (tmp_path / "e.results/trials.jsonl").read_bytes() == before


def test_the_two_small_files_are_enough_to_answer_from_another_folder_at_new_prices(tmp_path):
    with Provider(model) as provider:
        ab(experiment(tmp_path / "a", provider))
    shutil.copytree(
        tmp_path / "a", tmp_path / "b", ignore=shutil.ignore_patterns("artifacts", "recordings", "journals")
    )
    answer = ab(experiment(tmp_path / "b", None, agent={"prices": {"input": 1, "output": 5}}))
    assert any("3 artifacts are missing" in note for note in answer.notes)
    assert "cost" in json.dumps(answer.to_json()["arms"]["nudge"])
    assert verdicts(tmp_path / "a/e.results") == verdicts(tmp_path / "b/e.results")


def test_an_infrastructure_error_is_retried_counted_apart_and_tried_again_later(tmp_path):
    calls, down = Counter(), {"broken"}

    def step(messages, workspace, trial):
        calls[trial.task_id] += 1
        if trial.task_id in down or (trial.task_id == "flaky" and calls["flaky"] == 1):
            raise ConnectionError("no route")
        write(workspace, {"answer.txt": "42\n"})
        return [{"role": "assistant", "content": "Done."}]

    experiment(tmp_path, None, ["broken", "flaky"])
    given = {
        "tasks": tmp_path / "tasks",
        "agent": step,
        "arms": {"control": None, "nudge": {"policy": NUDGE}},
    }
    answer = ab(given, tmp_path / "out")
    found = rows(tmp_path / "out")
    assert calls == {"broken": 3, "flaky": 2}
    assert (found["flaky", 1, "control"]["success"], found["flaky", 1, "control"]["retried"]) == (True, 1)
    for arm in ("control", "nudge"):
        assert found["broken", 1, arm]["success"] is None and "no route" in found["broken", 1, arm]["error"]
    assert any("no route" in note for note in answer.notes)
    down.clear()
    ab(given, tmp_path / "out")
    assert calls == {"broken": 4, "flaky": 2}
    assert set(verdicts(tmp_path / "out").values()) == {True}


def test_a_busy_provider_costs_one_request_and_a_dead_one_ends_the_experiment_early(tmp_path):
    with Provider(model) as provider:
        provider.fail(429, 503)
        ab(experiment(tmp_path / "a", provider, ["easy"]))
        assert rows(tmp_path / "a/e.results")["easy", 1, "control"]["retried"] == 2
        provider.fail(*[401] * 100)
        with pytest.raises(GuardrailError, match=r"no trial has worked.*401"):
            ab(experiment(tmp_path / "b", provider, ["easy"], trials=100), jobs=1)
    assert len(provider.requests) == 4 + 8


def test_a_transcript_that_outgrows_the_model_is_the_agents_failure(tmp_path):
    def script(messages):
        if len(messages) > 2:
            raise OverflowError("This model's maximum context length is 4096 tokens.")
        return bash("true")

    with Provider(script) as provider:
        ab(experiment(tmp_path, provider, ["hard"]))
    assert {(row["outcome"], row["success"]) for row in rows(tmp_path / "e.results").values()} == {
        ("context full", False)
    }


def test_results_of_an_earlier_release_are_reported_though_a_policy_has_changed(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    file = tmp_path / "e.yaml"
    file.write_text(file.read_text().replace("Think again.", "Think anew."))
    lines = tmp_path / "e.results/trials.jsonl"
    lines.write_text(lines.read_text().replace('"steps":', '"trouble": "alarm", "trouble_step": 1, "steps":'))
    answer = ab(file)
    assert answer.arms["nudge"].passes == 2 and "the arms have changed since" in answer.notes[0]
    assert answer.arms["control"].failures.by_trouble == {}, "an alarm is no symptom"


def test_results_never_go_into_a_folder_of_other_files(tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        ab(experiment(tmp_path, None), tmp_path / "tasks")


def test_results_of_format_1_open_and_regrade_and_a_newer_format_is_refused(tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    stored = verdicts(tmp_path / "e.results")
    assert sorted(stored.values()) == [False, True, True, True]
    assert ab(tmp_path / "e.yaml").to_json() == ab(tmp_path / "e.yaml", regrade=True).to_json()
    write(tmp_path, {"e.results/experiment.json": '{"format": 2}'})
    with pytest.raises(InputError, match="format 2 needs a newer guardrail"):
        ab(tmp_path / "e.yaml")


AGENT = """
{}
    return [{{"role": "assistant", "content": "Done."}}]
"""


@pytest.mark.parametrize(
    ("start", "helper"),
    [
        ("import {0}_words\ndef step(messages, workspace):", "{0}_words"),
        ("def step(messages, workspace):\n    from {0}_lib import first", "{0}_lib.inner.second"),
        (
            "import importlib\ndef step(messages, workspace):\n    importlib.import_module('{0}_words')",
            "{0}_words",
        ),
    ],
)
def test_a_changed_module_that_the_agent_imports_is_refused_by_name(tmp_path, start, helper):
    name = f"agent{abs(hash(start))}"
    files = {
        f"{name}.py": AGENT.format(start.format(name)),
        f"{name}_words.py": "WORD = 1",
        f"{name}_lib/first.py": "import json, yaml\nfrom .inner.second import WORD",
        f"{name}_lib/inner/second.py": "WORD = 1",
        "unused.py": "",
    }
    write(tmp_path, files)
    file = experiment(tmp_path, None, ["easy"], agent={"kind": f"{name}:step"})
    ab(file)
    write(tmp_path, {"unused.py": "WORD = 2"})
    ab(file)
    write(tmp_path, {helper.format(name).replace(".", "/") + ".py": "WORD = 2"})
    with pytest.raises(InputError, match=rf"these results \(module {helper.format(name)}\)"):
        ab(file)


KEY = "sk-ant-" + "Zq7" * 12


def files_with_the_key(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    texts = {path: (gzip.open if path.suffix == ".gz" else open)(path, "rb").read() for path in files}
    return {path.relative_to(folder).parts[0] for path, text in texts.items() if b"Zq7Zq7" in text}


def test_a_key_is_stored_nowhere_and_the_recording_still_plays_back(tmp_path):
    script = [bash(f"echo {KEY} | tee .env"), bash("rm .env"), f"The key is {KEY}."]
    graders = {"command": f"echo {KEY}; false"}
    with Provider(script) as provider:
        file = experiment(tmp_path, provider, ["easy"], arms=["none"], graders=graders, reproducible=True)
        answer = ab(file)
    assert not files_with_the_key(tmp_path / "e.results") and not any("key" in note for note in answer.notes)
    assert ab(file, tmp_path / "again", playback=tmp_path / "e.results").arms["none"].steps.mean == 3


def test_a_key_in_the_agents_files_is_graded_as_it_is_and_never_stored(tmp_path):
    with Provider([bash(f"echo {KEY} > .env"), "Done."] * 2) as provider:
        file = experiment(tmp_path, provider, ["easy"], graders={"command": f"grep -q {KEY} .env"})
        assert [arm.passes for arm in ab(file).arms.values()] == [1, 1]
        assert not files_with_the_key(tmp_path / "e.results")
        assert ab(file, regrade=True).arms["control"].passes == 1

        # With another grader, the stored files would get a false grade. So the trial is run again.
        file = experiment(tmp_path, provider, ["easy"], graders={"command": f"grep -qx {KEY} .env"})
        with pytest.raises(GuardrailError, match="held a key, which was not stored"):
            ab(file, regrade=True)
        assert len(provider.requests) == 2
        assert [arm.passes for arm in ab(file).arms.values()] == [1, 1]
    assert len(provider.requests) == 4


def test_a_password_from_the_tasks_own_file_is_not_stored_and_still_graded_again(tmp_path):
    write(tmp_path, {"tasks/easy/files/settings.py": f'API_KEY = "{KEY}"\n'})
    with Provider([bash("echo DEBUG = 1 >> settings.py"), "Done."]) as provider:
        ab(experiment(tmp_path, provider, ["easy"], graders={"command": "false"}))
    assert not files_with_the_key(tmp_path / "e.results")
    grader = f"grep -q {KEY} settings.py && grep -q DEBUG settings.py"
    answer = ab(experiment(tmp_path, None, ["easy"], graders={"command": grader}), regrade=True)
    assert answer.arms["control"].passes == 1


def test_no_arm_goes_on_from_a_redacted_recording(tmp_path):
    def script(messages):
        return bash(f"echo {KEY} > .env") if len(messages) < 7 else "Done."

    with Provider(script) as provider:
        file = experiment(tmp_path, provider, ["easy"], graders={"command": f"grep -q {KEY} .env"})
        ab(file)
        lines = tmp_path / "e.results/trials.jsonl"
        lines.write_text("".join(line for line in lines.read_text().splitlines(True) if "nudge" not in line))
        assert ab(file).arms["nudge"].passes == 1
