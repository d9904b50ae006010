"""Find what a check runs: for `auto`, the commands with which each member's developers test and lint it."""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

from guardrail.attempts import Attempt, Context
from guardrail.verdicts.linter_tools import Tool, declared_commands, tool_of
from guardrail.verdicts.projects import (
    Files,
    Kind,
    Member,
    find_members,
    from_root,
    has_package,
    lookup,
    path_packages,
    strings,
)
from guardrail.verdicts.protected import holds_tests
from guardrail.verdicts.results import WHOLE_CHECK, Role
from guardrail.workspace import Remote, Where, run_command

AUTO = "auto"
_ROOT = Member("python", "")  # with no environment, it adds nothing to a command
_VARIABLES = r"(?:[A-Za-z_]\w*=\S* +)*"
_PYTHON_TESTS = re.compile(
    rf"({_VARIABLES})(?:(?:uv|poetry|pdm|hatch|pipenv) run +|(?:[\w.-]+/)*bin/)?"
    r"(?:coverage run (?:-\S+ +)*?|python[\d.]* +)?"
    r"(?:(?:-m +)?(pytest|py\.test|unittest)|([\w./]*(?:runtests|run_tests)\.py|[\w./]*manage\.py +test))"
    r"((?: +[^$;&|<>{}`]*)?)"
)
_COVERAGE_OPTION = re.compile(r" +--(?:no-)?cov[\w-]*(?:=\S*|(?<!-cov) +[^-\s]\S*)?")
_RUNS_SCRIPT = re.compile(
    r"(?:CI=\w+ +)?(npm|pnpm|yarn|bun) +(?:(?:-s|--silent) +)?(run(?:-script)? +)?(?:-s +)?([\w:.-]+)"
)
_RUNS_PROGRAM = re.compile(r"^(?:npx|bunx|(?:pnpm|yarn)(?: exec| run)?) +")
_RUNS_MEMBERS = re.compile(
    r"\b(?:turbo|lerna|nx|wsrun|moon)\b|\bpnpm\b.* (?:-r|--recursive|--filter|-F)\b|--workspaces?\b| --?ws?\b"
    r"|\byarn workspaces?\b|\bbun\b.* --filter\b"
)
_LINTER = re.compile(
    r"\b(?:\w*lint\w*|xo|(?:semi|ts-)?standard|prettier|biome|oxfmt|dprint|tsd|tstyche|tsgo|attw|knip|flow"
    r"|vue-tsc|svelte-check|size-limit|cspell|jshint|jscs)\b(?![./-])|\btsc\b.*--noEmit"
)
_LINTER_SCRIPT = re.compile(r"lint|format|prettier|type[-:]?check|check[-:]?type|types$|typescript|style")
_NEEDS_A_REGISTRY = re.compile(
    r"\b(?:audit|aud|snyk|codecov|coveralls|(?:npm|pnpm|yarn|bun) (?:install|i|ci))(?: |$)"
)
_BUILDS = re.compile(r"\b(?:build|tsc|tsup|tsdown|rollup|unbuild|babel|esbuild|webpack|tshy|rimraf|clean)\b")
_SHARES_STATE = re.compile(r"(?:^|&&)\s*(?:cd|export|set|source|\.) |;|\|\||[(`]|(?<![&>])&(?![&>])")
_NODE_RUNNER = re.compile(r"\b(?:jest|vitest|_?mocha|ava|tape?|bun test)\b| --test\b")
_MAKE_RULE = re.compile(r"(?m)^([\w./][\w./ \t-]*)::?(?![:=])([^#\n]*).*\n?((?:(?:[\t#].*)?\n|\t.*)*)")
_DOES_NOTHING = re.compile(r"|#.*|echo [^;&|>]*")
_GENERATED = re.compile(r"\w[./]\w|gen|proto|compile|build")  # a file, or a task that makes some
_GENERATOR = re.compile(
    r"gen(?:erate)?(?:\b|_)|\b(?:protoc|grpc_tools|sqlc|wire|swag|stringer|msgfmt|compilemessages)\b"
)
_RUNS_TESTS = re.compile(r"\b(?:py\.?test|unittest|run_?tests|nextest|gotestsum|tox|nox)\b| test(?: |$)")
_INSTALLS = re.compile(
    r"\b(?:install|sync|venv|virtualenv|docker|curl|wget|[sb]dist\w*|(?:-m|uv|poetry|pdm|hatch) build)\b(?!/)"
)
_REMOTE_PYTHON = '"$(command -v python || echo python3)"'
_TEST_SCRIPTS = ("test", "test:unit", "test:ci", "tests")
_BUILD_SCRIPTS = ("build", "compile")
_OUT_DIR = re.compile(r'(?m)^[^/\n]*"outDir"\s*:\s*"(?:\./)?([\w-]+)')  # unless it is in a comment


