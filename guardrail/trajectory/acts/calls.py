"""From a tool's name, arguments and result to a `Call`.

Tools that agents commonly have are known by name. Case, underscores and hyphens are ignored.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import Any

from guardrail.trajectory.acts.act import (
    EFFORT,
    MOST_FILES,
    TEXT_LIMIT,
    Act,
    as_plain_text,
    has_failed,
    in_progress,
    names,
    read_patch,
    still_running,
    sums_up_tests,
    tests_passed,
)
from guardrail.trajectory.acts.scripts import Snippet, read_script
from guardrail.trajectory.acts.shell import read_command
from guardrail.trajectory.messages import blocks_of
from guardrail.trajectory.step import Call, Change, Kind, clip


def _names(text: str) -> frozenset[str]:
    return frozenset(text.replace("_", "").split())


SHELLS = _names(
    "bash sh shell local_shell execute_bash exec_command shell_command run_shell_command run_command"
    " run_shell run_bash execute_command execute_shell run_terminal_cmd run_in_terminal terminal"
    " container.exec write_stdin bash_command run_commands execute_commands run_terminal_command shell_exec"
    " execute_shell_command execute_bash_command execute_terminal_command bash_session monitor"
)
SCRIPTS = _names("python python_repl run_python execute_python execute_ipython_cell run_ipython ipython")
# Their `command` says what they do.
EDITORS = _names("str_replace_editor str_replace_based_edit_tool text_editor file_editor editor")
SUBMITS = _names(
    "finish submit final_answer submit_answer attempt_completion task_done task_complete exit_cost"
    " exit_context exit_error exit_format mark_task_complete submit_and_exit complete_task"
)
WAITS = _names("sleep wait bash_output task_output read_background_output list_background_processes")
# What they return is a person's answer.
QUESTIONS = _names(
    "ask_user_question request_user_input ask_user ask_human ask_question ask_questions ask_followup_question"
    " ask_clarification ask_for_clarification request_clarification clarify question human human_input"
    " human_assistance user_input get_user_input request_human_input message_ask_user"
)

_KINDS: dict[Kind, str] = {
    "read": "read read_file read_text_file read_many_files view view_file view_image open open_file cat goto"
    " scroll_up scroll_down outline_file notebook_read web_fetch retrieve identify_code"
    " read_files fetch_web_content get_internal_docs read_mcp_resource access_mcp_resource"
    # The customer-service tools of tau-bench.
    " get_user_details get_order_details get_product_details get_reservation_details get_flight_status"
    " get_details_by_id get_customer_by_id get_customer_by_phone get_bills_for_customer get_data_usage",
    "search": "grep glob ls find search list_dir list_directory list_files list_files_tree find_file"
    " file_find file_search search_dir search_file search_files search_in_file search_file_content"
    " grep_codebase grep_search codebase_search search_code find_definition web_search google_web_search"
    " search_codebase list_code_definition_names code_search list list_mcp_resources"
    " list_mcp_resource_templates lsp"
    " tool_search search_direct_flight search_onestop_flight list_all_airports list_all_product_types"
    " list_user_reservations find_user_id_by_email find_user_id_by_name_zip",
    "edit": "edit write create insert replace multi_edit notebook_edit write_file write_to_file create_file"
    " edit_file delete_file append_file replace_in_file str_replace search_replace search_and_replace"
    " replace_content insert_lines edit_lines edit_code apply_patch apply_diff undo_edit",
    "test": "run_test run_tests pytest",
    "run": "run_python_file",
    "setup": "install_package",
    "other": "think calculate update_plan todo_write todo_read write_todos task_tracker exit_plan_mode"
    " kill_shell ask_user_question change_agent_state plan_to_code decide_relevance clarify_code_change"
    " enter_plan_mode plan_mode_respond update_topic task_create task_update task_get task_list task_stop"
    " list_agents wait_agent cron_list report_findings get_goal create_goal update_goal curr_time"
    " send_message_to_user_async request_user_input_async deferred_tool_placeholder",
}
KINDS = {name: kind for kind, listed in _KINDS.items() for name in _names(listed)}
KINDS |= dict.fromkeys(SUBMITS | WAITS, "other")
KNOWN = frozenset(KINDS) | SHELLS | SCRIPTS | EDITORS | QUESTIONS

# A guess at an unknown tool's kind feeds the features. The tool is a barrier all the same.
_VERBS: dict[Kind, str] = {
    "read": "get read view show fetch check lookup describe inspect",
    "search": "search find list grep query",
    "edit": "write edit update modify create delete remove set add book cancel exchange return send toggle",
    "run": "run execute exec",
    "setup": "install",
}
# Tools of well-known agents that can do anything, so that no rollback crosses them.
UNRESTRICTED = (
    *("Task", "Agent", "Skill", "spawn_agent", "invoke_agent", "new_task"),
    *("use_mcp_tool", "browser_action", "computer"),
)
_KIND_OF_VERB = {verb: kind for kind, verbs in _VERBS.items() for verb in verbs.split()}
_FIRST_WORD = re.compile(r"[A-Za-z][a-z]*")
_RUNS = re.compile(r"^run|exec|bash|shell|terminal|command|cmd")
_POLLS = re.compile(
    r"^(?:wait|poll|sleep)|(?:job|task|build|run|deployment|pipeline|command)(?:status|progress)"
)


Arguments = Mapping[str, Any]

UNKNOWN = "unknown tool"
_SURELY_COMMAND = ("command", "cmd", "commands", "keystrokes", "command_line", "commandLine", "CommandLine")
_COMMAND = (*_SURELY_COMMAND, "script", "chars", "input", "code")
_PATH = ("path", "file_path", "filePath", "filename", "file_name", "file", "target_file", "absolute_path",
         "notebook_path", "test_path")  # fmt: skip
_OLD = ("old_str", "old_string", "oldText", "oldString", "old_text", "old", "search")
_NEW = ("new_str", "new_string", "newText", "newString", "new_text", "new", "replace", "insert_text")
_CONTENT = ("file_text", "content", "contents", "text")
_PARTIAL = ("start_line", "start", "after", "insert_line", "line")
# Editors that keep a file open name it only in their answer.
_ANSWERED_PATH = re.compile(
    r'\[File: (\S{1,300}) \(\d|\{"message": "Applied the change to ([\w/.-]{1,300}\w)'
)
_TAKE_COMMANDS = SHELLS | SCRIPTS | {"run", "exec", "execute", "runtest", "runtests"}
_AMBIGUOUS = frozenset(("write", "create", "insert", "replace", "edit", "list"))  # a database has these too
_SEARCH_AND_REPLACE = re.compile(r"^(?:[-<]{3,9} SEARCH>?|={3,9}|[+>]{3,9} REPLACE>?)$\n?", re.MULTILINE)
_IN_BACKGROUND = ("run_in_background", "is_background", "background")  # arguments of shell tools
_LARGEST_CACHED = 20_000  # characters in a call and its result


def describe(
    name: str, arguments: Arguments, result: str | None, is_error: bool, tools: Mapping[str, Kind]
) -> Call:
    """Work out what a tool call did.

    Args:
        name: The tool's name.
        arguments: The call's arguments.
        result: What came back, or None if nothing has.
        is_error: Whether the host marked the result as an error.
        tools: The kinds of a user's own tools. A `run` tool that takes a command is read as a shell.
    """
    size = len(result or "")
    for value in arguments.values():
        size += len(value) if isinstance(value, str) else _LARGEST_CACHED
    if size < _LARGEST_CACHED:
        return _describe_cached(name, tuple(arguments.items()), result, is_error, tuple(tools.items()))
    return _describe(name, arguments, result, is_error, tools)


@lru_cache(maxsize=256)  # runs of one task make many of the same calls, with the same results
def _describe_cached(
    name: str,
    arguments: tuple[tuple[str, str], ...],
    result: str | None,
    is_error: bool,
    tools: tuple[tuple[str, Kind], ...],
) -> Call:
    return _describe(name, dict(arguments), result, is_error, dict(tools))


def _describe(
    name: str, arguments: Arguments, result: str | None, is_error: bool, tools: Mapping[str, Kind]
) -> Call:
    name = name or ""
    text = result or ""
    act = _read_call(name, arguments, clip(text), tools)
    if act.command is not None or act.waits or "run" in act.kinds or "test" in act.kinds:
        text = as_plain_text(text, act)
    text = clip(text)
    # An act may come from the cache, so it is replaced and never changed.
    if (act.waits or "run" in act.kinds) and "test" not in act.kinds and sums_up_tests(text):
        act = replace(act, kinds=act.kinds | {"test"})
    kind = _declared_kind(name, tools)
    if kind and not (kind == "run" and act.command):
        act = replace(act, kinds=act.kinds | {kind})
    else:
        kind = act.kind

    failed = has_failed(act, text, is_error)
    tests = "test" in act.kinds
    no_verdict = not failed and (not tests or tests_passed(text) is None)
    running = still_running(text) or (no_verdict and _left_running(act, arguments, text))
    ran_tests = tests and not running
    polls = act.waits or (kind != "test" and not failed and in_progress(text))
    return Call(
        name,
        arguments,
        result and text,
        kind,
        command=act.command,
        files=tuple(act.files),
        edited=_edited(act, text, failed),
        ran_tests=ran_tests,
        failed=failed,
        waits=polls and kind != "edit" and not ran_tests and not act.starts_job,
        submits=act.submits and not (failed and act.command is not None),
        side_effect=act.side_effect,
        changes=tuple(act.changes),
        awaits_verdict=running or (no_verdict and (tests or act.starts_job)),
    )


def _edited(act: Act, result: str, failed: bool) -> tuple[str, ...]:
    """The files that the call changed. A command that fails may have changed some of them."""
    if not act.changes or (failed and act.command is None):
        return ()
    paths = tuple(dict.fromkeys(change.path for change in act.changes))
    if failed and act.last == "edit" and act.kinds.isdisjoint(("run", "test")):
        sed_refused = str(act.command).startswith("sed ") and "sed: -e expression #" in result
        if len(paths) == 1 or sed_refused:
            return ()
    return paths


def _left_running(act: Act, arguments: Arguments, result: str) -> bool:
    """Whether the command was put in the background, or its terminal has not come back to a prompt."""
    if "keystrokes" in arguments and not result.rstrip().endswith(("#", "$")):
        return True
    for flag in _IN_BACKGROUND:
        if arguments.get(flag) is True:
            return True
    return act.tests_in_background


def changes_of(call: Call) -> Sequence[Change]:
    """What the call did to each file in `edited`, with the text before and after where that is known."""
    if not call.edited:
        return ()
    kind: Kind = "run" if call.command else "edit"
    return call.changes or _read_call(call.name, call.arguments, call.result or "", {call.name: kind}).changes


@lru_cache
def tool_key(name: str) -> str:
    return _bare(name).lower().replace("_", "").replace("-", "")


def guess_kind(name: str) -> Kind:
    """The kind of an unknown tool, by the first word of its name."""
    if word := _FIRST_WORD.match(_bare(name)):
        return _KIND_OF_VERB.get(word[0].lower(), "other")
    return "other"


def is_known(name: str, arguments: Arguments, tools: Mapping[str, Kind]) -> bool:
    """Whether the kind of a call to `name` with `arguments` is more than a guess, given a user's `tools`."""
    key = tool_key(name)
    if key in KNOWN or _declared_kind(name, tools) or _snippet_of(name, arguments):
        return True
    return bool(_RUNS.search(key)) and _command(arguments, _SURELY_COMMAND) is not None


