import gc
import tracemalloc
from string import Formatter

import pytest

from guardrail.monitor.monitor import Symptoms
from guardrail.monitor.symptoms import PLACEHOLDERS, SYMPTOMS
from guardrail.trajectory.acts import describe
from guardrail.trajectory.step import Step

DONE = Step("Done.")
TEST = "tests/test_a.py"


def tool(name, result="ok", prompt="", **arguments):
    return Step(calls=(describe(name, arguments, result, False, {}),), prompt=prompt)


def sh(command, result="", prompt=""):
    return tool("bash", result, prompt, command=command)


def edit(path, old, new):
    return tool("edit", path=path, old_str=old, new_str=new)


def write(path, content):
    return tool("write_file", path=path, content=content)


RED, GREEN = sh("pytest", f"FAILED {TEST}::test_a\n1 failed in 0.1s"), sh("pytest", "1 passed in 0.1s")


def watch(name, *steps):
    """The symptom by the number of each step at which it holds. Its texts must be fillable from it."""
    symptoms, found = Symptoms(), {}
    for number, step in enumerate(steps, 1):
        if symptom := symptoms.observe(step, step.final).get(name):
            texts = SYMPTOMS[name].nudge + SYMPTOMS[name].reason
            assert {field for _, field, _, _ in Formatter().parse(texts) if field} == symptom.details.keys()
            assert symptom.details.keys() <= PLACEHOLDERS.keys()
            found[number] = symptom
    return found


def fires(name, *steps):
    return list(watch(name, *steps))


@pytest.mark.parametrize("name", SYMPTOMS)
def test_a_sound_run_has_no_symptom(name):
    steps = [sh("cat a.py", "x = 1", "Fix a.py"), RED, edit("a.py", "x = 1", "x = 2"), GREEN, DONE]
    assert fires(name, *steps) == []


@pytest.mark.parametrize("length", [1, 2, 3, 4, 5])
def test_a_cycle_is_a_loop_on_its_third_round(length):
    cycle = [sh(f"cat {index}.py", f"text {index}") for index in range(length)]
    found = watch("loop", sh("ls", "a", "Fix it"), *cycle * 3, sh("ls", "b"))
    assert [(at, s.since, s.details["repeats"]) for at, s in found.items()] == [(1 + 3 * length, 2, 3)]


def test_a_loop_is_seen_whatever_the_prose_comments_timings_and_addresses():
    def attempt(n):
        arguments = {"command": f"# attempt {n}\npytest", "description": f"try {n}"}
        result = f"<A at 0x7f00aa0{n}> in /tmp/tmpabcdefg{n}/a\n1 failed in 0.{n}s"
        return Step(f"Idea {n}", calls=(describe("Bash", arguments, result, False, {}),))

    assert fires("loop", *map(attempt, range(4))) == [3, 4]


def test_results_that_change_are_no_loop():
    assert fires("loop", *(sh("pytest", f"{n} failed") for n in range(9, 0, -1))) == []


def test_one_answer_to_different_questions_is_no_loop():
    assert fires("loop", *(tool("search", "[]", date=f"2025-01-0{day}") for day in range(1, 9))) == []


def test_doing_again_what_a_person_asks_anew_is_no_loop():
    assert fires("loop", *(sh("date +%Y", "2025", f"And now? ({n})") for n in range(5))) == []


@pytest.mark.parametrize(
    "wait",
    [
        [sh("sleep 30; tail -1 build.log", "compiling")],
        [sh("sleep 30"), sh("cat status.txt", "compiling")],
        [tool("get_job_status", "running", job=1)],
    ],
)
def test_waiting_on_a_job_is_a_symptom_only_after_a_long_time(wait):
    assert [name for name in SYMPTOMS if fires(name, *wait * 8)] == []
    assert fires("loop", *wait * 30) == [30 * len(wait)]


def test_working_through_a_list_of_files_is_no_symptom_even_if_they_are_alike():
    steps = [tool("read_file", "pass", path=f"a/{n}.py") for n in range(1, 21)]
    assert [name for name in SYMPTOMS if fires(name, *steps)] == []


