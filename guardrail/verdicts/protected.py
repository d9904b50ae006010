"""Tell the files that make up a check, such as its tests, from the files that it checks."""

import os
import re
from collections.abc import Callable, Collection, Sequence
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
_TEST_FILE = re.compile(
    r"(?:^|/)(?:test_[^/]*|tests|[^/]*_test)\.py$|[._](?:test|spec)\.(?:[cm]?[jt]sx?|go|rb)$"
    r"|(?:^|/)__tests__/.*\.[cm]?[jt]sx?$"
)


def holds_tests(path: str) -> bool:
    """Whether a runner would collect tests from this file. A fixture or a helper holds none."""
    return bool(_TEST_FILE.search(path))


def check_files(check: str, protect: Sequence[str], paths: Collection[str]) -> Callable[[str], bool]:
    """A test for whether a path is part of the command `check`, in a project that has these `paths`."""
    # A subpackage such as django/test or numpy/testing holds no tests: it is code that the tests check.
    packages = [path.removesuffix("__init__.py") for path in paths if path.endswith("/__init__.py")]
    libraries = tuple(
        package
        for package in packages
        if package.endswith(("/test/", "/testing/", "/spec/"))
        and f"{PurePosixPath(package).parent}/" in packages
        and not is_test_path(f"{PurePosixPath(package).parent}/__init__.py")
        and not any(path.startswith(package) and holds_tests(path) for path in paths)
    )

    def is_protected(path: str) -> bool:
        if path.startswith(libraries) and not holds_tests(path):
            return _is_listed(path, protect)
        return is_part_of_check(path, check, protect)

    return is_protected


def is_part_of_check(path: str, check: str, protect: Sequence[str]) -> bool:
    file = PurePosixPath(path)
    words = [os.path.normpath(word) for word in re.findall(r"[^\s;&|()'\"]+", check)]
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
        or _is_listed(path, protect)
    )


def _is_listed(path: str, protect: Sequence[str]) -> bool:
    return any(fnmatch(path, pattern) or PurePosixPath(path).is_relative_to(pattern) for pattern in protect)
