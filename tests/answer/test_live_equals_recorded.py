"""A policy played on recordings ends as the live guard does when the agent repeats those recordings."""

from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from guardrail import Guard
from guardrail.experiments.playback import Playback, from_run
from guardrail.testing import ScriptedModel, call
from guardrail.trajectory.recorded import RecordedRun

TASK = {"role": "user", "content": "Fix it."}
RESTART = {"rollback": {"to": "start", "note": False}}
FORK = {"from": "start", "note": False}

recordings = st.tuples(
    st.lists(st.sampled_from(["ls", "ls", "ls", "cat a.py", "grep x b.py", "git push"]), max_size=6),
    st.sampled_from(["", "A", "B", "B", "C"]),
)
forks = st.fixed_dictionaries(
    {
        "branches": st.integers(1, 3),
        "steps": st.sampled_from([1, 3, "end"]),
        "select": st.lists(st.sampled_from(["shortest", "risk", "agreement"]), max_size=2),
    }
).map(lambda options: {"fork": FORK | options})
rules = st.fixed_dictionaries(
    {
        "when": st.sampled_from(
            [{"final": True}, {"loop": True}, {"step": 2}, {"step": {"above": 7}}, {"tokens": 150}]
        ),
        "do": st.lists(st.one_of(st.just("stop"), st.just(RESTART), forks, forks), min_size=1, max_size=2),
        "cooldown": st.integers(0, 3),
    }
)
budgets = st.fixed_dictionaries({"interventions": st.integers(1, 2), "extra_steps": st.integers(0, 25)})


def transcript(commands, answer):
    model, messages = ScriptedModel([*(call("bash", command=c) for c in commands), answer]), [TASK]
    for _ in range(len(commands) + 1):
        messages += model.step(messages, lambda name, arguments: f"output of {arguments}")
    return messages


def live(guard, transcripts):
    """The run, and the transcript whose answer it ends in."""
    starts, owners = iter(transcripts), {id(m): each for each in transcripts for m in each[1:]}

    def step(so_far, _):
        playing = next(starts) if len(so_far) == 1 else owners[id(so_far[-1])]
        return playing[len(so_far) : len(so_far) + 2]

    run = guard.run(step, [TASK])
    return run, owners[id(run.messages[-1])] if run.answered else None


def shortest_of_three():
    do = {"fork": FORK | {"branches": 2, "steps": "end", "select": ["shortest"]}}
    return [{"when": {"final": True}, "do": do}]


@settings(max_examples=120)
@given(st.lists(recordings, min_size=7, max_size=7), st.lists(rules, min_size=1, max_size=2), budgets)
@example([([], ""), (["ls"], "B"), (["ls", "pwd"], "C")], shortest_of_three(), {})
def test_a_recorded_trial_equals_the_live_run(attempts, rules, budget):
    guard = Guard({"files": "none", "on_error": "raise", "rules": rules, "budget": budget})
    policy, transcripts = guard.policy, [transcript(*attempt) for attempt in attempts]
    run, kept = live(guard, transcripts)
    # Only the attempt that the live run kept counts as a success, so the trial must keep that very one.
    runs = [RecordedRun(each, success=each is kept) for each in transcripts]
    scored = [from_run(each, policy, guard.classifier, policy.signal_names) for each in runs]
    trial = Playback(policy, guard.classifier, scored).play("arm", "task", 0, Counter())
    assert (trial.steps, trial.tokens, trial.success) == (run.steps, run.tokens, kept is not None)
    assert [(f.step, f.action) for f in trial.fired if f.action != "stop"] == [
        (made.step, made.action) for made in run.interventions if made.action != "stop"
    ]


@pytest.mark.parametrize(("check", "answer"), [(None, "B"), ("test ! -e touched", "")])
def test_an_empty_first_answer_loses_unless_the_check_passes_on_it(tmp_path, check, answer):
    model = ScriptedModel(
        ["", call("bash", command="touch touched"), "B", call("bash", command="touch touched"), "C"]
    )

    def step(messages, workspace):
        return model.step(messages, lambda *_: (tmp_path / "touched").touch() or "")

    rules = shortest_of_three()
    rules[0]["do"]["fork"]["select"] = ["check", "shortest"]
    run = Guard({"on_error": "raise", "rules": rules, "check": check}).run(step, [TASK], workspace=tmp_path)
    assert run.messages[-1]["content"] == answer
