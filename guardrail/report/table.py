"""A table that the terminal and a page both show."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Link:
    """A cell that is a link on a page, and plain text in a terminal."""

    text: str
    href: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    words: int = 1  # how many columns, from the left, hold words and not figures

    def without(self, *names: str) -> "Table":
        """The same, narrow enough for a terminal."""
        kept = [i for i, name in enumerate(self.columns) if name not in names]
        rows = [[row[i] for i in kept] for row in self.rows]
        return Table(self.title, [self.columns[i] for i in kept], rows, sum(i < self.words for i in kept))
