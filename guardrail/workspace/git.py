"""The little that a workspace knows of Git. It only reads a repository, and never runs `git`."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


def heads(root: str, ignored: Iterable[str]) -> dict[str, str]:
    """Where HEAD is in the repository that the workspace is part of, and in each one inside it."""
    found = {path: Path(root, path) for path in ignored if path.endswith("/.git")}
    for folder in (Path(root), *Path(root).parents):
        if os.path.exists(folder / ".git"):
            found[".git"] = folder / ".git"
            break
    return {path: _head(_folder(dot_git)) for path, dot_git in found.items()}


def copy_repository(dot_git: Path, copy: Path, copy_root: Path) -> None:
    """Give a copy a repository of its own, which borrows the original's objects and cannot change it."""
    if not dot_git.is_dir():
        shutil.copyfile(dot_git, copy)
        if not _folder(copy).resolve().is_relative_to(copy_root):
            copy.unlink()  # it would lead back to the original
        return

    def shared(folder: str, names: list[str]) -> list[str]:
        if "HEAD" not in names or "objects" not in names:
            return [name for name in names if name.endswith((".lock", ".ipc"))]
        info = copy / Path(folder).relative_to(dot_git) / "objects" / "info"
        info.mkdir(parents=True)
        (info / "alternates").write_bytes(os.fsencode(Path(folder, "objects")) + b"\n")
        return ["objects", "lfs", "worktrees", *(name for name in names if name.endswith((".lock", ".ipc")))]

    shutil.copytree(dot_git, copy, ignore=shared, ignore_dangling_symlinks=True, dirs_exist_ok=True)


def _folder(dot_git: Path) -> Path:
    """A submodule or a linked worktree has a file that says where its repository is."""
    return dot_git.parent / text.removeprefix("gitdir: ") if (text := _text(dot_git)) else dot_git


def _head(folder: Path) -> str:
    head = _text(folder / "HEAD")
    if not head.startswith("ref: "):
        return head
    ref, common = head.removeprefix("ref: "), folder / _text(folder / "commondir")
    commit = _text(common / ref) or _text(common / "reftable" / "tables.list")
    if not commit:
        before, found, _ = (_text(common / "packed-refs") + "\n").partition(f" {ref}\n")
        commit = before.rpartition("\n")[2] if found else ""
    return f"{ref} {commit}"


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip() if path.is_file() else ""
    except OSError:
        return ""
