"""From a tool's name and arguments to the act."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from guardrail.trajectory.acts import tools
from guardrail.trajectory.acts.act import EFFORT, MOST_FILES, TEXT_LIMIT, Act
from guardrail.trajectory.acts.code_mode import Snippet
from guardrail.trajectory.acts.commands import read_command
from guardrail.trajectory.acts.diffs import read_patch
from guardrail.trajectory.acts.scripts import read_script
from guardrail.trajectory.step import Kind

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
_TAKE_COMMANDS = tools.SHELLS | tools.SCRIPTS | {"run", "exec", "execute", "runtest", "runtests"}
_AMBIGUOUS = frozenset(("write", "create", "insert", "replace", "edit", "list"))  # a database has these too
_SEARCH_AND_REPLACE = re.compile(r"^(?:[-<]{3,9} SEARCH>?|={3,9}|[+>]{3,9} REPLACE>?)$\n?", re.MULTILINE)


def read_call(name: str, arguments: Arguments, result: str | None, kinds: Mapping[str, Kind]) -> Act:
    """What a call does. `kinds` gives the kinds of a user's own tools."""
    act = Act()
    if (source := snippet_of(name, arguments)) is None:
        _read_single(name, arguments, result, declared_kind(name, kinds), act)
    else:
        _read_snippet(source, kinds, act)
    return act


def declared_kind(name: str, kinds: Mapping[str, Kind]) -> Kind | None:
    declared = kinds.get(name) or kinds.get(tools.bare(name))
    return "other" if declared == "question" else declared


def snippet_of(name: str, arguments: Arguments) -> str | None:
    """The JavaScript in a call to Codex's `exec`, if it calls tools."""
    source = _text(arguments, ("input", "code")) if name in ("exec", "functions.exec") else None
    return source if source and ("tools." in source or "tools[" in source) else None


def takes_command(name: str, arguments: Arguments) -> bool:
    """Whether a tool that is not known by name looks like a shell all the same."""
    return tools.runs(name) and _command(arguments, _SURELY_COMMAND) is not None


def _read_snippet(source: str, kinds: Mapping[str, Kind], act: Act) -> None:
    act.did("other")
    if not act.afford(1 + len(source) // 100 if len(source) <= TEXT_LIMIT else len(source)):
        return
    snippet, commands = Snippet(source), list[str]()
    for name, arguments in snippet.calls():
        if not act.afford(20):
            break
        if name == "write_stdin":
            arguments.setdefault("chars", "")
        elif name == "apply_patch" and not arguments:
            arguments = {"input": "\n".join(snippet.listed_strings())}
        elif tools.key(name) in tools.SHELLS and _command(arguments, _COMMAND) is None:
            arguments = {"commands": snippet.listed_strings() or ["unknown"]}
            act.side_effect = act.side_effect or "a command that a script computes"
        act.command, act.folder = None, ""
        _read_single(name, arguments, None, declared_kind(name, kinds), act)
        if act.command is not None:
            commands.append(act.command)
    act.command = "\n".join(commands) if commands else None
    if act.effort >= 0 and not any(snippet.calls()):
        act.side_effect = UNKNOWN


def _read_single(
    name: str, arguments: Arguments, result: str | None, declared: Kind | None, act: Act
) -> None:
    key = tools.key(name)
    if key in tools.SHELLS:
        act.command = _command(arguments, _COMMAND)
    elif key not in tools.SCRIPTS and (declared in ("run", "test") or (not declared and tools.runs(name))):
        act.command = _command(arguments, _SURELY_COMMAND)
    if act.command is not None:
        read_command(act.command, act)
        act.waits = act.waits or not act.command.strip()  # an empty command asks for more output
    elif key in tools.SCRIPTS and (code := _text(arguments, _COMMAND)):
        act.command = code
        read_script(code, act, read_command)
    else:
        _read_tool(name, key, arguments, result or "", declared, act)
    # A server's `bash` or `write_file` may act anywhere.
    remote = name.startswith("mcp__") and tools.KINDS.get(key) not in ("read", "search")
    unknown_shell = act.command is not None and key not in _TAKE_COMMANDS
    if not declared and (remote or unknown_shell):
        act.side_effect, act.submits = act.side_effect or UNKNOWN, act.submits and not remote


def _read_tool(
    name: str, key: str, arguments: Arguments, result: str, declared: Kind | None, act: Act
) -> None:
    verb, path = _text(arguments, ("command",)) or "", _text(arguments, _PATH)
    if not path and (answered := _ANSWERED_PATH.match(result.lstrip())):
        path = answered[1] or answered[2]
    known = tools.KINDS.get(key) if key not in tools.EDITORS else "read" if verb == "view" else "edit"
    known = known or tools.kind_of_helper(name, _text(arguments, ("subagent_type",)), result)
    if key == "editor" and not path:
        known = None
    if key in _AMBIGUOUS and not (
        path or verb.startswith(key) or "edits" in arguments or _text(arguments, _OLD)
    ):
        known = None
    kind = declared or known or tools.guess(name)
    if key in tools.SHELLS or key in tools.SCRIPTS:  # with no command: a restart, a poll or a slip
        kind, act.waits = "other", key == "writestdin"
        known = kind if all(not isinstance(value, str | list) for value in arguments.values()) else None
    if not (declared or known):
        act.side_effect = UNKNOWN
    act.waits = act.waits or tools.polls(name)
    act.submits = (key in tools.SUBMITS and kind == "other") or (
        key == "plantocode" and _plan_ends(arguments)
    )
    if kind == "read" and isinstance(files := arguments.get("files") or arguments.get("paths"), list):
        listed = (_text(file, _PATH) if isinstance(file, Mapping) else file for file in files[:MOST_FILES])
        act.did(kind, *(file for file in listed if isinstance(file, str)))
    elif kind == "edit":
        _read_edit(key, verb, path or "", arguments, act)
    else:
        act.did(kind, *([path] if path and (kind != "search" or "." in path.rpartition("/")[2]) else []))


def _read_edit(key: str, verb: str, path: str, arguments: Arguments, act: Act) -> None:
    patch, content = _text(arguments, ("patch", "patchText", "diff", "input")), _text(arguments, _CONTENT)
    edits = arguments.get("edits")
    if patch and path and len(blocks := _SEARCH_AND_REPLACE.split(patch[:TEXT_LIMIT])) > 3:
        for old, new in zip(blocks[1::3], blocks[2::3], strict=False):
            act.change(path, "replace", old, new)
    elif key == "editor" and "old_text" not in arguments and "insert_line" not in arguments:
        act.change(path, "write", "", _text(arguments, _NEW) or "")
    elif patch and path:
        header = {"create_file": "Add", "delete_file": "Delete"}.get(str(arguments.get("type")), "Update")
        read_patch(
            patch if "*** Begin" in patch[:50] else f"*** {header} File: {path}\n{patch[:TEXT_LIMIT]}", act
        )
    elif patch or (key == "applypatch" and verb):
        read_patch(patch or verb, act)
    elif "undoedit" in (key, tools.key(verb)):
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
