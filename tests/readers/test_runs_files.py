"""Runs files as people really have them."""

import gzip
import json
from dataclasses import replace

import pytest
import zstandard
from readers import logs
from readers.logs import only, said, write

from guardrail.errors import InputError
from guardrail.trajectory.readers import files, read_runs, records

RUNS = [logs.run(run_id=name) for name in ("a", "b\u2028é", "c")]
LINES = [json.dumps(run, ensure_ascii=False).encode() + b"\n" for run in RUNS]
CLEAN, BOM = b"".join(LINES), b"\xef\xbb\xbf"


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "runs").write_bytes(content)
        return list(read_runs(tmp_path / "runs"))

    return read


@pytest.fixture
def refusal(read):
    def refusal(content):
        with pytest.raises(InputError) as caught:
            read(content)
        assert caught.value.file.name == "runs"
        return caught.value.line, caught.value.cause

    return refusal


VARIANTS = {
    "bom and crlf": BOM + CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "files with boms, joined": b"".join(BOM + line for line in LINES),
    "files without last newlines, joined": CLEAN.replace(b"\n", b""),
    "blank lines": b"\n \n" + CLEAN.replace(b"\n", b"\n\t\n"),
    "an array": json.dumps(RUNS).encode(),
    "an indented array": BOM + json.dumps(RUNS, indent=2).replace("\n", "\r\n").encode(),
    "an array with a run a line": b"[\n" + b",\n".join(map(bytes.strip, LINES)) + b"\n]",
    "indented one after another": "\n".join(json.dumps(run, indent=2) for run in RUNS).encode(),
    "messages as text": json.dumps(
        [{**run, "messages": json.dumps(run["messages"])} for run in RUNS]
    ).encode(),
    "gzip members": b"".join(map(gzip.compress, LINES)),
    "zstd frames": b"".join(map(zstandard.compress, LINES)),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_an_ordinary_variant_gives_the_same_runs(read, name):
    assert read(VARIANTS[name]) == read(CLEAN)
    assert [run.run_id for run in read(CLEAN)] == ["a", "b\u2028é", "c"]


@pytest.mark.parametrize(
    ("written", "success"),
    [
        *((no, False) for no in (False, 0, 0.0, "false", "False", " FAIL ", "0", "no")),
        *((yes, True) for yes in (True, 1, 1.0, "true", "Passed", "1")),
        *((neither, None) for neither in (None, "", "null", float("nan"))),
    ],
)
def test_a_label_means_what_it_says(tmp_path, written, success):
    assert only(write(tmp_path / "a.jsonl", [logs.run(success=written)])).success is success


def test_numbers_as_a_data_frame_writes_them_are_read(tmp_path):
    fields = {"run_id": 0, "task_id": 7.0, "trial": "2", "model": float("nan"), "started": 1767225600000}
    run = only(write(tmp_path / "a.jsonl", [logs.run(**fields, cost=float("inf"))]))
    assert (run.run_id, run.task_id, run.trial, run.model, run.cost) == ("0", "7", 2, None, None)
    assert run.started == "2026-01-01T00:00:00+00:00"


BROKEN = {
    LINES[0][:-30]: "broken JSON",
    b'{"run_id": "a",': "breaks off before its end",
    b'{"messages": [],}': "a comma before a closing bracket",
    b"# my runs": 'it begins with "# my runs"',
    '{"run_id": "é"}'.encode("cp1252"): "not UTF-8",
    b"42": "should be an object",
    b'{"run_id": "a"}': "it has no messages",
    b'{"mesages": []}': "did you mean 'messages'",
    b'{"messages": [], "Success": true}': "did you mean 'success'",
    b'{"messages": [], "success": 0.5}': '"0.5" is not a label',
    b'{"messages": [], "success": "maybe"}': '"maybe" is not a label',
    b'{"messages": [], "task_id": [1]}': "task_id should be text or a number",
    b'{"messages": [], "started": "01/02/2026"}': "should be ISO 8601",
    b'{"messages": null}': "messages should be a list",
    b'{"messages": ["hello"]}': "message 1: should be an object",
    b'{"messages": [{"role": "Assistant", "content": ""}]}': "did you mean 'assistant'",
    b'{"messages": [{"type": "human", "content": ""}]}': "message 1: has no role",
    b'{"messages": [{"role": "assistant", "tool_calls": [{"name": "a"}]}]}': "should have a function",
    b'{"schema_version": "ATIF-v1.7"}': "malformed ATIF trajectory: 'steps' is missing",
    b'{"messages": [], "trial": ' + b"9" * 5000 + b"}": "thousands of digits",
}


@pytest.mark.parametrize("line", [1, 2, 4])
@pytest.mark.parametrize("broken", BROKEN, ids=BROKEN.values())
def test_a_broken_line_is_named_by_number(refusal, broken, line):
    found, cause = refusal(b"".join([*LINES[: line - 1], broken + b"\n", *LINES[line - 1 :]]))
    assert found == line
    assert BROKEN[broken] in cause


def test_a_fault_in_a_document_is_named_by_its_own_line(refusal):
    assert refusal(b'\n{\n\n "messages": [\n  oops\n ]\n}')[0] == 5


def test_a_fault_in_an_array_names_the_run(refusal):
    assert refusal(json.dumps([logs.run(), logs.run(messages=5)]).encode())[1].startswith("run 2: ")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zstandard.compress])
