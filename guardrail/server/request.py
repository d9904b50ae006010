"""Reads a client's request: its body, who sent it, and what for. It knows Claude Code, Codex and others."""

import gzip
import hashlib
import io
import json
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

import pydantic_core
import zstandard
from starlette.datastructures import Headers
from starlette.requests import Request

from guardrail.server.access import peer_of
from guardrail.server.errors import Refused
from guardrail.server.relay import parse_object
from guardrail.server.settings import ServerSettings
from guardrail.sessions.apis import TRANSCRIPT_FIELDS, HostRequest, Route, Sender, Side, parse_request
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.overlay import keys_of, read_message
from guardrail.trajectory.messages import Json, Message
from guardrail.trajectory.readers import tau
from guardrail.trajectory.split import is_person

MAX_NAME = 200  # characters in the name of a run or a task
MAX_TAGS = 2000  # characters in all the tags
MAX_DEPTH = 200  # of a body's JSON, as in pydantic's parser
TOO_DEEP = f"the request's JSON is nested more than {MAX_DEPTH} deep, so it cannot be guarded"
_CREDENTIALS = ("authorization", "x-api-key", "api-key")
MAX_SIMULATIONS = 10_000  # of tau-bench, whose next turn is awaited; nothing says when one has ended

# Without a header that tells, a side request is known by how its instructions or its last message begin.
_SIDE_INSTRUCTIONS = re.compile(
    r"^(?:(?P<summary>You are a context summarization agent"
    r"|You are a helpful AI assistant tasked with summarizing)"
    r"|You are (?:naming a coding session|a title generator)|Generate a concise, sentence-case title"
    r"|You are an assistant for performing a web search|You are a security monitor)",
    re.MULTILINE,
)
_SIDE_PROMPT = re.compile(
    r"^(?:(?P<summary>CRITICAL: Respond with TEXT ONLY)|\[SUGGESTION MODE:"
    r"|<system-reminder>This is a side question|Web page content:$)",
    re.MULTILINE,
)
_CLAUDE_CODE_SIDES: dict[str, Side] = {"auxiliary": "other", "compaction": "compaction"}
_CODEX_OWN_THREADS = ("memory_consolidation", "guardian_review", "thread_title", "system")
_TASK_STARTED = re.compile(
    r"(?:Command running in background with ID: |Command did not complete .{0,60} background \(ID: "
    r"|Monitor started \(task |Async agent launched .*?agentId: )(\w+)",
    re.DOTALL,
)
_TASK_ENDED = re.compile(
    r"<task[-_]id>(\w+)</task[-_]id>(?:(?!<task[-_]id>).)*?<status>(?!running)", re.DOTALL
)


@dataclass
class RunOptions:
    """What a request says about its run. It is the context on which the config's options are resolved."""

    run_id: str | None = None
    task_id: str | None = None
    tags: dict[str, str | bool] = field(default_factory=dict)