def blocks_rollback(name: str, tools: Mapping[str, Kind]) -> bool:
    """Whether every call to the tool `name` is a barrier because it has no kind, given a user's `tools`."""
    typical = {"command": "true", "path": "file"}  # some names are known only with such arguments
    return describe(name, typical, None, False, tools).side_effect == UNKNOWN


def asks_person(name: str, tools: Mapping[str, Kind]) -> bool:
    """Whether the tool `name` returns a person's answer. `tools` gives the kinds of a user's own tools."""
    if tools and (tools.get(name) or tools.get(_bare(name))) == "question":
        return True
    return tool_key(name) in QUESTIONS


def _bare(name: str) -> str:
    """Without the server or namespace that a host puts before it."""
    return name[-200:].rpartition("__")[2].removeprefix("functions.")


def _declared_kind(name: str, tools: Mapping[str, Kind]) -> Kind | None:
    if not tools:
        return None
    declared = tools.get(name) or tools.get(_bare(name))
    return "other" if declared == "question" else declared


def _read_call(name: str, arguments: Arguments, result: str, tools: Mapping[str, Kind]) -> Act:
    command = arguments.get("command")
    is_short = isinstance(command, str) and len(command) < 500 and "args" not in arguments
    if is_short and tool_key(name) in SHELLS:
        return _read_shell_call(name, command, _declared_kind(name, tools))
    act = Act()
    if source := _snippet_of(name, arguments):
        _read_snippet(source, tools, act)
    else:
        _read_single(name, arguments, result, _declared_kind(name, tools), act)
    return act


