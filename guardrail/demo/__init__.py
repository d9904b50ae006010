"""Runs scripted models on a small project under the real guard, and grades what they leave."""

import json
import os
import shlex
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from guardrail.demo.shop import SCRIPTS, Task, create
from guardrail.guard import Guard
from guardrail.loop import Stepped
from guardrail.rules.policy import Policy
from guardrail.run import Run
from guardrail.testing import ScriptedModel
from guardrail.trajectory.messages import CHARACTERS_PER_TOKEN, Message
from guardrail.trajectory.split import to_steps
from guardrail.trajectory.step import Step
from guardrail.workspace import Ran, Where, run_command

POLICY = Path(__file__).with_name("policy.yaml")
SYSTEM_TOKENS = 3000  # stands for the system prompt and tool definitions that a real agent sends every time


@dataclass(frozen=True)
class TaskResult:
    task: Task
    run: Run
    steps: list[tuple[str, Step]]  # each with its model, including those that were undone
    solved: bool

    @property
    def cost(self) -> float:
        assert self.run.cost is not None  # the policy prices both models
        return self.run.cost


def guards() -> dict[str, Guard]:
    """The three set-ups to compare. Without rules, a guard only counts the cost and keeps the journal."""
    policy = Policy.load(POLICY)
    return {
        "guarded": Guard(policy.model_copy(update={"name": "demo"})),
        "unguarded": Guard({"name": "cheap-alone", "model": "cheap", "prices": policy.prices}),
        "strong": Guard({"name": "strong-alone", "model": "strong", "prices": policy.prices}),
    }


def run_task(guard: Guard, task: Task, folder: Path, journal: Path | None = None) -> TaskResult:
    """Let the agent do `task` in a fresh copy of the project, which is made at `folder`."""
    workspace = create(folder)
    steps = []
    models = {name: ScriptedModel(script[task.id]) for name, script in SCRIPTS.items()}

    def step(messages: list[Message], _workspace: Where, model: str) -> Stepped:
        new = models[model].step(messages, partial(_use_tool, workspace))
        steps.append((model, to_steps(new)[-1]))
        usage = {"input_tokens": SYSTEM_TOKENS + _tokens(messages), "output_tokens": _tokens(new[:1])}
        return Stepped(new, usage=usage)

    with guard.watch(workspace, journal=journal, task_id=task.id, check_runner=_shell) as run:
        run.drive(step, [{"role": "user", "content": task.prompt}])
    solved = is_solved(task, workspace)
    run.label(solved)
    return TaskResult(task, run, steps, solved)


def is_solved(task: Task, workspace: Path) -> bool:
    """Whether the change was made, and the project's tests still pass."""
    program = f"from test_shop import *\nif not ({task.done_if}): raise SystemExit(1)\nunittest.main()"
    return _shell(f"python3 -c {shlex.quote(program)}", workspace).code == 0


def _use_tool(workspace: Path, name: str, arguments: dict[str, str]) -> str:
    file = workspace / arguments["path"]
    text = file.read_text("utf-8")
    if name == "read_file":
        return text
    if arguments["old_string"] not in text:
        return "Error: that text is not in the file."
    file.write_text(text.replace(arguments["old_string"], arguments["new_string"], 1), "utf-8")
    return "Edited."


def _tokens(messages: list[Message]) -> int:
    return len(json.dumps(messages)) // CHARACTERS_PER_TOKEN


def _shell(command: str, where: Where | None, timeout: float = 60) -> Ran:
    """Run a command with our own Python first on the path, since the user may have no other."""
    path = shlex.quote(os.path.dirname(sys.executable))
    setup = f'export PATH={path}:"$PATH" PYTHONPATH=. PYTHONDONTWRITEBYTECODE=1'
    return run_command(where, f"{setup}\n{command}", timeout)
