"""What the server counts, for Prometheus. No label holds a text from a request."""

from collections.abc import Callable, Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from guardrail.run import Run
from guardrail.util.log import faults

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class _Counted(NamedTuple):
    """How much of a run is in the metrics."""

    interventions: int
    held: int
    verdicts: set[int]
    steps: int
    tokens: int
    cost: float

    @classmethod
    def of(cls, run: Run) -> "_Counted":
        return cls(
            len(run.interventions), len(run.held), set(run.verdicts), run.steps, run.tokens, run.cost or 0
        )


class Metrics:
    """A `RunObserver`. It also calls `on_run` with each run that is opened."""

    def __init__(self, on_run: Callable[[Run], object] | None = None):
        self._on_run = on_run
        self._counted = WeakKeyDictionary[Run, _Counted]()
        self.registry = CollectorRegistry()
        self.registry.register(_Faults())
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests for a model's reply.", "api", "status")
        self.runs = self._counter("runs", "Runs that started.")
        self.ended = self._counter("runs_ended", "Runs that ended.", "outcome")
        self.degraded_runs = self._counter("runs_degraded", "Runs that lost their workspace or journal.")
        self.steps = self._counter("steps", "Steps, abandoned ones included.")
        self.interventions = self._counter("interventions", "Actions carried out.", "rule", "action")
        self.held = self._counter("held", "Actions that were due and not carried out.", "rule", "action")
        self.verdicts = self._counter("verdicts", "Verdicts on states of the work.", "verdict")
        self.tokens = self._counter("tokens", "Tokens, the guard's own included.")
        self.cost = self._counter("cost_dollars", "Cost, where the price is known.")
        self.in_flight = Gauge("guardrail_requests_in_flight", "Requests under way.", registry=self.registry)
        self.latency = self._histogram(
            "guard_seconds", "Time that a request spent in the guard, checks included."
        )
        self.duration = self._histogram("request_seconds", "Time from a request to the end of its reply.")

    def opened(self, run: Run, is_new: bool) -> None:
        """What a resumed run did before was counted then."""
        self._counted[run] = _Counted.of(run)
        if is_new:
            self.runs.inc()
        if self._on_run:
            self._on_run(run)

    def changed(self, run: Run) -> None:
        before = self._counted.pop(run, None)
        if before is None:
            return
        now = _Counted.of(run)
        for made in run.interventions[before.interventions :]:
            self.interventions.labels(made.rule, made.action).inc()
        for made in run.held[before.held :]:
            self.held.labels(made.rule, made.action).inc()
        for step in now.verdicts - before.verdicts:
            verdict = run.verdicts[step]
            self.verdicts.labels(verdict.status if verdict.known else "unknown").inc()
        self.steps.inc(now.steps - before.steps)
        self.tokens.inc(now.tokens - before.tokens)
        self.cost.inc(max(now.cost - before.cost, 0))
        if run.done:
            self.ended.labels(run.outcome).inc()
        else:
            self._counted[run] = now

    def degraded(self) -> None:
        self.degraded_runs.inc()

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"guardrail_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"guardrail_{name}", meaning, buckets=_SECONDS, registry=self.registry)


class _Faults(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("guardrail_faults", "Faults of the guard's own.", labels=["part"])
        for part, count in {"step": 0, **faults}.items():
            family.add_metric([part], count)
        yield family
