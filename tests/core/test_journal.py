import gzip
import json
import os
import stat
import subprocess
import time

import pytest
from scripts import DIALECTS, TASK, bash, commands, guard_with, play, rule, shell
from structlog.testing import capture_logs

from guardrail import Guard, InputError, register
from guardrail.replay import replay
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs

SCRIPT = [bash("cat a.txt"), bash("echo one > a.txt"), bash("echo two > a.txt"), "Done."]
ROLLBACK = rule({"step": 2}, {"rollback": {"to": 1}}, name="back")


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journals"


def only(journal):
    (recorded,) = read_runs([journal])
    return recorded


def content(journal):
    return "".join(gzip.decompress(file.read_bytes()).decode() for file in journal.iterdir())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_journal_holds_the_whole_run_and_replays_to_the_same_risks(folder, journal, dialect):
    options = {"journal": journal, "run_id": "a/b", "task_id": "t", "tags": {"team": "x"}}
    run, _ = play(guard_with(ROLLBACK), SCRIPT, folder, dialect, **options)
    run.label(success=True)
    recorded = only(journal)
    assert (recorded.run_id, recorded.task_id, recorded.tags, recorded.success) == (
        "a/b",
        "t",
        {"team": "x"},
        True,
    )
    assert (recorded.messages, recorded.tokens, recorded.guarded.outcome) == (
        run.messages,
        run.tokens,
        "finished",
    )
    assert [(s.parent, s.survived) for s in recorded.guarded.steps] == [
        (0, True),
        (1, False),
        (1, True),
        (3, True),
    ]
    assert recorded.guarded.interventions == run.interventions
    assert "+two" in recorded.patch
    assert replay(Guard("observe"), recorded).risk == [s.risk for s in recorded.guarded.steps if s.survived]


def test_a_journal_is_private_and_compressed_once_finished(journal):
    with Guard("observe").watch(journal=journal) as run:
        run.step([TASK, *ScriptedModel(SCRIPT).step([TASK], shell(None))])
        assert [file.suffix for file in journal.iterdir()] == [".jsonl"]
    (file,) = journal.iterdir()
    assert (file.suffix, stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(journal.stat().st_mode)) == (
        ".gz",
        0o600,
        0o700,
    )


def test_equal_changes_have_equal_fingerprints_with_or_without_snapshots(folder, journal):
    for policy in ("observe", "rollback"):
        (folder / "a.txt").write_text("start\n")
        play(Guard(policy), SCRIPT, folder, journal=journal)
    first, second = ([step.files for step in recorded.guarded.steps] for recorded in read_runs([journal]))
    assert (first, len(set(first))) == (second, 3)


def test_no_key_reaches_a_journal_or_a_log(journal, monkeypatch):
    keys = ["sk-ant-api03-" + "aB3_" * 9, "ghp_" + "x1" * 18, "plain-looking-secret"]
    monkeypatch.setenv("MY_SERVICE_KEY", keys[-1])
    with capture_logs() as logs:
        play(
            guard_with(rule({"loop": True}, "stop")),
            lambda _: bash("curl " + " ".join(keys)),
            journal=journal,
        )
    assert "curl" in str(logs)
    assert not any(key in content(journal) + str(logs) for key in keys)


def test_redact_covers_journal_log_span_and_advisor(journal):
    from opentelemetry.sdk.trace import TracerProvider

    prompts = []
    register.model("overhearing")(lambda prompt: prompts.append(prompt) or "Go on.")
    do = [{"nudge": {"advisor": "overhearing"}}, "stop"]
    guard = guard_with(rule({"loop": True}, do), redact=lambda text: text.replace("ledger-77", "***"))
    with capture_logs() as logs, TracerProvider().get_tracer("test").start_as_current_span("agent") as span:
        play(guard, lambda _: bash("cat ledger-77"), journal=journal, tags=["ledger"])
    for text in (
        content(journal),
        str(logs),
        str([dict(event.attributes) for event in span.events]),
        str(prompts),
    ):
        assert "cat ***" in text
        assert "ledger-77" not in text


