import subprocess
import sys

import pytest

from guardrail.trajectory.acts import describe


def bash(command, result, is_error=False):
    return describe("bash", {"command": command}, result, is_error, {})


@pytest.mark.parametrize(
    "form",
    [
        "<returncode>{}</returncode>\n<output>\nhello\n</output>",
        "Chunk ID: 1f\nWall time: 0.1 seconds\nProcess exited with code {}\nOutput:\nhello",
        "Exit code: {}\nWall time: 0 seconds\nOutput:\nhello",
        "hello\n[Command finished with exit code {}]",
        "hello\n\nCommand exited with code {}",
        "hello\nexit code: {}",
        "hello\n[exit {}]",
        "exit={}\nhello",
        '{{"returncode": {}, "output": "hello"}}',
        '{{"output": "hello", "metadata": {{"exit_code": {}, "duration_seconds": 0.1}}}}',
    ],
)
def test_an_exit_code_is_read_in_each_hosts_form(form):
    assert [bash("./tool", form.format(code)).failed for code in (0, 2)] == [False, True]


@pytest.mark.parametrize(
    ("red", "green"),
    [
        ("1 failed, 2 passed in 0.1s", "2 passed, 1 xfailed in 0.1s"),
        (
            "Ran 2 tests in 0.1s\n\nFAILED (errors=1)",
            "Traceback (most recent call last):\nRan 2 tests in 0.1s\n\nOK",
        ),
        ("Tests:       1 failed, 2 passed, 3 total", "Tests:       3 passed, 3 total"),
        ("  2 passing (5ms)\n  1 failing", "  3 passing (5ms)"),
        ("# pass 2\n# fail 1", "# pass 3\n# fail 0"),
        ("--- FAIL: TestA (0.00s)\nFAIL", "ok  \tdemo\t0.01s"),
        ("test result: FAILED. 2 passed; 1 failed", "test result: ok. 3 passed; 0 failed"),
        ("[ERROR] Tests run: 3, Failures: 0, Errors: 1", "[INFO] Tests run: 3, Failures: 0, Errors: 0"),
        ("BUILD FAILED in 2s", "BUILD SUCCESSFUL in 2s"),
        ("\x1b[31m1 failed\x1b[0m in 0.1s", "\x1b[32m1 passed\x1b[0m in 0.1s"),
        ("bash: make: command not found", ""),
    ],
)
def test_a_runners_verdict_is_read_when_a_pipe_hides_its_exit_code(red, green):
    results = [f"<returncode>0</returncode>\n<output>\n{output}\n</output>" for output in (red, green)]
    assert [bash("make test | tail", result).failed for result in results] == [True, False]


@pytest.mark.parametrize("runner", ["pytest -p no:cacheprovider --disable-plugin-autoload", "unittest"])
def test_real_runners_are_read_rightly(tmp_path, runner):
    command, outcomes = f"{sys.executable} -B -m {runner} 2>&1 | tail -5", []
    for value in (1, 22):
        body = f"class T(unittest.TestCase):\n    def test_it(self):\n        assert {value} == 1\n"
        (tmp_path / "test_it.py").write_text(f"import unittest\n{body}")
        output = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True, check=True)
        outcomes.append(bash(command, output.stdout).failed)
    assert outcomes == [False, True]


def test_finding_nothing_is_no_failure_but_a_missing_file_is():
    assert not bash("grep x a.py", "<returncode>1</returncode>\n<output>\n</output>").failed
    assert not bash("diff a b", "Exit code 1\n< x", is_error=True).failed
    assert bash("grep x a.py | head", "grep: a.py: No such file or directory").failed


def test_a_file_that_speaks_of_errors_was_read_all_the_same():
    text = 'x = 1\nprint("exit code 1")\nTraceback (most recent call last):\nValueError: x\n1 failed\n'
    assert not bash("cat a.py", text).failed
    assert not describe("read_file", {"path": "a.py"}, text, False, {}).failed
    assert bash("python a.py", text).failed


def test_a_refused_edit_edits_nothing():
    call = describe("edit", {"path": "a.py", "old_str": "x", "new_str": "y"}, "Error: x not found", False, {})
    assert (call.kind, call.failed, call.files, call.edited) == ("edit", True, ("a.py",), ())
    assert bash("sed -i s/x/y/ a.py", "sed: can't read a.py: No such file or directory").edited == ()
    assert bash("sed -i s/x/y/ a.py && pytest", "1 failed").edited == ("a.py",)


def test_tests_in_the_background_have_run_once_their_verdict_arrives():
    running = "Chunk ID: 1\nWall time: 9 seconds\nProcess running with session ID 7\nOutput:\n"
    done = (
        "Chunk ID: 2\nWall time: 1 seconds\nProcess exited with code 1\nOutput:\n Tests  1 failed | 2 passed"
    )
    start = describe("exec_command", {"cmd": "npm test"}, running, False, {})
    poll, end = (
        describe("write_stdin", {"session_id": 7, "chars": ""}, r, False, {}) for r in (running, done)
    )
    assert [(c.ran_tests, c.failed, c.waits) for c in (start, poll, end)] == [
        (False, False, False),
        (False, False, True),
        (True, True, False),
    ]


@pytest.mark.parametrize(
    "form",
    [
        '{{"chunk_id":"a1","wall_time_seconds":0.1,"exit_code":{},"output":"hello"}}',
        '{{\n  "stdout": "hello",\n  "exitCode": {},\n  "stderr": ""\n}}',
        '{{"stdout": "hello \\"exit_code\\": 9", "code": {}, "stderr": ""}}',
        '{{"stdout": "' + "a" * 9000 + '", "return_code": {}, "stderr": "' + "b" * 9000 + '"}}',
        "{{'ok': True, 'result': {{'output': 'hello', 'exit_status': {}}}}}",
        'Script completed\nWall time 0.1 seconds\nOutput:\n\n{{"output":"hello","exit_code":{},"pid":4}}',
        'Script completed\nOutput:\n{{}}\n-- tool --\n{{"chunk_id":"a","exit_code":{},"output":"hello"}}',
        "<untrusted_context>\nOutput: hello\nExit Code: {}\nProcess Group PGID: 39\n</untrusted_context>",
        "Command: x\nStdout: hello\nError: (none)\nExit Code: {}\nSignal: (none)\nBackground PIDs: (none)",
        "Command failed with exit code {}.\nOutput:\nhello",
        "Command executed in terminal within working directory '/a'.\nExit code: {}\nOutput:\nhello",
        "<status>completed</status>\n\n<exit_code>{}</exit_code>\n\n<output>hello</output>",
    ],
    ids=lambda form: form[:20],
)
def test_an_exit_code_is_read_in_an_object_or_before_a_trailer(form):
    assert [bash("./tool", form.format(code)).failed for code in (0, 2)] == [False, True]


def test_a_verdict_is_read_inside_an_object_but_a_json_file_is_only_content():
    assert bash("pytest | tail", '{"exit_code": 0, "stdout": "F\\n1 failed in 0.1s\\n"}').failed
    content = '{"name": "last job", "exit_code": 1}'
    assert (bash("cat job.json", content).failed, bash("cat job.json", content).result) == (False, content)


def test_a_test_run_in_a_terminal_has_no_verdict_until_the_screen_shows_one():
    def typed(keys, screen):
        call = describe("bash_command", {"keystrokes": keys}, f"New Terminal Output:\n{screen}", False, {})
        return call.ran_tests, call.failed

    assert typed("pytest\n", "collecting ...") == (False, False)
    assert typed("", "1 failed in 9.1s\nme@box:/app# ") == (True, True)
