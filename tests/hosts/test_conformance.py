"""The same scenarios through every host: real frameworks and SDKs, HTTP, real files, a scripted model.

Each behaviour runs on one row for each adapter, and a few on every row. EVERY_CASE=1 runs all on every row.
"""

import json
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
from host_rows import ROWS, Job, bash, one_row_for_each_adapter

from guardrail import Guard, InputError, Intervention, Reading, register
from guardrail.testing import Provider
from guardrail.trajectory import wire
from guardrail.trajectory.messages import parse_message
from guardrail.trajectory.readers import read_runs


def at(step, action, **policy):
    return {"rules": [{"name": "rule", "when": {"step": step}, "do": action}], **policy}


class Play:
    def __init__(self, row, folder):
        self.row, self.folder, self.events = row, folder, []
        folder.mkdir()

    def __call__(self, policy, *script, fail=(), veto=False, limit=40, lines=None, **options):
        def callback(run, event):
            self.run = run
            self.events.append(event)
            return not veto

        lines = lines or [self.row.answer(line) if isinstance(line, str) else line for line in script]
        guard = policy and Guard(
            {"on_error": "raise", **policy} if isinstance(policy, dict) else policy, callback=callback
        )
        with Provider(lines) as provider:
            provider.fail(*fail)
            self.provider = provider
            self.requests = provider.requests
            outcome = self.row(
                Job(provider, self.folder, guard, {"workspace": self.folder, **options}, limit)
            )
        assert provider.refused == []
        self.seen = [json.dumps(messages) for messages in provider.model.seen]
        self.sent = provider.model.seen
        return replace(outcome, run=outcome.run or (guard and self.run))

    def text(self, name="a.txt"):
        return (self.folder / name).read_text().strip()


@pytest.fixture
def play(request, tmp_path):
    return Play(request.param, tmp_path / "work")


def on_rows(rows):
    return pytest.mark.parametrize("play", rows, ids=lambda row: row.name, indirect=True)


def each_adapter(*actions, but=()):
    """Run a test on one row for each adapter that can do `actions`, and not on rows that begin as `but`."""
    rows = [row for row in ROWS if not set(actions) & set(row.cannot) and not row.name.startswith(but)]
    return lambda test: on_rows(one_row_for_each_adapter(rows, test.__name__))(test)


def every_row(*actions):
    return on_rows([row for row in ROWS if not set(actions) & set(row.cannot)])


@every_row()
def test_under_observe_the_provider_gets_the_same_bytes_and_a_retry_counts_once(play, tmp_path):
    script = bash("echo one", "echo two", "echo three"), bash("echo 4 > a.txt"), "Done."
    play(None, *script, fail=(429, 500))
    unguarded = [request.body for request in play.requests]
    outcome = play("observe", *script, fail=(429, 500), journal=tmp_path / "journals", task_id="task")
    assert [request.body for request in play.requests] == unguarded
    assert len(unguarded) == 5
    assert (outcome.answer, outcome.run.outcome, outcome.run.steps) == ("Done.", "finished", 3)
    assert [type(event) for event in play.events] == [Reading] * 3
    outcome.run.label(success=True)
    (recorded,) = read_runs([tmp_path / "journals"])
    assert (recorded.task_id, recorded.success) == ("task", True)
    assert [len(step.calls) for step in recorded.steps()][:2] == [3, 1]


@each_adapter()
def test_a_nudge_follows_the_last_parallel_result_and_keeps_its_place(play):
    script = bash("echo A$((1))", "echo B$((2))", "echo C$((3))"), bash("ls"), bash("pwd"), "Done."
    outcome = play(at(1, {"nudge": "Look again."}), *script)
    assert [seen.count("Look again.") for seen in play.seen] == [0, 1, 1, 1]
    assert play.seen[1].index("C3") < play.seen[1].index("Look again.")
    before = [[parse_message(message) for message in sent[: len(play.sent[1])]] for sent in play.sent[1:]]
    assert before[0] == before[1] == before[2]
    assert [(made.step, made.action) for made in outcome.run.interventions] == [(1, "nudge")]


