"""The tests' verifier. It decides which runs of a check a verdict needs, and makes no more than those.

The files that a request starts from are tested once, and again only if their environment has changed. That is
what snapshots leave out: installed packages, built files, local settings and variables.
"""

import hashlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from guardrail.attempts import Attempt, Context, Result, Verifier
from guardrail.trajectory.acts.paths import is_code_path, is_prose
from guardrail.trajectory.verdict import CHECK_SIGNALS
from guardrail.verdicts.detect import AUTO, Project, find_linters
from guardrail.verdicts.evidence import Evidence
from guardrail.verdicts.linters import Linter
from guardrail.verdicts.narrow import Reach, may_change_compiler, may_read
from guardrail.verdicts.places import runs_alone, sandbox_for
from guardrail.verdicts.protected import CheckFiles, adds_focus, is_setting
from guardrail.verdicts.results import NO_LONGER_RUNS, WHOLE_CHECK, SuiteResults, moved_passes, regressions
from guardrail.verdicts.running import NEAR_TESTS, Runner, Running
from guardrail.verdicts.static import can_parse
from guardrail.workspace import CannotCheck, Sandbox

SLOW_SECONDS = 10.0  # in a suite that takes longer, the tests near the change go first
_NO_TESTS = "No tests were found. Set `check:` to your test command."


def verifiers(context: Context, start: Attempt) -> list[Verifier]:
    """One for each of the policy's checks, and for each linter that those find at the start."""
    found = [Linter(context, *command) for command in find_linters(context, start)]
    taken = {linter.name for linter in found if not linter.optional}
    checks = context.policy.checks.items()
    tests = [Tests(context, name, check) for name, check in checks if name not in taken]
    return [*tests, *found]


