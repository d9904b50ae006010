"""Requests that must change for another model or another route, and those that cannot be guarded."""

import json

import pydantic
import pytest
from host_rows import APIS, TASK, CannedProvider, bash, guard_with, sdk_client, sdk_request, sdk_step
from openai.types.responses import ResponseInputItem
from sdk_samples import Case, answer
from server_parts import post, serving

from guardrail import Guard, InputError
from guardrail.agent.parameters import after_refusal, fit
from guardrail.integrations import run_of
from guardrail.testing import Provider
from guardrail.trajectory.messages import with_changes

USER = {"role": "user", "content": TASK}
ADAPTIVE = {"type": "adaptive"}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
CLEARS = {"edits": [{"type": "clear_thinking_20251015"}]}
CHAT = {"messages": []}
DENIES = {"rules": [{"before": {"tool": "refund"}, "do": "deny"}]}


@pytest.mark.parametrize(
    ("model", "given", "sent"),
    [
        ("gpt-5", {"temperature": 0, "top_p": 1, "input": []}, {"input": []}),
        ("openai:o3", {**CHAT, "max_tokens": 9, "stop": "x"}, {**CHAT, "max_completion_tokens": 9}),
        ("gpt-5", {**CHAT, "prediction": {"type": "content"}}, CHAT),
        ("gpt-5.2", {"temperature": 0}, {"temperature": 0}),
        (
            "gpt-5.2",
            {"temperature": 0, "reasoning": {"effort": "minimal"}},
            {"temperature": 0, "reasoning": {"effort": "none"}},
        ),
        ("gpt-5-mini", {"reasoning": {"effort": "xhigh"}}, {"reasoning": {"effort": "high"}}),
        (
            "gpt-5.4",
            {**CHAT, "tools": [1], "reasoning_effort": "low"},
            {**CHAT, "tools": [1], "reasoning_effort": "none"},
        ),
        (
            "gpt-4.1",
            {"reasoning": {}, "text": {"verbosity": "low"}, "include": ["reasoning.encrypted_content"]},
            {},
        ),
        ("gpt-4o", {"max_output_tokens": 99_000}, {"max_output_tokens": 16_384}),
        ("claude-opus-4-7", {"thinking": BUDGET, "temperature": 1, "top_k": 5}, {"thinking": ADAPTIVE}),
        (
            "claude-haiku-4-5",
            {"thinking": ADAPTIVE, "max_tokens": 2000},
            {"thinking": BUDGET, "max_tokens": 2000},
        ),
        (
            "claude-haiku-4-5",
            {"thinking": ADAPTIVE, "max_tokens": 99, "context_management": CLEARS},
            {"thinking": {"type": "disabled"}, "max_tokens": 99},
        ),
        (
            "claude-sonnet-4-5-20250929",
            {"max_tokens": 128_000, "output_config": {"effort": "high"}},
            {"max_tokens": 64_000},
        ),
        ("claude-opus-4-5", {"temperature": 1, "top_p": 1, "speed": "fast"}, {"temperature": 1}),
        ("claude-opus-4-6", {"output_config": {"effort": "xhigh"}}, {"output_config": {"effort": "high"}}),
        (
            "claude-opus-5-5",
            {"thinking": {"type": "disabled"}, "tool_choice": {"type": "any"}},
            {"tool_choice": {"type": "auto"}},
        ),
        ("claude-sonnet-5-5", {"thinking": {"type": "disabled"}}, {"thinking": {"type": "between_tools"}}),
        ("claude-3-5-haiku-latest", {"thinking": BUDGET, "max_tokens": 9000}, {"max_tokens": 8192}),
        ("my-own", {"temperature": 0, "max_tokens": 9}, {"temperature": 0, "max_tokens": 9}),
    ],
)
def test_a_request_is_changed_as_the_models_documents_ask(model, given, sent):
    assert with_changes(given, fit(model, given)) == sent


@pytest.mark.parametrize(
    ("error", "changes"),
    [
        ({"message": "Unsupported parameter.", "param": "temperature", "code": None}, {"temperature": None}),
        ({"message": "`temperature` is deprecated for this model."}, {"temperature": None}),
        (
            {"param": "max_tokens", "code": "unsupported_parameter"},
            {"max_tokens": None, "max_completion_tokens": 900},
        ),
        ({"message": "max_tokens: 900 > 512, which is the most allowed"}, {"max_tokens": 512}),
        ({"message": "Your organization must be verified."}, {}),
    ],
)
def test_a_refusal_says_what_to_change(error, changes):
    assert after_refusal({"temperature": 0, "max_tokens": 900}, error) == changes


