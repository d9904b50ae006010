"""One agent's command under the guard: a server for as long as the command runs, and what that saw."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from starlette.routing import BaseRoute

from guardrail.guard import Guard
from guardrail.launch.agents.base import AgentCommand, BaseUrls
from guardrail.monitor.spend import price_of
from guardrail.run import Run
from guardrail.server import Server, ServerSettings
from guardrail.sessions.notices import describe, describe_held, outcome_of
from guardrail.trajectory.step import Usage
from guardrail.util.process import AGENT_VARIABLE

_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class GuardedCommand(NamedTuple):
    """A command as it is to be started."""

    words: list[str]
    environment: dict[str, str]
    server: Server | None = None  # that it calls
    advice: str | None = None  # for the person, once it has ended


@dataclass
class Launch:
    """Guards `command` with `guard`. Its requests go on to `upstreams`; with None, there is no proxy."""

    command: AgentCommand
    guard: Guard
    upstreams: BaseUrls | None
    runs: dict[str, Run] = field(default_factory=dict)  # by id, in the order of their start
    side_calls: list[tuple[str | None, Usage]] = field(default_factory=list)  # each with its model

    @contextmanager
    def serving(
        self, scratch: Path, port: int = 0, routes: Sequence[BaseRoute] = (), **settings: Any
    ) -> Iterator[GuardedCommand]:
        """Serve within the block, and give the command as it is to be started.

        Args:
            scratch: A private folder, for any file that the command must be given.
            port: The port to listen on. With 0, a free one.
            routes: Pages to serve beside the proxy.
            settings: Further `ServerSettings`, such as `workspace`, `journal` and `store`.
        """
        command = self.command
        environment = {**command.environment, AGENT_VARIABLE: "1"}
        if self.upstreams is None:
            yield GuardedCommand([*command.program, *command.arguments], environment)
            return
        served = ServerSettings(
            self.guard,
            *self.upstreams,
            on_run=self._add_run,
            on_side_call=lambda model, usage: self.side_calls.append((model, usage)),
            one_agent=bool(command.title),
            close_runs=True,
            **settings,
        )
        with Server(served, port, routes=routes, private=True) as server:
            arguments, variables, advice = command.pointed_at(server.url, scratch)
            environment |= variables
            # The server is reached directly. It uses any proxy itself, on the way to the provider.
            if any(name.lower() in _PROXY_VARIABLES for name in environment):
                direct = environment.get("no_proxy") or environment.get("NO_PROXY")
                if direct != "*":
                    direct = ",".join(filter(None, (direct, "127.0.0.1")))
                environment |= {"no_proxy": direct, "NO_PROXY": direct}
            yield GuardedCommand([*command.program, *arguments], environment, server, advice)

    def _add_run(self, run: Run) -> None:
        if not run.done:  # a resumed session may bring along the run that was stopped last time
            self.runs[run.run_id] = run

    @property
    def main_runs(self) -> list[Run]:
        """The runs that are not a subagent's."""
        return [run for run in list(self.runs.values()) if run.parent is None]

    @property
    def was_stopped(self) -> bool:
        """Whether a rule, a limit or a person ended the agent's work."""
        return any(run.stopped for run in self.main_runs)

    def events(self) -> Iterator[str]:
        """What the guard did in each run, for a person."""
        for number, run in enumerate(self.runs.values(), 1):
            name = f"Run {number}" if len(self.runs) > 1 else "Run"
            for made in run.interventions:
                yield f"{name}, step {made.step}: {describe(made)} {outcome_of(made) or ''}".rstrip()
            for held in run.held:
                yield f"{name}, step {held.step}: {describe_held(held)}"
            if run.stopped:
                yield f"{name} ended early: {run.outcome}."
            elif not run.answered:
                yield f"{name} ended with no final answer."
            if len(self.main_runs) > 1 and run.evidence and run.evidence.status != "unchanged":
                yield f"{name}: {run.evidence.describe()}"


def totals_of(*launches: Launch) -> dict[str, Any]:
    """What the launches spent, side requests included, and each of their runs. `cost` is None if unknown."""
    runs = [run for launch in launches for run in list(launch.runs.values())]
    costs = [run.cost for run in runs]
    tokens = sum(run.tokens for run in runs)
    for launch in launches:
        for model, used in launch.side_calls:
            costs.append(price_of(model, used, launch.guard.policy.prices))
            tokens += used.input + used.output
    total_cost = None
    if None not in costs and all(launch.upstreams for launch in launches):
        total_cost = sum(cost or 0 for cost in costs)
    made = [each.details for run in runs for each in run.interventions]
    restores = [each for details in made for each in (details, details.get("kept", {}))]
    return {
        "steps": sum(run.steps for run in runs),
        "tokens": tokens,
        "cost": total_cost,
        "estimated": any(run.estimated for run in runs),
        "saves": [each["save"] for each in restores if each.get("save")],
        "runs": [_as_json(run) for run in runs],
    }


def _as_json(run: Run) -> dict[str, Any]:
    return {
        "run_id": run.run_id,
        "outcome": run.outcome,
        "steps": run.steps,
        "tokens": run.tokens,
        "cost": run.cost,
        "accepted": run.verdict.accepted if run.verdict else None,
        "evidence": run.evidence.as_json() if run.evidence else None,
        "interventions": [asdict(made) for made in run.interventions],
        "held": [asdict(held) for held in run.held],
    }