@lru_cache(maxsize=256)  # agents repeat short commands, within a run and across runs
def _read_shell_call(name: str, command: str, declared: Kind | None) -> Act:
    act = Act()
    _read_single(name, {"command": command}, "", declared, act)
    return act


def _snippet_of(name: str, arguments: Arguments) -> str | None:
    """The JavaScript in a call to Codex's `exec`, if it calls tools."""
    if name in ("exec", "functions.exec"):
        source = _text(arguments, ("input", "code")) or ""
        if "tools." in source or "tools[" in source:
            return source
    return None


def _read_snippet(source: str, tools: Mapping[str, Kind], act: Act) -> None:
    act.did("other")
    if not act.can_read_text(len(source), 100):
        return
    snippet = Snippet(source)
    calls = list(snippet.calls())
    if not calls:
        act.side_effect = UNKNOWN
    commands: list[str] = []
    for name, arguments in calls:
        if not act.can_read(20):
            break
        if name == "write_stdin":
            arguments.setdefault("chars", "")
        elif name == "apply_patch" and not arguments:
            arguments = {"input": "\n".join(snippet.listed_strings())}
        elif tool_key(name) in SHELLS and _command(arguments, _COMMAND) is None:
            arguments = {"commands": snippet.listed_strings() or ["unknown"]}
            act.side_effect = act.side_effect or "a command that a script computes"
        act.command = None
        act.folder = ""
        _read_single(name, arguments, "", _declared_kind(name, tools), act)
        if act.command is not None:
            commands.append(act.command)
    act.command = "\n".join(commands) if commands else None


