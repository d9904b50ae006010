import asyncio
import os
import threading
from pathlib import Path

import psutil
import pytest
from scripts import TASK, bash, commands, guard_with, notes, rule, shell

from guardrail import Guard, InputError, Stepped
from guardrail.testing import ScriptedModel
from guardrail.trajectory.readers import read_runs

FORK = {
    "from": "start",
    "steps": "end",
    "parallel": True,
    "hints": ["wrong", "right", "worse"],
    "end_early": False,
}


def racing(check="grep -q right a.txt", budget=None, **options):
    return guard_with(rule({"step": 1}, {"fork": {**FORK, **options}}), check=check, budget=budget)


def hint(messages):
    return notes(messages)[0].split()[-1] if notes(messages) else "first"


def obedient(messages):
    """Writes the word that its branch was given, and then answers."""
    return f"Wrote {hint(messages)}." if commands(messages) else bash(f"echo {hint(messages)} >> a.txt")


def step(messages, workspace):
    return ScriptedModel(obedient).step(messages, shell(workspace))


def run_either_way(way, guard, function, **options):
    if way == "run":
        return guard.run(function, [TASK], **options)

    async def astep(messages, workspace):
        return await asyncio.to_thread(function, messages, workspace)

    return asyncio.run(guard.arun(astep, [TASK], **options))


both_ways = pytest.mark.parametrize("way", ["run", "arun"])


@both_ways
def test_the_guard_can_own_the_loop(way, folder):
    run = run_either_way(way, Guard("default"), step, workspace=folder)
    assert (run.outcome, run.messages[-1]["content"]) == ("finished", "Wrote first.")


@both_ways
def test_branches_run_at_once_in_copies_that_are_then_removed(way, folder, tmp_path):
    together, places = threading.Barrier(3, timeout=60), set()

    def meeting(messages, workspace):
        if notes(messages):
            places.add(Path(workspace))
            together.wait()
        return step(messages, workspace)

    run = run_either_way(way, racing(), meeting, workspace=folder, journal=tmp_path / "journal")
    assert (run.messages[-1]["content"], (folder / "a.txt").read_text(), run.steps) == (
        "Wrote right.",
        "start\nright\n",
        7,
    )
    assert len(places - {folder}) == 3
    assert not any(place.exists() for place in places)
    assert [recorded.messages for recorded in read_runs([tmp_path / "journal"])] == [run.messages]


@both_ways
@pytest.mark.parametrize(
    ("raising", "kept"), [({"right", "wrong"}, "worse"), ({"right", "wrong", "worse"}, "first")]
)
def test_a_branch_that_raises_loses(way, folder, raising, kept):
    def flaky(messages, workspace):
        new = step(messages, workspace)
        if hint(messages) in raising:
            raise ConnectionError
        return new

    run = run_either_way(way, racing(), flaky, workspace=folder)
    assert (run.messages[-1]["content"], (folder / "a.txt").read_text()) == (
        f"Wrote {kept}.",
        f"start\n{kept}\n",
    )


@both_ways
@pytest.mark.parametrize("allowed", [1, 2, 5, 9])
def test_parallel_branches_keep_to_the_budget(way, folder, allowed):
    def endless(messages, workspace):
        script = [bash(f"cat {len(messages)}.py") if len(messages) < 40 else "Done."]
        return ScriptedModel(script).step(messages, shell(None))

    run = run_either_way(way, racing(None, {"extra_steps": allowed}), endless, workspace=folder)
    assert 0 < run.steps - len(commands(run.messages)) - 1 <= allowed


@both_ways
def test_a_step_limit_ends_a_fork_with_the_best_so_far(way, folder):
    run = run_either_way(way, racing(parallel=False), step, workspace=folder, max_steps=4)
    assert (run.outcome, (folder / "a.txt").read_text()) == ("step limit", "start\nright\n")


def test_cancelling_leaves_no_process_and_no_copy(folder):
    places = set()
    mark = f"100.{os.getpid()}"

    def sleepers():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", mark]]

    async def astep(messages, workspace):
        places.add(Path(workspace))
        if Path(workspace) != folder:
            Path(workspace, "branch").touch()
        return step(messages, workspace)

    async def cancel_during_the_checks():
        guard = racing(f"test -e branch && sleep {mark}")
        task = asyncio.ensure_future(guard.arun(astep, [TASK], workspace=folder))
        while not sleepers():
            await asyncio.sleep(0.05)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(asyncio.wait_for(cancel_during_the_checks(), 60))
    assert not any(place.exists() for place in places - {folder})
    assert not sleepers()
    Guard("rollback").watch(folder).close()


def test_parallel_is_refused_beside_irreversible_tools():
    with pytest.raises(InputError, match="parallel is refused"):
        guard_with(rule({"step": 1}, {"fork": FORK}), irreversible=["send_email"])


def test_a_step_can_pass_final_and_usage_on():
    usage = {"input_tokens": 90, "output_tokens": 10}
    run = Guard("observe").run(
        lambda *_: Stepped(ScriptedModel([bash("ls")]).step([TASK], shell(None)), True, usage), [TASK]
    )
    assert (run.outcome, run.tokens) == ("finished", 100)


@pytest.mark.parametrize("returned", [None, [], {"role": "assistant", "content": "Done."}])
def test_a_step_that_returns_no_list_of_messages_is_named(returned):
    with pytest.raises(InputError, match="returns a list of its new messages"):
        Guard("observe").run(lambda *_: returned, [TASK])
