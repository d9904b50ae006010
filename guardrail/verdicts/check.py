"""The tests' verifier. It decides which runs of a check a verdict needs, and makes no more than those."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from guardrail.attempts import Attempt, Context, Result, Verifier
from guardrail.errors import Held
from guardrail.trajectory.acts.paths import is_code_path
from guardrail.util.text import count
from guardrail.verdicts import changes, linters
from guardrail.verdicts.detect import AUTO
from guardrail.verdicts.evidence import Evidence
from guardrail.verdicts.narrow import Reach, is_prose, may_read
from guardrail.verdicts.places import runs_alone, sandbox_for
from guardrail.verdicts.protected import CheckFiles, is_setting
from guardrail.verdicts.results import WHOLE_CHECK, SuiteResults, regressions
from guardrail.verdicts.running import Project, Running
from guardrail.verdicts.suite import NEAR_TESTS
from guardrail.workspace import CannotCheck, Remote, Sandbox
from guardrail.workspace.tree import difference, is_folder

SLOW_SECONDS = 10.0  # in a suite that takes longer, the tests near the change go first
PROGRESS_SECONDS = 5.0
LONGEST_START = 900.0  # seconds, unless the policy sets `check_timeout`
_WAIT_FOR_A_COPY = 2.0  # seconds; a larger environment is copied while the model writes its first reply
_NO_TESTS = "No tests were found. Set `check:` to your test command."

# The latest results of this process, for a request that starts where the last one ended.
_recent: dict[str, SuiteResults] = {}
_RECENT_KEPT = 8


def verifiers(context: Context, start: Attempt) -> list[Verifier]:
    """One for each of the policy's checks, and for each linter that `auto` finds at the start."""
    project = Project.of(context, start, "true")
    found = linters.verifiers(context, project.files, project.members)
    taken = {linter.name for linter in found}
    checks = context.policy.checks.items()
    tests = [Tests(context, name, check) for name, check in checks if check == AUTO or name not in taken]
    return [*tests, *found]


