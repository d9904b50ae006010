import shutil
import sys
import threading
import time

import pytest
from experiments.trial_kit import (
    NUDGE,
    ROLLBACK,
    SOLVE,
    artifact,
    bash,
    commands_in,
    experiment,
    model,
    rows,
    write,
)
from structlog.testing import capture_logs

from guardrail.agent.model import ModelError
from guardrail.experiments import ab
from guardrail.testing import Provider
from guardrail.trajectory.readers import read_runs
from guardrail.workspace import prune


def run(tmp_path, script=model, **changes):
    with Provider(script) as provider:
        answer = ab(experiment(tmp_path, provider, **changes), tmp_path / "out")
    assert not provider.refused
    found = rows(tmp_path / "out")
    assert not any(row.get("error") for row in found.values())
    return answer, {(task, arm): row for (task, _, arm), row in found.items()}, provider.requests


def test_arms_share_their_steps_until_a_rule_fires(tmp_path):
    arms = {"control": "none", "nudge": {"policy": NUDGE}, "rollback": {"policy": ROLLBACK}}
    prices = {"input": 1e6, "output": 1e6}
    answer, found, requests = run(tmp_path, arms=arms, agent={"prices": prices})
    assert {key: (row["success"], row["steps"], row.get("shared", 0)) for key, row in found.items()} == {
        ("easy", "control"): (True, 2, 0),
        ("easy", "nudge"): (True, 2, 2),
        ("easy", "rollback"): (True, 2, 2),
        ("hard", "control"): (False, 5, 0),
        ("hard", "nudge"): (True, 5, 3),
        ("hard", "rollback"): (True, 5, 3),
    }
    assert len(requests) == 2 + 5 + 2 + 2
    assert "11 model calls stood for 21" in answer.notes[0]
    assert found["easy", "nudge"]["tokens"] == found["easy", "control"]["tokens"]
    nudged, control, rolled = (
        artifact(tmp_path / "out", arm, "hard") for arm in ("nudge", "control", "rollback")
    )
    assert nudged["messages"][:8] == control["messages"][:8]
    assert nudged["files"]["notes.txt"][1] == "0\n1\n2\n"
    assert list(rolled["files"]) == ["answer.txt"]
    assert not prune(0, None, None), "a trial leaves no saves behind"
    labelled = {run.run_id: run.success for run in read_runs([tmp_path / "out/journals/control"])}
    assert labelled == {"control.easy.1": True, "control.hard.1": False}


def test_a_paired_arm_is_billed_as_if_it_had_run_alone(tmp_path):
    agent = {"calls": "native"}
    _, paired, _ = run(tmp_path / "a", agent=agent, reproducible=True)
    _, alone, requests = run(tmp_path / "b", agent=agent, reproducible=True, paired=False)
    assert len(requests) == 2 + 2 + 5 + 5
    for key, row in paired.items():
        assert (row["steps"], row["success"]) == (alone[key]["steps"], alone[key]["success"])
        assert abs(row["tokens"] - alone[key]["tokens"]) <= 3  # the server's own call ids vary in length


def test_a_fork_goes_on_from_the_shared_files_and_its_check_runs_in_the_sandbox(tmp_path):
    fork = {"branches": 2, "from": 1, "steps": "end", "hints": ["first", "second"], "select": "check"}
    check = 'test "$PWD" = /workspace && grep -qx 42 answer.txt'
    policy = {"check": check, "rules": [{"when": {"step": 3}, "do": {"fork": fork}}]}

    def script(messages):
        if "first" in str(messages[-1]):
            return "I give up."
        return model(messages)

    _, found, _ = run(tmp_path, script, names=["hard"], arms={"control": "none", "fork": {"policy": policy}})
    assert found["hard", "fork"]["success"]
    assert artifact(tmp_path / "out", "fork", "hard")["files"]["notes.txt"][1] == "0\n1\n"


