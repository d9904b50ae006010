import gzip
import json
import subprocess
from pathlib import Path

import pytest
from experiments.trial_kit import artifact, bash, command, experiment, model, rows, until, verdicts, write

from guardrail import InputError
from guardrail.experiments import ab
from guardrail.experiments.grading import check_task
from guardrail.experiments.plan import load_plan
from guardrail.experiments.sandbox import Sandbox
from guardrail.testing import Provider

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
DOUBLE = {
    "task_id": "Own/0",
    "prompt": 'TWO = 2\n\n\ndef double(n):\n    """Twice n."""\n',
    "entry_point": "double",
    "test": "def check(f):\n assert True\n assert f(0) == 0\n assert f(2) == 4\n assert f(31) == 62\n",
}


def test_every_shipped_task_fails_at_the_start_and_passes_with_its_solution():
    done = command("ab", BENCHMARKS / "repair.yaml", "--check-tasks", "--json")
    assert (done.exit_code, json.loads(done.stdout)) == (0, {"tasks": 20, "faults": {}})


@pytest.mark.parametrize(("last", "success"), [("n * TWO", True), ("n * n", False)])
def test_the_write_function_agent_sees_two_assertions_and_is_graded_on_all(tmp_path, last, success):
    (tmp_path / "own.jsonl.gz").write_bytes(gzip.compress(json.dumps(DOUBLE).encode()))
    block = (
        "Here:\n```python\ndef double(n):\n    return {}\n```\nUse it so:\n```python\ndouble(1)\n```".format
    )
    policy = {
        "check": "python test_visible.py",
        "rules": [{"when": {"step": 3}, "do": {"rollback": {"to": "good"}}}],
    }
    script = ["Hello!", block("n\nexit(0)"), block("n"), block("n + 1"), block(last)]
    with Provider(script) as provider:
        arms, agent = {"control": "none", "rollback": {"policy": policy}}, {"kind": "write-function"}
        ab(
            experiment(
                tmp_path, provider, [], tasks="own.jsonl.gz", agent=agent, arms=arms, limits={"steps": 4}
            )
        )
    told = [request.json["messages"][-1]["content"] for request in provider.requests]
    assert "No python code block" in told[1] and "exited while" in told[2] and "assert f(2) == 4" in told[3]
    assert len(provider.requests[4].json["messages"]) == 3
    assert not any("f(31)" in request.body.decode() for request in provider.requests)
    assert verdicts(tmp_path / "e.results") == {
        ("Own/0", 1, "control"): False,
        ("Own/0", 1, "rollback"): success,
    }


@pytest.mark.parametrize("ending", ["\n```", "```", "```\nThat doubles it.", ""])
def test_the_write_function_agent_takes_code_however_its_fence_ends(tmp_path, ending):
    write(tmp_path, {"own.jsonl": json.dumps(DOUBLE)})
    with Provider([f"```python\ndef double(n):\n    return 2 * n{ending}"]) as provider:
        options = {"agent": {"kind": "write-function"}, "arms": ["none"], "limits": {"steps": 1}}
        ab(experiment(tmp_path, provider, [], tasks="own.jsonl", **options))
    assert verdicts(tmp_path / "e.results") == {("Own/0", 1, "none"): True}


def test_a_function_may_have_any_name(tmp_path):
    named = json.dumps(DOUBLE | {"canonical_solution": "    return 2 * n\n"}).replace("double", "solution")
    write(tmp_path, {"own.jsonl": named})
    plan = load_plan(experiment(tmp_path, None, [], tasks="own.jsonl"))
    assert check_task(plan, plan.tasks[0], Sandbox()) == ""


def test_every_humaneval_task_loads_and_subsets_do_not_overlap(shared):
    def ids(**subset):
        tasks = {"path": shared / "tasks/HumanEval.jsonl.gz", **subset}
        plan = load_plan({"tasks": tasks, "agent": {"model": "openai:m"}, "arms": {"control": None}})
        return [task.id for task in plan.tasks]

    assert len(ids()) == 164 and ids(limit=40) + ids(offset=40) == ids()
    assert ids(only=["HumanEval/1?"], skip="HumanEval/1[1-8]") == ["HumanEval/10", "HumanEval/19"]


