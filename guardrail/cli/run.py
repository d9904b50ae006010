"""guardrail run"""

import threading
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from guardrail import Guard, Intervention, Reading, Run, Stepped
from guardrail.agent import shell
from guardrail.agent.model import Model, same_provider
from guardrail.cli.check import Check, MaxCost, interruptible, messages_for_a_person, tell, with_max_cost
from guardrail.cli.common import ClassifierName, Json, PolicyName, print_json, say
from guardrail.errors import InputError
from guardrail.experiments.sandbox import Sandbox
from guardrail.launch.checker import EXIT_CODES, with_verdicts
from guardrail.rules.policy import Policy
from guardrail.trajectory.messages import Message, parse_message
from guardrail.util.text import shorten
from guardrail.workspace import Ran
from guardrail.workspace.private import borrowed_objects

NoSandbox = Annotated[
    bool,
    typer.Option("--no-sandbox", help="Run the model's commands with all your rights, not in the sandbox."),
]
_FOLDER: dict[str, Any] = {"exists": True, "file_okay": False, "resolve_path": True}


def command(
    task: Annotated[str, typer.Argument(help="What the agent should do.")],
    model: Annotated[str, typer.Option(help="openai:NAME or anthropic:NAME.")],
    base_url: Annotated[str | None, typer.Option(help="For Ollama, vLLM or llama.cpp.")] = None,
    policy: PolicyName = "default",
    check: Check = None,
    max_cost: MaxCost = None,
    classifier: ClassifierName = None,
    workspace: Annotated[Path, typer.Option(help="The folder to work in.", **_FOLDER)] = Path("."),
    fenced: Annotated[bool, typer.Option("--fenced", help="Fenced commands, not native tool calls.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before each command.")] = False,
    no_sandbox: NoSandbox = False,
    mount: Annotated[list[Path] | None, typer.Option(help="Also show it this folder.", **_FOLDER)] = None,
    max_steps: Annotated[int, typer.Option(min=1, help="Abandoned steps count too.")] = 50,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds for each command.")] = 120,
    journal: Annotated[Path | None, typer.Option(help="Keep the run's journal in this folder.")] = None,
    task_id: Annotated[str | None, typer.Option(help="The task's name in the journal.")] = None,
    as_json: Json = False,
) -> None:
    """Guard the built-in shell agent on your own task, with a real model.

    It exits with 1 for rejected work, a stop or a limit, and with 3 for work that could not be checked.
    """
    if not task.strip():
        raise InputError("the task is empty")
    chosen = with_max_cost(with_verdicts(Policy.load(policy), check=check), max_cost)
    sandbox = Sandbox(not no_sandbox, mounts=mount or ())
    if sandbox.isolated and Path.home().resolve().is_relative_to(workspace):
        raise InputError(f"{workspace} is a home or root folder; give --workspace a project's folder")
    for rule, action in chosen.actions():
        if action.fork and action.fork.parallel and not sandbox.isolated:
            cause = "without the sandbox, a branch's absolute paths would reach the original folder"
            raise InputError(f"rule {rule.name!r} forks in parallel, and {cause}")
    calls: shell.Calls = "fenced" if fenced else "native"
    agent = _Agent(Model(model, base_url), sandbox, workspace, calls, timeout, asks=not yes)
    for name in chosen.agent_models:
        same_provider(name, agent.model.name)

    with interruptible(sandbox.cancel), messages_for_a_person(tell):
        agent.model.connect()
        sandbox.require()
        guard = Guard(chosen, classifier=classifier, callback=_show_event)
        if fenced:
            guard.require("the agent with --fenced", ["review"], workspace)
        messages = shell.opening(task, calls)
        with guard.watch(
            workspace,
            history=messages,
            model=agent.model.name,
            check_runner=agent.execute,
            journal=journal,
            task_id=task_id,
        ) as run:
            run.drive(partial(agent.step, run), messages, max_steps=max_steps)

    answer = None
    if (last := parse_message(run.messages[-1])).role == "assistant":
        answer = last.text
    evidence = run.evidence
    if as_json:
        names = ("run_id", "outcome", "steps", "tokens", "cost", "estimated", "risk")
        summary = {name: getattr(run, name) for name in names}
        summary |= {"answer": answer, "verdict": None, "evidence": None}
        if evidence:
            summary |= {"verdict": evidence.status, "evidence": evidence.as_json()}
        summary["interventions"] = [asdict(made) for made in run.interventions]
        print_json(summary)
    else:
        say(answer or "")
        _show_ending(run, journal)
    if run.stopped or not run.answered:
        raise typer.Exit(1)
    if evidence:
        raise typer.Exit(EXIT_CODES[evidence.status])


