"""One Guard, many runs at once."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from host_rows import EVERY_CASE, ROWS, Job, bash, one_row_for_each_adapter, sdk_client, sdk_request, sdk_step

from guardrail import Guard, Reading
from guardrail.testing import Provider, ScriptedModel, call

RUNS = 200 if EVERY_CASE else 42


def script(messages):
    """It depends on the task and the depth alone. A third of the tasks loop, and so get a nudge."""
    task, depth = int(messages[0]["content"]), sum(message["role"] == "assistant" for message in messages)
    return "Done." if depth == 3 else call("bash", command=f"pytest test_{task % 7}_{depth * (task % 3)}.py")


def tool(command):
    return "1 failed" if "_0." in command else f"{command}: 1 passed"


def recording():
    events = defaultdict(list)

    def callback(run, event):
        events[run.task_id].append(event if isinstance(event, Reading) else (event.step, event.rule))

    return Guard("default", callback=callback), events


def opening(task):
    return [{"role": "user", "content": str(task)}]


def step(messages, _):
    return ScriptedModel(script).step(messages, lambda _, arguments: tool(**arguments))


@pytest.fixture(scope="module")
def alone():
    guard, events = recording()
    for task in range(RUNS):
        guard.run(step, opening(task), task_id=str(task))
    assert (3, "stuck") in events["0"]
    assert events["0"] != events["1"]
    return events


def test_in_threads_each_run_reads_as_it_does_alone(alone):
    (guard, events), together = recording(), threading.Barrier(RUNS)

    def in_step(messages, workspace):
        together.wait(60)
        return step(messages, workspace)

    with ThreadPoolExecutor(RUNS) as pool:
        list(pool.map(lambda task: guard.run(in_step, opening(task), task_id=str(task)), range(RUNS)))
    assert events == alone


def test_in_asyncio_each_run_reads_as_it_does_alone(alone):
    async def main():
        together = asyncio.Barrier(RUNS)

        async def in_step(messages, workspace):
            await together.wait()
            return step(messages, workspace)

        await asyncio.gather(*(guard.arun(in_step, opening(task), task_id=str(task)) for task in range(RUNS)))

    guard, events = recording()
    asyncio.run(main())
    assert events == alone


def test_through_one_wrapped_client_each_run_reads_as_it_does_alone(alone):
    async def converse(client, together, task):
        messages, answer = opening(task), None
        while answer is None:
            await together.wait()
            resource, arguments = sdk_request("chat", client, messages)
            async with sockets:
                response = await resource.create(**arguments)
            new, answer = sdk_step("chat", response, tool)
            messages = messages + new

    async def main(provider):
        client = guard.wrap(
            sdk_client("chat", provider, True), task_id=lambda body: body["messages"][0]["content"]
        )
        together = asyncio.Barrier(RUNS)
        await asyncio.gather(*(converse(client, together, task) for task in range(RUNS)))

    (guard, events), sockets = recording(), asyncio.Semaphore(16)
    with Provider(script) as provider:
        asyncio.run(main(provider))
    assert events == alone


@pytest.mark.parametrize(
    "row",
    one_row_for_each_adapter([row for row in ROWS if "async" in row.name], "loop"),
    ids=lambda row: row.name,
)
def test_the_event_loop_runs_during_a_check_and_no_snapshot_is_taken_on_it(row, tmp_path, monkeypatch):
    from guardrail.workspace import Workspace

    threads, snapshot = set(), Workspace.snapshot
    monkeypatch.setattr(
        Workspace,
        "snapshot",
        lambda *given, **named: threads.add(threading.current_thread()) or snapshot(*given, **named),
    )
    (work := tmp_path / "work").mkdir()
    check = f"cd {tmp_path}; touch asked; until [ -e heard ]; do sleep 0.01; done; touch released"
    guard = Guard(
        {
            "rules": [{"when": {"step": 2}, "do": "rollback"}],
            "check": check,
            "check_timeout": 10,
            "check_sandbox": False,
        }
    )

    async def main(provider):
        work_done = asyncio.ensure_future(row.drive(Job(provider, work, guard, {"workspace": work})))
        while not (tmp_path / "asked").exists() and not work_done.done():
            await asyncio.sleep(0.005)
        (tmp_path / "heard").touch()  # only a loop that is running can let the check end
        return await work_done

    with Provider([bash("touch a"), bash("touch b"), "Done."]) as provider:
        assert asyncio.run(main(provider)).answer == "Done."
    assert (tmp_path / "released").exists()
    assert threads and threading.main_thread() not in threads
