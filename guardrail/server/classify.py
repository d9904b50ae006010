"""Decides whether a request is guarded, and if so, which conversation it belongs to."""

from dataclasses import dataclass, field
from urllib.parse import unquote

from starlette.datastructures import Headers

from guardrail.server.agents import AgentRequest, recognise
from guardrail.server.errors import Refused
from guardrail.sessions.apis import Api, HostRequest, parse_request
from guardrail.trajectory.wire import Json

ROUTES: dict[str, Api] = {
    "v1/chat/completions": "chat",
    "chat/completions": "chat",
    "v1/responses": "responses",
    "responses": "responses",
    "v1/messages": "anthropic",
}
MAX_NAME = 200  # characters in the name of a run or a task
MAX_TAGS = 2000  # characters in all the tags


@dataclass
class RequestInfo:
    """What the server knows of a request that it guards. It is the `context` of the overlay's request."""

    conversation: str | None = None  # its name; without one, it is recognised by its messages
    run_id: str | None = None
    task_id: str | None = None
    tags: dict[str, str | bool] = field(default_factory=dict)
    size: int = 0  # the bytes of its body
    owns_workspace: bool = True  # if not, its run never checks, captures or restores the files
    agent: AgentRequest | None = None  # if a known agent sent it


def api_of(method: str, path: str) -> Api | None:
    """The API whose route for a model's reply this is. None for any other route."""
    return ROUTES.get("/".join(filter(None, path.split("/")))) if method == "POST" else None


def classify(api: Api, headers: Headers, body: Json) -> HostRequest | None:
    """The request as the overlay takes it, or None for one that passes through and is part of no run."""
    if not isinstance(body.get("input" if api == "responses" else "messages"), list | str):
        return None
    run_id = _header(headers, "x-guardrail-run", MAX_NAME)
    request = parse_request(api, body)
    info = request.context = RequestInfo(
        conversation=run_id,
        run_id=run_id,
        task_id=_header(headers, "x-guardrail-task", MAX_NAME),
        tags=_tags(_header(headers, "x-guardrail-tags", MAX_TAGS) or ""),
    )
    if agent := recognise(headers, body, request.messages):
        info.agent, info.conversation = agent, run_id or f"{agent.name}/{agent.session}"
        if agent.subagent:
            info.tags["subagent_of"] = info.conversation
            info.conversation += f"/{agent.subagent}"
            info.run_id, info.owns_workspace = None, False
    request.stops_by_reply = True
    return request


def _header(headers: Headers, name: str, limit: int) -> str | None:
    value = unquote(headers.get(name, "").encode("latin-1")).strip()
    if len(value) > limit:
        raise Refused(400, f"the header {name} is longer than the limit of {limit} characters")
    return value or None


def _tags(text: str) -> dict[str, str | bool]:
    """Read `nightly, team=search`."""
    pairs = (tag.partition("=") for tag in text.split(","))
    return {name.strip(): value.strip() if equals else True for name, equals, value in pairs if name.strip()}