@dataclass(frozen=True)
class Step:
    """One command of a check. Each runs whatever became of the others, and is compared with itself."""

    command: str
    label: str  # what a developer would type, which may stand for several steps
    setup: str = ""  # shell lines that enter its folder and environment
    folder: str = ""
    kind: Kind | None = None  # of the member whose tests it runs
    role: Role = "tests"
    name: str = WHOLE_CHECK
    unless_covered: bool = False  # left out if an earlier step ran the tests in its folder
    in_place: str = ""  # what runs in place of `command` in the user's own folder

    @property
    def linter(self) -> Tool | None:
        """The linter that it runs, if the guard can read that one's findings."""
        if self.role != "linter":
            return None
        return tool_of(self.command)


class _Rule(NamedTuple):
    """How a Makefile makes one target."""

    needs: list[str]
    recipe: list[str]  # without comments, and lines that only print


def plan(check: str, files: Files, members: Sequence[Member], where: Where | None) -> list[Step]:
    """The steps of `check`, which is a command or `auto`. None, if `auto` finds no tests."""
    steps = _automatic(files, members, where) if check == AUTO else _given(check, files, members)
    if len(steps) == 1:
        return steps
    return [replace(step, name=f"`{_in_folder(step.folder, step.command)}`") for step in steps]


def _script_linters(check: str, files: Files, members: Sequence[Member]) -> list[Step]:
    """The steps of `check` that run a known linter, as `npm test` often does."""
    steps = _node(files, members) if check == AUTO else _given(check, files, members)
    return [step for step in steps if step.linter]


def describe_steps(steps: Sequence[Step]) -> str:
    labels = list(dict.fromkeys(step.label for step in steps))
    if len(labels) == 1:
        return labels[0]
    return "; ".join(re.sub(r"(?s)^cd .*", r"(\g<0>)", label) for label in labels)


def split_at_and(command: str) -> list[str]:
    """The parts of a command between each `&&` that is not in quotes."""
    cuts = [found.start() for found in re.finditer("&&", without_quotes(command))]
    return [command[start + 2 : end].strip() for start, end in zip([-2, *cuts], [*cuts, None], strict=True)]


def without_quotes(command: str) -> str:
    """The command at the same length, with what it quotes blanked out."""
    return re.sub(r"""'[^']*'|"[^"]*\"""", lambda found: "_" * len(found[0]), command)


def _in_folder(folder: str, command: str) -> str:
    if folder:
        return f"cd {shlex.quote(folder)} && {command}"
    return command


def _step(member: Member, command: str, label: str = "", **options: Any) -> Step:
    label = _in_folder(member.folder, label or command)
    return Step(command, label, member.shell(""), member.folder, member.kind, **options)


def _given(command: str, files: Files, members: Sequence[Member]) -> list[Step]:
    """The user's command. It keeps their PATH, with the project's own programs after it."""
    at_root = {member.kind: member for member in members if not member.folder}
    if "node" in at_root and (script := _script_run_by(command.strip(), at_root["node"])):
        steps = _script_steps(at_root["node"], script, files)
        if any(step.role == "tests" for step in steps):
            return [replace(step, label=command) for step in steps]
    programs = [from_root("node_modules/.bin")] if "node" in at_root else []
    setup = [_ROOT.shell("")]
    if "python" in at_root and (environment := at_root["python"].environment):
        programs.append(f"{from_root(environment)}/bin")
        if re.search(r"\b(?:poetry|pdm|pipenv) run\b", command):  # their settings are in the hidden home
            setup.append(f"export VIRTUAL_ENV={from_root(environment)}")
    setup.append(":".join(['export PATH="$PATH"', *programs]))
    if "go" in at_root:
        setup.append('export GOFLAGS="$(go env GOFLAGS 2>/dev/null) -v"')
    return [Step(command, command, "\n".join([*setup, ""]))]


