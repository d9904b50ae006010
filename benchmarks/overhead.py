"""What `run.step` costs, each figure beside its baseline in the same run.

python benchmarks/overhead.py RUNS...

Times are processor time, with the default policy and classifier, no journal and no workspace. The baseline
of a real step is one step of a LangChain `create_agent` whose model and tool answer at once.
"""

import itertools
import statistics
import sys
import time
import tracemalloc
from collections.abc import Iterator, Sequence
from typing import Any

import structlog
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from guardrail import Guard
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import Span, spans

ROUNDS, EVERY = 7, 40
TASK = {"role": "user", "content": "Fix the bug."}
HOSTILE = [
    "a",
    " ",
    "\n",
    "a/",
    "1.",
    "0x",
    "=",
    "```",
    "FAILED ",
    'File "',
    "(",
    "<",
    "'",
    "\\",
    "sk-",
    "maybe ",
]
clock = time.process_time


class InstantModel(GenericFakeChatModel):
    def bind_tools(self, *_: Any, **__: Any) -> "InstantModel":
        return self


@tool
def bash(command: str) -> str:
    """Run a command."""
    return "ok"


def langchain_step(steps: int = 20) -> float:
    calls = ({"name": "bash", "args": {"command": "ls"}, "id": str(n)} for n in range(steps - 1))
    replies = [*(AIMessage("", tool_calls=[call]) for call in calls), AIMessage("Done.")]
    agent, started = create_agent(InstantModel(messages=iter(replies)), [bash]), clock()
    agent.invoke({"messages": [TASK]}, {"recursion_limit": 1000})
    return (clock() - started) / steps


def step_times(opening: Sequence[Any], steps: Sequence[Sequence[Any]]) -> Iterator[float]:
    run, messages = GUARD.watch(), list(opening)
    for step in steps:
        messages += step
        started = clock()
        messages = run.step(messages, final=False)
        yield clock() - started


def real_steps(runs: Sequence[Sequence[Span]]) -> None:
    ours, theirs = [], []
    for round_ in range(ROUNDS):  # new runs each round, so that no cache has seen them
        timed = (step_times(run[0].messages, [s.messages for s in run[1:]]) for run in runs[round_::ROUNDS])
        ours += itertools.chain.from_iterable(timed)
        theirs.append(statistics.median(langchain_step() for _ in range(5)))
    report(
        f"{len(ours):,} real steps, to a bare LangChain step",
        statistics.mean(ours),
        statistics.median(theirs),
        0.2,
    )


def long_run(steps: Sequence[Sequence[Any]]) -> None:
    """The very same steps are timed at both depths."""
    timed, filler = steps[:100], steps[100:2000]

    def mean_after(count: int) -> float:
        list(step_times([TASK], filler))  # so that the caches have forgotten the timed steps
        return statistics.mean(list(step_times([TASK], [*filler[:count], *timed]))[count:])

    late = min(mean_after(1900) for _ in range(3))
    early = min(mean_after(100) for _ in range(3))
    report("Step 2,000, to step 200", late, early, 1.5)
    held = []
    for count in (200, 2000):
        tracemalloc.start()
        times = step_times([TASK], steps[:count])
        for _ in range(count):
            next(times)
        held.append(tracemalloc.get_traced_memory()[0] / len(str(steps[:count])))
        tracemalloc.stop()
    print(f"Bytes held for each character of transcript: {held[0]:.2f} at 200 steps, {held[1]:.2f} at 2,000")


def one_step(output: str, command: str = "pytest", text: str = "") -> float:
    use = {"type": "tool_use", "id": "1", "name": "bash", "input": {"command": command}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": output}
    step = [
        {"role": "assistant", "content": [{"type": "text", "text": text}, use]},
        {"role": "user", "content": [result]},
    ]
    return statistics.median(next(step_times([TASK], [step])) for _ in range(9))


def large_and_hostile() -> None:
    line = "tests/test_app.py::test_total PASSED in 0.01s\n"
    report(
        "A 10 MB output, to 100 KB",
        one_step(line * (10**7 // len(line))),
        one_step(line * (10**5 // len(line))),
        5,
    )
    times = [[one_step(*[unit * (size // len(unit))] * 3) for size in (10**6, 10**5)] for unit in HOSTILE]
    report(
        "Hostile output, command and prose: 1 MB, to 100 KB, at worst",
        *max(times, key=lambda t: t[0] / t[1]),
        10,
    )
    print(f"The slowest hostile step: {max(map(max, times)) * 1000:.1f} ms")


def report(what: str, ours: float, baseline: float, target: float) -> None:
    print(f"{what}: {ours * 1000:.3f} / {baseline * 1000:.3f} ms = {ours / baseline:.2f} (target {target})")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("error"))
    GUARD = Guard("default")
    sample = [spans(run.messages) for run in itertools.islice(read_runs(sys.argv[1:]), 0, None, EVERY)]
    real_steps(sample)
    answered = [span.messages for run in sample for span in run[1:] if span.parsed[-1].results]
    long_run(list(itertools.islice(itertools.cycle(answered), 2000)))
    large_and_hostile()
