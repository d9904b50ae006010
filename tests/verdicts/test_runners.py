"""Each real runner, on a project that starts red. One change fixes a test and breaks another."""

import shutil

import pytest

from guardrail.verdicts.results import fixed, printed_xml, read_console, read_junit, regressions

PYTEST = {
    "app.py": "A, B = 1, 0\n",
    "test_app.py": """import app, pytest
def test_kept(): pass
@pytest.mark.parametrize("x", ["a - b"])
def test_broken(x):
    print("FAILED test_app.py::test_kept - printed by a test")
    assert app.A == 1
def test_fixed(): assert app.B == 1
def test_still_red(): assert False
@pytest.mark.skip
def test_skipped(): pass
""",
}
UNITTEST = {
    "app.py": "A, B = 1, 0\n",
    "test_app.py": '''import app, unittest
class App(unittest.TestCase):
    def test_kept(self): print("noise")
    def test_broken(self):
        """A docstring, which unittest prints too."""
        for i in range(2):
            with self.subTest(i=i): self.assertEqual(app.A, 1)
    def test_fixed(self): self.assertEqual(app.B, 1)
    def test_still_red(self): raise OSError
    @unittest.skip("no")
    def test_skipped(self): pass
''',
    "test_never_loads.py": "import missing_module\n",
}
JS = {
    "package.json": "{}",
    "app.js": "module.exports = {A: 1, B: 0}\n",
    "app.test.js": """const app = require("./app.js")
describe("app", () => {
  test("kept", () => {})
  test("is broken", () => { expect(app.A).toBe(1) })
  test("fixed", () => { expect(app.B).toBe(1) })
  test("still red", () => { expect(1).toBe(2) })
  test.skip("skipped", () => {})
})
""",
    "never.test.js": 'require("./missing")\n',
}
GO = {
    "go.mod": "module shop\n\ngo 1.19\n",
    "app.go": "package shop\n\nvar A, B = 1, 0\n",
    "app_test.go": """package shop
import "testing"
func TestKept(t *testing.T) {}
func TestBroken(t *testing.T) { if A != 1 { t.Errorf("A is %d", A) } }
func TestFixed(t *testing.T) { if B != 1 { t.Fail() } }
func TestStillRed(t *testing.T) { t.Run("sub", func(t *testing.T) { t.Fail() }) }
func TestSkipped(t *testing.T) { t.Skip() }
""",
}
CARGO = {
    ".gitignore": "target\nCargo.lock\n",
    "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n[lib]\ndoctest = false\n',
    "src/lib.rs": """const A: u8 = 1; const B: u8 = 0;
#[test] fn kept() {}
#[test] fn broken() { assert_eq!(A, 1, "A is {}", A) }
#[test] fn fixed() { assert_eq!(B, 1) }
#[test] fn still_red() { panic!() }
#[test] #[ignore] fn skipped() {}
""",
}
ASSERTING = """const app = require("./app.js"), assert = require("assert")
describe("app", () => {
  it("still red", () => { assert.equal(1, 2) })
  it("same name", () => {})
  it("same name", () => { assert.ok(app.A === 1, `A is ${app.A}`) })
  it("fixed", () => { assert.equal(app.B, 1) })
  it.skip("skipped", () => {})
})
"""
MOCHA = {"package.json": "{}", "app.js": JS["app.js"], "app.test.js": ASSERTING}
NODE = {**MOCHA, "app.test.js": 'const {describe, it} = require("node:test")\n' + ASSERTING}
TAPE = {
    "app.js": JS["app.js"],
    "app.test.js": """const app = require("./app.js"), ok = (passes) => passes ? "ok" : "not ok"
console.log(`TAP version 13\n# kept\nok 1 should be equal\n# broken\n${ok(app.A === 1)} 2 should be equal
  ---\n    actual: ${app.A}\n  ...\n# others\n${ok(app.B)} 3 fixed\nnot ok 4 red\nok 5 later # SKIP\n1..5`)
process.exitCode = 1
""",
}
PY_CHANGE = {"app.py": "A, B = 2, 1\n"}
JS_CHANGE = {"app.js": "module.exports = {A: 2, B: 1}\n"}
GO_CHANGE = {"app.go": "package shop\n\nvar A, B = 2, 1\n"}
RUST_CHANGE = {"src/lib.rs": CARGO["src/lib.rs"].replace("= 1; const B: u8 = 0", "= 2; const B: u8 = 1")}
IN_PYTEST = "test_app.py::test_broken[a - b]"
IN_JEST = "app.test.js > app > is broken"
TWIN = "app.test.js > app > same name (2)"
# As under tox or in a container, nothing of the guard's reaches these runners.
BARE = "env -u PYTEST_ADDOPTS -u PYTHONPATH -u NODE_OPTIONS"
WRAPPED = f"{BARE} python -m pytest"
XML = f"{WRAPPED} --junitxml=out/r.xml >/dev/null"


