"""Programs keep working, and stored data keeps opening."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest
import typer
from scripts import commands, guard_with, shell

from guardrail import Policy, Run, register
from guardrail.cli.main import build
from guardrail.experiments.definition import Experiment
from guardrail.monitor.features import FEATURES
from guardrail.rules.policy import presets
from guardrail.rules.rule import symptom_names
from guardrail.rules.values import PLACEHOLDERS
from guardrail.sessions.table import OverlayOptions
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs
from guardrail.util.yaml_file import Section
from guardrail.viewer.index import RunIndex

FORMAT_1 = Path(__file__).parents[1] / "formats/1"
PACKAGES = (
    "guardrail",
    "guardrail.testing",
    "guardrail.analysis",
    "guardrail.experiments",
    "guardrail.learning",
    "guardrail.integrations",
)
# Documented names that live outside those packages' `__all__`.
NAMES = {
    "guardrail.experiments.journals": ["compare_journals"],
    "guardrail.experiments.recorded": ["compare_recorded"],
    "guardrail.integrations.langchain": ["GuardrailMiddleware"],
    "guardrail.integrations.langgraph": ["add_guardrail", "switchable"],
    "guardrail.integrations.pydantic_ai": ["GuardrailCapability"],
    "guardrail.integrations.claude_code": ["sdk_hooks"],
    "guardrail.integrations.mini_swe_agent": ["GuardedAgent", "GuardedInteractiveAgent", "remote"],
    "guardrail.integrations.openai_agents": ["guarded_config"],
    "guardrail.register": ["action", "feature", "judge", "model", "selector", "symptom"],
    "guardrail.server": ["Server", "ServerSettings"],
    "guardrail.trajectory.readers": ["read_runs"],
    "guardrail.trajectory.recorded": ["RecordedRun"],
    "guardrail.trajectory.step": ["Call", "Usage"],
    "guardrail.tuning": ["tune"],
    "guardrail.workspace": ["Ran"],
}


def parameters(name, value):
    """Each parameter by name, and by position where it can be passed so."""
    yield name
    if inspect.isfunction(value) or (
        inspect.isclass(value) and not issubclass(value, Exception | Policy | Run | dict)
    ):
        for at, parameter in enumerate(inspect.signature(value).parameters.values()):
            place = f" at {at}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({parameter.name}{place})"


def python_names():
    for path, names in ({path: import_module(path).__all__ for path in PACKAGES} | NAMES).items():
        for name in names:
            yield from parameters(full := f"{path}.{name}", value := getattr(import_module(path), name))
            for owner in getattr(value, "__mro__", ()):
                own = vars(owner) if owner.__module__.startswith("guardrail") else {}
                for member in (member for member in own if not member.startswith(("_", "model_"))):
                    yield from parameters(f"{full}.{member}", own[member])


def run_attributes():
    with guard_with().watch() as run:
        return [f"guardrail.Run.{name}" for name in dir(run) if not name.startswith("_")]


def flags(command, words):
    yield words
    yield from (
        f"{words} {flag}" for parameter in command.params for flag in parameter.opts if flag[0] == "-"
    )
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from flags(subcommand, f"{words} {name}")


def keys(kind, prefix, above=()):
    """Every key that a file may have under `prefix`, where the value there is of the type `kind`."""
    if isinstance(kind, type) and issubclass(kind, Section) and kind not in above:
        for name, field in kind.model_fields.items():
            yield (key := prefix + (field.alias or name))
            yield from keys(field.annotation, f"{key}.", (*above, kind))
    for inner in get_args(kind):
        yield from keys(inner, prefix, above)


def surface():
    signals = (*register.SIGNALS, *FEATURES, *symptom_names())
    return {
        *python_names(),
        *run_attributes(),
        *flags(typer.main.get_command(build()), "$ guardrail"),
        *keys(Policy, "policy key "),
        *keys(Experiment, "experiment key ", (Policy,)),
        *(f"adapter option {name}" for name in OverlayOptions.__annotations__),
        *(f"before {name}" for name in register.CALL_TESTS),
        *(f"selector {name}" for name in register.SELECTORS),
        *(f"signal {name}" for name in signals),
        *(f"placeholder {name}" for name in PLACEHOLDERS),
        *(f"preset {name}" for name in presets()),
    }


def test_no_released_name_or_flag_has_gone():
    assert set(Path(__file__).with_name("public.txt").read_text().splitlines()) - surface() == set()


def test_every_name_that_the_docs_or_examples_import_is_in_the_surface():
    root, known = Path(__file__).parents[2], surface()
    for file in [root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.py")]:
        for path, names in re.findall(
            r"^from (guardrail[\w.]*) import (.+)$", file.read_text(), re.MULTILINE
        ):
            assert {f"{path}.{name}" for name in names.split(", ")} <= known, file


def test_a_policy_of_format_1_opens():
    policy = Policy.load(FORMAT_1 / "policy.yaml")
    assert [action.name for _, action in policy.actions()] == [
        "nudge",
        "rollback",
        "stop",
        "edit_context",
        "fork",
    ]
    assert (policy.false_alarms, policy.rules[2].do[0].fork.origin) == (0.05, 3)


def test_a_journal_of_format_1_opens_whole():
    (run,) = read_runs([FORMAT_1 / "journal.jsonl.gz"])
    assert (run.run_id, run.success, commands(run.messages)) == ("sample", True, ["ls", "echo right > a.txt"])
    assert [step.survived for step in run.guarded.steps] == [True, False, False, True, True]
    assert [made.details.get("winner") for made in run.guarded.interventions] == [None, 2]


def test_a_journal_of_format_1_opens_with_its_verdicts_and_its_retry():
    (run,) = read_runs([FORMAT_1.with_name("1-added") / "journal-with-retry.jsonl"])
    assert (run.model, run.cost, run.messages[-1]["content"]) == ("small", 0.003, "Second answer.")
    assert [(step.model, step.verdict.accepted) for step in run.guarded.steps] == [
        ("small", False),
        ("large", True),
    ]
    assert [made.action for made in run.guarded.interventions] == ["retry"]


def test_a_journal_of_format_1_opens_with_its_client():
    (run,) = RunIndex([FORMAT_1.with_name("1-added") / "journal-with-client.jsonl"]).refresh()
    assert (run.run_id, run.steps, run.process, run.client) == ("proxied", 1, "7@sample", "9@sample")


def test_a_run_of_format_1_resumes_in_mid_fork():
    run = guard_with(files="none").resume(json.loads((FORMAT_1 / "run-state.json").read_text()))
    assert (run.forking, run.steps, commands(run.messages)) == (True, 3, ["cat a.txt"])
    messages = run.step(run.messages + ScriptedModel(["42"]).step(run.messages, shell(None)))
    assert (run.outcome, messages[-1]["content"]) == ("finished", "42")


def test_a_run_of_format_2_resumes_during_a_retry_and_keeps_the_better_attempt():
    register.judge("strict")(lambda attempt: "Not good enough.")
    policy = {
        "files": "none",
        "judge": "strict",
        "prices": {"small": {"input": 1, "output": 1}, "large": {"input": 2, "output": 2}},
    }
    run = guard_with(**policy).resume(json.loads((FORMAT_1.with_name("2") / "run-state.json").read_text()))
    assert (run.model, run.steps, run.cost, commands(run.messages)) == ("large", 3, 0.004, ["cat a.txt"])
    run.close()
    assert (run.messages[-1]["content"], run.model, run.verdict.accepted) == ("First answer.", "small", False)


@pytest.mark.parametrize("number", ["3", "4"])
def test_a_run_of_format_3_or_4_resumes_during_a_retry_and_is_stored_as_format_4(number):
    register.judge("strict")(lambda attempt: "Not good enough.")
    sample = json.loads((FORMAT_1.with_name(number) / "run-state.json").read_text())
    latest = json.loads((FORMAT_1.with_name("4") / "run-state.json").read_text())
    run = guard_with(files="none", judge="strict").resume(sample)
    assert json.loads(json.dumps(run.state())) == latest  # or else a new format is due
    run.close()
    assert (run.messages[-1]["content"], run.model) == ("First answer.", "small")
    assert [(check.name, check.status) for check in run.evidence.checks] == [("judge", "rejected")]
