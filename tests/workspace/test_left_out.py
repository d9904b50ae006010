import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from workspace.folders import git, in_child, put, repository, stamps, whole

from guardrail.workspace import open_workspace


@pytest.mark.parametrize("where", ["local", "remote", "busybox"], indirect=True)
def test_ignored_paths_stay_untouched_when_the_rules_change(where, root, opened):
    put(root, {".gitignore": "build/\n.env\n", "sub/.gitignore": "*.log\n", "sub/a": "1"})
    put(root, {"build/deep/out": "1", ".env": "1", "sub/x.log": "1", "env/pyvenv.cfg": "", "env/lib": "1"})
    workspace = opened(where)
    start = workspace.snapshot()
    time.sleep(0 if where == root else 0.02)
    put(root, {".gitignore": "sub/\n", "sub/.gitignore": "", "sub/a": "2"})
    put(root, {"build/deep/out": "2", ".env": "2", "sub/y.log": "2", "env/lib": "2"})
    workspace.snapshot()
    restored = workspace.restore(start, "test")
    assert restored.changed == [".gitignore", "sub/.gitignore", "sub/a"]
    assert restored.not_restored == [".env", "build", "env", "sub/y.log"]
    assert {(root / name).read_text() for name in ("build/deep/out", ".env", "sub/y.log", "env/lib")} == {"2"}


def test_a_left_out_path_is_reported_only_if_it_changed(where, root, opened):
    put(root, {"node_modules/x/y": "1", ".venv/lib/m.py": "", "data/z": "1", "a": "1"})
    workspace = opened(where, ignore=["data"])
    start = workspace.snapshot()
    put(root, {"a": "2", "__pycache__/b.pyc": "", ".venv/lib/__pycache__/m.pyc": ""})
    shutil.rmtree(root / "data")
    assert workspace.restore(start, "test").not_restored == ["data"]


def test_a_file_over_the_size_limit_is_never_touched(where, root, opened):
    put(root, {"grows": "1", "shrinks": "x" * 200, "stays": "x" * 200, "goes": "x" * 200})
    workspace = opened(where, max_file_size=100)
    start = workspace.snapshot()
    put(root, {"grows": "x" * 200, "shrinks": "1", "new/large": "x" * 200})
    (root / "goes").unlink()
    before = whole(root)
    assert workspace.restore(start, "test")[:2] == ([], ["goes", "grows", "new/large", "shrinks"])
    assert whole(root) == before


def test_a_left_out_folder_is_not_replaced_by_the_file_that_had_its_name(where, root, opened):
    put(root, {".gitignore": "build/", "build": "a script", "lib": "a file"})
    workspace = opened(where)
    start = workspace.snapshot()
    for name in ("build", "lib"):
        (root / name).unlink()
    put(root, {"build/out": "1", "lib/.git/HEAD": "1"})
    before = whole(root)
    assert workspace.restore(start, "test").not_restored == ["build", "lib/.git"]
    assert whole(root) == before


def test_a_pipe_is_neither_read_nor_removed(where, root, opened):
    os.mkfifo(root / "early")
    workspace = opened(where)
    start = workspace.snapshot()
    os.mkfifo(root / "late")
    assert workspace.restore(start, "test")[:2] == ([], ["late"])
    assert set(whole(root)) == {"early", "late"}


def test_the_policy_can_take_an_ignored_file_back_in_but_never_a_repository(root, opened):
    repository(root, {".gitignore": ".env", ".env": "1"})
    workspace = opened(root, ignore=["!.env", "!.git"])
    start = workspace.snapshot()
    put(root, {".env": "2", ".git/note": ""})
    assert workspace.restore(start, "test").changed == [".env"]


@pytest.mark.parametrize("pattern", ["data/raw", "./data/raw/", "data\\raw\\", ".\\data\\raw", "{}/data/raw"])
def test_a_folder_is_ignored_however_the_policy_spells_its_path(pattern, root, opened):
    workspace = opened(root, ignore=[pattern.format(root)])
    start = workspace.snapshot()
    put(root, {"data/raw/a": "", "data/b": ""})
    assert workspace.restore(start, "test")[:2] == (["data/b"], ["data/raw"])


def test_the_guards_own_files_in_the_workspace_are_left_out_in_silence(root, opened, monkeypatch):
    monkeypatch.setenv("GUARDRAIL_HOME", str(root / "state"))
    workspace = opened(root, own=[root / "logs" / "journals"])
    start = workspace.snapshot()
    put(root, {"logs/journals/run.jsonl": "{}", "a": "1"})
    journals = stamps(root / "logs")
    assert workspace.restore(start, "test")[:2] == (["a"], [])
    assert stamps(root / "logs") == journals


@pytest.mark.parametrize("seed", range(12))
def test_patterns_mean_what_they_mean_to_git(seed, root, opened):
    rng, names = random.Random(seed), ["a", "b.log", "ab", "#c", "!d", "e f"]
    parts = [*names[:3], "*", "**", "*.log", "a?", "[ab]*", "[^a]*", "\\#c", "\\!d", "e\\ f", "#c"]
    folders = ["", "a/", "ab/", "a/a/", "a/ab/"]

    def rules():
        lines = ("/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3]))) for _ in range(4))
        lines = (rng.choice(["", "", "/", "!"]) + line + rng.choice(["", "", "/", " "]) for line in lines)
        return rng.choice(["", "\ufeff"]) + rng.choice(["\n", "\r\n"]).join(lines)

    put(root, {".gitignore": rules(), "a/.gitignore": rules()})
    git(root, "init", "-q", "--template=")
    workspace = opened(root)
    start = workspace.snapshot()
    put(
        root, {folder + name: "" for folder in folders for name in names if f"{folder}{name}/" not in folders}
    )
    theirs = git(root, "-c", "core.excludesFile=", "ls-files", "-oz", "--exclude-standard").split("\0")
    files = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    ours = files.intersection(workspace.restore(start, "the start").changed)
    assert ours == set(theirs) - {"", ".gitignore", "a/.gitignore"}


def test_a_pattern_made_to_backtrack_does_not_hang(root, opened):
    put(root, {".gitignore": "*a" * 40 + "b\n" + "**/a/" * 30 + "b/*", "a/" * 60 + "a" * 200: "1"})
    workspace = opened(root)
    start = workspace.snapshot()
    shutil.rmtree(root / "a")
    assert len(workspace.restore(start, "test").changed) == 1


def test_an_ordinary_user_gets_read_only_folders_back_and_unreadable_files_are_left():
    def as_user():
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            root, os.environ["GUARDRAIL_HOME"] = Path(folder, "project"), f"{folder}/state"
            put(root, {"frozen/a": "1", "secret": "1", "shut/b": "1"})
            (root / "frozen").chmod(0o555)
            before, workspace = whole(root), open_workspace(root, "run")
            start = workspace.snapshot()
            put(root, {"frozen/a": "2", "new/c": "2"})
            for name, mode in {"new": 0o500, "secret": 0, "shut": 0}.items():
                (root / name).chmod(mode)
            assert workspace.restore(start, "test")[:2] == (["frozen/a", "new/c"], ["secret", "shut"])
            (root / "secret").chmod(0o644)
            (root / "shut").chmod(0o755)
            workspace.restore(start, "test")
            assert whole(root) == before

    import encodings.cp437, fcntl  # noqa: E401, F401, I001 (the user may not read our Python)

    assert in_child(as_user) == 0
