"""`guardrail policy`."""

import json as json_module
from typing import Annotated

import typer

from guardrail import register
from guardrail.cli.common import Json, noted, print_json, say, show_table
from guardrail.guard import Guard
from guardrail.monitor.features import FEATURES
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.rules.policy import Policy, presets
from guardrail.rules.rule import in_words
from guardrail.rules.values import PLACEHOLDERS
from guardrail.trajectory.acts.calls import UNRESTRICTED
from guardrail.trajectory.verdict import VERDICT_SIGNALS

_USUAL_SIGNALS = {"check": "regression", "judge": "rejected", "reviewer": "review_passes"}

command = typer.Typer(help="Validate a policy, print its JSON Schema, or list presets and names.")


@command.command()
def check(
    policies: Annotated[list[str], typer.Argument(metavar="POLICY...", help="Presets or YAML files.")],
    json: Json = False,
) -> None:
    """Load each policy and its classifier, as a Guard would."""
    for source, policy in [(source, Guard(source).policy) for source in policies]:
        if json:
            print_json(policy.model_dump(mode="json", by_alias=True, exclude_none=True))
            continue
        if policy.needs_workspace:
            say(f"{source}: valid; needs a workspace")
        else:
            say(f"{source}: valid")
        if policy.check and not policy.check_sandbox:
            say("  Its check runs the agent's code with your rights; `check_sandbox: true` isolates it.")
        asked = {VERDICT_SIGNALS[name].key for name in policy.counted_verdicts}
        for key, signal in _USUAL_SIGNALS.items():
            if getattr(policy, key) and key not in asked:
                say(f"  Its {key} sends no work back, since no rule tests a verdict such as `{signal}`.")
        for rule in policy.rules:
            if rule.before is None:
                when = in_words(rule.when) or "always"
            else:
                when = f"before a call, {in_words(rule.before) or 'always'}"
            do = ", then ".join(action.name for action in rule.do)
            say(noted(f"  {rule.name}: {when} -> {do}", shadow=rule.shadow))
        if blocking := policy.blocking_tools(dict.fromkeys([*policy.irreversible, *UNRESTRICTED])):
            say(f"These tools block a rollback, retry or fork: {', '.join(blocking)}.")
            say(
                "So does any other tool with no kind in `tools`, and a command that pushes, deploys or sends."
            )


@command.command()
def schema(json: Json = False) -> None:
    """Print the JSON Schema of a policy, for editors."""
    print(json_module.dumps(Policy.model_json_schema(), indent=None if json else 2))


@command.command("list")
def list_names(json: Json = False) -> None:
    """List the presets, and the names that a policy can use."""
    summaries = {}
    for name, path in presets().items():
        opening_comment = path.read_text("utf-8").partition("\n#\n")[0]
        summaries[name] = " ".join(line.lstrip("# ") for line in opening_comment.splitlines())
    names = {
        "presets": summaries,
        "signals": register.SIGNALS,
        "before": register.CALL_TESTS,
        "features": FEATURES,
        "symptoms": {name: symptom.meaning for name, symptom in SYMPTOMS.items()},
        "placeholders": PLACEHOLDERS,
    }
    if json:
        return print_json(names)
    for kind, meanings in names.items():
        show_table(kind.capitalize(), ["name", "meaning"], meanings.items())
    return say(f"To copy a preset, see {next(iter(presets().values())).parent}")
