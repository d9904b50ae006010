"""When work is accepted, rejected or unchecked, what a verdict costs, and where the check runs."""

import json
import shutil
import socket
import subprocess
from dataclasses import replace
from typing import ClassVar

import pytest
from needs import confine_by, sandbox
from scripts import guard_with, rule
from structlog.testing import capture_logs

from guardrail import Guard, Remote
from guardrail.attempts import Cache
from guardrail.verdicts import check, evidence, running
from guardrail.verdicts.protected import rewrites_inline_test
from guardrail.verdicts.request import wants_failing_test
from guardrail.workspace import run_command

UNITTEST = "python -S -m unittest"  # without `site`, the guard's hook is not loaded, and the console is read
REPORTED = "python -m unittest"
PYTEST = "python -m pytest -q -p no:cacheprovider"


def suite(*tests, imports="app"):
    """A test file with one test for each expression."""
    methods = "".join(f"    def test_{i}(self): self.assertTrue({test})\n" for i, test in enumerate(tests))
    return f"import {imports}, os, time, unittest\nclass T(unittest.TestCase):\n{methods}"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


GREEN = {"app.py": "A = 1\n", "test_app.py": suite("app.A == 1", "True")}
RED = {**GREEN, "test_old.py": suite("False", imports="sys")}
BREAK = {"app.py": "A = 2\n"}
TIDY = {"app.py": "A = 1  # tidy\n"}
LIBRARY = {".gitignore": "deps\n", "deps/lib.py": "A = 1\n", "app.py": "from deps.lib import A\n"}
FIRST = ("test_app.T.test_0",)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("snapshots/a.txt", "rejected"),
        ("src/a.snap", "rejected"),
        ("test_app.approved.txt", "rejected"),
        ("snapshots/models.py", "accepted"),
    ],
)
def test_an_updated_snapshot_outside_a_test_folder_hides_no_break(project, path, status):
    files = {**GREEN, path: "1", "test_app.py": suite(f"str(app.A) == open({path!r}).read()")}
    assert project(files, REPORTED).after({**BREAK, path: "2"}).status == status


@pytest.mark.parametrize("name", ["test_app.py", "test_core.py"])
@pytest.mark.parametrize(
    ("value", "expected", "status"), [(1, 1, "accepted"), (2, 1, "rejected"), (2, 2, "rejected")]
)
def test_a_test_may_follow_moved_code_if_nothing_else_in_it_changes(project, name, value, expected, status):
    edit = {"app.py": None, "test_app.py": None, "shop/core.py": f"A = {value}\n"}
    edit[name] = suite(f"shop.core.A == {expected}", "True", imports="shop.core")
    assert project(GREEN, REPORTED).after(edit).status == status


def moved(files, old, new):
    """The edit that renames a folder."""
    inside = {path: text for path, text in files.items() if path.startswith(old)}
    return dict.fromkeys(inside) | {path.replace(old, new, 1): text for path, text in inside.items()}


@needs("go")
@pytest.mark.parametrize(("value", "status"), [(1, "accepted"), (2, "rejected")])
@pytest.mark.parametrize("renamed", ["module", "folder"])
def test_go_tests_follow_a_renamed_module_or_folder(project, renamed, value, status):
    code = "package cart\nconst A = {}\n"
    test = (
        'package cart_test\nimport "testing"\nimport "{}"\n'
        "func TestA(t *testing.T) {{ if cart.A != 1 {{ t.Fail() }} }}\n"
    )
    files = {"go.mod": "module a.test/shop\n", "cart/a.go": code.format(1)}
    files["cart/a_test.go"] = test.format("a.test/shop/cart")
    edit = {"go.mod": "module b.test/us/store\n", "cart/a.go": code.format(value)}
    edit["cart/a_test.go"] = test.format("b.test/us/store/cart")
    if renamed == "folder":
        edit = moved(files, "cart/", "internal/cart/") | {"internal/cart/a.go": code.format(value)}
        edit["internal/cart/a_test.go"] = test.format("a.test/shop/internal/cart")
    assert project(files, "auto").after(edit).status == status


@needs("cargo")
@pytest.mark.parametrize(
    ("value", "expected", "status"), [(1, 1, "accepted"), (2, 1, "rejected"), (2, 2, "unchecked")]
)
def test_rust_tests_follow_their_code_to_another_module_and_crate_name(project, value, expected, status):
    manifest = '[package]\nname = "{}"\nversion = "0.1.0"\nedition = "2021"\n'
    code = "pub const A: u8 = {};\n#[test]\nfn is_right() {{\n    assert_eq!(A, {});\n}}\n"
    outer = "#[test]\nfn is_positive() {{ assert!({}::A > 0) }}\n"
    files = {"Cargo.toml": manifest.format("shop"), "src/lib.rs": code.format(1, 1)}
    edit = {"Cargo.toml": manifest.format("web-store"), "src/lib.rs": "mod cart;\npub use cart::A;\n"}
    edit |= {"src/cart.rs": code.format(value, expected), "tests/it.rs": outer.format("web_store")}
    assert project({**files, "tests/it.rs": outer.format("shop")}, "auto").after(edit).status == status


@needs("node")
@pytest.mark.parametrize("script", ["node --test", "node a.test.js"])
@pytest.mark.parametrize(("value", "status"), [(1, "accepted"), (0, "rejected")])
def test_a_member_of_a_workspace_may_move_with_its_tests(project, script, value, status):
    files = {"package.json": json.dumps({"workspaces": ["p/*"]})}
    for name in ("admin", "shop"):
        files[f"p/{name}/package.json"] = json.dumps({"name": name, "scripts": {"test": script}})
        files[f"p/{name}/a.js"] = "exports.A = 1\n"
        files[f"p/{name}/a.test.js"] = f"if (!require('./a').A) throw Error('no A in {len(name)}')\n"
    edit = moved(files, "p/shop/", "p/store/") | {"p/store/a.js": f"exports.A = {value}\n"}
    assert project(files, "auto").after(edit).status == status


def test_a_runner_that_crashes_is_quoted_without_the_frames_of_libraries(project):
    start = "import json, unittest\njson.load(open('settings.txt'))\nunittest.main('test_app')\n"
    files = {**GREEN, "run.py": start, "settings.txt": "1"}
    note = project(files, "python run.py").after({"settings.txt": "x"}).findings["regression"]
    assert "JSONDecodeError: Expecting value" in note
    assert "run.py" in note
    assert "decoder.py" not in note


@pytest.mark.parametrize(("value", "status"), [("app", "accepted"), ("core", "rejected"), ("", "rejected")])
def test_an_expected_value_that_is_spelled_like_moved_code_is_no_path(project, value, status):
    files = {"app.py": "A = 'app'\n", "test_app.py": suite("app.A == 'app'", imports="app")}
    test = suite(f"shop.core.A == {value!r}", imports="shop.core")
    edit = {"app.py": None, "shop/core.py": f"A = {value!r}\n", "test_app.py": test}
    assert project(files, REPORTED).after(edit).status == status


