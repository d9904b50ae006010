"""The results of one run of a check, and which tests regressed between two runs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

WHOLE_CHECK = "the check"  # stands for a test's name where no single test can be named
NO_LONGER_RUNS = "passed at the start, and is now skipped or missing"
_SEPARATOR = re.compile(r"::| > |\.")  # between a file, class or package and the tests in it


@dataclass
class SuiteResults:
    code: int | None = None  # the exit code; None after a time-out
    readable: bool = False  # whether a test runner's results were found. If not, only `code` counts.
    failed: dict[str, str] = field(default_factory=dict)  # a brief error for each failing test
    not_loaded: dict[str, str] = field(default_factory=dict)  # the same for files, classes and packages
    passed: int | None = None  # None if the runner does not count them
    passed_names: Sequence[str] | None = None  # None unless the runner names them all
    skipped: int = 0
    output: str = ""  # the last lines
    cannot_run: bool = False  # the command itself was not found

    @property
    def errors(self) -> dict[str, str]:
        return self.not_loaded | self.failed

    @property
    def all_passed(self) -> bool:
        return self.code == 0 and not self.errors  # a wrapper may lose the runner's exit code

    @property
    def any_passed(self) -> bool:
        if self.readable and self.passed is not None:
            return self.passed > 0 or self.code == 0
        return self.readable or self.code == 0


def combined(parts: Iterable[SuiteResults]) -> SuiteResults:
    """The results of several runners, or of several reports, as one."""
    parts = list(parts)
    whole = SuiteResults(readable=bool(parts), skipped=sum(part.skipped for part in parts))
    for part in parts:
        whole.failed |= part.failed
        whole.not_loaded |= part.not_loaded
    if parts and all(part.passed is not None for part in parts):
        whole.passed = sum(part.passed or 0 for part in parts)
    if parts and all(part.passed_names is not None for part in parts):
        whole.passed_names = [name for part in parts for name in part.passed_names or ()]
    return whole


def regressions(start: SuiteResults, now: SuiteResults) -> dict[str, str]:
    """The tests that passed in `start` and do not in `now`, each with a brief error."""
    if not start.any_passed:
        return {}
    if now.code is None:
        return {WHOLE_CHECK: "it timed out"}
    if start.readable and not now.readable:
        return {WHOLE_CHECK: f"the tests no longer run to their end: {now.output}"}
    if start.passed_names is None:
        found = _newly_failing(start, now)
    else:
        found = _failing_among(start.passed_names, now)
    found = found or _missing(start, now)
    if not found and start.code == 0 and now.code != 0 and not now.errors:
        return {WHOLE_CHECK: f"it exits with {now.code}: {now.output}"}
    return found


def _failing_among(names: Sequence[str], now: SuiteResults) -> dict[str, str]:
    found = {name: now.failed[name] for name in names if name in now.failed}
    if now.not_loaded:
        groups = {group for name in set(names) - set(now.passed_names or ()) for group in _groups(name)}
        found |= {group: error for group, error in now.not_loaded.items() if group in groups}
    return found


def _newly_failing(start: SuiteResults, now: SuiteResults) -> dict[str, str]:
    """Passing tests are not named, so a test is taken to have passed unless it failed or did not run."""
    before, after = start.errors, now.errors
    if start.passed is not None and now.passed is not None and start.not_loaded.keys() <= after.keys():
        # The start may have skipped tests, or stopped at its first failure. If every earlier pass and
        # every fix is in today's count, the new failures are of tests that did not run then.
        may_run_more = start.code != 0 or start.skipped > now.skipped
        if may_run_more and now.passed >= start.passed + len(start.failed.keys() - after.keys()):
            return {}
    return {
        name: error
        for name, error in after.items()
        if name not in before and start.not_loaded.keys().isdisjoint(_groups(name))
    }


def _missing(start: SuiteResults, now: SuiteResults) -> dict[str, str]:
    """Tests that pass no more, though they are not reported as failing."""
    if start.passed_names is not None and now.passed_names is not None:
        # Parameters are left out, since some differ in every run, such as a port or a random value.
        before, after = (
            Counter(name.partition("[")[0] for name in names)
            for names in (start.passed_names, now.passed_names)
        )
        gone = before - after
        not_loaded = {name: error for name, error in now.not_loaded.items() if name not in start.not_loaded}
        return not_loaded if gone and not_loaded else dict.fromkeys(gone, NO_LONGER_RUNS)
    if start.passed is not None and now.passed is not None and now.passed < start.passed:
        return {WHOLE_CHECK: f"{start.passed} tests passed at the start, and only {now.passed} pass now"}
    return {}


def _groups(name: str) -> set[str]:
    """The names of the files, classes and packages that may hold a test."""
    return {name[: found.start()] for found in _SEPARATOR.finditer(name)}
