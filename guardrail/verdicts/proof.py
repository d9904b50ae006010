"""Decide which of a reviewer's tests prove a fault: they fail on the work, and pass on its version.

A test inside a source file, such as a unit test in Rust, proves nothing: it cannot be parted from the fix.
"""

import re
import textwrap
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from guardrail.attempts import Attempt
from guardrail.util.text import first_few
from guardrail.verdicts.check import Tests
from guardrail.verdicts.projects import Files
from guardrail.verdicts.results import WHOLE_CHECK, SuiteResults, Test, function_name, groups
from guardrail.workspace import CannotCheck

IsInvented = Callable[[Sequence[str]], str | None]  # of the names that a test lacks: why it is no proof

# A test must fail on the work, and pass on the version, every time. One that tosses a coin gets through
# five rounds once in a thousand times. A slow suite gets only three.
ROUNDS = 5
FEWEST_ROUNDS = 3
SLOW_SECONDS = 120
SOURCE_LINES = 60

_NAME = r"[`'\"‘]?(?:[\w./@-]*[./]|(?:\w+::)+)?(\w+)"  # the last part of a name or a module's path
_MISSING_NAME = re.compile(
    "|".join(
        [
            # Python
            rf"(?:cannot import name|No module named|has no attribute|unexpected keyword argument) {_NAME}",
            rf"(?:does not have the attribute|unrecognized arguments: -+){_NAME}",
            rf"(?:Cannot resolve keyword|No such option:? ['-]*|invalid choice:) ?{_NAME}",
            r"(\w+)'? is not (?:defined|a function|a constructor)",
            # JavaScript and TypeScript
            rf"(?:an export named|no exported member|Cannot find (?:module|name)|Property) {_NAME}",
            # Go, Rust and Java
            rf"(?:undefined:|has no field or method|unknown field|unresolved imports?) {_NAME}",
            rf"(?:cannot find \w+|no [\w ]+ named|no field|symbol:\s+\w+) {_NAME}",
        ]
    )
)

# A test can also ask whether a name exists. Its error may then say no more than "False is not true".
_ASKS_FOR_NAME = re.compile(
    r"""(?:hasattr|getattr|toHaveProperty)\((?:.*?, *)?['"](\w+)|typeof [\w.]*?(\w+)\s*[,=!)]"""
    r"""|['"](\w+)['"](?: in|,) +(?:dir\(|vars\(|[\w.()]+\.(?:__all__|__dict__|parameters))"""
    r"|\.(\w+)\)\.toBeDefined"
)


@dataclass(frozen=True)
class Finding:
    test: str
    file: str  # empty if it is not known
    error: str = ""  # on the work that was reviewed
    source: str = ""
    preamble: str = ""  # of a new file: its imports and helpers, which come before its first test


@dataclass
class Proof:
    """What came of a reviewer's changes."""

    version: str  # a snapshot: the work, with the reviewer's tests and its fix
    test_paths: list[str]  # the reviewer's tests, and the helpers and data that go with them
    fix_paths: list[str]
    findings: list[Finding] = field(default_factory=list)
    not_proven: dict[str, str] = field(default_factory=dict)  # by test: why it does not count


def prove(tests: Tests, work: Attempt, start: Attempt, reviewed: Attempt, changed: Collection[str]) -> Proof:
    """Raises `CannotCheck` if the tests cannot be run.

    Args:
        tests: The policy's check.
        work: What was reviewed.
        start: What the work began from.
        reviewed: The files that the reviewer left.
        changed: The paths that it changed.
    """
    files = tests.check_files(work)
    left = Files.of_attempt(reviewed)
    settings = {path for path in changed if files.changes_settings(path, left)}
    test_paths = sorted(path for path in changed if path not in settings and files.is_test_code(path))
    fix_paths = sorted(set(changed) - settings - set(test_paths))
    version = work.with_paths_from(reviewed, {*test_paths, *fix_paths}.__contains__)
    proof = Proof(str(version.snapshot), test_paths, fix_paths)
    if not test_paths:
        return proof

    is_invented = _invented_names(work, start, reviewed, proof)
    on_work = _run_loadable(tests, work, reviewed, proof, is_invented)
    if not proof.test_paths:
        return proof
    tested = work.with_paths_from(reviewed, proof.test_paths.__contains__)
    version = tested.with_paths_from(reviewed, fix_paths.__contains__)
    proof.version = str(version.snapshot)
    on_version = run(tests, version, proof.test_paths)

    def keep_unless(why_not: Callable[[Finding], str | None]) -> None:
        proof.not_proven |= {each.test: why for each in proof.findings if (why := why_not(each))}
        proof.findings = [each for each in proof.findings if each.test not in proof.not_proven]

    def fails_on_version(finding: Finding) -> str | None:
        if passes(on_version, finding.test):
            return None
        if settings:
            return "it does not pass on the reviewer's version with the test settings as they were"
        return "it does not pass on the reviewer's version either"

    proof.findings = _own_failures(tests, work, reviewed, proof, on_work, on_version)
    keep_unless(fails_on_version)
    keep_unless(lambda finding: is_invented([*_missing_names(finding.error), *_asked_for(finding)]))

    if proof.findings and (broken := _newly_broken(tests, version, work, start)):
        keep_unless(lambda _: f"the reviewer's version breaks {first_few(broken, 3)}")

    began = time.monotonic()
    for done in range(1, ROUNDS):
        if not proof.findings or (done >= FEWEST_ROUNDS and time.monotonic() - began > SLOW_SECONDS):
            break
        on_work = run(tests, tested, proof.test_paths)
        on_version = run(tests, version, proof.test_paths)
        steady = [each for each in proof.findings if failure(on_work, each) and passes(on_version, each.test)]
        proof.not_proven |= {each.test: "it is flaky" for each in proof.findings if each not in steady}
        proof.findings = steady
    return proof


