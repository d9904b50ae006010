"""A/B tests on harnesses that call the server. Harbor, tau-bench and the models are stand-ins."""

import json
from collections import defaultdict

import pytest
from server_parts import post, rule, serving

from guardrail import InputError
from guardrail.experiments.journals import compare_journals
from guardrail.testing import Provider, call
from guardrail.trajectory.readers import read_runs

POLICY = {"name": "mine", "holdout": 0.5, "rules": [rule({"step": 1, "final": False}, {"nudge": "Refund."})]}
PROMPTS = {  # of the agent and of the simulated user, by version
    1: (
        "# Retail agent policy\n\nBe kind.",
        "You are a user interacting with an agent.\n\nInstruction: ask.",
    ),
    2: (
        "<instructions>\nYou are a customer service agent that helps the user.\n</instructions>",
        "# User Simulation Guidelines\nYou are playing the role of a customer.",
    ),
}
CUSTOMER = ("Hello.", "My kettle leaks.", "Anything else?", "###STOP###")


def model(messages):
    """The customer always says the same. The agent looks the order up, and refunds it only if nudged."""
    said = [message.get("content") for message in messages]
    if said[0] in [user for _, user in PROMPTS.values()]:
        return CUSTOMER[len(messages) - 1]
    if said[-1] in (CUSTOMER[0], CUSTOMER[2]):
        return "What is wrong?" if said[-1] == CUSTOMER[0] else "No."
    if said[-1] == CUSTOMER[1]:
        return call("find_order", item="kettle")
    return "Refunded." if "Refund." in str(said) else "Sorry."


def ask(server, messages, **headers):
    body = {"model": "m", "messages": messages, "tools": [{"type": "function", "function": {"name": "f"}}]}
    return post(server, "chat", body, headers=headers).json()["choices"][0]["message"]


def converse(server, messages, line, **headers):
    """Add the user's `line` and the agent's turn to `messages`."""
    messages.append({"role": "user", "content": line})
    while line != CUSTOMER[-1]:
        messages.append(ask(server, messages, **headers))
        if not (calls := messages[-1].get("tool_calls")):
            return
        messages.append({"role": "tool", "tool_call_id": calls[0]["id"], "content": "Order 7."})


def simulate(server, count, version):
    """The transcripts of `count` simulations. They begin alike and take turns, as concurrent ones do."""
    agent, user = ({"role": "system", "content": prompt} for prompt in PROMPTS[version])
    transcripts = [[agent] for _ in range(count)]
    for turn in range(len(CUSTOMER)):
        for messages in transcripts[:: (-1) ** turn]:
            line = ask(server, [user, *[{"role": "user", "content": "Go on."}] * turn])["content"]
            converse(server, messages, line)
    return transcripts


def passed(messages):
    return "Refunded." in str(messages)


