"""What Claude Code, Codex and opencode put in a transcript: their tools, and text in the user's role."""

import pytest

from guardrail.trajectory.acts import describe
from guardrail.trajectory.split import is_notice, person_texts_in, spans

REMINDER = "<system-reminder>\nThe date has changed.\n</system-reminder>\n"
COMMAND = (
    "<local-command-caveat>Run by hand.</local-command-caveat>\n<command-name>/model</command-name>\n"
    "  <command-args></command-args>\n<local-command-stdout>Set</local-command-stdout>\n"
)
SKILL = "Base directory for this skill: /a\n\nBe brief."
MID_TURN = "The user sent a new message while you were working:\nUse tabs."


@pytest.mark.parametrize(
    "text",
    [
        *(REMINDER, REMINDER * 2, COMMAND, REMINDER + COMMAND, "Tool loaded.", "Tool loaded.\n" + REMINDER),
        *(SKILL, REMINDER + SKILL, "<subagent_notification>{}</subagent_notification>"),
        "Another language model started to solve this problem and produced a summary.",
        "What did we do so far?",
        "Attached media from tool result:",
    ],
)
def test_what_a_harness_injects_is_no_person(text):
    assert is_notice(text)


@pytest.mark.parametrize(
    "text",
    [
        *(REMINDER + "Use tabs.", REMINDER + "Use tabs." + REMINDER, COMMAND + "Use tabs.", MID_TURN),
        *(
            f"Tool loaded.\n{MID_TURN}",
            f"{SKILL}\n{MID_TURN}",
            f"<system-reminder>\n{MID_TURN}</system-reminder>",
        ),
        "[Request interrupted by user]",
        "What did we do so far? Then go on.",
    ],
)
def test_a_persons_words_count_whatever_is_joined_to_them(text):
    assert not is_notice(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{REMINDER * 2}Use tabs.\n{REMINDER}", "Use tabs."),
        ("<local-command-stdout>Private</local-command-stdout>\nUse tabs.", "Use tabs."),
        (f"Strip {REMINDER}", f"Strip {REMINDER}"),
        (
            f"{REMINDER}<system-reminder>{MID_TURN}</system-reminder>",
            f"<system-reminder>{MID_TURN}</system-reminder>",
        ),
    ],
)
def test_what_claude_code_joins_to_a_request_is_no_part_of_it(text, words):
    assert person_texts_in(spans([{"role": "user", "content": text}])[0].parsed) == (words,)


def blocks(name, result="", **arguments):
    return bool(describe(name, arguments, result, False, {}).side_effect)


@pytest.mark.parametrize(
    "name",
    """Read Glob Grep WebFetch WebSearch ToolSearch TodoWrite TaskCreate TaskUpdate TaskGet TaskList TaskStop
    TaskOutput ListAgents CronList ReportFindings EnterPlanMode ExitPlanMode LSP NotebookEdit
    update_plan view_image wait sleep get_goal create_goal update_goal list_agents wait_agent clock__curr_time
    list_mcp_resource_templates send_message_to_user_async todowrite webfetch apply_patch""".split(),  # noqa: SIM905
)
def test_an_agents_everyday_tools_do_not_block_a_rollback(name):
    assert not blocks(name)


def test_a_subagent_blocks_a_rollback_unless_it_only_searches():
    assert not blocks("Agent", subagent_type="Explore")
    assert not blocks("task", subagent_type="explore")
    assert blocks("Agent", subagent_type="general-purpose")
    assert blocks("spawn_agent", task_name="explore")


def test_a_skill_blocks_a_rollback_unless_it_only_loaded_instructions():
    assert not blocks("Skill", "Launching skill: style", skill="style")
    assert blocks("Skill", 'Skill "deploy" completed (forked execution).', skill="deploy")


def test_a_monitor_is_read_as_the_command_that_it_runs():
    assert not blocks("Monitor", command="tail -f build.log")
    assert blocks("Monitor", command="git push")
