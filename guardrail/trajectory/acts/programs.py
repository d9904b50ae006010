"""What well-known programs do: which read, search, set up, run tests or change files."""

import posixpath
import re
from collections.abc import Callable
from functools import partial
from itertools import pairwise

from guardrail.trajectory.acts.act import Act, names, read_patch
from guardrail.trajectory.acts.paths import is_code_path, is_test_path
from guardrail.trajectory.step import How, Kind

_NAMES: dict[Kind, str] = {
    "read": "cat head tail nl less more bat wc awk gawk cut sort uniq tr diff cmp od xxd hexdump strings jq"
    " yq stat file tac column md5sum sha256sum",
    "search": "grep egrep fgrep rg ag ack find fd ls tree locate which whereis type du",
    "setup": "pip pip3 pipx conda mamba micromamba apt apt-get apk yum dnf brew dpkg virtualenv venv"
    " ensurepip pyenv nvm rustup mkdir rmdir chmod chown ln tar unzip wget cmake configure",
    "other": "cd pushd popd echo printf true false : pwd export set unset source . exit return test [ [[ for"
    " done fi } case esac read local declare tee date sleep wait ps pgrep jobs kill pkill whoami uname"
    " printenv clear basename dirname realpath readlink mktemp seq trap shift break continue alias"
    " deactivate yes C-c",
}
KINDS = {name: kind for kind, listed in _NAMES.items() for name in listed.split()}

_MANAGERS = names("npm yarn pnpm bun uv poetry pipenv pdm cargo go gem bundle composer setup.py make")
_INSTALLS = names(
    "install i ci add remove uninstall sync update get mod fetch pip venv init develop build_ext"
)
_FORMATTERS = frozenset(("black", "isort", "rustfmt"))
_REWRITE = frozenset(("--fix", "--write", "--in-place"))
_SEARCH_VALUED = "-A -B -C -m -e -f -g -t --glob --type --include --exclude --exclude-dir --max-count"
_POLLS = re.compile(
    r"(?:sleep|wait|ps|pgrep|jobs|squeue|qstat|docker (?:ps|logs|wait)|kubectl (?:get|logs|wait"
    r"|rollout status)|gh (?:run (?:view|watch|list)|pr checks))(?: |$)|tail .*\.(?:log|out)$"
)


def read_program(program: str, arguments: list[str], piped: bool, act: Act) -> None:
    kind = KINDS.get(program, "run")
    act.waits = act.waits or bool(_POLLS.match(" ".join([program, *arguments[:5]])[:400]))
    if kind == "read":
        with_values = "-n -c" if program in ("head", "tail") else "-F -v -d -f -w -s"
        words = operands(arguments, with_values)
        if program.endswith(("awk", "jq", "yq")):  # the first word is their script
            del words[:1]
        paths = [word for word in words if word != "-"]
        if program != "tr" and (paths or not piped):
            act.did("read", *paths)
        act.last = "search" if program in ("diff", "cmp") else None
    elif kind == "search":
        paths = []
        if program.endswith("grep") or program in ("rg", "ag", "ack"):
            paths = operands(arguments, _SEARCH_VALUED)
        if "-e" not in arguments:  # the first word is the pattern
            del paths[:1]
        if paths or not piped or "read" in act.kinds:
            act.did("search", *(path for path in paths if "." in path.rpartition("/")[2]))
        act.last = "search"
    elif kind != "run":
        act.did(kind)
    else:
        _read_unlisted(program, arguments, act)


def _read_unlisted(program: str, arguments: list[str], act: Act) -> None:
    words = operands(arguments)
    paths = list(filter(is_code_path, words))
    formats = (
        program in _FORMATTERS
        or words[:1] in (["format"], ["fmt"])
        or (program in ("gofmt", "goimports", "prettier") and "-w" in arguments)
    )
    installs = not _INSTALLS.isdisjoint(words[:1]) or (program == "yarn" and not words)
    if (installs and program in _MANAGERS) or arguments in (["--version"], ["-version"], ["-V"]):
        act.did("setup")
    elif (formats or not _REWRITE.isdisjoint(arguments)) and not {"--check", "--diff"} & {*arguments}:
        for path in paths or [""]:
            act.change(path)
    else:
        act.did("run", *paths)


