"""A person, a server or the check itself writes to the workspace while the guard works."""

import mmap
import os
import signal
import subprocess
import time

import pytest
from scripts import bash, guard_with, play, rule
from structlog.testing import capture_logs
from workspace.folders import in_child, kept, put, saved, texts

from guardrail.workspace import Ran, open_workspace
from guardrail.workspace.saves import undo
from guardrail.workspace.sweep import list_saves


def newest_save():
    return next(save for save in list_saves()[0] if not save.aside)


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


def test_files_that_the_first_release_left_swapped_are_named_by_the_next_run(root, opened):
    def die():
        workspace = open_workspace(root, "run")
        start = workspace.snapshot()
        put(root, {"app": "new"})
        save = workspace.restore(start, "the files before an interrupted check").save
        workspace._store.set_note("swap", [{"app": None}, {"app": None}, save])
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL
    with capture_logs() as logs:
        opened(root)
    assert [log["recover"] for log in logs] == [f"guardrail undo {newest_save().name}"]


def test_after_a_kill_in_a_fork_undo_leaves_later_work_alone(where, root):
    def die():
        workspace = open_workspace(where, "run")
        put(root, {"other": "before the fork"})
        base = workspace.snapshot()
        put(root, {"app": "before the fork"})
        workspace.begin_fork("fork")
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


def test_a_report_that_the_users_runner_writes_stays_in_its_copy(root):
    runs = []

    def check(command, where, timeout):
        runs.append(command)
        put(where, {"report.xml": str(len(runs))})
        return Ran(0, "")

    guard = guard_with(rule({"step": {"above": 0}}, {"rollback": {"to": "good"}}, cooldown=0), check="test")
    play(guard, [bash("echo new > app"), bash("ls"), bash("pwd"), "Done."], root, check_runner=check)
    assert runs and texts(root) == {"app": "new\n"}