def _automatic(files: Files, members: Sequence[Member], where: Where | None) -> list[Step]:
    steps: list[Step] = []
    for member in members:
        found = []
        if member.kind == "python":
            found = list(_python(member, files, members, where))
        elif member.kind == "rust" and not member.is_listed:
            found = [_step(member, "cargo test --workspace --no-fail-fast")]
        elif member.kind == "go" and any(path.endswith("_test.go") for path in _own(member, files, members)):
            found = [_step(member, "go test ./...")]
        if found:
            steps += [*_generators(member, files), *found]
    steps += _node(files, members)

    if "pom.xml" in files.paths:
        maven = "./mvnw" if "mvnw" in files.paths else "mvn"
        steps.append(_step(_ROOT, f"{maven} -B -fae test"))
    elif "gradlew" in files.paths:
        steps.append(_step(_ROOT, "./gradlew cleanTest test --continue"))
    elif not steps and "test" in _make_rules(_ROOT, files):
        steps += _given("make test", files, members)
    return steps


def _generators(member: Member, files: Files) -> Iterator[Step]:
    """Steps for the files that `make test` generates first. Without them the tests would meet stale ones."""
    rules = _make_rules(member, files)
    installers = [target for target, rule in rules.items() if any(map(_INSTALLS.search, rule.recipe))]
    generating = set(filter(_GENERATED.search, rules)).difference(installers)

    def make(targets: list[str]) -> Step:
        # A copy's file times do not say what is stale, so all is made again, but nothing is installed.
        # In the user's folder they do, and a target may be their own, such as settings made from a sample.
        words = shlex.join([*(f"--old-file={target}" for target in installers), *targets])
        label = shlex.join(["make", *targets])
        return _step(member, f"make --always-make {words}", label, role="build", in_place=f"make {words}")

    test = rules.get("test", _Rule([], []))
    if targets := [each for each in test.needs if each in generating]:
        yield make(targets)
    parts = (part for line in test.recipe for part in _parts(line))
    for part in takewhile(lambda part: not _RUNS_TESTS.search(part), parts):
        if inner := re.fullmatch(r"(?:make|\$[({]MAKE[)}])((?: +\w[\w./-]*)+)", part):
            if targets := [each for each in inner[1].split() if each in generating]:
                yield make(targets)
        elif _GENERATOR.search(part) and not _INSTALLS.search(part) and not re.search(r"\$|^rm ", part):
            yield _step(member, part, role="build")


def _make_rules(member: Member, files: Files) -> dict[str, _Rule]:
    """Those of the member's Makefile by target, with long lines joined and plain variables filled in."""
    text = files.text(member.path("Makefile")).replace("\\\n", " ")
    values = dict(re.findall(r"(?m)^(\w+) *[:?]?= *(.*)", text))
    text = re.sub(r"\$\((\w+)\)", lambda found: values.get(found[1], found[0]), text)
    rules: dict[str, _Rule] = {}
    for targets, needs, recipe in _MAKE_RULE.findall(text):
        lines = [line.strip().lstrip("@+-") for line in recipe.splitlines()]
        for target in targets.split():
            rule = rules.setdefault(target, _Rule([], []))  # a target may be named in several places
            rule.needs.extend(needs.split())
            rule.recipe.extend(line for line in lines if not _DOES_NOTHING.fullmatch(without_quotes(line)))
    return rules


def _parts(line: str) -> list[str]:
    """The commands of a line that can run apart from each other."""
    if _SHARES_STATE.search(line):
        return [line]
    return split_at_and(line)


def _inner(member: Member, members: Sequence[Member]) -> list[Member]:
    return [
        each for each in members if each.kind == member.kind and member.holds(each.folder) and each != member
    ]