def test_a_runs_file_that_is_cut_off_is_refused(refusal, pack):
    assert " off" in refusal(pack(CLEAN)[:-3])[1]


def test_damaged_compression_is_named(refusal):
    assert "damaged" in refusal(gzip.compress(CLEAN)[:-8] + bytes(8))[1]


@pytest.mark.parametrize("name", ["claude-code.jsonl", "codex-session.jsonl"])
def test_a_live_log_is_read_up_to_where_it_is_cut_off(tmp_path, caplog, name):
    lines = logs.every_format()[name]
    path = write(tmp_path / name, lines)
    path.write_bytes(path.read_bytes()[:-20])
    assert only(path) == replace(only(write(tmp_path / "whole.jsonl", lines[:-1])), source=str(path))
    assert caplog.messages == [
        f"{path}:{len(lines)}: the file is cut off here; the run was read up to this line"
    ]


@pytest.mark.parametrize("depth", [101, 100_000])
def test_nesting_past_the_limit_is_refused(refusal, depth):
    nested = b'{"messages": [], "tags": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
    assert refusal(CLEAN + nested) == (4, "nested deeper than the limit of 100")


def test_half_of_a_surrogate_pair_is_read_in_a_line_and_in_arguments(read):
    call = {"id": "1", "function": {"name": "bash", "arguments": json.dumps({"command": "cat \ud83d"})}}
    reply = {"role": "assistant", "content": "cut at \ud83d", "tool_calls": [call]}
    (run,) = read(json.dumps({"messages": [reply]}).encode())
    (step,) = run.steps()
    assert (step.text, step.calls[0].command) == ("cut at \ud83d", "cat \ud83d")


def test_nesting_at_the_limit_is_read(read):
    assert len(read(b'{"messages": [], "tags": ' + b"[" * 99 + b"]" * 99 + b"}")) == 1


@pytest.mark.parametrize("pack", [gzip.compress, zstandard.compress])
def test_a_file_that_unpacks_without_end_is_refused(refusal, pack):
    assert "500 times its size" in refusal(pack(b" " * 10_000_000) * 1000)[1]


def test_endless_blank_lines_are_refused(refusal):
    assert "100,000 blank lines" in refusal(gzip.compress(b"\n" * 1_000_000))[1]


def test_a_line_a_document_or_a_log_past_the_size_limit_is_refused(refusal, monkeypatch):
    for module in (records, files):
        monkeypatch.setattr(module, "MAX_BYTES", 2000)
    assert refusal(CLEAN + b"x" * 2001) == (4, "larger than the limit of 256 MB for one line")
    assert "for one JSON document" in refusal(json.dumps(RUNS, indent=2).encode())[1]
    assert "for one run" in refusal((json.dumps(said("user", "Hello")) + "\n").encode() * 100)[1]


def test_a_large_output_is_well_within_the_limits(read):
    run = logs.run(messages=[*logs.chat()[:3], said("tool", "x" * 10_000_000, tool_call_id="ls")])
    (found,) = read(zstandard.compress(json.dumps(run).encode()))
    assert len(found.messages[-1]["content"]) == 10_000_000
