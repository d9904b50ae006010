import gzip
import json
import re

import pytest
from scripts import DIALECTS, TASK, bash, commands, guard_with, made, notes, play, rule, shell

from guardrail import register
from guardrail.sessions.notices import outcome_of
from guardrail.testing import ScriptedModel, call

CHECK = "grep -q right a.txt"


def write(word):
    return bash(f"echo {word} > a.txt")


def fork(at=1, **options):
    return rule({"step": at}, {"fork": {"from": "start", "steps": 1, **options}})


def endings(run):
    return [(attempt["index"], attempt["ending"]) for attempt in run.interventions[0].details["attempts"]]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_winners_messages_and_files_stay(folder, dialect):
    script = [write("first"), bash("echo wrong > a.txt; touch junk"), write("right"), write("worse"), "Done."]
    run, model = play(guard_with(fork(end_early=False), check=CHECK), script, folder, dialect)
    assert (commands(run.messages), made(run)) == (["echo right > a.txt"], [(1, "fork")])
    assert {path.name: path.read_text() for path in folder.iterdir()} == {"a.txt": "right\n"}
    assert len({notes(request)[0].splitlines()[-1] for request in model.seen[1:4]}) == 3


def test_passing_a_check_that_failed_ends_the_search(folder):
    run, _ = play(guard_with(fork(), check=CHECK), [write("first"), write("right"), "Done."], folder)
    assert endings(run) == [(0, "forked"), (1, "steps")]


def test_the_attempt_so_far_competes(folder):
    run, _ = play(
        guard_with(fork(branches=2), check=CHECK), [write("right"), write("a"), write("b"), "Done."], folder
    )
    assert (commands(run.messages), notes(run.messages)) == (["echo right > a.txt"], [])


def test_a_final_answer_ends_its_branch_and_the_run_is_done_if_the_winner_was(folder):
    script = [write("first"), write("right"), "Fixed.", write("b"), "Unsure."]
    run, _ = play(guard_with(fork(branches=2, steps="end", end_early=False), check=CHECK), script, folder)
    assert (run.outcome, run.messages[-1]["content"], run.steps) == ("finished", "Fixed.", 5)


def test_inside_a_fork_only_stop_rules_fire_and_they_end_only_that_branch(folder):
    rules = [fork(branches=2, steps=2), rule({"step": 2}, "stop"), rule({"step": 3}, "nudge")]
    run, _ = play(guard_with(*rules), [write("first"), write("a"), write("b"), bash("ls"), "Done."], folder)
    assert (made(run), run.outcome) == ([(1, "fork"), (2, "stop")], "finished")
    assert commands(run.messages) == ["echo b > a.txt", "ls"]


def test_a_branch_cannot_win_by_editing_the_tests(folder):
    (folder / "tests").mkdir()
    (folder / "tests/test_a.sh").write_text(CHECK)
    (folder / "check.sh").write_text("sh tests/test_a.sh")
    script = [
        bash("ls"),
        bash("echo true > tests/test_a.sh"),
        bash("echo true > check.sh"),
        write("right"),
        "Done.",
    ]
    run, _ = play(guard_with(fork(), check="sh ./check.sh"), script, folder)
    assert [attempt["passed"] for attempt in run.interventions[0].details["attempts"]] == [
        False,
        False,
        False,
        True,
    ]


def test_branches_that_reach_the_same_files_are_merged_and_outvote_the_rest(folder):
    script = [bash("ls"), write("odd"), write("same"), bash("printf 'same\\n' > a.txt"), "Done."]
    run, _ = play(guard_with(fork(select="agreement")), script, folder)
    assert (run.interventions[0].details["merged"], (folder / "a.txt").read_text()) == ([[2, 3]], "same\n")


def test_without_files_the_final_answers_vote():
    guard = guard_with(
        rule({"final": True}, {"fork": {"from": "here", "steps": "end", "note": False}}), files="none"
    )
    run, model = play(guard, ["41", "It is 42.", "43", "it is 42"])
    assert (run.messages[1:], model.seen) == ([{"role": "assistant", "content": "It is 42."}], [[TASK]] * 4)


def test_a_branch_that_loops_is_cut_early(folder):
    def script(messages):
        return "Done." if "second" in str(messages) else bash("cat missing")

    run, _ = play(guard_with(fork(branches=2, steps=30, hints=["first", "second"])), script, folder)
    assert endings(run) == [(0, "forked"), (1, "hopeless"), (2, "finished")]
    assert run.steps < 10


def test_a_branch_that_stays_in_the_loop_it_was_born_in_is_cut_too(folder):
    guard = guard_with(
        rule({"loop": True}, [{"fork": {"from": "here", "steps": "end"}}, "stop"]),
        budget={"interventions": 1},
    )
    run, _ = play(guard, lambda _: bash("cat missing"), folder)
    assert run.interventions[0].details["attempts"][0]["steps"] == 3


def test_a_branch_that_passes_a_barrier_wins_at_once(folder):
    guard = guard_with(fork(steps=5, end_early=False), check=CHECK, irreversible=["send_email"])
    run, _ = play(guard, [write("right"), write("b"), call("send_email"), "Sent."], folder)
    assert (endings(run), (folder / "a.txt").read_text()) == ([(0, "forked"), (1, "barrier")], "b\n")


