"""`launch --attempts`: copies of a headless agent at once, of which the best is reviewed and installed."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from guardrail.launch import attempts
from guardrail.testing import Provider, call
from guardrail.trajectory.readers import read_runs
from guardrail.workspace import copies

UNITTEST = ("--check", "python -m unittest")
LAUNCH = [sys.executable, "-m", "guardrail", "launch"]
REVIEWER = """#!/bin/sh
cat > test_review.py <<END
import unittest, shop
class Review(unittest.TestCase):
    def test_count_of_none(self):
        self.assertEqual(shop.count(None), 0)
END
echo 'def count(prices): return len(prices or [])' >> shop.py
"""
FIX = "echo 'def count(prices): return len(prices or ())' >> shop.py"


def by_attempt(*commands):
    """A shell agent that runs the command with its attempt's number."""
    cases = "".join(f"{number}) {command};; " for number, command in enumerate(commands, 1))
    return ["--", "sh", "-c", f"case $GUARDRAIL_ATTEMPT in {cases}esac"]


def model(commands, on_findings=("Nothing to add.",)):
    """Each attempt runs its command and answers. Told of the review's finding, it plays `on_findings`."""
    revision = iter(on_findings)

    def reply(messages):
        if "test_count_of_none" in json.dumps(messages):
            return next(revision)
        number = int(messages[0]["content"].split()[1])
        if len(messages) == 2:
            return call("bash", command=commands[number])
        return f"Attempt {number} is done."

    return Provider(reply)


def launch(shop, provider, *options, task=("Add count.",)):
    with provider:
        return shop.guardrail(
            "launch", "--openai-url", provider.openai_url, *options, "--", *shop.agent, *task
        )


def ranking(ran):
    return [(each["name"], each["status"]) for each in ran.json["attempts"]]


def test_attempts_run_at_once_and_the_best_lands_with_its_commit_and_can_be_undone(shop):
    all_began = threading.Barrier(3, timeout=60)
    provider = model({1: shop.BAD, 2: f"{shop.GOOD}; git commit -qam Count", 3: "true"})
    reply = provider.model.reply
    provider.model.reply = lambda messages, api: (
        len(messages) == 2 and all_began.wait(),
        reply(messages, api),
    )[1]
    before = shop.text()
    ran = launch(shop, provider, "--attempts", 3, *UNITTEST, "--json", "--report", "../pr.md")

    assert ranking(ran) == [("2", "accepted"), ("1", "rejected"), ("3", "unchanged")]
    assert (ran.code, ran.json["status"], ran.json["verdict"], ran.json["best"]) == (0, 0, "accepted", "2")
    assert {"best", "attempts", "patches"} < set(ran.json)
    assert ("Attempt 2 is done." in ran.err, "Attempt 1 is done." in ran.err) == (True, False)
    assert shop.shell("git log --format=%s; git status --porcelain") == "Count\nStart\n"
    assert all(part in shop.text("../pr.md") for part in ("Add count.", "Attempt 2 is done.", "API prices"))

    assert shop.guardrail("undo", *ran.json["saves"]).code == 0
    assert (shop.text(), shop.shell("git log --format=%s")) == (before, "Start\n")
    shop.shell(f"git apply {ran.json['patches']['1']}")
    assert "total" not in shop.text()


@pytest.mark.parametrize("text", [True, False], ids=["with text", "numbers only"])
def test_each_attempts_journal_holds_all_the_attempts_and_why_one_won(shop, text):
    options = "--policy", shop.outside("p.yaml", f"journal_text: {text}"), "--journal", "../journals"
    ran = launch(shop, model({1: shop.BAD, 2: shop.GOOD}), "--attempts", 2, *UNITTEST, *options)
    assert "guardrail view ../journals" in ran.err
    loser, winner = sorted(read_runs("../journals"), key=lambda run: run.tags["attempt"])
    assert (loser.guarded.verdict.status, winner.guarded.verdict.status) == ("rejected", "accepted")
    result = loser.guarded.launch
    assert [(each.name, each.run_ids) for each in result.attempts] == [
        ("2", (winner.run_id,)),
        ("1", (loser.run_id,)),
    ]
    if text:
        assert result.why == "No other was accepted."
        assert ["-def total" in each.patch for each in result.attempts] == [False, True]
    else:
        assert "total" not in repr(result)


def test_the_check_after_a_stopped_agent_has_exited_is_in_its_journal(shop):
    options = "--policy", shop.outside("p.yaml", "limits: {steps: 1}"), "--journal", "../journals"
    launch(shop, model({0: shop.BAD}), *UNITTEST, *options)
    (run,) = read_runs("../journals")
    assert run.guarded.verdict.checks[0].new_failures == ("test_shop.Shop.test_total",)


