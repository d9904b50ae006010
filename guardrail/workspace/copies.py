"""Makes the private copies of a workspace.

A copy has a snapshot's files, and what snapshots leave out as the workspace has it now. With Linux's
namespaces, commands see it at the workspace's own path, and its large parts are overlays. Otherwise all of
it is copied, and what leads to the original is repointed.

`cp` copies the present files, since it is quick, clones where the file system can, and keeps the times that
build tools and bytecode rely on. Only what differs from the snapshot is written from the store.
"""

import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.util.threads import in_background
from guardrail.workspace import git, repoint
from guardrail.workspace import sandbox as sandboxes
from guardrail.workspace.commands import CannotCheck, start_plan
from guardrail.workspace.disk import Disk, LocalDisk, Scan, Stamp, inside, refuse_home, stamps_in, walk
from guardrail.workspace.files import FolderState, WorkingTree, plan, read_state
from guardrail.workspace.home import failing_as, home, remove_copy, remove_tree
from guardrail.workspace.ignore import CACHES, STAGING, IgnoreRules
from guardrail.workspace.private import Place, PrivateCopy, WorkingCopy
from guardrail.workspace.remote import Remote, RemoteDisk
from guardrail.workspace.sandbox import (
    Sandbox,
    is_environment,
    toolchains_for_project,
    user_home,
    written_caches,
)
from guardrail.workspace.snapshots import Contents, Tree, TreeEntry, difference, is_folder, parents
from guardrail.workspace.supervisor import Plan

# So many entries and bytes are copied even where overlays exist. A folder that is an overlay cannot be
# renamed, nor removed, and builds do both with their output.
COPIED = 1000, 50_000_000
COPIED_OF_ENVIRONMENTS = 200, 50_000_000  # for a check, which installs nothing
COPIED_IF_FROZEN = 100_000, 1_000_000_000
MAX_NEIGHBOURS = 500  # in a folder above the project; with more, it is a place like /tmp
_SMALL_FILE = 1_000_000
_NOT_COPIED = (STAGING, ".pytest_cache", "__pycache__", ".git")  # pytest's cache can deselect tests
_CP_OPTIONS = ["-cRPp", "-RPp"] if sys.platform == "darwin" else ["-RPp"]  # -c clones, or fails
_AT_ONCE = min(os.cpu_count() or 1, 4)
# The agent may delete what is being copied, and what the guard cannot read no check could read.
_HARMLESS = re.compile("No such file|Permission denied|not permitted|not supported|socket")


class _Layout(NamedTuple):
    """A folder with the files that a workspace had at one time."""

    folder: Path
    tree: Tree
    stamps: dict[str, Stamp]  # for their times of modification


class _Frozen(NamedTuple):
    """Large left-out paths and environments as they were at one time, for the overlays of several copies."""

    folder: Path
    asked: set[str]
    copied: set[str]  # those of them that were not too large
    time: int


class _Period(NamedTuple):
    began: int
    ended: int


class ToolCaches(NamedTuple):
    """What Go and Jest cached in one sandboxed copy, for later copies to start from.

    Each of those writes in a layer of its own, so that no work can change what another is tested with.
    """

    folders: dict[str, Path]  # under "go" and "jest"
    are_written: bool = False  # this copy's own caches are put in `folders` when it closes