class Tests:
    """Verifies work by one check, which is a command or `auto`."""

    def __init__(self, context: Context, name: str = "tests", command: str = AUTO):
        self.name = name
        self._context = context
        self._check = command
        self._started: set[str] = set()  # the keys of its own among the cache's pending runs
        self._turns: dict[int, threading.Lock] = defaultdict(threading.Lock)  # by workspace
        self._lock = threading.RLock()
        self._packages: str | None = None  # as they were when the request began

    def begin(self, start: Attempt) -> None:
        """Test the start in the background, before the agent can change what it depends on."""
        project = self._project(start)
        if not project.steps:
            self._context.log.warn_once("check", "guardrail.no_check", why=_NO_TESTS)
            return
        # In a container, or through the user's runner, it could get in the agent's way.
        if not start.snapshot or not self._root or self._context.check_runner:
            return
        self._packages = changes.installed(self._root, project.members)
        # An earlier state, as under `guardrail check`, meets the environment as the work has left it.
        workspace = start.files.workspace
        is_present = bool(workspace and workspace.snapshot() == start.snapshot)
        if running := self._start_run(project, agent_works=is_present):
            running.has_place.wait(_WAIT_FOR_A_COPY)

    def close(self) -> None:
        with self._lock:
            starts = [self._context.cache.pending.pop(key, None) for key in self._started]
            self._started.clear()
        for running in filter(None, starts):
            running.cancel()

    def command(self, attempt: Attempt) -> str:
        """What the check runs on an attempt's files. Empty if `auto` finds no tests."""
        return self._project(attempt).command

    def check_files(self, attempt: Attempt) -> CheckFiles:
        """Tells an attempt's tests and their settings from its code."""
        return self._check_files(self._project(attempt), None)

    def sandbox(self, attempt: Attempt) -> Sandbox | None:
        return sandbox_for(self._context, self._project(attempt).members)

    def run(self, attempt: Attempt, files: Collection[str] = ()) -> SuiteResults:
        """Run the check once more. Given test `files`, a runner that can be told so runs only those."""
        return self._run(self._project(attempt), files, self._limit(None))

    def broken(self, work: Attempt, start: Attempt) -> dict[str, str] | None:
        """What passed on `start` and does not on `work`, with each error. None if that cannot be told."""
        evidence = self._gather(self._project(work), self._project(start))
        return None if evidence.reason and not evidence.broken else evidence.broken

    def __call__(self, work: Attempt, start: Attempt) -> Result:
        began = time.monotonic()
        new = self._project(work)
        old = self._project(start)
        if not (new.steps or old.steps):
            return Result(self.name, "tests", "unchecked", reason=_NO_TESTS, skipped=True)
        if self._needs_no_run(new, old):
            return Result(self.name, "tests", "unchanged", command=new.command, signals={"regression": False})
        try:
            result = self._gather(new, old).result(self.name)
        except CannotCheck as error:
            signals = dict.fromkeys(("check_passes", "regression", "unsolved"))
            result = Result(self.name, "tests", "unchecked", "", new.command, str(error), signals=signals)
        finally:
            self._context.progress.pop(self.name, None)
        if result.status == "unchecked":
            fields = {"command": result.command, "why": result.reason}
            self._context.log.warn_once("check", "guardrail.check_unknown", **fields)
        return replace(result, seconds=time.monotonic() - began)

    def _needs_no_run(self, new: Project, old: Project) -> bool:
        """An answer that changed nothing, such as one to a question, does not wait for the tests."""
        policy = self._context.policy
        ranks = any(action.goes_back for _, action in policy.actions())
        if ranks or policy.counted_verdicts & {"check_passes", "unsolved"} or _changed(old, new):
            return False
        return not self._packages_changed(new) and not self._known_start(old)

    def _gather(self, new: Project, old: Project) -> Evidence:
        changed = _changed(old, new)
        if not old.attempt.snapshot:
            now = self._run(new, (), self._limit(None))
            return Evidence(self._context, old, new, changed, None, now, now)
        if before := self._stands_for_the_work(new, old, changed):
            return Evidence(self._context, old, new, changed, before, before, before)

        with ExitStack() as stack:
            old_files, new_files = self._narrowed(new, old, changed)
            work = None
            if runs_alone(self._context):
                self._wait_for_start(old, old_files)
            else:
                self._start_run(old, old_files)
                work = self._spawn(new, new_files, self._limit(self._known_start(old, old_files)))
                stack.callback(work.cancel)
            if not old_files and (early := self._near_tests_first(new, old, changed, work)):
                return early
            if not work:
                work = self._spawn(new, new_files, self._limit(self._known_start(old, old_files)))
                stack.callback(work.cancel)

            environment = self._environment(new)
            before = self._wait_for_start(old, old_files)
            limit = self._limit(before)
            work.limit = limit
            as_is = replace(self._wait(work, before), environment=environment)
        evidence = Evidence(self._context, old, new, changed, before, as_is, as_is)
        evidence = self._with_old_tests(replace(evidence, is_narrowed=bool(new_files)), old_files, limit)
        if not (new_files or evidence.flaky):
            self._remember(new, as_is)
        return evidence

    def _stands_for_the_work(self, new: Project, old: Project, changed: list[str]) -> SuiteResults | None:
        """The start's results, if nothing that the check reads has changed."""
        commands = " ".join(step.command for step in old.steps)
        if changed and (not all(map(is_prose, changed)) or may_read(changed, new.files, commands)):
            return None
        if any(map(self._check_files(old, None).is_test_code, changed)) or self._packages_changed(new):
            return None
        is_first_run = not (self._known_start(old) or self._key(old) in self._context.cache.pending)
        before = self._wait_for_start(old)
        if not before or (changed and before.has_unknown_runner):
            return None
        if is_first_run or not new.attempt.environment:
            return before
        # A command of the agent's may have cured a failure from outside the project.
        is_same = before.environment and before.environment == self._environment(new)
        return before if is_same and (changed or before.is_green) else None

    def _narrowed(self, new: Project, old: Project, changed: list[str]) -> tuple[list[str], list[str]]:
        """The test files for `{tests}` at the start and now, or none for the whole suite."""
        if NEAR_TESTS not in self._check or self._packages_changed(new):
            return [], []
        near = Reach(new.files).to_run(
            [path for path in changed if path in old.files.paths or is_code_path(path)]
        )
        files = {*near, *Reach(old.files).all(changed)}
        at_start = sorted(files.intersection(old.files.paths))
        if not (near and at_start):
            return [], []
        if runs_alone(self._context):
            self.close()  # the start's run of the whole suite would hold up the rest
        return at_start, sorted(files.intersection(new.files.paths))

    def _near_tests_first(
        self, new: Project, old: Project, changed: list[str], work: Running | None
    ) -> Evidence | None:
        """In a slow suite, a regression near the change. `work` is the whole suite, if it runs meanwhile."""
        before = self._known_start(old)
        if not (before and before.seconds > SLOW_SECONDS):
            if not work:
                return None
            self._wait_until(work, before, lambda: work.seconds > SLOW_SECONDS)
        check = self._check_files(old, before)
        if (work and work.future.done()) or (before and not before.test_files):
            return None
        if any(path in old.files.paths and check.is_part(path, new.files) for path in changed):
            return None
        near = Reach(old.files, check.holds_tests).direct(changed)
        if not near or len(near) >= sum(map(check.holds_tests, old.files.paths)):
            return None
        limit = self._limit(before)
        if before and not work:
            limit = before.seconds / 10  # with no run beside it, it adds to the wait

        def run(project: Project) -> SuiteResults | None:
            running = self._spawn(project, sorted(near), limit)
            try:
                self._wait_until(running, before, lambda: bool(work and work.future.done()))
                return running.future.result() if running.future.done() else None
            finally:
                running.cancel()

        # The start is run in the same way, since a test may need others to have run before it.
        now = run(new)
        alone = run(old) if now and (now.errors or not (now.is_green or now.timed_out)) else None
        found = regressions(alone, now) if alone and now else {}
        again = run(new) if found else None
        if not (alone and now and again):
            return None
        broken = {name: error for name, error in regressions(alone, again).items() if name in found}
        evidence = Evidence(self._context, old, new, changed, alone, now, now, broken, is_narrowed=True)
        return evidence if evidence.broken else None

    def _with_old_tests(self, evidence: Evidence, files: list[str], limit: float) -> Evidence:
        """Find what broke, also under the tests as they were at the start, and confirm it."""
        old = evidence.old
        new = evidence.new
        as_is = evidence.as_is
        before = evidence.before
        if not (before and old.steps) or (before.is_read and not before.tests and not before.unnamed):
            return evidence  # there were no tests

        def run(project: Project, only: Collection[str] = ()) -> SuiteResults:
            return self._run(project, only or files, limit, before)

        check = self._check_files(old, before)
        tests = [path for path in evidence.changed if check.is_test_code(path)]
        settings = [path for path in evidence.changed if check.changes_settings(path, new.files)]
        edited = [path for path in tests if path in old.files.paths or is_setting(path)]
        # New tests beside the old ones call for no run of their own, as long as the runner names each.
        is_named = as_is.is_read and not as_is.unnamed
        is_unclear = as_is.timed_out or not (is_named or as_is.is_green)
        project = new
        now = as_is
        if edited or settings or (tests and is_unclear):
            project = self._put_back(new, old, [*tests, *settings])
            now = run(project)
        found = regressions(before, now)

        if now.timed_out and not found and not before.timed_out and limit > 2 * before.seconds + 1:
            hangs = {WHOLE_CHECK: f"it timed out after {limit:g} s, and took {before.seconds:.0f} s at first"}
            return replace(evidence, on_old_tests=now, found=hangs if before.has_evidence else {})

        flaky: list[str] = []
        if found and settings:
            # The work may need its new settings. They excuse only a test that is seen to pass under them.
            again = run(self._put_back(new, old, tests)) if edited else as_is
            passing = set(again.passed_names)
            if again.unnamed and not regressions(before, again):
                passing.update(found)
            found = {name: error for name, error in found.items() if name not in passing}
            if not found:
                now = again
        if found:
            found, flaky = _confirmed(found, before, partial(run, project))

        # A file that was put back may be code after all, and an edit may have broken a test.
        if now is not as_is or settings:
            failing = regressions(before, as_is, with_missing=False)
            failing = {name: failing[name] for name in failing if name in before.tests or not tests}
            if failing and not found:
                found, flaky = _confirmed(failing, before, partial(run, new))
        return replace(evidence, on_old_tests=now, found=found, flaky=flaky)

    def _check_files(self, old: Project, before: SuiteResults | None) -> CheckFiles:
        commands = " ".join(step.command for step in old.steps)
        is_whole = before and NEAR_TESTS not in self._check and not before.timed_out
        collected = before.test_files if before and is_whole else ()
        return CheckFiles(commands, self._context.policy.protect, old.files, collected)

    def _put_back(self, new: Project, old: Project, paths: Collection[str]) -> Project:
        workspace = new.attempt.files.workspace
        if not paths:
            return new
        assert workspace and new.attempt.snapshot and old.attempt.snapshot
        snapshot = workspace.with_paths_from(
            new.attempt.snapshot, old.attempt.snapshot, set(paths).__contains__
        )
        return self._project(replace(new.attempt, snapshot=snapshot))

    # The start's run

    def _key(self, old: Project, files: Collection[str] = ()) -> str:
        return " ".join(["start", self.name, str(old.attempt.snapshot), *files])

    def _known_start(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        return self._context.cache.get(self._key(old, files), SuiteResults)

    def _start_run(
        self, old: Project, files: Collection[str] = (), agent_works: bool = False
    ) -> Running | None:
        """The run that gives the start's results, or None if they are known."""
        key = self._key(old, files)
        with self._lock:
            pending: dict[str, Running] = self._context.cache.pending
            if key in self._context.cache.values:
                return None
            if key in pending:
                return pending[key]
            environment = self._environment(old)
            is_late = not agent_works
            if not files and (known := _recent.get(self._recent_key(old, environment))):
                self._keep_start(key, old, replace(known, is_late=is_late), agent_works)
                return None

            def keep(results: SuiteResults) -> SuiteResults:
                results.environment = environment
                results.packages_changed |= self._packages_changed(old)
                results.is_late = is_late or results.packages_changed
                self._keep_start(key, old, results, agent_works)
                if not (files or results.packages_changed):
                    self._remember(old, results)
                return results

            pending[key] = self._spawn(old, files, self._limit(None), agent_works, keep)
            self._started.add(key)
            return pending[key]

    def _keep_start(self, key: str, old: Project, results: SuiteResults, announce: bool) -> None:
        self._context.cache.once(key, SuiteResults, lambda: results)
        if announce:
            evidence = Evidence(self._context, old, old, [], results, results, results)
            works = not evidence.reason
            summary = evidence.reason or evidence.counts()
            fields = {"check": self.name, "command": old.command, "summary": summary, "works": works}
            if works:
                self._context.log.event("info", "guardrail.check_ready", **fields)
            else:
                self._context.log.warn_once("check", "guardrail.check_ready", **fields)

    def _wait_for_start(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        """None if the start cannot be tested, where the present files may still be."""
        running = self._start_run(old, files)
        try:
            return self._wait(running, None) if running else self._known_start(old, files)
        except CannotCheck:
            return None
        except BaseException:
            self.close()
            raise

    def _remember(self, project: Project, results: SuiteResults) -> None:
        if results.environment and results.has_evidence and not results.timed_out:
            _recent[self._recent_key(project, results.environment)] = results
            for key in list(_recent)[:-_RECENT_KEPT]:
                _recent.pop(key, None)

    def _recent_key(self, project: Project, environment: str) -> str:
        policy = self._context.policy
        sandbox = (policy.check_sandbox, policy.check_network, policy.check_env, policy.check_mounts)
        return repr((self._root, project.attempt.snapshot, project.steps, sandbox, environment))

    # What snapshots leave out

    @property
    def _root(self) -> Path | None:
        where = self._context.files.where
        return None if isinstance(where, Remote) else Path(where or ".").expanduser().absolute()

    def _environment(self, project: Project) -> str:
        if not self._root or self._context.check_runner:
            return ""
        return changes.left_out(self._root, project.members, project.files.paths)

    def _packages_changed(self, project: Project) -> bool:
        if not (self._root and self._packages):
            return False
        return changes.installed(self._root, project.members) != self._packages

    # Running

    def _project(self, attempt: Attempt) -> Project:
        return Project.of(self._context, attempt, self._check)

    def _limit(self, before: SuiteResults | None) -> float:
        """The time for a run: what the policy sets, or else what the start's own time calls for."""
        policy = self._context.policy
        if "check_timeout" in policy.model_fields_set:
            return policy.check_timeout
        if not before or before.timed_out:
            return LONGEST_START
        return max(policy.check_timeout, 3 * before.seconds)

    def _spawn(
        self,
        project: Project,
        files: Collection[str],
        limit: float,
        agent_works: bool = False,
        then: Callable[[SuiteResults], SuiteResults] = lambda results: results,
    ) -> Running:
        if project.attempt.files.interrupted.is_set():
            raise Held("the run was interrupted")
        turn = self._turns[id(project.attempt.files)] if runs_alone(self._context) else nullcontext()
        return Running(self._context, project, turn, limit, files, agent_works, then)

    def _run(
        self, project: Project, files: Collection[str], limit: float, before: SuiteResults | None = None
    ) -> SuiteResults:
        running = self._spawn(project, files, limit)
        try:
            return self._wait(running, before)
        finally:
            running.cancel()

    def _wait(self, running: Running, before: SuiteResults | None) -> SuiteResults:
        self._wait_until(running, before, lambda: False)
        return running.future.result()

    def _wait_until(self, running: Running, before: SuiteResults | None, enough: Callable[[], bool]) -> None:
        """Wait for a run to end or for `enough`, and say meanwhile how far it is."""
        told = time.monotonic()
        while not (running.poll() or enough()):
            if self._context.files.interrupted.is_set():
                break
            seconds = round(running.seconds)
            expected = round(before.seconds) if before and not before.timed_out else None
            tests = (
                count(len(before.tests) + before.unnamed, "test")
                if before and before.is_read
                else "the tests"
            )
            summary = f"Running {tests}: {seconds} s" + (f" of about {expected} s" if expected else "")
            self._context.progress[self.name] = summary
            if time.monotonic() - told >= PROGRESS_SECONDS:
                told = time.monotonic()
                fields = {"check": self.name, "seconds": seconds, "expected": expected, "summary": summary}
                self._context.log.event("warning", "guardrail.check_running", **fields)
        if self._context.files.interrupted.is_set():
            raise Held("the run was interrupted")


def _confirmed(
    found: dict[str, str], before: SuiteResults, run: Callable[[Collection[str]], SuiteResults]
) -> tuple[dict[str, str], list[str]]:
    """The regressions that a second run has too, and the flaky tests, which are not the agent's fault."""
    holders = {before.tests[name].file if name in before.tests else "" for name in found}
    runs_few = before.seconds > SLOW_SECONDS and "" not in holders
    # If they pass by themselves, they may still fail after the other tests.
    if runs_few and not found.keys().isdisjoint(run(sorted(holders)).errors):
        return found, []

    again = run(())
    second = regressions(before, again)
    if again.timed_out:
        second = dict.fromkeys(found.keys() - set(again.passed_names), "")
    # Other tests that fail in their place are a race that the work brought, or one fault in two forms.
    confirmed = {name: error for name, error in found.items() if name in second} or second
    return confirmed, [name for name in found if name not in confirmed and name != WHOLE_CHECK]


def _changed(old: Project, new: Project) -> list[str]:
    """The paths that differ, other than folders."""
    workspace = new.attempt.files.workspace
    if not (workspace and old.attempt.snapshot and new.attempt.snapshot):
        return []
    before = workspace.tree(old.attempt.snapshot)
    found = difference(before, workspace.tree(new.attempt.snapshot))
    return sorted(path for path, entry in found.items() if not is_folder(entry or before[path]))
