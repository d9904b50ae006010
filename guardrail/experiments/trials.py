"""Run one trial: set up its files and its guard, let the agent work, and record what came of it."""

import json
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from functools import reduce
from hashlib import sha256
from pathlib import Path
from typing import Any

from guardrail import Guard, Intervention, Reading, Run, Stepped, loop
from guardrail.agent.model import ContextFull
from guardrail.experiments.agents import BUILT_IN, TrialContext, UserAgent
from guardrail.experiments.definition import Experiment, digest
from guardrail.experiments.figures import Firing, Trial
from guardrail.experiments.functions import call_users
from guardrail.experiments.sandbox import LimitReached, Sandbox
from guardrail.experiments.sites import Site, normalise, open_site
from guardrail.experiments.store import NOT_STORED, Recording, SharedStep, TrialResult, TrialRow, run_id
from guardrail.experiments.tasks import ExperimentTask
from guardrail.monitor.classifier import Classifier
from guardrail.rules.policy import Policy
from guardrail.trajectory.journal import find_journals
from guardrail.trajectory.messages import Json, get, parse_message, to_json, usage_of
from guardrail.util.redaction import Redactor
from guardrail.workspace import prune

GRACE = 2  # seconds for a step to report the command that the time limit ended
# What LangGraph, the OpenAI Agents SDK and pydantic-ai raise at their own limits. The agent failed, and
# counting that as an error would leave the worst runs out of the answer.
_HOST_LIMITS = ("GraphRecursionError", "MaxTurnsExceeded", "UsageLimitExceeded")


@dataclass(frozen=True)
class Job:
    """One trial of one task in every arm: the unit of work that a worker is sent."""

    experiment: Experiment
    classifiers: Mapping[str, Classifier]
    task: ExperimentTask
    number: int
    stored: Mapping[str, TrialResult]  # by arm: those that have run already
    playback: Mapping[str, Mapping[str, Json]]  # by arm: recorded replies; empty unless they are played back
    runs_agents: bool  # False only grades

    def policy_of(self, arm: str, sandbox: Sandbox) -> Policy:
        """That arm's policy for this task."""
        experiment = self.experiment
        policy = experiment.policy_of(arm)
        changes: dict[str, Any] = {}
        if self.task.check and "auto" in policy.checks.values():
            automatic = [name for name, check in policy.checks.items() if check == "auto"]
            changes["check"] = {**policy.checks, **dict.fromkeys(automatic, self.task.check)}
        if experiment.agent.command or experiment.agent.run:  # only the guard can end these at a limit
            lowest = {}
            for name in ("steps", "tokens"):
                limits = getattr(policy.limits, name), getattr(experiment.limits, name)
                lowest[name] = min(filter(None, limits), default=None)
            changes["limits"] = policy.limits.model_copy(update=lowest)
            changes["check_mounts"] = (*policy.check_mounts, *map(str, experiment.mounts))
        if experiment.agent.command:
            changes["check_sandbox"] = sandbox.isolated
        return policy.model_copy(update=changes)


class TrialGuard(Guard):
    """Names and journals the runs that are started with it, and keeps them for the trial's figures."""

    def __init__(self, policy: Policy, classifier: Classifier, name: str, **options: Any):
        super().__init__(policy, classifier=classifier, callback=self._notice)
        self.options = options  # for `watch`, where the agent gives none of its own
        self.runs: list[Run] = []
        self.trouble: tuple[str, int] | None = None  # the first symptom, and its step
        self._name = name

    def watch(self, workspace: Any = None, **options: Any) -> Run:
        name = self._name
        if self.runs:
            name += f"-{len(self.runs) + 1}"
        given = {key: value for key, value in options.items() if value is not None}
        run = super().watch(workspace, **{"run_id": name, **self.options, **given})
        self.runs.append(run)
        return run

    def resume(self, state: Mapping[str, Any], **options: Any) -> Run:
        run = super().resume(state, **options)
        earlier = [index for index, known in enumerate(self.runs) if known.run_id == run.run_id]
        if earlier:
            self.runs[earlier[-1]] = run
        return run

    def close(self) -> None:
        for run in self.runs:
            run.close()
            if self.policy.takes_snapshots:  # nobody will want to undo a rollback in a folder that is gone
                prune(None, None, run.run_id)

    def _notice(self, run: Run, event: Reading | Intervention) -> None:
        if isinstance(event, Reading) and event.symptoms and not self.trouble:
            self.trouble = next(iter(event.symptoms)), run.steps