@dataclass
class RequestReader:
    settings: ServerSettings
    is_private: bool  # only one agent knows the address, so every request is that agent's
    has_token: bool  # every client has shown the server's token
    # Under `one_agent`, once a known agent has called: other clients are programs that it started.
    ignores_others: bool = False
    # The run ids of tau-bench's simulations, by a hash of the messages so far. Trials may be alike at first.
    _simulations: dict[int, list[str | None]] = field(default_factory=dict)

    def read(self, route: Route, request: Request, body: Json) -> HostRequest | None:
        """None if it has no transcript, or is from a program that merely shares an agent's base URL."""
        transcript = body.get(TRANSCRIPT_FIELDS[route.api])
        is_stored = any(body.get(name) for name in ("previous_response_id", "conversation", "prompt"))
        only_stored = route.api == "responses" and is_stored and transcript is None
        if not (isinstance(transcript, list | str) or only_stored):
            return None
        guarded = self._read_request(route, request, body)
        if guarded.from_known_agent:
            self.ignores_others = self.settings.one_agent
        elif self.ignores_others:
            return None
        if tau.USER_PROMPT.match(_system_prompt(guarded)):
            return None
        return guarded

    def await_next_turn(self, exchange: Exchange) -> None:
        """tau-bench does not name a simulation. Its turns get one run id, so `holdout` treats them alike."""
        run = exchange.run
        if not (run and run.done and exchange.session and _is_simulation(exchange.request)):
            return
        state = exchange.session.overlay
        self._simulations.setdefault(hash((*state.keys, state.reply_key)), []).append(run.run_id)
        if len(self._simulations) > MAX_SIMULATIONS:
            del self._simulations[next(iter(self._simulations))]

    def _read_request(self, route: Route, request: Request, body: Json) -> HostRequest:
        headers = request.headers
        options = RunOptions(
            _header(headers, "x-guardrail-run", MAX_NAME),
            _header(headers, "x-guardrail-task", MAX_NAME),
        )
        for tag in (_header(headers, "x-guardrail-tags", MAX_TAGS) or "").split(","):  # nightly, team=search
            name, equals, value = map(str.strip, tag.partition("="))
            if name:
                options.tags[name] = value if equals else True
        guarded = parse_request(route, body)
        guarded.context = options
        guarded.name = options.run_id
        guarded.is_json = True
        guarded.is_proxied = True
        if not self.is_private:
            credential = hashlib.sha256(repr([headers.get(name) for name in _CREDENTIALS]).encode())
            peer = peer_of(request.scope)
            guarded.sender = Sender(credential.hexdigest()[:16], peer.user)
            if self.settings.journal:
                guarded.socket = peer.inode
            # Another user's run would read the check's output, and could roll back the owner's files.
            folder = self.settings.workspace
            is_stranger = not self.has_token and peer.user not in (None, 0, os.geteuid())
            if is_stranger and isinstance(folder, str | os.PathLike):
                guarded.may_use_workspace = os.stat(folder).st_uid == peer.user

        session, subagent = recognise(headers, guarded) or (None, None)
        if session is None:
            if _is_simulation(guarded):
                key = hash(tuple(keys_of(guarded.messages[:-1])))
                options.run_id, *others = self._simulations.pop(key, [None])
                if others:
                    self._simulations[key] = others
            return guarded
        guarded.from_known_agent = True
        guarded.name = guarded.name or session
        if subagent:
            options.tags["subagent_of"] = guarded.name
            options.run_id = None
            guarded.parent_name = guarded.name
            guarded.name = f"{guarded.name}/{subagent}"
        return guarded


def recognise(headers: Mapping[str, str], request: HostRequest) -> tuple[str, str | None] | None:
    """The session and any subagent, if a known agent sent `request`. Also sets what the request is for."""
    if session := headers.get("x-claude-code-session-id"):
        side: Side | None
        if kind := headers.get("x-claude-code-request-class"):
            side = _CLAUDE_CODE_SIDES.get(kind)
        elif request.body.get("max_tokens") == 1:
            side = "other"
        else:
            side = _side_by_wording(request.body, request.messages)
        request.side = request.side or side
        request.awaits_tasks = _awaits_tasks(request.messages)
        return f"claude-code/{session}", headers.get("x-claude-code-agent-id")

    if described := headers.get("x-codex-turn-metadata"):
        turn = parse_object(described.encode()) or {}
        thread = turn.get("thread_id") or headers.get("session_id")
        if not thread:
            return None
        kind = str(turn.get("request_kind", "turn"))
        helper = headers.get("x-openai-subagent")
        is_own = turn.get("thread_source") in _CODEX_OWN_THREADS
        if "compact" in kind or helper == "compact":
            request.side = request.side or "compaction"
        elif kind != "turn" or is_own or helper not in (None, "collab_spawn", "review"):
            request.side = request.side or "other"
        if helper:
            return f"codex/{turn.get('session_id', thread)}", str(thread)
        return f"codex/{thread}", None

    if session := headers.get("x-opencode-session-id"):
        request.side = request.side or _side_by_wording(request.body, request.messages)
        if parent := headers.get("x-opencode-parent-session-id"):
            return f"opencode/{parent}", session
        return f"opencode/{session}", None
    return None


