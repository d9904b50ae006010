"""Stop when two attempts agree, and say how sure the result is. The models are scripted."""

import pytest
from scripts import TASK, bash, guard_with, made, play, rule, shell

from guardrail.state.signals import Work, overlap, risk_given
from guardrail.testing import ScriptedModel

UNTIL_AGREED = rule({"final": True, "agrees": False}, "retry", times=3, cooldown=0)


def attempts(*values):
    return [reply for value in values for reply in (bash(f"echo 'x = {value}' >> a.py"), "Done.")]


def patch(path, *lines):
    return f"--- a/{path}\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n" + "".join(
        f"+{line}\n" for line in lines
    )


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        ((patch("a.py", "x"), "A"), (patch("a.py", "x", "# why") + patch("test_a.py", "y"), "B"), 1),
        ((patch("a.py", "x", "y"), "A"), (patch("a.py", "x"), "A"), 0.5),
        ((patch("a.md", "x"), "A"), (None, "A"), 0),
        ((None, "It is 4."), (None, "it is 4"), 1),
        ((None, "It is 4."), (None, "It is -4."), 0),
        ((None, ""), (None, ""), 0),
    ],
)
def test_attempts_overlap_by_their_changes_or_else_their_answers(one, other, expected):
    assert overlap(Work(*one, 0.5), Work(*other, 0.5)) == expected


def test_agreement_and_a_calm_other_attempt_lower_the_risk():
    work = Work(None, "4", 0.5)
    others = [Work(None, "4", 0.3), Work(None, "4", 0.7), Work(None, "5", 0.7)]
    risks = [risk_given(work, other) for other in others]
    assert risks[0] < risks[1] < risks[2]


def test_retries_stop_when_two_attempts_agree(folder):
    run, _ = play(guard_with(UNTIL_AGREED), attempts(1, 2, 1, 3), folder)
    assert (made(run), run.steps) == ([(2, "retry"), (4, "retry")], 6)
    assert run.interventions[0].reason == "the work was handed in; no earlier attempt agrees"
    assert (folder / "a.py").read_text() == "x = 1\n"


def test_confidence_rises_with_agreement_and_falls_without(folder):
    def confidence(*values):
        (folder / "a.py").write_text("")
        rules = [{**UNTIL_AGREED, "times": 1}] if values[1:] else []
        guard = guard_with(*rules, classifier=lambda features: 0.5)
        return play(guard, attempts(*values), folder)[0].confidence

    assert confidence(1, 2) < confidence(1) < confidence(1, 1)
    assert guard_with().watch().confidence is None


def test_work_that_a_verdict_turned_down_is_nothing_to_agree_with(folder):
    rules = [
        rule({"final": True, "check_passes": False, "attempt": 1}, "retry"),
        {**UNTIL_AGREED, "times": 1},
    ]
    run, _ = play(guard_with(*rules, check="false"), attempts(1, 1, 1), folder)
    assert (run.steps, run.confidence) == (6, 1 - run.risk)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_fork_stops_when_two_attempts_agree(folder, parallel):
    options = {
        "from": "start",
        "steps": "end",
        "branches": 4,
        "stop_on_agreement": True,
        "parallel": parallel,
    }

    def step(messages, workspace):
        reply = attempts(1)[any(message["role"] == "tool" for message in messages)]
        return ScriptedModel([reply]).step(messages, shell(workspace))

    run = guard_with(rule({"final": True}, {"fork": options}, times=1)).run(step, [TASK], workspace=folder)
    assert run.confidence > 1 - run.risk
    assert parallel or run.steps == 4
