"""The guard's own log."""

import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

from guardrail.errors import is_host_control_flow
from guardrail.util.redaction import Redactor

faults: Counter[str] = Counter()  # in this process, by the part of the guard that had them
_warned: list[set[str]] = []  # for each `each_warning_once` that is open


def logger() -> Any:
    import structlog  # slow to import, and most steps log nothing

    if structlog.is_configured():
        log = structlog.get_logger("guardrail")
    else:
        log = structlog.wrap_logger(structlog.PrintLogger(sys.stderr))  # standard output is the agent's
    for warned in _warned[-1:]:  # a slice, since another thread may empty the list
        return _WarnsOnce(log, warned)
    return log


@contextmanager
def each_warning_once(warned: set[str]) -> Iterator[None]:
    """Meanwhile, in all threads, leave out a warning whose event is in `warned`, and add the others to it."""
    _warned.append(warned)
    try:
        yield
    finally:
        _warned.remove(warned)


@dataclass
class _WarnsOnce:
    log: Any
    warned: set[str]

    def warning(self, event: str, **fields: Any) -> None:
        if event not in self.warned:
            self.warned.add(event)
            self.log.warning(event, **fields)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.log, name)


def log_fault(part: str, error: Exception) -> None:
    """Count and log an `error` in a `part` outside any run. Its text, which may quote a key, is left out."""
    faults[part] += 1
    at = traceback.extract_tb(error.__traceback__)[-1]
    logger().error("guardrail.fault", part=part, error=type(error).__name__, at=f"{at.filename}:{at.lineno}")


@dataclass(slots=True)
class Fault:
    """Catches what goes wrong in a `with` block, and is false if nothing did. A step enters several."""

    log: "RunLog"
    part: str
    error: str | None = None

    def __bool__(self) -> bool:
        return self.error is not None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or self.log.raise_faults or is_host_control_flow(error):
            return False
        faults[self.part] += 1
        self.error = f"{type(error).__name__}: {error}"
        if self.part not in self.log.logged:
            self.log.logged.add(self.part)
            frame = traceback.extract_tb(trace)[-1]  # no locals, which may hold secrets
            at = f"{frame.filename}:{frame.lineno}"
            self.log.event("error", "guardrail.fault", part=self.part, error=self.error, at=at)
        return True


@dataclass
class RunLog:
    """Logs one run's events, with keys redacted."""

    run_id: str = ""
    redactor: Redactor = field(default_factory=Redactor)
    raise_faults: bool = True
    logged: set[str] = field(default_factory=set)  # keys of the events that are logged only once

    def catch(self, part: str) -> Fault:
        """For `with`: log a fault in this part of the guard, once, and let the agent go on."""
        return Fault(self, part)

    def warn_once(self, key: str, event: str, **fields: Any) -> None:
        if key not in self.logged:
            self.logged.add(key)
            self.event("warning", event, **fields)

    def event(self, level: str, event: str, **fields: Any) -> None:
        fields.update(self.redacted({key: fields.get(key) for key in ("reason", "held", "error")}))
        fields = {key: value for key, value in fields.items() if value is not None}
        with suppress(Exception):  # a closed stream or a broken processor has nowhere else to be reported
            getattr(logger(), level)(event, run_id=self.run_id, **fields)

    def redacted(self, fields: dict[str, Any]) -> dict[str, Any]:
        """The fields with their texts redacted, or withheld if the user's `redact` function fails."""
        try:
            return dict(self.redactor.json(fields))
        except Exception:
            return {key: "[redact failed]" for key, value in fields.items() if value}
