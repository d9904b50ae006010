"""Which attempt is kept, and what is said of it. The models are scripted."""

import asyncio

import pytest
from scripts import TASK, bash, guard_with, made, play, rule, shell

from guardrail import Guard, Policy, register
from guardrail.monitor.symptoms import is_question
from guardrail.run import Answer, Continue, Replace, Stop
from guardrail.testing import ScriptedModel
from guardrail.trajectory.verdict import Result, Verdict
from guardrail.verdicts.request import is_about

CHECK = "grep -q right a.txt"
FORK = {"from": "start", "branches": 2, "steps": "end", "note": False}


def write(word):
    return bash(f"echo {word} > a.txt")


@pytest.mark.parametrize("do", ["retry", {"fork": FORK}])
def test_the_policys_judge_outvotes_two_attempts_that_agree(do):
    register.judge("knows")(lambda attempt: attempt.answer == "42")
    guard = guard_with(rule({"final": True, "rejected": True}, do, cooldown=0), judge="knows", files="none")
    run, _ = play(guard, ["41", "41", "42"])
    assert (run.messages[-1]["content"], run.evidence.status) == ("42", "accepted")


@pytest.mark.parametrize("do", ["retry", {"fork": {**FORK, "end_early": False}}])
def test_of_attempts_that_the_judge_rejects_the_one_that_passes_the_check_is_kept(folder, do):
    register.judge("never")(lambda attempt: False)
    times = 2 if do == "retry" else 1
    rejected = rule({"final": True, "rejected": True}, do, cooldown=0, times=times)
    script = [write("a"), "First.", write("right"), "Second.", write("c"), "Third."]
    run, _ = play(guard_with(rejected, judge="never", check=CHECK), script, folder)
    assert (run.messages[-1]["content"], (folder / "a.txt").read_text()) == ("Second.", "right\n")


@pytest.mark.parametrize("early", [{"end_early": True}, {"end_early": False, "stop_on_agreement": True}])
def test_a_branch_that_the_judge_rejects_does_not_end_the_fork_early(folder, early):
    judged = []
    register.judge("knows")(lambda attempt: judged.append(attempt.answer) or attempt.answer == "42")
    fork = {"fork": {**FORK, "branches": 3, **early}}
    guard = guard_with(rule({"final": True, "rejected": True}, fork, times=1), judge="knows", check=CHECK)
    script = [line for answer in ("39", "40", "41", "42") for line in (write("right"), answer)]
    run, _ = play(guard, script, folder)
    assert (run.messages[-1]["content"], run.evidence.status) == ("42", "accepted")
    assert len(judged) == len(set(judged))


@pytest.mark.parametrize(
    ("steps", "script"),
    [
        ("end", [write("a"), "Done.", write("b"), "Done.", write("c"), "Done."]),
        (1, [write("a"), "Done.", write("b"), write("c"), "Done."]),
    ],
)
def test_a_fork_whose_branches_all_fail_ends_rejected(folder, steps, script):
    guard = guard_with(rule({"final": True}, {"fork": {**FORK, "steps": steps}}, times=1), check=CHECK)
    run, _ = play(guard, script, folder)
    assert (run.evidence.status, run.verdict.accepted) == ("rejected", False)


def test_work_that_a_limit_cut_short_is_checked(folder):
    guard = guard_with(
        rule({"final": True, "check_passes": False}, "nudge"), check=CHECK, limits={"steps": 1}
    )
    run, _ = play(guard, [write("wrong"), "Done."], folder)
    assert (run.outcome, run.evidence.status) == ("step limit", "rejected")


@pytest.mark.parametrize("is_async", [False, True])
def test_work_that_max_steps_cut_short_is_checked(folder, is_async):
    guard = guard_with(rule({"final": True, "check_passes": False}, "nudge"), check=CHECK)
    model = ScriptedModel([write("wrong"), "Done."])
    start = guard.arun if is_async else guard.run
    run = start(lambda sent, where: model.step(sent, shell(where)), [TASK], workspace=folder, max_steps=1)
    if is_async:
        run = asyncio.run(run)
    assert (run.outcome, run.evidence.status) == ("step limit", "rejected")


@pytest.mark.parametrize(
    ("start", "turns", "answer", "statuses"),
    [
        ("right", ["wrong", "wrong"], "Done.", ["rejected", "unchanged", "rejected"]),
        ("wrong", ["right", "wrong"], "Done.", ["accepted", "rejected", "rejected"]),
        ("wrong", ["right", "right"], "Done.", ["accepted", "unchanged", "accepted"]),
        ("right", ["wrong", "wrong"], "Which name do you want?", ["rejected", "rejected", "rejected"]),
    ],
    ids=["let stand", "fixed, then broken", "fixed, then left", "unfinished"],
)
def test_each_turn_is_checked_against_its_own_start_and_at_the_end_all_as_one(
    folder, start, turns, answer, statuses
):
    (folder / "a.txt").write_text(f"{start}\n")
    guard = guard_with(
        rule({"final": True, "regression": True}, "nudge", shadow=True), check=CHECK, turns="many"
    )
    model = ScriptedModel([line for text in turns for line in (write(text), answer)])
    messages = []
    found = []
    with guard.watch(folder) as run:
        for number in range(len(turns)):
            messages.append({"role": "user", "content": f"Request {number}."})
            for _ in range(2):
                messages = run.step(messages + model.step(messages, shell(folder)))
            found.append(run.evidence.status)
    assert [*found, run.evidence.status] == statuses
    # A judge sees the requests that go with the changes.
    assert ("Request 0" in run.attempt.task) == answer.endswith("?")