class Copier:
    """Makes copies of one folder: the workspace, or a copy of it. Several threads may use it at once."""

    def __init__(self, files: WorkingTree, folder: Path, parent: "tuple[Copier, PrivateCopy] | None" = None):
        """Local copies are made in `folder`. For the `files` of a copy, `parent` has its maker and it."""
        self.files = files
        self._folder = folder
        self._parent: PrivateCopy | None = None
        self.first: Copier = self  # that of the person's own folder
        if parent:
            self.first = parent[0].first
            self._parent = parent[1]
        self._copies: list[PrivateCopy] = []
        self._making = 0
        self._kept: dict[str, list[tuple[Path, _Period]]] = defaultdict(list)  # with when each was copied
        self._changed = threading.Condition()  # guards those three
        self._folders: list[Path] = []  # to remove at the end
        self._frozen: _Frozen | None = None
        self._spares: Future[list[_Layout]] | None = None
        # Those of the first copier serve the copies of copies too.
        self.base: _Layout | None = None  # the lower layer of the overlays
        self.project_tools: set[Path] | None = None  # found only once, so that the agent cannot add to them
        self._objects = ""  # likewise the folders of Git objects
        self.layers = threading.Lock()

    def copy(
        self,
        id: str,
        sandbox: Sandbox | None = None,
        frozen: bool = False,
        direct: bool = False,
        caches: ToolCaches | None = None,
    ) -> PrivateCopy:
        """A copy at the snapshot `id`, which the caller closes.

        Args:
            id: The snapshot.
            sandbox: What confines its commands.
            frozen: Copy left-out folders up to a far larger size, so that later changes to them do not show.
            direct: Make an ordinary folder, in which this process can work. A snapshot was just taken.
            caches: Those that its tools start from, or leave.
        """
        disk = self.first.files.disk
        remote = disk.remote if isinstance(disk, RemoteDisk) else None
        if sandbox and not remote:
            sandboxes.require(disk.path)
        with self._changed:
            self._making += 1
        copy = None
        try:
            with failing_as(f"copy {disk.path}"):
                if self.files.closed:
                    raise WorkspaceError("the workspace is closed")
                copy = self._begin(sandbox, remote, moved=direct or bool(remote) or not _has_namespaces())
                if remote:
                    self._fill_remote(copy, id)
                else:
                    self._fill(copy, id, frozen, direct, caches or ToolCaches({}))
                return copy
        except BaseException as error:
            if copy:
                copy.close()
            if type(error) is WorkspaceError:
                raise CannotCheck(f"no private copy could be made ({error})") from error
            raise
        finally:
            with self._changed:
                self._making -= 1
                self._changed.notify_all()

    def prepare(self, count: int) -> None:
        """In the background, write the files for so many copies."""
        now = self.files.view

        def lay_out() -> list[_Layout]:
            spares = []
            for _ in range(count):
                with self.shared_folder() as folder:
                    spares.append(_lay_out(self.files, now, folder))
            return spares

        if not (self.files.disk.machine or self._spares):
            self._spares = in_background(lay_out, Exception)

    def cancel(self) -> None:
        for copy in filter(None, [*self._copies, self._parent]):
            copy.cancel()

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._making)
        for copy in self._copies:
            copy.close()
        if self._spares:
            self._spares.exception()  # waits for them
        for folder in self._folders:
            remove_copy(folder)

    @cached_property
    def _place(self) -> Place:
        if self._parent:
            return self._parent.place
        disk = self.files.disk
        top = os.fsdecode(disk.shell(git.FIND_TOP)).removesuffix("\n")
        user = "" if disk.machine else str(user_home())
        try:
            # A home folder is a repository where its owner keeps their settings in Git.
            refuse_home(top, user)
            inner = PurePosixPath(disk.path).relative_to(top)
        except (WorkspaceError, ValueError):
            top = disk.path
            inner = PurePosixPath()
        return Place(top, "/".join(inner.parts), top, top, top)

    def _begin(self, sandbox: Sandbox | None, remote: Remote | None, moved: bool) -> PrivateCopy:
        """A copy with no files yet."""
        source = self._place
        if remote:
            script = 'made=$(mktemp -d) && cd "$made" && mkdir scratch objects python && pwd -P'
            folder = os.fsdecode(self.files.disk.shell(script)).strip()
            if not folder:
                raise WorkspaceError("the command runner has no temporary folder to write in")
        else:
            folder = str(self._new_folder())
        origin = PurePosixPath(source.origin)
        stored = str(PurePosixPath(folder, "files", origin.parent.name, origin.name))
        top = stored if moved else source.top
        earlier = [path for path in dict.fromkeys([source.top, *source.earlier]) if path != top]
        place = replace(
            source, top=top, stored=stored, reach=stored, folder=folder, earlier=earlier, open_files=[]
        )
        copy = PrivateCopy(place, sandbox, remote)
        with self._changed:
            self._copies = [*(other for other in self._copies if not other.closed), copy]
        return copy

    def _fill(self, copy: PrivateCopy, id: str, frozen: bool, direct: bool, caches: ToolCaches) -> None:
        files = self.files
        first = self.first
        source = self._place
        place = copy.place
        root = Path(place.stored, place.inner)
        now = files.view if direct else _look(files)
        tree = files.store.tree(id)
        for name in ("scratch", "home", "objects", "python"):
            Path(place.folder, name).mkdir()
        if _has_namespaces():
            Path(f"{place.folder}.tmp").mkdir()
        else:  # a short path, because that of a Unix socket is limited to about 100 bytes
            Path(f"{place.folder}.tmp").symlink_to(tempfile.mkdtemp(prefix="guardrail-"))
        root.parent.mkdir(parents=True)

        left_out = _left_out(tree, now) - files.ignore.own
        extra = self._beside_the_snapshot(left_out)
        has_overlays = not direct and _has_namespaces() and _holds_overlays(place.folder)
        large = set()
        if has_overlays and copy.sandbox:
            environments = {path for path in extra if _is_environment(Path(source.reach, path))}
            large = _large(source.reach, environments, COPIED_OF_ENVIRONMENTS)
        large |= _large(source.reach, extra - large, COPIED)
        earlier = {} if caches.are_written else caches.folders.copy()
        earlier = {tool: folder for tool, folder in earlier.items() if folder.is_dir()}
        if first.project_tools is None:
            first.project_tools = toolchains_for_project(place.root, left_out)
        copy.project_tools = first.project_tools

        # The snapshot's own files are an overlay only in a sandbox. An agent would need `git mv` of a folder.
        shown = None
        if has_overlays:
            lowers = {path: f"{source.stored}/{path}" for path in large}
            if frozen:
                lowers |= self._freeze(copy, large, now)
            base = None
            if copy.sandbox and len(tree) > COPIED[0]:
                base = self._base_layer(now)
            if self._mount(copy, base, lowers, earlier):
                shown = base
                extra -= large
        if copy.sandboxed and "GOCACHE" not in copy.caches:
            go_cache = Path(place.folder, "GOCACHE")
            copy.caches["GOCACHE"] = str(go_cache)
            go_cache.mkdir(exist_ok=True)
            if "go" in earlier:  # or each check would build Go's library again
                copy_paths(str(earlier["go"]), os.listdir(earlier["go"]), go_cache)
        if direct and (shown := self._spare()):
            shown.folder.rename(root)

        whole = large & extra
        reused = {}
        if not direct:
            with self._changed:
                reused = {path: self._kept[path].pop() for path in whole if self._kept[path]}
        _require_room([f"{source.reach}/{path}" for path in whole - reused.keys()], place.folder)
        top = Path(place.reach)
        _rewrite(copy, shown or _lay_out(files, now, top / place.inner), tree, now, files.store.content)
        missing = extra - reused.keys()
        for path, (folder, copied) in reused.items():
            (top / path).parent.mkdir(parents=True, exist_ok=True)
            folder.rename(top / path)
            missing.update(_outdated(source.reach, path, top, copied))
        copy_paths(source.reach, missing, top)

        run = LocalDisk(place.folder, is_copy=True).shell
        self._give_own_git(copy, left_out, run)
        if place.moved:
            _link_neighbours(copy)
        self._repoint(copy, sorted(extra), now, run)
        if any(os.path.exists(above / ".git") for above in Path(place.folder).parents):
            Path(place.folder, ".git").write_text("gitdir: /guardrail/this-copy-has-no-repository\n")

        marker = Path(place.folder, "ready")
        marker.touch()
        ready = marker.stat().st_ctime_ns
        present = {path for path in left_out if os.path.lexists(top / place.inner / path)}
        copy.open_files = partial(_open_files, files, copy, id, present, ready)
        if whole and not direct:
            copy.before_removal.append(partial(self._keep, place.reach, whole, _Period(now.scan.time, ready)))
        if copy.sandboxed and caches.are_written:
            copy.before_removal.append(partial(self._keep_caches, place.folder, caches.folders))

    def _beside_the_snapshot(self, left_out: set[str]) -> set[str]:
        """What else a copy has, as paths from the top."""
        source = self._place
        prefix = f"{source.inner}/" if source.inner else ""
        own = [f"{source.reach}/{prefix}{path}" for path in self.files.ignore.own] + [str(home())]
        wanted = [f"{source.reach}/{prefix}{path}" for path in left_out]
        if source.inner:
            wanted += sandboxes.around(source.reach, [f"{source.reach}/{source.inner}"], links=True)
        paths = {part for path in wanted for part in sandboxes.around(path, own, links=True)}
        # A copy's own repositories are small, since they borrow their objects, and are copied as they are.
        skipped = _NOT_COPIED[:-1] if self._parent else _NOT_COPIED
        return {path[len(source.reach) + 1 :] for path in paths if os.path.basename(path) not in skipped}

    def _base_layer(self, now: FolderState) -> _Layout:
        first = self.first
        with first.layers:
            if not first.base:
                with first.shared_folder() as folder:
                    first.base = _lay_out(self.files, now, folder)
            return first.base

    def _freeze(self, copy: PrivateCopy, large: set[str], now: FolderState) -> dict[str, str]:
        """Copy the `large` paths and the environments outside, as far as they fit. Returns where each is."""
        within = {f"{self._place.reach}/{path}": path for path in large}
        mounts = copy.sandbox.mounts if copy.sandbox else ()
        outside = {os.path.realpath(path) for path in mounts if is_environment(Path(path))}
        paths = within.keys() | outside
        if not paths:
            return {}
        with self.first.layers:
            last = self._frozen
            if not last or last.asked != paths or _changed_since(last.copied, last.time):
                entries, size = COPIED_IF_FROZEN
                size = min(size, shutil.disk_usage(self._folder).free // 2)
                copied = paths - _large("", paths, (entries, size))
                with self.shared_folder() as folder:
                    copy_paths("", [part[1:] for path in copied for part in _parts(path)], folder)
                last = self._frozen = _Frozen(folder, paths, copied, now.scan.time)
        live = [path for path in within.keys() - last.copied if os.path.basename(path) not in CACHES]
        copy.is_outdated = partial(_changed_since, live, now.scan.time)
        copy.frozen = {path: f"{last.folder}{path}" for path in outside & last.copied}
        return {within[path]: f"{last.folder}{path}" for path in within.keys() & last.copied}

    def _keep(self, top: str, paths: set[str], copied: _Period) -> None:
        """Without overlays, a copy's large folders serve a later one, which is quicker than copying."""
        for path in paths:
            folder = Path(top, path)
            if folder.is_dir() and folder.resolve() == folder:
                with suppress(OSError), self._changed, self.shared_folder() as kept:
                    self._kept[path].append((folder.rename(kept), copied))

    def _keep_caches(self, folder: str, kept: dict[str, Path]) -> None:
        """Jest's cache is in /tmp, and is valid only for a project at the same path."""
        with suppress(OSError):
            go_cache = Path(folder, "GOCACHE")
            if not go_cache.is_symlink() and os.listdir(go_cache):
                with self.shared_folder() as target:
                    kept["go"] = go_cache.rename(target)
            if _has_namespaces() and (found := list(Path(f"{folder}.tmp").glob("jest_*"))):
                with self.shared_folder() as target:
                    for each in found:
                        each.rename(target / each.name)
                    kept["jest"] = target

    def _spare(self) -> _Layout | None:
        with suppress(IndexError, OSError, WorkspaceError):
            if self._spares:
                return self._spares.result().pop()
        return None

    def _new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="copy-", dir=self._folder))
        folder.chmod(0o755)  # it may become a project's root
        return folder

    @contextmanager
    def shared_folder(self) -> Iterator[Path]:
        """A new folder that lasts until `close`, unless filling it fails."""
        folder = self._new_folder()
        self._folders.append(folder)
        try:
            yield folder
        except BaseException:
            remove_tree(folder)
            raise

    def _mount(
        self, copy: PrivateCopy, base: _Layout | None, large: dict[str, str], earlier: dict[str, Path]
    ) -> bool:
        """Mount overlays of `base`, of what each `large` path is to show, and of tools' `earlier` caches.

        Returns whether that worked.
        """
        source = self._place
        place = copy.place
        setup = Plan([], {}, place.folder)
        setup.method = "namespaces"
        setup.namespaces = source.open_files[:2]

        def add(lowers: list[str], target: str = "", upper: str = "") -> str:
            layer = Path(place.folder, "layers", str(len(setup.overlays)))
            for name in ("upper", "work"):
                (layer / name).mkdir(parents=True)
            target = target or str(layer / "view")
            setup.overlays.append((lowers, upper or str(layer / "upper"), str(layer / "work"), target))
            return target

        if base:
            root = Path(place.stored, place.inner)
            root.mkdir()
            add([str(base.folder)], str(root), upper=str(root))
        for path, lower in large.items():
            if os.path.isdir(f"{source.reach}/{path}"):
                add([lower], f"{place.stored}/{path}")
            else:  # only a folder can be an overlay
                view = add([os.path.dirname(lower)])
                setup.mounts[f"{place.stored}/{path}"] = f"{view}/{os.path.basename(path)}", True
        caches = {}
        if copy.sandbox:
            layers = {variable: [folder] for variable, folder in written_caches().items()}
            if "go" in earlier:
                layers.setdefault("GOCACHE", []).insert(0, str(earlier["go"]))
            for variable, lowers in layers.items():
                Path(place.folder, variable).mkdir()
                caches[variable] = add(lowers, upper=f"{place.folder}/{variable}")
            if "jest" in earlier:
                add([str(earlier["jest"])], f"{place.folder}.tmp", upper=f"{place.folder}.tmp")
        if not setup.overlays:
            return True

        lifeline, output = start_plan(setup)
        with output, closing(lifeline):
            _, place.open_files, _, _ = socket.recv_fds(lifeline.socket, 10_000, 3)
        if place.open_files:
            for file in place.open_files:
                os.set_inheritable(file, False)
            mounted = f"{os.path.realpath('/proc/self')}/fd/{place.open_files[2]}"
            place.reach = mounted + place.stored.removeprefix(place.folder)
            copy.caches = caches
        return bool(place.open_files)

    def _give_own_git(self, copy: PrivateCopy, left_out: Iterable[str], run: Callable[[str], bytes]) -> None:
        if self._parent:
            return
        place = copy.place
        nested = [os.path.dirname(path) for path in left_out if path.endswith("/.git")]
        trees = [".", *(os.path.join(place.inner, path) for path in sorted(nested))]
        place.borrowed = f"{place.folder}/objects"
        known = self._objects
        script = git.own_git(place.origin, place.reach, trees, place.borrowed, known, not copy.sandbox)
        output = os.fsdecode(run(script))
        *place.objects, last = output.splitlines() or [""]
        if last != "done":
            raise WorkspaceError("its Git repository could not be written")
        self._objects = known or output

    def _repoint(
        self, copy: PrivateCopy, paths: list[str], now: FolderState, run: Callable[[str], bytes]
    ) -> None:
        place = copy.place
        old = self._place.top
        if place.top != old:
            scripts = list(repoint.scripts(old, place.top, paths))
            if {"__pycache__", "target"}.intersection(map(os.path.basename, [*paths, *now.scan.ignored])):
                scripts.append(repoint.DROP_BUILT_PATHS)
            if any(run(f"cd {quote(place.reach)} || echo failed\n{script}") for script in scripts):
                raise WorkspaceError("what leads to the original could not be repointed")
        if place.moved:
            hook = repoint.python_hook(place.earlier, place.top)
            file = quote(f"{place.folder}/python/sitecustomize.py")
            if not run(f"printf %s {quote(hook)} > {file} && echo"):
                raise WorkspaceError("Python could not be pointed at the copy")

    def _fill_remote(self, copy: PrivateCopy, id: str) -> None:
        files = self.files
        source = self._place
        place = copy.place
        run = files.disk.shell
        before = _look(files)
        script = repoint.copy_folder(source.top, place.top, with_git=bool(self._parent))
        if not (run(script) or run(script)):  # the first time, the agent may have deleted what was being read
            raise WorkspaceError(f"`cp` failed in {place.folder}, which must last between commands")
        after = _look(files)
        tree = files.store.tree(id)
        left_out = _left_out(tree, after)
        self._give_own_git(copy, left_out, run)
        paths = [
            os.path.join(place.inner, path) for path in left_out if os.path.basename(path) not in _NOT_COPIED
        ]
        self._repoint(copy, sorted(paths), after, run)

        opened = WorkingCopy(files, copy.disk, id, left_out)
        copy.open_files = lambda: opened
        opened.view = _as_copied(copy.disk, opened.ignore, files.view, before, after)
        opened.made_at = opened.view.scan.time
        view = opened.capture()
        view = view._replace(tree=view.tree | _misdirected_links(place, view.tree, tree, files.store.content))
        if operations := plan(view, difference(view.tree, tree)).operations:
            copy.disk.write(operations, files.store.content)
            opened.capture()


