"""The difference between two trees, as a patch that `git apply` takes."""

import base64
import difflib
import hashlib
import io
import os
import re
import string
import zlib
from bisect import bisect_left
from collections.abc import Collection, Iterator
from operator import itemgetter
from typing import NamedTuple

from guardrail.workspace.snapshots import Contents, Tree, TreeEntry, difference, has_content

_MAX_LINES = 20_000  # a longer file is shown as binary, to keep journals small
_LINK = "120000"
_ROUNDS = 4  # of searching between the lines matched so far


def unified(
    old: Tree, new: Tree, contents: Contents, binary: bool = False, only: Collection[str] = ()
) -> str:
    """With `binary`, the patch also holds what is not text. With `only`, it has no other paths."""
    lines: list[str] = []
    for path in sorted(only or difference(old, new)):
        a = _side(old.get(path), contents)
        b = _side(new.get(path), contents)
        if a.mode and b.mode and (a.mode == _LINK) != (b.mode == _LINK):  # Git shows this as two changes
            lines += _file(path, a, _ABSENT, binary)
            a = _ABSENT
        if a != b:
            lines += _file(path, a, b, binary)
    return "".join(lines)


class _Side(NamedTuple):
    """A file before or after a change."""

    mode: str  # as Git writes it
    digest: str
    data: bytes

    def blob_id(self) -> str:
        if not self.mode:
            return self.digest
        return hashlib.sha1(b"blob %d\0%s" % (len(self.data), self.data), usedforsecurity=False).hexdigest()


_ABSENT = _Side("", "0" * 40, b"")


def _side(entry: TreeEntry | None, contents: Contents) -> _Side:
    if not (entry and has_content(entry)):
        return _ABSENT
    mode = "100755" if entry.mode & 0o100 else "100644"
    if entry.kind == "link":
        mode = _LINK
    return _Side(mode, entry.digest, contents(entry.digest))


def _file(path: str, a: _Side, b: _Side, binary: bool) -> Iterator[str]:
    left = _quoted(f"a/{path}")
    right = _quoted(f"b/{path}")
    yield f"diff --git {left} {right}\n"
    if not a.mode:
        left = "/dev/null"
        yield f"new file mode {b.mode}\n"
    elif not b.mode:
        right = "/dev/null"
        yield f"deleted file mode {a.mode}\n"
    elif a.mode != b.mode:
        yield f"old mode {a.mode}\nnew mode {b.mode}\n"
    if a.data == b.data:
        return

    old = _lines(a.data)
    new = _lines(b.data)
    if old is not None and new is not None:
        yield f"--- {left}\n+++ {right}\n"
        for line in hunks(old, new):
            yield line
            if not line.endswith("\n"):
                yield "\n\\ No newline at end of file\n"
    elif binary:
        yield f"index {a.blob_id()}..{b.blob_id()}\nGIT binary patch\n"
        yield from _literal(b.data)
        yield from _literal(a.data)
    else:
        yield f"index {a.digest[:7]}..{b.digest[:7]}\nBinary files {left} and {right} differ\n"


def _literal(data: bytes) -> Iterator[str]:
    """A whole file in Git's binary form: lines of base85, each after a letter that gives its length."""
    yield f"literal {len(data)}\n"
    packed = zlib.compress(data)
    for at in range(0, len(packed), 52):
        piece = packed[at : at + 52]
        length = (string.ascii_uppercase + string.ascii_lowercase)[len(piece) - 1]
        yield f"{length}{base64.b85encode(piece, pad=True).decode()}\n"
    yield "\n"


def hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in _PatienceMatcher(old, new).get_grouped_opcodes():
        _, i, _, j, _ = group[0]
        _, _, i_end, _, j_end = group[-1]
        # Lines count from 1, and an empty range is named by the line before it.
        yield f"@@ -{i + (i_end > i)},{i_end - i} +{j + (j_end > j)},{j_end - j} @@\n"
        for tag, i1, i2, j1, j2 in group:
            if tag == "equal":
                yield from (f" {line}" for line in old[i1:i2])
            else:
                yield from (f"-{line}" for line in old[i1:i2])
                yield from (f"+{line}" for line in new[j1:j2])


class _PatienceMatcher(difflib.SequenceMatcher[str]):
    """Matches lines in n log n time. difflib's own search takes minutes on a rewritten data file."""

    def __init__(self, old: list[str], new: list[str]):
        super().__init__(None, old, new, autojunk=False)
        self._old = old
        self._new = new

    def get_matching_blocks(self) -> list[difflib.Match]:
        blocks: list[list[int]] = []
        for i, j in _matches(self._old, self._new, _ROUNDS):
            if blocks and (i - blocks[-1][0], j - blocks[-1][1]) == (blocks[-1][2],) * 2:
                blocks[-1][2] += 1
            else:
                blocks.append([i, j, 1])
        return [difflib.Match(*block) for block in (*blocks, [len(self._old), len(self._new), 0])]


def _matches(old: list[str], new: list[str], rounds: int) -> list[tuple[int, int]]:
    """The positions of equal lines. It matches both ends, then anchors, then the lines between anchors."""
    start = 0
    end = 0
    shorter = min(len(old), len(new))
    while start < shorter and old[start] == new[start]:
        start += 1
    while start + end < shorter and old[-1 - end] == new[-1 - end]:
        end += 1
    pairs = [(i, i) for i in range(start)]
    stop = len(old) - end, len(new) - end
    if rounds and start + end < shorter:
        i = j = start
        anchors = [(start + a, start + b) for a, b in _anchors(old[start : stop[0]], new[start : stop[1]])]
        if anchors:
            anchors.append(stop)
        for next_i, next_j in anchors:
            pairs += [(i + a, j + b) for a, b in _matches(old[i:next_i], new[j:next_j], rounds - 1)]
            if (next_i, next_j) != stop:
                pairs.append((next_i, next_j))
            i = next_i + 1
            j = next_j + 1
    return pairs + [(stop[0] + offset, stop[1] + offset) for offset in range(end)]


def _anchors(old: list[str], new: list[str]) -> list[tuple[int, int]]:
    """The most lines that are in the same order on both sides, from the unique lines if there are any."""
    in_old: dict[str, list[int]] = {}
    in_new: dict[str, list[int]] = {}
    for lines, positions in (old, in_old), (new, in_new):
        for number, line in enumerate(lines):
            positions.setdefault(line, []).append(number)
    shared = [line for line in in_old if line in in_new]
    unique = [line for line in shared if len(in_old[line]) == len(in_new[line]) == 1]
    pairs = sorted(
        pair for line in unique or shared for pair in zip(in_old[line], in_new[line], strict=False)
    )

    # The longest increasing subsequence of the positions in `new`.
    ends: list[tuple[int, int]] = []
    previous: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in pairs:
        length = bisect_left(ends, pair[1], key=itemgetter(1))
        previous[pair] = ends[length - 1] if length else None
        ends[length : length + 1] = [pair]
    chain = []
    last = ends[-1] if ends else None
    while last:
        chain.append(last)
        last = previous[last]
    return chain[::-1]


def _lines(data: bytes) -> list[str] | None:
    """None for what is not text."""
    if b"\0" in data or data.count(b"\n") > _MAX_LINES:
        return None
    try:
        return list(io.StringIO(data.decode(), "\n"))
    except UnicodeDecodeError:
        return None


def _quoted(name: str) -> str:
    if name.isprintable() and not set(name) & set('"\\'):
        return name
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % ord(found[0]), os.fsencode(name))
    return f'"{escaped.decode()}"'
