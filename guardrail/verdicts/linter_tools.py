"""The type checkers and linters that the guard knows: which a project uses, and how to read their reports."""

import fnmatch
import glob
import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from guardrail.verdicts.projects import Files, Kind, Member, lookup, strings


class Finding(NamedTuple):
    path: str
    line: int  # from 1; 0 for a whole file
    code: str
    message: str


class Report(NamedTuple):
    findings: list[Finding]
    complete: bool = True  # false if an error, such as one of syntax, kept the tool from seeing the rest


def _json_values(output: str) -> list[Any]:
    """Each JSON value that begins a line. Tools print progress and warnings around their reports."""
    values = []
    end = 0
    decoder = json.JSONDecoder()
    for opening in re.finditer(r"(?m)^(?=\{|\[\s*[{\]])", output):
        if opening.start() >= end:
            value, end = decoder.raw_decode(output, opening.start())
            values.append(value)
    return values


def _read_mypy(output: str, code: int) -> Report:
    """Before 1.11, which many projects pin, mypy writes no JSON. Every version has this form."""
    lines = re.findall(r"(?m)^(\S.*?):(?:(\d+):)?(?:\d+:)* error: (.*?)(?:  \[([\w-]+)\])?$", output)
    findings = [Finding(path, int(line or 0), name or "error", text) for path, line, text, name in lines]
    return Report(findings, complete=code < 2)


def _read_pyright(output: str, code: int) -> Report:
    (report,) = _json_values(output)
    findings = [
        Finding(
            each["file"],
            each.get("range", {"start": {"line": -1}})["start"]["line"] + 1,  # it counts from 0
            each.get("rule", "error"),
            each["message"],
        )
        for each in report["generalDiagnostics"]
        if each["severity"] == "error"
    ]
    return Report(findings, complete=code < 2 and report["summary"]["filesAnalyzed"] > 0)


def _read_ruff(output: str, code: int) -> Report:
    (report,) = _json_values(output)
    findings = [
        Finding(each["filename"], each["location"]["row"], each["code"] or "syntax", each["message"])
        for each in report
    ]
    return Report(findings, complete="No Python files found" not in output)


def _read_tsc(output: str, code: int) -> Report:
    """tsc writes no report, but has this one fixed form for programs."""
    lines = re.findall(r"(?m)^(?:(\S.*?)\((\d+),\d+\): )?error (TS\d+): (.*)", output)
    findings = [Finding(path, int(line or 0), name, message) for path, line, name, message in lines]
    # After an error in the settings or in the syntax, it checks no types.
    stopped = any(
        not each.path or each.path.endswith(".json") or re.fullmatch(r"TS1(00\d|109|128)", each.code)
        for each in findings
    )
    return Report(findings, complete=not stopped)


def _read_eslint(output: str, code: int) -> Report:
    (report,) = _json_values(output)
    # Warnings count only where they fail the command, as under `--max-warnings`.
    least_severity = 1 if "ESLint found too many warnings" in output else 2
    findings = [
        Finding(file["filePath"], each.get("line", 0), each["ruleId"] or "syntax", each["message"])
        for file in report
        for each in file["messages"]
        if each["severity"] >= least_severity
    ]
    return Report(findings)


def _read_go_vet(output: str, code: int) -> Report:
    findings = []
    for packages in _json_values(output):
        for analyzers in packages.values():
            for name, found in analyzers.items():
                if not isinstance(found, list):  # the analyzer itself failed
                    continue
                for each in found:
                    path, line, _ = each["posn"].rsplit(":", 2)
                    findings.append(Finding(path, int(line), name, each["message"]))
    # A package that does not compile is left out of the report.
    errors = re.findall(r"(?m)^(?:vet: )?(\S+\.go):(\d+):\d+: (.*)", output)
    findings += [Finding(path, int(line), "compile", message) for path, line, message in errors]
    return Report(findings, complete=code == 0)


def _read_clippy(output: str, code: int) -> Report:
    findings = {}  # a file that is part of two targets is reported twice
    for each in _json_values(output):
        if each["reason"] != "compiler-message":
            continue
        message = each["message"]
        for span in message["spans"]:
            if span["is_primary"]:
                name = message["code"]["code"] if message["code"] else "compile"
                finding = Finding(span["file_name"], span["line_start"], name, message["message"])
                findings[finding, span["column_start"]] = finding
                break
    return Report(list(findings.values()), complete=code == 0)


@dataclass(frozen=True)
class Tool:
    name: str
    kind: Kind
    program: str  # a pattern for the words that start it
    usual_command: str
    report_flags: str
    read: Callable[[str, int], Report]  # of its output and exit code
    suffixes: tuple[str, ...]  # of the files that it reads
    settings: tuple[str, ...]  # patterns for the names of files that exist only to set it up
    shared_settings: tuple[str, ...] = ()  # files that may hold its settings among others
    # Findings that only say that a module or a language feature is not set up. New settings may cure these.
    setup_codes: tuple[str, ...] = ()
    cache_flags: str = ""  # make it keep its cache in the folder $cache


