"""What a person changes while an agent works is not the agent's: it stays, and no verdict counts it."""

import subprocess
import time

import pytest
from scripts import TASK, bash, guard_with, made, notes, rule, shell
from workspace.folders import put, repository, saved, sh, texts

from guardrail.errors import Held
from guardrail.testing import Reply, ScriptedModel, call
from guardrail.workspace.effects import ANYTHING, NOTHING
from guardrail.workspace.saves import undo
from guardrail.workspace.sweep import list_saves

LINES = "one\ntwo\nthree\nfour\nfive\n"
BREAK = bash("sed -i s/one/broken/ app")
GO_BACK = rule({"final": True}, {"rollback": {"to": "start"}}, times=1)
GIT = "git -c user.name=agent -c user.email=agent@example.invalid"


def act(guard, root, *script, says_when_calls_begin=False):
    """Play replies. A function in the script is the person, who acts while the model thinks."""

    def execute(name, arguments):
        if name == "Write":
            put(root, {arguments["file_path"]: arguments["content"]})
        return shell(root)(name, arguments)

    messages = [TASK]
    with guard.watch(root) as run:
        for line in script:
            if callable(line):
                line()
            elif not run.done:
                if says_when_calls_begin and isinstance(line, Reply):
                    run.before_calls()
                messages = run.step(messages + ScriptedModel([line]).step(messages, execute))
    return run


def tool(name, **arguments):
    return Reply("", [call(name, **arguments)])


@pytest.mark.parametrize(
    "meanwhile",
    [
        "Done.",
        tool("Read", file_path="notes"),
        tool("Grep", pattern="x"),
        tool("TodoWrite", todos=[]),
        tool("Write", file_path="docs/other", content="the agent's"),
        bash("cd . && cat app | grep -c o 2>/dev/null; sed -n 1,2p app; git status; find . -name '*.py'"),
    ],
    ids=["answer", "read", "search", "plan", "edit of another file", "reading commands"],
)
def test_an_edit_during_a_call_that_cannot_have_made_it_survives(meanwhile, root):
    put(root, {"app": LINES, "notes": "draft 1", "obsolete": ""})

    def person():
        put(root, {"notes": "draft 2", "book/chapter": "new"})
        (root / "obsolete").unlink()

    run = act(guard_with(GO_BACK), root, BREAK, person, meanwhile, "Done.")
    assert texts(root) == {"app": LINES, "notes": "draft 2", "book/chapter": "new"}
    assert run.interventions[0].details["others_edits"] == ["book/chapter", "notes", "obsolete"]


@pytest.mark.parametrize(
    "command",
    [
        "cat app > notes",
        "cat app | tee notes",
        "ls $(cp app notes)",
        "find . -name notes -delete",
        "sed -n 'w notes' app",
        "ls; cp app notes",
    ],
)
def test_a_command_that_only_looks_like_a_read_is_the_agents(command, root):
    put(root, {"app": LINES, "notes": "draft"})
    act(guard_with(GO_BACK), root, bash(command), "Done.")
    assert texts(root) == {"app": LINES, "notes": "draft"}


def test_an_edit_through_a_link_is_the_agents(root):
    put(root, {"real/app": "old"})
    (root / "link").symlink_to("real/app")
    act(guard_with(GO_BACK), root, tool("Write", file_path="link", content="new"), "Done.")
    assert texts(root) == {"real/app": "old"}


def test_what_a_job_of_the_agents_writes_later_is_taken_back(root):
    act(guard_with(GO_BACK), root, bash("true &"), lambda: put(root, {"out": "by the job"}), "Done.")
    assert texts(root) == {}


def test_what_an_agent_without_tools_applies_from_its_reply_is_taken_back(root):
    act(guard_with(GO_BACK), root, lambda: put(root, {"app": "from the reply"}), "Here is the file.")
    assert texts(root) == {}


@pytest.mark.parametrize("known", [True, False])
def test_an_edit_before_a_command_stays_if_the_host_says_when_calls_begin_and_else_is_named(known, root):
    put(root, {"app": LINES, "notes": "draft 1"})
    script = [lambda: put(root, {"notes": "draft 2"}), BREAK, "Done."]
    details = act(guard_with(GO_BACK), root, *script, says_when_calls_begin=known).interventions[0].details
    if known:
        assert texts(root) == {"app": LINES, "notes": "draft 2"}
    else:
        assert ("notes" in details["unsure"], saved(details["save"])["notes"]) == (True, b"draft 2")