def tau_results(file, transcripts, version):
    def logged(message):
        calls = [
            {"id": c["id"], "name": "find_order", "arguments": {}} for c in message.get("tool_calls", ())
        ]
        return {**message, "tool_calls": calls, "id": message.get("tool_call_id")}

    runs = [{"task_id": at % 3, "trial": at // 3} for at in range(len(transcripts))]
    for run, messages in zip(runs, transcripts, strict=True):
        reward = {"reward": float(passed(messages))}
        two = {"messages": [*map(logged, messages[1:])], "reward_info": reward}
        run.update(two if version == 2 else {"traj": messages, **reward})
    file.write_text(json.dumps({"simulations": runs} if version == 2 else runs, indent=1))
    return file


def harbor_trial(job, name, reward):
    (job / name / "verifier").mkdir(parents=True)
    (job / name / "verifier/reward.txt").write_text(str(int(reward)))


@pytest.mark.parametrize("version", [1, 2])
def test_a_simulation_is_one_trial_in_one_arm_and_its_user_is_not_guarded(tmp_path, version, caplog):
    with Provider(model) as provider, serving(POLICY, provider, journal=tmp_path / "j") as server:
        transcripts = simulate(server, 24, version)  # which fall on one side once in 8 million times
    found = compare_journals(tmp_path / "j", labels=tau_results(tmp_path / "r.json", transcripts, version))
    assert "more than one run" not in caplog.text and not any("Left out" in note for note in found.notes)

    held_out, guarded = found.arms.values()
    assert (guarded.trials, held_out.trials + guarded.trials) == (sum(map(passed, transcripts)), 24)
    assert (held_out.success.value, guarded.success.value) == (0, 1)
    assert held_out.steps.mean == guarded.steps.mean == 4
    turns = defaultdict(list)
    for run in read_runs(tmp_path / "j"):
        turns[run.run_id].append(run)
    assert [len(runs) for runs in turns.values()] == [3] * 24
    spent = sum(run.tokens for runs in turns.values() for run in runs)
    assert sum(arm.tokens.mean * arm.trials for arm in (held_out, guarded)) == pytest.approx(spent)


def test_a_simulation_that_was_given_up_takes_no_verdict_from_its_repeat(tmp_path):
    with Provider(model) as provider, serving(POLICY, provider, journal=tmp_path / "j") as server:
        transcripts = simulate(server, 3, 2)
    found = compare_journals(tmp_path / "j", labels=tau_results(tmp_path / "r.json", transcripts[1:], 2))
    assert sum(arm.trials for arm in found.arms.values()) == 2
    assert "Left out: 1 conversation with no result from the harness." in found.notes


def test_the_turns_of_other_agents_remain_runs_with_ids_of_their_own():
    with Provider(model) as provider, serving(POLICY, provider) as server:
        messages = [{"role": "system", "content": "You sell kettles."}]
        for line in CUSTOMER:
            converse(server, messages, line)
    assert len({run.run_id for run in server.runs}) == 3


def test_harbor_trials_are_joined_by_name_even_with_no_log_and_no_text(tmp_path, cli):
    policy, job = {**POLICY, "journal_text": False}, tmp_path / "job"
    with Provider(model) as provider, serving(policy, provider, journal=tmp_path / "j") as server:
        for at in range(16):
            name, messages = f"task-{at % 4}__{at:07}", []
            converse(server, messages, CUSTOMER[1], **{"X-Guardrail-Run": f"{name}__agent"})
            harbor_trial(job, name, passed(messages))
    harbor_trial(job, "task-0__nomodel", False)
    found = compare_journals(tmp_path / "j", labels=job)
    held_out, guarded = found.arms.values()
    assert (held_out.trials + guarded.trials, held_out.success.value, guarded.success.value) == (16, 0, 1)
    assert "Left out: 1 result of the harness with no journal." in found.notes
    assert "mine helps" in cli("ab", "--journals", tmp_path / "j", "--labels", job).stdout


def test_the_json_replies_of_terminus_are_steps_of_one_run():
    def terminus(messages):
        nudged = "[guardrail]" in str(messages)
        commands = [] if nudged else [{"keystrokes": "cat missing\n", "duration": 0.1}]
        sent = {"analysis": "I look.", "plan": "Go on.", "commands": commands, "task_complete": nudged}
        return f"```json\n{json.dumps(sent)}\n```"

    messages = [{"role": "user", "content": "Fix it."}]
    policy = {"rules": [rule({"loop": True}, "nudge")]}
    with Provider(terminus) as provider, serving(policy, provider) as server:
        while len(messages) < 20 and '"task_complete": true' not in str(messages):
            reply = post(server, "chat", {"model": "m", "messages": messages}).json()["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": "$ cat missing\ncat: missing: No such file\n$"}]
    (run,) = server.runs
    assert (run.outcome, [made.action for made in run.interventions]) == ("finished", ["nudge"])


def test_a_conversation_under_two_policies_is_left_out(tmp_path):
    with Provider(model) as provider:
        for policy, names in ((POLICY, "ab"), ({**POLICY, "name": "other"}, "b")):
            with serving(policy, provider, journal=tmp_path / "j") as server:
                for name in names:
                    converse(server, [], CUSTOMER[0], **{"X-Guardrail-Run": name})
    for name in "ab":
        harbor_trial(tmp_path / "job", name, True)
    found = compare_journals(tmp_path / "j", labels=tmp_path / "job")
    assert [arm.trials for arm in found.arms.values()] == [1]
    assert "Left out: 1 conversation during which the policy changed." in found.notes


def test_results_that_cannot_be_joined_say_what_is_missing(tmp_path):
    harbor_trial(job := tmp_path / "job", "task__abcdefg", True)
    with pytest.raises(InputError, match="found no journals"):
        compare_journals(job, labels=job)
    with Provider(model) as provider, serving(POLICY, provider, journal=tmp_path / "j") as server:
        converse(server, [], CUSTOMER[0])
    with pytest.raises(InputError, match="must send X-Guardrail-Run"):
        compare_journals(tmp_path / "j", labels=job)
