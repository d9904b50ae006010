"""Run the demo's agent once, in a fresh copy of the repository."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from guardrail.demo import repository
from guardrail.demo.script import Script
from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.testing import ScriptedModel
from guardrail.trajectory.dialects import Message
from guardrail.workspace import Ran, Where, run_command

POLICY = Path(__file__).with_name("policy.yaml")


def play(
    guard: Guard, folder: Path, show: Callable[[Run, list[Message]], None], journal: Path | None
) -> tuple[Run, bool]:
    """Run the agent in `folder`, calling `show` after each step. Returns the run, and whether tests pass."""
    model, workspace = ScriptedModel(Script()), repository.create(folder)
    messages: list[Message] = [{"role": "user", "content": repository.TASK}]

    def bash(_: str, arguments: dict[str, str]) -> str:
        ran = _shell(arguments["command"], workspace)
        return ran.output + (f"\nexit code: {ran.code}" if ran.code else "")

    with guard.watch(workspace, journal=journal, task_id="demo", check_runner=_shell) as run:
        while not run.done:
            new = model.step(messages, bash)
            messages = run.step(messages + new)
            show(run, new)
    run.label(success := _shell(repository.TEST, workspace).code == 0)
    return run, success


def _shell(command: str, where: Where | None, timeout: float = 20) -> Ran:
    path = shlex.quote(os.path.dirname(sys.executable))
    return run_command(where, f'export PATH={path}:"$PATH" PYTHONDONTWRITEBYTECODE=1\n{command}', timeout)
