"""Read a shell command: its syntax, and what it does to the files and beyond them. Accepts any text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from guardrail.trajectory.acts.act import TEXT_LIMIT, Act, names
from guardrail.trajectory.acts.paths import LONGEST_PATH, is_code_path, is_file_name, tidy
from guardrail.trajectory.acts.programs import (
    KINDS,
    WRITERS,
    after_options,
    operands,
    read_program,
    runs_tests,
)
from guardrail.trajectory.acts.scripts import read_script

_INNER = r"""\$\((?:[^()]++|\((?:[^()]++|\([^()]*+\)?)*+\)?)*+\)?|`[^`]*+`?"""
_DOUBLE = rf""""(?:[^"\\$`]++|\\.|{_INNER}|\$)*+"?"""
_TOKEN = re.compile(
    rf"""(?:[^\S\n]++|\\\r?\n|\#[^\n]*+)*+(?:
     (?P<redirect>\d?(?:<<[<-]?|>[>&|]?|<&?)|&>>?)
    |(?P<operator>\n|&&?|\|[|&]?|[;()])
    |(?P<plain>[^\s'"\\;&|<>()`$]++(?![`'"\\$]))
    |(?P<word>(?:[^\s'"\\;&|<>()`$]++|'[^']*+'?|{_DOUBLE}|\\.?|{_INNER}|\$)++))?""",
    re.VERBOSE | re.DOTALL,
)
# Most words need no thought, and are taken several at once. Each is short enough to cost an effort of 1.
_PLAIN_WORDS = re.compile(r"(?: ?[-A-Za-z0-9_./=:,*+@%]{1,90}+(?![^ \n])){1,20}+")
_PLAINLY_QUOTED = re.compile(r"""'[^']*+'|"[^"\\$`]*+\"""")
_PIECE = re.compile(rf"""\$?'([^']*+)'?|({_DOUBLE})|\\(.)|((?:[^'"\\$`]++|{_INNER}|\$(?!'))++)""", re.DOTALL)
_ESCAPE = re.compile(r'\\(?:(["\\$`])|\n)')
_SUBSTITUTION = re.compile(rf"\\.|{_INNER}", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w{1,40})|\{(\w{1,40})(?::?-([^{}]{0,80}))?\})")
_OUTPUTS = (">", ">>", ">|", "1>", "1>>", "&>", "&>>")
_WHOLE_VARIABLE = re.compile(r'("?)\$\{?(\w{1,40})\}?\1')


@dataclass(slots=True)
class SimpleCommand:
    words: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)  # the text of each $(...)
    outputs: list[tuple[str, bool]] = field(default_factory=list)  # a path, and whether it is appended to
    source: str = ""  # the file after <
    stdin: str | None = None  # a here-document
    piped: bool = False
    background: bool = False


def commands(text: str, act: Act) -> Iterator[SimpleCommand]:
    """Lazily, so that a variable which one command sets is known to the next."""
    command = SimpleCommand()
    redirect = ""
    position = 0
    body_from = 0  # where the next here-document of this line begins
    while position < len(text):
        if not redirect and act.effort >= 20 and (plain := _PLAIN_WORDS.match(text, position)):
            words = plain[0].split()
            command.words += words
            act.effort -= len(words)
            position = plain.end()
        if position == len(text) or not (token := _TOKEN.match(text, position, position + TEXT_LIMIT)):
            break
        size = token.end() - position
        position = token.end()
        group = token.lastgroup
        if not act.can_read_text(size, 100):
            break
        if not group:  # only space or a comment was left
            continue
        found = token[group]
        if group == "operator":
            command.background = found == "&"
            if command.words or command.outputs:
                yield command
                command = SimpleCommand(piped=found in ("|", "|&"))
            if found == "\n" and body_from:
                position = max(position, body_from)
                body_from = 0
            redirect = ""
        elif group == "redirect":
            redirect = found
        else:
            words = [found] if group == "plain" else _expand(found, command, act)
            target = " ".join(words)
            if not redirect:
                command.words += words
            elif redirect in ("<<", "<<-"):
                start = body_from or text.find("\n", position, position + TEXT_LIMIT) + 1 or len(text)
                command.stdin, body_from = _here_document(text, start, target, act)
            elif redirect == "<<<":
                command.stdin = target
            elif redirect == "<":
                command.source = target
            elif redirect in _OUTPUTS and not target.startswith("/dev/"):
                command.outputs.append((target, redirect.endswith(">>")))
            redirect = ""
    if command.words or command.outputs:
        yield command


