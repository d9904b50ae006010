"""Recognises the requests of Claude Code, Codex and opencode: whose session, and whether it is a step."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from guardrail.server.bodies import parse_object
from guardrail.trajectory.dialects import Message, parse_message
from guardrail.trajectory.split import is_person
from guardrail.trajectory.wire import Json

# Without a header that tells, a side request is known by how its instructions or its last message begin.
_SIDE_INSTRUCTIONS = re.compile(
    r"^(?:You are (?:naming a coding session|a title generator|a context summarization agent)"
    r"|You are a helpful AI assistant tasked with summarizing|Generate a concise, sentence-case title"
    r"|You are an assistant for performing a web search|You are a security monitor)",
    re.MULTILINE,
)
_SIDE_PROMPT = re.compile(
    r"^(?:CRITICAL: Respond with TEXT ONLY|\[SUGGESTION MODE:|<system-reminder>This is a side question"
    r"|Web page content:$)",
    re.MULTILINE,
)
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
    is_side: bool = False  # such as a title, a suggestion or a compaction
    awaits_tasks: bool = False  # the harness will call the model again when a background task ends


def recognise(headers: Mapping[str, str], body: Json, messages: Sequence[Message]) -> AgentRequest | None:
    """What the request with `headers`, `body` and `messages` is, or None if no known agent sent it."""
    if session := headers.get("x-claude-code-session-id"):
        if kind := headers.get("x-claude-code-request-class"):
            is_side = kind in ("auxiliary", "compaction")
        else:
            is_side = body.get("max_tokens") == 1 or _reads_as_side(body, messages)
        subagent = headers.get("x-claude-code-agent-id")
        return AgentRequest("claude-code", session, subagent, is_side, _awaits_tasks(messages))

    if described := headers.get("x-codex-turn-metadata"):
        turn = parse_object(described.encode()) or {}
        if not (thread := turn.get("thread_id") or headers.get("session_id")):
            return None
        is_side = (
            turn.get("request_kind", "turn") != "turn" or turn.get("thread_source") in _CODEX_OWN_THREADS
        )
        if helper := headers.get("x-openai-subagent"):
            is_side = is_side or helper not in ("collab_spawn", "review")
            return AgentRequest("codex", str(turn.get("session_id", thread)), str(thread), is_side)
        return AgentRequest("codex", str(thread), is_side=is_side)

    if session := headers.get("x-opencode-session-id"):
        parent, is_side = headers.get("x-opencode-parent-session-id"), _reads_as_side(body, messages)
        return AgentRequest("opencode", parent or session, session if parent else None, is_side)
    return None


def _reads_as_side(body: Json, messages: Sequence[Message]) -> bool:
    if not body.get("tools"):
        system = {"role": "system", "content": body.get("system") or body.get("instructions")}
        openings = map(parse_message, (system, *messages[:1]))
        if any(each.role == "system" and _SIDE_INSTRUCTIONS.search(each.text) for each in openings):
            return True
    last = next((each for each in map(parse_message, reversed(messages)) if each.role != "system"), None)
    return bool(last and _SIDE_PROMPT.search(last.text))


def _awaits_tasks(messages: Sequence[Message]) -> bool:
    """Whether Claude Code has a background task running that it started since a person last spoke."""
    started: set[str] = set()
    ended: set[str] = set()
    for message in map(parse_message, reversed(messages)):
        if is_person(message):
            break
        for text in (message.text, *(result.text for result in message.results)):
            ended.update(_TASK_ENDED.findall(text))
        started.update(found[1] for result in message.results if (found := _TASK_STARTED.match(result.text)))
        for call in message.requests:
            if call.name in ("TaskStop", "KillShell") and isinstance(call.arguments, dict):
                ended.update(map(str, call.arguments.values()))
    return bool(started - ended)
