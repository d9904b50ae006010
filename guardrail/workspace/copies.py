"""Makes the private copies of a workspace.

A copy has a snapshot's files, and what snapshots leave out as the workspace has it now. With Linux's
namespaces, commands see it at the workspace's own path, and its large parts are overlays. Otherwise all of
it is copied, and what leads to the original is repointed. Unchanged files keep their times, so builds
stay incremental. An overlay's folders cannot be renamed in one step, and its root cannot be removed.
"""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import NamedTuple

from guardrail.errors import WorkspaceError
from guardrail.util.threads import in_background
from guardrail.workspace import layout, repoint, toolchains
from guardrail.workspace import sandbox as sandboxes
from guardrail.workspace.claim import remove_tree
from guardrail.workspace.commands import CannotCheck, Process
from guardrail.workspace.copy_files import Place, WorkingCopy
from guardrail.workspace.disk import Disk, refuse_home
from guardrail.workspace.files import FolderState, WorkingTree, plan
from guardrail.workspace.home import failing_as, home
from guardrail.workspace.ignore import CACHES, STAGING
from guardrail.workspace.layout import Layout, Period
from guardrail.workspace.local import walk
from guardrail.workspace.private import PrivateCopy, remove_copy
from guardrail.workspace.remote import Remote, RemoteDisk
from guardrail.workspace.sandbox import Sandbox
from guardrail.workspace.supervisor import Plan
from guardrail.workspace.tree import Tree, difference, is_folder, parents

# So many entries and bytes are copied even where overlays exist. A folder that is an overlay cannot be
# renamed, nor removed, and builds do both with their output.
COPIED = 1000, 50_000_000
COPIED_IF_FROZEN = 100_000, 1_000_000_000
_SMALL_FILE = 1_000_000
_NOT_COPIED = (STAGING, ".pytest_cache", "__pycache__", ".git")  # pytest's cache can deselect tests


class _Frozen(NamedTuple):
    """Large left-out paths and environments as they were at one time, for the overlays of several copies."""

    folder: Path
    asked: set[str]
    copied: set[str]  # those of them that were not too large
    time: int


@dataclass
class _Common:
    """What all copies of a workspace share, also the copies of copies."""

    disk: Disk  # the person's folder
    base: Layout | None = None  # the lower layer of their overlays
    project_tools: set[Path] | None = None  # found only once, so that the agent cannot add to them
    objects: str = ""  # likewise the folders of Git objects
    lock: threading.Lock = field(default_factory=threading.Lock)


