"""Shell syntax: split text into simple commands, and find the program in each. Accepts any text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

from guardrail.trajectory.acts.act import TEXT_LIMIT, Act
from guardrail.trajectory.acts.paths import LONGEST_PATH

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
