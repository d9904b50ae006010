"""The program that stands between the guard and each command: it confines the command, and cleans up.

It starts or forks for every command, so it is loaded as a package of its own, without the rest of guardrail.
It uses relative imports, and few modules of the standard library.
"""

import ctypes
import os
from functools import cache


class Plan:
    """What to run, and how to confine it. It holds only what `marshal` can send."""

    def __init__(self, words: list[str], env: dict[str, str], folder: str):
        self.words = words  # none: mount the `overlays`, and send back the namespaces
        self.env = env
        self.folder = folder
        self.method = ""  # "namespaces", "landlock", "seatbelt", or none
        self.isolated = False  # whether it sees nothing but `mounts`
        self.network = True
        # For each path: what is shown there ("" for an empty folder), and whether it can be written.
        # Only namespaces can show anything but the path itself. Without them, "" shows a folder's names.
        self.mounts: dict[str, tuple[str, bool]] = {}
        self.links: dict[str, str] = {}  # symbolic links to make, with their targets
        self.namespaces: list[int] = []  # open files of the namespaces to start from
        # For each: the lower folders, the upper one, a folder for the kernel's use, and where to mount it.
        self.overlays: list[tuple[list[str], str, str, str]] = []
        self.libraries: list[str] = []  # where to import the libraries for Landlock and Seatbelt from

    def may_write(self, path: str) -> bool:
        while path not in self.mounts and path != "/":
            path = os.path.dirname(path)
        if path in self.mounts:
            return self.mounts[path][1]
        return not self.isolated


@cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)  # not on import, which must work on Windows


def call(name: str, *arguments: object, about: str = "") -> int:
    """Call a function of the C library, and raise its error. Integers are passed at full width."""
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_c_library(), name)(*values)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{about or name}: {os.strerror(number)}")
    return result


def drop_privileges() -> None:
    """Give up every capability for good, except root's rights over the files that it is shown."""
    call("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS, so that no program gets back what is dropped
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    sets = (ctypes.c_uint32 * 6)()
    call("capget", header, sets)
    kept = sets[1] & 0b1011 if os.geteuid() == 0 else 0  # CAP_CHOWN, CAP_DAC_OVERRIDE and CAP_FOWNER
    call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))
