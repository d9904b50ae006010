"""Find changed files that no longer parse. The tests miss those that they do not import.

Code is parsed by the project's own interpreter, since syntax differs between versions. Go and Rust compile
every file but those for other platforms, build tags and features.
"""

import json
import posixpath
import re
import shlex
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence

import yaml

from guardrail.trajectory.acts.paths import is_prose, is_test_path
from guardrail.util.redaction import Redactor
from guardrail.verdicts.places import Place
from guardrail.verdicts.projects import Files, Member, from_root

_SECONDS = 60
_MARK = "guardrail-parsing"
_DATA = (".json", ".toml", ".yaml", ".yml")
_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".go", ".rs", ".sh", ".bash", *_DATA)
_COMPILE = 'import sys; compile(open(sys.argv[1], "rb").read(), sys.argv[1], "exec")'
# With a false condition on the crate, rustc only parses. The file need suit just one edition.
_PARSE_RUST = """for edition in 2015 2024 2021; do
said=$({{ printf '#![cfg(any())] '; sed '1s,^#!/,//,' "$file"; }} | rustc - --edition $edition \\
--crate-type lib --emit metadata --error-format short --out-dir {scratch} 2>&1) && exit
done; echo "$said\""""
# From gofmt, rustc or bash. An error of rustc's that has a number, such as an unstable feature, is left out.
_ERROR_AT_LINE = re.compile(
    r"(?m)^(?:<standard input>:|<anon>:|bash: line )(\d+)(?::\d+)?: (?!warning|error\[)(?:error: )?(.*)"
)
_OTHER_SHELL = re.compile(r"#!(?!.*\b(?:ba|da)?sh\b)")
# YAML that Helm, Jinja, ERB, Maven or Symfony fills in first.
_PLACEHOLDER = re.compile(r"(?<!\$)\{\{|\{%|<%|([@%])[\w.]+\1")
# Templates and samples need not parse, and tools take comments in their JSON settings.
_FREE_FORM = re.compile(r"template|fixture|snippet|sample|testdata|[{%]|(?:config|(?:^|/)\.).*\.json$")
_TRANSPILER = re.compile(r'"[^"\n]*(?:babel|swc|react|jsx|flow-bin|solid-js)[^"\n]*"\s*:')
# Node says this of modules and of JSX that are meant for a bundler.
_FOR_A_BUNDLER = re.compile(r"outside a module|await is only valid|Unexpected token '?(?:export|<)")
# Git puts a label after these, unlike an underline. Edit formats that borrow them have one in capitals.
_MARKER = re.compile(r"(?m)^(?:<{7}|>{7}) (?![<>]|(?!HEAD)[A-Z]+\s)\S.*")
_CONFLICT = re.compile(r"(?ms)^<{7} .*?^={7}\r?$.*?^>{7} ")
_FENCED = re.compile(r"(?ms)^(```+|~~~+).*?^\1")
_TEST_DATA = re.compile(r"fixture|\.(?:snap|ambr|golden|patch|diff)$")


def new_conflicts(changed: Collection[str], old: Files, new: Files) -> Iterator[tuple[str, bool]]:
    """Each file with a new conflict marker of Git's, and whether that is surely a mistake."""
    for path in changed:
        text = new.text(path)
        if is_prose(path) and re.search(r"(?i)conflict|\bmerg", text):
            text = _FENCED.sub("", text)
        markers = set(_MARKER.findall(text))
        if not markers or "\0" in text or is_test_path(path) or _TEST_DATA.search(path):
            continue
        moved = [each for each in changed if each not in new.paths]
        if markers.difference(*(_MARKER.findall(old.text(each)) for each in (path, *moved))):
            yield path, bool(_CONFLICT.search(text)) and not re.search(r"(?i)(?<!on )conflict", text)


def can_parse(path: str) -> bool:
    return path.endswith(_SUFFIXES) and not is_free_form(path)


def is_free_form(path: str) -> bool:
    return bool(_FREE_FORM.search(path))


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
        if path.endswith(_DATA):
            if (error := _data_error(path, files.text(path))) and not _data_error(path, text):
                errors[path] = error
        elif not (path.endswith("sh") and _OTHER_SHELL.match(files.text(path))):
            code[path] = path
    manifests = (member.path("package.json") for member in members if member.kind == "node")
    if any(_TRANSPILER.search(files.text(path)) for path in manifests):
        code = {path: path for path in code if not path.endswith("js")}

    found = _code_errors(place, code, members)
    found = {path: error for path, error in found.items() if not _is_included(path, files)}
    copies = {}
    for number, path in enumerate(filter(earlier.get, found)):  # an empty file is no valid Go
        copy = place.scratch / f"earlier-{number}{posixpath.splitext(path)[1]}"
        place.write(copy, earlier[path].encode())
        copies[path] = str(copy)
    old = _code_errors(place, copies, members)
    return errors | {path: error for path, error in found.items() if path not in old}


def _is_included(path: str, files: Files) -> bool:
    """A file that Rust's `include!` names may hold just an expression."""
    sources = (files.text(each) for each in files.paths if each.endswith(".rs"))
    return path.endswith(".rs") and any(f'{posixpath.basename(path)}"' in text for text in sources)


def _data_error(path: str, text: str) -> str | None:
    try:
        if path.endswith(".json"):
            json.loads(text)
        elif path.endswith(".toml"):
            tomllib.loads(text)
        elif not _PLACEHOLDER.search(text):
            # Only the syntax, since tags differ among tools. The parser in C takes tabs, as other tools do.
            list(yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        return f"{error.problem} (line {line})"
    except (ValueError, RecursionError, yaml.YAMLError) as error:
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
        elif path.endswith(".rs"):
            command = _PARSE_RUST.format(scratch=from_root(str(place.scratch)))
        elif path.endswith("sh"):
            command = 'LC_ALL=C bash -O extglob -n <"$file"'
        lines.append(f"echo {_MARK}; (file={from_root(file)}\n{member.shell(command)})")
    script = place.scratch / "parse.sh"  # many files would make a command too long
    place.write(script, "\n".join(lines).encode(errors="surrogateescape"))
    outputs = place.run(f"sh {from_root(str(script))}", _SECONDS).output.split(f"{_MARK}\n")[1:]

    errors = {}
    for path, output in zip(files, outputs, strict=False):
        if at_line := _ERROR_AT_LINE.search(output):
            errors[path] = f"{Redactor().text(at_line[2])} (line {at_line[1]})"
        error = re.search(r"(?m)^(?:Syntax|Indentation|Tab)Error: .*", output)
        if error and not _FOR_A_BUNDLER.search(error[0]):
            errors[path] = Redactor().text(error[0])
            if line := re.search(r'(?m)(?:\.py", line |js:)(\d+)$', output):
                errors[path] += f" (line {line[1]})"
    return errors
