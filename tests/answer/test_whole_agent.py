"""A/B tests of an agent as it is: a function that runs it under its adapter. Every model is scripted."""

import asyncio
import json
import re
import runpy
import sys
import threading
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import pytest
from experiments.trial_kit import rows, write
from structlog.testing import capture_logs

from guardrail import Guard, GuardrailError, InputError
from guardrail.experiments import ab
from guardrail.experiments.plan import load_plan
from guardrail.testing import Provider, call
from guardrail.trajectory.readers import read_runs

TICKETS = [{"task_id": f"t{n}", "instruction": f"Refund order {n}.", "order": n} for n in range(3)]
TOOLS = {"extends": "no-files", "tools": {"refund": "other"}}
NUDGE = {**TOOLS, "rules": [{"name": "lazy", "when": {"final": True, "step": 1}, "do": {"nudge": "Do it."}}]}
STOP = {**TOOLS, "rules": [{"name": "halt", "when": {"step": 1}, "do": "stop"}]}


@pytest.fixture(autouse=True)
def no_sandbox_and_no_modules_left(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("sys.path", list(sys.path))
    yield
    sys.modules.pop("support", None)


def lazy(messages):
    """Refunds only when it is nudged."""
    text = json.dumps(messages)
    if "[guardrail]" in text and "Refunded" not in text:
        return call("refund", order=re.search(r"order (\d)", text)[1])
    return "Done."


def tool(ledger):
    def refund(order: str) -> str:
        """Pay an order back."""
        ledger.append(int(order))
        return "Refunded."

    return refund


def langgraph(url, task, guard, limit=25):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    from guardrail.integrations.langgraph import add_guardrail

    ledger = []
    model = ChatOpenAI(model="gpt-5-mini", base_url=url).bind_tools([tool(ledger)])
    graph = StateGraph(MessagesState)
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([tool(ledger)]))
    graph.add_edge(START, "agent")
    graph.add_conditional_edges("agent", tools_condition)
    graph.add_edge("tools", "agent")
    add_guardrail(graph, guard, model="agent")
    state = graph.compile().invoke({"messages": [("user", task["instruction"])]}, {"recursion_limit": limit})
    return {"ledger": ledger, "whole": state}


async def agents_sdk(url, task, guard, limit=10):
    from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
    from openai import AsyncOpenAI

    from guardrail.integrations.openai_agents import guarded_config

    ledger = []
    async with AsyncOpenAI(base_url=url) as client:
        model = OpenAIChatCompletionsModel("gpt-5-mini", client)
        agent = Agent("support", model=model, tools=[function_tool(tool(ledger))])
        result = await Runner.run(
            agent, task["instruction"], run_config=guarded_config(guard), max_turns=limit
        )
    return {"ledger": ledger, "whole": result}


def pydantic_ai(url, task, guard, limit=50):
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from guardrail.integrations.pydantic_ai import GuardrailCapability

    ledger = []
    model = OpenAIChatModel("gpt-5-mini", provider=OpenAIProvider(base_url=url))
    agent = Agent(model, tools=[tool(ledger)], capabilities=[GuardrailCapability(guard)])
    result = agent.run_sync(task["instruction"], usage_limits=UsageLimits(request_limit=limit))
    return {"ledger": ledger, "whole": result}


def refunded_once(task, result):
    return result["ledger"] == [task["order"]]


def experiment(handle, grade=lambda task, result: result == "42", **changes):
    given = {"tasks": TICKETS, "agent": {"run": handle}, "graders": {"function": grade}, "arms": ["none"]}
    return given | changes


def answering(text, guard, **options):
    """One run that ends in `text`, or in 42 if it is sent back."""
    messages = [{"role": "user", "content": "Go."}]
    with guard.watch(model="gpt-5-mini", **options) as run:
        while not run.done:
            reply = {"role": "assistant", "content": "42" if len(messages) > 1 else text}
            messages = run.step([*messages, reply], usage={"input_tokens": 90, "output_tokens": 10})
    return messages[-1]["content"]


