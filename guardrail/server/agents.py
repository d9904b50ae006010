"""Recognises the requests of Claude Code, Codex, opencode and tau-bench: whose they are, and what for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from guardrail.server.reply import parse_object
from guardrail.sessions.apis import HostRequest, Side
from guardrail.sessions.exchange import Exchange
from guardrail.sessions.overlay import keys_of, read_message
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.readers import tau
from guardrail.trajectory.split import is_person
from guardrail.trajectory.wire import Json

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


@dataclass(frozen=True)
class AgentRequest:
    """What a known agent's request is."""

    name: str
    session: str
    subagent: str | None = None  # its id, if a subagent of the session asks
    side: Side | None = None
    awaits_tasks: bool = False  # the harness will call the model again when a background task ends


def recognise(headers: Mapping[str, str], body: Json, messages: Sequence[Message]) -> AgentRequest | None:
    """What the request with `headers`, `body` and `messages` is, or None if no known agent sent it."""
    side: Side | None = None
    if session := headers.get("x-claude-code-session-id"):
        if kind := headers.get("x-claude-code-request-class"):
            side = _CLAUDE_CODE_SIDES.get(kind)
        elif body.get("max_tokens") == 1:
            side = "other"
        else:
            side = _side_by_wording(body, messages)
        subagent = headers.get("x-claude-code-agent-id")
        return AgentRequest("claude-code", session, subagent, side, _awaits_tasks(messages))

    if described := headers.get("x-codex-turn-metadata"):
        turn = parse_object(described.encode()) or {}
        thread = turn.get("thread_id") or headers.get("session_id")
        if not thread:
            return None
        kind = str(turn.get("request_kind", "turn"))
        helper = headers.get("x-openai-subagent")
        is_own = turn.get("thread_source") in _CODEX_OWN_THREADS
        if "compact" in kind or helper == "compact":
            side = "compaction"
        elif kind != "turn" or is_own or helper not in (None, "collab_spawn", "review"):
            side = "other"
        if helper:
            return AgentRequest("codex", str(turn.get("session_id", thread)), str(thread), side)
        return AgentRequest("codex", str(thread), side=side)

    if session := headers.get("x-opencode-session-id"):
        side = _side_by_wording(body, messages)
        if parent := headers.get("x-opencode-parent-session-id"):
            return AgentRequest("opencode", parent, session, side)
        return AgentRequest("opencode", session, side=side)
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


def is_simulated_user(request: HostRequest) -> bool:
    """Whether `request` is from tau-bench's user, who shares the agent's base URL."""
    return bool(tau.USER_PROMPT.match(_system_prompt(request)))


class Simulations:
    """tau-bench does not name its simulations. Their turns get one run id, so `holdout` treats them alike."""

    def __init__(self) -> None:
        self._run_ids: dict[int, list[str]] = {}  # by a hash of the messages so far

    def run_id_for(self, request: HostRequest) -> str | None:
        if not _is_simulation(request):
            return None
        key = hash(tuple(keys_of(request.messages[:-1])))
        run_ids = self._run_ids.pop(key, [])  # several, if trials of a task have been alike so far
        if run_ids[1:]:
            self._run_ids[key] = run_ids[1:]
        return run_ids[0] if run_ids else None

    def await_next_turn(self, exchange: Exchange) -> None:
        run = exchange.run
        if not (run and run.done and exchange.session and _is_simulation(exchange.request)):
            return
        state = exchange.session.overlay
        self._run_ids.setdefault(hash((*state.keys, state.reply_key)), []).append(run.run_id)
        if len(self._run_ids) > MAX_SIMULATIONS:
            del self._run_ids[next(iter(self._run_ids))]


def _is_simulation(request: HostRequest) -> bool:
    return request.name is None and bool(tau.AGENT_PROMPT.search(_system_prompt(request)))


def _system_prompt(request: HostRequest) -> str:
    first = read_message(request.messages[0]) if request.messages else None
    return first.text if first and first.role == "system" else ""
