"""What is particular to `guard.wrap(client)`."""

import asyncio
import gc
import json
import shelve
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import openai
import pydantic
import pytest
from host_rows import APIS, TASK, Job, bash, guard_with, last_seen, sdk_client, sdk_request, sdk_step

from guardrail import Guard, InputError, Stopped, WorkspaceError
from guardrail.integrations import run_of
from guardrail.sessions import table
from guardrail.testing import Provider, Reply, call
from guardrail.trajectory import wire

each_api = pytest.mark.parametrize("api", APIS)


class Chat:
    """One conversation, a step at a time."""

    def __init__(self, api, client, folder=None):
        self.api, self.client, self.messages = api, client, [{"role": "user", "content": TASK}]
        self.bash = Job(None, folder, None, {}).bash if folder else lambda command: f"ran {command}"

    def step(self, **extra):
        resource, arguments = sdk_request(self.api, self.client, self.messages)
        self.response = resource.create(**{**arguments, **extra})
        self.new, self.answer = sdk_step(self.api, self.response, self.bash)
        self.messages = self.messages + self.new
        return run_of(self.response)

    def say(self, text):
        self.messages.append({"role": "user", "content": text})


@each_api
def test_the_client_keeps_its_type_and_its_copies_stay_guarded(api):
    with Provider([bash("ls"), "Done.", "Plain."]) as provider:
        original = sdk_client(api, provider)
        client = guard_with({"nudge": "Mind."}).wrap(original)
        assert type(client) is type(original)
        chat = Chat(api, client)
        run = chat.step()
        chat.client = client.with_options(timeout=9)
        assert chat.step() is run and "Mind." in last_seen(provider)
        resource, arguments = sdk_request(api, original, chat.messages[:3] if api != "responses" else TASK)
        resource.create(**arguments)
        assert "Mind." not in last_seen(provider)
        with pytest.raises(Exception, match="no such path"):
            client.post("/other", body={}, cast_to=object)


@each_api
def test_conversations_that_open_with_the_same_words_are_told_apart(api):
    with Provider([bash("one"), bash("two"), bash("one"), "One done.", "Two done."]) as provider:
        client = guard_with({"nudge": "Mind {last_call}."}, {"step": 2, "final": False}).wrap(
            sdk_client(api, provider)
        )
        one, two = Chat(api, client), Chat(api, client)
        runs = [one.step(), two.step()]
        assert runs[0] is not runs[1] and one.step() is runs[0]
        one.step()
        assert "Mind" in last_seen(provider)
        assert two.step() is runs[1] and "Mind" not in last_seen(provider)


def test_twins_whose_server_gives_every_call_one_id_each_get_a_run(monkeypatch):
    with Provider(lambda messages: bash("ls") if len(messages) < 5 else "Done.") as provider:
        monkeypatch.setattr(provider.model, "_numbers", iter(lambda: 0, None))
        client = Guard("observe").wrap(sdk_client("chat", provider))
        twins = Chat("chat", client), Chat("chat", client)
        runs = {twin.step() for _ in range(3) for twin in twins}
    assert [(run.steps, run.outcome) for run in runs] == [(3, "finished")] * 2


def test_a_finished_conversation_is_forgotten_and_an_abandoned_one_is_closed_in_time(monkeypatch):
    monkeypatch.setattr(table, "MAX_SESSIONS", 2)
    with Provider(["Done.", *[bash("ls")] * 3]) as provider:
        client = Guard("observe").wrap(sdk_client("chat", provider))
        finished = weakref.ref(Chat("chat", client).step())
        gc.collect()
        assert finished() is None
        assert [run.done for run in [Chat("chat", client).step() for _ in range(3)]] == [True, False, False]


@each_api
def test_a_callers_own_retry_is_counted_once_and_gets_the_same_nudge(api):
    with Provider([bash("ls"), "Done."]) as provider:
        chat = Chat(api, guard_with({"nudge": "Mind."}).wrap(sdk_client(api, provider, max_retries=0)))
        for _ in range(2):
            provider.fail(500)
            with pytest.raises(Exception, match="scripted failure"):
                chat.step()
            run = chat.step()
    assert provider.requests[2].body == provider.requests[3].body
    assert (run.steps, len(run.interventions)) == (2, 1)


@each_api
@pytest.mark.parametrize("turns", ["one", "many"])
def test_the_next_turn_keeps_the_overlay_and_opens_a_run_unless_turns_are_many(api, turns):
    with Provider([bash("ls"), Reply("Done.", thinking="Enough."), "Again."]) as provider:
        guard = guard_with({"nudge": "Mind."}, {"step": 1, "final": False}, turns=turns)
        chat = Chat(api, guard.wrap(sdk_client(api, provider)))
        first, _ = chat.step(), chat.step()
        chat.say("Once more.")
        second = chat.step()
    assert last_seen(provider).count("Mind.") == 1
    assert (second is first, second.steps) == ((True, 3) if turns == "many" else (False, 1))


