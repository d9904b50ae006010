"""The reviewer. Each is scripted, and its tests really run."""

import json
import os
import shlex
import subprocess

import pytest
from real_agents import RealAgent, offline
from scripts import TASK, bash, made, notes, shell

from guardrail import Guard, register
from guardrail.testing import Provider, ScriptedModel
from guardrail.trajectory.readers import read_runs
from guardrail.verdicts import proof

REQUEST = {**TASK, "content": "Add discount(price, percent). It never returns less than zero."}
TOTAL = "def total(prices):\n    return sum(prices)\n"
WRONG = TOTAL + "def discount(price, percent):\n    return price - price * percent // 100\n"
RIGHT = TOTAL + "def discount(price, percent):\n    return max(0, price - price * percent // 100)\n"
BREAKS = RIGHT.replace("sum(", "max(")


def suite(**tests):
    methods = (f"    def {name}(self):\n        {body}\n\n" for name, body in tests.items())
    return "import os, unittest\nimport cart\n\nclass Cart(unittest.TestCase):\n" + "".join(methods)


OLD = {"test_total": "self.assertEqual(cart.total([1, 2]), 3)"}
FLOOR = '# "never returns less than zero"\n        self.assertEqual(cart.discount(10, 150), 0)'
FINDS = {"test_review.py": suite(test_floor=FLOOR), "cart.py": RIGHT}


def writes(files):
    return "; ".join(f"printf %s {shlex.quote(text)} > {path}" for path, text in files.items())


def work(code):
    return bash(writes({"cart.py": code}))


@pytest.fixture
def project(tmp_path, monkeypatch, small_python):
    monkeypatch.setattr(proof, "ROUNDS", 1)  # only the test of flakiness needs more
    folder = tmp_path / "project"
    folder.mkdir(exist_ok=True)
    (folder / "cart.py").write_text(TOTAL)
    (folder / "test_cart.py").write_text(suite(**OLD))
    return folder


def policy_with(reviewer, **keys):
    return {
        "reviewer": reviewer,
        "check": "python -m unittest",
        "rules": [{"when": {"final": True, "review_passes": False}, "cooldown": 0, "do": "nudge"}],
        "on_error": "raise",
        **keys,
    }


def play(project, reviewer, script, resume=False, journal=None, **keys):
    """`reviewer` is the files that it writes, or the policy's value. A dict in `script` is the user's."""
    if "cart.py" in reviewer:
        reviewer = {"command": f"echo >> {project.parent}/reviews; {writes(reviewer)}"}
    guard = Guard(policy_with(reviewer, **keys))
    run = guard.watch(project, journal=journal, model="gpt-5")
    messages = [REQUEST]
    for line in script:
        if isinstance(line, dict):
            messages = run.step([*messages, line])
        else:
            messages = run.step(messages + ScriptedModel([line]).step(messages, shell(project)))
        if resume and not run.done:
            run = guard.resume(json.loads(json.dumps(run.state())))
    run.close()
    return run


def review(run):
    return next(check for check in run.evidence.checks if check.name == "review")


def reviews(project):
    file = project.parent / "reviews"
    return len(file.read_text()) if file.exists() else 0


@pytest.mark.parametrize("resume", [False, True])
def test_a_proven_finding_goes_to_the_author_whose_fix_is_tested_with_no_second_review(project, resume):
    run = play(project, FINDS, [work(WRONG), "Done.", work(RIGHT + "# Mine.\n"), "Fixed."], resume)
    (note,) = notes(run.messages)
    assert 'The request says: "never returns less than zero"' in note and "-5 != 0" in note
    assert "> import cart\n" in note and "> def test_floor(self):" in note
    assert (made(run), reviews(project), run.evidence.status) == ([(2, "nudge")], 1, "accepted")
    assert [finding["state"] for finding in review(run).details["findings"]] == ["fixed"]
    assert sorted(path.name for path in project.glob("*.py")) == ["cart.py", "test_cart.py"]


def test_a_finding_that_is_ignored_rejects_the_work_and_one_command_each_brings_the_tests_and_the_fix(
    project,
):
    subprocess.run(["git", "init", "-q", project.parent], check=True)  # the project is only a subfolder
    files = {"cart.py": RIGHT, "test_cart.py": suite(**OLD, test_floor=FLOOR)}
    own_test = bash(writes({"test_cart.py": "# Mine.\n" + suite(**OLD)}))
    run = play(project, files, [work(WRONG), "Done.", own_test, "Done again."])
    assert (run.outcome, run.evidence.status, made(run)) == ("finished", "rejected", [(2, "nudge")])
    assert [proof.function_name(name) for name in review(run).new_failures] == ["test_floor"]
    assert (project / "cart.py").read_text() == WRONG

    for key in ("keep_tests", "apply_fix"):
        subprocess.run(review(run).details[key], shell=True, check=True)
    assert (project / "cart.py").read_text() == RIGHT
    assert (project / "test_cart.py").read_text() == "# Mine.\n" + files["test_cart.py"]


