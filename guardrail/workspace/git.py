"""Reads and writes the state of a Git repository: HEAD, the branches and the index. Gives a copy its own.

All of it is done by shell scripts, so that it works in a container and in a copy too.
"""

import io
import os
import re
import shlex
import tarfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from guardrail.errors import Held, WorkspaceError
from guardrail.util.text import quote

Shell = Callable[[str, bytes], bytes]  # runs a script in the workspace, with this input, and gives its output

BRANCH = "refs/heads/"
REMOTE = "refs/remotes/"
# The files in `.git` that mark an unfinished operation.
OPERATIONS = {
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "sequencer": "cherry-pick or revert",
    "BISECT_LOG": "bisect",
}
_UNMERGED = "unmerged"
_INTENT_TO_ADD = "intent to add"
_EMPTY_BLOBS = (
    "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391",
    "473a0f4c3be8a93681a267e3b1e9a7dcda1185436fe141f7",
)

# The agent can edit a repository's settings, so those that would start a program are turned off.
_SETUP = """unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE
export GIT_OPTIONAL_LOCKS=0 GIT_NO_LAZY_FETCH=1 GIT_ALLOW_PROTOCOL=none
git="git -c core.fsmonitor=false -c core.hooksPath=/dev/null -c core.splitIndex=false"
set -f
without_filters() {
  count=${GIT_CONFIG_COUNT:-0}
  for key in $(for scope in local worktree; do
    $git config --$scope --includes --name-only --get-regexp '^filter[.]' || :; done 2>/dev/null); do
    export "GIT_CONFIG_KEY_$count=$key" "GIT_CONFIG_VALUE_$count="
    count=$((count + 1))
  done
  export GIT_CONFIG_COUNT=$count
}
"""

_READ = f"""folder=$($git rev-parse --git-dir)
$git rev-parse --show-prefix
head=$($git symbolic-ref -q HEAD || $git rev-parse HEAD)
echo "$head"
for name in {" ".join(OPERATIONS)}; do if [ -e "$folder/$name" ]; then echo $name; break; fi; done
refs="refs/heads refs/tags refs/stash refs/remotes"
if [ "$nested" ] && [ -e "$folder/commondir" ]; then refs=$head; fi
printf '\\0'
$git for-each-ref --format='%(refname) %(objectname)' $refs
printf '\\0'
"""
_STAGED = """$git diff-index --cached -z --no-renames --ignore-submodules=none {options} \\
  $($git rev-parse -q --verify HEAD || $git hash-object -t tree /dev/null) --"""

# The new index is made aside, and takes its place last. Each ref moves only if it is still as it was seen.
_WRITE = """without_filters
cd "./$($git rev-parse --show-cdup)"
index=$($git rev-parse --absolute-git-dir)/index
trap '' PIPE
for try in 1 2 3 4 5 6 7 8 9 10; do [ -e "$index.lock" ] || break; sleep 0.1; done
(set -C; : > "$index.lock")
trap 'rm -f "$index.lock" "$index.new"' EXIT
export GIT_INDEX_FILE="$index.new"
if [ -e "$index" ]; then cp -p "$index" "$index.new"; fi
$git read-tree {tree}
$git update-index -z --index-info
{intents}
if [ "$($git config --bool core.sparseCheckout)" = true ]; then $git sparse-checkout reapply; fi
printf %s {updates} | $git update-ref -m guardrail --stdin
{head}
mv -f "$index.new" "$index" """

_TEMPORARY_INDEX = """without_filters
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
index=$($git rev-parse --git-path index)
if [ -e "$index" ]; then cp -p "$index" "$scratch/index"; fi
export GIT_INDEX_FILE="$scratch/index"
"""

# Prints the top of the repository that the current folder is a part of, unless that ignores the folder.
FIND_TOP = """unset GIT_DIR GIT_WORK_TREE
[ -e .git ] || git -c core.fsmonitor=false check-ignore -q . || git rev-parse --show-toplevel"""

