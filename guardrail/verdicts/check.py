"""Run the policy's `check` on a state of the files, once for each state, and compare it with the start."""

import re
import shlex
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

from guardrail.attempts import Attempt, Context, Result, Verifier
from guardrail.attempts.verifiers import CheckRunner
from guardrail.errors import Held, InputError
from guardrail.rules.policy import Policy
from guardrail.trajectory.acts.paths import is_code_path
from guardrail.trajectory.verdict import Status
from guardrail.util.log import RunLog
from guardrail.util.redaction import Redactor
from guardrail.util.text import quote, shorten
from guardrail.verdicts import script
from guardrail.verdicts.detect import detect_check
from guardrail.verdicts.narrow import tests_near
from guardrail.verdicts.protected import check_files, holds_tests
from guardrail.verdicts.request import is_about
from guardrail.verdicts.results import WHOLE_CHECK, SuiteResults, regressions
from guardrail.verdicts.runners import read_results
from guardrail.workspace import Ran, Remote, Where, run_command
from guardrail.workspace.run_files import RunFiles
from guardrail.workspace.tree import Tree, difference, is_folder

NEAR_TESTS = "{tests}"
PROGRESS_SECONDS = 15.0
TESTS_IN_A_NOTE = 8
_NOT_INSTALLED = re.compile(r"^\S+: No module named pytest$|^bwrap: ", re.MULTILINE)
# Lines of a diff that can remove or skip a test from outside the test files, and leave the check green.
_MAY_HIDE_A_TEST = re.compile(
    r"^-.*(?:#\[[\w:]*test|>>> )|^\+.*(?:#\[ignore|#\[cfg|(?:pytest|unittest)\.(?:\w*skip|xfail)|SkipTest"
    r"|(?<![.\w])skip\(|[eE]xit\(|--deselect|--ignore)",
    re.MULTILINE,
)


def verifiers(context: Context) -> list[Verifier]:
    """One for each of the policy's checks."""
    made: list[Verifier] = []
    for name, given in context.policy.checks.items():
        command = given
        if given == "auto":
            command = context.cache.once("command", str, lambda: detect_check(context.files.where) or "")
        checker = Checker(
            context.policy, context.files, context.log, context.check_runner, command or None, given == "auto"
        )
        checker.prepare()
        made.append(partial(_verify, context, name, checker, {}))
    return made


def _verify(
    context: Context,
    name: str,
    checker: "Checker",
    by_environment: dict[str, dict[str, SuiteResults]],
    work: Attempt,
    start: Attempt,
) -> Result:
    if not checker.command:
        reason = "No tests were found. Set `check:` to your test command."
        return Result(name, "tests", "unchecked", reason=reason, skipped=True)
    if context.policy.counted_verdicts == {"regression"} and work.files_key == start.files_key:
        goes_back = any(action.goes_back for _, action in context.policy.actions())
        if not goes_back:
            return Result(name, "tests", "unchanged", command=checker.command, signals={"regression": False})

    began = time.monotonic()
    checker = replace(checker, files=work.files, results=by_environment.setdefault(work.environment, {}))
    found = checker.result(work.snapshot, start.snapshot)
    passes = found.passes
    regressed = None if found.timed_out else found.regressed
    findings = {}
    unsolved = None if passes is None else False
    if passes is False:
        findings["check_passes"] = f"The check {quote(checker.command or '')} fails:\n{found.failure}"
        if regressed or is_about(work.task, [], findings["check_passes"]):
            unsolved = True
            findings["unsolved"] = findings["check_passes"]
    if regressed:
        findings["regression"] = f"These tests passed at the start and fail now:\n{describe(dict(regressed))}"
    signals = {
        "check_passes": passes,
        "regression": None if regressed is None else bool(regressed),
        "unsolved": unsolved,
    }
    status: Status = "accepted"
    if context.rejects(signals):
        status = "rejected"
    elif all(signals.get(each) is None for each in context.policy.counted_verdicts):
        status = "unchecked"
    return Result(
        name,
        "tests",
        status,
        summary=next(reversed(findings.values()), ""),
        command=checker.command,
        seconds=time.monotonic() - began,
        new_failures=tuple(dict(regressed or ())),
        signals=signals,
        findings=findings,
        timed_out=found.timed_out,
        passes_start_tests=found.passes_start_tests,
        start_tests_passed=found.tests_passed,
    )


