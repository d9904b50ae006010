"""One agent's command under the guard: a server for as long as the command runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from starlette.routing import BaseRoute

from guardrail.guard import Guard
from guardrail.launch.agents.base import AgentCommand, BaseUrls
from guardrail.run import Run
from guardrail.server import Server, ServerSettings
from guardrail.trajectory.step import Usage

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class Pointed(NamedTuple):
    """A command that calls the server on `port`."""

    words: list[str]
    environment: dict[str, str]
    port: int
    advice: str | None  # for the person, once it has ended


@dataclass
class Launch:
    """Guards `command` with `guard`. Its requests go on to `upstreams`."""

    command: AgentCommand
    guard: Guard
    upstreams: BaseUrls
    runs: dict[str, Run] = field(default_factory=dict)  # by id, in the order of their start
    side_calls: list[tuple[str | None, Usage]] = field(default_factory=list)  # each with its model

    @contextmanager
    def serving(
        self, scratch: Path, port: int = 0, routes: Sequence[BaseRoute] = (), **settings: Any
    ) -> Iterator[Pointed]:
        """Serve within the block, and give the command as it is to be started.

        Args:
            scratch: A private folder, for any file that the command must be given.
            port: The port to listen on. With 0, a free one.
            routes: Pages to serve beside the proxy.
            settings: Further `ServerSettings`, such as `workspace`, `journal` and `store`.
        """
        command = self.command
        served = ServerSettings(
            self.guard,
            *self.upstreams,
            on_run=self._add_run,
            on_side_call=lambda model, usage: self.side_calls.append((model, usage)),
            one_agent=type(command) is not AgentCommand,
            close_runs=True,
            **settings,
        )
        with Server(served, port, routes=routes) as server:
            arguments, variables, advice = command.pointed_at(server.url, scratch)
            environment = _past_proxies({**command.environment, **variables})
            yield Pointed([*command.program, *arguments], environment, server.port, advice)

    def _add_run(self, run: Run) -> None:
        if not run.done:  # a resumed session may bring along the run that was stopped last time
            self.runs[run.run_id] = run


def _past_proxies(environment: dict[str, str]) -> dict[str, str]:
    """The server is reached directly. It uses the proxy itself, on the way to the provider."""
    if not any(name.lower() in _PROXY_VARIABLES for name in environment):
        return environment
    direct = environment.get("no_proxy") or environment.get("NO_PROXY")
    if direct != "*":
        direct = ",".join(filter(None, (direct, "127.0.0.1")))
    return environment | {"no_proxy": direct, "NO_PROXY": direct}
