"""Every item, block and stop reason of the installed SDKs, and invented ones, in the own loop."""

import copy
import json
import os
from pathlib import Path

import pytest
import sdk_samples
from anthropic.types.beta import BetaMessage
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from scripts import TASK, bash, guard_with, rule
from sdk_samples import CASES, INVENTED

from guardrail import Guard, Policy
from guardrail.testing import ScriptedModel, check_anthropic, check_chat, check_responses
from guardrail.trajectory.messages import ending_of, stop_reason_of
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import to_steps

PRESETS = sorted(path.stem for path in (Path(__file__).parents[2] / "policies").glob("*.yaml"))
CHECKERS = {"chat": check_chat, "responses": check_responses, "anthropic": check_anthropic}
GO_ON = {"role": "user", "content": "<system-reminder>Go on.</system-reminder>"}  # no person's words
# Samples that the guard understands in full. A sample of any other type must be a barrier.
UNDERSTOOD = {
    *("message", "reasoning", "text", "thinking", "redacted_thinking", "content", "refusal", "annotations"),
    *("web_search_call", "file_search_call", "shell_call", "local_shell_call", "apply_patch_call", "system"),
    *("result-text", "result-image", "result-document", "result-search_result", "result-input_text"),
    *("result-input_image", "result-input_file", "result-input_audio"),
}


def exchange(case):
    """The case's messages, with the stop reason on the reply, as a caller's own loop keeps it."""
    *items, last = copy.deepcopy(case.reply)
    reason = stop_reason_of(case.response())
    return [*items, {**last, "finish_reason": reason}, *copy.deepcopy(case.after)]


def reads(api, count):
    """The same read, again and again, with an output that is long enough to mask."""
    model = ScriptedModel([bash("cat a.txt")] * count, api)
    return [model.step([TASK], lambda name, arguments: "a line\n" * 50) for _ in range(count)]


def is_in_order(wanted, messages):
    rest = iter(messages)
    return all(message in rest for message in wanted)


def test_the_walk_finds_the_types_that_the_sdks_declare():
    names = {str(case) for case in CASES}
    assert len(names) == len(CASES) > 150
    assert {"responses-mcp_approval_request", "anthropic-compaction", "chat-audio"} <= names
    assert {"anthropic-stop-pause_turn", "responses-stop-content_filter", "chat-stop-length"} <= names


@pytest.mark.parametrize("preset", PRESETS)
def test_no_preset_loses_a_message_or_takes_it_for_an_empty_reply(preset, tmp_path):
    checks = Policy.load(preset).check is not None
    files = {"check": "true"} if checks else {"files": "none"}
    guard = Guard({"extends": preset, "on_error": "raise", **files})
    # A run with a workspace is slow to set up, so each such preset takes another tenth of the cases.
    share = CASES[list(PRESETS).index(preset) % 10 :: 10]
    for case in share if checks and not os.environ.get("EVERY_CASE") else CASES:
        given = [TASK, *reads(case.api, 1)[0], *exchange(case)]
        before = copy.deepcopy(given)
        with guard.watch(tmp_path if checks else None) as run:
            sent = run.step(given)
            broken = ending_of(case.stop_reason) in ("cut_off", "failed")
            assert ("broken_reply" in run.reading.symptoms) == broken, case
            assert given == before, case
            if run.forking:  # the first attempt is kept, and comes back if no branch is better
                run.close()
                sent = run.messages
            assert sent[: len(given)] == given, case
            assert preset != "observe" or (sent == given and not run.interventions), case


@pytest.mark.parametrize("case", [case for case in CASES if "empty" not in case.name], ids=str)
def test_the_checkers_accept_it_and_a_note_never_makes_it_invalid(case):
    given = [TASK, *exchange(case)]
    CHECKERS[case.api](given)
    with guard_with(rule({"step": {"above": 0}}, "nudge")).watch() as run:
        sent = run.step(given)
    assert is_in_order(given, sent)
    CHECKERS[case.api](sent)


@pytest.mark.parametrize(
    "action",
    [
        {"rollback": {"to": "start"}},
        {"retry": {}},
        {"fork": {"from": "start", "branches": 2}},
        {"edit_context": {"drop_repeats": True, "drop_dead_ends": True, "keep_last": 0}},
    ],
    ids=lambda action: next(iter(action)),
)
def test_nothing_goes_back_across_it_or_drops_it_unless_it_is_understood(action):
    guard = guard_with(rule({"loop": True}, action), files="none", turns="many")
    for case in CASES:
        kind = case.name.removesuffix("-then-answer").removesuffix("-hosted")
        known_stop = kind.startswith(("stop-", "empty-")) and INVENTED not in kind
        if kind in UNDERSTOOD or known_stop:
            continue
        own = exchange(case)
        follows = [] if case.after else [GO_ON]
        with guard.watch() as run:
            messages = run.step([TASK, *own, *follows])
            for step in reads(case.api, 4):
                messages = run.step(messages + step)
            assert run.interventions or run.held, case
        if case.name.endswith("-then-answer") or ("edit_context" in action and kind == "computer_call"):
            own = own[:1]  # an answer may be undone, and a screenshot masked
        assert is_in_order(own, messages), case


@pytest.mark.parametrize("api", CHECKERS)
def test_an_invented_type_after_a_repeated_call_keeps_its_step_in_the_context(api):
    steps = reads(api, 4)
    if api == "responses":
        steps[1].insert(0, {"type": INVENTED})
    else:
        steps[1][0]["content"] = [*(steps[1][0]["content"] or []), {"type": INVENTED}]
    edit = {"edit_context": {"drop_repeats": True, "mask_outputs": False, "keep_last": 1}}
    with guard_with(rule({"step": 4}, edit)).watch() as run:
        messages = [TASK]
        for step in steps:
            messages = run.step(messages + step)
    assert messages == [TASK, *steps[1], *steps[3]]


def test_every_stop_reason_that_the_sdks_declare_ends_the_turn_or_not_as_it_should():
    for case in (case for case in CASES if case.name.startswith("stop-")):
        (step,) = to_steps([TASK, *exchange(case)])
        with Guard("observe").watch() as run:
            run.step([TASK, *exchange(case)])
            assert run.done == (step.ending != "paused"), case
        if case.stop_reason == INVENTED:
            assert step.ending == "unknown"
    assert to_steps([TASK, sdk_samples.answer("chat")])[0].ending == "complete"


def as_objects(case):
    """The reply as the SDK's own objects, built as leniently as its client builds them."""
    if case.api == "chat":
        return [ChatCompletion.construct(**case.response()).choices[0].message]
    if case.api == "responses":
        return Response.construct(**case.response()).output
    return [{"role": "assistant", "content": BetaMessage.construct(**case.response()).content}]


def test_sdk_objects_are_read_as_their_json_is():
    for case in CASES:
        given = [TASK, *as_objects(case), *case.after]
        assert to_steps(given) == to_steps([TASK, *case.reply, *case.after]), case


def test_a_stored_run_and_its_journal_keep_every_type(tmp_path):
    guard = guard_with(turns="many")
    for number, case in enumerate(CASES):
        given = [TASK, *exchange(case)]
        with guard.watch(journal=tmp_path / str(number)) as run:
            run.step(given)
            state = json.loads(json.dumps(run.state()))
        with guard.resume(state) as resumed:
            assert (resumed.messages, resumed.answered) == (given, run.answered), case
        if run.steps:
            (recorded,) = read_runs([tmp_path / str(number)])
            assert recorded.steps() == to_steps(given), case
