"""When a stream is held back, kept alive, cancelled and asked for again."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import anthropic
import httpx2
import openai
import pytest
from host_rows import APIS, bash, sdk_client, sdk_request, shared_http
from server_parts import (
    PATHS,
    Agent,
    Scripted,
    body_for,
    events_of,
    post,
    rule,
    serving,
    streamed,
    wait_for,
    whole,
)

from guardrail import Guard, register
from guardrail.testing import Provider, call

each_api = pytest.mark.parametrize("api", APIS)
SENDS_BACK = {"rules": [rule({"final": True}, {"nudge": "Again."}, times=1)]}
ERRORS = (openai.APIError, anthropic.APIError)


@contextmanager
def opened(server, api, body=None):
    with shared_http().stream(
        "POST", server.url + PATHS[api], json=body or body_for(api, stream=True)
    ) as got:
        yield got


def stalling(api, line, gate):
    """A stream that waits for `gate` shortly before its end."""
    events = events_of(api, line)
    return streamed(*events[:-2], gate, *events[-2:])


def slow_judge(release, asked):
    register.judge("slow")(lambda attempt: asked.append(attempt.answer) or release.wait(20))
    return {"judge": "slow", "rules": [rule({"final": True, "rejected": True}, "nudge")]}


@pytest.mark.parametrize(
    ("api", "host"), [("chat", "server"), ("responses", "client"), ("anthropic", "server")]
)
@pytest.mark.parametrize(
    ("policy", "line"),
    [
        ("observe", "Done."),
        ("default", "Done."),
        ({"rules": [rule({"step": 3}, "nudge"), rule({"loop": True}, "stop") | {"name": "b"}]}, "Done."),
        ({"rules": [rule({"final": True}, "nudge", shadow=True)]}, "Done."),
        ({**SENDS_BACK, "holdout": 1}, "Done."),
        (SENDS_BACK, call("bash", command="ls")),
    ],
)
def test_a_reply_that_no_rule_could_act_on_is_passed_on_before_it_ends(api, host, policy, line):
    gate = threading.Event()
    with Scripted(stalling(api, line, gate)) as provider, serving(policy, provider, keep_alive=99) as server:
        client = (
            sdk_client(api, server) if host == "server" else Guard(policy).wrap(sdk_client(api, provider))
        )
        resource, arguments = sdk_request(api, client, [{"role": "user", "content": "Go."}])
        stream = resource.create(**arguments, stream=True, timeout=10)
        next(stream)
        gate.set()
        assert list(stream)


@each_api
@pytest.mark.parametrize("broken", ["", '<tool_call>{"name": "bash"}</tool_call>'])
def test_under_the_default_policy_a_broken_reply_never_reaches_the_client(api, broken):
    replies = streamed(*events_of(api, broken)), streamed(*events_of(api, "Whole."))
    with Scripted(*replies) as provider, serving("default", provider) as server:
        assert Agent(api, stream=True).step(server) == "Whole."


def test_text_that_turns_out_broken_after_it_was_shown_is_not_sent_back():
    with Provider(["See:\n<tool_call>"]) as provider, serving("default", provider) as server:
        assert Agent("chat", stream=True).step(server).startswith("See:")
    assert [(held.rule, held.held) for held in server.runs[0].held] == [
        ("broken-reply", "this host cannot send a final answer back")
    ]


@each_api
def test_a_long_verdict_is_filled_with_pings_that_the_sdk_ignores(api):
    release, asked = threading.Event(), []
    with (
        Provider(["One.", "Two."]) as provider,
        serving(slow_judge(release, asked), provider, keep_alive=0.02) as server,
    ):
        with opened(server, api) as got:
            chunks = got.iter_bytes()
            early = b"".join(next(chunks) for _ in range(3))
            release.set()
            assert b'e."' not in early and b'e."' in b"".join(chunks)
        release.clear()
        threading.Timer(0.2, release.set).start()
        assert Agent(api, stream=True).step(server) == "Two."


@each_api
def test_after_a_ping_a_rate_limit_is_retried_and_a_lasting_error_is_an_event(api, monkeypatch):
    monkeypatch.setattr("guardrail.server.relay.RETRY_DELAYS", (0,))
    gate, limited = threading.Event(), whole(429, {"error": {"type": "rate_limit_error", "message": "Slow."}})
    two = streamed(*events_of(api, "Two."))
    replies = stalling(api, "One.", gate), limited, two, stalling(api, "One.", gate), limited, limited
    with Scripted(*replies) as provider, serving(SENDS_BACK, provider, keep_alive=0.01) as server:
        threading.Timer(0.2, gate.set).start()
        assert Agent(api, stream=True, max_retries=0).step(server) == "Two."
        gate.clear()
        threading.Timer(0.2, gate.set).start()
        with pytest.raises(ERRORS, match="Slow"):
            Agent(api, stream=True, max_retries=0).step(server)


@each_api
@pytest.mark.parametrize("policy", ["observe", SENDS_BACK])
def test_a_client_that_hangs_up_cancels_the_provider_and_its_retry_is_no_new_run(api, policy):
    replies = stalling(api, "One.", threading.Event()), streamed(*events_of(api, bash("ls")))
    with Scripted(*replies) as provider, serving(policy, provider, keep_alive=0.01) as server:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            body = json.dumps(body_for(api, stream=True))
            head = f"POST {PATHS[api]} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}"
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            wait_for(lambda: provider.requests)
        wait_for(lambda: provider.hung_up)
        assert "bash" in post(server, api, body_for(api, stream=True)).text
    assert [run.steps for run in server.runs] == [0]


def test_a_client_that_leaves_after_the_last_event_has_had_its_reply():
    replies = [streamed(*events_of("responses", text), threading.Event()) for text in ("One.", "Two.")]
    with Scripted(*replies) as provider, serving("observe", provider) as server:
        for count in (1, 2):
            with opened(server, "responses") as got:
                assert any("response.completed" in line for line in got.iter_lines())
            wait_for(lambda count=count: provider.hung_up == count)
    assert [run.outcome for run in server.runs] == ["finished"] * 2


def test_hanging_up_cancels_a_whole_reply_and_another_route_too():
    never = (200, [], [threading.Event()])
    with Scripted(never, never) as provider, serving("observe", provider) as server:
        for count, path in enumerate([PATHS["chat"], "/v1/embeddings"], 1):
            with pytest.raises(httpx2.ReadTimeout):
                shared_http().post(server.url + path, json=body_for("chat"), timeout=0.5)
            wait_for(lambda count=count: provider.hung_up == count)


@each_api
def test_a_client_that_times_out_during_a_verdict_gets_that_answer_on_its_retry(api):
    release, asked = threading.Event(), []
    with Provider(["One."]) as provider, serving(slow_judge(release, asked), provider) as server:
        with opened(server, api):
            wait_for(lambda: asked)
        threading.Timer(0.2, release.set).start()
        wait_for(lambda: 'status="hung_up"' in shared_http().get(f"{server.url}/metrics").text)
        assert 'e."' in post(server, api, body_for(api, stream=True)).text
    assert (asked, len(provider.requests), [run.steps for run in server.runs]) == (["One."], 1, [1])


@each_api
def test_a_stream_that_breaks_off_is_an_error_and_no_step(api):
    replies = streamed(*events_of(api, "One.")[:2], OSError()), streamed(*events_of(api, "Two."))
    with Scripted(*replies) as provider, serving("observe", provider) as server:
        agent = Agent(api, stream=True, max_retries=0)
        with pytest.raises(ERRORS, match="broke off"):
            agent.step(server)
        assert agent.step(server) == "Two."
    assert [run.steps for run in server.runs] == [1]


def test_a_wrapped_stream_that_is_read_as_bytes_can_still_be_sent_back():
    with Provider(["First.", "Second."]) as provider:
        completions = Guard(SENDS_BACK).wrap(sdk_client("chat", provider)).chat.completions
        with completions.with_streaming_response.create(**body_for("chat"), stream=True) as raw:
            text = "".join(raw.iter_lines())
    assert "Sec" in text and "Fir" not in text


def after_a_ping(api, *replies):
    """Send an answer back after a ping. The provider then gives `replies`. Returns the times of those."""
    times = []
    register.judge("slow")(lambda attempt: time.sleep(0.1) or bool(times) or "Not yet.")
    policy = {"judge": "slow", "rules": [rule({"final": True, "rejected": True}, "nudge", times=1)]}

    class Timed(Scripted):
        async def answer(self, request, send):
            if self.requests:
                times.append(time.monotonic())
            await super().answer(request, send)

    provider = Timed(streamed(*events_of(api, "One.")), *replies)
    with provider, serving(policy, provider, keep_alive=0.01) as server:
        assert Agent(api, stream=True, max_retries=0).step(server) == "Two."
    return times


@pytest.mark.parametrize("header", [("retry-after", "0.3"), ("retry-after-ms", "300")])
def test_after_a_ping_the_server_waits_as_long_as_the_provider_asks(header, monkeypatch):
    monkeypatch.setattr("guardrail.server.relay.RETRY_DELAYS", (0,))
    times = after_a_ping("anthropic", whole(429, {}, header), streamed(*events_of("anthropic", "Two.")))
    assert times[1] - times[0] >= 0.3


@each_api
def test_after_a_ping_a_held_stream_that_breaks_off_is_asked_for_again(api, monkeypatch):
    monkeypatch.setattr("guardrail.server.relay.RETRY_DELAYS", (0,))
    two = events_of(api, "Two.")
    assert len(after_a_ping(api, streamed(*two[:2], OSError()), streamed(*two))) == 2


def test_no_ping_hides_a_provider_that_has_gone_silent():
    silent = streamed(events_of("anthropic", "One.")[0], threading.Event())
    with (
        Scripted(silent) as provider,
        serving(SENDS_BACK, provider, keep_alive=0.01) as server,
        pytest.raises(httpx2.ReadTimeout),
    ):
        post(server, "anthropic", body_for("anthropic", stream=True), timeout=0.3)
