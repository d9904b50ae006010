"""Each real runner, on a project that starts red. One change fixes a test and breaks another."""

import shutil

import pytest

from guardrail.verdicts.runners import read_results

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
PY_CHANGE = {"app.py": "A, B = 2, 1\n"}
JS_CHANGE = {"app.js": "module.exports = {A: 2, B: 1}\n"}
GO_CHANGE = {"app.go": "package shop\n\nvar A, B = 2, 1\n"}
RUST_CHANGE = {"src/lib.rs": CARGO["src/lib.rs"].replace("= 1; const B: u8 = 0", "= 2; const B: u8 = 1")}
IN_PYTEST = "test_app.py::test_broken[a - b]"
WRAPPED = "env -u PYTEST_ADDOPTS python -m pytest"  # as under tox, where passing tests are not named
XML = "python -m pytest --junitxml=out/r.xml >/dev/null"


def case(program, *values):
    missing = pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")
    return pytest.param(*values, marks=missing, id=values[0])


@pytest.mark.parametrize(
    ("check", "files", "change", "test", "error", "passed"),
    [
        case("sh", "python -m pytest -q", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1", 2),
        case("sh", f"{WRAPPED} --color=yes", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1", 2),
        case("sh", f"{WRAPPED} -qq", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1", 2),
        case("sh", f"{WRAPPED} -v -rN", PYTEST, PY_CHANGE, IN_PYTEST, "assert 2 == 1", 2),
        case("sh", f"{WRAPPED} -q -rN", PYTEST, PY_CHANGE, "test_broken[a - b]", "assert 2 == 1", 2),
        case("sh", XML, PYTEST, PY_CHANGE, "test_app.test_broken[a - b]", "assert 2 == 1", 2),
        case("sh", "python -m unittest", UNITTEST, PY_CHANGE, "test_app.App.test_broken", "2 != 1", 2),
        case("sh", "python -m unittest -v", UNITTEST, PY_CHANGE, "test_app.App.test_broken", "2 != 1", 2),
        case("jest", "jest -i", JS, JS_CHANGE, "app.test.js > app > is broken", "Received: 2", 2),
        case(
            "vitest", "vitest run --globals", JS, JS_CHANGE, "app.test.js > app > is broken", "2 to be 1", 2
        ),
        case("go", "go test -v ./...", GO, GO_CHANGE, "shop > TestBroken", "A is 2", 2),
        case("go", "go test ./...", GO, GO_CHANGE, "shop > TestBroken", "A is 2", -3),
        case("cargo", "cargo test", CARGO, RUST_CHANGE, "shop > broken", "A is 2", 2),
        case("cargo", "cargo test -q", CARGO, RUST_CHANGE, "broken", "A is 2", 2),
    ],
)
def test_only_the_newly_failing_test_is_named(project, check, files, change, test, error, passed):
    result = project(files, check).after(change)
    ((name, said),) = result.regressed
    assert (name, result.passes, result.tests_passed) == (test, False, passed)
    assert error in said


@pytest.mark.parametrize(
    ("check", "files", "change", "error"),
    [
        case("sh", "python -m pytest -q", PYTEST, {"app.py": "def ("}, "app.py"),
        case("sh", WRAPPED, PYTEST, {"app.py": "import gone"}, "gone"),
        case("sh", "python -m unittest", UNITTEST, {"app.py": "import gone"}, "gone"),
        case("sh", "python -m unittest -q", UNITTEST, {"app.py": "import os; os._exit(0)"}, "no longer run"),
        case("jest", "jest -i", JS, {"app.js": "require('./gone')"}, "gone"),
        case("vitest", "vitest run --globals", JS, {"app.js": "require('./gone')"}, "gone"),
        case("go", "go test ./...", GO, {"app.go": "package shop\n\nvar A, B = gone, 0\n"}, "gone"),
        case("cargo", "cargo test", CARGO, {"src/lib.rs": "fn ("}, "could not compile"),
    ],
)
def test_a_suite_that_no_longer_starts_is_a_regression(project, check, files, change, error):
    ((_, said),) = project(files, check).after(change).regressed
    assert error in said


@pytest.mark.skipif(not shutil.which("cargo"), reason="cargo is not installed")
def test_removing_a_test_from_a_source_file_hides_nothing(project):
    green = {**CARGO, "src/lib.rs": "#[test] fn one() {}\n#[test] fn two() {}\n"}
    result = project(green, "cargo test").after({"src/lib.rs": "#[test] fn one() {}\n#[test] fn new() {}\n"})
    assert (result.passes, [name for name, _ in result.regressed]) == (True, ["shop > two"])


def test_junit_xml_may_be_printed_and_a_broken_report_is_passed_over():
    printed = """building
<testsuites><testsuite name="s">
<testcase classname="A" name="ok"/><testcase classname="A" name="off"><skipped/>
</testcase><testcase name="bad"><error>boom</error></testcase></testsuite></testsuites>"""
    results = read_results(1, printed)
    assert (results.failed, results.passed_names, results.skipped) == ({"s.bad": "boom"}, ["A.ok"], 1)
    assert not read_results(
        1, "", [b"<testsuite", b"<html/>", b"<?xml version='1.0' encoding='x'?><a/>"]
    ).readable
