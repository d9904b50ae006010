"""Snapshots of Git refs, other folders and patches, which leave the workspace alone."""

import os
import random

import pytest
from workspace.folders import put, repository, sh, stamps, whole

from guardrail.errors import InputError


def files_of(workspace, id):
    return {
        path: entry.kind == "folder" or workspace.content(entry) for path, entry in workspace.tree(id).items()
    }


def test_a_ref_gives_a_clean_checkout_and_nothing_is_written(root, opened):
    repository(
        root, {".gitignore": "*.log", ".gitattributes": "*.bat eol=crlf", "a": "1", "run.bat": "x\r\n"}
    )
    sh(root, "git checkout -qb other; rm a; mkdir a; ln -s ../b a/link; git add -A; git commit -qm other")
    sh(root, "git checkout -q main; mkdir -p .git/info; echo private > .git/info/exclude")
    put(root, {"a": "2", "run.bat": "y\r\n", "new/untracked": "", "x.log": "", "private": "mine"})
    opened(root, "a live run")
    before = stamps(root)
    workspace = opened(root, lock=False)
    same = {
        ".gitignore": b"*.log",
        ".gitattributes": b"*.bat eol=crlf",
        "run.bat": b"x\r\n",
        "private": b"mine",
    }
    assert files_of(workspace, workspace.snapshot_of_ref("HEAD")) == {**same, "a": b"1"}
    other = workspace.snapshot_of("other", workspace.start)
    assert files_of(workspace, other) == {**same, "a": True, "a/link": b"../b"}
    assert stamps(root) == before


def test_a_clean_tree_equals_its_head_and_a_repository_with_no_commit_is_empty(root, opened):
    put(root, {"a": "1"})
    sh(root, "git init -q; chmod 600 a")
    workspace = opened(root)
    assert workspace.tree(workspace.snapshot_of_ref("HEAD")) == {}
    sh(root, "git add a; git commit -qm start; touch a")
    assert workspace.snapshot_of_ref("HEAD") == workspace.start


def test_in_a_subfolder_refs_folders_and_patches_give_that_subfolder(root, tmp_path, opened):
    repository(root, {"part/a": "1\n", "part/old": "moved\n" * 9, "outside": "1"})
    sh(root, "git worktree add -q ../other; cd ../other; echo 2 > part/a; git mv part/old part/new")
    sh(
        tmp_path / "other",
        "git commit -qam x; git diff main > ../top.patch; git -C part diff --relative main > ../here.patch",
    )
    workspace = opened(root / "part")
    names = ["other", *(str(tmp_path / name) for name in ("other", "other/part", "top.patch", "here.patch"))]
    [id] = {workspace.snapshot_of(name, workspace.start) for name in names}
    assert files_of(workspace, id) == {"a": b"2\n", "new": b"moved\n" * 9}


def test_a_full_patch_carries_binary_files_modes_and_links(root, tmp_path, opened):
    noise = random.Random(0).randbytes
    put(root, {"image": noise(300), "gone": noise(10) + b"\0", "run": "x\n", "latin": b"\xe9\n"})
    workspace = opened(root)
    put(root, {"image": noise(5000), "new/data": b"\0", "latin": b"\xe8\n"})
    sh(root, "rm gone; chmod 755 run; ln -s run link")
    work = workspace.snapshot()
    after = whole(root)
    (tmp_path / "work.patch").write_text(workspace.patch(workspace.start, work))
    assert workspace.snapshot_of(str(tmp_path / "work.patch"), workspace.start) == work
    workspace.restore(workspace.start, "test")
    sh(root, "git apply ../work.patch")
    assert whole(root) == after


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing", "no Git ref, folder or patch file"),
        ("--output=x", "no Git ref, folder or patch file"),
        ("main", "both a path and a Git ref"),
        ("prose.txt", "prose.txt: Git cannot apply this patch"),
        ("stale.patch", "does not apply"),
        ("escape.patch", "cannot apply this patch"),
    ],
)
def test_a_bad_attempt_is_refused_with_the_cause(name, cause, root, opened, monkeypatch):
    patch = "--- {}\n+++ b/{}\n@@ {} @@\n{}+3\n"
    repository(root, {"a": "1\n", "main/a": "", "prose.txt": "Hello"})
    put(root, {"stale.patch": patch.format("a/a", "a", "-1 +1", "-2\n")})
    put(root, {"escape.patch": patch.format(os.devnull, "../escaped", "-0,0 +1", "")})
    monkeypatch.chdir(root)
    workspace = opened(root)
    with pytest.raises(InputError, match=cause):
        workspace.snapshot_of(name, workspace.start)


def test_a_ref_needs_a_repository(root, opened):
    with pytest.raises(InputError, match="finds no repository"):
        opened(root).snapshot_of_ref("HEAD")