def still_failing(tests: Tests, proof: Proof, work: Attempt) -> dict[str, str]:
    """The findings that do not pass on a later attempt, each with its error. Its own tests have no say."""
    frozen = replace(work, snapshot=proof.version)
    files = tests.check_files(frozen)
    now = Files.of_attempt(work)

    def is_frozen(path: str) -> bool:
        return path in proof.test_paths or files.is_test_code(path) or files.changes_settings(path, now)

    results = run(tests, work.with_paths_from(frozen, is_frozen), proof.test_paths)
    missing = "it timed out" if results.timed_out else "it was skipped, or did not run"
    return {
        finding.test: failure(results, finding) or missing
        for finding in proof.findings
        if not passes(results, finding.test)
    }


def run(tests: Tests, attempt: Attempt, paths: Sequence[str]) -> SuiteResults:
    files = tests.check_files(attempt)
    present = Files.of_attempt(attempt).paths
    results = tests.run(attempt, [path for path in paths if path in present and files.holds_tests(path)])
    if results.problem:
        raise CannotCheck(f"the tests cannot run: {results.problem}")
    return results


def passes(results: SuiteResults, name: str) -> bool:
    if name == WHOLE_CHECK:
        return results.is_green
    if name in results.tests:
        return results.tests[name].outcome == "passed"
    # Some runners only count the tests that pass.
    ran_all = not (results.stopped or results.timed_out)
    return bool(results.unnamed) and ran_all and results.not_loaded.keys().isdisjoint(groups(name))


def failure(results: SuiteResults, finding: Finding) -> str | None:
    """The error of a test that failed, or whose file did not load. A test that was skipped has none."""
    if not results.is_read:
        return next((command.output or "it fails" for command in results.commands if command.code), None)
    holders = groups(finding.test)
    for name, error in results.errors.items():
        test = results.tests[name]
        holds_it = name in holders or (test.file and test.file == finding.file)
        if name == finding.test or (test.outcome == "not_loaded" and holds_it):
            return error or "it fails"
    return None


def mentions(text: str, test: str) -> bool:
    return _has_word(text, function_name(test))


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", "//", "/*", "* "))


def _source(lines: Sequence[str], test: str) -> str:
    """A test's own lines, and the comments and decorators above it. Indentation shows where it ends."""
    first = _first_line(lines, [test])
    if first is None:
        return "\n".join(lines[-SOURCE_LINES:])

    depth = len(lines[first]) - len(lines[first].lstrip())
    last = first
    for at, line in enumerate(lines[first + 1 : first + SOURCE_LINES], first + 1):
        if line[: depth + 1].strip() and not line.lstrip().startswith((")", "}", "]")):
            break
        last = at
    while first and _belongs_to_next(lines[first - 1]):
        first -= 1
    return textwrap.dedent("\n".join(lines[first : last + 1])).strip()


def _preamble(lines: Sequence[str], tests: Collection[str]) -> str:
    end = _first_line(lines, tests) or 0
    while end and _belongs_to_next(lines[end - 1]):
        end -= 1
    return "\n".join(lines[: min(end, SOURCE_LINES)]).strip()


def _first_line(lines: Sequence[str], tests: Collection[str]) -> int | None:
    """Where the first of these tests is defined. A short title may also be a word in an import."""
    text = "\n".join(lines)
    present = [test for test in tests if test != WHOLE_CHECK and function_name(test) in text]
    for at, line in enumerate(lines):
        if "(" in line and not is_comment(line) and any(mentions(line, test) for test in present):
            return at
    return None


