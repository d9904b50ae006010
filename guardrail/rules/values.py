"""Numbers, lists, and texts with {placeholders}, as people write them in a policy."""

import re
from collections.abc import Mapping
from string import Formatter
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from guardrail import register
from guardrail.errors import unknown
from guardrail.monitor import symptoms
from guardrail.monitor.features import FEATURES
from guardrail.util.yaml_file import percent

_NUMBER = re.compile(r"\$?(\d{1,3}(?:[, ]\d{3})+|\d*)(\.\d+)? ?([km]?)", re.IGNORECASE)
_SCALE = {"": 1, "k": 1_000, "m": 1_000_000}


def number(value: Any) -> Any:
    """Read `200k`, `2m`, `200,000`, `$2.50` and `10%`. Anything else is left for pydantic to judge."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    found = None
    if isinstance(value, str):
        found = _NUMBER.fullmatch(value.strip())
    if not (found and (found[1] or found[2])) or found[1].startswith("0,"):
        return percent(value)
    return round(float(re.sub("[, ]", "", found[1]) + (found[2] or "")) * _SCALE[found[3].lower()], 9)


def duration(value: Any) -> Any:
    """As `number`, but `30m` is refused: it could mean minutes or millions."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?m", value.strip(), re.IGNORECASE):
        raise ValueError(f"{value!r} could mean minutes or millions; write a plain number")
    return number(value)


def listed(value: Any) -> Any:
    """One item may be written without a list around it, and no items as nothing."""
    if value is None:
        return []
    if isinstance(value, list | tuple):
        return value
    return [value]


def names(value: Any) -> Any:
    """A list, or names with commas, semicolons or spaces between them."""
    return _split(value, r"[,;\s]+")


def paths(value: Any) -> Any:
    """A list, or paths with commas between them. A path may hold a space, and in a list a bare comma too."""
    comma = r"[,;](?![^\[]*\])" if isinstance(value, str) else r"[,;] "
    return _split(value, rf"\s*(?:{comma}|\n)\s*|(?<=/) +| +(?=\*\.)")


def _split(value: Any, separator: str) -> list[Any]:
    parts: list[Any] = []
    for item in listed(value):
        if isinstance(item, str):
            parts += re.split(separator, item)
        else:
            parts.append(item)
    return [part for part in parts if part != ""]


Number = Annotated[float, BeforeValidator(number, float | str)]
Count = Annotated[int, Field(ge=0), BeforeValidator(number, int | str)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(number, int | str)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(duration, float | str)]
Names = Annotated[tuple[str, ...], BeforeValidator(names, list[str] | str)]
Paths = Annotated[tuple[str, ...], BeforeValidator(paths, list[str] | str)]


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
    filled = ""
    for text, name, _, _ in parts:
        filled += text
        if name:
            filled += values.get(name, "(none)")
    return filled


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
