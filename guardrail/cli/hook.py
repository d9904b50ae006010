"""guardrail hook"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import ClassifierName, PolicyName, print_json, say
from guardrail.errors import GuardrailError, InputError
from guardrail.guard import Guard
from guardrail.hook.answer import answer
from guardrail.hook.events import Event
from guardrail.hook.sessions import SessionStore

SESSIONS = SessionStore()


def command(
    policy: PolicyName = "default",
    classifier: ClassifierName = None,
    journal: Annotated[Path | None, typer.Option(help="A folder for the journals.")] = None,
    task_id: Annotated[str | None, typer.Option(help="The task's name in the journals.")] = None,
) -> None:
    """Guard Claude Code. Name it in the settings file for UserPromptSubmit, PostToolBatch and Stop."""
    if sys.stdin.isatty():
        raise InputError(
            "this command is for Claude Code's settings file: it reads an event on standard input"
        )
    event = Event.read(sys.stdin.buffer.read())
    guard = None
    try:
        guard = Guard(policy, classifier=classifier)
        print_json(answer(guard, event, {"journal": journal, "task_id": task_id}, SESSIONS))
    except (GuardrailError, OSError) as error:
        # Exit code 2 blocks a prompt under a policy that cannot be followed, or a call that was not checked.
        name = event.hook_event_name
        if guard and (name == "UserPromptSubmit" or (name == "PreToolUse" and guard.policy.reviews_calls)):
            raise
        say(str(error), stderr=True)
        raise typer.Exit(1) from None  # Claude Code shows the error and goes on
