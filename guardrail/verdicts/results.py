"""The results of single tests: read from a runner's report or its output, and compared between two runs.

The reports are the hooks' lines, Jest's and Go's JSON, and JUnit XML.
To support another runner, write a function from its output to its results, and add it to READERS.
"""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args
from xml.etree import ElementTree

WHOLE_CHECK = "the check"  # stands for a test's name where no single test can be named
NO_LONGER_RUNS = "passed at the start, and is now skipped or missing"
_MAY_FAIL = "may fail"  # the detail that the hook gives a non-strict xfail that passed
_SEPARATOR = re.compile(r"::| > |\.")  # between a file, class or package and the tests in it

Outcome = Literal["passed", "failed", "skipped", "not_loaded"]  # the last is for a file, class or package
Role = Literal["tests", "build", "linter"]


class Test(NamedTuple):
    outcome: Outcome
    file: str = ""  # the test file in the project, if the runner says; empty for a test inside source code
    detail: str = ""  # the error, or the reason for a skip
    faults: int = 0  # how many of its subtests failed, if the runner says


@dataclass
class Ended:
    """How one of a check's commands ended."""

    name: str
    code: int | None  # None after a time-out
    folder: str = ""
    role: Role = "tests"
    output: str = ""  # the last lines
    is_read: bool = False  # a runner's results were found. If not, only the exit code counts.
    is_exact: bool = False  # the command is that runner, with no script around it that could stop early
    has_failures: bool = False  # of single tests
    stopped: bool = False  # a runner, or the shell at `&&`, left out the rest
    cannot_run: bool = False  # its program was not found
    below_coverage: bool = False

    @property
    def fails_otherwise(self) -> bool:
        """Whether it fails for a reason other than a failing test or a coverage floor."""
        return self.code not in (0, None) and not self.has_failures and not self.below_coverage


@dataclass
class SuiteResults:
    tests: dict[str, Test] = field(default_factory=dict)
    unnamed: int = 0  # passing tests that the runner only counted
    stopped: bool = False  # a runner left out some tests
    commands: list[Ended] = field(default_factory=list)
    unused: dict[str, str] = field(default_factory=dict)  # for a file, the installed one that took its place
    syntax_errors: dict[str, str] = field(default_factory=dict)  # by changed file, if they are new
    sandboxed: bool = False
    hidden_variables: list[str] = field(default_factory=list)
    seconds: float = 0.0
    environment: str = ""  # a hash of what snapshots leave out, if it could be taken
    is_late: bool = False  # of the start: the agent may have changed the environment before it ended
    packages_changed: bool = False  # and did: it installed or built something that the run could see

    def add(self, name: str, test: Test) -> None:
        """Tests of one name are numbered, so that a passing one hides no failing one."""
        unique = name
        number = 1
        while unique in self.tests:
            number += 1
            unique = f"{name} ({number})"
        self.tests[unique] = test

    def extend(self, other: "SuiteResults", prefix: str = "") -> None:
        for name, test in other.tests.items():
            self.add(prefix + name, test)
        self.unnamed += other.unnamed
        self.stopped |= other.stopped
        self.commands += other.commands
        self.unused |= other.unused

    def details(self, *outcomes: Outcome) -> dict[str, str]:
        return {name: test.detail for name, test in self.tests.items() if test.outcome in outcomes}

    @property
    def errors(self) -> dict[str, str]:
        return self.details("not_loaded", "failed")

    @property
    def failed(self) -> dict[str, str]:
        return self.details("failed")

    @property
    def not_loaded(self) -> dict[str, str]:
        return self.details("not_loaded")

    @property
    def skipped(self) -> dict[str, str]:
        return self.details("skipped")

    @property
    def passed_names(self) -> list[str]:
        return list(self.details("passed"))

    @property
    def passed(self) -> int:
        return len(self.passed_names) + self.unnamed

    @property
    def test_files(self) -> set[str]:
        return {test.file for test in self.tests.values() if test.file}

    @property
    def is_read(self) -> bool:
        return any(command.is_read for command in self.commands)

    @property
    def has_unknown_runner(self) -> bool:
        return any(command.role == "tests" and not command.is_read for command in self.commands)

    @property
    def timed_out(self) -> bool:
        return any(command.code is None for command in self.commands)

    @property
    def problem(self) -> str | None:
        """Why the check could not run at all."""
        missing = [command for command in self.commands if command.cannot_run and command.role == "tests"]
        if missing and not self.is_read:
            return missing[0].output
        return None

    @property
    def has_evidence(self) -> bool:
        """Whether anything passed that could fail: a test, or a command whose runner is unknown."""
        unread = (command for command in self.commands if command.role == "tests" and not command.is_read)
        return self.passed > 0 or any(command.code == 0 for command in unread)

    @property
    def is_green(self) -> bool:
        """A wrapper may lose the runner's exit code, so the tests count too."""
        fails = any(command.fails_otherwise for command in self.commands if command.role != "linter")
        return not (self.errors or self.timed_out or self.stopped or fails)