class Copier:
    """Makes copies of one folder: the workspace, or a copy of it. Several threads may use it at once."""

    def __init__(self, files: WorkingTree, folder: Path, parent: "tuple[Copier, PrivateCopy] | None" = None):
        """Local copies are made in `folder`. For the `files` of a copy, `parent` has its maker and it."""
        self._files = files
        self._folder = folder
        self.common: _Common = parent[0].common if parent else _Common(files.disk)
        self._parent = parent[1] if parent else None
        self._copies: list[PrivateCopy] = []
        self._making = 0
        self._kept: dict[str, list[tuple[Path, Period]]] = defaultdict(list)  # with when each was copied
        self._changed = threading.Condition()  # guards those three
        self._frozen: list[_Frozen] = []
        self._spares: Future[list[Layout]] | None = None

    def copy(
        self, id: str, sandbox: Sandbox | None = None, frozen: bool = False, direct: bool = False
    ) -> PrivateCopy:
        """A copy at the snapshot `id`, which the caller closes.

        Args:
            id: The snapshot.
            sandbox: What confines its commands.
            frozen: Copy left-out folders up to a far larger size, so that later changes to them do not show.
            direct: Make an ordinary folder, in which this process can work. A snapshot was just taken.
        """
        disk = self.common.disk
        remote = disk.remote if isinstance(disk, RemoteDisk) else None
        if sandbox and not remote:
            sandboxes.require(disk.path)
        with self._changed:
            self._making += 1
        copy = None
        try:
            with failing_as(f"copy {disk.path}"):
                if self._files.closed:
                    raise WorkspaceError("the workspace is closed")
                copy = self._begin(sandbox, remote, moved=direct or bool(remote) or not _has_namespaces())
                if remote:
                    self._fill_remote(copy, id)
                else:
                    now = self._files.view if direct else layout.look(self._files)
                    self._fill(copy, id, now, frozen, direct)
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
        """In the background, write the files for so many `direct` copies."""
        if not (self._files.disk.machine or self._spares):
            self._spares = in_background(partial(self._lay_out_spares, self._files.view, count), Exception)

    def cancel(self) -> None:
        for copy in self._copies:
            copy.cancel()

    def close(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._making)
        for copy in self._copies:
            copy.close()
        folders = [spare.folder for spare in iter(self._spare, None)]
        folders += [folder for kept in self._kept.values() for folder, _ in kept]
        folders += [frozen.folder for frozen in self._frozen]
        if self.common.base and not self._parent:
            folders.append(self.common.base.folder)
        for folder in folders:
            remove_copy(folder)

    @cached_property
    def _place(self) -> Place:
        if self._parent:
            return self._parent.place
        disk = self._files.disk
        top = os.fsdecode(disk.shell(repoint.FIND_TOP)).removesuffix("\n")
        try:
            # A home folder is a repository where its owner keeps their settings in Git.
            refuse_home(top, "" if disk.machine else str(toolchains.home()))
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
            folder = os.fsdecode(self._files.disk.shell(script)).strip()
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

    def _fill(self, copy: PrivateCopy, id: str, now: FolderState, frozen: bool, direct: bool) -> None:
        files = self._files
        source = self._place
        place = copy.place
        tree = files.store.tree(id)
        for name in ("scratch", "home", "objects", "python"):
            Path(place.folder, name).mkdir()
        if _has_namespaces():
            Path(f"{place.folder}.tmp").mkdir()
        else:  # a short path, because that of a Unix socket is limited to about 100 bytes
            Path(f"{place.folder}.tmp").symlink_to(tempfile.mkdtemp(prefix="guardrail-"))
        Path(place.stored, place.inner).parent.mkdir(parents=True)

        left_out = _left_out(tree, now) - files.ignore.own
        extra = self._beside_the_snapshot(left_out)
        if self.common.project_tools is None:
            self.common.project_tools = toolchains.for_project(Path(self.common.disk.path), left_out)
        copy.project_tools = self.common.project_tools

        shown = None
        large = _large(source.reach, extra, COPIED)
        if not direct and _has_namespaces() and _holds_overlays(place.folder):
            lowers = {path: f"{source.stored}/{path}" for path in large}
            if frozen:
                mounts = copy.sandbox.mounts if copy.sandbox else ()
                outside = {os.path.realpath(path) for path in mounts if toolchains.is_environment(Path(path))}
                kept = self._freeze({f"{source.reach}/{path}" for path in large} | outside, now)
                lowers = {path: kept.get(f"{source.reach}/{path}", lowers[path]) for path in large}
                live = {f"{source.reach}/{path}" for path in large if os.path.basename(path) not in CACHES}
                copy.is_outdated = partial(_changed_since, live - kept.keys(), now.scan.time)
                copy.frozen = {path: kept[path] for path in outside & kept.keys()}
            base = self._base(now) if len(tree) > COPIED[0] else None
            if self._mount(copy, base, lowers):
                shown = base
                extra -= large
        if copy.sandboxed and "GOCACHE" not in copy.caches:  # or each check would build Go's library again
            (self._folder / "copy-go-cache").mkdir(exist_ok=True)
            copy.caches["GOCACHE"] = str(self._folder / "copy-go-cache")
        whole = large & extra
        reused = {} if direct else self._reuse(whole)
        if whole - reused.keys():
            _require_room([f"{source.reach}/{path}" for path in whole - reused.keys()], place.folder)

        root = Path(place.reach, place.inner)
        if direct and (shown := self._spare()):
            shown.folder.rename(root)
        layout.rewrite(root, shown or layout.lay_out(files, now, root), tree, now, files.store.content)
        missing = extra - reused.keys()
        for path, (folder, copied) in reused.items():
            Path(place.reach, path).parent.mkdir(parents=True, exist_ok=True)
            folder.rename(Path(place.reach, path))
            missing.update(layout.outdated(source.reach, path, Path(place.reach), copied))
        layout.copy_paths(source.reach, missing, Path(place.reach))
        run = partial(_run_script, place.folder)
        self._give_own_git(copy, left_out, run)
        if place.moved:
            _link_neighbours(copy)
        self._repoint(copy, sorted(extra), now, run)
        if any(os.path.exists(above / ".git") for above in Path(place.folder).parents):
            Path(place.folder, ".git").write_text("gitdir: /guardrail/this-copy-has-no-repository\n")

        marker = Path(place.folder, "ready")
        marker.touch()
        ready = marker.stat().st_ctime_ns
        present = {path for path in left_out if os.path.lexists(root / path)}

        def open_files(disk: Disk) -> WorkingCopy:
            """Files that have not changed since we wrote them need not be read."""
            opened = WorkingCopy(files, disk, place, id, present)
            scan = disk.scan(opened.ignore)
            changed = {path for path, stamp in scan.stamps.items() if stamp.changed >= ready}
            changed |= (scan.stamps.keys() - tree.keys()) | (tree.keys() - scan.stamps.keys())
            if moved_folders := {path for path in changed if is_folder(tree.get(path))}:
                changed |= {path for path in scan.stamps if not moved_folders.isdisjoint(parents(path))}
            opened.begin(FolderState(id, tree, scan, frozenset(changed)), ready)
            return opened

        copy.open_files = open_files
        if whole and not direct:
            copy.before_removal = partial(self._keep, place.reach, whole, Period(now.scan.time, ready))
        _repoint_links(copy, tree, files)

    def _beside_the_snapshot(self, left_out: set[str]) -> set[str]:
        """What else a copy has, as paths from the top."""
        source = self._place
        prefix = f"{source.inner}/" if source.inner else ""
        own = [f"{source.reach}/{prefix}{path}" for path in self._files.ignore.own] + [str(home())]
        wanted = [f"{source.reach}/{prefix}{path}" for path in left_out]
        if source.inner:
            wanted += sandboxes.around(source.reach, [f"{source.reach}/{source.inner}"], links=True)
        paths = {part for path in wanted for part in sandboxes.around(path, own, links=True)}
        # A copy's own repositories are small, since they borrow their objects, and are copied as they are.
        skipped = _NOT_COPIED[:-1] if self._parent else _NOT_COPIED
        return {path[len(source.reach) + 1 :] for path in paths if os.path.basename(path) not in skipped}

    def _lay_out(self, now: FolderState) -> Layout:
        folder = self._new_folder()
        try:
            return layout.lay_out(self._files, now, folder)
        except BaseException:
            remove_tree(folder)
            raise

    def _base(self, now: FolderState) -> Layout:
        with self.common.lock:
            if not self.common.base:
                self.common.base = self._lay_out(now)
            return self.common.base

    def _freeze(self, paths: set[str], now: FolderState) -> dict[str, str]:
        """For each of these absolute paths, unless it is too large, a copy of it as it is now."""
        if not paths:
            return {}
        with self.common.lock:
            last = self._frozen[-1] if self._frozen else None
            if not last or last.asked != paths or _changed_since(last.copied, last.time):
                folder = self._new_folder()
                self._frozen.append(_Frozen(folder, set(), set(), 0))  # so that it is removed in any case
                copied = paths - _large("", paths, COPIED_IF_FROZEN)
                _require_room(list(copied), str(folder))
                layout.copy_paths("", [path.removeprefix("/") for path in copied], folder)
                last = self._frozen[-1] = _Frozen(folder, paths, copied, now.scan.time)
        return {path: f"{last.folder}{path}" for path in last.copied}

    def _keep(self, top: str, paths: set[str], copied: Period) -> None:
        """Without overlays, a copy's large folders serve a later one, which is quicker than copying."""
        for path in paths:
            folder = Path(top, path)
            if folder.is_dir() and folder.resolve() == folder:
                with suppress(OSError), self._changed:
                    kept = self._new_folder()
                    self._kept[path].append((folder.rename(kept), copied))

    def _reuse(self, paths: set[str]) -> dict[str, tuple[Path, Period]]:
        with self._changed:
            return {path: self._kept[path].pop() for path in paths if self._kept[path]}

    def _lay_out_spares(self, now: FolderState, count: int) -> list[Layout]:
        first = self._lay_out(now)
        spares = [first]
        for _ in range(count - 1):  # from the first, in which nobody writes
            spares.append(first._replace(folder=self._new_folder()))
            layout.copy_paths(str(first.folder), os.listdir(first.folder), spares[-1].folder)
        return spares

    def _spare(self) -> Layout | None:
        with suppress(IndexError, OSError, WorkspaceError):
            return self._spares.result().pop() if self._spares else None
        return None

    def _new_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="copy-", dir=self._folder))
        folder.chmod(0o755)  # it may become a project's root
        return folder

    def _mount(self, copy: PrivateCopy, base: Layout | None, large: dict[str, str]) -> bool:
        """Mount overlays of `base`, and of what each `large` path is to show. Returns whether that worked."""
        source = self._place
        place = copy.place
        setup = Plan([], {}, place.folder)
        setup.method = "namespaces"
        setup.namespaces = source.open_files[:2]

        def add(lower: str, target: str = "", upper: str = "") -> str:
            layer = Path(place.folder, "layers", str(len(setup.overlays)))
            for name in ("upper", "work"):
                (layer / name).mkdir(parents=True)
            target = target or str(layer / "view")
            setup.overlays.append((lower, upper or str(layer / "upper"), str(layer / "work"), target))
            return target

        if base:
            root = Path(place.stored, place.inner)
            root.mkdir()
            add(str(base.folder), str(root), upper=str(root))
        for path, lower in large.items():
            if os.path.isdir(f"{source.reach}/{path}"):
                add(lower, f"{place.stored}/{path}")
            else:  # only a folder can be an overlay
                view = add(os.path.dirname(lower))
                setup.mounts[f"{place.stored}/{path}"] = f"{view}/{os.path.basename(path)}", True
        caches = toolchains.written_caches() if copy.sandbox else {}
        caches = {variable: add(folder) for variable, folder in caches.items()}
        if not setup.overlays:
            return True

        process = Process(setup, stdout=subprocess.DEVNULL)
        try:
            _, place.open_files, _, _ = socket.recv_fds(process.lifeline, 10_000, 3)
        finally:
            process.close()
        if place.open_files:
            for file in place.open_files:
                os.set_inheritable(file, False)
            mounted = f"{os.path.realpath('/proc/self')}/fd/{place.open_files[2]}"
            place.reach = mounted + place.stored.removeprefix(place.folder)
            copy.caches = caches
        return bool(place.open_files)

    def _give_own_git(self, copy: PrivateCopy, left_out: Iterable[str], run: repoint.Shell) -> None:
        if self._parent:
            return
        place = copy.place
        inside = [os.path.dirname(path) for path in left_out if path.endswith("/.git")]
        trees = [".", *(os.path.join(place.inner, path) for path in sorted(inside))]
        place.borrowed = f"{place.folder}/objects"
        known = self.common.objects
        script = repoint.own_git(place.origin, place.reach, trees, place.borrowed, known, not copy.sandbox)
        output = os.fsdecode(run(script))
        *place.objects, last = output.splitlines() or [""]
        if last != "done":
            raise WorkspaceError("its Git repository could not be written")
        self.common.objects = known or output

    def _repoint(self, copy: PrivateCopy, paths: list[str], now: FolderState, run: repoint.Shell) -> None:
        place = copy.place
        old = self._place.top
        if place.top != old:
            scripts = list(repoint.scripts(old, place.top, paths))
            if any(
                os.path.basename(path) in ("__pycache__", "target") for path in (*paths, *now.scan.ignored)
            ):
                scripts.append(repoint.DROP_BUILT_PATHS)
            if any(run(f"cd {quote(place.reach)} || echo failed\n{script}") for script in scripts):
                raise WorkspaceError("what leads to the original could not be repointed")
        if place.moved:
            hook = repoint.python_hook(place.earlier, place.top)
            file = quote(f"{place.folder}/python/sitecustomize.py")
            if not run(f"printf %s {quote(hook)} > {file} && echo"):
                raise WorkspaceError("Python could not be pointed at the copy")

    def _fill_remote(self, copy: PrivateCopy, id: str) -> None:
        files = self._files
        source = self._place
        place = copy.place
        run = files.disk.shell
        before = layout.look(files)
        script = repoint.copy_folder(source.top, place.top, with_git=bool(self._parent))
        if not (run(script) or run(script)):  # the first time, the agent may have deleted what was being read
            raise WorkspaceError(f"`cp` failed in {place.folder}, which must last between commands")
        after = layout.look(files)
        tree = files.store.tree(id)
        left_out = _left_out(tree, after)
        self._give_own_git(copy, left_out, run)
        paths = [
            os.path.join(place.inner, path) for path in left_out if os.path.basename(path) not in _NOT_COPIED
        ]
        self._repoint(copy, sorted(paths), after, run)

        copy.open_files = lambda disk: WorkingCopy(files, disk, place, id, left_out)
        opened = copy.files
        scan = opened.disk.scan(opened.ignore)
        # Only the files that may have changed meanwhile, or that no snapshot has, are fetched.
        known = files.view
        same = {path for path, stamp in after.scan.stamps.items() if before.scan.stamps.get(path) == stamp}
        same -= difference(known.tree, after.tree).keys() | before.reread
        stamps = {path: stamp for path, stamp in scan.stamps.items() if path in same}
        opened.begin(FolderState(known.id, known.tree, scan._replace(stamps=stamps)), scan.time)
        if opened.put(opened.changes_to(id), opened.store.content, lambda _: None).changed:
            opened.capture()
        _repoint_links(copy, tree, files)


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


