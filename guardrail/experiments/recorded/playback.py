"""One trial of a policy, spliced from recordings: each fresh start plays another run of the same task."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from guardrail.experiments.results.trial import Firing, Trial
from guardrail.interventions.attempts import Attempt, Ending, best, merged
from guardrail.interventions.files import Files
from guardrail.interventions.points import barrier
from guardrail.interventions.scene import Scene
from guardrail.interventions.trail import Trail
from guardrail.monitor.classifier import Classifier
from guardrail.monitor.spend import Spend
from guardrail.rules.actions import Action, Fork
from guardrail.rules.ledger import Ledger
from guardrail.rules.policy import Policy, Rule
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


class Patches(Files):
    """Recorded files, whose snapshots are their own diffs from the start."""

    def diff(self, old: str | None, new: str | None) -> str | None:
        return new


@dataclass
class Splice:
    """Follows the live guard's cooldowns, budgets and barriers. No decision reads a verdict."""

    scene: Scene
    take: Take
    spare: list[Take]
    held: Counter[str]  # trials by the reason that held an action back; shared by an arm
    depth: int = 0
    steps: int = 0
    tokens: float = 0
    cost: float | None = 0
    fired: list[Firing] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    stopped_by: str | None = None

    @property
    def policy(self) -> Policy:
        return self.scene.policy

    def play(self, arm: str, task: str, number: int, price: float | None) -> Trial:
        trouble, reasons = self.take.trouble, set[str]()
        while self.depth < self.take.steps and not self.stopped_by:
            self.depth += 1
            for rule, stage, action in self.ledger.due(self.policy, self._step(self.take, self.depth)):
                if action.stop and self.depth == self.take.steps:
                    break  # the work was done and paid for, so its verdict stands
                if reason := self._obstacle(action):
                    reasons.add(reason)
                    continue
                self._act(rule, stage, action)
                break
        self.held.update(reasons)
        name, step = trouble if trouble and trouble[1] <= self.steps else (None, None)
        return Trial(
            arm,
            task,
            number,
            self.take.success and not self.stopped_by,
            self.steps,
            round(self.tokens),
            cost=self.cost if price is None else self.tokens * price / 1e6,
            outcome=f"stopped by {self.stopped_by}" if self.stopped_by else "finished",
            fired=tuple(self.fired),
            trouble=name,
            trouble_step=step,
        )

    def _step(self, take: Take, depth: int) -> dict[str, float]:
        """Pay for a step, and give its signals."""
        tokens = take.tokens[depth] - take.tokens[depth - 1]
        self.steps, self.tokens = self.steps + 1, self.tokens + tokens
        self.cost = (
            None if self.cost is None or take.token_cost is None else self.cost + tokens * take.token_cost
        )
        return {**take.signals[depth], "step": self.steps, "tokens": self.tokens}

    def _obstacle(self, action: Action) -> str | None:
        if action.stop:
            return None
        if not self.ledger.affords(self.policy, action) or self.depth > self._steps_left:
            return "the policy's budget"
        if self._committed(self.take, self.depth):
            return "a person's words, or a call that cannot be undone"
        return "too few recorded runs" if len(self.spare) < attempts_of(action) else None

    def _act(self, rule: Rule, stage: int, action: Action) -> None:
        self.fired.append(Firing(self.steps, rule.name, action.name))
        self.ledger.spend(rule, stage, self.steps)
        if action.stop:
            self.stopped_by = rule.name
        elif action.fork:
            self._fork(action.fork)
            self.ledger.rest(rule, self.steps)
        else:
            self.ledger.extra_steps += self.depth
            self.take, self.depth = self.spare.pop(0), 0

    def _fork(self, options: Fork) -> None:
        takes, attempts = [self.take], [self._attempt(0, self.take, self.depth, "forked")]
        while len(takes) <= options.branches and attempts[-1].ending not in ("barrier", "cut"):
            if not self._affords(attempts, 1):
                break
            takes.append(self.spare.pop(0))
            attempts.append(self._branch(takes[-1], attempts, options))
        winner = attempts[-1]
        if winner.ending != "barrier":
            winner = best(self.scene, merged(attempts, self.take.path[0]), 0, options)
        self.take, self.depth, self.stopped_by = takes[winner.index], len(winner.path) - 1, winner.stopped_by
        self.ledger.extra_steps += sum(len(attempt.path) - 1 for attempt in attempts) - self.depth

    def _branch(self, take: Take, earlier: Sequence[Attempt], options: Fork) -> Attempt:
        index, depth = len(earlier), 0
        while True:
            depth += 1
            signals = self._step(take, depth)
            stops = (rule.name for rule, _, _ in self.ledger.stops(self.policy, signals))
            if depth < take.steps and (rule := next(stops, None)):
                return Attempt(index, take.path[: depth + 1], "stopped", stopped_by=rule)
            otherwise: Ending | None = "steps" if depth == options.steps else None
            otherwise = otherwise or (None if self._affords(earlier, depth + 1) else "cut")
            if otherwise or depth == take.steps or signals["loop"] or self._committed(take, depth, depth):
                return self._attempt(index, take, depth, otherwise or "steps")

    def _attempt(self, index: int, take: Take, depth: int, otherwise: Ending) -> Attempt:
        finished = depth == take.steps
        ending: Ending = "finished" if finished else "hopeless" if take.signals[depth]["loop"] else otherwise
        ending = "barrier" if self._committed(take, depth) else ending
        return Attempt(index, take.path[: depth + 1], ending, finished=finished)

    def _affords(self, earlier: Sequence[Attempt], running: int) -> bool:
        lengths = [running, *(len(attempt.path) - 1 for attempt in earlier)]
        return sum(lengths) - min(lengths) <= self._steps_left

    def _committed(self, take: Take, depth: int, since: int = 1) -> bool:
        path = take.path[since : depth + 1]
        return any(checkpoint.said for checkpoint in path) or bool(barrier(path, self.policy))

    @property
    def _steps_left(self) -> int:
        return self.policy.budget.extra_steps - self.ledger.extra_steps


def attempts_of(action: Action) -> int:
    """How many more recorded runs it takes to play an action."""
    return action.fork.branches if action.fork else int(bool(action.rollback))