def regressions(start: SuiteResults, now: SuiteResults, with_missing: bool = True) -> dict[str, str]:
    """What passed in `start` and does not in `now`, each with its error. After a time-out, only failures.

    Without `with_missing`, a test that is skipped or gone counts only if an error is the cause.
    """
    found = {name: now.tests[name].detail for name in start.passed_names if _is(now, name, "failed")}
    for name, test in start.tests.items():
        if _is(now, name, "failed") and 0 < test.faults < now.tests[name].faults:
            found[name] = f"{now.tests[name].faults} of its subtests fail, and {test.faults} did at the start"
    if start.unnamed:
        found |= _newly_failing(start, now)
    if now.timed_out:
        return found

    before = {command.name: command for command in start.commands}
    commands = {}  # those that went wrong as a whole
    crash = ""
    for command in now.commands:
        earlier = before.pop(command.name, None)
        if earlier and command.fails_otherwise and not earlier.fails_otherwise:
            commands[command.name] = f"it exits with {command.code}: {command.output}"
        ends_early = command.stopped or command.name in commands or not command.is_read
        if earlier and earlier.is_read and ends_early:
            crash = crash or f"the tests no longer run to their end: {command.output}"

    if start.unnamed or now.unnamed:
        if not found and now.passed < start.passed and (crash or with_missing):
            counts = f"{start.passed} tests passed at the start, and only {now.passed} pass now"
            found[WHOLE_CHECK] = crash or counts
    else:
        by_group = now.not_loaded
        by_file = {now.tests[name].file: error for name, error in by_group.items() if now.tests[name].file}
        for name in _missing(start, now):
            causes = [by_group[group] for group in groups(name) if group in by_group]
            cause = causes[0] if causes else by_file.get(start.tests[name].file, crash)
            if causes or cause:
                found[name] = cause
            elif with_missing:
                found[name] = f"{NO_LONGER_RUNS}: {now.tests.get(name, Test('skipped')).detail}".rstrip(": ")
    if with_missing:
        commands |= dict.fromkeys(_missing_commands(start, now), NO_LONGER_RUNS)
    return found or commands


def new_failures(start: SuiteResults, now: SuiteResults) -> dict[str, str]:
    """What fails in `now`, and did not fail in `start`, alone or with its whole file."""
    before = start.errors
    return {
        name: error for name, error in now.errors.items() if before.keys().isdisjoint([name, *groups(name)])
    }


def moved_failures(start: SuiteResults, now: SuiteResults) -> list[str]:
    """The old failures that `now` has under another name, as after a file or a test was renamed."""
    gone = {name: error for name, error in start.errors.items() if name not in now.tests}
    moved = []
    for name, error in new_failures(start, now).items():
        for old in gone:
            if function_name(old) == function_name(name) or gone[old] == error:
                del gone[old]  # each excuses only one
                moved.append(name)
                break
    return moved


def moved_passes(start: SuiteResults, now: SuiteResults) -> list[str]:
    """The tests of `start` that `now` passes in another file or class."""
    arrived = Counter(function_name(name) for name in now.passed_names if name not in start.tests)
    moved = []
    for name in start.passed_names:
        if name not in now.tests and arrived[function_name(name)]:
            arrived[function_name(name)] -= 1
            moved.append(name)
    return moved


def fixed(start: SuiteResults, now: SuiteResults) -> list[str]:
    """What failed in `start`, and passes in `now`."""
    errors = now.errors
    gone = [name for name in start.errors if name not in errors]
    if now.unnamed:
        may_not_run = len(now.skipped) > len(start.skipped) or now.not_loaded.keys() - start.not_loaded.keys()
        if may_not_run or now.stopped:
            return []
        return gone
    passing = {group for name in now.passed_names for group in (name, *groups(name))}
    failing = {group for name in errors for group in groups(name)}
    return [name for name in gone if name in passing and name not in failing]


