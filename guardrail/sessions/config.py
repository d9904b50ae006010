"""The guard and the options that a user gives an adapter."""

import os
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, TypedDict, TypeVar

from guardrail.attempts import Cache
from guardrail.errors import GuardrailError, InputError, is_host_control_flow, unknown
from guardrail.guard import Guard
from guardrail.monitor.shared import SharedSpend
from guardrail.rules.actions import Ability
from guardrail.run import Run
from guardrail.sessions.models import ModelQuirks
from guardrail.util.log import log_fault
from guardrail.workspace import Remote

T = TypeVar("T")
PerRun: TypeAlias = T | Callable[[Any], T | None] | None  # a value, or a function of the host's context


class HostOptions(TypedDict, total=False):
    """The arguments of `Guard.watch` that every adapter takes."""

    workspace: PerRun[str | os.PathLike[str] | Remote]
    journal: str | os.PathLike[str] | None
    run_id: PerRun[str]
    task_id: PerRun[str]
    tags: Any


class OverlayOptions(HostOptions, total=False):
    """Those of an adapter that applies the guard's edits to each request."""

    conversation: PerRun[str]  # its name
    store: MutableMapping[str, Any] | None  # where named conversations are saved between requests


class Restriction(NamedTuple):
    """A way of using a host under which some actions are impossible."""

    cause: str
    cannot: tuple[Ability, ...]


class RunObserver(Protocol):
    """What a server is told about its runs."""

    def opened(self, run: Run, is_new: bool) -> None:
        """The run has started, or was resumed from the store."""

    def changed(self, run: Run) -> None:
        """It may have taken a step, or ended."""

    def degraded(self) -> None:
        """A run goes on without its workspace or its journal."""


def resolve(option: Any, context: Any) -> Any:
    """The value of `option`, which may be a function of the host's `context`."""
    return option(context) if callable(option) else option


@dataclass(frozen=True)
class HostConfig:
    """Refuses unknown options, and a policy that asks for an action in `cannot`."""

    guard: Guard
    host: str  # its name in messages
    options: HostOptions
    cannot: Sequence[Ability] = ()
    conversation: PerRun[str] = None
    within: SharedSpend | None = None  # a limit on the cost of all its runs together
    # Only a server has these. With an observer, a run whose workspace or journal cannot be had goes on.
    observer: RunObserver | None = None
    policy_id: str = ""
    cache: Cache | None = None
    quirks: ModelQuirks = field(default_factory=ModelQuirks)

    def __post_init__(self) -> None:
        if extra := sorted(self.options.keys() - HostOptions.__annotations__.keys()):
            raise InputError(unknown("option", extra[0], HostOptions.__annotations__))
        self.guard.require(self.host, self.cannot, self.options.get("workspace"))

    @property
    def has_limits(self) -> bool:
        return self.guard.policy.limits.any or bool(self.within and self.within.limits_cost)

    def report(self, restriction: Restriction) -> None:
        """Warn if the policy needs what `restriction` rules out. The agent is running, so it goes on."""
        try:
            self.guard.require(restriction.cause, restriction.cannot, self.options.get("workspace"))
        except InputError as error:
            self.warn(f"{error}; that action will be held")

    def cannot_guard(self, what: str) -> None:
        """Refuse `what`, a way to call a model, if it would break a promise of the policy. Otherwise warn."""
        policy = self.guard.policy
        if policy.reviews_calls or policy.verdict_names or self.has_limits:
            raise InputError(f"{what} cannot be guarded, and would escape the policy's rules or limits")
        self.warn(f"{what} is not guarded")

    def warn(self, message: str) -> None:
        """Tell the user of something that is not guarded. With `on_error: raise`, `message` is an error."""
        if self.guard.policy.on_error == "raise":
            raise InputError(message)
        warnings.warn(f"guardrail: {message}", stacklevel=2)

    @contextmanager
    def catch_faults(self) -> Iterator[None]:
        """Log an unexpected error and let the agent go on, unless the policy says `on_error: raise`."""
        try:
            yield
        except Exception as error:
            on_purpose = isinstance(error, GuardrailError) or is_host_control_flow(error)
            if on_purpose or self.guard.policy.on_error == "raise":
                raise
            log_fault(self.host, error)