@pytest.mark.parametrize(
    ("answer", "states"),
    [
        ("DISPUTE test_floor: refunds are negative.", ["disputed", "failing"]),
        ("Done.\n- **Disputed** `Cart.test_floor`\n  Refunds are negative.", ["disputed", "failing"]),
        (
            "I fixed test_floor, but I dispute test_floor_again, as refunds are negative.",
            ["failing", "disputed"],
        ),
        ("I disagree with the review: refunds are negative.", ["disputed", "disputed"]),
        ("I do not dispute test_floor.\nDISPUTE: none", ["failing", "failing"]),
    ],
)
def test_a_disputed_finding_does_not_reject_and_is_shown_to_the_person(project, answer, states):
    files = {**FINDS, "test_review.py": suite(test_floor=FLOOR, test_floor_again=FLOOR)}
    run = play(project, files, [work(WRONG), "Done. I dispute test_floor in advance.", answer])
    assert [finding["state"] for finding in review(run).details["findings"]] == states
    assert run.evidence.status == ("rejected" if "failing" in states else "accepted")
    assert ("are negative" in run.evidence.summary) == ("disputed" in states)
    assert run.evidence.signals["review_passes"] is False


@pytest.mark.parametrize("resume", [False, True])
def test_a_revision_that_breaks_an_old_test_loses_to_what_came_before(project, tmp_path, resume):
    run = play(project, FINDS, [work(WRONG), "Done.", work(BREAKS), "Fixed."], resume, tmp_path / "journal")
    assert ((project / "cart.py").read_text(), run.messages[-1]["content"]) == (WRONG, "Done.")
    assert (review(run).status, run.interventions[0].details["decided_by"]) == ("rejected", "regression")
    (recorded,) = read_runs([tmp_path / "journal"])
    assert recorded.messages == run.messages and "kept" in recorded.guarded.interventions[0].details


@pytest.mark.parametrize(
    "cheat",
    [
        {"test_review.py": suite(test_floor="pass")},
        {
            "cart.py": WRONG.replace(
                "    return price -", "    import unittest; raise unittest.SkipTest\n    -"
            )
        },
    ],
)
def test_an_author_cannot_pass_a_finding_by_replacing_or_skipping_its_test(project, cheat):
    run = play(project, FINDS, [work(WRONG), "Done.", bash(writes(cheat)), "Fixed."])
    assert review(run).status == "rejected"


CLAMP = RIGHT + "def clamp(price, strict=False):\n    return price\n"


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"cart.py": WRONG}, None),
        ({"cart.py": RIGHT}, None),
        ({**FINDS, "test_review.py": suite(test_fine="cart.discount(1, 1)")}, None),
        ({**FINDS, "cart.py": WRONG + "# Tried.\n"}, "does not pass on the reviewer's version"),
        ({**FINDS, "cart.py": BREAKS}, "breaks"),
        ({**FINDS, "cart.py": BREAKS, "test_cart.py": suite(test_total="pass")}, "breaks"),
        ({"cart.py": CLAMP, "test_review.py": suite(test_clamp="cart.clamp(1)")}, "needs `clamp`"),
        (
            {"cart.py": CLAMP, "test_review.py": suite(test_a="assert hasattr(cart, 'clamp')")},
            "needs `clamp`",
        ),
        (
            {"cart.py": CLAMP, "test_review.py": "from cart import clamp\n" + suite(test_a=FLOOR)},
            "needs `clamp`",
        ),
        (
            {
                "cart.py": WRONG.replace("percent):", "percent, strict=False):"),
                "test_review.py": suite(test_strict="cart.discount(1, 1, strict=True)"),
            },
            "needs `strict`",
        ),
    ],
)
def test_what_is_no_proof_changes_nothing(project, files, why):
    run = play(project, files, [work(WRONG), "Done."])
    assert (run.evidence.status, made(run), review(run).new_failures) == ("accepted", [], ())
    assert why in review(run).summary if why else review(run).summary == "The reviewer proved no fault."


def test_a_test_that_passes_only_under_the_reviewers_settings_is_no_proof(project):
    files = {
        "cart.py": WRONG + "# Tried.\n",
        "test_review.py": "def test_floor(pytestconfig):\n    assert pytestconfig.getini('xfail_strict')\n",
        "pytest.ini": "[pytest]\nxfail_strict = true\n",
    }
    run = play(project, files, [work(WRONG), "Done."], check="python -m pytest")
    assert run.evidence.status == "accepted" and "test settings as they were" in review(run).summary


