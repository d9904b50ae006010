"""Snapshots of files, and the saves that make every restore undoable."""

from guardrail.workspace.commands import CannotCheck, Ran, run_command
from guardrail.workspace.disk import LocalDisk
from guardrail.workspace.files import Restored, Tracker
from guardrail.workspace.home import remove_tree, try_lock
from guardrail.workspace.private import PrivateCopy
from guardrail.workspace.remote import Remote, Where
from guardrail.workspace.sandbox import Sandbox
from guardrail.workspace.sweep import prune
from guardrail.workspace.workspace import RunFiles, Workspace, open_workspace

__all__ = [
    "CannotCheck",
    "LocalDisk",
    "PrivateCopy",
    "Ran",
    "Remote",
    "Restored",
    "RunFiles",
    "Sandbox",
    "Tracker",
    "Where",
    "Workspace",
    "open_workspace",
    "prune",
    "remove_tree",
    "run_command",
    "try_lock",
]
