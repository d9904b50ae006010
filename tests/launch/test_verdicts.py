"""What `launch` says of the work when the agent exits, and its exit code."""

import io
import re

import needs
import pytest

from guardrail.testing import Provider, call

UNITTEST = ("--check", "python -m unittest")
KEYS = {"status", "verdict", "evidence", "policy", "steps", "tokens", "cost", "estimated", "saves", "runs"}
RUN_KEYS = {"run_id", "outcome", "steps", "tokens", "cost", "accepted", "evidence", "interventions", "held"}


def launch(shop, script, *options, agent=None):
    with Provider(script) as provider:
        words = agent or shop.agent
        return shop.guardrail("launch", "--openai-url", provider.openai_url, *options, "--", *words)


def bash(command):
    return call("bash", command=command)


def test_json_has_the_documented_keys_and_rejected_work_exits_1(shop):
    ran = launch(shop, [bash(shop.BAD), "Done.", "Done."], "--json")
    (run,) = ran.json["runs"]
    assert (set(ran.json), set(run)) == (KEYS, RUN_KEYS)
    assert (ran.code, ran.json["status"], ran.json["verdict"], run["accepted"]) == (1, 0, "rejected", False)
    assert "test_total" in ran.json["evidence"]["summary"]


@pytest.mark.parametrize("options", [[], ["--attempts", 1]])
def test_notices_stay_out_of_a_headless_agents_answer(shop, options):
    ran = launch(shop, [bash(shop.GOOD), "Done."], "--check", "no-such-program", *options)
    assert (ran.code, ran.out) == (3, "Done.\n")
    assert ran.err.count("guardrail: Unchecked.") == 1


def test_the_exit_code_covers_all_of_many_turns(shop):
    policy = shop.outside("policy.yaml", "extends: no-regressions\nturns: many")
    *python, program = shop.agent
    more = (
        'if reply["content"] == "Bye.": break\n        messages.append({"role": "user", "content": "More."})'
    )
    program = program.replace("break", f"{more}\n        continue")
    script = [bash(shop.BAD), "Done.", "It stays.", bash("echo '# A note.' >> shop.py"), "Bye."]
    ran = launch(shop, script, "--policy", policy, "--json", agent=[*python, program])
    assert (ran.code, ran.json["verdict"], len(ran.json["runs"])) == (1, "rejected", 1)
    assert ran.json["runs"][0]["evidence"]["status"] == "rejected"


def test_the_suite_runs_once_on_the_start_and_once_on_the_work_and_no_log_event_is_shown(shop, tmp_path):
    policy = shop.outside("policy.yaml", "extends: no-regressions\ncheck_sandbox: false")
    with Provider([]) as counter:  # a check in a copy can leave no other trace
        count = (
            f'python -c \'import urllib.request as u; u.urlopen("{counter.openai_url}", b"")\' 2>/dev/null'
        )
        check = shop.outside("check.sh", f"#!/bin/sh\n{count}\npython -m unittest -v")
        ran = launch(shop, [bash(shop.GOOD), "Done."], "--policy", policy, "--check", check)
    assert (ran.code, len(counter.requests)) == (0, 2)
    assert re.search(r"works: 1 pass.*Accepted\. ", ran.err, re.DOTALL)
    assert not re.search(r"guardrail\.[a-z]|Warning", ran.err)


@pytest.mark.parametrize(("limit", "outcome"), [("--policy", "step limit"), ("--max-cost", "cost limit")])
def test_work_that_a_limit_cut_short_is_checked_and_exits_1(shop, limit, outcome):
    value = shop.outside("p.yaml", "limits: {steps: 1}") if limit == "--policy" else "0.000001"
    ran = launch(shop, [bash(shop.BAD), bash("ls"), bash("ls"), "Done."], limit, value, *UNITTEST)
    assert ran.code == 1
    assert re.search(f"ended early: {outcome}.*Rejected.*test_total", ran.err, re.DOTALL)


def test_a_policy_that_asks_for_no_verdict_gives_none_and_a_limit_takes_the_model_from_the_requests(shop):
    ran = launch(shop, [bash(shop.BAD), "Done."], "--policy", "default", "--max-cost", 5, "--json")
    assert (ran.code, ran.json["verdict"], ran.json["runs"][0]["accepted"]) == (0, None, None)


def test_with_no_snapshots_the_runs_own_verdict_gives_the_exit_code(shop):
    rule = "{when: {final: true, check_passes: false}, times: 1, do: nudge}"
    policy = shop.outside("p.yaml", f"files: none\ncheck: exit 1\ncheck_sandbox: false\nrules: [{rule}]")
    ran = launch(shop, ["Done.", "Done."], "--policy", policy, "--json")
    assert (ran.code, ran.json["verdict"]) == (1, "rejected")


def test_where_no_sandbox_can_be_had_a_person_is_asked_once_and_a_script_gets_unchecked(shop, monkeypatch):
    needs.confine_by("", monkeypatch)
    words = "launch", "--no-proxy", "--", "sh", "-c", shop.GOOD
    alone = shop.guardrail(*words)
    assert (alone.code, "check_sandbox: false" in alone.err) == (3, True)
    monkeypatch.setattr("guardrail.cli.check.has_person", lambda: True)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
    first = shop.guardrail(*words)
    second = shop.guardrail(*words)
    assert [(ran.code, "[y/N]" in ran.err) for ran in (first, second)] == [(0, True), (0, False)]


