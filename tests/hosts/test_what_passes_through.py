"""Replies that are more than text and calls, and ways of calling a model that could miss the guard."""

import asyncio
import json

import anthropic
import httpx2
import openai
import pytest
from host_rows import (
    APIS,
    TASK,
    CannedProvider,
    bash,
    guard_with,
    last_seen,
    sdk_client,
    sdk_request,
    shared_http,
)
from sdk_samples import CASES, Case, answer

from guardrail import Guard, InputError, Stopped
from guardrail.integrations import run_of
from guardrail.sessions.apis import parse_reply
from guardrail.sessions.streams import StreamAssembler
from guardrail.testing import Provider
from guardrail.trajectory import wire

USER = {"role": "user", "content": TASK}
NAMED = {str(case): case for case in CASES}
AWS = {"aws_access_key": "a", "aws_secret_key": "b", "aws_region": "us-east-1"}
CLOUDS = {
    "AnthropicBedrock": AWS,
    "AnthropicBedrockMantle": AWS,
    "AnthropicVertex": {"access_token": "a", "region": "r", "project_id": "p"},
    "AnthropicFoundry": {"api_key": "a"},
}


def says(api, text, number=1, stop_reason=None):
    return Case("", api, [answer(api, text, number)], stop_reason=stop_reason).response(number)


def ask(api, guard, provider, messages=(USER,), **extra):
    client = guard.wrap(sdk_client(api, provider, max_retries=0))
    resource, arguments = sdk_request(api, client, list(messages))
    return resource.create(**arguments | extra)


def chunk(delta, finish_reason=None):
    return {"id": "c", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def assembled(api, events):
    assembler = StreamAssembler(api)
    assert [assembler.add(json.loads(json.dumps(event))) for event in events][-1]
    return parse_reply(api, assembler.response())


def test_a_stream_of_any_type_assembles_to_the_whole_response():
    for case in CASES:
        whole = parse_reply(case.api, case.response())
        streamed = assembled(case.api, wire.events(case.api, case.response(), {}))
        filled = [[{k: v for k, v in m.items() if v} for m in reply.messages] for reply in (whole, streamed)]
        assert (filled[0], whole.stop_reason) == (filled[1], streamed.stop_reason), case


def test_a_stream_whose_content_is_partly_a_list_ends_the_run():
    thinking = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]}
    events = [chunk(thinking), chunk(thinking), chunk({"content": "Do"}), chunk({"content": "ne."}, "stop")]
    with CannedProvider(events) as provider:
        stream = ask("chat", Guard({"on_error": "raise"}), provider, stream=True)
        assert [part.to_dict(warnings=False) for part in stream] == events
    thought, text = run_of(stream).messages[-1]["content"]
    assert (thought["thinking"][0]["text"], text["text"], run_of(stream).done) == ("Hm.Hm.", "Done.", True)


