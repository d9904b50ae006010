"""Read and score runs on every core. A profile of each stays in memory, and its text in a temporary file."""

import gc
import os
import pickle
import sys
import tempfile
import threading
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any, TypeVar

import zstandard
from joblib import Parallel, cpu_count, delayed

from guardrail import register
from guardrail.errors import InputError, unknown
from guardrail.monitor.classifier import Source, load_classifier
from guardrail.monitor.divergence import Move, move_of
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.replay import ScoredRun, score
from guardrail.rules.match import show_call
from guardrail.rules.policy import Policy
from guardrail.trajectory.messages import to_json
from guardrail.trajectory.patches import fingerprint
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import Guarded, RecordedRun
from guardrail.trajectory.split import spans
from guardrail.trajectory.step import Step
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

File = str | os.PathLike[str]
Runs = File | Iterable[File | RecordedRun]
PolicySource = File | Mapping[str, Any] | Policy | None
Job = TypeVar("Job")
Done = TypeVar("Done")

FIRST_STEP = 5  # the first step at which a suggested rule may act: rates mean little before it
_BATCH = 4_000_000  # bytes of packed runs that a worker takes at once
_MIN_BATCHES = 4  # with fewer, starting workers takes longer than the work
_MAX_WORKERS = 8  # a single process reads the runs, and cannot keep more workers busy


def recorded(runs: Runs, labels: File | None = None, tasks: Sequence[str] = ()) -> Iterator[RecordedRun]:
    """The `runs`, which are paths or have been read already. With `tasks`, only the runs of those."""
    wanted = {tasks} if isinstance(tasks, str) else set(tasks)
    seen = set()
    for run in _read(runs, labels):
        seen.add(run.task_id)
        if not wanted or run.task_id in wanted:
            yield run
    if missing := wanted - seen:
        raise InputError(shorten(unknown("task", min(missing), filter(None, seen)), 400))


def _read(runs: Runs, labels: File | None) -> Iterator[RecordedRun]:
    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    paths: list[File] = []
    for item in runs:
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


@dataclass(slots=True)
class Profile:
    run_id: str
    task_id: str | None
    benchmark: str | None
    agent: str  # with its model
    success: bool | None
    cost: float | None
    steps: int  # executed, abandoned ones too
    tokens: int
    estimated: bool  # the tokens were guessed from the text, and so was a journal's cost
    moves: Sequence[Move] = ()
    numbers: Sequence[int] = ()  # of the steps in `moves`, where a journal has abandoned others
    risks: Sequence[float] = ()
    signals: Mapping[str, float] = field(default_factory=dict)  # at the end; a symptom, if it ever held
    peaks: Mapping[str, float] = field(default_factory=dict)  # each feature's highest, from FIRST_STEP on
    finals: Sequence[Mapping[str, float]] = ()  # the features and the risk at each final answer
    states: Sequence[str] = ()  # the fingerprint of the files after each step, where a journal has it
    patch: str | None = None  # the fingerprint of the final patch
    journal: bool = False
    stopped: bool = False
    intervened: bool = False
    started_by: str | None = None  # the agent that began the run, if another model finished it
    place: int = -1  # its index in SpooledRuns


class Profiler:
    """Reads a run as a guard with this policy would. It can be sent to another process."""

    def __init__(self, policy: PolicySource, classifier: Source | None = None):
        self.policy = Policy() if policy is None else Policy.load(policy)
        # It is sent with every job, and its folds would make it six times as large.
        self.classifier = replace(load_classifier(classifier or self.policy.classifier), folds=())
        self._registered = dict(register.feature.named)

    def profile(self, run: RecordedRun) -> Profile:
        scored = score(run, self.policy, self.classifier)
        profile = Profile(
            run_id=run.run_id,
            task_id=run.task_id,
            benchmark=run.benchmark,
            agent=_agent_name(run.agent, run.model),
            success=run.success,
            cost=scored.cost,
            steps=len(scored.steps),
            tokens=scored.tokens,
            estimated=scored.estimated,
        )
        if run.patch is not None:
            profile.patch = fingerprint(run.patch)
        if scored.steps and run.messages:
            self._add_readings(profile, scored)
        if run.guarded:
            _add_journal(profile, run, run.guarded)
        return profile

    def _add_readings(self, profile: Profile, scored: ScoredRun) -> None:
        steps = scored.steps
        readings = scored.readings
        settled = readings[FIRST_STEP - 1 :]

        def measured(number: int) -> dict[str, float]:
            own = {name: float(feature(steps[:number])) for name, feature in self._registered.items()}
            return {**readings[number - 1].features, **own, "risk": readings[number - 1].risk}

        symptoms = {name for reading in readings for name in reading.symptoms}
        profile.moves = [move_of(step) for step in steps]
        profile.risks = array("f", scored.risk)
        profile.signals = {
            **measured(len(steps)),
            **{name: float(name in symptoms) for name in SYMPTOMS},
            "alarm": float(any(reading.alarm for reading in settled)),
        }
        profile.finals = [measured(number) for number, step in enumerate(steps, 1) if step.final]
        if settled:  # every reading has the same features, in the same order
            by_feature = zip(*(reading.features.values() for reading in settled), strict=True)
            profile.peaks = dict(zip(settled[0].features, map(max, by_feature), strict=True))