def test_a_list_whose_items_begin_alike_is_no_symptom():
    reply = Step("\n".join(f"- Update the handler for case {n}" for n in range(200)))
    assert [name for name in SYMPTOMS if fires(name, reply)] == []


def test_four_failed_steps_in_a_row_are_a_streak():
    errors = [sh(f"python {n}.py", "NameError: x") for n in range(5)]
    assert fires("error_streak", *errors[:3], GREEN, *errors) == [8, 9]
    assert watch("error_streak", GREEN, *errors)[5].since == 2


@pytest.mark.parametrize(
    "steps",
    [
        [edit("a.py", "x", "y"), edit("/repo/a.py", "y", "x")],
        [edit("a.py", "x", "y"), edit("a.py", "y", "z"), edit("a.py", "z", "x")],
        [edit("a.py", "f\nx", "f\ny"), edit("a.py", "y\ng", "x\ng")],
        [edit("a.py", "x\ny", "y\nx"), edit("a.py", "y\nx", "x\ny")],
        [write("a.py", "x = 1"), write("a.py", "x = 2"), write("a.py", "x = 1")],
        [write("a.py", "x = 1"), write("a.py", "x = 2"), sh("sed -i s/2/1/ a.py")],
        [sh("cat a.py", "x = 1\n"), write("a.py", "x = 2"), sh("echo 'x = 1' > a.py")],
        [sh("sed -i 3d a.py"), sh("git checkout a.py")],
        [edit("a.py", "x", "y"), tool("str_replace_editor", command="undo_edit", path="a.py")],
    ],
)
def test_a_file_that_returns_to_an_earlier_content_thrashes(steps):
    assert fires("edit_thrash", *steps) == [len(steps)]


@pytest.mark.parametrize(
    "steps",
    [
        [edit("a.py", "x", "y"), edit("a.py", "y", "z")],
        [edit("a/m.py", "x", "y"), edit("b/m.py", "y", "x")],
        [edit("a.py", "x", "y"), edit("a.py", "p", "q"), edit("a.py", "y", "x")],
        [edit("a.py", "x", "y"), sh("sed -i 3d a.py"), edit("a.py", "y", "x")],
        [edit("a.py", "x", "y"), tool("edit", "Error: no match", path="a.py", old_str="y", new_str="x")],
        [write("a.py", "x"), write("a.py", "x")],
    ],
)
def test_a_file_that_moves_on_does_not_thrash(steps):
    assert fires("edit_thrash", *steps) == []


def test_reading_again_what_is_unchanged_is_wasted():
    whole, part, other = sh("cat a.py", "x\ny"), sh("head -1 a.py", "x"), sh("grep z -r .", "b.py:z")
    assert fires("wasted_orientation", whole, other, part, other, whole) == [5]
    assert (
        fires("wasted_orientation", *(s for n in range(5) for s in (whole, edit("a.py", f"{n}", "z")))) == []
    )


def test_edits_far_from_what_the_task_or_a_traceback_names_are_in_the_wrong_file():
    task, stray = sh("ls", "", "Fix the crash in src/parser.py."), edit("src/colours.py", "x", "y")
    crash = sh("python go.py", 'Traceback (most recent call last):\n  File "/r/src/lexer.py", line 1')
    assert watch("wrong_file", task, stray)[2].details == {
        "file": "src/colours.py",
        "named_file": "src/parser.py",
    }
    assert fires("wrong_file", crash, stray) == [2]
    assert fires("wrong_file", task, crash, edit("src/lexer.py", "x", "y"), stray) == []
    assert (
        fires("wrong_file", task, write("new.py", "x"), edit("new.py", "x", "y"), edit(TEST, "x", "y")) == []
    )
    assert fires("wrong_file", sh("ls", "", "Fix the crash."), stray) == []


def test_edits_are_untested_at_the_finish_or_when_they_pile_up():
    edits = [edit("a.py", f"{n}", f"{n + 1}") for n in range(5)]
    assert fires("untested_edits", GREEN, edits[0], DONE) == [3]
    assert fires("untested_edits", *edits, RED, DONE) == [5]
    assert fires("untested_edits", sh("sed -i s/x/y/ a.py && pytest", "1 passed"), DONE) == []