def test_a_step_says_what_the_host_does_next():
    guard = guard_with(rule({"step": 2}, "nudge"), rule({"step": 4}, "stop"), turns="many")
    model = ScriptedModel([bash("ls"), bash("pwd"), "Done.", bash("ls")])
    messages = [TASK]
    seen = []
    with guard.watch() as run:
        while not run.done:
            next_step = run.advance(messages + model.step(messages, shell(None)))
            seen.append((type(next_step), [each.action for each in next_step.interventions]))
            messages = next_step.messages
            if isinstance(next_step, Answer):
                messages = [*messages, {"role": "user", "content": "Go on."}]
    assert seen == [(Continue, []), (Replace, ["nudge"]), (Answer, []), (Stop, ["stop"])]


def test_what_a_host_cannot_do_at_one_step_it_can_at_the_next():
    model = ScriptedModel([bash("ls"), bash("pwd")])
    with guard_with(rule({"step": {"above": 0}}, "nudge")).watch() as run:
        messages = run.advance([TASK, *model.step([TASK], shell(None))], cannot=["nudge"]).messages
        run.advance(messages + model.step(messages, shell(None)))
    assert (made(run), [held.step for held in run.held]) == ([(2, "nudge")], [1])


def test_in_a_parallel_branch_the_runs_workspace_is_the_branchs(folder):
    pairs = []

    def step(messages, workspace):
        pairs.append((workspace, run.workspace))
        return ScriptedModel(["Done."]).step(messages, shell(workspace))

    fork = {"fork": {**FORK, "parallel": True}}
    with guard_with(rule({"final": True}, fork, times=1)).watch(folder) as run:
        run.drive(step, [TASK])
    assert len({given for given, _ in pairs}) == 3
    assert all(given == read for given, read in pairs)


def test_extends_merges_nested_keys():
    budget = Policy.load({"extends": "retry", "budget": {"interventions": 2}}).budget
    assert (budget.interventions, budget.extra_steps) == (2, 300)


def result(kind, status, **fields):
    return Result(kind, kind, status, **fields)


NO_TESTS = result("tests", "unchecked", skipped=True)


@pytest.mark.parametrize(
    ("checks", "status"),
    [
        ([result("tests", "accepted"), result("linter", "rejected")], "rejected"),
        ([result("tests", "accepted"), result("judge", "unchecked")], "accepted"),
        ([result("tests", "unchecked"), result("judge", "accepted")], "unchecked"),
        ([NO_TESTS, result("judge", "accepted")], "accepted"),
        ([NO_TESTS, result("linter", "accepted")], "unchecked"),
        ([NO_TESTS, result("review", "accepted")], "unchecked"),
        ([result("linter", "accepted")], "accepted"),
        ([result("tests", "accepted"), result("linter", "unchecked", skipped=True)], "accepted"),
        ([result("tests", "accepted"), result("review", "unchecked")], "unchecked"),
    ],
)
def test_any_rejection_rejects_and_otherwise_the_tests_or_else_the_judge_decide(checks, status):
    assert Verdict(checks=tuple(checks)).status == status
    without_change = Verdict(checks=tuple(checks), changed=False)
    assert without_change.status == ("rejected" if status == "rejected" else "unchanged")


# What is not the agent's fault


@pytest.mark.parametrize("preset", ["no-regressions", "verify", "retry"])
def test_a_question_reaches_the_person_and_its_work_stays(folder, preset):
    question = "That breaks the old name. Keep an alias, or update every caller?"
    guard = Guard({"extends": preset, "check": "grep -q start a.txt", "on_error": "raise"})
    run, _ = play(guard, [write("renamed"), question], folder)
    assert (made(run), run.messages[-1]["content"]) == ([], question)
    assert ((folder / "a.txt").read_text(), run.evidence.status) == ("renamed\n", "rejected")


@pytest.mark.parametrize(
    ("answer", "asks"),
    [
        ("I renamed it. Should I update the callers?", True),
        ("Which do you prefer?\n\n1. An alias\n\n2. No alias", True),
        ("**Shall I keep the alias?** Both would work.", True),
        ("Please confirm that the table may be dropped.", True),
        ("Should I commit this, or keep the old name?", True),
        ("Fixed. Anything else?", False),
        ("Fixed. Would you like me to commit it?", False),
        ("Why did it fail? The sign was wrong.\n\nIt is fixed now.", False),
        ("It now reads `x ? a : b`.", False),
    ],
)
def test_a_question_is_told_from_an_offer_of_more_work(answer, asks):
    assert is_question(answer) == asks


@pytest.mark.parametrize(
    ("request_text", "about"),
    [
        ("Fix the tests", True),
        ("Make the test suite pass.", True),
        ("CI is red since Monday", True),
        ("test_total fails, please look", True),
        ("Fix the total for an empty cart.", True),
        ("Implement what is missing in cart.py", True),
        ("Why are the tests failing?", False),
        ("Add a discount to the total.", False),
        ("Fix the login bug. test_total already fails.", False),
        ("Add a test for the login page.", False),
    ],
)
def test_a_request_is_about_an_old_failure_only_if_it_asks_to_mend_it(request_text, about):
    failure = "tests/test_cart.py::test_total[empty]"
    assert is_about(request_text, [failure], "cart.py:3: NotImplementedError") == about
