"""Run a check in a thread, and collect its reports. A run can be given less time, or be cancelled."""

import math
import posixpath
import re
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from importlib import resources
from pathlib import Path

from guardrail.attempts import Context
from guardrail.errors import Held
from guardrail.util.redaction import Redactor
from guardrail.util.text import count, shorten
from guardrail.util.threads import POLL_SECONDS, in_background
from guardrail.verdicts.detect import Project, Step, split_at_and, without_quotes
from guardrail.verdicts.places import Folder, Place, beside, open_place, runs_alone, secret_variables
from guardrail.verdicts.projects import from_root
from guardrail.verdicts.results import (
    READERS,
    Ended,
    SuiteResults,
    Test,
    plain,
    printed_xml,
    read_console,
    read_go,
    read_hooks,
    read_junit,
)
from guardrail.verdicts.static import new_syntax_errors
from guardrail.workspace.commands import MAX_OUTPUT
from guardrail.workspace.copies import ToolCaches

PROGRESS_SECONDS = 5.0
LONGEST_START = 900.0  # seconds, unless the policy sets `check_timeout`
_WAIT_FOR_A_COPY = 2.0  # seconds


class Running:
    """One run, which begins at once.

    Args:
        context: Says where it runs.
        project: What runs.
        turn: Held while it does.
        limit: In seconds, from when its turn comes. It may be lowered later.
        files: The test files to run, if not all.
        agent_works: As for `open_place`.
        caches: Likewise.
        then: Is given the results in the run's thread, before anyone else.
    """

    def __init__(
        self,
        context: Context,
        project: Project,
        turn: AbstractContextManager[object],
        limit: float,
        files: Collection[str],
        agent_works: bool,
        caches: ToolCaches,
        then: Callable[[SuiteResults], None] | None,
    ):
        self.limit = limit
        self._has_place = threading.Event()
        self._began: float | None = None
        self._place: Place | None = None
        self._is_cancelled = False

        def run_in(place: Place) -> SuiteResults:
            if isinstance(place, Folder) and project.is_auto:
                place.hidden_variables = secret_variables(context)
            self._place = place
            self._began = time.monotonic()
            self._has_place.set()
            parse = partial(new_syntax_errors, place, project.to_parse, project.files, project.members)
            with beside(place, parse) as syntax_errors:
                results = run_steps(place, project.steps, files, self._seconds_left)
                results.syntax_errors = syntax_errors()
            results.packages_changed = not isinstance(place, Folder) and place.is_outdated()
            return results

        def run() -> SuiteResults:
            try:
                with turn:
                    self._raise_if_stopped(project)
                    with open_place(context, project.attempt, project.members, agent_works, caches) as place:
                        results = run_in(place)
                self._raise_if_stopped(project)
                if then:
                    then(results)
                return results
            finally:
                self._place = None
                self._has_place.set()

        variables = copy_context()
        self.future = in_background(lambda: variables.run(run), BaseException)

    @property
    def seconds(self) -> float:
        if not self._began:
            return 0.0
        return time.monotonic() - self._began

    def wait_for_copy(self) -> None:
        """Wait briefly for its files to be copied. From then on, nothing that the agent does reaches it."""
        self._has_place.wait(_WAIT_FOR_A_COPY)

    def poll(self) -> bool:
        """Wait a moment, and end its commands if their time is up. Returns whether it is done."""
        if self._seconds_left() <= 0 and (place := self._place):
            place.cancel()
        return bool(wait([self.future], POLL_SECONDS).done)

    def cancel(self) -> None:
        """Returns once its copy is gone, unless it is in a `check_runner`, which cannot be stopped."""
        self._is_cancelled = True
        deadline = time.monotonic() + 10
        with suppress(Exception):
            while not self.poll() and time.monotonic() < deadline:
                pass

    def _seconds_left(self) -> float:
        if self._is_cancelled:
            return 0.0
        return self.limit - self.seconds

    def _raise_if_stopped(self, project: Project) -> None:
        if self._is_cancelled or project.attempt.files.interrupted.is_set():
            raise Held("the run was interrupted")