class Tests:
    """Verifies work by one check, which is a command or `auto`."""

    def __init__(self, context: Context, name: str = "tests", command: str = AUTO):
        self.name = name
        self._context = context
        self._check = command
        self._runner = Runner(context, name)
        self._start = Start(context, name, self._runner)
        self._began_with: Project | None = None  # kept so that no answer waits for it to be read again

    def begin(self, start: Attempt) -> None:
        old = self._project(start)
        if old.steps:
            self._began_with = old
            self._start.begin(old)
        else:
            self._context.log.warn_once("check", "guardrail.no_check", why=_NO_TESTS)

    def close(self) -> None:
        self._start.close()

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
        return self._runner.run(self._project(attempt), files, None)

    def broken(self, work: Attempt, start: Attempt) -> dict[str, str] | None:
        """What passed on `start` and does not on `work`, with each error. None if that cannot be told."""
        changed = list(work.changed_files(start) or ())
        evidence = self._gather(self._project(work), self._project(start), changed)
        if evidence.reason and not evidence.broken:
            return None
        return evidence.broken

    def __call__(self, work: Attempt, start: Attempt) -> Result:
        began = time.monotonic()
        new = self._project(work)
        old = self._began_with
        # The start that is tested late meets the environment that the agent has set up meanwhile.
        if not (old and old.attempt.snapshot == start.snapshot and self._start.has_begun(old)):
            old = self._project(start)
        if not (new.steps or old.steps):
            return Result(self.name, "tests", "unchecked", reason=_NO_TESTS, skipped=True)
        changed = list(work.changed_files(start) or ())
        if not changed and not self._tests_unchanged_work(new, old):
            passed = {"regression": False, "added_test_fails": False}
            return Result(self.name, "tests", "unchanged", command=new.command, signals=passed)

        try:
            result = self._gather(new, old, changed).result(self.name)
        except CannotCheck as error:
            signals = dict.fromkeys(CHECK_SIGNALS)
            result = Result(self.name, "tests", "unchecked", "", new.command, str(error), signals=signals)
        finally:
            self._context.progress.pop(self.name, None)
        if result.status == "unchecked":
            fields = {"command": result.command, "why": result.reason}
            self._context.log.warn_once("check", "guardrail.check_unknown", **fields)
        return replace(result, seconds=time.monotonic() - began)

    def _tests_unchanged_work(self, new: Project, old: Project) -> bool:
        """An answer that changed nothing, such as one to a question, seldom has to wait for the tests."""
        policy = self._context.policy
        ranks = any(action.goes_back for _, action in policy.actions())
        if ranks or policy.counted_verdicts & {"check_passes", "unsolved"}:
            return True
        return bool(self._start.known(old)) or self._start.packages_changed(new)

    def _gather(self, new: Project, old: Project, changed: list[str]) -> Evidence:
        evidence_of = partial(Evidence, self._context, old, new, changed)
        if not old.attempt.snapshot:
            now = self._runner.run(new, (), None)
            return evidence_of(None, now, now)
        check = self._check_files(old, None)
        if before := self._start_stands_for(new, old, changed, check):
            return evidence_of(before, before, before)

        old_files, new_files = self._narrowed(new, old, changed)
        # Tests may keep files that are meant not to parse.
        code = [path for path in filter(can_parse, changed) if not check.is_test_code(path)]
        to_parse = {path: old.files.text(path) for path in code if new.is_auto and path in new.files.paths}
        with ExitStack() as stack:
            if is_alone := runs_alone(self._context):
                before = self._start.wait(old, old_files)
                if not old_files and (early := self._near_tests_first(new, old, changed, before, None)):
                    return early
            else:
                self._start.run(old, old_files)

            as_start = (
                "jest" in self._runner.caches
                and not may_change_compiler(changed, new.files)
                and not self._start.packages_changed(new)
            )
            project = replace(new, to_parse=to_parse, compiles_as_start=as_start)
            work = self._runner.start(project, new_files, before)
            stack.callback(work.cancel)
            # The rest is done while the tests run, so that it adds nothing to the wait.
            work.wait_for_copy()
            work.poll()  # this thread would otherwise slow the one that starts them
            environment = self._start.environment(new)
            before = before or self._start.known(old, old_files)
            work.limit = self._runner.limit(before)
            if not (is_alone or old_files) and (
                early := self._near_tests_first(new, old, changed, before, work)
            ):
                return early
            before = before or self._start.wait(old, old_files)
            work.limit = self._runner.limit(before)
            self._runner.wait(work, before)
            as_is = replace(work.future.result(), environment=environment)

        evidence = self._with_old_tests(evidence_of(before, as_is, as_is), old_files)
        if not (new_files or evidence.flaky):
            self._start.remember(new, as_is)
        return replace(evidence, is_narrowed=bool(new_files))

    def _start_stands_for(
        self, new: Project, old: Project, changed: list[str], check: CheckFiles
    ) -> SuiteResults | None:
        """The start's results, if nothing that the check reads has changed."""
        if changed and (not all(map(is_prose, changed)) or may_read(changed, new.files, old.step_commands)):
            return None
        if any(map(check.is_test_code, changed)) or self._start.packages_changed(new):
            return None
        is_first_run = not self._start.has_begun(old)
        before = self._start.wait(old)
        if not before or (changed and before.has_unknown_runner):
            return None
        if is_first_run or not new.attempt.environment:
            return before
        # A command of the agent's may have cured a failure from outside the project.
        is_same = before.environment and before.environment == self._start.environment(new)
        if is_same and (changed or before.is_green):
            return before
        return None

    def _narrowed(self, new: Project, old: Project, changed: list[str]) -> tuple[list[str], list[str]]:
        """The test files for `{tests}` at the start and now, or none for the whole suite."""
        if NEAR_TESTS not in self._check or self._start.packages_changed(new):
            return [], []
        reachable = [path for path in changed if path in old.files.paths or is_code_path(path)]
        near = Reach(new.files).to_run(reachable)
        files = {*near, *Reach(old.files).all(changed)}
        at_start = sorted(files.intersection(old.files.paths))
        if not (near and at_start):
            return [], []
        if runs_alone(self._context):
            self.close()  # the start's run of the whole suite would hold up the rest
        return at_start, sorted(files.intersection(new.files.paths))

    def _near_tests_first(
        self,
        new: Project,
        old: Project,
        changed: list[str],
        before: SuiteResults | None,
        work: Running | None,
    ) -> Evidence | None:
        """In a slow suite, a regression near the change. `work` is the whole suite, if it runs meanwhile."""

        def is_work_done() -> bool:
            return bool(work and work.future.done())

        if not (before and before.seconds > SLOW_SECONDS):
            if not work:
                return None
            self._runner.wait(work, before, lambda: work.seconds > SLOW_SECONDS)
        if is_work_done() or (before and not before.test_files):
            return None
        check = self._check_files(old, before)
        if any(path in old.files.paths and check.is_part(path, new.files) for path in changed):
            return None
        near = Reach(old.files, check.holds_tests).direct(changed)
        if not near or len(near) >= sum(map(check.holds_tests, old.files.paths)):
            return None

        def run(project: Project) -> SuiteResults | None:
            running = self._runner.start(project, sorted(near), before)
            if before and not work:
                running.limit = before.seconds / 10  # with no run beside it, it adds to the wait
            try:
                self._runner.wait(running, before, is_work_done)
                if not running.future.done():
                    return None
                return running.future.result()
            finally:
                running.cancel()

        now = run(new)
        if not now or not (now.errors or not (now.is_green or now.timed_out)):
            return None
        # The start is run in the same way, since a test may need others to have run before it.
        alone = run(old)
        if not (alone and (found := regressions(alone, now)) and (again := run(new))):
            return None
        broken = {name: error for name, error in regressions(alone, again).items() if name in found}
        evidence = Evidence(self._context, old, new, changed, alone, now, now, broken, is_narrowed=True)
        return evidence if evidence.broken else None

    def _with_old_tests(self, evidence: Evidence, files: list[str]) -> Evidence:
        """Find what broke, also under the tests as they were at the start, and confirm it."""
        old = evidence.old
        new = evidence.new
        as_is = evidence.as_is
        before = evidence.before
        if not (before and old.steps) or (before.is_read and not before.tests and not before.unnamed):
            return evidence  # there were no tests

        def run(project: Project, only: Collection[str] = ()) -> SuiteResults:
            return self._runner.run(project, only or files, before)

        def put_back(paths: list[str]) -> Project:
            return self._project(new.attempt.with_paths_from(old.attempt, set(paths).__contains__))

        check = self._check_files(old, before)
        followers = check.following_a_move(evidence.changed, new.files)
        moved = check.moved_settings(evidence.changed, new.files) if followers else set()
        rest = [path for path in evidence.changed if path not in moved]
        tests = [path for path in rest if check.is_test_code(path) and path not in followers]
        settings = [path for path in rest if check.changes_settings(path, new.files)]
        edited = [path for path in tests if path in old.files.paths or is_setting(path)]
        # New tests beside the old ones call for no run of their own, as long as the runner names each.
        is_named = as_is.is_read and not as_is.unnamed
        is_unclear = as_is.timed_out or not (is_named or as_is.is_green)
        project = new
        now = as_is
        if edited or settings or (tests and is_unclear):
            project = put_back([*tests, *settings])
            now = run(project)
        found = regressions(before, now)
        for name in moved_passes(before, now):
            # Go and Rust name a test after its package or module, and give no file.
            file = before.tests[name].file
            if file in followers or (not file and found.get(name) == NO_LONGER_RUNS):
                found.pop(name, None)

        limit = self._runner.limit(before)
        if now.timed_out and not found and not before.timed_out and limit > 2 * before.seconds + 1:
            if before.has_evidence:
                found[WHOLE_CHECK] = (
                    f"it timed out after {limit:g} s, and took {before.seconds:.0f} s at first"
                )
            return replace(evidence, on_old_tests=now, found=found)

        flaky: list[str] = []
        if found and settings:
            # The work may need its new settings. They excuse only a test that is seen to pass under them.
            again = run(put_back(tests)) if edited else as_is
            passing = set(again.passed_names)
            if again.unnamed and not regressions(before, again):
                passing.update(found)
            found = {name: error for name, error in found.items() if name not in passing}
            if not found:
                now = again
        if found:
            found, flaky = _confirmed(found, before, partial(run, project))

        # A file that was put back may be code after all, and an edit may have broken a test.
        if not found and (now is not as_is or settings):
            failing = regressions(before, as_is, with_missing=False)
            if failing := {name: failing[name] for name in failing if name in before.tests or not tests}:
                found, flaky = _confirmed(failing, before, partial(run, new))

        # A test may be removed on purpose, but nobody means to leave the others switched off.
        focused = [path for path in tests if adds_focus(old.files.text(path), new.files.text(path))]
        if focused and not found:
            lost = regressions(before, as_is).keys() - {*flaky, *moved_passes(before, as_is)}
            if found := dict.fromkeys(sorted(lost), f"it no longer runs, since {focused[0]} has `.only`"):
                now = as_is
        return replace(evidence, on_old_tests=now, found=found, flaky=flaky)

    def _check_files(self, old: Project, before: SuiteResults | None) -> CheckFiles:
        collected: Collection[str] = ()
        if before and NEAR_TESTS not in self._check and not before.timed_out:  # then it has all of them
            collected = before.test_files
        return CheckFiles(old.step_commands, self._context.policy.protect, old.files, collected)

    def _project(self, attempt: Attempt) -> Project:
        return Project.of(self._context, attempt, self._check)