def _has_namespaces() -> bool:
    return sandboxes.method() == "namespaces"


def _holds_overlays(folder: str) -> bool:
    """An overlay marks replaced folders with extended attributes. Without those it would fail later."""
    try:
        os.setxattr(folder, "user.guardrail", b"")
    except OSError:
        return False
    return True


def _left_out(tree: Tree, now: FolderState) -> set[str]:
    """What a snapshot lacks, of all that is in the folders that it has."""
    paths = {path for path, entry in tree.items() if entry.kind == "skipped"}
    paths |= now.scan.ignored.keys() - tree.keys()
    return {path for path in paths if "/" not in path or is_folder(tree.get(os.path.dirname(path)))}


def _is_environment(folder: Path) -> bool:
    return folder.name == "node_modules" or is_environment(folder)


def _large(top: str, paths: set[str], limits: tuple[int, int]) -> set[str]:
    """The paths that are too large to copy. Environments come first, since they matter most to a check."""
    entries, size = limits
    large = set()
    for path in sorted(paths, key=lambda path: ("env" not in path and "node_modules" not in path, path)):
        found = list(islice(walk(f"{top}/{path}"), max(entries, 1) + 1))
        its_size = sum(max(each.st_size, 512 * each.st_blocks) for each in found)
        if len(found) <= entries and its_size <= size:
            entries -= len(found)
            size -= its_size
        elif len(found) > 1:
            large.add(path)
        elif its_size > _SMALL_FILE and found[0].st_dev == os.stat(os.path.dirname(f"{top}/{path}")).st_dev:
            large.add(path)  # but not a file that is itself a mount, which no overlay would show
    return large


