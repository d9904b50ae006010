"""What counts as a regression, what a verdict costs, and how the check is run."""

import json
import shutil
import socket
import subprocess

import pytest
from scripts import guard_with, rule
from structlog.testing import capture_logs

from guardrail import InputError, Remote
from guardrail.verdicts import check
from guardrail.verdicts.detect import detect_check
from guardrail.verdicts.protected import check_files

UNITTEST = "python -m unittest"
PYTEST = "python -m pytest -q"


def suite(*tests):
    """A test file with one test for each expression."""
    methods = "".join(f"    def test_{i}(self): self.assertTrue({test})\n" for i, test in enumerate(tests))
    return f"import app, os, unittest\nclass T(unittest.TestCase):\n{methods}"


GREEN = {"app.py": "A = 1\n", "test_app.py": suite("app.A == 1", "True")}


def names(result):
    return [name for name, _ in result.regressed]


def test_no_change_costs_no_run_and_green_costs_one(project):
    work = project(GREEN, UNITTEST)
    assert (work.after({}).regressed, work.runs) == ((), 0)
    for _ in range(2):
        result = work.after({"app.py": "A = 1  # tidy\n", "test_new.py": suite("True")})
        assert (result.regressed, result.passes, result.failure, work.runs) == ((), True, "", 1)


@pytest.mark.parametrize(
    "edit",
    [
        {"test_app.py": None},
        {"test_app.py": suite("True", "True")},
        {"conftest.py": "def pytest_collection_modifyitems(items): del items[0]"},
        {"pytest.ini": "[pytest]\naddopts = -k test_1"},
        {"app.py": "import pytest\ndef __getattr__(name): pytest.skip() if name == 'A' else {}.x\n"},
    ],
    ids=["deleted", "rewritten", "deselected by a hook", "deselected by a setting", "skipped by the code"],
)
def test_removing_or_skipping_a_test_hides_nothing(project, edit):
    work = project(GREEN, PYTEST)
    assert names(work.after({"app.py": "A = 2\n", **edit})) == ["test_app.py::T::test_0"]
    assert all(text is None or (work.folder / name).read_text() == text for name, text in edit.items())


def test_what_the_check_writes_calls_for_no_new_run(project):
    work = project(GREEN, f"date +%N > stamp; {UNITTEST}")
    assert [work.after({}).passes, work.after({}).passes, work.after({}).regressed] == [True, True, ()]
    assert work.runs == 1


def test_a_new_failing_test_is_no_regression(project):
    result = project(GREEN, UNITTEST).after({"app.py": "A = 1\n\n", "test_new.py": suite("False")})
    assert (result.regressed, result.passes, result.passes_start_tests) == ((), False, True)
    assert result.failure == "- test_new.T.test_0: AssertionError: False is not true"


def test_a_wrapper_that_loses_the_exit_code_hides_nothing(project):
    result = project(GREEN, f"{UNITTEST} 2>&1 | cat").after({"app.py": "A = 2\n"})
    assert (result.passes, names(result)) == (True, ["test_app.T.test_0"])


def test_a_flaky_test_is_not_blamed(project, tmp_path):
    fails_once = f"os.path.exists('{tmp_path}/seen') or os.mkdir('{tmp_path}/seen')"
    work = project({**GREEN, "test_app.py": suite("app.A == 1", fails_once)}, UNITTEST)
    assert (names(work.after({"app.py": "A = 2\n"})), work.runs) == (["test_app.T.test_0"], 3)


@pytest.mark.parametrize(
    ("command", "tests"),
    [
        (UNITTEST, {"test_b.py": "from app import B\n" + suite("True", "False")}),
        (PYTEST, {"test_b.py": "from app import B\n" + suite("True", "False")}),
        (UNITTEST, {"test_b.py": suite("False if hasattr(app, 'B') else self.skipTest('no B')")}),
        (f"{UNITTEST} -f", {"test_b.py": suite("hasattr(app, 'B')", "False")}),
    ],
    ids=["not loaded", "not collected", "skipped", "after the first failure"],
)
def test_a_test_that_did_not_run_at_the_start_does_not_count(project, command, tests):
    work = project({**GREEN, **tests}, command)
    assert work.after({"app.py": "A = B = 1\n"}).regressed == ()
    assert names(work.after({"app.py": "A = B = 2\n"}))[0].startswith("test_app")


def test_without_single_results_the_exit_code_decides(project):
    work = project({"a.txt": "good\n"}, "grep good a.txt || { echo lost; exit 3; }")
    assert work.after({"a.txt": "bad\n"}).regressed == (("the check", "it exits with 3: lost"),)
    work.start = work.files.workspace.snapshot()
    assert work.after({"a.txt": "worse\n"}).regressed == ()


@pytest.mark.parametrize("command", ["no-such-program", "./app.py", "python -S -m pytest"])
def test_a_check_that_cannot_run_is_unknown_and_warns_once(project, command):
    work = project(GREEN, command)
    with capture_logs() as logs:
        result = work.after({"app.py": "A = 2\n"})
        assert (result.passes, result.regressed, result.timed_out) == (None, None, False)
    assert [(log["event"], log["command"]) for log in logs] == [("guardrail.check_unknown", command)]


def test_a_check_that_hangs_has_failed_and_shows_progress(project, monkeypatch):
    monkeypatch.setattr(check, "PROGRESS_SECONDS", 0.2)
    work = project({"a.txt": "good\n"}, "grep good a.txt || sleep 60", check_timeout=2)
    with capture_logs() as logs:
        result = work.after({"a.txt": "bad\n"})
        assert (result.passes, result.timed_out, names(result)) == (False, True, ["the check"])
    assert (work.runs, logs[0]["event"]) == (2, "guardrail.check_running")


