"""A host that rewrites old messages in place."""

import pytest
from scripts import DIALECTS, TASK, bash, guard_with, rule

from guardrail.testing import ScriptedModel
from guardrail.trajectory import split
from guardrail.trajectory.messages import parse_message


def play(guard, dialect, steps, edit):
    model = ScriptedModel([bash(f"cat {number}") for number in range(steps)], dialect)
    run, messages = guard.watch(), [TASK]
    for _ in range(steps):
        messages = messages + model.step([TASK], lambda name, arguments: "a line\n" * 20)
        if len(messages) > 5:
            messages[-5] = edit(messages[-5])
        messages = run.step(messages)
    return run, messages


def shortened(result):
    if isinstance(result.get("content"), list):
        return {**result, "content": [{**result["content"][0], "content": "[old]"}]}
    return {**result, "output" if "output" in result else "content": "[old]"}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_hosts_edits_survive_a_rollback_and_add_no_step(dialect):
    guard = guard_with(rule({"step": 6}, {"rollback": {"to": 1, "note": False}}), files="none")
    run, messages = play(guard, dialect, 6, shortened)
    assert [parse_message(result).results[0].text == "[old]" for result in messages[2::2]] == [True] * 4 + [
        False
    ]
    assert (run.steps, run.messages) == (6, messages)


def test_the_messages_read_at_a_step_do_not_grow_with_the_run(monkeypatch):
    read = []
    monkeypatch.setattr(split, "parse_message", lambda message: read.append(1) or parse_message(message))
    play(guard_with(), "chat", 100, shortened)
    assert len(read) < 100 * 7