@each_adapter("rollback")
def test_a_rollback_takes_back_messages_and_files(play):
    script = bash("echo good > a.txt"), bash("echo bad > a.txt; touch junk"), bash("cat a.txt"), "Done."
    outcome = play(at(2, {"rollback": {"to": 1, "note": False}}), *script)
    assert play.seen[2] == play.seen[1]
    assert "junk" not in play.seen[3]
    assert (play.text(), (play.folder / "junk").exists(), outcome.answer) == ("good", False, "Done.")


@each_adapter("edit_context")
def test_masked_outputs_stay_masked_and_the_rule_does_not_fire_on_the_unmasked_size(play):
    rule = {
        "when": {"context_tokens": {"above": 2800}},
        "cooldown": 0,
        "do": {"edit_context": {"keep_last": 1}},
    }
    script = bash("seq 10000 11000"), bash("seq 20000 21000"), bash("ls"), bash("pwd"), bash("id"), "Done."
    outcome = play({"rules": [rule]}, *script)
    if play.row.name == "langgraph-anthropic-stream":  # its node cannot tell Anthropic to drop thinking
        assert (outcome.run.held[-1].action, outcome.run.interventions) == ("edit_context", [])
        return
    assert [made.step for made in outcome.run.interventions] == [2]
    assert ["10500" in seen for seen in play.seen] == [False, True, False, False, False, False]
    assert "20500" in play.seen[-1]
    if play.row.name.startswith("mini"):
        assert "10500" not in json.dumps(outcome.history, default=str)


@each_adapter("fork")
def test_a_fork_keeps_the_branch_that_passes_the_check(play):
    fork = {"fork": {"branches": 3, "from": "here", "steps": 1, "end_early": False, "note": False}}
    tries = [bash(f"echo {word} > a.txt") for word in ("wrong", "right", "worse")]
    outcome = play(at(1, fork, check="grep right a.txt"), bash("ls"), *tries, "Done.")
    assert play.seen[1] == play.seen[2] == play.seen[3]
    assert ["wrong" in play.seen[4], "right" in play.seen[4], "worse" in play.seen[4]] == [False, True, False]
    assert (play.text(), outcome.answer, outcome.run.steps) == ("right", "Done.", 5)


@each_adapter("fork")
def test_the_answer_of_an_earlier_branch_is_the_one_that_the_user_gets(play):
    fork = {"fork": {"branches": 2, "from": "here", "steps": "end", "end_early": False}}
    script = bash("ls"), bash("echo right > a.txt"), "First.", bash("echo wrong > a.txt"), "Second."
    outcome = play(at(1, fork, check="grep right a.txt"), *script)
    assert (play.text(), outcome.answer, outcome.run.outcome) == ("right", "First.", "finished")


@each_adapter("fork")
def test_when_the_hosts_own_limit_ends_a_fork_the_best_branch_remains(play):
    fork = {"fork": {"branches": 5, "from": "here", "steps": 2, "end_early": False}}
    tries = [bash(f"echo {word} > a.txt") for word in ("almost", "right", *["wrong"] * 8)]
    outcome = play(at(1, fork, check="grep right a.txt"), bash("ls"), *tries, limit=4)
    assert (len(play.seen), play.text(), outcome.answer, outcome.run.done) == (4, "right", None, True)
    assert "wrong" not in str(outcome.run.messages)
    if play.row.name.startswith(("lang", "mini")):  # hosts whose own history the guard rewrites
        assert "right" in str(outcome.history) and "wrong" not in str(outcome.history)


@each_adapter()
def test_a_stop_ends_the_run(play):
    outcome = play(at(2, "stop"), bash("ls"), bash("pwd"), bash("touch a.txt"), "Done.")
    assert (outcome.answer, outcome.run.stopped_by, len(play.seen)) == (None, "rule", 2)


@each_adapter()
def test_a_stop_with_a_reply_ends_like_any_answer(play):
    outcome = play(at(1, {"stop": {"reply": "I give up."}}), bash("ls"), bash("pwd"))
    assert (outcome.answer, outcome.run.stopped_by, len(play.seen)) == ("I give up.", "rule", 1)