def test_what_the_agent_changes_after_its_answer_is_checked_at_exit(shop):
    agent = ["sh", "-c", f'"$@"; {shop.BAD}', "sh", *shop.agent]
    ran = launch(shop, [bash(shop.GOOD), "Done."], *UNITTEST, "--json", agent=agent)
    assert (ran.code, ran.json["verdict"], ran.json["runs"][0]["accepted"]) == (1, "rejected", True)


@pytest.mark.parametrize(
    ("script", "check", "code", "verdict"),
    [
        ("GOOD", "python -m unittest", 0, "accepted"),
        ("BAD", "python -m unittest", 1, "rejected"),
        ("GOOD", "false", 3, "unchecked"),
        ("true", "python -m unittest", 0, "unchanged"),
        ("touch a.py; exit 7", "true", 7, "accepted"),
    ],
)
def test_with_no_proxy_the_work_is_checked_at_exit(shop, script, check, code, verdict):
    command = f'test "$OPENAI_BASE_URL" = http://127.0.0.1:9/v1 && {getattr(shop, script, script)}'
    ran = shop.guardrail("launch", "--no-proxy", "--json", "--check", check, "--", "sh", "-c", command)
    assert (ran.code, ran.json["verdict"], ran.json["cost"]) == (code, verdict, None)


@pytest.mark.parametrize(("policy", "is_told"), [("retry", True), ("no-regressions", False)])
def test_with_no_proxy_a_policy_that_would_retry_says_that_it_cannot(shop, policy, is_told):
    ran = shop.guardrail("launch", "--no-proxy", "--policy", policy, *UNITTEST, "--", "true")
    assert ("undoes and retries nothing" in ran.err) == is_told


def test_with_no_tests_only_a_plain_launch_keeps_the_agents_exit_code(shop):
    shop.shell("git rm -q test_shop.py Makefile")
    plain = launch(shop, [bash(shop.GOOD), "Done."])
    asked = launch(shop, [bash(shop.GOOD), "Done."], "--policy", "no-regressions")
    assert (plain.code, plain.out, asked.code) == (0, "Done.\n", 3)
    assert "No tests were found" in plain.err


def test_an_interactive_session_keeps_the_agents_exit_code_and_is_told_the_verdict(shop):
    claude = shop.outside("claude", f"#!/bin/sh\n{shop.BAD}")
    ran = shop.guardrail("launch", "--no-proxy", *UNITTEST, "--", claude)
    assert ran.code == 0
    assert re.search("works: 1 pass.*Rejected.*test_total", ran.err, re.DOTALL)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--no-proxy", "--max-cost", "1"], "cost needs the proxy"),
        (["--no-proxy", "--journal", "runs"], "--journal needs the proxy"),
        (["--no-proxy", "--judge", "codex"], "--task"),
        (["--max-cost", "0"], "above 0"),
        (["--max-cost", "1", "--reviewer", "{command: cat}"], "cost"),
        (["--attempts", "2"], 'interactive.*claude -p "TASK"'),
        (["--patch", "../a.patch"], "interactive"),
        (["--patch", "absent/a.patch"], "folder does not exist"),
    ],
)
def test_what_cannot_work_is_refused_before_the_agent_starts(shop, options, cause):
    ran = shop.guardrail("launch", *options, "--", shop.outside("claude", "#!/bin/sh\ntouch started"))
    assert ran.code == 2
    assert re.search(cause, ran.err)
    assert shop.shell("git status --porcelain") == ""


def test_an_empty_folder_is_no_change_and_so_no_accepted_work(shop):
    ran = shop.guardrail("launch", "--no-proxy", "--json", "--", "mkdir", "reports")
    assert (ran.code, ran.json["verdict"]) == (0, "unchanged")


@pytest.mark.parametrize(("edit", "verdict"), [("true", "unchanged"), ("echo > shop.py", "rejected")])
def test_at_exit_a_checkout_of_older_commits_is_no_regression_but_an_edit_on_them_is(shop, edit, verdict):
    shop.shell("git branch release && cp test_shop.py test_more.py && git add -A && git commit -qm More")
    ran = shop.guardrail("launch", "--no-proxy", "--json", "--", "sh", "-c", f"git checkout release; {edit}")
    assert ran.json["verdict"] == verdict
    assert "test_more" not in ran.out


@pytest.mark.parametrize(
    ("rules", "checks"),
    [
        ("[{when: {final: true, alarm: true, review_passes: false}, do: nudge}]", ["tests"]),
        ("[]", ["tests", "review"]),
    ],
    ids=["a rule keeps it for risky work", "no rule names it"],
)
def test_a_policys_reviewer_is_spent_unless_its_rule_holds_it_back(shop, rules, checks):
    policy = shop.outside("p.yaml", f"reviewer: {{command: cat}}\nrules: {rules}")
    ran = launch(shop, [bash(shop.GOOD), "Done."], "--policy", policy, "--json")
    assert (ran.code, [check["name"] for check in ran.json["evidence"]["checks"]]) == (0, checks)
