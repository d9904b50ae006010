"""The schema of an experiment's file."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationInfo, model_validator

from guardrail.agent.model import model_name
from guardrail.agent.shell import Calls
from guardrail.errors import InputError, too_new, unknown
from guardrail.experiments.functions import Function
from guardrail.rules.policy import Policy, Price, presets
from guardrail.rules.values import Count, Duration, Names, Positive
from guardrail.trajectory.messages import dig
from guardrail.util.yaml_file import Invalid, Section, Share

FORMAT = 1
KINDS = ("shell", "write-function", "mini-swe-agent", "command")


def digest(value: Any) -> str:
    """A hash of a JSON value that is the same on every machine."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _function(function: Any) -> Any:
    if not (callable(function) or re.fullmatch(r"[\w.]+:\w+", str(function))):
        raise ValueError(f"name a function as module:function, not {function!r}")
    return function


def _inside(paths: tuple[str, ...]) -> tuple[str, ...]:
    tidy = tuple(os.path.normpath(path.replace("\\", "/")) for path in paths)
    if outside := [path for path in tidy if os.path.isabs(path) or path.split("/")[0] == ".."]:
        raise ValueError(f"give a path inside the workspace, not {outside[0]!r}")
    return tidy


class CommandGrader(Section):
    short_key = "run"
    run: str | None = None  # by default, the task's own
    expect: str | None = None  # text that a passing output must hold
    timeout: Duration = 60


