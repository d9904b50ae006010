"""Writing to a folder through a command runner: upload everything, then move it into place."""

import base64
import io
import os
import shlex
import tarfile

from guardrail.errors import WorkspaceError
from guardrail.util.text import quote
from guardrail.workspace.channel import Remote, call, room, word
from guardrail.workspace.disk import Operation
from guardrail.workspace.ignore import STAGING
from guardrail.workspace.tree import Contents, has_content, parents

_PRELUDE = """export TZ=UTC0 LC_ALL=C
folder() { [ -d "$1" ] && [ ! -L "$1" ]; }
absent() { [ ! -e "$1" ] && [ ! -L "$1" ]; }
same() { [ "$(stat -c '%s %y %i' "$1" 2>/dev/null)" = "$2" ]; }
own() { chown -h "$(stat -c %u:%g "$2")" "$1" 2>/dev/null; :; }
forget() { if folder "$1"; then rm -f "$1/$2"*.pyc; rmdir "$1"; fi 2>/dev/null; :; }
"""


def write(remote: Remote, operations: list[Operation], contents: Contents) -> set[str]:
    def run(script: str) -> str:
        code, output = call(remote, f"exec 2>&1; cd {shlex.quote(remote.path)} && {{\n{script}\n}}")
        if code:
            raise OSError(f"in {remote.path}: {quote(os.fsdecode(output))}")
        return os.fsdecode(output)

    if not operations:
        run(f"rm -rf {STAGING}")
        return set()
    upload, size = base64.b64encode(_bundle(operations, contents)).decode(), room(remote)
    try:
        for at in range(0, len(upload), size):
            start = "" if at else f"rm -rf {STAGING} && mkdir -m 700 {STAGING} && "
            run(f"{start}echo {upload[at : at + size]} >> {STAGING}/upload")
        unpack = f"(cd {STAGING} && base64 -d upload | gzip -d | tar -xmf - && rm upload)"
        output = run(f"{unpack} && sh {STAGING}/script && rm -rf {STAGING}")
    except (OSError, WorkspaceError):
        call(remote, f"cd {shlex.quote(remote.path)} && rm -rf {STAGING}")
        raise
    passed = (line.removeprefix("passed ") for line in output.split("\n") if line.startswith("passed "))
    return {operations[int(number)].path for number in passed}


def _bundle(operations: list[Operation], contents: Contents) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", format=tarfile.GNU_FORMAT, compresslevel=6) as archive:

        def add(name: str, data: bytes) -> None:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))

        for number, (verb, _, entry, _) in enumerate(operations):
            if verb == "put" and entry.kind == "file":
                add(str(number), contents(entry.digest))
        lines = (_line(number, operation, contents) for number, operation in enumerate(operations))
        add("script", os.fsencode(_PRELUDE + "\n".join(lines)))
    return buffer.getvalue()


def _line(number: int, operation: Operation, contents: Contents) -> str:
    verb, path, entry, seen = operation
    folder, _, name = path.rpartition("/")
    target, staged, passed = word(path), f"{STAGING}/{number}", f"echo passed {number}"
    tests = [f"folder {word(parent)}" for parent in parents(path)]
    if verb != "put" and entry.kind == "folder":
        tests.append(f"folder {target}")
    else:
        tests.append(f"same {target} '{seen[1]} {seen[3]} {seen[4]}'" if seen else f"absent {target}")

    steps = []
    if name.endswith(".py"):
        steps.append(f"forget {word(f'{folder}/__pycache__')} {shlex.quote(name.removesuffix('py'))}")
    if verb == "chmod":
        steps.append(f"chmod 0{entry.mode:04o} {target}")  # five digits, or a folder keeps its set-id bits
    elif verb == "remove":
        steps.append(
            f"rm -f {target}" if has_content(entry) else f"{{ rmdir {target} 2>/dev/null || {passed}; }}"
        )
    else:
        if entry.kind == "link":
            steps.append(f"ln -s -- {shlex.quote(os.fsdecode(contents(entry.digest)))} {staged}")
        elif entry.kind == "folder":
            steps.append(f"mkdir -m 700 {staged}")
        steps.append(f"own {staged} {target if seen else word(folder)}")
        if entry.kind == "file":
            steps.append(f"chmod 0{entry.mode:04o} {staged}")
        steps.append(f"mv -f {staged} {target}")
    return f"if {' && '.join(tests)}; then {' && '.join(steps)} || exit; else {passed}; fi"
