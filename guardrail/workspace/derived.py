"""Snapshots that are made from a Git ref, another folder, a patch or other snapshots."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from guardrail.errors import InputError
from guardrail.util.text import shorten
from guardrail.workspace.disk import LocalDisk
from guardrail.workspace.files import FolderState, WorkingTree, ignore_rules, plan, read_state
from guardrail.workspace.git import GitState, GitStates, Repository
from guardrail.workspace.snapshots import FOLDER, Changes, Tree, TreeEntry, apply, digest, is_folder, parents

FileData = Mapping[str, tuple[int, bytes]]  # by path: the mode, which is 0 for a link, and the bytes


def tree_of_ref(files: WorkingTree, ref: str) -> Tree:
    """The files just captured, as a clean checkout of `ref` would leave them."""
    repository = files.repository()
    commit = repository.commit_named(ref)
    if not commit and ref == "HEAD" and repository.read():  # there is no commit yet
        commit = repository.lines("$git hash-object -t tree /dev/null")[0]
    if not commit:
        if not repository.read():
            raise InputError(f"{ref!r} cannot be looked up: Git finds no repository at {files.disk.path}")
        raise InputError(f"{ref!r} is no commit, branch or tag of the repository at {files.disk.path}")
    return _with_files(files.view.tree, _changes_to(files, repository, commit))


def _changes_to(files: WorkingTree, repository: Repository, commit: str) -> Changes:
    """What a clean checkout of `commit` would change, also in the submodules that are checked out."""
    tree = files.view.tree
    paths = repository.paths_between(commit)
    changes = _entries(files, paths, repository.checked_out(commit, paths), tree)
    pinned = repository.submodules(commit)
    present = repository.submodules()
    for name in sorted(pinned.keys() | present.keys()):
        inner = files.repository(name)
        if name not in pinned:
            added = [path for path in tree if path.startswith(inner.folder) and not is_folder(tree[path])]
            changes = dict.fromkeys(added) | changes
        elif inner.read():
            if not inner.commit_named(pinned[name]):
                raise InputError(
                    f"the submodule {inner.folder} lacks the commit {pinned[name]}; fetch it there"
                )
            changes |= _changes_to(files, inner, pinned[name])
        elif present.get(name, pinned[name]) != pinned[name]:
            raise InputError(
                f"the submodule {inner.folder} has changed, and is not checked out; "
                "run `git submodule update --init`"
            )
    return changes


def tree_of_folder(files: WorkingTree, folder: Path, prefix: str) -> Tree:
    """The files of another copy of the project. `prefix` is the workspace's path in its repository."""
    if (folder / ".git").exists() and (folder / prefix).is_dir():
        folder /= prefix
    disk = LocalDisk(folder)
    rules = ignore_rules(disk, files.ignore.patterns, own=())
    with files.store.writing():
        tree = read_state(disk, rules, files.limit, FolderState(), files.store.add_content)[0].tree
    return {path: entry for path, entry in tree.items() if not files.ignore.covers(path, is_folder(entry))}


def tree_of_patch(files: WorkingTree, base: Tree, patch: Path, prefix: str) -> Tree:
    """`base` with a patch applied, whose paths start at the workspace or at its repository's top."""
    data = patch.read_bytes()
    if not data.strip():
        return base
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()

        def git_apply(*options: str) -> list[str]:
            environment = {"PATH": os.environ.get("PATH", ""), "GIT_CEILING_DIRECTORIES": str(folder.parent)}
            command = ["git", "apply", "--whitespace=nowarn", *options]
            done = subprocess.run(command, input=data, cwd=folder, env=environment, capture_output=True)
            if done.returncode:
                cause = shorten(done.stderr.decode(errors="replace").replace("error: ", ""), 300)
                raise InputError(f"Git cannot apply this patch: {cause}", patch)
            return [line.split("\t", 2)[2] for line in os.fsdecode(done.stdout).split("\0")[:-1]]

        # In reverse, it lists the old name of a renamed file.
        paths = {*git_apply("--numstat", "-z"), *git_apply("--numstat", "-z", "--reverse")}
        if not all(path.startswith(prefix) for path in paths):
            prefix = ""
        paths = {path.removeprefix(prefix) for path in paths}
        needed: Changes = {each: base.get(each) for path in paths for each in (path, *parents(path))}
        LocalDisk(folder).write(plan(FolderState(), needed).operations, files.store.content)
        git_apply(f"-p{1 + prefix.count('/')}")
        patched = {}
        for path in paths:
            file = folder / path
            if file.is_symlink():
                patched[path] = (0, os.fsencode(file.readlink()))
            elif file.is_file():
                patched[path] = (file.stat().st_mode & 0o777, file.read_bytes())
    return _with_files(base, _entries(files, paths, patched, base))


