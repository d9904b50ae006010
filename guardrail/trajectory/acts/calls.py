"""From a tool's name and arguments to the act.

Tools that agents commonly have are known by name. Case, underscores and hyphens are ignored.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from guardrail.trajectory.acts.act import EFFORT, MOST_FILES, TEXT_LIMIT, Act, read_patch
from guardrail.trajectory.acts.commands import read_command
from guardrail.trajectory.acts.scripts import Snippet, read_script
from guardrail.trajectory.step import Kind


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
KINDS = {name: kind for kind, names in _KINDS.items() for name in _names(names)}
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


def bare(name: str) -> str:
    """Without the server or namespace that a host puts before it."""
    return name[-200:].rpartition("__")[2].removeprefix("functions.")


@lru_cache
def tool_key(name: str) -> str:
    return bare(name).lower().replace("_", "").replace("-", "")


def kind_of_helper(name: str, subagent: str | None, result: str) -> Kind | None:
    """The kind of a call to an unrestricted tool that, this time, only searched or loaded instructions."""
    if tool_key(name) in ("agent", "task") and (subagent or "").lower() in ("explore", "plan"):
        return "search"
    if tool_key(name) == "skill" and result.startswith(("Launching skill:", "<skill_content")):
        return "other"
    return None


def guess(name: str) -> Kind:
    word = _FIRST_WORD.match(bare(name))
    return _KIND_OF_VERB.get(word[0].lower(), "other") if word else "other"


@lru_cache
def runs(name: str) -> bool:
    """Whether its `command`, if it has one, is likely to be a shell's."""
    return bool(_RUNS.search(tool_key(name)))


@lru_cache
def polls(name: str) -> bool:
    return tool_key(name) in WAITS or bool(_POLLS.search(tool_key(name)))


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


def read_call(name: str, arguments: Arguments, result: str | None, kinds: Mapping[str, Kind]) -> Act:
    """What a call does. `kinds` gives the kinds of a user's own tools."""
    command = arguments.get("command")
    if (
        isinstance(command, str)
        and len(command) < 500
        and "args" not in arguments
        and tool_key(name) in SHELLS
    ):
        act = _read_shell_call(name, command, declared_kind(name, kinds))
        return replace(act, kinds=set(act.kinds))  # callers add to the kinds
    act = Act()
    if (source := snippet_of(name, arguments)) is None:
        _read_single(name, arguments, result, declared_kind(name, kinds), act)
    else:
        _read_snippet(source, kinds, act)
    return act


@lru_cache(maxsize=256)  # agents repeat short commands, within a run and across runs
def _read_shell_call(name: str, command: str, declared: Kind | None) -> Act:
    act = Act()
    _read_single(name, {"command": command}, None, declared, act)
    return act


def declared_kind(name: str, kinds: Mapping[str, Kind]) -> Kind | None:
    declared = kinds.get(name) or kinds.get(bare(name))
    return "other" if declared == "question" else declared


def snippet_of(name: str, arguments: Arguments) -> str | None:
    """The JavaScript in a call to Codex's `exec`, if it calls tools."""
    source = _text(arguments, ("input", "code")) if name in ("exec", "functions.exec") else None
    return source if source and ("tools." in source or "tools[" in source) else None


def takes_command(name: str, arguments: Arguments) -> bool:
    """Whether a tool that is not known by name looks like a shell all the same."""
    return runs(name) and _command(arguments, _SURELY_COMMAND) is not None


def _read_snippet(source: str, kinds: Mapping[str, Kind], act: Act) -> None:
    act.did("other")
    if not act.can_read(1 + len(source) // 100 if len(source) <= TEXT_LIMIT else len(source)):
        return
    snippet = Snippet(source)
    commands = list[str]()
    for name, arguments in snippet.calls():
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
        _read_single(name, arguments, None, declared_kind(name, kinds), act)
        if act.command is not None:
            commands.append(act.command)
    act.command = "\n".join(commands) if commands else None
    if act.effort >= 0 and not any(snippet.calls()):
        act.side_effect = UNKNOWN


def _read_single(
    name: str, arguments: Arguments, result: str | None, declared: Kind | None, act: Act
) -> None:
    key = tool_key(name)
    if key in SHELLS:
        act.command = _command(arguments, _COMMAND)
    elif key not in SCRIPTS and (declared in ("run", "test") or (not declared and runs(name))):
        act.command = _command(arguments, _SURELY_COMMAND)
    if act.command is not None:
        read_command(act.command, act)
        act.waits = act.waits or not act.command.strip()  # an empty command asks for more output
    elif key in SCRIPTS and (code := _text(arguments, _COMMAND)):
        act.command = code
        read_script(code, act, read_command)
    else:
        _read_tool(name, key, arguments, result or "", declared, act)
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
    known = KINDS.get(key)
    if key in EDITORS:
        known = "read" if verb == "view" else "edit"
    known = known or kind_of_helper(name, _text(arguments, ("subagent_type",)), result)
    if key == "editor" and not path:
        known = None
    if key in _AMBIGUOUS and not (
        path or verb.startswith(key) or "edits" in arguments or _text(arguments, _OLD)
    ):
        known = None
    kind = declared or known or guess(name)
    if key in SHELLS or key in SCRIPTS:  # with no command: a restart, a poll or a mistake
        kind = "other"
        act.waits = key == "writestdin"
        known = kind if all(not isinstance(value, str | list) for value in arguments.values()) else None
    if not (declared or known):
        act.side_effect = UNKNOWN
    act.waits = act.waits or polls(name)
    act.submits = (key in SUBMITS and kind == "other") or (key == "plantocode" and _plan_ends(arguments))
    if kind == "read" and isinstance(files := arguments.get("files") or arguments.get("paths"), list):
        listed = (_text(file, _PATH) if isinstance(file, Mapping) else file for file in files[:MOST_FILES])
        act.did(kind, *(file for file in listed if isinstance(file, str)))
    elif kind == "edit":
        _read_edit(key, verb, path or "", arguments, act)
    elif path and (kind != "search" or "." in path.rpartition("/")[2]):  # a search may name a folder
        act.did(kind, path)
    else:
        act.did(kind)


def _read_edit(key: str, verb: str, path: str, arguments: Arguments, act: Act) -> None:
    patch = _text(arguments, ("patch", "patchText", "diff", "input"))
    content = _text(arguments, _CONTENT)
    edits = arguments.get("edits")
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
        for edit in edits[:MOST_FILES] if isinstance(edits, list) and edits else [arguments]:
            if old := isinstance(edit, Mapping) and _text(edit, _OLD):
                act.change(path, "replace", old, _text(edit, _NEW) or "")
            else:
                act.change(path, "unknown", "", content or verb)


def _plan_ends(arguments: Arguments) -> bool:
    action = arguments.get("action")
    return action == "finish" or (
        isinstance(action, dict) and "file_path" not in action and bool({"message", "finish"} & {*action})
    )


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
            return "\n".join(value[: EFFORT + 1]) if key == "commands" else shlex.join(words)
    return None
