"""A tree of files as plain data: a mapping from each path to what is there."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple


class TreeEntry(NamedTuple):
    """What is at a path. `skipped` has no copy: it is too large, unreadable, or no ordinary file."""

    kind: Literal["file", "link", "folder", "skipped"]
    mode: int = 0
    digest: str = ""


Tree = dict[str, TreeEntry]  # by relative path, with forward slashes
Changes = dict[str, TreeEntry | None]  # None: nothing is there
Contents = Callable[[str], bytes]  # from a digest to a file's bytes, or a link's target

FOLDER = TreeEntry("folder", 0o755)  # for a folder that is needed, and whose mode is not known
EMPTY = "0" * 40
_MODULUS = 16 ** len(EMPTY)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:40]


def has_content(entry: TreeEntry) -> bool:
    return entry.kind in ("file", "link")


def is_folder(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.kind == "folder"


def parents(path: str) -> Iterator[str]:
    """The folders above a path, nearest first."""
    while path := path.rpartition("/")[0]:
        yield path


def difference(old: Tree, new: Tree) -> Changes:
    changes: Changes = {path: entry for path, entry in new.items() if old.get(path) != entry}
    return changes | dict.fromkeys(old.keys() - new.keys())


def apply(tree: Tree, changes: Mapping[str, TreeEntry | None]) -> Tree:
    """Change `tree` in place."""
    for path, entry in changes.items():
        if entry:
            tree[path] = entry
        else:
            tree.pop(path, None)
    return tree


def entry_from_json(value: Any) -> TreeEntry | None:
    return TreeEntry(*value) if value else None


def changes_from_json(value: Mapping[str, Any]) -> Changes:
    return {path: entry_from_json(entry) for path, entry in value.items()}


def id_after(id: str, tree: Tree, changes: Changes) -> str:
    """A tree's id is the sum of its entries' hashes, so the next id costs only what changed."""
    gain = sum(_weight(path, entry) - _weight(path, tree.get(path)) for path, entry in changes.items())
    return f"{(int(id, 16) + gain) % _MODULUS:040x}"


def fingerprint(start: str, id: str) -> str:
    """A short hash of the change between two trees. For no change, it equals that of an empty patch."""
    change = (int(id, 16) - int(start, 16)) % _MODULUS
    return digest(str(change or "").encode())[:16]


def leaves(paths: Iterable[str]) -> list[str]:
    """The paths in order, without the folders above other listed paths."""
    named = set(paths)
    return sorted(named - {parent for path in named for parent in parents(path)})


def with_paths_from(tree: Tree, base: Tree, chosen: Callable[[str], bool]) -> Tree:
    """`tree` with the chosen paths as they are in `base`."""
    changes = {path: entry for path, entry in difference(tree, base).items() if chosen(path)}
    for path in [path for path, entry in changes.items() if entry]:
        changes |= {parent: base[parent] for parent in parents(path) if not is_folder(tree.get(parent))}
    result = apply(dict(tree), changes)
    mend_folders(result, tree)
    return result


def mend_folders(tree: Tree, original: Tree) -> set[str]:
    """Give each path the folders above it, or drop it if a file is in the way. Returns such files."""
    in_the_way = set()
    for path in [path for path in tree if "/" in path and not is_folder(tree.get(path.rpartition("/")[0]))]:
        for parent in parents(path):
            if parent not in tree:
                tree[parent] = original[parent] if is_folder(original.get(parent)) else FOLDER
            elif not is_folder(tree[parent]):
                in_the_way.add(parent)
    if in_the_way:
        for path in [path for path in tree if not in_the_way.isdisjoint(parents(path))]:
            del tree[path]
    return in_the_way


def _weight(path: str, entry: TreeEntry | None) -> int:
    if entry is None:
        return 0
    text = f"{path}\0{entry.kind}\0{entry.mode}\0{entry.digest}"
    return int(digest(text.encode(errors="surrogateescape")), 16)
