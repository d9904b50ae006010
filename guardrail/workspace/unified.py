"""The difference between two trees, as a patch that `git apply` takes."""

import difflib
import io
import os
from collections.abc import Iterator

from guardrail.workspace.tree import Contents, Tree, TreeEntry, difference, has_content

_MAX_LINES = 20_000  # comparing can take quadratic time, so a longer file is shown as binary


def unified(old: Tree, new: Tree, contents: Contents) -> str:
    lines: list[str] = []
    for path in sorted(difference(old, new)):
        a, b = (entry if entry and has_content(entry) else None for entry in (old.get(path), new.get(path)))
        for pair in [(a, None), (None, b)] if a and b and a.kind != b.kind else [(a, b)]:
            lines += _file(path, *pair, contents)
    return "".join(lines)


def _file(path: str, a: TreeEntry | None, b: TreeEntry | None, contents: Contents) -> Iterator[str]:
    digests = [entry.digest if entry else "0" * 40 for entry in (a, b)]
    if digests[0] == digests[1] and _mode(a) == _mode(b):
        return
    names = _quoted(f"a/{path}"), _quoted(f"b/{path}")
    yield f"diff --git {names[0]} {names[1]}\n"
    if not a or not b:
        yield f"{'deleted' if a else 'new'} file mode {_mode(a or b)}\n"
    elif _mode(a) != _mode(b):
        yield f"old mode {_mode(a)}\nnew mode {_mode(b)}\n"
    before, after = (contents(entry.digest) if entry else b"" for entry in (a, b))
    if before == after:
        return
    left, right = names[0] if a else "/dev/null", names[1] if b else "/dev/null"
    old, new = _lines(before), _lines(after)
    if old is None or new is None:
        yield f"index {digests[0][:7]}..{digests[1][:7]}\nBinary files {left} and {right} differ\n"
        return
    yield f"--- {left}\n+++ {right}\n"
    for line in _hunks(old, new):
        yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"


def _hunks(old: list[str], new: list[str]) -> Iterator[str]:
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes():
        yield f"@@ -{_span(group[0][1], group[-1][2])} +{_span(group[0][3], group[-1][4])} @@\n"
        for tag, i1, i2, j1, j2 in group:
            yield from ((" " if tag == "equal" else "-") + line for line in old[i1:i2])
            yield from ("+" + line for line in new[j1:j2] if tag != "equal")


def _span(first: int, end: int) -> str:
    return f"{first + (end > first)},{end - first}"


def _lines(data: bytes) -> list[str] | None:
    """None for what is not text."""
    if b"\0" in data or data.count(b"\n") > _MAX_LINES:
        return None
    try:
        return list(io.StringIO(data.decode(), "\n"))
    except UnicodeDecodeError:
        return None


def _mode(entry: TreeEntry | None) -> str:
    if not entry:
        return ""
    return "120000" if entry.kind == "link" else "100755" if entry.mode & 0o100 else "100644"


def _quoted(name: str) -> str:
    if name.isprintable() and not set(name) & set('"\\'):
        return name
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:03o}"
        for byte in os.fsencode(name)
    )
    return f'"{"".join(plain)}"'
