"""One trial of one task in every arm: the unit of work that a worker is sent."""

from collections.abc import Mapping
from dataclasses import dataclass

from guardrail.agent.model import Json
from guardrail.experiments.definition import Experiment
from guardrail.experiments.sites import reproducible
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.store import TrialResult
from guardrail.experiments.tasks.loading import ExperimentTask
from guardrail.monitor.classifier import Classifier
from guardrail.rules.policy import Policy
from guardrail.verdicts.detect import detect_check
from guardrail.workspace import Where


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    classifiers: Mapping[str, Classifier]
    task: ExperimentTask
    number: int
    stored: Mapping[str, TrialResult]  # by arm: those that have run already
    playback: Mapping[str, Mapping[str, Json]] | None = None  # by arm: recorded replies
    runs_agents: bool = True  # False only grades

    def policy_of(self, arm: str, where: Where) -> Policy:
        """That arm's policy. `check: auto` becomes the task's check, or else the tests in `where`."""
        policy = self.experiment.policy_of(arm)
        if policy.check == "auto" and (check := self.task.check or detect_check(where)):
            return policy.model_copy(update={"check": check})
        return policy


def sandbox_for(experiment: Experiment, isolated: bool) -> Sandbox:
    """A sandbox that hides the tasks of `experiment`. Unless `isolated`, it does not use bubblewrap."""
    hidden = filter(None, (experiment.tasks.path, experiment.tasks.clones))
    variables = reproducible.VARIABLES if experiment.reproducible else None
    return Sandbox(isolated, mounts=experiment.mounts, hidden=hidden, variables=variables)
