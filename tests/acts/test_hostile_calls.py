import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guardrail.monitor.monitor import Symptoms
from guardrail.trajectory.acts import calls, describe, show
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.step import Step

PIECES = [
    *"'\"`\\$(){}[]<>|&;#\n =-/§\0\ud800", "<<EOF\n", "\nEOF\n", "$(", "bash -c ", "python -c ", "python -m ",
    "eval ", "sed -i ", "s/", "git ", "find -exec ", "cp ", "cd ", "for a in ", "a=$a$a ", "$a", "a.py ",
    "open(", "§1", "env ",
]  # fmt: skip
TEXT = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
VALUE = st.recursive(
    TEXT | st.none() | st.integers(), lambda v: st.lists(v) | st.dictionaries(TEXT, v), max_leaves=3
)
KEY = st.sampled_from(
    ["command", "commands", "code", "input", "path", "edits", "old_str", "content", "action"]
)
NAME = st.sampled_from(["bash", "python", "apply_patch"]) | st.sampled_from(
    sorted({*calls.KINDS, *calls.EDITORS})
)


def observed(name, arguments, result=""):
    call = describe(name, arguments, result, False, {})
    Symptoms().observe(Step(calls=(call,)), True)
    return call


@settings(max_examples=150)
@given(NAME, st.dictionaries(KEY, TEXT | VALUE, max_size=3), st.none() | TEXT)
def test_any_call_can_be_described(name, arguments, result):
    call = observed(name, arguments, result)
    assert set(call.edited) <= set(call.files)
    assert show(call)


@pytest.mark.parametrize(
    "unit", ["'", "\\", "`$a", "$(", "bash -c ", "a=$a$a ", "--- a\n+++ b\n", "\nEOF\n", "open("]
)
def test_hostile_text_does_not_hang(unit):
    """The limit is far above the real cost, and far below that of a pattern that backtracks."""
    start = time.process_time()
    for size in (99_000, 10_000_000):
        text = unit * (size // len(unit))
        for command in (text, f'sed -i "{text}" a.py', f"cat > tests/a.py <<EOF\n{text}", ["run", text]):
            observed("bash", {"command": command}, text)
        observed("python", {"code": text})
        observed("exec", {"input": f"tools.exec_command({text}"}, f'{{"output": "{text}')
        observed("apply_patch", {"input": text})
    scrub_ids(text[:99_000])
    assert time.process_time() - start < 10


def test_a_push_after_a_huge_here_document_is_still_seen():
    call = observed("bash", {"command": "cat > a.txt <<EOF\n" + "text\n" * 2_000_000 + "EOF\ngit push"})
    assert (call.edited, call.side_effect) == (("a.txt",), "git push")


@pytest.mark.parametrize(
    "command",
    [
        "true; " * 5000 + "git push",
        "eval " * 500 + "git push",
        f"echo '{'x' * 200_000}'; git push",
        ["a"] * 5000,
    ],
    ids=["many", "deep", "long", "listed"],
)
def test_what_is_too_much_to_read_is_a_barrier(command):
    assert observed("bash", {"command": command}).side_effect == "a command too long to read"
