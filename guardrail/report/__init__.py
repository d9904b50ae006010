"""A report of sentences, tables and plots. The terminal, `--json` and `--html` all show the same one."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from guardrail.util.text import printable

Tone = Literal["good", "bad", "plain"]
UNKNOWN = "–"


@dataclass(frozen=True, slots=True)
class Sentence:
    kind: ClassVar[str] = "sentence"
    text: str
    # A `finding` is what the reader came for, a `note` is a warning, and `method` says how it was measured.
    role: Literal["finding", "plain", "note", "method"] = "plain"
    badge: str = ""  # a word or two that a page shows before it
    tone: Tone = "plain"


@dataclass(frozen=True, slots=True)
class Heading:
    kind: ClassVar[str] = "heading"
    text: str
    anchor: str = ""
    level: int = 2


@dataclass(frozen=True, slots=True)
class Link:
    """A cell that is a link on a page, and plain text in a terminal."""

    text: str
    href: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Table:
    """One with no rows is not shown."""

    kind: ClassVar[str] = "table"
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    words: int = 1  # how many columns, from the left, hold words and not figures

    def without(self, *names: str) -> "Table":
        kept = [index for index, name in enumerate(self.columns) if name not in names]
        rows = [[row[index] for index in kept] for row in self.rows]
        words = sum(index < self.words for index in kept)
        return Table(self.title, [self.columns[index] for index in kept], rows, words)

    def without_unknown(self) -> "Table":
        """The same, without the columns in which no figure is known."""
        by_column = zip(self.columns, zip(*self.rows, strict=True), strict=False)
        return self.without(*(name for name, cells in by_column if set(cells) == {UNKNOWN}))


@dataclass(frozen=True, slots=True)
class Plot:
    """Markup that only a page shows. It is drawn only when a page is written."""

    kind: ClassVar[str] = "plot"
    draw: Callable[[], str]


@dataclass(frozen=True, slots=True)
class Details:
    """Parts that only a page shows, folded away under a title. A plain string is shown as code."""

    kind: ClassVar[str] = "details"
    title: str
    parts: Sequence["Part | str"]


Part = Sentence | Heading | Table | Plot | Details


@dataclass(frozen=True)
class Report:
    title: str
    parts: Sequence[Part]
    data: Callable[[], Mapping[str, Any]] = field(default=dict)  # gives what `--json` prints
    subtitle: str = ""

    def sentences(self, role: str) -> Iterator[str]:
        return (part.text for part in self.parts if isinstance(part, Sentence) and part.role == role)

    def html(self) -> str:
        """One page that needs no network."""
        return render("guardrail.report", "report.html", report=self)


def render(package: str, template: str, /, **context: Any) -> Markup:
    """Fill a template that lies in `package`. It may extend or include those of this package."""
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(name, "") for name in (package, "guardrail.report")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return Markup(printable(environment.get_template(template).render(**context)))


def embed(value: Any) -> Markup:
    """JSON that cannot end the script element that holds it."""
    return Markup(json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"))


@dataclass(frozen=True, slots=True)
class Interval:
    """A figure with its confidence interval."""

    value: float
    low: float
    high: float


def with_interval(interval: Interval | None, show: Callable[[float], str]) -> str:
    if not interval:
        return UNKNOWN
    return f"{show(interval.value)} ({show(interval.low)} to {show(interval.high)})"


def percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}".replace(".0%", "%")


def points(difference: float | None) -> str:
    """A difference of two shares, in percentage points."""
    if difference is None:
        return UNKNOWN
    return f"{round(difference * 100, 1) + 0.0:+.1f}"  # adding 0.0 turns -0.0 into 0.0


def number(value: float | None) -> str:
    """Three digits, or the whole number if it has more."""
    if value is None:
        return UNKNOWN
    if 0 < abs(value) < 1e-4:
        return f"{value:.6f}"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def listed(names: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