@every_row()
def test_a_final_answer_is_sent_back(play):
    rule = {"when": {"final": True, "untested_edits": True}, "times": 1, "do": {"nudge": "Test it first."}}
    outcome = play({"rules": [rule]}, bash("echo x > a.py"), "Untested.", bash("cat a.py"), "Tested.")
    assert outcome.answer == "Tested."
    assert all(seen.index("Untested.") < seen.index("Test it first.") for seen in play.seen[2:])
    assert (len(play.seen), outcome.run.steps) == (4, 4)


@each_adapter()
def test_a_callback_vetoes(play):
    outcome = play(at(1, "stop"), bash("ls"), "Done.", veto=True)
    assert outcome.answer == "Done."
    assert [event.action for event in play.events if isinstance(event, Intervention) and event.held] == [
        "stop"
    ]


@each_adapter()
def test_the_guards_own_model_stays_out_of_the_stream_and_its_decision_joins_the_span(play):
    from host_rows import chat_model
    from opentelemetry.sdk.trace import TracerProvider

    with (
        Provider(["PRIVATE thoughts"]) as own,
        TracerProvider().get_tracer("t").start_as_current_span("s") as span,
    ):
        register.model("advisor")(lambda prompt: chat_model("chat", own).invoke(prompt).text and "Slow down.")
        outcome = play(at(1, {"nudge": {"advisor": "advisor"}}), bash("ls"), "Done.")
    assert "Slow down." in play.seen[1]
    assert "PRIV" not in outcome.shown and ("Done." in outcome.shown) == ("stream" in play.row.name)
    if not play.row.name.startswith("server"):  # which is not within the caller's span
        assert [event.attributes["action"] for event in span.events] == ["nudge"]


@pytest.mark.parametrize(
    ("play", "action"),
    [pytest.param(row, action, id=f"{row.name}-{action}") for row in ROWS for action in row.cannot],
    indirect=["play"],
)
def test_what_a_host_cannot_do_is_named_before_the_first_request(play, action):
    when, do, named = (
        ({"final": True}, "nudge", "answer back") if action == "send_back" else ({"step": 1}, action, action)
    )
    do = {do: "other"} if do == "switch_model" else do
    policy = {"rules": [{"name": "mine", "when": when, "do": do}], "on_error": "raise"}
    with pytest.raises(InputError, match=f"'mine' .*{named}, which .* cannot do"):
        play(policy, "Done.")
    assert play.requests == []


TESTS = """\
import unittest
from pathlib import Path

class Files(unittest.TestCase):
    def test_a(self): self.assertIn("right", Path("a.txt").read_text())
    def test_b(self): self.assertIn("right", Path("b.txt").read_text())
"""
LADDER = f"""\
check: {sys.executable} -SB -m unittest -v test_files
on_error: raise
rules:
  - name: not-done
    when: {{final: true, check_passes: false}}
    cooldown: 0
    do: [nudge, {{retry: {{model: strong}}}}]
"""


def red_repository(play, tmp_path, policy=LADDER):
    for name, text in {"test_files.py": TESTS, "a.txt": "wrong", "b.txt": "right"}.items():
        (play.folder / name).write_text(text)
    commit = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm start"
    subprocess.run(commit, shell=True, cwd=play.folder, check=True)
    (tmp_path / "policy.yaml").write_text(policy)
    return tmp_path / "policy.yaml"


def models(play):
    """Whether each request went to the host's own model, or else to which."""
    names = [request.json["model"] for request in play.requests]
    return [name if name in ("strong", "other") else "own" for name in names]


@each_adapter("retry")
def test_a_false_done_is_sent_back_then_retried_on_another_model_and_ends_with_the_right_files(
    play, tmp_path
):
    first = bash("echo right > a.txt; echo wrong > b.txt; touch junk"), "Done.", "Really."
    outcome = play(red_repository(play, tmp_path), *first, bash("echo right > a.txt"), "Fixed.")
    assert models(play) == ["own", "own", "own", "strong", "strong"]
    assert "test_b" in play.seen[2] and play.seen[3] == play.seen[0]
    assert (play.text(), play.text("b.txt"), (play.folder / "junk").exists()) == ("right", "right", False)
    assert (outcome.answer, outcome.run.outcome, outcome.run.verdict.accepted) == ("Fixed.", "finished", True)