def test_a_rejected_winner_lands_and_fails_the_job(shop):
    ran = shop.guardrail("launch", "--attempts", 2, "--no-proxy", *UNITTEST, *by_attempt("true", shop.BAD))
    assert ran.code == 1
    assert "total" not in shop.text()
    assert "guardrail undo " in ran.err


@pytest.mark.parametrize(("command", "code"), [("true", 3), ("touch a.py; exit 7", 7)])
def test_nothing_lands_if_no_attempt_changes_a_file_or_finishes(shop, command, code):
    ran = shop.guardrail("launch", "--attempts", 2, "--no-proxy", *UNITTEST, *by_attempt(command, command))
    assert (ran.code, shop.shell("git status --porcelain")) == (code, "")


def test_patch_writes_the_change_and_leaves_the_folder_alone(shop):
    agent = by_attempt(f"{shop.GOOD}; printf '\\0\\377' > logo.bin")
    ran = shop.guardrail("launch", "--patch", "best.patch", "--no-proxy", *UNITTEST, *agent)
    assert (ran.code, shop.shell("git status --porcelain")) == (0, "?? best.patch\n")
    shop.shell("git apply best.patch")
    assert ("count" in shop.text(), Path("logo.bin").read_bytes()) == (True, b"\0\377")


@pytest.mark.parametrize("has_limit", [True, False])
def test_an_attempt_that_crashes_or_hangs_loses(shop, monkeypatch, has_limit):
    policy = shop.outside("p.yaml", "limits: {minutes: 0.15}" if has_limit else "rules: []")
    if not has_limit:
        monkeypatch.setattr(attempts, "SHORTEST_SILENCE", 1)
    agent = by_attempt(f"{shop.GOOD}; echo No credit >&2; exit 2", f"{shop.GOOD}; sleep 600", "touch a.py")
    ran = shop.guardrail("launch", "--attempts", 3, "--policy", policy, *UNITTEST, "--json", *agent)
    assert (ran.code, ranking(ran)) == (0, [("3", "accepted"), ("1", "rejected"), ("2", "rejected")])
    assert "No credit" in ran.json["attempts"][1]["summary"]
    assert "was ended" in ran.json["attempts"][2]["summary"]


def test_the_attempts_share_one_limit_on_cost(shop):
    prices = "prices: {gpt-5: {input: 0, output: 1000}}"  # some five cents a step
    provider = Provider(lambda messages: call("bash", command=f"touch {len(messages)}.txt"))
    options = "--attempts", 3, "--max-cost", 0.5, "--policy", shop.outside("p.yaml", prices), "--json"
    ran = launch(shop, provider, *options, *UNITTEST)
    step = ran.json["cost"] / ran.json["steps"]
    assert {run["outcome"] for run in ran.json["runs"]} == {"cost limit"}
    assert 0.5 <= ran.json["cost"] < 0.5 + 3.1 * step
    assert ran.code == 1


def test_the_judge_chooses_among_attempts_that_the_checks_accept(shop):
    script = """#!/usr/bin/env python3
import sys
first, found, second = sys.stdin.read().partition("Attempt 2. Its changes")
print(f"It handles None.\\nBEST: {2 if 'or ()' in second else 1}" if found else "VERDICT: accept")
"""
    judge = json.dumps({"command": str(shop.outside("judge", script))})
    options = "--attempts", 3, "--no-proxy", "--judge", judge, "--task", "Add count."
    ran = shop.guardrail("launch", *options, *UNITTEST, *by_attempt(shop.GOOD, shop.GOOD, FIX))
    assert "The best is attempt 3. The judge chose it. It handles None." in ran.err
    assert "or ()" in shop.text()


@pytest.mark.parametrize(
    ("revision", "task", "code", "state", "kept"),
    [
        ([call("bash", command=FIX), "Fixed."], ["Add count."], 0, "Fixed", "or ()"),
        ([call("bash", command=FIX), "Fixed."], [], 0, "Fixed", "or ()"),
        (["DISPUTE test_count_of_none: None is not a list."], ["Add count."], 0, "Disputed", "len(prices)"),
        (
            [call("bash", command=FIX.replace(">>", ">")), "Fixed.", "Fixed."],
            ["Add count."],
            1,
            "Failing",
            "total",
        ),
    ],
    ids=["fixed", "fixed, with the task in no argument", "disputed", "the revision breaks a test"],
)
def test_only_the_winner_is_reviewed_and_it_is_revised_once(
    shop, monkeypatch, revision, task, code, state, kept
):
    monkeypatch.setattr("guardrail.verdicts.proof.ROUNDS", 1)  # flaky findings have tests of their own
    reviewer = json.dumps({"command": str(shop.outside("reviewer", REVIEWER))})
    policy = "--policy", "no-regressions", "--reviewer", reviewer, "--report", "../pr.md"
    ran = launch(
        shop, model({1: shop.BAD, 2: shop.GOOD}, revision), "--attempts", 2, *policy, "--json", task=task
    )
    reviewed = [any(check["name"] == "review" for check in each["checks"]) for each in ran.json["attempts"]]
    assert (ran.code, ran.json["best"], reviewed, len(ran.json["runs"])) == (code, "2", [True, False], 3)
    assert f"**{state}:**" in shop.text("../pr.md")
    assert kept in shop.text()
    assert shop.shell("git status --porcelain") == " M shop.py\n"


