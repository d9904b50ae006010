"""A note goes where the API accepts it."""

import pytest
from openai import BadRequestError, OpenAI
from scripts import TASK, bash, guard_with, made, notes, rule

from guardrail import register
from guardrail.testing import InvalidTranscript, Provider, ScriptedModel, check_anthropic, check_chat
from guardrail.trajectory.reasoning import with_drop_block

SYSTEM = {"role": "system", "content": "Be brief."}
NOTE = {"role": "user", "content": "[guardrail] Look."}
ACTIONS = {
    "nudge": "nudge",
    "rollback": {"rollback": {"to": "start"}},
    "one step back": {"rollback": {"to": 1}},
    "fork": {"fork": {"from": "start", "branches": 2, "steps": 1}},
    "retry": {"retry": {"note": True}},
    "plain retry": "retry",
    "restate": {"edit_context": {"restate_task": True}},
    "summarise": {"edit_context": {"summarise": "summariser", "keep_last": 1}},
    "drop": {"edit_context": {"drop_repeats": True, "keep_last": 1}},
}


@pytest.fixture(autouse=True)
def summariser():
    register.model("summariser")(lambda prompt: "It read a file.")


def play(action, next_step, check, opening=(TASK,), **options):
    """Nudge at step 2, act at step 4, and check every transcript that would be sent."""
    guard = guard_with(rule({"step": 2}, "nudge"), rule({"step": 4}, action), files="none", **options)
    run, messages = guard.watch(), list(opening)
    for _ in range(7):
        check(messages := run.step(messages + next_step()))
    assert (len(made(run)), run.steps) == (2, 7)


def native(dialect, *after):
    model = ScriptedModel(lambda _: bash("cat a"), dialect)
    return lambda: [*model.step([TASK], lambda name, arguments: "a line\n" * 50), *after]


def fenced():
    output = "<returncode>0</returncode>\n" + "a line\n" * 50
    return [{"role": "assistant", "content": "```bash\ncat a\n```"}, {"role": "user", "content": output}]


def alternating(messages):
    check_chat(messages, alternate=True)


@pytest.mark.parametrize("action", ACTIONS)
def test_no_note_follows_a_system_message(action):
    play(ACTIONS[action], native("anthropic", SYSTEM), check_anthropic, opening=[TASK, SYSTEM])


def test_a_note_goes_before_trailing_system_messages():
    step = native("anthropic")()
    run = guard_with(rule({"step": 1}, {"nudge": "Look."})).watch()
    assert run.step([TASK, *step, SYSTEM]) == [TASK, *step, NOTE, SYSTEM]
    with pytest.raises(InvalidTranscript, match="only the assistant may follow"):
        check_anthropic([TASK, *step, SYSTEM, NOTE])


def test_an_empty_reply_after_a_system_message_is_nudged_validly():
    run = guard_with(rule({"broken_reply": True}, "nudge")).watch()
    check_anthropic(messages := run.step([TASK, SYSTEM, {"role": "assistant", "content": []}]))
    assert len(notes(messages)) == 1


@pytest.mark.parametrize("action", ACTIONS)
def test_roles_alternate_when_the_policy_asks_or_the_commands_are_fenced(action):
    play(ACTIONS[action], native("chat"), alternating, alternate_roles=True)
    play(ACTIONS[action], fenced, alternating, opening=[SYSTEM, TASK])


@pytest.mark.parametrize(("model", "alternates"), [("google/Gemma-3-4b-it", True), ("gpt-5", False)])
def test_roles_alternate_for_a_model_whose_template_needs_it(model, alternates):
    guard = guard_with(rule({"step": 1}, "nudge"))
    run = guard.resume(guard.watch(model=model).state())
    messages = run.step([TASK, *native("chat")()])
    with Provider(["Done."], alternate=True) as provider:
        create = OpenAI(base_url=provider.openai_url, api_key="x").chat.completions.create
        if alternates:
            assert create(model=model, messages=messages).choices[0].message.content == "Done."
        else:
            with pytest.raises(BadRequestError, match="must alternate"):
                create(model=model, messages=messages)


def test_a_note_is_held_during_a_programmatic_call():
    reply, result = native("anthropic")()
    reply["content"][0]["caller"] = {"type": "code_execution_20260120", "tool_id": "s"}
    run = guard_with(rule({"step": 1}, "nudge")).watch()
    assert (run.step([TASK, reply, result]), len(run.held)) == ([TASK, reply, result], 1)
    with pytest.raises(InvalidTranscript, match="only tool results"):
        check_anthropic([TASK, reply, result, NOTE])


@pytest.mark.parametrize("kind", ["between_tools", "disabled"])
def test_block_binding_is_not_sent_with_thinking_that_takes_none(kind):
    assert with_drop_block({"thinking": {"type": kind}}) == {"thinking": {"type": kind}}
