"""What the runs of a check show of the work, and whether they could have shown a break."""

import posixpath
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from guardrail.attempts import Context, Result
from guardrail.rules.policy import presets
from guardrail.trajectory.acts.paths import is_code_path, is_prose
from guardrail.trajectory.verdict import Status
from guardrail.util.text import count, first_few, printable, quote, shorten
from guardrail.verdicts.detect import Project
from guardrail.verdicts.linter_tools import TSC, declared_commands, tool_of
from guardrail.verdicts.narrow import Reach, untested
from guardrail.verdicts.places import Hidden, joined_lines
from guardrail.verdicts.projects import lookup
from guardrail.verdicts.protected import holds_tests, rewrites_inline_test
from guardrail.verdicts.request import is_about, wants_failing_test
from guardrail.verdicts.results import (
    WHOLE_CHECK,
    Ended,
    SuiteResults,
    fixed,
    groups,
    moved_failures,
    moved_passes,
    new_failures,
    regressions,
)
from guardrail.verdicts.static import (
    broken_imports,
    doubts_of_files,
    doubts_of_packages,
    new_conflicts,
    package_to_install,
)

TESTS_IN_A_NOTE = 8
ERROR_LENGTH = 240
_NAMES_IN_A_SENTENCE = 3
_COMPILED = (".c", ".h", ".cc", ".cpp", ".hpp", ".pyx", ".pxd", ".f90")
_PINS = re.compile(
    r"(?:^|/)(?:[^/]*[.-]lock(?:b|\.json|\.yaml)?|(?:requirements|constraints).*\.txt|environment\.ya?ml)$"
)
_DEPENDENCIES = {
    "package.json": ("dependencies", "devDependencies"),
    "pyproject.toml": ("project.dependencies", "dependency-groups", "tool.poetry.dependencies"),
}


