import pytest

from guardrail.testing import (
    InvalidTranscript,
    Reply,
    ScriptedModel,
    call,
    check_anthropic,
    check_chat,
    check_responses,
)

CHECKERS = {"chat": check_chat, "responses": check_responses, "anthropic": check_anthropic}
USER = {"role": "user", "content": "Go."}
MARKED = {"type": "text", "text": "x", "cache_control": {"type": "ephemeral"}}


def transcript(dialect, steps=3):
    replies = [Reply("", [call("ls"), call("pwd")], f"Thought {n}.") for n in range(steps)]
    model, messages = ScriptedModel(replies, dialect), [dict(USER)]
    for _ in replies:
        messages += model.step(messages, lambda name, arguments: name)
    return messages


@pytest.mark.parametrize("dialect", CHECKERS)
def test_no_single_message_can_go_from_a_tool_step(dialect):
    messages = transcript(dialect)
    CHECKERS[dialect]([*messages, USER])
    for at in range(1, len(messages)):
        with pytest.raises(InvalidTranscript):
            CHECKERS[dialect](messages[:at] + messages[at + 1 :])


@pytest.mark.parametrize("dialect", CHECKERS)
def test_a_user_message_cannot_come_inside_a_step(dialect):
    messages = transcript(dialect, steps=1)
    for at in range(2, len(messages)):
        with pytest.raises(InvalidTranscript):
            CHECKERS[dialect]([*messages[:at], USER, *messages[at:]])


@pytest.mark.parametrize(
    ("dialect", "spoil", "cause"),
    [
        ("chat", lambda m: m[2].update(content=None), "tool message has no content"),
        ("chat", lambda m: m[0].update(role="human"), "unknown role"),
        ("chat", lambda m: m.clear(), "no messages"),
        ("responses", lambda m: m.extend(m[1:6]), "used twice"),
        ("anthropic", lambda m: m[2]["content"].insert(0, MARKED), "results must come first"),
        (
            "anthropic",
            lambda m: m[-1]["content"].append({"type": "text", "text": " "}),
            "text block is empty",
        ),
        ("anthropic", lambda m: m[-1]["content"].extend([MARKED] * 5), "5 cache_control marks"),
        ("anthropic", lambda m: m[1]["content"][0].update(thinking="Other."), "thinking block was changed"),
        ("anthropic", lambda m: m[1]["content"][0].pop("signature"), "no signature"),
        ("anthropic", lambda m: m[2]["content"][0].update(content="masked"), "before a thinking block"),
        ("anthropic", lambda m: m[3]["content"].pop(0), "from the middle"),
    ],
)
def test_a_broken_rule_is_named(dialect, spoil, cause):
    messages = transcript(dialect)
    spoil(messages)
    with pytest.raises(InvalidTranscript, match=cause):
        CHECKERS[dialect](messages)


def test_thinking_may_go_from_the_start_but_an_open_turn_keeps_its_opening():
    messages = transcript("anthropic")
    check_anthropic(messages, thinking=True)
    del messages[1]["content"][0]
    check_anthropic(messages)
    with pytest.raises(InvalidTranscript, match="opening thinking block"):
        check_anthropic(messages, thinking=True)


def test_a_cache_mark_does_not_break_a_binding_and_drop_block_forgives_an_edit():
    messages = transcript("anthropic")
    messages[0]["content"] = [MARKED | {"text": "Go."}]
    check_anthropic(messages)
    messages[0]["content"] = "Other."
    check_anthropic(messages, drop_block=True)
