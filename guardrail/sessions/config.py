"""The guard and the options that a user gives an adapter."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypedDict, TypeVar

from guardrail.errors import GuardrailError, InputError, is_host_control_flow, unknown
from guardrail.guard import Guard
from guardrail.sessions.models import refused_parameter
from guardrail.util.log import log_fault, logger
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


class Restriction(NamedTuple):
    """A way of using a host under which some actions are impossible."""

    cause: str
    cannot: tuple[str, ...]


def resolve(option: Any, context: Any) -> Any:
    """The value of `option`, which may be a function of the host's `context`."""
    return option(context) if callable(option) else option


@dataclass(frozen=True)
class HostConfig:
    """Refuses unknown options, and a policy that asks for an action in `cannot`."""

    guard: Guard
    host: str  # its name in messages
    options: HostOptions
    cannot: Sequence[str] = ()
    refused: dict[str, set[str]] = field(default_factory=dict)  # the parameters that each model did not take
    alternating: set[str | None] = field(default_factory=set)  # models that refused a note with no filler

    def __post_init__(self) -> None:
        if extra := sorted(self.options.keys() - HostOptions.__annotations__.keys()):
            raise InputError(unknown("option", extra[0], HostOptions.__annotations__))
        self.guard.require(self.host, self.cannot, self.options.get("workspace"))

    def report(self, restriction: Restriction) -> None:
        """Warn if the policy needs what `restriction` rules out. The agent is running, so it goes on."""
        try:
            self.guard.require(restriction.cause, restriction.cannot, self.options.get("workspace"))
        except InputError as error:
            self.warn(f"{error}; that action will be held")

    def learn_refusal(self, model: str | None, error: Any) -> bool:
        """Whether `error` names a parameter that `model`, the policy's choice, is now asked again without."""
        parameter = refused_parameter(error)
        if not (model and parameter) or parameter in self.refused.get(model, ()):
            return False
        self.refused.setdefault(model, set()).add(parameter)
        logger().warning("guardrail.parameter_dropped", model=model, parameter=parameter)
        return True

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
