"""Going back puts back HEAD, the branch and the index, or is held."""

import shutil

import pytest
from scripts import TASK, bash, commands, guard_with, made, notes, play, rule, shell
from workspace.folders import container, kept, put, repository, sh, texts

from guardrail.errors import Held, WorkspaceError
from guardrail.testing import ScriptedModel
from guardrail.workspace import git
from guardrail.workspace.effects import ANYTHING, NOTHING, Writes
from guardrail.workspace.saves import find_save, undo
from guardrail.workspace.sweep import list_saves

GIT = "git -c user.name=agent -c user.email=agent@example.invalid"
FORGET = "git reflog expire --expire=now --all; git gc -q --prune=now"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    repository(folder, {"app": "1\n", "notes": "1\n", "version": "2\n"})
    sh(
        folder,
        """git checkout -qb release; echo 1 > version; echo fix > hotfix; git add -A; git commit -qm release
        git checkout -q main; echo stashed > notes; git stash -q
        echo staged > notes; git add notes; echo unstaged >> notes; echo x > intended; git add -N intended""",
    )
    return folder


@pytest.fixture(autouse=True)
def project(root, template):
    """On `main`, with a branch `release`, a stash, and changes that are staged, unstaged and intended."""
    shutil.copytree(template, root, dirs_exist_ok=True)


def state(root):
    about = "cat .git/HEAD; git for-each-ref; git stash list; git ls-files --stage; git status --short"
    return sh(root, about), texts(root)


ATTEMPTS = {
    "commit": "echo 2 > app; git commit -qam broken",
    "amend": "echo 2 > app; git commit -qa --amend -m other",
    "stage": "echo 2 > app; echo 2 > new; git add -A; git rm -qf version",
    "unstage": "git reset -q",
    "new branch": "git checkout -qb fix/it; echo 2 > app; git commit -qam broken; git branch spare",
    "switch": "git reset -q --hard; git checkout -q release; echo 2 > app",
    "detach": "git checkout -q --detach; echo 2 > app; git commit -qam broken",
    "rename": "git branch -m trunk; git branch -qD release",
    "pack refs": "git commit -qm staged; git pack-refs --all",
}


@pytest.mark.parametrize(
    ("where", "attempt"),
    [*(("local", name) for name in ATTEMPTS), ("remote", "new branch"), ("remote", "stage")],
    indirect=["where"],
)
def test_a_restore_puts_git_back_and_undo_brings_the_attempt_back(where, attempt, root, opened):
    workspace = opened(where)
    before = state(root)
    sh(root, ATTEMPTS[attempt])
    after = state(root)
    restored = workspace.restore(workspace.start, "test")
    assert (state(root), restored.not_restored) == (before, [])
    workspace.close()
    sh(root, FORGET.replace("--all", "HEAD main"))
    redo = undo(find_save(restored.save), where).save
    assert state(root) == after
    undo(find_save(redo), where)
    assert state(root) == before


def test_a_large_abandoned_commit_is_brought_back_into_a_container(root, opened):
    where = container(root)
    workspace = opened(where)
    sh(root, "head -c 60000 /dev/urandom > blob; git add blob; git commit -qm large; rm blob")
    save = workspace.restore(workspace.start, "test").save
    workspace.close()
    sh(root, FORGET)
    undo(find_save(save), where)
    assert sh(root, "git cat-file -s HEAD:blob") == "60000\n"


def test_the_time_tells_apart_two_snapshots_of_the_same_files(root, opened):
    workspace = opened(root)
    early = workspace.taken_at
    sh(root, "git checkout -qb side; git commit -qm staged")
    assert workspace.snapshot(ANYTHING) == workspace.start
    late = workspace.taken_at
    for time, expected in [(early, "main\nstart\n"), (late, "side\nstaged\n")]:
        workspace.restore(workspace.start, "test", time)
        assert sh(root, "git branch --show-current; git log -1 --format=%s") == expected


def test_a_step_that_leaves_git_alone_does_not_run_it(root, opened, monkeypatch):
    monkeypatch.setattr("guardrail.workspace.disk.settled", lambda changed, now: True)
    workspace = opened(root)
    monkeypatch.setattr(git.Repository, "run", None)
    put(root, {"app": "2"})
    workspace.snapshot(ANYTHING)
    workspace.suspend()
    workspace = opened(root, resume=workspace.state())
    assert workspace.restore(workspace.start, "test").changed == ["app"]


def test_other_branches_tags_and_the_stash_stay_and_are_named(root, opened):
    workspace = opened(root)
    sh(
        root,
        "git reset -q intended; git stash -q; git checkout -q release; git commit -qm more --allow-empty",
    )
    refs = "git rev-parse release stash v1"
    moved = sh(root, f"git tag v1; {refs}")
    restored = workspace.restore(workspace.start, "test")
    assert restored.not_restored == ["the Git branch release", "the Git stash", "the Git tag v1"]
    assert (sh(root, refs), sh(root, "git branch --show-current")) == (moved, "main\n")