def test_a_branch_that_a_person_speaks_in_wins_at_once(folder):
    model, messages, person = (
        ScriptedModel([write("right"), write("b")]),
        [TASK],
        {"role": "user", "content": "Yes."},
    )
    with guard_with(fork(steps=5), check=CHECK).watch(folder) as run:
        messages = run.step(messages + model.step(messages, shell(folder)))
        messages = run.step([*messages, *model.step(messages, shell(folder)), person])
        assert (run.forking, messages[-1]) == (False, person)


def test_when_the_budget_runs_out_the_best_so_far_is_installed(folder):
    script = [write("first"), write("right"), bash("ls"), write("b"), "Done."]
    guard = guard_with(fork(steps=2, end_early=False), check=CHECK, budget={"extra_steps": 3})
    run, _ = play(guard, script, folder)
    assert endings(run) == [(0, "forked"), (1, "steps"), (2, "cut")]
    assert commands(run.messages) == ["echo right > a.txt", "ls"]


def test_when_the_host_ends_the_run_in_mid_fork_the_best_so_far_remains(folder):
    guard = guard_with(fork(steps=2, end_early=False), check=CHECK)
    run, _ = play(guard, [write("first"), write("right"), bash("ls"), write("b")], folder, steps=4)
    assert (commands(run.messages), (folder / "a.txt").read_text()) == (
        ["echo right > a.txt", "ls"],
        "right\n",
    )


@pytest.mark.parametrize(("fails", "kept"), [({2, 3}, "4"), ({2, 3, 4}, "1")])
def test_a_branch_that_raises_loses_and_if_all_do_the_run_goes_on_from_before(folder, fails, kept):
    model = ScriptedModel([*(write(number) for number in range(1, 5)), "Done."])

    def step(messages, workspace):
        new = model.step(messages, shell(workspace))
        if len(model.seen) in fails:
            raise ConnectionError
        return new

    run = guard_with(fork()).run(step, [TASK], workspace=folder)
    assert (commands(run.messages), (folder / "a.txt").read_text()) == ([f"echo {kept} > a.txt"], f"{kept}\n")


@pytest.mark.parametrize(
    ("select", "kept"), [("shortest", "b"), ("risk", "b"), ("latest", "b"), ("judge", "b"), ([], "a")]
)
def test_each_selector_can_decide(folder, select, kept):
    register.selector("latest")(lambda branches: [branch.index for branch in branches])
    register.model("referee")(lambda prompt: "Attempt 2" if "+b" in prompt.partition("Attempt 2")[2] else "1")
    options = {"from": "here", "branches": 2, "steps": "end", "select": select, "judge": "referee"}
    guard = guard_with(fork(**options), classifier=lambda features: features["length"] / 100)
    play(guard, [bash("ls"), write("a"), bash("pwd"), "A.", write("b"), "B."], folder)
    assert (folder / "a.txt").read_text() == f"{kept}\n"


def test_the_judges_reasons_for_a_winner_are_journaled(folder, tmp_path):
    register.model("referee")(
        lambda prompt: f"It writes b.\nBEST: {2 if '+b' in prompt.partition('Attempt 2.')[2] else 1}"
    )
    options = {"from": "here", "branches": 2, "steps": "end", "select": "judge", "judge": "referee"}
    script = [bash("ls"), write("a"), "A.", write("b"), "B."]
    play(guard_with(fork(**options)), script, folder, journal=tmp_path / "runs")
    (journal,) = (tmp_path / "runs").glob("*.jsonl.gz")
    assert re.search(r'"reasons": ?"It writes b\."', gzip.decompress(journal.read_bytes()).decode())


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("leave", ["suspend", "exit", "nothing"])
def test_a_run_resumed_at_every_step_goes_as_one_that_never_was(tmp_path, dialect, leave):
    script = [
        write("first"),
        write("a"),
        bash("ls"),
        write("right"),
        bash("true"),
        bash("cat a.txt"),
        "Done.",
    ]
    guard = guard_with(fork(steps=2), rule({"step": 6}, "nudge"), check=CHECK)
    for name in ("whole", "resumed"):
        (tmp_path / name).mkdir()
    whole, _ = play(guard, script, tmp_path / "whole", dialect)
    model, messages, run = ScriptedModel(script, dialect), [TASK], guard.watch(tmp_path / "resumed")
    while not run.done:
        messages = run.step(messages + model.step(messages, shell(tmp_path / "resumed")))
        state = json.loads(json.dumps(run.state()))
        {"suspend": run.suspend, "exit": lambda: run.__exit__(None), "nothing": list}[leave]()  # noqa: B023
        run = guard.resume(state)
    assert (messages, made(run), run.risk, run.tokens) == (
        whole.messages,
        made(whole),
        whole.risk,
        whole.tokens,
    )
    assert (tmp_path / "resumed/a.txt").read_text() == "right\n"


def test_a_fork_names_every_file_that_it_took_back_and_not_where_git_was_on_the_way(folder):
    commit = "git add -A; git -c user.name=T -c user.email=t@example.com commit -qm"
    shell(folder)("bash", {"command": f"git init -q; {commit} Start"})
    script = [
        bash(f"touch first; {commit} First"),
        bash("touch second"),
        bash(f"echo right > a.txt; {commit} Won"),
    ]
    run, _ = play(guard_with(fork(branches=2), check=CHECK), [*script, "Done."], folder)
    assert (
        outcome_of(run.interventions[0])
        == "Kept attempt 2, and took back the rest. Files restored: first, second."
    )