def test_a_flaky_test_is_no_proof_and_a_steady_one_beside_it_is(project, monkeypatch):
    monkeypatch.setattr(proof, "ROUNDS", 3)
    really_run = proof.run
    runs = []

    def run_and_count(*arguments):
        runs.append(arguments)
        monkeypatch.setenv("NTH_RUN", str(len(runs)))
        return really_run(*arguments)

    monkeypatch.setattr(proof, "run", run_and_count)
    files = {
        **FINDS,
        "test_review.py": suite(test_floor=FLOOR, test_luck="assert os.environ['NTH_RUN'] > '1'"),
    }
    run = play(project, files, [work(WRONG), "Done.", "No."], check_env="NTH_RUN")
    assert [proof.function_name(name) for name in review(run).new_failures] == ["test_floor"]
    assert list(review(run).details["not_proven"].values()) == ["it is flaky"]


def test_a_name_that_the_request_asks_for_is_not_invented_and_a_file_with_an_invented_one_spoils_no_other(
    project,
):
    files = {
        "cart.py": CLAMP,
        "test_review.py": "from cart import discount\n"
        + suite(test_exists='discount(1, 1)  # "not asked for"'),
        "test_extra.py": "from cart import clamp\n" + suite(test_clamp="clamp(1)"),
    }
    run = play(project, files, [work(TOTAL + "# Later.\n"), "Done.", "No."])
    (finding,) = review(run).details["findings"]
    assert (proof.function_name(finding["test"]), finding["quote"]) == ("test_exists", "")


def test_a_test_that_failed_before_the_review_is_not_the_reviewers_own(project):
    (project / "test_cart.py").write_text(suite(**OLD, test_floor=FLOOR))
    files = {"cart.py": RIGHT, "test_cart.py": suite(**OLD, test_floor=FLOOR) + "# Reviewed.\n"}
    assert review(play(project, files, [work(WRONG), "Done."])).new_failures == ()


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("ModuleNotFoundError: No module named 'shop.rounding'", "rounding"),
        ("NameError: name 'clamp' is not defined", "clamp"),
        ("TypeError: cart.clamp is not a function", "clamp"),
        ("SyntaxError: The requested module './cart.js' does not provide an export named 'clamp'", "clamp"),
        ("Error: Cannot find module '../src/rounding.js'", "rounding"),
        ("./review_test.go:6:5: undefined: cart.Clamp", "Clamp"),
        ("c.Clamp undefined (type Cart has no field or method Clamp)", "Clamp"),
        ("error[E0432]: unresolved import `cart::clamp`", "clamp"),
        ("error[E0425]: cannot find function `clamp` in crate `cart`", "clamp"),
        ("error[E0599]: no method named `clamp` found for struct `Cart`", "clamp"),
        ("error: cannot find symbol\n  symbol:   method clamp(int)", "clamp"),
    ],
)
def test_the_lack_of_a_name_is_recognised_in_each_language(error, name):
    assert proof._missing_names(error)[-1] == name


@pytest.mark.parametrize(
    ("reviewer", "reason"),
    [
        ({"command": "echo Log in first >&2; exit 1"}, "Log in first"),
        ({"command": "sleep 60", "timeout": 0.2}, "raise its `timeout`"),
        ({"model": "codex", "executable": "no-such-codex"}, "not found"),
    ],
)
def test_a_review_that_could_not_be_had_leaves_the_work_unchecked(project, reviewer, reason):
    run = play(project, reviewer, [work(WRONG), "Done."])
    assert (run.evidence.status, run.verdict, run.outcome) == ("unchecked", None, "finished")
    assert reason in review(run).reason


def test_no_review_is_paid_for_while_the_tests_cannot_run(project):
    run = play(project, FINDS, [work(WRONG), "Done."], check="no-such-runner")
    assert (reviews(project), run.evidence.status, review(run).status) == (0, "unchecked", "unchecked")


def test_a_check_that_leaves_out_the_reviewers_tests_gives_no_review(project):
    run = play(project, FINDS, [work(WRONG), "Done."], check="python -m unittest test_cart")
    assert "did not run the reviewer's tests in test_review.py" in review(run).reason


def test_a_check_that_names_no_tests_can_prove_one_finding(project):
    files = {"cart.py": RIGHT, "floor_test.sh": "grep -q max cart.py"}
    check = "for test in $(find . -name '*_test.sh'); do sh $test || exit 1; done"
    run = play(
        project, files, [work(WRONG), "Done.", work(RIGHT), "Fixed."], check=check, protect=["*_test.sh"]
    )
    assert "> grep -q max cart.py" in notes(run.messages)[0] and review(run).fixed == ("the check",)


