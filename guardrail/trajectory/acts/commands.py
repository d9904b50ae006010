"""What a shell command does, all its parts taken together."""

from guardrail.trajectory.acts.act import Act
from guardrail.trajectory.acts.effects import side_effect
from guardrail.trajectory.acts.paths import LONGEST_PATH, is_code_path, is_file_name, tidy
from guardrail.trajectory.acts.programs import KINDS, WRITERS, read_program, runs_tests
from guardrail.trajectory.acts.scripts import read_script
from guardrail.trajectory.acts.shell import (
    SimpleCommand,
    after_options,
    commands,
    operands,
    program_of,
    unwrap,
)

_SHELLS = frozenset(("bash", "sh", "zsh", "dash", "ksh"))
_INTERPRETERS = frozenset(("python", "node", "tsx", "ts-node", "ruby", "coverage", *_SHELLS))
_SUBMITS = ("COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "MINI_SWE_AGENT_FINAL_OUTPUT")
_NESTING = 100  # the effort that a nested command costs, which bounds the depth


def read_command(text: str, act: Act) -> None:
    flowing = None  # the text that the previous command printed, where it is known
    for command in commands(text, act):
        for inner in command.inner:
            _nested(inner, act)
        words = unwrap(command.words, act.variables)
        stdin = command.stdin if command.stdin is not None else flowing if command.piped else None
        if command.source:
            stdin = act.execute(command.source) if words[:1] != ["cat"] else None
        flowing = _printed(words, stdin)
        act.starts_job = act.starts_job or command.background
        if words and flowing is None:
            _read_words(words, stdin, command.piped, act)
        elif words:
            shown = "" if command.outputs else flowing or ""
            act.submits = act.submits or shown.lstrip().startswith(_SUBMITS)
            act.last = None
        if command.background and "test" in act.kinds:
            act.tests_in_background = True
        if command.outputs or words[:1] == ["tee"]:
            _write(command, words, flowing, act)


def _nested(text: str, act: Act) -> None:
    if act.afford(_NESTING):
        folder = act.folder
        read_command(text, act)
        act.folder = folder


def _printed(words: list[str], stdin: str | None) -> str | None:
    if not words or words[0] in (":", "true"):
        return ""
    if words[0] in ("echo", "printf"):
        shown = words[1 + (len(words) > 1 and words[1] in ("-e", "-n", "%s", "%s\\n")) :]
        return " ".join(shown).replace("\\n", "\n")
    return stdin if words[0] == "tee" or words in (["cat"], ["cat", "-"]) else None


def _write(command: SimpleCommand, words: list[str], text: str | None, act: Act) -> None:
    outputs = command.outputs
    if words[:1] == ["tee"]:
        outputs = outputs + [(path, "-a" in words) for path in operands(words[1:])]
    for path, appends in outputs:
        if text is not None:
            act.change(path, "replace" if appends else "write", "", text)
        elif is_code_path(path):
            act.change(path)
        else:  # a log, or a saved diff
            act.touch(path)


def _read_words(words: list[str], stdin: str | None, piped: bool, act: Act) -> None:
    program, arguments = program_of(words[0]), words[1:]
    act.side_effect = act.side_effect or side_effect(program, arguments, stdin)
    if program == "cd" and arguments and is_file_name(f"{arguments[0]}x"):
        act.folder = tidy(arguments[0], act.folder)[-LONGEST_PATH:]
    elif program == "for" and arguments[1:2] == ["in"]:
        act.variables[arguments[0]] = [word[:LONGEST_PATH] for word in arguments[2:12]]
    elif program in ("export", "local"):
        unwrap(arguments, act.variables)
    elif program == "eval":
        _nested(" ".join(arguments), act)
    elif program in WRITERS:
        WRITERS[program](arguments, stdin, act)
    elif words[0] not in KINDS and runs_tests(words[0][-LONGEST_PATH:], arguments):
        _ran_tests(words, act)
    elif program in _INTERPRETERS:
        _interpret(program, arguments, stdin, act)
    elif "/" in words[0] and (script := act.execute(words[0]) if is_code_path(program) else None):
        _run_text("python" if program.endswith(".py") else "sh", script, act)
    else:
        read_program(program, arguments, piped, act)
        if program == "find" and "-exec" in arguments and act.afford(_NESTING):
            _read_words(arguments[arguments.index("-exec") + 1 :] or ["true"], None, False, act)


def _ran_tests(words: list[str], act: Act) -> None:
    act.did("test")
    for path in filter(is_code_path, (word.partition("::")[0] for word in words)):
        act.execute(path)


def _interpret(program: str, arguments: list[str], stdin: str | None, act: Act) -> None:
    at = after_options(arguments, int(program == "coverage"), "-W -X -o -O -r -eo -euo --require --import")
    options, rest = arguments[:at], arguments[at:]
    last = options[-1] if options and not options[-1].startswith("--") else ""
    if rest and last.endswith(("c", "e") if program not in _SHELLS else "c"):
        _run_text(program, rest[0], act)
    elif not rest or rest[0] == "-":
        if stdin is None:
            read_program(program, arguments, False, act)
        else:
            _run_text(program, stdin, act)
    elif last == "-m" and program not in _SHELLS:
        if act.afford(_NESTING):
            _read_words(rest, stdin, False, act)
    else:
        act.side_effect = act.side_effect or side_effect(program_of(rest[0]), rest[1:], stdin)
        if runs_tests(rest[0][-LONGEST_PATH:], rest[1:]):
            _ran_tests(rest, act)
        elif script := act.execute(rest[0]):
            _run_text(program, script, act)
        elif program_of(rest[0]) == "setup.py":
            read_program("setup.py", rest[1:], False, act)
        else:
            act.did("run")


def _run_text(program: str, text: str, act: Act) -> None:
    if program in _SHELLS:
        _nested(text, act)
    else:
        read_script(text, act, _nested)
