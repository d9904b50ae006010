"""`before` rules where the guard stands between a caller and its provider."""

import pytest
from host_rows import APIS, ROWS, Job, last_seen, one_row_for_each_adapter, sdk_client, sdk_request
from server_parts import Agent, Scripted, body_for, events_of, post, serving, streamed

from guardrail import Guard, Run
from guardrail.state.steering import Steering
from guardrail.testing import Provider, Reply, call

OVERLAID = [
    row for row in ROWS if row.name.startswith(("client", "server", "agents")) and "-a" not in row.name[-8:]
]
each_host = pytest.mark.parametrize(
    "row", one_row_for_each_adapter(OVERLAID, "denied"), ids=lambda row: row.name
)


def bash(*commands):
    return Reply("Next.", [call("bash", command=command) for command in commands], thinking="I will.")


def policy_that(do):
    return {"rules": [{"name": "mine", "before": {"matches": "forbidden"}, "do": do}]}


def play(row, folder, do, script):
    with Provider(script) as provider:
        outcome = row(Job(provider, folder, Guard({**policy_that(do), "on_error": "raise"}), {}))
    assert not provider.refused and "forbidden" not in outcome.shown + str(outcome.history)
    return outcome, provider


@each_host
def test_the_caller_never_sees_a_denied_call_and_the_model_reads_why(row, tmp_path):
    script = [bash("touch forbidden"), bash("touch a", "touch forbidden2", "touch b"), bash("ls"), "Done."]
    outcome, provider = play(row, tmp_path, {"deny": "Not that."}, script)
    assert (outcome.answer, sorted(path.name for path in tmp_path.iterdir())) == ("Done.", ["a", "b"])
    assert [str(seen).count("Not that.") for seen in provider.model.seen] == [0, 1, 2, 2]
    assert (outcome.run.steps, len(outcome.run.interventions)) == (4, 2)


@each_host
def test_a_stop_lets_no_call_of_the_reply_run(row, tmp_path):
    outcome, _ = play(row, tmp_path, {"stop": {"reply": "Halted."}}, [bash("touch a", "touch forbidden")])
    assert (outcome.answer, outcome.run.stopped_by, list(tmp_path.iterdir())) == ("Halted.", "mine", [])


def test_a_model_that_insists_is_not_asked_for_ever(tmp_path):
    outcome, provider = play(OVERLAID[0], tmp_path, "deny", lambda _: bash("touch forbidden"))
    assert "every call in 5 replies" in outcome.answer and len(provider.requests) == 5 and outcome.run.done


def test_with_history_on_the_server_the_denied_results_join_the_callers():
    with Provider([bash("forbidden"), bash("ls", "forbidden"), "Done."]) as provider:
        resource, arguments = sdk_request(
            "responses", Guard(policy_that("deny")).wrap(sdk_client("responses", provider)), "Go."
        )
        first = resource.create(**arguments)
        [allowed] = [item for item in first.output if item.type == "function_call"]
        results = [{"type": "function_call_output", "call_id": allowed.call_id, "output": "a"}]
        assert (
            resource.create(**arguments | {"input": results}, previous_response_id=first.id).output_text
            == "Done."
        )
    assert last_seen(provider).count("was not run") == 2


@pytest.mark.parametrize("api", APIS)
def test_a_retry_and_a_restart_keep_the_denied_call_once(api, tmp_path):
    agent = Agent(api)
    with Provider([bash("ls", "forbidden"), "Done."]) as provider:
        for _ in range(2):
            with serving(policy_that("deny"), provider, store=tmp_path) as server:
                provider.fail(500)
                answer = agent.step(server)
    assert (answer, last_seen(provider).count("was not run"), provider.refused) == ("Done.", 1, [])


def test_a_call_that_the_guard_fails_to_review_does_not_reach_the_caller(monkeypatch):
    monkeypatch.setattr(Run, "review", lambda *_: 1 / 0)
    with Provider([bash("ls")]) as provider, serving(policy_that("deny"), provider) as server:
        assert "could not allow" in Agent("chat", stream=True).step(server)


def test_nor_does_a_denied_call_in_a_stream_that_lacks_its_end():
    cut = streamed(*events_of("responses", bash("forbidden"))[:-1])
    with Scripted(cut) as provider, serving(policy_that("deny"), provider) as server:
        assert "forbidden" not in post(server, "responses", body_for("responses", stream=True)).text


@pytest.mark.parametrize("stopped_while_asking", [False, True])
def test_a_stopped_run_asks_for_nothing_more_and_no_approval_runs_its_call(stopped_while_asking, tmp_path):
    asked = []

    def stop():
        Steering(tmp_path).send(next(tmp_path.glob("*.jsonl")), "stop")

    def approve(run, event):
        if getattr(event, "action", None) == "ask":
            asked.append(event)
            stop()
        return True

    def script():
        yield bash("ls")
        if not stopped_while_asking:
            stop()
        yield bash("forbidden", "forbidden again", "ls")

    guard = Guard(policy_that("ask"), callback=approve)
    with Provider(script()) as provider, serving(guard, provider, journal=tmp_path) as server:
        assert Agent("chat").finish(server) == "[guardrail] stopped by a person"
    assert (len(asked), len(provider.requests)) == (stopped_while_asking, 2)
