"""Tell the files that make up a check, such as its tests, from the files that it checks."""

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import PurePosixPath

from guardrail.trajectory.acts import is_test_path

# These decide which tests run, or can stand in for the runner.
_SETTINGS = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", "tox.ini", "noxfile.py", "sitecustomize.py"),
    *("pytest.py", "unittest.py", "jest.config.*", "vitest.config.*", ".mocharc*"),
)
_SETTINGS_OF = {
    "pytest": ("pyproject.toml", "setup.cfg"),
    "make": ("Makefile", "makefile", "GNUmakefile"),
    "just": ("justfile", "Justfile"),
    **dict.fromkeys(("npm", "pnpm", "yarn", "bun"), ("package.json",)),
}
_CHECK_NAME = re.compile("check|test|verif|grade|valid|judge|spec|oracle|assert", re.IGNORECASE)


def is_part_of_check(path: str, check: str, protect: Sequence[str]) -> bool:
    file, words = (
        PurePosixPath(path),
        [os.path.normpath(word) for word in re.findall(r"[^\s;&|()'\"]+", check)],
    )
    settings = [
        *_SETTINGS,
        *(name for word in words for name in _SETTINGS_OF.get(os.path.basename(word), ())),
    ]
    # `python app.py` runs the code under repair, and `python verify.py` does not: only the name can tell.
    named = path in words or path.removesuffix(".py").replace("/", ".") in words
    return (
        is_test_path(path)
        or any(fnmatch(file.name, pattern) for pattern in settings)
        or (named and bool(file.suffix == ".sh" or _CHECK_NAME.search(file.stem)))
        or any(fnmatch(path, pattern) or file.is_relative_to(pattern) for pattern in protect)
    )
