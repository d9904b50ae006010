"""Limits that hold for several runs together, such as an agent and its subagents."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

MAX_WAIT_SECONDS = 120  # for other model calls to end, so that a stalled one does not hold up the rest


class Spent(NamedTuple):
    steps: int = 0
    tokens: int = 0
    cost: float = 0.0  # in dollars


Source = Callable[[], Spent]  # it is asked only when a limit needs it, since prices are slow to load
ExceededBy = Callable[[float, float, float, float], str | None]  # as `Limits.exceeded_by`


class SharedSpend:
    """What the runs and other model calls on one request have spent. Any thread may use it.

    The runs that draw on it apply their policy's `limits` to the total, and are held out together.

    Args:
        max_cost: A further limit in dollars on the total, whatever the policies say.
        within: A wider one that this is part of. Only its `max_cost` applies here.
    """

    def __init__(self, max_cost: float | None = None, within: "SharedSpend | None" = None):
        self.max_cost = max_cost
        self.within = within
        self.key = uuid.uuid4().hex
        self.started = time.time()
        self.held_out: bool | None = None  # the first run decides
        self.largest_call = Spent()
        self._sources: dict[str, Source] = {}
        self._reported: dict[str, Spent] = {}
        self._reserved: dict[str, Spent] = {}
        self._changed: threading.Condition = within._changed if within else threading.Condition()  # noqa: SLF001

    def join(self, name: str, source: Source) -> None:
        """Count what `source` gives from now on. It replaces an earlier source of that `name`."""
        with self._changed:
            self._sources[name] = source
        if self.within:
            self.within.join(name, source)

    def leave(self, name: str) -> None:
        with self._changed:
            self._sources.pop(name, None)
        if self.within:
            self.within.leave(name)

    def add(self, cost: float, tokens: int = 0) -> None:
        """Count a model call that is part of no run."""
        self.join(uuid.uuid4().hex, lambda: Spent(0, tokens, cost))

    def report(self, by_source: Mapping[str, Spent]) -> None:
        """Count what other processes have seen. For each source, the larger figure is the later one."""
        with self._changed:
            self._reported.update(by_source)

    def unreported(self) -> dict[str, Spent]:
        """The sources that have spent more than `report` was told."""
        with self._changed:
            now = {name: source() for name, source in self._sources.items()}
            return {name: spent for name, spent in now.items() if spent > self._reported.get(name, Spent())}

    @property
    def total(self) -> Spent:
        with self._changed:
            return _sum({**self._reported, **self.unreported()}.values())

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

    def limit_reached(self, exceeded_by: ExceededBy, more: Spent | None = None) -> str | None:
        """The limit that leaves no room for another step, once `more` is spent too."""
        more = more or Spent()
        if self.dollars_left - more.cost < 1e-9:
            return "cost limit"
        total = _sum([self.total, more])
        # There is room only if the least that a step can add still fits.
        return exceeded_by(total.cost + 1e-9, total.tokens + 1, total.steps + 1, time.time() - self.started)

    def reserve(self, name: str, estimate: Spent, exceeded_by: ExceededBy) -> None:
        """Announce a model call, until `release`. First wait for those under way, if they may reach a limit.

        Otherwise many calls that begin at once would each find the same room.
        """

        def outcome_is_known() -> bool:
            if self.limit_reached(exceeded_by):
                return True
            return self._has_room() and not self.limit_reached(exceeded_by, _sum(self._reserved.values()))

        with self._changed:
            self._changed.wait_for(outcome_is_known, MAX_WAIT_SECONDS)
            self._set_reserved(name, estimate)

    def release(self, name: str) -> None:
        with self._changed:
            self._set_reserved(name, None)
            self._changed.notify_all()

    def _has_room(self) -> bool:
        if self.within and not self.within._has_room():  # noqa: SLF001 (the same class)
            return False
        return self.max_cost is None or self.total.cost + _sum(self._reserved.values()).cost < self.max_cost

    def _set_reserved(self, name: str, estimate: Spent | None) -> None:
        if estimate is None:
            self._reserved.pop(name, None)
        else:
            self._reserved[name] = estimate
        if self.within:
            self.within._set_reserved(name, estimate)  # noqa: SLF001 (the same class)


def _sum(amounts: Iterable[Spent]) -> Spent:
    total = Spent()
    for spent in amounts:
        total = Spent(total.steps + spent.steps, total.tokens + spent.tokens, total.cost + spent.cost)
    return total