def _changed_since(paths: Iterable[str], time: int) -> bool:
    return any(each.st_ctime_ns > time for path in paths for each in walk(path))


def _require_room(paths: list[str], folder: str) -> None:
    """A copy that filled the disk would make the agent's own writes fail."""
    if not paths:
        return
    sizes = subprocess.run(["du", "-sk", *paths], capture_output=True).stdout.splitlines()
    needed = sum(1024 * int(line.split()[0]) for line in sizes if line[:1].isdigit())
    if needed > 0.9 * shutil.disk_usage(folder).free:
        raise WorkspaceError(f"it needs {needed / 1e6:,.0f} MB; free some space, or set GUARDRAIL_HOME")


def _look(files: WorkingTree) -> FolderState:
    """The files now. Unlike a snapshot, this changes nothing that the workspace remembers."""
    return read_state(files.disk, files.ignore, files.limit, files.view)[0]


def _as_copied(
    disk: Disk, ignore: IgnoreRules, known: FolderState, before: FolderState, after: FolderState
) -> FolderState:
    """A first view of a folder that was copied between two looks at its original.

    The files that stayed as they are in `known` have their stamps in it, so that only the rest will be read.
    """
    scan = disk.scan(ignore)
    same = {path for path, stamp in after.scan.stamps.items() if before.scan.stamps.get(path) == stamp}
    same -= difference(known.tree, after.tree).keys() | before.reread
    stamps = {
        path: stamp for path, stamp in scan.stamps.items() if path in same and not stat.S_ISDIR(stamp.mode)
    }
    return FolderState(known.id, known.tree, scan._replace(stamps=stamps))


