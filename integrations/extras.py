"""Says what to install when a host is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports of a host. `extra` is the name of the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"in guardrail's source folder, run: pip install '.[{extra}]' (guardrail-monitor[{extra}])"
        raise ModuleNotFoundError(f"this adapter needs {error.name}; {advice}", name=error.name) from error