def _side_by_wording(body: Json, messages: Sequence[Message]) -> Side | None:
    matches = []
    if not body.get("tools"):
        system = {"role": "system", "content": body.get("system") or body.get("instructions")}
        openings = map(read_message, (system, *messages[:1]))
        matches += [_SIDE_INSTRUCTIONS.search(each.text) for each in openings if each.role == "system"]
    last = next((each for each in map(read_message, reversed(messages)) if each.role != "system"), None)
    if last:
        matches.append(_SIDE_PROMPT.search(last.text))
    for match in filter(None, matches):
        return "compaction" if match["summary"] else "other"
    return None


def _awaits_tasks(messages: Sequence[Message]) -> bool:
    """Whether Claude Code has a background task running that it started since a person last spoke."""
    started: set[str] = set()
    ended: set[str] = set()
    for message in map(read_message, reversed(messages)):
        if is_person(message):
            break
        for text in (message.text, *(result.text for result in message.results)):
            ended.update(_TASK_ENDED.findall(text))
        started.update(found[1] for result in message.results if (found := _TASK_STARTED.match(result.text)))
        for call in message.requests:
            if call.name in ("TaskStop", "KillShell") and isinstance(call.arguments, dict):
                ended.update(map(str, call.arguments.values()))
    return bool(started - ended)


def _is_simulation(request: HostRequest) -> bool:
    return request.name is None and bool(tau.AGENT_PROMPT.search(_system_prompt(request)))


def _system_prompt(request: HostRequest) -> str:
    opening = map(read_message, request.messages[:1])
    return "".join(message.text for message in opening if message.role == "system")


async def read_body(request: Request, limit: int) -> bytes:
    """The body of `request` as it was sent. It is refused as soon as it is known to pass `limit` bytes."""
    _require_size(int(request.headers.get("content-length", 0)), limit)
    chunks = []
    size = 0
    async for chunk in request.stream():
        chunks.append(chunk)
        size += len(chunk)
        _require_size(size, limit)
    return b"".join(chunks)


def decompressed(body: bytes, encoding: str | None, limit: int) -> bytes:
    """`body` without its `Content-Encoding`. Codex sends zstd."""
    encoding = (encoding or "identity").lower()
    try:
        if encoding == "zstd":
            body = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
        elif encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
        elif encoding != "identity":
            raise Refused(415, "a body in this Content-Encoding cannot be guarded; use gzip, zstd or none")
    except (zstandard.ZstdError, zlib.error, OSError, EOFError):
        raise Refused(400, f"the request's body is not valid {encoding}") from None
    _require_size(len(body), limit)
    return body


def _require_size(size: int, limit: int) -> None:
    if size > limit:
        raise Refused(413, f"the request's body is larger than the limit of {limit:,} bytes; see --max-body")


def parse_body(text: bytes) -> Json | None:
    """None if it is no JSON object. The provider will say what is wrong with that."""
    try:
        body = pydantic_core.from_json(text, cache_strings="keys")
    except ValueError:
        try:
            body = json.loads(text)  # it alone accepts half of a surrogate pair, or deeper nesting
        except RecursionError:
            if text.lstrip().startswith(b"{"):
                raise Refused(400, TOO_DEEP) from None
            return None
        except ValueError:
            return None
        level = [body]
        for _ in range(MAX_DEPTH):
            values = [value for each in level if isinstance(each, dict) for value in each.values()]
            level = values + [item for each in level if isinstance(each, list) for item in each]
        if any(isinstance(each, dict | list) for each in level):
            raise Refused(400, TOO_DEEP) from None
    return body if isinstance(body, dict) else None


def _header(headers: Headers, name: str, limit: int) -> str | None:
    value = unquote(headers.get(name, "").encode("latin-1")).strip()
    if len(value) > limit:
        raise Refused(400, f"the header {name} is longer than the limit of {limit} characters")
    return value or None