# Gives each working tree a whole `.git` folder of its own, also a linked worktree or a submodule. Objects
# are borrowed through a link in $borrowed. Prints each folder of objects, and those that it borrows from.
# The agent can write what is read here. So no link is followed, and once the repositories outside the project
# are $known, no other is taken.
_OWN_GIT = r"""count=0; seen=
allowed() {
  [ -d "$1" ] && [ ! -L "$1" ] || return
  case $(cd "$1" && pwd -P) in "$old"/*) return ;; esac
  [ -d "$1/pack" ] && { [ -z "$known" ] || printf %s "$known" | grep -qxF "$1"; }
}
for tree in "$@" $([ -f "$old/.gitmodules" ] && sed -n 's/^[[:space:]]*path *= *//p' "$old/.gitmodules"); do
  case /$tree/ in //* | */../*) continue ;; esac
  part=$tree
  while [ "$part" != . ] && [ ! -L "$new/$part" ]; do part=$(dirname "./$part"); part=${part#./}; done
  [ "$part" = . ] && [ -d "$new/$tree" ] || continue
  own=$old/$tree/.git; copy=$new/$tree/.git
  case $seen in *"//$tree//"*) continue ;; esac
  seen="$seen//$tree//"
  [ -f "$own" ] && own=$(cd "$old/$tree" && cd "$(sed -n 's/^gitdir: //p' .git)" && pwd -P)
  if [ -e "$copy" ] || [ -L "$copy" ]; then rm -rf "$copy"; fi
  common=$(cd "$own" && { [ ! -f commondir ] || cd "$(cat commondir)"; } && pwd -P)
  [ -f "$own/HEAD" ] && allowed "$common/objects" || continue

  mkdir -p "$copy/objects/info" || exit
  set --
  for part in "$own"/*; do
    case ${part##*/} in objects | worktrees | modules | lfs | commondir | gitdir | locked | *.lock | *.ipc) ;;
    *) set -- "$@" "$part" ;; esac
  done
  if [ -f "$own/commondir" ]; then
    (cd "$common" && cp -RPp refs packed-refs config hooks info logs shallow "$copy/")
    find "$copy" -type l ! -path '*/.git/hooks/*' -exec rm {} +
  fi
  cp -RPp "$@" "$copy/"
  find "$copy" -type l ! -path '*/.git/hooks/*' -exec rm {} +
  [ -s "$copy/HEAD" ] || exit
  for file in "$copy/config" "$copy/config.worktree"; do
    [ -f "$file" ] && sed -E "/^[[:space:]]*(worktree|bare) *=/d; $filter" "$file" > "$file.new" &&
      mv "$file.new" "$file"
  done
  count=$((count + 1))
  ln -s "$common/objects" "$borrowed/$count" || exit
  echo "$borrowed/$count" > "$copy/objects/info/alternates" || exit
  if [ -f "$own/commondir" ] && [ -d "$common/reftable" ]; then # the worktree's own table has only its HEAD
    rm -rf "$copy/reftable" && cp -RPp "$common/reftable" "$copy/" || exit
    git="git -c core.hooksPath=/dev/null --git-dir"
    if head=$($git "$own" symbolic-ref -q HEAD); then $git "$copy" symbolic-ref HEAD "$head"
    else $git "$copy" update-ref --no-deref HEAD "$($git "$own" rev-parse HEAD)"; fi
  fi
  echo "$common/objects"
  [ -f "$common/objects/info/alternates" ] && grep ^/ "$common/objects/info/alternates" |
    while IFS= read -r more; do allowed "$more" && echo "$more"; done
done
echo done"""
_WITHOUT_CREDENTIALS = "/^[[:space:]]*extra[Hh]eader/d; s|(https?://)[^/@]*@|\\1|"


class GitState(NamedTuple):
    """What a snapshot holds of one repository."""

    head: str  # the full name of a branch, or a commit's id if HEAD is detached
    refs: Mapping[str, str]  # the id of each branch, tag and remote branch, and of the stash
    staged: Mapping[str, str]  # how the index differs from HEAD: by path, its mode and id there
    operation: str = ""  # the one that is unfinished, such as "rebase"
    prefix: str = ""  # the workspace's path in the repository, with a slash at its end

    @property
    def commit(self) -> str:
        """Empty before a branch's first commit."""
        if self.head.startswith("refs/"):
            return self.refs.get(self.head, "")
        return self.head

    @property
    def position(self) -> str:
        return f"{self.head} {self.commit}"


GitStates = dict[str, GitState]  # by the path of `.git`. That of the enclosing repository is ".git" too.


def states_from_json(value: Mapping[str, Any]) -> GitStates:
    return {name: GitState(*state) for name, state in value.items()}


