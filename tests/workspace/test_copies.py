import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from workspace.folders import git, kept, put, repository, run_in, stamps, whole

from guardrail.trajectory import patches
from guardrail.workspace import Tracker, copies


def test_copies_work_at_once_and_their_snapshots_restore_in_the_original(where, root, tmp_path, opened):
    put(root, {"a": "start", "large": "x" * 200})
    workspace = opened(where, max_file_size=100)
    start = workspace.snapshot()
    put(root, {"a": "later"})
    before = stamps(root)

    def branch(number):
        copy = workspace.copy(start)
        assert run_in(copy, f"cat a; wc -c < large; printf {number} > a") == (0, "start200\n")
        with copy.private_copy(start) as check:
            assert check.run("cat a", 20).output == "start"
        id = copy.snapshot()
        copy.close()
        return id

    with ThreadPoolExecutor(2) as pool:
        ids = list(pool.map(branch, range(2)))
    assert stamps(root) == before
    assert [*kept()["runs"][0].glob("copy-*"), *tmp_path.glob("container-tmp/*"), *kept()["saves"]] == []
    assert workspace.restore(ids[1], "test")[:2] == (["a"], [])
    assert (root / "a").read_text() == "1"


def test_git_in_a_copy_works_and_cannot_change_the_original(root, tmp_path, opened):
    repository(tmp_path / "library", {"lib.py": "old"})
    repository(root, {"a": "1"})
    git(root, "submodule", "-q", "add", tmp_path / "library", "lib")
    git(root, "commit", "-qm", "vendor")
    workspace, before = opened(root), whole(root)
    copy = workspace.copy(workspace.snapshot())
    assert git(copy.where, "status", "--short") == ""
    put(copy.where, {"a": "2", "lib/lib.py": "new"})
    git(f"{copy.where}/lib", "commit", "-qam", "branch")
    git(copy.where, "commit", "-qam", "branch")
    assert git(copy.where, "log", "--format=%s").split() == ["branch", "vendor", "start"]
    assert whole(root) == before


def test_a_branch_has_left_out_paths_of_its_own(root, opened, monkeypatch):
    monkeypatch.setattr(copies, "COPIED", (5, 1000))
    put(root, {".gitignore": "build/\n.env", ".env": "key", "build/out": "1"})
    put(root, {f".venv/{number}": "" for number in range(10)})
    workspace = opened(root)
    start = workspace.snapshot()
    before = stamps(root)
    copy = workspace.copy(start)
    command = "cat .env build/out; echo 2 > build/out; rm .venv/1"
    assert subprocess.check_output(command, shell=True, cwd=copy.where) == b"key1"
    assert copy.snapshot() == start
    workspace.close()
    assert not Path(copy.where).exists()
    assert stamps(root) == before


def test_copies_that_were_prepared_earlier_show_the_snapshot_that_is_asked_for(root, opened):
    put(root, {"a": "old", "gone/b": "old"})
    workspace = opened(root)
    workspace.prepare_copies(2)
    workspace.copy(workspace.snapshot()).close()
    subprocess.run("echo new | tee a c; rm -r gone", shell=True, cwd=root, capture_output=True)
    assert whole(workspace.copy(workspace.snapshot()).where) == whole(root)


def test_a_check_in_a_copy_imports_the_copys_code(root, opened, monkeypatch):
    put(root, {"src/package/__init__.py": "print('original')"})
    monkeypatch.setenv("PYTHONPATH", str(root / "src"))
    workspace = opened(root)
    copy = workspace.copy(workspace.snapshot())
    put(copy.where, {"src/package/__init__.py": "print('copy')"})
    with copy.private_copy(copy.snapshot()) as check:
        assert check.run(f"{sys.executable} -Sc 'import package'", 20).output == "copy\n"


def test_only_the_chosen_paths_are_taken_from_another_snapshot(root, opened):
    put(root, {"code.py": "old", "tests/test_a.py": "old", "tests/test_b.py": "old"})
    workspace = opened(root)
    base = workspace.snapshot()
    put(root, {"code.py": "new", "tests/test_a.py": "pass", "tests/conftest.py": "skip"})
    (root / "tests/test_b.py").unlink()
    combined = workspace.with_paths_from(workspace.snapshot(), base, lambda path: path.startswith("tests/"))
    workspace.restore(base, "the start")
    assert workspace.restore(combined, "the combined").changed == ["code.py"]


def test_a_folder_is_no_changed_file_unless_it_replaces_one(root, opened):
    put(root, {"a": "1", "b": "1"})
    workspace = opened(root)
    subprocess.run("rm a; mkdir a empty new; echo > new/c", shell=True, cwd=root)
    assert workspace.changed_files(workspace.start, workspace.snapshot()) == ["a", "new/c"]


def test_git_applies_a_diff(root, opened):
    lines = [f"line {number}\n" for number in range(40)]
    put(root, {"a": "".join(lines), "gone": "x\n", "crlf": "1\r\n2\r\n", "to link": "x", "run": "x\f\n"})
    workspace = opened(root)
    start = workspace.snapshot()
    put(
        root,
        {
            "a": "".join(["first\n", *lines[:30], "last"]),
            'new/é "\n': "y\n",
            "crlf": "1\r\n3\r\n",
            "none": "",
        },
    )
    subprocess.run("rm gone 'to link'; ln -s a 'to link'; chmod 755 run", shell=True, cwd=root)
    after, patch = whole(root), workspace.diff(start, workspace.snapshot())
    workspace.restore(start, "test")
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=root, check=True)
    assert whole(root) == after


def test_a_diff_tells_binary_files_apart(root, opened):
    workspace = opened(root)
    start, diffs = workspace.snapshot(), set()
    for content in (b"\0one", b"\0two", b"\xff"):
        put(root, {"a": content})
        diffs.add(patches.fingerprint(workspace.diff(start, workspace.snapshot())))
    assert len(diffs) == 3


def test_a_fingerprint_names_the_change_whatever_else_is_there(where, root, tmp_path, opened):
    other = tmp_path / "other"
    put(root, {"a": "1"})
    put(other, {"a": "1", "unrelated": ""})
    tracker, workspace = Tracker(where), opened(other)
    assert tracker.fingerprint() == patches.fingerprint("")
    put(root, {"a": "2", "__pycache__/a.pyc": ""})
    put(other, {"a": "2"})
    assert tracker.fingerprint() == workspace.fingerprint() != patches.fingerprint("")
    assert Tracker(where, resume=tracker.state()).fingerprint() == workspace.fingerprint()
    put(root, {"a": "1"})
    assert tracker.fingerprint() == patches.fingerprint("")


def test_a_tracker_keeps_no_copies(root):
    put(root, {"a": "1"})
    Tracker(root).fingerprint()
    assert os.listdir(os.environ["GUARDRAIL_HOME"]) == []
