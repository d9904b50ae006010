"""A policy: what to watch for, and what to do about it."""

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from guardrail.errors import InputError, too_new, unknown
from guardrail.rules.actions import Action
from guardrail.rules.conditions import When, all_tests
from guardrail.rules.values import Count, Duration, Names, Paths, Positive, listed, names
from guardrail.trajectory.step import Kind
from guardrail.util import yaml_file
from guardrail.util.yaml_file import Invalid, Section, Share, percent

FORMAT = 1


class Rule(Section):
    name: str = ""
    when: When
    do: Annotated[tuple[Action, ...], BeforeValidator(listed, list[Action] | Action), Field(min_length=1)]
    cooldown: Count = 5
    times: Positive | None = None

    @property
    def sends_back(self) -> bool:
        """Whether it is written to refuse a final answer."""
        at_finish = any(
            name in ("final", "broken_reply") and test.equals for name, test in all_tests(self.when)
        )
        return at_finish and not all(action.stop for action in self.do)


class Budget(Section):
    interventions: Count = 6
    extra_steps: Count = 80


class Policy(Section, coerce_numbers_to_str=True):
    """A guardrail policy."""

    format: Positive = FORMAT
    name: str = "custom"
    classifier: str = "default"
    false_alarms: Annotated[float, Field(gt=0, lt=1), BeforeValidator(percent, float | str)] = 0.10
    check: str | None = None
    check_timeout: Duration = 120
    check_sandbox: bool = False
    check_mounts: Paths = ()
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
    rules: Annotated[tuple[Rule, ...], BeforeValidator(listed)] = ()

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
        return policy if "name" in policy.model_fields_set else policy.model_copy(update={"name": path.stem})

    def actions(self) -> Iterator[tuple[Rule, Action]]:
        return ((rule, action) for rule in self.rules for action in rule.do)

    def is_irreversible(self, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.irreversible)

    @property
    def takes_snapshots(self) -> bool:
        rewinds = any(action.rollback or action.fork for _, action in self.actions())
        return self.files == "always" or (self.files == "auto" and rewinds)

    @property
    def needs_workspace(self) -> str | None:
        """The first thing in the policy that needs one, for a message."""
        if self.files == "none":
            return None
        for rule, action in self.actions():
            if action.rollback or action.fork:
                return f"{action.name} in rule {rule.name!r}"
        if self.check:
            return "`check`"
        return "`files: always`" if self.files == "always" else None

    @property
    def signal_names(self) -> set[str]:
        """The names that its rules test, or show in a text."""
        texts = (action.model_dump_json() for _, action in self.actions())
        shown = {name for text in texts for name in re.findall(r"\{(\w+)\}", text)}
        return shown | {name for rule in self.rules for name, _ in all_tests(rule.when)}

    @property
    def reads_single_tests(self) -> bool:
        """Whether the check should be asked for each test's result, and not only its exit code."""
        to_best = any(action.rollback and action.rollback.to == "best" for _, action in self.actions())
        return to_best or self.check == "auto" or "regression" in self.signal_names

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
    def _command(cls, command: Any) -> Any:
        return str(command).lower() if isinstance(command, bool) else command  # the shell's true and false

    @field_validator("tools", mode="before")
    @classmethod
    def _one_tool_for_each_key(cls, tools: Any) -> Any:
        if isinstance(tools, Mapping):
            return {name: kind for key, kind in tools.items() for name in names(key)}
        return {} if tools is None else tools

    @field_validator("files", mode="before")
    @classmethod
    def _not_a_boolean(cls, files: Any) -> Any:
        if isinstance(files, bool):
            raise ValueError(f"takes auto, always or none; write `files: {'always' if files else 'none'}`")
        return files

    @field_validator("classifier")
    @classmethod
    def _located(cls, name: str, info: ValidationInfo) -> str:
        shipped = _shipped("classifiers", ".json")
        if name in shipped:
            return name
        path = Path((info.context or {}).get("folder", "."), os.path.expanduser(name.replace("\\", "/")))
        if not path.is_file():
            raise ValueError(f"no file at {path}" if path.suffix else unknown("classifier", name, shipped))
        return str(path.resolve())

    @field_validator("rules")
    @classmethod
    def _named(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        given = [rule.name or f"rule-{index + 1}" for index, rule in enumerate(rules)]
        for index, name in enumerate(given):
            if name in given[:index]:
                raise Invalid(f"two rules are named {name!r}", index, "name")
        return tuple(rule.model_copy(update={"name": name}) for rule, name in zip(rules, given, strict=True))

    @model_validator(mode="after")
    def _parallel_is_reversible(self) -> Self:
        for rule, action in self.actions():
            if action.fork and action.fork.parallel and self.irreversible:
                cause = "parallel is refused beside `irreversible`: two branches could each make such a call"
                raise Invalid(cause, "rules", self.rules.index(rule), "do", rule.do.index(action), "fork")
        return self


def presets() -> dict[str, Path]:
    return _shipped("policies", ".yaml")


def _shipped(package: str, suffix: str) -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files(f"guardrail.{package}"))).glob(f"*{suffix}"))}