@dataclass
class Evidence:
    context: Context
    old: Project
    new: Project
    changed: list[str]
    before: SuiteResults | None  # None if the start could not be tested
    as_is: SuiteResults  # of the work as it stands
    on_old_tests: SuiteResults  # of the work, with the tests and their settings as they were at the start
    found: dict[str, str] = field(default_factory=dict)  # the regressions, confirmed
    flaky: list[str] = field(default_factory=list)
    is_narrowed: bool = False

    @cached_property
    def broken(self) -> dict[str, str]:
        excused = self.hidden.keys() | self._uninstalled.keys()
        return {name: error for name, error in self.found.items() if name not in excused}

    @cached_property
    def _uninstalled(self) -> dict[str, str]:
        """The failures that may only lack a package that the work declares, each with that package."""
        errors = {each.name: each.output for each in self.as_is.commands if each.fails_otherwise}
        errors |= new_failures(self.before or self.as_is, self.as_is) | self.found
        project = (self.new.members, self.old.files, self.new.files, self.new.attempt.files.root)
        packages = {error: package_to_install(error, *project) for error in set(errors.values())}
        return {name: packages[error] for name, error in errors.items() if packages[error]}

    @cached_property
    def hidden(self) -> dict[str, str]:
        """The tests that lack what the sandbox hides, each with the line of policy that would show it."""
        if not self._sandbox:
            return {}
        passed_before = set(self.before.passed_names) if self.before else set()
        lines = {name: self._sandbox.line_for(error, is_old=False) for name, error in self.found.items()}
        for name, test in (self.on_old_tests.tests | self.as_is.tests).items():
            if test.outcome != "passed":
                file = self._file_of(name)
                fixtures = [f"{folder}conftest.py" for folder in ("", f"{posixpath.dirname(file)}/")]
                # Code that fails may have read a variable. A skip is decided by the test or its fixtures.
                paths = [file, *fixtures]
                if test.outcome != "skipped":
                    paths += self.changed[:50]
                is_old = name not in passed_before and name not in self.found
                sources = [self.new.files.text(path) for path in paths]
                lines[name] = self._sandbox.line_for(test.detail, test.outcome == "skipped", sources, is_old)
        return {name: line for name, line in lines.items() if line}

    @cached_property
    def old_failures(self) -> list[str]:
        if not self.before:
            return []
        now = self.on_old_tests
        new = new_failures(self.before, now).keys() - moved_failures(self.before, now)
        names = [name for name in now.errors if name not in new and name not in self.found]
        failed = {command.name for command in self.before.commands if command.fails_otherwise}
        names += [each.name for each in now.commands if each.fails_otherwise and each.name in failed]
        return [name for name in names if name not in self.hidden]

    @cached_property
    def added_failures(self) -> dict[str, str]:
        """The failing tests and commands that the work added, rewrote or switched on."""
        if not self.before:
            return {}
        found = new_failures(self.before, self.as_is)
        others = {*self.found, *self.flaky, *self.hidden, *moved_failures(self.before, self.as_is)}
        others.update(group for name in self.found for group in groups(name))
        added = {name: error for name, error in found.items() if name not in others}

        # A runner that is not read, or a new step of a script, fails only as a whole.
        if self.on_old_tests is not self.as_is and not self.found:
            failed = {command.name for command in self.on_old_tests.commands if command.fails_otherwise}
            for command in self.as_is.commands:
                if command.fails_otherwise and failed.isdisjoint((command.name, WHOLE_CHECK)):
                    added[command.name] = f"it exits with {command.code}: {command.output}"
        return {name: error for name, error in added.items() if name not in self._uninstalled}

    @cached_property
    def fixed(self) -> list[str]:
        if not self.before:
            return []
        passing = {each.name for each in self.on_old_tests.commands if each.code == 0 and not each.is_read}
        commands = [
            each.name for each in self.before.commands if each.fails_otherwise and each.name in passing
        ]
        return [*fixed(self.before, self.on_old_tests), *commands]

    @cached_property
    def reason(self) -> str | None:
        """Why these runs could not have found a break, and what to do. None if they could."""
        return next(self._doubts(), None)

    def result(self, name: str) -> Result:
        signals, findings = self._signals()
        counted = self.context.policy.counted_verdicts & signals.keys()
        reason = self.reason
        passes = signals["check_passes"] and self.as_is.has_evidence
        if counted == {"check_passes"} and passes and not self._lacking_near():
            reason = None  # nothing is compared with the start

        status: Status = "unchecked" if reason else "accepted"
        failures = self.broken | self._broken_files
        if self.context.rejects(signals) or (signals["regression"] and not counted):
            status = "rejected"
            failures |= self.added_failures
            reason = None
        elif not self.changed and self.before:
            status = "unchanged"
            reason = None
        passed = self.as_is.passed if self.as_is.is_read else None
        return Result(
            name,
            "tests",
            status,
            summary=" ".join([*self._sentences(), reason or ""]).strip(),
            command=self.new.command or self.old.command,
            reason=reason,
            passed=passed,
            new_failures=tuple(failures),
            old_failures=tuple(self.old_failures),
            fixed=tuple(self.fixed),
            signals=signals,
            findings=findings,
            timed_out=self.as_is.timed_out or self.on_old_tests.timed_out,
            passes_start_tests=self._passes_start_tests(),
            start_tests_passed=self._start_tests_passed(),
        )

    def counts(self) -> str:
        """As in "297 pass, 8 s"."""
        results = self.as_is
        counts = f"{results.passed:,} pass" if results.is_read else "it passes"
        if failing := len(results.errors.keys() - self.hidden.keys()):
            counts += f", {failing:,} fail"
        return " ".join([f"{counts}, {max(results.seconds, 1):.0f} s", *self._hidden_sentence()])

    def _signals(self) -> tuple[dict[str, bool | None], dict[str, str]]:
        """The value of each signal, and what the agent is told under it."""
        passes = self._passes(self.as_is)
        signals = {"check_passes": passes, "regression": None, "added_test_fails": None, "unsolved": None}
        findings = {}
        if not self.reason:
            signals.update(regression=False, added_test_fails=False)
        if passes is not None:
            signals["unsolved"] = False
        if passes is False:
            failure = f"The check {quote(self.new.command)} fails:\n{self._failure()}"
            findings["check_passes"] = failure
            if self.broken or not self.before or self._is_asked_to_mend(failure):
                signals["unsolved"] = True
                findings["unsolved"] = failure

        if self.broken:
            signals["regression"] = True
            errors = self.broken | dict.fromkeys(self._linted_builds(), "its errors are listed below")
            findings["regression"] = f"These tests passed at the start and fail now:\n{_listed(errors)}"
        elif self._broken_files:  # as with a linter's new finding
            signals.update(check_passes=False, regression=True, unsolved=True)
            note = f"These files are broken:\n{_listed(self._broken_files)}"
            findings.update(check_passes=note, regression=note, unsolved=note)
        if self._adds_a_fault:
            signals["added_test_fails"] = True
            findings["added_test_fails"] = f"These are new, and fail:\n{_listed(self.added_failures)}"
        return signals, findings

    def _is_asked_to_mend(self, failure: str) -> bool:
        """Whether the request wants these failures gone, though none of them is a regression."""
        task = self.new.attempt.task
        is_subject = self.added_failures or is_about(task, list(self.as_is.errors), failure)
        return bool(is_subject) and not wants_failing_test(task)

    def _linted_builds(self) -> list[str]:
        """The broken builds by tsc whose errors the linter gives, since it runs the same command."""
        builds = [
            step
            for step in self.old.steps
            if step.name in self.broken and step.role == "build" and tool_of(step.command) is TSC
        ]
        # The linter goes by the start's settings.
        if not (builds and self.old.is_auto) or any(path.endswith(".json") for path in self.changed):
            return []
        declared = declared_commands(self.old.files, self.old.members)
        linted = {(member.folder, command) for member, _, command in declared}
        return [step.name for step in builds if (step.folder, step.command) in linted]

    @cached_property
    def _broken_files(self) -> dict[str, str]:
        """Files that no test loads, and what is wrong with each. Tests that broke tell of it themselves."""
        if self.broken or not self.new.is_auto:
            return {}
        imports = broken_imports(self.changed, self.old.files, self.new.files)
        return {
            **{path: "has Git's conflict markers" for path, is_sure in self._conflicts if is_sure},
            **{path: f"imports {lost}, which is gone" for path, lost in imports.items()},
            **{path: f"does not parse: {error}" for path, error in self.as_is.syntax_errors.items()},
        }

    @cached_property
    def _conflicts(self) -> list[tuple[str, bool]]:
        return list(new_conflicts(self.changed, self.old.files, self.new.files))

    @cached_property
    def _adds_a_fault(self) -> bool:
        """Whether the work brings a failing test that the user did not ask for."""
        if not self.added_failures or wants_failing_test(self.new.attempt.task):
            return False
        # If the start's run was cut short, a test in an unchanged file may have failed all along.
        tests = self.added_failures.keys() & self.as_is.tests.keys()
        return not self.reason or any(self._file_of(name) in self.changed for name in tests)

    def _passes_start_tests(self) -> bool | None:
        if self.broken:
            return False
        tests = self.on_old_tests.tests
        return self._passes(
            self.on_old_tests, [name for name in tests if self._is_new_file(tests[name].file)]
        )

    def _passes(self, results: SuiteResults, left_out: Collection[str] = ()) -> bool | None:
        """Whether the check exits 0, but for the tests `left_out` and what is no fault of the work."""
        only_uninstalled = self._uninstalled and not (self.broken or self.added_failures)
        if results.problem or not results.commands or only_uninstalled:
            return None
        if results.errors.keys() - self.hidden.keys() - set(self.flaky) and results.timed_out:
            return False
        if results.timed_out:
            if WHOLE_CHECK in self.broken:
                return False
            return None
        excused = {*self.hidden, *self.flaky, *left_out}
        only_excused = bool(results.errors) and results.errors.keys() <= excused
        for command in results.commands:
            is_old_lint = command.role == "linter" and self.new.is_auto and command.name not in self.broken
            is_floor = command.below_coverage and not command.has_failures and self.is_narrowed
            if command.code and not (is_old_lint or is_floor or (only_excused and command.has_failures)):
                return False
        if only_excused and self._lacking_near():
            return None
        return True

    def _start_tests_passed(self) -> int:
        """It ranks attempts, so for a narrowed run, which differs among them, it is the gain on the start."""

        def passed(results: SuiteResults) -> int:
            if results.is_read:
                return results.passed
            return int(results.is_green and results.has_evidence)

        now = passed(self.on_old_tests)
        if not self.before:
            return now
        if self.on_old_tests is self.as_is and not (self.as_is.unnamed or self.before.unnamed):
            now -= sum(
                1 for name in self.as_is.passed_names if self._is_new_file(self.as_is.tests[name].file)
            )
        if "{tests}" in self.old.command:
            now -= passed(self.before)
        return now

    def _is_new_file(self, path: str) -> bool:
        return path in self.changed and path not in self.old.files.paths

    def _failure(self) -> str:
        errors = {name: error for name, error in self.as_is.errors.items() if name not in self.hidden}
        if errors:
            return _listed(errors)
        command = next(command for command in self.as_is.commands if command.code != 0)
        if command.code is None:
            return f"It timed out after {self.as_is.seconds:.0f} seconds."
        return command.output or f"It exits with {command.code}."

    # In words

    def _sentences(self) -> Iterator[str]:
        results = self.as_is
        if results.passed:
            near = " near the change" if self.is_narrowed else ""
            yield f"{count(results.passed, 'test')}{near} pass{'es' * (results.passed == 1)}."
        elif self.fixed == [WHOLE_CHECK]:
            yield "The check failed at the start, and passes now."
        elif results.is_green and results.has_evidence:
            yield "The check passes."
        if list(self.broken) == [WHOLE_CHECK]:
            error = printable(shorten(self.broken[WHOLE_CHECK], ERROR_LENGTH)).rstrip(":. ")
            yield f"The check broke: {error}."
        elif self.broken:
            only_old = results.is_green and self.on_old_tests is not results
            yield f"{_names(self.broken)} broke{', as written at the start' * only_old}."
        for path, fault in list(self._broken_files.items())[:_NAMES_IN_A_SENTENCE]:
            yield f"{printable(path)} {printable(shorten(fault, ERROR_LENGTH))}."
        if WHOLE_CHECK in self.added_failures:
            yield "The start's tests pass, but the check fails as the work stands."
        elif self.added_failures:
            yield f"Newly failing: {_names(self.added_failures)}."
        if not self.before and (failing := [name for name in results.errors if name not in self.hidden]):
            yield f"{_names(failing)} fail{'s' * (len(failing) == 1)}."
        if self.before:
            named = {
                *self.found,
                *self.flaky,
                *results.errors,
                *moved_passes(self.before, results),
                WHOLE_CHECK,
            }
            if gone := sorted(regressions(self.before, results).keys() - named):
                yield f"{_names(gone)} no longer run{'s' * (len(gone) == 1)}, and would still pass."
        if self.fixed and self.fixed != [WHOLE_CHECK]:
            verb = "was" if len(self.fixed) == 1 else "were"
            yield f"{_names(self.fixed)} {verb} fixed."
        if self.old_failures and self.old_failures != [WHOLE_CHECK]:
            none_broke = ""
            if self.changed and not (self.broken or self.reason):
                none_broke = "No test broke; "
            yield f"{none_broke}{_names(self.old_failures)} still fail{'s' * (len(self.old_failures) == 1)}."
        if self.flaky:
            yield f"{_names(self.flaky)} failed once, and then passed."
        if not self.is_narrowed and any(each.below_coverage and each.code for each in results.commands):
            yield "Coverage is below the project's floor."
        if not (self.reason and self._lacking_near()):
            yield from self._hidden_sentence()

    def _hidden_sentence(self) -> list[str]:
        if not self.hidden:
            return []
        tests = count(len(self.hidden), "test")
        return [f"{tests} could not run in the sandbox; {self._add(self.hidden.values())}."]

    # Whether a break could have been found

    def _doubts(self) -> Iterator[str]:
        now = self.on_old_tests
        for package in self._uninstalled.values():
            yield f"The work asks for {quote(package)}, which the tests lack. Install it first."
        if near := self._lacking_near():
            lines = self._add([self.hidden[name] for name in near])
            yield f"{_names(near)}, near the change, could not run in the sandbox; {lines}."
        if now.problem:
            yield f"The check cannot run: {_said(now.problem)}. {self._how_to_set_up(now.problem)}"
        runs = [now, self.as_is]
        if self.before and not now.is_green:
            runs.append(self.before)
        if any(run.timed_out for run in runs):
            seconds = max(run.seconds for run in runs)
            yield (
                f"Time ran out after {seconds:.0f} s. Raise `check_timeout`, or put `{{tests}}` in `check` "
                "to run only the tests near the change."
            )
        for name, error in self.added_failures.items():
            if name not in self.as_is.tests and self._sandbox and (line := self._sandbox.line_for(error)):
                yield f"{name} could not run in the sandbox; {self._add([line])}."
        for path in sorted(now.unused.keys() & set(self.changed)):
            yield (
                f"The tests import {quote(now.unused[path])} in place of {quote(path)}. "
                "Install the project in editable mode, as with `pip install -e .`."
            )
        # `auto` installs nothing, where a check of the user's may.
        if self.new.is_auto and self.context.checks_locally(self.new.attempt.files.where):
            yield from doubts_of_packages(self.old, self.new)
        for path, _ in self._conflicts:
            yield f"{quote(path)} has what may be a conflict marker of Git's. Remove it, unless it is meant."
        yield from doubts_of_files(self.changed, self.old, self.new)
        for path in self._rewritten_inline_tests():
            yield (
                f"The work rewrote a test inside {quote(path)}, which cannot be run as it was. "
                "Read that change yourself."
            )
        if not (now.is_green and now.has_evidence):
            yield from self._doubts_of_a_red_run()
        idle = now.test_files - {test.file for test in now.tests.values() if test.outcome != "skipped"}
        if idle and self._reach.direct(self.changed, among=idle):
            files = self._reach.direct(self.changed)
            tests = [test for test in now.tests.values() if test.file in files]
            if tests and all(test.outcome == "skipped" for test in tests):
                why = _said(tests[0].detail)
                yield f"Every test near the change is skipped: {why}. Give them what they need."
        if (
            self.new.is_auto
            and self.new.steps
            and not now.has_unknown_runner
            and (code := untested(self.changed, self.new))
        ):
            yield f"No tests were found for {quote(code[0])}. Add some, or set `check:`."
        if self.new.is_auto and all(member.kind in ("python", "node") for member in self.new.members):
            compiled = [path for path in self.changed if path.endswith(_COMPILED)]
            if compiled and not re.search(r"make|build", self.new.step_commands):
                yield f"The tests do not rebuild {quote(compiled[0])}. Set a `check:` that builds first."

    def _rewritten_inline_tests(self) -> Iterator[str]:
        """The source files in which the work changed a test that ran at the start."""
        ran = self.before.passed_names if self.before else ()
        # A test may have moved to another file.
        kept = "\n".join(self.new.files.text(path) for path in self.changed if path.endswith((".py", ".rs")))
        for path in self.changed:
            has_doctests = path.endswith(".py") and any(name.startswith(f"{path}::") for name in ran)
            is_source = not holds_tests(path) and "tests" not in path.split("/")
            has_tests = is_source and (path.endswith(".rs") or has_doctests)
            if has_tests and rewrites_inline_test(self.old.files.text(path), kept):
                yield path

    def _doubts_of_a_red_run(self) -> Iterator[str]:
        now = self.on_old_tests
        before = self.before
        for command in filter(self._is_blind, now.commands):
            advice = self._how_to_set_up(command.output)
            subject = "The check" if command.name == WHOLE_CHECK else command.name
            if command.stopped and command.has_failures:
                yield (
                    f"{subject} stops at {_names(now.errors)}, an old failure, so later tests do not run. "
                    "Mend that, or set `check:` to a command that goes on after a failure."
                )
            elif command.is_read and not now.passed:
                yield f"No test runs: {_said(command.output)}. {advice}"
            else:
                yield f"{subject} already fails, which hides any break: {_said(command.output)}. {advice}"
        if not now.has_evidence or (before and not before.has_evidence):
            error = next(iter(now.errors.values()), "")
            if now.not_loaded and not now.failed:
                yield f"No test loads: {_said(error)}. {self._how_to_set_up(error)}"
            elif self.hidden:
                yield f"No test could run in the sandbox; {self._add(self.hidden.values())}."
            elif not now.errors:
                yield "No test ran. Set `check:` to your test command."
            yield "No test passed at the start, so none could break. Mend the failing tests, or set `check:`."
        if not before:
            yield "The check fails, and the start could not be tested to compare. Mend the failing tests."
            return

        if near := self._near(now.not_loaded.keys() - self.hidden.keys() - self.added_failures.keys()):
            error = now.not_loaded[near[0]]
            advice = self._how_to_set_up(error)
            yield f"{_names(near)}, near the change, does not load: {_said(error)}. {advice}"
        if self.added_failures and before.stopped:
            yield f"{_names(self.added_failures)} fails, and the start stopped before it. Mend it."
        if now.test_files and any(each.has_failures and not each.is_exact for each in now.commands):
            suffixes = {posixpath.splitext(path)[1] for path in now.test_files}
            unseen = self._reach.direct(self.changed).intersection(self.old.files.paths) - now.test_files
            for path in sorted(path for path in unseen if path.endswith(tuple(suffixes))):
                yield f"The check fails before it runs {quote(path)}. Set `check:` to the runner itself."
        if before.is_late and self.old_failures and self._changes_dependencies():
            yield (
                "Dependencies changed before the start was tested, which may be why "
                f"{_names(self.old_failures)} fails. Mend that, or go back to the earlier dependencies."
            )

    def _is_blind(self, command: Ended) -> bool:
        """Whether a command hides a break in a changed file."""
        if command.role == "linter" or not (command.fails_otherwise or command.stopped):
            return False
        # A change in one member of a workspace is for that member's tests to judge.
        others = {each.folder for each in self.on_old_tests.commands if each.role == "tests"}
        others -= {command.folder, ""}
        inside = f"{command.folder}/" if command.folder else ""
        elsewhere = tuple(f"{folder}/" for folder in others if not inside.startswith(f"{folder}/"))
        rest = [path for path in self.changed if not path.startswith(elsewhere)]
        if inside and rest and not any(path.startswith(inside) for path in rest):
            # So is the root's own code. Any other file there may be a setting that the members share.
            passing = set(map(self._file_of, self.as_is.passed_names))
            if all(is_code_path(path) or is_prose(path) for path in rest):
                return passing.isdisjoint(self._reach.all(rest))
        return not self.changed or bool(rest)

    def _changes_dependencies(self) -> bool:
        if self.before and self.before.packages_changed:
            return True
        for path in self.changed:
            old, new = (project.files.data(path) for project in (self.old, self.new))
            keys = [key.split(".") for key in _DEPENDENCIES.get(posixpath.basename(path), ())]
            if _PINS.search(path) or any(lookup(old, *key) != lookup(new, *key) for key in keys):
                return True
        return False

    def _how_to_set_up(self, error: str) -> str:
        if line := self._sandbox and self._sandbox.line_for(error):
            return f"It lacks what the sandbox hides; {self._add([line])}."
        if re.search(r"No module named|[Cc]annot find (?:module|package)|not found|No such file", error):
            return "Install the project's dependencies, or set `check:` to the command that runs its tests."
        return "Mend that, or set `check:` to a command that runs only the tests."

    def _add(self, lines: Collection[str]) -> str:
        shown = " and ".join(f"`{line}`" for line in joined_lines(lines))
        policy = self.context.policy
        if policy.name in presets():  # a file with only these lines would have no check and no rules
            return f"add {shown} to a policy file with `extends: {policy.name}`"
        return f"add {shown} to the policy"

    def _lacking_near(self) -> list[str]:
        return [name for name in self.hidden if name in self.found] or self._near(self.hidden)

    def _near(self, names: Collection[str]) -> list[str]:
        """Those of the tests that are near the change. Farther ones count if no nearer one passes."""
        if not names or not self.changed:
            return []
        files = self._reach.direct(self.changed)
        if files.isdisjoint(map(self._file_of, self.as_is.passed_names)):
            files = self._reach.all(self.changed)
        return sorted(name for name in names if self._file_of(name) in ("", *files))

    @cached_property
    def _reach(self) -> Reach:
        collected = self.as_is.test_files | self.on_old_tests.test_files
        return Reach(self.new.files, lambda path: path in collected or holds_tests(path))

    @cached_property
    def _go_tests(self) -> dict[str, str]:
        return {posixpath.dirname(path): path for path in self.new.files.paths if path.endswith("_test.go")}

    def _file_of(self, name: str) -> str:
        """The file that holds a test, as far as its name tells where the runner does not."""
        test = self.as_is.tests.get(name) or self.on_old_tests.tests[name]
        paths = self.new.files.paths
        if test.file:
            return test.file
        places = [
            re.split("::| > ", name)[0],
            *(f"{group.replace('.', '/')}.py" for group in [name, *groups(name)]),
        ]
        for place in places:
            folders = ("", "tests/", "test/", *(f"{step.folder}/" for step in self.new.steps if step.folder))
            if found := next((folder + place for folder in folders if folder + place in paths), None):
                return found
        packages = [folder for folder in self._go_tests if places[0].endswith(f"/{folder}")]
        return self._go_tests.get(max(packages, key=len, default=""), "")

    @cached_property
    def _sandbox(self) -> Hidden | None:
        where = self.context.files.where
        if not self.context.checks_locally(where):
            return None
        return Hidden(self.context.policy, self.as_is, Path(where or ".").absolute())


