"""What the server counts, for Prometheus. No label holds a text from a request."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from guardrail.run import Run
from guardrail.trajectory.verdict import Verdict
from guardrail.util.log import faults

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.registry.register(_Faults())
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests for a model's reply.", "api", "status")
        self.runs = self._counter("runs", "Runs that started.")
        self.ended = self._counter("runs_ended", "Runs that ended.", "outcome")
        self.degraded = self._counter("runs_degraded", "Runs that lost their workspace or journal.")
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

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"guardrail_{name}", meaning, labels, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"guardrail_{name}", meaning, buckets=_SECONDS, registry=self.registry)


class RunMeter:
    """Adds to `metrics` what a conversation's run has done, each thing once."""

    def __init__(self, metrics: Metrics):
        self._metrics = metrics
        self._run: Run | None = None

    def follow(self, run: Run, is_new: bool) -> None:
        """Count `run` from here on. What a resumed one did before was counted then."""
        self._run = None if run.done else run
        self._mark(run)
        if is_new:
            self._metrics.runs.inc()

    def update(self) -> None:
        if (run := self._run) is None:
            return
        metrics = self._metrics
        for made in run.interventions[self._interventions :]:
            metrics.interventions.labels(made.rule, made.action).inc()
        for made in run.held[self._held :]:
            metrics.held.labels(made.rule, made.action).inc()
        for step, verdict in run.verdicts.items():
            if step not in self._judged:
                metrics.verdicts.labels(_name_of(verdict)).inc()
        metrics.steps.inc(run.steps - self._steps)
        metrics.tokens.inc(run.tokens - self._tokens)
        metrics.cost.inc(max((run.cost or 0) - self._cost, 0))
        self._mark(run)
        if run.done:
            metrics.ended.labels(run.outcome).inc()
            self._run = None

    def _mark(self, run: Run) -> None:
        self._interventions, self._held = len(run.interventions), len(run.held)
        self._judged = set(run.verdicts)
        self._steps, self._tokens, self._cost = run.steps, run.tokens, run.cost or 0


class _Faults(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        family = CounterMetricFamily("guardrail_faults", "Faults of the guard's own.", labels=["part"])
        for part, count in {"step": 0, **faults}.items():
            family.add_metric([part], count)
        yield family


def _name_of(verdict: Verdict) -> str:
    if not verdict.known:
        return "unknown"
    return "accepted" if verdict.accepted else "rejected"