def _confirmed(
    found: dict[str, str], before: SuiteResults, run: Callable[[Collection[str]], SuiteResults]
) -> tuple[dict[str, str], list[str]]:
    """The regressions that a second run has too, and the flaky tests, which are not the agent's fault."""
    if before.seconds > SLOW_SECONDS and found.keys() <= before.tests.keys():
        files = {before.tests[name].file for name in found}
        # If they pass by themselves, they may still fail after the other tests.
        if "" not in files and not found.keys().isdisjoint(run(sorted(files)).errors):
            return found, []

    again = run(())
    second = regressions(before, again)
    if again.timed_out:
        second = dict.fromkeys(found.keys() - set(again.passed_names), "")
    # Other tests that fail in their place are a race that the work brought, or one fault in two forms.
    confirmed = {name: error for name, error in found.items() if name in second} or second
    return confirmed, [name for name in found if name not in confirmed and name != WHOLE_CHECK]


_RECENT_KEPT = 8
# What running tests or tools leaves behind, and no test reads.
_LEFT_BEHIND = re.compile(
    r"\.git|__pycache__|\.\w+_cache|\.cache|\.coverage.*|coverage|htmlcov|\.nyc_output|\.hypothesis|\.vite.*"
    r"|target|\.guardrail.*|\.claude|.*\.(?:log|jsonl|tsbuildinfo)"
)


