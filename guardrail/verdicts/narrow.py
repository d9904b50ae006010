"""`{tests}` in a check: the tests near a change."""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath

from guardrail.trajectory.acts.paths import is_code_path
from guardrail.verdicts.protected import holds_tests

_PACKAGE_FILES = ("__init__", "index", "mod", "lib")  # imported by their folder's name
_PROSE = (".md", ".rst")


def tests_near(changed: Collection[str], paths: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """The test files, or Go packages, to run. With none, the whole suite is run.

    Args:
        changed: The paths that differ from the start.
        paths: All the files in the project.
        read: Returns the content of one of `paths`.
    """
    tests, near = [path for path in paths if holds_tests(path)], set()
    everything = ["./..."] if "go.mod" in paths else []
    for path in changed:
        file = PurePosixPath(path)
        if file.suffix in _PROSE:
            continue
        if file.suffix == ".go":
            found = {f"./{file.parent}"}
        elif holds_tests(path):
            found = {path}.intersection(paths)
        elif is_code_path(path):
            found = {test for test in tests if _refers_to(file, test, read)}
        else:
            found = set()
        if not found:  # nothing says which tests this change affects
            return everything
        near |= found
    return sorted(f"./{path}" if path.startswith("-") else path for path in near) or everything


def _refers_to(file: PurePosixPath, test: str, read: Callable[[str], bytes]) -> bool:
    """Whether a test is named after a file, or imports it."""
    name = re.escape(file.parent.name if file.stem in _PACKAGE_FILES else file.stem)
    if re.search(rf"(?<![a-z\d]){name}(?![a-z\d])", test):
        return True
    imports = rf"\b(?:import|from|require)\b.{{0,200}}\b{name}\b"
    return bool(re.search(imports, read(test).decode(errors="replace")))