def test_when_thinking_is_turned_off_in_mid_turn_the_edit_that_clears_it_goes_too():
    with Provider([bash("ls"), "Done."]) as provider:
        client = guard_with({"switch_model": "claude-opus-4-5"}).wrap(sdk_client("anthropic", provider))
        messages = [USER]
        for _ in range(2):
            given = {"model": "m", "max_tokens": 2000, "thinking": BUDGET, "context_management": CLEARS}
            response = client.beta.messages.create(messages=messages, **given)
            messages = messages + sdk_step("anthropic", response, lambda command: "ok")[0]
    assert ["context_management" in request.json for request in provider.requests] == [True, False]


def rolled_back(api, provider, mark=lambda message: message):
    """A client, and its messages after a step that the guard has taken back."""
    guard = guard_with({"rollback": {"to": 1}}, {"step": 2}, files="none")
    client = guard.wrap(sdk_client(api, provider, max_retries=0))
    messages = [USER]
    for _ in range(3):
        resource, arguments = sdk_request(api, client, [*messages[:-1], mark(messages[-1])])
        messages = messages + sdk_step(api, resource.create(**arguments), lambda command: command)[0]
    return client, messages


def test_a_compaction_and_a_count_of_tokens_are_not_sent_the_steps_that_were_taken_back():
    with Provider([bash("kept"), bash("echo undone"), bash("later")] * 2) as provider:
        client, messages = rolled_back("responses", provider)
        calls = [client.responses.compact, client.responses.input_tokens.count]
        client, sent = rolled_back("anthropic", provider)
        for call in calls:
            with pytest.raises(Exception, match="no such path"):
                call(model="m", input=messages)
        with pytest.raises(Exception, match="no such path"):
            client.messages.count_tokens(model="m", messages=sent)
    for request in provider.requests[-3:]:
        assert b"later" in request.body and b'"echo undone"' not in request.body