class Start:
    """The results of the check `name` on the start, `old`: of all its tests, or of some test `files`."""

    def __init__(self, context: Context, name: str, runner: Runner):
        self._context = context
        self._name = name
        self._runner = runner
        self._started: set[str] = set()  # the keys of its own among the cache's pending runs
        self._lock = threading.RLock()
        self._packages: str | None = None  # as they were when the request began
        self._root: Path | None = None  # of a project whose environment can be seen from here
        if context.checks_locally(context.files.where):
            self._root = context.files.root

    def begin(self, old: Project) -> None:
        """Test it in the background, before the agent can change what it depends on."""
        workspace = old.attempt.files.workspace
        # In a container, or through the user's runner, it could get in the agent's way.
        if not (self._root and workspace and old.attempt.snapshot):
            return
        self._packages = _installed(self._root, old)
        # An earlier state, as under `guardrail check`, meets the environment as the work has left it.
        if running := self.run(old, agent_works=workspace.snapshot() == old.attempt.snapshot):
            running.wait_for_copy()  # a larger environment is copied while the model writes its first reply

    def close(self) -> None:
        with self._lock:
            starts = [self._context.cache.pending.pop(key, None) for key in self._started]
            self._started.clear()
        for running in filter(None, starts):
            running.cancel()

    def known(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        return self._context.cache.get(self._key(old, files), SuiteResults)

    def has_begun(self, old: Project) -> bool:
        cache = self._context.cache
        return self._key(old) in cache.values or self._key(old) in cache.pending

    def run(self, old: Project, files: Collection[str] = (), agent_works: bool = False) -> Running | None:
        """The run that gives the results, or None if they are known."""
        cache = self._context.cache
        key = self._key(old, files)

        def keep(results: SuiteResults) -> None:
            results.environment = environment
            results.packages_changed |= self.packages_changed(old)
            results.is_late = results.packages_changed or not agent_works
            cache.once(key, SuiteResults, lambda: results)
            if not (files or results.packages_changed):
                self.remember(old, results)
            if agent_works:
                self._announce(old, results)

        with self._lock:
            if key in cache.values:
                return None
            if key not in cache.pending:
                environment = self.environment(old)
                if not files and (earlier := cache.recent.get(self._recent_key(old, environment))):
                    keep(replace(earlier))
                    return None
                cache.pending[key] = self._runner.start(old, files, None, agent_works, keep)
                self._started.add(key)
            running: Running = cache.pending[key]
            return running

    def wait(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        """None if the start cannot be tested, where the present files may still be."""
        running = self.run(old, files)
        if not running:
            return self.known(old, files)
        try:
            self._runner.wait(running, None)
            return running.future.result()
        except CannotCheck:
            return None
        except BaseException:
            self.close()
            raise

    def remember(self, project: Project, results: SuiteResults) -> None:
        """Keep results for a later request that starts from these files and this environment."""
        if results.environment and results.has_evidence and not results.timed_out:
            recent = self._context.cache.recent
            recent[self._recent_key(project, results.environment)] = replace(results, syntax_errors={})
            for key in list(recent)[:-_RECENT_KEPT]:
                recent.pop(key, None)

    def environment(self, project: Project) -> str:
        """A hash of the whole environment, or nothing if it cannot be seen."""
        if not self._root:
            return ""
        variables = [f"{name}={value}" for name, value in sorted(os.environ.items())]
        files = _entries(self._root, "", project.files.paths, depth=40)
        return _hash([_installed(self._root, project), *variables, *files])

    def packages_changed(self, project: Project) -> bool:
        """Whether a package manager has installed, upgraded or removed something since the request began."""
        return bool(self._root and self._packages and _installed(self._root, project) != self._packages)

    def _announce(self, old: Project, results: SuiteResults) -> None:
        evidence = Evidence(self._context, old, old, [], results, results, results)
        summary = evidence.reason or evidence.counts()
        fields = {"check": self._name, "command": old.command, "summary": summary}
        if evidence.reason:
            self._context.log.warn_once("check", "guardrail.check_ready", **fields, works=False)
        else:
            self._context.log.event("info", "guardrail.check_ready", **fields, works=True)

    def _key(self, old: Project, files: Collection[str] = ()) -> str:
        return " ".join(["start", self._name, str(old.attempt.snapshot), *files])

    def _recent_key(self, project: Project, environment: str) -> str:
        policy = self._context.policy
        sandbox = (policy.check_sandbox, policy.check_network, policy.check_env, policy.check_mounts)
        return repr((self._root, project.attempt.snapshot, project.steps, sandbox, environment))


def _installed(root: Path, project: Project) -> str:
    """A quick hash of the installed packages."""
    folders = set()
    for member in project.members:
        if member.kind == "node":
            folders.add(root / member.folder / "node_modules")
        elif member.environment or member.kind == "python":
            folders.update(member.site_packages(root))
    return _hash(entry for folder in sorted(folders) for entry in _entries(folder, "", (), depth=2))


def _entries(folder: Path | str, prefix: str, captured: Collection[str], depth: int) -> Iterator[str]:
    """A line for each file under `folder` but the `captured` ones, which differs once it is written."""
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in sorted(listing, key=lambda entry: entry.name):
            path = prefix + entry.name
            if path in captured or _LEFT_BEHIND.fullmatch(entry.name):
                continue
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ino}"
            elif depth > 1:
                yield from _entries(entry.path, f"{path}/", captured, depth - 1)


def _hash(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:16]
