"""guardrail hook"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from guardrail.cli.common import ClassifierName, PolicyName, print_json, say
from guardrail.errors import GuardrailError, InputError
from guardrail.guard import Guard
from guardrail.hook.answer import Hook
from guardrail.hook.events import Event
from guardrail.sessions.session import HostOptions
from guardrail.workspace.home import home

_BAD_NEWS = ("guardrail: Rejected", "guardrail: Unchecked")
_latest: list[Hook] = []  # in the daemon, it keeps the sessions in memory from one event to the next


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
        output = _hook_for(guard, {"journal": journal, "task_id": task_id}).answer(event)
        print_json(output)
    except (GuardrailError, OSError) as error:
        # Exit code 2 blocks a prompt under a policy that cannot be followed, or a call that was not checked.
        name = event.hook_event_name
        if name == "UserPromptSubmit" or (name == "PreToolUse" and (not guard or guard.policy.reviews_calls)):
            raise
        say(str(error), stderr=True)
        raise typer.Exit(1) from None  # Claude Code shows the error and goes on

    # At the session's end, Claude Code shows only what a failed hook has written to standard error.
    verdict = output.get("systemMessage", "")
    if event.hook_event_name == "SessionEnd" and verdict.startswith(_BAD_NEWS):
        say(verdict, stderr=True)
        raise typer.Exit(1)


def _hook_for(guard: Guard, options: HostOptions) -> Hook:
    """The latest hook, unless the policy has been edited or the flags are others."""
    if _latest:
        hook = _latest[0]
        same_classifier = hook.guard.classifier.identity == guard.classifier.identity
        same_places = hook.options == options and hook.folder.parent == home()
        if hook.guard.policy == guard.policy and same_classifier and same_places:
            return hook
        _latest.pop().close()
    _latest.append(Hook(guard, options))
    return _latest[0]
