"""Symptoms and barriers as a user meets them: through a guard, with commands that really run."""

import re
from pathlib import Path

import pytest
import yaml
from scripts import DIALECTS, bash, guard_with, made, notes, play, rule
from structlog.testing import capture_logs

from guardrail import Guard, register
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.rules.values import PLACEHOLDERS
from guardrail.testing import Reply, call


@pytest.mark.parametrize("dialect", DIALECTS)
def test_two_calls_in_turn_with_fresh_ids_are_a_loop_by_the_sixth_step(tmp_path, dialect):
    script = [bash("echo a"), bash("echo b")] * 3 + [Reply("Done.")]
    run, _ = play(Guard("default"), script, tmp_path, dialect)
    assert [(i.step, i.reason) for i in run.interventions if i.rule == "stuck"] == [
        (6, '"echo b" gave the same result 3 times')
    ]


@pytest.mark.parametrize("broken", ["", '<tool_call>{"name": "bash", "arguments": {}}</tool_call>'])
def test_the_default_policy_sends_a_broken_reply_back(tmp_path, broken):
    run, _ = play(Guard("default"), [bash("ls"), Reply(broken), Reply("Done.")], tmp_path)
    assert (made(run), run.steps) == ([(2, "nudge")], 3)


def test_a_nudge_quotes_what_was_seen_and_expands_nothing(tmp_path):
    guard = guard_with(rule({"loop": True}, "nudge"))
    run, _ = play(guard, [bash('echo "{risk}"')] * 3 + [Reply("Done.")], tmp_path)
    assert '"echo \\"{risk}\\"" 3 times' in notes(run.messages)[0]


@pytest.mark.parametrize(("tools", "action"), [({}, "nudge"), ({"lookup": "read"}, "rollback")])
def test_an_unknown_tool_holds_a_rollback_until_the_policy_gives_its_kind(tmp_path, tools, action):
    guard = guard_with(rule({"step": 2}, [{"rollback": {"to": "start"}}, "nudge"]), tools=tools)
    run, _ = play(guard, [Reply("", [call("lookup", key="a")]), bash("ls"), Reply("Done.")], tmp_path)
    assert made(run) == [(2, action)]


def test_the_manual_lists_every_name_that_a_policy_can_use():
    page = (Path(__file__).parents[2] / "docs" / "signals.md").read_text(encoding="utf-8")
    rows = "\n".join(line for line in page.splitlines() if line.startswith("|"))
    listed = set(re.findall(r"`([{}\w]+)`", rows))
    names = {*register.SIGNALS, *FEATURES, *SYMPTOMS, *(f"{{{name}}}" for name in PLACEHOLDERS)}
    assert names - listed == set()


def test_a_promise_is_sent_back_under_the_nudge_preset(tmp_path):
    run, _ = play(Guard("nudge"), [bash("ls"), "I'll apply the fix now.", "Done."], tmp_path)
    assert (made(run), run.steps) == ([(2, "nudge")], 3)


@pytest.mark.parametrize("kind", ["feature", "symptom"])
@pytest.mark.parametrize("name", ["promised_more", "agrees"])
def test_a_users_signal_outranks_one_that_was_added_later(monkeypatch, kind, name):
    registry = getattr(register, kind)
    monkeypatch.setattr(registry, "named", {})
    registry(name)(lambda steps: len(steps) == 1)
    run, _ = play(guard_with(rule({name: True}, "nudge", cooldown=0)), [bash("ls"), "I'll fix it now."])
    assert made(run) == [(1, "nudge")]
    assert run.interventions[0].reason.startswith(name)


def test_a_guard_says_once_that_it_cannot_read_the_tools_and_what_to_add():
    script = [*(Reply("", [call("find_part", number=n)]) for n in range(5)), "Done."]
    with capture_logs() as logs:
        for guard in (guard_with(),) * 2:
            play(guard, script)
        (warning,) = logs
        play(guard_with(**yaml.safe_load(warning["add"])), script)
    assert (warning["add"], len(logs)) == ("tools: {find_part: search}\nirreversible: [find_part]", 1)


def test_the_advice_on_an_unknown_tool_does_not_let_a_retry_call_it_again():
    script = [Reply("", [call("check_out", cart=1), call("refund")]), "Done."] * 2
    with capture_logs() as logs:
        play(guard_with(irreversible=["pay*"]), script)
    advice = yaml.safe_load(logs[0]["add"])
    run, _ = play(guard_with(rule({"final": True}, "retry", times=1), files="none", **advice), script)
    assert made(run) == []
    assert advice == {"tools": {"check_out": "read"}, "irreversible": ["pay*", "check_out", "refund"]}


def test_a_tool_that_the_policy_calls_irreversible_is_not_warned_of():
    with capture_logs() as logs:
        play(guard_with(irreversible=["refund*"]), [Reply("", [call("refund_order")]), "Done."])
    assert logs == []


def test_set_up_and_policy_check_name_the_tools_that_block_a_rollback(quick_cli):
    guard = guard_with(rule({"loop": True}, "rollback"), tools={"lookup": "read"}, irreversible=["pay*"])
    names = ["bash", "edit", "lookup", "pay_out", "weather", "mcp__box__write_file"]
    with capture_logs() as logs:
        assert guard.check_tools(names) == guard.check_tools(names) == names[3:]
        assert Guard("default").check_tools(names) == []
    assert [log["tools"] for log in logs] == ["weather, mcp__box__write_file"]
    assert "block a rollback, retry or fork: Task, Agent" in quick_cli("policy", "check", "rollback").stdout


def test_policy_check_prints_each_condition_with_its_value(quick_cli, tmp_path):
    rules = [
        rule({"alarm": True, "final": False}, "nudge"),
        rule({"step": {"above": 2, "below": 9}, "any": [{"loop": True}, {"tokens": 50_000}]}, "nudge"),
        {"before": {"tool": "refund", "repeated": True}, "do": "deny"},
    ]
    (tmp_path / "policy.yaml").write_text(yaml.safe_dump({"rules": rules}, sort_keys=False))
    shown = quick_cli("policy", "check", tmp_path / "policy.yaml").stdout
    assert "alarm and not final -> nudge" in shown
    assert "step above 2 and step below 9 and (loop or tokens at least 50,000) -> nudge" in shown
    assert "before a call, tool is 'refund' and repeated -> deny" in shown
