"""The real programs under `guardrail launch`, with a scripted model."""

import itertools
import json
import os

import pytest
from real_agents import RealAgent, offline

from guardrail.testing import Provider, Reply, call

EVERYTHING = """
check: grep -q good work.txt
budget: {interventions: 10, extra_steps: 100}
rules:
  - {name: greet, when: {step: 1}, do: {nudge: {text: Mind the tests.}}}
  - {name: trim, when: {step: 2}, do: {edit_context: {mask_outputs: true, keep_last: 1}}}
  - {name: back, when: {step: 3}, do: {rollback: {to: 1}}}
  - {name: again, when: {final: true, check_passes: false, attempt: 1}, do: {retry: {model: strong}}}
  - {name: split, when: {step: 5}, do: {fork: {branches: 2, from: here, steps: end, select: check}}}
"""


@pytest.fixture
def agent(request, tmp_path):
    return RealAgent(request.param, tmp_path)


def uses(*names):
    return pytest.mark.parametrize("agent", names, indirect=True)


def scripted(steps, is_other=lambda request: None):
    """A provider that plays `steps` in turn. `is_other` may answer a request out of turn."""
    steps, asked = iter(steps), []

    def answer(messages):
        request = next(r for r in reversed(provider.requests) if messages in r.json.values())
        if "title generator" in json.dumps(messages[0]):
            return "A title"
        if other := is_other(request):
            return other
        asked.append(request)
        return next(steps)

    provider = Provider(answer)
    provider.steps = asked
    return provider


def holds(request, text):
    return text in request.body.decode()


def files(agent):
    return {path.name: path.read_text() for path in agent.project.glob("*.txt")}


@uses("claude", "codex", "opencode")
@offline
def test_every_intervention_and_then_a_limit_in_the_resumed_session(agent, tmp_path):
    (tmp_path / "all.yaml").write_text(EVERYTHING)
    (tmp_path / "limit.yaml").write_text("limits: {steps: 2}\nrules: []")
    (agent.project / "mine.txt").write_text("mine")
    shell = agent.shell
    steps = [
        shell("seq 1000 1400"),
        shell("echo first-try > work.txt"),
        shell("echo wrong-turn > stray.txt"),
        "It is finished, I think.",
        Reply(thinking="Start afresh.", calls=[shell("echo base > base.txt")]),
        shell("echo poor > work.txt; echo losing-branch > loser.txt"),
        "The first branch is done.",
        shell("echo good > work.txt"),
        "The second branch is done.",
        *(shell(f"echo {number} > more{number}.txt") for number in range(5)),
    ]
    with scripted(steps) as provider:
        agent.use(provider)
        settings = agent.settings_file.read_text()
        first = agent.launch("--json", "--policy", tmp_path / "all.yaml", "--", *agent.words("Do the work."))
        assert first.returncode == 0, first.stderr
        after_first = files(agent)
        second = agent.launch("--policy", tmp_path / "limit.yaml", "--", *agent.words("More.", resume=True))

    assert not provider.refused
    (run,) = json.loads(first.stdout)["runs"]
    actions = [made["action"] for made in run["interventions"]]
    assert actions == ["nudge", "edit_context", "rollback", "retry", "fork"]
    assert after_first == {"mine.txt": "mine", "base.txt": "base\n", "work.txt": "good\n"}
    assert "The second branch is done." in first.stderr
    assert "The first branch is done." not in first.stderr
    assert "guardrail: Kept attempt 2" in first.stderr

    asked = provider.steps
    assert holds(asked[1], "Mind the tests.")
    assert [holds(request, "1199\\n1200") for request in asked[1:3]] == [True, False]
    assert holds(asked[3], "tried and undone")
    assert not holds(asked[4], "first-try")
    assert [request.json["model"] == "strong" for request in asked] == [False] * 4 + [True] * 5 + [False] * 2
    assert not holds(asked[7], "losing-branch")

    # The agent resumes its own transcript, which holds every attempt and notice. The model sees none of them.
    assert holds(asked[9], "The second branch is done.")
    assert not any(holds(asked[9], text) for text in ("first-try", "losing-branch", "guardrail:"))
    assert "step limit" in second.stdout
    assert files(agent) == {**after_first, "more0.txt": "0\n", "more1.txt": "1\n"}
    assert all("made-up" in str(request.headers) for request in provider.requests)
    if agent.name != "opencode":  # which adds a `$schema` to the file by itself
        assert agent.settings_file.read_text() == settings


