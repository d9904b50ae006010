"""What a patch changes, apart from how it was written down."""

import hashlib
import re
from collections.abc import Iterator

from guardrail.trajectory.acts.paths import is_source_path, is_test_path
from guardrail.util.text import count

_COMMENT = re.compile(r"//|#(?![a-z\[])")  # but not #include or #[derive]
_HUNK = re.compile(r"@@ -\d+(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
# Changes to a file that have no lines to show.
_NOTES = ("new file mode", "deleted file mode", "new mode", "rename from", "copy from")


def canonical(patch: str) -> str:
    """Each changed file's path, in order, above its removed and added lines.

    Headers, line numbers and context are dropped, so one line added in either of two places of a
    file is one change. Text that is no diff at all stands for itself.
    """
    files = _by_file(patch)
    return "\n".join(line for path in sorted(files) for line in (path, *files[path])) or patch.strip()


def changed_lines(patch: str) -> frozenset[tuple[str, str]]:
    """The pairs of a path and a line with its sign. Blank lines say nothing of whether patches agree."""
    return frozenset((path, line.rstrip()) for path, line in _changes(patch) if line[1:].strip())


def source_lines(patch: str) -> frozenset[tuple[str, str]]:
    """The changed lines of the program itself. Attempts that agree on a fix differ in all the rest."""
    return frozenset(
        (path, line[0] + code)
        for path, line in changed_lines(patch)
        if is_source_path(path) and not _COMMENT.match(code := line[1:].strip())
    )


def edits_to_old_tests(patch: str) -> dict[str, str]:
    """What `patch` does to each test file that was there before it, in words."""
    edits = {}
    for path, lines in _by_file(patch).items():
        if not is_test_path(path) or lines[0].startswith("! new file"):
            continue
        signs = [line[0] for line in lines]
        edits[path] = f"{count(signs.count('-'), 'line')} removed or changed, {signs.count('+')} added"
        if lines[0].startswith("! deleted"):
            edits[path] = "deleted"
    return edits


def fingerprint(patch: str) -> str:
    """Equal for patches that make the same change."""
    return hashlib.sha256(canonical(patch).encode(errors="backslashreplace")).hexdigest()[:16]


def _by_file(patch: str) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for path, line in _changes(patch):
        files.setdefault(path, []).append(line)
    return files


def _changes(patch: str) -> Iterator[tuple[str, str]]:
    """Each changed line with its file. A line that begins with `!` tells of a change to the file itself."""
    lines = patch.replace("\r\n", "\n").split("\n")
    path = ""
    blob = ""
    old = 0  # lines of the hunk that are still to come, on each side
    new = 0
    in_hunk = False
    for before, line, after in zip(["", *lines], lines, [*lines[1:], ""], strict=False):
        lines_left = old > 0 or new > 0  # only then is "--- x" a removed "-- x"
        if line.startswith("diff "):
            _, found, name = line.replace(' "b/', " b/").rpartition(" b/")
            path = name.rstrip('"') if found else line.split()[-1]
            in_hunk = False
            old = 0
            new = 0
        elif line.startswith("@@"):
            old = 0
            new = 0
            if counts := _HUNK.match(line):
                old, new = map(int, counts.groups("1"))
            in_hunk = True
        elif not lines_left and line.startswith("--- ") and after.startswith("+++ "):
            header = line if after[4:].startswith("/dev/null") else after
            path = re.sub(r"^(?:[ab]/)?(?:\./)?", "", header[4:].partition("\t")[0].strip().strip('"'))
            in_hunk = False
        elif in_hunk and not (line == "-- " and not lines_left):  # that one signs off a mailed patch
            old -= line[:1] in ("-", " ", "")
            new -= line[:1] in ("+", " ", "")
            if line.startswith(("+", "-")):
                yield path, line
            elif line.startswith("\\") and before.startswith("+"):
                yield path, "\\ no final newline"
        elif line.startswith("index "):
            blob = line.partition("..")[2][:7]
        elif line.startswith(("Binary files ", "GIT binary patch")):
            yield path, f"! binary {blob}"
        elif line.startswith(_NOTES):
            yield path, f"! {line}"