def function_name(test: str) -> str:
    """A test's name as its source has it, without its file, class or parameters."""
    name = re.split(r"::| > ", test.partition("[")[0])[-1]
    if " > " in test:  # a title, which can be any text
        return name
    return name.partition(" ")[0].rpartition(".")[2].partition("/")[0]


def groups(name: str) -> list[str]:
    """The names of the files, classes and packages that may hold a test."""
    return [name[: found.start()] for found in _SEPARATOR.finditer(name)]


def _is(results: SuiteResults, name: str, outcome: Outcome) -> bool:
    return name in results.tests and results.tests[name].outcome == outcome


def _newly_failing(start: SuiteResults, now: SuiteResults) -> dict[str, str]:
    """Passing tests are not named, so a test is taken to have passed unless it failed or did not run."""
    # The start may have skipped tests, or stopped at its first failure. If every earlier pass and every
    # fix is in today's count, the new failures are of tests that did not run then.
    may_run_more = start.stopped or len(start.skipped) > len(now.skipped)
    fixes = len(start.failed.keys() - now.errors.keys())
    if may_run_more and start.not_loaded.keys() <= now.errors.keys() and now.passed >= start.passed + fixes:
        return {}
    return new_failures(start, now)


def _missing(start: SuiteResults, now: SuiteResults) -> Iterable[str]:
    """Tests that pass no more, though they are not reported as failing."""
    # Some names differ in every run, since they hold a port, a time or a random value.
    renamed = Counter(_family(name, now.tests[name]) for name in now.passed_names if name not in start.tests)
    for name in start.passed_names:
        if _is(now, name, "passed") or _is(now, name, "failed") or start.tests[name].detail == _MAY_FAIL:
            continue
        family = _family(name, start.tests[name])
        if name not in now.tests and renamed[family]:
            renamed[family] -= 1
        else:
            yield name


def _missing_commands(start: SuiteResults, now: SuiteResults) -> Iterable[str]:
    """Commands that stood for tests and passed, and are gone. One may have moved with its package."""

    def only_in(results: SuiteResults, other: SuiteResults) -> list[Ended]:
        names = {command.name for command in other.commands}
        unread = (each for each in results.commands if not each.is_read and each.role != "build")
        return [each for each in unread if each.code == 0 and each.name not in names]

    def anywhere(command: Ended) -> str:
        return command.name.replace(command.folder, "", 1)

    arrived = Counter(map(anywhere, only_in(now, start)))
    for command in only_in(start, now):
        if arrived[anywhere(command)]:
            arrived[anywhere(command)] -= 1
        else:
            yield command.name


def _family(name: str, test: Test) -> str:
    if test.file and " > " in name:  # a title can be any expression
        return test.file
    if "[" in name:
        return name.partition("[")[0]
    if " > " in name:
        return re.sub(r"[\da-f]*\d[\da-f]*", "0", name)
    return name


_DETAIL_LENGTH = 2000
_JEST_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed"}
_JUNIT_OUTCOMES: dict[str, Outcome] = {"skipped": "skipped", "error": "failed", "failure": "failed"}
_GO_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
LINE_LENGTH = 1000  # the rest of a line is not read, which keeps the patterns fast
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"^\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d[\d.Z]*\]? ?", re.MULTILINE)
# As pnpm, Turborepo, Lerna, Yarn, concurrently and Compose mark the lines of each package.
_PREFIX = re.compile(r"(?:(\S+) [\w:-]+:|([@\w./-]+)(?::[\w:-]+)?:|\[([^\]]+)\]:?|(\S+) +\|)(?: |$)")


def read_hooks(report: bytes, read: Callable[[str], bytes | None]) -> tuple[SuiteResults, set[str]]:
    """The results in the report that `hooks` describes, and the runners that gave them.

    Args:
        report: The JSON lines.
        read: Returns another file in the report's folder.
    """
    results = SuiteResults()
    unfinished = Counter[str]()
    for line in _objects(report):
        if "json" in line:
            document = read(posixpath.basename(str(line["json"])))
            if found := document and _jest_report(document, str(line.get("root"))):
                results.extend(found)
                unfinished[str(line.get("begin"))] += 0
        elif "begin" in line:
            unfinished[str(line["begin"])] += 1
        elif "end" in line:
            unfinished[str(line["end"])] -= 1
        elif "unused" in line:
            results.unused[str(line["unused"])] = str(line.get("loaded"))
        elif line.get("outcome") in get_args(Outcome):
            faults = line["faults"] if isinstance(line.get("faults"), int) else 0
            detail = plain(str(line.get("detail", ""))).strip()
            results.add(
                str(line.get("name")), Test(line["outcome"], str(line.get("file", "")), detail, faults)
            )
    results.stopped = any(number > 0 for number in unfinished.values())
    return results, set(unfinished)