def _open_files(
    files: WorkingTree, copy: PrivateCopy, id: str, left_out: set[str], ready: int
) -> WorkingCopy:
    """The files of a local copy. Those that have not changed since it was `ready` need not be read."""
    opened = WorkingCopy(files, copy.disk, id, left_out)
    tree = files.store.tree(id)
    scan = copy.disk.scan(opened.ignore)
    changed = {path for path, stamp in scan.stamps.items() if stamp.changed >= ready}
    changed |= scan.stamps.keys() ^ tree.keys()
    if moved_folders := {path for path in changed if is_folder(tree.get(path))}:
        changed |= {path for path in scan.stamps if not moved_folders.isdisjoint(parents(path))}
    opened.view = FolderState(id, tree, scan, frozenset(changed))
    opened.made_at = ready
    return opened


def _lay_out(files: WorkingTree, before: FolderState, folder: Path) -> _Layout:
    """Copy the files that snapshots hold, with their bytecode. `before` is a recent look at them."""
    tree = {path: entry for path, entry in before.tree.items() if entry.kind != "skipped"}
    bytecode = {path for path in before.scan.ignored if os.path.basename(path) == "__pycache__"}
    left_out = (before.scan.ignored.keys() - bytecode) | (before.tree.keys() - tree.keys())
    mixed = {parent for path in left_out for parent in parents(path)} | {""}
    for path in mixed:
        (folder / path).mkdir(parents=True, exist_ok=True)
    whole = [path for path in (*tree, *bytecode) if path not in mixed and os.path.dirname(path) in mixed]
    copy_paths(files.disk.path, whole, folder)
    for path in mixed & tree.keys():
        (folder / path).chmod(tree[path].mode | stat.S_IRWXU)
        tree[path] = tree[path]._replace(mode=tree[path].mode | stat.S_IRWXU)

    stamps = before.scan.stamps
    after = _look(files)
    if after.id == before.id and all(
        after.scan.stamps.get(path) == stamps[path] for path in tree.keys() - mixed
    ):
        return _Layout(folder, tree, stamps)
    # Someone wrote meanwhile, so only reading tells what was copied.
    disk = LocalDisk(folder, is_copy=True)
    copied, _ = read_state(
        disk, files.ignore, files.limit, _as_copied(disk, files.ignore, before, before, after)
    )
    return _Layout(folder, copied.tree, copied.scan.stamps)


