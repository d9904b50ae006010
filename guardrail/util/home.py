"""Where the state folder is. The hook needs this before it imports anything else."""

import os


def state_folder() -> str:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return os.path.realpath(os.path.expanduser(os.environ.get("GUARDRAIL_HOME") or f"{state}/guardrail"))