_RUNNERS = re.compile(
    r"pytest(?:-[\d.]{1,5})?|py\.test|unittest|nose2?|nosetests|tox|nox|doctest|behave|trial|twisted\.trial"
    r"|stestr|jest|vitest|_?mocha|ava|jasmine|karma|tape?|uvu|gotestsum|ginkgo|ctest|rspec|phpunit|bats"
)
_TAKE_A_TASK = names(
    "npm yarn pnpm bun deno go cargo make gmake just task rake mvn mvnw gradle gradlew ant sbt bazel dotnet"
    " mix swift hatch playwright ng nx turbo lerna react-scripts django django-admin django-admin.py"
    " manage.py setup.py meson ninja"
)
_TEST_TASK = re.compile(
    r"(?:[\w:-]{0,60}:)?(?:(?:\w{1,20}-)?tests?(?:[:_-][\w:-]{0,40})?|[a-z]{1,30}Test|nextest)"
)
_OTHER_TASKS = {  # those that run the tests under another name
    **dict.fromkeys(("mvn", "mvnw"), ("verify", "package", "install")),
    **dict.fromkeys(("gradle", "gradlew"), ("check", "build")),
    **dict.fromkeys(("make", "gmake"), ("check",)),
    **dict.fromkeys(("npm", "cargo"), ("t",)),
    "cypress": ("run",),
}
_NOT_TASKS = frozenset(("install", "i", "add", "remove", "get", "new", "init", "build", "vet", "fmt", "view"))
_VALUED = "-C -f -p -pl -x -w --filter --prefix --cwd --workspace --exclude-task --manifest-path --bin"
_NO_RUN = re.compile(
    r"--(?:help|version|collect-only|co|fixtures|no-run|listTests)|-h|-D(?:skipTests"
    r"|maven\.test\.skip)(?:=true)?"
)
_JAVA_RUNNER = re.compile(r"(?:JUnitCore|TestNG|ConsoleLauncher)\Z|junit-platform-console")
_SCRIPT = re.compile(r"(?:run[_-]?(?:all[_-])?)?(?:doc)?tests?(?:\.\w{1,4})?")


def runs_tests(program: str, arguments: list[str]) -> bool:
    """`program` is a command's name, a Python module or a script's path."""
    if any(map(_NO_RUN.fullmatch, arguments)) or program in ("test", "/bin/test", "/usr/bin/test"):
        return False
    name = program.rpartition("/")[2]
    if _RUNNERS.fullmatch(name):
        return True
    if name in _TAKE_A_TASK or name in _OTHER_TASKS:
        tasks = operands(arguments, _VALUED)
        if any(task in _OTHER_TASKS.get(name, ()) for task in tasks[:3]):
            return not ("-x" in arguments and "test" in arguments)
        if name in ("go", "cargo", "dotnet") or (tasks and tasks[0] in _NOT_TASKS and "make" not in name):
            tasks = [task for task in tasks if not task.startswith("+")][:1]
        return any(_TEST_TASK.fullmatch(task) or _RUNNERS.fullmatch(task) for task in tasks[:4])
    if name in ("node", "tsx"):
        return "--test" in arguments
    if name == "java":
        return any(map(_JAVA_RUNNER.search, arguments))
    return bool(_SCRIPT.fullmatch(name)) or ("." in name and is_test_path(name))


Reader = Callable[[list[str], str | None, Act], None]  # arguments, standard input

_IN_PLACE = re.compile(r"-[nErzpl0]{0,4}i|--in-place")
_SUBSTITUTE = re.compile(
    r"[\d,$]{0,20}s([/|#@,:!~])((?:\\.|(?!\1).)++)\1((?:\\.|(?!\1).)*+)\1[gI]{0,2}", re.S
)
_DELETE = re.compile(r"/((?:\\.|[^/])++)/(?:,\S{1,40})?d")
_BUILD_OUTPUT = re.compile(
    r"__pycache__|node_modules|_cache\b|\.(?:pyc|egg-info|log|class|o)$|(?:^|/)_?(?:build|dist|target)/?$"
)
_GIT_READS = names("diff log show status blame branch rev-parse describe reflog cat-file shortlog remote tag")
_GIT_SETS_UP = names("clone init fetch pull config switch submodule worktree stash clean checkout commit")
_GIT_EDITS = frozenset(("revert", "cherry-pick", "merge", "rebase", "am"))


def _sed(arguments: list[str], stdin: str | None, act: Act) -> None:
    scripts = [b for a, b in pairwise(arguments) if a in ("-e", "-pe", "-f")]
    paths = [word for word in operands(arguments, "-e -pe -f") if word]
    script = "\n".join(scripts)
    if paths and not scripts:
        script = paths.pop(0)
    if not any(map(_IN_PLACE.match, arguments)):
        act.last = None
        if paths:
            act.did("read", *paths)
        return
    short = script if len(script) <= 2000 else ""
    for path in paths or [""]:
        if found := _SUBSTITUTE.fullmatch(short):
            act.change(path, "replace", _literal(found[2]), _literal(found[3]))
        elif found := _DELETE.fullmatch(short):
            act.change(path, "unknown", _literal(found[1]))
        else:
            act.change(path, "unknown", "", short.replace("\\", "\n"))