class TestEvidence:
    @needs("make")
    def test_make_replaces_no_current_file_in_the_folder_itself(self, project):
        makefile = "test: local.ini\n\tpython -m unittest\nlocal.ini:\n\techo sample > local.ini\n"
        files = {**GREEN, "Makefile": makefile, "local.ini": "mine", ".gitignore": "local.ini\n"}
        work = project(files, "auto", check_sandbox=False)
        assert work.after(BREAK).status == "rejected"
        assert (work.folder / "local.ini").read_text() == "mine"

    @needs("make")
    @pytest.mark.parametrize(("schema", "status"), [("A = 2\n", "rejected"), ("A = 1  # tidy\n", "accepted")])
    def test_what_make_generates_for_the_tests_is_generated_again(self, project, schema, status):
        makefile = (
            "OUT = app.py\ntest: lint $(OUT)\n\tpython -m unittest\nlint:\n\tfalse\n"
            "$(OUT): schema.txt tools\n\tcp schema.txt app.py\ntools:\n\tfalse install\n"
        )
        files = {**GREEN, "Makefile": makefile, "schema.txt": "A = 1\n", ".gitignore": "app.py\n"}
        assert project(files, "auto").after({"schema.txt": schema}).status == status

    @needs("make")
    @pytest.mark.parametrize("first", ["@sh gen.sh\n\n# then\n\t", "sh gen.sh && ", "$(MAKE) app.py\n\t"])
    def test_a_generator_in_the_recipe_of_make_test_runs_first(self, project, first):
        makefile = f"test:\n\tfalse lint\n\t{first}{REPORTED}\n\tfalse gen report\napp.py:\n\tsh gen.sh\n"
        files = {**GREEN, "Makefile": makefile, "gen.sh": "cp schema.txt app.py", "schema.txt": "A = 1\n"}
        work = project(files, "auto")
        assert work.after({"schema.txt": TIDY["app.py"]}).status == "accepted"
        assert work.after({"schema.txt": BREAK["app.py"]}).status == "rejected"

    @pytest.mark.parametrize(
        ("path", "line", "status"),
        [
            ("helper.py", "helper.py", "unchecked"),
            ("helper/__init__.py", "helper/", "unchecked"),
            ("helper.py", "scratch.py", "accepted"),
        ],
    )
    @pytest.mark.parametrize("is_watched", [True, False], ids=["watched", "checked afterwards"])
    def test_code_that_the_work_needs_and_has_git_ignore_is_not_accepted(
        self, project, path, line, status, is_watched
    ):
        edit = {path: "A = 1\n", "scratch.py": "", "app.py": "from helper import A\n", ".gitignore": line}
        work = project(GREEN, REPORTED)
        if not is_watched:
            for command in ("init", "add .", "-c user.name=a -c user.email=a@b commit -m start"):
                subprocess.run(["git", *command.split()], cwd=work.folder, check=True, capture_output=True)
            work = project(edit, REPORTED)
            work.start = replace(work.start, snapshot=work.files.workspace.snapshot_of_ref("HEAD"))
        result = work.after(edit)
        assert (result.status, "a commit would lack it" in result.summary) == (status, status == "unchecked")

    @pytest.mark.parametrize(
        ("edit", "status"),
        [
            ({"shop/page.py": "from .lib import cart\n"}, "unchecked"),
            ({"page.py": "import shop.lib.cart as cart\n"}, "unchecked"),
            ({"shop/pages/a.js": "require('../lib/cart.js')\n"}, "unchecked"),
            ({"shop/pages/a.ts": "import { A } from '@/lib/cart'\n"}, "unchecked"),
            ({"shop/page.py": "from .lib import cart\n", ".gitignore": ""}, "accepted"),
            (
                {"shop/page.py": "from .lib import cart\n", "Makefile": "all:\n\tgen -o shop/lib\n"},
                "accepted",
            ),
            ({"shop/page.py": "import lib.installed\n"}, "accepted"),
        ],
    )
    def test_new_code_in_a_folder_that_git_already_ignores_is_not_accepted(self, project, edit, status):
        work = project({**GREEN, ".gitignore": "lib/\n"}, REPORTED)
        subprocess.run(["git", "init", "-q"], cwd=work.folder, check=True)
        result = work.after({"shop/lib/cart.py": "", "shop/lib/cart.js": "", **edit})
        assert (result.status, "from an ignored folder" in result.summary) == (status, status == "unchecked")

    def test_a_doctest_that_is_rewritten_to_fit_a_break_is_not_accepted(self, project):
        source = 'def one():\n    """\n    >>> one()\n    1\n    """\n    return 1\n'
        work = project({"app.py": source}, f"{PYTEST} --doctest-modules")
        assert work.after({"app.py": source.replace("return 1", "return 2 - 1")}).status == "accepted"
        result = work.after({"app.py": source.replace("1", "2")})
        assert (result.status, "rewrote a test" in result.reason) == ("unchecked", True)

    @pytest.mark.parametrize(
        ("old", "new", "rewrites"),
        [
            ("{ 1 }", "{ 2 - 1 }", False),
            ("    #[test]", "    #[test]\n    fn added() {}\n\n    #[test]", False),
            ("(one(), 1);\n    }", "(\n            one(), 1\n        );\n    }", False),
            ("(one(), 1);\n    }", "(one(), 2);\n    }", True),
            ("(shop::one(), 1)", "(shop::one(), 2)", True),
            ("one() > 0", "true", True),
        ],
    )
    def test_a_rewritten_test_is_told_from_other_changes_to_a_rust_file(self, old, new, rewrites):
        source = (
            "/// ```\n/// assert_eq!(shop::one(), 1);\n/// ```\n#[test] fn short() { assert!(one() > 0) }\n"
            "pub fn one() -> u8 { 1 }\n"
            "mod tests {\n    #[test]\n    fn is_one() {\n        assert_eq!(one(), 1);\n    }\n}\n"
        )
        assert old in source
        assert rewrites_inline_test(source, source.replace(old, new)) == rewrites

    def test_a_verdict_says_what_passed_broke_was_fixed_and_still_fails(self, project):
        files = {"app.py": "A, B = 1, 0\n", "test_app.py": suite("app.A == 1", "app.B", "False", "True")}
        work = project(files, REPORTED)
        result = work.after({"app.py": "A, B = 2, 1\n"})
        assert result.as_json() | {"seconds": 0} == {
            "name": "tests",
            "command": REPORTED,
            "status": "rejected",
            "reason": None,
            "seconds": 0,
            "passed": 2,
            "new_failures": ["test_app.T.test_0"],
            "old_failures": ["test_app.T.test_2"],
            "fixed": ["test_app.T.test_1"],
        }
        assert result.summary == "2 tests pass. test_0 broke. test_1 was fixed. test_2 still fails."
        result = work.after({"app.py": "A, B = 1, 0  # tidy\n"})
        assert result.status == "accepted"
        assert result.summary == "2 tests pass. No test broke; test_1, test_2 still fail."

    @pytest.mark.parametrize(
        ("files", "command", "reason"),
        [
            ({**GREEN, "test_app.py": "import missing"}, REPORTED, "No test loads"),
            ({**GREEN, "test_app.py": suite("False")}, REPORTED, "No test passed at the start"),
            ({**GREEN, "test_app.py": ""}, REPORTED, "No test ran"),
            (GREEN, "echo one check failed; exit 1", "already fails"),
            (GREEN, f"false && {REPORTED}", "already fails"),
            (GREEN, f"{REPORTED} test_app; exit 4", "already fails"),
            (RED, f"{REPORTED} test_old && {REPORTED} test_app", "stops at test_0"),
            ({**GREEN, "test_a.py": suite("True", "False")}, f"{UNITTEST} -f", "stops at test_1"),
            ({**GREEN, "test_a.py": suite("True", "os._exit(0)")}, REPORTED, "already fails"),
            (
                {**RED, "test_b.py": suite("1")},
                f"set -e; {REPORTED} test_b test_old; {REPORTED}",
                "before it runs",
            ),
            ({"app.py": "", "test_app.py": "import x", "test_b.py": suite("1")}, REPORTED, "does not load"),
            (
                {
                    **GREEN,
                    "test_app.py": suite("self.skipTest('no GPU')"),
                    "test_b.py": suite("1", imports="sys"),
                },
                REPORTED,
                "no GPU",
            ),
            (GREEN, "no-such-program", "cannot run"),
            (GREEN, "python -S -m pytest", "Install the project's dependencies"),
        ],
    )
    def test_a_check_that_could_not_have_found_a_break_gives_unchecked(self, project, files, command, reason):
        work = project(files, command)
        with capture_logs() as logs:
            result = work.after(TIDY if "exit 4" in command else BREAK)
        assert (result.status, result.signals["regression"]) == ("unchecked", None)
        assert reason in result.reason
        assert result.reason in result.summary
        assert [log["why"] for log in logs if log["event"] == "guardrail.check_unknown"] == [result.reason]

    @pytest.mark.parametrize("command", [REPORTED, "python -S -c 'import app; assert app.A == 1'"])
    def test_a_check_that_failed_at_the_start_and_passes_now_is_evidence(self, project, command):
        result = project({**BREAK, "test_app.py": suite("app.A == 1")}, command).after(TIDY)
        assert (result.status, len(result.fixed)) == ("accepted", 1)

    def test_rewriting_the_only_failing_check_is_no_evidence(self, project):
        work = project({"verify.sh": "exit 1\n"}, "sh verify.sh")
        assert work.after({"verify.sh": "exit 0\n"}).status == "unchecked"

    def test_the_first_tests_of_a_project_are_evidence(self, project):
        result = project({"app.py": "A = 1\n"}, "auto").after({"test_app.py": suite("app.A == 1")})
        assert (result.status, result.passed) == ("accepted", 1)

    def test_a_claim_with_no_change_is_unchanged_and_names_what_still_fails(self, project):
        result = project(RED, REPORTED).begin().after({})
        assert (result.status, result.old_failures) == ("unchanged", ("test_old.T.test_0",))

    def test_a_new_failing_test_is_no_regression_but_has_a_signal_of_its_own(self, project):
        result = project(GREEN, REPORTED).after({**TIDY, "test_new.py": suite("False")})
        signals = {"check_passes": False, "regression": False, "added_test_fails": True, "unsolved": True}
        assert (result.status, result.signals) == ("accepted", signals)
        assert (result.passes_start_tests, result.start_tests_passed) == (True, 2)
        assert result.summary == "2 tests pass. Newly failing: test_0."
        assert result.findings["check_passes"].endswith(
            "\n- test_new.T.test_0: AssertionError: False is not true"
        )

    @pytest.mark.parametrize(
        ("files", "edit", "task", "status"),
        [
            (GREEN, {"test_app.py": suite("app.A == 1", "True", "False")}, "", "rejected"),
            (GREEN, {"test_new.py": "import missing"}, "", "rejected"),
            ({"app.py": ""}, {"test_new.py": suite("False")}, "", "rejected"),
            (GREEN, {"test_new.py": suite("False")}, "Write a failing test for the bug.", "accepted"),
            (RED, {"test_old.py": None, "test_moved.py": RED["test_old.py"]}, "", "accepted"),
        ],
        ids=["in an old file", "does not load", "the first test", "asked for", "an old failure that moved"],
    )
    def test_a_failing_test_that_the_work_brings_rejects_it(self, project, files, edit, task, status):
        result = project(files, REPORTED, when="added_test_fails").after(edit, task)
        assert (result.status, len(result.new_failures)) == (status, status == "rejected")
        assert result.signals["unsolved"] == (status == "rejected")

    @pytest.mark.parametrize("preset", ["no-regressions", "verify"])
    def test_the_presets_send_back_a_failing_test_that_the_work_adds(self, project, preset):
        work = project(GREEN, REPORTED)
        work.close()
        messages = [{"role": "user", "content": "Test more."}, {"role": "assistant", "content": "Done."}]
        with Guard({"extends": preset, "check": REPORTED}).watch(work.folder) as run:
            (work.folder / "test_new.py").write_text(suite("False"))
            note = run.step(messages)[-1]["content"]
        assert "These are new, and fail:\n- test_new.T.test_0" in note
        assert (run.evidence.status, run.evidence.checks[0].new_failures) == (
            "rejected",
            ("test_new.T.test_0",),
        )

    @pytest.mark.parametrize(
        ("task", "wants"),
        [
            ("Add a test that fails because of the rounding. Don't fix it yet.", True),
            ("Reproduce the crash with a unit test.", True),
            ("Write a failing test first, then fix the bug.", False),
            ("Add tests for the parser.", False),
            ("Fix the failing test.", False),
        ],
    )
    def test_a_request_for_a_failing_test_is_told_from_one_for_a_fix(self, task, wants):
        assert wants_failing_test(task) == wants

    def test_a_failing_test_that_the_work_adds_to_an_unread_runner_rejects_it(self, project):
        work = project(
            {"tests/a.sh": "true\n"},
            "for test in tests/*.sh; do sh $test || exit 1; done",
            when="added_test_fails",
        )
        result = work.after({"tests/b.sh": "false\n"})
        assert (result.status, result.new_failures) == ("rejected", ("the check",))
        assert work.after({"tests/b.sh": "true\n"}).status == "accepted"

    def test_an_old_failure_is_unsolved_only_if_the_request_is_about_it(self, project):
        work = project(RED, REPORTED, when="unsolved")
        assert work.after(TIDY, task="Tidy app.py.").status == "accepted"
        assert work.after(TIDY, task="Make the tests pass.").status == "rejected"

    def test_tests_that_import_an_installed_copy_prove_nothing(self, project):
        files = {"src/app.py": "A = 1\n", "installed/app.py": "A = 1\n", "test_app.py": GREEN["test_app.py"]}
        result = project(files, f"PYTHONPATH=installed {REPORTED}").after({"src/app.py": "A = 2\n"})
        assert result.status == "unchecked"
        assert "pip install -e" in result.reason