def test_a_run_goes_on_after_a_compaction_through_the_proxy():
    summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "x"}
    call = {"type": "function_call", "call_id": "c1", "name": "bash", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c1", "output": "ok"}
    outputs = [call], [USER, summary], [answer("responses")]
    responses = [Case("", "responses", output).response(number) for number, output in enumerate(outputs)]
    with CannedProvider(*responses) as provider, serving("observe", provider) as server:
        post(server, "responses")
        client = sdk_client("responses", server).with_options(default_headers={"Authorization": "Bearer k"})
        client.responses.compact(model="m", input=[USER, call, result])
        client.responses.create(model="m", input=[USER, summary])
    assert [run.outcome for run in server.runs] == ["finished"]


def test_a_rollback_keeps_a_cache_mark_at_the_end_of_the_request():
    def mark(message):
        if isinstance(message["content"], str):
            return message
        return {**message, "content": [{**message["content"][0], "cache_control": {"type": "ephemeral"}}]}

    with Provider([bash("kept"), bash("undone"), bash("later")]) as provider:
        rolled_back("anthropic", provider, mark)
    last = provider.requests[-1].json["messages"]
    assert json.dumps(last).count("cache_control") == json.dumps(last[-1]).count("cache_control") == 1


@pytest.mark.parametrize(
    ("api", "extra"),
    [("responses", {"prompt_cache_options": {"prewarm": True}}), ("anthropic", {"max_tokens": 0})],
)
def test_a_request_that_only_warms_the_cache_is_sent_once_and_is_no_run(api, extra):
    with Provider([""]) as provider, serving("default", provider) as server:
        resource, arguments = sdk_request(api, sdk_client(api, server), [USER])
        resource.create(**arguments | extra)
    assert (len(provider.requests), server.runs) == (1, [])


@pytest.mark.parametrize(
    ("api", "reason"), [("anthropic", "model_context_window_exceeded"), ("chat", "length")]
)
def test_a_reply_that_a_full_context_cut_off_is_not_nudged(api, reason):
    response = Case("", api, [answer(api, "Half")], stop_reason=reason).response()
    response["usage"] = {"prompt_tokens": 127_000, "completion_tokens": 1000}
    with CannedProvider(response) as provider:
        resource, arguments = sdk_request(api, Guard("default").wrap(sdk_client(api, provider)), [USER])
        resource.create(**arguments | {"model": "gpt-4o"})
    assert len(provider.requests) == 1


@pytest.mark.parametrize("host", ["client", "server"])
def test_what_would_escape_a_before_rule_is_refused(host):
    with Provider([]) as provider, serving(DENIES, provider) as server:
        openai, _, anthropic = (
            sdk_client(api, server) if host == "server" else Guard(DENIES).wrap(sdk_client(api, provider))
            for api in APIS
        )
        for ask in (
            lambda: openai.responses.create(model="m", input=TASK, background=True),
            lambda: openai.completions.create(model="m", prompt=TASK),
            lambda: openai.post("/agents/sessions/s/events", cast_to=object, body={}),
            lambda: openai.post("/threads/t/runs/r/submit_tool_outputs", cast_to=object, body={}),
            lambda: openai.post("/api/chat", cast_to=object, body={}),
            lambda: anthropic.messages.batches.create(requests=[]),
        ):
            with pytest.raises(InputError if host == "client" else Exception, match="cannot be guarded"):
                ask()
    assert provider.requests == []


@pytest.mark.parametrize("host", ["client", "server"])
def test_under_a_limit_a_chat_stream_gives_its_usage_and_the_caller_sees_no_extra_chunk(host):
    policy = {"limits": {"tokens": 9999}}
    with Provider(["Done."]) as provider, serving(policy, provider) as server:
        client = (
            sdk_client("chat", server)
            if host == "server"
            else Guard(policy).wrap(sdk_client("chat", provider))
        )
        stream = client.chat.completions.create(model="m", messages=[USER], stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Done."
    run = server.runs[0] if host == "server" else run_of(stream)
    assert (run.outcome, run.estimated) == ("finished", False)


@pytest.mark.parametrize(
    ("made", "answered_by"),
    [
        ({"type": "custom_tool_call", "name": "apply_patch", "input": "prod"}, "custom_tool_call_output"),
        ({"type": "shell_call", "action": {"commands": ["rm prod"]}}, "shell_call_output"),
        ({"type": "local_shell_call", "action": {"command": ["rm", "prod"]}}, "local_shell_call_output"),
        ({"type": "apply_patch_call", "operation": {"path": "prod"}}, "apply_patch_call_output"),
        ({"type": "computer_call", "action": {"type": "type", "text": "prod"}}, "computer_call_output"),
        ({"type": "mcp_approval_request", "name": "drop", "arguments": "prod"}, "mcp_approval_response"),
    ],
)
def test_a_denied_call_gets_an_output_of_its_own_kind(made, answered_by):
    denied = Case("", "responses", [{**made, "id": "call_1", "call_id": "call_1"}]).response()
    done = Case("", "responses", [answer("responses", "Done.", 2)]).response(2)
    guard = Guard({"on_error": "raise", "rules": [{"before": {"matches": "prod"}, "do": "deny"}]})
    with CannedProvider(denied, done) as provider:
        reply = guard.wrap(sdk_client("responses", provider)).responses.create(model="m", input=TASK)
    output = provider.requests[1].json["input"][-1]
    assert (reply.output_text, output["type"]) == ("Done.", answered_by)
    pydantic.TypeAdapter(ResponseInputItem).validate_python(output)


def test_a_denied_legacy_function_call_is_answered_in_the_role_function():
    made = {"role": "assistant", "content": None, "function_call": {"name": "refund", "arguments": "{}"}}
    replies = [Case("", "chat", [message]).response() for message in (made, answer("chat", "Done."))]
    with CannedProvider(*replies) as provider:
        Guard(DENIES).wrap(sdk_client("chat", provider)).chat.completions.create(model="m", messages=[USER])
    result = provider.requests[1].json["messages"][-1]
    assert (result["role"], result["name"]) == ("function", "refund")


@pytest.mark.parametrize(("status", "message"), [(402, "More credits."), (429, "Request too large for big.")])
def test_the_earlier_answer_comes_back_if_the_account_can_never_afford_the_retry(status, message):
    class Poor(Provider):
        def _answer(self, request):
            if request.json["model"] == "big":
                return status, {"error": {"message": message}}
            return super()._answer(request)

    retry = {"when": {"final": True}, "times": 1, "do": {"retry": {"model": "big"}}}
    with Poor(["First."]) as provider:
        client = Guard({"files": "none", "rules": [retry]}).wrap(sdk_client("chat", provider, max_retries=0))
        reply = client.chat.completions.create(model="m", messages=[USER])
    assert reply.choices[0].message.content == "First."
