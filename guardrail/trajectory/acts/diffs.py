"""The changes that a patch makes: a unified diff, or the form that `apply_patch` takes."""

import re
from itertools import islice

from guardrail.trajectory.acts.act import MOST_FILES, TEXT_LIMIT, Act
from guardrail.trajectory.step import How

_HEADER = re.compile(
    r"^(?:\*\*\* (Add|Update|Delete) File: ([^\n]{1,300})"
    r"|--- ([^\t\n]{1,300})[^\n]{0,80}\n\+\+\+ ([^\t\n]{1,300}))",
    re.MULTILINE,
)
_HOW: dict[str, How] = {"Add": "write", "Update": "replace", "Delete": "delete"}


def read_patch(text: str, act: Act, reverse: bool = False) -> None:
    act.did("edit")
    whole, text = len(text) <= TEXT_LIMIT, text[:TEXT_LIMIT]
    if not act.afford(len(text) // 100):
        return
    headers = list(islice(_HEADER.finditer(text), MOST_FILES + 1))
    for header, following in zip(headers, [*headers[1:], None], strict=False):
        verb, path, before, after = (part and part.strip() for part in header.groups())
        if not verb:
            verb = "Add" if before == "/dev/null" else "Delete" if after == "/dev/null" else "Update"
            path = before.removeprefix("a/") if verb == "Delete" else after.removeprefix("b/")
        lines = text[header.end() : following.start() if following else None].split("\n")
        old, new = ("\n".join(line[1:] for line in lines if line.startswith(sign)) for sign in "-+")
        if reverse:
            old, new = new, old
        act.change(path, _HOW[verb] if whole and (verb == "Update" or not reverse) else "unknown", old, new)