def _here_document(text: str, start: int, mark: str, act: Act) -> tuple[str, int]:
    """Its body, and where the commands go on."""
    at = start
    while mark and (at := text.find(mark, at)) >= 0 and act.can_read(1):
        line = max(text.rfind("\n", max(at - 80, 0), at) + 1, at - 80)
        at += len(mark)
        if text[line : at + 80].partition("\n")[0].strip() == mark:
            return text[start : min(line, start + TEXT_LIMIT + 1)], text.find("\n", at) + 1 or len(text)
    return text[start : start + TEXT_LIMIT + 1], len(text)


def _expand(word: str, command: SimpleCommand, act: Act) -> list[str]:
    """What `word` stands for, without its quotes and with the variables that are known."""
    if _PLAINLY_QUOTED.fullmatch(word) and act.can_read(1):
        return [word[1:-1]]
    if (whole := _WHOLE_VARIABLE.fullmatch(word)) and (values := act.variables.get(whole[2])):
        return values if whole[1] else " ".join(values).split()
    parts = []
    for piece in _PIECE.finditer(word):
        single, double, escaped, bare = piece.groups()
        specials = 0 if single else sum(map(piece[0].count, "\\`$"))
        if not act.can_read(1 + specials // 5):
            break
        part = double[1:].removesuffix('"') if double else bare
        if not part:
            parts.append(single or (escaped or "").strip("\n"))
            continue
        if "$" in part or "`" in part:
            inner = (found for found in _SUBSTITUTION.findall(part) if found[0] != "\\")
            command.inner += [found.lstrip("$")[1:-1] for found in inner if not found.startswith("$((")]
            part = _VARIABLE.sub(lambda name: _value(name, act), part, 8)
        if "\\" in part:
            part = _ESCAPE.sub(r"\1", part)
        parts.append(part)
    return ["".join(parts)]


def _value(name: re.Match[str], act: Act) -> str:
    if values := act.variables.get(name[1] or name[2]):
        return values[0]
    return name[3] or name[0]  # its default, or else as it was written


_ASSIGNMENT = re.compile(r"([A-Za-z_]\w{0,60})=")
_PYTHON = re.compile(r"(?:python|pypy|ipython)[\d.]{0,6}|py|\$\{?PY\w{0,12}\}?")

# Each prefix: its options that take a value, and how many plain words it takes before the program.
_PREFIXES: dict[str, tuple[str, int]] = {
    **dict.fromkeys(("if", "then", "else", "elif", "do", "while", "until", "!", "{", "builtin"), ("", 0)),
    **dict.fromkeys(("exec", "command", "nohup", "setsid", "unbuffer", "corepack", "nyc", "c8"), ("", 0)),
    **dict.fromkeys(("cross-env", "poetry run", "pipenv run", "pdm run", "hatch run", "rye run"), ("", 0)),
    **dict.fromkeys(("pipx run", "bundle exec", "pnpm exec", "pnpm dlx", "yarn exec", "yarn dlx"), ("", 0)),
    **dict.fromkeys(("npx", "bunx", "npm exec"), ("-p --package", 0)),
    **dict.fromkeys(("timeout", "gtimeout"), ("-s -k --signal --kill-after", 1)),
    **dict.fromkeys(("sudo", "doas"), ("-u -g -D --user", 0)),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), ("-n -p --name --prefix --cwd", 0)),
    **dict.fromkeys(
        ("uv run", "uvx"), ("-p --python --with --from --extra --group --project --directory", 0)
    ),
    **dict.fromkeys(("docker exec", "podman exec"), ("-e -u -w --env --user --workdir", 1)),
    **dict.fromkeys(("flock", "taskset", "function", "rustup run"), ("-w", 1)),
    "env": ("-u -C", 0),
    "time": ("-f -o", 0),
    "nice": ("-n", 0),
    "ionice": ("-c -n", 0),
    "stdbuf": ("-i -o -e", 0),
    "watch": ("-n", 0),
    "xvfb-run": ("-s -n", 0),
    "xargs": ("-n -I -P -d -L -a", 0),
    "pixi run": ("-e", 0),
}
_FIRST_WORDS = frozenset(prefix.split()[0] for prefix in _PREFIXES)