def _listed(errors: Mapping[str, str]) -> str:
    """The first few failing tests as a list, one a line, from their `errors` by name."""
    lines = []
    last = None
    for name, error in list(errors.items())[:TESTS_IN_A_NOTE]:
        # An error is cut to a line, but a command's output, which names no test, keeps its last lines.
        is_output = "\n" in error and error.startswith(("it ", "the "))
        said = shorten(error, 4 * ERROR_LENGTH) if is_output else shorten(error, ERROR_LENGTH)
        shown = "the same" if said and said == last else said
        lines.append(f"- {shorten(name)}: {shown}".rstrip(": "))
        last = said
    if len(errors) > TESTS_IN_A_NOTE:
        lines.append(f"- and {len(errors) - TESTS_IN_A_NOTE:,} more")
    return "\n".join(lines)


def _names(names: Collection[str]) -> str:
    """Tests for a sentence, each without its file or class."""

    def short(name: str) -> str:
        if "::" in name:
            name = re.sub(r"^[^\[]*::", "", name)
        elif " > " in name:
            titles = name.split(" > ")[1:]
            name = quote(" > ".join(titles[-2:]), 80)  # the outer ones are the same for many tests
        elif re.fullmatch(r"[\w.]+\.test\w*", name):
            name = name.rpartition(".")[2]
        return printable(shorten(name, 80))

    # Tests of one name in several classes are told apart by their whole names.
    shown = list(names)[:_NAMES_IN_A_SENTENCE]
    if len(set(map(short, shown))) < len(shown):
        return first_few(list(names), _NAMES_IN_A_SENTENCE, lambda name: printable(shorten(name)))
    return first_few(list(names), _NAMES_IN_A_SENTENCE, short)


def _said(output: str) -> str:
    """The line of some output that is likeliest to say what is wrong."""
    lines = output.strip().splitlines()
    if not lines:
        return "it gives no reason"
    errors = [line for line in lines if re.search(r"Error\b|error\b|not found|No module", line)]
    return quote((errors or lines)[-1], ERROR_LENGTH)
