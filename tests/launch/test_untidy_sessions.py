"""What an interactive session sends, played through the server by a client that has the agents' headers."""

import json
import re
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest

from guardrail import Guard
from guardrail.server import Server, ServerSettings
from guardrail.server.request import recognise
from guardrail.sessions.apis import HostRequest, parse_reply, tool_results
from guardrail.sessions.streams import StreamAssembler
from guardrail.testing import Provider, Reply, call
from guardrail.trajectory.messages import parse_message
from guardrail.trajectory.readers import read_runs

PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
CLAUDE = {"x-claude-code-session-id": "one"}
HEADERS = {
    "anthropic": CLAUDE,
    "responses": {"x-codex-turn-metadata": '{"thread_id": "one", "request_kind": "turn"}'},
    "chat": {"x-opencode-session-id": "one"},
}
ROLL_BACK = {"files": "none", "rules": [{"when": {"step": 2}, "do": {"rollback": {"to": "start"}}}]}


class Session:
    def __init__(self, server, api="anthropic", stream=True):
        self.url, self.api, self.stream = server.url + PATHS[api], api, stream
        self.messages = [{"role": "user", "content": "Do the work."}]

    def ask(self, messages, headers):
        field = "input" if self.api == "responses" else "messages"
        body = {"model": "m", field: messages, "stream": self.stream, "tools": [{"name": "bash"}]}
        request = urllib.request.Request(self.url, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            if not self.stream:
                return parse_reply(self.api, json.load(response)).messages
            assembler = StreamAssembler(self.api)
            for line in response:
                if line.startswith(b"data: {"):
                    assembler.add(json.loads(line[5:]))
        return parse_reply(self.api, assembler.response()).messages

    def step(self):
        """Ask for a reply, keep it with its results, and return its text."""
        reply = self.ask(self.messages, HEADERS[self.api])
        parsed = [parse_message(message) for message in reply]
        calls = [request.id for message in parsed for request in message.requests]
        self.messages += reply + (tool_results(self.api, dict.fromkeys(calls, "ok")) if calls else [])
        return "".join(message.text for message in parsed)


@pytest.fixture
def serve():
    def start(policy, script, **settings):
        provider, runs = stack.enter_context(Provider(script)), []
        served = ServerSettings(
            Guard(policy), provider.openai_url, provider.anthropic_url, on_run=runs.append, **settings
        )
        return stack.enter_context(Server(served)), provider, runs

    with ExitStack() as stack:
        yield start


def recognised(headers, body, messages):
    request = HostRequest("anthropic", messages, None, body=body)
    assert recognise(headers, request)
    return request


def bash(command):
    return call("bash", command=command)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", PATHS)
def test_the_person_is_told_once_of_a_rollback_and_the_model_never(serve, api, stream):
    thinks = Reply("Anew.", [bash("echo c")], thinking="Hm.")
    server, provider, _ = serve(ROLL_BACK, [bash("echo a"), bash("echo b"), thinks, "Done."])
    session = Session(server, api, stream)
    shown = [session.step() for _ in range(4)]
    assert shown[2].startswith("↩ guardrail: Took back 2 steps")
    assert [shown[2].splitlines()[-1], shown[3]] == ["Anew.", "Done."]
    assert not provider.refused
    last = json.dumps(provider.requests[-1].json)
    assert "Anew." in last
    assert "guardrail:" not in last


def test_the_person_is_told_when_bad_work_cannot_be_taken_back(serve, tmp_path):
    policy = {"check": "false", "rules": [{"when": {"final": True, "check_passes": False}, "do": "retry"}]}
    server, _, _ = serve(policy, [call("send_email", to="a"), "Done."], workspace=tmp_path)
    session = Session(server)
    session.step()
    held, fault, answer = session.step().split("\n\n")
    assert "No retry by rule" in held
    assert "send_email" in held
    assert 'The check "false" fails' in fault
    assert answer.strip() == "Done."


REFUSAL = 400
AGAIN = {"when": {"final": True, "attempt": 1}, "do": "retry"}
GOOD_THEN_BAD = [bash("touch good"), "First.", bash("touch bad")]


def told(serve, folder, rules, script, **settings):
    """Play `script` to its end, running its commands. Returns the notices, and the answer."""

    def reply(_):
        line = script.pop(0)
        if script[:1] == [REFUSAL]:
            provider.fail(script.pop(0))
        return line

    policy = {"check": "test ! -e bad", "rules": [{"cooldown": 0, **rule} for rule in rules]}
    server, provider, runs = serve(policy, reply, workspace=folder, **settings)
    session = Session(server)
    text = ""
    while not (runs and runs[0].done):
        text += session.step()
        for request in parse_message(session.messages[-2]).requests:
            subprocess.run(request.arguments["command"], shell=True, cwd=folder, check=True)
    return re.findall("guardrail: (.*)", text), text.splitlines()[-1]


@pytest.mark.parametrize(
    ("rule", "rest"),
    [
        ({"when": {"final": True}, "do": "nudge"}, ["Second.", REFUSAL]),
        ({"before": {"matches": ["forbidden"]}, "do": "deny"}, [bash("touch forbidden")] * 5),
    ],
    ids=["a refused nudge", "denied calls"],
)
def test_when_a_retry_cannot_go_on_the_better_attempts_files_come_with_its_answer(
    serve, tmp_path, rule, rest
):
    notices, answer = told(serve, tmp_path, [AGAIN, rule], GOOD_THEN_BAD + rest)
    assert notices[1] == "Went back to attempt 1, which was better. Files restored: bad, good."
    assert (answer, [path.name for path in tmp_path.iterdir()]) == ("First.", ["good"])


def test_a_refused_retry_and_the_choice_after_it_are_told_in_order_and_recorded_apart(
    serve, tmp_path_factory
):
    folder = tmp_path_factory.mktemp("work")
    journal = tmp_path_factory.mktemp("journal")
    rule = {"when": {"final": True}, "times": 2, "do": "retry"}
    notices, answer = told(serve, folder, [rule], [*GOOD_THEN_BAD, "Second.", REFUSAL], journal=journal)
    assert notices[2].startswith("Went back to attempt 2, since the provider refused the retry.")
    assert notices[3].startswith("Went back to attempt 1, which was better.")
    assert answer == "First."
    (recorded,) = read_runs([journal])
    assert [made.details["kept_attempt"] for made in recorded.guarded.interventions] == [1, 2]


def test_a_refused_retry_is_not_told_again_at_the_end(serve, tmp_path):
    rule = {"when": {"step": 3}, "do": "retry"}
    script = [*GOOD_THEN_BAD, REFUSAL, bash("rm bad"), "Second."]
    notices, answer = told(serve, tmp_path, [AGAIN, rule], script)
    assert (sum("Went back" in notice for notice in notices), answer) == (1, "Second.")


def test_a_branch_whose_first_request_is_refused_loses(serve, tmp_path):
    rule = {"when": {"step": 2}, "do": {"fork": {"branches": 2, "from": "start", "steps": "end"}}}
    _, answer = told(serve, tmp_path, [rule], [*GOOD_THEN_BAD, "Second.", REFUSAL])
    assert (answer, [path.name for path in tmp_path.iterdir()]) == ("First.", ["good"])


def test_work_that_ends_in_denied_calls_gets_a_verdict(serve, tmp_path):
    rules = [
        {"when": {"final": True, "check_passes": False}, "do": "nudge"},
        {"before": {"matches": ["forbidden"]}, "do": "deny"},
    ]
    notices, answer = told(serve, tmp_path, rules, [bash("touch bad"), *[bash("touch forbidden")] * 5])
    assert notices[0].startswith("Rejected.") and "was denied" in answer


def test_a_fork_says_that_it_took_back_a_commit(serve, tmp_path):
    commit = "git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m Work"
    subprocess.run(f"git init -qb main && {commit}", shell=True, cwd=tmp_path, check=True)
    rule = {"when": {"step": 2}, "do": {"fork": {"branches": 2, "from": "start", "steps": "end"}}}
    notices, _ = told(serve, tmp_path, [rule], [bash(commit), "First.", "Second.", "Third."])
    assert re.match("Began several attempts.* Git: .*main", notices[0])


def checked_by(command):
    return {"check": command, "rules": [{"when": {"final": True, "check_passes": False}, "do": "nudge"}]}


@pytest.mark.parametrize("api", PATHS)
def test_a_slow_check_shows_progress_and_then_its_verdict_and_the_model_sees_neither(
    serve, api, tmp_path, monkeypatch
):
    monkeypatch.setattr("guardrail.server.relay.PROGRESS_SECONDS", (0.1, 0.2))
    script = [bash("touch a"), "Done.", "Again."]
    server, provider, _ = serve(checked_by("sleep 0.5; test -e a"), script, workspace=tmp_path)
    session = Session(server, api)
    session.step()
    (tmp_path / "a").touch()
    *progress, verdict, answer = (line.strip() for line in session.step().split("\n\n"))
    assert progress and all(line.startswith("↩ guardrail: Checking the work") for line in progress)
    assert (verdict.startswith("↩ guardrail: Accepted. `sleep"), answer) == (True, "Done.")
    session.messages.append(user("More."))
    session.step()
    assert b"guardrail:" not in provider.requests[-1].body and not provider.refused


def test_any_client_is_told_in_the_answer_when_the_work_is_unchecked(serve, tmp_path):
    server, _, _ = serve(
        checked_by("sleep 9") | {"check_timeout": 0.2}, [bash("touch a"), "Done."], workspace=tmp_path
    )
    session = Session(server, "chat")
    reply = session.ask(session.messages, {})
    (tmp_path / "a").touch()
    results = tool_results("chat", {reply[0]["tool_calls"][0]["id"]: "ok"})
    text = session.ask([*session.messages, *reply, *results], {})[0]["content"]
    assert text.startswith("↩ guardrail: Unchecked.") and "check_timeout" in text and text.endswith("Done.")


def test_an_answer_that_waited_for_a_background_task_is_checked_when_the_server_stops(tmp_path):
    runs = []
    with Provider([bash("touch a"), "Done."]) as provider:
        guard = Guard(checked_by("test ! -e a"))
        with Server(
            ServerSettings(guard, None, provider.anthropic_url, tmp_path, on_run=runs.append)
        ) as server:
            session = Session(server)
            session.step()
            (tmp_path / "a").touch()
            session.messages[-1]["content"][0]["content"] = "Command running in background with ID: b1."
            assert "Not checked yet" in session.step() and not runs[0].done
    assert (runs[0].evidence.status, runs[0].outcome) == ("rejected", "finished")


def test_a_notice_waits_for_a_reply_that_arrives(serve):
    server, provider, _ = serve(ROLL_BACK, [bash("echo a"), bash("echo b"), "Done."])
    session = Session(server, stream=False)
    session.step(), session.step()
    provider.fail(529)
    with pytest.raises(urllib.error.HTTPError):
        session.step()
    assert session.step().startswith("↩ guardrail: Took back 2 steps")


def test_words_joined_to_a_step_that_was_taken_back_still_reach_the_model(serve):
    server, provider, runs = serve(ROLL_BACK, [bash("echo a"), bash("echo b"), bash("echo c"), "Done."])
    session = Session(server, stream=False)
    session.step(), session.step()
    provider.fail(529)
    with pytest.raises(urllib.error.HTTPError):
        session.step()
    session.messages[-1]["content"].append({"type": "text", "text": "Use tabs."})
    session.step(), session.step()
    assert not provider.refused
    assert [request.body.count(b"Use tabs.") for request in provider.requests[-2:]] == [1, 1]
    assert len(runs) == 1


@pytest.mark.parametrize(
    "headers", [{"x-claude-code-session-id": "two"}, CLAUDE | {"x-claude-code-agent-id": "a"}]
)
def test_a_forked_session_or_subagent_keeps_the_edits(serve, headers):
    thinks = Reply(calls=[bash("echo c")], thinking="Hm.")
    server, provider, runs = serve(ROLL_BACK, [bash("echo a"), bash("echo b"), thinks, "Done.", "Again."])
    session = Session(server)
    for _ in range(4):
        session.step()
    session.ask([*session.messages, user("Go on.")], headers)
    assert not provider.refused
    assert provider.requests[-1].json["messages"][:-2] == provider.requests[-2].json["messages"]
    assert len(runs) == 2


def test_a_program_that_the_agent_starts_is_not_guarded(serve):
    server, _, runs = serve("default", [bash("pytest"), "", "Done."], one_agent=True)
    session = Session(server, stream=False)
    session.step()
    session.ask([{"role": "user", "content": "Say nothing."}], {})
    assert session.step() == "Done."
    assert [run.steps for run in runs] == [2]


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("headers", "body", "is_side"),
    [
        (CLAUDE, {}, False),  # as with `--tools ""`
        (CLAUDE, {"max_tokens": 1}, True),
        (CLAUDE, {"system": "You are Claude Code.\nYou are naming a coding session so that..."}, True),
        (CLAUDE, {"tools": [{}], "messages": [user("[SUGGESTION MODE: What next?]")]}, True),
        (
            CLAUDE,
            {"tools": [{}], "messages": [user("CRITICAL: Respond with TEXT ONLY. Sum up.")]},
            "compaction",
        ),
        (CLAUDE | {"x-claude-code-request-class": "auxiliary"}, {"tools": [{}]}, True),
        (CLAUDE | {"x-claude-code-request-class": "main"}, {"max_tokens": 1}, False),
        (HEADERS["responses"], {}, False),
        (HEADERS["responses"] | {"x-openai-subagent": "collab_spawn"}, {}, False),
        (HEADERS["responses"] | {"x-openai-subagent": "guardian"}, {}, True),
        (HEADERS["chat"], {"messages": [user("You are a title generator, are you not?")]}, False),
    ],
)
def test_a_lack_of_tools_does_not_make_a_side_request(headers, body, is_side):
    assert recognised(headers, body, body.get("messages", [user("Hi.")])).side == (
        "other" if is_side is True else is_side or None
    )