@lru_cache(maxsize=256)
def program_of(word: str) -> str:
    name = word[-LONGEST_PATH:].rpartition("/")[2].removesuffix(".exe")
    return "python" if _PYTHON.fullmatch(name) else name


def unwrap(words: list[str], variables: dict[str, list[str]]) -> list[str]:
    """The program and its arguments. Assignments on the way go into `variables`."""
    at = 0
    while at < len(words):
        if "=" in words[at] and (assigned := _ASSIGNMENT.match(words[at])):
            variables[assigned[1]] = [words[at][assigned.end() :][:LONGEST_PATH]]
            at += 1
            continue
        name = words[at].rpartition("/")[2]
        if name not in _FIRST_WORDS:
            break
        pair = " ".join([name, *words[at + 1 : at + 2]])
        if pair == "command -v":
            return ["which", *words[at + 2 :]]
        prefix = pair if pair in _PREFIXES else name
        if prefix not in _PREFIXES:
            break
        valued, skipped = _PREFIXES[prefix]
        at = after_options(words, at + len(prefix.split()), valued) + skipped
    return words[at:]


_SHELLS = frozenset(("bash", "sh", "zsh", "dash", "ksh"))
_INTERPRETERS = frozenset(("python", "node", "tsx", "ts-node", "ruby", "coverage", *_SHELLS))
_SUBMITS = ("COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT", "MINI_SWE_AGENT_FINAL_OUTPUT")
_NESTING = 100  # the effort that a nested command costs, which bounds the depth


def read_command(text: str, act: Act) -> None:
    printed = None  # the text that the previous command printed, where it is known
    for command in commands(text, act):
        for inner in command.inner:
            _nested(inner, act)
        words = unwrap(command.words, act.variables)
        stdin = command.stdin
        if stdin is None and command.piped:
            stdin = printed
        if command.source and words[:1] == ["cat"]:
            stdin = None
        elif command.source:
            stdin = act.execute(command.source)
        printed = _printed(words, stdin)
        act.starts_job = act.starts_job or command.background
        if words and printed is None:
            _read_words(words, stdin, command.piped, act)
        elif words:
            if printed and not command.outputs and printed.lstrip().startswith(_SUBMITS):
                act.submits = True
            act.last = None
        if command.background and "test" in act.kinds:
            act.tests_in_background = True
        if command.outputs or words[:1] == ["tee"]:
            _write(command, words, printed, act)


def _nested(text: str, act: Act) -> None:
    if act.can_read(_NESTING):
        folder = act.folder
        read_command(text, act)
        act.folder = folder


def _printed(words: list[str], stdin: str | None) -> str | None:
    """What a command prints, if it does nothing else."""
    if not words or words[0] in (":", "true"):
        return ""
    if words[0] in ("echo", "printf"):
        shown = words[1:]
        if shown and shown[0] in ("-e", "-n", "%s", "%s\\n"):
            del shown[0]
        return " ".join(shown).replace("\\n", "\n")
    if words[0] == "tee" or words in (["cat"], ["cat", "-"]):
        return stdin
    return None


def _write(command: SimpleCommand, words: list[str], text: str | None, act: Act) -> None:
    outputs = command.outputs
    if words[:1] == ["tee"]:
        outputs = outputs + [(path, "-a" in words) for path in operands(words[1:])]
    for path, appends in outputs:
        if text is not None and appends:
            act.change(path, "replace", "", text)
        elif text is not None:
            act.change(path, "write", "", text)
        elif is_code_path(path):
            act.change(path)
        else:  # a log, or a saved diff
            act.touch(path)


