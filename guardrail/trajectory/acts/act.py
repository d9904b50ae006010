"""What is learned of one call while it is read: what it does, and from its output whether it failed."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from guardrail.trajectory.acts.paths import is_file_name, tidy
from guardrail.trajectory.step import Change, How, Kind, clip

TEXT_LIMIT = 100_000  # characters of one word, script or patch
EFFORT = 3000  # words in one call; a longer text uses up one for every hundred characters
MOST_FILES = 100
_RANKED: tuple[Kind, ...] = ("test", "run", "setup", "search", "read")


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


@dataclass(slots=True)
class Act:
    """What one call does. The readers of its command, script or arguments each add to it."""

    kinds: set[Kind] = field(default_factory=set)
    files: dict[str, None] = field(default_factory=dict)  # in order, each once
    changes: list[Change] = field(default_factory=list)
    executed: set[str] = field(default_factory=set)  # the files that it runs
    command: str | None = None
    waits: bool = False
    submits: bool = False
    side_effect: str | None = None
    last: Kind | None = None  # of the program that sets the exit code; `search` if 1 only means "none"
    starts_job: bool = False
    tests_in_background: bool = False
    folder: str = ""  # where `cd` has led
    variables: dict[str, list[str]] = field(default_factory=dict)  # the shell's
    effort: int = EFFORT  # what is left

    @property
    def kind(self) -> Kind:
        """The most significant thing done. Writing a script in order to run it counts as running it."""
        if "edit" in self.kinds:
            return "edit"
        for change in self.changes:
            if change.path not in self.executed:
                return "edit"
        if not self.submits:
            for kind in _RANKED:
                if kind in self.kinds:
                    return kind
        return "other"

    def did(self, kind: Kind, *paths: str) -> None:
        self.kinds.add(kind)
        self.last = kind
        for path in paths:
            self.touch(path)

    def touch(self, path: str) -> str | None:
        if len(self.files) >= MOST_FILES or not is_file_name(path):
            return None
        path = tidy(path, self.folder)
        self.files[path] = None
        return path

    def change(self, path: str, how: How = "unknown", old: str = "", new: str = "") -> None:
        self.last = "edit"
        if len(self.changes) >= MOST_FILES or not (known := self.touch(path)):
            self.kinds.add("edit")
        elif len(old) + len(new) > TEXT_LIMIT:
            self.changes.append(Change(known, "unknown"))
        else:
            self.changes.append(Change(known, how, old, new))

    def execute(self, path: str) -> str | None:
        """Note that a file is run. Gives its text, if this very call wrote it."""
        if not (known := self.touch(path)):
            return None
        self.executed.add(known)
        return next((c.new for c in reversed(self.changes) if c.path == known and c.how == "write"), None)

    def can_read(self, effort: int) -> bool:
        """Whether this much more may be read. What is not read might do anything, so it is a barrier."""
        self.effort -= effort
        if self.effort < 0:
            self.side_effect = self.side_effect or "a command too long to read"
        return self.effort >= 0

    def can_read_text(self, length: int, per_word: int) -> bool:
        """As `can_read`, for a text in which `per_word` characters take the effort of one word."""
        if length >= TEXT_LIMIT:
            return self.can_read(length)
        return self.can_read(1 + length // per_word)


_HEADER = re.compile(
    r"^(?:\*\*\* (Add|Update|Delete) File: ([^\n]{1,300})"
    r"|--- ([^\t\n]{1,300})[^\n]{0,80}\n\+\+\+ ([^\t\n]{1,300}))",
    re.MULTILINE,
)
_HOW: dict[str, How] = {"Add": "write", "Update": "replace", "Delete": "delete"}


def read_patch(text: str, act: Act, reverse: bool = False) -> None:
    """Note the changes in `text`, a unified diff or a patch for `apply_patch`."""
    act.did("edit")
    whole = len(text) <= TEXT_LIMIT
    text = text[:TEXT_LIMIT]
    if not act.can_read(len(text) // 100):
        return
    removed, added = "+-" if reverse else "-+"
    headers = list(islice(_HEADER.finditer(text), MOST_FILES + 1))
    ends = [header.start() for header in headers[1:]] + [len(text)]
    for header, end in zip(headers, ends, strict=False):
        verb, path, before, after = (part and part.strip() for part in header.groups())
        if after == "/dev/null":
            verb = "Delete"
            path = before.removeprefix("a/")
        elif not verb:
            verb = "Add" if before == "/dev/null" else "Update"
            path = after.removeprefix("b/")
        lines = text[header.end() : end].split("\n")
        old = "\n".join(line[1:] for line in lines if line.startswith(removed))
        new = "\n".join(line[1:] for line in lines if line.startswith(added))
        if whole and (verb == "Update" or not reverse):
            act.change(path, _HOW[verb], old, new)
        else:
            act.change(path, "unknown", old, new)


_EDGE = 300
_STILL_GOING = -1
_PIPE_CLOSED = 141

# An exit code counts only where a host puts it, at either end: a file may mention one.
_CODE_AHEAD = re.compile(
    r"(?:Script completed\n(?:Wall time.*\n)?Output:\n+)?"
    r"(?:<returncode>|(?:Chunk ID: \w+\n)?(?:Wall time: .*\n)?Process exited with code "
    r"|(?:Error: )?Exit code |\[?Command (?:failed with exit|exited with) code:? "
    r"|Command executed .*(?:\(exit code |\nExit code: )|<(?:retrieval_)?status>(?s:.{0,200}?)<exit_code>"
    r'|\[?(?:[Ee]xit|[Rr]eturn)(?:[ _]?(?:[Cc]ode|status))?[:= ] ?|\{\s*"(?:returncode|exit_code)": ?)'
    r"(-?\d{1,4})\b"
)
_CODE_BEHIND = re.compile(
    r'(?:with exit code|exited with code|"(?:exit_code|returncode)":|<exit_code>'
    r"|\n(?:[\[(]exit|\W?(?:[Ee]xit|[Rr]eturn)[ _]?(?:[Cc]ode|[Ss]tatus))[:=]?) ?(-?\d{1,4})"
    r'(?:, ?"duration_seconds|\]\n\[(?:Current|Python)|[^\w\n]{0,4}+(?:</exit_code>)?'
    r"(?:\n++(?:[A-Z][\w ]{1,30}+: .{0,80}+|</\w{1,30}>|\W{1,4}+)){0,6}+\Z)"  # a trailer may follow it
)
_WRAPPER = re.compile(
    r"\s*(?:<untrusted_context>\n|Script (?:completed|failed|running.*)\n(?:Wall time.*\n)?Output:\n*)?"
    r"(?:<returncode>-?\d{1,4}</returncode>\s*(?:<output>\s?)?(?:bash execution output:\n ?)?"
    r"|(?:(?:Chunk ID|Wall time|Exit code|Original token count|Process \w+ with|Details:"
    r"|Command(?::| executed)|Directory:).*\n){0,5}(?:Output|Stdout):[ \n]?"
    r"|(?:New Terminal Output|Current Terminal Screen):\n+)?"
)
# A result as a JSON object, or as a Python dict's text. It may be clipped, so it is not parsed.
_OBJECT = re.compile(r"""\s*+\[?\s*+(?=\{\s*+["'])|Script completed\n(?s:.*?)(?=\{\s*+"\w{1,40}":)""")
_FIELD = re.compile(
    r"""["'](\w{1,40})["']\s?:\s?("(?:[^"\\]++|\\.)*+"?|'(?:[^'\\]++|\\.)*+'?|[-\w.]{1,40})""", re.DOTALL
)
_CODE_KEYS = frozenset(("exitcode", "returncode", "exitstatus", "exit", "rc", "retcode"))
_OUTPUT_KEYS = frozenset(("output", "stdout", "stderr", "aggregatedoutput", "out", "err"))
_ESCAPED = re.compile(r"\\(u[\da-fA-F]{4}|x[\da-fA-F]{2}|.)", re.DOTALL)
_LONGEST_OBJECT = 1_000_000
_MOST_FIELDS = 200
_LONGEST_DETAILS = 200
# How tools begin a refusal.
_REFUSED = re.compile(
    r"\W{0,3}(?:(?:error|fatal|exception)(?:[:\n!]| (?:executing|response|calling|invoking|editing|reading))"
    r"|tool_use_error|error\": ?[\"{]|(?-i:E[A-Z]{4,8}): |\w{1,40}Error: |Usage: |Failed to |Could not find "
    r"|Validation failed|No changes made|No replacement was|No file open|Found \d+ occurrences"
    r"|File (?:(?:\S+ )?(?:is )?not found|does not exist)|No such file|Offset \d+ is beyond|Tool '\w+' error"
    r"|Your proposed edit has introduced|Your command .{0,200} is NOT executed|apply_patch verification"
    r"|The (?:code in the replace tag|following diff was not|last command <command>)"
    r"|An error occurred while|Command timed out|The tool execution failed|The user denied this)",
    re.IGNORECASE,
)
_SHELL_ERROR = re.compile(
    r"^[\w/.-]{1,60}+:(?: .{0,200})? (?:command not found|not found$|No such file or directory"
    r"|Permission denied|syntax error|Is a directory|unterminated)",
    re.MULTILINE,
)
_RUNNING = re.compile(
    r"^(?:Process running with session ID|Script running with cell ID|Command (?:is )?(?:still )?running in"
    r"|Command (?:was )?(?:manually backgrounded|moved to (?:the )?background))|<status>running</status>",
    re.MULTILINE,
)
_IN_PROGRESS = re.compile(
    r"""(?:status|state|phase)["']?(?:[:=>]| is) ?["']?(?:running|pending|queued|in.progress|processing"""
    r"|waiting|starting|building)\b|\bstill (?:running|in progress|pending|processing)\b",
    re.IGNORECASE,
)


def as_plain_text(result: str, act: Act) -> str:
    """A command's result in the words of a plain shell tool, if it came as an object. Otherwise as it is.

    Args:
        result: The whole result, since its exit code may stand between two long streams.
        act: What the command does. If it only prints files, an object with no output is a file's content.
    """
    if not (opening := _OBJECT.match(result, 0, _EDGE)):
        return result
    text = result if len(result) <= _LONGEST_OBJECT else clip(result)
    fields = [
        (field[1].lower().replace("_", ""), field[2])
        for field in islice(_FIELD.finditer(text, opening.end()), _MOST_FIELDS)
    ]
    keys = {key for key, _ in fields}
    has_streams = not _OUTPUT_KEYS.isdisjoint(keys)
    code_keys = _CODE_KEYS
    if "stdout" in keys or "stderr" in keys:
        code_keys |= {"code", "status"}
    codes = [value.strip("\"'") for key, value in fields if key in code_keys]
    codes = [code for code in codes if code.removeprefix("-").isdecimal()]
    output_keys = _OUTPUT_KEYS | {"error", "result", "content", "message"}
    outputs = [value for key, value in fields if key in output_keys and value[0] in "\"'"]
    reads = act.kind in ("read", "search")
    if not (has_streams or (codes and (outputs or not reads)) or {"query", "result", "success"} <= keys):
        return result
    if not codes and (("success", "false") in fields or ("success", "False") in fields):
        codes = ["1"]
    details = " ".join(f"{key}={value}" for key, value in fields if key not in code_keys | output_keys)
    if not codes and len(details) > _LONGEST_DETAILS:
        return result  # data that the command printed
    header = []
    if codes:
        header.append(f"Exit code: {codes[-1]}")
    elif {"sessionid", "chunkid"} <= keys:
        header.append("Process running with session ID")
    if details:
        header.append(f"Details: {details[:_LONGEST_DETAILS]}")
    output = "\n".join(
        unescape(clip(value[1:].removesuffix(value[0]))) for value in outputs if len(value) > 2
    )
    if header:
        return "\n".join([*header, "Output:", output])
    return output


def unescape(text: str) -> str:
    """The text of a string literal of JSON, JavaScript or Python."""

    def character(found: re.Match[str]) -> str:
        code = found[1]
        if len(code) > 1:
            return chr(int(code[1:], 16))
        return {"n": "\n", "t": "\t", "r": "\r"}.get(code, code)

    return _ESCAPED.sub(character, text)


@lru_cache(maxsize=256)  # several signals ask for it at each step
def output_of(result: str) -> str:
    """A result without the lines that its host puts first."""
    if wrapper := _WRAPPER.match(result, 0, _EDGE):
        result = result[wrapper.end() :]
    return result.removesuffix("</output>")


def still_running(result: str) -> bool:
    """Whether the host says that the command has not finished."""
    start = result[:_EDGE]
    return ("running" in start or "background" in start) and bool(_RUNNING.search(start))


def in_progress(result: str) -> bool:
    """Whether a result is only the status of a job that has not finished."""
    if len(result) > _EDGE:
        return False
    lowered = result.lower()
    return ("stat" in lowered or "phase" in lowered or "still" in lowered) and bool(
        _IN_PROGRESS.search(result)
    )


def has_failed(act: Act, result: str, is_error: bool) -> bool:
    """A pipe hides an exit code, and many hosts give none, so the output is read too."""
    stated = _CODE_AHEAD.match(result, 0, _EDGE)
    end = result[-_EDGE:]
    if not stated and ("xit" in end or "eturn" in end):  # which spares most results a slow search
        stated = _CODE_BEHIND.search(end.rstrip())
    code = int(stated[1]) if stated else None
    output = output_of(result)
    shell = act.command is not None
    if result.startswith("{") and act.kind == "read":  # the content of a JSON file
        code = None
    shell_error = shell and ": " in output[:_EDGE] and bool(_SHELL_ERROR.search(output, 0, _EDGE))
    if shell and code == 1 and act.last == "search" and not shell_error:  # grep found nothing
        is_error = False
        code = 0
    if is_error or result.startswith("Script failed\n") or code not in (None, 0, _STILL_GOING, _PIPE_CLOSED):
        return True
    trusted = code == 0 and act.last in ("run", "test")
    if "test" in act.kinds:
        told = output[-_EDGE:] if trusted else output  # after exit code 0, only a summary can say otherwise
        if (passed := tests_passed(told)) is not None:
            return not passed
    if shell_error or (not (code == 0 and act.kind == "read") and _REFUSED.match(output, 0, _EDGE)):
        return True
    if trusted:
        return "Traceback (most recent" in output and act.last == "run"
    return ("run" in act.kinds or "test" in act.kinds) and bool(_CRASH.search(_plain(output)))


# Most patterns open with a newline, which is much faster to search for than the start of a line.
_CRASH = re.compile(
    r"\n(?:Traceback \(most recent|[\w.]{0,80}(?:Error|Exception)(?::|$| {9,80}Traceback)|panic: "
    r"|error(?:\[E\d+\])?: |Exception in thread|npm (?:ERR!|error)|Segmentation fault|Command timed out"
    r"|\S{1,80}: No module named)",
    re.MULTILINE,
)
_FAILED = re.compile(
    r"\n(?:FAILED\b|\[?FAIL\b|--- FAIL|not ok |ERROR: | ERROR  run failed|E   \w|DO \*NOT\* COMMIT"
    r"|test result: FAILED|.{0,12}BUILD FAIL|.{0,12}Tests run: \d+, Failures: (?:[1-9]|0, Errors: [1-9])"
    r"|[#ℹ] fail [1-9]|[= ]{0,80}+no tests ran)"
)
_COUNTED = re.compile(r" (?:failed|failing|errors?|exceptions|failures?)\b")
_COUNT = re.compile(r"(?:[\n=:,]|  ) ?[1-9]\d{0,6}(?: tests?)?$")
_PASSED = re.compile(r"\n(?:OK\b|ok\s|PASS\b|test result: ok|.{0,12}BUILD SUCCESS)")
_COUNTED_PASSES = re.compile(r" pass(?<=\d pass)(?:ed|ing)\b")
_SUMMARY = re.compile(
    r"\n(?:[= ]{0,80}+\d+ (?:passed|failed).{0,200} in \d|Ran \d+ tests? in |test result: "
    r"| {0,9}Tests:? {1,9}\d+ (?:passed|failed)|.{0,12}Tests run: \d|  \d+ passing \("
    r"|(?:ok  |FAIL)\t\S{1,200}\t)"
)
_LINE_NUMBER = re.compile(r"\n {0,8}\d{1,7}(?:[\t→]|: ?| \| )")
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}m")


def tests_passed(output: str) -> bool | None:
    """None when the output holds no verdict."""
    output = _plain(output)
    if _counted_failures(output) or _FAILED.search(output):
        return False
    return bool(_PASSED.search(output) or _COUNTED_PASSES.search(output)) or None


def sums_up_tests(output: str) -> bool:
    """Whether the output ends as a test runner's does, whatever started the runner."""
    return bool(_SUMMARY.search(_plain(output[-600:])))


def logged_verdict(log: str) -> bool | None:
    """Whether the tests passed, from a runner's log as a viewer shows it. None if it has no summary."""
    text = _LINE_NUMBER.sub("\n", f"\n{output_of(log)}")[1:]
    if not _SUMMARY.search(_plain(text)):
        return None
    return tests_passed(text)


@lru_cache(maxsize=256)  # a failure often comes again
def failure_line(output: str) -> str:
    """The last line that tells of a failure, or else the end of the output."""
    output = _plain(output)
    places = (
        _counted_failures(output)
        or [found.start() for found in _FAILED.finditer(output)]
        or [found.start() for found in _CRASH.finditer(output)]
    )
    if not places:
        return output.strip()[-150:]
    return output[output.rfind("\n", 0, places[-1] + 1) + 1 :].partition("\n")[0].strip("= ")


def _counted_failures(output: str) -> list[int]:
    """Where the output says "2 failed", or the like."""
    places = (found.start() for found in _COUNTED.finditer(output))
    return [at for at in places if _COUNT.search(output, max(at - 20, 0), at)]


def _plain(output: str) -> str:
    if "\x1b" in output:
        output = _COLOUR.sub("", output)
    return "\n" + output
