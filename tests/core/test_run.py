import copy
import dataclasses

import pytest
from anthropic.types import TextBlock, ToolUseBlock
from openai.types.chat import ChatCompletionMessage
from openai.types.responses import ResponseFunctionToolCall, ResponseReasoningItem
from scripts import DIALECTS, TASK, bash, commands, guard_with, made, notes, play, rule, shell
from structlog.testing import capture_logs

from guardrail import Guard, InputError, Intervention, Reading, register
from guardrail.testing import Reply, ScriptedModel, call


def reads(count):
    return [bash(f"cat {number}.py") for number in range(count)]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_final_answer_ends_the_run(dialect):
    run, _ = play(Guard("observe"), [*reads(2), "Done."], dialect=dialect)
    assert (run.done, run.outcome, run.steps, made(run)) == (True, "finished", 3, [])
    assert 0 < run.risk < 1


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_nudge_follows_the_last_of_parallel_results_and_stays_there(dialect):
    three = Reply("", [call("bash", command=f"cat {name}") for name in "abc"])
    run, model = play(
        guard_with(rule({"step": 1}, {"nudge": "Look."})), [three, *reads(2), "Done."], dialect=dialect
    )
    assert model.seen[1][-1] == {"role": "user", "content": "[guardrail] Look."}
    assert all(
        later[: len(earlier)] == earlier for earlier, later in zip(model.seen, model.seen[1:], strict=False)
    )
    assert made(run) == [(1, "nudge")]


def test_step_leaves_its_argument_alone_and_returns_the_same_objects():
    model, run = ScriptedModel(reads(2)), guard_with(rule({"step": 2}, "nudge")).watch()
    messages = run.step([TASK, *model.step([TASK], shell(None))])
    given = copy.deepcopy(messages) + model.step(messages, shell(None))
    before = copy.deepcopy(given)
    returned = run.step(given)
    assert given == before
    assert [id(message) for message in returned[:-1]] == [id(message) for message in given]


SDK_STEPS = {
    "chat": [
        ChatCompletionMessage.model_validate(
            {
                "role": "assistant",
                "tool_calls": [
                    {
                        "id": "1",
                        "type": "function",
                        "function": {"name": "bash", "arguments": '{"command": "pytest"}'},
                    }
                ],
            }
        ),
        {"role": "tool", "tool_call_id": "1", "content": "1 failed"},
    ],
    "responses": [
        ResponseReasoningItem(id="rs_1", type="reasoning", summary=[]),
        ResponseFunctionToolCall(
            type="function_call", call_id="1", name="bash", arguments='{"command": "pytest"}'
        ),
        {"type": "function_call_output", "call_id": "1", "output": "1 failed"},
    ],
    "anthropic": [
        {
            "role": "assistant",
            "content": [
                TextBlock(type="text", text="Test."),
                ToolUseBlock(type="tool_use", id="1", name="bash", input={"command": "pytest"}),
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "1 failed"}]},
    ],
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_sdk_objects_are_read_and_come_back_as_they_are(dialect):
    run, given = (
        guard_with(rule({"step": 1}, {"nudge": "You ran {last_call}."})).watch(),
        [TASK, *SDK_STEPS[dialect]],
    )
    *kept, note = run.step(given)
    assert all(a is b for a, b in zip(kept, given, strict=True))
    assert (note["content"], run.steps, run.done) == ('[guardrail] You ran "pytest".', 1, False)


def test_a_fenced_command_is_a_call_once_its_output_follows():
    run = guard_with(rule({"step": 1}, {"nudge": "{last_call}"})).watch()
    reply = {"role": "assistant", "content": "Test it.\n```bash\ncd repo && pytest\n```"}
    messages = run.step([TASK, reply, {"role": "user", "content": "2 passed"}])
    assert not run.done
    assert notes(messages) == ['[guardrail] "cd repo && pytest"']


