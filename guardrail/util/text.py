"""Untrusted text, made safe to show."""

import json
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile

from guardrail.util.redaction import Redactor

QUOTE_LIMIT = 160
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out what a terminal would obey: escape codes, and overrides of direction."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shorten(text: str, limit: int = QUOTE_LIMIT) -> str:
    """One line of at most `limit` characters."""
    line = " ".join(text[: limit * 8].split())
    if len(line) <= limit and len(text) <= limit * 8:
        return line
    return line[: limit - 1] + "…"


def quote(text: str, limit: int = QUOTE_LIMIT) -> str:
    """A short quotation that its content cannot close."""
    if len(text) > limit:  # half a key could not be recognised later
        text = Redactor().text(text[: limit * 10])
    return json.dumps(printable(shorten(text, limit)), ensure_ascii=False)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def first_few(names: Sequence[str], most: int, show: Callable[[str], str] = shorten) -> str:
    """At most so many of the `names`, each as `show` writes it, and a count of the rest."""
    rest = ""
    if len(names) > most:
        rest = f" and {len(names) - most:,} more"
    return ", ".join(map(show, names[:most])) + rest


def shared_length(first: Iterable[object], second: Iterable[object]) -> int:
    """The length of the beginning that two texts, or other sequences, have in common."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def distinct(names: Iterable[str]) -> Iterator[str]:
    """The `names`, printable, with a number after each that has come before."""
    seen = Counter[str]()
    for name in map(printable, names):
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name} ({seen[name]})"


def dollars(value: float) -> str:
    """To the cent, or to two digits if it is under ten cents."""
    digits = 2 if value >= 0.095 or value <= 0 else 1 - math.floor(math.log10(value))
    text = f"${value:,.{digits}f}"
    if digits > 2:
        return text.removesuffix("0")
    return text


def cell(text: str) -> str:
    """A CSV cell that a spreadsheet will not run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{text}"
    return text