def _own(member: Member, files: Files, members: Sequence[Member]) -> list[str]:
    """The member's files, without those of members inside it."""
    inner = tuple(f"{each.folder}/" for each in _inner(member, members))
    return [path for path in files.paths if member.holds(path) and not path.startswith(inner)]


def _python(member: Member, files: Files, members: Sequence[Member], where: Where | None) -> Iterator[Step]:
    code = [path for path in _own(member, files, members) if path.endswith(".py")]
    tests = sorted(filter(holds_tests, code), key=len)
    # A file called test.py or tests.py may be any script, and pytest collects it only if it is named.
    lone = [path for path in tests if posixpath.basename(path) in ("test.py", "tests.py")]
    is_django = member.path("manage.py") in files.paths
    if lone == tests and not is_django:
        tests = [path for path in lone if re.search(r"TestCase|def test", files.text(path))]
    settings = _pytest_settings(member, files)
    if not tests and not (code and re.search("python_files|doctest", str(settings))):
        return

    wants_pytest = settings is not None or any(path.endswith("conftest.py") for path in code)
    variables = ""
    if declared := next(filter(None, map(_PYTHON_TESTS.fullmatch, _declared(member, files))), None):
        variables = declared[1]
        program = declared[3] or f"-m {declared[2].replace('py.test', 'pytest')}"
        arguments = program + _COVERAGE_OPTION.sub("", declared[4])
    elif is_django and settings is None and not (wants_pytest and _has_pytest(member, where)):
        arguments = "manage.py test --noinput"
    elif member.path("tests/runtests.py") in files.paths:
        variables = "PYTHONPATH=. "
        arguments = "tests/runtests.py"
    elif (
        wants_pytest
        or _has_pytest(member, where)
        or not any("TestCase" in files.text(path) for path in tests)
    ):
        arguments = "-m pytest -q"
        if set(tests) <= set(lone) and "python_files" not in str(settings):
            arguments += "".join(f" {member.relative(path)}" for path in tests)
        if settings is None:  # nothing says that its developers run the members' tests from here
            inner = _inner(member, members)
            arguments += "".join(f" --ignore={member.relative(each.folder)}" for each in inner)
    else:
        arguments = "-m unittest"
        folder = posixpath.dirname(tests[0])
        if folder != member.folder and f"{folder}/__init__.py" not in files.paths:
            arguments += f" discover -s {member.relative(folder)}"

    command = f"{member.python} {arguments}"
    label = command
    if member.environment:
        label = f"{member.relative(f'{member.environment}/bin/python')} {arguments}"
    if isinstance(where, Remote):
        command = f"{_REMOTE_PYTHON} {arguments}"
    elif arguments.startswith("-m pytest") and not member.environment and not _has_pytest(member, where):
        command = arguments.removeprefix("-m ")  # it may be installed as a program
    step = _step(member, variables + command, variables + label, unless_covered=bool(member.folder))
    yield replace(step, setup=_source_path(files, members, member) + step.setup)


def _source_path(files: Files, members: Sequence[Member], member: Member) -> str:
    """Tests must import the project's code, also where an environment has an installed copy, as tox's do."""
    sharing = [each for each in members if each.kind == "python" and each.environment == member.environment]
    folders = []
    for each in [member, *sharing]:
        source = each.path("src")
        package = re.compile(rf"{re.escape(source)}/[^/]+/__init__\.py")
        if f"{source}/__init__.py" not in files.paths and any(map(package.fullmatch, files.paths)):
            folders.append(from_root(source))
    if not folders:
        return ""
    return f"export PYTHONPATH={':'.join(dict.fromkeys(folders))}${{PYTHONPATH:+:$PYTHONPATH}}\n"


def _pytest_settings(member: Member, files: Files) -> Any:
    for name in ("pytest.ini", ".pytest.ini", "pytest.toml"):
        if member.path(name) in files.paths:
            return files.text(member.path(name))
    found = [
        lookup(member.manifest, "tool", "pytest"),
        files.data(member.path("tox.ini")).get("pytest"),
        files.data(member.path("setup.cfg")).get("tool:pytest"),
    ]
    return next((each for each in found if each is not None), None)