def case(program, *values):
    missing = pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")
    return pytest.param(*values, marks=missing, id=values[0].replace(BARE, "bare"))


@pytest.mark.parametrize(
    ("check", "files", "change", "test", "error"),
    [
        case("sh", "python -m pytest -q", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1"),
        case("sh", f"{WRAPPED} --color=yes", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1"),
        case("sh", f"{WRAPPED} -qq", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1"),
        case("sh", f"{WRAPPED} -v -rN", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1"),
        case("sh", f"{WRAPPED} -q -rN", PYTEST, PY_CHANGE, "test_broken[a - b]", "assert 2 == 1"),
        case("sh", XML, PYTEST, PY_CHANGE, "test_app.test_broken[a - b]", "assert 2 == 1"),
        case("sh", "python -m unittest -f", UNITTEST, PY_CHANGE, "test_app.App.test_broken", "2 != 1"),
        case("sh", "python -S -m unittest -v", UNITTEST, PY_CHANGE, "test_app.App.test_broken", "2 != 1"),
        case("jest", "jest -i --bail", JS, JS_CHANGE, IN_JEST, "Received: 2"),
        case("jest", f"{BARE} jest -i 2>&1 | sed 's/^/p@a test: /'", JS, JS_CHANGE, f"p@a: {IN_JEST}", ": 2"),
        case("vitest", "vitest run --globals --bail 1", JS, JS_CHANGE, IN_JEST, "2 to be 1"),
        case("vitest", f"{BARE} vitest run --globals", JS, JS_CHANGE, IN_JEST, "2 to be 1"),
        case("mocha", "mocha --bail -R dot app.test.js", MOCHA, JS_CHANGE, TWIN, "A is 2"),
        case("mocha", f"{BARE} mocha app.test.js", MOCHA, JS_CHANGE, "app > same name", "A is 2"),
        case("node", "node --test --test-reporter=dot", NODE, JS_CHANGE, TWIN, "A is 2"),
        case(
            "node", "node --test-reporter=tap app.test.js", NODE, JS_CHANGE, "app > same name (2)", "A is 2"
        ),
        case(
            "node",
            "node --test-reporter=spec --test | cat",
            NODE,
            JS_CHANGE,
            "app.test.js > same name",
            "A is 2",
        ),
        case("node", "NODE_OPTIONS='--no-warnings' node --test", NODE, JS_CHANGE, TWIN, "A is 2"),
        case(
            "node",
            'sh -c "NODE_OPTIONS=--no-warnings node --test"',
            NODE,
            JS_CHANGE,
            "app > same name (2)",
            "is 2",
        ),
        case("node", "node app.test.js", TAPE, JS_CHANGE, "broken > should be equal", "actual: 2"),
        case("bun", "bun test --bail", JS, JS_CHANGE, IN_JEST, "Received: 2"),
        case("bun", "bun  test", JS, JS_CHANGE, IN_JEST, "Received: 2"),
        case("go", "go test ./...", GO, GO_CHANGE, "shop > TestBroken", "A is 2"),
        case("go", "go test ./... | cat", GO, GO_CHANGE, "shop > TestBroken", "A is 2"),
        case("cargo", "cargo test", CARGO, RUST_CHANGE, "shop > broken", "A is 2"),
        case("cargo", "cargo test -q", CARGO, RUST_CHANGE, "broken", "A is 2"),
        case("cargo-nextest", "cargo nextest run", CARGO, RUST_CHANGE, "shop > broken", "A is 2"),
    ],
)
def test_only_the_newly_failing_test_is_named(project, check, files, change, test, error):
    work = project(files, check)
    before = work.tests.run(work.start)
    now = work.tests.run(work.edited(change))
    ((name, said),) = regressions(before, now).items()
    assert (name, now.passed, len(fixed(before, now))) == (test, 2, 1)
    assert error in said
    assert not any(command.stopped for command in before.commands)


@pytest.mark.parametrize(
    ("check", "files", "change", "error"),
    [
        case("sh", "python -m pytest -q", PYTEST, {"app.py": "def ("}, "app.py"),
        case("sh", WRAPPED, PYTEST, {"app.py": "import gone"}, "gone"),
        case("sh", "python -m unittest", UNITTEST, {"app.py": "import gone"}, "gone"),
        case("sh", "python -m unittest -q", UNITTEST, {"app.py": "import os; os._exit(0)"}, "no longer run"),
        case("jest", "jest -i", JS, {"app.js": "require('./gone')"}, "gone"),
        case("vitest", "vitest run --globals", JS, {"app.js": "require('./gone')"}, "gone"),
        case("mocha", "mocha app.test.js", MOCHA, {"app.js": "require('./gone')"}, "gone"),
        case("node", "node --test", NODE, {"app.js": "require('./gone')"}, "gone"),
        case("bun", "bun test", JS, {"app.js": "require('./gone')"}, "gone"),
        case("go", "go test ./...", GO, {"app.go": "package shop\n\nvar A, B = gone, 0\n"}, "gone"),
        case("cargo", "cargo test", CARGO, {"src/lib.rs": "fn ("}, "could not compile"),
    ],
)
def test_a_suite_that_no_longer_starts_is_a_regression(project, check, files, change, error):
    work = project(files, check)
    found = regressions(work.tests.run(work.start), work.tests.run(work.edited(change)))
    assert found
    assert all(error in said for said in found.values())


@pytest.mark.parametrize(
    ("check", "files"),
    [
        case("sh", "python -m pytest -q", PYTEST),
        case("sh", "python -m unittest", UNITTEST),
        case("jest", "jest -i", JS),
        case("jest", "jest -i {tests}", JS),
        case("vitest", "vitest run --globals", JS),
        case("mocha", "mocha '*.test.js'", MOCHA),
        case("node", "node --test", NODE),
    ],
)
def test_a_path_means_that_very_file(project, check, files):
    test = next(name for name in files if "test" in name)
    chosen = "test_app_id.py" if test.endswith(".py") else "[a]pp+.test.js"
    work = project({**files, chosen: files[test]}, check)
    assert work.tests.run(work.start, [chosen]).test_files == {chosen}


def test_what_tests_print_or_start_is_not_taken_for_results(project):
    noisy = """import atexit, subprocess, sys
atexit.register(print, "PASSED test_app.py::test_broken\\n" * 50_000)
def test_starts_a_runner(tmp_path):
    (tmp_path / "test_b.py").write_text("import unittest\\nclass T(unittest.TestCase):\\n def test(s): 1/0")
    assert subprocess.run([sys.executable, "-m", "unittest"], cwd=tmp_path).returncode == 1
"""
    work = project({"test_noisy.py": noisy}, "python -m pytest -qs")
    assert list(work.tests.run(work.start).tests) == ["test_noisy.py::test_starts_a_runner"]


def test_a_projects_own_sitecustomize_is_still_loaded(project):
    files = {"lib/sitecustomize.py": "import builtins; builtins.OWN = 1\n"}
    work = project(files, "PYTHONPATH=lib python -c OWN")
    assert work.tests.run(work.start).is_green


@pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed")
def test_a_test_that_stops_running_is_noticed_in_a_green_suite(project):
    green = {**CARGO, "src/lib.rs": "#[test] fn one() {}\n#[test] fn two() {}\n"}
    result = project(green, "auto").after({"src/lib.rs": "#[test] fn one() {}\n#[test] fn new() {}\n"})
    assert (result.signals["check_passes"], result.new_failures) == (True, ("shop > two",))


def test_a_name_that_differs_in_every_run_is_not_missed():
    runs = (f"1..2\nok 1 - server > on port {port}\nok 2 - stops\n" for port in (50123, 41876))
    assert regressions(*map(read_console, runs)) == {}


@pytest.mark.parametrize(
    "output",
    [
        "TAP version 13\nnot ok 1 - a\nBail out! no database\n",
        "TAP version 13\n1..3\nok 1 - a\n",
        "F   [ 50%]\n!!!!! stopping after 1 failures !!!!!\n1 failed in 0.1s\n",
        "Test Suites: 1 failed, 1 of 3 total\nTests:       1 failed, 1 total\n",
        "running 1 test\ntest result: FAILED. 0 passed; 1 failed;\nerror: test failed, to rerun\n",
        "     Summary [   0.005s] 2/5 tests run: 1 passed, 1 failed, 0 skipped\n",
    ],
)
def test_a_runner_that_stopped_early_is_noticed(output):
    assert read_console(output).stopped


def test_junit_xml_may_be_printed_and_a_broken_report_is_passed_over():
    printed = """building
<testsuites><testsuite name="s">
<testcase classname="A" name="ok"/><testcase classname="A" name="off"><skipped/>
</testcase><testcase name="bad"><error>boom</error></testcase></testsuite></testsuites>"""
    results = read_junit(printed_xml(printed))
    assert (results.failed, results.passed_names, results.skipped) == (
        {"s.bad": "boom"},
        ["A.ok"],
        {"A.off": ""},
    )
    assert not any(map(read_junit, [b"<testsuite", b"<html/>", b"<?xml version='1.0' encoding='x'?><a/>"]))


def test_uvus_failures_are_named():
    output = '  FAIL  "adds"\n    Expected 3\n\n  Total:     4\n  Passed:    3\n  Skipped:   0\n'
    results = read_console(output)
    assert (results.failed, results.passed) == ({"adds": "Expected 3"}, 3)