def _read_single(name: str, arguments: Arguments, result: str, declared: Kind | None, act: Act) -> None:
    key = tool_key(name)
    if key in SHELLS:
        act.command = _command(arguments, _COMMAND)
    elif key not in SCRIPTS and (declared in ("run", "test") or (not declared and _RUNS.search(key))):
        act.command = _command(arguments, _SURELY_COMMAND)
    if act.command is not None:
        read_command(act.command, act)
        act.waits = act.waits or not act.command.strip()  # an empty command asks for more output
    elif key in SCRIPTS and (code := _text(arguments, _COMMAND)):
        act.command = code
        read_script(code, act, read_command)
    else:
        _read_tool(name, key, arguments, result, declared, act)
    # A server's `bash` or `write_file` may act anywhere.
    remote = name.startswith("mcp__") and KINDS.get(key) not in ("read", "search")
    unknown_shell = act.command is not None and key not in _TAKE_COMMANDS
    if not declared and (remote or unknown_shell):
        act.side_effect = act.side_effect or UNKNOWN
        act.submits = act.submits and not remote


def _read_tool(
    name: str, key: str, arguments: Arguments, result: str, declared: Kind | None, act: Act
) -> None:
    verb = _text(arguments, ("command",)) or ""
    path = _text(arguments, _PATH)
    if not path and (answered := _ANSWERED_PATH.match(result.lstrip())):
        path = answered[1] or answered[2]
    known = _known_kind(key, verb, path, arguments, result)
    kind = declared or known or guess_kind(name)
    if key in SHELLS or key in SCRIPTS:
        kind = "other"
        act.waits = key == "writestdin"
    if not (declared or known):
        act.side_effect = UNKNOWN
    act.waits = act.waits or key in WAITS or bool(_POLLS.search(key))
    act.submits = key in SUBMITS and kind == "other"
    if key == "plantocode":  # Moatless ends its run with one of this tool's actions
        action = arguments.get("action")
        if isinstance(action, dict):
            act.submits = "file_path" not in action and ("message" in action or "finish" in action)
        else:
            act.submits = action == "finish"
    if kind == "read" and isinstance(files := arguments.get("files") or arguments.get("paths"), list):
        act.did(kind)
        for file in files[:MOST_FILES]:
            if isinstance(file, Mapping):
                file = _text(file, _PATH)
            if isinstance(file, str):
                act.touch(file)
    elif kind == "edit":
        _read_edit(key, verb, path or "", arguments, act)
    elif path and (kind != "search" or "." in path.rpartition("/")[2]):  # a search may name a folder
        act.did(kind, path)
    else:
        act.did(kind)


def _known_kind(key: str, verb: str, path: str | None, arguments: Arguments, result: str) -> Kind | None:
    """The kind of a call to a well-known tool. Some names are known only with certain arguments."""
    if key in SHELLS or key in SCRIPTS:  # with no command: a restart, a poll or a mistake
        if any(isinstance(value, str | list) for value in arguments.values()):
            return None
        return "other"
    if key == "editor" and not path:
        return None
    if key in EDITORS:
        return "read" if verb == "view" else "edit"
    if key in _AMBIGUOUS and not (
        path or verb.startswith(key) or "edits" in arguments or _text(arguments, _OLD)
    ):
        return None
    # These can do anything, but this time only searched, or loaded instructions.
    if key in ("agent", "task") and str(arguments.get("subagent_type")).lower() in ("explore", "plan"):
        return "search"
    if key == "skill" and result.startswith(("Launching skill:", "<skill_content")):
        return "other"
    return KINDS.get(key)


