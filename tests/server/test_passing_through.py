"""What the guard has no reason to change reaches the other side as it was sent."""

import gzip
import json
import socket
import subprocess
import sys

import pytest
import zstandard
from host_rows import APIS, EVERY_CASE, CannedProvider, shared_http
from sdk_samples import CASES
from server_parts import PATHS, Scripted, body_for, events_of, post, rule, serving, streamed, whole

from guardrail import Guard
from guardrail.server import Server, ServerSettings
from guardrail.testing import Provider

each_api = pytest.mark.parametrize("api", APIS)
USER = {"role": "user", "content": "Go on."}
NUDGES = {"rules": [rule({"final": True}, {"nudge": "Again."}, times=1)]}


@each_api
def test_under_observe_every_byte_and_header_passes_both_ways(api):
    sent = json.dumps(body_for(api, stream=True, novel={"n": 1.10, "text": "é"}), indent=3).encode() + b"\n"
    odd = b"".join(events_of(api, "Déjà vu.")).replace(b"\n", b"\r\n")
    odd = b": hello\r\n\r\nevent: novel\r\ndata: not json\r\n\r\n" + odd + b": no end"
    headers = [("content-type", "text/event-stream"), ("set-cookie", "a=1"), ("set-cookie", "b=2")]
    pieces = [odd[at : at + 7] for at in range(0, len(odd), 7)]
    own = {"authorization": "Bearer k", "x-novel": "1", "x-guardrail-task": "t", "user-agent": "mine"}
    with Scripted((200, headers, pieces)) as provider, serving("observe", provider) as server:
        got = shared_http().post(f"{server.url}{PATHS[api]}?beta=true&a=%2F", content=sent, headers=own)
        shared_http().cookies.clear()
    [request] = provider.requests
    assert (request.content, got.content, got.headers.get_list("set-cookie")) == (sent, odd, ["a=1", "b=2"])
    assert (request.url.path, request.url.query) == (PATHS[api], "beta=true&a=%2F")
    assert [request.headers.get(name) for name in own] == ["Bearer k", "1", None, "mine"]
    assert [(run.task_id, run.outcome, run.steps) for run in server.runs] == [("t", "finished", 1)]


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_every_type_that_the_sdks_declare_passes_unchanged_even_when_held_back(api, stream):
    policy = {"rules": [rule({"final": True, "tokens": "9m"}, "nudge")], "on_error": "raise"}
    with CannedProvider() as provider, serving(policy, provider) as server:
        cases = [case for case in CASES if case.api == api]
        for case in cases if EVERY_CASE else cases[stream::2]:
            provider.responses, messages = [case.response()], [USER, *case.reply, *(case.after or [USER])]
            body = body_for(api, stream=stream) | {"input" if api == "responses" else "messages": messages}
            provider.requests.clear()
            direct = shared_http().post(provider.anthropic_url + PATHS[api], json=body)
            sent = provider.requests.pop()
            assert post(server, api, body).content == direct.content, case
            assert direct.status_code == 200 and [each.body for each in provider.requests] == [sent.body], (
                case
            )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("api", "status"), [("chat", 400), ("responses", 429), ("anthropic", 529)])
def test_an_error_passes_with_its_headers_and_is_not_retried(api, stream, status):
    error = whole(status, {"error": {"message": "No."}}, ("retry-after", "7"))
    with Scripted(error) as provider, serving(NUDGES, provider) as server:
        got = post(server, api, body_for(api, stream=stream))
    assert (got.status_code, got.headers["retry-after"], got.content) == (status, "7", error[2][0])


def test_other_routes_go_to_the_provider_that_the_request_is_for():
    packed = (200, [("content-encoding", "gzip")], [gzip.compress(b"list")])
    moved = (307, [("location", "/elsewhere")], [])
    with Scripted(packed, whole(200, {}), moved) as openai, Scripted(*[whole(200, {})] * 2) as anthropic:
        settings = ServerSettings(Guard(), f"{openai.url}/gateway/v1/?version=2", anthropic.url, max_body=10)
        with Server(settings) as server:
            assert shared_http().get(f"{server.url}/v1/models?a=1").content == b"list"
            shared_http().post(f"{server.url}/v1/files", content=iter([b"x" * 99_999, b"y"]))
            assert shared_http().delete(f"{server.url}/v1/responses/r%2F1").status_code == 307
            shared_http().get(f"{server.url}/v1/models", headers={"anthropic-version": "1"})
            shared_http().post(f"{server.url}/v1/messages/batches/b/cancel", json=body_for("anthropic"))
    assert [(r.method, r.scope["raw_path"], r.url.query, len(r.content)) for r in openai.requests] == [
        ("GET", b"/gateway/v1/models", "version=2&a=1", 0),
        ("POST", b"/gateway/v1/files", "version=2", 100_000),
        ("DELETE", b"/gateway/v1/responses/r%2F1", "version=2", 0),
    ]
    assert [request.url.path for request in anthropic.requests] == [
        "/v1/models",
        "/v1/messages/batches/b/cancel",
    ]