def _has_pytest(member: Member, where: Where | None) -> bool:
    if isinstance(where, Remote):
        return run_command(where, member.shell(f"{_REMOTE_PYTHON} -m pytest --version"), 60).code == 0
    if member.environment:
        return has_package(Path(where or ".").expanduser() / member.environment, "pytest")
    return any((folder / "pytest").is_dir() for folder in path_packages(where))


def _declared(member: Member, files: Files) -> Iterator[str]:
    """The commands that a Python project's task runners call `test`."""
    tool = member.manifest.get("tool")
    tox = files.data(member.path("tox.ini")).get("testenv", {})
    if ".tox/" in (member.environment or "") and "changedir" not in tox:
        lines = tox.get("setenv", tox.get("set_env", "")).splitlines()
        pairs = filter(None, (re.fullmatch(r"(\w+) *= *([^\s{}$]+)", line) for line in lines))
        variables = "".join(f"{pair[1]}={shlex.quote(pair[2])} " for pair in pairs)
        for line in tox.get("commands", "").replace("\\\n", " ").splitlines():
            line = re.sub(r" *--basetemp\S*", "", line.replace("{envpython}", "python"))
            yield variables + re.sub(r"\{posargs:?([^{}]*)\}", r"\1", line).strip()

    hatch = (lookup(tool, "hatch", "envs", name, "scripts", "test") for name in ("test", "default"))
    for task in (lookup(tool, "pdm", "scripts", "test"), lookup(tool, "poe", "tasks", "test"), *hatch):
        settings = lookup(task, "env") or {}
        variables = "".join(f"{name}={shlex.quote(str(settings[name]))} " for name in settings)
        for line in strings(lookup(task, "cmd") or lookup(task, "shell") or task):
            yield variables + re.sub(r"\{args:?([^{}]*)\}", r"\1", line).strip()

    recipe = _make_rules(member, files).get("test", _Rule([], [])).recipe
    if len(recipe) == 1:  # with more, the first may be only a part of the suite
        yield recipe[0]


def _node(files: Files, members: Sequence[Member]) -> list[Step]:
    """A workspace's own command stops at the first member that fails, so each is run by itself."""
    members = [member for member in members if member.kind == "node"]
    steps: list[Step] = []
    for member in members:
        scripts = _scripts(member)
        found: list[Step] = []
        if script := next((name for name in _TEST_SCRIPTS if not _is_placeholder(scripts.get(name))), None):
            found = _script_steps(member, script, files)
        elif command := _runner_without_script(member, files, members):
            found = [_step(member, command)]
        if any(_scripts(each).keys() & _TEST_SCRIPTS for each in _inner(member, members)):
            found = [step for step in found if not _RUNS_MEMBERS.search(step.command)]
        if any(step.role == "tests" for step in found):
            steps += _builds(member, found, members, files)
            steps += [replace(step, unless_covered=bool(member.folder)) for step in found]
    unique = {(step.folder, step.command): step for step in steps}
    return list(unique.values())


def _scripts(member: Member) -> dict[str, str]:
    scripts = member.manifest.get("scripts")
    pairs = scripts.items() if isinstance(scripts, dict) else ()
    return {name: text for name, text in pairs if isinstance(text, str)}


def _is_placeholder(script: str | None) -> bool:
    return not script or bool(re.fullmatch(r"(?:\s*(?:echo\b[^&;]*|exit \d|true|:)\s*(?:&&|;|$))+", script))


def _runner_without_script(member: Member, files: Files, members: Sequence[Member]) -> str | None:
    tests = [
        path for path in _own(member, files, members) if holds_tests(path) and path.endswith(("js", "ts"))
    ]
    if not tests:
        return None
    for module, command in (("bun:test", "bun test"), ("node:test", "node --test")):
        if module in files.text(tests[0]):
            return command
    installed = (
        name for name in ("vitest", "jest", "mocha") if lookup(member.manifest, "devDependencies", name)
    )
    return next(installed, None)


def _script_run_by(command: str, member: Member) -> str | None:
    """The script of the member's that `command` runs, with no arguments."""
    found = _RUNS_SCRIPT.fullmatch(command)
    if not found or (found[1] == "bun" and not found[2]):  # `bun test` is bun's own runner
        return None
    if found[3] not in _scripts(member):
        return None
    return found[3]


