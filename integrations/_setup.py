"""What a user gives an adapter, and the runs that it opens."""

import os
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict, TypeVar

from guardrail.errors import GuardrailError, InputError, unknown
from guardrail.guard import Guard
from guardrail.run import Run
from guardrail.util.log import logger
from guardrail.workspace import Remote

T = TypeVar("T")
Given: TypeAlias = T | Callable[[Any], T | None] | None  # a value, or a function of the host's context


class Options(TypedDict, total=False):
    workspace: Given[str | os.PathLike[str] | Remote]
    journal: str | os.PathLike[str] | None
    run_id: Given[str]
    task_id: Given[str]
    tags: Any


def resolved(option: Any, context: Any) -> Any:
    return option(context) if callable(option) else option


@dataclass(frozen=True)
class Setup:
    guard: Guard
    host: str
    options: Options
    cannot: Sequence[str] = ()

    def __post_init__(self) -> None:
        if extra := sorted(self.options.keys() - Options.__annotations__.keys()):
            raise InputError(unknown("option", extra[0], Options.__annotations__))
        self.guard.require(self.host, self.cannot, self.options.get("workspace"))

    def workspace(self, context: Any) -> Any:
        return resolved(self.options.get("workspace"), context)

    def watch(self, workspace: Any, history: list[Any], context: Any, model: str | None) -> Run:
        options = {
            name: resolved(given, context) for name, given in self.options.items() if name != "workspace"
        }
        return self.guard.watch(workspace, history=history, model=model, cannot=self.cannot, **options)

    def announce(self, way: str, cannot: Sequence[str]) -> None:
        """Name a limit that only a request reveals. By then an agent is at work, so this is a warning."""
        try:
            self.guard.require(way, cannot, self.options.get("workspace"))
        except InputError as error:
            if self.guard.policy.on_error == "raise":
                raise
            warnings.warn(f"guardrail: {error}; that action will be held", stacklevel=2)

    @contextmanager
    def shield(self) -> Iterator[None]:
        """A fault in an adapter is treated as one in the guard. A refusal is no fault."""
        try:
            yield
        except Exception as error:
            if isinstance(error, GuardrailError) or self.guard.policy.on_error == "raise":
                raise
            at = traceback.extract_tb(error.__traceback__)[-1]  # not its text, which may quote a message
            logger().error(
                "guardrail.fault", part=self.host, error=type(error).__name__, at=f"{at.filename}:{at.lineno}"
            )
