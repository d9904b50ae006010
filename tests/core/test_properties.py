"""Whatever the agent does and whatever the policy says, the promises hold after every step."""

import itertools
import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import DIALECTS, TASK, guard_with, rule

from guardrail import register
from guardrail.testing import Reply, ScriptedModel, call, check_anthropic, check_chat, check_responses
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.split import to_steps

points = st.sampled_from(["start", "good", 1, 2, 4])
actions = st.one_of(
    st.sampled_from(["nudge", {"nudge": {"advisor": "terse"}}, {"stop": {"reply": "Stopped."}}]),
    st.fixed_dictionaries({"rollback": st.fixed_dictionaries({"to": points, "note": st.booleans()})}),
    st.fixed_dictionaries(
        {
            "edit_context": st.fixed_dictionaries(
                {
                    **dict.fromkeys(
                        ("mask_outputs", "drop_repeats", "drop_dead_ends", "restate_task"), st.booleans()
                    ),
                    "summarise": st.sampled_from([None, "terse"]),
                    "keep_last": st.integers(0, 2),
                }
            )
        }
    ),
    st.fixed_dictionaries(
        {
            "fork": st.fixed_dictionaries(
                {
                    "from": points | st.just("here"),
                    "branches": st.integers(1, 3),
                    "steps": st.sampled_from([1, 2, "end"]),
                    "select": st.sampled_from(["agreement", "risk", "shortest"]),
                    "note": st.booleans(),
                }
            )
        }
    ),
)
whens = st.sampled_from(
    [{"final": True}, {"loop": True}, {"step": 3}, {"step": {"above": 1}}, {"step": {"above": 4}}]
)
rules = st.lists(
    st.builds(rule, whens, st.lists(actions, min_size=1, max_size=3), cooldown=st.integers(0, 2)),
    min_size=1,
    max_size=3,
)
acts = st.sampled_from(["cat a", "cat missing", "pytest", "write", "write", "git push"])
moves = st.lists(
    st.tuples(st.lists(acts, max_size=3), st.sampled_from(["", "Hm."]), st.integers(0, 9)),
    min_size=6,
    max_size=20,
)


def check(dialect, messages, run, thinking):
    if dialect == "anthropic":
        return check_anthropic(messages, thinking=thinking, drop_block="thinking" in run.request())
    return (check_chat if dialect == "chat" else check_responses)(messages)


def simulate(dialect, rules, moves, thinking, folder=None, journal=None, resuming=False):
    """Yields the run and its messages after each step. A write appends its own number to one file."""
    register.model("terse")(lambda _: "Attempt 1, in short.")
    guard, numbers = (
        guard_with(*rules, files="auto" if folder else "none", budget={"extra_steps": 12}),
        itertools.count(),
    )
    said, messages, run = [TASK], [TASK], guard.watch(folder, journal=journal)

    def execute(_, arguments):
        if folder and ">>" in arguments["command"]:
            with (folder / "log").open("a") as log:
                log.write(f"{arguments['command']}\n")
        return (
            "cat: missing: No such file or directory" if "missing" in arguments["command"] else "output " * 40
        )

    def replies():
        for names, text, _ in moves:
            commands = [f"echo {next(numbers)} >> log" if name == "write" else name for name in names]
            yield Reply(text, [call("bash", command=command) for command in commands], "Why?" * thinking)

    model = ScriptedModel(replies(), dialect)
    for names, _, die in moves:
        check(dialect, messages, run, thinking)
        new = model.step(messages, execute, **({"drop_block": True} if dialect == "anthropic" else {}))
        if names and die == 0:
            said.append({"role": "user", "content": f"Remark {len(said)}."})
            new.append(said[-1])
        messages = run.step(messages + new)
        assert [message for message in messages if message in said] == said
        yield run, messages
        if run.done:
            break
        if resuming:
            run = guard.resume(json.loads(json.dumps(run.state())))
    run.close()


@settings(max_examples=150)
@given(st.sampled_from(DIALECTS), rules, moves, st.booleans())
def test_every_request_is_one_that_the_provider_accepts_and_budgets_hold(dialect, rules, moves, thinking):
    pushes = 0
    for (run, messages), (names, _, _) in zip(simulate(dialect, rules, moves, thinking), moves, strict=False):
        pushes += names.count("git push")
        assert sum(call.command == "git push" for step in to_steps(messages) for call in step.calls) == pushes
        assert sum(made.action != "stop" for made in run.interventions) <= 6
        assert run.forking or run.steps - run.reading.features.get("length", 0) <= 12


@settings(max_examples=40)
@given(st.sampled_from(DIALECTS), rules, moves, st.booleans())
def test_the_files_are_always_those_of_the_surviving_steps(dialect, rules, moves, resuming):
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "work")).mkdir()
        (folder / "log").touch()
        for run, _ in simulate(dialect, rules, moves, False, folder, Path(scratch, "journal"), resuming):
            (recorded,) = read_runs([Path(scratch, "journal")])
            written = [
                call.command for step in recorded.steps() for call in step.calls if ">>" in call.command
            ]
            assert (folder / "log").read_text().splitlines() == written
            assert len(recorded.guarded.steps) == run.steps


@settings(max_examples=60)
@given(st.sampled_from(DIALECTS), rules, moves)
def test_resuming_at_every_step_changes_nothing(dialect, rules, moves):
    whole, resumed = (
        [
            (messages, run.risk, run.tokens, run.outcome)
            for run, messages in simulate(dialect, rules, moves, True, resuming=flag)
        ]
        for flag in (False, True)
    )
    assert whole == resumed