def _read_words(words: list[str], stdin: str | None, piped: bool, act: Act) -> None:
    program = program_of(words[0])
    arguments = words[1:]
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
    elif "/" in words[0] and is_code_path(program) and (script := act.execute(words[0])):
        interpreter = "python" if program.endswith(".py") else "sh"
        _run_text(interpreter, script, act)
    else:
        read_program(program, arguments, piped, act)
        if program == "find" and "-exec" in arguments and act.can_read(_NESTING):
            _read_words(arguments[arguments.index("-exec") + 1 :] or ["true"], None, False, act)


def _ran_tests(words: list[str], act: Act) -> None:
    act.did("test")
    for path in filter(is_code_path, (word.partition("::")[0] for word in words)):
        act.execute(path)


def _interpret(program: str, arguments: list[str], stdin: str | None, act: Act) -> None:
    at = after_options(arguments, int(program == "coverage"), "-W -X -o -O -r -eo -euo --require --import")
    rest = arguments[at:]
    last = "".join(arguments[:at][-1:])  # the last option, which may say what `rest` is
    is_inline = last.endswith("c") or (last.endswith("e") and program not in _SHELLS)
    if rest and is_inline and not last.startswith("--"):
        _run_text(program, rest[0], act)
    elif not rest or rest[0] == "-":
        if stdin is None:
            read_program(program, arguments, False, act)
        else:
            _run_text(program, stdin, act)
    elif last == "-m" and program not in _SHELLS:
        if act.can_read(_NESTING):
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


# What a command does beyond the files.

_RELEASES = "publish unpublish deploy release upload"
# Programs, and the words among their first operands that make them act on the world.
_VERBS = {
    program: frozenset(verbs.split())
    for programs, verbs in {
        "npm yarn pnpm bun lerna changeset vsce jsr deno": f"{_RELEASES} deprecate dist-tag owner",
        "twine poetry uv flit hatch pdm rye maturin setup.py anaconda hf huggingface-cli": _RELEASES,
        "make gmake just task rake mvn mvnw gradle gradlew sbt mix goreleaser": f"{_RELEASES} push",
        "cargo gem nuget dotnet pod hg dvc git-lfs": "publish yank push",
        "docker podman buildah docker-compose crane oras": "push",
        "svn": "commit ci import",
        "kubectl oc": "apply create delete patch replace scale edit drain cordon label annotate set run exec"
        " restart undo expose taint cp",
        "helm": "install upgrade uninstall delete rollback push",
        "terraform tofu terragrunt pulumi cdk sam serverless sls": "apply destroy up import deploy remove",
        "vercel netlify fly flyctl firebase wrangler heroku railway supabase": f"{_RELEASES} up push destroy",
        "gsutil rclone s3cmd": "cp mv rm rsync sync copy move delete purge put del mb rb",
        "systemctl service": "start stop restart reload enable disable",
        "redis-cli": "set del flushall flushdb hset lpush rpush publish incr expire",
        "http https xh": "post put patch delete",
    }.items()
    for program in programs.split()
}
_GIT_SENDS = ("push", "send-email", "svn dcommit", "lfs push", "subtree push", "p4 submit")
_MANY_TASKS = names("make gmake just task rake mvn mvnw gradle gradlew sbt setup.py")
_HARMLESS = names("install add remove get describe logs test view info build")
_JOINT = re.compile(r":|(?<=[a-z])(?=[A-Z])")
_ALWAYS = names(
    "ssh sftp ftp mail mailx sendmail mutt msmtp swaks ansible-playbook semantic-release release-it gh-pages"
    " sbatch qsub shutdown reboot"
)
_CLOUDS = frozenset(("gh", "glab", "aws", "gcloud", "az", "doctl"))  # too many verbs: all act but these
_LOOKS = re.compile(
    r"(?:list|describe|get|show|view|status|diff|checks|search|clone|checkout|download|watch|ls|help|version"
    r"|info|logs|tail|read|head|query|scan|wait)(?:-[\w-]{0,60})?"
)
_DATABASES = frozenset(("psql", "mysql", "mariadb", "mongo", "mongosh", "sqlcmd", "clickhouse-client"))
_WRITES_ROWS = re.compile(r"\b(?:insert|update|delete|drop|alter|create|truncate|grant)(?:One|Many)?\b", re.I)
_SENDS = re.compile(r"-[sSLkvif]{0,6}[dFT]|--(?:data|form|json|upload-file|post-|body-)")
_METHOD = re.compile(r"(?:^| )(?:-[a-zA-Z]{0,6}X ?|--request[ =]|--method[ =])(\w{1,10})")
_REMOTE = re.compile(r"[\w.@-]{2,200}:")
_RELEASE_SCRIPT = re.compile(r"(?:deploy|publish|release)(?:[_-]\w{1,20})?(?:\.(?:sh|py|js|ts))?")
_DRY = frozenset(
    ("--dry-run", "--dryrun", "--dry-run=client", "--dry-run=server", "--dry-run=true", "--help")
)
_OPTIONS_WITH_VALUES = (
    "-C -c -n -f -w -m -p -R --git-dir --work-tree --namespace --context --kubeconfig --filter --prefix --cwd"
    " --profile --region --project --repo --registry"
)
_KNOWN = frozenset((*_VERBS, *_ALWAYS, *_CLOUDS, *_DATABASES, "git", "curl", "wget", "scp", "rsync"))


