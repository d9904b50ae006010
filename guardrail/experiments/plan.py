"""An experiment with its tasks and classifiers loaded, checked before anything is paid for."""

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from guardrail.agent.model import same_provider
from guardrail.errors import InputError
from guardrail.experiments.agents.imports import sources_of
from guardrail.experiments.agents.kinds import own_function
from guardrail.experiments.definition import KINDS, CommandGrader, Experiment, Graders, digest
from guardrail.experiments.tasks.loading import ExperimentTask, load_tasks
from guardrail.monitor.classifier import Classifier, load_classifier
from guardrail.rules.policy import require_price
from guardrail.util import yaml_file

Source = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class ExperimentPlan:
    experiment: Experiment
    tasks: list[ExperimentTask]
    classifiers: dict[str, Classifier]  # by the name that a policy gives
    file: Path | None
    module: Path | None  # the source of the user's own agent
    cautions: list[str]

    @property
    def name(self) -> str:
        return self.experiment.name or (self.file.stem if self.file else "experiment")

    @property
    def folder(self) -> Path:
        return (self.file.parent if self.file else Path()).resolve()

    def results(self, out: str | os.PathLike[str] | None) -> Path:
        if out:
            return Path(out)
        return self.file.with_suffix(".results") if self.file else Path(f"{self.name}.results")

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part that shapes a run. Addresses, prices and graders do not."""
        experiment = self.experiment
        parts = experiment.model_dump(
            include={"primary", "trials", "limits", "seed", "paired", "reproducible"}
        )
        parts["tasks"] = [(t.id, t.instruction, t.files, t.check, t.file, t.instance) for t in self.tasks]
        parts["environment"] = experiment.tasks.environment
        kind, source = experiment.agent.kind, self.module.read_text("utf-8", "replace") if self.module else ""
        parts["agent"] = [getattr(kind, "__qualname__", kind if isinstance(kind, str) else ""), source]
        parts["arms"] = [self._arm(name) for name in experiment.arms]
        if kind not in KINDS:
            module = (
                kind.partition(":")[0] if isinstance(kind, str) else getattr(kind, "func", kind).__module__
            )
            parts |= {f"module {name}": text for name, text in sorted(sources_of(module).items())}
        if images := [task.image for task in self.tasks if task.image]:
            parts["images"] = images
        return {name: digest(part)[:16] for name, part in parts.items()}

    def _arm(self, name: str) -> list[Any]:
        arm, agent = self.experiment.arms[name], self.experiment.agent_of(name)
        parts: list[Any] = [
            name,
            arm.retries,
            agent.model_dump(exclude={"kind", "base_url", "prices"}, exclude_defaults=True),
        ]
        if policy := arm.policy:
            parts.append(policy.model_dump(exclude={"name", "classifier"}, exclude_defaults=True))
            if policy.uses_risk:
                classifier = self.classifiers[policy.classifier]
                parts += [classifier.identity, classifier.peaks]
        return parts


def load_plan(source: Source) -> ExperimentPlan:
    """From a YAML file, or from a mapping with the keys of one."""
    file = None if isinstance(source, Mapping) else Path(source)
    folder = (file.parent if file else Path()).resolve()
    # The agent's module comes first, since it may register names that the policies use.
    module = _import_agent(_read(source, _AgentOnly, folder).kind, folder, file)
    experiment = _read(source, Experiment, folder)
    tasks = load_tasks(experiment.tasks)
    if experiment.graders == Graders() and not tasks[0].instance:
        experiment = experiment.model_copy(update={"graders": Graders(command=CommandGrader())})
    for task in tasks:
        if cause := _why_unusable(experiment, task):
            raise InputError(f"task {task.id!r} {cause}", file)
    for name in experiment.arms:
        _require_models(experiment, name, file)
    names = {"default", *(arm.policy.classifier for arm in experiment.arms.values() if arm.policy)}
    loaded = {name: load_classifier(name) for name in names}
    # A classifier that names no model does not warn in every trial. The answer says it once.
    quiet = {name: replace(classifier, calibrated_on=(), folds=()) for name, classifier in loaded.items()}
    for classifier in quiet.values():
        _ = classifier.identity  # worked out once, and then sent to workers with it
    return ExperimentPlan(
        experiment, tasks, quiet, file, module, list(dict.fromkeys(_cautions(experiment, tasks, loaded)))
    )


def _require_models(experiment: Experiment, arm: str, file: Path | None) -> None:
    """Refuse a policy whose models the agent would not call, or whose limit on cost could not be kept."""
    policy, agent = experiment.policy_of(arm), experiment.agent_of(arm)
    try:
        for name in (policy.model or agent.model, *policy.agent_models):
            require_price(policy, name)
        if agent.command:  # the server gives it the policy's models, and reviews its calls
            return
        if policy.reviews_calls:
            raise InputError("the policy has `before` rules, and this agent cannot see a call before it runs")
        if agent.kind in KINDS:
            for name in policy.agent_models:
                same_provider(name, str(agent.model))
        elif policy.agent_models:
            parameters = inspect.signature(own_function(agent.kind)).parameters
            if "model" not in parameters and "trial" not in parameters:
                needs = "the step function needs a parameter `model` or `trial`"
                raise InputError(f"the policy chooses models, so {needs}")
    except InputError as error:
        raise InputError(f"arm {arm}: {error.cause}", file) from None


def _cautions(
    experiment: Experiment, tasks: list[ExperimentTask], classifiers: Mapping[str, Classifier]
) -> Iterator[str]:
    for name, arm in experiment.arms.items():
        if arm.policy and arm.policy.uses_risk:
            classifier, model = classifiers[arm.policy.classifier], experiment.agent_of(name).model
            if known := sum(classifier.trained_on(task.id) for task in tasks):
                yield f"The classifier {classifier.name} was trained on {known} of these tasks."
            if not classifier.knows(model):
                yield f"The classifier {classifier.name} is not calibrated on {model}."


class _AgentOnly(yaml_file.Section):
    kind: Any = None

    @classmethod
    def expand(cls, given: Any) -> Any:
        agent = given.get("agent") if isinstance(given, dict) else None
        return {"kind": agent.get("kind") if isinstance(agent, dict) else agent}


def _read(source: Source, model: type[yaml_file.Model], folder: Path) -> yaml_file.Model:
    if isinstance(source, Mapping):
        return yaml_file.validate(dict(source), model, {"folder": folder})
    return yaml_file.load(source, model, {"folder": folder})


def _import_agent(kind: Any, folder: Path, file: Path | None) -> Path | None:
    if not isinstance(kind, str) or kind in KINDS or ":" not in kind:
        return None
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        inspect.signature(own_function(kind)).bind_partial("messages", "workspace")
    except Exception as error:
        raise InputError(f"agent: cannot use {kind} as step(messages, workspace): {error!r}", file) from None
    path = sys.modules[kind.partition(":")[0]].__file__
    return Path(path) if path else None


def _why_unusable(experiment: Experiment, task: ExperimentTask) -> str | None:
    graders, kind = experiment.graders, experiment.agent.kind
    if task.instance and kind == "command":
        return "has no folder of its own, which an agent that is a command needs"
    if task.instance and (graders.command or graders.golden is not None):
        return "is graded by the SWE-bench harness; a `command` or `golden` grader needs a task's folder"
    if task.instance and experiment.tasks.environment.get("environment_class") in ("local", "bubblewrap"):
        return "needs an environment of its own; for bubblewrap, give `clones` under `tasks`"
    clones = experiment.tasks.clones
    if task.instance and clones and not (clones / task.instance["repo"]).is_dir():
        return f"needs a clone at {clones / task.instance['repo']}"
    if graders.command and not (graders.command.run or (task.test and task.test.run)):
        return "has no `test` in its task.yaml, and `graders` names no command"
    if kind == "write-function" and not (task.file and task.check):
        return "needs `file` and `check` in its task.yaml for the write-function agent"
    return None