def test_a_journal_can_keep_numbers_only(folder, journal):
    run, _ = play(guard_with(ROLLBACK, journal_text=False), SCRIPT, folder, journal=journal)
    assert "a.txt" not in content(journal)
    assert (only(journal).guarded.steps[-1].risk, only(journal).guarded.interventions[0].rule) == (
        run.risk,
        "back",
    )


def test_a_later_label_replaces_an_earlier_one(journal, cli):
    play(Guard("observe"), ["Done."], journal=journal, run_id="first")[0].label(success=True)
    assert cli("label", journal, "first", "fail").returncode == 0
    assert only(journal).success is False
    missed = cli("label", journal, "frist", "pass")
    assert (missed.returncode, missed.stderr) == (
        2,
        f"{journal}: unknown run 'frist'; did you mean 'first'?\n",
    )


def test_a_journal_cut_off_in_mid_line_still_opens_and_takes_a_label(journal, cli):
    run, model = Guard("observe").watch(journal=journal, run_id="crashed"), ScriptedModel(SCRIPT)
    run.step([TASK, *model.step([TASK], shell(None)), *model.step([TASK], shell(None))])
    (file,) = journal.iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    assert commands(only(journal).messages) == ["cat a.txt"]
    assert cli("label", journal, "crashed", "fail").returncode == 0
    assert only(journal).success is False


def test_two_runs_with_one_id_keep_a_file_each_and_label_asks_which(journal, cli):
    for _ in range(2):
        play(Guard("observe"), ["Done."], journal=journal, run_id="same")
    assert "2 runs have the id 'same'" in cli("label", journal, "same", "pass").stderr
    assert cli("label", min(journal.iterdir()), "same", "pass").returncode == 0
    assert [recorded.success for recorded in read_runs([journal])] == [True, None]


def test_a_run_handed_over_before_its_first_step_has_a_whole_journal(journal):
    guard = Guard("observe")
    guard.resume(guard.watch(journal=journal).state()).step([TASK, {"role": "assistant", "content": "Done."}])
    assert only(journal).guarded.outcome == "finished"


def test_a_newer_journal_is_refused_by_name(tmp_path):
    (tmp_path / "new.jsonl").write_text(json.dumps({"guardrail_journal": 2}) + "\n")
    with pytest.raises(InputError, match="format 2 needs a newer guardrail"):
        only(tmp_path)


@pytest.mark.parametrize(
    ("options", "left"),
    [
        (["--older-than", "2d"], ["new"]),
        (["--run", "new"], ["old"]),
        (["--max-size", "0"], []),
        (["--max-size", "0", "--dry-run"], ["new", "old"]),
        ([], ["new", "old"]),
    ],
)
def test_prune_removes_journals_by_age_size_or_id_and_nothing_else(journal, cli, options, left):
    for name in ("old", "new"):
        play(Guard("observe"), ["Done."], journal=journal, run_id=name)
    (journal / "own.jsonl").write_text('{"messages": []}\n')
    for file in (*journal.glob("old*"), journal / "own.jsonl"):
        os.utime(file, (0, time.time() - 3 * 86400))
    assert cli("prune", journal, *options).returncode == 0
    assert sorted(file.name.split(".")[0] for file in journal.iterdir()) == [*left, "own"]


def test_git_ignores_a_journal_folder_that_the_guard_makes_even_after_a_rollback(tmp_path, journal):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    with guard_with(ROLLBACK).watch(tmp_path, journal=journal) as run:
        model = ScriptedModel(SCRIPT)
        messages = [TASK]
        for _ in range(2):
            messages = run.step(messages + model.step(messages, lambda name, arguments: ""))
    assert [made.action for made in run.interventions] == ["rollback"]
    assert len(list(read_runs(journal))) == 1
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=tmp_path) == b""
