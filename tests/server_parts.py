"""What the server's tests share: an agent that takes one step at a time, and a provider to steer by hand."""

import asyncio
import json
import time
from contextlib import contextmanager

from host_rows import TASK, sdk_client, sdk_request, sdk_step, shared_http
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request

from guardrail import Guard
from guardrail.server import Server, ServerSettings
from guardrail.server.access import Listener
from guardrail.testing import ScriptedModel
from guardrail.trajectory import wire

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
_WHOLE = {"chat": "get_final_completion", "responses": "get_final_response", "anthropic": "get_final_message"}


@contextmanager
def serving(policy, provider, access=None, **settings):
    """A server in front of `provider`. Its `runs` are those that it has started or resumed."""
    runs, guard = [], policy if isinstance(policy, Guard) else Guard(policy)
    given = ServerSettings(guard, provider.openai_url, provider.anthropic_url, on_run=runs.append, **settings)
    with Server(given, access=access) as server:
        server.runs = runs
        yield server


def rule(when, do, **more):
    return {"name": "mine", "when": when, "do": do, **more}


def body_for(api, **more):
    return {
        "model": "m",
        "input" if api == "responses" else "messages": [{"role": "user", "content": TASK}],
        **more,
    }


def post(server, api, body=None, **options):
    return shared_http().post(server.url + PATHS[api], json=body or body_for(api), **options)


def metric(server, name, **labels):
    families = text_string_to_metric_families(shared_http().get(f"{server.url}/metrics").text)
    samples = [
        sample for family in families for sample in family.samples if sample.name == f"guardrail_{name}"
    ]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


class Agent:
    """One conversation through a real SDK. Each step may go to another server."""

    def __init__(self, api, stream=False, bash=lambda command: f"ran {command}", task=TASK, **options):
        self.api, self.stream, self.bash, self.options = api, stream, bash, options
        self.messages = [{"role": "user", "content": task}]

    def step(self, server):
        """Returns the answer, or None if the model made calls."""
        resource, arguments = sdk_request(
            self.api, sdk_client(self.api, server, **self.options), self.messages
        )
        if self.stream:
            if self.api == "chat":
                arguments["tools"][0]["function"]["strict"] = True
            with resource.stream(**arguments) as stream:
                response = getattr(stream, _WHOLE[self.api])()
        else:
            response = resource.create(**arguments)
        new, answer = sdk_step(self.api, response, self.bash)
        self.messages = self.messages + new
        return answer

    def finish(self, server):
        return next(answer for _ in range(30) if (answer := self.step(server)) is not None)


def events_of(api, line):
    """The stream, as a list of events in bytes, in which a provider would send this line of a script."""
    body = wire.BODIES[api](ScriptedModel([line], api).reply([]), 1, "m", 10, 5)
    events = [wire.sent_event(event) for event in wire.events(api, body, {})]
    return [*events, b"data: [DONE]\n\n"] if api == "chat" else events


class Scripted(Listener):
    """Gives each request the next of `replies`: a status, headers, and pieces to send.

    A piece is bytes, a `threading.Event` to wait for, or an exception with which to break off.
    """

    def __init__(self, *replies):
        super().__init__(self.Application(self), "127.0.0.1", 0)
        self.openai_url, self.anthropic_url = f"{self.url}/v1", self.url
        self.replies, self.requests, self.hung_up = list(replies), [], 0

    class Application:
        def __init__(self, owner):
            self.owner = owner

        async def __call__(self, scope, receive, send):
            if scope["type"] == "http":
                await self.owner.answer(Request(scope, receive), send)
                return
            for _ in range(2):
                await send({"type": (await receive())["type"] + ".complete"})

    async def answer(self, request, send):
        request.content = await request.body()
        self.requests.append(request)
        status, headers, pieces = self.replies.pop(0)
        raw = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": status, "headers": raw})
        for piece in pieces:
            if isinstance(piece, Exception):
                return
            if isinstance(piece, bytes):
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                continue
            while not piece.is_set():
                if await request.is_disconnected():
                    self.hung_up += 1
                    return
                await asyncio.sleep(0.005)
        await send({"type": "http.response.body", "body": b""})


def streamed(*pieces):
    return 200, [("content-type", "text/event-stream")], pieces


def whole(status, body, *headers):
    return status, [("content-type", "application/json"), *headers], [json.dumps(body).encode()]