@pytest.mark.parametrize("ending", ["", "\n", "```", "\n```"])
def test_a_fence_that_was_left_open_is_a_call_if_it_was_run(ending):
    reply = {"role": "assistant", "content": f"```python\nprint(1){ending}"}
    ran, asked = ({"role": "user", "content": text} for text in ("Test output:\n1\nexit code: 0", "Go on?"))
    assert (commands([TASK, reply, ran]), commands([TASK, reply, asked])) == (["print(1)"], [])


def test_final_overrides_the_guess_both_ways():
    run, answer = Guard("observe").watch(), [TASK, {"role": "assistant", "content": "Which file?"}]
    run.step(answer, final=False)
    assert not run.done
    messages = [*answer, {"role": "user", "content": "a.txt"}]
    run.step(messages + ScriptedModel([call("hand_over")]).step(messages, shell(None)), final=True)
    assert (run.done, run.steps) == (True, 2)


def test_the_same_messages_again_are_not_a_step():
    run, messages = Guard("observe").watch(), [TASK, *ScriptedModel(reads(1)).step([TASK], shell(None))]
    for given in ([TASK], messages, messages, copy.deepcopy(messages)):
        assert run.step(given) == given
    assert run.steps == 1


def test_history_is_step_zero():
    history = [TASK, {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Now b.txt."}]
    run = Guard("observe").watch(history=history)
    run.step(history + ScriptedModel(reads(1)).step(history, shell(None)))
    assert (run.steps, run.done) == (1, False)


def test_after_done_step_only_observes():
    run, model = play(guard_with(rule({"step": {"above": 1}}, "nudge")), ["Done.", *reads(1)])
    messages = [*run.messages, {"role": "user", "content": "More."}]
    messages += model.step(messages, shell(None))
    assert run.step(messages) == messages
    assert (run.done, run.steps, made(run)) == (True, 2, [])


def test_a_list_escalates_after_each_cooldown_and_its_last_action_repeats_up_to_times():
    do = [{"nudge": "one"}, {"nudge": "two"}]
    run, _ = play(guard_with(rule({"step": {"above": 0}}, do, cooldown=2, times=3)), [*reads(12), "Done."])
    assert made(run) == [(1, "nudge"), (4, "nudge"), (7, "nudge")]
    assert notes(run.messages) == ["[guardrail] one", "[guardrail] two", "[guardrail] two"]


def test_the_first_matching_rule_acts_and_only_that_one():
    run, _ = play(
        guard_with(rule({"step": 1}, "nudge", name="a"), rule({"step": 1}, "stop")), [*reads(1), "Done."]
    )
    assert [(i.rule, i.action) for i in run.interventions] == [("a", "nudge")]


def test_no_policy_can_send_an_answer_back_for_ever():
    run, _ = play(guard_with(rule({"final": True}, "nudge", cooldown=0)), lambda _: "Done.")
    assert (len(run.interventions), run.outcome) == (6, "finished")
    assert run.held[0].held == "the budget of 6 interventions is spent"


def test_stop_is_allowed_with_no_budget_left_and_may_end_on_a_reply():
    stop = {"stop": {"reply": "Gave up at step {step}."}}
    run, _ = play(guard_with(rule({"step": 2}, stop, name="limit"), budget={"interventions": 0}), reads(5))
    assert (run.outcome, run.stopped_by) == ("stopped by rule limit", "limit")
    assert run.messages[-1] == {"role": "assistant", "content": "Gave up at step 2."}


def test_nothing_is_put_between_a_call_and_its_result():
    run, step = (
        guard_with(rule({"step": 1}, "nudge")).watch(),
        ScriptedModel(reads(1)).step([TASK], shell(None)),
    )
    assert run.step([TASK, step[0]]) == [TASK, step[0]]
    assert len(notes(run.step([TASK, *step]))) == 1
    assert run.steps == 1


@pytest.mark.parametrize("dialect", DIALECTS)
def test_default_sends_an_empty_reply_back_in_a_form_that_the_provider_accepts(dialect):
    run, _ = play(Guard("default"), [*reads(1), "", "Done."], dialect=dialect)
    assert (made(run), run.steps) == ([(2, "nudge")], 3)


def test_with_many_turns_an_answer_does_not_end_the_run():
    run = guard_with(turns="many").watch()
    messages = run.step([TASK, {"role": "assistant", "content": "Which?"}])
    assert (run.done, run.answered) == (False, True)
    run.step([*messages, {"role": "user", "content": "The first."}])
    assert (run.done, run.answered) == (False, False)


def test_tokens_come_from_the_provider_where_given_and_a_rule_can_watch_them():
    run, model, messages = (
        guard_with(rule({"tokens": {"above": 2000}}, "stop")).watch(),
        ScriptedModel(reads(9)),
        [TASK],
    )
    while not run.done:
        usage = {"prompt_tokens": 800, "completion_tokens": 100}
        messages = run.step(messages + model.step(messages, shell(None)), usage=usage)
    assert (run.steps, run.tokens) == (3, 2700)


def test_a_host_that_trims_its_history_is_followed():
    run, model, messages = guard_with(rule({"step": 6}, "nudge")).watch(), ScriptedModel(reads(6)), [TASK]
    for _ in range(6):
        messages = [TASK, *messages[1:][-4:]]
        messages = run.step(messages + model.step(messages, shell(None)))
    assert (run.steps, len(messages), made(run)) == (6, 8, [(6, "nudge")])


EARLIER = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}, TASK]
REWRITES = {
    "marked": lambda messages: [{**message, "mark": len(messages)} for message in messages],
    "trimmed": lambda messages: messages[2:] if messages[0] == EARLIER[0] else messages,
    "summarised": lambda messages: [
        TASK,
        {"role": "assistant", "content": f"Summary {len(messages)}."},
        TASK,
        *messages[-2:],
    ],
}


