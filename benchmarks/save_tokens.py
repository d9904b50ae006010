"""What a context-editing policy would have saved on recorded runs, had the agent done the same things.

python benchmarks/save_tokens.py POLICY RUNS...

It adds up the input of every request, at four characters a token. With caching, a read costs 0.1 and a
write 1.25 times an input token, and a request is cached as far as it extends the one before.
"""

import sys
from collections import Counter, defaultdict

import structlog

from guardrail import Guard
from guardrail.trajectory.messages import CHARACTERS_PER_TOKEN, parse_message
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.recorded import RecordedRun
from guardrail.trajectory.split import spans

CACHE_READ, CACHE_WRITE = 0.1, 1.25  # times the price of an input token


def input_costs(guard: Guard, recorded: RecordedRun) -> Counter[str]:
    """Each request is cached as far as it extends the one before."""
    opening, *steps = spans(recorded.messages)
    run, messages, previous, costs = guard.watch(), opening.messages, list[object](), Counter[str]()
    for step in steps:
        sizes = [parse_message(message).size // CHARACTERS_PER_TOKEN for message in messages]
        pairs = enumerate(zip(messages, previous, strict=False))
        cached = next((at for at, (new, old) in pairs if new is not old), len(previous))
        costs["plain"] += sum(sizes)
        costs["cached"] += round(sum(sizes[:cached]) * CACHE_READ + sum(sizes[cached:]) * CACHE_WRITE)
        previous, messages = messages, run.step(messages + step.messages, final=False)
    costs.update(runs=1, edited=bool(run.interventions))
    return costs


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    guards = Guard("observe", classifier=lambda _: 0.0), Guard(sys.argv[1], classifier=lambda _: 0.0)
    totals: dict[str, list[Counter[str]]] = defaultdict(lambda: [Counter(), Counter()])
    for recorded in read_runs(sys.argv[2:]):
        before, after = (input_costs(guard, recorded) for guard in guards)
        length = "50 steps or more" if len(spans(recorded.messages)) > 50 else "under 50 steps"
        for group in ("all", length):
            totals[group][0] += before
            totals[group][1] += after
    for group, (before, after) in totals.items():
        plain, cached = (1 - after[kind] / before[kind] for kind in ("plain", "cached"))
        print(f"{group}: {after['runs']:,} runs, {after['edited']:,} edited;", end=" ")
        print(f"input cost saved: {plain:.1%} with no cache, {cached:.1%} with one")
