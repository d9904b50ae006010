"""Run a job's arms. Until a rule acts, a guarded run and its control are one run, paid for once."""

import json
import random
import tempfile
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

import tenacity

from guardrail import Guard, Intervention, Policy, Run, Stepped
from guardrail.agent.model import ModelError
from guardrail.attempts import Attempt, best, named_selectors
from guardrail.errors import InputError
from guardrail.experiments import grading
from guardrail.experiments.command import run_command
from guardrail.experiments.figures import Firing, Trial
from guardrail.experiments.functions import describe_error
from guardrail.experiments.grading import AUTOMATIC
from guardrail.experiments.sandbox import Sandbox
from guardrail.experiments.sites import open_site
from guardrail.experiments.store import NOT_STORED, Recording, TrialResult, TrialRow, run_id
from guardrail.experiments.trials import Job, RunningTrial, TrialGuard, run_steps, run_whole
from guardrail.rules.rule import Action, Stop

TRIES = 3  # of a trial or a grade that ends in an error
MAX_ATTEMPTS = 64  # in an arm of plain retries
_ONLY_CHECKS = {"rules": [{"when": {"final": True, "check_passes": False}, "do": "stop", "shadow": True}]}


def run_job(job: Job, sandbox: Sandbox) -> Iterator[TrialResult]:
    """Each result that is new or changed, as soon as it is known."""
    arms = job.experiment.arms
    with tempfile.TemporaryDirectory(prefix="guardrail-", ignore_cleanup_errors=True) as folder:
        runner = _JobRunner(job, sandbox, Path(folder).resolve())
        for arm in sorted(arms, key=lambda name: (bool(arms[name].retries), bool(arms[name].policy))):
            if arm not in runner.results and job.runs_agents:
                # It is stored before it is graded, since it has been paid for.
                yield replace(runner.run(arm), returned=NOT_STORED, exact_files=None)
            result = runner.results.get(arm)
            if result and result.artifact and result.row.graded != runner.graders:
                yield TrialResult(runner.grade(arm).row)