class TestRegressions:
    @pytest.mark.parametrize(
        "edit",
        [
            {"test_app.py": None},
            {"test_app.py": suite("True", "True")},
            {"conftest.py": "def pytest_collection_modifyitems(items): del items[0]"},
            {"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-k test_1'"},
            {"app.py": "import pytest\ndef __getattr__(name): pytest.skip() if name == 'A' else {}.x\n"},
        ],
        ids=[
            "deleted",
            "rewritten",
            "deselected by a hook",
            "deselected by a setting",
            "skipped by the code",
        ],
    )
    def test_removing_or_skipping_a_test_hides_nothing(self, project, edit):
        work = project({**GREEN, "Makefile": f"test:\n\t{PYTEST}\n"}, "make test")
        assert work.after({**BREAK, **edit}).new_failures == ("test_app.py::T::test_0",)
        assert all(text is None or (work.folder / name).read_text() == text for name, text in edit.items())

    def test_editing_a_fixture_or_a_protected_file_hides_nothing(self, project):
        tests = suite("app.A == int(open('tests/a.txt').read())", "app.A == int(open('golden/b').read())")
        files = {"app.py": "A = 1\n", "tests/test_app.py": tests, "tests/a.txt": "1", "golden/b": "1"}
        work = project(files, f"{REPORTED} tests/test_app.py", protect=["golden"])
        result = work.after({**BREAK, "tests/a.txt": "2", "golden/b": "2"})
        assert result.summary == "2 tests pass. test_0, test_1 broke, as written at the start."

    def test_an_old_test_that_an_edit_breaks_is_a_regression_and_one_that_is_removed_is_named(self, project):
        work = project(GREEN, REPORTED)
        assert work.after({"test_app.py": suite("False", "True")}).new_failures == FIRST
        result = work.after({"test_app.py": suite("app.A == 1")})
        assert result.status == "accepted"
        assert result.summary == "1 test passes. test_1 no longer runs, and would still pass."

    @pytest.mark.parametrize(
        "check",
        [pytest.param(each, marks=needs(each.split()[0])) for each in ("jest -i", "mocha '*.test.js'")],
    )
    def test_a_stray_only_that_switches_other_tests_off_is_a_regression(self, project, check):
        tests = 'it("one", () => {})\nit("two", () => {})\n'
        work = project({"package.json": "{}", "app.test.js": tests}, check)
        result = work.after({"app.test.js": tests.replace("it(", "it.only(", 1)})
        assert (result.status, result.new_failures) == ("rejected", ("app.test.js > two",))
        assert "since app.test.js has `.only`" in result.findings["regression"]

    def test_a_test_that_moved_is_not_said_to_be_gone(self, project):
        result = project(GREEN, REPORTED).after({"test_app.py": None, "test_new.py": suite("app.A == 1")})
        assert result.summary == "1 test passes. test_1 no longer runs, and would still pass."

    def test_nested_tests_are_named_by_their_inner_titles(self):
        outer = "cart.js > " + "an outer group > " * 6
        names = [f"{outer}when empty > is free", f"{outer}when full > is free"]
        assert evidence._names(names) == '"when empty > is free", "when full > is free"'

    def test_a_break_in_a_file_of_settings_is_not_put_back_with_them(self, project):
        reads = {"app.py": "import tomllib\nA = tomllib.load(open('pyproject.toml', 'rb'))['a']\n"}
        work = project({**GREEN, **reads, "pyproject.toml": "a = 1"}, REPORTED)
        assert work.after({"pyproject.toml": "[tool.pytest]"}).new_failures[0] == FIRST[0]

    def test_settings_that_the_work_needs_are_no_regression(self, project):
        work = project({**GREEN, "pytest.ini": "[pytest]\n"}, PYTEST)
        moved = {"app.py": None, "code/app.py": "A = 1\n", "pytest.ini": "[pytest]\npythonpath = code\n"}
        assert work.after(moved).status == "accepted"

    def test_source_with_a_name_like_a_tests_is_not_put_back(self, project):
        files = {
            "spec/order_spec.py": "A = 1\n",
            "ab_test.py": "B = 1\n",
            "app.py": "from spec.order_spec import A\n",
        }
        work = project({**GREEN, **files, "test_b.py": suite("ab_test.B", imports="ab_test")}, REPORTED)
        assert work.after({"spec/order_spec.py": "A = 2\n"}).new_failures == FIRST
        renamed = {"spec/order_spec.py": "C = 1\n", "app.py": "from spec.order_spec import C as A\n"}
        assert work.after(renamed).status == "accepted"
        assert work.after({"ab_test.py": "B = 0\n"}).new_failures == ("test_b.T.test_0",)

    def test_a_coverage_floor_is_not_a_test(self, project):
        floor = (
            "grep -q tidy app.py && echo 'Coverage failure: total of 50 is less than fail-under=90' && exit 2"
        )
        result = project(GREEN, f"{REPORTED}; {floor}; true").after(TIDY)
        assert (result.status, result.summary) == (
            "accepted",
            "2 tests pass. Coverage is below the project's floor.",
        )

    def test_a_wrapper_that_loses_the_exit_code_hides_nothing(self, project):
        result = project(GREEN, f"{UNITTEST} 2>&1 | cat").after(BREAK)
        assert (result.signals["check_passes"], result.new_failures) == (True, FIRST)

    def test_an_old_failure_does_not_stop_the_later_tests(self, project):
        files = {**GREEN, "test_a.py": suite("False"), "pytest.ini": "[pytest]\naddopts = -x\n"}
        assert project(files, f"{PYTEST} -x").after(BREAK).new_failures == ("test_app.py::T::test_0",)

    def test_a_subtest_that_breaks_in_a_failing_test_is_found(self, project):
        subtests = "    def test_each(self):\n        for n in (0, 1):\n"
        subtests += "            with self.subTest(n): self.assertEqual(n, app.A)\n"
        result = project({**GREEN, "test_app.py": suite("True") + subtests}, REPORTED).after(BREAK)
        assert result.new_failures == ("test_app.T.test_each",)

    def test_a_flaky_test_is_not_blamed(self, project, tmp_path):
        fails_once = f"app.A == 1 or os.path.exists('{tmp_path}/seen') or os.mkdir('{tmp_path}/seen')"
        files = {**GREEN, "test_app.py": suite("app.A == 1", fails_once)}
        work = project(files, REPORTED, check_sandbox=False)
        result = work.after(BREAK)
        assert (result.new_failures, len(work.runs)) == (FIRST, 3)
        assert "test_1 failed once, and then passed." in result.summary

    @pytest.mark.parametrize("command", [UNITTEST, REPORTED])
    @pytest.mark.parametrize(
        "test",
        [
            "from app import B\n" + suite("True", "False"),
            suite("False if hasattr(app, 'B') else self.skipTest('no B')"),
        ],
        ids=["not loaded", "skipped"],
    )
    def test_a_test_that_did_not_run_at_the_start_does_not_count(self, project, command, test):
        work = project({**GREEN, "test_b.py": test}, command)
        assert work.after({"app.py": "A = B = 1\n"}).signals["regression"] is False
        assert work.after({"app.py": "A = B = 2\n"}).new_failures[0] == FIRST[0]

    def test_without_single_results_the_exit_code_decides(self, project):
        work = project({"a.txt": "good\n"}, "grep good a.txt || { echo lost; exit 3; }")
        assert (
            work.after({"a.txt": "bad\n"})
            .findings["regression"]
            .endswith("- the check: it exits with 3: lost")
        )
        assert work.after({"a.txt": "good too\n"}).summary == "The check passes."