@dataclass
class Ending:
    """What the trial's guard does not know of the agent's work."""

    outcome: str | None = None  # a limit that was not the guard's
    main: Run | None = None  # the run whose messages and journal are kept; by default the last
    # Figures of the `Trial`, in place of the runs' sums.
    spent: Mapping[str, Any] = field(default_factory=dict)
    recording: Recording | None = None
    shared: int = 0  # steps taken over from the leader
    returned: Any = NOT_STORED


@dataclass
class RunningTrial:
    job: Job
    arm: str
    sandbox: Sandbox
    folder: Path  # the same for every arm, since a shared transcript may name it
    leader: TrialResult | None = None  # an unguarded run, whose steps are reused until a rule acts
    retry: int = 0  # counts the attempts of an arm of plain retries
    journal: bytes | None = None  # kept when the agent raises, too
    retried: int = 0  # requests that had to be made again
    site: Site = field(init=False)
    guard: TrialGuard = field(init=False)

    @property
    def workspace(self) -> Path:
        return self.folder / "workspace"

    def run(self, agent: Callable[["RunningTrial"], Ending]) -> TrialResult:
        job = self.job
        journals = self.folder / "journals"
        policy = job.policy_of(self.arm, self.sandbox)
        name = run_id(job.task.id, job.number, self.arm)
        names = {"journal": journals, "task_id": job.task.id, "tags": {"arm": self.arm, "trial": job.number}}
        self.guard = TrialGuard(policy, job.classifiers[policy.classifier], name, **names)
        with open_site(job.experiment, job.task, self.sandbox, self.workspace) as self.site:
            ended = Ending()
            try:
                ended = agent(self)
            finally:
                self.guard.close()
                main = ended.main or next(reversed(self.guard.runs), None)
                if journals.exists():
                    for file, header in list(find_journals(journals)):
                        if main and header["run_id"] == main.run_id:
                            self.journal = file.read_bytes()
                        file.unlink()
            return self._result(name, main, ended)

    def _result(self, name: str, main: Run | None, ended: Ending) -> TrialResult:
        job = self.job
        patch, files = self.site.work()
        names = {"run_id": name, "task_id": job.task.id, "trial": job.number, "condition": self.arm}
        record = Redactor().json({**names, "messages": to_json(main.messages) if main else []})
        if job.experiment.agent.run:
            record["returned"] = ended.returned is not NOT_STORED
            # The result is stored only if it would come back the same, so that a later grade is true too.
            with suppress(TypeError, ValueError, RecursionError):
                stored = Redactor().json(json.loads(json.dumps(ended.returned)))
                if repr(stored) == repr(ended.returned):
                    record["result"] = stored
        # A SWE-bench patch comes from a sandbox with no keys, and the harness must apply it as it is.
        if not job.task.instance:
            patch = Redactor().text(patch)
        record["patch"] = patch
        record["files"] = {
            path: file and file._replace(text=Redactor().text(file.text)) for path, file in files.items()
        }
        if record["files"] != files:
            record["exact_files"] = digest(files)
        artifact = json.dumps(record, indent=1).encode()

        nothing = Trial(self.arm, job.task.id, job.number, None, kind=job.task.kind, retried=self.retried)
        each_run = [
            replace(
                nothing,
                steps=run.steps,
                tokens=run.tokens,
                cost=run.cost,
                seconds=round(run.elapsed, 3),
                fired=tuple(Firing(made.step, made.rule, made.action) for made in run.interventions),
                estimated=run.estimated,
            )
            for run in self.guard.runs
        ]
        outcome = ended.outcome
        if main and not outcome:
            outcome = f"stopped by {main.stopped_by}" if main.stopped_by else main.outcome
        trial = reduce(Trial.followed_by, each_run or [nothing])
        trial = replace(trial, outcome=outcome or "finished", **ended.spent)
        if self.guard.trouble:
            trial = replace(trial, trouble=self.guard.trouble[0], trouble_step=self.guard.trouble[1])
        usages = [run.usage for run in self.guard.runs]
        row = TrialRow(
            trial,
            owner=self.arm,
            sha256=sha256(artifact).hexdigest(),
            shared=ended.shared,
            output_tokens=sum(usage.output for usage in usages),
            cache_tokens=(sum(usage.cached for usage in usages), sum(usage.cache_write for usage in usages)),
        )
        return TrialResult(row, artifact, ended.recording, self.journal, ended.returned, files)