def _script_steps(member: Member, script: str, files: Files) -> list[Step]:
    """A script of package.json, taken apart at each `&&`, so that a linter that fails stops no test."""
    label = f"{member.manager} run {shlex.quote(script)}"
    if script == "test" and member.manager != "bun":
        label = f"{member.manager} test"
    variables = {
        "CI": "true",
        "TURBO_FORCE": "true",
        "NX_SKIP_NX_CACHE": "true",
        "npm_lifecycle_event": script,
    }
    variables |= {f"npm_package_{key}": str(member.manifest.get(key, "")) for key in ("name", "version")}
    setup = f"export {' '.join(f'{name}={shlex.quote(value)}' for name, value in variables.items())}\n"
    # Yarn's Plug'n'Play has no node_modules, and only Yarn knows where a program is.
    needs_yarn = ".yarnrc.yml" in files.paths and files.data(".yarnrc.yml").get("nodeLinker") in (None, "pnp")

    steps = []
    for command, name in _commands(member, script, ()):
        role: Role = "tests"
        if not _NODE_RUNNER.search(command):
            if _NEEDS_A_REGISTRY.search(command) or _is_placeholder(command):
                continue
            if _LINTER.search(command) or (_LINTER_SCRIPT.search(name) and "build" not in name):
                role = "linter"
            elif _BUILDS.search(command) or name.startswith(("pre", "build")):
                role = "build"
        if needs_yarn:
            command = f"yarn exec {shlex.quote(command)}"
        elif _NODE_RUNNER.match(direct := _RUNS_PROGRAM.sub("", command)) or _LINTER.match(direct):
            command = direct
        step = _step(member, command, label, role=role)
        steps.append(replace(step, setup=step.setup + setup))
    return steps