def _read_edit(key: str, verb: str, path: str, arguments: Arguments, act: Act) -> None:
    patch = _text(arguments, ("patch", "patchText", "diff", "input"))
    content = _text(arguments, _CONTENT)
    if patch and path and len(blocks := _SEARCH_AND_REPLACE.split(patch[:TEXT_LIMIT])) > 3:
        for old, new in zip(blocks[1::3], blocks[2::3], strict=False):
            act.change(path, "replace", old, new)
    elif key == "editor" and "old_text" not in arguments and "insert_line" not in arguments:
        act.change(path, "write", "", _text(arguments, _NEW) or "")
    elif patch and path:
        header = {"create_file": "Add", "delete_file": "Delete"}.get(str(arguments.get("type")), "Update")
        if "*** Begin" not in patch[:50]:
            patch = f"*** {header} File: {path}\n{patch[:TEXT_LIMIT]}"
        read_patch(patch, act)
    elif patch or (key == "applypatch" and verb):
        read_patch(patch or verb, act)
    elif "undoedit" in (key, tool_key(verb)):
        act.change(path, "undo")
    elif key.startswith(("delete", "remove")) or arguments.get("type") == "delete_file":
        act.change(path, "delete")
    elif key.startswith(("insert", "append")) or verb == "insert" or arguments.get("mode") in ("append", "a"):
        act.change(path, "replace", "", content or _text(arguments, _NEW) or "")
    elif content is not None and key != "editcode" and not any(arguments.get(part) for part in _PARTIAL):
        act.change(path, "write", "", content)
    elif key == "create":
        act.change(path, "write")
    else:
        for edit in (blocks_of(arguments.get("edits")) or [arguments])[:MOST_FILES]:
            if old := isinstance(edit, Mapping) and _text(edit, _OLD):
                act.change(path, "replace", old, _text(edit, _NEW) or "")
            else:
                act.change(path, "unknown", "", content or verb)


def _text(arguments: Arguments, keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if key in arguments and isinstance(value := arguments[key], str):
            return value
    return None


def _command(arguments: Arguments, keys: tuple[str, ...]) -> str | None:
    for key in keys:
        if isinstance(value := arguments.get(key), str):
            if isinstance(rest := arguments.get("args"), list):
                return f"{value} {shlex.join(map(str, rest[: EFFORT + 1]))}".strip()
            return value
        if isinstance(value, list) and value and all(isinstance(word, str) for word in value[: EFFORT + 1]):
            # Anything cut off here was beyond the reader's effort anyway.
            words: list[str] = [word[: TEXT_LIMIT + 1] for word in value[: EFFORT + 1]]
            if len(words) == 3 and words[0].endswith("sh") and words[1] in ("-c", "-lc"):
                return str(value[2])
            if key == "commands":
                return "\n".join(value[: EFFORT + 1])
            return shlex.join(words)
    return None


# A call as text, for messages and for comparing calls.

_ENDS = 10_000  # characters kept at each end of a text
_WIDTH = 50  # items kept of a list or a mapping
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
    if call.arguments:
        return f"{call.name} {_flat(call.arguments, _DEPTH)}"
    return call.name


def call_key(call: Call) -> int:
    """Equal for calls that differ only in comments, explanations, time limits or the order of arguments."""
    if call.command:
        folder = call.arguments.get("workdir") or call.arguments.get("cwd")
        return _command_key(_flat(call.command, 0), _flat(folder, 0) if folder else "")
    relevant = {key: value for key, value in call.arguments.items() if key not in _IGNORED_ARGUMENTS}
    asked = relevant or call.arguments
    return hash((call.name, frozenset((key, _flat(value, _DEPTH)) for key, value in asked.items())))


@lru_cache(maxsize=256)  # several signals ask for a call's key at each step
def _command_key(command: str, folder: str) -> int:
    lines = [line.rstrip() for line in command.strip().split("\n") if not line.lstrip().startswith("# ")]
    return hash((*lines, folder))


def _flat(value: Any, depth: int) -> str:
    """Text of a bounded size, for a value of any size."""
    if isinstance(value, str):
        if len(value) > 2 * _ENDS:
            return f"{value[:_ENDS]}[{len(value)}]{value[-_ENDS:]}"
        return value
    width = _WIDTH if depth else 0
    if isinstance(value, dict):
        return ", ".join(f"{key}={_flat(part, depth - 1)}" for key, part in islice(value.items(), width))
    if isinstance(value, list | tuple):
        return f"[{', '.join(_flat(part, depth - 1) for part in value[:width])}]"
    return str(value)