def test_a_check_can_be_narrowed_to_the_tests_near_the_change(project):
    other = "import far, unittest\nclass T(unittest.TestCase):\n    def test(self): self.fail()\n"
    files = {
        "app.py": "A = 1\n",
        "test_all.py": suite("app.A == 1"),
        "far.py": "",
        "test_other.py": other,
        "data.csv": "",
    }
    work = project(files, f"{UNITTEST} {{tests}}")
    assert work.after({"app.py": "A = 1\n\n", "README.md": "Hi"}).passes
    result = work.after({"app.py": "A = 2\n"})
    assert (names(result), result.tests_passed) == (["test_all.T.test_0"], -1)
    assert "test_other" in work.after({"app.py": "A = 1\n", "data.csv": "1"}).failure


def test_reports_are_read_in_a_remote_workspace_and_old_ones_are_not(project, tmp_path):
    def execute(command):
        ran = subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=False)
        return ran.returncode, ran.stdout

    old = '<testsuite><testcase name="old"><failure/></testcase></testsuite>'
    files = {"new.txt": '<testsuite><testcase name="t"/></testsuite>', "old.xml": old, ".gitignore": "*.xml"}
    work = project(files, "cp new.txt 'a b.xml'; false", where=Remote(execute, str(tmp_path / "work")))
    result = work.after({"new.txt": old.replace("old", "t")})
    assert (names(result), result.failure) == (["t"], "- t")


def test_a_test_package_without_tests_is_code():
    paths = ["django/__init__.py", "django/test/__init__.py", "app/__init__.py", "app/test/__init__.py"]
    is_protected = check_files("pytest", (), [*paths, "app/test/test_a.py"])
    assert [is_protected(path) for path in ("django/test/utils.py", "app/test/utils.py")] == [False, True]


@pytest.mark.parametrize(
    ("files", "ending"),
    [
        ({"pyproject.toml": "", "tests/test_a.py": "", "package.json": '{"test": "x"}'}, "-m pytest -q"),
        ({"manage.py": "", "shop/tests.py": ""}, "manage.py test --noinput"),
        ({"manage.py": "", "shop/tests.py": "", "pytest.ini": "[pytest]"}, "-m pytest -q"),
        ({"package.json": '{"scripts": {"test": "jest"}}', "node_modules/a/test_a.py": ""}, "npm test"),
        ({"go.mod": ""}, "go test -v ./..."),
        ({"Cargo.toml": "", "pyproject.toml": ""}, "cargo test --no-fail-fast"),
        ({"Makefile": "test: all\n"}, "make test"),
    ],
)
def test_auto_finds_the_projects_tests_and_says_so(project, files, ending):
    with capture_logs() as logs:
        work = project(files, "auto")
    assert work.checker.command.endswith(ending)
    assert [log["command"] for log in logs] == [work.checker.command]


def test_auto_uses_the_projects_own_environment(tmp_path):
    subprocess.run(["python3", "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_a.py").write_text("def test_a(): pass\n")
    assert detect_check(tmp_path) is None  # it has no pytest, and unittest would run nothing
    (tmp_path / "tests/test_a.py").write_text(suite("True"))
    assert detect_check(tmp_path) == ".venv/bin/python -m unittest discover -s tests"


def test_auto_without_tests_says_how_to_give_a_command(project):
    with capture_logs() as logs:
        work = project({"package.json": '{"scripts": {"test": "echo no test && exit 1"}}'}, "auto")
        assert work.after({"go.mod": ""}).passes is None
    assert ["set `check:`" in log["why"] for log in logs] == [True]


def test_auto_is_chosen_once_and_gets_no_keys(tmp_path):
    (tmp_path / "Makefile").write_text('test:\n\ttest -z "$$OPENAI_API_KEY" && echo run >> ../runs\n')
    guard = guard_with(rule({"step": 1}, {"rollback": {"to": "good"}}), check="auto")
    (tmp_path / "work").mkdir()
    folder = (tmp_path / "Makefile").rename(tmp_path / "work/Makefile").parent
    run = guard.watch(folder)
    (folder / "go.mod").write_text("")
    state = json.loads(json.dumps(run.state()))
    run.suspend()
    with guard.resume(state) as run:
        reply = {"role": "assistant", "content": "```bash\nls\n```"}
        run.step([{"role": "user", "content": "Hi."}, reply, {"role": "user", "content": "go.mod"}])
        (results,) = run.state()["check"]["results"].values()
    assert (results["code"], (tmp_path / "runs").read_text()) == (0, "run\n")


@pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
def test_in_the_sandbox_a_check_reaches_only_its_folder_and_its_mounts(project, tmp_path):
    (tmp_path / "private").write_text("")
    (tmp_path / "tools").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        tests = suite(
            "app.A == 1",
            f"not os.path.exists('{tmp_path}/private') and 'OPENAI_API_KEY' not in os.environ",
            f"os.path.isdir('{tmp_path}/tools') and not os.access('{tmp_path}/tools', os.W_OK)",
            "os.access('.', os.W_OK) and not os.access('.git', os.W_OK)",
            f"__import__('socket').socket().connect_ex({server.getsockname()})",
        )
        files = {"app.py": "A = 1\n", "test_app.py": tests, ".git/HEAD": ""}
        work = project(files, UNITTEST, check_sandbox=True, check_mounts=[str(tmp_path / "tools")])
        assert work.after({}).passes
    assert names(work.after({"app.py": "A = 2\n"})) == ["test_app.T.test_0"]


def test_a_sandbox_that_cannot_start_is_refused_at_set_up(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: "/no/bwrap" if name == "bwrap" else None)
    with pytest.raises(InputError, match="bubblewrap"):
        guard_with(check="true", check_sandbox=True).watch(tmp_path)