@each_adapter("retry")
@pytest.mark.parametrize("ending", ["answer", "limit", "host's limit"])
def test_when_the_retry_is_worse_the_first_attempts_files_and_answer_stay(play, tmp_path, ending):
    policy = LADDER.replace("nudge, ", "").replace("cooldown: 0", "times: 1")
    policy = red_repository(play, tmp_path, policy + ("limits: {steps: 4}" if ending == "limit" else ""))
    second = bash("echo wrong > b.txt"), "Second." if ending == "answer" else bash("ls")
    outcome = play(
        policy, bash("touch first"), "First.", *second, bash("ls"), limit=4 if ending == "host's limit" else 9
    )
    assert ((play.folder / "first").exists(), play.text("b.txt")) == (True, "right")
    assert outcome.run.done and not outcome.run.verdict.accepted
    if ending != "host's limit":
        assert outcome.answer == "First."


@pytest.mark.parametrize("status", [401, 404])
@each_adapter("retry")
def test_when_the_provider_refuses_the_retrys_model_the_first_attempts_files_and_answer_stay(play, status):
    def script():
        yield bash("echo work > a.txt")
        play.provider.fail(*[status] * 10)
        yield play.row.answer("First.")

    policy = {"rules": [{"when": {"final": True}, "do": {"retry": {"model": "strong"}}}]}
    outcome = play(policy, lines=script())
    assert (play.text(), outcome.answer, outcome.run.outcome) == ("work", "First.", "finished")
    assert models(play)[:3] == ["own", "own", "strong"]


@each_adapter("retry", but="langgraph")  # there, your own node calls the model
def test_when_the_provider_refuses_a_retry_on_the_same_model_the_first_attempt_stays(play):
    def script():
        yield bash("echo work > a.txt")
        play.provider.fail(*[400] * 10)
        yield play.row.answer("First.")

    outcome = play({"rules": [{"when": {"final": True}, "do": "retry"}]}, lines=script())
    assert (play.text(), outcome.answer, outcome.run.outcome) == ("work", "First.", "finished")


@each_adapter("rollback")
def test_what_a_person_writes_while_the_model_thinks_survives_a_rollback(play):
    def script():
        yield bash("ls")
        (play.folder / "theirs").write_text("mine")
        yield from (bash("touch junk"), play.row.answer("Done."))

    play(at(2, {"rollback": {"to": 1}}), lines=script())
    assert [path.name for path in play.folder.iterdir()] == ["theirs"]


@each_adapter("switch_model")
def test_after_a_switch_the_new_model_is_sent_only_its_own_reasoning(play):
    outcome = play(at(1, {"switch_model": "other"}), bash("echo one"), bash("echo two"), "Done.")
    assert (models(play), outcome.answer) == (["own", "other", "other"], "Done.")
    assert "echo one" in play.seen[2]
    if "anthropic" in play.row.name or "responses" in play.row.name:
        assert ("I will ('echo one'" in play.seen[2], "I will ('echo two'" in play.seen[2]) == (False, True)


@each_adapter("fork", "switch_model")
def test_a_fork_gives_each_branch_its_model_and_goes_on_with_the_winners(play):
    fork = {
        "fork": {"models": ["strong", "other"], "branches": 2, "from": "here", "steps": 1, "end_early": False}
    }
    script = bash("ls"), bash("echo right > a.txt"), bash("echo wrong > a.txt"), "Done."
    play(at(1, fork, check="grep right a.txt"), *script)
    assert models(play) == ["own", "strong", "other", "strong"]
    assert "I will ('echo right" in play.seen[3] or "chat" in play.row.name


@each_adapter("switch_model")
def test_the_policys_model_takes_the_hosts_place_and_each_model_is_charged_its_own_price(play):
    prices = {"strong": {"input": 0, "output": 1e6}, "other": {"input": 0, "output": 0}}
    run = play(at(1, {"switch_model": "other"}, model="strong", prices=prices), bash("ls"), "Done.").run
    assert models(play) == ["strong", "other"]
    assert run.cost > 0 and run.cost == int(run.cost) < run.tokens