def test_a_rule_on_elapsed_time_sees_the_time_of_the_shared_steps(tmp_path):
    def slow(messages):
        time.sleep(0.3 * (len(messages) == 2))
        return model(messages)

    policy = {"rules": [{"when": {"elapsed": {"above": 0.3}}, "do": "stop", "name": "slow"}]}
    _, found, _ = run(tmp_path, slow, names=["hard"], arms={"control": "none", "stop": {"policy": policy}})
    stopped = found["hard", "stop"]
    assert (stopped["outcome"], stopped["steps"], stopped["shared"]) == ("stopped by slow", 1, 1)
    assert stopped["seconds"] >= 0.3


def test_an_arm_may_change_the_model_the_prompt_and_the_sampling(tmp_path):
    other = {"model": "openai:other", "prompt": "Be bold.", "sampling": {"temperature": 1}}
    agent = {"sampling": {"temperature": 0, "top_p": 0.5}}
    _, _, requests = run(tmp_path, names=["easy"], agent=agent, arms={"control": "none", "other": other})
    sent = [request.json for request in requests[::2]]
    assert [(r["model"], r["temperature"], r["top_p"]) for r in sent] == [
        ("scripted", 0, 0.5),
        ("other", 1, 0.5),
    ]
    assert sent[1]["messages"][0]["content"].startswith("Be bold.")


def test_limits_end_a_trial_and_what_it_did_is_still_graded(tmp_path):
    for name, limits in {"step": {"steps": 1}, "token": {"tokens": 10}, "time": {"seconds": 0.5}}.items():
        script = lambda _, name=name: bash(SOLVE + "; sleep 600" * (name == "time"))  # noqa: E731
        _, found, _ = run(tmp_path / name, script, names=["easy"], limits=limits)
        assert {(row["outcome"], row["steps"], row["success"]) for row in found.values()} == {
            (f"{name} limit", 1, True)
        }


def test_plain_retries_spend_the_matched_arms_extra_tokens_and_hear_nothing_from_a_guard(tmp_path):
    fork = {"branches": 4, "from": "start", "steps": "end", "note": False, "select": "shortest"}
    policy = {"rules": [{"when": {"final": True, "step": 5}, "do": {"fork": fork}}]}
    starts = []

    def script(messages):  # after the control and four branches, the second plain retry succeeds
        starts.extend([1] * (len(messages) == 2))
        if len(starts) == 7 and not commands_in(messages):
            return bash(SOLVE)
        return model(messages)

    arms = {"control": "none", "fork": {"policy": policy}, "retries": {"retries": "fork"}}
    answer, found, _ = run(tmp_path, script, names=["hard"], arms=arms)
    retries = found["hard", "retries"]
    assert (retries["success"], retries["steps"], len(retries["fired"])) == (True, 5 + 5 + 2, 2)
    assert retries["tokens"] < found["hard", "fork"]["tokens"]
    assert commands_in(artifact(tmp_path / "out", "retries", "hard")["messages"]) == [SOLVE]
    assert "until a check passes, within what fork spent" in answer.descriptions["retries"]
    assert len(answer.comparisons) == 3
    assert "nothing left to retry with" not in str(answer.notes)


def test_a_note_says_when_plain_retries_are_only_the_control_again(tmp_path):
    policy = {"rules": [{"when": {"step": 1}, "do": "stop"}]}
    arms = {"control": "none", "stop": {"policy": policy}, "again": {"retries": "stop"}}
    answer, found, _ = run(tmp_path, names=["hard"], arms=arms)
    assert found["hard", "again"]["tokens"] == found["hard", "control"]["tokens"]
    assert "again had nothing left to retry with in 1 of the 1 trials where stop acted" in str(answer.notes)


def test_plain_retries_that_never_pass_cost_the_same_on_average(tmp_path):
    reply = "{'role': 'assistant', 'content': 'No. ' * 50 * len(messages)}"
    (tmp_path / "giving_up.py").write_text(
        f"step = lambda messages, _: [{reply}]\ngrade = lambda *_: False\n"
    )
    policy = {"rules": [{"when": {"final": True}, "do": {"nudge": "Go on."}, "times": 1}]}
    arms = {"control": "none", "nudge": {"policy": policy}, "retries": {"retries": "nudge"}}
    tasks = [{"task_id": "hard", "instruction": "This one is hard."}]  # with no check, no attempt passes
    own = {"agent": {"kind": "giving_up:step"}, "graders": {"function": "giving_up:grade"}}
    ab(experiment(tmp_path, None, [], tasks=tasks, arms=arms, trials=10, **own))
    spent = {
        arm: [r["tokens"] for r in rows(tmp_path / "e.results").values() if r["arm"] == arm] for arm in arms
    }
    assert sum(spent["nudge"]) > 2.5 * sum(spent["control"])
    assert abs(sum(spent["retries"]) / sum(spent["nudge"]) - 1) < 0.1