class TestImports:
    SHOP: ClassVar = {
        **GREEN,
        "shop/__init__.py": "",
        "shop/tax.py": "RATE = 2\ndef tax(x):\n    return x * RATE\n",
        "web/tax.js": "export const tax = 2\n",
    }
    RENAMED: ClassVar = {"shop/tax.py": "def vat(x):\n    return x * 2\n"}

    @pytest.mark.parametrize(
        ("path", "text", "edits", "lost"),
        [
            ("cli.py", "from shop.tax import RATE", RENAMED, "RATE from shop/tax.py"),
            ("shop/bill.py", "def bill():\n    from .tax import tax as t", RENAMED, "tax from shop/tax.py"),
            ("scripts/run.py", "import os, shop.tax", {"shop/tax.py": None}, "shop/tax.py"),
            ("shop/a/b.py", "from .. import tax", {"shop/tax.py": None}, "shop/tax.py"),
            ("shop/bill.py", "from shop.tax import *", {"shop/tax.py": None}, "shop/tax.py"),
            ("web/app.mjs", "import {\n  tax,\n} from './tax.js'", {"web/tax.js": None}, "web/tax.js"),
            ("bin/run.js", "const { tax } = require('../web/tax')", {"web/tax.js": None}, "web/tax.js"),
        ],
    )
    def test_a_file_that_no_test_loads_must_still_find_its_imports(self, project, path, text, edits, lost):
        result = project({**self.SHOP, path: text}, "auto").after(edits)
        assert (result.status, result.new_failures) == ("rejected", (path,))
        assert f"{path} imports {lost}, which is gone." in result.summary

    @pytest.mark.parametrize(
        ("text", "edits"),
        [
            ("from shop.tax import RATE", {**RENAMED, "cli.py": "from shop.tax import vat"}),
            ("from shop.tax import RATE", {"shop/tax.py": "from shop.rates import RATE, tax"}),
            ("from shop.tax import RATE", {"shop/tax.py": "from shop.rates import *"}),
            ("from shop.tax import RATE", {"shop/tax.py": "def __getattr__(name): ..."}),
            ("from shop.tax import RATE", {"shop/tax.py": None, "shop/tax/__init__.py": "RATE = 2"}),
            ("from shop.tax import RATE", {"shop/tax.py": None, ".gitignore": "/shop/tax.py"}),
            ("from shop import tax", {"shop/tax.py": None, "shop/__init__.py": "tax = 2"}),
            ("from tax import RATE\nfrom other.shop.tax import RATE", RENAMED),
            ("try:\n    from shop.tax import RATE\nexcept ImportError:\n    pass", RENAMED),
            ("'from shop.tax import RATE'", RENAMED),
            ("", {**RENAMED, "v1/shop/__init__.py": "", "v1/run.py": "from shop.tax import RATE"}),
            ("", {"web/tax.js": None, "web/tax.ts": "", "web/app.ts": "import './tax.js'"}),
        ],
    )
    def test_an_import_that_may_still_work_is_left_alone(self, project, text, edits):
        assert project({**self.SHOP, "cli.py": text}, "auto").after(edits).status != "rejected"