class Runner:
    """Starts the runs of the check `name`, and shows their progress while a verdict waits for them.

    Its methods take the start's results as `before`, if they are known.
    """

    def __init__(self, context: Context, name: str):
        self._context = context
        self._name = name
        self._turns: dict[int, threading.Lock] = defaultdict(threading.Lock)  # by workspace
        self.caches: dict[str, Path] = {}  # as the last run of the start left them

    def limit(self, before: SuiteResults | None) -> float:
        """The time for a run: what the policy sets, or else what the start's own time calls for."""
        policy = self._context.policy
        if "check_timeout" in policy.model_fields_set:
            return policy.check_timeout
        if not before or before.timed_out:
            return LONGEST_START
        return max(policy.check_timeout, 3 * before.seconds)

    def start(
        self,
        project: Project,
        files: Collection[str],
        before: SuiteResults | None,
        agent_works: bool = False,
        then: Callable[[SuiteResults], None] | None = None,
    ) -> Running:
        """Only a run of the start has `then`, and only such a run leaves its caches to others."""
        if then:
            self.caches.pop("jest", None)
            caches = ToolCaches(self.caches, are_written=True)
        elif project.compiles_as_start:
            caches = ToolCaches(self.caches)
        else:
            caches = ToolCaches({tool: path for tool, path in self.caches.copy().items() if tool != "jest"})
        turn = self._turns[id(project.attempt.files)] if runs_alone(self._context) else nullcontext()
        return Running(self._context, project, turn, self.limit(before), files, agent_works, caches, then)

    def run(self, project: Project, files: Collection[str], before: SuiteResults | None) -> SuiteResults:
        running = self.start(project, files, before)
        try:
            self.wait(running, before)
            return running.future.result()
        finally:
            running.cancel()

    def wait(self, running: Running, before: SuiteResults | None, enough: Callable[[], bool] = bool) -> None:
        """Wait for a run to end, or for `enough` to be true."""
        interrupted = self._context.files.interrupted
        tests = "the tests"
        if before and before.is_read:
            tests = count(len(before.tests) + before.unnamed, "test")
        expected = None
        if before and not before.timed_out:
            expected = round(before.seconds)

        told = time.monotonic()
        while not (running.poll() or enough() or interrupted.is_set()):
            seconds = round(running.seconds)
            summary = f"Running {tests}: {seconds} s"
            if expected:
                summary += f" of about {expected} s"
            self._context.progress[self._name] = summary
            if time.monotonic() - told >= PROGRESS_SECONDS:
                told = time.monotonic()
                fields = {"check": self._name, "seconds": seconds, "expected": expected, "summary": summary}
                self._context.log.event("warning", "guardrail.check_running", **fields)
        if interrupted.is_set():
            raise Held("the run was interrupted")


NEAR_TESTS = "{tests}"
_LINE_LENGTH = 240
_NOT_INSTALLED = re.compile(r"^\S+: No module named (?:pytest|unittest)$", re.MULTILINE)
_COVERAGE_FLOOR = re.compile(
    r"Required test coverage of .* not reached|Coverage failure: total of|coverage threshold for .* not met"
    r"|[Cc]overage (?:for .* )?does not meet|ERROR: Coverage for|Jest: Uncovered count"
)
_RUNNER = re.compile(
    r"(?:\w+=\S* +|cd \S+ *&& *)*(?:[^\s;&|]+ +)*?(?:\S*/)?"
    r"(?:pytest|py\.test|unittest|manage\.py test|runtests\.py|jest|vitest|_?mocha|--test|go test)"
    r"(?: (?:2>&1|[^;&|\n])*)?"
)
# A frame of Python's own or of an installed package, with its line of source.
_PYTHON_FRAME = re.compile(r'(?m)^  File "(?:<frozen |.*/lib/python).*\n(?:    .*\n)*')
_REWRITES = re.compile(r" (?:--fix|--write|-w)\b")
_REPORT_LINE = re.compile(r"^guardrail-report: (.+)\n?", re.MULTILINE)