CHAT_STREAMS = tuple(row.name for row in ROWS if re.search("chat-a?stream", row.name))  # they report no usage


@each_adapter(but=("claude", *CHAT_STREAMS))
def test_the_hosts_own_model_and_its_usage_give_the_cost(play):
    prices = {name: {"input": 1e6, "output": 1e6} for name in ("m", "gpt-5", "claude-opus-4-8")}
    run = play({"prices": prices}, bash("ls"), "Done.").run
    assert run.cost == run.tokens > 0 and not run.estimated


# LangChain drops the cost from a stream and from a Responses reply, and pydantic-ai reads only OpenRouter's.
@on_rows([row for row in ROWS if re.match(r"(?!pydantic).*chat-(a?sync|remote)|agents-resp", row.name)])
def test_a_gateways_own_cost_is_the_runs_cost(play, monkeypatch):
    def billed(usual, *arguments):
        body = usual(*arguments)
        body["usage"] |= {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}
        return body

    for api, usual in wire.BODIES.items():
        monkeypatch.setitem(wire.BODIES, api, partial(billed, usual))
    assert play("observe", bash("ls"), "Done.").run.cost == 10.5


@each_adapter()
def test_a_limit_ends_the_run_as_a_stop_does(play):
    outcome = play({"limits": {"steps": 2}}, bash("ls"), bash("pwd"), bash("touch a.txt"), "Done.")
    assert (outcome.answer, outcome.run.outcome, len(play.seen)) == (None, "step limit", 2)


def before(action, **tests):
    return {"rules": [{"name": "rule", "before": tests or {"matches": "denied"}, "do": action}]}


@every_row()
def test_a_denied_call_does_not_run_while_its_neighbours_do_and_the_model_reads_why(play):
    script = bash("touch one", "touch denied", "touch two"), bash("touch denied2"), "Done."
    outcome = play(before({"deny": {"text": "Not that one."}}), *script)
    assert sorted(path.name for path in play.folder.iterdir()) == ["one", "two"]
    assert [seen.count("Not that one.") for seen in play.seen] == [0, 1, 2]
    assert "touch denied" in play.seen[1]
    assert (outcome.answer, [made.action for made in outcome.run.interventions]) == ("Done.", ["deny"] * 2)


@each_adapter()
def test_a_repeated_call_stops_the_run_before_it_runs(play):
    outcome = play(before("stop", repeated=True), *[bash("echo x >> a.txt")] * 2, "Done.")
    assert (play.text(), outcome.answer, outcome.run.stopped_by, len(play.seen)) == ("x", None, "rule", 2)


@each_adapter(but="claude")  # which asks the person itself
@pytest.mark.parametrize("veto", [False, True])
def test_ask_goes_to_the_callback(play, veto):
    play(before("ask"), bash("touch denied"), "Done.", veto=veto)
    assert (play.folder / "denied").exists() != veto


@pytest.mark.parametrize(
    "row",
    one_row_for_each_adapter(
        [row for row in ROWS if re.match("(client|agents|server)-chat", row.name)], "roles"
    ),
    ids=lambda row: row.name,
)
def test_a_server_that_wants_roles_to_alternate_refuses_one_note_and_then_gets_fillers(row, tmp_path):
    rules = [{"when": {"step": step}, "do": {"nudge": f"Note {step}."}} for step in (1, 2)]
    with Provider([bash("ls"), bash("pwd"), "Done."], alternate=True) as provider:
        outcome = row(Job(provider, tmp_path, Guard({"rules": rules, "on_error": "raise"}), {}))
    seen = json.dumps(provider.model.seen[-1])
    assert (outcome.answer, len(provider.refused), seen.count("Note ")) == ("Done.", 1, 2)


# mini-swe-agent answers with a command, and Claude Code's hooks are not told the stop reason.
@each_adapter(but=("mini", "claude"))
def test_an_answer_that_the_model_ended_inside_a_code_block_is_not_called_cut_off(play):
    outcome = play("default", bash("ls"), "Use this:\n```python\nprint(1)", "Again.")
    assert (len(play.seen), len(outcome.run.interventions)) == (2, 0)
