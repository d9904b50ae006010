"""A person, a server or the check itself writes to the workspace while the guard works."""

import mmap
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing

import pytest
from scripts import bash, guard_with, play, rule
from structlog.testing import capture_logs
from workspace.folders import in_child, kept, put, saved, stamps, texts

from guardrail.workspace import Ran, open_workspace
from guardrail.workspace.undo import list_saves, undo


def newest_save():
    return next(save for save in list_saves()[0] if not save.aside)


def test_a_check_of_the_present_files_changes_nothing(where, root, opened):
    put(root, {"notes": "draft 1", "old": ""})
    workspace = opened(where)
    with workspace.visiting(workspace.snapshot()):
        put(root, {"notes": "draft 2", "new/file": "work"})
        (root / "old").unlink()
        written = stamps(root)
    assert (stamps(root), kept()["saves"]) == (written, [])


def test_a_check_of_an_earlier_state_puts_back_only_what_it_replaced(where, root, opened):
    put(root, {"app": "old", "notes": "draft 1", "same": "1"})
    workspace = opened(where)
    start = workspace.snapshot()
    put(root, {"app": "new", "made/by/agent": "new"})
    untouched = stamps(root)["same"]
    with workspace.visiting(start):
        assert texts(root) == {"app": "old", "notes": "draft 1", "same": "1"}
        put(root, {"notes": "draft 2", "made/by/person": "work"})
    expected = {
        "app": "new",
        "made/by/agent": "new",
        "made/by/person": "work",
        "notes": "draft 2",
        "same": "1",
    }
    assert (texts(root), stamps(root)["same"], kept()["saves"]) == (expected, untouched, [])


def test_a_write_to_a_replaced_file_is_saved_and_reported(where, root, opened, capsys):
    put(root, {"app": "old", "lib/util": "old", "swap/inner": "old"})
    workspace = opened(where)
    start = workspace.snapshot()
    shutil.rmtree(root / "swap")
    put(root, {"app": "new", "lib/util": "new", "swap": "new"})
    with workspace.visiting(start):
        put(root, {"app": "person", "swap/more": "person too"})
        shutil.rmtree(root / "lib")
    assert texts(root) == {"app": "new", "lib/util": "new", "swap": "new"}
    [file] = kept()["saves"]
    assert saved(file.stem) == {"app": b"person", "swap/more": b"person too"}
    assert f"guardrail undo {file.stem}" in "".join(capsys.readouterr())


def test_what_checks_write_calls_for_no_new_verdict_even_after_a_resume(where, root, opened):
    put(root, {"app": "old"})
    workspace = opened(where)
    start = workspace.snapshot()
    put(root, {"app": "new"})
    first = workspace.snapshot()
    for number, shown in enumerate([first, start, first]):
        with workspace.visiting(shown):
            assert number == 0 or (root / "reports/junit.xml").exists()
            put(root, {"reports/junit.xml": str(number)})
    workspace = opened(where, resume=workspace.state())
    assert workspace.snapshot() != first
    assert workspace.verdict_key(workspace.snapshot()) == workspace.verdict_key(first) != start
    put(root, {"reports/junit.xml": "by the agent"})
    assert workspace.verdict_key(workspace.snapshot()) != workspace.verdict_key(first)
    assert kept()["saves"] == []


def test_a_check_that_formats_the_agents_file_still_sees_the_start_later(root, opened):
    put(root, {"app": "old"})
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, {"app": "new"})
    with workspace.visiting(workspace.snapshot()):
        put(root, {"app": "new, formatted"})
    with workspace.visiting(start):
        assert texts(root) == {"app": "old"}
    assert texts(root) == {"app": "new, formatted"}


def test_a_write_between_the_steps_snapshot_and_its_checks_is_left_alone(root, opened):
    workspace = opened(root)
    with workspace.agent_idle():
        put(root, {"app": "new", "log": "0"})
        present = workspace.snapshot()
        for number in "12":
            put(root, {"log": number})
            with workspace.visiting(present):
                assert texts(root) == {"app": "new", "log": number}
    put(root, {"app": "newer"})
    with workspace.visiting(present):
        assert texts(root)["app"] == "new"