def add_count(agent, *options, more_tests=""):
    """Launch on a task in which the first attempt breaks a test, and the agent stands by it."""
    (agent.project / "shop.py").write_text("def total(prices):\n    return sum(prices)\n")
    (agent.project / "test_shop.py").write_text(
        "import unittest, shop\n\nclass Shop(unittest.TestCase):\n"
        f"    def test_total(self):\n        self.assertEqual(shop.total([1, 2]), 3)\n\n{more_tests}"
    )
    steps = [
        agent.shell("echo 'def count(prices): return len(prices)' > shop.py"),
        "Added count.",
        "It is fine as it is.",
        agent.shell("echo 'def count(prices): return len(prices)' >> shop.py"),
        "Added count, and kept total.",
    ]
    events = ["--verbose", "--output-format", "stream-json"] if agent.name == "claude" else ["--json"]
    with scripted(steps) as provider:
        agent.use(provider)
        ran = agent.launch(*options, "--", *agent.words("Add count."), *events)
    assert "The check is `" in ran.stderr
    assert holds(provider.steps[2], "test_total")
    return ran


@uses("claude")
@offline
def test_by_default_a_regression_is_sent_back_and_reported_but_never_undone(agent):
    (agent.project / "CLAUDE.local.md").write_text("A private note.")
    old_failure = "    def test_failed_all_along(self):\n        self.fail()\n"
    ran = add_count(agent, "--report", "../pr.md", more_tests=old_failure)
    assert "## The request\n\n```text\nAdd count.\n```" in (agent.project / "../pr.md").read_text()
    assert (agent.project / "shop.py").read_text() == "def count(prices): return len(prices)\n"
    assert "test_total" in ran.stderr.rpartition("Rejected.")[2]
    assert ran.returncode == 1
    assert "guardrail undo" not in ran.stderr


@uses("claude", "newest codex")
@offline
def test_the_retry_preset_undoes_an_attempt_that_breaks_a_test(agent):
    ran = add_count(agent, "--policy", "retry")
    assert (ran.returncode, (agent.project / "shop.py").read_text().count("def ")) == (0, 2), ran.stderr
    assert "guardrail: Took back 3 steps" in ran.stderr and "↩" not in ran.stdout
    assert not list(agent.home.glob(".codex/guardrail-*"))
    save = ran.stderr.partition("replaced: guardrail undo ")[2].split()[0]
    assert agent.guardrail("undo", save).returncode == 0
    assert (agent.project / "shop.py").read_text().count("def ") == 1


REVIEW_TEST = (
    "import unittest, shop\nclass Review(unittest.TestCase):\n"
    "    def test_count_of_none(self): self.assertEqual(shop.count(None), 0)"
)


@pytest.mark.parametrize(("author", "reviewer"), [("claude", "newest codex"), ("newest codex", "claude")])
@offline
def test_the_best_of_three_is_judged_reviewed_revised_and_installed(shop, tmp_path, author, reviewer):
    agents = []
    for name in (author, reviewer):
        (tmp_path / name).mkdir()
        agents.append(RealAgent(name, tmp_path / name))
    writer, critic = agents
    critic.settings_file = writer.home / critic.settings_file.relative_to(critic.home)
    critic.settings_file.parent.mkdir()
    writer.project = shop.path
    writer.environment["PATH"] = f"{os.path.dirname(critic.program)}:{os.environ['PATH']}"

    tidy = f"{shop.GOOD}; echo '# tidy' >> shop.py"
    work = f"case $GUARDRAIL_ATTEMPT in 1) {shop.BAD};; 2) {shop.GOOD};; 3) {tidy};; esac"
    fix = "echo 'def count(prices): return len(prices or [])' >> shop.py"
    review = [critic.shell(f"echo '{REVIEW_TEST}' > test_review.py; {fix}"), "test_count_of_none: it raises."]
    scripts = {"review": iter(review), "revision": iter([writer.shell(fix), "Fixed count(None)."])}
    comparisons = itertools.count()

    def reply(messages):
        text = json.dumps(messages)
        if "You compare two attempts" in text:
            next(comparisons)
            return (
                f"It is tidier.\nBEST: {2 if '# tidy' in text.partition('Attempt 2. Its changes')[2] else 1}"
            )
        if "You review another agent" in text:
            return next(scripts["review"])
        if "test_count_of_none" in text:
            return next(scripts["revision"], "Fixed count(None).")
        return "Added count." if "GUARDRAIL_ATTEMPT" in text else writer.shell(work)

    with Provider(reply) as provider:
        writer.use(provider)
        critic.use(provider)
        options = "--attempts", 3, "--reviewer", critic.name, "--max-cost", 5, "--report", "pr.md"
        words = writer.words("Add count, which gives 0 for None.")
        if writer.name == "claude":
            words += ["--permission-mode", "acceptEdits"]
        ran = writer.launch(*options, "--", *words)

    assert (ran.returncode, provider.refused, next(comparisons)) == (0, [], 2), ran.stderr
    assert shop.text().endswith("# tidy\ndef count(prices): return len(prices or [])\n")
    assert shop.shell("git status --porcelain") == " M shop.py\n?? pr.md\n"
    assert "Fixed count(None)." in ran.stdout
    for part in (
        "guardrail: accepted",
        "gives 0 for None",
        "Added count.",
        "**Fixed:**",
        "It is tidier.",
        "$",
    ):
        assert part in shop.text("pr.md")