@pytest.mark.parametrize("how", REWRITES)
def test_earlier_turns_and_summaries_are_no_steps_whatever_the_host_does_to_them(how):
    run, model, messages = Guard("observe").watch(history=EARLIER), ScriptedModel(reads(4)), EARLIER
    for count in range(1, 5):
        messages = REWRITES[how](messages) if count > 1 or how != "summarised" else messages
        messages = run.step(messages + model.step(messages, shell(None)))
        assert run.steps == run.reading.features["length"] == count


def test_a_callback_sees_everything_and_can_veto():
    events = []

    def veto(run, event):
        events.append(event)
        return False

    run, _ = play(guard_with(rule({"step": 1}, "stop"), callback=veto), [*reads(1), "Done."])
    assert [type(event) for event in events] == [Reading, Intervention, Intervention, Reading]
    assert (run.outcome, made(run), run.held[0].held) == ("finished", [], "the callback vetoed it")


def test_an_async_callback_whose_veto_would_go_unheard_is_refused():
    async def veto(run, event):
        return False

    with pytest.raises(InputError, match="plain function"):
        Guard(callback=veto)


def test_each_decision_is_one_log_event_and_one_span_event():
    from opentelemetry.sdk.trace import TracerProvider

    with capture_logs() as logs, TracerProvider().get_tracer("test").start_as_current_span("agent") as span:
        play(guard_with(rule({"step": 1}, "nudge", name="first")), [*reads(2), "Done."])
    assert [(log["event"], log["rule"], log["action"]) for log in logs] == [
        ("guardrail.decision", "first", "nudge")
    ]
    assert [(event.name, event.attributes["rule"]) for event in span.events] == [
        ("guardrail.decision", "first")
    ]


def test_a_model_that_the_classifier_was_not_calibrated_on_gets_one_warning():
    with capture_logs() as logs:
        for guard in (Guard("observe"), Guard("default")) * 2:  # only the second uses the risk
            play(guard, [*reads(2), "Done."], model="a-new-model")
    assert [log["event"] for log in logs] == ["guardrail.not_calibrated"]


