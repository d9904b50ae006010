"""What kind of act a tool call is, which files it touches, and how it went."""

from collections.abc import Mapping
from typing import Any

from guardrail.trajectory.acts.act import Change
from guardrail.trajectory.acts.calls import read_call
from guardrail.trajectory.acts.paths import is_test_path
from guardrail.trajectory.acts.results import failed, output_of, still_running, sums_up_tests
from guardrail.trajectory.acts.tools import QUESTIONS, bare, key
from guardrail.trajectory.acts.wording import gist, show
from guardrail.trajectory.step import Call, Kind, clip

__all__ = ["Change", "asks_person", "changes_of", "describe", "gist", "is_test_path", "output_of", "show"]


def describe(
    name: str, arguments: Mapping[str, Any], result: str | None, is_error: bool, tools: Mapping[str, Kind]
) -> Call:
    """Work out what a tool call did.

    Args:
        name: The tool's name.
        arguments: The call's arguments.
        result: What came back, or None if nothing has.
        is_error: Whether the host marked the result as an error.
        tools: The kinds of a user's own tools. A `run` tool that takes a command is read as a shell.
    """
    name, result = name or "", result and clip(result)
    declared = tools.get(name) or tools.get(bare(name))
    if declared == "question":
        declared = "other"
    act = read_call(name, arguments, result, declared)
    running = still_running(result or "")
    if result and (act.waits or "run" in act.kinds) and "test" not in act.kinds and sums_up_tests(result):
        act.kinds.add("test")
    kind = declared if declared and not (declared == "run" and act.command) else act.kind
    act.kinds.add(kind)
    fails = failed(act, result or "", is_error)
    ran_tests = "test" in act.kinds and not running
    edited = tuple({change.path: None for change in act.changes})
    only_edits = act.last == "edit" and len(edited) == 1 and act.kinds.isdisjoint(("run", "test"))
    return Call(
        name,
        arguments,
        result,
        kind,
        command=act.command,
        files=tuple(act.files),
        edited=() if fails and (only_edits or act.command is None) else edited,
        ran_tests=ran_tests,
        failed=fails,
        waits=act.waits and kind != "edit" and not ran_tests and not act.starts_job,
        submits=act.submits and not (fails and act.command is not None),
        side_effect=act.side_effect,
    )


def asks_person(name: str, tools: Mapping[str, Kind]) -> bool:
    """Whether the tool `name` returns a person's answer. `tools` gives the kinds of a user's own tools."""
    declared = tools.get(name) or tools.get(bare(name))
    return declared == "question" or key(name).replace("-", "") in QUESTIONS


def changes_of(call: Call) -> list[Change]:
    """What the call did to each file in `edited`, with the text before and after where that is known."""
    if not call.edited:
        return []
    return read_call(call.name, call.arguments, call.result, "run" if call.command else "edit").changes