def _commands(member: Member, script: str, callers: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each command that running a script comes to, with the name of the script that has it."""
    scripts = _scripts(member)
    for name in (f"pre{script}", script, f"post{script}"):
        if name not in scripts:
            continue
        text = re.sub(r" *\| *(?:tap-\w+|faucet|tnyan)\s*$", "", scripts[name])  # these only reformat TAP
        if "$npm_" in text or "${npm_" in text:
            yield f"{member.manager} run {shlex.quote(name)}", name
            continue
        for part in _parts(text):
            inner = _script_run_by(part, member)
            if inner and inner not in (script, *callers):
                yield from _commands(member, inner, (script, *callers))
            else:
                yield part, name


def _builds(member: Member, steps: Sequence[Step], members: Sequence[Member], files: Files) -> list[Step]:
    """Steps to build the packages whose built files the member's tests import. Those are not in Git."""
    needed: list[Member] = []

    def add_dependencies(user: Member, seen: tuple[Member, ...]) -> None:
        for other in members:
            name = str(other.manifest.get("name"))
            tables = ("dependencies", "devDependencies", "peerDependencies")
            if other not in (*seen, *needed) and any(lookup(user.manifest, each, name) for each in tables):
                add_dependencies(other, (*seen, other))
                needed.append(other)

    add_dependencies(member, (member,))
    if (output := _built_folder(member, files)) and all(step.role != "build" for step in steps):
        own_name = re.escape(str(member.manifest.get("name")))
        built = rf"""(?:\.\.?/)+{re.escape(output)}\b|(?:\.\./?)+["']|{own_name}["'/]"""
        imports = re.compile(rf"""\b(?:from|require|import)[ (]*["'](?:{built})""")
        tests = (path for path in files.paths if member.holds(path) and holds_tests(path))
        if any(output in step.command for step in steps) or any(
            imports.search(files.text(path)) for path in tests
        ):
            needed.append(member)
    builds = (step for each in needed if _built_folder(each, files) for step in _build_steps(each, files))
    return [replace(step, role="build") for step in builds if step.role != "linter"]


def _build_steps(member: Member, files: Files) -> list[Step]:
    """Its own script. With none, a workspace's TypeScript is often compiled from the top."""
    if script := next((name for name in _BUILD_SCRIPTS if name in _scripts(member)), None):
        return _script_steps(member, script, files)
    if _OUT_DIR.search(files.text(member.path("tsconfig.json"))):
        return [_step(member, "tsc")]
    return []


def _built_folder(member: Member, files: Files) -> str | None:
    """The folder that a package is imported from or tested in, if its build makes that."""
    if not _build_steps(member, files):
        return None
    entries = str([member.manifest.get(key) for key in ("main", "module", "exports", "bin")])
    compiled = _OUT_DIR.findall(files.text(member.path("tsconfig.json")))
    tested = [folder for folder in compiled if re.search(rf"\b{folder}/", _scripts(member).get("test", ""))]
    for folder in [*re.findall(r"'(?:\./)?([\w-]+)/", entries), *tested]:
        if not any(path.startswith(member.path(f"{folder}/")) for path in files.paths):
            return str(folder)
    return None


@dataclass(frozen=True)
class Project:
    """One state of the files, and how a check runs on it."""

    attempt: Attempt
    files: Files
    members: list[Member]
    steps: list[Step]
    is_auto: bool
    to_parse: Mapping[str, str] = field(default_factory=dict)  # changed files, each with its earlier text
    compiles_as_start: bool = False  # what Jest made of an unchanged file at the start is still right

    @classmethod
    def of(cls, context: Context, attempt: Attempt, check: str) -> Self:
        where = context.files.where
        if attempt.files.workspace and attempt.snapshot:
            files = Files.of_attempt(attempt)
        else:
            files = Files.of_folder(where)
        members = find_members(files, where, context.files.original)
        steps = plan(check, files, members, where)
        if context.policy.takes_snapshots:  # then such a linter is a verifier of its own
            steps = [step for step in steps if not step.linter]
        return cls(attempt, files, members, steps, check == AUTO)

    @property
    def command(self) -> str:
        return describe_steps(self.steps)

    @property
    def step_commands(self) -> str:
        return " ".join(step.command for step in self.steps)


class LintCommand(NamedTuple):
    """A linter that a policy's checks call for."""

    name: str
    command: str
    tool: Tool
    member: Member
    optional: bool = False  # the policy does not name it, so it is skipped if it cannot run
    takes_new_members: bool = False  # it also reads those that the work adds, and that declare its tool


def find_linters(context: Context, start: Attempt) -> list[LintCommand]:
    """The policy's checks that are linters, those that its checks run, and for `auto` those declared."""
    if not context.policy.takes_snapshots:  # then no finding can be told from an old one
        return []
    files = Files.of_attempt(start)
    members = find_members(files, context.files.where, context.files.original)
    roots = {member.kind: member for member in members if not member.folder}
    linters = []
    for name, given in context.policy.checks.items():
        command = given
        if script := re.fullmatch(r"(?:npm run|(?:pnpm|yarn|bun)(?: run)?) (\S+)", given):
            command = str(lookup(files.data("package.json"), "scripts", script[1]))
        if tool := tool_of(command):
            member = roots.get(tool.kind, Member(tool.kind, ""))
            linters.append(LintCommand(name, command, tool, member))

    checks = context.policy.checks.values()
    packages = {member.folder: member for member in members if member.kind == "node"}
    steps = [step for check in checks for step in _script_linters(check, files, members)]
    found = [(packages[step.folder], step.linter, step.command) for step in steps if step.linter]
    if AUTO in checks:
        taken = {(member.folder, tool) for member, tool, _ in found}
        taken |= {(member.folder, linter.tool) for member in members for linter in linters}
        found += [
            each for each in declared_commands(files, members) if (each[0].folder, each[1]) not in taken
        ]

    for member, tool, command in found:
        same = [linter for linter in linters if (linter.tool, linter.member) == (tool, member)]
        if all(linter.command != command for linter in same):
            name = command if same else tool.name
            if member.folder:
                name += f" in {member.folder}"
            is_first = AUTO in checks and all(linter.tool is not tool for linter in linters)
            linter = LintCommand(name, command, tool, member, optional=True, takes_new_members=is_first)
            linters.append(linter)
    return linters
