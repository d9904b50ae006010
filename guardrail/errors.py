"""The errors that guardrail raises on purpose."""

import difflib
import os
import sys
from collections.abc import Iterable
from typing import Any


class GuardrailError(Exception):
    """Base of every error that guardrail raises on purpose."""


class InputError(GuardrailError, ValueError):
    """Something the user gave is wrong. Reads as `file:line: cause`."""

    def __init__(self, cause: str, file: str | os.PathLike[str] | None = None, line: int | None = None):
        place = "".join(f"{part}:" for part in (file, line) if part is not None)
        message = f"{place} {cause}" if place else cause
        super().__init__(message)
        self.cause = cause
        self.file = file
        self.line = line


class WorkspaceError(GuardrailError):
    """A workspace was refused, or its files could not be captured or restored."""


class SnapshotsGone(WorkspaceError):
    """A run cannot be resumed with its files, because its snapshots were deleted."""


class Stopped(GuardrailError):
    """A rule or a limit stopped the run, in a host that has no other way to end one. `.run` is that run."""

    status_code = 400  # LiteLLM reports an error without one as a server's fault, and routers retry those

    def __init__(self, run: Any):
        super().__init__(run)
        self.run = run

    def __str__(self) -> str:
        return f"guardrail: {self.run.outcome}"


class Held(Exception):
    """An action cannot be carried out now. The message says why. It is never raised to the user."""


class OverBudget(Held):
    """The policy's budget does not allow the action."""


class OverLimit(Held):
    """The policy's limits leave no room for the action."""


class PastBarrier(Held):
    """The action would undo a step that cannot be undone."""


# Exceptions that frameworks raise to pause or end a run, as pairs of a module and a class in it.
HOST_CONTROL_FLOW = [
    ("langgraph.errors", "GraphBubbleUp"),
    ("minisweagent.exceptions", "InterruptAgentFlow"),
]


def is_host_control_flow(error: BaseException) -> bool:
    """Whether a user's function raised this for its framework to catch. It imports no framework."""
    return any(
        isinstance(error, getattr(sys.modules.get(module), name, ())) for module, name in HOST_CONTROL_FLOW
    )


def too_new(version: object, newest: int) -> str:
    """The error message for data that a later release wrote."""
    return f"format {version} needs a newer guardrail; this one reads up to {newest}"


def unknown(what: str, name: object, valid: Iterable[str]) -> str:
    """The error message for a misspelt name, with the nearest valid one."""
    names = sorted(valid)
    if near := difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5):
        return f"unknown {what} {name!r}; did you mean {near[0]!r}?"
    return f"unknown {what} {name!r}; valid: {', '.join(names) or 'none'}"