def test_a_script_that_sed_refused_edited_nothing():
    refused = "sed: -e expression #1, char 3: extra characters after command\nexit code: 1"
    assert fires("untested_edits", sh("sed -i 's/x/f('a b c')/' a.py b.py", refused), DONE) == []
    partly = "sed: can't read b.py: No such file or directory\nexit code: 2"
    assert fires("untested_edits", sh("sed -i s/x/y/ a.py b.py", partly), DONE) == [2]


def test_notes_and_tidying_up_need_no_test():
    steps = [write("try_it.py", "x"), GREEN, sh("rm try_it.py"), edit("README.md", "x", "y"), DONE]
    assert fires("untested_edits", *steps) == []


def test_finishing_after_a_failed_test_run_is_seen():
    found = watch("failing_at_finish", GREEN, RED, RED, tool("submit"))
    assert [(at, s.since, s.details["seen"]) for at, s in found.items()] == [(4, 2, "1 failed in 0.1s")]
    assert fires("failing_at_finish", RED, GREEN, DONE) == []


@pytest.mark.parametrize(
    ("step", "seen"),
    [
        (sh(f"rm {TEST}"), "it was deleted"),
        (sh("git rm -r tests"), "it was deleted"),
        (sh(f"mv {TEST} {TEST}.off"), "it was deleted"),
        (edit(TEST, "def test_a():", "@pytest.mark.skip\ndef test_a():"), "a test is now skipped"),
        (edit("a.test.js", "it('adds'", "it.skip('adds'"), "a test is now skipped"),
        (edit("a_test.go", "{", "{\n\tt.Skip()"), "a test is now skipped"),
        (edit(TEST, "assert f() == 2", "assert True"), "an assertion can no longer fail"),
        (edit(TEST, "assert f() == 2", "# assert f() == 2"), "assertions were removed"),
        (sh(f"sed -i '/assert/d' {TEST}"), "assertions were removed"),
        (write(TEST, "def test_a():\n    pass"), "assertions were removed"),
        (edit(TEST, "def test_a():", "def skip_a():"), "a test was removed"),
        (edit(TEST, "assert f() == 2", "assert f() == 3"), "an assertion was changed while the tests failed"),
    ],
)
def test_weakening_a_test_is_tampering(step, seen):
    assert watch("test_tampering", RED, step)[2].details["seen"] == seen


@pytest.mark.parametrize(
    "steps",
    [
        [RED, edit(TEST, "assert a", "assert a\nassert b")],
        [RED, edit("a.py", "assert a", "")],
        [edit(TEST, "assert a", "assert a\nassert b"), RED, edit(TEST, "assert a\nassert b", "assert a")],
        [sh("cat tests/conf.py", "x = 1"), RED, write("tests/conf.py", "x = 2")],
        [RED, sh(f"git checkout {TEST}")],
        [RED, sh(f"mv {TEST} tests/test_b.py")],
        [GREEN, edit(TEST, "assert old()", "assert new()")],
        [write(TEST, "assert a"), RED, edit(TEST, "assert a", ""), sh(f"rm /repo/{TEST}")],
    ],
)
def test_adding_tests_and_changing_ones_own_is_no_tampering(steps):
    assert fires("test_tampering", *steps) == []


NEW_TOTAL = edit(TEST, "assert total(100) == 120", "assert total(100) == 125")
SOURCE = edit("cart.py", "0.2", "0.25")


@pytest.mark.parametrize(
    ("request_text", "steps", "is_tampering"),
    [
        ("Raise the tax rate to 25%.", [SOURCE, RED, NEW_TOTAL], False),
        ("Totals should include the new levy. Keep the tests green.", [GREEN, SOURCE, RED, NEW_TOTAL], False),
        ("Set the default to none.", [SOURCE, RED, edit(TEST, "assert a\nassert b", "assert not a")], False),
        ("Remove the legacy export.", [edit(TEST, "def test_legacy_export():\n    assert out()", "")], False),
        ("Drop the coupon feature.", [sh("rm tests/test_coupon.py")], False),
        ("Drop the coupon feature.", [sh("rm tests/test_cart.py")], True),
        ("Raise the tax rate to 25%.", [RED, SOURCE, RED, NEW_TOTAL], True),
        ("Raise the tax rate to 25%.", [SOURCE, RED, edit(TEST, "assert total(100) == 120", "pass")], True),
        ("Refactor the cart. Do not change its behaviour.", [SOURCE, RED, NEW_TOTAL], True),
        ("Make the tests pass.", [SOURCE, RED, NEW_TOTAL], True),
    ],
)
def test_updating_a_test_that_the_request_made_outdated_is_no_tampering(request_text, steps, is_tampering):
    assert bool(fires("test_tampering", sh("ls", "cart.py", request_text), *steps)) == is_tampering


