"""The two recipes of docs/experiments.md, beside plain retries. Every model is scripted."""

import re
import sys
from pathlib import Path

import pytest
import yaml
from experiments.trial_kit import SOLVE, bash, commands_in, experiment, rows, write

from guardrail.experiments import ab
from guardrail.testing import Provider
from guardrail.verdicts import proof

PRICE = {"input": 1e6, "output": 1e6}  # a dollar a token
TEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        assert {}\n"


def compare(tmp_path, monkeypatch, agent, critic, policy):
    """The answer, and the rows by arm."""
    policy = {**policy, "prices": {"critic": PRICE}}
    arms = {"control": "none", "guarded": {"policy": policy}, "retries": {"retries": "guarded"}}
    with Provider(agent) as provider, Provider(critic) as second:
        monkeypatch.setenv("OPENAI_BASE_URL", second.openai_url)
        file = experiment(tmp_path, provider, ["hard"], arms=arms, agent={"prices": PRICE})
        task = f"test: sh grade.sh\ncheck: {sys.executable} -m unittest"
        write(tmp_path / "tasks/hard", {"task.yaml": task, "files/test_old.py": TEST.format("True")})
        answer = ab(file, tmp_path / "out")
    found = {arm: row for (_, _, arm), row in rows(tmp_path / "out").items()}
    assert [row.get("error") for row in found.values()] == [None] * 3
    assert second.requests
    assert found["guarded"]["cost"] == pytest.approx(found["guarded"]["tokens"])
    return answer, found


def test_a_reviewer_is_paid_for_and_its_finding_reaches_the_agent(tmp_path, monkeypatch):
    monkeypatch.setattr(proof, "ROUNDS", 1)
    finding = TEST.format('"42" in open("answer.txt").read()')
    critic = [bash(f"printf '{finding}' > test_review.py; {SOLVE}"), "One fault."]

    def agent(messages):
        ran = commands_in(messages)
        if not ran:
            return bash("echo 41 > answer.txt")
        return bash(SOLVE) if "test_it" in str(messages) and SOLVE not in ran else "Done."

    policy = {"extends": "review", "reviewer": "openai:critic"}
    answer, found = compare(tmp_path, monkeypatch, agent, critic, policy)
    assert [row["success"] for row in found.values()] == [False, True, False]
    assert found["guarded"]["cost"] > 4 * found["control"]["cost"]
    assert "retries made no retry in 1 of the 1 trials where guarded acted" in str(answer.notes)


def test_a_judge_chooses_among_attempts_and_is_paid_for(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/experiments.md").read_text()
    action = yaml.safe_load(re.search(r"`(do: \{fork.*?)`", page)[1])
    answers = iter(["echo 41 > answer.txt", SOLVE])

    def agent(messages):
        return "Done." if commands_in(messages) else bash(next(answers, "echo 43 > answer.txt"))

    def critic(messages):
        shown = re.findall(r"(?m)^\+(4.)$", messages[-1]["content"])
        return f"BEST: {shown.index('42') + 1 if '42' in shown else 'tie'}"

    policy = {"check": "auto", "judge": "openai:critic", "rules": [{"when": {"final": True}, **action}]}
    _, found = compare(tmp_path, monkeypatch, agent, critic, policy)
    assert (found["control"]["success"], found["guarded"]["success"]) == (False, True)
    assert found["guarded"]["cost"] > 4 * found["control"]["cost"]
