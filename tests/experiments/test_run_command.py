import json
import os
import subprocess

import needs
import pytest
import yaml
from experiments.trial_kit import bash, command, interrupt, sleeping, start, until, wait_for_sleep, write

from guardrail import GuardrailError
from guardrail.testing import Provider, Reply, call
from guardrail.trajectory.readers import read_runs


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


def arguments(provider, folder, model="openai:m", policy=None):
    url = provider.openai_url if model.startswith("openai") else provider.anthropic_url
    (file := folder.parent / "policy.yaml").write_text(yaml.safe_dump(policy or {"rules": []}))
    return ["run", "Do it.", "--model", model, "--base-url", url, "--workspace", folder, "--policy", file]


def run(provider, folder, *more, typed=None, **options):
    return command(*arguments(provider, folder, **options), *more, typed=typed)


def at_step(step, action, **more):
    return {"rules": [{"when": {"step": step}, "do": action}], **more}


@pytest.mark.parametrize("model", ["openai:m", "anthropic:m"])
@pytest.mark.parametrize("fenced", [False, True])
def test_a_rollback_undoes_the_agents_files_and_the_provider_accepts_every_request(folder, model, fenced):
    say = (lambda command: f"Next.\n```bash\n{command}\n```") if fenced else bash
    with Provider([say("touch wrong"), say("touch right"), "All done."]) as provider:
        flags = ["--yes", "--json", "--journal", folder.parent / "journal", *["--fenced"] * fenced]
        done = run(provider, folder, *flags, model=model, policy=at_step(1, {"rollback": {"to": "start"}}))
    result = json.loads(done.stdout)
    assert (result["outcome"], result["answer"], result["steps"]) == ("finished", "All done.", 3)
    assert [i["action"] for i in result["interventions"]] == ["rollback"]
    assert os.listdir(folder) == ["right"]
    assert not provider.refused
    assert all(("tools" in request.json) != fenced for request in provider.requests)
    assert not any(b'"usage"' in request.body for request in provider.requests)
    (journaled,) = read_runs([folder.parent / "journal"])
    assert journaled.run_id == result["run_id"]


