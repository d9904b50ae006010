"""A subagent's calls pass through the guard too, so a call to it is a barrier only if one of them is."""

import json

import pytest
from scripts import TASK, bash, guard_with, made, rule, shell

from guardrail.testing import Reply, ScriptedModel, call

EDIT = bash("echo by the subagent > made")
GO_BACK = rule({"final": True}, {"rollback": {"to": "start"}}, times=1)


def delegate(folder, tools, subagents, person=None):
    """The agent calls each of the `tools`, and answers. Each call runs the next of any `subagents`."""
    guard = guard_with(GO_BACK)
    scripts = iter(subagents)

    def execute(name, arguments):
        if script := next(scripts, None):
            subagent = guard.watch(cannot=["workspace"], parent=run)
            messages = [TASK]
            for reply in script:
                messages = subagent.step(messages + ScriptedModel([reply]).step(messages, shell(folder)))
        return "It is done."

    run = guard.watch(folder)
    messages = [TASK]
    for tool in tools:
        reply = Reply("", [call(tool, prompt="Do it.")])
        messages = run.step(messages + ScriptedModel([reply]).step(messages, execute))
    if person:
        person()
    else:  # what is known of the subagents is stored with the run
        run = guard.resume(json.loads(json.dumps(run.state())))
    run.step([*messages, {"role": "assistant", "content": "Done."}])
    run.close()
    return run


@pytest.mark.parametrize("tools", [["Task"], ["Agent"], ["spawn_agent", "wait_agent", "close_agent"]])
def test_a_subagent_that_only_changed_files_is_taken_back(tools, tmp_path):
    run = delegate(tmp_path, tools, [[EDIT, "Done."]])
    assert ([action for _, action in made(run)], (tmp_path / "made").exists()) == (["rollback"], False)


@pytest.mark.parametrize(
    ("tools", "subagents", "reason"),
    [
        (
            ["Task"],
            [[EDIT, bash("git push"), "Done."]],
            "a subagent's step 2 cannot be undone (git push: bash)",
        ),
        (["Task"], [[EDIT]], "a subagent is still at work"),
        (["Task"], [], "step 1 cannot be undone (unknown tool: Task)"),
        (["Task", "Task"], [[EDIT, "Done."]], "step 2 cannot be undone (unknown tool: Task)"),
        (["mcp__jira__task"], [[EDIT, "Done."]], "step 1 cannot be undone (unknown tool: mcp__jira__task)"),
    ],
)
def test_a_subagent_is_a_barrier_unless_all_that_it_did_was_seen_and_can_be_undone(
    tools, subagents, reason, tmp_path
):
    run = delegate(tmp_path, tools, subagents)
    assert (made(run), [held.held for held in run.held]) == ([], [reason])


def test_a_persons_edit_after_a_subagent_has_finished_stays(tmp_path):
    delegate(tmp_path, ["Task"], [[EDIT, "Done."]], person=lambda: (tmp_path / "notes").write_text("draft"))
    assert [(tmp_path / name).exists() for name in ("notes", "made")] == [True, False]