def result(text):
    return tool_results("anthropic", {"call": text})[0]


STARTED = result("Command running in background with ID: b1. Output is being written to: x")
ENDED = "<task-notification>\n<task-id>b1</task-id>\n<status>completed</status>\n</task-notification>"
STOP = {"type": "tool_use", "id": "stop", "name": "TaskStop", "input": {"task_id": "b1"}}


@pytest.mark.parametrize(
    ("messages", "waits"),
    [
        ([STARTED], True),
        ([result("Async agent launched successfully. (Internal.)\nagentId: a1 (internal)")], True),
        (
            [
                result(
                    "Command did not complete within its 1s timeout and was moved to the background (ID: b2)."
                )
            ],
            True,
        ),
        ([STARTED, user(f"<system-reminder>{ENDED}</system-reminder>")], False),
        ([STARTED, {"role": "system", "content": ENDED}], False),
        ([STARTED, user(ENDED.replace("b1", "b2"))], True),
        ([STARTED, {"role": "assistant", "content": [STOP]}], False),
        ([STARTED, user("Leave that server running, and fix the bug.")], False),
    ],
)
def test_claude_code_waits_for_the_tasks_of_this_turn(messages, waits):
    assert recognised(CLAUDE, {}, [user("Go."), *messages]).awaits_tasks == waits
