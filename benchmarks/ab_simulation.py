"""Simulated experiments with a known effect, put through the statistics that `guardrail ab` uses.

    python benchmarks/ab_simulation.py [--experiments 1000]

It prints how often identical arms are called different, how often intervals cover a planted effect,
whether `--dry-run` promises the power that it should, and how many model calls pairing saves.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from guardrail.cli.common import say, show_table
from guardrail.experiments.statistics import (
    ByTask,
    Interval,
    critical,
    detectable_effect,
    paired_difference,
    unpaired_difference,
)

Passes = NDArray[np.bool_]  # tasks by trials


@dataclass(frozen=True)
class World:
    """Tasks differ in difficulty and in how often a rule fires. Runs where one fires fail more often."""

    tasks: int
    trials: int
    firing: float = 0.2
    effect: float = 0.0  # on success over all runs
    design: str = "paired"  # or independent, or holdout
    arms: int = 1
    untroubled: tuple[float, float] = (1.4, 0.6)  # a beta distribution of tasks' pass rates: mean 70%
    troubled: tuple[float, float] = (0.8, 1.2)  # the same where a rule fires: mean 40%
    alike: float = 4  # the lower, the more that firing gathers in a few tasks

    def experiment(self, random: np.random.Generator) -> tuple[Passes, list[Passes], Passes]:
        """The control's verdicts, each arm's, and where the rule fired in the control."""
        shape, column = (self.tasks, self.trials), (self.tasks, 1)
        fires = random.beta(self.firing * self.alike, (1 - self.firing) * self.alike + 1e-9, column)
        calm, left = (
            np.sort(random.beta(*self.untroubled, column), 0),
            np.sort(random.beta(*self.troubled, column), 0),
        )
        mean, gain = self.troubled[0] / sum(self.troubled), self.effect / self.firing
        helped = left + gain * ((1 - left) / (1 - mean) if gain > 0 else left / mean)

        def run(troubled: NDArray[np.float64]) -> tuple[Passes, Passes]:
            fired = random.random(shape) < fires
            return random.random(shape) < np.where(fired, troubled, calm), fired

        control, fired = run(left)
        if self.design == "paired":
            return (
                control,
                [np.where(fired, random.random(shape) < helped, control) for _ in range(self.arms)],
                fired,
            )
        return control, [run(helped)[0] for _ in range(self.arms)], fired

    def intervals(self, experiments: int, seed: int = 0) -> Iterator[list[Interval]]:
        random, z = np.random.default_rng(seed), critical(self.arms)
        for _ in range(experiments):
            control, arms, _ = self.experiment(random)
            everywhere = np.ones_like(control)
            if self.design == "holdout":
                held = random.random(control.shape) < 0.1
                held.flat[:2] = True, False
                yield [unpaired_difference(_count(arms[0], ~held), _count(control, held), z)]
            else:
                yield [paired_difference(_count(a, everywhere), _count(control, everywhere), z) for a in arms]

    def share(self, holds: Callable[[list[Interval]], bool], experiments: int) -> float:
        return sum(map(holds, self.intervals(experiments))) / experiments

    def called_different(self, experiments: int) -> float:
        return self.share(lambda found: any(i.low > 0 or i.high < 0 for i in found), experiments)

    def covered(self, experiments: int) -> float:
        return self.share(lambda found: all(i.low <= self.effect <= i.high for i in found), experiments)


def _count(passes: Passes, kept: Passes) -> ByTask:
    return ByTask((passes & kept).sum(1).astype(float), kept.sum(1).astype(float))


WORLDS = {
    "120 tasks × 3": World(120, 3, effect=0.05),
    "120 tasks × 3, four arms": World(120, 3, effect=0.05, arms=4),
    "500 tasks × 1": World(500, 1, effect=0.05),
    "40 tasks × 10, a stop": World(40, 10, effect=-0.08),
    "20 tasks × 3": World(20, 3, effect=0.05),
    "5 tasks × 10, always fires": World(5, 10, firing=1, effect=0.25),
    "5 tasks × 3": World(5, 3, effect=0.05),
    "120 tasks × 3, 2% firing": World(120, 3, firing=0.02, effect=0.01),
    "20 tasks × 10, 5% firing, in few tasks": World(20, 10, firing=0.05, effect=-0.02, alike=0.5),
    "independent, 120 tasks × 3": World(120, 3, effect=0.05, design="independent"),
    "independent, 10 tasks × 5": World(10, 5, effect=0.05, design="independent"),
    "holdout, 2,000 runs": World(2000, 1, effect=0.05, design="holdout"),
    "holdout, 100 runs": World(100, 1, effect=0.05, design="holdout"),
    "holdout, 10 tasks × 50": World(10, 50, effect=0.05, design="holdout"),
}


def tasks_for_power(world: World, experiments: int) -> int:
    """The fewest tasks, to about 2%, with which the effect is found in 80% of experiments."""
    low, high = 20.0, 10_000.0
    while high / low > 1.02:
        middle = (low * high) ** 0.5
        enough = replace(world, tasks=round(middle)).called_different(experiments) >= 0.8
        low, high = (low, middle) if enough else (middle, high)
    return round(high)


def pairing(world: World, experiments: int) -> list[object]:
    """A run is one unit of calls. A rule fires halfway, so a paired arm adds half a run where it does."""
    paired, apart = (
        tasks_for_power(replace(world, design=d), experiments) for d in ("paired", "independent")
    )
    return [paired, apart, f"{2 * apart / (paired * (1 + world.firing / 2)):.1f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experiments", type=int, default=1000)
    n = parser.parse_args().experiments
    rows = [
        [name, f"{replace(w, effect=0).called_different(n):.1%}", f"{w.effect:+.0%}", f"{w.covered(n):.1%}"]
        for name, w in WORLDS.items()
    ]
    show_table(
        "Errors", ["Experiment", "Called different (target: 6% or less)", "Planted", "Covered (95%)"], rows
    )

    rows = []
    for world in (World(120, 3), World(500, 1), World(60, 10), World(120, 3, design="independent", firing=1)):
        firing = 0.2 if world.design == "paired" else None
        effect = detectable_effect(world.tasks, world.trials, firing=firing).effect or 0
        found = replace(world, effect=effect).called_different(n)
        rows.append(
            [f"{world.design}, {world.tasks} tasks × {world.trials}", f"{effect:.1%}", f"{found:.0%}"]
        )
    show_table("The promise of --dry-run", ["Experiment", "Detectable effect", "Found (80%)"], rows)

    usual = World(0, 3, effect=0.04)
    cases = {
        "20% firing (target: 5×)": usual,
        "20% firing, twice the effect": replace(usual, effect=0.08),
        "20% firing, other runs nearly deterministic": replace(usual, untroubled=(0.14, 0.06)),
        "5% firing": replace(usual, firing=0.05, effect=0.02),
        "50% firing": replace(usual, firing=0.5),
    }
    rows = [[name, *pairing(world, n)] for name, world in cases.items()]
    show_table("For 80% power", ["Case", "Tasks, paired", "Tasks, independent", "Fewer model calls"], rows)
    say(f"{n:,} experiments for each figure.")


if __name__ == "__main__":
    main()