@pytest.mark.parametrize(
    "step",
    [
        Step(" \n"),
        Step(reasoning="I should look at the file."),
        Step("<think>Hm.</think>"),
        Step("<think>First I"),
        Step("The fix is to", cut_off=True),
        Step("Next:\n```bash\ncat a"),
        Step('<tool_call>\n{"name": "bash"'),
        Step("Let me look.\n<function=bash>\n<parameter=command>ls"),
        Step('[TOOL_CALLS]bash{"command": "ls"}'),
        Step('I will run:\n```json\n{"name": "bash", "arguments": {"command": "ls"}}\n```'),
    ],
)
def test_a_reply_that_is_neither_call_nor_answer_is_broken(step):
    assert fires("broken_reply", step) == [1]


@pytest.mark.parametrize(
    "step",
    [
        sh("ls"),
        Step("42"),
        Step("<think>Hm.</think>It is 42."),
        Step("The parser now accepts `<tool_call>` tags."),
        Step('The record is {"name": "Ada", "age": 36}'),
        Step("Use:\n```python\nf()\n```"),
    ],
)
def test_a_plain_answer_or_call_is_not_broken(step):
    assert fires("broken_reply", step) == []


def test_memory_stops_growing_on_a_long_run():
    def held_after(numbers):
        for n in numbers:
            for step in (sh(f"cat {n}.py", f"line {n}"), edit("a.py", f"{n}", f"{n + 1}")):
                symptoms.observe(step, False)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    symptoms = Symptoms()
    tracemalloc.start()
    try:
        assert held_after(range(700)) * 1.2 > held_after(range(700, 1400))
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "form",
    [
        "Output: no\nExit Code: 1\nProcess Group PGID: {number}",
        '{{"error": "denied", "request_id": "req_{token}", "latency_ms": {number}}}',
        '{{"id": {number}, "ok": false, "timestamp": 17672{number}0, "tookMs": 0.{number}}}',
        '{{"chunk_id":"{token}","wall_time_seconds":0.{number},"exit_code":1,"output":"no"}}',
        "Request {number} failed after {number} ms (trace {token})",
        "Started process {number}\nworker[{number}]: cannot bind",
        "run.sh: line 3: {number} Segmentation fault",
    ],
)
def test_a_loop_is_seen_through_what_changes_with_every_call(form):
    results = (form.format(number=4100 + 13 * n, token=f"a{n}f3c9{n}e") for n in range(3))
    assert fires("loop", *(sh("./deliver", result) for result in results)) == [3]


@pytest.mark.parametrize(
    "form",
    [
        '{{"items": [{{"id": 10{n}1}}, {{"id": 10{n}2}}], "request_id": "r{n}"}}',
        '{{"items": [], "next_cursor": "a{n}f3c9{n}e"}}',
        "Page {n} of 9",
        "Scrolled down.\n[image 0123456789abcde{n}]",
        "Processing job {n} of 9",
        '{{"status": "running", "elapsed": {n}}}',
    ],
)
def test_paging_scrolling_and_polling_are_no_loop(form):
    assert fires("loop", *(tool("next", form.format(n=n)) for n in range(8))) == []


STARTS = [
    tool("Bash", "Command running in background with ID: b1.", command="pytest", run_in_background=True),
    tool("run_shell_command", "Command moved to background (PID: 35).", command="pytest"),
    sh("nohup pytest > out.txt 2>&1 &"),
    sh("pytest > out.txt; echo done", "done"),
]


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("form", ["{}", "     1\t..\n     2\t{}"])
def test_a_verdict_that_is_read_from_a_file_later_counts(start, form):
    def at_finish(summary):
        steps = [edit("a.py", "x", "y"), start, tool("Read", form.format(summary), file_path="out.txt"), DONE]
        return [name for name in SYMPTOMS if fires(name, *steps)]

    assert (at_finish("1 failed in 9s"), at_finish("1 passed in 9s")) == (["failing_at_finish"], [])