def test_mini_swe_agent_works_on_a_swe_bench_task_and_the_harness_reports_come_back(tmp_path):
    def git(*arguments):
        line = ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments]
        return subprocess.run(line, cwd=clone, capture_output=True, text=True, check=True).stdout.strip()

    write(clone := tmp_path / "clones/own/lib", {"lib.py": "VALUE = 0\n"})
    git("init"), git("add", "."), git("commit", "-m", "Start")
    base = git("rev-parse", "HEAD")
    git("commit", "--allow-empty", "-m", "The later fix")
    task = {
        "instance_id": "own__lib-1",
        "problem_statement": "Make it 42.",
        "repo": "own/lib",
        "base_commit": base,
    }
    write(tmp_path, {"swe.jsonl": json.dumps(task)})
    submit = bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
    script = [
        "No call.",
        bash("pwd; git log --all --format=%s; echo 1 > new"),
        bash("echo 2 > other"),
        submit,
    ]
    with Provider([*script, bash("sed -i s/0/42/ lib.py"), submit]) as provider:
        policy = {"rules": [{"when": {"step": 2}, "do": {"rollback": {"to": 1}}}]}
        arms = {"control": "none", "rollback": {"policy": policy}}
        tasks, agent = {"path": "swe.jsonl", "clones": "clones"}, {"kind": "mini-swe-agent"}
        answer = ab(
            file := experiment(tmp_path, provider, [], tasks=tasks, agent=agent, arms=arms, reproducible=True)
        )
    assert not provider.refused and len(provider.requests) == 6
    assert json.loads(provider.requests[2].json["messages"][-1]["content"])["output"] == "/testbed\nStart\n"
    results = tmp_path / "e.results"
    assert set(verdicts(results).values()) == {None}
    assert any("SWE-bench harness" in note for note in answer.notes)

    prediction = json.loads((results / "predictions/rollback/trial-1/predictions.jsonl").read_text())
    assert (prediction["instance_id"], prediction["model_name_or_path"]) == ("own__lib-1", "rollback.trial-1")
    write(tmp_path, {"fix.patch": prediction["model_patch"]})
    git("apply", tmp_path / "fix.patch")
    assert git("status", "--short").split() == ["M", "lib.py", "??", "new"]

    reports = {
        "control.trial-1.mine.json": {"resolved_ids": [], "unresolved_ids": ["own__lib-1"]},
        "rollback.trial-1.mine.json": {"resolved_ids": ["own__lib-1"], "unresolved_ids": []},
        "renamed.json": {"resolved_ids": ["own__lib-1"], "unresolved_ids": []},
    }
    write(tmp_path, {name: json.dumps(report) for name, report in reports.items()})
    with pytest.raises(InputError, match="must keep its name"):
        ab(file, labels=[tmp_path / name for name in reports])
    ab(file, labels=[tmp_path / name for name in reports][:2])
    assert [row["success"] for row in rows(results).values()] == [False, True]


DOCKER = """#!/bin/bash
# Stands in for the docker program: a container is a copy of the folder `image`.
cd "$(dirname "$0")"; echo "$@" | head -1 >> log
case $1 in
  run) cp -a image "$4"; echo "$4" ;;
  exec) exec bwrap --unshare-all --tmpfs / $(printf -- '--ro-bind-try %s %s ' /{usr,bin,lib,lib64}{,}) \\
      --dev /dev --proc /proc --tmpfs /tmp --bind "${@: -4:1}" /testbed bash -c "${@: -1}" ;;
esac
"""


def test_each_swe_bench_trial_gets_a_container_of_its_image_with_no_network(tmp_path):
    task = {"instance_id": "own__lib-1", "problem_statement": "easy", "repo": "own/lib", "base_commit": "0"}
    write(tmp_path, {"docker": DOCKER, "image/answer.txt": "0\n", "swe.jsonl": json.dumps(task)})
    (tmp_path / "docker").chmod(0o755)
    commit = "git init; git add .; git -c user.name=t -c user.email=t@example.com commit -m a; touch built"
    subprocess.run(commit, shell=True, cwd=tmp_path / "image", capture_output=True, check=True)
    with Provider(model) as provider:
        tasks = {"path": "swe.jsonl", "environment": {"executable": str(tmp_path / "docker")}}
        ab(experiment(tmp_path, provider, [], tasks=tasks, trials=2, arms=["none"]))
    started = [line for line in (tmp_path / "log").read_text().splitlines() if line.startswith("run")]
    assert len(started) == 2 and all(
        "--network none" in line and "own_1776_lib-1" in line for line in started
    )
    patch = artifact(tmp_path / "e.results", "none", "own__lib-1", 2)["patch"]
    assert patch.endswith("-0\n+42\n") and "built" not in patch
    until(lambda: (tmp_path / "log").read_text().count("\nstop ") >= 2)


@pytest.mark.parametrize("line", [r"b\r\nc\rd\r\n", r"caf\351\r\n"])
def test_a_prediction_holds_the_agents_bytes_and_the_task_may_name_its_image(tmp_path, line):
    task = {
        "instance_id": "a-1",
        "problem_statement": "x",
        "repo": "a/b",
        "base_commit": "0",
        "image": "own:7",
    }
    files = {"image/a.txt": "a\r\n", "image/.gitattributes": "*.txt diff\n", "swe.jsonl": json.dumps(task)}
    write(tmp_path, {"docker": DOCKER, **files})
    (tmp_path / "docker").chmod(0o755)
    commit = "git init; git add .; git -c user.name=t -c user.email=t@example.com commit -m a"
    subprocess.run(commit, shell=True, cwd=tmp_path / "image", capture_output=True, check=True)
    with Provider([bash(f"printf '{line}' >> a.txt"), "Done."]) as provider:
        tasks = {"path": "swe.jsonl", "environment": {"executable": str(tmp_path / "docker")}}
        ab(experiment(tmp_path, provider, [], tasks=tasks, arms=["none"]))
    assert " own:7 " in (tmp_path / "log").read_text()
    prediction = json.loads((tmp_path / "e.results/predictions/none/trial-1/predictions.jsonl").read_text())
    subprocess.run(
        ["git", "apply"], input=prediction["model_patch"].encode(), cwd=tmp_path / "image", check=True
    )
    assert (tmp_path / "image/a.txt").read_bytes() == b"a\r\n" + subprocess.check_output(["printf", line])
