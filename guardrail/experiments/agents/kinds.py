"""The agents of an experiment: those that are built in, and a user's own."""

import asyncio
import copy
import importlib
import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from guardrail import Stepped
from guardrail.agent import shell
from guardrail.agent.model import Json
from guardrail.experiments.agents.base import TrialAgent, TrialContext
from guardrail.experiments.agents.mini import MiniSweAgent
from guardrail.experiments.tasks import packed
from guardrail.experiments.tasks.loading import ExperimentTask
from guardrail.trajectory.content import to_json
from guardrail.trajectory.dialects import parse_message
from guardrail.workspace import Where

_FUNCTION_PROMPT = "You write Python. Reply with the whole function in one ```python block."
# A small model spends most of its tokens on copying the docstring.
_BRIEFLY = "Write the whole function, without the docstring. Give only code."
_OUTPUT_LIMIT = 1200
_NO_CODE = "No python code block was found. Reply with the whole function in one ```python block."


def make_agent(task: ExperimentTask, where: Where, trial: TrialContext) -> TrialAgent:
    """The agent that `trial.settings` names, to work on `task` in the workspace `where`."""
    if trial.settings.kind == "mini-swe-agent":
        return MiniSweAgent(task.instruction, trial)
    built_in: dict[Any, type[_ShellAgent]] = {"shell": _ShellAgent, "write-function": _WriteFunctionAgent}
    return built_in.get(trial.settings.kind, _UserAgent)(task, where, trial)


def own_function(kind: str | Callable[..., Any]) -> Callable[..., Any]:
    """The user's step function. `kind` is the function itself, or `module:function`."""
    if callable(kind):
        return kind
    module, _, name = kind.partition(":")
    function: Callable[..., Any] = getattr(importlib.import_module(module), name)
    return function


@dataclass
class _ShellAgent:
    task: ExperimentTask
    where: Where
    trial: TrialContext

    def opening(self) -> list[Json]:
        return shell.opening(self.task.instruction, self.trial.settings.calls, self.trial.settings.prompt)

    def step(self, messages: list[Json]) -> Stepped:
        calls = self.trial.settings.calls
        reply = self.trial.ask(messages, bash=calls == "native")
        results = shell.results(reply, calls, self.trial.run)
        return Stepped([reply, *results], final=not results)


class _WriteFunctionAgent(_ShellAgent):
    """For models too small to drive a shell: each reply is the whole function, and is checked at once."""

    def opening(self) -> list[Json]:
        system = {"role": "system", "content": self.trial.settings.prompt or _FUNCTION_PROMPT}
        return [system, {"role": "user", "content": f"{self.task.instruction}\n\n{_BRIEFLY}"}]

    def step(self, messages: list[Json]) -> Stepped:
        assert self.task.file and self.task.check and isinstance(self.where, os.PathLike)
        reply = self.trial.ask(messages)
        # A small model may close its fence on the last line of code.
        blocks = re.split(r"(?m)^[ \t]{0,8}```.{0,40}$|```[ \t]{0,8}$", parse_message(reply).text)[1::2]
        if not blocks:
            return Stepped([reply, {"role": "user", "content": _NO_CODE}], final=False)
        code = next((block for block in blocks if "def " in block), blocks[0])
        path = os.path.normpath(self.task.file)
        start = self.task.files.get(path, packed.PackedFile())  # its imports and helpers stay
        packed.write(Path(self.where), {path: packed.PackedFile(text=start.text + code)})
        ran = self.trial.run(self.task.check)
        # In words, since a small model answers tags with tags.
        output, status = (
            ("It timed out.", 124) if ran.code is None else (ran.output[-_OUTPUT_LIMIT:], ran.code)
        )
        shown = f"Test output:\n{output.strip()}\nexit code: {status}"
        result = shown if ran.code == 0 else f"{shown}\n\nThat is wrong. {_BRIEFLY}"
        return Stepped([reply, {"role": "user", "content": result}], final=ran.code == 0)


class _UserAgent(_ShellAgent):
    """`step(messages, workspace)`, as for `Guard.run`. It also gets `trial` and `model`, if it takes them."""

    def opening(self) -> list[Json]:
        prompt = self.trial.settings.prompt
        system = [{"role": "system", "content": prompt}] if prompt else []
        return [*system, {"role": "user", "content": self.task.instruction}]

    def step(self, messages: list[Json]) -> Stepped:
        function = own_function(self.trial.settings.kind)
        offered = {"trial": self.trial, "model": self.trial.model}
        taken = inspect.signature(function).parameters
        extra = {name: value for name, value in offered.items() if name in taken}
        if self.trial.model == self.trial.settings.model and _has_default(taken.get("model")):
            del extra["model"]  # the function's own default stands until a policy chooses a model
        try:
            new = function(copy.deepcopy(messages), self.where, **extra)
            new = asyncio.run(new) if inspect.iscoroutine(new) else new
        except SystemExit as exit:
            raise RuntimeError(f"the step function called sys.exit({exit.code!r})") from None
        new, final, usage = new if isinstance(new, Stepped) else Stepped(new)
        if not isinstance(new, list) or not new or new[: len(messages)] == messages:
            raise TypeError("a step function must return a list of the new messages alone")
        return Stepped(to_json(new), final, usage)


def _has_default(parameter: inspect.Parameter | None) -> bool:
    return parameter is not None and parameter.default is not parameter.empty