@pytest.mark.parametrize(
    ("command", "writes", "reason"),
    [
        ("git rev-parse release > .git/MERGE_HEAD", ANYTHING, "merge is in progress"),
        ("git commit -qam a; git rebase -q --exec false release || :", ANYTHING, "rebase is in progress"),
        ("git commit -qm mine", NOTHING, "someone else has made a commit"),
        ("git checkout -qb mine", Writes(any_file=True), "someone else has made a commit or a checkout"),
        (
            "git commit -qm a; GIT_COMMITTER_EMAIL=other git commit -qam b",
            ANYTHING,
            "by more than one person",
        ),
        ("git checkout -qb b; git worktree add -q ../tree main", ANYTHING, "checked out in another worktree"),
        (
            f"git stash clear; git branch -qD release; git commit -q --amend -m b; {FORGET}",
            ANYTHING,
            "no longer has",
        ),
    ],
)
def test_going_back_is_held_where_it_is_not_safe(command, writes, reason, root, opened):
    workspace = opened(root)
    sh(root, command)
    workspace.snapshot(writes)
    put(root, {"app": "2"})
    before = state(root)
    with pytest.raises(Held, match=reason):
        workspace.require_restorable(workspace.start)
    with pytest.raises(Held, match=reason):
        workspace.restore(workspace.start, "test")
    assert (state(root), kept()["saves"]) == (before, [])


def test_commits_that_a_person_has_pushed_are_not_taken_back(root, opened):
    workspace = opened(root)
    sh(root, "git commit -qm agent")
    workspace.snapshot(ANYTHING)
    sh(root, "git update-ref refs/remotes/origin/main HEAD")
    workspace.snapshot(NOTHING)
    with pytest.raises(Held, match="pushed"):
        workspace.restore(workspace.start, "test")


def test_what_a_person_stages_and_the_branch_they_make_stay(root, opened):
    workspace = opened(root)
    sh(root, "echo 2 > app; git add app; git branch theirs; git branch spare")
    workspace.snapshot(Writes(any_file=True, git=True, commands="git add app; git branch spare"))
    sh(root, "echo 3 > version; git add version; git tag v1")
    workspace.snapshot(NOTHING)
    assert workspace.restore(workspace.start, "test").not_restored == []
    assert sh(root, "git diff --cached --name-only; git tag").split() == ["notes", "version", "v1"]
    assert sh(root, "git branch --format='%(refname:short)'").split() == ["main", "release", "theirs"]


def test_a_locked_index_changes_nothing(root, opened):
    workspace = opened(root)
    sh(root, "echo 2 > app; git commit -qam broken; touch .git/index.lock")
    before = state(root)
    with pytest.raises(WorkspaceError, match=r"index\.lock"):
        workspace.restore(workspace.start, "test")
    assert state(root) == before
    (root / ".git/index.lock").unlink()
    workspace.restore(workspace.start, "test")
    assert (texts(root)["app"], sh(root, "git log --format=%s")) == ("1\n", "start\n")


def test_no_program_that_the_repository_names_is_run(root, tmp_path, opened):
    workspace = opened(root)
    ran = f"touch {tmp_path}/ran"
    hooks = ["reference-transaction", "post-index-change", "post-checkout"]
    put(root, {f".git/hooks/{name}": f"#!/bin/sh\n{ran}" for name in hooks})
    sh(root, "echo '* filter=x' > .gitattributes; echo 2 > app; git add -A; git commit -qm broken")
    sh(root, "chmod +x .git/hooks/*; mkdir -p .git/info; cp .gitattributes .git/info/attributes")
    sh(root, "; ".join(f"git config {key} '{ran}'" for key in ("filter.x.clean", "filter.x.smudge")))
    sh(root, f"git config core.fsmonitor '{ran}'")
    workspace.snapshot_of_ref("release")
    assert workspace.restore(workspace.start, "test").git
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("layout", ["worktree", "nested", "submodule", "subfolder", "no commit"])
def test_a_commit_is_taken_back_wherever_the_repository_is(layout, root, tmp_path, opened):
    script, folder, inner = {
        "worktree": ("git worktree add -q ../linked release", tmp_path / "linked", tmp_path / "linked"),
        "nested": ("git clone -q . inner", root, root / "inner"),
        "submodule": ("git -c protocol.file.allow=always submodule -q add ./ inner", root, root / "inner"),
        "subfolder": ("mkdir part; echo 1 > part/a; git add part", root / "part", root / "part"),
        "no commit": ("git init -q ../new", tmp_path / "new", tmp_path / "new"),
    }[layout]
    sh(root, script)
    workspace = opened(folder)
    about = "git log --all --format='%s %d'; git status --short"
    before = sh(inner, about), state(root)
    sh(inner, "echo 2 > made; git add made; git commit -qm agent made")
    assert workspace.restore(workspace.start, "test").not_restored == []
    assert (sh(inner, about), state(root)) == before


