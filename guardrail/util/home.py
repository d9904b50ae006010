"""Where the project and the state folder are. The hook needs this before it imports anything else."""

import os


def project_of(folder: "str | os.PathLike[str]") -> str:
    """The top of the Git repository that `folder` is in, or else the folder itself."""
    start = above = os.path.realpath(folder)
    while not os.path.exists(os.path.join(above, ".git")):
        if above == os.path.dirname(above):
            return start
        above = os.path.dirname(above)
    return above


def state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get("GUARDRAIL_HOME") or f"{state}/guardrail"))