@pytest.mark.parametrize("step", [1, 2])
def test_an_edit_while_the_guard_handles_a_step_survives(step, root):
    def slow_callback(run, event):
        if run.steps == step and not (root / "notes").exists():
            put(root, {"notes": "draft"})
            time.sleep(0.06)

    put(root, {"app": LINES})
    rollback = rule({"step": 2}, {"rollback": {"to": "start"}})
    act(guard_with(rollback, callback=slow_callback), root, BREAK, bash("touch made"), "Done.")
    assert texts(root) == {"app": LINES, "notes": "draft"}


def test_edits_of_both_to_one_file_are_separated_through_several_attempts(root):
    put(root, {"app": LINES})
    guard = guard_with(rule({"final": True}, "retry", times=2, cooldown=0))
    script = [BREAK, lambda: sh(root, "sed -i s/five/5/ app; chmod 755 app"), "Done."]
    script += [BREAK, lambda: sh(root, "sed -i s/four/4/ app"), "Done."]
    run = act(guard, root, *script, bash("cp app seen"), "Done.")
    assert made(run) == [(2, "retry"), (4, "retry")]
    assert (texts(root)["seen"], (root / "app").stat().st_mode & 0o777) == ("one\ntwo\nthree\n4\n5\n", 0o755)


@pytest.mark.parametrize(
    ("agent", "person"),
    [
        ("sed -i s/one/1/ app", "sed -i s/1/I/ app"),
        ("echo new > made", "echo more >> made"),
        ("echo more >> app", "rm app"),
        ("rm app; mkdir app", "touch app/inside"),
    ],
)
def test_going_back_is_held_where_the_edits_cannot_be_separated(agent, person, root):
    put(root, {"app": LINES})
    seen = []
    script = [bash(agent), lambda: sh(root, person), lambda: seen.append(texts(root)), "Done."]
    run = act(guard_with(GO_BACK), root, *script)
    assert (made(run), [texts(root)]) == ([], seen)
    assert "cannot be separated" in run.held[0].held


def test_an_edit_while_the_callback_decides_holds_the_action(root):
    def approve(run, event):
        if getattr(event, "action", None) == "rollback" and not event.held:
            sh(root, "sed -i s/broken/mine/ app")

    put(root, {"app": LINES})
    run = act(guard_with(GO_BACK, callback=approve), root, BREAK, "Done.")
    assert (made(run), len(run.held), texts(root)["app"][:4]) == ([], 1, "mine")


def test_a_persons_edit_that_the_agent_overwrote_comes_back(root):
    put(root, {"app": LINES, "notes": "draft 1"})
    script = [BREAK, lambda: put(root, {"notes": "draft 2"}), bash("ls"), bash("rm notes"), "Done."]
    act(guard_with(GO_BACK), root, *script)
    assert texts(root) == {"app": LINES, "notes": "draft 2"}


def test_a_fork_keeps_a_persons_edit_and_so_does_its_undo(root):
    put(root, {"app": LINES})
    fork = rule({"step": 1}, {"fork": {"branches": 2, "from": "start", "steps": "end", "select": ["risk"]}})
    branch = bash("echo branch > made")
    act(
        guard_with(fork), root, BREAK, branch, lambda: put(root, {"notes": "draft"}), "Done.", branch, "Done."
    )
    assert texts(root)["notes"] == "draft"
    if saves := [save for save in list_saves()[0] if not save.aside]:
        undo(saves[0])
    assert texts(root) == {"app": LINES.replace("one", "broken"), "notes": "draft"}


def test_a_branch_that_a_person_has_built_on_ends_the_fork_and_stands(root):
    fork = rule({"step": 1}, {"fork": {"branches": 3, "from": "start", "steps": "end", "select": ["risk"]}})
    script = [bash("touch first"), bash("echo a > made"), lambda: sh(root, "echo b >> made"), "Done."]
    run = act(guard_with(fork), root, *script)
    assert (run.answered, run.interventions[0].details["winner"], texts(root)) == (
        True,
        1,
        {"made": "a\nb\n"},
    )


def test_an_edit_during_a_parallel_fork_stays_beside_the_winners(root, opened):
    put(root, {"app": LINES})
    workspace = opened(root)
    copy = workspace.copy(workspace.begin_fork("fork"))
    sh(copy.where, "sed -i s/one/1/ app")
    sh(root, "sed -i s/five/5/ app; echo draft > notes")
    workspace.restore(copy.snapshot(), "test", copy.taken_at)
    assert texts(root) == {"app": "1\ntwo\nthree\nfour\n5\n", "notes": "draft\n"}


def test_who_changed_what_is_remembered_across_a_suspend_and_not_guessed_after_a_crash(where, root, opened):
    workspace = opened(where)
    put(root, {"made": "by the agent"})
    workspace.snapshot(ANYTHING)
    workspace.suspend()
    put(root, {"notes": "by a person"})
    workspace = opened(where, resume=workspace.state())
    workspace.snapshot(NOTHING)
    workspace._timeline.suspend = lambda: None  # as if it were killed
    workspace.suspend()
    put(root, {"unseen": "by a step that was lost"})
    workspace = opened(where, resume=workspace.state())
    workspace.snapshot(NOTHING)
    assert workspace.restore(workspace.start, "test").unsure == ["made", "unseen"]
    assert texts(root) == {"notes": "by a person"}