UNTIDY = """
check: test -e done.txt
rules:
  - {name: stuck, when: {loop: true}, times: 1, do: {rollback: {to: start}}}
  - {name: unfinished, when: {final: true, check_passes: false}, times: 1, do: nudge}
"""


@uses("claude")
@offline
def test_claude_codes_subagent_background_task_and_compaction(agent, tmp_path):
    (tmp_path / "policy.yaml").write_text(UNTIDY)
    shell = agent.shell
    helper = iter([*[shell("cat absent.txt")] * 6, "Nothing found."])

    def other(request):
        kind = request.headers["x-claude-code-request-class"]
        return {"compaction": "<summary>So far so good.</summary>", "auxiliary": "Side."}.get(kind) or (
            kind == "subagent" and next(helper)
        )

    steps = [
        *[shell("echo dead-end; false")] * 3,
        shell("echo parent > parent.txt"),
        call("Agent", description="Look", prompt="Look around.", run_in_background=False),
        call("Bash", command="sleep 3; echo done > done.txt", run_in_background=True),
        "I am waiting for it.",
        "It is done.",
    ]
    with scripted(steps, other) as provider:
        agent.use(provider)
        options = "--json", "--policy", tmp_path / "policy.yaml", "--"
        ran = agent.launch(*options, *agent.words("Do the work."))
        compacted = agent.launch(*options, *agent.words("/compact", resume=True))

    assert not provider.refused
    parent, subagent = json.loads(ran.stdout)["runs"]
    assert [made["action"] for made in parent["interventions"]] == ["rollback"]  # and no nudge while waiting
    assert (parent["steps"], parent["outcome"]) == (len(steps), "finished")
    assert (subagent["steps"], subagent["interventions"]) == (7, [])
    assert [held["action"] for held in subagent["held"]] == ["rollback"]
    assert files(agent) == {"parent.txt": "parent\n", "done.txt": "done\n"}

    summary = json.loads(compacted.stdout)
    assert not summary["runs"]
    assert summary["tokens"]
    calls = [block for message in provider.requests[-1].json["messages"] for block in message["content"]]
    assert "dead-end" not in str([block.get("input") for block in calls if isinstance(block, dict)])
    assert holds(provider.requests[-1], "parent.txt")


@uses("codex")
@offline
def test_codex_stays_one_run_through_compactions(agent, tmp_path):
    (tmp_path / "policy.yaml").write_text(UNTIDY + "limits: {steps: 4}")

    def other(request):
        return '"compaction"' in request.headers["x-codex-turn-metadata"] and "So far so good."

    with scripted([agent.shell(f"echo {n} > {n}.txt") for n in range(9)], other) as provider:
        agent.use(provider)
        words = [*agent.words("Do the work."), "-c", "model_auto_compact_token_limit=1000"]
        ran = agent.launch("--json", "--policy", tmp_path / "policy.yaml", "--", *words)

    assert not provider.refused
    assert len(provider.requests) - len(provider.steps) >= 3
    (run,) = json.loads(ran.stdout)["runs"]
    assert (run["steps"], run["outcome"]) == (4, "step limit")
    assert sorted(files(agent)) == ["0.txt", "1.txt", "2.txt", "3.txt"]
