"""Projects as they are: environments, tracked files that are ignored, links, and Git in any state."""

import hashlib
import os
import random
import subprocess
import time
from pathlib import Path

import pytest
from scripts import TASK, bash, commands, guard_with, notes, rule, shell
from workspace.folders import git, kept, put, repository, run_in, saved, scramble, whole

from guardrail.testing import ScriptedModel
from guardrail.workspace import Tracker, open_workspace, prune, sweep
from guardrail.workspace.home import private, try_lock


@pytest.mark.parametrize("seed", range(4))
def test_repeated_scans_equal_a_first_scan_beside_environments_and_aged_files(seed, root):
    rng = random.Random(seed)
    put(
        root, {".gitignore": "b\n", "b/x": "", "venv/pyvenv.cfg": "", "deep/env/pyvenv.cfg": "", "venv/m": ""}
    )
    time.sleep(0.06)
    tracker = Tracker(root)
    for _ in range(30):
        scramble(root, rng, 2)
        assert tracker.fingerprint() == Tracker(root, resume=tracker.state()).fingerprint()


def test_changes_are_seen_in_folders_that_were_long_unchanged(root, opened):
    put(root, dict.fromkeys(["adds/a", "drops/a", "edits/a", "linked/deep/a", "swaps/a", "other/b"], "1"))
    time.sleep(0.06)
    workspace = opened(root)
    changes = "echo > adds/b; rm drops/a; printf 2 > edits/a; mv swaps gone; mv other swaps; rm -r gone"
    subprocess.run(f"{changes}; mv linked/deep ..; ln -s ../../deep linked", shell=True, cwd=root, check=True)
    now = workspace.snapshot()
    assert workspace.tree(now).keys() == whole(root).keys()
    assert now == opened(root, lock=False).start


def test_an_old_environment_that_nothing_names_is_left_out_of_rollbacks_and_copies(where, root, opened):
    put(root, {"venv/pyvenv.cfg": "", "venv/lib/m.py": "", "api/env/pyvenv.cfg": "", "app": "old"})
    time.sleep(0.06)
    workspace = opened(where)
    start = workspace.snapshot()
    put(root, {"app": "new", "new": "", "venv/lib/installed.py": ""})
    assert "venv" not in workspace.diff(start, workspace.snapshot())
    assert run_in(workspace.copy(start), "cat app; ls venv/lib").output == "oldinstalled.py\nm.py\n"
    assert workspace.restore(start, "test")[:2] == (["app", "new"], ["venv"])


def test_a_tracked_file_is_captured_though_ignored_and_its_neighbours_are_not(where, root, opened):
    tracked = ["lib/deep/util.py", "node_modules/x/i.js", "prod.env", "sub/inner.env"]
    repository(root / "sub", {"inner.env": "1"})
    repository(root, {"lib/deep/util.py": "1", "node_modules/x/i.js": "1", "prod.env": "1", "data/big": "1"})
    put(root, {".gitignore": "lib/\n*.env\n"})
    workspace = opened(where, ignore=["data"])
    start = workspace.snapshot()
    workspace = opened(where, resume=workspace.state())
    put(root, dict.fromkeys([*tracked, "lib/deep/built.o", "data/big"], "2"))
    assert workspace.restore(start, "test")[:2] == (tracked, ["data", "lib/deep/built.o"])