def _belongs_to_next(line: str) -> bool:
    return is_comment(line) or line.lstrip().startswith("@")


def _run_loadable(
    tests: Tests, work: Attempt, reviewed: Attempt, proof: Proof, is_invented: IsInvented
) -> SuiteResults:
    """Run the reviewer's tests on the work. Drop a file that needs an invented name: it can stop all."""
    text_at = Files.of_attempt(reviewed).text
    while True:
        results = run(tests, work.with_paths_from(reviewed, proof.test_paths.__contains__), proof.test_paths)
        if results.timed_out:
            raise CannotCheck("the reviewer's tests timed out on the work; raise `check_timeout`")
        errors = list(results.not_loaded.values())
        errors += [command.output for command in results.commands if command.fails_otherwise]  # a compiler's
        unloadable = {
            path: why
            for name in _missing_names("\n".join(errors))
            if (why := is_invented([name]))
            for path in proof.test_paths
            if _has_word(text_at(path), name)
        }
        proof.not_proven |= unloadable
        proof.test_paths = [path for path in proof.test_paths if path not in unloadable]
        if not (unloadable and proof.test_paths):
            return results


def _own_failures(
    tests: Tests,
    work: Attempt,
    reviewed: Attempt,
    proof: Proof,
    on_work: SuiteResults,
    on_version: SuiteResults,
) -> list[Finding]:
    """The tests that fail on the work because of what the reviewer wrote."""
    text_at = Files.of_attempt(reviewed).text
    old_files = Files.of_attempt(work).paths
    known = on_work.tests | on_version.tests
    names = [*on_work.failed, *on_version.passed_names]
    if on_version.unnamed:
        names += on_work.not_loaded
    if not on_version.is_read:
        names = list(on_work.errors) if on_work.is_read else [WHOLE_CHECK]

    found = []
    has_run = not on_version.is_read or bool(on_version.unnamed)
    for name in dict.fromkeys([*names, *known]):
        holders = (path for path in proof.test_paths if mentions(text_at(path), name))
        file = known.get(name, Test("failed")).file or next(holders, "")
        has_run |= file in proof.test_paths
        if name in names and (error := failure(on_work, Finding(name, file))):
            lines = text_at(file or proof.test_paths[0]).splitlines()
            preamble = "" if file in old_files else _preamble(lines, known)
            found.append(Finding(name, file, error, _source(lines, name), preamble))

    written = [path for path in proof.test_paths if tests.check_files(reviewed).holds_tests(path)]
    if written and not (has_run or found):
        raise CannotCheck(f"the check did not run the reviewer's tests in {first_few(written, 3)}")

    if all(finding.file and finding.file not in old_files for finding in found):
        return found
    before = run(tests, work, proof.test_paths)
    return [
        finding
        for finding in found
        if not failure(before, finding)
        and (finding.test in on_work.errors or finding.test not in before.tests)
    ]


def _newly_broken(tests: Tests, version: Attempt, work: Attempt, start: Attempt) -> list[str]:
    """Tests of the start that the reviewer's version breaks, and the work did not."""
    broken = tests.broken(version, start)
    if broken is None:
        raise CannotCheck("it is not known whether the reviewer's version breaks old tests")
    if not broken:
        return []
    return sorted(broken.keys() - (tests.broken(work, start) or {}).keys())


def _invented_names(work: Attempt, start: Attempt, reviewed: Attempt, proof: Proof) -> IsInvented:
    """A name is invented if the reviewer's fix and tests share it, and nothing that was given has it."""

    def text_of(attempt: Attempt, paths: Sequence[str]) -> str:
        text_at = Files.of_attempt(attempt).text
        return "\n".join(f"{path}\n{text}" for path in paths if (text := text_at(path)))

    given = "\n".join([work.task, text_of(work, proof.fix_paths), text_of(start, proof.fix_paths)])
    fix = text_of(reviewed, proof.fix_paths)
    own_tests = text_of(reviewed, proof.test_paths)

    def why_not(names: Sequence[str]) -> str | None:
        for name in names:
            if _has_word(fix, name) and _has_word(own_tests, name) and not _has_word(given, name):
                return f"it needs `{name}`, a name that only the reviewer's version has"
        return None

    return why_not


def _missing_names(error: str) -> list[str]:
    without_suffix = re.sub(r"\.[cm]?[jt]sx?\b", "", error)
    return [found[found.lastindex or 0] for found in _MISSING_NAME.finditer(without_suffix)]


def _asked_for(finding: Finding) -> list[str]:
    return ["".join(groups) for groups in _ASKS_FOR_NAME.findall(finding.source)]


def _has_word(text: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text))