def _rewrite(copy: PrivateCopy, layout: _Layout, tree: Tree, now: FolderState, contents: Contents) -> None:
    """Turn a copy that shows `layout` into one that shows `tree`.

    A file keeps its time only if the workspace has it `now` with that content and time. Otherwise the
    workspace's build folders may hold something newer that was built from another version of it.
    """
    shown = layout.tree | _misdirected_links(copy.place, layout.tree, tree, contents)
    for path, entry in layout.tree.items():
        if entry.kind in ("folder", "link"):
            continue
        stamp = now.scan.stamps.get(path) if entry.kind == "file" else None
        if not stamp or now.tree[path] != entry or stamp.modified != layout.stamps[path].modified:
            shown[path] = TreeEntry("file")  # of unknown content
    changes = difference(shown, {path: entry for path, entry in tree.items() if entry.kind != "skipped"})
    for path in changes:
        if is_folder(shown.get(path)) and not is_folder(changes[path]):  # with any bytecode in it
            remove_tree(Path(copy.disk.path, path))
    with inside(copy.disk.path, []) as root:
        stamps = stamps_in(root, changes.keys() & shown.keys())
    copy.disk.write(plan(FolderState(tree=shown, scan=Scan(stamps, {}, {}, 0)), changes).operations, contents)