@dataclass
class Checker:
    """Runs the check for one run. A parallel branch has a copy with other `files` and the same `results`."""

    policy: Policy
    files: RunFiles
    log: RunLog
    runner: CheckRunner | None = None
    command: str | None = None
    is_auto: bool = False
    results: dict[str, SuiteResults] = field(default_factory=dict)  # by snapshot, then any narrowing
    original: Where | None = None  # the run's own workspace, which a branch's copy has links into

    def __post_init__(self) -> None:
        self.original = self.original or self.files.where

    def prepare(self) -> None:
        """At the start of a run: refuse a sandbox that does not work, and name an automatic check."""
        if self.policy.check_sandbox:
            self._require_sandbox()
        if self.is_auto and not self.command:
            why = "no tests were found, so the check is off; set `check:` to your test command"
            self.log.warn_once("check", "guardrail.no_check", why=why)
        elif self.is_auto:
            self.log.warn_once("auto", "guardrail.check_chosen", command=self.command)

    def result(self, snapshot: str | None, start: str | None) -> "CheckResult":
        """What the check says of a snapshot, beside the snapshot `start`. Both are None without snapshots."""
        return CheckResult(self, snapshot, start)

    def run(self, snapshot: str | None, tests: str = "", again: bool = False) -> SuiteResults:
        """The results on a snapshot, or on the present files. `tests` fills `{tests}` in the command."""
        if not self.command:
            return SuiteResults(cannot_run=True)
        workspace = self.files.workspace
        state = self.files.verdict_key(snapshot) or self.files.fingerprint(None)
        key = f"{state} {tests}".strip() + (" (again)" if again else "")
        if state and key in self.results:
            return self.results[key]
        command = self.command.replace(NEAR_TESTS, tests)
        self._raise_if_interrupted()
        with workspace.visiting(snapshot) if workspace and snapshot else nullcontext(), self._progress():
            ran = self._execute(self._script(command))
            output, reports = script.split_reports(ran.output, self.files.where)
        self._raise_if_interrupted()
        results = read_results(ran.code, Redactor().text(output), reports)  # before a key is cut short
        if not results.readable and ran.code:
            results.cannot_run = ran.code in (126, 127) or bool(_NOT_INSTALLED.search(results.output))
        if state:
            self.results[key] = results
        return results

    def warn_unknown(self, results: SuiteResults) -> None:
        """Warn once that these results give no verdict, and say why."""
        if results.cannot_run:
            why = f"the check cannot run, so its verdicts are unknown: {quote(results.output)}"
        else:
            why = "the check timed out at the start, so regressions are unknown; raise `check_timeout`"
        if self.command:
            self.log.warn_once("check", "guardrail.check_unknown", command=self.command, why=why)

    def _script(self, command: str) -> str:
        if self.policy.reads_single_tests:
            command = script.with_results(command)
        if self.policy.check_sandbox:
            return self._sandboxed(command, self.files.where)
        return script.without_keys(command) if self.is_auto else command

    def _sandboxed(self, command: str, where: Where | None) -> str:
        if isinstance(where, Remote) or isinstance(self.original, Remote):
            raise InputError("`check_sandbox` is for a local workspace; a check in a Remote one runs there")
        mounts = [
            Path(path).expanduser().absolute() for path in (*self.policy.check_mounts, self.original or ".")
        ]
        return script.sandboxed(command, Path(where or ".").absolute(), mounts)

    def _require_sandbox(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            ran = run_command(folder, self._sandboxed("true", folder), 60)
        if ran.code != 0:
            raise InputError(f"`check_sandbox` needs a working bubblewrap (bwrap): {quote(ran.output)}")

    def _execute(self, command: str) -> Ran:
        if self.runner:
            return self.runner(command, self.files.where, self.policy.check_timeout)
        if self.files.workspace:
            return self.files.workspace.run(command, self.policy.check_timeout)
        return self.files.commands.run(self.files.where, command, self.policy.check_timeout)

    @contextmanager
    def _progress(self) -> Iterator[None]:
        done, began = threading.Event(), time.monotonic()

        def report() -> None:
            while not done.wait(PROGRESS_SECONDS):
                seconds, limit = round(time.monotonic() - began), self.policy.check_timeout
                self.log.event("warning", "guardrail.check_running", seconds=seconds, timeout=limit)

        threading.Thread(target=report, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _raise_if_interrupted(self) -> None:
        if self.files.interrupted.is_set():
            raise Held("the run was interrupted")


@dataclass
class CheckResult:
    """The verdicts on one state of the files. Each runs the check only when first read. None is unknown."""

    checker: Checker
    snapshot: str | None
    start: str | None

    @cached_property
    def passes(self) -> bool | None:
        """Whether the check exits 0 on the files as they are."""
        return self._exits_zero(self._as_is)

    @cached_property
    def passes_start_tests(self) -> bool | None:
        """The same, with the tests and their settings as they were at the start."""
        return self._exits_zero(self._on_start_tests)

    @property
    def timed_out(self) -> bool:
        """Whether a check that has been run for this result timed out. This runs nothing."""
        runs = (vars(self).get(name) for name in ("_as_is", "_on_start_tests", "_at_start"))
        return any(run and run.code is None and not run.cannot_run for run in runs)

    @cached_property
    def regressed(self) -> tuple[tuple[str, str], ...] | None:
        """The tests that passed at the start and fail now, each with a brief error."""
        files = self.checker.files
        if not (self.checker.command and files.workspace and self.snapshot and self.start):
            return None
        if files.verdict_key(self._with_start_tests) == files.verdict_key(self.start) or self._is_green():
            return ()
        now, before = self._on_start_tests, self._at_start
        if before.cannot_run or before.code is None:
            self.checker.warn_unknown(before)
            return None
        found = regressions(before, now)
        if found and now.code is not None:  # a flaky test is not the agent's fault
            again = regressions(
                before, self.checker.run(self._with_start_tests, self._near_start_tests, again=True)
            )
            if WHOLE_CHECK not in again:
                found = (
                    again if WHOLE_CHECK in found else {name: found[name] for name in found if name in again}
                )
        return tuple(found.items())

    @cached_property
    def tests_passed(self) -> int:
        """How many of the start's tests pass. It ranks states, so it may be only a difference.

        A narrowed check gives the gain on the start. A runner that names only failures gives minus their
        number. A check with no results of single tests gives 1 if it passes.
        """
        if self._near_start_tests and self.start:
            return _passed(self._on_start_tests) - _passed(self._at_start)
        return _passed(self._on_start_tests)

    @cached_property
    def failure(self) -> str:
        """Why the check fails on the files as they are, in a few lines. Empty unless it does."""
        if self.passes is not False:
            return ""
        if self._as_is.code is None:
            return f"It timed out after {self.checker.policy.check_timeout:g} seconds."
        return describe(self._as_is.errors) or self._as_is.output or f"It exits with {self._as_is.code}."

    @cached_property
    def _as_is(self) -> SuiteResults:
        return self.checker.run(self.snapshot, self._near(self.snapshot))

    @cached_property
    def _on_start_tests(self) -> SuiteResults:
        if self._with_start_tests == self.snapshot:
            return self._as_is
        return self.checker.run(self._with_start_tests, self._near_start_tests)

    @cached_property
    def _at_start(self) -> SuiteResults:
        return self.checker.run(self.start, self._near_start_tests)

    @cached_property
    def _with_start_tests(self) -> str | None:
        """The snapshot, with the tests as they were at the start."""
        workspace, policy = self.checker.files.workspace, self.checker.policy
        if not (workspace and self.snapshot and self.start) or self.snapshot == self.start:
            return self.snapshot
        old = workspace.tree(self.start)
        protected = check_files(self.checker.command or "", policy.protect, old)
        if not any(map(protected, difference(old, workspace.tree(self.snapshot)))):
            return self.snapshot
        return workspace.graft(self.snapshot, self.start, protected)

    @cached_property
    def _near_start_tests(self) -> str:
        return self._near(self._with_start_tests)

    def _near(self, snapshot: str | None) -> str:
        workspace = self.checker.files.workspace
        if not (workspace and snapshot and NEAR_TESTS in (self.checker.command or "")):
            return ""
        tree = {path: entry for path, entry in workspace.tree(snapshot).items() if entry.kind == "file"}
        old = workspace.tree(self.start or snapshot)
        # A new file that is not code, such as a report that the check wrote, needs no test of its own.
        changed = [
            path
            for path in _changed_files(old, workspace.tree(snapshot))
            if path in old or is_code_path(path)
        ]
        return shlex.join(tests_near(changed, tree, lambda path: workspace.content(tree[path])))

    def _is_green(self) -> bool:
        """Whether one passing run shows that nothing regressed, so that the start need not be run."""
        workspace = self.checker.files.workspace
        assert workspace and self.snapshot and self.start and self._with_start_tests
        only_added = False  # a run with new tests beside the old ones will do, and may be needed anyway
        if self._with_start_tests != self.snapshot:
            old, new = workspace.tree(self._with_start_tests), workspace.tree(self.snapshot)
            only_added = all(holds_tests(path) and path not in old for path in _changed_files(old, new))
        green = (only_added and self._as_is.all_passed) or self._on_start_tests.all_passed
        return green and not _MAY_HIDE_A_TEST.search(workspace.diff(self.start, self._with_start_tests))

    def _exits_zero(self, results: SuiteResults) -> bool | None:
        if results.cannot_run:
            self.checker.warn_unknown(results)
            return None
        return results.code == 0


def describe(errors: Mapping[str, str]) -> str:
    """The first few failing tests as a list, one a line, from their `errors` by name."""
    lines = [f"- {shorten(name)}: {error}".rstrip(": ") for name, error in errors.items()]
    if len(lines) > TESTS_IN_A_NOTE:
        lines[TESTS_IN_A_NOTE:] = [f"- and {len(lines) - TESTS_IN_A_NOTE:,} more"]
    return "\n".join(lines)


def _changed_files(old: Tree, new: Tree) -> list[str]:
    return [path for path, entry in difference(old, new).items() if not is_folder(entry or old[path])]


def _passed(results: SuiteResults) -> int:
    if not results.readable:
        return int(results.code == 0)
    return -len(results.errors) if results.passed is None else results.passed