def _show_ending(run: Run, journal: Path | None) -> None:
    spent = f"tokens: {run.tokens:,}"
    if run.cost is not None:
        spent += f", cost: ${run.cost:.4f}"
    if run.estimated:
        spent += " (estimated)"
    counts = f"steps: {run.steps}, {spent}, interventions: {len(run.interventions)}"
    say(f"{run.outcome} ({counts})", "bold", stderr=True)
    if run.evidence:
        say(run.evidence.describe(), stderr=True)
    if journal:
        say(f"Record whether it passed with: guardrail label {journal} {run.run_id} pass|fail", stderr=True)


@dataclass
class _Agent:
    """The built-in agent in the user's own folder. It shows its work on standard error."""

    model: Model
    sandbox: Sandbox
    folder: Path
    calls: shell.Calls
    timeout: float
    asks: bool  # before each command
    _one_question: threading.Lock = field(default_factory=threading.Lock)  # branches share the terminal
    _copies: set[Path] = field(default_factory=set)

    def step(self, run: Run, messages: list[Message], workspace: Any, model: str) -> Stepped:
        due = replace(self.model, name=same_provider(model, self.model.name))
        ask = partial(due.ask, messages, bash=self.calls == "native", amend=run.request)
        reply = self.sandbox.unless_cancelled(ask)
        if (seen := parse_message(reply)).requests and seen.text:
            say(shorten(seen.text, 600), "italic", stderr=True)
        denied = run.review([*messages, reply])
        results = shell.results(reply, self.calls, partial(self._ask_and_run, workspace), denied)
        return Stepped([reply, *results], final=not results)

    def execute(self, command: str, workspace: Any, timeout: float) -> Ran:
        """A copy is shown at the original's path too, so that absolute paths lead to the copy."""
        copy = Path(workspace)
        if copy != self.folder and copy not in self._copies:
            self._copies.add(copy)
            for link in borrowed_objects(copy):
                self.sandbox.show(link.resolve(), str(link))
        return self.sandbox.run(command, copy, timeout, at=str(self.folder), also={str(copy): copy})

    def _ask_and_run(self, workspace: Any, command: str) -> Ran:
        with self._one_question:
            self.sandbox.stop_if_cancelled()
            say(f"$ {command}", "bold", stderr=True)
            if self.asks:
                typer.echo("Run it? [y/N] ", nl=False, err=True)
                try:
                    answer = input().strip().lower()
                except EOFError:
                    cause = "no answer on standard input; --yes runs commands without asking"
                    raise InputError(cause) from None
                if answer not in ("y", "yes"):
                    return Ran(126, "The user did not allow this command, so it was not run.")

        ran = self.execute(command, workspace, self.timeout)
        lines = ran.output.splitlines()
        if len(lines) > 9:
            lines[4:-4] = [f"... {len(lines) - 8} more lines"]
        if ran.code is None:
            lines.append("timed out")
        elif ran.code:
            lines.append(f"exit {ran.code}")
        for line in lines:
            say(f"  {line[:200]}", "dim", stderr=True)
        return ran


def _show_event(run: Run, event: Reading | Intervention) -> None:
    if isinstance(event, Reading):
        line = f"step {run.steps}: risk {event.risk:.0%}"
        if event.alarm:
            line += ", alarm"
        say(", ".join([line, *event.symptoms]), "cyan", stderr=True)
    else:
        say(f"{event.action} by rule {event.rule}: {event.reason}", "bold yellow", stderr=True)
