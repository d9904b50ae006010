"""Run an experiment or resume one: find the jobs that are left, and run them in threads or on a cluster."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from guardrail import __version__
from guardrail.agent.model import Model
from guardrail.errors import GuardrailError, InputError
from guardrail.experiments import grading
from guardrail.experiments.answer import Answer
from guardrail.experiments.functions import users_function
from guardrail.experiments.pairing import run_job
from guardrail.experiments.plan import ExperimentPlan, Source, load_plan
from guardrail.experiments.sandbox import Sandbox
from guardrail.experiments.sites import mini_config, sandbox_for
from guardrail.experiments.store import Store, TrialResult, TrialRow, open_store
from guardrail.experiments.summary import summarise
from guardrail.experiments.tasks import ExperimentTask
from guardrail.experiments.trials import Job
from guardrail.trajectory.messages import Json
from guardrail.trajectory.readers import Where
from guardrail.util.log import each_warning_once
from guardrail.util.text import first_few

Slot = tuple[ExperimentTask, int]  # a task, and the number of its trial
Progress = Callable[[Iterator[None], str, int], Iterable[None]]  # of the jobs, a title and their number

MAX_FIRST_ERRORS = 8  # jobs that may end in errors before any trial has worked
_WARNED_ON_WORKER: set[str] = set()


@dataclass(frozen=True)
class Schedule:
    plan: ExperimentPlan
    store: Store
    playback: Store | None = None
    regrade: bool = False  # grade every stored artifact again, and run no agent

    def rows(self, task: ExperimentTask, number: int) -> dict[str, TrialRow]:
        """The rows of this trial, for the arms that have run."""
        found = (self.store.rows.get((task.id, number, arm)) for arm in self.plan.experiment.arms)
        return {row.trial.arm: row for row in found if row and row.sha256}

    def left(self) -> list[Slot]:
        """Every task once before any task twice, so that an interrupted experiment is a smaller one."""
        experiment = self.plan.experiment
        slots = ((task, number) for number in range(1, experiment.trials + 1) for task in self.plan.tasks)
        if self.regrade:
            return [slot for slot in slots if self.rows(*slot)]
        arms = len(experiment.arms)
        return [slot for slot in slots if sum(bool(row.graded) for row in self.rows(*slot).values()) < arms]

    def job(self, task: ExperimentTask, number: int) -> Job:
        stored = {}
        known = self.rows(task, number)
        artifacts = (self.store.path("artifacts", row, row.owner) for row in known.values())
        if not self.regrade and not all(map(Path.exists, artifacts)):
            known = {}
        for arm, row in known.items():
            artifact = self.store.artifact(row)
            gradable = grading.can_grade_again(task, artifact)
            if self.regrade and gradable:
                stored[arm] = TrialResult(replace(row, graded=None), artifact)
            elif self.regrade or row.graded or gradable:
                stored[arm] = TrialResult(row, artifact, self.store.recording(row))
        if not self.regrade and not self._can_pair(stored):
            stored = {}
        replies: dict[str, dict[str, Json]] = {}
        if self.playback:
            for arm in self.plan.experiment.arms:
                replies[arm] = {}
                played = self.playback.rows.get((task.id, number, arm))
                if played and (recording := self.playback.recording(played)):
                    replies[arm] = recording.replies
        return Job(
            self.plan.experiment, self.plan.classifiers, task, number, stored, replies, not self.regrade
        )

    def _can_pair(self, stored: dict[str, TrialResult]) -> bool:
        """Whether the arms that are left to run can share their steps with those that are `stored`."""
        for arm in self.plan.experiment.arms:
            leads = self.plan.experiment.leader_of(arm)
            if leads in stored and arm not in stored:
                recording = stored[leads].recording
                if not recording or recording.redacted:
                    return False
            elif leads and leads not in stored and arm in stored:
                return False
        return True

    def keep(self, result: TrialResult) -> None:
        row = result.row
        if result.artifact:
            self.store.update_inputs(self.plan.inputs)
        trial = replace(row.trial, success=grading.success(row, self.plan.experiment.graders))
        self.store.add(replace(result, row=replace(row, trial=trial)))

    def run(self, slots: Sequence[Slot], workers: "_Workers") -> Iterator[None]:
        """Give `workers` the job of each slot, and store the results. Yields as each job ends."""
        waiting = iter(slots)
        running: set[Future[list[TrialResult]]] = set()
        while True:
            for slot in islice(waiting, max(workers.room() - len(running), 0)):
                running.add(workers.start(self.job(*slot)))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                for result in future.result():
                    self.keep(result)
                yield


class _Workers(NamedTuple):
    start: Callable[[Job], Future[list[TrialResult]]]
    room: Callable[[], int]  # how many jobs to have under way


@contextmanager
def _threads(schedule: Schedule, sandbox: Sandbox, jobs: int) -> Iterator[_Workers]:
    """A trial waits on its model and its commands, so threads are enough."""

    def work(job: Job) -> list[TrialResult]:
        for result in run_job(job, sandbox):
            schedule.keep(result)  # at once, so that an interrupt loses nothing that was paid for
        return []

    with ThreadPoolExecutor(jobs, "guardrail-trial") as pool, each_warning_once(set()):
        try:
            yield _Workers(lambda job: pool.submit(work, job), lambda: jobs)
        finally:
            sandbox.cancel()


@contextmanager
def _cluster(plan: ExperimentPlan, address: str, isolated: bool) -> Iterator[_Workers]:
    """The workers of a Dask cluster, which may have no access to this disk."""
    try:
        import cloudpickle
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'dask[distributed]'") from None
    try:
        client: Any = Client(address, set_as_default=False, timeout=10)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from None

    with client:
        try:
            client.wait_for_workers(1, timeout=60)
        except TimeoutError:
            raise InputError(f"the Dask scheduler at {address} has no workers") from None
        for module in {module for module in plan.modules.values() if module.parent == plan.folder}:
            client.upload_file(str(module))
        executor = client.get_executor(pure=False)
        try:
            yield _Workers(
                # As bytes, so that the scheduler need not import the user's modules.
                lambda job: executor.submit(_on_worker, cloudpickle.dumps(job), isolated),
                lambda: 2 * sum(client.nthreads().values()) or 1,
            )
        except KilledWorker:
            raise GuardrailError("a trial killed each worker that ran it; see the workers' logs") from None
        finally:
            executor.shutdown(wait=False)


def _on_worker(pickled: bytes, isolated: bool) -> list[TrialResult]:
    try:
        job: Job = pickle.loads(pickled)
        sandbox = sandbox_for(job.experiment, isolated)
        sandbox.require()
        for function in job.experiment.functions.values():
            users_function(function)  # its module may register names
        with each_warning_once(_WARNED_ON_WORKER):
            return list(run_job(job, sandbox))
    except Exception as error:
        raise GuardrailError(f"on a worker: {type(error).__name__}: {error}") from None


def ab(
    experiment: Source,
    out: Where | None = None,
    *,
    jobs: int = 4,
    scheduler: str | None = None,
    sandbox: bool = True,
    playback: Where | None = None,
    regrade: bool = False,
    labels: Sequence[Where] = (),
    update_goldens: bool = False,
    export_review: Where | None = None,
    allow_outdated: bool = True,
    progress: Progress = lambda jobs, title, total: jobs,
) -> Answer:
    """Run or resume an experiment, and compare its arms.

    Args:
        experiment: A YAML file, or a mapping with the keys of one.
        out: The folder of results. By default, the file's name with `.results`.
        jobs: How many trials run at once.
        scheduler: The address of a Dask cluster to run them on.
        sandbox: False runs the model's commands without the sandbox.
        playback: Earlier results whose recorded replies are used in place of the model.
        regrade: Grade the stored artifacts again, and run no agent.
        labels: Review sheets or SWE-bench reports to import grades from.
        update_goldens: Write the golden files from the control's first trial.
        export_review: Where to write a CSV for a person to grade.
        allow_outdated: Report finished results even if what they ran with has changed since.
        progress: Wraps the jobs as they end, given a title and their number.
    """
    if out:
        folder = Path(out)
    elif isinstance(experiment, Mapping):
        folder = Path(f"{experiment.get('name') or 'experiment'}.results")
    else:
        folder = Path(experiment).with_suffix(".results")
    has_results = (folder / "trials.jsonl").exists()
    regrade = regrade or bool(labels)
    only_reports = (
        has_results and allow_outdated and not (regrade or playback or update_goldens or export_review)
    )
    plan = load_plan(experiment, only_reports)
    if only_reports and (stored := _report_only(plan, Store(folder))):
        return stored
    notes = []
    if regrade and not Store(folder).rows:
        raise InputError("holds no trials to grade; run the experiment first", folder)
    recorded = None
    if playback and not (recorded := Store(Path(playback))).rows:
        raise InputError("holds no results to play back", playback)
    with open_store(folder, plan.fingerprint()) as store:
        if changed := first_few(plan.changed_inputs(store.inputs), 5):
            cause = f"packages or files have changed since these results ({changed})"
            if not allow_outdated or (not regrade and Schedule(plan, store).left()):
                raise InputError(f"{cause}; change it back, or give a new folder with --out", folder)
            notes.append(f"No trial was run, although {cause}. To run them again, give a new --out.")
        if update_goldens:
            _work(Schedule(plan, store, recorded, regrade), jobs, scheduler, sandbox, progress)
            notes += [f"Wrote {path}." for path in grading.update_goldens(plan, store)]
            plan = load_plan(experiment)
            regrade = True
        graders = plan.experiment.graders
        fingerprints = {task.id: grading.fingerprint(graders, task) for task in plan.tasks}
        stale = any(row.graded not in (None, fingerprints[row.trial.task]) for row in store.rows.values())
        if stale and not regrade:
            cause = "the graders or the hidden files have changed; --regrade renews the grades"
            raise InputError(cause, folder)
        runs_graders = stale or not labels  # importing alone need not pay a rubric's model again
        notes += _check_artifacts(store, needs_results=regrade and runs_graders and bool(graders.function))
        schedule = Schedule(plan, store, recorded, regrade)
        for row in grading.imported(store, [Path(file) for file in labels]):
            schedule.keep(TrialResult(row))
        if runs_graders:
            _work(schedule, jobs, scheduler, sandbox, progress)
        if plan.tasks[0].instance:
            grading.write_predictions(store)
        if export_review:
            grading.export_sheet(plan, store, Path(export_review))
        return summarise(plan, store, notes)


def _report_only(plan: ExperimentPlan, store: Store) -> Answer | None:
    """The answer of results that cannot be resumed: their tasks are gone, or a preset has changed."""
    fingerprint = plan.fingerprint()
    excused = []
    notes = []
    if not plan.tasks:
        excused += ["tasks", "fields of the tasks", "images"]
        notes.append(
            f"The tasks are not at {plan.experiment.tasks.path}, so only stored trials are reported."
        )
    same_arms = {arm for _, _, arm in store.rows} == set(plan.experiment.arms)
    upgraded = store.release != __version__ and store.fingerprint.get("arms") != fingerprint["arms"]
    if upgraded and same_arms and not Schedule(plan, store).left():
        excused.append("arms")
        notes.append(
            "Another release of guardrail ran these trials, and the arms have changed since, perhaps only in"
            " a preset. The figures are of the arms as they were, and the descriptions are of today's. To run"
            " today's, give a new --out."
        )
    if not excused:
        return None
    store.require(fingerprint, but=excused)
    return summarise(plan, store, notes)


def _work(schedule: Schedule, jobs: int, scheduler: str | None, isolated: bool, progress: Progress) -> None:
    if not (slots := schedule.left()):
        return
    if scheduler:
        opened = _cluster(schedule.plan, scheduler, isolated)
    else:
        sandbox = sandbox_for(schedule.plan.experiment, isolated)
        sandbox.require()
        _require_models(schedule)
        opened = _threads(schedule, sandbox, jobs)
    title = "Grading" if schedule.regrade else "Trials"
    with opened as workers:
        for done, _ in enumerate(progress(schedule.run(slots, workers), title, len(slots)), 1):
            if done == min(MAX_FIRST_ERRORS, len(slots)):
                rows = list(schedule.store.rows.values())
                if not any(row.graded for row in rows):
                    error = next(row.trial.error for row in rows if row.trial.error)
                    raise GuardrailError(f"no trial has worked; once this is fixed, run it again: {error}")


def _require_models(schedule: Schedule) -> None:
    experiment = schedule.plan.experiment
    if rubric := experiment.graders.rubric:
        Model(rubric.model, rubric.base_url).connect()
    if schedule.regrade:
        return
    if experiment.agent.kind == "mini-swe-agent" or schedule.plan.tasks[0].instance:
        mini_config("mini.yaml")
    for agent in map(experiment.agent_of, experiment.arms):
        if agent.model and agent.kind in ("shell", "write-function") and not schedule.playback:
            Model(agent.model, agent.base_url).connect()
        if schedule.playback and (agent.command or not agent.model):
            raise InputError(
                "only replies that came through `trial.ask` can be played back", schedule.plan.file
            )


def _check_artifacts(store: Store, needs_results: bool) -> Iterator[str]:
    """Raise if one was changed, or lacks what a function must grade. Yields a note if some are missing."""
    owned = [row for row in store.rows.values() if row.owner == row.trial.arm]
    present = [row for row in owned if store.path("artifacts", row).exists()]
    for row in present:
        artifact = store.artifact(row)
        if needs_results and grading.lacks_result(artifact):
            cause = "the agent returned more than plain JSON, so its results were not stored to grade again"
            raise InputError(f"{cause}; run the experiment again with a new --out", store.folder)
    if absent := len(owned) - len(present):
        yield f"{absent:,} artifacts are missing, so their grades still count, but cannot be checked by hash."