def test_branches_run_in_turn_and_a_fault_in_one_is_an_error_and_no_lost_branch(tmp_path):
    folders = []

    def step(messages, workspace, trial):
        folders.append(workspace)
        if trial.step == 3:
            raise ModelError("the provider is down")
        return [{"role": "assistant", "content": "Done."}]

    fork = {"from": "start", "branches": 3, "steps": "end", "parallel": True}
    policy = {"rules": [{"when": {"final": True}, "do": {"fork": fork}, "times": 1}]}
    given = {"tasks": [{"task_id": "t", "instruction": "Do it."}], "agent": step}
    given["graders"] = {"function": lambda *_: True}
    given["arms"] = {"control": "none", "fork": {"policy": policy}}
    assert ab(given, tmp_path / "out").arms["fork"].errors == 1
    assert len(folders) == 3 and len(set(folders)) == 1


def test_a_step_of_your_own_that_hangs_meets_the_time_limit_and_one_that_exits_is_an_error(tmp_path):
    released = threading.Event()

    def step(messages, workspace):
        if "hard" in messages[0]["content"]:
            sys.exit(3)
        (workspace / "answer.txt").write_text("42\n")
        released.wait(120)

    experiment(tmp_path, None)
    arms = {"control": "none", "nudge": {"policy": NUDGE}}
    ab(
        {"tasks": tmp_path / "tasks", "agent": step, "arms": arms, "limits": {"seconds": 0.1}},
        tmp_path / "out",
    )
    released.set()
    easy, hard = (rows(tmp_path / "out")[task, 1, "control"] for task in ("easy", "hard"))
    assert (easy["outcome"], easy["success"]) == ("time limit", True)
    assert hard["success"] is None
    assert hard["error"].startswith(f"RuntimeError: the function called sys.exit(3) (at {__file__}:")


@pytest.mark.parametrize("source", ["the task", "a Makefile"])
def test_an_automatic_check_serves_the_policy_and_its_plain_retries(tmp_path, source):
    if source == "a Makefile" and not shutil.which("make"):
        pytest.skip("needs make")
    rule = {"when": {"final": True, "check_passes": True}, "do": {"nudge": "Look again. " * 200}}
    policy = {"check": "auto", "rules": [{**rule, "times": 1}]}
    arms = {"control": "none", "again": {"policy": policy}, "retries": {"retries": "again"}}
    with Provider(model) as provider, capture_logs() as logs:
        file = experiment(tmp_path, provider, names=["easy"], arms=arms)
        if source == "a Makefile":
            files = {"task.yaml": "test: sh grade.sh", "files/Makefile": "test:\n\tgrep -qx 42 answer.txt\n"}
            write(tmp_path / "tasks/easy", files)
        ab(file, tmp_path / "out")
    fired = {arm: len(row.get("fired", ())) for (_, _, arm), row in rows(tmp_path / "out").items()}
    assert fired == {"control": 0, "again": 1, "retries": 0}  # it has tokens to spend, but the check passes
    assert "with your rights" not in str(logs)


def test_the_answer_does_not_call_an_arm_paired_that_shared_no_steps(tmp_path):
    arms = {"control": "none", "other": {"policy": {"model": "other", "rules": []}}}
    answer, _, _ = run(tmp_path / "apart", names=["easy"], arms=arms)
    assert answer.design == "independent"
    answer, _, _ = run(tmp_path / "mixed", names=["easy"], arms={**arms, "nudge": {"policy": NUDGE}})
    assert answer.design == "paired" and "does not hold for other, which" in answer.html()
