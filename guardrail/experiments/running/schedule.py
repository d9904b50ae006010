"""Which jobs are left, and running them: in threads here, or on a Dask cluster."""

import importlib.util
import threading
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

import joblib

from guardrail.errors import InputError
from guardrail.experiments.grading import graders
from guardrail.experiments.plan import Plan
from guardrail.experiments.records import Result, Row
from guardrail.experiments.running.job import Job
from guardrail.experiments.running.pairing import run_job
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import Store
from guardrail.experiments.tasks.loading import Task

Slot = tuple[Task, int]


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    store: Store
    playback: Store | None = None
    regrade: bool = False  # grade every stored artifact again, and run no agent

    def rows(self, task: Task, number: int) -> dict[str, Row]:
        """Of the arms that have run."""
        found = (self.store.rows.get((task.id, number, arm)) for arm in self.plan.experiment.arms)
        return {row.trial.arm: row for row in found if row and row.sha256}

    def left(self) -> list[Slot]:
        """Every task once before any task twice, so that an interrupted experiment is a smaller one."""
        experiment = self.plan.experiment
        slots = ((task, number) for number in range(1, experiment.trials + 1) for task in self.plan.tasks)
        if self.regrade:
            return [slot for slot in slots if self.rows(*slot)]
        return [
            s for s in slots if sum(bool(r.graded) for r in self.rows(*s).values()) < len(experiment.arms)
        ]

    def job(self, task: Task, number: int) -> Job:
        store, stored, known = self.store, {}, self.rows(task, number)
        leaders = map(self.plan.experiment.leader_of, self.plan.experiment.arms)
        needed = [store.path("artifacts", row, row.owner) for row in known.values()]
        needed += [store.path("recordings", known[arm]) for arm in leaders if arm and arm in known]
        if not self.regrade and not all(path.exists() for path in needed):
            known = {}  # the arms that are left could not be paired with what has gone
        for arm, row in known.items():
            row = replace(row, graded=None) if self.regrade else row
            stored[arm] = Result(row, store.artifact(row), None if self.regrade else store.recording(row))
        replies = None
        if recorded := self.playback:
            rows = (recorded.rows.get((task.id, number, arm)) for arm in self.plan.experiment.arms)
            replies = {
                row.trial.arm: kept.replies for row in rows if row and (kept := recorded.recording(row))
            }
        return Job(
            self.plan.experiment, self.plan.classifiers, task, number, stored, replies, not self.regrade
        )

    def keep(self, result: Result) -> None:
        row = result.row
        trial = replace(row.trial, success=graders.success(row, self.plan.experiment.graders))
        self.store.add(replace(result, row=replace(row, trial=trial)))

    def in_threads(self, slots: Sequence[Slot], sandbox: Sandbox, jobs: int) -> Generator[None, None, None]:
        """A trial waits on its model and its commands, so threads are enough. Yields as each job ends."""
        free = threading.Semaphore(jobs)

        def work(slot: Slot) -> None:
            with free:
                sandbox.stop_if_cancelled()
                for result in run_job(self.job(*slot), sandbox):
                    self.keep(result)

        parallel = joblib.Parallel(jobs, backend="threading", return_as="generator_unordered", batch_size=1)
        try:
            yield from parallel(joblib.delayed(work)(slot) for slot in slots)
        finally:
            sandbox.cancel()
            for _ in range(jobs):  # until each job has cleared up after itself
                free.acquire()
            free.release(jobs)

    def on_cluster(self, slots: Sequence[Slot], isolated: bool, address: str) -> Generator[None, None, None]:
        if not importlib.util.find_spec("distributed"):
            raise InputError("--scheduler needs Dask: pip install 'dask[distributed]'")
        from guardrail.experiments.running.cluster import run_jobs

        module = self.plan.module
        beside = module if module and module.parent == self.plan.folder else None
        for results in run_jobs((self.job(*slot) for slot in slots), address, isolated, beside):
            for result in results:
                self.keep(result)
            yield
