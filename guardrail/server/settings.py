"""What a server is started with. None of it ever comes from a request."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from guardrail.attempts import Cache
from guardrail.errors import InputError
from guardrail.guard import Guard
from guardrail.monitor.spend import SharedSpend
from guardrail.rules.policy import presets
from guardrail.run import Run
from guardrail.trajectory.journal import Journal
from guardrail.trajectory.step import Usage
from guardrail.workspace import Workspace


@dataclass(frozen=True)
class ServerSettings:
    """What to guard with, and where requests go.

    Args:
        guard: The guard for new runs.
        openai_url: The base URL for OpenAI's APIs, as its SDK takes it. With None, they are refused.
        anthropic_url: The same for Anthropic's.
        workspace: The agent's folder.
        journal: A folder to write the runs' journals in.
        task_id: The task, for the journal, of a request that names none.
        tags: Tags for every run's journal.
        store: A folder or a `redis://` URL, where conversations outlive the process. None is memory only.
        close_runs: End the open runs when the server stops, even though the store could keep them.
        reload: Called before each request. It returns a guard for new runs, or None to keep the present one.
        on_run: Called, in a worker thread, with each run that starts or is resumed from the store.
        on_side_call: Called with the model and the usage of an agent's request that is no step of a run.
        one_agent: Once a known agent has called, pass other clients through: they are programs that it ran.
        max_body: The largest body, in bytes, of a request that is to be guarded.
        keep_alive: Seconds of silence, while the guard holds up a stream, after which a ping is sent.
        shared: A limit on the cost of all its runs and side requests, which others may draw on too.
        cache: Results of checks, as for `Guard.watch`.
        keys: Real keys, by the stand-ins that an agent was given. The provider gets the real ones.
        on_notice: Called with each line for the person, which then stays out of the replies.
    """

    guard: Guard
    openai_url: str | None = None
    anthropic_url: str | None = None
    workspace: str | os.PathLike[str] | Workspace | None = None
    journal: str | os.PathLike[str] | None = None
    task_id: str | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)
    store: str | os.PathLike[str] | None = None
    close_runs: bool = False
    reload: Callable[[], Guard | None] | None = None
    on_run: Callable[[Run], object] | None = None
    on_side_call: Callable[[str | None, Usage], object] | None = None
    one_agent: bool = False
    max_body: int = 32 * 2**20
    keep_alive: float = 1.0
    shared: SharedSpend | None = None
    cache: Cache | None = None
    keys: Mapping[str, str] = field(default_factory=dict, repr=False)
    on_notice: Callable[[str], object] | None = None

    def __post_init__(self) -> None:
        for url in self.urls:
            require_url(url)
        if isinstance(self.workspace, str | os.PathLike) and not os.path.isdir(self.workspace):
            raise InputError("the workspace is not a folder", self.workspace)
        if self.journal is not None:
            Journal.create(self.journal, "", {})  # which refuses a bad folder, and writes no file yet

    @property
    def urls(self) -> Sequence[str]:
        return [url for url in (self.openai_url, self.anthropic_url) if url is not None]


def require_url(url: str) -> None:
    """Raise `InputError` unless `url` can be a provider's base URL."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:  # the message leaves the URL out, since it may hold a password
        raise InputError("a provider's URL is written like https://host/v1 or http://host:8000/v1")


class PolicyWatcher:
    """Holds the `guard` for `policy`, a preset's name or a file, with `classifier` in place of its own."""

    def __init__(self, policy: str, classifier: str | None = None):
        self._policy = policy
        self._classifier = classifier
        self._path = presets().get(policy, Path(policy))
        self._seen = self._version()
        self.guard = Guard(policy, classifier=classifier)

    def changed(self) -> Guard | None:
        """A new guard if the file has changed. An invalid one raises once, and the old guard stays."""
        version = self._version()
        if version == self._seen:
            return None
        self._seen = version
        if not self._path.stat().st_size:  # as it is for a moment while an editor saves it
            raise InputError("the file is empty", self._path)
        self.guard = Guard(self._policy, classifier=self._classifier)
        return self.guard

    def _version(self) -> tuple[int, ...] | None:
        try:
            found = self._path.stat()
        except OSError:
            return None
        return found.st_mtime_ns, found.st_size, found.st_ino
