"""Recorded runs, in whatever format they come. docs/formats.md describes each."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.readers import harbor
from guardrail.trajectory.readers.fields import warn
from guardrail.trajectory.readers.files import Skip, logs_in, runs_in
from guardrail.trajectory.readers.labels import Labeller, read_labels
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Kind
from guardrail.trajectory.unknown_tools import ADVICE, UnknownTools, suggestion
from guardrail.util.text import count, quote

__all__ = ["checking_tools", "read_labels", "read_log", "read_runs"]

Where = str | os.PathLike[str]


def read_runs(
    paths: Where | Iterable[Where],
    labels: Where | None = None,
    *,
    skip_broken: bool = False,
    tools: Mapping[str, Kind] | None = None,
    irreversible: Sequence[str] = (),
) -> Iterator[RecordedRun]:
    """Read recorded runs, one at a time.

    A folder is read depth first, in the order of its names, and a file that is reached twice counts once.
    Warnings go to standard error, through the logger `guardrail.readers` of Python's `logging`.

    Args:
        paths: Files and folders, in any format of docs/formats.md.
        labels: A SWE-bench report or a CSV of labels, which override the logs' own.
        skip_broken: Pass over a broken file or run with a warning, in place of an error.
        tools: The kinds of your own tools, if the runs are to be scored. With it, even if it is empty,
            you get one warning about the runs in which most calls are of unknown kind.
        irreversible: Patterns of tools that cannot be undone. That warning counts them as known.
    """
    places = [Path(paths)] if isinstance(paths, str | os.PathLike) else [Path(path) for path in paths]
    for place in places:  # a mistyped last path should not wait for all the others to be read
        if not os.path.exists(place):
            raise InputError("no such file or folder", place)
    labeller = None if labels is None else Labeller(labels)
    reader = _RunReader(skip_broken)
    runs = (run for place in places for run in reader.runs_at(place))
    for run in runs if tools is None else checking_tools(runs, tools, irreversible):
        if labeller:
            labeller.label(run)
        yield run
    if labeller:
        labeller.report()


def read_log(path: Path, named: bool, on_broken: Skip) -> Iterator[RecordedRun]:
    """The runs in one of the paths that `folders.logs_in` finds.

    Args:
        path: A file, or a folder that holds one run.
        named: The user named it, so it must hold runs.
        on_broken: Takes the error for each part that cannot be read.
    """
    return _RunReader(skip_broken=True, on_broken=on_broken).runs_in_log(path, named)


class _RunReader:
    """Reads each file once, names its runs, and decides what a broken one does."""

    def __init__(self, skip_broken: bool, on_broken: Skip | None = None):
        self._skip_broken = skip_broken
        self._skipped = 0
        self._broken = on_broken or self._warn_or_raise
        self._namer = Namer()
        self._held_runs: dict[Path, bool] = {}  # for each file and trial that has been read
        self._agents: dict[object, tuple[str | None, str | None]] = {}  # the logs' names, by Harbor's

    def runs_at(self, place: Path) -> Iterator[RecordedRun]:
        named = not place.is_dir()
        skipped_before = self._skipped
        paths: list[Path] = []
        for path in [place] if named else logs_in(place):
            paths.append(path)
            runs = self._trial(path) if harbor.is_trial(path) else self._file(path, named)
            yield from self._named(runs)
        # These come last, to take their agent's name from the trials that have a log.
        for trial in filter(harbor.is_trial, paths):
            yield from self._named(self._trial_without_log(trial))
        if self._skipped == skipped_before and not any(self._held_runs.get(path.resolve()) for path in paths):
            raise InputError("holds no runs in any known format", place)

    def runs_in_log(self, path: Path, named: bool) -> Iterator[RecordedRun]:
        if harbor.is_trial(path):
            yield from self._named(self._trial(path))
            yield from self._named(self._trial_without_log(path))
        else:
            yield from self._named(self._file(path, named))

    def _named(self, runs: Iterator[RecordedRun]) -> Iterator[RecordedRun]:
        try:
            for run in runs:
                self._namer.name(run)
                yield run
        except InputError as error:
            self._broken(error)

    def _file(self, path: Path, named: bool = False) -> Iterator[RecordedRun]:
        if (real := path.resolve()) in self._held_runs:
            return
        self._held_runs[real] = False
        for run in runs_in(path, named, self._broken if self._skip_broken else None):
            self._held_runs[real] = True
            run.source = str(path)
            yield run

    def _trial(self, trial: Path) -> Iterator[RecordedRun]:
        if (real := trial.resolve()) in self._held_runs:
            return
        steps = harbor.steps_of(trial)
        runs = list[RecordedRun]()
        for step in steps:
            for log in harbor.logs_of(step):
                runs += self._file(log)
                if self._held_runs[log.resolve()]:
                    self._held_runs[real] = True
                    break
        if runs and steps != [trial]:
            runs = [harbor.joined(runs)]
            runs[0].source = str(trial)
        for run in runs:
            self._agents[real.parent, harbor.agent_of(trial)] = run.agent, run.model
            yield run

    def _trial_without_log(self, trial: Path) -> Iterator[RecordedRun]:
        """A trial that timed out often leaves only its reward. Leaving it out would raise the pass rate."""
        if (real := trial.resolve()) in self._held_runs:
            return
        run = RecordedRun([], source=str(trial))
        names = harbor.agent_of(trial)
        run.agent, run.model = self._agents.get((real.parent, names), names)
        self._held_runs[real] = False
        harbor.add_trial(run, real)
        if run.success is None:
            warn("left out: this trial has neither a log nor a reward", trial)
            return
        self._held_runs[real] = True
        yield run

    def _warn_or_raise(self, error: InputError) -> None:
        if not self._skip_broken:
            error.args = (f"{error} (--skip-broken passes over it)",)
            raise error
        self._skipped += 1
        warn(f"passed over: {error.cause}", error.file, error.line)


_INSTANCE = re.compile(r"[A-Za-z0-9][\w.-]{0,60}__[\w.-]{1,80}-\d{1,7}(?=$|\.)")  # owner__repository-123


class Namer:
    """Names the runs of one reading."""

    def __init__(self) -> None:
        self._seen = Counter[str]()
        self._warned = False

    def name(self, run: RecordedRun) -> None:
        source = Path(run.source)
        if not run.guarded and (trial := harbor.trial_of(source)):
            harbor.add_trial(run, trial)
        if not run.guarded and not run.task_id:
            run.task_id = _task_in(source)
        given = run.run_id
        run.run_id = given or _from_content(run)
        self._seen[run.run_id] += 1
        if (count := self._seen[run.run_id]) == 1:
            return
        if not given:
            run.run_id += f"-{count}"
        elif not self._warned:
            warn(f"more than one run has the id {quote(given)}; each is counted", source)
            self._warned = True


def _from_content(run: RecordedRun) -> str:
    """The same wherever the file is, and however it is packed or laid out."""
    content = json.dumps([run.messages, run.trial], sort_keys=True)
    return f"{run.task_id or 'run'}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"


def _task_in(source: Path) -> str | None:
    """Harnesses name a run's file or folder after its SWE-bench instance."""
    found = _INSTANCE.match(source.name) or _INSTANCE.match(source.resolve().parent.name)
    return found[0] if found else None


def checking_tools(
    runs: Iterable[RecordedRun], tools: Mapping[str, Kind], irreversible: Sequence[str] = ()
) -> Iterator[RecordedRun]:
    """Pass `runs` on, and then warn once of those in which most calls have no kind, even given `tools`."""
    affected = 0
    kinds = dict[str, Kind]()
    for run in runs:
        calls = UnknownTools(run.tools_with(tools), irreversible=irreversible)
        calls.add_messages(run.messages)
        if calls.worth_a_warning(ended=True):
            affected += 1
            kinds |= calls.kinds
        yield run
    if affected:
        warn(f"in {count(affected, 'run')}, {ADVICE}\n{suggestion(kinds, irreversible)}")
