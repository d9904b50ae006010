"""Write a ladder as a policy, with comments on what was assumed."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from guardrail.experiments.outcomes import NO_VERDICT, rejecting_value
from guardrail.tuning.ladders import Ladder

EXTRA_STEPS = 100_000


def policy_text(ladder: Ladder, name: str, classifier: str, comments: Sequence[str]) -> str:
    """The YAML of the policy `name`, under `comments`. `classifier` is written if a rung stops by risk."""
    rungs = ladder.rungs
    verdict = ladder.verdict
    lines = []
    for comment in comments:
        lines += [*_comment(comment), "#"]
    lines += _yaml(name=name)
    if rungs[0].model:
        lines += _comment("The first attempt's model. Write each model as your provider names it.")
        lines += _yaml(model=rungs[0].model)
    if any(rung.stop_risk is not None for rung in rungs):
        lines += _yaml(classifier=classifier)
    if verdict.key == "judge":
        judge = verdict.name.partition(":")[2].strip() or rungs[-1].model or "gpt-5-mini"
        if judge.startswith("claude"):
            judge = f"anthropic:{judge}"
        elif not judge.startswith(("openai:", "anthropic:")):
            judge = f"openai:{judge}"
        lines += _comment(
            f"The figures hold for the judge whose verdicts were recorded as {verdict.name}."
            " Name its model here, and give it the same instructions."
        )
        lines += _yaml(judge=judge)
    elif verdict.key == "reviewer":
        recorded = f"whose verdicts were recorded as {verdict.name}"
        lines += _comment(f"The figures hold for the reviewer {recorded}.")
        lines += _yaml(reviewer="codex", check="auto")
    elif verdict.key == "check":
        assumed = f"agrees with the recorded column {verdict.name}"
        if verdict.shares:
            wrong, right = verdict.shares
            assumed = f"fails {wrong:.0%} of wrong work and {right:.0%} of right work"
            assumed += ", independently at each attempt"
        lines += _comment(
            "`auto` finds the project's own tests; a command may stand here."
            f" The figures assume that the check {assumed}."
        )
        lines += _yaml(check="auto")
    if len(rungs) > 1:
        lines += _comment("The rules limit the attempts, so the budget need not hold a retry back.")
        lines += _yaml(budget={"interventions": len(rungs), "extra_steps": EXTRA_STEPS})
    return "\n".join([*lines, *_yaml(rules=list(_rules(ladder)))]) + "\n"


def _rules(ladder: Ladder) -> Iterator[dict[str, Any]]:
    for attempt, rung in enumerate(ladder.rungs, 1):
        tests: dict[str, dict[str, Any]] = {}
        if rung.stop_after is not None:
            tests["too-long"] = {"final": False, "attempt_step": {"above": rung.stop_after - 1}}
        if rung.stop_risk is not None:
            tests["too-risky"] = {"final": False, "risk": {"above": rung.stop_risk}}
        action: str | dict[str, Any] = "stop"
        if attempt < len(ladder.rungs):
            model = ladder.rungs[attempt].model
            action = {"retry": {"model": model}} if model else "retry"
            if ladder.verdict != NO_VERDICT:
                signal = ladder.verdict.signal
                tests["turned-down"] = {"final": True, signal: rejecting_value(signal)}
        for why, when in tests.items():
            yield {"name": f"attempt-{attempt}-{why}", "when": {"attempt": attempt, **when}, "do": action}


def _comment(text: str) -> list[str]:
    """A model's name is in `text`, and must not be able to end the comment."""
    one_line = "".join(character if character.isprintable() else " " for character in text)
    return [f"# {line}" for line in textwrap.wrap(one_line, 100, break_on_hyphens=False)]


def _yaml(**keys: Any) -> list[str]:
    nested = any(isinstance(value, dict | list) for value in keys.values())
    flow_style = None if nested else False  # None writes the innermost mappings on one line
    text = yaml.safe_dump(keys, sort_keys=False, default_flow_style=flow_style, width=200)
    return text.splitlines()