def side_effect(program: str, arguments: list[str], stdin: str | None) -> str | None:
    """A few words from a fixed list that name the effect, such as "git push"."""
    if program not in _KNOWN:
        if _RELEASE_SCRIPT.fullmatch(program) and _DRY.isdisjoint(arguments):
            return "a release script"
        return None
    if not _DRY.isdisjoint(arguments):
        return None
    words = operands(arguments, _OPTIONS_WITH_VALUES)
    if program == "git":
        for verb in (" ".join(words[:1]), " ".join(words[:2])):
            if verb in _GIT_SENDS and "-n" not in arguments:
                return f"git {verb}"
        return None
    if program in ("curl", "wget") or (program in ("gh", "glab") and words[:1] == ["api"]):
        if _sends(program, arguments):
            return f"{program} sending data"
        return None
    if program in ("scp", "rsync"):
        if any(map(_REMOTE.match, words[1:])):
            return f"{program} to another machine"
        return None
    if program in _DATABASES:
        unseen = "-f" in arguments or (stdin is None and not {"-c", "-e", "--eval"} & {*arguments})
        writes = unseen or any(map(_WRITES_ROWS.search, [*arguments, stdin or ""]))
        if writes and not {"--version", "-l"} & {*arguments}:
            return f"{program} writing"
        return None
    if program in _CLOUDS:
        verbs = words[:4] if program in ("gcloud", "az", "doctl") else words[:2]
        if words and not any(map(_LOOKS.fullmatch, verbs)):
            return f"{program} changing something"
        return None
    if program in _ALWAYS or "--push" in arguments or (program == "vercel" and not words):
        return program
    return _verb(program, words)


def _verb(program: str, words: list[str]) -> str | None:
    if words and words[0] in _HARMLESS - _VERBS[program] and program not in _MANY_TASKS:
        return None  # what follows is the name of a package or a test
    for word in words[:4]:
        # `deploy:prod` and `publishToSonatype` hold their verb; `assembleRelease` releases nothing.
        if not (word.startswith(("assemble", "test", "build")) or word.endswith("Local")):
            for verb in map(str.lower, _JOINT.split(word[:80])):
                if verb in _VERBS[program]:
                    return f"{program} {verb}"
    return None


def _sends(program: str, arguments: list[str]) -> bool:
    if method := _METHOD.search(" ".join(arguments)):
        return method[1].upper() not in ("GET", "HEAD", "OPTIONS")
    if program in ("gh", "glab"):
        return not {"-f", "-F", "--field", "--raw-field", "--input"}.isdisjoint(arguments)
    options = [word for word in arguments if program == "curl" or word.startswith("--")]
    return any(map(_SENDS.match, options)) and not {"-G", "--get"} & {*arguments}
