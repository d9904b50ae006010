"""On the alarm, the presets that go back do what was measured: they start again, with no note."""

import pytest
from scripts import TASK, bash, commands, notes, play

from guardrail import Guard


@pytest.mark.parametrize(("preset", "action"), [("rollback", "rollback"), ("fork-and-select", "fork")])
def test_the_alarm_starts_the_agent_again_from_the_task_alone(preset, action, tmp_path):
    openings = []

    def script(messages):
        done = len(commands(messages))
        openings.extend([messages] * (done == 0))
        if len(openings) > 1:
            return "Done." if done else bash("echo fixed > a.txt")
        doubt = "Maybe it is elsewhere. I am not sure, perhaps this might be it."
        return bash(f"grep -r name{done} ." if done else "touch stray.txt", doubt)

    run, _ = play(Guard(preset), script, tmp_path)
    assert [(made.rule, made.action) for made in run.interventions] == [("at-risk", action)]
    assert openings[1] == [TASK]
    assert not notes(run.messages)
    assert [file.name for file in tmp_path.iterdir()] == ["a.txt"]
