"""Recorded runs, in whatever format they come. docs/formats.md describes each."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from guardrail.errors import InputError
from guardrail.trajectory.readers import harbor
from guardrail.trajectory.readers.fields import warn
from guardrail.trajectory.readers.files import OnBroken, log_names_in, runs_in
from guardrail.trajectory.readers.labels import Labeller, read_labels
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.step import Kind
from guardrail.trajectory.unknown_tools import ADVICE, UnknownTools, suggestion
from guardrail.util.text import count, quote

__all__ = ["checking_tools", "read_labels", "read_log", "read_runs"]

Where = str | os.PathLike[str]

_INSTANCE = re.compile(r"[A-Za-z0-9][\w.-]{0,60}__[\w.-]{1,80}-\d{1,7}(?=$|\.)")  # owner__repository-123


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
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    places = [Path(path) for path in paths]
    for place in places:  # a mistyped last path should not wait for all the others to be read
        if not os.path.exists(place):
            raise InputError("no such file or folder", place)
    labeller = None if labels is None else Labeller(labels)
    runs = _runs_at(places, skip_broken)
    if tools is not None:
        runs = checking_tools(runs, tools, irreversible)
    for run in runs:
        if labeller:
            labeller.label(run)
        yield run
    if labeller:
        labeller.report()


def _runs_at(places: list[Path], skip_broken: bool) -> Iterator[RecordedRun]:
    skipped = 0

    def on_broken(error: InputError) -> None:
        nonlocal skipped
        if not skip_broken:
            raise error
        skipped += 1
        warn(f"passed over: {error.cause}", error.file, error.line)

    reader = _RunReader(on_broken)
    for place in places:
        skipped = 0
        named = not place.is_dir()
        logs = [place] if named else [Path(name) for name in log_names_in(place)]
        try:
            yield from reader.runs_in_logs(logs, named)
        except InputError as error:
            error.args = (f"{error} (--skip-broken passes over it)",)
            raise
        if not skipped and not any(reader.held_runs.get(log.resolve()) for log in logs):
            raise InputError("holds no runs in any known format", place)


def read_log(path: Path, named: bool, on_broken: OnBroken) -> Iterator[RecordedRun]:
    """The runs in one of the paths that `files.log_names_in` finds.

    Args:
        path: A file, or a folder that holds one run.
        named: The user named it, so it must hold runs.
        on_broken: Takes the error for each part that cannot be read.
    """
    return _RunReader(on_broken).runs_in_logs([path], named)


class _RunReader:
    """Reads each file once, and gives each run its id and its task."""

    def __init__(self, on_broken: OnBroken):
        self.held_runs: dict[Path, bool] = {}  # for each file and trial that has been read
        self._on_broken = on_broken
        self._agents: dict[object, tuple[str | None, str | None]] = {}  # the logs' names, by Harbor's
        self._trial_of = cache(harbor.trial_of)  # it looks at the disk, and one file may hold many runs
        self._ids = Counter[str]()
        self._warned_of_ids = False

    def runs_in_logs(self, logs: list[Path], named: bool) -> Iterator[RecordedRun]:
        trials = []
        for log in logs:
            if harbor.is_trial(log):
                trials.append(log)
                yield from self._named(self._trial(log))
            else:
                yield from self._named(self._file(log, named))
        # These come last, to take their agent's name from the trials that have a log.
        for trial in trials:
            yield from self._named(self._trial_without_log(trial))

    def _file(self, path: Path, named: bool = False) -> Iterator[RecordedRun]:
        if (real := path.resolve()) in self.held_runs:
            return
        self.held_runs[real] = False
        for run in runs_in(path, named, self._on_broken):
            self.held_runs[real] = True
            run.source = str(path)
            yield run

    def _trial(self, trial: Path) -> Iterator[RecordedRun]:
        if (real := trial.resolve()) in self.held_runs:
            return
        steps = harbor.steps_of(trial)
        runs: list[RecordedRun] = []
        for step in steps:
            for log in harbor.logs_of(step):
                runs += self._file(log)
                if self.held_runs[log.resolve()]:
                    self.held_runs[real] = True
                    break
        if runs and steps != [trial]:
            runs = [harbor.joined(runs)]
            runs[0].source = str(trial)
        for run in runs:
            self._agents[real.parent, harbor.agent_of(trial)] = run.agent, run.model
            yield run

    def _trial_without_log(self, trial: Path) -> Iterator[RecordedRun]:
        """A trial that timed out often leaves only its reward. Leaving it out would raise the pass rate."""
        if (real := trial.resolve()) in self.held_runs:
            return
        run = RecordedRun([], source=str(trial))
        names = harbor.agent_of(trial)
        run.agent, run.model = self._agents.get((real.parent, names), names)
        harbor.add_trial(run, real)
        self.held_runs[real] = run.success is not None
        if run.success is None:
            warn("left out: this trial has neither a log nor a reward", trial)
        else:
            yield run

    def _named(self, runs: Iterator[RecordedRun]) -> Iterator[RecordedRun]:
        try:
            for run in runs:
                if not run.guarded:
                    self._add_task(run, Path(run.source))
                self._add_id(run)
                yield run
        except InputError as error:
            self._on_broken(error)

    def _add_task(self, run: RecordedRun, source: Path) -> None:
        if trial := self._trial_of(source):
            harbor.add_trial(run, trial)
        if run.task_id:
            return
        # Harnesses name a run's file or folder after its SWE-bench instance.
        if found := _INSTANCE.match(source.name) or _INSTANCE.match(source.resolve().parent.name):
            run.task_id = found[0]

    def _add_id(self, run: RecordedRun) -> None:
        given = run.run_id
        if not given:  # the same wherever the file is, and however it is packed or laid out
            content = json.dumps([run.messages, run.trial], sort_keys=True)
            run.run_id = f"{run.task_id or 'run'}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"
        self._ids[run.run_id] += 1
        times = self._ids[run.run_id]
        if times > 1 and not given:
            run.run_id += f"-{times}"
        elif times > 1 and not self._warned_of_ids:
            warn(f"more than one run has the id {quote(given)}; each is counted", run.source)
            self._warned_of_ids = True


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
