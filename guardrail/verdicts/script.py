"""The shell script around a check's command: it asks for single results, hides keys, or isolates it."""

import os
import re
import shlex
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from guardrail.workspace import Remote, Where
from guardrail.workspace.remote import call
from guardrail.workspace.sandbox import SECRET_NAME, SYSTEM_PATH, bwrap_arguments

_REPORT_LINE = re.compile(r"^guardrail-report: (.+)\n?", re.MULTILINE)

# The pytest options name the passing tests, and let the rest run when one file cannot be imported. They
# are set in the environment, so they reach pytest inside a wrapper. The sleep makes every report that
# the command writes newer than the stamp, whatever the resolution of the clock.
# Bytecode is not written, since Python takes it as current after a same-sized edit in the same second.
_WITH_RESULTS = r"""export PYTHONDONTWRITEBYTECODE=1
export PYTEST_ADDOPTS="-rpfE --continue-on-collection-errors $PYTEST_ADDOPTS"
stamp=$(mktemp); sleep 0.02
(
{command}
)
code=$?; echo
find {places} \( -name .git -o -name node_modules -o -name site-packages \) -prune -o -type f \
-name '*.xml' -newer "$stamp" -exec grep -l '<testsuite' {{}} + 2>/dev/null | sed 's/^/guardrail-report: /'
rm -f "$stamp"; exit $code"""


def with_results(command: str) -> str:
    """`command`, made to show the results of single tests. `split_reports` reads its output."""
    outside = re.findall(r"(?<![\w./-])(?:/|\.\./)[\w./-]+\.xml\b", command)
    return _WITH_RESULTS.format(command=command, places=shlex.join([".", *dict.fromkeys(outside)]))


def split_reports(output: str, where: Where | None) -> tuple[str, list[bytes]]:
    """The command's own `output`, and the XML reports that it wrote in the folder `where`."""
    reports = []
    for path in _REPORT_LINE.findall(output):
        if isinstance(where, Remote):
            reports.append(call(where, f"cd {shlex.quote(where.path)} && cat < {shlex.quote(path)}")[1])
        elif os.path.isfile(file := Path(where or ".", path)):
            with suppress(OSError):
                reports.append(file.read_bytes())
    return _REPORT_LINE.sub("", output), reports


def without_keys(command: str) -> str:
    """`command`, with no variable in its environment that is named like a secret."""
    names = f"env | grep -ioE '^[a-z0-9_]*({SECRET_NAME})[a-z0-9_]*=' | tr -d ="
    return f"for name in $({names}); do unset $name; done\n{command}"


def sandboxed(command: str, folder: Path, mounts: Iterable[Path]) -> str:
    """`command` in bubblewrap, where it can write only to `folder`, and can also read `mounts`."""
    mounts, git = list(mounts), str(folder / ".git")
    programs = [*(str(path / "bin") for path in mounts), os.environ.get("PATH", ""), SYSTEM_PATH]
    variables = ["HOME=/tmp", "LANG=C.UTF-8", f"PATH={os.pathsep.join(filter(None, programs))}"]
    # .git is read-only, because Git runs its hooks and its settings outside the sandbox.
    inside = ["--bind", str(folder), str(folder), "--ro-bind-try", git, git, "--remount-ro", "/"]
    line = [*variables, *bwrap_arguments(mounts), *inside, "--chdir", str(folder), "bash", "-c", command]
    return f'exec env -i ${{PYTHONPATH:+"PYTHONPATH=$PYTHONPATH"}} {shlex.join(line)}'