@pytest.mark.parametrize("sent", [b"", b"{", b"[1]", b'{"messages": 3}', b'{"messages": []}', b"[" * 99_999])
def test_a_body_that_the_guard_cannot_read_is_the_providers_to_refuse(sent):
    with Scripted(whole(400, {"error": "Bad."})) as provider, serving("default", provider) as server:
        got = shared_http().post(server.url + PATHS["chat"], content=sent)
    assert (got.json(), provider.requests[0].content) == ({"error": "Bad."}, sent)


@pytest.mark.parametrize(("depth", "status"), [(150, 200), (600, 400), (99_999, 400)])
def test_deep_json_is_guarded_or_refused_by_name(depth, status):
    sent = '{"model": "m", "messages": [{"role": "user", "content": %s}]}' % ("[" * depth + "]" * depth)
    with Scripted(whole(200, {})) as provider, serving("default", provider) as server:
        got = shared_http().post(server.url + PATHS["chat"], content=sent)
    assert (got.status_code, "nested more than 200" in got.text) == (status, status == 400)


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("zstd", zstandard.compress)])
def test_compressed_requests_and_replies_are_guarded(name, pack):
    first = (200, [("content-encoding", "gzip")], [gzip.compress(b"".join(events_of("responses", "One.")))])
    sent = pack(json.dumps(body_for("responses", stream=True, novel="half \ud83d")).encode())
    with (
        Scripted(first, streamed(*events_of("responses", "Two."))) as provider,
        serving(NUDGES, provider) as server,
    ):
        got = shared_http().post(
            server.url + PATHS["responses"], content=sent, headers={"content-encoding": name}
        )
    again = provider.requests[1]
    assert "Two." in got.text and "One." not in got.text and provider.requests[0].content == sent
    assert "content-encoding" not in again.headers and json.loads(again.content)["novel"] == "half \ud83d"


def test_a_provider_that_cannot_be_reached_is_a_502_and_the_retry_is_the_same_run():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        runs, url = [], f"http://user:secret@127.0.0.1:{unused.getsockname()[1]}/v1"
        with Server(ServerSettings(Guard(), url, on_run=runs.append)) as server:
            got, _, other = post(server, "chat"), post(server, "chat"), post(server, "anthropic")
    assert (got.status_code, len(runs)) == (502, 1) and "secret" not in got.text
    assert other.status_code == 404 and "--anthropic-url" in other.json()["error"]["message"]


def test_a_websocket_is_refused_in_the_way_that_makes_clients_use_http():
    with Scripted() as provider, serving("default", provider) as server:
        headers = {"connection": "upgrade", "upgrade": "websocket"}
        assert shared_http().get(f"{server.url}/v1/responses", headers=headers).status_code == 426


def test_a_model_of_the_other_provider_is_never_asked_for():
    policy = {"rules": [rule({"final": True}, {"switch_model": "gpt-5"})]}
    with Provider(["Done."]) as provider, serving(policy, provider) as server:
        with pytest.warns(UserWarning, match="a request to the anthropic API cannot do"):
            assert post(server, "anthropic").json()["content"][0]["text"] == "Done."
        with serving({"model": "gpt-5"}, provider) as server:
            assert "model: gpt-5" in post(server, "anthropic").json()["error"]["message"]


def test_the_library_loads_nothing_of_the_server_and_the_server_no_sdk():
    code = (
        "import sys, guardrail; guardrail.Guard().watch().close()\n"
        "assert not {'aiohttp', 'uvicorn', 'starlette', 'redis', 'prometheus_client'} & set(sys.modules)\n"
        "import guardrail.cli.serve\n"
        "assert not {'openai', 'anthropic'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
