"""A file that returns to an earlier content.

Where the whole text is not known, a content is a sum of hashes of lines. A replacement adds the new lines
and takes away the old, so the sum can be followed through edits without ever seeing the file.
"""

from guardrail.monitor.reading import Symptom
from guardrail.monitor.symptoms.files import File
from guardrail.trajectory.acts import Change
from guardrail.trajectory.acts.paths import is_scratch_path

REMEMBERED = 32  # contents of each file
LONGEST_TEXT = 20_000


def edit_thrash(changes: list[tuple[File, Change]], number: int) -> Symptom | None:
    found = None
    before = {file: file.content for file, _ in reversed(changes)}
    for file, change in changes:
        file.content = _after(file, change, number)
    for file, content in before.items():
        if file.content == content:
            continue
        left = file.earlier.pop(file.content, None)
        file.earlier[content] = number
        if len(file.earlier) > REMEMBERED:
            del file.earlier[next(iter(file.earlier))]
        if left and not is_scratch_path(file.path):
            found = Symptom(left, {"file": file.path})
    return found


def _after(file: File, change: Change, number: int) -> int:
    _, how, old, new = change
    text, file.text = file.text, None
    if how == "write" or (how == "replace" and old and text and old in text):
        text = new if how == "write" else (text or "").replace(old, new, 1)
        file.text = text if len(text) <= LONGEST_TEXT else None
        content = hash(text.strip("\n"))
        return 0 if content == file.first_read else hash((content,))
    if how == "replace":
        moved = hash(new) - hash(old)  # for lines that only change places
        return file.content + (_sum(new) - _sum(old) or moved)
    if how == "undo":
        return next(reversed(file.earlier), file.content)
    return 0 if how == "restore" else hash((number, file.content))


def _sum(text: str) -> int:
    return sum(map(hash, text.splitlines()))