def _literal(pattern: str) -> str:
    return pattern.removeprefix("^").removesuffix("$").replace("\\n", "\n").replace("\\", "")


def _perl(arguments: list[str], stdin: str | None, act: Act) -> None:
    if any(map(_IN_PLACE.match, arguments)):
        _sed(arguments, stdin, act)
    else:
        act.did("run")


def _remove(arguments: list[str], stdin: str | None, act: Act) -> None:
    act.did("setup")
    for path in operands(arguments):
        if not _BUILD_OUTPUT.search(path[-80:]) and ("." in path.rpartition("/")[2] or is_test_path(path)):
            act.change(path, "delete")


def _copy(arguments: list[str], stdin: str | None, act: Act, move: bool = False) -> None:
    *sources, target = operands(arguments) or [""]
    into_folder = len(sources) > 1 or target.endswith(("/", ".")) or target == "/tmp"
    for source in sources:
        path = posixpath.join(target, posixpath.basename(source)) if into_folder else target
        act.touch(source)
        if path.endswith((".bak", ".backup", ".orig")) and not move:
            act.did("setup", path)
        else:
            act.change(path)
        still_a_test = is_code_path(path) and is_test_path(path.rpartition("/")[2])
        if move and not still_a_test:
            act.change(source, "delete")


def _patch(arguments: list[str], stdin: str | None, act: Act) -> None:
    if not {"--check", "--dry-run", "--stat"}.isdisjoint(arguments):
        act.did("run")
        return
    patch = stdin or ""
    if not patch:  # it is in a file that this call wrote, or is itself an argument
        for word in operands(arguments):
            if "\n" in word:
                patch += word
            else:
                patch += act.execute(word) or ""
    read_patch(patch, act, reverse="-R" in arguments or "--reverse" in arguments)


def _git(arguments: list[str], stdin: str | None, act: Act) -> None:
    verb, *rest = arguments[after_options(arguments, 0, "-C -c --git-dir --work-tree") :] or [""]
    paths = [word for word in operands(rest) if "." in word.rpartition("/")[2][:-1] and ".." not in word]
    if verb in _GIT_READS:
        act.did("read", *(path.rpartition(":")[2] for path in paths))
    elif verb in ("grep", "ls-files", "ls-tree"):
        act.did("search")
    elif verb == "apply":
        _patch(rest, stdin, act)
    elif verb in ("rm", "mv"):
        WRITERS[verb](rest, stdin, act)
    elif verb in ("checkout", "restore") and "--staged" not in rest and "-b" not in rest:
        named = [path for path in paths if not path.rpartition(".")[2].isdigit()]  # v1.2 is a tag
        from_head = len(operands(rest)) - rest.count("HEAD") == len(named)  # no other commit is named
        how: How = "restore" if from_head else "unknown"
        if verb == "restore" or "." in rest or "--" in rest:
            act.did("edit")
        else:
            act.did("setup")
        for path in named:
            act.change(path, how)
    elif verb in _GIT_EDITS or (verb == "reset" and "--hard" in rest):
        act.did("edit")
    elif verb in _GIT_SETS_UP:
        act.did("setup")
    else:
        act.did("other")


def _touch(arguments: list[str], stdin: str | None, act: Act) -> None:
    for path in operands(arguments):
        act.change(path, "replace")


def _truncate(arguments: list[str], stdin: str | None, act: Act) -> None:
    how: How = "write" if "0" in arguments or "-s0" in arguments else "unknown"
    for path in operands(arguments, "-s"):
        act.change(path, how)


def _editor(arguments: list[str], stdin: str | None, act: Act) -> None:
    act.change((operands(arguments) or [""])[-1])


WRITERS: dict[str, Reader] = {
    **dict.fromkeys(("sed", "gsed"), _sed),
    **dict.fromkeys(("rm", "unlink"), _remove),
    **dict.fromkeys(("patch", "apply_patch", "applypatch"), _patch),
    **dict.fromkeys(("ed", "ex", "vi", "vim", "nano"), _editor),
    "perl": _perl,
    "cp": _copy,
    "mv": partial(_copy, move=True),
    "git": _git,
    "touch": _touch,
    "truncate": _truncate,
}


def after_options(words: list[str], at: int, valued: str) -> int:
    """The place of the first word from `at` that is no option, nor the value of one in `valued`."""
    while at < len(words) and words[at].startswith("-") and words[at] != "-":
        if words[at] in valued.split():
            at += 1
        at += 1
    return at


def operands(words: list[str], valued: str = "") -> list[str]:
    """The words that are no option, nor the value of one in `valued`."""
    found = []
    at = -1
    while (at := after_options(words, at + 1, valued)) < len(words):
        found.append(words[at])
    return found
