"""What an inline script does, from the functions that it calls. Scripts are neither run nor parsed.

`read_script` is made for Python, and JavaScript mostly fits. `Snippet` is for Codex's `exec` tool, which
makes all its tool calls from JavaScript.
"""

import re
import shlex
from collections import deque
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

from guardrail.trajectory.acts.act import Act, names, unescape

_STRING = re.compile(
    r"""'''(?:[^'\\]++|\\.|'(?!''))*+(?:''')?|\"\"\"(?:[^"\\]++|\\.|"(?!""))*+(?:\"\"\")?"""
    r"""|'(?:[^'\\\n]++|\\.)*+'?|"(?:[^"\\\n]++|\\.)*+"?|\#[^\n]*+|§""",
    re.DOTALL,
)
_ESCAPE = re.compile(r"""\\([n\\'"])""")
_CALL = re.compile(r"\b(\w++)\(")
_ARGUMENTS = re.compile(r"\s{0,40}+(?:\[([^\]]{0,300})|[^()]{0,300})")
_ASSIGNED = re.compile(
    r"[\n;][ \t]{0,40}+(\w++) ?= ?(?:(?:pathlib\.)?Path\(|\()?\s{0,20}+([rb]?§\d++|\w++)\)?+[ \t]*+(?=[\n;])"
)
_OWNER = re.compile(r"(?:Path\(([\w§]{1,60})\)|\b(\w{1,60}+))\.$")
_IMPORT = re.compile(r"from (\w++)[\w.]{0,200}+ import|import (\w++)")


class Invocation(NamedTuple):
    name: str
    owner: str  # the name before the dot, or the dot itself after anything else
    subject: str  # that name's text, as in Path("a.py").read_text()
    values: list[str]  # the text of each argument; empty where it is computed
    listed: bool  # the values are the items of a first argument that is a list


class Source:
    """The calls in a script, which need not parse. Strings become §n, so no text is taken for code."""

    def __init__(self, code: str):
        self._strings: list[str] = []
        self.code = f"\n{_STRING.sub(self._put_aside, code)}\n"
        self._names: dict[str, str] = {}

    def modules(self) -> set[str]:
        return {first or second for first, second in _IMPORT.findall(self.code)}

    def calls(self, wanted: Container[str]) -> Iterator[Invocation]:
        calls = [call for call in _CALL.finditer(self.code) if call[1] in wanted]
        if not calls:
            return
        assignments = deque(_ASSIGNED.finditer(self.code))
        self._names = {found[1]: found[2] for found in assignments}  # for a function defined ahead of them
        for call in calls:
            while assignments and assignments[0].start() < call.start():
                name, value = assignments.popleft().groups()
                self._names[name] = value
            owner = ""
            if self.code[call.start() - 1] == ".":
                before = _OWNER.search(self.code[max(call.start() - 70, 0) : call.start()])
                owner = (before[1] or before[2]) if before else "."
            if given := _ARGUMENTS.match(self.code, call.end()):
                values = [self._value(part) for part in (given[1] or given[0]).split(",")[:12]]
                yield Invocation(call[1], owner, self._value(owner), values, bool(given[1]))

    def _put_aside(self, found: re.Match[str]) -> str:
        self._strings.append(found[0])
        if found[0][0] in "#§":
            return ""
        return f"§{len(self._strings) - 1}"

    def _value(self, expression: str) -> str:
        word = expression.rpartition("=")[2].strip()
        word = self._names.get(word, word)
        prefix, _, index = self._names.get(word, word).partition("§")
        if len(prefix) > 1 or not index.isdecimal() or len(index) > 6 or int(index) >= len(self._strings):
            return ""
        text = self._strings[int(index)]
        text = text[3:-3] if text.startswith(("'''", '"""')) else text[1:-1]
        if prefix == "r":
            return text
        return _ESCAPE.sub(lambda found: found[1].replace("n", "\n"), text)


_MODE = re.compile(r"[wax][bt+]{0,2}|r[bt]?\+")
_SHELL_ESCAPE = re.compile(r"^(?:!|%(?=pip|conda))(.++)", re.MULTILINE)  # in a notebook's cell

_PLAIN_MODULES = names("sys os re io pathlib itertools textwrap linecache")
_SHELL = names("exec_bash_cmd system run call check_call check_output Popen popen getoutput execSync")
_READS = names(
    "print_code_context print_definition open_file goto_line scroll_down scroll_up readFileSync"
    " load_workbook read_excel read_csv"
)
_SEARCHES = names("search_dir search_file find_file print_definition_file")
_WRITES = names("save_code_to_file create_file writeFileSync")
_REPLACES = names("code_replace edit_file_by_replace")
_ALTERS = names("edit_file insert_content_at_line append_file save to_excel to_csv appendFileSync")
_SENDS = names("post put patch delete")
_OTHERS = names(
    "open read_text write_text write_bytes replace remove main test run_tests submit sleep sendmail"
)
_WANTED = _SHELL | _READS | _SEARCHES | _WRITES | _REPLACES | _ALTERS | _SENDS | _OTHERS


