"""An experiment's graders, as its file writes them."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from guardrail.experiments.agents.model import model_name
from guardrail.rules.actions import Positive, Seconds
from guardrail.rules.policy import Names
from guardrail.util.yaml_file import Section


def _inside(paths: tuple[str, ...]) -> tuple[str, ...]:
    tidy = tuple(os.path.normpath(path.replace("\\", "/")) for path in paths)
    if outside := [path for path in tidy if os.path.isabs(path) or path.split("/")[0] == ".."]:
        raise ValueError(f"give a path inside the workspace, not {outside[0]!r}")
    return tidy


class Command(Section):
    run: str | None = None  # by default, the task's own
    expect: str | None = None  # text that a passing output must hold
    timeout: Seconds = 60

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"run": given} if isinstance(given, str) else {} if given is True else super().expand(given)


class Rubric(Section):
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
        return {**given, "temperature": None} if given["temperature"] == "default" else given


class Graders(Section):
    command: Command | None = None
    golden: Annotated[Names, AfterValidator(_inside)] | None = None  # empty: all that the task has
    rubric: Rubric | None = None
    person: bool = False

    @classmethod
    def expand(cls, given: Any) -> Any:
        """A grader that is only named is used with its defaults."""
        given = [given] if isinstance(given, str) else super().expand(given)
        if isinstance(given, list):
            parts = [part if isinstance(part, dict) else {str(part): None} for part in given]
            if len(given := {name: part[name] for part in parts for name in part}) < len(parts):
                raise ValueError("a grader is named twice; join two commands with &&")
        if not isinstance(given, dict):
            return given
        bare: dict[str, Any] = {"command": {}, "golden": (), "rubric": {}, "person": True}
        return {name: bare.get(name) if value in (None, True) else value for name, value in given.items()}