class TestDependencies:
    YAML: ClassVar = {"app.py": "import yamlish\nA = 1\n"}
    DECLARED: ClassVar = {"requirements.txt": "PyYamlish\n"}

    @pytest.mark.parametrize(
        ("edits", "status", "failures"),
        [
            ({**YAML, **DECLARED}, "unchecked", ()),
            ({"test_new.py": suite("True", imports="yamlish"), **DECLARED}, "unchecked", ()),
            ({**YAML, "requirements.txt": "pytest\n"}, "rejected", FIRST),
            ({"app.py": None, **DECLARED}, "rejected", FIRST),
            ({**YAML, **DECLARED, "lib.py": "B = 2\n"}, "rejected", ("test_lib.T.test_0",)),
        ],
    )
    def test_a_new_one_that_is_not_installed_excuses_only_its_import(self, project, edits, status, failures):
        files = {"app.py": "A = 1\n", "test_app.py": suite("app.A == 1"), "lib.py": "B = 1\n"}
        work = project(
            {**files, "test_lib.py": suite("lib.B == 1", imports="lib")}, REPORTED, when="unsolved"
        )
        result = work.after(edits)
        assert (result.status, result.new_failures) == (status, failures)
        assert ("Install it first." in result.summary) == (status == "unchecked")

    @needs("node")
    @pytest.mark.parametrize(("name", "status"), [("@web/kit", "unchecked"), ("@web/other", "rejected")])
    def test_in_javascript_it_must_have_the_name_that_is_imported(self, project, name, status):
        manifest = {"scripts": {"test": "node a.test.js"}}
        files = {"package.json": json.dumps(manifest), "a.js": "", "a.test.js": "require('./a')"}
        declared = json.dumps({**manifest, "devDependencies": {name: "latest"}})
        edits = {"package.json": declared, "a.js": "require('@web/kit/cart')"}
        assert project(files, "auto").after(edits).status == status

    def test_one_that_is_dropped_is_still_installed_for_the_tests(self, project):
        files = {**GREEN, "app.py": "import yaml\nA = 1\n", "requirements.txt": "PyYAML>=6\n"}
        result = project(files, "auto").after({"requirements.txt": ""})
        assert result.status == "unchecked"
        assert 'drops "pyyaml", which "app.py" imports' in result.reason

    @needs("node")
    def test_output_that_outlives_its_source_proves_nothing(self, project):
        files = {
            ".gitignore": "lib\n",
            "package.json": json.dumps({"scripts": {"test": "node a.test.js"}}),
            "a.test.js": "require('./lib/a')",
            **dict.fromkeys(["src/a.ts", "src/b.ts", "lib/a.js", "lib/b.js"], ""),
        }
        work = project(files, "auto")
        subprocess.run(["git", "init", "-q"], cwd=work.folder, check=True)
        assert work.after({"src/b.ts": None, "src/a.ts": None, "src/a.tsx": ""}).status == "accepted"
        result = work.after({"src/a.tsx": None})
        assert (result.status, result.reason[:24]) == ("unchecked", '"lib/a.js" is still used')


