"""One adapter for each host, and what they share. A host is imported only when its adapter is."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from guardrail.errors import InputError
from guardrail.run import Run

__all__ = ["run_of"]

# Results are matched by identity. They cannot be hashed, their ids may repeat, and a Run kept on one as an
# attribute would break the host's copying and pickling.
MAX_RECENT = 64
_by_identity: dict[int, Run] = {}  # an entry lasts as long as its result
_by_response_id: weakref.WeakValueDictionary[str, Run] = weakref.WeakValueDictionary()
_recent: dict[Run, object] = {}  # each run's latest result, where that cannot be weakly referenced


def run_of(result: Any) -> Run:
    """The Run behind `result`: a wrapped client's response or stream, a graph's state, or the result of
    the Agents SDK or of pydantic-ai."""
    if isinstance(result, Mapping):
        messages = result.get("messages", ())
    elif hasattr(result, "all_messages"):
        messages = result.all_messages()
    else:
        outputs = [item for response in getattr(result, "raw_responses", ()) for item in response.output]
        messages = getattr(result, "messages", outputs)
    recent = {id(part): run for run, part in _recent.copy().items()}
    for part in (result, getattr(result, "_raw_stream", None), *reversed(messages)):
        if run := _by_identity.get(id(part)) or recent.get(id(part)):
            return run
    if run := _by_response_id.get(getattr(result, "id", "")):
        return run
    raise InputError(f"this {type(result).__name__} did not come from a guarded run in this process")


def link(result: object, run: Run | None) -> None:
    """Make `run_of(result)` return `run`."""
    if run and isinstance(result, dict):
        _recent.pop(run, None)
        _recent[run] = result
        for old in list(_recent)[:-MAX_RECENT]:
            _recent.pop(old, None)
    elif run and hasattr(result, "__weakref__"):
        if id(result) not in _by_identity:
            weakref.finalize(result, _by_identity.pop, id(result), None)
        _by_identity[id(result)] = run


def link_id(response_id: str | None, run: Run | None) -> None:
    """Make `run_of` return `run` for the copy that an SDK's helper makes of the response `response_id`."""
    if run and response_id:
        _by_response_id[response_id] = run


def keep_alive(run: Run | None) -> None:
    """Keep `run` among the recent ones, even if nothing else refers to it."""
    link({}, run)


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Wrap the imports of a host. `extra` is the name of the extra that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"in guardrail's source folder, run: pip install '.[{extra}]' (guardrail-monitor[{extra}])"
        raise ModuleNotFoundError(f"this adapter needs {error.name}; {advice}", name=error.name) from error