class _JobRunner:
    def __init__(self, job: Job, sandbox: Sandbox, folder: Path):
        self.job = job
        self.sandbox = sandbox
        self.folder = folder
        self.results = dict(job.stored)
        self.graders = grading.fingerprint(job.experiment.graders, job.task)
        self._started: list[RunningTrial] = []  # for the present arm

    def run(self, arm: str) -> TrialResult:
        self._started = []
        retrying = _retrying()
        error = None
        try:
            result = retrying(self._run, arm)
        except Exception as raised:
            error = raised
            task = self.job.task
            row = TrialRow(Trial(arm, task.id, self.job.number, None, outcome="error", kind=task.kind))
            journal = self._started[-1].journal if self._started else None
            result = TrialResult(row, journal=journal)
        if result.row.trial.outcome == "time limit":  # a step left behind may still write in its folder
            self.folder = Path(tempfile.mkdtemp(dir=self.folder))
        retried = sum(trial.retried for trial in self._started) + retrying.statistics["attempt_number"] - 1
        return self._keep(result, error, retried)

    def grade(self, arm: str) -> TrialResult:
        result = self.results[arm]
        rows = [other.row for other in self.results.values()]
        # One artifact gets one grade, so that a grader's noise cannot pass for an arm's effect.
        partner = next((r for r in rows if r.sha256 == result.row.sha256 and r.graded == self.graders), None)
        retrying = _retrying()
        error = None
        try:
            work = self.job.experiment.graders, self.job.task, result
            row = partner or retrying(grading.grade, *work, self.sandbox, self.folder)
            imported = {name: passed for name, passed in result.row.verdicts.items() if name not in AUTOMATIC}
            row = replace(
                result.row,
                graded=self.graders,
                verdicts=imported | row.verdicts,
                votes=row.votes,
                detail=row.detail,
            )
        except Exception as raised:
            error = raised
            row = replace(result.row, graded=None)
        retried = result.row.trial.retried + retrying.statistics.get("attempt_number", 1) - 1
        return self._keep(replace(result, row=row), error, retried)

    def _keep(self, result: TrialResult, error: Exception | None, retried: int) -> TrialResult:
        trial = replace(result.row.trial, error=None, retried=retried)
        if isinstance(error, _LeaderFailed):
            trial = replace(trial, error=str(error), retried=0)
        elif error:
            trial = replace(trial, error=describe_error(error), retried=0)
        self.results[trial.arm] = replace(result, row=replace(result.row, trial=trial))
        return self.results[trial.arm]

    def _attempt(self, arm: str, leader: TrialResult | None = None, retry: int = 0) -> TrialResult:
        trial = RunningTrial(self.job, arm, self.sandbox, self.folder, leader, retry)
        self._started.append(trial)
        if self.job.experiment.agent.run:
            return trial.run(run_whole)
        if self.job.experiment.agent.command:
            return trial.run(run_command)
        return trial.run(run_steps)

    def _run(self, arm: str) -> TrialResult:
        settings = self.job.experiment.arms[arm]
        leader = None
        if leads := self.job.experiment.leader_of(arm):
            leader = self._ran(leads)
        if settings.retries:
            matched = self._ran(settings.retries).row.trial
            if leader:
                return self._retry(_as_arm(leader, arm), matched)
            return self._retry(self._attempt(arm), matched)
        if not (leader and leader.recording and settings.policy):
            return self._attempt(arm)

        shared = replace(_as_arm(leader, arm), recording=None)
        if not self._may_act(settings.policy, leader.recording):
            return shared
        own = self._attempt(arm, leader)
        spent = own.row.trial
        if spent.fired or spent.steps != shared.row.trial.steps:
            return own
        # The work is the leader's, and keeps its grade. A judge or a reviewer may still have been paid.
        trial = replace(shared.row.trial, tokens=spent.tokens, cost=spent.cost)
        return replace(shared, row=replace(shared.row, trial=trial))

    def _ran(self, arm: str) -> TrialResult:
        if not self.results[arm].artifact:
            raise _LeaderFailed(self.results[arm].row.trial.error)
        return self.results[arm]

    def _may_act(self, policy: Policy, recording: Recording) -> bool:
        """Whether `policy` could change anything in `recording`, told without setting up its files."""
        if policy.verdict_names or policy.limits.any or "cost" in policy.signal_names:
            return True
        rules = tuple(rule.model_copy(update={"do": (Action(stop=Stop()),)}) for rule in policy.rules)
        plain = {"rules": rules, "check": None, "files": "none", "holdout": 0, "on_error": "raise"}
        policy = policy.model_copy(update={**plain, "self_calibrate": False})
        steps = iter(recording.steps)

        def step(*_: object) -> Stepped:
            shared = next(steps)
            run.add_elapsed(shared.seconds)
            return shared.as_stepped()

        def raise_if_fired(_: Run, event: object) -> None:
            if isinstance(event, Intervention):
                raise _RuleFired

        guard = Guard(policy, classifier=self.job.classifiers[policy.classifier], callback=raise_if_fired)
        try:
            with guard.watch(history=recording.opening) as run, suppress(StopIteration):
                run.drive(step, recording.opening)
        except _RuleFired:
            return True
        return False

    def _retry(self, first: TrialResult, matched: Trial) -> TrialResult:
        """After `first`, try again while the visible check fails, until as much is spent as `matched` spent.

        Part of an attempt is useless, so with enough left for half of one, a whole one is made half the time.
        The attempt that is handed in is chosen without the graders.
        """
        trial = first.row.trial
        in_money = bool(trial.cost and matched.cost)

        def spent(trial: Trial) -> float:
            if in_money:
                return trial.cost or 0
            return trial.tokens

        chance = random.Random(f"{self.job.experiment.seed} {trial.task} {trial.number}")
        made = [first]
        left = spent(matched) - spent(trial)
        passed = left > 0 and self._passes(first, matched.arm)
        while not passed and len(made) < MAX_ATTEMPTS and chance.random() * spent(trial) < left:
            made.append(self._attempt(trial.arm, retry=len(made)))
            passed = self._passes(made[-1], matched.arm)
            left -= spent(made[-1].row.trial)
        if passed:
            return _together(made, made[-1])
        runs = [json.loads(result.artifact or b"") for result in made]
        latest_first = [
            Attempt(index=index, recorded_patch=run["patch"], answer=grading.final_answer(run))
            for index, run in reversed(list(enumerate(runs)))
        ]
        ranking = best(latest_first, Attempt(), None, named_selectors(["agreement"]))
        return _together(made, made[ranking.winner.index])

    def _passes(self, result: TrialResult, matched: str) -> bool:
        """Whether the check of the arm `matched`, or else the task's, passes with the old tests."""
        job = self.job
        own = job.policy_of(matched, self.sandbox)
        if not (result.recording and (own.check or job.task.check)):
            return False
        policy = Policy.load({**_ONLY_CHECKS, "check": own.check or job.task.check, "on_error": "raise"})
        policy = policy.model_copy(update={"check_timeout": own.check_timeout, "self_calibrate": False})
        name = run_id(job.task.id, job.number, f"{result.row.trial.arm}-check")
        with (
            open_site(job.experiment, job.task, self.sandbox, self.folder / "workspace") as site,
            closing(TrialGuard(policy, job.classifiers["default"], name)) as guard,
        ):
            run = guard.watch(site.where, check_runner=site.check)
            for step in result.recording.steps:
                site.repeat(step.effects, to_tests=False)
            run.step(
                [{"role": "user", "content": job.task.instruction}, {"role": "assistant", "content": "Done."}]
            )
            return bool(run.evidence and run.evidence.signals.get("check_passes"))


class _LeaderFailed(Exception):
    """The arm that this one goes on from ended in an error. Its text is that error's."""


class _RuleFired(BaseException):
    """Ends the run of `_may_act` before it logs a stop that did not really happen."""


def _as_arm(leader: TrialResult, arm: str) -> TrialResult:
    trial = replace(leader.row.trial, arm=arm)
    return replace(leader, row=replace(leader.row, trial=trial, shared=trial.steps), journal=None)


def _together(made: list[TrialResult], chosen: TrialResult) -> TrialResult:
    """The chosen attempt's work, with what all the attempts spent."""
    trials = [result.row.trial for result in made]
    retries = [replace(trial, fired=(Firing(0, "retry", "retry"),)) for trial in trials[1:]]
    total = reduce(Trial.followed_by, retries, trials[0])
    cached, written = (sum(result.row.cache_tokens[at] for result in made) for at in (0, 1))
    row = replace(
        chosen.row,
        trial=replace(total, outcome=chosen.row.trial.outcome),
        shared=made[0].row.shared,
        output_tokens=sum(result.row.output_tokens for result in made),
        cache_tokens=(cached, written),
    )
    own = (result.recording for result in made if result.recording and not result.row.shared)
    replies = {key: reply for recording in own for key, reply in recording.replies.items()}
    return replace(chosen, row=row, recording=Recording(replies=replies) if replies else None)


def _retrying() -> tenacity.Retrying:
    """A ModelError's request has been retried already, and wrong input stays wrong."""
    lasting = tenacity.retry_if_not_exception_type((ModelError, InputError, _LeaderFailed))
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Exception) & lasting,
        stop=tenacity.stop_after_attempt(TRIES),
        wait=tenacity.wait_random_exponential(multiplier=0.05),
        reraise=True,
    )
