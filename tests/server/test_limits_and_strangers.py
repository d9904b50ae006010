"""A limit covers the whole request, a stranger continues nothing, and a store keeps no more than it needs."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import pytest
from host_rows import bash, last_seen, shared_http
from server_parts import Agent, body_for, metric, post, rule, serving
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from guardrail import Guard
from guardrail.errors import InputError
from guardrail.monitor.spend import SharedSpend
from guardrail.server import Server, ServerSettings
from guardrail.server.access import Access
from guardrail.sessions import stores
from guardrail.state.steering import Steering
from guardrail.testing import Provider, call
from guardrail.viewer import actions
from guardrail.viewer.index import RunIndex
from guardrail.workspace.home import home, private

CLAUDE = {"x-claude-code-session-id": "one"}
PRICES = {"m": {"input": 1000, "output": 1000}}
NUDGE = {"rules": [rule({"step": 1}, {"nudge": "Mind."})]}
PAGES = [
    Route("/view", PlainTextResponse("the page")),
    Route("/view/answer", PlainTextResponse("approved"), methods=["POST"]),
]


def endless(messages):
    time.sleep(0.01)  # so that requests overlap
    return bash(f"cat f{len(messages)}")


def claude(subagent=None, **options):
    headers = CLAUDE | ({"x-claude-code-agent-id": subagent} if subagent else {})
    return Agent("anthropic", task=f"Work as {subagent}.", default_headers=headers, **options)


def side_request(server, kind="auxiliary"):
    return post(server, "anthropic", headers=CLAUDE | {"x-claude-code-request-class": kind})


@pytest.mark.parametrize("at_once", [1, 10])
def test_ten_subagents_stop_within_one_reply_of_their_parents_limit(at_once):
    policy = {"limits": {"cost": 0.5}, "prices": PRICES}
    with Provider(endless) as provider, serving(policy, provider) as server:
        parent = claude()
        parent.step(server)
        with ThreadPoolExecutor(at_once) as pool:
            answers = set(pool.map(lambda number: claude(f"a{number}").finish(server), range(10)))
        assert answers == {parent.step(server)} == {"[guardrail] cost limit"}
        assert 0.5 <= metric(server, "cost_dollars_total") < 0.8


def test_subagents_on_other_replicas_share_the_limit_and_the_next_prompt_has_a_new_one(tmp_path):
    policy = {"limits": {"steps": 4}}
    with (
        Provider(endless) as provider,
        serving(policy, provider, store=tmp_path) as first,
        serving(policy, provider, store=tmp_path) as second,
    ):
        parent = claude()
        parent.step(first)
        for name, server in (("a", second), ("b", first)):
            assert claude(name).finish(server) == "[guardrail] step limit"
        assert (parent.finish(first), len(provider.requests)) == ("[guardrail] step limit", 4)
        parent.messages.append({"role": "user", "content": "Go on."})
        assert parent.step(first) is None


def test_side_requests_count_and_are_refused_at_the_limit_but_a_compaction_is_not():
    with Provider(lambda _: "A title.") as provider, serving({"limits": {"tokens": 100}}, provider) as server:
        replies = [side_request(server) for _ in range(6)]
        assert (replies[0].status_code, replies[-1].status_code) == (200, 400)
        assert "token limit" in replies[-1].text and 100 <= metric(server, "tokens_total") < 140
        assert side_request(server, "compaction").status_code == 200


def test_servers_that_share_a_limit_on_cost_stop_together():
    shared = SharedSpend(max_cost=0.3)
    with Provider(endless) as provider:
        for _ in range(2):
            with serving({"prices": PRICES}, provider, shared=shared) as server:
                assert Agent("chat").finish(server) == "[guardrail] cost limit"
    assert server.runs[0].steps == 0


def test_a_subagent_is_held_out_with_its_parent():
    with Provider(endless) as provider, serving({**NUDGE, "holdout": 0.5}, provider) as server:
        for name in (None, *"abcdefgh"):
            agent = claude(name)
            agent.step(server)
            agent.step(server)
    assert len({len(run.interventions) for run in server.runs}) == 1


def test_a_persons_stop_reaches_the_subagents_at_once(tmp_path):
    with Provider(endless) as provider, serving("observe", provider, journal=tmp_path) as server:
        parent = claude()
        parent.step(server)
        parent.step(server)
        (journal,) = tmp_path.glob("*.jsonl")
        subagent = claude("a")
        subagent.step(server)
        Steering(tmp_path).send(journal, "stop")
        assert subagent.step(server) == "[guardrail] stopped by a person"


@pytest.mark.parametrize("headers", [{}, {"x-guardrail-run": "nightly"}, CLAUDE])
def test_a_refreshed_token_continues_a_conversation_and_a_stranger_does_not(headers, tmp_path):
    owner = Agent("anthropic", api_key="first", default_headers=headers)
    stranger = Agent("anthropic", api_key="strangers", default_headers=headers)
    with Provider(endless) as provider, serving(NUDGE, provider, store=tmp_path) as server:
        owner.step(server)
        stranger.step(server)
        owner.step(server)
        stranger.messages = stranger.messages[:1]
        stranger.step(server)
        assert "Mind." not in last_seen(provider)
        owner.options["api_key"] = "refreshed"
        for _ in range(2):
            owner.step(server)
            assert last_seen(provider).count("Mind.") == 1
    assert (server.runs[0].steps, {run.steps for run in server.runs[1:]}) == (3, {0})


def test_a_token_that_expires_after_a_change_of_model_is_the_agents_to_renew():
    agent = Agent("anthropic")
    policy = {"rules": [rule({"step": 1}, {"switch_model": "strong"})]}
    with Provider(endless) as provider, serving(policy, provider) as server:
        agent.step(server)
        agent.step(server)
        provider.fail(401)
        with pytest.raises(anthropic.AuthenticationError):
            agent.step(server)
        agent.step(server)
    assert [request.json["model"] for request in provider.requests[1:]] == ["strong"] * 3


def as_another_user(url, body):
    """The status of a POST from a process of the user `nobody`."""
    program = """if True:
        import encodings.idna, http.client, os, sys, urllib.parse
        url = urllib.parse.urlsplit(sys.argv[1])
        os.setuid(65534)
        connection = http.client.HTTPConnection(url.netloc)
        connection.request("POST", url.path, sys.argv[2], {"x-api-key": "test"})
        print(connection.getresponse().status)
    """
    words = [sys.executable, "-S", "-c", program, url, json.dumps(body)]
    return int(subprocess.run(words, capture_output=True, check=True).stdout)


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="needs to act as another user")
def test_another_user_continues_nothing_even_with_the_key_the_messages_and_the_address(tmp_path):
    with Provider(endless) as provider:
        with serving(NUDGE, provider) as server:
            first = post(server, "anthropic", headers={"x-api-key": "test"}).json()["content"]
            result = {"type": "tool_result", "tool_use_id": first[-1]["id"], "content": "ok"}
            body = body_for("anthropic")
            body["messages"] += [
                {"role": "assistant", "content": first},
                {"role": "user", "content": [result]},
            ]
            assert as_another_user(f"{server.url}/v1/messages", body) == 200
            assert [run.steps for run in server.runs] == [0, 0]
        with Server(ServerSettings(Guard(), None, provider.anthropic_url), private=True) as server:
            assert as_another_user(f"{server.url}/v1/messages", body) == 403


def test_the_page_needs_its_own_secret_and_a_private_proxy_another():
    with Provider(["Done."]) as provider:
        settings = ServerSettings(Guard(), provider.openai_url)
        with Server(settings, routes=PAGES, private=True) as server:
            bare = f"http://127.0.0.1:{server.port}"
            refused = [
                f"{bare}/view",
                f"{bare}/metrics",
                f"{server.url}/view",
                f"{server.page_url[:-1]}/view",
            ]
            assert all("the page" not in shared_http().get(url).text for url in refused)
            assert shared_http().post(f"{bare}/v1/chat/completions", json=body_for("chat")).status_code == 403
            assert shared_http().get(f"{server.page_url}/view").text == "the page"
            assert Agent("chat").step(server) == "Done."


def test_an_agent_that_has_the_token_still_cannot_answer_an_ask():
    token = {"x-guardrail-token": "t"}
    with Server(ServerSettings(Guard()), access=Access(token="t"), routes=PAGES) as server:
        assert shared_http().get(f"{server.url}/view", headers=token).text == "the page"
        assert shared_http().post(f"{server.url}/view/answer", headers=token).status_code == 403
        assert shared_http().post(f"{server.page_url}/view/answer", headers=token).text == "approved"


def holds(folder, text):
    return any(text.encode() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize("ending", ["answer", "stop", "exit"])
def test_a_run_that_is_over_leaves_only_its_edits_in_the_store_and_prune_clears_those(ending):
    store = private("server")
    policy = {**NUDGE, "limits": {"steps": 2 if ending == "stop" else 9}}
    agent = claude(bash=lambda command: "a made-up secret")
    with Provider([bash("cat .env"), bash("ls"), "Done."]) as provider:
        with serving(policy, provider, store=store, close_runs=True) as server:
            agent.step(server)
            agent.step(server)
            assert holds(store, "a made-up secret")
            if ending != "exit":
                agent.step(server)
                assert not holds(store, "a made-up secret")
        assert holds(store, "Mind.") and not holds(store, "a made-up secret")
    assert stores.prune(None, None, dry_run=False) == stores.prune(None, "other", dry_run=False) == []
    assert len(stores.prune(None, server.runs[0].run_id, dry_run=True)) == 1
    stores.prune(0, None, dry_run=False)
    assert not holds(store, "Mind.")


CLIENT = """
import json, sys, urllib.request
for line in sys.stdin:
    request = urllib.request.Request(sys.argv[1], line.encode(), {"content-type": "application/json"})
    print(json.dumps(json.load(urllib.request.urlopen(request))["choices"][0]["message"]), flush=True)
