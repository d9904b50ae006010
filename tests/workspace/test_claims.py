"""Refusals, the lock, and what is left when a run ends."""

import gc
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from workspace.folders import in_child, kept, put, whole

from guardrail.errors import WorkspaceError
from guardrail.workspace import Tracker, disk, open_workspace, prune
from guardrail.workspace.home import keep_patch
from guardrail.workspace.sweep import DAY


def age(path, days):
    os.utime(path, (time.time() - days * DAY,) * 2)


def roll_back(root, run_id, size=10):
    workspace = open_workspace(root, run_id)
    start = workspace.snapshot()
    put(root, {"a": os.urandom(size)})
    save = workspace.restore(start, "test").save
    workspace.close()
    return save


@pytest.mark.parametrize("opener", [Tracker, lambda where: open_workspace(where, "run")])
def test_a_home_or_root_folder_is_refused(opener, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    (tmp_path / "link").symlink_to(root)
    for folder in ("~", root, tmp_path / "link", tmp_path):
        with pytest.raises(WorkspaceError, match="home folder"):
            opener(folder)
    with pytest.raises(WorkspaceError, match="root folder"):
        opener("/")
    with pytest.raises(WorkspaceError, match="missing is not a folder"):
        opener(root / "missing")


@pytest.mark.parametrize("layout", ["{}", "{}/file"])
def test_too_many_files_are_refused_by_the_limits_name(layout, where, root, monkeypatch):
    monkeypatch.setattr(disk, "MAX_PATHS", 20)
    put(root / "data", {layout.format(number): "" for number in range(50)})
    with pytest.raises(WorkspaceError, match=r"limit of 20 files and folders.*`ignore`"):
        open_workspace(where, "run")
    assert kept()["runs"] == []
    put(root, {".gitignore": "data"})
    open_workspace(where, "run").close()


def test_a_patch_lasts_as_long_as_a_save():
    old = keep_patch("old")
    new = keep_patch("new")
    age(old, 31)
    age(new, 29)
    prune(None, None, None)
    assert list(new.parent.iterdir()) == [new]


def test_too_many_bytes_are_refused_before_any_is_copied(root):
    for number in range(101):
        with open(root / str(number), "wb") as sparse:
            sparse.truncate(20_000_000)
    with pytest.raises(WorkspaceError, match="limit of 2 GB"):
        open_workspace(root, "run")
    assert kept()["runs"] == []


def test_a_live_run_holds_its_folder_and_those_inside_and_around_it(root, opened):
    put(root, {"one/inner/a": "", "one-more/a": ""})
    first = opened(root / "one", "first")
    for folder in (root / "one", root / "one" / "inner", root):
        with pytest.raises(WorkspaceError, match="held by the live run first"):
            opened(folder)
    opened(root / "one-more")
    Tracker(root / "one")
    first.close()
    opened(root / "one")


def test_of_many_threads_one_gets_the_workspace(where, opened):
    with ThreadPoolExecutor(6) as pool:
        attempts = [pool.submit(opened, where, f"run-{number}") for number in range(6)]
    assert sorted("held by" in str(attempt.exception()) for attempt in attempts) == [False] + [True] * 5


def test_another_process_is_refused_and_cannot_spoil_the_holders_snapshots(root, opened):
    workspace = opened(root)
    start = workspace.snapshot()

    def intrude():
        with pytest.raises(WorkspaceError, match="held by"):
            open_workspace(root, "second")
        prune(0, 0, "run-1")

    assert in_child(intrude) == 0
    put(root, {"a": ""})
    assert workspace.restore(start, "test").changed == ["a"]


def test_a_finished_run_leaves_only_its_saves_and_those_are_private(root):
    roll_back(root, "run")
    assert (kept()["runs"], len(kept()["saves"])) == ([], 1)
    assert kept()["saves"][0].parent.stat().st_mode & 0o077 == 0


def test_a_run_that_is_dropped_unclosed_leaves_nothing(root):
    open_workspace(root, "run")
    gc.collect()
    assert kept()["runs"] == []


def test_a_killed_run_frees_its_workspace_and_is_cleared_by_the_next(root):
    def die():
        workspace = open_workspace(root, "run")
        workspace.copy(workspace.snapshot())
        os.kill(os.getpid(), signal.SIGKILL)

    assert in_child(die) == -signal.SIGKILL
    assert len(kept()["runs"]) == 1
    open_workspace(root, "next").close()
    assert kept()["runs"] == []


@pytest.mark.parametrize("suspended", [True, False])
def test_a_resumed_run_has_its_snapshots_and_its_first_rules(suspended, where, root, opened):
    put(root, {"a": "1", ".gitignore": "out"})
    first = opened(where)
    start, state = first.snapshot(), json.loads(json.dumps(first.state()))
    if suspended:
        first.suspend()
        opened(where, "other").close()
    put(root, {"a": "2", ".gitignore": "", "out": ""})
    second = opened(where, resume=state)
    first.close()
    assert second.restore(start, "test")[:2] == ([".gitignore", "a"], ["out"])
    second.close()
    with pytest.raises(WorkspaceError, match="snapshots of run run-1 are gone"):
        opened(where, resume=state)


def test_a_run_that_died_in_a_fork_can_be_resumed_from_its_state(root, tmp_path, opened):
    def die():
        workspace = open_workspace(root, "run")
        (tmp_path / "state").write_text(json.dumps([workspace.begin_fork("fork"), workspace.state()]))
        put(root, {"a": "branch"})
        os.kill(os.getpid(), signal.SIGKILL)

    in_child(die)
    prune(None, None, None)
    assert len(kept()["saves"]) == 1
    start, state = json.loads((tmp_path / "state").read_text())
    workspace = opened(root, resume=state)
    assert kept()["saves"] == []
    workspace.restore(start, "test")
    assert whole(root) == {}


def test_saves_last_thirty_days_and_a_resumable_run_seven(root):
    old, young = roll_back(root, "old"), roll_back(root, "young")
    for days in (6, 8):
        open_workspace(root, f"waits-{days}").suspend()
        age(max(Path(os.environ["GUARDRAIL_HOME"]).glob("runs/*/resumable"), key=os.path.getmtime), days)
    for file in kept()["saves"]:
        age(file, 31 if file.stem == old else 29)
    open_workspace(root, "next").close()
    assert [name for name, _ in prune(0, None, None, dry_run=True)] == [young, "snapshots of waits-6"]


def test_prune_removes_by_age_run_and_size(root):
    names = [roll_back(root, f"run-{number}", 10_000) for number in range(5)]
    for file in kept()["saves"]:
        age(file, 10 - names.index(file.stem))
    assert len(prune(0, None, None, dry_run=True)) == 5
    assert prune(None, None, None) == []
    assert [name for name, _ in prune(9.5 * DAY, None, None)] == names[:1]
    assert [name for name, _ in prune(None, None, "run-3")] == names[3:4]
    [(name, size)] = prune(None, 25_000, None)
    assert (name, size // 1000) == (names[1], 10)
    assert {file.stem for file in kept()["saves"]} == {names[2], names[4]}


def test_disk_grows_with_changed_bytes_and_not_with_steps(root, opened):
    def used():
        return sum(file.stat().st_size for file in kept()["runs"][0].iterdir())

    put(root, {f"file-{number}": os.urandom(1000) for number in range(300)})
    workspace = opened(root)
    at_start = used()
    for _ in range(30):
        workspace.snapshot()
    assert used() == at_start
    for _ in range(30):
        put(root, {"file-0": os.urandom(1000)})
        workspace.snapshot()
    assert used() - at_start < 2 * 30 * 1000
