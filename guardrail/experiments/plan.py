"""An experiment with its tasks and classifiers loaded, checked before anything is paid for."""

import hashlib
import inspect
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from guardrail.agent.model import same_provider
from guardrail.errors import InputError
from guardrail.experiments.definition import KINDS, CommandGrader, Experiment, Graders, digest
from guardrail.experiments.functions import describe_error, files_opened_by, sources_of, users_function
from guardrail.experiments.tasks import ExperimentTask, load_tasks
from guardrail.monitor.classifier import Classifier, load_classifier
from guardrail.rules.policy import require_price
from guardrail.trajectory.messages import dig
from guardrail.trajectory.readers import Where
from guardrail.util import yaml_file

Source = Where | Mapping[str, Any]
_SIGNATURES = {"agent": ("messages", "workspace"), "run": ("task", "guard"), "function": ("task", "result")}


@dataclass(frozen=True)
class ExperimentPlan:
    experiment: Experiment
    tasks: list[ExperimentTask]  # empty if they are not on this machine, and the results are
    classifiers: dict[str, Classifier]  # by the name that a policy gives
    file: Path | None
    folder: Path  # that its paths are relative to
    cautions: list[str]
    loaded_at: float = field(default_factory=time.time)

    @property
    def name(self) -> str:
        return self.experiment.name or Path(self.file or "experiment").stem

    @property
    def modules(self) -> dict[str, Path]:
        """The file of each function that is named as `module:function`, by its key."""
        files = {}
        for key, name in self.experiment.functions.items():
            if isinstance(name, str) and (file := sys.modules[name.partition(":")[0]].__file__):
                files[key] = Path(file)
        return files

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part that shapes a run. Addresses, prices and graders do not."""
        experiment = self.experiment
        parts = experiment.model_dump(
            include={"primary", "trials", "limits", "seed", "paired", "reproducible"}
        )
        parts["tasks"] = [(t.id, t.instruction, t.files, t.check, t.file, t.instance) for t in self.tasks]
        parts["environment"] = experiment.tasks.environment
        kind = experiment.agent.run or experiment.agent.kind
        source = ""
        if module := self.modules.get("agent"):
            source = module.read_text("utf-8", "replace")
        parts["agent"] = [kind if isinstance(kind, str) else getattr(kind, "__qualname__", ""), source]
        parts["arms"] = [self._arm(name) for name in experiment.arms]
        if kind not in KINDS:
            sources = sources_of(kind, experiment.graders.function)
            parts |= {f"module {name}": text for name, text in sorted(sources.items())}
        if fields := [task.fields for task in self.tasks if task.fields]:
            parts["fields of the tasks"] = fields
        if images := [task.image for task in self.tasks if task.image]:
            parts["images"] = images
        return {name: digest(part)[:16] for name, part in parts.items()}

    def inputs(self, known: Mapping[str, str]) -> dict[str, str]:
        """What trials depend on outside the definition: those `known`, and any that have been seen since.

        They are the versions of installed packages, and digests of the agent's program and data files.
        """
        experiment = self.experiment
        inputs = {**_installed_packages(), **known}
        files = dict.fromkeys(_program_files(experiment), True)
        if (agent := experiment.agent.run or experiment.agent.kind) not in KINDS:
            for opened, only_read in files_opened_by(agent).items():
                # Hidden files, such as .env, hold keys and caches, which may change.
                if not re.search(r"(^|/)\.[^./]", os.path.relpath(opened, self.folder)):
                    files[Path(opened)] = only_read
        for path, only_read in files.items():
            name = f"file {path}".replace(f"file {self.folder}/", "file ")
            if not only_read:
                inputs.pop(name, None)
            # A newer file was made for a trial, such as one in its workspace.
            elif name not in inputs and path.is_file() and path.stat().st_ctime < self.loaded_at:
                inputs[name] = _file_digest(path)
        return inputs

    def changed_inputs(self, known: Mapping[str, str]) -> list[str]:
        """Those of the `known` inputs that are now different or gone, in words."""
        packages = _installed_packages()
        changed = []
        for name, before in known.items():
            if name.startswith("file "):
                if _file_digest(self.folder / name.removeprefix("file ")) != before:
                    changed.append(name)
            elif packages.get(name) != before:
                changed.append(f"{name}, which was {before}")
        return changed

    def _arm(self, name: str) -> list[Any]:
        arm = self.experiment.arms[name]
        agent = self.experiment.agent_of(name)
        parts: list[Any] = [
            name,
            arm.retries,
            agent.model_dump(exclude={"kind", "run", "base_url", "prices"}, exclude_defaults=True),
        ]
        if policy := arm.policy:
            parts.append(policy.model_dump(exclude={"name", "classifier"}, exclude_defaults=True))
            if policy.uses_risk:
                classifier = self.classifiers[policy.classifier]
                parts += [classifier.identity, classifier.peaks]
        return parts


def _installed_packages() -> dict[str, str]:
    """Their versions are in their folders' names, which are far quicker to read than their metadata."""
    versions: dict[str, str] = {}
    for folder in sys.path:
        for metadata in sorted(Path(folder).glob("*.dist-info")):
            name, _, version = metadata.stem.rpartition("-")
            versions.setdefault(f"package {name.lower()}", version)
    return versions


