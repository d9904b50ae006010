"""Find changed files that no longer parse. The tests miss those that they do not import.

Code is parsed by the project's own interpreter, since syntax differs between versions. Go's runner compiles
every file but those for other platforms and build tags.
"""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Mapping, Sequence

from guardrail.util.redaction import Redactor
from guardrail.verdicts.places import Place
from guardrail.verdicts.projects import Files, Member, from_root

_SECONDS = 60
_MARK = "guardrail-parsing"
_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".go", ".json", ".toml")
_COMPILE = 'import sys; compile(open(sys.argv[1], "rb").read(), sys.argv[1], "exec")'
# Templates and samples need not parse, and tools take comments in their JSON settings.
_FREE_FORM = re.compile(r"template|fixture|snippet|sample|testdata|[{%]|(?:config|(?:^|/)\.).*\.json$")
_TRANSPILER = re.compile(r'"[^"\n]*(?:babel|swc|react|jsx|flow-bin|solid-js)[^"\n]*"\s*:')
# Node says this of modules and of JSX that are meant for a bundler.
_FOR_A_BUNDLER = re.compile(r"outside a module|await is only valid|Unexpected token '?(?:export|<)")


def can_parse(path: str) -> bool:
    return path.endswith(_SUFFIXES) and not _FREE_FORM.search(path)


def new_errors(
    place: Place, earlier: Mapping[str, str], files: Files, members: Sequence[Member]
) -> dict[str, str]:
    """The syntax error of each changed file that had none at the start.

    Args:
        place: Has the work.
        earlier: The text that each changed file had at the start. That of a new file is empty.
        files: The work.
        members: Those of the work.
    """
    errors = {}
    code = {}
    for path, text in earlier.items():
        if not path.endswith((".json", ".toml")):
            code[path] = path
        elif (error := _data_error(path, files.text(path))) and not _data_error(path, text):
            errors[path] = error
    manifests = (member.path("package.json") for member in members if member.kind == "node")
    if any(_TRANSPILER.search(files.text(path)) for path in manifests):
        code = {path: path for path in code if path.endswith((".py", ".go"))}

    found = _code_errors(place, code, members)
    copies = {}
    for number, path in enumerate(filter(earlier.get, found)):  # an empty file is no valid Go
        copy = place.scratch / f"earlier-{number}{posixpath.splitext(path)[1]}"
        place.write(copy, earlier[path].encode())
        copies[path] = str(copy)
    old = _code_errors(place, copies, members)
    return errors | {path: error for path, error in found.items() if path not in old}


def _data_error(path: str, text: str) -> str | None:
    parse = json.loads if path.endswith(".json") else tomllib.loads
    try:
        parse(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    return None


def _code_errors(place: Place, files: Mapping[str, str], members: Sequence[Member]) -> dict[str, str]:
    """`files` says where to read each path of the project."""
    if not files:
        return {}
    lines = []
    for path, file in files.items():
        member = Member("node", "")
        command = 'node --check "$file"'
        if path.endswith(".py"):
            # Each member comes before those under it, so the last is the nearest.
            holders = [each for each in members if each.kind == "python" and each.holds(path)]
            member = [Member("python", ""), *holders][-1]
            command = f'{member.python} -ISc {shlex.quote(_COMPILE)} "$file"'
        elif path.endswith(".go"):
            holders = [each for each in members if each.kind == "go" and each.holds(path)]
            member = [Member("go", ""), *holders][-1]
            command = '"$(go env GOROOT)/bin/gofmt" <"$file" >/dev/null'
        lines.append(f"echo {_MARK}; (file={from_root(file)}\n{member.shell(command)})")
    script = place.scratch / "parse.sh"  # many files would make a command too long
    place.write(script, "\n".join(lines).encode(errors="surrogateescape"))
    outputs = place.run(f"sh {from_root(str(script))}", _SECONDS).output.split(f"{_MARK}\n")[1:]

    errors = {}
    for path, output in zip(files, outputs, strict=False):
        if in_go := re.search(r"(?m)^<standard input>:(\d+):\d+: (.*)", output):
            errors[path] = f"{Redactor().text(in_go[2])} (line {in_go[1]})"
        error = re.search(r"(?m)^(?:Syntax|Indentation|Tab)Error: .*", output)
        if error and not _FOR_A_BUNDLER.search(error[0]):
            errors[path] = Redactor().text(error[0])
            if line := re.search(r'(?m)(?:\.py", line |js:)(\d+)$', output):
                errors[path] += f" (line {line[1]})"
    return errors
