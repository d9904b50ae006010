"""What a workspace needs from the place where its files are, and the limits on that place."""

from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Literal, NamedTuple, Protocol

from guardrail.errors import WorkspaceError
from guardrail.workspace.ignore import IgnoreRules
from guardrail.workspace.tree import Contents, TreeEntry

MAX_PATHS = 200_000
MAX_BYTES = 2_000_000_000
MAX_FILE_SIZE = 25_000_000
MAX_SAVED_FILE_SIZE = 500_000_000  # for a file that is read only to be put in a save
SECOND = 10**9


class Stamp(NamedTuple):
    """What a scan learns about a path without reading it. Times are in nanoseconds."""

    mode: int
    size: int
    changed: int
    modified: int
    inode: int
    modified_text: str = ""  # as a remote `stat` prints it


UNREADABLE = Stamp(0, 0, 0, 0, 0)


class Scan(NamedTuple):
    stamps: dict[str, Stamp]
    ignored: dict[str, Stamp]  # the topmost paths that the rules leave out
    repositories: dict[str, str]  # by the path of `.git`: a text that changes whenever its state may have
    time: int  # when the scan began, by the disk's own clock


class Operation(NamedTuple):
    """One write. It is skipped unless the path is still as `seen`, where None means absent."""

    verb: Literal["remove", "put", "chmod"]
    path: str
    entry: TreeEntry
    seen: Stamp | None


class Disk(Protocol):
    path: str
    machine: str  # empty for this one; else it tells this folder from one at the same path elsewhere

    def scan(self, ignore: IgnoreRules) -> Scan: ...

    def read(self, files: dict[str, Stamp], limit: int) -> Iterator[tuple[str, bytes]]:
        """The bytes of files and the targets of links. One that cannot be read is left out."""

    def write(self, operations: list[Operation], contents: Contents) -> set[str]:
        """Carry out the operations in order, and return the paths that were skipped."""

    def touched_since(self, paths: Iterable[str], time: int) -> set[str]:
        """Those of the left-out paths in which something changed after a scan's `time`."""

    def in_use(self, files: dict[str, Stamp], by_others: bool) -> set[str]:
        """Those of the files that are open for writing, as far as /proc shows.

        With `by_others`, a file that only this process has open counts only if it is write-only, as a log is.
        """

    def shell(self, script: str, data: bytes = b"") -> bytes:
        """The output of one of the guard's own scripts, run in the folder with `data` as its input."""


def settled(changed: int, now: int) -> bool:
    """Whether any later edit must get a new change time. Within one tick of the clock, it need not."""
    return now - changed > (SECOND // 20 if changed % SECOND else 2 * SECOND)


def refuse_home(path: str, home: str) -> None:
    folder = PurePosixPath(path)
    if not folder.name:
        raise WorkspaceError(f"{path} is the root folder; give the project's own folder as the workspace")
    homes = path in ("/root", "/home", "/Users") or str(folder.parent) in ("/home", "/Users")
    if homes or PurePosixPath(home).is_relative_to(folder):
        raise WorkspaceError(
            f"{path} is or holds a home folder; give the project's own folder as the workspace"
        )


def too_large(path: str, limit: str) -> WorkspaceError:
    advice = "give a smaller folder, or list the large parts under `ignore` in the policy"
    return WorkspaceError(f"{path} holds more than {limit}; {advice}")


def too_many_paths(path: str) -> WorkspaceError:
    return too_large(path, f"the limit of {MAX_PATHS:,} files and folders")