def _program_files(experiment: Experiment) -> Iterator[Path]:
    """Each arm's program, if the agent is a command, and any script that the command names."""
    search = os.pathsep.join([*(f"{mount}/bin" for mount in experiment.mounts), os.environ.get("PATH", "")])
    for command in {experiment.agent_of(arm).command for arm in experiment.arms} - {()}:
        yield from (Path(word) for word in command[1:] if os.path.isabs(word) and os.path.isfile(word))
        if program := shutil.which(command[0], path=search):
            yield Path(program)
            yield Path(program).resolve().parent.parent / "package.json"  # npm's launchers seldom change


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "unreadable"


def load_plan(source: Source, has_results: bool = False) -> ExperimentPlan:
    """From a YAML file, or from a mapping with the keys of one. If it `has_results`, it needs no tasks."""
    file = None
    folder = Path.cwd()
    if not isinstance(source, Mapping):
        file = Path(source)
        if (file / "trials.jsonl").exists():
            raise InputError("these are results; give the experiment's YAML file, and this as --out", file)
        folder = file.parent.resolve()
    context = {"folder": folder, "has_results": has_results}
    # The user's modules come first, since they may register names that the policies use.
    for key, function in _read(source, _FunctionsOnly, context).named.items():
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
        try:
            inspect.signature(users_function(function)).bind_partial(*_SIGNATURES[key])
        except Exception as error:
            cause = f"{key}: cannot use {function} as a function of ({', '.join(_SIGNATURES[key])})"
            raise InputError(f"{cause}: {describe_error(error)}", file) from None
    experiment = _read(source, Experiment, context)
    path = experiment.tasks.path
    tasks = []
    if not path or path.exists():
        tasks = load_tasks(experiment.tasks)
    if experiment.graders == Graders() and not any(task.instance for task in tasks):
        experiment = experiment.model_copy(update={"graders": Graders(command=CommandGrader())})
    for task in tasks:
        if why := _why_unusable(experiment, task):
            raise InputError(f"task {task.id!r} {why}", file)
    for name in experiment.arms:
        _require_models(experiment, name, file)
    names = {"default", *(arm.policy.classifier for arm in experiment.arms.values() if arm.policy)}
    loaded = {name: load_classifier(name) for name in names}
    # A classifier that names no model does not warn in every trial. The answer says it once.
    quiet = {name: replace(classifier, calibrated_on=(), folds=()) for name, classifier in loaded.items()}
    for classifier in quiet.values():
        _ = classifier.identity  # worked out once, and then sent to workers with it
    cautions = list(dict.fromkeys(_cautions(experiment, tasks, loaded)))
    return ExperimentPlan(experiment, tasks, quiet, file, folder, cautions)


def _require_models(experiment: Experiment, arm: str, file: Path | None) -> None:
    """Refuse a policy whose models the agent would not call, or whose limit on cost could not be kept."""
    policy = experiment.policy_of(arm)
    agent = experiment.agent_of(arm)
    if agent.run:  # its adapter names the model, and refuses what it cannot do
        return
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
            parameters = inspect.signature(users_function(agent.kind)).parameters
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
            classifier = classifiers[arm.policy.classifier]
            model = experiment.agent_of(name).model
            if known := sum(classifier.trained_on(task.id) for task in tasks):
                yield f"The classifier {classifier.name} was trained on {known} of these tasks."
            if not classifier.knows(model):
                yield f"The classifier {classifier.name} is not calibrated on {model}."


class _FunctionsOnly(yaml_file.Section):
    """The `module:function` names in an experiment's file, by key. The rest is not checked yet."""

    named: dict[str, str]

    @classmethod
    def expand(cls, given: Any) -> Any:
        found = {
            "agent": dig(given, "agent", "kind") or dig(given, "agent"),
            "run": dig(given, "agent", "run"),
            "function": dig(given, "graders", "function"),
        }
        return {"named": {key: name for key, name in found.items() if isinstance(name, str) and ":" in name}}


def _read(source: Source, model: type[yaml_file.Model], context: dict[str, Any]) -> yaml_file.Model:
    if isinstance(source, Mapping):
        return yaml_file.validate(dict(source), model, context)
    return yaml_file.load(source, model, context)


def _why_unusable(experiment: Experiment, task: ExperimentTask) -> str | None:
    graders = experiment.graders
    kind = experiment.agent.kind
    if task.instance and (kind == "command" or experiment.agent.run):
        return "has no folder of its own, which this kind of agent needs"
    if task.instance and (graders.command or graders.golden is not None):
        return "is graded by the SWE-bench harness; a `command` or `golden` grader needs a task's folder"
    if task.instance and experiment.tasks.environment.get("environment_class") in ("local", "bubblewrap"):
        return "needs an environment of its own; to run it here, give `clones` under `tasks`"
    clones = experiment.tasks.clones
    if task.instance and clones and not (clones / task.instance["repo"]).is_dir():
        return f"needs a clone at {clones / task.instance['repo']}"
    if graders.command and not (graders.command.run or (task.test and task.test.run)):
        if task.fields:
            return "has no grader; add one, such as `graders: {function: module:function}`"
        return "has no `test` in its task.yaml, and `graders` names no command"
    if kind == "write-function" and not (task.file and task.check):
        return "needs `file` and `check` in its task.yaml for the write-function agent"
    return None