def _misdirected_links(place: Place, shown: Tree, wanted: Tree, contents: Contents) -> Tree:
    """The links that are as `wanted`, but need another target in the copy. They are marked as outdated."""
    links = {}
    for path, entry in wanted.items():
        if entry.kind == "link" and shown.get(path) == entry:
            target = os.fsdecode(contents(entry.digest))
            if place.link_target(path, target) != target:
                links[path] = entry._replace(digest="")
    return links


def _parts(path: str) -> list[str]:
    """What is in a folder, so that several processes can copy it; or else the path itself."""
    if os.path.isdir(path) and not os.path.islink(path):
        with suppress(OSError):
            return [f"{path}/{name}" for name in os.listdir(path)] or [path]
    return [path]


def copy_paths(source: str, paths: Iterable[str], target: Path) -> None:
    """Copy paths, with all that is in them, from one folder to the same places in another."""
    groups = defaultdict(list)
    for path in paths:
        groups[os.path.dirname(path)].append(f"{source}/{path}")
    commands = []
    for folder, sources in groups.items():
        (target / folder).mkdir(parents=True, exist_ok=True)
        count = max(_AT_ONCE, len(sources) // 200)
        commands += [[*sources[n::count], f"{target / folder}/"] for n in range(min(count, len(sources)))]

    def run(command: list[str]) -> None:
        for options in _CP_OPTIONS:
            env = os.environ | {"LC_ALL": "C"}
            done = subprocess.run(["cp", options, *command], capture_output=True, env=env)
            if done.returncode == 0:
                return
        errors = [line for line in os.fsdecode(done.stderr).splitlines() if not _HARMLESS.search(line)]
        if errors:
            raise WorkspaceError(errors[0].rpartition(": ")[2])
        if done.returncode < 0:
            raise WorkspaceError("cp was interrupted")

    with ThreadPoolExecutor(_AT_ONCE) as pool:
        list(pool.map(run, commands))


def _outdated(source: str, path: str, target: Path, copied: _Period) -> Iterator[str]:
    """Bring an earlier copy of a folder up to date: remove what differs, and list what is to be copied again.

    A file that either side has written since it was `copied` differs, whatever its size and time say.
    """
    try:
        wanted = {entry.name: entry.stat(follow_symlinks=False) for entry in os.scandir(f"{source}/{path}")}
    except OSError:
        remove_tree(target / path)
        yield path
        return
    for entry in list(os.scandir(target / path)):
        has = entry.stat(follow_symlinks=False)
        want = wanted.get(entry.name)
        if want and want.st_mode == has.st_mode:
            if stat.S_ISDIR(has.st_mode):
                del wanted[entry.name]
                yield from _outdated(source, f"{path}/{entry.name}", target, copied)
                continue
            untouched = want.st_ctime_ns < copied.began and has.st_ctime_ns < copied.ended
            if untouched and (want.st_size, want.st_mtime_ns) == (has.st_size, has.st_mtime_ns):
                del wanted[entry.name]
                continue
        if stat.S_ISDIR(has.st_mode):
            remove_tree(Path(entry.path))
        else:
            os.unlink(entry.path)
    yield from (f"{path}/{name}" for name in wanted)


def _link_neighbours(copy: PrivateCopy) -> None:
    """Keep `../library` and `../node_modules` working, for two levels above the top."""
    place = copy.place
    for original, mirror in zip(Path(place.origin).parents[:2], Path(place.stored).parents, strict=False):
        with suppress(OSError), os.scandir(original) as entries:
            names = {entry.name for entry in islice(entries, MAX_NEIGHBOURS + 1)}
            if len(names) > MAX_NEIGHBOURS:  # link only what the project's environments lead to
                tools = [Path(os.path.realpath(path)) for path in copy.project_tools]
                names = {
                    each.name for path in tools for each in (path, *path.parents) if each.parent == original
                }
            for name in names - {".git", *os.listdir(mirror)}:
                # A settings file that is there, and cannot be read, would stop a test runner.
                if not copy.sandboxed or (original / name).is_dir():
                    (mirror / name).symlink_to(original / name)