@pytest.mark.parametrize(
    ("condition", "is_reviewed"),
    [
        ({"risk": {"above": 0.999}}, False),
        ({"risk": {"below": 0.999}}, True),
        ({"context_tokens": {"above": 100_000}}, False),
        ({"attempt": {"above": 1}}, False),
        ({"cost": {"below": 1}}, True),
    ],
)
def test_a_rule_can_spend_the_reviewer_only_on_some_winners(shop, condition, is_reviewed):
    rule = {"when": {"final": True, **condition, "review_passes": False}, "do": "nudge"}
    policy = {"reviewer": {"command": "true"}, "check": "true", "rules": [rule]}
    options = "--attempts", 1, "--policy", shop.outside("risky.yaml", json.dumps(policy)), "--json"
    checks = launch(shop, model({1: shop.GOOD}), *options).json["evidence"]["checks"]
    assert any(check["name"] == "review" for check in checks) == is_reviewed


@pytest.mark.parametrize(("first", "best", "count"), [("BAD", "2", 3), ("GOOD", "0", 1)])
def test_a_policys_parallel_fork_starts_whole_attempts_when_its_rule_fires(shop, first, best, count):
    fork = "fork: {parallel: true, from: start, branches: 2}"
    rule = f"{{when: {{final: true, regression: true}}, do: {{{fork}}}}}"
    policy = shop.outside("p.yaml", f"check: python -m unittest\nrules: [{rule}]")
    provider = model({0: getattr(shop, first), 1: shop.BAD, 2: shop.GOOD})
    ran = launch(shop, provider, "--policy", policy, "--json")
    assert (ran.code, ran.json["best"], len(ran.json["attempts"])) == (0, best, count)
    assert shop.text().count("def ") == 2


def test_an_edit_of_the_persons_that_conflicts_with_the_winner_is_kept(shop):
    def reply(messages):
        (shop.path / "shop.py").write_text("mine\n")
        return call("bash", command="sed -i s/prices/items/g shop.py") if len(messages) == 2 else "Done."

    ran = launch(shop, Provider(reply), "--attempts", 1, *UNITTEST)
    assert (ran.code, shop.text()) == (2, "mine\n")
    assert "Nothing was installed" in ran.err
    assert "Attempt 1 is kept as a patch" in ran.err


def test_each_attempt_gets_the_piped_input(shop):
    words = [
        *LAUNCH,
        "--attempts",
        "2",
        "--no-proxy",
        "--check",
        "true",
        *by_attempt("cat; exit 1", "tee a.py"),
    ]
    ran = subprocess.run(words, input="x = 1\n", capture_output=True, text=True)
    assert (ran.returncode, ran.stdout, shop.text("a.py")) == (0, "x = 1\n", "x = 1\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_terminal_shows_progress_and_a_signal_leaves_no_change_and_no_process(shop, number):
    def sleepers():
        with suppress(psutil.NoSuchProcess):
            return sum(each.name() == "sleep" for each in psutil.Process(launcher.pid).children(True))

    screen, terminal = pty.openpty()
    with model(dict.fromkeys([1, 2], f"{shop.GOOD}; setsid sleep 600 & sleep 600")) as provider:
        words = [*LAUNCH, "--attempts", "2", "--openai-url", provider.openai_url, "--", *shop.agent]
        launcher = subprocess.Popen(words, stderr=terminal, env={**os.environ, "TERM": "xterm"})
        os.close(terminal)
        try:
            shown = b""
            while not re.search(rb"Attempt 2: working.*risk \d+%, \$", shown) or sleepers() != 4:
                shown = shown[-1000:] + os.read(screen, 10_000)
            started = psutil.Process(launcher.pid).children(True)
            launcher.send_signal(number)
            with suppress(OSError):
                while os.read(screen, 10_000):
                    pass
            launcher.wait(60)
        finally:
            launcher.kill()
            os.close(screen)
    deadline = time.monotonic() + 30
    while alive := [each for each in started if each.is_running() and each.status() != "zombie"]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)
    assert launcher.returncode
    assert shop.shell("git status --porcelain --ignored") == ""