def test_a_log_that_a_server_has_open_does_not_hold_a_restore(root, opened):
    workspace = opened(root)
    script = "exec 3>> log; while read line; do echo $line >&3; echo; done"
    with subprocess.Popen(script, shell=True, cwd=root, stdin=-1, stdout=-1, bufsize=0) as server:
        for writes in (ANYTHING, NOTHING):
            server.stdin.write(b"request\n")
            server.stdout.readline()
            workspace.snapshot(writes)
        assert workspace.restore(workspace.start, "test").not_restored == ["log"]
    with pytest.raises(Held):
        workspace.restore(workspace.start, "test")


CHECKED = {"check": "grep -q one app", "check_sandbox": False}
SEND_BACK = rule({"final": True, "regression": True}, "nudge", times=1)


def test_a_persons_break_is_not_the_agents_regression(root):
    put(root, {"app": LINES})
    script = [bash("echo new > made"), lambda: put(root, {"app": "half written"}), "Done.", "Done."]
    run = act(guard_with(SEND_BACK, **CHECKED), root, *script)
    assert (made(run), notes(run.messages)) == ([], [])


@pytest.mark.parametrize(
    ("command", "own_edits"),
    [
        ("git checkout -q other", []),
        ("git checkout -q other; echo x > app", ["app"]),
        (f"git checkout -qb fix other; echo x > lib/only; {GIT} commit -qam x", ["lib/only"]),
        (f"git checkout -q old; echo x > version; {GIT} commit -qam x", ["version"]),
        ("git checkout -q HEAD~1", []),
        ("git reset -q --hard HEAD~1", []),
        ("git merge -q --ff-only other", []),
        (f"echo x > app; {GIT} commit -qam x; git checkout -q --detach", ["app"]),
        (f"echo x > version; {GIT} commit -qa --amend -m x", ["version"]),
        ("git reset -q --soft HEAD~1; echo x > version", ["version"]),
        ("git checkout -q other -- .", ["app", "lib/only"]),
        (f"{GIT} merge -q --no-ff -m x other", ["app", "lib/only"]),
        (f"echo x > app; {GIT} commit -qam x; git update-ref refs/remotes/origin/main HEAD", ["app"]),
    ],
)
def test_only_the_agents_own_edits_count_on_any_branch(command, own_edits, root, opened):
    repository(root, {"app": LINES, "version": "1"})
    other = (
        "git checkout -qb other; echo 2 > app; mkdir lib; touch lib/only; git add -A; git commit -qm other"
    )
    sh(root, f"git branch old; echo 2 > version; git commit -qam second; {other}; git checkout -q main")
    workspace = opened(root)
    started = workspace.taken_at
    sh(root, command)
    work = workspace.snapshot(ANYTHING)
    baseline = workspace.baseline(workspace.start, started, work, workspace.taken_at)
    named = [line.split(" b/")[-1] for line in workspace.diff(baseline, work).splitlines() if "--git" in line]
    assert (named, baseline == work) == (own_edits, not own_edits)


@pytest.mark.parametrize(
    ("theirs", "held"),
    [
        ("echo theirs > notes", True),
        ("sed -i s/five/5/ app", True),
        ("cat app", False),
    ],
)
def test_an_agent_never_undoes_another_that_wrote_during_its_call(theirs, held, root):
    put(root, {"app": LINES})
    seen = []

    def other_agent():
        with guard_with().watch(root, cannot=["workspace"]) as run:
            messages = [TASK]
            model = ScriptedModel([bash(theirs), "Done."])
            while not run.done:
                messages = run.step(messages + model.step(messages, shell(root)))

    run = act(guard_with(GO_BACK), root, other_agent, BREAK, lambda: seen.append(texts(root)), "Done.")
    assert [texts(root)] == (seen if held else [{"app": LINES}])
    assert ["another agent works in this folder" in each.held for each in run.held] == [True] * held


def test_an_agent_beside_another_still_takes_back_the_files_that_only_it_named(root):
    put(root, {"app": LINES})
    other = guard_with().watch(root, cannot=["workspace"])

    def other_agent():
        other.step([TASK, *ScriptedModel([bash("echo theirs > notes")]).step([TASK], shell(root))])

    act(guard_with(GO_BACK), root, BREAK, other_agent, "Done.")
    assert texts(root) == {"app": LINES, "notes": "theirs\n"}
