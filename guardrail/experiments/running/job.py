"""One trial of one task in every arm: the unit of work that a worker is sent."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from guardrail.experiments.agents.base import digest
from guardrail.experiments.agents.model import Json
from guardrail.experiments.definition import Experiment
from guardrail.experiments.records import Result
from guardrail.experiments.sites import reproducible
from guardrail.experiments.sites.sandbox import Sandbox
from guardrail.experiments.tasks.loading import Task
from guardrail.monitor.classifier import Classifier


@dataclass(frozen=True)
class Job:
    experiment: Experiment
    classifiers: Mapping[str, Classifier]
    task: Task
    number: int
    stored: Mapping[str, Result]  # by arm: those that have run already
    playback: Mapping[str, Mapping[str, Json]] | None = None  # by arm: recorded replies
    runs_agents: bool = True  # False only grades


def run_id(task: str, number: int, arm: str) -> str:
    """Also the name of its files."""
    name = re.sub(r"[^A-Za-z0-9_-]", "_", task)[:80]
    return f"{arm}.{name if name == task else f'{name}-{digest(task)[:6]}'}.{number}"


def sandbox_for(experiment: Experiment, isolated: bool) -> Sandbox:
    hidden = filter(None, (experiment.tasks.path, experiment.tasks.clones))
    variables = reproducible.VARIABLES if experiment.reproducible else None
    return Sandbox(isolated, mounts=experiment.mounts, hidden=hidden, variables=variables)
