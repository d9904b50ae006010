"""Journals as a crash, or an editor, leaves them."""

import gzip
import json
from pathlib import Path

import pytest
from readers import logs
from readers.logs import only

from guardrail import Guard
from guardrail.errors import InputError


@pytest.fixture
def finished(tmp_path):
    messages = logs.chat()
    with Guard("observe").watch(journal=tmp_path / "journals", run_id="r1") as run:
        for end in (4, 6, 7):
            run.step(messages[:end])
    run.label(success=False)
    (path,) = (tmp_path / "journals").iterdir()
    return path


@pytest.fixture
def lines(finished):
    return gzip.decompress(finished.read_bytes()).splitlines(keepends=True)


def test_a_finished_journal_gives_its_run_and_later_label(finished):
    run = only(finished.parent)
    assert (run.run_id, run.success, run.messages) == ("r1", False, logs.chat())


def test_a_journal_cut_off_in_mid_line_is_read_up_to_there(tmp_path, lines, cli):
    (tmp_path / "cut.jsonl").write_bytes(b"".join(lines[:3]) + lines[3][:40])
    done = cli("replay", tmp_path / "cut.jsonl", "--json")
    assert (done.returncode, len(json.loads(done.stdout)["risk"])) == (0, 2)
    assert "cut.jsonl:4: the file is cut off here" in done.stderr


def test_a_compressed_journal_cut_off_anywhere_keeps_its_whole_steps(tmp_path, lines):
    packed = [gzip.compress(line) for line in lines[:4]]
    for size in range(1, len(packed[3]) - 10, 23):
        (tmp_path / "cut").write_bytes(b"".join(packed[:3]) + packed[3][:size])
        assert [step.text for step in only(tmp_path / "cut").steps()] == ["Look.", "Test."]


@pytest.mark.parametrize(
    ("number", "change", "cause"),
    [
        (1, {"guardrail_journal": 99, "tags": []}, "needs a newer guardrail"),
        (1, {"run_id": None}, "run_id cannot be"),
        (3, {"risk": "high"}, 'risk cannot be "high"'),
        (3, {"risk": float("nan")}, "risk cannot be"),
        (3, {"messages": [7]}, "message 1: should be an object"),
    ],
)
def test_an_edited_journal_is_refused_by_line(tmp_path, lines, number, change, cause):
    records = [json.loads(line) for line in lines]
    records[number - 1].update(change)
    with pytest.raises(InputError, match=cause) as refusal:
        only(logs.write(tmp_path / "edited.jsonl", records))
    assert refusal.value.line == number


def test_a_label_typed_into_a_journal_as_text_means_what_it_says(tmp_path, lines):
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines[:-1]) + b'{"type": "label", "success": "false"}\n')
    assert only(tmp_path / "a.jsonl").success is False


def test_a_journal_of_format_1_opens_with_the_diff_and_the_cost_of_each_step():
    run = only(Path(__file__).parents[1] / "formats/1-added/journal-with-diffs.jsonl")
    assert "+wrong" in run.guarded.patch_at(2) and run.guarded.patch_at(4) == run.patch
    assert [step.own_cost for step in run.guarded.steps] == [0.002, 0.002, 0.02, 0.02]
    assert (run.request, run.guarded.verdict.status) == ("Fix the bug in a.txt.", "accepted")