def changed_keys(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    return sorted(key for key in old.keys() | new.keys() if old.get(key) != new.get(key))


def with_keys_from(kept: Mapping[str, str], other: Mapping[str, str], keys: Iterable[str]) -> dict[str, str]:
    """`kept`, with each of the `keys` as it is in `other`, or absent if it is absent there."""
    merged = {**kept, **{key: other.get(key, "") for key in keys}}
    return {key: value for key, value in merged.items() if value}


def short_name(ref: str) -> str:
    return ref.split("/", 2)[-1]


class Repository(NamedTuple):
    """The repository that the workspace is part of, or one inside it."""

    shell: Shell
    name: str = ".git"

    @property
    def folder(self) -> str:
        """Its place in the workspace: empty, or a path with a slash at its end."""
        return self.name.removesuffix(".git")

    @property
    def place(self) -> str:
        """For the end of a sentence."""
        return f" in {self.folder}" if self.folder else ""

    def run(self, script: str, data: bytes = b"") -> bytes:
        """The output of a script, which stops at the first command that fails."""
        # Without GIT_DIR, Git would pass over a broken repository and use the one above it.
        nested = "export nested=1 GIT_DIR=$PWD/.git GIT_WORK_TREE=$PWD" if self.folder else "nested="
        program = (
            f"{_SETUP}main() (\nset -e\ncd {shlex.quote(f'./{self.folder}')}\n{nested}\n{script}\n)\n"
            """{ errors=$(main 2>&1 >&3); } 3>&1; printf '\\0%s %s' $? "$errors" """
        )
        output, _, ending = self.shell(program, data).rpartition(b"\0")
        code, _, errors = os.fsdecode(ending).partition(" ")
        if code != "0":
            raise WorkspaceError(f"Git failed in {self.folder or 'the workspace'}: {quote(errors)}")
        return output

    def lines(self, script: str, lines: Iterable[str] = ()) -> list[str]:
        return os.fsdecode(self.run(script, _joined(lines, "\n"))).splitlines()

    def paths(self, script: str) -> list[str]:
        return os.fsdecode(self.run(script)).split("\0")[:-1]

    def read(self) -> GitState | None:
        """None if Git is not installed, or finds no repository that it can read."""
        try:
            about, refs, *fields = self.paths(_READ + _STAGED.format(options=""))
        except WorkspaceError:
            return None
        prefix, head, operation, *_ = about.split("\n")
        staged = {}
        for change, path in zip(fields[::2], fields[1::2], strict=True):
            _, mode, _, id, status = change.split()
            staged[path] = _UNMERGED if status == "U" else f"{mode} {id}"
        if empty := [path for path, entry in staged.items() if entry[7:].startswith(_EMPTY_BLOBS)]:
            added = self.paths(_STAGED.format(options="--name-only --ita-invisible-in-index"))
            staged |= dict.fromkeys(set(empty).difference(added), _INTENT_TO_ADD)
        ids = dict(line.split(" ") for line in refs.split("\n") if line)
        return GitState(head, ids, staged, OPERATIONS.get(operation, ""), prefix)

    def tracked_files(self) -> list[str]:
        with suppress(WorkspaceError):
            return [self.folder + path for path in self.paths("$git ls-files -z --recurse-submodules")]
        return []

    def ignored(self, paths: Iterable[str]) -> list[str]:
        """Those of these files that `git add .` would pass over now."""
        with suppress(WorkspaceError):
            options = "-z --others --ignored --exclude-per-directory=.gitignore"
            return self.paths(f"$git --literal-pathspecs ls-files {options} -- {shlex.join(paths)}")
        return []

    def branches_in_other_worktrees(self, now: GitState) -> list[str]:
        listed = self.lines("$git worktree list --porcelain")
        branches = [line.removeprefix("branch ") for line in listed if line.startswith("branch ")]
        if now.head in branches:
            branches.remove(now.head)
        return branches

    def require_safe(self, now: GitState, target: GitState) -> None:
        """Raise `Held` unless `write` can go from `now` to `target`."""
        if now.operation:
            raise Held(f"a Git {now.operation} is in progress{self.place}")
        if target.operation or _UNMERGED in target.staged.values():
            raise Held(f"a Git {target.operation or 'merge'} was unfinished{self.place} at that point")
        if target.position != now.position and target.head in self.branches_in_other_worktrees(now):
            raise Held(f"the branch {short_name(target.head)} is checked out in another worktree")

    def require_objects(self, target: GitState, now: GitState) -> None:
        found = self.lines("$git cat-file --batch-check", _needed(target, now))
        if any(line.endswith(" missing") for line in found):
            raise Held(f"Git no longer has the commits or staged files of that point{self.place}")

    def require_only_agents_commits(self, now: GitState, target: GitState) -> None:
        """Raise `Held` if going to `target` would put aside commits that may be someone else's."""
        if now.commit == target.commit:
            return
        if now.prefix and now.commit and target.commit:
            outside = shlex.quote(f":(top,literal,exclude){now.prefix}")
            if self.paths(f"$git diff-tree -r -z --name-only {now.commit} {target.commit} -- :/ {outside}"):
                raise Held("the commits since that point changed files outside the workspace")
        abandoned = _range([now.commit], [target.commit, *target.refs.values()])
        listed = self.lines("$git rev-list --format=%ce --ignore-missing --stdin --not --remotes", abandoned)
        if len(set(listed[1::2])) > 1:
            raise Held(f"the commits since that point{self.place} are by more than one person")

    def write(self, now: GitState, target: GitState) -> None:
        """Set HEAD, the refs and the index. Nothing is written to the working files."""
        updates = ""
        for ref in changed_keys(now.refs, target.refs):
            if ref not in target.refs:
                updates += f"delete {ref} {now.refs[ref]}\n"
            elif ref not in now.refs:
                updates += f"create {ref} {target.refs[ref]}\n"
            else:
                updates += f"update {ref} {target.refs[ref]} {now.refs[ref]}\n"
        if (target.position, target.staged) == (now.position, now.staged):
            self.run("$git update-ref -m guardrail --stdin", os.fsencode(updates))
            return
        if target.head == now.head:
            head = ""
        elif target.head.startswith("refs/"):
            head = f"$git symbolic-ref -m guardrail HEAD {shlex.quote(target.head)}"
        else:
            head = f"$git update-ref -m guardrail --no-deref HEAD {shlex.quote(target.head)}"
        tree = f"-i --reset {shlex.quote(target.commit)}" if target.commit else "--empty"
        intents = ""
        if paths := [path for path, entry in target.staged.items() if entry == _INTENT_TO_ADD]:
            intents = f"$git --literal-pathspecs add -Nf -- {shlex.join(paths)} || :"
        script = _WRITE.format(tree=tree, intents=intents, updates=shlex.quote(updates), head=head)
        entries = [f"{entry}\t{path}" for path, entry in target.staged.items() if entry != _INTENT_TO_ADD]
        self.run(script, _joined(entries, "\0"))

    def pack(self, state: GitState, known: GitState) -> bytes:
        """The commits and staged files that `state` needs and `known` lacks, as a pack file."""
        branches = [id for ref, id in known.refs.items() if ref.startswith(BRANCH)]
        wanted = _range(_needed(state, known), [known.commit, *branches])
        return self.run("$git pack-objects -q --revs --stdout", _joined(wanted, "\n"))

    def unpack(self, pack: bytes) -> None:
        if pack:
            self.run("$git unpack-objects -q", pack)

    def newest_old_commit(self, start: GitState, work: GitState, seconds: int) -> str:
        """The commit that `work` builds on: its newest that was there at the `start`, at that time."""
        if not work.commit:
            return ""
        since = _range([work.commit], [start.commit, *start.refs.values()])
        listing = "$git rev-list --first-parent --timestamp --parents --ignore-missing --stdin"
        unpublished = set(self.lines(f"{listing} --not --remotes", since))
        commit = work.commit
        for line in self.lines(listing, since):
            time, _, *parents = line.split()
            if line not in unpublished and int(time) < seconds:  # it was fetched
                break
            commit = parents[0] if parents else ""
        return commit

    def is_ancestor(self, commit: str, of: str) -> bool:
        return not self.lines(f"$git rev-list -n 1 {commit} ^{of}")

    def commit_named(self, ref: str) -> str | None:
        with suppress(WorkspaceError):
            name = shlex.quote(f"{ref}^{{commit}}")
            return self.lines(f"$git rev-parse -q --verify --end-of-options {name}")[0]
        return None

    def merge_base(self, commits: Iterable[str]) -> str | None:
        """None if they share no history, as in a shallow clone."""
        with suppress(WorkspaceError):
            return self.lines(f"$git merge-base --octopus {shlex.join(commits)}")[0]
        return None

    def paths_between(self, commit: str, other: str = "") -> list[str]:
        """The workspace's files that differ between two commits, or between one and the working files."""
        options = "-z --name-only --relative --no-renames --no-ext-diff --no-textconv --ignore-submodules"
        script = f"{_TEMPORARY_INDEX}$git diff {options} {commit} {other} --"
        if not other:
            script += "\n$git ls-files -z --others --exclude-standard"
        # Files outside a sparse checkout are in no snapshot, and a slash marks an untracked repository.
        absent = {entry[2:] for entry in self.paths("$git ls-files -t -z") if entry.startswith("S ")}
        return [
            self.folder + path for path in self.paths(script) if not (path in absent or path.endswith("/"))
        ]

    def submodules(self, commit: str = "") -> dict[str, str]:
        """The commit of each submodule that `commit`, or else the index, names, by the path of its `.git`."""
        listing = f"ls-tree -r -z {commit}" if commit else "ls-files -s -z"
        found = (
            re.match(r"(?s)160000 (?:commit )?(\w+)[^\t]*\t(.*)", each)
            for each in self.paths(f"$git {listing}")
        )
        return {f"{self.folder}{link[2]}/.git": link[1] for link in found if link}

    def checked_out(self, commit: str, paths: Iterable[str]) -> dict[str, tuple[int, bytes]]:
        """The mode (0 for a link) and bytes of the paths that `commit` has, as a checkout writes them."""
        present = set(self.paths(f"$git ls-tree -r -z --name-only {commit}"))
        wanted = present.intersection(path.removeprefix(self.folder) for path in paths)
        if not wanted:
            return {}
        script = f"""{_TEMPORARY_INDEX}rm -f "$scratch/index"
            $git read-tree {commit}
            $git checkout-index -z --stdin --prefix="$scratch/files/"
            tar -cf - -C "$scratch/files/$($git rev-parse --show-prefix)" ."""
        files = {}
        with tarfile.open(fileobj=io.BytesIO(self.run(script, _joined(wanted, "\0")))) as archive:
            for member in archive:
                path = self.folder + member.name.removeprefix("./")
                if member.issym():
                    files[path] = (0, os.fsencode(member.linkname))
                elif file := archive.extractfile(member):
                    files[path] = (member.mode, file.read())
        return files


class GitChange(NamedTuple):
    """A change to one repository, as a save holds it."""

    before: GitState
    after: GitState
    pack: bytes = b""  # what only `before` needs, in case Git has removed it by the time of an undo

    def describe(self, repository: Repository) -> list[str]:
        """What the change does, for a person."""
        before = self.before
        after = self.after
        lines = []
        for ref in changed_keys(before.refs, after.refs):
            name = short_name(ref)
            if ref not in after.refs:
                lines.append(f"the branch {name} is put aside")
            elif ref in before.refs:
                lines.append(f"{name} is at {after.refs[ref][:7]}, and was at {before.refs[ref][:7]}")
            else:
                lines.append(f"the branch {name} is at {after.refs[ref][:7]}")
        if after.head != before.head and after.head.startswith("refs/"):
            lines.append(f"HEAD is on {short_name(after.head)}")
        elif after.head != before.head:
            lines.append(f"HEAD is at {after.head[:7]}")
        if after.staged != before.staged:
            lines.append("the staged changes are put in place")
        return [line + repository.place for line in lines]

    def packed(self, repository: Repository) -> "GitChange":
        return self._replace(pack=repository.pack(self.before, self.after))


def own_git(old: str, new: str, trees: Iterable[str], borrowed: str, known: str, credentials: bool) -> str:
    """A script that gives the working `trees` under `new` the repositories that they have under `old`.

    `known` is what it printed the first time.
    """
    values = {"old": old, "new": new, "borrowed": borrowed, "known": known}
    values["filter"] = "" if credentials else _WITHOUT_CREDENTIALS
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join([*lines, f"set -- {shlex.join(trees)}", _OWN_GIT])


def _needed(state: GitState, known: GitState) -> list[str]:
    """The objects that `state` names, except for the branches and staged files that are as in `known`."""
    branches = [ref for ref in changed_keys(known.refs, state.refs) if ref.startswith(BRANCH)]
    ids = [state.commit, *(state.refs.get(ref, "") for ref in branches)]
    for path in changed_keys(known.staged, state.staged):
        mode, _, id = state.staged.get(path, "").partition(" ")
        if mode.startswith(("10", "12")):  # a file or a link, and not a deletion or a submodule
            ids.append(id)
    return [id for id in ids if id]


def _range(included: Iterable[str], excluded: Iterable[str]) -> list[str]:
    return [*(id for id in included if id), *{f"^{id}" for id in excluded if id}]


def _joined(items: Iterable[str], end: str) -> bytes:
    return os.fsencode("".join(item + end for item in items))