def test_with_no_tests_a_policys_judge_gives_the_verdict_and_each_attempt_and_the_patch_are_named(shop):
    shop.shell("git rm -q test_shop.py Makefile")
    policy = shop.outside("p.yaml", "judge: {command: 'echo VERDICT: accept'}")
    options = (
        "--attempts",
        2,
        "--no-proxy",
        "--policy",
        policy,
        "--task",
        "Add count.",
        "--patch",
        "../a.patch",
    )
    ran = shop.guardrail("launch", *options, *by_attempt(shop.GOOD, "exit 1"))
    assert ran.code == 0
    assert all(text in ran.err for text in ("Attempt 1: ", "Attempt 2: failed", "change to ../a.patch"))


def test_with_no_proxy_an_attempt_is_checked_with_what_it_installed(shop):
    shop.shell("mkdir deps && touch deps/__init__.py && echo deps >> .gitignore && git commit -qam Deps")
    use = "echo 'import deps.money' >> shop.py"
    agents = by_attempt(use, f"touch deps/money.py && {use}")
    ran = shop.guardrail("launch", "--no-proxy", "--attempts", "2", "--json", *UNITTEST, *agents)
    statuses = [(each["name"], each["status"]) for each in ran.json["attempts"]]
    assert statuses == [("2", "accepted"), ("1", "rejected")]
    assert "deps/money.py" in ran.err


def test_an_attempt_that_upgrades_a_package_is_checked_against_its_own_copy(shop):
    packages = ".venv/lib/python3/site-packages"
    shop.shell(
        f"{sys.executable} -m venv --without-pip .venv && mkdir -p {packages}/money-1.0.dist-info && "
        "echo money==1.0 > requirements.txt && git add requirements.txt && git commit -qm Money"
    )
    ask = "echo money==2.0 > requirements.txt"
    install = f"rmdir {packages}/money-1.0.dist-info && mkdir {packages}/money-2.0.dist-info"
    agents = by_attempt(ask, f"{ask} && {install}")
    ran = shop.guardrail("launch", "--no-proxy", "--attempts", "2", "--json", *agents)
    statuses = [(each["name"], each["status"]) for each in ran.json["attempts"]]
    assert statuses == [("2", "accepted"), ("1", "unchecked")]


@pytest.mark.parametrize(
    ("place", "lines"),
    [
        (".venv", ""),
        (".venv", "check_sandbox: false"),
        (".venv", "check_sandbox: false\nfiles: none"),
        ("../shop-venv", ""),
    ],
)
def test_the_guard_of_an_attempt_checks_in_the_projects_environment(shop, monkeypatch, place, lines):
    rules = "rules: [{when: {final: true, check_passes: false}, times: 1, do: nudge}]"
    policy = shop.outside("policy.yaml", f"check: auto\n{rules}\n{lines}")
    monkeypatch.setattr(copies, "COPIED", (1, 1))  # so `.venv` is an overlay
    shop.shell(f"{sys.executable} -m venv --without-pip {place}")
    (packages,) = Path(place).glob("lib/*/site-packages")
    (packages / "money.py").touch()
    shop.shell("echo .venv >> .gitignore && echo import money >> shop.py && git commit -qam Money")
    provider = model({1: shop.GOOD})
    ran = launch(shop, provider, "--attempts", "1", "--json", "--policy", policy)
    assert ranking(ran) == [("1", "accepted")]
    assert len(provider.requests) == 2  # it was not sent back


def test_an_environment_that_an_attempt_makes_outranks_the_projects(shop):
    shop.shell(f"{sys.executable} -m venv --without-pip ../shop-venv")
    shop.shell("echo .venv >> .gitignore && git commit -qam Ignore")
    install = f"{sys.executable} -m venv --without-pip .venv && touch $(echo .venv/lib/*/site-*)/money.py"
    provider = model({1: f"{install} && echo import money >> shop.py"})
    assert ranking(launch(shop, provider, "--attempts", "1", "--json")) == [("1", "accepted")]


def test_what_the_winner_built_is_named_by_its_folder(shop):
    shop.shell("echo out/ >> .gitignore && git commit -qam Ignore")
    build = f"{shop.GOOD} && mkdir out && cd out && touch a.o b.o c.o d.o e.o f.o"
    ran = shop.guardrail("launch", "--no-proxy", "--attempts", "1", *UNITTEST, "--", "sh", "-c", build)
    assert "left-out files of the winning branch: out." in ran.err


def test_an_attempt_whose_new_code_would_stay_in_its_copy_loses(shop):
    shop.shell("echo lib/ >> .gitignore && git commit -qam Ignore")
    add = "mkdir {0} && touch {0}/money.py && echo 'import {0}.money' >> shop.py"
    agents = by_attempt(add.format("lib"), add.format("parts"))
    ran = shop.guardrail("launch", "--no-proxy", "--attempts", "2", "--json", *UNITTEST, *agents)
    statuses = [(each["name"], each["status"]) for each in ran.json["attempts"]]
    assert statuses == [("2", "accepted"), ("1", "unchecked")]
