"""Texts with {placeholders}: plain names from a fixed list, filled once."""

from collections.abc import Mapping
from string import Formatter
from typing import Annotated

from pydantic import AfterValidator

from guardrail import register
from guardrail.errors import unknown
from guardrail.monitor import symptoms
from guardrail.monitor.features import FEATURES

PLACEHOLDERS = {
    **symptoms.PLACEHOLDERS,
    "last_output": "the end of the latest result",
    "rule": "the rule's name",
    "reason": "why the rule matched",
    "verdict": "what the rule's verdicts found: the failing tests, or the judge's reasons",
    "reasons": "what raises the risk most",
    "risk": "the risk, as a percentage",
    **{name: register.SIGNALS[name] for name in ("step", "tokens", "context_tokens", "elapsed")},
}


def fill(template: str, values: Mapping[str, str]) -> str:
    """Values are put in as they are and never read again, so no output is expanded as a template."""
    parts = Formatter().parse(template)
    return "".join(text + (values.get(name, "(none)") if name else "") for text, name, _, _ in parts)


def checked_template(template: str) -> str:
    if not template.strip():
        raise ValueError("the text is empty")
    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        raise ValueError("a brace has no partner; write {{ or }} for a brace") from None
    names = [*PLACEHOLDERS, *FEATURES, *register.feature.named]
    for _, name, style, conversion in parts:
        if name is not None and name not in names:
            raise ValueError(f"{unknown('placeholder', name, names)} (write {{{{ for a brace)")
        if style or conversion:
            raise ValueError(f"a placeholder is a plain name: write {{{name}}}")
    return template


Template = Annotated[str, AfterValidator(checked_template)]