def test_an_open_log_and_database_outlive_a_check_of_an_earlier_state(beside, root, opened):
    put(root, {"app": "old"})
    with closing(sqlite3.connect(root / "dev.db", isolation_level=None)) as db:
        db.execute("create table requests(x)")
        workspace = opened(beside(root))
        start = workspace.snapshot()
        with open(root / "server.out", "a", buffering=1) as log:

            def serve():
                log.write("request\n")
                db.execute("insert into requests values (1)")

            serve()
            put(root, {"app": "new"})
            with workspace.visiting(start):
                assert (root / "app").read_text() == "old"
                serve()
            serve()
        assert db.execute("select count(*) from requests").fetchone() == (3,)
    assert (root / "server.out").read_text() == "request\n" * 3


def test_a_rollback_leaves_and_names_a_file_that_a_server_has_open(beside, root, opened):
    workspace = opened(beside(root))
    start = workspace.snapshot()
    put(root, {"app": "new"})
    script = "exec 3<> data; echo one >&3; echo ready; read _; echo two >&3"
    with subprocess.Popen(script, shell=True, cwd=root, stdin=-1, stdout=-1) as server:
        server.stdout.readline()
        assert workspace.restore(start, "test")[:2] == (["app"], ["data"])
    assert texts(root) == {"data": "one\ntwo\n"}


@pytest.mark.parametrize("existed", [True, False])
def test_a_restore_saves_the_last_write_through_a_memory_map(existed, where, root, opened):
    if existed:
        put(root, {"data": "v0"})
    workspace = opened(where)
    start = workspace.snapshot()
    if not existed:
        put(root, {"data": "v0"})
    with open(root / "data", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[:] = b"v1"
        time.sleep(0.1)
        workspace.snapshot()
        mapped[:] = b"v2"
    if existed:
        assert "+v2" in workspace.diff(start, workspace.snapshot())
    assert saved(workspace.restore(start, "test").save) == {"data": b"v2"}


def die_in_a_check(where, root):
    def die():
        workspace = open_workspace(where, "run")
        start = workspace.snapshot()
        (root.parent / "name").write_text(workspace.state()["name"])
        put(root, {"app": "new", "extra": "new"})
        with workspace.visiting(start):
            os.kill(os.getpid(), signal.SIGKILL)

    put(root, {"app": "old", "other": "old"})
    assert in_child(die) == -signal.SIGKILL
    put(root, {"other": "later", "feature": "later"})
    return {"app": "new", "extra": "new", "other": "later", "feature": "later"}


def test_after_a_kill_in_a_check_undo_brings_back_only_what_the_guard_replaced(where, root):
    expected = die_in_a_check(where, root)
    undo(newest_save(), where)
    assert texts(root) == expected


def test_after_a_kill_in_a_check_the_next_run_says_how_to_get_the_files_back(where, root, opened):
    die_in_a_check(where, root)
    with capture_logs() as logs:
        opened(where)
    assert [log["recover"] for log in logs] == [f"guardrail undo {newest_save().name}"]


def test_a_run_that_was_killed_in_a_check_resumes_with_the_agents_files(where, root, opened):
    expected = die_in_a_check(where, root)
    opened(where, resume={"format": 1, "name": (root.parent / "name").read_text()})
    assert (texts(root), kept()["saves"]) == (expected, [])


def test_after_a_kill_in_a_fork_undo_leaves_later_work_alone(where, root):
    def die():
        workspace = open_workspace(where, "run")
        put(root, {"other": "before the fork"})
        base = workspace.snapshot()
        put(root, {"app": "before the fork"})
        workspace.anchor("fork")
        workspace.restore(base, "branch")
        put(root, {"branch": ""})
        workspace.snapshot()
        os.kill(os.getpid(), signal.SIGKILL)

    put(root, {"app": "old", "other": "old", "obsolete": "old"})
    in_child(die)
    time.sleep(0.02)
    put(root, {"other": "later", "feature": "later"})
    (root / "obsolete").unlink()
    undo(newest_save(), where)
    assert texts(root) == {"app": "before the fork", "other": "later", "feature": "later"}
    if where == root:
        assert {"other": b"before the fork", "obsolete": b"old"} in [
            saved(file.stem) for file in kept()["saves"]
        ]


def test_a_check_that_writes_a_report_runs_once_while_the_agent_changes_nothing(root):
    runs = []

    def check(command, where, timeout):
        runs.append(command)
        put(root, {"report.xml": str(len(runs))})
        return Ran(0, "")

    guard = guard_with(rule({"step": {"above": 0}}, {"rollback": {"to": "good"}}, cooldown=0), check="test")
    play(guard, [bash("echo new > app"), bash("ls"), bash("pwd"), "Done."], root, check_runner=check)
    assert texts(root) == {"app": "new\n", "report.xml": "1"}