def _objects(lines: bytes) -> Iterator[dict[str, Any]]:
    """The last line is cut short if the runner was killed, and Go prints some errors as plain text."""
    for line in lines.decode(errors="replace").split("\n"):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


def _jest_report(document: bytes, root: str) -> SuiteResults | None:
    """Vitest writes the same format."""
    results = SuiteResults()
    try:
        for suite in sorted(json.loads(document)["testResults"], key=lambda suite: suite["name"]):
            file = posixpath.relpath(suite["name"], root)
            cases = suite["assertionResults"]
            for case in cases:
                name = " > ".join(filter(None, [file, *case["ancestorTitles"], case["title"]]))
                outcome = _JEST_OUTCOMES.get(case["status"], "skipped")
                results.add(name, Test(outcome, file, _message("".join(case.get("failureMessages") or ()))))
            if suite["status"] == "failed" and all(case["status"] != "failed" for case in cases):
                results.add(file, Test("not_loaded", file, _message(suite.get("message") or "")))
    except (ValueError, LookupError, TypeError):
        return None
    return results


def _message(error: str) -> str:
    lines = (line.strip() for line in plain(error).splitlines())
    said = (line for line in lines if line and not line.startswith(("at ", "● Test suite failed")))
    return "\n".join(said)[:_DETAIL_LENGTH]


def read_go(report: bytes, output: str) -> SuiteResults | None:
    """The events of `go test -json`. The compiler's errors are among them, or in `output`."""
    results = SuiteResults()
    printed: dict[tuple[str, str], str] = defaultdict(str)
    running = set()
    events = list(_objects(report))
    output += "".join(str(event.get("Output")) for event in events if event.get("Action") == "build-output")
    for event in events:
        package = str(event.get("Package"))
        test = str(event.get("Test", ""))
        action = event.get("Action")
        if action == "output":
            text = str(event.get("Output")).lstrip(" ")
            if not text.startswith(("=== ", "--- ")):
                printed[package, test] = (printed[package, test] + text)[:_DETAIL_LENGTH]
        elif action == "run":
            running.add((package, test))
        elif action in _GO_OUTCOMES and test:
            running.discard((package, test))
            detail = printed[package, test].strip() if action != "pass" else ""
            results.add(f"{package} > {test}", Test(_GO_OUTCOMES[action], detail=detail))
        elif action == "fail" and not re.search("^FAIL$", printed[package, ""], re.MULTILINE):
            # It did not build, or died before its last test.
            panics = (text for (place, _), text in printed.items() if place == package and "panic: " in text)
            detail = next(panics, "") or _go_error(package, output) or printed[package, ""]
            results.add(package, Test("not_loaded", detail=detail.strip()))
    broken = re.findall(r"(?m)^FAIL\t(\S+) \[\w+ failed\]$", report.decode(errors="replace") + output)
    results.tests |= {name: Test("not_loaded", detail=_go_error(name, output)) for name in broken}
    return results if events or broken else None


def printed_xml(output: str) -> bytes:
    """The reports that a check printed, as one document."""
    if "</testsuite" not in output:
        return b""
    end = output.find(">", output.rfind("</testsuite")) + 1
    printed = re.sub(r"<\?xml[^<>]*>", "", output[output.find("<testsuite") : end])
    return f"<testsuites>{printed}</testsuites>".encode(errors="replace")


def read_junit(document: bytes, folder: str | None = None) -> SuiteResults | None:
    """With `folder`, it is bun's report from there, whose suites are files and then `describe` blocks."""
    try:
        root = ElementTree.fromstring(document)
    except (ElementTree.ParseError, LookupError, ValueError):
        return None
    if root.tag not in ("testsuite", "testsuites"):
        return None
    results = SuiteResults()
    waiting: list[tuple[ElementTree.Element, list[str]]] = [(root, [])]
    while waiting:
        suite, titles = waiting.pop()
        inner = reversed([*suite.findall("testsuites"), *suite.findall("testsuite")])
        waiting += [(each, [*titles, each.get("name", "")]) for each in inner]
        for case in suite.iterfind("testcase"):
            file = ""
            name = f"{case.get('classname') or suite.get('name', '')}.{case.get('name', '')}".lstrip(".")
            if folder is not None and titles:
                file = posixpath.normpath(posixpath.join(folder, titles[0]))
                name = " > ".join([file, *titles[1:], case.get("name", "")])
            test = Test("passed", file)
            for tag, outcome in _JUNIT_OUTCOMES.items():
                if (mark := case.find(tag)) is not None:
                    test = Test(outcome, file, (mark.get("message") or mark.text or "")[:_DETAIL_LENGTH])
            results.add(name, test)
    return results


