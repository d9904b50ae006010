"""Read runs once, on every core, and keep their text on disk until someone asks for it."""

import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import zstandard

from guardrail.analysis.profile import Profile, Profiler
from guardrail.analysis.workers import spread
from guardrail.errors import InputError, unknown
from guardrail.monitor.classifier import Classifier, RiskFunction, load_classifier
from guardrail.monitor.divergence import Move
from guardrail.rules.policy import Policy
from guardrail.trajectory.dialects import plain
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import spans
from guardrail.trajectory.step import Step
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

File = str | os.PathLike[str]
Runs = File | Iterable[File | RecordedRun]
PolicySource = File | Mapping[str, Any] | Policy | None
ClassifierSource = File | Classifier | RiskFunction | None

_BATCH = 4_000_000  # bytes of runs that a worker takes at once
_ALONE = 10  # batches; fewer than these are done before workers could start


def recorded(runs: Runs, labels: File | None = None, tasks: Sequence[str] = ()) -> Iterator[RecordedRun]:
    """The runs in a path, or in a list of paths and of runs already read. With `tasks`, only theirs."""
    wanted, seen = {tasks} if isinstance(tasks, str) else set(tasks), set()
    for run in _read(runs, labels):
        seen.add(run.task_id)
        if not wanted or run.task_id in wanted:
            yield run
    if missing := wanted - seen:
        raise InputError(shorten(unknown("task", min(missing), filter(None, seen)), 400))


def _read(runs: Runs, labels: File | None) -> Iterator[RecordedRun]:
    paths: list[File] = []
    for item in [runs] if isinstance(runs, str | os.PathLike) else runs:
        if isinstance(item, RecordedRun):
            yield item
        elif isinstance(item, str | os.PathLike):
            paths.append(item)
        else:
            raise InputError(f"runs are paths or RecordedRuns, not a {type(item).__name__}")
    if paths:
        yield from read_runs(paths, labels)
    elif labels is not None:
        raise InputError("labels apply to runs given as paths; set `success` on runs already read", labels)


def profiler_for(policy: PolicySource, classifier: ClassifierSource) -> Profiler:
    loaded = Policy() if policy is None else Policy.load(policy)
    return Profiler(loaded, load_classifier(loaded.classifier if classifier is None else classifier))


class Shelf:
    """Whole runs, compressed in a nameless temporary file that only this process writes and reads."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._lock = [0], threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, packed: bytes) -> int:
        self._ends.append(self._ends[-1] + self._file.write(packed))
        return len(self._ends) - 2

    def __getitem__(self, profile: Profile) -> RecordedRun:
        return redacted(self._read(profile))

    def step(self, profile: Profile, index: int) -> Step:
        """One step, for far less than the whole run costs."""
        span = spans(self._read(profile).messages)[index + 1]
        return redacted(RecordedRun(span.messages)).steps()[0]

    def _read(self, profile: Profile) -> RecordedRun:
        start, end = self._ends[profile.place : profile.place + 2]
        with self._lock:
            self._file.seek(start)
            run: RecordedRun = pickle.loads(zstandard.decompress(self._file.read(end - start)))
        return run


def redacted(run: RecordedRun) -> RecordedRun:
    """Another tool's log may hold keys, and whatever we show or export travels further than a log."""
    return replace(run, messages=Redactor().json(plain(list(run.messages))))


def collect(runs: Iterable[RecordedRun], profiler: Profiler) -> tuple[list[Profile], Shelf]:
    batches = _batches(runs)
    first = list(islice(batches, _ALONE))
    done = spread(partial(_profile, profiler), chain(first, batches), len(first) == _ALONE)
    profiles, shelf = [], Shelf()
    shared = cache(lambda move: Move(move.kind, Redactor().text(move.target)))  # one copy of each
    for profile, packed in chain.from_iterable(done):
        profile.place = shelf.put(packed)
        profile.moves = list(map(shared, profile.moves))
        profiles.append(profile)
    return profiles, shelf


def _batches(runs: Iterable[RecordedRun]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for run in runs:
        batch.append(pickle.dumps(run))
        size += len(batch[-1])
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _profile(profiler: Profiler, batch: list[bytes]) -> list[tuple[Profile, bytes]]:
    return [(profiler(pickle.loads(run)), zstandard.compress(run, 1)) for run in batch]
