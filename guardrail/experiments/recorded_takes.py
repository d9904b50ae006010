"""A recorded run, scored once, so that many trials can play it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from guardrail.interventions.trail import Trail
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.spend import Spend
from guardrail.rules.policy import Policy
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import spans
from guardrail.trajectory.transcript import Checkpoint


@dataclass(frozen=True, slots=True)
class Take:
    """Its lists start at step 0. Only the last checkpoint has files: the run's patch."""

    success: bool
    path: list[Checkpoint]
    signals: list[dict[str, float]]
    tokens: list[float]  # so far
    token_cost: float | None  # of one
    trouble: tuple[str, int] | None  # the first symptom or alarm, and its step

    @property
    def steps(self) -> int:
        return len(self.path) - 1


def score(run: RecordedRun, policy: Policy, classifier: Classifier, names: Collection[str]) -> Take:
    """Keeps the signals in `names`. However the recording ends, its last step counts as the final answer."""
    trail, bill = Trail(policy, classifier), Spend()
    opening, *steps = spans(run.messages)
    trail.take(opening.messages)
    signals: list[dict[str, float]] = [{}]
    tokens, trouble = [0.0], None
    for span in steps:
        trail.advance(span, bill)
        trail.mark_final(span is steps[-1])
        reading = trail.read()
        signals.append({name: value for name, value in trail.signals(reading, bill).items() if name in names})
        tokens.append(bill.tokens)
        if not trouble and (seen := next(iter(reading.symptoms), "alarm" if reading.alarm else None)):
            trouble = seen, bill.steps
    if run.tokens and bill.tokens:  # the provider's total, shared out as the estimate grew
        tokens = [so_far * run.tokens / bill.tokens for so_far in tokens]
    path = [*trail.path[:-1], replace(trail.last, files=run.patch or None)]
    token_cost = run.cost / tokens[-1] if run.cost is not None and tokens[-1] else None
    return Take(bool(run.success), path, signals, tokens, token_cost, trouble)
