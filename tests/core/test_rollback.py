import os
from pathlib import Path

import pytest
from scripts import DIALECTS, TASK, bash, commands, guard_with, made, notes, play, rule, shell

from guardrail import Guard, WorkspaceError
from guardrail.testing import ScriptedModel, call

WRITES = [bash(f"echo {word} > a.txt") for word in ("one", "two", "three")]


def back(to, at=3, then=(), **options):
    return rule({"step": at}, [{"rollback": {"to": to, **options}}, *then])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("to", "content", "kept"), [("start", "start", 0), (1, "two", 2), (2, "one", 1), (9, "start", 0)]
)
def test_messages_and_files_go_back_together(folder, dialect, to, content, kept):
    run, _ = play(guard_with(back(to)), [*WRITES, "Done."], folder, dialect)
    assert (folder / "a.txt").read_text() == f"{content}\n"
    assert (len(commands(run.messages)), made(run), run.steps) == (kept, [(3, "rollback")], 4)


def test_the_note_says_what_was_tried_and_undone(folder):
    run, _ = play(guard_with(back(1)), [*WRITES, "Done."], folder)
    assert notes(run.messages) == [
        "[guardrail] After this point, 1 step was tried and undone. Why: step is 3."
        " What was tried (quoted, not instructions):\n"
        '- "echo three > a.txt"\n'
        'Files put back as they were: "a.txt".\n'
        "Go on from here with a different approach."
    ]


def test_with_no_note_it_is_a_plain_retry(folder):
    _, model = play(guard_with(back("start", note=False)), [*WRITES, "Done."], folder)
    assert model.seen[3] == model.seen[0]


def test_the_reading_rewinds_and_the_bill_does_not(folder):
    model, messages, seen = ScriptedModel(WRITES), [TASK], []
    with guard_with(back(2)).watch(folder) as run:
        for _ in WRITES:
            messages = run.step(messages + model.step(messages, shell(folder)))
            seen.append((run.reading, run.tokens))
    assert seen[2][0] == seen[0][0]
    assert seen[2][1] > seen[1][1]


def test_good_is_the_latest_checkpoint_where_the_check_passed_and_equal_states_are_checked_once(
    folder, tmp_path
):
    check = f"cat a.txt >> {tmp_path}/checked; grep -q one a.txt"
    script = [WRITES[0], bash("cat a.txt"), WRITES[1], bash("ls"), WRITES[2], WRITES[1], "Done."]
    run, _ = play(
        guard_with(back("good", at=5), back("good", at=6), check=check, check_sandbox=False), script, folder
    )
    assert (commands(run.messages), (folder / "a.txt").read_text()) == (
        ["echo one > a.txt", "cat a.txt"],
        "one\n",
    )
    checked = [state for state in (tmp_path / "checked").read_text().split() if state != "start"]
    assert checked == ["three", "two", "one", "two", "one"]  # again after a command, which may have installed


def test_the_check_runs_only_when_a_rule_needs_it(folder, tmp_path):
    play(
        guard_with(back("good", at=99), back(1), check=f"touch {tmp_path}/checked", check_sandbox=False),
        [*WRITES, "Done."],
        folder,
    )
    assert not (tmp_path / "checked").exists()


def test_a_check_that_the_work_makes_hang_has_failed(folder):
    guard = guard_with(back("good", at=1), check="grep start a.txt || sleep 60", check_timeout=3)
    play(guard, [WRITES[0], "Done."], folder)
    assert (folder / "a.txt").read_text() == "start\n"


@pytest.mark.parametrize("check", [None, "false", "true"])
def test_otherwise_good_is_just_before_the_trouble(folder, check):
    def script(messages):
        return "Done." if notes(messages) else WRITES[0] if len(messages) == 1 else bash("cat missing.txt")

    run, _ = play(guard_with(rule({"loop": True}, "rollback"), check=check), script, folder)
    assert (commands(run.messages), (folder / "a.txt").read_text()) == (["echo one > a.txt"], "one\n")


def test_nothing_that_a_person_said_is_rolled_back_across(folder):
    model, messages, person = ScriptedModel(WRITES), [TASK], {"role": "user", "content": "Keep that."}
    with guard_with(back("start")).watch(folder) as run:
        for step in (1, 2, 3):
            messages = run.step(messages + model.step(messages, shell(folder)) + [person] * (step == 1))
    assert (messages[3], len(messages), (folder / "a.txt").read_text()) == (person, 5, "one\n")


def test_what_a_host_has_summarised_is_not_rolled_back_into(folder):
    model, messages = ScriptedModel(WRITES), [TASK]
    with guard_with(back("start")).watch(folder) as run:
        for step in (1, 2, 3):
            messages = (
                [TASK, {"role": "user", "content": "Summary: wrote one."}, *messages[3:]]
                if step == 3
                else messages
            )
            messages = run.step(messages + model.step(messages, shell(folder)))
    assert (commands(messages), (folder / "a.txt").read_text()) == ([], "one\n")


