"""The built-in agent's requests, through the real SDKs."""

import json
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from guardrail.agent.model import ContextFull, Model, retry_after

ASKED = [{"role": "user", "content": "Go."}]


def completion(**message):
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
    return 200, {}, {"id": "1", "object": "chat.completion", "choices": [choice]}


@contextmanager
def serving(*responses):
    left, received = list(responses), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                (time.monotonic(), json.loads(self.rfile.read(int(self.headers["content-length"]))))
            )
            status, headers, body = left.pop(0)
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield Model("openai:m", f"http://127.0.0.1:{server.server_port}/v1"), received
        finally:
            server.shutdown()


def test_an_empty_reasoning_content_is_sent_back():
    with serving(*[completion(content="Hi.", reasoning_content="", tool_calls=[])] * 2) as (model, received):
        model.ask([*ASKED, model.ask(ASKED), *ASKED])
    assert received[1][1]["messages"][1] == {"role": "assistant", "content": "Hi.", "reasoning_content": ""}


def test_a_request_waits_as_long_as_the_server_asks():
    with serving((429, {"Retry-After": "1.2"}, {}), completion(content="Hi.")) as (model, received):
        assert model.ask(ASKED)["content"] == "Hi."
    assert received[1][0] - received[0][0] >= 1.2


def test_every_form_of_retry_after_is_read():
    later = time.time() + 100
    dates = [
        formatdate(later, usegmt=True),
        time.strftime("%A, %d-%b-%y %H:%M:%S GMT", time.gmtime(later)),
        time.asctime(time.gmtime(later)),
    ]
    for value in ("100", "99.5", " 100 ", *dates):
        assert retry_after({"retry-after": value}) == pytest.approx(100, abs=5)
    assert retry_after({"retry-after-ms": "1500.0", "retry-after": "2"}) == 1.5
    assert retry_after({"retry-after": formatdate(0, usegmt=True)}) == 0
    assert {retry_after({"retry-after": value}) for value in ("", "soon", "-1", "nan")} == {None}


@pytest.mark.parametrize(
    "message",
    [
        "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
    ],
)
def test_a_transcript_that_is_too_long_is_told_from_other_errors(message):
    with serving((400, {}, {"error": {"message": message}})) as (model, _), pytest.raises(ContextFull):
        model.ask(ASKED)
