"""A policy: what to watch for, and what to do about it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from guardrail import register
from guardrail.errors import Held, InputError, too_new, unknown
from guardrail.monitor.spend import price_of
from guardrail.rules.rule import (
    PROGRAMS,
    Action,
    AgentModel,
    Fork,
    Rule,
    is_verdict,
    known_agent,
)
from guardrail.rules.values import Count, Duration, Names, Number, Paths, Positive, listed, names
from guardrail.trajectory.acts import blocks_rollback
from guardrail.trajectory.step import Kind, Usage
from guardrail.trajectory.verdict import CHECK_SIGNALS
from guardrail.util import yaml_file
from guardrail.util.yaml_file import Invalid, Section, Share, allow_short_forms, percent

FORMAT = 1
STRONGER = "stronger_model"  # in an action, stands for the value of the key of that name
Dollars = Annotated[Number, Field(ge=0)]


class Budget(Section):
    interventions: Count = 6
    extra_steps: Count = 80


class Limits(Section):
    """The run ends when it reaches one of these."""

    cost: Annotated[Number, Field(gt=0)] | None = None
    tokens: Positive | None = None
    steps: Positive | None = None
    minutes: Duration | None = None

    @property
    def any(self) -> bool:
        return bool(self.cost or self.tokens or self.steps or self.minutes)

    def exceeded_by(self, cost: float, tokens: float, steps: float, seconds: float) -> str | None:
        """The outcome for the first limit that these amounts pass."""
        pairs = {
            "cost limit": (cost, self.cost),
            "token limit": (tokens, self.tokens),
            "step limit": (steps, self.steps),
            "time limit": (seconds / 60, self.minutes),
        }
        return next((name for name, (amount, limit) in pairs.items() if limit and amount > limit), None)


class Price(Section):
    """Dollars for a million tokens. Cached tokens cost as much as other input, unless they have a rate."""

    input: Dollars
    output: Dollars
    cached: Dollars | None = None
    cache_write: Dollars | None = None

    def of(self, usage: Usage) -> float:
        fresh = max(usage.input - usage.cached - usage.cache_write, 0)
        cached_rate = self.input if self.cached is None else self.cached
        write_rate = self.input if self.cache_write is None else self.cache_write
        cached = usage.cached * cached_rate
        written = usage.cache_write * write_rate
        return (fresh * self.input + cached + written + usage.output * self.output) / 1e6


class Agent(Section, json_schema_extra=lambda schema: allow_short_forms(schema, {"type": "string"})):
    """A model or an agent program that the guard calls itself."""

    short_key = "model"
    model: str | None = None  # or `claude`, `codex`, or one of these with `:MODEL`
    command: str | None = None
    executable: str | None = None  # what starts `claude` or `codex`, if not that name
    timeout: Duration = 180

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, str) and given.startswith("{"):  # the full form, from a command line
            try:
                return yaml.safe_load(given)
            except yaml.YAMLError:
                raise ValueError("""write a command as {command: "my-agent {task}"}""") from None
        return super().expand(given)

    @field_validator("model")
    @classmethod
    def _known(cls, name: str | None) -> str | None:
        if name is None:
            return None
        return known_agent(name, judges=cls is Judge)

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if self.command is not None and not self.command.strip():
            raise Invalid("the command is empty", "command")
        if self.model and self.command:
            raise Invalid("give `model` or `command`, not both", "command")
        if self.executable and not (self.model and self.program):
            raise Invalid("`executable` is for `model: claude` or `model: codex`", "executable")
        return self

    @property
    def name(self) -> str:
        if self.command:
            return f"`{self.command}`"
        # Only a reviewer may go unnamed.
        return self.model or next((name for name in PROGRAMS if shutil.which(name)), PROGRAMS[0])

    @property
    def program(self) -> str | None:
        """`claude` or `codex`, if it is one of them. A name that the user registered comes first."""
        first = self.name.partition(":")[0]
        registered = self.name in register.model.named or self.name in register.judge.named
        if first in PROGRAMS and not registered:
            return first
        return None

    @property
    def program_model(self) -> str:
        return self.name.partition(":")[2]

    @property
    def is_program(self) -> bool:
        return bool(self.command or self.program)


class Judge(Agent):
    """Gives the `rejected` signal, and compares attempts."""

    rubric: str | None = None
    max_tokens: Annotated[Positive, Field(ge=500)] = 100_000

    @model_validator(mode="after")
    def _is_named(self) -> Self:
        if not (self.model or self.command):
            raise Invalid("a judge needs `model` or `command`")
        return self


class Reviewer(Agent):
    """Gives the `review_passes` signal. With no name, it is Claude Code if installed, or else Codex."""

    timeout: Duration = 1200


class Policy(Section, coerce_numbers_to_str=True):
    """A guardrail policy."""

    format: Positive = FORMAT
    name: str = "custom"
    extends: str | None = None
    model: AgentModel | None = None
    stronger_model: AgentModel | None = None
    judge: Judge | None = None
    reviewer: Reviewer | None = None
    limits: Limits = Field(default_factory=Limits)
    prices: Annotated[Mapping[str, Price], BeforeValidator(Section.expand)] = {}
    classifier: str = "default"
    false_alarms: Annotated[float, Field(gt=0, lt=1), BeforeValidator(percent, float | str)] = 0.10
    self_calibrate: bool = True
    check: str | Mapping[str, str] | None = None
    check_timeout: Duration = 120
    check_sandbox: bool = True
    check_mounts: Paths = ()
    check_env: Names = ()
    check_network: bool = False
    protect: Paths = ()
    tools: Mapping[str, Kind] = {}
    irreversible: Names = ()
    files: Literal["auto", "always", "none"] = "auto"
    ignore: Paths = ()
    max_file_size: Positive | None = None
    budget: Budget = Field(default_factory=Budget)
    turns: Literal["one", "many"] = "one"
    alternate_roles: bool | None = None
    holdout: Share = 0
    journal_text: bool = True
    on_error: Literal["log", "raise"] = "log"
    rules: Annotated[tuple[Rule, ...], BeforeValidator(listed)] = Field(default=(), validate_default=True)

    @classmethod
    def expand(cls, given: Any) -> Any:
        """Fill in the keys of the preset that it extends. `_named` adds that preset's rules."""
        if not isinstance(given, dict):
            return super().expand(given)
        if given.get("extends"):
            if str(given["extends"]) not in presets():
                raise Invalid(unknown("preset", given["extends"], presets()), "extends")
            inherited = cls.load(given["extends"]).model_dump(exclude_unset=True, exclude={"name", "rules"})
            given = _merged(inherited, given)
        if given.get("reviewer") is not None:  # its findings are tests, which something must run
            given = {"check": "auto", **given}
        return given

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Mapping[str, Any] | Policy") -> "Policy":
        """Read and validate a policy.

        Args:
            source: A preset's name, a YAML file's path, a mapping with the keys of one, or a `Policy`.
        """
        if isinstance(source, Policy):
            return source
        if isinstance(source, Mapping):
            return yaml_file.validate(dict(source), cls)
        path = presets().get(source, Path(source)) if isinstance(source, str) else Path(source)
        if not path.exists() and not path.suffix and len(path.parts) == 1:
            raise InputError(unknown("preset", str(source), presets()))
        policy = yaml_file.load(path, cls, {"folder": path.parent})
        if "name" in policy.model_fields_set:
            return policy
        return policy.model_copy(update={"name": path.stem})

    def actions(self) -> Iterator[tuple[Rule, Action]]:
        """Every action that may be carried out, with its rule."""
        return ((rule, action) for rule in self.rules if not rule.shadow for action in rule.do)

    @property
    def checks_before_calls(self) -> bool:
        """Whether a `before` rule needs a verdict, which it then gets even in a run that is held out."""
        return any(rule.before and rule.tests_a_verdict for rule in self.rules)

    @property
    def reviews_calls(self) -> bool:
        return any(rule.before is not None for rule in self.rules)

    def resolve_model(self, name: str | None) -> str | None:
        """The model that an action's name for one stands for."""
        if name != STRONGER:
            return name
        if not self.stronger_model:
            raise Held(
                f"no stronger model is named; add `{STRONGER}: NAME` to a policy with `extends: ladder`"
            )
        return self.stronger_model

    @property
    def agent_models(self) -> list[str]:
        """Every model that it may give the agent."""
        named = [self.model, *(model for _, action in self.actions() for model in action.models)]
        resolved = (self.stronger_model if name == STRONGER else name for name in named)
        return list(dict.fromkeys(filter(None, resolved)))

    @property
    def guard_agents(self) -> list[Agent]:
        """Every model and program that the guard may call itself."""
        agents: list[Agent | None] = [self.judge, self.reviewer]
        for _, action in self.actions():
            if action.nudge and action.nudge.advisor:
                agents.append(Agent(model=action.nudge.advisor))
            if action.edit_context and action.edit_context.summarise:
                agents.append(Agent(model=action.edit_context.summarise))
            if action.fork:
                agents.append(self.judge_of(action.fork))
        return [agent for agent in agents if agent and agent.name not in register.judge.named]

    @property
    def guard_models(self) -> list[str]:
        return list(dict.fromkeys(agent.name for agent in self.guard_agents if not agent.is_program))

    def judge_of(self, fork: Fork) -> Judge | None:
        if fork.judge:
            return Judge(model=fork.judge, timeout=fork.timeout)
        return self.judge

    @property
    def checks(self) -> Mapping[str, str]:
        """Each check's command, or `auto`, by its name."""
        if not self.check:
            return {}
        if isinstance(self.check, str):
            return {"tests": self.check}
        return self.check

    @property
    def verdict_names(self) -> set[str]:
        """The verdicts that its rules test. A review needs `regression` too, to judge a revision."""
        names = {name for rule in self.rules for name, _ in rule.tests if is_verdict(name)}
        if "review_passes" in names:
            return names | {"regression"}
        return names

    @property
    def counted_verdicts(self) -> set[str]:
        """The verdicts that can reject work: those that its rules test, and the check that a fork uses."""
        names = self.verdict_names
        if self.forks_by_check and CHECK_SIGNALS.isdisjoint(names):
            names |= {"regression", "check_passes"}
        return names

    @property
    def forks_by_check(self) -> bool:
        forks = (action.fork for _, action in self.actions() if action.fork)
        return bool(self.check) and any("check" in fork.select for fork in forks)

    def is_irreversible(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.irreversible)

    def blocking_tools(self, names: Iterable[str]) -> list[str]:
        """Those of the tools in `names` that a rollback, retry or fork of this policy would not cross."""
        if not any(action.goes_back for _, action in self.actions()):
            return []
        return [name for name in names if self.is_irreversible(name) or blocks_rollback(name, self.tools)]

    @property
    def takes_snapshots(self) -> bool:
        rewinds = any(action.goes_back for _, action in self.actions())
        compares = self.check or self.verdict_names
        return self.files == "always" or (self.files == "auto" and (rewinds or bool(compares)))

    @property
    def needs_workspace(self) -> str | None:
        """The first thing in the policy that needs one, for a message."""
        if self.files == "none":
            return None
        for rule, action in self.actions():
            if action.goes_back:
                return f"{action.name} in rule {rule.name!r}"
        if self.check:
            return "`check`"
        if self.files == "always":
            return "`files: always`"
        return None

    @property
    def signal_names(self) -> set[str]:
        """The names that its rules test, or show in a text."""
        texts = (action.model_dump_json() for rule in self.rules for action in rule.do)
        shown = {name for text in texts for name in re.findall(r"\{(\w+)\}", text)}
        return shown | {name for rule in self.rules for name, _ in rule.tests}

    @property
    def uses_risk(self) -> bool:
        selectors = (name for _, action in self.actions() if action.fork for name in action.fork.select)
        return not {"alarm", "risk"}.isdisjoint((*self.signal_names, *selectors))

    @field_validator("format")
    @classmethod
    def _readable(cls, version: int) -> int:
        if version > FORMAT:
            raise ValueError(too_new(version, FORMAT))
        return version

    @field_validator("check", mode="before")
    @classmethod
    def _commands(cls, check: Any) -> Any:
        if isinstance(check, Mapping):
            for name, command in check.items():
                if not isinstance(command, str | bool) or command == "":
                    raise Invalid(f"the check {name!r} needs a command, or `auto`", str(name))
            return {name: cls._commands(command) for name, command in check.items()}
        if isinstance(check, list | tuple):
            raise ValueError("give one command, or several by name, as in {tests: auto, types: mypy src}")
        if isinstance(check, bool):  # the shell's true and false
            return str(check).lower()
        return check

    @field_validator("tools", mode="before")
    @classmethod
    def _one_tool_for_each_key(cls, tools: Any) -> Any:
        if isinstance(tools, Mapping):
            return {name: kind for key, kind in tools.items() for name in names(key)}
        if tools is None:
            return {}
        return tools

    @field_validator("files", mode="before")
    @classmethod
    def _not_a_boolean(cls, files: Any) -> Any:
        if isinstance(files, bool):
            meant = "always" if files else "none"
            raise ValueError(f"takes auto, always or none; write `files: {meant}`")
        return files

    @field_validator("classifier")
    @classmethod
    def _located(cls, name: str, info: ValidationInfo) -> str:
        shipped = _shipped("classifiers", ".json")
        if name in shipped:
            return name
        path = Path((info.context or {}).get("folder", "."), os.path.expanduser(name.replace("\\", "/")))
        if not path.is_file():
            if path.suffix:
                raise ValueError(f"no file at {path}")
            raise ValueError(unknown("classifier", name, shipped))
        return str(path.resolve())

    @field_validator("rules")
    @classmethod
    def _named(cls, rules: tuple[Rule, ...], info: ValidationInfo) -> tuple[Rule, ...]:
        given = [rule.name or f"rule-{index + 1}" for index, rule in enumerate(rules)]
        for index, name in enumerate(given):
            if name in given[:index]:
                raise Invalid(f"two rules are named {name!r}", index, "name")
        own = {name: rule.model_copy(update={"name": name}) for rule, name in zip(rules, given, strict=True)}
        inherited: tuple[Rule, ...] = ()
        if info.data.get("extends"):
            inherited = cls.load(info.data["extends"]).rules
        replaced = [own.pop(rule.name, rule) for rule in inherited]
        return (*own.values(), *replaced)

    @model_validator(mode="after")
    def _verdicts_have_a_source(self) -> Self:
        for index, rule in enumerate(self.rules):
            used = {name for name, _ in rule.tests if is_verdict(name)}
            if any(action.rollback and action.rollback.to == "best" for action in rule.do):
                used.add("to: best")
            for name in sorted(used):
                cause = None
                if name == "rejected":
                    if not self.judge:
                        cause = "needs a `judge`, such as `judge: openai:gpt-5-mini`"
                elif name == "review_passes" and not self.reviewer:
                    cause = "needs a `reviewer`, such as `reviewer: codex`"
                elif not self.check:
                    cause = "needs a `check`: your test command, or `check: auto`"
                elif name != "check_passes" and self.files == "none":
                    cause = "compares files with the start, so it is refused under `files: none`"
                if cause:
                    raise Invalid(f"`{name}` {cause}", "rules", index, "when", name)
        return self

    @model_validator(mode="after")
    def _forks_have_a_judge(self) -> Self:
        for rule, action in self.actions():
            if action.fork and "judge" in action.fork.select and not self.judge_of(action.fork):
                place = ("rules", self.rules.index(rule), "do", rule.do.index(action), "fork", "select")
                raise Invalid("the judge selector needs `judge: MODEL` beside it, or in the policy", *place)
        return self

    @model_validator(mode="after")
    def _cost_can_be_counted(self) -> Self:
        for key, agent in (("judge", self.judge), ("reviewer", self.reviewer)):
            if agent and agent.command and self.limits.cost:
                cause = "a command's cost cannot be counted, so a limit on cost cannot be kept"
                raise Invalid(f"{cause}; use claude, codex or a model, or limit its `timeout`", key)
        return self

    @model_validator(mode="after")
    def _parallel_is_reversible(self) -> Self:
        for rule, action in self.actions():
            if action.fork and action.fork.parallel and self.irreversible:
                cause = "parallel is refused beside `irreversible`: two branches could each make such a call"
                raise Invalid(cause, "rules", self.rules.index(rule), "do", rule.do.index(action), "fork")
        return self


def _merged(inherited: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    merged = {**inherited, **own}
    for key, value in own.items():
        if isinstance(value, Mapping) and isinstance(inherited.get(key), Mapping):
            merged[key] = _merged(inherited[key], value)
    return merged


def presets() -> dict[str, Path]:
    return _shipped("policies", ".yaml")


def _shipped(package: str, suffix: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files(f"guardrail.{package}"))).glob(f"*{suffix}"))}


def require_price(policy: Policy, model: str | None, limited: bool = False) -> None:
    """Refuse a limit on cost, the policy's or with `limited` another, if this model has no price."""
    if not (limited or policy.limits.cost) or price_of(model, Usage(1, 1), policy.prices) is not None:
        return
    if not model:
        raise InputError(
            "`limits: {cost: ...}` needs to know the model: pass model=, or set `model` in the policy"
        )
    example = f"prices: {{{model}: {{input: 1.25, output: 10}}}}"
    raise InputError(f"`limits: {{cost: ...}}` needs a price for {model!r}; add one, as in `{example}`")
