"""Numbers and lists, as people write them in a policy."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from guardrail.util.yaml_file import percent

_NUMBER = re.compile(r"\$?(\d{1,3}(?:[, ]\d{3})+|\d*)(\.\d+)? ?([km]?)", re.IGNORECASE)
_SCALE = {"": 1, "k": 1_000, "m": 1_000_000}


def number(value: Any) -> Any:
    """Read `200k`, `2m`, `200,000`, `$2.50` and `10%`. Anything else is left for pydantic to judge."""
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    found = _NUMBER.fullmatch(value.strip()) if isinstance(value, str) else None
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
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def names(value: Any) -> Any:
    """A list, or names with commas, semicolons or spaces between them."""
    return _split(value, r"[,;\s]+")


def paths(value: Any) -> Any:
    """A list, or paths with commas between them. A path may hold a space, and in a list a bare comma too."""
    comma = r"[,;](?![^\[]*\])" if isinstance(value, str) else r"[,;] "
    return _split(value, rf"\s*(?:{comma}|\n)\s*|(?<=/) +| +(?=\*\.)")


def _split(value: Any, separator: str) -> list[Any]:
    groups = (re.split(separator, item) if isinstance(item, str) else [item] for item in listed(value))
    return [part for parts in groups for part in parts if part != ""]


Number = Annotated[float, BeforeValidator(number, float | str)]
Count = Annotated[int, Field(ge=0), BeforeValidator(number, int | str)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(number, int | str)]
Duration = Annotated[float, Field(gt=0), BeforeValidator(duration, float | str)]
Names = Annotated[tuple[str, ...], BeforeValidator(names, list[str] | str)]
Paths = Annotated[tuple[str, ...], BeforeValidator(paths, list[str] | str)]