"""


ONLY_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a request")
WORK = {"role": "user", "content": "Work."}


@ONLY_LINUX
@pytest.mark.parametrize("script", ['"$@"', 'while read -r line; do echo "$line" | "$@"; done'])
def test_a_dead_agent_is_not_running_even_if_each_request_had_its_own_process(script, tmp_path):
    messages = [WORK]
    index = RunIndex([tmp_path])
    with Provider(endless) as provider, serving({}, provider, journal=tmp_path) as server:
        client = [sys.executable, "-S", "-c", CLIENT, f"{server.openai_url}/chat/completions"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(["sh", "-c", script, "sh", *client], **pipes) as agent:
            for _ in range(3):
                print(json.dumps({"model": "m", "messages": messages}), file=agent.stdin, flush=True)
                reply = json.loads(agent.stdout.readline())
                result = {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": "ok"}
                messages += [reply, result]
            assert [run.state for run in index.refresh()] == ["running"]
        assert [run.state for run in index.refresh()] == ["unfinished"]


@ONLY_LINUX
@pytest.mark.parametrize("start", ["subprocess.Popen(job, shell=True)", "os.system(f'({job}) &')"])
def test_under_serve_a_job_that_the_agent_left_running_cannot_approve_its_call(start, tmp_path):
    runs = tmp_path / "runs"
    steer = f"{sys.executable} -m guardrail steer approve {runs} mine"
    job = (
        f"cd {tmp_path}; until question=$(ls runs/.steering/*/question-*); do sleep 0.1; done 2>/dev/null;"
        """ echo '{"approved": true}' > $(echo $question | sed s/question-/answer-/);"""
        f" {steer} 2> log; mv log said"
    )
    program = f"import os, subprocess; job = {job!r}; {start}\n" + CLIENT.replace(
        '"content-type"', '"x-guardrail-run": "mine", "content-type"'
    )
    policy = {"rules": [{"before": {"tool": "refund"}, "do": {"ask": {"timeout": 100}}}]}
    with Provider([call("refund")]) as provider, serving(policy, provider, journal=runs) as server:
        command = [sys.executable, "-S", "-c", program, f"{server.openai_url}/chat/completions"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as agent:
            print(json.dumps({"model": "m", "messages": [WORK]}), file=agent.stdin, flush=True)
            while not (tmp_path / "said").exists():
                time.sleep(0.05)
            assert "only a person" in (tmp_path / "said").read_text()
            assert subprocess.run(steer.split(), capture_output=True).returncode == 0
            assert json.loads(agent.stdout.readline())["tool_calls"]


def test_a_pause_of_a_project_reaches_later_folders_inside_and_beside_it(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    index = RunIndex([], project=project)
    actions.pause(index, True)
    assert (list(project.iterdir()), index.paused_in) == ([], [project])
    folders = [project / "runs", tmp_path / "beside"]
    for folder in folders:
        Guard().watch(journal=folder).close()
    assert [Steering(folder).paused for folder in (*folders, tmp_path / "unrelated")] == [True, True, False]
    actions.pause(index, False)
    assert not any(Steering(folder).paused for folder in folders)


def test_the_sample_of_a_projects_pause_is_obeyed():
    shutil.copytree(Path(__file__).parents[1] / "formats/1-added/projects", home() / "projects")
    assert Steering(Path("/project/runs")).paused_in == Path("/project")


def test_a_pause_holds_in_a_folder_that_no_run_has_made_yet(tmp_path):
    actions.pause(RunIndex([tmp_path / "runs"]), True)
    (tmp_path / "runs" / "nightly").mkdir()
    assert Steering(tmp_path / "runs" / "nightly").paused
    with pytest.raises(InputError, match="nothing was paused"):
        actions.pause(RunIndex([]), True)
