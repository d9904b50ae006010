"""One run of the agent, from a fresh site to its artifact."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field
from hashlib import sha256
from pathlib import Path

from guardrail import Guard, Intervention, Reading, Run
from guardrail.agent.model import ContextFull, Json
from guardrail.experiments.agents.base import TrialAgent, TrialContext
from guardrail.experiments.agents.kinds import make_agent
from guardrail.experiments.figures import Firing, Trial
from guardrail.experiments.running.job import Job
from guardrail.experiments.sites.folder import Site, open_site
from guardrail.experiments.sites.reproducible import normalise
from guardrail.experiments.sites.sandbox import Sandbox, StepTimedOut
from guardrail.experiments.store import Recording, SharedStep, TrialResult, TrialRow, run_id
from guardrail.trajectory.content import get
from guardrail.trajectory.dialects import parse_message, usage_of
from guardrail.trajectory.step import Usage
from guardrail.util.redaction import Redactor
from guardrail.workspace import prune

GRACE = 2  # seconds for a step to report the command that the time limit ended


@dataclass
class AgentRun:
    """If it has a `leader`, an unguarded run, it reuses that run's steps until a rule acts."""

    job: Job
    arm: str
    sandbox: Sandbox
    folder: Path  # the same for every arm, since a shared transcript may name it
    leader: TrialResult | None = None
    retry: int = 0  # counts the attempts of an arm of plain retries
    journal: bytes | None = None  # kept when the attempt raises, too
    retried: int = 0
    _steps: list[SharedStep] = field(default_factory=list)
    _shared: int = 0
    _trouble: tuple[str | None, int | None] = (None, None)

    def run(self) -> TrialResult:
        job, experiment = self.job, self.job.experiment
        stream = (self.retry, None if experiment.paired else self.arm)
        playback = None if job.playback is None else job.playback.get(self.arm, {})
        with open_site(experiment, job.task, self.sandbox, self.folder / "workspace") as site:
            settings = experiment.agent_of(self.arm)
            trial = TrialContext(job.task.id, job.number, settings, experiment, site, stream, playback)
            agent = make_agent(job.task, site.where, trial)
            shared = self.leader.recording if self.leader else None
            opening = shared.opening if shared else agent.opening()
            try:
                with self._watch(site, opening) as run:
                    trial.request = run.request
                    ending = self._loop(run, site, agent, trial, opening, shared.steps if shared else [])
                    run.close(ending or "finished")
            finally:
                self.retried = trial.retried
            kept = [] if experiment.arms[self.arm].policy else self._steps
            return self._result(run, site, ending, Recording(opening, kept, trial.replies))

    def _loop(
        self,
        run: Run,
        site: Site,
        agent: TrialAgent,
        trial: TrialContext,
        messages: list[Json],
        shared: list[SharedStep],
    ) -> str | None:
        """Step until the run is done. Returns the limit that ended it, if one of the experiment's did."""
        while not (run.done or run.answered):
            self.sandbox.stop_if_cancelled()
            trial.step, trial.model = trial.step + 1, run.model
            if shared and not (run.interventions or run.forking):
                if trial.step > len(shared):
                    return self.leader.row.trial.outcome if self.leader else None
                step, began = shared[trial.step - 1], time.time()
                site.repeat(step.effects)
                run.add_elapsed(step.seconds - (time.time() - began))  # as if it had waited
                self._shared += 1
            elif limit := self._limit(run):
                return limit
            else:
                trial.deadline = time.time() - run.elapsed + self.job.experiment.limits.seconds
                try:
                    step = self._step(site, agent, trial, messages)
                except ContextFull:
                    return "context full"
                except StepTimedOut:
                    return "time limit"
            self._steps.append(step)
            messages = observe(run, messages, step)
        return None

    def _step(self, site: Site, agent: TrialAgent, trial: TrialContext, messages: list[Json]) -> SharedStep:
        began, experiment = time.time(), self.job.experiment
        new, final, given = self.sandbox.unless_cancelled(
            lambda: agent.step(messages), trial.deadline + GRACE
        )
        new = normalise(list(new), trial.step) if experiment.reproducible else list(new)
        usage = usage_of(given or next(filter(None, (get(message, "usage") for message in new)), None))
        effects = None if experiment.arms[self.arm].policy else site.effects()
        return SharedStep(new, final, astuple(usage) if usage else None, time.time() - began, effects)

    def _limit(self, run: Run) -> str | None:
        limits = self.job.experiment.limits
        reached = {
            "step limit": len(self._steps) >= limits.steps,
            "token limit": limits.tokens and self._tokens(run) >= limits.tokens,
            "time limit": run.elapsed >= limits.seconds,
        }
        return next((name for name in reached if reached[name]), None)

    def _tokens(self, run: Run) -> int:
        """The run's own count, plus calls whose replies the agent discarded before the guard saw them."""
        lost = (s.usage for s in self._steps if s.usage and parse_message(s.messages[0]).role != "assistant")
        return run.tokens + sum(usage[0] + usage[1] for usage in lost)

    @contextmanager
    def _watch(self, site: Site, opening: list[Json]) -> Iterator[Run]:
        job, journals = self.job, self.folder / "journal"
        policy = job.policy_of(self.arm, site.where)
        guard = Guard(policy, classifier=job.classifiers[policy.classifier], callback=self._notice)
        name = run_id(job.task.id, job.number, self.arm)
        try:
            with guard.watch(
                site.where,
                journal=journals,
                run_id=name,
                task_id=job.task.id,
                tags={"arm": self.arm, "trial": job.number},
                model=job.experiment.agent_of(self.arm).model,
                history=opening,
                check_runner=site.check,
            ) as run:
                yield run
        finally:
            for file in journals.glob("*.jsonl*"):
                self.journal = file.read_bytes()
                file.unlink()
            if policy.takes_snapshots:  # nobody will want to undo a rollback in a folder that is gone
                prune(None, None, name)

    def _notice(self, run: Run, event: Reading | Intervention) -> None:
        if isinstance(event, Reading) and not self._trouble[0] and event.symptoms:
            self._trouble = next(iter(event.symptoms)), run.steps

    def _result(self, run: Run, site: Site, ending: str | None, recording: Recording) -> TrialResult:
        job, (patch, files) = self.job, site.work()
        names = {"run_id": run.run_id, "task_id": job.task.id, "trial": job.number, "condition": self.arm}
        record = Redactor().json({**names, "messages": run.messages})
        artifact = json.dumps({**record, "patch": patch, "files": files}, indent=1).encode()
        trial = Trial(
            self.arm,
            job.task.id,
            job.number,
            None,
            steps=len(self._steps),
            tokens=self._tokens(run),
            cost=run.cost,
            seconds=round(run.elapsed, 3),
            outcome=ending
            or (f"stopped by {run.stopped_by}" if run.stopped_by else run.outcome or "finished"),
            fired=tuple(Firing(i.step, i.rule, i.action) for i in run.interventions),
            trouble=self._trouble[0],
            trouble_step=self._trouble[1],
            retried=self.retried,
            estimated=run.estimated,
        )
        texts = [patch, *(file.text for file in files.values() if file)]
        holds_key = Redactor().json(texts) != texts
        usages = [Usage(*step.usage) for step in self._steps if step.usage]
        row = TrialRow(
            trial,
            owner=self.arm,
            sha256=sha256(artifact).hexdigest(),
            shared=self._shared,
            output_tokens=sum(usage.output for usage in usages),
            cache_tokens=(sum(usage.cached for usage in usages), sum(usage.cache_write for usage in usages)),
            holds_key=holds_key,
        )
        return TrialResult(row, artifact, recording, self.journal)


def observe(run: Run, messages: list[Json], step: SharedStep) -> list[Json]:
    """Give `run` one more `step` after `messages`, and return the transcript to go on with."""
    usage = Usage(*step.usage) if step.usage else None
    return run.step([*messages, *step.messages], final=step.final, usage=usage)