# Python loads the first sitecustomize on its path, so this one goes on to load any other.
_SITECUSTOMIZE = b"""import os, sys
if sys.version_info >= (3, 7) and os.getenv("GUARDRAIL_REPORT") and not os.getenv("GUARDRAIL_REPORTING"):
    import guardrail_report
    guardrail_report.install()
sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
ours = sys.modules.pop("sitecustomize")
try:
    import sitecustomize
except ImportError:
    sys.modules["sitecustomize"] = ours
"""
_NODE_TEST = b'module.exports = require("./report.cjs").nodeTestReporter;\n'

# The options are for a pytest that the hook does not reach: it then names every test, and goes on after a
# failure. With no report from a runner, JUnit files that the command wrote are collected. The pause makes
# them newer than the stamp, whatever the resolution of the clock. A known runner takes longer to start.
_SCRIPT = r"""guardrail={scratch}
export GUARDRAIL_REPORT="$guardrail/{number}.jsonl" GUARDRAIL_ROOT="$(pwd -P)" GUARDRAIL_FILES={files}
unset GUARDRAIL_REPORTING NODE_TEST_CONTEXT
{setup}export PYTHONPATH="$guardrail${{PYTHONPATH:+:$PYTHONPATH}}"
export NODE_OPTIONS="--require \"$guardrail/report.cjs\" $NODE_OPTIONS"
export GUARDRAIL_ADDOPTS="$PYTEST_ADDOPTS"
export PYTEST_ADDOPTS="-rpfEs --maxfail=0 --continue-on-collection-errors $PYTEST_ADDOPTS"
: >"$guardrail/{number}.stamp"; {pause}
(
{command}
)
code=$?; echo; cd "$GUARDRAIL_ROOT"; found=0
test -s "$GUARDRAIL_REPORT" || test -s "$guardrail/{number}.go" || find {places} \( -name .git \
-o -name node_modules -o -name site-packages -o -name '.guardrail-*' \) -prune -o -type f -name '*.xml' \
-newer "$guardrail/{number}.stamp" -exec grep -l '<testsuite' {{}} + 2>/dev/null | sort |
while read -r file; do
found=$((found + 1)); name={number}-$found.xml; cp "$file" "$guardrail/$name"; echo "guardrail-report: $name"
done
exit $code"""


def run_steps(
    place: Place, steps: Sequence[Step], files: Collection[str], seconds_left: Callable[[], float]
) -> SuiteResults:
    """The results of the `steps`, until no time is left. With `files`, runners may run only those tests."""
    hooks = resources.files("guardrail.verdicts.hooks")
    place.write(place.scratch / "sitecustomize.py", _SITECUSTOMIZE)
    place.write(place.scratch / "guardrail_report.py", (hooks / "python.py").read_bytes())
    place.write(place.scratch / "report.cjs", (hooks / "node.js").read_bytes())
    place.write(place.scratch / "node-test.cjs", _NODE_TEST)

    # A linter may need what a build makes, and one that rewrites files would do so under the tests.
    last_build = max((number for number, step in enumerate(steps) if step.role == "build"), default=-1)
    in_order = []
    linters = []
    for number, step in enumerate(steps):
        if files and step.role == "linter":
            continue
        if step.role == "linter" and number > last_build and not _REWRITES.search(step.command):
            linters.append(number)
        else:
            in_order.append(number)

    def run(numbers: list[int], results: SuiteResults) -> SuiteResults:
        for number in numbers:
            step = steps[number]
            own = [path for path in files if path.startswith(f"{step.folder}/".lstrip("/"))]
            if results.timed_out or (files and step.role == "tests" and not own):
                continue
            if not (step.unless_covered and _is_covered(step, results)):
                results.extend(_run_step(place, step, number, own, seconds_left))
        return results

    began = time.monotonic()
    results = run([number for number in in_order if number <= last_build], SuiteResults())
    with beside(place, partial(run, linters, SuiteResults())) as linted:
        run([number for number in in_order if number > last_build], results)
        results.extend(linted())
    results.sandboxed = place.sandboxed
    results.hidden_variables = list(place.hidden_variables)
    results.seconds = time.monotonic() - began
    return results


def _is_covered(step: Step, results: SuiteResults) -> bool:
    if any(command.folder == step.folder and command.role != "build" for command in results.commands):
        return False
    is_python = "python" in step.command or "pytest" in step.command
    inside = [
        test
        for test in results.tests.values()
        if test.file.startswith(f"{step.folder}/") and test.file.endswith(".py") == is_python
    ]
    return bool(inside) and all(test.outcome in ("passed", "skipped") for test in inside)


