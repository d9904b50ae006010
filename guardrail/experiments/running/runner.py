"""Run an experiment, or go on with one."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from guardrail.errors import GuardrailError, InputError
from guardrail.experiments.agents.mini import mini_config
from guardrail.experiments.agents.model import Model
from guardrail.experiments.grading import graders, review, upkeep
from guardrail.experiments.plan import Plan, Source, load_plan
from guardrail.experiments.records import Result
from guardrail.experiments.results.answer import Answer
from guardrail.experiments.running.job import sandbox_for
from guardrail.experiments.running.schedule import Schedule
from guardrail.experiments.running.summary import summarise
from guardrail.experiments.store import Store, open_store

Place = str | os.PathLike[str]
Progress = Callable[[Iterator[None], str, int], Iterable[None]]  # of the jobs, a title and their number

HOPELESS = 8  # jobs that may end in errors before any trial has worked


def ab(
    experiment: Source,
    out: Place | None = None,
    *,
    jobs: int = 4,
    scheduler: str | None = None,
    sandbox: bool = True,
    playback: Place | None = None,
    regrade: bool = False,
    labels: Sequence[Place] = (),
    update_goldens: bool = False,
    export_review: Place | None = None,
    progress: Progress = lambda jobs, title, total: jobs,
) -> Answer:
    """Compare the arms of an experiment, given as a YAML file or as a mapping with the keys of one."""
    plan, notes = load_plan(experiment), []
    folder, regrade = plan.results(out), regrade or bool(labels)
    if regrade and not Store(folder).rows:
        raise InputError("holds no trials to grade; run the experiment first", folder)
    recorded = Store(Path(playback)) if playback else None
    if recorded and not recorded.rows:
        raise InputError("holds no results to play back", playback)
    with open_store(folder, plan.fingerprint()) as store:
        if update_goldens:
            _work(Schedule(plan, store, recorded, regrade), jobs, scheduler, sandbox, progress)
            notes += [f"Wrote {path}." for path in upkeep.update_goldens(plan, store)]
            plan, regrade = load_plan(experiment), True
        if (stale := _has_stale_verdicts(plan, store)) and not regrade:
            raise InputError(
                "the graders or the hidden files have changed; --regrade renews the verdicts", folder
            )
        _check_artifacts(store, notes)
        schedule = Schedule(plan, store, recorded, regrade)
        for row in review.imported(store, [Path(file) for file in labels]):
            schedule.keep(Result(row))
        if stale or not labels:  # importing alone need not pay a rubric's model again
            _work(schedule, jobs, scheduler, sandbox, progress)
        if plan.tasks[0].instance:
            review.write_predictions(store)
        if export_review:
            review.export_sheet(plan, store, Path(export_review))
        return summarise(plan, store, notes)


def _work(schedule: Schedule, jobs: int, scheduler: str | None, isolated: bool, progress: Progress) -> None:
    if not (slots := schedule.left()):
        return
    if scheduler:
        running = schedule.on_cluster(slots, isolated, scheduler)
    else:
        (sandbox := sandbox_for(schedule.plan.experiment, isolated)).require()
        _require_models(schedule)
        running = schedule.in_threads(slots, sandbox, jobs)
    with warnings.catch_warnings(), closing(running):
        warnings.filterwarnings("ignore", module="joblib")  # its advice to programmers who end a loop early
        for done, _ in enumerate(
            progress(running, "Grading" if schedule.regrade else "Trials", len(slots)), 1
        ):
            if done == min(HOPELESS, len(slots)):
                rows = list(schedule.store.rows.values())
                if not any(row.graded for row in rows):
                    error = next(row.trial.error for row in rows if row.trial.error)
                    raise GuardrailError(f"no trial has worked; once this is mended, run it again: {error}")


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
        if schedule.playback and not agent.model:
            raise InputError(
                "only replies that came through `trial.ask` can be played back", schedule.plan.file
            )


def _has_stale_verdicts(plan: Plan, store: Store) -> bool:
    now = {task.id: graders.fingerprint(plan.experiment.graders, task) for task in plan.tasks}
    return any(row.graded not in (None, now[row.trial.task]) for row in store.rows.values())


def _check_artifacts(store: Store, notes: list[str]) -> None:
    owned = [row for row in store.rows.values() if row.owner == row.trial.arm]
    present = [row for row in owned if store.path("artifacts", row).exists()]
    for row in present:
        store.artifact(row)
    if absent := len(owned) - len(present):
        notes.append(f"{absent:,} artifacts are missing, so their verdicts could not be checked by hash.")