def test_thinking_stays_unbound_in_the_turns_after_an_edit():
    with Provider([bash("x" * 200), bash("ls"), "Done.", "Again."]) as provider:
        client = sdk_client("anthropic", provider, default_headers={"Anthropic-Beta": "mine"})
        chat = Chat("anthropic", guard_with({"edit_context": {"keep_last": 1}}, {"step": 2}).wrap(client))
        [chat.step() for _ in range(3)]
        chat.say("Once more.")
        chat.step()
    assert chat.answer == "Again." and "ran x" not in last_seen(provider)
    assert provider.requests[-1].headers["anthropic-beta"].startswith("mine,")


@pytest.mark.parametrize("summary", [[], [{"role": "user", "content": "So far: looked around."}]])
def test_a_rollback_holds_while_the_caller_trims_or_summarises(summary):
    with Provider([*map(bash, ("s1", "s2", "bad", "s4", "s5")), "Done."]) as provider:
        guard = guard_with({"rollback": {"to": 1, "text": "Not that."}}, {"step": 3}, files="none")
        chat = Chat("chat", guard.wrap(sdk_client("chat", provider)))
        runs = {chat.step() for _ in range(4)}
        chat.messages[1:3] = summary
        runs.add(chat.step())
        assert "ran s1" not in last_seen(provider) and "ran bad" not in last_seen(provider)
        assert "Not that." in last_seen(provider)
        chat.messages[1:-2] = summary
        runs.add(chat.step())
    assert [(run.steps, run.outcome) for run in runs] == [(6, "finished")]


def test_a_caller_who_samples_twice_and_keeps_the_first_reply_keeps_its_overlay():
    with Provider([bash("ls"), bash("first"), bash("second"), "Done."]) as provider:
        chat = Chat("anthropic", guard_with({"nudge": "Mind."}).wrap(sdk_client("anthropic", provider)))
        run, asked = chat.step(), chat.messages
        _, kept, chat.messages = chat.step(), chat.messages, asked
        _, chat.messages = chat.step(), kept
        assert chat.step() is run and "Mind." in last_seen(provider)


@pytest.mark.parametrize("options", [{}, {"thread": False}, {"stream": True}])
def test_anthropics_tool_runner_is_guarded(options):
    from anthropic import beta_tool

    @beta_tool
    def look() -> str:
        """Look around."""
        return "nothing"

    with Provider([call("look"), "Done."]) as provider:
        messages = guard_with({"nudge": "Mind."}).wrap(sdk_client("anthropic", provider)).beta.messages
        given = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": TASK}]}
        run = run_of(messages.tool_runner(**given, tools=[look], **options).until_done())
    assert (last_seen(provider).count("Mind."), run.steps, run.outcome) == (1, 2, "finished")


def test_a_cache_mark_that_the_caller_moves_is_not_left_behind():
    with Provider([*(bash(f"{n} " * 99) for n in range(8)), "Done."]) as provider:
        rule = {"when": {"step": {"above": 1}}, "cooldown": 0, "do": {"edit_context": {"keep_last": 0}}}
        chat = Chat("anthropic", Guard({"rules": [rule]}).wrap(sdk_client("anthropic", provider)))
        for _ in range(8):
            run = chat.step()
            for message in chat.messages[2::2]:
                message["content"][0].pop("cache_control", None)
            chat.messages[-1]["content"][0]["cache_control"] = {"type": "ephemeral"}
        chat.step()
    assert (len(run.interventions), last_seen(provider).count("cache_control")) == (6, 1)


@pytest.mark.parametrize("way", ["previous_response_id", "conversation", "thread"])
def test_with_history_on_the_server_it_watches_nudges_sends_back_and_stops(way):
    rules = [
        {"when": {"step": 1, "final": False}, "do": {"nudge": "Mind."}},
        {"when": {"step": 3}, "do": {"nudge": "Go on."}},
        {"when": {"step": 4}, "do": {"stop": {"reply": "Enough."}}},
    ]
    api = "anthropic" if way == "thread" else "responses"
    with Provider([bash("a"), bash("b"), "Early.", bash("c"), "Again."]) as provider:
        client = Guard({"rules": rules, "on_error": "raise"}).wrap(sdk_client(api, provider, max_retries=0))
        chat, runs = Chat(api, client.beta if way == "thread" else client), []
        extra = {"conversation": {"conversation": "c1"}, "thread": {"thread": {"type": "create"}}}.get(
            way, {}
        )
        for turn in range(5):
            if turn == 1:
                provider.fail(500)
                with pytest.raises(Exception, match="scripted failure"):
                    chat.step(**extra)
            runs.append(chat.step(**extra))
            chat.messages = chat.new[-1:] if chat.answer is None else [{"role": "user", "content": "More."}]
            if way != "conversation":
                thread = {"type": "continue", "previous_message_id": chat.response.id}
                extra = {way: thread if way == "thread" else chat.response.id}
    assert provider.refused == [] and chat.answer == "Again."
    order = ["ran a", "Mind.", "ran b", "Early.", "Go on.", "ran c", "Enough.", "More."]
    assert [last_seen(provider).count(text) for text in order] == [1] * 8
    assert sorted(order, key=last_seen(provider).index) == order
    assert (len(set(runs[:4])), runs[0].steps, runs[4].steps) == (1, 4, 1)