def test_a_copys_writes_through_links_stay_in_it_and_arrive(beside, root, tmp_path, opened):
    put(root, {"real/a": "bug", "real/b": "bug"})
    put(tmp_path, {"outside": "shared"})
    links = {"current": root / "real", "file": root / "real/b", "up": "../outside"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    workspace = opened(beside(root))
    copy = workspace.copy(start := workspace.snapshot())
    assert copy.snapshot() == start
    ran = run_in(copy, 'cat up; printf fixed | tee current/a > file; ln -s "$PWD/real" made')
    assert (ran.output, (root / "real/a").read_text()) == ("shared", "bug")
    with copy.private_copy(start) as check:
        assert check.run("cat current/a", 20).output == "bug"
    assert workspace.restore(copy.snapshot(), "test")[:2] == (["made", "real/a", "real/b"], [])
    assert [os.readlink(root / name) for name in (*links, "made")] == [
        *map(str, links.values()),
        f"{root}/real",
    ]
    assert (root / "made/b").read_text() == "fixed"


@pytest.mark.parametrize("where", ["local", "remote", "busybox"], indirect=True)
def test_what_cannot_arrive_from_a_copy_is_named_and_saved(where, root, opened):
    put(root, {".gitignore": "build/\n.env\n*.db", ".env": "old", "build/kept": "old", "same.db": "old"})
    workspace = opened(where, max_file_size=100)
    start = workspace.snapshot()
    loser, winner = workspace.copy(start), workspace.copy(start)
    run_in(loser, "printf loser > .env")
    run_in(winner, "printf new | tee .env build/out > new.db; yes | head -c 200 > large")
    loser.snapshot()
    restored = workspace.restore(winner.snapshot(), "test", winner.taken_at)
    assert restored.not_restored == [".env", "build", "large", "new.db"]
    [file] = kept()["saves"]
    assert saved(file.stem) == {".env": b"new", "build/out": b"new", "new.db": b"new", "large": b"y\n" * 100}


@pytest.mark.parametrize("layout", ["worktree", "subfolder", "main", "core.worktree", "link", "deleted"])
def test_git_in_a_copy_reaches_nothing_outside_it(layout, beside, tmp_path, opened, monkeypatch):
    home, main = tmp_path / "dotfiles", tmp_path / "main"
    repository(home, {".bashrc": "committed"})
    put(home, {".bashrc": "uncommitted", "tmp/keep": ""})
    monkeypatch.setenv("GUARDRAIL_HOME", str(home / "state"))
    monkeypatch.setenv("TMPDIR", str(home / "tmp"))
    repository(main, {"part/a": "1"})
    git(main, "worktree", "add", "-q", tmp_path / "linked")
    if layout == "core.worktree":
        git(main, "config", "core.worktree", main)
    if layout == "link":
        (main / ".git").rename(tmp_path / "elsewhere")
        (main / ".git").symlink_to(tmp_path / "elsewhere")
    folder = {"worktree": tmp_path / "linked", "subfolder": main / "part"}.get(layout, main)
    put(main, {"part/a": "uncommitted"})
    workspace = opened(beside(folder))
    copy = workspace.copy(workspace.snapshot())

    def outside():
        return {
            path: value
            for path, value in whole(tmp_path).items()
            if "/state" not in path and "/tmp" not in path
        }

    before = outside()
    commands = "git reset --hard; git checkout -b new; git worktree repair; git worktree remove -f linked"
    run_in(copy, ("rm -rf .git; " if layout == "deleted" else "") + commands)
    assert outside() == before


@pytest.mark.parametrize(
    ("command", "stays"),
    [
        ("mv .env .env.bak", [".env.bak"]),
        ("mkdir old; cp .env old/saved; rm .env", ["old/saved"]),
        ("cp .env .env.bak; echo other > .env", [".env.bak"]),
        ("mv data moved", ["moved/one"]),
        ("mv data/one app", ["app"]),
        ("cp .env .env.bak", []),
        ("rm .env; mv app renamed", []),
    ],
)
def test_a_rollback_keeps_the_only_copy_of_a_left_out_file(command, stays, where, root, opened):
    put(root, {".gitignore": ".env\ndata/", ".env": "key", "data/one": "rows", "app": "code"})
    workspace = opened(where)
    time.sleep(0.02)
    start, moment = workspace.snapshot(), workspace.taken_at
    time.sleep(0.02)
    subprocess.run(f"{command}; echo junk > junk", shell=True, cwd=root, check=True)
    restored = workspace.restore(start, "test", moment)
    files = {path for path, (_, content) in whole(root).items() if content is not False}
    assert files - {".env", "data/one"} == {".gitignore", "app", *stays}
    assert {(root / path).read_text() for path in stays} <= {"key", "rows"}
    assert set(stays) <= set(restored.not_restored)


@pytest.mark.parametrize("seed", range(20))
def test_git_applies_the_diff_of_any_edit(seed, root, opened):
    rng = random.Random(seed)
    words = [f"{number}\n" for number in range(rng.choice([2, 10, 1000]))]
    old = rng.choices(words, k=rng.randrange(200))
    new = list(old)
    for _ in range(rng.randrange(1, 20)):
        at = rng.randrange(len(new) + 1)
        new[at : at + rng.randrange(4)] = rng.choices(words, k=rng.randrange(4))
    put(root, {"a": "".join(old)})
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, {"a": "".join(new) + "end"})
    patch = workspace.diff(start, workspace.snapshot())
    put(root, {"a": "".join(old)})
    subprocess.run(["git", "apply"], input=patch.encode(), cwd=root, check=True)
    assert (root / "a").read_text() == "".join(new) + "end"


