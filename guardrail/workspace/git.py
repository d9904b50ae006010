"""What a workspace needs to know from Git. The workspace's own repositories are only read."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from guardrail.errors import WorkspaceError
from guardrail.workspace.disk import Disk, Scan
from guardrail.workspace.tree import digest

INDEX = "index"
# The files in `.git` that mark an unfinished operation.
OPERATIONS = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "BISECT_LOG": "bisect",
}

# The agent can edit a repository's settings, so those that would start a program are turned off.
_SETUP = """unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
export GIT_OPTIONAL_LOCKS=0 GIT_NO_LAZY_FETCH=1 GIT_ALLOW_PROTOCOL=none
git="git -c core.fsmonitor=false"
"""

_PENDING = f"""folder=$($git rev-parse --git-dir) || exit 0
for name in {" ".join(OPERATIONS)}; do [ -e "$folder/$name" ] && printf '%s ' $name; done; echo
$git diff-index --cached HEAD -- . || $git ls-files --stage"""

# Run in a copy. The `.git` file above it ends Git's search for a repository. A `.git` inside it is removed if
# it leads out of the copy, and otherwise loses its pointers to other working trees.
_ISOLATE = r"""echo 'gitdir: /guardrail/this-copy-has-no-repository' > ../.git || exit 0
top=$(pwd -P)
find . -name .git -prune | while IFS= read -r dot; do
  case $dot in ./.git | ./*/.git) ;; *) continue ;; esac
  target=.git
  [ -f "$dot" ] && target=$(sed -n 's/^gitdir: //p' "$dot")
  folder=$(cd "${dot%/*}" && cd "$target" && pwd -P)
  case $folder in "$top"/*) ;; *) rm -f "$dot"; continue ;; esac
  if [ -e "$folder/commondir" ] || [ -L "$folder/refs" ]; then rm -rf "$dot"; continue; fi
  rm -rf "$folder/worktrees"
  for file in "$folder/config" "$folder/config.worktree"; do
    [ -f "$file" ] && grep -iv '^[[:space:]]*worktree *=' "$file" > "$file.new" && mv "$file.new" "$file"
  done
done
echo isolated"""


def tracked_files(disk: Disk, scan: Scan) -> set[str]:
    """The files that Git tracks in the workspace. Without the `git` program there are none."""
    files = set()
    for dot_git, output in _in_each_repository(disk, scan, "$git ls-files -z --recurse-submodules"):
        prefix = dot_git.removesuffix(".git")
        files |= {prefix + name for name in os.fsdecode(output).split("\0") if name}
    return files


def pending(disk: Disk, scan: Scan) -> dict[str, str]:
    """Staged changes and unfinished operations, each under its path in `.git`, with a hash of the changes."""
    found: dict[str, str] = {}
    for dot_git, output in _in_each_repository(disk, scan, _PENDING):
        operations, _, staged = output.partition(b"\n")
        found |= {f"{dot_git}/{name}": "unfinished" for name in operations.decode().split()}
        if staged:
            found[f"{dot_git}/{INDEX}"] = digest(staged)
    return found


def isolate(copy: Disk) -> None:
    """Keep Git commands that run in a copy from reaching any repository outside it."""
    if not copy.shell(_ISOLATE).endswith(b"isolated\n"):
        raise WorkspaceError(f"could not separate the copy {copy.path} from other repositories")


def _in_each_repository(disk: Disk, scan: Scan, script: str) -> Iterator[tuple[str, bytes]]:
    for dot_git, head in scan.heads.items():
        if head:
            folder = shlex.quote("./" + dot_git.removesuffix(".git"))
            yield dot_git, disk.shell(f"{_SETUP}cd {folder} || exit 0\n{script}")


def heads(root: str, ignored: Iterable[str]) -> dict[str, str]:
    """Where HEAD is in the repository that the workspace is part of, and in each one inside it."""
    found = {path: Path(root, path) for path in ignored if path.endswith("/.git")}
    for folder in (Path(root), *Path(root).parents):
        if os.path.exists(folder / ".git"):
            found[".git"] = folder / ".git"
            break
    return {path: _head(_folder(dot_git)) for path, dot_git in found.items()}


def copy_repository(dot_git: Path, copy: Path) -> None:
    """Give a copy a repository of its own, which borrows the original's objects and cannot change it."""
    if not dot_git.is_dir():
        shutil.copyfile(dot_git, copy)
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