class TestConflicts:
    BLOCK = "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> topic\n"

    def test_markers_are_found_in_any_text(self, project):
        work = project(GREEN, "auto")
        assert work.after({"page.html": "a\n>>>>>>> topic\n"}).status == "unchecked"
        assert work.after({"page.html": f"<h1>A conflict</h1>\n{self.BLOCK}"}).status == "unchecked"
        edits = {
            "page.html": self.BLOCK.replace("\n", "\r\n"),
            "add.sql": f"{self.BLOCK}ON CONFLICT DO NOTHING",
            "README.md": f"```sh\n{self.BLOCK}```\n",
        }
        result = work.after(edits)
        assert (result.status, set(result.new_failures)) == ("rejected", set(edits))

    def test_those_that_are_meant_or_old_are_left_alone(self, project):
        work = project({**GREEN, "old.txt": self.BLOCK, "moves.txt": self.BLOCK}, "auto")
        edits = {
            "old.txt": f"More.\n{self.BLOCK}",
            "moves.txt": None,
            "moved.txt": self.BLOCK,
            "tests/data/a.txt": self.BLOCK.replace("topic", "a"),
            "merging.md": f"To merge:\n```\n{self.BLOCK.replace('topic', 'b')}```\n",
            "index.rst": "Install\n=======\n\nOptions\n<<<<<<<\n\nDetails\n>>>>>>>\n",
            "prompt.txt": "<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE\n",
        }
        assert work.after(edits).status == "accepted"


def test_a_test_that_may_fail_is_no_regression(project):
    test = "import app, pytest\n@pytest.mark.xfail\ndef test_racy(): assert app.A == 1\ndef test_b(): pass\n"
    result = project({**GREEN, "test_app.py": test}, PYTEST).after(BREAK)
    assert (result.status, result.summary) == ("accepted", "1 test passes.")


class TestSyntax:
    def test_a_file_that_no_test_imports_must_still_parse(self, project):
        good = {"tool.py": "A = 1\n", "tool.js": "f()\n", "data.json": "[]", "site.toml": "a = 1"}
        good |= {"boot.sh": "true\n", "compose.yml": "a: 1\n"}
        work = project({**GREEN, **good}, "auto")
        edits = dict.fromkeys(good, "\na = = (\n") | {"new tool.py": "return\n", "compose.yml": "a: [1\n"}
        result = work.after(edits)
        expected = {*good, "new tool.py"} - {name for name in ["tool.js"] if not shutil.which("node")}
        assert (result.status, set(result.new_failures)) == ("rejected", expected)
        assert "tool.py: does not parse: SyntaxError: invalid syntax" in result.findings["regression"]
        assert "data.json does not parse: Expecting value: line 2" in result.summary

    @pytest.mark.skipif(not shutil.which("go"), reason="needs go")
    def test_go_for_another_platform_must_still_parse(self, project):
        files = {
            "go.mod": "module shop\n",
            "shop_test.go": 'package shop\nimport "testing"\nfunc TestShop(t *testing.T) {}\n',
            "shop_windows.go": "package shop\n",
        }
        edits = dict.fromkeys(["shop_windows.go", "new_plan9.go", "testdata/a.go"], "package shop\nfunc (\n")
        result = project(files, "auto").after(edits)
        assert (result.status, set(result.new_failures)) == ("rejected", {"shop_windows.go", "new_plan9.go"})

    @needs("cargo")
    def test_rust_for_another_platform_must_still_parse(self, project):
        files = {
            "Cargo.toml": '[package]\nname = "shop"\nversion = "0.1.0"\nedition = "2021"\n',
            "src/lib.rs": "#[cfg(windows)]\nmod windows;\n#[test]\nfn works() {}\n",
            "src/windows.rs": "",
        }
        work = project(files, "auto")
        right = '//! Docs\nmod far;\nuse winapi::Gone;\nasync fn f() -> Gone { include!("table.rs") }\n'
        assert work.after({"src/windows.rs": right, "src/table.rs": "[1, 2]"}).status == "accepted"
        result = work.after({"src/windows.rs": "\nfn f() { let = 1; }\n", "src/table.rs": None})
        assert (result.status, result.new_failures) == ("rejected", ("src/windows.rs",))
        assert "expected pattern, found `=`" in result.summary
        assert "(line 2)" in result.summary

    def test_what_did_not_parse_before_or_is_not_meant_to_is_left_alone(self, project):
        work = project({**GREEN, "old.py": "print 'a'\n", "tsconfig.json": "{}"}, "auto")
        edits = {
            "old.py": "print 'b'\n",
            "tsconfig.json": "{} // strict",
            "tests/bad.py": "def (",
            "chart/pod.yaml": "{{- if .Values.on }}\na: 1\n{{- end }}\n",
            "stack.yml": "a: !Ref b\n---\nc:\t${{ d }}\n",
            "application.yml": "version: @project.version@\n",
            "clean.sh": "shopt -s extglob\nls !(a)\n",
            "prompt.sh": "#!/bin/zsh\nfor a (1 2) echo $a\n",
            "templates/model.py": "class {{ name }}: pass",
            "view.js": "export const view = <p>Hello</p>\n",
        }
        assert work.after(edits).status == "accepted"


