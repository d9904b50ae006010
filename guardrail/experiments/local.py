"""The built-in agent on one task in the user's own folder."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from guardrail import Guard, Intervention, Policy, Reading, Run, Stepped
from guardrail.agent import shell
from guardrail.agent.model import Json, Model, same_provider
from guardrail.agent.shell import Calls
from guardrail.errors import InputError
from guardrail.experiments.sandbox import Sandbox
from guardrail.trajectory.dialects import parse_message
from guardrail.workspace import Ran
from guardrail.workspace.private import borrowed_objects


class RunObserver(Protocol):
    """Shows the run to the user, and asks whether each command may run."""

    def on_text(self, text: str) -> None: ...
    def allows(self, command: str) -> bool: ...
    def on_result(self, ran: Ran) -> None: ...
    def on_event(self, run: Run, event: Reading | Intervention) -> None: ...


@dataclass
class LocalAgent:
    model: Model
    sandbox: Sandbox
    folder: Path
    calls: Calls
    timeout: float
    observer: RunObserver
    _copies: set[Path] = field(default_factory=set)

    def work(self, task: str, policy: Policy, classifier: str | None, max_steps: int, **options: Any) -> Run:
        self._refuse_unsafe(policy)
        for name in policy.agent_models:
            same_provider(name, self.model.name)
        self.model.connect()
        self.sandbox.require()
        guard = Guard(policy, classifier=classifier, callback=self.observer.on_event)
        if self.calls == "fenced":
            guard.require("the agent with --fenced", ["review"], self.folder)
        options.update(workspace=self.folder, model=self.model.name, check_runner=self._execute)
        messages = shell.opening(task, self.calls)
        with guard.watch(history=messages, **options) as run:
            run.drive(partial(self._step, run), messages, max_steps=max_steps)
        return run

    def _refuse_unsafe(self, policy: Policy) -> None:
        if self.sandbox.isolated and Path.home().resolve().is_relative_to(self.folder):
            raise InputError(f"{self.folder} is a home or root folder; give --workspace a project's folder")
        for rule, action in policy.actions():
            if action.fork and action.fork.parallel and not self.sandbox.isolated:
                cause = "without the sandbox, a branch's absolute paths would reach the original folder"
                raise InputError(f"rule {rule.name!r} forks in parallel, and {cause}")

    def _step(self, run: Run, messages: list[Json], workspace: Any, model: str) -> Stepped:
        def execute(command: str) -> Ran:
            if not self.observer.allows(command):
                return Ran(126, "The user did not allow this command, so it was not run.")
            ran = self._execute(command, workspace, self.timeout)
            self.observer.on_result(ran)
            return ran

        due = replace(self.model, name=same_provider(model, self.model.name))
        ask = partial(due.ask, messages, bash=self.calls == "native", amend=run.request)
        reply = self.sandbox.unless_cancelled(ask)
        if (seen := parse_message(reply)).requests and seen.text:
            self.observer.on_text(seen.text)
        results = shell.results(reply, self.calls, execute, run.review([*messages, reply]))
        return Stepped([reply, *results], final=not results)

    def _execute(self, command: str, workspace: Any, timeout: float) -> Ran:
        """A copy is shown at the original's path too, so that absolute paths lead to the copy."""
        copy = Path(workspace)
        if copy != self.folder and copy not in self._copies:
            self._copies.add(copy)
            for link in borrowed_objects(copy):
                self.sandbox.show(link.resolve(), str(link))
        return self.sandbox.run(command, copy, timeout, at=str(self.folder), also={str(copy): copy})