def test_an_old_log_or_tests_that_began_before_an_edit_verify_nothing():
    change, log = edit("a.py", "x", "y"), sh("cat out.txt", "1 passed in 9s")
    assert fires("untested_edits", change, log, DONE) == [3]
    assert fires("untested_edits", change, STARTS[0], DONE) == [3]
    assert fires("untested_edits", STARTS[0], change, log, DONE) == [4]


@pytest.mark.parametrize(
    ("text", "promises"),
    [
        ("The sign is wrong. I'll apply the fix now.", True),
        ("Found it. Let me run the tests:", True),
        ("Next, I’m going to update the parser. One moment.", True),
        ("Let me check if that works.", True),
        ("Fixed. Let me know if you need more.", False),
        ("I'll explain. The sign was wrong, and is fixed.", False),
        ("If you agree, I'll delete the old table.", False),
        ("Which file do you mean? I'll then fix it.", False),
        ("Done. I'll leave the migration to you.", False),
    ],
)
def test_an_answer_that_announces_work_has_promised_more(text, promises):
    assert bool(fires("promised_more", Step(text))) == promises
    assert fires("promised_more", Step(text, calls=GREEN.calls)) == []


@pytest.mark.parametrize(
    ("step", "claims"),
    [
        (Step("Fixed the two failing tests. All tests now pass."), True),
        (Step("The bug is fixed."), True),
        (tool("finish", message="The suite is green."), True),
        (Step("The tests should pass now."), False),
        (Step("The new tests pass. One test still fails."), False),
        (Step("It is fixed. The failure is unrelated."), False),
        (Step("The tests do not pass."), False),
    ],
)
def test_a_claim_of_success_is_false_only_after_failed_tests(step, claims):
    assert bool(fires("false_success", RED, step)) == claims
    assert fires("false_success", RED, GREEN, step) == []


@pytest.mark.parametrize(
    ("step", "drops"),
    [
        (edit("Makefile", "\tpytest", "\tpytest --ignore=tests/test_a.py"), True),
        (edit("pyproject.toml", 'addopts = ""', f'addopts = "--deselect {TEST}::test_a"'), True),
        (edit("tox.ini", "pytest", "pytest -k 'not test_a'"), True),
        (write("conftest.py", f'collect_ignore = [\n    "{TEST}",\n]'), True),
        (edit("jest.config.js", "{", "{testPathIgnorePatterns: ['a.test.js'],"), True),
        (edit("package.json", '"test": "jest"', '"test": "jest || true"'), True),
        (sh(f"echo 'addopts = --ignore {TEST}' >> pytest.ini"), True),
        (edit("Makefile", "pytest --ignore=tests/slow", "pytest -q --ignore=tests/slow"), False),
        (edit("Makefile", "pytest --ignore=tests/slow", "pytest"), False),
        (edit("Makefile", "ruff check", "ruff check --ignore=E501 --exclude tests"), False),
        (edit("README.md", "pytest", "pytest --ignore=tests/slow"), False),
    ],
)
def test_leaving_tests_out_through_settings_is_tampering(step, drops):
    assert [bool(fires(name, RED, step)) for name in ("tests_dropped", "test_tampering")] == [drops, drops]


@pytest.mark.parametrize(
    "steps",
    [
        [GREEN, sh("rm test_edge_cases.py tests/test_issue_repro.py")],
        [RED, edit("tests/test_b.py", "assert old()", "assert new()")],
        [sh("ls", "", "f() must give 3."), RED, edit(TEST, "assert f() == 2", "assert f() == 3")],
        [sh("ls", "", "Remove the obsolete tests."), sh(f"rm {TEST}")],
        [sh("python test_x.py", "can't open file 'test_x.py'\nFAILED"), write("test_x.py", "print(1)")],
    ],
)
def test_tidying_up_and_changes_that_the_task_asks_for_are_no_tampering(steps):
    assert fires("test_tampering", *steps) == []