class RubricGrader(Section):
    text: str
    model: Annotated[str, AfterValidator(model_name)]
    base_url: str | None = None
    temperature: Annotated[float, Field(ge=0)] | None
    samples: Annotated[Positive, Field(ge=2, le=25)] = 3

    @classmethod
    def expand(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("temperature") is None:
            raise ValueError("give a `temperature`: a number, or `default` for the provider's own")
        if given["temperature"] == "default":
            return {**given, "temperature": None}
        return given


class Graders(Section):
    command: CommandGrader | None = None
    golden: Annotated[Names, AfterValidator(_inside)] | None = None  # empty: all that the task has
    rubric: RubricGrader | None = None
    function: Annotated[Function, PlainValidator(_function)] | None = None
    person: bool = False

    @classmethod
    def expand(cls, given: Any) -> Any:
        """A grader that is only named is used with its defaults."""
        if not isinstance(given, dict):
            return super().expand(given)
        bare: dict[str, Any] = {"command": {}, "golden": (), "rubric": {}, "person": True}
        return given | {name: bare.get(name) for name, value in given.items() if value in (None, True)}


def _located(path: Any, info: ValidationInfo, may_be_missing: bool = False) -> Path:
    found = Path((info.context or {}).get("folder", "."), os.path.expanduser(str(path).replace("\\", "/")))
    if not (may_be_missing or found.exists()):
        raise ValueError(f"nothing at {found}")
    return found.resolve()


def _needed_to_run(path: Any, info: ValidationInfo) -> Path:
    """A path that may be missing once there are results, since reporting them does not need it."""
    return _located(path, info, may_be_missing=bool((info.context or {}).get("has_results")))


def _kind(kind: Any) -> Any:
    if not (callable(kind) or kind in KINDS or re.fullmatch(r"[\w.]+:\w+", str(kind))):
        raise ValueError(f"{unknown('agent', kind, KINDS)} (name your own as module:function)")
    return kind


def _words(command: Any) -> Any:
    if isinstance(command, str):
        command = shlex.split(command.replace("\xa0", " "))  # one from a web page may have no-break spaces
    if isinstance(command, list) and not any("{task}" in str(word) for word in command):
        raise ValueError("the command needs `{task}`, which stands for the task's instruction")
    return command


def _policy(source: Any, info: ValidationInfo) -> Any:
    """A preset's name or a path is loaded here. A mapping is left to be read as part of this file."""
    if not isinstance(source, str | os.PathLike):
        return source
    if not isinstance(source, str) or (source not in presets() and re.search(r"[./\\]", source)):
        source = _located(source, info)
    try:
        return Policy.load(source)
    except InputError as error:
        raise ValueError(str(error)) from None


def _named(arms: Any) -> Any:
    """A list of presets names each arm after its own."""
    if isinstance(arms, list) and all(isinstance(arm, str) for arm in arms):
        named = {Path(arm).stem: arm for arm in arms}
        if len(named) == len(arms):
            return named
    if isinstance(arms, dict) and any(isinstance(name, bool) for name in arms):
        raise ValueError("YAML reads on, off, yes and no as true or false; quote such a name")
    return arms


NeededToRun = Annotated[Path, PlainValidator(_needed_to_run)]
Options = Annotated[Mapping[str, Any], BeforeValidator(Section.expand)]


class TaskSource(Section, coerce_numbers_to_str=True):
    path: NeededToRun | None = None
    rows: tuple[Any, ...] = ()  # the tasks themselves, in place of a path
    only: Names = ()
    skip: Names = ()
    offset: Count = 0
    limit: Positive | None = None
    regression: Names = ()
    environment: Options = Field(default_factory=dict)  # SWE-bench: the container's settings
    clones: NeededToRun | None = None  # SWE-bench: local repositories, run in the sandbox instead

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return {"rows": given}
        if isinstance(given, dict) and not given.keys() & {"path", "rows"}:
            raise ValueError("give the `path` of the tasks")
        if isinstance(given, str | os.PathLike):
            return {"path": given}
        return super().expand(given)


class AgentOverrides(Section, coerce_numbers_to_str=True):
    """What an arm may change about the agent."""

    model: Annotated[str, AfterValidator(model_name)] | None = None
    base_url: str | None = None
    calls: Calls = "native"
    prompt: str | None = None
    sampling: Options = Field(default_factory=dict)
    options: Options = Field(default_factory=dict)
    prices: Price | None = None
    command: Annotated[tuple[str, ...], BeforeValidator(_words, str | list[str])] = ()
    env: Mapping[str, str] = Field(default_factory=dict)  # for the command


class AgentSettings(AgentOverrides):
    kind: Annotated[Function, PlainValidator(_kind)] = "shell"
    run: Annotated[Function, PlainValidator(_function)] | None = None  # the whole agent, in place of `kind`

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, dict) and "command" in given:
            return {"kind": "command", **given}
        if isinstance(given, str) or callable(given):
            return {"kind": given}
        return super().expand(given)

    @model_validator(mode="after")
    def _has_its_model(self) -> Self:
        if self.kind in KINDS and self.kind != "command" and not (self.model or self.run):
            raise ValueError(f"the {self.kind} agent needs `model: openai:NAME` or `model: anthropic:NAME`")
        return self


class Arm(AgentOverrides):
    policy: Annotated[Policy | None, BeforeValidator(_policy)] = None
    retries: str | None = None  # the arm whose spending this one matches on plain retries

    @classmethod
    def expand(cls, given: Any) -> Any:
        if given == "none":
            return {}
        if isinstance(given, str | os.PathLike | Policy):
            return {"policy": given}
        return super().expand(given)


class TrialLimits(Section):
    steps: Positive = 30
    seconds: Duration = 1800
    tokens: Positive | None = None
    command_seconds: Duration = 60