def test_a_sparse_checkout_stays_sparse_when_a_switch_is_taken_back(root, opened):
    sh(root, "mkdir far; echo 1 > far/a; git add -A; git commit -qm far; git sparse-checkout set near")
    workspace = opened(root)
    started = workspace.taken_at
    before = state(root)
    sh(root, "git checkout -q release")
    work = workspace.snapshot(ANYTHING)
    assert workspace.baseline(workspace.start, started, work, workspace.taken_at) == work
    workspace.restore(workspace.start, "test")
    assert state(root) == before


def test_a_checkout_that_changed_files_outside_the_workspace_is_held(root, opened):
    put(root, {"part/a": "1"})
    workspace = opened(root / "part")
    sh(root, "git checkout -q release")
    with pytest.raises(Held, match="outside the workspace"):
        workspace.restore(workspace.start, "test")


@pytest.mark.parametrize("later_by", ["agent", "person"])
def test_undo_takes_back_a_later_attempts_commit_but_never_a_persons(later_by, root, opened):
    workspace = opened(root)
    sh(root, "echo 2 > app; git commit -qam first")
    save = workspace.restore(workspace.start, "retry").save
    sh(root, "echo 3 > app; git commit -qam later")
    workspace.snapshot(ANYTHING if later_by == "agent" else NOTHING)
    workspace.close()
    done = undo(find_save(save))
    assert texts(root)["app"] == "2\n"
    if later_by == "agent":
        assert (sh(root, "git log --format=%s").split(), done.not_restored) == (["first", "start"], [])
    else:
        assert (
            sh(root, f"git log -1 --format=%s; git log -1 --format=%s guardrail/{save}") == "later\nfirst\n"
        )
        assert done.not_restored == ["Git's HEAD and index (it has moved since the save)"]


def test_a_retry_starts_from_the_same_commit_and_tells_only_what_stays(root):
    put(root, {".gitignore": "local.cfg\n", "local.cfg": "mine"})
    guard = guard_with(rule({"final": True, "attempt": {"below": 3}}, "retry", cooldown=0))
    commit = f"git checkout -qb fix; echo 2 > app; {GIT} commit -qam broken"
    script = [bash(commit), "Done.", bash(f"{commit}; rm local.cfg"), "Done.", bash("git branch"), "Done."]
    seen = []
    run, _ = play(guard, lambda messages: seen.append(notes(messages)) or script[len(seen) - 1], root)
    assert made(run) == [(2, "retry"), (4, "retry")]
    assert run.interventions[0].details["git"][:2] == ["the branch fix is put aside", "HEAD is on main"]
    assert seen[2] == []
    assert notes(run.messages) == ['[guardrail] These changed too, and could not be restored: "local.cfg".']
    assert sh(root, "git log --branches --format=%s").split().count("broken") == 0


def test_a_rule_is_held_in_a_merge(root):
    script = [bash("echo 2 > app; git rev-parse release > .git/MERGE_HEAD"), "Done."]
    run, _ = play(guard_with(rule({"step": 1}, {"rollback": {"to": "start"}})), script, root)
    assert ([held.held for held in run.held], texts(root)["app"]) == (["a Git merge is in progress"], "2\n")


@pytest.mark.parametrize("parallel", [False, True])
def test_a_forks_winner_brings_its_commits_and_undo_brings_back_the_first_attempt(parallel, root):
    def step(messages, folder):
        word = notes(messages)[0].split()[-1] if notes(messages) else "first"
        command = f"git checkout -qb {word}; echo {word} > app; {GIT} commit -qam {word}"
        return ScriptedModel(["Done." if commands(messages) else bash(command)]).step(messages, shell(folder))

    options = {"branches": 2, "from": "start", "steps": "end", "hints": ["good", "bad"], "end_early": False}
    fork = {"fork": {**options, "parallel": parallel}}
    guard = guard_with(rule({"step": 1}, fork), check="grep -q good app", check_sandbox=False)
    guard.run(step, [TASK], workspace=root, max_steps=9)
    about = "git log --format=%s; git branch; git status --short"
    assert sh(root, about) == "good\nstart\n* good\n  main\n  release\n"
    undo(next(save for save in list_saves()[0] if not save.aside))
    assert sh(root, about) == "first\nstart\n* first\n  main\n  release\n"


def test_a_private_copys_work_is_installed_beside_a_persons_edit_and_can_be_undone(root, opened):
    opened(root, "another run")
    workspace = opened(root, lock=False)
    with workspace.private_copy(workspace.start) as copy:
        attempt = workspace.of_copy(copy)
        assert copy.run(f"echo 2 > app; {GIT} commit -qm winner app; echo new > new", 20).code == 0
        put(root, {"version": "by the person"})
        before = state(root)
        restored = workspace.restore(attempt.snapshot(), "the best attempt", attempt.taken_at)
    assert (restored.changed, restored.kept, restored.not_restored) == (["app", "new"], ["version"], [])
    assert sh(root, "git log --format=%s; git diff --cached --name-only").split() == [
        "winner",
        "start",
        "notes",
    ]
    assert find_save(restored.save).git[".git"][0].commit in before[0]