def _add_journal(profile: Profile, run: RecordedRun, guarded: Guarded) -> None:
    survivors = [step for step in guarded.steps if step.survived]
    profile.journal = True
    profile.steps = len(guarded.steps)
    profile.stopped = guarded.stopped
    profile.intervened = bool(guarded.interventions)
    if len(profile.moves) == len(survivors) < len(guarded.steps):
        profile.numbers = [step.number for step in survivors]
    if all(step.files is not None for step in survivors):
        profile.states = [sys.intern(step.files or "") for step in survivors]
    first = next((step.model for step in guarded.steps if step.model), None)
    if later := dict.fromkeys(step.model for step in survivors if step.model and step.model != first):
        profile.started_by = profile.agent
        profile.agent = _agent_name(run.agent, ", then ".join([run.model or first or "", *later]))


def _agent_name(agent: str | None, model: str | None) -> str:
    return " / ".join(name for name in (agent, model) if name)


class SpooledRuns:
    """Whole runs, compressed in an anonymous temporary file that only this process writes and reads."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = [0]
        self._compressor = zstandard.ZstdCompressor(level=-1)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, run: RecordedRun) -> bytes:
        """Keep `run`, and give it in its packed form, which is also the cheapest to send to a worker."""
        packed = self._compressor.compress(pickle.dumps(run))
        self._ends.append(self._ends[-1] + self._file.write(packed))
        return packed

    def packed(self, profile: Profile) -> bytes:
        start, end = self._ends[profile.place : profile.place + 2]
        with self._lock:
            self._file.seek(start)
            return self._file.read(end - start)

    def unredacted(self, profile: Profile) -> RecordedRun:
        return unpack(self.packed(profile))

    def step(self, profile: Profile, index: int) -> Step:
        """One step of a run, redacted. This is much faster than redacting and parsing the whole run."""
        span = spans(self.unredacted(profile).messages)[index + 1]
        return redacted(RecordedRun(span.messages)).steps()[0]


def redacted(run: RecordedRun) -> RecordedRun:
    """The run without API keys, which another tool's log may hold."""
    return replace(run, messages=Redactor().json(to_json(list(run.messages))))


def action_text(step: Step) -> str:
    """A step's calls, or else its reply."""
    return "\n".join(map(show_call, step.calls)) or step.text


def collect(runs: Iterable[RecordedRun], profiler: Profiler) -> tuple[list[Profile], SpooledRuns]:
    spool = SpooledRuns()
    batches = _batches(map(spool.add, runs))
    first = list(islice(batches, _MIN_BATCHES))
    done = parallel_map(partial(_profile, profiler), chain(first, batches), len(first) == _MIN_BATCHES)
    profiles = []
    shared = cache(lambda move: Move(move.kind, Redactor().text(move.target)))  # equal moves share memory
    for place, profile in enumerate(chain.from_iterable(done)):
        profile.place = place
        profile.moves = list(map(shared, profile.moves))
        profiles.append(profile)
    return profiles, spool


def _batches(packed_runs: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch = []
    size = 0
    for packed in packed_runs:
        batch.append(packed)
        size += len(packed)
        if size >= _BATCH:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _profile(profiler: Profiler, batch: list[bytes]) -> list[Profile]:
    profiles = [profiler.profile(unpack(packed)) for packed in batch]
    shared: dict[Move, Move] = {}  # a move is slow to pickle, so equal ones go back as one
    for profile in profiles:
        profile.moves = list(map(shared.setdefault, profile.moves, profile.moves))
    return profiles


def unpack(packed: bytes) -> RecordedRun:
    run: RecordedRun = pickle.loads(zstandard.decompress(packed))
    return run


def parallel_map(work: Callable[[Job], Done], jobs: Iterable[Job], worthwhile: bool) -> Iterator[Done]:
    """Like `map`. Workers take seconds to start, so the caller says whether that is `worthwhile`."""
    if not worthwhile:
        return (_without_gc(work, job) for job in jobs)
    parallel = Parallel(min(cpu_count(), _MAX_WORKERS), return_as="generator")
    environment = dict(os.environ)
    done: Iterator[Done] = parallel(delayed(_in_worker)(work, job, environment) for job in jobs)
    return done


def _in_worker(work: Callable[[Job], Done], job: Job, environment: Mapping[str, str]) -> Done:
    # Workers are reused, and redaction must know of a key that was set after they started.
    os.environ.update(environment)
    return _without_gc(work, job)


def _without_gc(work: Callable[[Job], Done], job: Job) -> Done:
    """A job allocates many small objects, and garbage collection would take a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return work(job)
    finally:
        if was_enabled:
            gc.enable()
