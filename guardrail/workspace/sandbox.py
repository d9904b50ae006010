"""The bubblewrap command line that isolates code which a model wrote."""

import os
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from guardrail.errors import GuardrailError

SECRET_NAME = "KEY|TOKEN|SECRET|PASSWORD|CREDENTIAL"  # a pattern for the names of environment variables
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_ETC = ("alternatives", "ld.so.cache", "passwd", "group", "hosts", "ssl/certs", "mime.types")
_ISOLATION = "--unshare-all --die-with-parent --new-session --cap-drop ALL --hostname sandbox"


class CannotCheck(GuardrailError):
    """No sandbox or no true copy can be had. The text says why, and what to do."""


@dataclass(frozen=True)
class Sandbox:
    """What a sandboxed command may reach, beyond its copy and the toolchains."""

    env: Sequence[str] = ()  # the names of the user's variables that it gets
    network: bool = False  # this machine's services, and the network
    mounts: Sequence[Path] = ()  # more paths to read


def bwrap_arguments(mounts: Iterable[Path], hidden: Iterable[Path] = ()) -> list[str]:
    """No network, and read-only the system's programs, this Python and `mounts`, except for `hidden`."""
    shown = [*_SYSTEM, *(f"/etc/{name}" for name in _ETC), sys.base_prefix, sys.prefix, *map(str, mounts)]
    arguments = [shutil.which("bwrap") or "bwrap", *_ISOLATION.split()]
    arguments += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    for path in dict.fromkeys(shown):
        arguments += ["--ro-bind-try", path, path]
    python = Path(sys.executable)
    while python.is_symlink():  # a virtual environment may reach its Python by way of another folder
        python = Path(os.path.normpath(python.parent / python.readlink()))
        if not any(python.is_relative_to(path) for path in shown):
            arguments += ["--symlink", os.path.realpath(python), str(python)]
    for folder in hidden:
        if folder.exists() and any(folder.is_relative_to(path) for path in shown):
            cover = ["--tmpfs"] if folder.is_dir() else ["--ro-bind", "/dev/null"]
            arguments += [*cover, str(folder)]
    return arguments
