"""An experiment with its tasks and classifiers loaded, checked before anything is paid for."""

import ast
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from guardrail.agent.model import same_provider
from guardrail.errors import InputError
from guardrail.experiments.definition import (
    KINDS,
    CommandGrader,
    Experiment,
    Function,
    Graders,
    digest,
    users_function,
)
from guardrail.experiments.tasks import ExperimentTask, load_tasks
from guardrail.monitor.classifier import Classifier, load_classifier
from guardrail.rules.policy import require_price
from guardrail.util import yaml_file
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

Source = str | os.PathLike[str] | Mapping[str, Any]
_SIGNATURES = {"agent": ("messages", "workspace"), "run": ("task", "guard"), "function": ("task", "result")}
_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class ExperimentPlan:
    experiment: Experiment
    tasks: list[ExperimentTask]  # empty if they are not on this machine, and the results are
    classifiers: dict[str, Classifier]  # by the name that a policy gives
    file: Path | None
    cautions: list[str]

    @property
    def name(self) -> str:
        if self.experiment.name:
            return self.experiment.name
        return self.file.stem if self.file else "experiment"

    @property
    def folder(self) -> Path:
        return _folder_of(self.file)

    @property
    def modules(self) -> dict[str, Path]:
        """The file of each function that is named as `module:function`, by its key."""
        named = self.experiment.functions.items()
        files = {key: sys.modules[_module_of(name)].__file__ for key, name in named if isinstance(name, str)}
        return {key: Path(file) for key, file in files.items() if file}

    def fingerprint(self) -> dict[str, str]:
        """A digest of each part that shapes a run. Addresses, prices and graders do not."""
        experiment = self.experiment
        parts = experiment.model_dump(
            include={"primary", "trials", "limits", "seed", "paired", "reproducible"}
        )
        parts["tasks"] = [(t.id, t.instruction, t.files, t.check, t.file, t.instance) for t in self.tasks]
        parts["environment"] = experiment.tasks.environment
        kind = experiment.agent.run or experiment.agent.kind
        module = self.modules.get("agent")
        source = module.read_text("utf-8", "replace") if module else ""
        agent_name = kind if isinstance(kind, str) else getattr(kind, "__qualname__", "")
        parts["agent"] = [agent_name, source]
        parts["arms"] = [self._arm(name) for name in experiment.arms]
        if kind not in KINDS:
            parts |= {f"module {name}": text for name, text in sorted(self._agent_sources(kind).items())}
        if fields := [task.fields for task in self.tasks if task.fields]:
            parts["fields of the tasks"] = fields
        if images := [task.image for task in self.tasks if task.image]:
            parts["images"] = images
        return {name: digest(part)[:16] for name, part in parts.items()}

    def _agent_sources(self, agent: Function) -> dict[str, str]:
        """Without the grader, which may share the agent's file: a change to it needs only new grades."""
        sources = _sources_of(_module_of(agent))
        if (grader := self.experiment.graders.function) and _module_of(grader) in sources:
            name = _module_of(grader)
            sources[name] = _without_function(sources[name], getattr(users_function(grader), "__name__", ""))
        return sources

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


def _folder_of(file: Path | None) -> Path:
    folder = file.parent if file else Path()
    return folder.resolve()


def load_plan(source: Source, has_results: bool = False) -> ExperimentPlan:
    """From a YAML file, or from a mapping with the keys of one. If it `has_results`, it needs no tasks."""
    file = None if isinstance(source, Mapping) else Path(source)
    folder = _folder_of(file)
    context = {"folder": folder, "has_results": has_results}
    # The user's modules come first, since they may register names that the policies use.
    for key, function in _read(source, _FunctionsOnly, context).named.items():
        _import_function(key, function, folder, file)
    experiment = _read(source, Experiment, context)
    path = experiment.tasks.path
    tasks = load_tasks(experiment.tasks) if not path or path.exists() else []
    if experiment.graders == Graders() and not any(task.instance for task in tasks):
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
    cautions = list(dict.fromkeys(_cautions(experiment, tasks, loaded)))
    return ExperimentPlan(experiment, tasks, quiet, file, cautions)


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
    named: dict[str, Any]

    @classmethod
    def expand(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            given = {}
        agent = given.get("agent")
        if not isinstance(agent, dict):
            agent = {"kind": agent}
        graders = given.get("graders")
        if not isinstance(graders, list):
            graders = [graders]
        grader = next(
            (each["function"] for each in graders if isinstance(each, dict) and "function" in each), None
        )
        return {"named": {"agent": agent.get("kind"), "run": agent.get("run"), "function": grader}}


def _read(source: Source, model: type[yaml_file.Model], context: dict[str, Any]) -> yaml_file.Model:
    if isinstance(source, Mapping):
        return yaml_file.validate(dict(source), model, context)
    return yaml_file.load(source, model, context)


def _import_function(key: str, function: Any, folder: Path, file: Path | None) -> None:
    if not isinstance(function, str) or ":" not in function:
        return
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        inspect.signature(users_function(function)).bind_partial(*_SIGNATURES[key])
    except Exception as error:
        cause = (
            f"cannot use {function} as a function of ({', '.join(_SIGNATURES[key])}): {describe_error(error)}"
        )
        raise InputError(f"{key}: {cause}", file) from None


def _module_of(function: Function) -> str:
    if isinstance(function, str):
        return function.partition(":")[0]
    return str(getattr(function, "func", function).__module__)  # `func`, of a partial


def describe_error(error: BaseException) -> str:
    """The error, and the last place in the user's own code that it passed through."""
    text = shorten(Redactor().text(f"{type(error).__name__}: {error}"), 500)
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        file = frame.f_code.co_filename
        if not (_is_library(package) or _INSTALLED.intersection(Path(file).parts) or file.startswith("<")):
            return f"{text} (at {file}:{line}, in {frame.f_code.co_name})"
    return text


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


def _sources_of(module: str) -> dict[str, str]:
    """The source of `module` and of all that it imports, by name, without installed packages.

    It reads the source and runs none, so it also finds an import inside a function that has not been called.
    """
    sources: dict[str, str] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if not name or name in sources:
            continue
        waiting.append(name.rpartition(".")[0])
        if file := _find(name):
            source = file.read_bytes()
            sources[name] = source.decode(errors="replace").replace("\r\n", "\n")
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            waiting += _imported(source, package)
    return sources


def _is_library(package: str) -> bool:
    return package == "guardrail" or package in sys.stdlib_module_names


def _without_function(source: str, name: str) -> str:
    module = ast.parse(source)
    module.body = [node for node in module.body if getattr(node, "name", None) != name]
    return ast.unparse(module)


def _find(name: str) -> Path | None:
    top, *rest = name.split(".")
    if _is_library(top):
        return None
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # a script that is running, which has no spec
        return None
    if not spec:
        return None
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [
        file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py"))
    ]
    if not places and not rest and spec.origin:
        files = [Path(spec.origin)]
    own = (file for file in files if file.suffix == ".py" and not _INSTALLED.intersection(file.parts))
    return next((file for file in own if file.is_file()), None)


def _imported(source: bytes, package: str) -> Iterator[str]:
    """Names that may be modules. `from a import b` gives a.b, whether or not b is one."""
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # importing it will report that
        return
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                above = package.rsplit(".", level - 1)[0] if level else ""
                yield from (".".join(filter(None, (above, module, alias.name))) for alias in names)
            case ast.Call(
                ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]
            ):
                yield name.lstrip(".")
