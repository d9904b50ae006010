"""What kind of act a tool call is, which files it touches, and how it went."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

from guardrail.trajectory.acts.act import Act, names
from guardrail.trajectory.acts.calls import (
    KNOWN,
    QUESTIONS,
    UNKNOWN,
    bare,
    declared_kind,
    guess,
    read_call,
    snippet_of,
    takes_command,
    tool_key,
)
from guardrail.trajectory.acts.paths import is_test_path
from guardrail.trajectory.acts.results import (
    as_plain_text,
    failed,
    in_progress,
    output_of,
    still_running,
    sums_up_tests,
    tests_passed,
)
from guardrail.trajectory.step import Call, Change, Kind, clip

__all__ = [
    "Change",
    "asks_person",
    "blocks_rollback",
    "call_key",
    "changes_of",
    "describe",
    "guess_kind",
    "is_known",
    "is_test_path",
    "output_of",
    "show",
]

_IN_BACKGROUND = ("run_in_background", "is_background", "background")  # arguments of shell tools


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
    name = name or ""
    declared = declared_kind(name, tools)
    act = read_call(name, arguments, result and clip(result), tools)
    if result and (act.command is not None or act.waits or not act.kinds.isdisjoint(("run", "test"))):
        result = as_plain_text(result, reads=act.kind in ("read", "search"))
    result = result and clip(result)
    if result and (act.waits or "run" in act.kinds) and "test" not in act.kinds and sums_up_tests(result):
        act.kinds.add("test")
    kind = declared if declared and not (declared == "run" and act.command) else act.kind
    act.kinds.add(kind)
    fails = failed(act, result or "", is_error)
    no_verdict = not fails and ("test" not in act.kinds or tests_passed(result or "") is None)
    running = still_running(result or "") or (no_verdict and _left_running(act, arguments, result or ""))
    ran_tests = "test" in act.kinds and not running
    polls = act.waits or (kind != "test" and not fails and in_progress(result or ""))
    edited = tuple({change.path: None for change in act.changes})
    # A command that fails may have changed some of its files, unless sed refused the script itself.
    is_refused = (act.command or "").startswith("sed ") and "sed: -e expression #" in (result or "")
    only_edits = (
        act.last == "edit" and (len(edited) == 1 or is_refused) and act.kinds.isdisjoint(("run", "test"))
    )
    if fails and (only_edits or act.command is None):
        edited = ()
    return Call(
        name,
        arguments,
        result,
        kind,
        command=act.command,
        files=tuple(act.files),
        edited=edited,
        ran_tests=ran_tests,
        failed=fails,
        waits=polls and kind != "edit" and not ran_tests and not act.starts_job,
        submits=act.submits and not (fails and act.command is not None),
        side_effect=act.side_effect,
        changes=tuple(act.changes),
        awaits_verdict=running or (no_verdict and ("test" in act.kinds or act.starts_job)),
    )


def _left_running(act: Act, arguments: Mapping[str, Any], result: str) -> bool:
    """Whether the command was put in the background, or its terminal has not come back to a prompt."""
    if "keystrokes" in arguments and not result.rstrip().endswith(("#", "$")):
        return True
    return act.tests_in_background or any(arguments.get(flag) is True for flag in _IN_BACKGROUND)


def is_known(name: str, arguments: Mapping[str, Any], tools: Mapping[str, Kind]) -> bool:
    """Whether the kind of a call to `name` with `arguments` is more than a guess, given a user's `tools`."""
    if tool_key(name) in KNOWN or declared_kind(name, tools):
        return True
    return snippet_of(name, arguments) is not None or takes_command(name, arguments)


def blocks_rollback(name: str, tools: Mapping[str, Kind]) -> bool:
    """Whether every call to the tool `name` is a barrier because it has no kind, given a user's `tools`."""
    typical = {"command": "true", "path": "file"}  # some names are known only with such arguments
    return describe(name, typical, None, False, tools).side_effect == UNKNOWN


def guess_kind(name: str, arguments: Mapping[str, Any]) -> Kind:
    """The kind to suggest for the unknown tool `name`, which was called with `arguments`."""
    if "test" in tool_key(name).replace("latest", ""):
        return "test"
    return "run" if "command" in arguments or "cmd" in arguments else guess(name)


def asks_person(name: str, tools: Mapping[str, Kind]) -> bool:
    """Whether the tool `name` returns a person's answer. `tools` gives the kinds of a user's own tools."""
    declared = tools.get(name) or tools.get(bare(name))
    return declared == "question" or tool_key(name) in QUESTIONS


def changes_of(call: Call) -> list[Change]:
    """What the call did to each file in `edited`, with the text before and after where that is known."""
    if not call.edited:
        return []
    if call.changes:
        return list(call.changes)
    kind: Kind = "run" if call.command else "edit"
    return read_call(call.name, call.arguments, call.result, {call.name: kind}).changes


_ENDS = 10_000
_WIDTH = 50
_DEPTH = 4
_IGNORED_ARGUMENTS = names(
    "description explanation thought thoughts reasoning scratch_pad justification security_risk summary"
    " timeout timeout_ms yield_time_ms max_output_tokens task_progress"
    " request_id requestId trace_id call_id idempotency_key nonce"
)


def show(call: Call) -> str:
    """The command, or else the tool with its arguments."""
    if call.command:
        return call.command[:_ENDS]
    return f"{call.name} {_flat(call.arguments, _DEPTH)}" if call.arguments else call.name


def call_key(call: Call) -> int:
    """Equal for calls that differ only in comments, explanations, time limits or the order of arguments."""
    if call.command:
        folder = call.arguments.get("workdir") or call.arguments.get("cwd")
        return _command_key(_flat(call.command, 0), _flat(folder, 0))
    relevant = {key: value for key, value in call.arguments.items() if key not in _IGNORED_ARGUMENTS}
    asked = relevant or call.arguments
    return hash((call.name, frozenset((key, _flat(value, _DEPTH)) for key, value in asked.items())))


@lru_cache(maxsize=16)  # several features and symptoms ask about one call
def _command_key(command: str, folder: str) -> int:
    lines = command.strip().split("\n")
    if "# " in command:
        lines = [line for line in lines if not line.lstrip().startswith("# ")]
    return hash((folder, *map(str.rstrip, lines)))


def _flat(value: Any, depth: int) -> str:
    """Text of a bounded size, for a value of any size."""
    if isinstance(value, str):
        return value if len(value) <= 2 * _ENDS else f"{value[:_ENDS]}[{len(value)}]{value[-_ENDS:]}"
    width = _WIDTH if depth else 0
    if isinstance(value, dict):
        return ", ".join(f"{key}={_flat(part, depth - 1)}" for key, part in islice(value.items(), width))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_flat(part, depth - 1) for part in value[:width])}]"
    return str(value)