def after_checkout(
    files: WorkingTree, name: str, start: tuple[Tree, GitState], work: tuple[Tree, GitState], seconds: int
) -> Tree:
    """The files of the start, as they would be on the older commit that the work has checked out, if any."""
    start_tree, start_git = start
    work_tree, work_git = work
    repository = files.repository(name)
    commit = repository.newest_old_commit(start_git, work_git, seconds)
    if not (commit and start_git.commit) or commit == start_git.commit:
        return start_tree
    paths = repository.paths_between(start_git.commit, commit)
    changes = _entries(files, paths, repository.checked_out(commit, paths), work_tree)
    changes = {path: entry for path, entry in changes.items() if entry != start_tree.get(path)}
    as_at_start = [work_tree.get(path) == start_tree.get(path) for path in changes]
    if all(as_at_start):  # HEAD moved, and the files did not
        return start_tree
    if repository.is_ancestor(commit, of=start_git.commit):
        # An amended or undone commit builds on an earlier one too, yet its files are still the start's.
        switched = work_git.head != start_git.head and commit in (work_git.commit, *start_git.refs.values())
        reset = commit == work_git.commit and all(work_tree.get(path) == changes[path] for path in changes)
        if any(as_at_start) or not (switched or reset):
            return start_tree
    tree = _with_files(start_tree, changes)
    above = {parent for path in changes for parent in parents(path)}
    kept = [path for path in above if is_folder(work_tree.get(path))]
    return _with_files(tree, {path: work_tree[path] for path in kept if is_folder(tree.get(path, FOLDER))})


def moves_submodule(files: WorkingTree, name: str, start: GitStates, work: GitStates, seconds: int) -> bool:
    """Whether a submodule is at another commit than its project had named. That is an edit of the project."""
    for outer in (start.keys() & work.keys()) - {name}:
        repository = files.repository(outer)
        if name.startswith(repository.folder):
            commit = repository.newest_old_commit(start[outer], work[outer], seconds)
            if pinned := repository.submodules(commit).get(name):
                return pinned != work[name].commit
    return False


def _entries(files: WorkingTree, paths: Iterable[str], found: FileData, like: Tree) -> Changes:
    """Store what was `found` at the `paths`. Git knows one bit of a mode; the rest is as in `like`."""
    changes: Changes = {}
    with files.store.writing():
        for path in paths:
            if files.ignore.covers(path, is_folder=False):
                continue
            if path not in found:
                changes[path] = None
                continue
            mode, data = found[path]
            other = like.get(path)
            if mode and other and other.kind == "file" and other.mode & 0o100 == mode & 0o100:
                mode = other.mode
            files.store.add_content(digest(data), data)
            kind: Literal["file", "link"] = "file" if mode else "link"
            changes[path] = TreeEntry(kind, mode, digest(data))
    return changes


def _with_files(base: Tree, changes: Changes) -> Tree:
    """`base` with changed files. As in Git, a folder comes with its first file and goes with its last."""
    tree = apply(dict(base), changes)
    for path in changes:
        if changes[path]:
            tree |= {parent: FOLDER for parent in parents(path) if not is_folder(tree.get(parent))}
    tree = {path: tree[path] for path in tree if all(is_folder(tree.get(each)) for each in parents(path))}
    emptied = {parent for path in changes if not changes[path] for parent in parents(path)}
    emptied -= {parent for path in tree.keys() - emptied for parent in parents(path)}
    return {path: entry for path, entry in tree.items() if not (path in emptied and is_folder(entry))}
