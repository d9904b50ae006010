"""A strict stand-in for the providers' HTTP APIs, on loopback."""

import contextlib
import itertools
import json
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self

from guardrail.testing.checkers import InvalidTranscript, check_anthropic, check_chat, check_responses
from guardrail.testing.scripted import Dialect, Script, ScriptedModel
from guardrail.trajectory import wire
from guardrail.trajectory.messages import Json

_DIALECTS: dict[str, Dialect] = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "anthropic",
}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"


class Received(NamedTuple):
    """One request as it arrived."""

    path: str
    headers: Mapping[str, str]  # names in lower case
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class Provider:
    """Serves a script as OpenAI Chat, OpenAI Responses and Anthropic Messages, within a `with` block.

    Args:
        script: A `ScriptedModel`, or the script for one.
        alternate: Refuse Chat requests in which the user and the assistant do not take turns.
    """

    def __init__(self, script: ScriptedModel | Script, *, alternate: bool = False):
        self.alternate = alternate
        self.model = script if isinstance(script, ScriptedModel) else ScriptedModel(script)
        self.requests: list[Received] = []  # failed and refused ones too
        self.refused: list[str] = []  # the cause of each 400
        self._failures: deque[int] = deque()
        self._numbers = itertools.count(1)
        self._stored: dict[str, list[Json]] = {}  # histories, by response or conversation id
        self._server = _Server(self._answer)
        self.anthropic_url = f"http://127.0.0.1:{self._server.server_port}"
        self.openai_url = f"{self.anthropic_url}/v1"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def fail(self, *statuses: int) -> None:
        """Answer the next requests with `statuses`, one each: HTTP codes such as 429 and 500."""
        self._failures.extend(statuses)

    def _answer(self, request: Received) -> tuple[int, Json | Iterable[Json]]:
        self.requests.append(request)
        if (dialect := _DIALECTS.get(request.path.partition("?")[0])) is None:
            return _error(404, f"no such path: {request.path}")
        if self._failures:
            return _error(self._failures.popleft(), "a scripted failure")
        try:
            sent = request.json
            messages = self._checked(dialect, sent, request.headers)
        except (InvalidTranscript, ValueError, LookupError, TypeError, AttributeError) as error:
            self.refused.append(str(error))
            return _error(400, str(error))
        try:
            reply = self.model.reply(messages, dialect)
        except Exception as error:  # a dropped connection would hide the fault in the script
            return _error(422, f"the script failed: {error!r}")
        read = len(json.dumps(messages)) // 4
        written = len(json.dumps(reply)) // 4
        body = wire.BODIES[dialect](reply, next(self._numbers), sent.get("model", ""), read, written)
        if dialect == "responses" or sent.get("thread"):
            self._stored[body["id"]] = messages + reply
        if dialect == "responses" and _conversation(sent):
            self._stored[_conversation(sent)] = messages + reply
        if sent.get("stream"):
            return 200, wire.events(dialect, body, sent)
        return 200, body

    def _checked(self, dialect: Dialect, sent: Json, headers: Mapping[str, str]) -> list[Json]:
        if dialect == "chat":
            messages: list[Json] = sent["messages"]
            check_chat(messages, alternate=self.alternate)
        elif dialect == "responses":
            new = sent["input"]
            if isinstance(new, str):
                new = [{"role": "user", "content": new}]
            messages = self._history(sent) + new
            check_responses(messages)
        else:
            messages = self._history(sent) + sent["messages"]
            thinking = sent.get("thinking") or {}
            behavior = (thinking.get("block_binding") or {}).get("prefix_mismatch_behavior")
            if behavior and _BINDING_BETA not in headers.get("anthropic-beta", ""):
                raise InvalidTranscript(f"thinking.block_binding needs the beta {_BINDING_BETA}")
            if thinking and "type" not in thinking:
                raise InvalidTranscript("thinking has no type")
            if "block_binding" in thinking and thinking["type"] not in ("enabled", "adaptive"):
                raise InvalidTranscript(f"thinking of type {thinking['type']} takes no block_binding")
            enabled = thinking.get("type") == "enabled"
            check_anthropic(messages, thinking=enabled, drop_block=behavior == "drop_block")
        return messages

    def _history(self, sent: Json) -> list[Json]:
        thread = sent.get("thread") or {}
        previous = sent.get("previous_response_id") or thread.get("previous_message_id")
        if not previous:
            return self._stored.get(_conversation(sent), [])
        if previous not in self._stored:
            raise InvalidTranscript(f"no such previous response: {previous}")
        if thread:  # which goes on only once
            return self._stored.pop(previous)
        return self._stored[previous]


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, answer: Callable[[Received], tuple[int, Json | Iterable[Json]]]):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        status, answer = self.server.answer(Received(self.path, headers, body))
        self.send_response(status)
        if isinstance(answer, dict):
            self.send_header("content-type", "application/json")
            pieces: Iterable[bytes] = [json.dumps(answer).encode()]
        else:
            self.send_header("content-type", "text/event-stream")
            pieces = map(wire.sent_event, answer)
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        with contextlib.suppress(ConnectionError):  # a client may leave in mid-stream
            self.wfile.writelines(pieces)

    def log_message(self, format: str, *args: Any) -> None:
        """Do not log requests."""


def _conversation(sent: Json) -> str:
    named = sent.get("conversation") or ""
    if isinstance(named, dict):
        return str(named["id"])
    return str(named)


def _error(status: int, message: str) -> tuple[int, Json]:
    kind = "invalid_request_error"
    if status == 429:
        kind = "rate_limit_error"
    elif status >= 500:
        kind = "api_error"
    return status, {"type": "error", "error": {"type": kind, "message": message}}
