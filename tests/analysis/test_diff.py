import json
from dataclasses import replace

import pytest
from made_runs import made, parting, saved

from guardrail import InputError
from guardrail.analysis import diff
from guardrail.trajectory.transcript import note


def printing(output, dialect="chat"):
    return made(["ls", ("", "make", output)], dialect=dialect)


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize(
    ("one", "other", "source"),
    [
        ("3 passed in 0.12s", "3 passed in 0.19s", "time"),
        ("took 9.5s", "took 10.1s", "time"),
        ("built 2026-01-05 10:00:01", "built 2026-01-06 09:00:00", "date"),
        ("<Cart at 0x7f3a2c001d90>", "<Cart at 0x7f3a2c00ab10>", "address"),
        ("job 0b6f1c1e-8d0a-4c7e-9a55-3f2f6f1d2a10", "job f3e1a7c2-1b2c-4d3e-8f40-5a6b7c8d9e0f", "uuid"),
        ("in /tmp/tmpa1b2c3d4/x", "in /tmp/tmpz9y8x7w6/x", "tmp"),
        ("{'a', 'b'}", "{'b', 'a'}", "order"),
        ("3 passed in 0.12s", "2 passed in 0.19s", "environment"),
    ],
)
def test_the_source_of_a_differing_output_is_named(one, other, source, dialect):
    found = diff(printing(one, dialect), printing(other, dialect))
    assert (found.identical, found.byte.step, found.byte.source, found.action) == (False, 2, source, None)
    assert (found.byte.before + found.byte.a, found.byte.before + found.byte.b) == (one, other)


def test_the_offset_counts_bytes():
    byte = diff(printing("é ü"), printing("é ö")).byte
    assert (byte.message, byte.field, byte.offset) == (5, "content", 4)


def test_other_sources():
    run = printing("ok")

    def source(messages):
        return diff(run, replace(run, messages=messages)).byte.source

    assert source(json.loads(json.dumps(run.messages).replace("call_1_0", "call_x"))) == "call_id"
    assert source([{"role": "user", "content": "Fix it."}, *run.messages[1:]]) == "prompt"
    assert source([*run.messages[:3], note("Careful."), *run.messages[3:]]) == "guard"
    assert source(run.messages[:3]) == "length"
    assert source(made(["ls -a"]).messages) == "model"


def test_the_output_of_a_fenced_command_is_no_prompt():
    def run(output):
        said = [("user", "Fix it."), ("assistant", "```bash\nls\n```"), ("user", output)]
        return replace(made([]), messages=[{"role": role, "content": text} for role, text in said])

    assert diff(run("a.py"), run("b.py")).byte.source == "environment"


def test_equal_runs_are_identical_whatever_the_order_of_keys():
    run = printing("ok")
    found = diff(run, replace(run, messages=[dict(reversed(message.items())) for message in run.messages]))
    assert (found.identical, found.byte, found.action) == (True, None, None)


def test_a_key_is_never_shown_and_never_taken_for_equal():
    found = diff(printing("key sk-" + "a" * 30), printing("key sk-" + "b" * 30))
    assert not found.identical
    assert "aaaa" not in json.dumps(found.to_json())


def test_the_first_other_action_is_shown_beside_the_first_byte(tmp_path, quick_cli):
    path = saved(tmp_path / "runs#1.jsonl", parting())
    shown = quick_cli("diff", f"{path}#task-0", f"{path}#task-1")
    assert shown.returncode == 0
    assert "First differing action: step 3\n  A: cat right.py\n  B: cat wrong.py" in shown.stdout
    assert "step 3, message 6, byte 17 of tool_calls[0].function.arguments" in shown.stdout


def test_a_file_of_several_runs_needs_an_id(tmp_path):
    path = saved(tmp_path / "runs.jsonl", parting())
    with pytest.raises(InputError, match=r"choose one, as in .*runs\.jsonl#task-0"):
        diff(path, path)
    with pytest.raises(InputError, match="unknown run 'task-11'; did you mean"):
        diff(f"{path}#task-11", path)
