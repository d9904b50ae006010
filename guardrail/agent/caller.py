"""Put the guard's prompts to a model or an agent program, within the run's limits."""

import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from guardrail import register
from guardrail.agent import shell
from guardrail.agent.ask import call_within, complete, estimate
from guardrail.agent.model import Model, ModelError
from guardrail.agent.programs import ROLE, Command, marked, program_for
from guardrail.errors import Held
from guardrail.monitor.spend import Price, SharedSpend, price_of
from guardrail.rules.policy import Agent, Reviewer
from guardrail.trajectory.messages import Json, parse_message, usage_of
from guardrail.trajectory.step import Usage
from guardrail.util.redaction import Redactor
from guardrail.util.text import printable, shorten
from guardrail.util.threads import POLL_SECONDS, in_background
from guardrail.workspace import PrivateCopy, Ran, open_workspace

MAX_STEPS = 100  # of a model that reviews


@dataclass(frozen=True)
class Caller:
    """Redacts each prompt, counts each model call, and ends the work at a limit or an interrupt."""

    redactor: Redactor
    charge: Callable[[str, Usage], None]
    limit_reached: Callable[[], str | None] = lambda: None  # names the limit
    dollars_left: Callable[[], float] = lambda: math.inf
    interrupted: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def outside_run(
        cls,
        shared: SharedSpend,
        prices: Mapping[str, Price],
        redactor: Redactor,
        interrupted: threading.Event,
    ) -> "Caller":
        """A caller that adds its cost to `shared`, and keeps to that one's `max_cost`."""
        unpriced: list[str] = []

        def charge(model: str, usage: Usage) -> None:
            cost = price_of(model, usage, prices)
            if cost is None:
                unpriced.append(model)
            shared.add(cost or 0.0, usage.input + usage.output)

        def limit_reached() -> str | None:
            if unpriced and shared.limits_cost:
                return f"cost limit, as {unpriced[0]} has no price; add one under `prices`"
            if shared.dollars_left <= 0:
                return "cost limit"
            return None

        return cls(redactor, charge, limit_reached, lambda: shared.dollars_left, interrupted)

    def __call__(self, agent: Agent, prompt: str, copy: PrivateCopy | None = None) -> str:
        """The agent's last reply. Raises `ModelError` if there is none, and `Held` if interrupted.

        Args:
            agent: Who is asked. A reviewer may run commands and change files.
            prompt: What it is asked.
            copy: Where a program or a reviewer works. Without one, a program gets an empty folder.
        """
        deadline = time.monotonic() + agent.timeout
        self._require_room(agent, deadline)
        prompt = self.redactor.text(prompt)
        if agent.is_program and copy:
            return self._run_program(agent, prompt, copy, deadline)
        if agent.is_program:
            with (
                tempfile.TemporaryDirectory() as folder,
                closing(open_workspace(folder, "judge")) as workspace,
                workspace.private_copy(workspace.snapshot()) as copy,
            ):
                return self._run_program(agent, prompt, copy, deadline)
        if isinstance(agent, Reviewer) and copy:
            return self._run_shell_agent(agent, prompt, copy, deadline)
        return self._complete(agent.name, prompt, agent.timeout)

    def _require_room(self, agent: Agent, deadline: float) -> None:
        if self.interrupted.is_set():
            raise Held("the run was interrupted")
        if limit := self.limit_reached():
            raise ModelError(f"{agent.name}: the run has reached its {limit}")
        if time.monotonic() >= deadline:
            raise ModelError(f"{agent.name}: no reply in {agent.timeout:g} s; raise its `timeout`")

    def _complete(self, model: str, prompt: str, timeout: float) -> str:
        completion = call_within(timeout, model, lambda: complete(model, prompt, timeout), self.interrupted)
        self.charge(model, completion.usage)
        return completion.text

    def _run_shell_agent(self, agent: Agent, prompt: str, copy: PrivateCopy, deadline: float) -> str:
        def execute(command: str) -> Ran:
            self._require_room(agent, deadline)
            ran = copy.run(command, deadline - time.monotonic())
            return Ran(ran.code, self.redactor.text(ran.output))

        # A registered model is a function from text to text, so it cannot call a tool.
        calls: shell.Calls = "fenced" if agent.name in register.model.named else "native"
        messages = shell.opening(prompt, calls)
        for _ in range(MAX_STEPS):
            self._require_room(agent, deadline)
            timeout = deadline - time.monotonic()
            reply: Json
            if calls == "fenced":
                transcript = "\n\n".join(f"{message['role']}:\n{message['content']}" for message in messages)
                reply = {"role": "assistant", "content": self._complete(agent.name, transcript, timeout)}
            else:
                ask = partial(Model(agent.name, timeout=timeout).ask, messages, bash=True)
                reply = call_within(timeout, agent.name, ask, self.interrupted)
                self.charge(agent.name, usage_of(reply["usage"]) or estimate(str(messages), str(reply)))
            results = shell.results(reply, calls, execute)
            if not results:
                return parse_message(reply).text
            messages += [reply, *results]
        raise ModelError(f"{agent.name}: it had not finished after {MAX_STEPS} steps")

    def _run_program(self, agent: Agent, prompt: str, copy: PrivateCopy, deadline: float) -> str:
        if os.environ.get(ROLE):
            raise ModelError(
                f"{agent.name}: a {os.environ[ROLE]} cannot start a judge or reviewer of its own"
            )
        edits = isinstance(agent, Reviewer)
        role = "reviewer" if edits else "judge"
        prompt = marked(prompt)
        program = program_for(agent)
        script = program.script(prompt, edits, self.dollars_left())

        # With files in place of pipes, a program that never reads its prompt cannot block the guard.
        variables = {ROLE: role, "GUARDRAIL_PROMPT": str(copy.scratch / "prompt")}
        copy.write(copy.scratch / "prompt", prompt.encode(errors="replace"))
        redirect = 'exec <"$GUARDRAIL_PROMPT" >"$GUARDRAIL_PROMPT.out" 2>"$GUARDRAIL_PROMPT.err"'
        output = _GrowingFile(copy.scratch / "prompt.out")
        errors = _GrowingFile(copy.scratch / "prompt.err")

        running = in_background(
            lambda: copy.run(f"{redirect}\n{script}", agent.timeout, variables), Exception
        )
        try:
            while not wait([running], POLL_SECONDS).done:
                self._charge_new_calls(program, errors, output)
                self._require_room(agent, deadline)
        finally:
            while not running.done():  # a command that is just starting misses the first cancel
                copy.cancel()
                wait([running], POLL_SECONDS)
            self._charge_new_calls(program, errors, output)

        ran = running.result()
        if ran.code is None:
            self._require_room(agent, deadline)
        try:
            reply = program.reply(output.text)
        except ModelError as error:
            raise ModelError(f"{agent.name}: {self._brief(str(error))}") from None
        if ran.code != 0:
            last_words = (errors.text or ran.output or reply).strip()[-300:]
            raise ModelError(f"{agent.name} exited with {ran.code}: {self._brief(last_words)}".rstrip(": "))
        return reply

    def _charge_new_calls(self, program: Command, *files: "_GrowingFile") -> None:
        charged = len(program.charges)
        for file in files:
            for line in file.new_lines():
                program.read(line)
        for model, usage in program.charges[charged:]:
            self.charge(model, usage)

    def _brief(self, text: str) -> str:
        return printable(shorten(self.redactor.text(text), 300))


class _GrowingFile:
    """A file that another process is writing."""

    def __init__(self, path: Path):
        self._path = path
        self._position = 0

    def new_lines(self) -> list[str]:
        """The whole lines written since the last call."""
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            lines = [line for line in file if line.endswith(b"\n")]
        self._position += sum(map(len, lines))
        return [line.decode(errors="replace") for line in lines]

    @property
    def text(self) -> str:
        if self._path.exists():
            return self._path.read_bytes().decode(errors="replace")
        return ""
