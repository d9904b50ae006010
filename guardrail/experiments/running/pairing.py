"""Run a job's arms. Until a rule acts, a guarded run and its control are one run, paid for once."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import tenacity

from guardrail import Guard, Intervention, Policy, Run
from guardrail.agent.model import ModelError
from guardrail.experiments.figures import Trial
from guardrail.experiments.grading import graders
from guardrail.experiments.running import retries
from guardrail.experiments.running.attempt import AgentRun, observe
from guardrail.experiments.running.command import CommandRun
from guardrail.experiments.running.job import Job
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import Recording, TrialResult, TrialRow
from guardrail.rules.actions import Action, Stop
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

ATTEMPTS = 3


def run_job(job: Job, sandbox: Sandbox) -> Iterator[TrialResult]:
    """Each result that is new or changed, as soon as it is known."""
    arms = job.experiment.arms
    with tempfile.TemporaryDirectory(prefix="guardrail-", ignore_cleanup_errors=True) as folder:
        group = _JobRunner(job, sandbox, Path(folder).resolve(), dict(job.stored))
        for arm in sorted(arms, key=lambda name: (bool(arms[name].retries), bool(arms[name].policy))):
            if arm not in group.results and job.runs_agents:
                yield group.run(arm)  # stored before it is graded, since it has been paid for
            if (result := group.results.get(arm)) and result.artifact and result.row.graded != group.graders:
                yield group.grade(arm)


@dataclass
class _JobRunner:
    job: Job
    sandbox: Sandbox
    folder: Path
    results: dict[str, TrialResult]
    graders: str = field(init=False)

    def __post_init__(self) -> None:
        self.graders = graders.fingerprint(self.job.experiment.graders, self.job.task)

    def run(self, arm: str) -> TrialResult:
        attempts: list[AgentRun] = []

        def attempt(leader: TrialResult | None = None, retry: int = 0) -> TrialResult:
            kind = CommandRun if self.job.experiment.agent.command else AgentRun
            attempts.append(kind(self.job, arm, self.sandbox, self.folder, leader, retry))
            return attempts[-1].run()

        retrying = _retrying()
        try:
            result, error = retrying(self._run, arm, attempt), None
        except Exception as raised:
            row = TrialRow(Trial(arm, self.job.task.id, self.job.number, None, outcome="error"))
            result, error = TrialResult(row, journal=attempts[-1].journal if attempts else None), raised
        if result.row.trial.outcome == "time limit":  # a step left behind may still write in its folder
            self.folder = Path(tempfile.mkdtemp(dir=self.folder))
        retried = sum(made.retried for made in attempts) + retrying.statistics["attempt_number"] - 1
        return self._keep(result, error, retried)

    def grade(self, arm: str) -> TrialResult:
        result = self.results[arm]
        rows = [other.row for other in self.results.values()]
        # One artifact gets one verdict, so that a grader's noise cannot pass for an arm's effect.
        partner = next((r for r in rows if r.sha256 == result.row.sha256 and r.graded == self.graders), None)
        retrying, error = _retrying(), None
        try:
            work = self.job.experiment.graders, self.job.task, result.artifact
            grade = partner or retrying(graders.grade, *work, self.sandbox, self.folder)
            row = graders.graded(result.row, grade, self.graders)
        except Exception as raised:
            row, error = replace(result.row, graded=None), raised
        retried = result.row.trial.retried + retrying.statistics.get("attempt_number", 1) - 1
        return TrialResult(self._keep(replace(result, row=row), error, retried).row)  # its files are stored

    def _run(self, arm: str, attempt: retries.RunAgent) -> TrialResult:
        settings, leads = self.job.experiment.arms[arm], self.job.experiment.leader_of(arm)
        leader = self._ran(leads) if leads else None
        if settings.retries:
            budget = self._ran(settings.retries).row.trial.tokens
            first = _as_arm(leader, arm) if leader else attempt(None, 0)
            return retries.spend(self.job, first, budget, attempt, self.sandbox, self.folder)
        if leader and leader.recording and settings.policy:
            result = replace(_as_arm(leader, arm), recording=None)
            if not self._may_act(settings.policy, leader.recording):
                return result
            own = attempt(leader, 0)
            spent, shared = own.row.trial, result.row.trial
            if spent.fired or spent.steps != shared.steps:
                return own
            # The work is the leader's, and keeps its verdict. A judge may still have been paid.
            trial = replace(shared, tokens=spent.tokens, cost=spent.cost)
            return replace(result, row=replace(result.row, trial=trial))
        return attempt(None, 0)

    def _ran(self, arm: str) -> TrialResult:
        if not self.results[arm].artifact:
            raise ModelError(f"{arm} did not run: {self.results[arm].row.trial.error}")
        return self.results[arm]

    def _may_act(self, policy: Policy, recording: Recording) -> bool:
        """Whether `policy` could change anything in `recording`, told without setting up its files."""
        if policy.verdict_names or policy.limits.any or "cost" in policy.signal_names:
            return True
        rules = tuple(rule.model_copy(update={"do": (Action(stop=Stop()),)}) for rule in policy.rules)
        plain = {"rules": rules, "check": None, "files": "none", "holdout": 0, "on_error": "raise"}
        classifier, messages = self.job.classifiers[policy.classifier], recording.opening
        guard = Guard(policy.model_copy(update=plain), classifier=classifier, callback=_raise_on_intervention)
        try:
            with guard.watch(history=messages) as run:
                for step in recording.steps:
                    run.add_elapsed(step.seconds)
                    messages = observe(run, messages, step)
        except _RuleFired:
            return True
        return False

    def _keep(self, result: TrialResult, error: Exception | None, retried: int) -> TrialResult:
        cause = shorten(Redactor().text(f"{type(error).__name__}: {error}"), 500) if error else None
        trial = replace(result.row.trial, error=cause, retried=retried)
        self.results[trial.arm] = replace(result, row=replace(result.row, trial=trial))
        return self.results[trial.arm]


class _RuleFired(BaseException):
    """Ends the run of `_may_act` before it logs a stop that did not really happen."""


def _raise_on_intervention(_: Run, event: object) -> None:
    if isinstance(event, Intervention):
        raise _RuleFired


def _as_arm(leader: TrialResult, arm: str) -> TrialResult:
    trial = replace(leader.row.trial, arm=arm)
    return TrialResult(
        replace(leader.row, trial=trial, shared=trial.steps), leader.artifact, leader.recording
    )


def _retrying() -> tenacity.Retrying:
    """Retry any error but a ModelError, whose request has been retried already."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda e: isinstance(e, Exception) and not isinstance(e, ModelError)
        ),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=0.2),
        reraise=True,
    )
