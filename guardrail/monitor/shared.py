"""Limits that hold for several runs together, such as an agent and its subagents."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple


class Spent(NamedTuple):
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0  # in dollars

    def plus(self, other: "Spent") -> "Spent":
        return Spent(self.steps + other.steps, self.tokens + other.tokens, self.cost + other.cost)


Source = Callable[[], Spent]  # it is asked only when a limit needs it, since prices are slow to load


class SharedSpend:
    """What the runs and other model calls on one request have spent. Any thread may use it.

    A run that draws on it applies its policy's `limits` to the total.

    Args:
        max_cost: A further limit in dollars on the total, whatever the policies say.
        within: A wider one that this is part of. Only its `max_cost` applies here.
    """

    def __init__(self, max_cost: float | None = None, within: "SharedSpend | None" = None):
        self.max_cost = max_cost
        self.within = within
        self.started = time.time()
        self._sources: dict[str, Source] = {}
        self._added = Spent()
        self._lock = threading.Lock()

    def join(self, name: str, source: Source) -> None:
        """Count what `source` reports from now on. It replaces an earlier source of that `name`."""
        with self._lock:
            self._sources[name] = source
        if self.within:
            self.within.join(name, source)

    def leave(self, name: str) -> None:
        """Stop counting the source `name`."""
        with self._lock:
            self._sources.pop(name, None)
        if self.within:
            self.within.leave(name)

    def add(self, cost: float, tokens: int = 0) -> None:
        """Count a model call that is part of no run."""
        with self._lock:
            self._added = self._added.plus(Spent(0, tokens, cost))
        if self.within:
            self.within.add(cost, tokens)

    def by_source(self) -> Mapping[str, Spent]:
        with self._lock:
            sources = dict(self._sources)
        return {name: source() for name, source in sources.items()}

    @property
    def total(self) -> Spent:
        total = self._added
        for spent in self.by_source().values():
            total = total.plus(spent)
        return total

    @property
    def limits_cost(self) -> bool:
        """Whether a `max_cost` applies, here or in a wider one."""
        return self.max_cost is not None or bool(self.within and self.within.limits_cost)

    @property
    def dollars_left(self) -> float:
        """Under the tightest `max_cost`. Infinite if there is none."""
        left = self.within.dollars_left if self.within else float("inf")
        if self.max_cost is None:
            return left
        return min(left, self.max_cost - self.total.cost)