def test_what_history_on_the_server_rules_out_is_named_and_held():
    with Provider(["Done."]) as provider:
        policy = {"files": "none", "rules": [{"name": "mine", "when": {"step": 1}, "do": "fork"}]}
        responses = Guard(policy).wrap(sdk_client("responses", provider)).responses
        with pytest.warns(UserWarning, match="'mine' asks for fork, which history kept on the server cannot"):
            list(stream := responses.create(model="m", input="Go.", conversation="c1", stream=True))
    assert ([made.action for made in run_of(stream).held], run_of(stream).outcome) == (["fork"], "finished")


@each_api
def test_a_stream_is_not_held_back(api, monkeypatch):
    first_read, sent_event, count = threading.Event(), wire.sent_event, iter(range(99))
    waited = []

    def slowly(event):
        if next(count) == 1:
            waited.append(first_read.wait(10))
        return sent_event(event)

    monkeypatch.setattr(wire, "sent_event", slowly)
    with Provider(["Done."]) as provider:
        client = Guard("observe").wrap(sdk_client(api, provider))
        resource, arguments = sdk_request(api, client, [{"role": "user", "content": TASK}])
        stream = resource.create(**arguments, stream=True)
        for _ in stream:
            first_read.set()
    assert (waited, type(stream).__name__, run_of(stream).outcome) == ([True], "Stream", "finished")


def test_parse_and_raw_responses_are_guarded_too():
    class Count(pydantic.BaseModel):
        n: int

    with Provider(['{"n": 1}', '{"n": 2}', "One.", "Two."]) as provider:
        completions = guard_with("nudge", {"final": True}).wrap(sdk_client("chat", provider)).chat.completions
        given = {"model": "m", "messages": [{"role": "user", "content": TASK}]}
        assert completions.parse(**given, response_format=Count).choices[0].message.parsed.n == 2
        assert "parsed" not in last_seen(provider)
        assert completions.with_raw_response.create(**given).parse().choices[0].message.content == "Two."


@each_api
def test_an_agent_that_finishes_by_a_tool_is_sent_back_and_then_done(api):
    with Provider([call("submit", command="early"), call("submit", command="late")]) as provider:
        chat = Chat(api, guard_with({"nudge": "Not yet."}, {"final": True}).wrap(sdk_client(api, provider)))
        run = chat.step()
    assert (
        "ran late" in str(chat.messages) and "Not yet." in last_seen(provider) and run.outcome == "finished"
    )


def test_a_fenced_command_is_no_final_answer_and_a_prefill_is_no_step():
    with Provider(["```bash\nls\n```", "Done."]) as provider:
        create = guard_with({"nudge": "Mind."}).wrap(sdk_client("anthropic", provider)).messages.create
        messages = [{"role": "user", "content": TASK}]
        first = create(model="m", max_tokens=9, messages=messages)
        messages += [{"role": "assistant", "content": first.content}, {"role": "user", "content": "a.txt"}]
        create(model="m", max_tokens=9, messages=[*messages, {"role": "assistant", "content": "Well,"}])
    assert [m["content"] for m in provider.model.seen[1][-2:]] == ["[guardrail] Mind.", "Well,"]
    assert (run_of(first).steps, run_of(first).outcome) == (2, "finished")


def test_a_stopped_run_stays_stopped_until_a_person_speaks():
    with Provider([bash("ls"), bash("pwd")]) as provider:
        chat = Chat("chat", guard_with("stop").wrap(sdk_client("chat", provider)))
        run = chat.step()
        for _ in range(2):
            with pytest.raises(Stopped) as stop:
                chat.step()
            assert stop.value.run is run
        chat.say("Carry on.")
        assert chat.step() is not run


def test_options_may_be_functions_of_the_request(tmp_path):
    with Provider([bash("ls")] * 2) as provider:
        options = {"workspace": lambda body: tmp_path / body["user"], "task_id": lambda body: body["user"]}
        client = guard_with("rollback").wrap(sdk_client("chat", provider), **options)
        for name in "ab":
            (tmp_path / name).mkdir()
            run = Chat("chat", client).step(user=name)
            assert (run.workspace, run.task_id) == (tmp_path / name, name)