def _run_step(
    place: Place, step: Step, number: int, files: Sequence[str], seconds_left: Callable[[], float]
) -> SuiteResults:
    is_exact = bool(_RUNNER.fullmatch(step.command.strip()))
    command = _asking_for_reports(_with_tests(step, files), number)
    if step.in_place and isinstance(place, Folder) and not place.is_copy:
        command = step.in_place
    parts = split_at_and(command)
    has_mark = len(parts) > 1 and not is_exact and not re.search(r"[\n;(`]|\|\|", command)
    if has_mark:  # shows whether the last part was reached
        command = " && ".join([*parts[:-1], f': >"$guardrail/{number}.reached"', parts[-1]])
    outside = re.findall(r"(?<![\w./-])(?:/|\.\./)[\w./-]+\.xml\b", step.command)
    listed = "" if NEAR_TESTS in step.command else "\n".join(files)  # for the hooks
    script = _SCRIPT.format(
        scratch=from_root(str(place.scratch)),
        number=number,
        files=shlex.quote(listed),
        setup=step.setup,
        pause=":" if is_exact else "sleep 0.02",
        command=command,
        places=shlex.join([".", *dict.fromkeys(outside)]),
    )
    ran = place.run(script, max(math.ceil(seconds_left()), 0.01))
    if ran.code and seconds_left() <= 0:  # it was cancelled
        ran = ran._replace(code=None)

    def read(name: str) -> bytes | None:
        return place.read(place.scratch / name)

    output = plain(_REPORT_LINE.sub("", ran.output))
    found = None
    if step.role == "tests":
        found = _read(read, step, number, ran.output, output, is_exact)
    results = found or SuiteResults()
    redactor = Redactor()  # before a key is cut short
    for name, test in results.tests.items():
        if test.detail:
            results.tests[name] = test._replace(detail=redactor.text(test.detail))

    was_cut = has_mark and ran.code != 0 and read(f"{number}.reached") is None
    results.stopped |= was_cut and bool(found)
    below_coverage = bool(found and _COVERAGE_FLOOR.search(output))
    is_missing = ran.code in (126, 127) or bool(ran.code and _NOT_INSTALLED.search(output[-1000:]))
    ended = Ended(
        step.name,
        ran.code,
        step.folder,
        step.role,
        is_read=bool(found),
        is_exact=is_exact,
        has_failures=bool(results.errors),
        stopped=results.stopped,
        cannot_run=is_missing and not found,
        below_coverage=below_coverage,
    )
    if ran.code != 0 or results.stopped or not found:
        ended.output = _last_lines(redactor, output)
    results.commands.append(ended)
    return results


def _read(
    read: Callable[[str], bytes | None], step: Step, number: int, raw: str, output: str, is_exact: bool
) -> SuiteResults | None:
    """The runners' own reports, and the console for any runner that gave none."""
    results, known = read_hooks(read(f"{number}.jsonl") or b"", read)
    if "node" in known:
        known.add("tap")
    if "go test" in step.command and (go := read_go(read(f"{number}.go") or b"", output)):
        results.extend(go)
        known.add("go")
    if "bun test" in step.command and (bun := read_junit(read(f"{number}.bun") or b"", step.folder)):
        shown = read_console(output, READERS.keys() - {"bun"}) or SuiteResults()
        for name, test in bun.tests.items():  # the report has no errors, and no file that did not load
            same = shown.tests.get(name.removeprefix(f"{step.folder}/"), test)
            results.add(name, test._replace(detail=test.detail or same.detail))
        for name, error in shown.not_loaded.items():
            file = posixpath.join(step.folder, name)
            results.add(file, Test("not_loaded", file, error))
        results.stopped |= shown.stopped
        known.add("bun")
    if known and is_exact:
        return results

    reports = list(filter(None, (read_junit(read(name) or b"") for name in _REPORT_LINE.findall(raw))))
    if reports and not known:
        for report in reports:
            results.extend(report)
        return results
    found = read_console(output, known) or read_junit(printed_xml(raw))
    if found:
        results.extend(found, step.folder and f"{step.folder}: ")
        results.stopped |= len(raw) >= MAX_OUTPUT * 0.9  # its beginning is lost
        # These runners say nothing when they stop at a failure.
        stops_early = re.search(
            r" (?:--bail|-b|--failfast|-failfast|--fail-fast)\b|unittest.* -f\b", step.command
        )
        results.stopped |= bool(found.errors and (stops_early or "RECURSIVE_RUN_FIRST_FAIL" in output))
    return results if known or found else None