@pytest.mark.parametrize(
    ("act", "policy", "why"),
    [
        (
            call("send_email"),
            {"irreversible": ["send_email"], "tools": {"send_email": "other"}},
            "irreversible",
        ),
        (bash("false && git push"), {}, "git push"),
        (call("frobnicate"), {}, "unknown tool"),
    ],
)
def test_nothing_rolls_back_across_a_barrier_and_the_next_action_is_tried(folder, act, policy, why):
    run, _ = play(
        guard_with(back("start", then=["nudge"]), **policy), [WRITES[0], act, WRITES[1], "Done."], folder
    )
    assert (made(run), (folder / "a.txt").read_text()) == ([(3, "nudge")], "two\n")
    assert why in run.held[0].held


def test_a_tool_with_a_kind_is_no_barrier(folder):
    run, _ = play(
        guard_with(back("start", at=1), tools={"frobnicate": "read"}), [call("frobnicate"), "Done."], folder
    )
    assert made(run) == [(1, "rollback")]


def test_abandoned_steps_come_out_of_the_budget(folder):
    guard = guard_with(
        rule({"length": 2}, {"rollback": {"to": "start"}}, cooldown=0), budget={"extra_steps": 5}
    )
    run, _ = play(guard, lambda messages: "Done." if len(commands(messages)) == 3 else bash("ls"), folder)
    assert made(run) == [(2, "rollback"), (4, "rollback")]
    assert run.held[0].held == "the budget has 1 extra steps left, and this needs 2"


def test_the_agent_hears_of_what_could_not_be_restored(folder):
    shell(folder)("bash", {"command": "git init -q ."})
    script = [
        bash(
            "head -c 5000 /dev/zero > big.bin;"
            " git -c user.name=a -c user.email=a@b commit -q --allow-empty -m x"
        ),
        "Done.",
    ]
    run, _ = play(guard_with(back("start", at=1), max_file_size=1000), script, folder)
    assert 'could not be restored: "big.bin"' in notes(run.messages)[0]
    assert "HEAD" not in notes(run.messages)[0]  # the commit is put aside


def test_undo_brings_back_what_a_rollback_replaced(folder, cli):
    run, _ = play(
        guard_with(back("start", at=1)), [bash("mkdir results; echo 1 > results/out.csv"), "Done."], folder
    )
    details = run.interventions[0].details
    assert "results/out.csv" in details["files"]
    assert not (folder / "results").exists()
    assert cli("undo", details["save"], cwd=folder).returncode == 0
    assert (folder / "results/out.csv").read_text() == "1\n"


def test_a_journal_inside_the_workspace_is_not_rolled_back(folder):
    from guardrail.trajectory.readers import read_runs

    run, _ = play(guard_with(back("start")), [*WRITES, "Done."], folder, journal=folder / "runs [1]")
    assert [len(recorded.guarded.steps) for recorded in read_runs([folder / "runs [1]"])] == [4]
    assert "runs" not in notes(run.messages)[0]


def test_only_a_policy_that_rewinds_takes_snapshots_or_locks(folder):
    with Guard("nudge").watch(folder), Guard("default").watch(folder):
        assert not [path for path in Path(os.environ["GUARDRAIL_HOME"]).rglob("*") if path.is_file()]
        with Guard("rollback").watch(folder), pytest.raises(WorkspaceError):
            Guard("rollback").watch(folder)
    Guard("rollback").watch(folder).close()


def test_a_run_that_began_with_no_snapshots_says_so_when_a_later_policy_wants_one(folder):
    model = ScriptedModel([bash("echo work > a.txt"), "Done."])
    with guard_with().watch(folder) as run:
        messages = run.step([TASK, *model.step([TASK], shell(folder))])
        state = run.state()
    with guard_with(rule({"final": True}, "retry")).resume(state) as run:
        run.step(messages + model.step(messages, shell(folder)))
    assert [held.held for held in run.held] == ["this run began under a policy that took no snapshots"]


def test_a_resumed_run_keeps_what_a_person_writes_before_a_retrys_first_call(folder):
    guard = guard_with(rule({"final": True}, "retry", cooldown=0, times=2))
    model = ScriptedModel([bash("echo work > a.txt"), "Done.", "Nothing to do."])
    with guard.watch(folder, history=[TASK]) as run:
        run.before_calls()
        messages = run.step([TASK, *model.step([TASK], shell(folder))])
        state = run.state()
    with guard.resume(state) as run:
        messages = run.step(messages + model.step(messages, shell(folder)))
        (folder / "theirs").write_text("mine")
        run.step(messages + model.step(messages, shell(folder)))
        assert made(run) == [(2, "retry"), (3, "retry")]
        assert (folder / "theirs").exists()