def test_a_run_that_names_no_model_is_read_as_the_model_of_its_first_reply(tmp_path):
    with Guard("observe").watch(journal=tmp_path) as run:
        run.host_model = "gpt-5-mini"  # as a graph's adapter learns it
        run.step([{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Done."}])
    assert [run.model for run in read_runs(tmp_path)] == ["gpt-5-mini"]


HOSTS = pytest.mark.parametrize("host", [langgraph, agents_sdk, pydantic_ai])


@HOSTS
def test_policies_are_compared_on_an_agent_under_its_own_adapter(host, tmp_path):
    arms = {"control": "none", "nudge": {"policy": NUDGE}}
    with Provider(lazy) as provider, capture_logs() as logs:
        given = experiment(lambda *both: host(provider.openai_url, *both), refunded_once, arms=arms)
        answer = ab(given, tmp_path)
        assert ab(given, tmp_path).to_json() == answer.to_json()
    assert len(provider.requests) == 3 * (1 + 3)
    figures = {name: (arm.passes, arm.trials, arm.steps.mean) for name, arm in answer.arms.items()}
    assert figures == {"control": (0, 3, 1), "nudge": (3, 3, 3)}
    assert answer.arms["nudge"].cost.mean > answer.arms["control"].cost.mean > 0
    assert (answer.design, answer.comparisons[0].fired, answer.notes) == ("independent", 3, [])
    assert len(list(tmp_path.glob("journals/*/*"))) == 6
    assert [event for event in logs if event["log_level"] != "info"] == []


@HOSTS
def test_a_stop_or_a_limit_fails_the_trial_and_is_no_error(host, tmp_path):
    def handle(task, guard):
        return host(provider.openai_url, task, guard, 4 if task["order"] else 100)

    arms = {"control": "none", "stop": {"policy": STOP}}
    with Provider(lambda _: call("refund", order="7")) as provider:
        given = experiment(handle, refunded_once, arms=arms, tasks=TICKETS[:2], limits={"steps": 6})
        ab(given, tmp_path)
    assert {key[::2]: (row["outcome"], row["success"]) for key, row in rows(tmp_path).items()} == {
        ("t0", "control"): ("step limit", False),
        ("t1", "control"): ("the framework's limit", False),
        ("t0", "stop"): ("stopped by halt", False),
        ("t1", "stop"): ("stopped by halt", False),
    }


def test_trials_run_at_once_and_an_async_grader_is_awaited(tmp_path):
    all_here = threading.Barrier(3, timeout=60)

    def handle(task, guard):
        all_here.wait()
        return answering("42", guard)

    async def grade(task, result):
        await asyncio.sleep(0)
        return task["order"] > 0

    assert ab(experiment(handle, grade), tmp_path, jobs=3).arms["none"].passes == 2


def test_async_trials_share_what_a_module_holds_and_one_that_exits_is_only_an_error(tmp_path):
    both_here = asyncio.Barrier(2)  # like a client's pool, it belongs to one event loop

    async def handle(task, guard):
        if not task["order"]:
            sys.exit(3)
        await both_here.wait()
        return answering("42", guard)

    arm = ab(experiment(handle, limits={"seconds": 60}), tmp_path, jobs=3).arms["none"]
    assert (arm.passes, arm.errors, arm.retried) == (2, 1, 0)


def test_an_agent_that_hangs_fails_at_the_time_limit(tmp_path):
    ab(experiment(lambda task, guard: time.sleep(2), tasks=TICKETS[:1], limits={"seconds": 0.01}), tmp_path)
    assert [(row["outcome"], row["success"]) for row in rows(tmp_path).values()] == [("time limit", False)]


def test_every_turn_of_a_conversation_counts(tmp_path):
    answer = ab(
        experiment(lambda task, guard: answering("Hello.", guard) and answering("42", guard)), tmp_path
    )
    assert (answer.arms["none"].steps.mean, answer.arms["none"].tokens.mean) == (2, 200)


def test_an_agent_that_never_uses_the_guard_is_pointed_out(tmp_path):
    answer = ab(experiment(lambda task, guard: "42"), tmp_path)
    assert answer.notes == ["In 3 trials the guard saw no step. Give `guard` to the agent's adapter."]


def test_plain_retries_get_the_money_that_the_judge_cost_and_hand_in_the_commonest_answer(
    tmp_path, monkeypatch
):
    attempts = Counter()

    def handle(task, guard):
        attempts[guard.policy.name] += 1
        return answering("42" if attempts[guard.policy.name] > 2 else "41", guard)

    rule = {"when": {"final": True, "rejected": True}, "do": "stop"}
    prices = {"gpt-5-mini": {"input": 0, "output": 1e5}, "dear": {"input": 0, "output": 3e5}}
    judged = {"files": "none", "judge": "openai:dear", "prices": prices, "rules": [rule]}
    arms = {"control": "none", "judged": {"policy": judged}, "retries": {"retries": "judged"}}
    with Provider(lambda _: "VERDICT: accept") as judge:
        monkeypatch.setenv("OPENAI_BASE_URL", judge.openai_url)
        found = ab(experiment(handle, arms=arms, tasks=TICKETS[:1]), tmp_path).arms
    assert found["judged"].cost.mean > 3 * found["control"].cost.mean == 3
    assert found["retries"].cost.mean == pytest.approx(found["judged"].cost.mean, abs=1)
    assert (found["judged"].passes, found["retries"].passes) == (0, 1)


SUPPORT = """\
def handle(task, guard):
    with guard.watch() as run:
        run.step([{"role": "user", "content": "Go."}, {"role": "assistant", "content": task["reply"]}])
    return {"text": {"a": "42", "b": "41"}[task["reply"]]}


def grade(task, result):
    return result["text"] == "42"
"""
YAML = "tasks: %s\nagent: {run: support:handle}\ngraders: {function: support:grade}\narms: [none, no-files]\n"


def project(folder, replies="aab"):
    lines = ["task_id,instruction,reply", *(f"{n},Go.,{reply}" for n, reply in enumerate(replies))]
    write(folder, {"support.py": SUPPORT, "tickets.csv": "\n".join(lines), "e.yaml": YAML % "tickets.csv"})
    return folder / "e.yaml"


@pytest.mark.parametrize(("replies", "code"), [("axyz", 0), ("xyz", 2)])
def test_an_exception_in_the_users_code_is_shown_once_with_its_place(tmp_path, quick_cli, replies, code):
    done = quick_cli("ab", project(tmp_path, replies))
    shown = done.stdout + done.stderr
    assert (done.returncode, shown.count("KeyError"), shown.count("support.py:4, in handle")) == (code, 1, 1)


def test_a_mended_grader_grades_what_was_stored_and_a_changed_agent_is_refused(tmp_path, quick_cli):
    def after(old, new, *flags):
        write(tmp_path, {"support.py": SUPPORT.replace(old, new)})
        sys.modules.pop("support", None)
        return quick_cli("ab", tmp_path / "e.yaml", "--json", *flags)

    project(tmp_path)
    assert "support.py:8, in grade" in after('result["text"]', "result.text").stderr
    seconds = [row["seconds"] for row in rows(tmp_path / "e.results").values()]
    assert json.loads(after("", "").stdout)["arms"]["none"]["passes"] == 2
    assert [row["seconds"] for row in rows(tmp_path / "e.results").values()] == seconds
    assert "--regrade" in after('== "42"', '== "41" ').stderr
    assert json.loads(after('== "42"', '== "41" ', "--regrade").stdout)["arms"]["none"]["passes"] == 1
    assert "has changed since these results (module support)" in after('"b": "41"', '"b": "4"').stderr


def run_again(quick_cli, folder):
    sys.modules.pop("support", None)
    return quick_cli("ab", folder / "e.yaml", "--json")


def test_an_agent_that_never_worked_may_be_mended_and_run_again(tmp_path, quick_cli):
    assert quick_cli("ab", project(tmp_path, "xy")).returncode == 2
    write(tmp_path, {"support.py": SUPPORT.replace('{"a": "42", "b": "41"}[task["reply"]]', '"42"')})
    assert json.loads(run_again(quick_cli, tmp_path).stdout)["arms"]["none"]["passes"] == 2


READING = f"""\
from pathlib import Path

HERE = Path(__file__).parent
PROMPT = (HERE / "prompt.txt").read_text() + (HERE / ".env").read_text()
{SUPPORT.replace("def handle", "def work")}

def handle(task, guard):
    (HERE / "data/orders.csv").read_text()
    (HERE / "log.txt").write_text((HERE / "log.txt").read_text() + ".")
    return work(task, guard)
"""


@pytest.mark.parametrize("replies", ["ax", "aa"], ids=["unfinished", "finished"])
@pytest.mark.parametrize(
    ("changed", "named"),
    [
        ("prompt.txt", "(file prompt.txt)"),
        ("data/orders.csv", "(file data/orders.csv)"),
        ("shop-1.0.dist-info", "(package shop, which was 1.0)"),
        (".env", None),
        ("log.txt", None),
        ("unread.txt", None),
    ],
)
def test_a_changed_package_or_data_file_is_not_mixed_into_results(
    tmp_path, quick_cli, replies, changed, named
):
    project(tmp_path, replies)
    files = ["prompt.txt", "data/orders.csv", ".env", "log.txt", "unread.txt", "shop-1.0.dist-info/METADATA"]
    write(tmp_path, {"support.py": READING, **dict.fromkeys(files, "old")})
    assert run_again(quick_cli, tmp_path).returncode == 0
    if changed.endswith("dist-info"):
        (tmp_path / changed).rename(tmp_path / "shop-2.0.dist-info")
    else:
        write(tmp_path, {changed: "new", "added-1.0.dist-info/METADATA": ""})
    done = run_again(quick_cli, tmp_path)
    assert done.returncode == (2 if named and replies == "ax" else 0)
    assert named in " ".join(done.stderr.split()) if named else "have changed" not in done.stderr


def test_the_gate_does_not_pass_on_trials_that_ran_with_other_data(tmp_path, quick_cli):
    file = project(tmp_path, "aa")
    files = dict.fromkeys(["prompt.txt", "data/orders.csv", ".env", "log.txt"], "old")
    write(tmp_path, {"support.py": READING, **files})
    write(tmp_path, {"base.json": quick_cli("ab", file, "--json").stdout, "prompt.txt": "new"})
    done = quick_cli("ab", file, "--gate", tmp_path / "base.json")
    assert done.returncode == 2 and "prompt.txt" in done.stderr


def test_a_script_that_holds_its_agent_may_change_only_its_call_of_ab(tmp_path):
    def run(text, jobs):
        functions = '"agent": {"run": handle}, "graders": {"function": grade}'
        given = f'{{"tasks": {TICKETS[:1]}, {functions}, "arms": ["none"]}}'
        lines = [
            "from guardrail.experiments import ab",
            f"TEXT = {text!r}",
            "handle = lambda task, guard: TEXT",
        ]
        lines += ["def grade(task, result): return True", f"ab({given}, 'out', jobs={jobs})"]
        write(tmp_path, {"script.py": "\n".join(lines)})
        runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")

    with chdir(tmp_path):
        run("a", 1)
        run("a", 2)
        with pytest.raises(InputError, match=r"\(module __main__\)"):
            run("b", 2)


def test_a_result_that_json_cannot_hold_is_not_graded_again_in_another_form(tmp_path):
    given = experiment(lambda task, guard: ("4", "2"), lambda task, result: result == ("4", "2"))
    assert ab(given, tmp_path).arms["none"].passes == 3
    with pytest.raises(InputError, match="more than plain JSON"):
        ab(given, tmp_path, regrade=True)


def test_a_grader_must_say_true_or_false(tmp_path):
    with pytest.raises(GuardrailError, match=r"the grader returned None for t\d"):
        ab(experiment(lambda task, guard: "42", lambda task, result: None), tmp_path)


def test_the_gate_fails_when_a_regression_task_breaks(tmp_path, quick_cli):
    file = project(tmp_path, "aa")
    file.write_text(YAML % "{path: tickets.csv, regression: 1}")
    write(tmp_path, {"base.json": quick_cli("ab", file, "--json").stdout})
    write(tmp_path, {"tickets.csv": "task_id,instruction,reply\n0,Go.,a\n1,Go.,b"})
    done = quick_cli("ab", file, "--out", tmp_path / "new", "--gate", tmp_path / "base.json")
    assert done.returncode == 1 and "none: regression task 1 passed 0 of 1" in done.stdout


def test_it_runs_on_a_dask_cluster(tmp_path):
    from distributed import LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=1, threads_per_worker=2, **loopback) as cluster:
        answer = ab(project(tmp_path), scheduler=cluster.scheduler_address)
    assert [arm.passes for arm in answer.arms.values()] == [2, 2]


@pytest.mark.parametrize(
    ("policy", "warnings"),
    [({"extends": "no-files"}, 1), ({"tools": {"do_0, do_1": "other"}, "irreversible": "do_2"}, 0)],
)
def test_unknown_tools_get_one_warning_unless_a_policy_declares_them(tmp_path, policy, warnings):
    def handle(task, guard):
        made = {"id": "1", "type": "function", "function": {"name": f"do_{task['order']}", "arguments": "{}"}}
        messages = [
            {"role": "assistant", "tool_calls": [made]},
            {"role": "tool", "tool_call_id": "1", "content": "."},
        ]
        guard.watch().step(
            [{"role": "user", "content": "Go."}, *messages, {"role": "assistant", "content": "."}]
        )

    with capture_logs() as logs:
        ab(experiment(handle, arms={"control": "none", "mine": {"policy": policy}}), tmp_path)
    assert [event["event"] for event in logs] == ["guardrail.unknown_tools"] * warnings


ROW = '{"task_id": 7, "instruction": "Pay, €5", "reply": "a"}'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.jsonl", f"\ufeff{ROW}\r\n\r\n"),
        ("t.json", f"[\n  {ROW}\n]"),
        ("t.csv", 'task_id,instruction,reply\n7,"Pay, €5",a'),
        ("T.CSV", "\ufeffTickets of May;;\r\n\r\nTask ID;Instruction;reply;\r\n7;Pay, €5;a;\r\n;;;\r\n"),
        ("t.tsv", "reply\tid\tinstruction\na\t7\tPay, €5\n"),
    ],
)
def test_tasks_are_read_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_text(text, newline="")
    (task,) = load_plan(experiment(print, tasks=tmp_path / name)).tasks
    assert (task.id, task.for_user() | {"task_id": 7}) == ("7", json.loads(ROW))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "task_id,instruction\n", "t.csv: holds no tasks"),
        ("t.csv", "ticket,text\n1,Go.", "needs a header with the columns task_id and instruction"),
        (
            "t.csv",
            "task_id,instruction\n1,Go.\n1,Stop.",
            "t.csv:3: task '1' is repeated; it is also on line 2",
        ),
        ("t.csv", "task_id,instruction\n1,", "t.csv:2: a task needs text under 'instruction'"),
        ("t.csv", "task_id,instruction\n1,Pay, now", "t.csv:2: more than the header's 2 cells"),
        ("t.jsonl", '{"task_id": "a", "prompt": "Go."}', "t.jsonl:1: a task needs text under 'instruction'"),
        ("t.json", '[{"instruction": "Go."}]', "task number 1: a task needs text under 'task_id'"),
    ],
)
def test_a_wrong_file_of_tasks_is_refused_with_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        load_plan(experiment(print, tasks=tmp_path / name))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"graders": None}, "has no grader; add one"),
        ({"agent": {"run": "absent:handle"}}, r"cannot use absent:handle as a function of \(task, guard\)"),
        ({"graders": {"function": "grade"}}, "name a function as module:function"),
        ({"arms": {"a": "none", "b": {"model": "openai:m"}}}, "`model` has no effect"),
    ],
)
def test_an_experiment_that_cannot_work_is_refused_before_it_runs(changes, cause):
    with pytest.raises(InputError, match=cause):
        load_plan(experiment(print, **changes))


def test_the_guide_runs_as_written(tmp_path, quick_cli, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/no-files.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    files = [text for language, text in blocks if language != "sh"]
    write(tmp_path, dict(zip(["support.py", "support.yaml", "tickets.csv", "test.yaml"], files, strict=True)))
    monkeypatch.chdir(tmp_path)

    def script(messages):  # it asks twice for the refund that is due
        text = json.dumps(messages)
        if "VERDICT" in text:
            return "VERDICT: accept"
        if len(messages) == 1:
            return call("find_order", order="A7")
        return call("refund", order="A7") if "arrived broken" in text and len(messages) < 7 else "Done."

    with Provider(script) as provider, capture_logs() as logs:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        compared, trained = (quick_cli(*text.split()[1:]) for language, text in blocks if language == "sh")
    assert (compared.returncode, trained.returncode) == (0, 0), compared.stderr + trained.stderr
    passes = Counter(row["arm"] for row in rows("test.results").values() if row["success"])
    assert passes == {"control": 5, "guarded": 10, "retries": 5}
    assert "points of success against control" in Path("test.html").read_text()
    assert Path("support.json").exists()
    assert [event for event in logs if event["log_level"] != "info"] == []