def test_a_diff_of_a_rewritten_table_shows_only_the_changed_rows(root, opened):
    put(root, {"a": "".join(f"{row},1\n" for row in range(10_000))})
    workspace = opened(root)
    start = workspace.snapshot()
    put(root, {"a": "".join(f"{row},{1 + row % 2}\n" for row in range(10_000))})
    assert workspace.diff(start, workspace.snapshot()).count("\n+") == 5000 + 1


def test_opening_among_many_suspended_runs_looks_only_at_the_recent_and_the_live(root, opened, monkeypatch):
    put(root, {"held/a": "", "free/a": ""})
    opened(root / "held", "busy")
    for number in range(30):
        open_workspace(root / "free", f"run-{number}").suspend()
    visited = []
    monkeypatch.setattr(sweep, "try_lock", lambda folder: visited.append(folder) or try_lock(folder))
    with pytest.raises(Exception, match="held by the live run busy"):
        opened(root)
    assert len(visited) == 2


def test_prune_removes_the_hooks_sessions_by_age_id_and_size_but_not_one_at_work():
    def session(id, days):
        name = hashlib.sha256(id.encode()).hexdigest()[:32]
        for suffix in (".json", ".lock"):
            (file := private("hooks") / f"{name}{suffix}").write_text("{}")
            os.utime(file, (time.time() - days * sweep.DAY,) * 2)
        return Path(file)

    locks = {
        id: session(id, days) for id, days in {"expired": 31, "old": 9, "a": 1, "b": 1, "busy": 9}.items()
    }
    busy = try_lock(locks["busy"])
    for options, left in [
        ((None, None, None), "old a b busy"),
        ((5 * sweep.DAY, None, None), "a b busy"),
        ((None, None, "a-2"), "b busy"),
        ((None, 0, None), "busy"),
    ]:
        prune(*options)
        assert {file.stem for file in private("hooks").iterdir()} == {locks[id].stem for id in left.split()}
    busy.release()


def test_a_winner_whose_fix_cannot_arrive_is_judged_as_installed(beside, root):
    def step(messages, where):
        command = "echo fixed > settings.local" if notes(messages) else "ls"
        script = ["Done." if commands(messages) else bash(command)]
        return ScriptedModel(script).step(messages, shell(getattr(where, "path", where)))

    put(root, {".gitignore": "*.local", "settings.local": "bug"})
    fork = {"fork": {"branches": 2, "from": "start", "steps": "end", "parallel": True}}
    guard = guard_with(rule({"step": 1}, fork), check="grep -q fixed settings.local")
    details = guard.run(step, [TASK], workspace=beside(root), max_steps=9).interventions[0].details
    [winner] = [attempt for attempt in details["attempts"] if attempt["index"] == details["winner"]]
    assert (winner["passed"], details["not_restored"]) == (False, ["settings.local"])
    assert [saved(file.stem) for file in kept()["saves"]] == [{"settings.local": b"fixed\n"}]
