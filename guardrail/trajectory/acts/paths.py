"""What a path's name says of its file."""

import posixpath
import re
from functools import lru_cache

LONGEST_PATH = 300
CODE = (
    "py|pyx|pxd|pyi|js|jsx|mjs|cjs|ts|tsx|mts|vue|svelte|go|rs|java|kt|kts|scala|groovy|c|h|cc|cpp|cxx|hpp|cs"
    "|rb|php|swift|sh|lua|pl|ex|exs|erl|hs|ml|dart|jl|zig|sql"
)
_CODE = frozenset(CODE.split("|"))
_TEST_FOLDERS = frozenset(("test", "tests", "testing", "__tests__", "spec", "testdata", "__snapshots__"))
_TEST_NAME = re.compile(
    r"^(?:test_.*|unittest_.*|tests?|conftest|runtests)\.\w+$|[_.-](?:tests?|spec)\.\w+$"
    r"|(?:^Test[A-Z]\w*|Tests?|TestCase|IT|Spec)\.(?:java|kt|scala|groovy|cs|php|swift)$"
)
_SCRATCH_NAME = re.compile(r"(?:repro(?:duce|duction)?|debug|scratch|tmp|temp|verify)(?:[_\d-]|\.\w+$)")
_PROSE = re.compile(
    r"\.(?:md|rst|adoc)$|(?:^|/)(?:README|LICEN[CS]E|CHANGE[SL]|AUTHORS|NOTICE)\w*(?:\.txt)?$"
)
_NAME = re.compile(r"(?![./]*$|[-+])[^\x00-\x1f*?$`{}<>|;=\"]+")


@lru_cache(maxsize=256)  # a run names the same few files again and again
def is_test_path(path: str) -> bool:
    """Whether the file is a test, or lies among tests."""
    *folders, name = path[-LONGEST_PATH:].replace("\\", "/").split("/")
    return not _TEST_FOLDERS.isdisjoint(folders) or name in _TEST_FOLDERS or bool(_TEST_NAME.search(name))


def is_code_path(path: str) -> bool:
    _, dot, extension = path.rpartition(".")
    return bool(dot) and extension in _CODE


def is_prose(path: str) -> bool:
    return bool(_PROSE.search(path))


@lru_cache(maxsize=256)
def is_scratch_path(path: str) -> bool:
    """Whether the file looks like a throwaway: straight in /tmp, or named as one."""
    folder, _, name = path.rpartition("/")
    return folder in ("/tmp", "/var/tmp") or bool(_SCRATCH_NAME.match(name))


@lru_cache(maxsize=256)
def is_source_path(path: str) -> bool:
    """Whether the file is part of the program itself: code that is neither a test nor a throwaway."""
    return is_code_path(path) and not is_test_path(path) and not is_scratch_path(path)


@lru_cache(maxsize=256)
def tidy(path: str, folder: str = "") -> str:
    """The path as seen from where the call began, with no `.` or `..` in it."""
    return posixpath.normpath(posixpath.join(folder, path))


@lru_cache(maxsize=256)
def is_file_name(word: str) -> bool:
    """Whether a word can be the plain name of a file: no option, pattern, variable or device."""
    return len(word) <= LONGEST_PATH and bool(_NAME.fullmatch(word)) and not word.startswith("/dev/")