def _with_tests(step: Step, files: Sequence[str]) -> str:
    """The step's command, for these test files in the form that its runner takes."""
    words = [re.sub("^-", "./-", path) for path in files]
    if re.search(r"\bgo test\b", step.command):
        folders = (posixpath.relpath(posixpath.dirname(path) or ".", step.folder or ".") for path in files)
        words = sorted({f"./{folder}" for folder in folders}) or ["./..."]
        if step.command == "go test ./...":
            return f"go test {shlex.join(words)}"
    elif "manage.py" in step.command:
        words = [path.removesuffix(".py").replace("/", ".") for path in files]
    elif "bun test" in step.command:  # it takes any other path as a part of a name
        words = [f"./{path}" for path in files]
    elif "cargo" in step.command:  # a file does not name its tests
        words = []
    return step.command.replace(NEAR_TESTS, shlex.join(words))


def _asking_for_reports(command: str, number: int) -> str:
    """The command, with the options that make the runners in it write a report and run every test."""
    if re.search(r"\b(?:docker|podman|ssh|kubectl)\b", command):  # the guard's files are not there
        return command
    start = r"(?:^|(?<=[;&(\n])) *(?:\w+=\S* +)*"  # of a command
    command = _edit(command, r"\bPYTHONPATH=(?!\s)", '"$guardrail":')
    command = _edit(command, r"\bNODE_OPTIONS=(?!\s)", '"--require $guardrail/report.cjs "')
    # Go's cache of results misses a change that reaches a test only through a program that the test runs.
    command = _edit(command, rf"{start}go test\b", " -count=1")
    command = _edit(command, rf"{start}go test\b(?![^;&\n]*[|>])", f' -json >>"$guardrail/{number}.go"')
    if "fail-fast" not in command:
        command = _edit(command, rf"{start}cargo (?:\+\S+ )?(?:test|nextest run)\b", " --no-fail-fast")
    if "--reporter" not in command and command.count("bun test") == 1:
        command = _edit(command, r" --bail(?:=\d+)?", None)
        command = _edit(
            command, "bun test", f' --reporter=junit --reporter-outfile="$guardrail/{number}.bun"'
        )
    node_test = r"\b(?:node|tsx)\b[^;&|\n]*? --test(?=\s|$)"
    if re.search(node_test, without_quotes(command)) and "|" not in command:
        reporters = ("spec", '"$guardrail/node-test.cjs"')
        options = "".join(f" --test-reporter={each} --test-reporter-destination=stdout" for each in reporters)
        command = _edit(command, r" --test-reporter(?:-destination)?[= ]\S+", None)
        command = _edit(command, node_test, options)
    return command


def _edit(command: str, pattern: str, addition: str | None) -> str:
    """Add to each match that is not in quotes, or with None remove it."""
    for found in reversed(list(re.finditer(pattern, without_quotes(command)))):
        if addition is None:
            command = command[: found.start()] + command[found.end() :]
        else:
            command = command[: found.end()] + addition + command[found.end() :]
    return command


def _last_lines(redactor: Redactor, output: str) -> str:
    """With the first error before them, which a long stack or a list of advice may have pushed out."""
    last = _PYTHON_FRAME.sub("", "\n".join(output.splitlines()[-200:]))
    lines = [line for line in last.splitlines() if line.strip() and not re.match(r"\s+at ", line)]
    errors = [line for line in lines[:-8] if re.search(r"\wError:|\bError:|^error\b", line)]
    return "\n".join(shorten(redactor.text(line), _LINE_LENGTH) for line in [*errors[:1], *lines[-8:]])