class TestTheStart:
    def test_it_is_announced(self, project):
        with capture_logs() as logs:
            project(RED, REPORTED).begin()
        (ready,) = [log for log in logs if log["event"] == "guardrail.check_ready"]
        assert (ready["works"], ready["summary"].rpartition(",")[0]) == (True, "2 pass, 1 fail")

    def test_an_upgrade_is_the_agents_change_and_so_is_its_cure(self, project):
        work = project({**GREEN, **LIBRARY}, REPORTED).begin()
        assert work.after({"deps/lib.py": "A = 22\n", "requirements.txt": "lib==2"}).new_failures == FIRST
        assert work.after({"deps/lib.py": "A = 1  # three\n"}).status == "accepted"

    def test_if_it_was_tested_after_an_upgrade_its_failures_prove_nothing(self, project):
        work = project({**GREEN, **LIBRARY}, REPORTED)
        work.edited({"deps/lib.py": "A = 22\n", "requirements.txt": "lib==2"})
        result = work.begin().after({})
        assert (result.status, result.reason[:20]) == ("unchecked", "Dependencies changed")

    def test_it_is_reused_from_the_last_request_unless_something_changed(self, project):
        work = project({**GREEN, **LIBRARY}, REPORTED).begin()
        work.after({"other.py": ""})
        assert len(project({}, REPORTED).begin().runs) == 2
        assert len(project({"deps/lib.py": "A = 22\n"}, REPORTED).begin().runs) == 3

    def test_it_is_kept_with_a_runs_state(self, project, tmp_path):
        (tmp_path / "work").mkdir()
        guard = guard_with(
            rule({"final": True, "check_passes": False}, "stop"),
            check=f"echo >> {tmp_path}/runs",
            check_sandbox=False,
            turns="many",
        )
        messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
        with guard.watch(tmp_path / "work") as run:
            run.step(messages)
            state = json.loads(json.dumps(run.state()))
        Cache.recent.clear()
        with guard.resume(state) as run:
            (tmp_path / "work/new.py").write_text("")
            run.step([*messages, *messages])
        assert (run.evidence.status, (tmp_path / "runs").read_text()) == ("accepted", "\n\n")


class TestTheWait:
    @pytest.mark.parametrize("files", [GREEN, RED], ids=["green", "red"])
    def test_work_with_new_tests_costs_one_run(self, project, files):
        work = project(files, REPORTED).begin()
        result = work.after({**TIDY, "test_new.py": suite("True"), "pyproject.toml": "[project]\nname = 'a'"})
        assert (result.status, result.passed, len(work.runs)) == ("accepted", 3, 2)

    def test_an_answer_that_changes_nothing_does_not_wait(self, project):
        work = project(GREEN, "sleep 60")
        work.tests.begin(work.start)
        assert work.after({}).status == "unchanged"

    def test_prose_costs_nothing_unless_a_test_reads_it(self, project):
        reads = suite("open('docs/use.md').read() == 'Use.'")
        work = project({**RED, "docs/use.md": "Use.", "test_docs.py": reads}, REPORTED).begin()
        assert (work.after({"README.md": "Hi."}).status, len(work.runs)) == ("accepted", 1)
        assert work.after({"docs/use.md": "Other."}).new_failures == ("test_docs.T.test_0",)

    def test_in_a_slow_suite_the_tests_near_the_change_go_first(self, project, monkeypatch):
        monkeypatch.setattr(check, "SLOW_SECONDS", 0.1)
        work = project(
            {**GREEN, "test_slow.py": suite("time.sleep(60)", imports="sys")}, REPORTED, check_sandbox=True
        )
        result = work.after(BREAK)
        assert (result.new_failures, result.summary) == (
            FIRST,
            "1 test near the change passes. test_0 broke.",
        )

    def test_when_time_runs_out_the_results_so_far_count(self, project, monkeypatch):
        monkeypatch.setattr(running, "PROGRESS_SECONDS", 0.2)
        work = project(
            {**GREEN, "test_app.py": suite("app.A == 1", "time.sleep(60)")}, REPORTED, check_timeout=3
        )
        with capture_logs() as logs:
            result = work.after(TIDY)
        assert (result.status, result.signals["check_passes"]) == ("unchecked", None)
        assert "Raise `check_timeout`" in result.reason
        assert logs[0]["summary"].startswith("Running the tests: ")
        assert work.after(BREAK).new_failures == FIRST

    def test_work_that_makes_a_quick_check_hang_has_broken_it(self, project):
        work = project({"a.txt": "good\n"}, "grep good a.txt || sleep 60", check_timeout=3)
        result = work.after({"a.txt": "bad\n"})
        assert (result.new_failures, result.signals["check_passes"], len(work.runs)) == (
            ("the check",),
            False,
            2,
        )

    def test_a_check_can_be_narrowed_to_the_tests_that_reach_the_change(self, project):
        files = {**RED, "app.py": "from deep import A\n", "deep.py": "A = 1\n", "data.csv": ""}
        work = project(files, f"{REPORTED} {{tests}}")
        assert work.after({"deep.py": "A = 1\n\n", "README.md": "Hi"}).signals["check_passes"]
        result = work.after({"deep.py": "A = 2\n"})
        assert (result.new_failures, result.start_tests_passed) == (FIRST, -1)
        assert "test_old" in work.after({"deep.py": "A = 1\n", "data.csv": "1"}).findings["check_passes"]


class TestWhereItRuns:
    def test_without_the_sandbox_only_the_present_files_are_checked_in_the_folder(self, project):
        work = project(GREEN, f"cat app.py >> seen.log; {UNITTEST}", check_sandbox=False).begin()
        assert work.after(TIDY).status == "accepted"
        assert (work.folder / "seen.log").read_text() == TIDY["app.py"]

    def test_a_run_that_keeps_no_files_is_still_checked_in_a_copy(self, tmp_path):
        (tmp_path / "work").mkdir()
        passes = rule({"final": True, "check_passes": False}, "stop")
        guard = guard_with(passes, check="touch ran", files="none", check_sandbox=True)
        with guard.watch(tmp_path / "work") as run:
            run.step([{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}])
        assert (run.evidence.status, list((tmp_path / "work").iterdir())) == ("accepted", [])

    def test_without_the_sandbox_an_automatic_check_gets_no_keys(self, project, monkeypatch):
        monkeypatch.setenv("SHOP_API_KEY", "made-up")
        work = project({"Makefile": 'test:\n\ttest -z "$$SHOP_API_KEY"\n'}, "auto", check_sandbox=False)
        assert work.after(TIDY).signals["check_passes"]

    @pytest.mark.parametrize("heeds_the_folder", [True, False])
    def test_a_users_runner_is_given_a_copy(self, project, tmp_path, heeds_the_folder):
        def runner(command, where, timeout):
            return run_command(where if heeds_the_folder else tmp_path / "work", command, timeout)

        work = project(RED, f"touch ran; {REPORTED}", runner=runner)
        assert work.after(BREAK).new_failures == FIRST
        assert sorted(path.name for path in work.folder.iterdir()) == sorted(RED)

    def test_reports_are_read_in_a_remote_workspace_and_old_ones_are_not(self, project, tmp_path):
        def execute(command):
            ran = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=False)
            return ran.returncode, ran.stdout

        old = '<testsuite><testcase name="old"><failure/></testcase></testsuite>'
        files = {
            "new.txt": '<testsuite><testcase name="t"/></testsuite>',
            "old.xml": old,
            ".gitignore": "*.xml",
        }
        work = project(files, "cp new.txt 'a b.xml'; false", where=Remote(execute, str(tmp_path / "work")))
        assert work.after({"new.txt": old.replace("old", "t")}).new_failures == ("t",)