def test_tokens_are_the_providers_own_count(folder):
    with Provider([bash("true"), "Done."]) as provider:
        result = json.loads(run(provider, folder, "--yes", "--json").stdout)
    read = sum(len(json.dumps(request.json["messages"])) // 4 for request in provider.requests)
    replies = [provider.requests[1].json["messages"][2]], [{"role": "assistant", "content": "Done."}]
    assert result["tokens"] == pytest.approx(read + sum(len(json.dumps(r)) // 4 for r in replies), abs=1)


def test_after_an_edit_anthropic_is_told_to_drop_bound_thinking(folder):
    script = [Reply(calls=[bash(f"seq {n}00")], thinking=f"Thought {n}.") for n in (1, 2, 3)]
    with Provider([*script, "Done."]) as provider:
        run(
            provider, folder, "-y", model="anthropic:m", policy=at_step(3, {"edit_context": {"keep_last": 1}})
        )
    assert not provider.refused
    assert [b"drop_block" in request.body for request in provider.requests] == [False, False, False, True]


def test_it_asks_before_each_command_and_shows_escape_codes_as_text(folder):
    with Provider([bash("touch a # \x1b[2K"), bash("touch b"), "Done."]) as provider:
        done = run(provider, folder, typed="n\ny\n")
    assert os.listdir(folder) == ["b"]
    assert "did not allow" in provider.requests[1].json["messages"][-1]["content"]
    assert "touch a # \\x1b[2K" in done.stderr


def test_with_nobody_to_ask_nothing_runs(folder):
    with Provider([bash("touch a")]) as provider, pytest.raises(GuardrailError, match="--yes"):
        run(provider, folder, typed="")
    assert not os.listdir(folder)


def test_a_wrong_call_and_a_slow_command_are_answered_and_the_step_limit_ends_the_run(folder):
    script = [Reply(calls=[call("python", code="1"), bash("a\0b"), bash("echo begun; sleep 60")])]
    with Provider([*script, bash("true")]) as provider:
        done = run(provider, folder, "-y", "--json", "--timeout", 1, "--max-steps", 2)
    wrong, nul, slow = (message["content"] for message in provider.requests[1].json["messages"][-3:])
    assert "only tool is bash" in wrong and "NUL" in nul and "timed out" in slow
    assert json.loads(done.stdout)["outcome"] == "step limit"


def test_a_busy_server_is_asked_again_and_a_refusal_is_not(folder):
    with Provider(["Done."]) as provider:
        provider.fail(429, 500)
        assert run(provider, folder).stdout.strip() == "Done."
        provider.fail(401)
        with pytest.raises(GuardrailError, match="401"):
            run(provider, folder)
    assert len(provider.requests) == 4


def test_without_a_sandbox_it_refuses_until_the_user_opts_out(folder, monkeypatch):
    needs.confine_by("", monkeypatch)
    with Provider([bash("echo key=$OPENAI_API_KEY > seen"), "Done."]) as provider:
        with pytest.raises(GuardrailError, match=r"no sandbox.*--no-sandbox"):
            run(provider, folder, "-y")
        assert not provider.requests
        run(provider, folder, "-y", "--no-sandbox")
    assert (folder / "seen").read_text() == "key=\n"


def branching(line):
    fork = {"branches": 2, "from": "here", "steps": "end", "parallel": True, "hints": ["port", "starboard"]}

    def script(messages):
        if len(messages) == 2:
            return bash("true")
        if messages[-1]["role"] == "user":
            return bash(line.format(side=messages[-1]["content"].split()[-1]))
        return "Done."

    return script, at_step(1, {"fork": fork}, check="ls star*")


def test_absolute_paths_in_a_parallel_branch_reach_its_own_copy(folder):
    script, policy = branching(f"touch {folder}/{{side}}")
    with Provider(script) as provider:
        run(provider, folder, "-y", policy=policy)
        assert os.listdir(folder) == ["starboard"]
        with pytest.raises(GuardrailError, match="absolute paths"):
            run(provider, folder, "-y", "--no-sandbox", policy=policy)


def test_a_parallel_branch_reads_git_and_large_ignored_folders_and_cannot_write_to_them(folder):
    write(folder, {".gitignore": "big\n", **{f"big/{n}": "lent" for n in range(1001)}})
    commit = "git init; git add .; git -c user.name=t -c user.email=t@example.com commit -m First"
    subprocess.run(commit, shell=True, cwd=folder, capture_output=True, check=True)
    script, policy = branching("(git log --format=%s; cat big/0) > {side}; rm big/0")
    with Provider(script) as provider:
        run(provider, folder, "-y", policy=policy)
    assert (folder / "starboard").read_text() == "First\nlent"
    assert (folder / "big/0").exists()


def test_cancelling_parallel_branches_leaves_no_process_and_no_copy(folder):
    script, policy = branching("touch {side}; setsid sleep 7301 & sleep 7301")
    with Provider(script) as provider:
        process = start(*arguments(provider, folder, policy=policy), "-y")
        wait_for_sleep(process, 7301, count=4)
        _, errors = interrupt(process)
    assert process.returncode == 130 and "Traceback" not in errors
    until(lambda: not sleeping(7301), 5)
    until(lambda: not os.listdir(os.path.join(os.environ["GUARDRAIL_HOME"], "runs")), 30)  # `rm` may go on


def test_the_policy_chooses_the_model_and_the_cost_is_reported(folder):
    prices = {name: {"input": 2, "output": 2} for name in ("first", "second")}
    policy = at_step(1, {"switch_model": "second"}, model="first", prices=prices)
    with Provider([bash("true"), "Done."]) as provider:
        result = json.loads(run(provider, folder, "--yes", "--json", policy=policy).stdout)
    assert [request.json["model"] for request in provider.requests] == ["first", "second"]
    assert (result["cost"], result["estimated"]) == (pytest.approx(result["tokens"] * 2e-6), False)


def test_a_denied_command_is_not_run(folder):
    policy = {"rules": [{"before": {"matches": "forbidden"}, "do": "deny"}]}
    with Provider([bash("touch forbidden"), bash("touch allowed"), "Done."]) as provider:
        run(provider, folder, "--yes", policy=policy)
        with pytest.raises(GuardrailError, match="--fenced cannot see a call before it runs"):
            run(provider, folder, "--yes", "--fenced", policy=policy)
    assert os.listdir(folder) == ["allowed"] and not provider.refused


@pytest.mark.parametrize(
    ("edit", "check", "verdict", "code"),
    [
        ("touch more", "test -f needed", "accepted", 0),
        ("rm needed", "test -f needed", "rejected", 1),
        ("touch more", "false", "unchecked", 3),
        ("ls", "test -f needed", "unchanged", 0),
    ],
)
def test_the_verdict_of_a_given_check_is_the_exit_code(folder, edit, check, verdict, code):
    (folder / "needed").touch()
    with Provider([bash(edit), "Done.", "Done."]) as provider:
        done = run(provider, folder, "-y", "--json", "--check", check)
    result = json.loads(done.stdout)
    assert (done.exit_code, result["verdict"], result["evidence"]["status"]) == (code, verdict, verdict)


def test_a_limit_on_cost_ends_the_run_with_1_and_is_refused_for_a_model_with_no_price(folder):
    with Provider([bash("ls"), bash("ls"), "Done."]) as provider:
        with pytest.raises(GuardrailError, match="price"):
            run(provider, folder, "-y", "--max-cost", 1)
        done = run(provider, folder, "-y", "--json", "--max-cost", 0.000001, model="openai:gpt-5")
    assert (done.exit_code, json.loads(done.stdout)["outcome"]) == (1, "cost limit")