_PYTHON = (".py", ".pyi", ".ipynb")
_TYPESCRIPT = (".ts", ".tsx", ".mts", ".cts", ".js", ".jsx", ".mjs", ".cjs", ".json")
MYPY = Tool(
    name="mypy",
    kind="python",
    program="mypy",
    usual_command="mypy",
    report_flags="--no-pretty --no-color-output --show-error-codes",
    read=_read_mypy,
    suffixes=_PYTHON,
    settings=("mypy.ini", ".mypy.ini"),
    shared_settings=("pyproject.toml", "setup.cfg"),
    setup_codes=("import-untyped",),
    cache_flags='--cache-dir "$cache"',
)
PYRIGHT = Tool(
    name="pyright",
    kind="python",
    program="(?:based)?pyright",
    usual_command="pyright",
    report_flags="--outputjson",
    read=_read_pyright,
    suffixes=_PYTHON,
    settings=("pyrightconfig*.json",),
    shared_settings=("pyproject.toml",),
)
RUFF = Tool(
    name="ruff",
    kind="python",
    program="ruff check",
    usual_command="ruff check .",
    report_flags="--output-format json --no-fix",
    read=_read_ruff,
    suffixes=_PYTHON,
    settings=("ruff.toml", ".ruff.toml"),
    shared_settings=("pyproject.toml", ".ignore"),
)
TSC = Tool(
    name="tsc",
    kind="node",
    program="tsc(?: -b| --build)?",
    usual_command="tsc --noEmit",
    report_flags="--pretty false",
    read=_read_tsc,
    suffixes=_TYPESCRIPT,
    settings=("tsconfig*.json",),
    setup_codes=("TS2307", "TS2550", "TS2583", "TS2584", "TS2591", "TS2732", "TS6142", "TS17004"),
    cache_flags='--incremental --tsBuildInfoFile "$cache/tsc"',
)
ESLINT = Tool(
    name="eslint",
    kind="node",
    program="eslint",
    usual_command="eslint .",
    report_flags="--format json",
    read=_read_eslint,
    suffixes=(*_TYPESCRIPT, ".vue", ".svelte", ".astro"),
    settings=("eslint.config.*", ".eslintrc*"),
    shared_settings=("package.json", ".eslintignore", "eslint-suppressions.json"),
)
GO_VET = Tool(
    name="go vet",
    kind="go",
    program="go vet",
    usual_command="go vet ./...",
    report_flags="-json",
    read=_read_go_vet,
    suffixes=(".go", "go.mod"),
    settings=(),
)
CLIPPY = Tool(
    name="clippy",
    kind="rust",
    program=r"cargo (?:\+\S+ )?clippy",
    usual_command="cargo clippy --workspace --all-targets",
    report_flags="--message-format json",
    read=_read_clippy,
    suffixes=(".rs", "Cargo.toml"),
    settings=("clippy.toml", ".clippy.toml"),
    shared_settings=(".cargo/config.toml", ".cargo/config"),
)
TOOLS = (MYPY, PYRIGHT, RUFF, TSC, ESLINT, GO_VET, CLIPPY)
_NOT_SOURCE = re.compile(r"tests?|test_.*|.*_test|conftest|setup|noxfile|docs?|examples?|benchmarks?|scripts")

# What may stand before a tool: variables, and runners such as `uv run --frozen` or `python -m`.
_RUNNERS = r"uvx?|poetry|pdm|hatch|pipenv|run|exec|npx|pnpm|yarn|bunx|env|python[\d.]*"
_PREFIX = rf"(?:(?:\w+=\S*|-\S+|(?:\S*/)?(?:{_RUNNERS})) )*(?:\S*/)?"
_OWN_REPORT_FLAGS = re.compile(
    r" (?:(?:--output|--output-format|--output-file|--format|--message-format|-O|-o|-f)[ =]\S+"
    r"|--pretty(?: true| false)?|--fix|--outputjson|-json|--cache)(?= |$)"
)


def tool_of(command: str) -> Tool | None:
    """The tool that `command` runs, if it runs one and nothing else."""
    if re.search(r"[;&|<>`\n]|\$\(", command):
        return None
    words = " ".join(command.split())
    return next((tool for tool in TOOLS if re.match(rf"{_PREFIX}{tool.program}(?= |$)", words)), None)


def with_report(command: str, tool: Tool) -> str:
    """`command`, changed to print the report that `tool.read` takes."""
    words = " ".join(command.split())
    program = re.match(rf"{_PREFIX}{tool.program}(?= |$)", words)
    assert program
    arguments = _OWN_REPORT_FLAGS.sub("", words[program.end() :])
    if tool is CLIPPY:  # an old finding that is denied would stop the build before the other crates
        if " -- " not in arguments:
            arguments += " --"
        arguments += " --cap-lints warn"
    return f"{program[0]} {tool.report_flags}{arguments}"


