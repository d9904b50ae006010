"""Run a job's arms. Until a rule acts, a guarded run and its control are one run, paid for once."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import tenacity

from guardrail import Guard, Intervention, Policy, Run
from guardrail.experiments.agents.model import ModelError
from guardrail.experiments.grading import graders
from guardrail.experiments.records import Recording, Result, Row
from guardrail.experiments.results.trial import Trial
from guardrail.experiments.running import retries
from guardrail.experiments.running.attempt import Attempt, observe
from guardrail.experiments.running.job import Job
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.rules.actions import Action, Stop
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

ATTEMPTS = 3


def run_job(job: Job, sandbox: Sandbox) -> Iterator[Result]:
    """Each result that is new or changed, as soon as it is known."""
    arms = job.experiment.arms
    with tempfile.TemporaryDirectory(prefix="guardrail-", ignore_cleanup_errors=True) as folder:
        group = _Group(job, sandbox, Path(folder).resolve(), dict(job.stored))
        for arm in sorted(arms, key=lambda name: (bool(arms[name].retries), bool(arms[name].policy))):
            if arm not in group.results and job.runs_agents:
                yield group.run(arm)  # stored before it is graded, since it has been paid for
            if (result := group.results.get(arm)) and result.artifact and result.row.graded != group.graders:
                yield group.grade(arm)


@dataclass
class _Group:
    job: Job
    sandbox: Sandbox
    folder: Path
    results: dict[str, Result]
    graders: str = field(init=False)

    def __post_init__(self) -> None:
        self.graders = graders.fingerprint(self.job.experiment.graders, self.job.task)

    def run(self, arm: str) -> Result:
        attempts: list[Attempt] = []

        def attempt(leader: Result | None = None, retry: int = 0) -> Result:
            attempts.append(Attempt(self.job, arm, self.sandbox, self.folder, leader, retry))
            return attempts[-1].run()

        retrying = _retrying()
        try:
            result, error = retrying(self._run, arm, attempt), None
        except Exception as raised:
            row = Row(Trial(arm, self.job.task.id, self.job.number, None, outcome="error"))
            result, error = Result(row, journal=attempts[-1].journal if attempts else None), raised
        if result.row.trial.outcome == "time limit":  # a step left behind may still write in its folder
            self.folder = Path(tempfile.mkdtemp(dir=self.folder))
        retried = sum(made.retried for made in attempts) + retrying.statistics["attempt_number"] - 1
        return self._keep(result, error, retried)

    def grade(self, arm: str) -> Result:
        result = self.results[arm]
        rows = [other.row for other in self.results.values()]
        # One artifact gets one verdict, so that a grader's noise cannot pass for an arm's effect.
        twin = next((r for r in rows if r.sha256 == result.row.sha256 and r.graded == self.graders), None)
        retrying, error = _retrying(), None
        try:
            grade = twin or retrying(graders.grade, self.job, result.artifact, self.sandbox, self.folder)
            row = graders.graded(result.row, grade, self.graders)
        except Exception as raised:
            row, error = replace(result.row, graded=None), raised
        retried = result.row.trial.retried + retrying.statistics.get("attempt_number", 1) - 1
        return Result(self._keep(replace(result, row=row), error, retried).row)  # its files are stored

    def _run(self, arm: str, attempt: retries.Attempts) -> Result:
        settings, leads = self.job.experiment.arms[arm], self.job.experiment.leader_of(arm)
        leader = self._ran(leads) if leads else None
        if settings.retries:
            budget = self._ran(settings.retries).row.trial.tokens
            first = _as_arm(leader, arm) if leader else attempt(None, 0)
            return retries.spend(self.job, first, budget, attempt, self.sandbox, self.folder)
        if leader and leader.recording and settings.policy:
            if self._fires(settings.policy, leader.recording):
                own = attempt(leader, 0)
                if own.row.trial.fired:
                    return own
            return replace(_as_arm(leader, arm), recording=None)
        return attempt(None, 0)

    def _ran(self, arm: str) -> Result:
        if not self.results[arm].artifact:
            raise ModelError(f"{arm} did not run: {self.results[arm].row.trial.error}")
        return self.results[arm]

    def _fires(self, policy: Policy, recording: Recording) -> bool:
        """Whether any rule comes to act. With every action a stop, finding out needs no files."""
        rules = tuple(rule.model_copy(update={"do": (Action(stop=Stop()),)}) for rule in policy.rules)
        plain = {"rules": rules, "check": None, "files": "none", "holdout": 0, "on_error": "raise"}
        classifier, messages = self.job.classifiers[policy.classifier], recording.opening
        guard = Guard(policy.model_copy(update=plain), classifier=classifier, callback=_give_way)
        try:
            with guard.watch(history=messages) as run:
                for step in recording.steps:
                    run.add_elapsed(step.seconds)
                    messages = observe(run, messages, step)
        except _Fired:
            return True
        return False

    def _keep(self, result: Result, error: Exception | None, retried: int) -> Result:
        cause = shorten(Redactor().text(f"{type(error).__name__}: {error}"), 500) if error else None
        trial = replace(result.row.trial, error=cause, retried=retried)
        self.results[trial.arm] = replace(result, row=replace(result.row, trial=trial))
        return self.results[trial.arm]


class _Fired(BaseException):
    """Leaves the trial run before it logs a stop that never happened."""


def _give_way(_: Run, event: object) -> None:
    if isinstance(event, Intervention):
        raise _Fired


def _as_arm(leader: Result, arm: str) -> Result:
    trial = replace(leader.row.trial, arm=arm)
    return Result(replace(leader.row, trial=trial, shared=trial.steps), leader.artifact, leader.recording)


def _retrying() -> tenacity.Retrying:
    """A request to a model has had its own retries."""
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda e: isinstance(e, Exception) and not isinstance(e, ModelError)
        ),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=tenacity.wait_random_exponential(multiplier=0.2),
        reraise=True,
    )
