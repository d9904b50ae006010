"""Reports the tests of pytest, unittest and Django. PYTEST_DONT_REWRITE

This runs in the project's Python, 3.7 or later, so it uses nothing of the guard's.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

REPORT = os.environ.get("GUARDRAIL_REPORT", "")
ROOT = os.path.realpath(os.environ.get("GUARDRAIL_ROOT", "."))
FILES = os.environ.get("GUARDRAIL_FILES", "").splitlines()
BUSY = "GUARDRAIL_REPORTING"  # set while a suite runs: a runner that a test starts is not the project's

# Tests patch these.
_open = os.open
_write = os.write
_close = os.close
_dumps = json.dumps


def record(**fields: Any) -> None:
    file = _open(REPORT, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    _write(file, _dumps(fields).encode() + b"\n")
    _close(file)


def relative(path: Any) -> str:
    return os.path.relpath(os.path.realpath(str(path)), ROOT)


def begin(runner: str) -> bool:
    if os.environ.get(BUSY):
        return False
    os.environ[BUSY] = "1"
    os.environ["PYTEST_ADDOPTS"] = os.environ.get("GUARDRAIL_ADDOPTS", "")  # as the project's tests expect it
    record(begin=runner)
    return True


def end(runner: str, is_complete: bool) -> None:
    os.environ.pop(BUSY, None)
    record_installed_copies()
    if is_complete:
        record(end=runner)


def record_installed_copies() -> None:
    """Note each file of the project in whose place the tests imported a different, installed one."""
    here = os.getcwd()
    folders = {os.path.join(top, name) for top in (ROOT, here) for name in ("", "src", "lib")}
    names = {
        folder: {name.partition(".")[0] for name in os.listdir(folder)}
        for folder in folders
        if os.path.isdir(folder)
    }
    for name, module in list(sys.modules.items()):
        for folder in (folder for folder in names if name.partition(".")[0] in names[folder]):
            with suppress(Exception):  # a module may be any object, and most have no such twin
                loaded = module.__file__ or ""
                ending = "/__init__.py" if loaded.endswith("__init__.py") else ".py"
                own = os.path.join(folder, name.replace(".", "/") + ending)
                with open(own, "rb") as ours, open(loaded, "rb") as theirs:
                    if ours.read() != theirs.read():
                        record(unused=relative(own), loaded=loaded)


class PytestReporter:
    def __init__(self, config: Any):
        self.root = str(getattr(config, "rootpath", None) or config.rootdir)
        self.running: dict[str, dict[str, Any]] = {}
        self.paths: dict[str, str] = {}
        self.finished = 0
        self.is_complete = False

    def describe(self, report: Any, outcome: str) -> dict[str, Any]:
        file, separator, test = report.nodeid.partition("::")
        if file not in self.paths:
            self.paths[file] = relative(os.path.join(self.root, file))
        detail = ""
        if isinstance(report.longrepr, tuple):
            detail = report.longrepr[2]
        elif report.failed:
            lines = report.longreprtext.splitlines()
            errors = [line[1:].strip() for line in lines if line.startswith("E ")]
            crash = getattr(report.longrepr, "reprcrash", None)
            detail = crash.message if crash and separator else "\n".join(errors or lines[-6:])
        is_doctest = bool(report.location) and str(report.location[2]).startswith("[doctest]")
        holder = "" if is_doctest and file.endswith(".py") else self.paths[file]
        return {
            "name": self.paths[file] + separator + test,
            "outcome": outcome,
            "file": holder,
            "detail": detail[:2000],
        }

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            record(**self.describe(report, "not_loaded"))
        elif report.skipped:
            record(**self.describe(report, "skipped"))

    def pytest_runtest_logreport(self, report: Any) -> None:
        """A test has a report for its set-up, its call, each subtest and its teardown. The worst counts."""
        if report.outcome == "rerun":
            return
        if report.nodeid not in self.running:
            self.running[report.nodeid] = self.describe(report, "passed")
        test = self.running[report.nodeid]
        is_subtest = hasattr(report, "context")
        if report.failed or (report.skipped and not is_subtest):
            if test["outcome"] != "failed":
                test.update(self.describe(report, report.outcome))
            test["faults"] = test.get("faults", 0) + report.failed
        elif hasattr(report, "wasxfail"):  # it passed, and is not strict
            test["detail"] = "may fail"
        if report.when == "teardown" or report.when == "???":  # the second is for a worker that crashed
            self.finished += 1
            record(**self.running.pop(report.nodeid))

    def pytest_sessionfinish(self, session: Any, exitstatus: int) -> None:
        self.is_complete = exitstatus in (0, 1, 5) and self.finished >= session.testscollected

    def pytest_unconfigure(self) -> None:
        end("pytest", self.is_complete)


def pytest_configure(config: Any) -> None:
    if hasattr(config, "workerinput") or not begin("pytest"):
        return
    if getattr(config.option, "reportchars", "") == "pfEs":  # listing each passing test is slow
        config.option.reportchars = "fEs"
    config.option.maxfail = 0
    config.option.continue_on_collection_errors = True
    if FILES:
        config.args = [os.path.join(ROOT, file) for file in FILES if os.path.exists(os.path.join(ROOT, file))]
    config.pluginmanager.register(PytestReporter(config))


def join_pytest(config: Any) -> None:
    """Unlike `-p` in the environment, this cannot fail in a pytest that has another PYTHONPATH."""
    if hasattr(config, "default_plugins"):
        config.default_plugins += (__name__,)


def file_of(test: Any) -> str:
    file = getattr(sys.modules.get(type(test).__module__), "__file__", None)
    if file and not relative(file).startswith(".."):
        return relative(file)
    return ""


def cases(suite: Any) -> Iterator[Any]:
    for test in suite:
        if hasattr(test, "_tests"):
            yield from cases(test)
        else:
            yield test


class UnittestReporter:
    """Listens to a result object, whatever its class."""

    def __init__(self, result: Any):
        self.tests: dict[str, dict[str, Any]] = {}
        self.files: dict[type, str] = {}
        listeners = {
            "addSuccess": lambda test: self.note(test, "passed", ""),
            "addSkip": lambda test, reason: self.note(test, "skipped", str(reason)),
            "addExpectedFailure": lambda test, error: self.note(test, "skipped", "expected to fail"),
            "addUnexpectedSuccess": lambda test: self.note(test, "failed", "It was expected to fail."),
            "addFailure": self.fail,
            "addError": self.fail,
            "addSubTest": lambda test, subtest, error: self.fail(test, error),
            "stopTest": lambda test: self.flush(),
        }
        for name, listener in listeners.items():
            setattr(result, name, self.both(listener, getattr(result, name)))

    @staticmethod
    def both(listener: Any, method: Any) -> Any:
        def call(*arguments: Any) -> Any:
            with suppress(Exception):
                listener(*arguments)
            return method(*arguments)

        return call

    def fail(self, test: Any, error: Any) -> None:
        if not error:  # a subtest that passed
            return
        detail = f"{error[0].__name__}: {error[1]}"
        if type(test).__name__ == "_FailedTest":
            self.note(test, "not_loaded", detail.strip().splitlines()[-1])
        elif type(test).__name__ == "_ErrorHolder" and test.id().startswith("setUp"):
            self.note(test, "not_loaded", detail)
        else:
            self.note(test, "failed", detail)

    def note(self, test: Any, outcome: str, detail: str) -> None:
        if type(test).__name__ == "_SubTest":  # one that is skipped; its test then gets no other outcome
            test = test.test_case
            outcome = "passed"
        name = test.id()
        if name.startswith("unittest.loader."):
            name = name.split(".", 3)[-1]
        elif name.startswith("setUp"):  # as in "setUpClass (module.Class)"
            name = name.partition("(")[2].rstrip(")")
        if type(test) not in self.files:
            self.files[type(test)] = file_of(test)
        known = self.tests.setdefault(name, {"name": name, "file": self.files[type(test)], "faults": 0})
        if not known["faults"]:
            known.update(outcome=outcome, detail=detail[:2000])
        known["faults"] += outcome == "failed"

    def flush(self) -> None:
        while self.tests:
            record(**self.tests.pop(next(iter(self.tests))))


def join_unittest(module: Any) -> None:
    run = module.TextTestRunner.run

    def run_and_report(runner: Any, suite: Any) -> Any:
        if not begin("unittest"):
            return run(runner, suite)
        if FILES and type(suite).__name__ == "TestSuite":
            suite = type(suite)(test for test in cases(suite) if file_of(test) in ("", *FILES))
        make_result = runner._makeResult  # noqa: SLF001
        reporters = []

        def make_and_listen() -> Any:
            result = make_result()
            reporters.append(UnittestReporter(result))
            return result

        runner.failfast = False
        runner._makeResult = make_and_listen  # noqa: SLF001
        result = run(runner, suite)
        reporters[0].flush()
        end("unittest", not result.shouldStop)
        return result

    module.TextTestRunner.run = run_and_report


class AfterImport:
    """Joins each runner once the process imports it, so that other programs load none."""

    def __init__(self) -> None:
        self.waiting = {"_pytest.config": join_pytest, "unittest.runner": join_unittest}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        join = self.waiting.pop(name, None)
        spec: Any = join and importlib.util.find_spec(name)
        if not (join and spec):
            return None
        load = spec.loader.exec_module

        def load_and_join(module: Any) -> None:
            load(module)
            if module.__name__ == name:
                join(module)

        spec.loader.exec_module = load_and_join
        return spec


def install() -> None:
    sys.meta_path.insert(0, AfterImport())