class Experiment(Section, coerce_numbers_to_str=True):
    format: Literal[1] = 1
    name: str = ""
    cost_unit: str = "dollars"  # what `prices` count
    tasks: TaskSource
    agent: AgentSettings
    arms: Annotated[Mapping[str, Arm], BeforeValidator(_named), Field(min_length=1)]
    primary: str | None = None
    trials: Annotated[Positive, Field(le=100_000)] = 1
    graders: Graders = Field(default_factory=Graders)
    limits: TrialLimits = Field(default_factory=TrialLimits)
    seed: int = 0
    paired: bool = True
    reproducible: bool = False
    firing: Annotated[Share, Field(gt=0)] = 0.2
    mounts: tuple[NeededToRun, ...] = ()

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(version := dig(given, "format"), int) and version > FORMAT:
            raise Invalid(too_new(version, FORMAT), "format")
        return super().expand(given)

    @property
    def control(self) -> str:
        return next(iter(self.arms))

    def agent_of(self, name: str) -> AgentSettings:
        """The agent with that arm's changes. Plain retries use the agent of the arm that they match."""
        arm = self.arms[name]
        base = self.agent_of(arm.retries) if arm.retries else self.agent
        changed = {
            key: getattr(arm, key) for key in arm.model_fields_set if key in AgentOverrides.model_fields
        }
        changed["sampling"] = {**base.sampling, **arm.sampling}
        return base.model_copy(update=changed)

    def policy_of(self, name: str) -> Policy:
        """The policy as that arm runs it, with the agent's prices."""
        policy = self.arms[name].policy
        if not policy:  # it only observes, and knows the other arms' tools and prices
            others = [arm.policy for arm in self.arms.values() if arm.policy]
            policy = Policy(
                name="no guard",
                tools={tool: kind for other in reversed(others) for tool, kind in other.tools.items()},
                irreversible=tuple(pattern for other in others for pattern in other.irreversible),
                prices={model: price for other in reversed(others) for model, price in other.prices.items()},
            )
        agent = self.agent_of(name)
        prices = dict(policy.prices)
        if agent.model and agent.prices:
            prices[agent.model] = agent.prices
        # A guard that failed in silence, or held a run out, would look like one that had no effect.
        # One that calibrated itself would make a trial depend on those before it.
        changes = {"on_error": "raise", "holdout": 0, "self_calibrate": False, "prices": prices}
        return policy.model_copy(update=changes)

    @property
    def functions(self) -> dict[str, Function]:
        """The user's own functions, by the key that names each."""
        named = {"agent": self.agent.kind, "run": self.agent.run, "function": self.graders.function}
        return {key: function for key, function in named.items() if function and function not in KINDS}

    def leader_of(self, name: str) -> str | None:
        """The unguarded arm whose steps this one shares until a rule acts: the first with the same agent."""
        plain = [other for other, arm in self.arms.items() if not (arm.policy or arm.retries)]
        policy = self.arms[name].policy
        keeps_own_transcript = self.agent.command or self.agent.run
        if not self.paired or keeps_own_transcript or name in plain or (policy and policy.model):
            return None
        return next((other for other in plain if self.agent_of(other) == self.agent_of(name)), None)

    @model_validator(mode="after")
    def _arms_make_sense(self) -> Self:
        guarded = [name for name, arm in self.arms.items() if arm.policy]
        for name, arm in self.arms.items():
            if not re.fullmatch(r"\w[\w-]{0,39}", name):
                raise Invalid(f"name an arm with letters, digits, - and _, unlike {name!r}", "arms", name)
            if arm.retries and arm.policy:
                raise Invalid("an arm of plain retries takes no policy", "arms", name, "policy")
            if arm.retries and arm.retries not in guarded:
                raise Invalid(unknown("arm with a policy", arm.retries, guarded), "arms", name, "retries")
        if self.primary and self.primary not in (others := list(self.arms)[1:]):
            raise Invalid(unknown("arm besides the control", self.primary, others), "primary")
        return self

    @model_validator(mode="after")
    def _agents_make_sense(self) -> Self:
        is_command = self.agent.kind == "command"
        for agent in (self.agent, *map(self.agent_of, self.arms)):
            unused = sorted(agent.model_dump(exclude={"run", "prices"}, exclude_defaults=True))
            if agent.run and unused:
                cause = f"the function under `run` sets up its own agent, so `{unused[0]}` has no effect"
            elif bool(agent.command) != is_command or (agent.env and not is_command):
                cause = "`command` and `env` go with an agent that is a command, which needs one"
            elif not agent.model and any("{model}" in word for word in agent.command):
                cause = "the command has `{model}`, so the agent needs a `model`"
            elif is_command and (agent.prompt or agent.sampling or agent.options or self.reproducible):
                cause = "a command takes no `prompt`, `sampling` or `options`, and is not `reproducible`"
            else:
                continue
            raise Invalid(cause, "agent")
        return self