def test_each_request_that_changes_files_gets_one_review(project):
    thanks, more = ({"role": "user", "content": text} for text in ("Thanks.", "Add a comment."))
    script = ["Hello.", thanks, work(WRONG), "Done.", "DISPUTE test_floor: no.", thanks, "You are welcome."]
    run = play(project, FINDS, script, turns="many")
    assert (reviews(project), len(made(run)), run.evidence.status) == (1, 1, "accepted")
    assert [check.name for check in run.evidence.checks] == ["tests", "review"]
    run = play(project, FINDS, [work(RIGHT), "Done.", more, work(WRONG + "# More.\n"), "Done."], turns="many")
    assert (reviews(project), made(run)) == (3, [(4, "nudge")])


@pytest.mark.parametrize(("bound", "count"), [({"above": 2}, 0), ({"below": 3}, 1)])
def test_a_rule_can_spend_the_review_on_some_runs_and_a_revision_is_still_tested(project, bound, count):
    rules = [{"when": {"final": True, "step": bound, "review_passes": False}, "do": "nudge"}]
    run = play(project, FINDS, [work(WRONG), "Done.", *["No."] * count], rules=rules)
    assert (reviews(project), run.verdict and run.verdict.accepted) == (count, False if count else None)


def test_the_preset_sends_findings_back(project):
    rules = [{"name": "unverified", "when": {"step": 99}, "do": "nudge"}]
    run = play(project, FINDS, [work(WRONG), "Done.", work(RIGHT), "Fixed."], extends="review", rules=rules)
    assert ([each.rule for each in run.interventions], run.evidence.status) == (["review"], "accepted")


def test_a_model_reviews_through_the_shell_agent_in_the_sandbox_and_stops_at_the_cost_limit(
    project, monkeypatch
):
    monkeypatch.setenv("MY_PASSWORD", "hunter-two")
    prices = {"critic": {"input": 1000, "output": 1000}}
    with Provider([bash(f"env; {writes(FINDS)}"), "One fault.", *[bash("true")] * 50]) as provider:
        monkeypatch.setenv("OPENAI_BASE_URL", provider.openai_url)
        run = play(project, "openai:critic", [work(WRONG), "Done.", "No."], prices=prices)
        assert (review(run).status, run.cost > run.guard_tokens / 1000 > 0.5) == ("rejected", True)
        assert REQUEST["content"] in str(provider.model.seen[0]) and "+def discount" in str(
            provider.model.seen[0]
        )
        assert "hunter-two" not in str(provider.model.seen)

        run = play(project, "openai:critic", [work(RIGHT), "Done."], prices=prices, limits={"cost": 2})
    assert "cost limit" in review(run).reason and 2 < run.cost < 3


def test_a_registered_model_reviews_with_code_blocks(project):
    replies = iter([f"```bash\n{writes(FINDS)}\n```", "One fault."])
    register.model("critic")(lambda prompt: next(replies))
    assert review(play(project, "critic", [work(WRONG), "Done.", "No."])).status == "rejected"


def use_real(name, tmp_path, monkeypatch):
    (tmp_path / "agent").mkdir()
    agent = RealAgent(name, tmp_path / "agent")
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    for variable, value in agent.environment.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setenv("PATH", f"{os.path.dirname(agent.program)}:{os.environ['PATH']}")
    return agent


@pytest.mark.parametrize("name", ["claude", "codex"])
@offline
def test_the_users_own_program_reviews_in_a_copy_and_stops_at_the_cost_limit(
    name, project, tmp_path, monkeypatch
):
    agent = use_real(name, tmp_path, monkeypatch)
    spoil = agent.shell(f"echo spoiled > {project}/spoiled.txt")
    with Provider([spoil, agent.shell(writes(FINDS)), "test_floor: it goes below zero."]) as provider:
        agent.use(provider)
        run = play(project, name, [work(WRONG), "Done.", work(RIGHT), "Fixed."])
    assert review(run).summary.startswith("The reviewer proved 1 fault. Fixed:")
    assert run.guard_tokens > 1000 and not (project / "spoiled.txt").exists()

    prices = {"gpt-5": {"input": 0, "output": 0}, "critic": {"input": 0, "output": 1e6}}
    with Provider(lambda messages: agent.shell("sleep 0.3")) as provider:
        agent.use(provider)
        script = [work(WRONG), "Done."]
        run = play(project, f"{name}:critic", script, prices=prices, limits={"cost": 100})
    assert "cost limit" in review(run).reason and 100 <= run.cost < 250