def test_an_idle_run_makes_way_in_a_workspace_but_two_at_work_are_refused(tmp_path):
    with Provider([bash("echo 1 > a"), "A side answer.", *[bash("ls")] * 3]) as provider:
        client = guard_with("rollback", {"step": 9}).wrap(sdk_client("chat", provider), workspace=tmp_path)
        main, rival = Chat("chat", client, tmp_path), Chat("chat", client, tmp_path)
        run = main.step()
        assert Chat("chat", client).step().done
        assert main.step() is run
        rival.step(), rival.step()
        with pytest.raises(WorkspaceError, match="two runs at once"):
            main.step()


def test_closing_the_client_ends_its_runs():
    async def use(provider):
        async with Guard("observe").wrap(openai.AsyncOpenAI(base_url=provider.openai_url)) as client:
            return run_of(await client.responses.create(model="m", input=TASK))

    with Provider([bash("ls")]) as provider:
        assert asyncio.run(use(provider)).outcome == "closed"


WORKER = """
import json, shelve, sys, openai, guardrail
policy, messages = json.load(sys.stdin)
with shelve.open("../store") as store:
    client = openai.OpenAI(base_url=sys.argv[1])
    client = guardrail.Guard(policy).wrap(client, workspace=".", conversation="c1", store=store)
    print(client.chat.completions.create(model="m", messages=messages).to_json())
"""


def test_a_store_carries_a_fork_into_another_process_and_back(tmp_path):
    (work := tmp_path / "work").mkdir()
    fork = {"fork": {"branches": 2, "from": "here", "steps": 1, "end_early": False}}
    policy = {"rules": [{"when": {"step": 1}, "do": fork}], "check": "grep right a", "on_error": "raise"}
    with Provider([bash("ls"), bash("echo right > a"), bash("echo wrong > a"), "Done."]) as provider:

        def here():
            with shelve.open(tmp_path / "store") as store:
                chat.client = Guard(policy).wrap(
                    sdk_client("chat", provider), workspace=work, conversation="c1", store=store
                )
                return chat.step()

        chat = Chat("chat", None, work)
        assert (here().forking, here().forking) == (False, True)
        given = json.dumps([policy, chat.messages], default=lambda message: message.to_dict())
        done = subprocess.run(
            [sys.executable, "-c", WORKER, provider.openai_url],
            input=given,
            cwd=work,
            capture_output=True,
            text=True,
            check=True,
        )
        reply = openai.types.chat.ChatCompletion.model_validate_json(done.stdout[done.stdout.index("{") :])
        chat.messages += sdk_step("chat", reply, chat.bash)[0]
        run = here()
    assert ((work / "a").read_text(), run.steps, len(run.interventions)) == ("right\n", 4, 1)
    assert "wrong" not in last_seen(provider)


def test_a_stored_conversation_of_format_1_opens_and_a_newer_one_is_refused():
    saved = json.loads((Path(__file__).parents[1] / "formats/1/conversation.json").read_text())
    with Provider(["Done."]) as provider:
        store = {"c1": json.dumps(saved["stored"])}
        chat = Chat(
            "chat", guard_with("nudge").wrap(sdk_client("chat", provider), conversation="c1", store=store)
        )
        chat.messages = saved["messages"]
        assert chat.step().steps == 3 and "Mind." in last_seen(provider)
        store["c1"] = json.dumps({"format": 3})
        with pytest.raises(InputError, match="format 3 needs a newer guardrail"):
            chat.step()


def test_a_request_that_the_guard_cannot_read_goes_out_as_it_is():
    with Provider(["Done."]) as provider:
        responses = Guard("default").wrap(sdk_client("responses", provider)).responses
        with pytest.raises(openai.BadRequestError):
            responses.create(model="m", input=[{"id": "an item by reference"}])
    assert provider.requests[0].json["input"] == [{"id": "an item by reference"}]


@pytest.mark.parametrize(
    ("client", "options", "cause"),
    [
        ("a key", {}, "takes an OpenAI or Anthropic client"),
        (None, {"work_space": "."}, "did you mean 'workspace'"),
        (None, {"store": {}}, "needs `conversation`"),
        (None, {}, "rollback in rule 'mine' needs a workspace"),
    ],
)
def test_a_wrong_set_up_is_refused_by_name(client, options, cause):
    with Provider([]) as provider, pytest.raises(InputError, match=cause):
        guard_with("rollback").wrap(client or sdk_client("chat", provider), **options)


def test_before_rules_refuse_a_request_for_several_choices():
    guard = Guard({"rules": [{"before": {"tool": "refund"}, "do": "deny"}]})
    with Provider(["Done."]) as provider, pytest.raises(InputError, match="every choice"):
        client = guard.wrap(openai.OpenAI(base_url=provider.openai_url, api_key="x"))
        client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi."}], n=2)