def declared_commands(files: Files, members: Sequence[Member]) -> Iterator[tuple[Member, Tool, str]]:
    """The command for each tool that a member of the project has settings for, or runs in its scripts."""
    for member in members:
        scripts = _scripts(files, member)
        for tool in (tool for tool in TOOLS if tool.kind == member.kind):
            own = next((script for script in scripts if tool_of(script) is tool), None)
            if own and member.kind != "rust":
                yield member, tool, own
            elif (own or _is_declared(tool, files, member)) and not _is_covered(tool, files, member, members):
                yield member, tool, _usual_command(tool, files, member)


def _scripts(files: Files, member: Member) -> list[str]:
    """The single commands in a member's package.json and Makefile that need nothing filled in."""
    scripts = lookup(member.manifest, "scripts") if member.kind == "node" else None
    lines = []
    if isinstance(scripts, dict):
        lines = strings(list(scripts.values()))
    lines += re.findall(r"(?m)^\t@?(.*)", files.text(member.path("Makefile")))
    commands = [command.strip() for line in lines if "cd " not in line for command in line.split("&&")]
    return [command for command in commands if not re.search(r"[$\\]| (?:-w|--watch|--select)\b", command)]


def _is_declared(tool: Tool, files: Files, member: Member) -> bool:
    if tool is GO_VET:  # it has no settings, and `go test` already runs a part of it
        return True
    if tool is TSC:
        return member.path("tsconfig.json") in files.paths
    if any(fnmatch.filter(files.paths, glob.escape(member.path("")) + name) for name in tool.settings):
        return True
    if tool is ESLINT:
        return "eslintConfig" in member.manifest
    automation = [member.path(name) for name in (".pre-commit-config.yaml", "tox.ini", "rust-toolchain.toml")]
    automation += fnmatch.filter(files.paths, glob.escape(member.path(".github/workflows/")) + "*")
    texts = [files.text(path) for path in automation]
    if tool is CLIPPY:
        texts += [files.text(member.path(name)) for name in ("Cargo.toml", "src/lib.rs", "src/main.rs")]
        return any("clippy" in text for text in texts)
    if lookup(member.manifest, "tool", tool.name) is not None:
        return True
    if tool is PYRIGHT and _uses_basedpyright(files, member):
        return True
    if tool is MYPY and "mypy" in files.data(member.path("setup.cfg")):
        return True
    for group in ("dev", "lint", "typing"):
        texts += strings(lookup(member.manifest, "dependency-groups", group))
        texts += strings(lookup(member.manifest, "project", "optional-dependencies", group))
    return any(
        re.search(rf"(?m)(?:^\s*-?\s*|id: |run:? ){tool.name}(?:-check)?(?![\w-]| format)", text)
        for text in texts
    )


def _is_covered(tool: Tool, files: Files, member: Member, members: Sequence[Member]) -> bool:
    """Whether the tool's run in another member reads this one's files with the right settings."""
    others = [
        other
        for other in members
        if other.kind == member.kind and other is not member and _is_declared(tool, files, other)
    ]
    if tool in (RUFF, CLIPPY):
        return any(other.holds(member.path("")) for other in others)
    # Above packages with settings of their own, a tsconfig.json only holds what those share.
    return tool is TSC and any(other.is_listed and member.holds(other.folder) for other in others)


def _usual_command(tool: Tool, files: Files, member: Member) -> str:
    if tool is MYPY:
        program = f"{member.python} -m mypy" if member.environment else "mypy"
        return " ".join([program, *map(shlex.quote, _mypy_targets(files, member))])
    if tool is TSC and '"references"' in files.text(member.path("tsconfig.json")):
        return "tsc --build"
    if tool is PYRIGHT and _uses_basedpyright(files, member):
        return "basedpyright"
    return tool.usual_command


def _uses_basedpyright(files: Files, member: Member) -> bool:
    """It reads pyright's settings too, so those do not tell the two apart."""
    return bool(re.search(r"""["'.]basedpyright\b""", files.text(member.path("pyproject.toml"))))


def _mypy_targets(files: Files, member: Member) -> list[str]:
    """Nothing if its settings name the files. Otherwise the source, since tests are often left untyped."""
    sections = [files.data(member.path(name)).get("mypy") for name in (*MYPY.settings, "setup.cfg")]
    for section in (*sections, lookup(member.manifest, "tool", "mypy")):
        if any(lookup(section, key) for key in ("files", "packages", "modules")):
            return []
    paths = [path.removeprefix(member.path("")) for path in files.paths if member.holds(path)]
    if any(path.startswith("src/") and path.endswith(".py") for path in paths):
        return ["src"]
    found = (re.fullmatch(r"(\w+)/__init__\.py|\w+\.py", path) for path in paths)
    names = sorted(each[1] or each[0] for each in found if each)
    return [name for name in names if not _NOT_SOURCE.fullmatch(name.removesuffix(".py"))] or ["."]
