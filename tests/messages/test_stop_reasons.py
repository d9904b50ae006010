import pytest
from scripts import TASK, guard_with, made, rule

from guardrail import Guard
from guardrail.trajectory.messages import usage_of
from guardrail.trajectory.step import Usage

SEARCH = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "tides"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []}
ASKS_AGAIN = ["nudge", "retry", {"rollback": {"to": "start"}}, {"fork": {"from": "start"}}]


def reply(*content, **fields):
    blocks = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": "assistant", "content": blocks, **fields}


@pytest.mark.parametrize("action", ASKS_AGAIN, ids=str)
@pytest.mark.parametrize(
    "last",
    [
        reply(stop_reason="refusal"),
        reply("I began to", stop_reason="refusal"),
        reply(stop_reason="max_tokens"),
        reply("A", finish_reason="caller_limit"),
        reply({"type": "refusal", "refusal": "No."}),
        reply("Odd.", stop_reason="never_heard_of"),
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": None, "finish_reason": "content_filter"},
    ],
)
def test_no_rule_asks_again_after_a_deliberate_or_unknown_stop(last, action):
    run = guard_with(rule({"final": True}, action), files="none").watch()
    assert run.step([TASK, last]) == [TASK, last]
    assert (run.done, made(run), len(run.held)) == (True, [], 1)


def test_a_refusal_in_a_branch_ends_the_fork_and_loses():
    run = guard_with(rule({"final": True}, {"fork": {"from": "start", "branches": 3}}), files="none").watch()
    messages = run.step([TASK, reply("The first answer.")])
    messages = run.step([*messages, reply(stop_reason="refusal")])
    assert (run.done, run.steps, messages) == (True, 2, [TASK, reply("The first answer.")])


@pytest.mark.parametrize("reason", ["server_timeout", "max_tokens"])
def test_an_unfinished_reply_is_no_answer_and_its_first_part_stays(reason):
    run, given = Guard("default").watch(), [TASK, reply("Half a sent", stop_reason=reason)]
    assert run.step(given)[:2] == given
    assert (run.done, run.interventions[0].rule) == (False, "broken-reply")


@pytest.mark.parametrize("fields", [{}, {"stop_reason": "pause_turn"}])
def test_a_paused_turn_goes_on_untouched_until_it_is_answered(fields):
    run = guard_with(rule({"step": 1}, "nudge")).watch()
    paused = [TASK, reply("I will look.", SEARCH, **fields)]
    assert (run.step(paused), run.done) == (paused, False)
    assert run.held[0].held == "the provider has paused the turn"
    run.step([*paused, reply(FOUND, "At noon.")])
    assert run.outcome == "finished"


def test_an_answer_ends_the_run_though_a_hosted_calls_result_has_an_unknown_form():
    run = Guard("default").watch()
    run.step([TASK, reply(SEARCH, {"type": "findings"}, "At noon.")])
    assert run.outcome == "finished"


@pytest.mark.parametrize(
    "compaction",
    [
        {"type": "compaction", "id": "c", "encrypted_content": "x"},
        reply({"type": "compaction", "content": "x"}),
    ],
)
def test_a_compaction_in_place_of_the_history_is_kept_and_the_run_goes_on(compaction):
    run = Guard("default").watch()
    call = {"type": "function_call", "call_id": "a", "name": "ls", "arguments": "{}"}
    run.step([TASK, call, {"type": "function_call_output", "call_id": "a", "output": "f"}])
    assert (run.step([TASK, compaction]), run.done) == ([TASK, compaction], False)


@pytest.mark.parametrize(
    "usage",
    [
        {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20},
        {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}},
        {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 70, "cache_write_tokens": 20}},
        {"prompt_tokens": 100, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20},
        {"input_tokens": 100, "input_token_details": {"cache_read": 70, "cache_creation": 20}},
        {"input_tokens": 100, "input_token_details": {"cache_read": 70, "ephemeral_5m_input_tokens": 20}},
    ],
)
def test_cached_tokens_are_counted_within_the_input(usage):
    assert usage_of({**usage, "output_tokens": 5}) == Usage(100, 5, cached=70, cache_write=20)
