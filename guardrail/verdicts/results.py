"""The results of one run of a check, and which tests regressed between two runs."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

WHOLE_CHECK = "the check"  # stands for a test's name where no single test can be named
NO_LONGER_RUNS = "passed at the start, and is now skipped or missing"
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
        if _is(now, name, "passed") or _is(now, name, "failed"):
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
