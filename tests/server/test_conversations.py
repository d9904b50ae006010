"""Conversations across restarts, replicas, faults and changes of policy."""

import json
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import redis
from host_rows import APIS, Job, bash, last_seen, shared_http
from server_parts import Agent, metric, post, rule, serving, wait_for

from guardrail import InputError
from guardrail.server.settings import PolicyWatcher
from guardrail.sessions import stores, table
from guardrail.sessions.exchange import Exchange
from guardrail.testing import Provider
from guardrail.trajectory.readers import read_runs

each_api = pytest.mark.parametrize("api", APIS)
NUDGE_AND_LIMIT = {"rules": [rule({"step": 1}, {"nudge": "Mind."})], "limits": {"steps": 4}}
PROMISED = {
    f"guardrail_{name}"
    for name in (
        *("runs_total", "steps_total", "tokens_total", "cost_dollars_total", "requests_in_flight"),
        *("runs_ended_total", "interventions_total", "held_total", "verdicts_total", "requests_total"),
        *("faults_total", "runs_degraded_total", "guard_seconds", "request_seconds"),
    )
}


def endless(messages):
    return bash(f"echo {len(messages)}")


def shell_in(folder):
    return Job(None, folder, None, {}).bash


@pytest.fixture
def redis_server(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("no redis-server")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert any(b"Ready to accept" in line for line in process.stdout)
        yield SimpleNamespace(url=f"redis://127.0.0.1:{port}", process=process)
        process.kill()


@contextmanager
def command_line(provider, *flags):
    urls = ["--openai-url", provider.openai_url, "--anthropic-url", provider.anthropic_url]
    command = [sys.executable, "-m", "guardrail", "serve", "--port", "0", "--json", *urls, *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield SimpleNamespace(**json.loads(process.stdout.readline()), process=process)
        finally:
            process.kill()


def test_a_killed_server_goes_on_with_the_same_run_and_can_still_roll_back(tmp_path):
    (work := tmp_path / "work").mkdir()
    rules = [rule({"step": 1}, {"nudge": "Mind."}), {"when": {"step": 3}, "do": {"rollback": {"to": 2}}}]
    (policy := tmp_path / "policy.yaml").write_text(json.dumps({"rules": rules}))
    flags = ("--policy", policy, "--workspace", work, "--journal", tmp_path / "journals")
    agent = Agent("anthropic", stream=True, bash=shell_in(work))
    with Provider([bash("echo a > a"), bash("echo b > b"), bash("echo c > c"), "Done."]) as provider:
        with command_line(provider, *flags) as server:
            agent.step(server)
            agent.step(server)
        with command_line(provider, *flags) as server:
            assert agent.finish(server) == "Done."
            assert shared_http().get(f"{server.url}/view/runs").status_code == 403
            assert shared_http().get(f"{server.view_url}/runs").json()["all"] == 1
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(20) == 0
    [run] = read_runs([tmp_path / "journals"])
    assert [made.action for made in run.guarded.interventions] == ["nudge", "rollback"]
    assert [path.name for path in work.iterdir()] == ["a"] and last_seen(provider).count("Mind.") == 1


@each_api
def test_a_restart_before_every_step_keeps_the_edits_the_limit_and_the_stop(api, tmp_path):
    agent, answers = Agent(api), []
    with Provider(endless) as provider:
        for _ in range(6):
            with serving(NUDGE_AND_LIMIT, provider, store=tmp_path) as server:
                answers.append(agent.step(server))
    assert answers == [None] * 4 + ["[guardrail] step limit"] * 2
    assert (len(provider.requests), last_seen(provider).count("Mind."), provider.refused) == (4, 1, [])


@pytest.mark.parametrize("folder", ["1-added/server", "3/server"])
def test_a_store_of_each_format_opens_and_its_conversation_goes_on(folder, tmp_path):
    sample = Path(__file__).parents[1] / "formats" / folder
    shutil.copy(sample / "conversations.sqlite", tmp_path)
    with Provider(["Done."]) as provider, serving(NUDGE_AND_LIMIT, provider, store=tmp_path) as server:
        post(server, "chat", json.loads((sample / "next-request.json").read_text()))
    [run] = server.runs
    assert (run.steps, run.outcome, last_seen(provider).count("Mind.")) == (3, "finished", 1)


def test_the_next_turn_after_a_restart_still_has_the_edits(tmp_path):
    agent = Agent("anthropic")
    with Provider([bash("ls"), "Done.", "More.", "Still more."]) as provider:
        for _ in range(2):
            with serving(NUDGE_AND_LIMIT, provider, store=tmp_path, close_runs=True) as server:
                agent.finish(server)
            agent.messages.append({"role": "user", "content": "Go on."})
    assert "Mind." in last_seen(provider) and "Go on." in last_seen(provider) and not provider.refused


@pytest.mark.parametrize(("api", "named"), [("chat", False), ("responses", False), ("anthropic", True)])
def test_replicas_take_turns_on_many_conversations_at_once(api, named, redis_server):
    def converse(number):
        agent = Agent(api, stream=True, default_headers={"x-guardrail-run": f"r{number}"} if named else {})
        return [agent.step(servers[(number + step) % 2]) for step in range(5)]

    with (
        Provider(endless) as provider,
        serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as first,
        serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as second,
        ThreadPoolExecutor(4) as pool,
    ):
        servers = first, second
        assert list(pool.map(converse, range(4))) == [[None] * 4 + ["[guardrail] step limit"]] * 4
        totals = [
            sum(metric(s, f"{name}_total") for s in servers) for name in ("runs", "steps", "interventions")
        ]
    assert totals == [4, 16, 4] and not provider.refused
    assert sorted(json.dumps(seen).count("Mind.") for seen in provider.model.seen) == [0] * 4 + [1] * 12


def test_the_same_prompt_on_another_replica_is_another_conversation(redis_server):
    agents = [Agent("chat"), Agent("chat")]
    with (
        Provider(endless) as provider,
        serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as first,
        serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as second,
    ):
        replies = [[agents[0].step(first), agents[1].step(second)] for _ in range(5)]
    assert replies == [[None, None]] * 4 + [["[guardrail] step limit"] * 2]
    with redis.Redis.from_url(redis_server.url) as stored:
        assert all(stored.ttl(key) > 0 and key.startswith(b"guardrail:v2:") for key in stored.scan_iter())


def test_a_store_that_loses_its_data_or_dies_costs_a_replica_nothing(redis_server):
    agent = Agent("chat")
    with Provider(endless) as provider, serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as server:
        agent.step(server)
        with redis.Redis.from_url(redis_server.url) as stored:
            stored.flushall()
        agent.step(server)
        with serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as other:
            agent.step(other)
        agent.step(server)
        redis_server.process.kill()
        assert agent.step(server) == "[guardrail] step limit"
        assert shared_http().get(f"{server.url}/healthz").json()["store"] == "failing"
        with (
            pytest.raises(InputError, match="cannot use the Redis store"),
            serving("observe", provider, store=redis_server.url),
        ):
            pass
    assert [json.dumps(seen).count("Mind.") for seen in provider.model.seen] == [0, 1, 1, 1]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("failure", ["hangs", "goes back", "is down from the start"])
def test_a_conversation_stays_one_run_while_redis_fails_and_after(failure, named, redis_server, monkeypatch):
    monkeypatch.setattr("guardrail.sessions.stores.REDIS_SECONDS", 0.1)
    monkeypatch.setattr(stores, "STORE_PAUSE_SECONDS", 0)
    agent = Agent("chat", default_headers={"x-guardrail-run": "r"} if named else {})
    policy = {**NUDGE_AND_LIMIT, "limits": {"steps": 5}}
    with (
        Provider(endless) as provider,
        serving(policy, provider, store=redis_server.url) as server,
        redis.Redis.from_url(redis_server.url) as stored,
    ):
        if failure == "is down from the start":
            redis_server.process.kill()
        agent.step(server)
        earlier = {key: stored.dump(key) for key in stored.scan_iter()} if failure == "goes back" else {}
        if failure == "hangs":
            redis_server.process.send_signal(signal.SIGSTOP)
        agent.step(server)
        agent.step(server)
        if failure == "hangs":
            redis_server.process.send_signal(signal.SIGCONT)
        for key, value in earlier.items():
            stored.restore(key, 0, value, replace=True)
        assert agent.finish(server) == "[guardrail] step limit"
    assert ([run.steps for run in server.runs], last_seen(provider).count("Mind.")) == ([5], 1)


def test_replicas_on_one_machine_share_a_conversation_while_redis_is_down(redis_server):
    agent = Agent("chat")
    policy = {**NUDGE_AND_LIMIT, "limits": {"steps": 5}}
    with (
        Provider(endless) as provider,
        serving(policy, provider, store=redis_server.url) as first,
        serving(policy, provider, store=redis_server.url) as second,
    ):
        redis_server.process.kill()
        for server in (first, first, second, first):
            agent.step(server)
        assert agent.finish(second) == "[guardrail] step limit"
    assert len({run.run_id for run in first.runs + second.runs}) == 1
    assert (len(provider.requests), last_seen(provider).count("Mind.")) == (5, 1)


def test_a_conversation_under_the_redis_keys_of_format_1_goes_on_and_prune_clears_it(redis_server, tmp_path):
    sample = Path(__file__).parents[1] / "formats/1-added/server"
    shutil.copy(sample / "conversations.sqlite", tmp_path)
    with (
        closing(sqlite3.connect(tmp_path / "conversations.sqlite")) as old,
        redis.Redis.from_url(redis_server.url) as stored,
    ):
        for key, name, value in old.execute("select * from parts"):
            stored.hset(f"guardrail:conversations:conversation:{key}", name, value)
        for link, key in old.execute("select * from links"):
            stored.set(f"guardrail:conversations:link:{link}", key)
    with (
        Provider(["Done."]) as provider,
        serving(NUDGE_AND_LIMIT, provider, store=redis_server.url) as server,
    ):
        post(server, "chat", json.loads((sample / "next-request.json").read_text()))
    assert [run.steps for run in server.runs] == [3]
    assert [len(stores.prune(0, None, False, redis_server.url)) for _ in range(2)] == [1, 0]


def test_a_store_of_a_later_release_is_refused_and_an_idle_conversation_expires(tmp_path):
    with Provider(endless) as provider:
        for task in ("Old.", "New."):
            with serving("observe", provider, store=tmp_path) as server:
                Agent("chat", task=task).step(server)
            with closing(sqlite3.connect(tmp_path / "conversations.sqlite")) as database, database:
                database.execute("update conversations set saved = saved - 8 * 24 * 3600")
                kept = str(database.execute("select * from parts").fetchall())
        assert "New." in kept and "Old." not in kept
        with closing(sqlite3.connect(tmp_path / "conversations.sqlite")) as database:
            database.execute("pragma user_version = 2")
        with pytest.raises(InputError, match="newer guardrail"), serving("observe", provider, store=tmp_path):
            pass


def test_a_conversation_that_left_memory_comes_back_from_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_SESSIONS", 1)
    agents = [Agent("responses", task=f"Task {number}.") for number in range(3)]
    with Provider(endless) as provider, serving(NUDGE_AND_LIMIT, provider, store=tmp_path) as server:
        answers = [agent.step(server) for _ in range(5) for agent in agents]
    assert answers == [None] * 12 + ["[guardrail] step limit"] * 3 and len(server.runs) > 3


@pytest.mark.parametrize("fault", ["in the guard", "in a message"])
def test_after_a_fault_the_request_goes_on_with_its_edits_and_within_its_limit(fault, monkeypatch):
    monkeypatch.setattr("guardrail.testing.provider.check_chat", lambda *_, **__: None)
    agent = Agent("chat")
    with Provider(endless) as provider, serving(NUDGE_AND_LIMIT, provider) as server:
        faults = metric(server, "faults_total")
        agent.step(server)
        agent.step(server)
        if fault == "in the guard":
            monkeypatch.setattr(Exchange, "_step", lambda *_, **__: 1 / 0)
        else:
            agent.messages.append({"novel": True})
        assert [agent.step(server) for _ in range(3)] == [None, None, "[guardrail] step limit"]
        assert metric(server, "faults_total") > faults
    assert "Mind." in last_seen(provider) and len(provider.model.seen[-1]) == 8 + (fault == "in a message")


def test_a_second_agent_or_a_lost_workspace_leaves_a_run_without_files_but_within_its_limit(tmp_path):
    (work := tmp_path / "work").mkdir()
    policy = {"check": "touch checked", "limits": {"steps": 3}}
    policy["rules"] = [
        rule({"step": 2}, "rollback"),
        {"when": {"step": 9, "check_passes": False}, "do": "nudge"},
    ]
    first, second, third = (Agent("chat", task=f"Task {number}.") for number in range(3))
    with Provider(endless) as provider, serving(policy, provider, workspace=work) as server:
        for agent in (first, second, second):
            agent.step(server)
        (work / "theirs").touch()
        assert first.finish(server) == "[guardrail] step limit" and (work / "theirs").exists()
        assert [held.held for held in server.runs[-1].held] == ["this run has no workspace"]
        shutil.rmtree(work)
        assert third.finish(server) == "[guardrail] step limit"
        assert metric(server, "runs_degraded_total") == 2


def test_a_server_that_closes_its_runs_does_not_wait_for_a_check(
    tmp_path, tmp_path_factory, monkeypatch, caplog
):
    monkeypatch.setattr("guardrail.server.access.SHUTDOWN_SECONDS", 0.1)
    policy = {
        "check": f"touch {tmp_path}/begun; sleep 30; touch {tmp_path}/ended",
        "check_sandbox": False,
        "rules": [rule({"check_passes": False}, "nudge")],
    }
    with (
        Provider(["Done."]) as provider,
        ThreadPoolExecutor() as pool,
        serving(policy, provider, workspace=tmp_path_factory.mktemp("work")) as server,
    ):
        pool.submit(post, server, "chat")
        wait_for((tmp_path / "begun").exists)
    assert server.runs[0].done and not (tmp_path / "ended").exists() and "Traceback" not in caplog.text


def test_a_limit_on_cost_that_cannot_be_kept_refuses_the_request():
    with Provider([]) as provider, serving({"limits": {"cost": 1}}, provider) as server:
        assert "needs a price for 'm'" in post(server, "chat").json()["error"]["message"]
    assert not provider.requests


def test_a_changed_policy_is_for_new_runs_and_an_invalid_one_for_none(tmp_path, capfd):
    def write(text):
        file.write_text(json.dumps({"rules": [rule({"step": 1}, {"nudge": text})]}))

    def nudge_of(agent):
        while len(agent.messages) < 5:
            agent.step(server)
        return provider.model.seen[-1][-1]["content"].split()[-1]

    file = tmp_path / "policy.yaml"
    write("Old.")
    watcher, under_way = PolicyWatcher(str(file)), Agent("chat")
    with Provider(endless) as provider, serving(watcher.guard, provider, reload=watcher.changed) as server:
        under_way.step(server)
        write("Newer.")
        assert (nudge_of(Agent("chat")), nudge_of(under_way)) == ("Newer.", "Old.")
        for invalid in (
            "rules: [{when: {lop: true}, do: nudge}]",
            "rules: [{when: {step: 1}, do: rollback}]",
            "",
        ):
            file.write_text(invalid)
            assert nudge_of(Agent("chat")) == "Newer."
        file.unlink()
        assert nudge_of(Agent("chat")) == "Newer."
    assert "".join(capfd.readouterr()).count("policy_not_reloaded") == 4


def test_metrics_count_runs_interventions_verdicts_cost_and_time(tmp_path):
    policy = {"check": "test -f a", "prices": {"m": {"input": 1e6, "output": 1e6}}}
    policy["rules"] = [rule({"final": True, "check_passes": False}, "nudge")]
    with (
        Provider(["Done.", bash("touch a"), "Done."]) as provider,
        serving(policy, provider, workspace=tmp_path) as server,
    ):
        Agent("responses", bash=shell_in(tmp_path)).finish(server)
        wait_for(lambda: metric(server, "requests_total", api="responses", status="200") == 2)
        assert metric(server, "runs_total") == metric(server, "runs_ended_total", outcome="finished") == 1
        assert metric(server, "interventions_total", rule="mine", action="nudge") == 1
        assert [metric(server, "verdicts_total", verdict=name) for name in ("accepted", "rejected")] == [1, 1]
        assert metric(server, "cost_dollars_total") == metric(server, "tokens_total") == server.runs[0].tokens
        assert 0 < metric(server, "guard_seconds_sum") < metric(server, "request_seconds_sum")
        assert {
            line.split()[2]
            for line in shared_http().get(f"{server.url}/metrics").text.splitlines()
            if line.startswith("# TYPE")
        } >= PROMISED