def _large(top: str, paths: set[str], limits: tuple[int, int]) -> set[str]:
    """The paths that are too large to copy. Environments come first, since they matter most to a check."""
    entries, size = limits
    large = set()
    for path in sorted(paths, key=lambda path: ("env" not in path and "node_modules" not in path, path)):
        found = list(islice(walk(f"{top}/{path}"), max(entries, 1) + 1))
        its_size = sum(each.st_size for each in found)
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
    sizes = subprocess.run(["du", "-sk", os.devnull, *paths], capture_output=True).stdout.splitlines()
    needed = sum(1024 * int(line.split()[0]) for line in sizes if line[:1].isdigit())
    if needed > 0.9 * shutil.disk_usage(folder).free:
        raise WorkspaceError(f"it needs {needed / 1e6:,.0f} MB; free some space, or set GUARDRAIL_HOME")


def _run_script(folder: str, script: str) -> bytes:
    return subprocess.run(["/bin/sh", "-c", script], cwd=folder, input=b"", capture_output=True).stdout


def _link_neighbours(copy: PrivateCopy) -> None:
    """Keep `../library` and `../node_modules` working, for two levels above the top."""
    place = copy.place
    for original, mirror in zip(Path(place.origin).parents[:2], Path(place.stored).parents, strict=False):
        with suppress(OSError):
            for name in set(os.listdir(original)[: COPIED[0]]) - {".git", *os.listdir(mirror)}:
                neighbour = original / name
                # A settings file that is there, and cannot be read, would stop a test runner.
                if not copy.sandboxed or neighbour.is_dir():
                    (mirror / name).symlink_to(neighbour)


def _repoint_links(copy: PrivateCopy, tree: Tree, files: WorkingTree) -> None:
    """Write again those of the snapshot's own links that need another target."""
    content = files.store.content
    links = {path: entry for path, entry in tree.items() if entry.kind == "link" and copy.place.moved}
    targets = {path: os.fsdecode(content(entry.digest)) for path, entry in links.items()}
    links = {path: links[path] for path, to in targets.items() if copy.place.link_target(path, to) != to}
    if links:
        view = copy.files.view
        outdated = {path: entry._replace(digest="") for path, entry in links.items()}
        copy.files.disk.write(plan(view._replace(tree=view.tree | outdated), dict(links)).operations, content)