def read_script(code: str, act: Act, shell: Callable[[str, Act], None]) -> None:
    """Add what the script `code` does to `act`. `shell` does the same for a command that it runs."""
    if not act.can_read_text(len(code), 50):
        act.did("run")
        return
    source = Source(code)
    understood = False  # whether some part of it says what it is for
    if "\n!" in source.code or "\n%" in source.code:
        for command in _SHELL_ESCAPE.findall(code):
            shell(command, act)
            understood = True
    written: list[str] = []
    opened: list[str] = []
    swaps: list[list[str]] = []
    for call in source.calls(_WANTED):
        if not act.can_read(5 + sum(map(len, [call.subject, *call.values])) // 100):
            break
        if call.name == "open":
            path, *modes = [call.subject, *call.values] if call.subject else call.values
            if any(map(_MODE.fullmatch, modes)):
                written.append(path)
            else:
                opened.append(path)
        elif call.name == "read_text":
            opened.append(call.subject)
        elif call.name in ("write_text", "write_bytes"):
            written.append(call.subject)
        elif call.name == "replace":
            swaps.append(call.values[:2])
        elif call.name in _SHELL and call.owner in ("", "os", "subprocess", "sp", "."):
            program, *rest = call.values  # a computed program is most often sys.executable
            if call.listed:
                shell(shlex.join([program or "python", *rest]), act)
            else:
                shell(program or "unknown", act)
            understood = True
        else:
            understood = _read_call(call, act) or understood
    modules = source.modules()
    is_exact = len(swaps) == len(written) == 1 and len(swaps[0]) == 2 and all(swaps[0])
    for path in written:
        # A script that imports the project and fills a temporary folder is only making inputs for a trial.
        if modules <= _PLAIN_MODULES or (path and (path in opened or "tempfile" not in modules)):
            if is_exact:
                act.change(path, "replace", *swaps[0])
            else:
                act.change(path)
            understood = True
    if not modules <= _PLAIN_MODULES | {"subprocess"} or not (understood or opened):
        act.did("run", *opened)
    elif opened:
        act.did("read", *opened)


def _read_call(call: Invocation, act: Act) -> bool:
    """Whether the call is one that says what the script is for."""
    name = call.name
    owner = call.owner
    first, second, third, *_ = [*call.values, "", ""]
    if name in _READS:
        act.did("read", first)
    elif name in _SEARCHES:
        act.did("search")
    elif name in _WRITES and second:
        act.change(first, "write", "", second)
    elif name in _REPLACES and second:
        act.change(first, "replace", second, third)
    elif name in _REPLACES:
        act.change(first, "unknown", "", third)
    elif name in _WRITES or name in _ALTERS:
        if name == "save" and not (first or owner.lower().startswith(("wb", "workbook"))):
            return False  # of a model or the like, and no file
        act.change(first)
    elif (owner, name) == ("os", "remove") and first:
        act.change(first, "delete")
    elif f"{owner}.{name}" in ("pytest.main", "unittest.main", "sympy.test") or name == "run_tests":
        act.did("test")
    elif name == "submit" and not owner:
        act.submits = True
    else:
        if name == "sendmail" or (name in _SENDS and owner in ("requests", "httpx", "axios")):
            act.side_effect = act.side_effect or "a script sending data"
        act.waits = act.waits or name == "sleep"
        return False
    return True


_JS_STRING = re.compile(
    r"""`(?:[^`\\]++|\\.)*+`?|"(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?|//[^\n]*+|§""", re.DOTALL
)
_VALUE = r"(?:String\.raw)?(§\d++|[\w$]++)\s{0,40}+"
_TOOL_CALL = re.compile(
    rf"\btools(?:\.(\w++)|\[(§\d++)\])\s{{0,9}}+\(\s{{0,40}}+(?:(\{{[^{{}}]{{0,500}}+)|{_VALUE}\))?"
)
_PROPERTY = re.compile(rf"(?<![\w$§])(§\d++|\w++)\s{{0,40}}+(?::\s{{0,40}}+{_VALUE})?(?=[,}}]|$)")
_JS_ASSIGNMENT = re.compile(rf"(?<![\w$])([\w$]++)\s{{0,9}}+=\s{{0,40}}+{_VALUE}(?![\w$]*+[+.(\[])")
_LISTED = re.compile(r"(?:[\[,]|\bcmd:)\s{0,40}+(§\d++)\s{0,40}+(?=[\],}])")


class Snippet:
    """The snippet is not run or parsed. Each string becomes §n, so that no text is taken for code."""

    def __init__(self, source: str):
        self._strings: dict[str, str] = {}
        self._code = _JS_STRING.sub(self._put_aside, source)
        self._variables: dict[str, str] = {}

    def calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each tool with those of its arguments that are plain text, or variables that hold plain text."""
        done = 0
        for call in _TOOL_CALL.finditer(self._code):
            self._variables.update(_JS_ASSIGNMENT.findall(self._code, done, call.start()))
            done = call.start()
            name, quoted_name, fields, only = call.groups()
            given = {"input": only} if only else {}
            for key, value in _PROPERTY.findall(fields or ""):
                given[self._strings.get(key, key)] = value or key
            texts = {key: self._strings.get(self._variables.get(word, word)) for key, word in given.items()}
            known = {key: text for key, text in texts.items() if text is not None}
            yield name or self._strings.get(quoted_name, ""), known

    def listed_strings(self) -> list[str]:
        """The strings in its arrays, from which a script that loops takes its commands or a patch's lines."""
        return [self._strings.get(mark, "") for mark in _LISTED.findall(self._code)]

    def _put_aside(self, found: re.Match[str]) -> str:
        if found[0][0] in "/§":
            return ""
        raw = found.string.endswith("String.raw", 0, found.start())
        mark = f"§{len(self._strings)}"
        self._strings[mark] = found[0][1:-1] if raw else unescape(found[0][1:-1])
        return mark