# What runners print.


def plain(output: str) -> str:
    return "".join(f"{line[:LINE_LENGTH].rstrip()}\n" for line in _COLOUR.sub("", output).splitlines())


def read_console(text: str, known: Collection[str] = ()) -> SuiteResults | None:
    """The results in `plain` output, except those of the runners `known`. None if it shows no runner."""
    text = _TIME.sub("", text)
    streams = defaultdict(list)
    for line in text.splitlines():
        if prefix := _PREFIX.match(line):
            streams[f"{prefix[prefix.lastindex or 0]}: "].append(line[prefix.end() :])
    texts = {"": text} | {label: "\n".join([*lines, ""]) for label, lines in streams.items() if lines[1:]}

    whole = None
    for label, part in texts.items():
        for runner, read in READERS.items():
            if runner not in known and (found := read(part)):
                whole = whole or SuiteResults()
                whole.extend(found, label)
    return whole


def _find(pattern: str, text: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, text, re.MULTILINE))


def _sections(heading: str, text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each heading, with the text between it and the next."""
    headings = _find(heading, text)
    ends = [found.start() for found in headings[1:]] + [len(text)]
    return ((found, text[found.end() : end]) for found, end in zip(headings, ends, strict=False))


def _count(word: str, summaries: Iterable[re.Match[str]]) -> int:
    """The sum of the numbers before a word, as in `3 passed`."""
    return sum(int(number) for line in summaries for number in re.findall(rf"(\d+) (?:{word})", line[0]))


def _brief(text: str, lines: int = 3) -> str:
    return "\n".join([line.strip() for line in text.splitlines() if line.strip()][:lines])


def _counted(results: SuiteResults, passed: int, skipped: int = 0) -> SuiteResults:
    """Add the tests that a runner counts and does not name."""
    results.unnamed = max(passed - len(results.passed_names), 0)
    for number in range(len(results.skipped), min(skipped, 10_000)):
        results.add(f"skipped test {number + 1}", Test("skipped"))
    return results


def _pytest(text: str) -> SuiteResults | None:
    # What tests print may look like results.
    text = re.sub(r"(?m)^-+ Captured .+ -+\n(?:(?![_=]+ .+ [_=]+$).*\n)*", "", text)
    summaries = _find(r"^=* ?(?:\d+ [a-z ]+,? |no tests ran )+in [\d.]+ ?s(?:econds)?\b.*", text)
    marks = "".join(found[1] for found in _find(r"^(?:\S+ )?([.FEsxXu,-]+) +\[ *\d+%\]$", text))
    if not (summaries or marks or _find("^=+ short test summary info ", text)):  # -qq prints no totals
        return None
    details = {
        heading[1]: _brief("\n".join(line[1] for line in _find(r"^E +(.*)", body)))
        for heading, body in _sections(r"^_+ (?:ERROR (?:at \w+ of|collecting) )?(\S.*?[^_]) _+$", text)
    }
    test = r"(?P<name>[^\s:][^:\n]*?(?:::[^\s\[]+(?:\[.*?\])?)?)"
    outcome = r"(?P<word>PASSED|FAILED|ERROR|SUBFAILED.*?[)\]](?= \S+::))"
    summary_line = rf"^(?:\[gw\d+\] \[.{{4}}\] )?{outcome} {test}(?: - (?P<error>.*))?$"
    verbose_line = r"^(?P<name>\S+::.+?) (?P<word>PASSED|FAILED|ERROR)(?P<error>)(?: +\[.+\])?$"

    results = SuiteResults(stopped=bool(_find(r"^!+ (?:stopping after|Interrupted|.*Exit: )", text)))
    named_as_passed = set()
    for line in _find(verbose_line, text) + _find(summary_line, text):
        name = line["name"]
        in_file = name.partition("::")[2].replace("::", ".")
        error = details.get(in_file or name) or _brief(line["error"] or "")
        if line["word"] == "PASSED":
            named_as_passed.add(name)
            results.tests.setdefault(name, Test("passed"))
        elif in_file:
            results.tests[name] = Test("failed", detail=error)
        elif " " not in name or name.endswith(".py"):  # anything else is a line of some log
            results.tests[name] = Test("not_loaded", detail=error)
    if not results.errors:  # the list of failures is switched off, so only their headings name them
        results.tests |= {name: Test("failed", detail=error) for name, error in details.items() if error}
    for line in _find(r"^SKIPPED \[\d+\] ([^:\n]+):\d+: (.*)", text):
        results.add(f"{line[1]}::skipped", Test("skipped", detail=line[2]))
    passed = marks.count(".")
    skipped = marks.count("s")
    if summaries:
        passed = _count("passed", summaries)
        skipped = _count("skipped", summaries)
    passed -= len(named_as_passed & results.failed.keys())  # these failed in a subtest or a teardown
    return _counted(results, passed, skipped)


def _unittest(text: str) -> SuiteResults | None:
    """Also Django's runner, which extends unittest's."""
    summaries = _find(r"^Ran (\d+) tests? in [\d.]+s\n\n(?:.*\n){0,50}?(?:OK|FAILED|NO TESTS RAN)(.*)", text)
    if not summaries:
        return None
    results = SuiteResults()
    for heading, body in _sections(r"^={70}\n(?:FAIL|ERROR): (\S+) \((\S+)\)", text):
        method = heading[1]
        place = heading[2].removesuffix(f".{method}")
        traceback = body.partition(f"\n{'-' * 70}\nRan ")[0].rpartition('\n  File "')[2]
        error = _brief(re.sub(r"\A.*\n(?: .*\n)*", "", traceback))
        if place.endswith("_FailedTest"):
            results.tests[method] = Test("not_loaded", detail=error)
        elif method in ("setUpClass", "setUpModule"):
            results.tests[place] = Test("not_loaded", detail=error)
        elif method not in ("tearDownClass", "tearDownModule"):  # their tests have run
            results.tests.setdefault(f"{place}.{method}", Test("failed", detail=error))

    def total(word: str) -> int:
        return sum(int(number) for line in summaries for number in re.findall(rf"{word}=(\d+)", line[2]))

    import_errors = len(_find(r"^ERROR: \S+ \(unittest\.loader\._FailedTest", text))  # these count as run
    others = total("skipped") + total("expected failures") + total("unexpected successes") + import_errors
    return _counted(
        results, sum(int(line[1]) for line in summaries) - len(results.failed) - others, total("skipped")
    )


def _jest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^Tests: +(?:.*, )?\d+ total$", text)):
        return None
    results = SuiteResults(stopped=bool(_find(r"^Test Suites: .* \d+ of \d+ total$", text)))
    for file, report in _sections(r"^ ?(PASS|FAIL) +(?:\./)?(.+?)(?: \([\d.]+ m?s.*\))?$", text):
        for title, body in _sections(r"^  ● (.+)", report):
            if title[1] == "Test suite failed to run":
                results.tests[file[2]] = Test("not_loaded", detail=_brief(body, 2))
            elif file[1] == "FAIL" and title[1] != "Console":
                name = f"{file[2]} > {title[1].replace(' › ', ' > ')}"
                results.tests.setdefault(name, Test("failed", detail=_brief(body)))
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _vitest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ +Tests  (?:\d+ .*\(\d+\)|no tests)$", text)):
        return None
    results = SuiteResults()
    suites = "".join(body for title, body in _sections(r"^⎯+ Failed (\w+)", text) if title[1] == "Suites")
    # Tests with the same error are listed together, above one copy of it.
    for group in _find(r"((?:^ FAIL  .+\n)+)(.*)", text):
        for line in group[1].splitlines():
            name = re.sub(r" \[ .+ \]$", "", line.removeprefix(" FAIL  "))
            outcome: Outcome = "not_loaded" if f"{line}\n" in suites else "failed"
            results.tests[name] = Test(outcome, detail=group[2])
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _mocha(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^  \d+ passing \(\S+\)\n(?:  \d+ (?:pending|failing)\n)*", text)):
        return None
    results = SuiteResults()
    for _, report in _sections(r"^  \d+ failing$", text):
        for title, body in _sections(r"^  \d+\) ((?:.+\n){0,12}?.+):$", report.partition(" passing (")[0]):
            name = " > ".join(line.strip() for line in title[1].splitlines())
            results.add(name, Test("failed", detail=_brief(body)))
    return _counted(results, _count("passing", summaries), _count("pending", summaries))


def _node_spec(text: str) -> SuiteResults | None:
    """node:test's `spec` reporter, its default from Node 23 on."""
    if not (summaries := _find(r"^ℹ pass (\d+)$", text)):
        return None
    results = SuiteResults()
    for _, report in _sections(r"^✖ failing tests:$", text):
        for title, body in _sections(r"^(?:test at (.+):\d+:\d+\n)?✖ (.+?) \([\d.]+ms\)$", report):
            results.add(" > ".join(filter(None, title.groups())), Test("failed", detail=_brief(body, 2)))
    return _counted(results, sum(int(line[1]) for line in summaries))


def _uvu(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^  Total: +(\d+)\n  Passed: +(\d+)\n  Skipped: +(\d+)$", text)):
        return None
    results = SuiteResults()
    for title, body in _sections(r'^ +FAIL +(?:(.+?) +)?"(.+)"$', text):
        results.add(" > ".join(filter(None, title.groups())), Test("failed", detail=_brief(body, 1)))
    return _counted(results, sum(int(line[2]) for line in summaries), sum(int(line[3]) for line in summaries))


def _bun(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ *\d+ pass\n(?: *\d+ \w.*\n){1,7}Ran \d+ tests? across", text)):
        return None
    results = SuiteResults(stopped="Bailed out after" in text)
    listing = re.sub(r"(?ms)^\d+ tests? (?:failed|skipped|todo):$.*?^ *\d+ pass$", "", text)
    for file, report in _sections(r"^(?:::group::)?(\S+\.[cm]?[jt]sx?):$", listing):
        begin = 0
        for line in _find(r"^\((pass|fail|skip)\) (.+?)(?: \[[\d.]+m?s\])?$", report):
            error = report[begin : line.start()].partition("error: ")[2]
            results.add(f"{file[1]} > {line[2]}", Test(_OUTCOMES[line[1]], detail=_brief(error)))
            begin = line.end()
        if "# Unhandled error between tests" in report:
            results.add(file[1], Test("not_loaded", detail=_brief(report.partition("error: ")[2], 1)))
    return _counted(results, _count("pass\n", summaries))


def _tap(text: str) -> SuiteResults | None:
    """Subtests are indented, and come before the line of their parent. tape names its tests in comments."""
    lines = _find(r"^( *)(?:(not ok|ok)(?: \d+| -|$)(?: -)? ?(.*)|# ?(?:Subtest: )?(.+)|1\.\.(\d+).*)$", text)
    plans = [int(line[5]) for line in lines if line[5] and not line[1]]
    if not (_find(r"^TAP version \d+$", text) or (plans and any(line[2] for line in lines))):
        return None
    finished = sum(1 for line in lines if line[2] and not line[1])
    results = SuiteResults(stopped=not plans or finished < sum(plans) or bool(_find(r"^ *Bail out!", text)))
    uses_headings = not _find(r"^ *(?:not ok|ok) \d+ - ", text)
    heading = ""
    waiting: list[tuple[int, str, Test]] = []  # each with its depth, until its parents are known
    ends = [line.start() for line in lines[1:]] + [len(text)]
    for line, end in zip(lines, ends, strict=False):
        if line[4] and uses_headings:
            heading = f"{line[4]} > "
        if not line[2]:
            continue
        title, *directive = re.split(r"(?i)(?:^|\s)# *(?:skip|todo)\S*", line[3], maxsplit=1)
        title = re.sub(r" # time=\S+$| {$", "", title).strip() or "ok"
        outcome = "skipped" if directive else _OUTCOMES[line[2]]
        block = text[line.end() : min(end, line.end() + 10 * LINE_LENGTH)]
        said = _find(r"^ *(?:error|message|expected|actual|found|wanted): +(?:[|>]-?\n)?(.+)", block)
        detail = "\n".join(each[0].strip() for each in said[:3])
        if directive:
            detail = directive[0].strip()

        depth = len(line[1])
        children = []
        while waiting and waiting[-1][0] > depth:
            children.append(waiting.pop())
        waiting += [(depth, f"{title} > {name}", test) for _, name, test in reversed(children)]
        is_explained = outcome != "failed" or any(test.outcome == "failed" for *_, test in children)
        if not (children and is_explained):
            waiting.append((depth, heading + title, Test(outcome, detail=detail)))
    for _, name, test in waiting:
        results.add(name, test)
    return results


def _go(text: str) -> SuiteResults | None:
    packages = _find(r"^(?:ok  |FAIL)\t(\S+)(?:\t(?:[\d.]+s|\(cached\)).*| \[(\w+ failed)\])$", text)
    if not packages:
        return None
    results = SuiteResults()
    begin = 0
    for package in packages:  # a package's name follows its tests
        report = text[begin : package.start()]
        begin = package.end()
        logs = {heading[1]: body for heading, body in _sections(r"^=== \w+ +(\S+)\n", report)}  # with -v
        for heading, body in _sections(r"^ *--- (PASS|FAIL|SKIP): (\S+) \(.*\n", report):
            said = _find(r"^(?: +(?! |--- )|panic: ).+", logs.get(heading[2], body))
            detail = ""
            if heading[1] != "PASS":
                detail = _brief("\n".join(line[0] for line in said))
            results.add(f"{package[1]} > {heading[2]}", Test(_OUTCOMES[heading[1].lower()], detail=detail))
        if package[2]:
            results.add(package[1], Test("not_loaded", detail=_go_error(package[1], text) or package[2]))
        elif package[0].startswith("FAIL") and not _find("^FAIL$", report):  # it died before its last test
            panics = _find(r"^panic: .+", report)
            detail = panics[0][0] if panics else report[-240:]
            results.add(package[1], Test("not_loaded", detail=detail))
    if "=== RUN" not in text:  # without -v, all that is known is which packages pass
        results.unnamed = sum(package[0].startswith("ok") for package in packages)
    return results


def _go_error(package: str, text: str) -> str:
    errors = _find(rf"^# {re.escape(package)}\b.*\n(.+)", text) or _find(r"^(\S+\.go:.+)", text)
    return errors[0][1] if errors else ""


def _cargo(text: str) -> SuiteResults | None:
    summaries = _find(r"^test result: \w+\. \d+ passed;.*", text)
    started = _find(r"^running \d+ tests?$", text)
    if not (summaries or started) or _find(r"^ +Starting \d+ tests? across", text):  # nextest quotes these
        return None
    # Without --no-fail-fast, Cargo ends at the first target that fails, and lists none.
    fails_fast = "error: test failed" in text and not _find(r"^error: \d+ targets? failed", text)
    results = SuiteResults(stopped=fails_fast or len(summaries) < len(started))
    # With -q no target is named, so all of the output is one section.
    for target, report in _sections(r"\A|^ +(?:Running (?:.*/)?([^/\s]+)-\w+\)?|Doc-tests .+)$", "\n" + text):
        prefix = f"{target[1]} > " if target[1] else ""
        report = re.sub(r" \(line \d+\)", "", report)  # a doc test's line moves with any edit
        for line in _find(
            r"^test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (ok|ignored)\b,? ?(.*)", report
        ):
            results.add(prefix + line[1], Test(_OUTCOMES[line[2]], detail=line[3]))
        errors = {title[1]: body for title, body in _sections(r"^---- (.+) stdout ----\n", report)}
        for listing in _find(r"^failures:\n((?:    .+\n)+)", report):
            for name in map(str.strip, listing[1].splitlines()):
                results.add(prefix + name, Test("failed", detail=_panic(errors.get(name, ""))))
    return _counted(results, _count("passed", summaries), _count("ignored", summaries))


def _nextest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ +Summary \[.*\] (\d+/)?\d+ tests? run: .*", text)):
        return None
    results = SuiteResults(stopped=any(line[1] for line in summaries))
    status = r"^ +(?:TRY \d+ )?(PASS|LEAK|FAIL|TIMEOUT|ABORT|SIG\w+) \[.*?\] (?:\([^)]*\) )?(\S+) (.+)$"
    for line, body in _sections(status, text[: summaries[-1].start()]):
        outcome: Outcome = "passed" if line[1] in ("PASS", "LEAK") else "failed"
        results.tests[f"{line[2]} > {line[3].strip()}"] = Test(outcome, detail=_panic(body))
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _panic(text: str) -> str:
    error = re.split(r"\n *(?:stack backtrace:|note: |failures:)", text.split("panicked at ")[-1])[0]
    return _brief(error, 4)


_OUTCOMES: dict[str, Outcome] = {
    "pass": "passed",
    "ok": "passed",
    "fail": "failed",
    "not ok": "failed",
    "skip": "skipped",
    "ignored": "skipped",
}
READERS: dict[str, Callable[[str], SuiteResults | None]] = {
    "pytest": _pytest,
    "unittest": _unittest,
    "jest": _jest,
    "vitest": _vitest,
    "mocha": _mocha,
    "node": _node_spec,
    "tap": _tap,
    "uvu": _uvu,
    "bun": _bun,
    "go": _go,
    "cargo": _cargo,
    "nextest": _nextest,
}