@pytest.mark.parametrize("index", [{}, {"index": 0}])
def test_streamed_calls_that_share_an_index_stay_apart(index):
    pieces = [{"id": "a", "function": {"name": "f", "arguments": "{"}}, {"function": {"arguments": "}"}}]
    pieces.append({"id": "b", "function": {"name": "g", "arguments": "{}"}})
    events = [*(chunk({"tool_calls": [piece | index]}) for piece in pieces), chunk({}, "tool_calls")]
    calls = assembled("chat", events).messages[0]["tool_calls"]
    assert [(call["id"], call["function"]["arguments"]) for call in calls] == [("a", "{}"), ("b", "{}")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_filtered_response_with_no_output_ends_the_run_in_one_request(stream):
    with CannedProvider(Case("", "responses", [], stop_reason="content_filter").response()) as provider:
        result = ask("responses", Guard("observe" if stream else "default"), provider, stream=stream)
        list(result)
    assert (len(provider.requests), run_of(result).outcome) == (1, "finished")


@pytest.mark.parametrize(
    ("api", "reason", "limit"),
    [
        ("chat", "length", "max_tokens"),
        ("chat", "length", "max_completion_tokens"),
        ("responses", "max_output_tokens", "max_output_tokens"),
    ],
)
def test_a_cut_reply_is_sent_back_only_if_the_caller_set_no_limit(api, reason, limit):
    for extra, requests in (({limit: 5}, 1), ({"extra_body": {limit: 5}}, 1), ({}, 2)):
        with CannedProvider(says(api, "Half", 1, reason), says(api, "Whole.", 2)) as provider:
            response = ask(api, Guard("default"), provider, **extra)
        assert (len(provider.requests), response.id[-1]) == (requests, str(requests))
        assert b"finish_reason" not in provider.requests[-1].body


def test_if_the_provider_refuses_a_nudged_answer_the_caller_gets_that_answer():
    full = says("anthropic", "Half", 1, "server_timeout")
    with CannedProvider(full, 400) as provider:
        response = ask("anthropic", Guard("default"), provider)
    assert (response.to_dict(), run_of(response).outcome) == (full, "the provider refused a nudge")
    with CannedProvider(full, 500) as provider, pytest.raises(anthropic.InternalServerError):
        ask("anthropic", Guard("default"), provider)


@pytest.mark.parametrize("api", APIS)
def test_when_an_earlier_answer_wins_the_caller_gets_its_very_response(api):
    fork = {"fork": {"branches": 2, "from": "start", "steps": "end", "select": ["shortest"]}}
    responses = [says(api, "The first.", 1), says(api, "Short.", 2), says(api, "A longer answer.", 3)]
    with CannedProvider(*responses) as provider:
        response = ask(api, guard_with(fork, {"final": True}, files="none"), provider)
    assert len(provider.requests) == 3 and response.to_dict() == responses[1]


def test_a_paused_turn_is_a_step_that_keeps_its_place_when_the_answer_is_sent_back():
    paused = NAMED["anthropic-server_tool_use"]
    responses = paused.response(), says("anthropic", "Early.", 2), says("anthropic", "Late.", 3)
    with CannedProvider(*responses) as provider:
        client = guard_with({"nudge": "Mind."}, {"final": True}).wrap(sdk_client("anthropic", provider))
        first = client.messages.create(model="m", max_tokens=9, messages=[USER])
        last = client.messages.create(model="m", max_tokens=9, messages=[USER, *paused.reply])
    note = {"role": "user", "content": "[guardrail] Mind."}
    assert provider.requests[-1].json["messages"] == [
        USER,
        *paused.reply,
        answer("anthropic", "Early."),
        note,
    ]
    assert (run_of(first) is run_of(last), run_of(last).steps) == (True, 3)


def test_a_run_goes_on_after_a_compaction_replaces_its_history():
    compaction = NAMED["anthropic-compaction"]
    with CannedProvider(compaction.response(), says("anthropic", "Done.", 2)) as provider:
        create = Guard("default").wrap(sdk_client("anthropic", provider)).beta.messages.create
        first = create(model="m", max_tokens=9, messages=[USER])
        sent = [*compaction.reply, {"role": "user", "content": "Go on."}]
        last = create(model="m", max_tokens=9, messages=sent)
    assert provider.requests[-1].json["messages"] == sent
    assert run_of(first) is run_of(last) and run_of(last).outcome == "finished"


def test_a_callers_own_finish_reason_field_is_left_on_its_message():
    sent = [USER, {"role": "assistant", "content": "One.", "finish_reason": "stop"}, USER]
    with CannedProvider(says("chat", "Two.")) as provider:
        ask("chat", Guard("observe"), provider, sent)
    assert provider.requests[0].json["messages"] == sent


def test_messages_in_extra_body_get_the_edits():
    with Provider(["Early.", "Late."]) as provider:
        ask("chat", guard_with({"nudge": "Mind."}), provider, [], extra_body={"messages": [USER]})
    assert "Mind." in last_seen(provider) and TASK in last_seen(provider)


@pytest.mark.parametrize("name", CLOUDS)
@pytest.mark.parametrize("beta", [False, True])
def test_a_cloud_client_is_guarded_and_so_are_its_copies_and_its_async_twin(name, beta):
    def create(client):
        return (client.beta if beta else client).messages.create(model="m", max_tokens=9, messages=[USER])

    guard = guard_with({"nudge": "Mind."}, {"final": True})
    with CannedProvider(*(says("anthropic", "Done.", n) for n in range(6))) as provider:
        options = {"base_url": provider.anthropic_url, **CLOUDS[name]}
        client = guard.wrap(getattr(anthropic, name)(**options, http_client=shared_http()))
        twin = getattr(anthropic, f"Async{name}")(**options, http_client=httpx2.AsyncClient(verify=False))
        responses = (
            create(client),
            create(client.with_options(timeout=9)),
            asyncio.run(create(guard.wrap(twin))),
        )
    assert [response.id for response in responses] == ["msg_1", "msg_3", "msg_5"]
    assert [b"Mind." in request.body for request in provider.requests] == [False, True] * 3


def test_bedrock_streams_a_stops_reply_though_its_own_streams_are_framed_otherwise():
    use = NAMED["anthropic-tool_use"]
    with CannedProvider(use.response()) as provider:
        client = anthropic.AnthropicBedrock(base_url=provider.anthropic_url, http_client=shared_http(), **AWS)
        messages = guard_with({"stop": {"reply": "Enough."}}).wrap(client).messages
        messages.create(model="m", max_tokens=9, messages=[USER])
        with messages.stream(model="m", max_tokens=9, messages=[USER, *use.reply, *use.after]) as stream:
            assert stream.get_final_text() == "Enough."


def test_a_client_that_cannot_be_guarded_is_refused_at_set_up():
    class Lookalike:
        post = copy = with_options = lambda self: self

    class Delegating(anthropic.Anthropic):
        def __init__(self, **options):
            super().__init__(**options)
            self.messages = anthropic.Anthropic(http_client=shared_http()).messages

    class NoArguments(openai.OpenAI):
        def __init__(self):
            super().__init__(http_client=shared_http())

    for client, cause in (
        (Lookalike(), "takes an OpenAI or Anthropic client, not a .*Lookalike"),
        (openai, "takes an OpenAI or Anthropic client"),
        (Delegating(http_client=shared_http()), "`messages` belongs to another client"),
        (NoArguments(), "cannot copy this NoArguments"),
    ):
        with pytest.raises(InputError, match=cause):
            Guard().wrap(client)


def test_a_batch_or_a_websocket_on_a_wrapped_client_warns_that_it_is_unguarded():
    with CannedProvider({"id": "batch"}) as provider:
        with pytest.warns(UserWarning, match="/v1/messages/batches is not guarded"):
            Guard().wrap(sdk_client("anthropic", provider)).messages.batches.create(requests=[])
        with pytest.warns(UserWarning, match="WebSocket connection is not guarded"):
            Guard().wrap(sdk_client("responses", provider)).responses.connect()


@pytest.mark.parametrize("is_async", [False, True])
def test_through_litellm_a_stop_is_a_bad_request_and_a_retry_reaches_no_provider(is_async):
    import litellm

    with Provider([bash("ls"), "Done."]) as provider:
        client = guard_with("stop").wrap(sdk_client("chat", provider, is_async))

        def complete(messages):
            given = {"model": "openai/m", "messages": messages, "client": client}
            return asyncio.run(litellm.acompletion(**given)) if is_async else litellm.completion(**given)

        reply = complete([USER]).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "a.txt"}
        for _ in range(2):
            with pytest.raises(litellm.BadRequestError, match="stopped by rule mine") as raised:
                complete([USER, reply.model_dump(), result])
    assert (raised.value.status_code, Stopped.status_code, len(provider.requests)) == (400, 400, 1)
