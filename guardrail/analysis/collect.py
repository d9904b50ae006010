"""Read and profile runs on every core, and keep their text in a temporary file until it is needed."""

import gc
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

import zstandard
from joblib import Parallel, cpu_count, delayed

from guardrail.analysis.profile import Profile, Profiler
from guardrail.errors import InputError, unknown
from guardrail.monitor.classifier import Classifier, RiskFunction, load_classifier
from guardrail.monitor.divergence import Move
from guardrail.rules.policy import Policy
from guardrail.trajectory.content import to_json
from guardrail.trajectory.readers import checking_tools, read_runs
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
_MIN_BATCHES = 10  # with fewer, starting workers takes longer than the work
Job = TypeVar("Job")
Done = TypeVar("Done")
_MAX_WORKERS = 8  # a single process reads the runs, and cannot keep more workers busy


def recorded(
    runs: Runs,
    labels: File | None = None,
    tasks: Sequence[str] = (),
    *,
    skip_broken: bool = False,
    policy: PolicySource = None,
) -> Iterator[RecordedRun]:
    """Read runs, and keep those of some tasks.

    Args:
        runs: A path, or a list of paths and runs.
        labels: A SWE-bench report or a CSV of verdicts.
        tasks: The tasks to keep. By default, all.
        skip_broken: Pass over broken files with a warning.
        policy: If given, warn of runs in which most calls have no kind under this policy.
    """
    wanted, seen = {tasks} if isinstance(tasks, str) else set(tasks), set()
    read = _read(runs, labels, skip_broken)
    for run in read if policy is None else checking_tools(read, Policy.load(policy).tools):
        seen.add(run.task_id)
        if not wanted or run.task_id in wanted:
            yield run
    if missing := wanted - seen:
        raise InputError(shorten(unknown("task", min(missing), filter(None, seen)), 400))


def _read(runs: Runs, labels: File | None, skip_broken: bool) -> Iterator[RecordedRun]:
    paths: list[File] = []
    for item in [runs] if isinstance(runs, str | os.PathLike) else runs:
        if isinstance(item, RecordedRun):
            yield item
        elif isinstance(item, str | os.PathLike):
            paths.append(item)
        else:
            raise InputError(f"runs are paths or RecordedRuns, not a {type(item).__name__}")
    if paths:
        yield from read_runs(paths, labels, skip_broken=skip_broken)
    elif labels is not None:
        raise InputError("labels apply to runs given as paths; set `success` on runs already read", labels)


def make_profiler(policy: PolicySource, classifier: ClassifierSource) -> Profiler:
    loaded = Policy() if policy is None else Policy.load(policy)
    return Profiler(loaded, load_classifier(loaded.classifier if classifier is None else classifier))


class SpooledRuns:
    """Whole runs, compressed in an anonymous temporary file that only this process writes and reads."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends, self._lock = [0], threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, packed: bytes) -> int:
        self._ends.append(self._ends[-1] + self._file.write(packed))
        return len(self._ends) - 2

    def __getitem__(self, profile: Profile) -> RecordedRun:
        return redacted(self.unredacted(profile))

    def step(self, profile: Profile, index: int) -> Step:
        """One step of a run. This is much faster than redacting and splitting the whole run."""
        span = spans(self.unredacted(profile).messages)[index + 1]
        return redacted(RecordedRun(span.messages)).steps()[0]

    def unredacted(self, profile: Profile) -> RecordedRun:
        """The run as it was read, for a caller that removes API keys itself."""
        start, end = self._ends[profile.place : profile.place + 2]
        with self._lock:
            self._file.seek(start)
            run: RecordedRun = pickle.loads(zstandard.decompress(self._file.read(end - start)))
        return run


def redacted(run: RecordedRun) -> RecordedRun:
    """The run without API keys, which another tool's log may hold."""
    return replace(run, messages=Redactor().json(to_json(list(run.messages))))


def collect(runs: Iterable[RecordedRun], profiler: Profiler) -> tuple[list[Profile], SpooledRuns]:
    batches = _batches(runs)
    first = list(islice(batches, _MIN_BATCHES))
    done = parallel_map(partial(_profile, profiler), chain(first, batches), len(first) == _MIN_BATCHES)
    profiles, shelf = [], SpooledRuns()
    shared = cache(lambda move: Move(move.kind, Redactor().text(move.target)))  # equal moves share memory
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


def parallel_map(work: Callable[[Job], Done], jobs: Iterable[Job], worthwhile: bool) -> Iterator[Done]:
    """Like `map`. Workers take seconds to start, so the caller says whether that is `worthwhile`."""
    if not worthwhile:
        return map(work, jobs)
    parallel = Parallel(min(cpu_count(), _MAX_WORKERS), return_as="generator")
    done: Iterator[Done] = parallel(delayed(_without_gc)(work, job) for job in jobs)
    return done


def _without_gc(work: Callable[[Job], Done], job: Job) -> Done:
    """A job allocates many small objects, and garbage collection would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return work(job)
    finally:
        if was_enabled:
            gc.enable()
