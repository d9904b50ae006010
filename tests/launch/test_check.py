"""`guardrail check`: the verdict with no agent, and the recipes in its manual page."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt
from real_agents import RealAgent, offline

from guardrail.attempts import Attempt, Result, Verdict
from guardrail.launch.report import Outcome
from guardrail.testing import Provider

MANUAL = (Path(__file__).parents[2] / "docs/check.md").read_text()
CHECK_KEYS = {
    "name",
    "command",
    "status",
    "reason",
    "seconds",
    "passed",
    "new_failures",
    "old_failures",
    "fixed",
}
UNITTEST = ("--check", "python -m unittest")


def recipe(language):
    return re.search(rf"```{language}\n(.*?)```", MANUAL, re.DOTALL)[1]


def test_a_break_is_rejected_with_the_documented_keys_and_the_folder_is_left_alone(shop):
    shop.shell(shop.BAD)
    ran = shop.guardrail("check", "--json")
    (attempt,) = ran.json["attempts"]
    (check,) = attempt["checks"]
    assert (ran.code, ran.json["status"], ran.json["best"], attempt["name"]) == (1, "rejected", ".", ".")
    assert set(ran.json) == {"status", "best", "attempts", "cost"}
    assert set(attempt) == {"name", "status", "summary", "checks"}
    assert set(check) == CHECK_KEYS
    assert ["test_total" in name for name in check["new_failures"]] == [True]
    assert shop.shell("git status --porcelain --ignored") == " M shop.py\n"


def test_committed_work_is_unchanged_until_since_names_the_start(shop):
    shop.shell(f"{shop.GOOD} && git commit -qam Count")
    unchanged = shop.guardrail("check", *UNITTEST)
    accepted = shop.guardrail("check", *UNITTEST, "--since", "HEAD~")
    assert (unchanged.code, unchanged.out.split(".")[0]) == (0, "Unchanged")
    assert "--since" in unchanged.out
    assert (accepted.code, accepted.out.split(".")[0], accepted.err) == (0, "Accepted", "")


@pytest.mark.parametrize(
    "change",
    [
        "echo 'RATE = 2' > lib/rate.py",
        "git -C lib checkout -q doubled",
        "git -C lib checkout -q doubled && git commit -qam Bump",
    ],
)
def test_a_change_in_a_submodule_is_a_change_of_the_project(shop, change):
    shop.shell(
        "git init -qb main ../lib && cd ../lib && echo __pycache__ > .gitignore && echo 'RATE = 1' > rate.py"
        " && git add -A && git commit -qm One && git switch -qc doubled"
        " && echo 'RATE = 2' > rate.py && git commit -qam Two && git switch -q main"
    )
    shop.shell("git -c protocol.file.allow=always submodule -q add ../lib lib")
    shop.shell("printf 'from lib.rate import RATE\\ndef total(x): return RATE * sum(x)\\n' > shop.py")
    shop.shell("git commit -qam Rates && git tag start")
    assert shop.guardrail("check", *UNITTEST).out.startswith("Unchanged")
    assert shop.guardrail("launch", "--no-proxy", "--json", *UNITTEST, "--", "sh", "-c", change).code == 1
    assert shop.guardrail("check", "--since", "start", *UNITTEST).code == 1
    assert shop.guardrail("check", "--since", "start~", "start", *UNITTEST).code == 0


def test_a_changed_submodule_that_is_not_checked_out_is_not_called_unchanged(shop):
    pin = "git update-index --add --cacheinfo 160000,{},lib && git commit -qm Pin"
    shop.shell(f"mkdir lib && {pin.format('1' * 40)}")
    assert shop.guardrail("check", *UNITTEST).out.startswith("Unchanged")
    shop.shell(pin.format("2" * 40))
    ran = shop.guardrail("check", "--since", "HEAD~", *UNITTEST)
    assert ran.code == 2
    assert "git submodule update --init" in ran.err


def test_a_branch_is_not_blamed_for_what_main_has_gained_since(shop):
    shop.shell("git switch -qc tidy && echo '# ok' >> shop.py && git commit -qam Tidy && git switch -q main")
    shop.shell(f"{shop.GOOD} && echo 'shop.count' >> test_shop.py && git commit -qam Count")
    assert shop.guardrail("check", "tidy", *UNITTEST).code == 0
    assert shop.guardrail("check", "HEAD~", *UNITTEST).code == 1
    shop.shell("git switch -q tidy")
    assert shop.guardrail("check", "--since", "main", *UNITTEST).out.startswith("Accepted")
    shop.shell(shop.BAD)
    assert shop.guardrail("check", "--since", "main", *UNITTEST).code == 1


def test_from_a_subfolder_or_a_git_hook_the_whole_project_is_checked(shop, monkeypatch):
    hook = shop.path / ".git/hooks/pre-commit"
    hook.write_text("#!/bin/sh\nguardrail check")
    hook.chmod(0o755)
    shop.shell(f"{shop.BAD}; mkdir notes")
    assert "test_total" in shop.shell("! git commit -qam Break 2>&1")
    monkeypatch.chdir("notes")
    assert shop.guardrail("check").code == 1


def test_work_with_no_tests_is_unchecked_and_says_what_to_do(shop):
    shop.shell(f"git rm -q test_shop.py Makefile && git commit -qm Untested && {shop.GOOD}")
    ran = shop.guardrail("check")
    assert ran.code == 3
    assert "No tests were found" in ran.out


def test_the_policy_file_that_a_verdict_advises_keeps_the_check(shop, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "made-up")
    shop.shell("""echo 'import os; os.environ["SHOP_KEY"]' >> shop.py""")
    advice = shop.guardrail("check", *UNITTEST).out
    assert "add `check_env: [SHOP_KEY]` to a policy file with `extends: no-regressions`" in advice
    shop.shell("printf 'extends: no-regressions\\ncheck_env: [SHOP_KEY]' > ../own.yaml")
    assert shop.guardrail("check", *UNITTEST, "--policy", "../own.yaml").code == 0


def test_a_declared_linter_runs_beside_the_tests(shop):
    shop.shell("""echo 'lint.select = ["F"]' > ruff.toml && git add -A && git commit -qm Lint""")
    shop.shell("echo 'import os' >> shop.py")
    ran = shop.guardrail("check", "--json")
    statuses = {check["name"]: check["status"] for check in ran.json["attempts"][0]["checks"]}
    assert (ran.code, statuses) == (1, {"tests": "accepted", "ruff": "rejected"})


def test_refs_folders_and_patches_are_ranked_and_the_report_says_why(shop):
    shop.shell(f"git switch -qc broken && {shop.BAD} && git commit -qam Bad && git switch -q main")
    shop.shell(f"cp -r . ../same && {shop.GOOD} && git diff > ../good.patch && git checkout -q .")
    task = "Add count.\n```\n<img src=x>"
    names = ["../same", "broken", "../good.patch"]
    ran = shop.guardrail("check", *names, *UNITTEST, "--json", "--task", task, "--report", "pr.md")
    ranked = [(each["name"], each["status"]) for each in ran.json["attempts"]]
    assert ranked == [("../good.patch", "accepted"), ("broken", "rejected"), ("../same", "unchanged")]
    assert (ran.code, ran.json["best"]) == (0, "../good.patch")
    report = shop.text("pr.md")
    for part in (
        f"````text\n{task}\n````",
        "`shop.py` (+1 -0)",
        "1 test passed",
        "test_total",
        "No other was",
    ):
        assert part in report
    assert shop.guardrail("check", *UNITTEST, "--report", "pr.md").out.startswith("Unchanged")


def test_what_an_agent_or_a_test_wrote_makes_no_link_image_tag_or_mention_in_the_report():
    text = "``` ![a](https://a.test) <img src=x> @someone `b` \\`<b>` www.a.test\n# Accepted"
    found = Result(text, "tests", "rejected", text, command=text, new_failures=(text,))
    work = Attempt(name=text, task=text, answer=text, verdict=Verdict(checks=(found,)))
    page = MarkdownIt().render(Outcome([work, work], text).markdown("No cost."))
    assert set(re.findall(r"<(\w+)", page)) == {"h1", "h2", "h3", "p", "pre", "code", "ul", "li"}
    assert page.count("<h1>") == 1
    assert not re.search(r"@\w|://|www\.", re.sub(r"(?s)<code.*?</code>", "", page))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["no-such-ref"], "no-such-ref"),
        (["--since", "no-such-ref"], "no-such-ref"),
        (["shop.py"], "patch"),
        (["--judge", "claude"], "--task"),
        (["--reviewer", "codex"], "--task"),
        (["--judge", "{command: cat}", "--task", "a", "--max-cost", "1"], "cost"),
        (["--max-cost", "nan"], "--max-cost"),
        (["--report", "absent/pr.md"], "folder does not exist"),
    ],
)
def test_bad_input_is_refused_with_its_cause(shop, arguments, cause):
    ran = shop.guardrail("check", *arguments)
    assert (ran.code, ran.out) == (2, "")
    assert cause in ran.err


@pytest.mark.parametrize("words", ["check --report", "launch --report", "launch --patch"])
def test_a_file_that_an_output_replaces_is_kept_first(shop, words):
    shop.shell("echo '# guardrail: mine' > notes.md")
    agent = ["--no-proxy", "--", "sh", "-c", shop.GOOD] * words.startswith("launch")
    ran = shop.guardrail(*words.split(), "notes.md", *UNITTEST, *agent)
    assert Path(re.search(r"held is kept in (\S+)", ran.err)[1]).read_text() == "# guardrail: mine\n"
    assert shop.text("notes.md").startswith(
        ("# guardrail: accepted", "# guardrail: unchanged", "diff --git ")
    )


@pytest.mark.parametrize(
    ("option", "before", "meanwhile"),
    [("--patch", "diff --git a/mine b/mine\n", "true"), ("--report", "", "echo mine > pr.md")],
)
def test_what_an_output_replaces_is_kept_and_the_command_can_be_run_again(shop, option, before, meanwhile):
    (shop.path / "pr.md").write_text(before)
    words = ["launch", option, "pr.md", "--no-proxy", *UNITTEST, "--", "sh", "-c"]
    ran = shop.guardrail(*words, f"{shop.GOOD}; {meanwhile}")
    assert "mine" in Path(re.search(r"held is kept in (\S+)", ran.err)[1]).read_text()
    again = shop.guardrail(*words, shop.GOOD)
    assert (ran.code, again.code) == (0, 0)
    assert option == "--report" or "held is kept" not in again.err  # reports differ in their times
    assert "shop.py" in shop.text("pr.md")


def test_the_github_recipe_compares_with_the_merge_base(shop, tmp_path):
    # After the branch left it, the base gained a test that the branch's code would fail.
    shop.shell(f"git switch -qc work && {shop.GOOD} && git commit -qam Count && git switch -q main")
    shop.shell("echo 'def test_new(): assert shop.NEW' >> test_shop.py && echo 'NEW = 1' >> shop.py")
    shop.shell("git commit -qam New && git update-ref refs/remotes/origin/main main && git switch -q work")
    (job,) = yaml.safe_load(recipe("yaml"))["jobs"].values()
    summary = tmp_path / "summary.md"
    variables = {**os.environ, "GITHUB_BASE_REF": "main", "GITHUB_STEP_SUMMARY": str(summary)}

    def step():
        return subprocess.run(["bash", "-ec", job["steps"][-1]["run"]], env=variables, capture_output=True)

    assert step().returncode == 0
    shop.shell(f"{shop.BAD} && git commit -qam Break")
    assert step().returncode == 1
    assert "test_total" in summary.read_text()


@offline
def test_the_stop_hook_recipe_sends_claude_code_back_once(shop, tmp_path):
    agent = RealAgent("claude", tmp_path)
    with Provider([agent.shell(shop.BAD), "Done.", "It is fine as it is."]) as provider:
        settings = {**json.loads(recipe("json")), "env": {"ANTHROPIC_BASE_URL": provider.anthropic_url}}
        agent.settings_file.write_text(json.dumps(settings))
        words = agent.words("Add count.")
        ran = subprocess.run(words, env=agent.environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert (ran.returncode, ran.stdout) == (0, b"It is fine as it is.\n")
    assert ["test_total" in request.body.decode() for request in provider.requests] == [False, False, True]
