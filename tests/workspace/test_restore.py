import os
import shutil
import subprocess
import sys
import threading

import pytest
from workspace.folders import git, kept, put, repository, stamps, whole

from guardrail.errors import WorkspaceError
from guardrail.workspace import Restored, disk, files


def test_an_executable_comes_back_with_its_bytes_and_mode(where, root, opened):
    put(root, {"run.sh": "echo old\r\n"})
    (root / "run.sh").chmod(0o750)
    workspace, before = opened(where), whole(root)
    start = workspace.snapshot()
    (root / "run.sh").unlink()
    put(root, {"run.sh": "echo new\n"})
    assert workspace.restore(start, "test").changed == ["run.sh"]
    assert whole(root) == before


def test_a_snapshot_writes_nothing_and_a_restore_only_what_differs(where, root, opened):
    repository(root, {"src/a": "1", "src/b": "1", "docs/c": "1"})
    before = stamps(root)
    workspace = opened(where)
    start = workspace.snapshot()
    assert stamps(root) == before
    put(root, {"src/a": "2"})
    workspace.restore(start, "test")
    assert {path for path, stamp in stamps(root).items() if stamp != before[path]} == {".", "src", "src/a"}


def test_a_restore_that_changes_nothing_makes_no_save(root, opened):
    workspace = opened(root)
    assert workspace.restore(workspace.snapshot(), "test") == Restored([], [], None, [], [], [])
    assert kept()["saves"] == []


def test_a_restore_never_writes_through_a_link(where, root, tmp_path, opened):
    put(root, {"src/a": "mine", "b": "mine", "c": "mine", "elsewhere/a": "theirs"})
    put(tmp_path, {"theirs": "theirs"})
    workspace, before = opened(where, ignore=["elsewhere"]), whole(root)
    start = workspace.snapshot()
    subprocess.run(
        "rm -r src b c; ln -s elsewhere src; ln -s elsewhere/a b; ln ../theirs c", shell=True, cwd=root
    )
    workspace.restore(start, "test")
    assert whole(root) == before
    assert (tmp_path / "theirs").read_text() == "theirs"


def test_a_submodule_gets_its_files_back_and_keeps_its_pointer(where, root, tmp_path, opened):
    repository(tmp_path / "library", {"lib.py": "old"})
    repository(root, {"main.py": ""})
    git(root, "submodule", "-q", "add", tmp_path / "library", "vendor/lib")
    git(root, "commit", "-qm", "vendor")
    workspace, before, pointer = opened(where), whole(root), git(root, "submodule", "status")
    start = workspace.snapshot()
    put(root, {"vendor/lib/lib.py": "new"})
    assert workspace.restore(start, "test")[:2] == (["vendor/lib/lib.py"], [])
    assert whole(root) == before
    assert git(root, "submodule", "status") == pointer


def test_a_workspace_that_the_agent_deleted_comes_back(root, opened):
    put(root, {"src/a": "1"})
    workspace, before = opened(root), whole(root)
    start = workspace.snapshot()
    shutil.rmtree(root)
    workspace.restore(start, "test")
    assert whole(root) == before


def test_an_edit_within_one_tick_of_a_coarse_clock_is_seen(root, opened, monkeypatch):
    def coarse(status):
        second = status.st_ctime_ns // disk.SECOND * disk.SECOND
        return disk.Stamp(status.st_mode, status.st_size, second, second, status.st_ino)

    monkeypatch.setattr(disk, "stamp_of", coarse)
    workspace, ids = opened(root), set()
    for number in range(10):
        put(root, {"a": str(number), f"new-{number}": ""})
        ids.add(workspace.snapshot())
        put(root, {"a": "x"})
        ids.add(workspace.snapshot())
    assert len(ids) == 20


def test_python_never_runs_the_bytecode_of_an_abandoned_edit(where, root, opened):
    def answer():
        plain = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        return subprocess.check_output([sys.executable, "-Sc", "import m"], cwd=root, env=plain, text=True)

    put(root, {"m.py": "print(1)"})
    workspace = opened(where)
    start = workspace.snapshot()
    put(root, {"m.py": "import pkg.n", "pkg/n.py": "print(2)"})
    same_second = (root / "m.py").stat().st_mtime
    assert answer() == "2\n"
    assert workspace.restore(start, "test").not_restored == []
    assert not (root / "pkg").exists()
    put(root, {"m.py": "print(33333)"})
    os.utime(root / "m.py", (same_second, same_second))
    assert answer() == "33333\n"


def test_a_file_written_after_its_copy_was_made_is_not_overwritten(where, root, opened, monkeypatch):
    put(root, {"a": "1", "b": "1", "gone": "1"})
    workspace = opened(where)
    start = workspace.snapshot()
    put(root, {"a": "2", "b": "2", "new/c": "2"})
    (root / "gone").unlink()
    late, plan = {"a": "late", "new/d": "late", "gone": "late"}, files.plan
    monkeypatch.setattr(files, "plan", lambda *arguments: put(root, late) or plan(*arguments))
    assert workspace.restore(start, "test")[:2] == (["b", "new/c"], ["a", "gone", "new"])
    assert {name: (root / name).read_text() for name in late} == late


def test_a_file_that_grows_while_it_is_read_does_not_stop_a_snapshot(root, opened):
    put(root, {"a": "1", "log": b"x" * 2_000_000})
    stop = threading.Event()

    def append():
        with open(root / "log", "ab", buffering=0) as log:
            while not stop.is_set():
                log.write(b"y")

    (writer := threading.Thread(target=append)).start()
    try:
        workspace = opened(root)
        start = workspace.snapshot()
        put(root, {"a": "2"})
        assert "a" in workspace.restore(start, "test").changed
    finally:
        stop.set()
        writer.join()
    assert (root / "a").read_text() == "1"
    assert (root / "log").stat().st_size >= 2_000_000


def test_a_restore_that_fails_midway_puts_the_files_back(root, opened, monkeypatch):
    put(root, dict.fromkeys("abc", "old"))
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, dict.fromkeys("abcd", "new"))
    before, rename, faults = whole(root), os.rename, [OSError(5, "Input/output error")]

    def failing(source, target, **options):
        if target == "c" and faults:
            raise faults.pop()
        rename(source, target, **options)

    monkeypatch.setattr(os, "rename", failing)
    with pytest.raises(WorkspaceError, match=r"could not restore .*Input/output error.*/c"):
        workspace.restore(start, "test")
    assert whole(root) == before


def test_a_restored_file_keeps_its_extended_attributes(root, opened):
    put(root, {"a": "1"})
    try:
        os.setxattr(root / "a", "user.tag", b"red")
    except (AttributeError, OSError):
        pytest.skip("this file system has no extended attributes")
    workspace = opened(root)
    put(root, {"a": "2"})
    workspace.restore(workspace.start, "test")
    assert ((root / "a").read_text(), os.getxattr(root / "a", "user.tag")) == ("1", b"red")


def test_an_unknown_snapshot_and_a_closed_workspace_are_named(root, opened):
    workspace = opened(root)
    with pytest.raises(WorkspaceError, match="no snapshot abc"):
        workspace.restore("abc", "test")
    workspace.close()
    with pytest.raises(WorkspaceError, match="is closed"):
        workspace.snapshot()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_root_leaves_files_with_their_owner(root, opened):
    put(root, {"a": "1"})
    os.chown(root / "a", 1234, 1234)
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, {"a": "2"})
    workspace.restore(start, "test")
    assert (root / "a").stat().st_uid == 1234