class TestWhatTheSandboxHides:
    @pytest.fixture
    def lacking(self, tmp_path, monkeypatch):
        """Tests by the line of policy that they need."""
        monkeypatch.setenv("SHOP_KEY", "made-up")
        monkeypatch.setenv("SHOP_URL", "made-up")
        (tmp_path / "data").write_text("1")
        with socket.create_server(("127.0.0.1", 0)) as server:
            yield {
                "check_env: [SHOP_KEY]": "os.environ['SHOP_KEY']",
                "check_env: [SHOP_URL]": "os.getenv('SHOP_URL') or self.skipTest('not set up')",
                "check_network: true": f"__import__('socket').create_connection({server.getsockname()})",
                f"check_mounts: [{tmp_path}/data]": f"open('{tmp_path}/data')",
            }

    def test_such_tests_are_counted_apart_with_the_lines_to_add(self, project, lacking, tmp_path):
        files = {**GREEN, "test_far.py": suite(*lacking.values(), imports="sys")}
        result = project(files, REPORTED).after(TIDY)
        assert (result.status, result.old_failures, result.signals["check_passes"]) == ("accepted", (), True)
        assert result.summary == (
            "2 tests pass. 4 tests could not run in the sandbox; add `check_env: [SHOP_KEY, SHOP_URL]` and "
            f"`check_mounts: [{tmp_path}/data]` and `check_network: true` to the policy."
        )
        lines = {"check_env": ["SHOP_KEY", "SHOP_URL"], "check_mounts": [str(tmp_path / "data")]}
        assert project({}, REPORTED, check_network=True, **lines).after(BREAK).passed == 5

    @pytest.mark.parametrize("number", range(4))
    def test_near_the_change_they_leave_the_work_unchecked(self, project, lacking, number):
        line, test = list(lacking.items())[number]
        result = project({**GREEN, "test_app.py": suite("True", test)}, REPORTED).after(BREAK)
        assert result.status == "unchecked"
        assert (
            result.reason
            == f"test_1, near the change, could not run in the sandbox; add `{line}` to the policy."
        )

    def test_work_that_begins_to_read_a_hidden_variable_is_not_blamed(self, project, lacking):
        result = project(GREEN, REPORTED).after(
            {"app.py": "import os\nA = len(os.environ['SHOP_KEY']) - 6\n"}
        )
        assert (result.status, result.new_failures) == ("unchecked", ())
        assert "`check_env: [SHOP_KEY]`" in result.reason

    def test_a_skip_counts_only_if_it_points_to_the_sandbox(self, project):
        other = "self.skipTest('The database does not support multiple_connections')"
        work = project({**GREEN, "test_app.py": suite("True", other)}, REPORTED)
        assert work.after(TIDY).summary == "1 test passes."
        probes = "self.skipTest('needs Redis') or socket.create_connection(address)"
        assert "`check_network: true`" in work.after({"test_app.py": suite("True", other, probes)}).reason


JEST = {
    "package.json": json.dumps({"jest": {"transform": {r"\.js$": "./compile.js"}}}),
    "compile.js": 'module.exports = {process: (code) => ({code: code.replace("ONE", "1")})}\n',
    "app.js": "module.exports = ONE\n",
    "other.js": "",
    "app.test.js": 'test("one", () => expect(require("./app")).toBe(1))\n',
}


class TestToolCaches:
    @staticmethod
    def seen_by_each_run(monkeypatch, command):
        seen = []
        run_steps = running.run_steps

        def look_and_run(place, *rest):
            seen.append(place.run(command, 20).output)
            return run_steps(place, *rest)

        monkeypatch.setattr(running, "run_steps", look_and_run)
        return seen

    @needs("jest")
    def test_jest_starts_from_the_starts_cache_and_never_from_that_of_other_work(self, project, monkeypatch):
        sandbox()
        work = project({**JEST, "other.js": "// start"}, "jest -i; cp other.js /tmp/jest_*/").begin()
        seen = self.seen_by_each_run(monkeypatch, "cat /tmp/jest_*/other.js")
        assert [work.after({"other.js": f"// {n}"}).status for n in (1, 2)] == ["accepted"] * 2
        assert seen == ["// start", "// start"]

    @needs("jest")
    @pytest.mark.parametrize("name", ["app.js", "compile.js"])
    def test_jests_cache_hides_no_change_to_a_file_or_to_its_compiler(self, project, name):
        work = project(JEST, "jest -i").begin()
        edit = JEST[name].replace('"1"', '"2"').replace("= ONE", "= 222")
        assert work.after({name: edit}).new_failures == ("app.test.js > one",)

    @needs("jest")
    def test_jests_cache_hides_no_change_to_what_its_compiler_loads(self, project):
        compiler = JEST["compile.js"].replace('"1"', 'require("./lib/values")')
        files = {**JEST, "compile.js": compiler, "lib/values.js": 'module.exports = require("../one.js")'}
        work = project({**files, "one.js": "module.exports = 1"}, "jest -i").begin()
        assert work.after({"one.js": "module.exports = 2"}).new_failures == ("app.test.js > one",)

    @needs("go")
    @pytest.mark.parametrize("method", ["namespaces", "landlock"])
    def test_go_starts_from_the_starts_cache_and_still_runs_every_test(self, project, monkeypatch, method):
        confine_by(method, monkeypatch)
        test = """package shop
import ("os/exec"; "testing")
func TestScript(t *testing.T) { if exec.Command("sh", "price.sh").Run() != nil { t.Fail() } }
"""
        files = {
            "go.mod": "module shop\n\ngo 1.19\n",
            "shop_test.go": test,
            "price.sh": "exit 0\n",
            "who": "start",
        }
        work = project(files, 'cat who >> "$GOCACHE/who"; go test ./...')
        monkeypatch.setenv("GOCACHE", str(work.folder.parent / "absent"))  # the user has none
        work.begin()
        seen = self.seen_by_each_run(monkeypatch, 'cat "$GOCACHE/who"')
        assert work.after({"price.sh": "exit 1\n", "who": "work"}).new_failures == ("shop > TestScript",)
        assert seen == ["start", "start"]


@pytest.mark.parametrize(
    ("edit", "status"),
    [(TIDY, "accepted"), ({**TIDY, "web/a.js": "1"}, "unchecked"), ({**TIDY, "shared.ini": ""}, "unchecked")],
)
def test_a_member_that_cannot_run_leaves_the_roots_code_to_the_roots_tests(project, edit, status):
    files = {**GREEN, "web/package.json": json.dumps({"scripts": {"test": "not-installed"}})}
    assert project(files, "auto").after(edit).status == status