def test_a_policy_that_calibrates_itself_is_told_how_far_it_has_come(tmp_path):
    with capture_logs() as logs:
        guard = Guard({"extends": "default", "self_calibrate": True})
        play(guard, [*reads(2), "Done."], model="a-new-model", journal=tmp_path)
    (why,) = (log["why"] for log in logs if log["event"] == "guardrail.not_calibrated")
    assert "has seen 0 runs" in why and "self_calibrate" not in why


def test_a_held_out_run_is_untouched_and_says_what_would_have_fired():
    run, _ = play(guard_with(rule({"step": 1}, "stop"), holdout="100%"), [*reads(1), "Done."])
    assert (run.outcome, made(run), [(held.step, held.action) for held in run.held]) == (
        "finished",
        [],
        [(1, "stop")],
    )


def test_the_holdout_share_is_chosen_by_run_id():
    guard = guard_with(rule({"step": 1}, "stop"), holdout=0.3)
    first, second = (
        [play(guard, ["Done."], run_id=f"run-{n}")[0].outcome for n in range(300)] for _ in range(2)
    )
    assert first == second
    assert 70 < first.count("finished") < 110


def test_registered_callables_serve_as_features_symptoms_and_actions():
    register.feature("calls_made")(lambda steps: sum(len(step.calls) for step in steps))
    register.symptom("read_two")(lambda steps: "2.py" in str(steps[-1].calls) and "it read 2.py")
    register.action("count_aloud")(lambda run: {"nudge": "{calls_made} calls"})
    guard = guard_with(
        rule({"calls_made": 2}, "count_aloud"),
        rule({"read_two": True}, "stop"),
        rule({"step": 99}, {"nudge": "{calls_made}"}),
    )
    run, _ = play(guard, reads(5))
    assert (made(run), notes(run.messages)) == ([(2, "nudge"), (3, "stop")], ["[guardrail] 2 calls"])


def test_a_guard_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Guard("observe").policy = None


@pytest.mark.parametrize(
    "policy",
    [
        {"rules": [rule({"loop": True}, "rollback")]},
        {"rules": [rule({"loop": True}, "fork")]},
        {"check": "true"},
    ],
)
def test_what_needs_files_is_refused_without_a_workspace_unless_the_policy_says_none(policy):
    with pytest.raises(InputError, match="needs a workspace"):
        Guard(policy).watch()
    assert not Guard({**policy, "files": "none"}).watch().done


def test_a_rule_that_has_fewer_actions_after_a_resume_goes_on_with_its_last():
    def guard(*texts):
        denials, nudges = ([{action: text} for text in texts] for action in ("deny", "nudge"))
        return guard_with(
            {"before": {"tool": "bash"}, "do": denials}, {"when": {}, "do": nudges, "cooldown": 0}
        )

    def step(run):
        reply = ScriptedModel([call("bash", command="ls")]).reply(run.messages)
        ((call_id, denial),) = run.review([*run.messages, *reply]).items()
        result = {"role": "tool", "tool_call_id": call_id, "content": denial}
        return denial, run.step([*run.messages, *reply, result])[-1]["content"]

    run = guard("First.", "Second.").watch(history=[{"role": "user", "content": "Fix it."}])
    assert all(text.endswith("First.") for text in step(run))
    assert all(text.endswith("Only.") for text in step(guard("Only.").resume(run.state())))


def test_a_call_written_as_text_is_named_in_plain_words_and_is_no_loop():
    run, _ = play(Guard("default"), ['{"name": "bash", "arguments": {"command": "ls"}}'] * 4)
    note = (
        "Your last reply could not be used: it wrote a tool call as plain text, so nothing was run."
        " Please go on, with a complete tool call or a complete answer."
    )
    assert [(each.rule, each.details["text"]) for each in run.interventions] == [("broken-reply", note)] * 2