def run_whole(trial: RunningTrial) -> Ending:
    """The user's function runs the whole agent, under an adapter with the trial's guard."""
    job = trial.job
    function = job.experiment.agent.run
    assert function
    task = job.task.for_user()
    if not job.task.fields:
        task["workspace"] = trial.workspace
    began = time.time()
    ended = Ending()
    try:
        deadline = began + job.experiment.limits.seconds
        ended.returned = trial.sandbox.unless_cancelled(
            lambda: call_users(function, task, trial.guard), deadline
        )
    except LimitReached as limit:
        ended.outcome = str(limit)
    except Exception as error:
        stopped = any(run.stopped for run in trial.guard.runs[-1:])  # some hosts can only stop by raising
        if not stopped:
            if type(error).__name__ not in _HOST_LIMITS:
                raise
            ended.outcome = "the framework's limit"
    ended.spent = {"seconds": round(time.time() - began, 3)}
    return ended


def run_steps(trial: RunningTrial) -> Ending:
    """The guard runs the agent's loop. Until a rule acts, each step is taken over from the trial's leader."""
    job = trial.job
    experiment = job.experiment
    limits = experiment.limits
    settings = experiment.agent_of(trial.arm)
    stream = (trial.retry, None if experiment.paired else trial.arm)
    playback = job.playback.get(trial.arm)
    context = TrialContext(job.task.id, job.number, settings, experiment, trial.site, stream, playback)
    agent = BUILT_IN.get(str(settings.kind), UserAgent)(job.task, trial.site.where, context)
    leader = trial.leader
    recording = Recording(agent.opening())
    if leader and leader.recording:
        recording = leader.recording
    can_lead = not experiment.arms[trial.arm].policy  # only an unguarded run's steps are shared
    steps: list[SharedStep] = []
    ended = Ending()
    run = trial.guard.watch(
        trial.site.where, model=settings.model, history=recording.opening, check_runner=trial.site.check
    )
    context.request = run.request

    def leaders_step(leader: TrialResult) -> SharedStep:
        if len(steps) == len(recording.steps):
            raise LimitReached(leader.row.trial.outcome)
        shared = recording.steps[len(steps)]
        began = time.time()
        trial.site.repeat(shared.effects)
        run.add_elapsed(shared.seconds - (time.time() - began))  # as if it had waited
        ended.shared += 1
        return shared

    def own_step(messages: list[Json]) -> SharedStep:
        if len(steps) >= limits.steps:
            raise LimitReached("step limit")
        if limits.tokens and _tokens(run, steps) >= limits.tokens:
            raise LimitReached("token limit")
        if run.elapsed >= limits.seconds:
            raise LimitReached("time limit")
        began = time.time()
        context.deadline = began - run.elapsed + limits.seconds
        stepped = trial.sandbox.unless_cancelled(lambda: agent.step(messages), context.deadline + GRACE)
        new = list(stepped.messages)
        if experiment.reproducible:
            new = normalise(new, context.step)
        usage = usage_of(stepped.usage or next(filter(None, (get(each, "usage") for each in new)), None))
        effects = trial.site.effects() if can_lead else None
        return SharedStep(new, stepped.final, astuple(usage) if usage else None, time.time() - began, effects)

    def step(messages: list[Json], _workspace: Any) -> Stepped:
        trial.sandbox.stop_if_cancelled()
        context.step += 1
        context.model = run.model
        if leader and recording.steps and not (run.interventions or run.forking):
            steps.append(leaders_step(leader))
        else:
            steps.append(own_step(messages))
        return steps[-1].as_stepped()

    try:
        loop.drive(run, step, recording.opening, in_turn=True)
    except ContextFull:
        ended.outcome = "context full"
    except LimitReached as limit:
        ended.outcome = str(limit)
    finally:
        trial.retried = context.retried
    run.close(ended.outcome or "finished")
    ended.spent = {"steps": len(steps), "tokens": _tokens(run, steps)}
    if not can_lead:
        steps.clear()
    ended.recording = Recording(recording.opening, steps, context.replies)
    return ended


def _tokens(run: Run, steps: list[SharedStep]) -> int:
    """The run's own count, plus calls whose replies the agent discarded before the guard saw them."""
    lost = (
        step.usage for step in steps if step.usage and parse_message(step.messages[0]).role != "assistant"
    )
    return run.tokens + sum(usage[0] + usage[1] for usage in lost)
