"""Who is let in, and what a request can never decide."""

import gzip
import http.client
import json
import urllib.error
import urllib.request

import httpx
import pytest
from host_rows import bash, shared_http
from server_parts import PATHS, Agent, Scripted, body_for, post, serving, whole
from starlette.datastructures import Headers

from guardrail import Guard, InputError
from guardrail.server import Server, ServerSettings
from guardrail.server.access import Access
from guardrail.server.errors import Refused
from guardrail.testing import Provider
from guardrail.trajectory.journal import find_journals

KEY = "made-up-key-0123456789"


def status_of(server, target, **headers):
    """With no client library in between, which would tidy the target and wait to send the body."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=10)
    connection.request("POST", target, headers={name.replace("_", "-"): v for name, v in headers.items()})
    status = connection.getresponse().status
    connection.close()
    return status


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "localhost:1"}, 200),
        ({"host": "[::1]:1"}, 200),
        ({"host": "guard.test"}, 200),
        ({"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({"host": "other.test"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"host": "other.test@localhost"}, 403),
        ({"host": "["}, 403),
        ({"origin": "https://other.test"}, 403),
        ({"origin": "http://localhost:1"}, 403),
        ({"origin": "null"}, 403),
    ],
)
def test_a_foreign_host_or_origin_is_refused_on_every_route(headers, status):
    access = Access(allowed_hosts=["Guard.test"])
    with Scripted(whole(200, {})) as provider, serving("observe", provider, access) as server:
        got = [shared_http().get(server.url + path, headers=headers) for path in ("/v1/models", "/metrics")]
    assert [each.status_code for each in got] == [status, status] and len(provider.requests) == (
        status == 200
    )


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "guard.test"])
def test_any_address_but_loopback_needs_a_token(host):
    with pytest.raises(InputError, match="GUARDRAIL_TOKEN"):
        Access(host)
    access = Access(host, "t")  # nothing listens: the rules alone are asked
    access.check("/metrics", Headers({"host": "192.0.2.1:8787", "x-guardrail-token": "t"}))
    with pytest.raises(Refused, match="--allow-host"):
        access.check("/metrics", Headers({"host": "other.test", "x-guardrail-token": "t"}))


def test_the_token_lets_a_client_in_and_never_reaches_the_provider():
    with (
        Scripted(*[whole(200, {})] * 3) as provider,
        serving("observe", provider, Access(token="t0k")) as server,
    ):
        for wrong in ({}, {"x-guardrail-token": "t0"}, {"x-guardrail-token": "é".encode()}):
            assert post(server, "chat", headers=wrong).status_code == 401
        assert shared_http().get(f"{server.url}/metrics").status_code == 401
        assert shared_http().get(f"{server.url}/healthz").json()["status"] == "ok"
        post(server, "chat", headers={"x-guardrail-token": "t0k", "authorization": f"Bearer {KEY}"})
        post(server, "chat", headers={"authorization": "Bearer t0k"})
        post(server, "chat", auth=("anyone", "t0k"))
    assert [request.headers.get("authorization") for request in provider.requests] == [
        f"Bearer {KEY}",
        None,
        None,
    ]
    assert "t0k" not in str([request.headers for request in provider.requests])


def test_a_request_cannot_choose_where_it_goes():
    with (
        Scripted(*[whole(200, {})] * 3) as provider,
        Scripted() as other,
        serving("observe", provider) as server,
    ):
        address = other.url.removeprefix("http://")
        assert [status_of(server, path) for path in ("/v1/../admin", "/v1/%2e%2e/admin")] == [400, 400]
        status_of(server, f"//{address}/v1/models")
        status_of(server, f"{other.url}/v1/models")
        status_of(server, "/v1/models", x_guardrail_upstream=other.url, x_forwarded_host=address)
    assert provider.requests and not other.requests


def test_a_body_past_the_limit_is_refused_before_it_is_read():
    with Scripted() as provider, serving("observe", provider, max_body=1000) as server:
        assert status_of(server, PATHS["chat"], content_length="1001") == 413
        url, large = server.url + PATHS["chat"], json.dumps(body_for("chat", pad="x" * 1000)).encode()
        unsized = shared_http().post(url, content=iter([large]))
        assert (unsized.status_code, unsized.headers["connection"]) == (413, "close")
        packed = shared_http().post(url, content=gzip.compress(large), headers={"content-encoding": "gzip"})
        assert "1,000 bytes" in packed.json()["error"]["message"]
        assert post(server, "chat", headers={"x-guardrail-run": "r" * 201}).status_code == 400


def test_a_client_that_is_still_writing_a_large_body_gets_the_refusal():
    with Scripted() as provider, serving("observe", provider, max_body=1000) as server:
        with pytest.raises(urllib.error.HTTPError, match="413") as refused:
            urllib.request.urlopen(server.url + PATHS["chat"], b" " * 20_000_000)
        assert b"--max-body" in refused.value.read()


def test_a_request_names_its_run_and_its_key_is_written_nowhere(tmp_path, capfd):
    names = {
        "x-guardrail-run": "../r1",
        "x-guardrail-task": "caf%C3%A9",
        "x-guardrail-tags": "nightly, team=a",
    }
    agent = Agent("anthropic", api_key=KEY, default_headers=names)
    with (
        Provider([bash("ls"), bash("ls")]) as provider,
        serving("default", provider, journal=tmp_path / "journals", store=tmp_path / "store") as server,
    ):
        provider.fail(500)
        agent.step(server)
        agent.step(server)
        shown = shared_http().get(f"{server.url}/metrics").text
    [(_, start)] = find_journals(tmp_path / "journals")
    assert (start["run_id"], start["task_id"], start["tags"]) == (
        "../r1",
        "café",
        {"nightly": True, "team": "a"},
    )
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent.name for path in files} == {"journals", "store"}
    assert all(KEY.encode() not in path.read_bytes() and not path.stat().st_mode & 0o077 for path in files)
    assert KEY not in shown + "".join(capfd.readouterr()) and KEY in str(provider.requests[-1].headers)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"openai_url": "localhost:8000/v1"}, "URL is written like"),
        ({"openai_url": "http://localhost:port"}, "URL is written like"),
        ({"workspace": "missing"}, "not a folder"),
        ({"journal": "file"}, "cannot be a folder of journals"),
        ({"store": "file"}, "cannot keep conversations"),
        ({"store": "postgres://localhost"}, "redis://"),
        ({"guard": Guard("rollback")}, "needs a workspace"),
    ],
)
def test_a_bad_setting_is_named_at_the_start(settings, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=cause):
        Server(ServerSettings(**{"guard": Guard(), **settings}))


def test_a_port_in_use_and_a_provider_that_is_the_server_itself_are_named():
    with Scripted() as provider:
        with pytest.raises(InputError, match="cannot listen"):
            Server(ServerSettings(Guard()), provider.port)
        with pytest.raises(InputError, match="own address"):
            Server(ServerSettings(Guard(), provider.openai_url), provider.port)


def test_a_stand_in_for_a_key_is_replaced_on_the_way_to_the_provider():
    with Provider(["Done."]) as provider, serving({}, provider, keys={"stand-in": "real"}) as server:
        body = {"model": "m", "messages": [{"role": "user", "content": "Hello."}]}
        headers = {"authorization": "Bearer stand-in", "x-api-key": "stand-in"}
        httpx.post(f"{server.openai_url}/chat/completions", json=body, headers=headers)
    sent = provider.requests[0].headers
    assert (sent["authorization"], sent["x-api-key"]) == ("Bearer real", "real")
