"""The page of `guardrail view`, in a browser."""

import json
import re
import shutil
import signal
import threading
from contextlib import ExitStack
from dataclasses import asdict
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from browser import PHONE, assert_readable, expect, smallest_side
from fleet import STUCK, Asking, OpenRun, finished, forked, in_own_process, retried
from made_runs import made, saved
from scripts import bash, guard_with, notes, play, rule

from guardrail.experiments.journals import compare_journals
from guardrail.server.access import Access, page_server
from guardrail.trajectory.journal import append_to_journal
from guardrail.trajectory.readers import read_runs
from guardrail.trajectory.verdict import Result, Verdict
from guardrail.viewer.actions import PageLabels, label_journal
from guardrail.viewer.index import RunIndex
from guardrail.viewer.page import RunsPage

MARKUP = "</script><img src=x onerror=document.title=1>{{7*7}}\u202e"


@pytest.fixture
def journals(tmp_path):
    (folder := tmp_path / "journals").mkdir()
    return folder


@pytest.fixture
def view(open_page, journals, tmp_path):
    with ExitStack() as servers:

        def opened(token=None, **screen):
            page = RunsPage(RunIndex([journals]), PageLabels(file=tmp_path / "labels.json"))
            opened.server = servers.enter_context(page_server(page.routes, 0, Access(token=token)))
            return open_page(opened.server.url, **screen)

        yield opened


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def test_a_run_opens_to_its_attempts_verdict_and_diff_and_survives_back_and_reload(view, journals, tmp_path):
    forked(journals, tmp_path / "work")
    finished(journals, "nudged", STUCK)
    page = view()
    page.get_by_label("Rule").first.select_option("try-again")
    expect(page.locator("#runs a")).to_have_text(["forked"])
    page.get_by_role("link", name="forked").click()
    expect(page.locator("#tree summary")).to_have_text([re.compile("first attempt"), re.compile("branch 1")])
    assert page.locator("#tree details .number").all_inner_texts() == ["2", "3"]
    assert re.match(r"Step 2: fork .*Kept branch 2", page.inner_text("#acts"))
    assert "accepted" in page.inner_text("#verdicts") and "grep -q right" in page.inner_text("#verdicts")
    assert page.locator("#diff .added").all_inner_texts() == ["+right\n"]
    first, second, kept = page.locator(".attempt").all_inner_texts()
    assert all("fails" in text and "No evidence" not in text for text in (first, second))
    assert re.search("Branch 2 of the fork .* it alone passes the check", kept)
    page.locator('#tree [data-step="3"]').click()
    page.reload()
    expect(page.locator("#step")).to_contain_text("echo wrong > a.txt")
    page.go_back()
    expect(page.locator("#step h3")).to_contain_text("Step 5")
    page.go_back()
    expect(page.locator("#runs a")).to_have_text(["forked"])
    page.go_back()
    expect(page.locator("#runs a")).to_have_count(2)
    assert page.locator("[name=rule]").input_value() == ""


def test_the_keyboard_opens_a_run_walks_its_steps_labels_it_and_marks_a_nudge(view, journals):
    finished(journals, "nudged", STUCK, script=[*[bash("grep x a.txt")] * 3, "Done."])
    page = view()
    expect(page.locator("#runs a")).to_have_count(1)
    page.focus("[name=tag]")
    press(page, "Tab", "Enter")
    expect(page.locator("#step h3")).to_contain_text("Step 4")
    assert "Note from the guard" in page.inner_text("#step")
    press(page, "Tab", "Tab", "Enter")
    expect(page.locator("#run-head")).to_contain_text("✗ fail")
    press(page, "Tab", "Tab", "ArrowLeft")
    expect(page.locator("#step")).to_contain_text("What raises the risk: 3 of 3 calls searched")
    assert "a cycle of 1 to 5 steps" in page.inner_text("#step") and page.url.endswith("step=3")
    press(page, "Tab", "Tab", "Enter")
    expect(page.locator(":focus")).to_have_text("Unmark")
    (run,) = read_runs(journals)
    assert (run.success, run.guarded.interventions[0].details["marked_wrong"]) == (False, True)
    page.go_back()
    expect(page.locator("#tiles")).to_contain_text("1 marked wrong")
    expect(page.locator(":focus")).to_have_text("nudged")


def test_a_live_run_appears_grows_and_is_paused_nudged_and_stopped(view, journals):
    page = view()
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    live = OpenRun(journals, "live", rule({"step": 2}, "nudge")).step()
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#paused")).to_be_visible()
    page.get_by_role("link", name="live").click()
    page.get_by_label("A note for the agent").fill("Try b.")
    live.step()
    expect(page.locator("#step h3")).to_contain_text("Step 2")
    assert "Held back: interventions are paused" in page.inner_text("#acts")
    press(page, "Enter")
    expect(page.locator("#status")).to_contain_text("gets the note")
    assert notes(live.step().messages) == ["[guardrail] Try b."]
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#stop")
    expect(page.locator("#status")).to_contain_text("stops after")
    live.step()
    expect(page.locator("#run-head")).to_contain_text("stopped by a person")
    expect(page.locator("#steering")).to_be_hidden()
    view.server.stop()
    expect(page.locator("#offline")).to_contain_text("does not answer")


@pytest.mark.parametrize("button", ["Approve", "Deny"])
def test_a_question_is_answered_behind_a_token(view, journals, button):
    asking = Asking(journals, order=MARKUP)
    page = view("a-made-up-token", http_credentials={"username": "", "password": "a-made-up-token"})
    expect(page.locator(".question")).to_contain_text("<img src=x")
    page.get_by_role("button", name=button).click()
    asking.join(60)
    assert bool(asking.denied) == (button == "Deny")
    expect(page.locator(".question")).to_have_count(0)


def test_the_summary_gives_the_holdouts_answer_as_ab_does(view, journals):
    for number in range(40):
        live = OpenRun(journals, f"run-{number}", rule({"step": 1}, "nudge"), holdout=0.5).step()
        live.run.close()
        live.run.label(success=bool(live.run.interventions))
    page = view()
    expect(page.locator("#holdout")).to_contain_text(compare_journals(journals).sentences[0])
    assert page.inner_text("#holdout .badge") == "helps" and "$0.08" in page.inner_text("#costs")
    page.get_by_role("button", name="Show more").click()
    expect(page.locator("#runs a")).to_have_count(40)
    expect(page.locator("#runs")).to_be_focused()
    last = page.locator("#runs a").last
    last.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    last.click()
    expect(page.locator("#step h3")).to_be_visible()
    page.go_back()
    expect(last).to_be_focused()
    assert page.evaluate("scrollY") == place > 0
    # Two labels change places, so the totals stay the same.
    runs = list(read_runs(journals))
    for run in [next(run for run in runs if run.success is success) for success in (True, False)]:
        label_journal(Path(run.source), not run.success)
    expect(page.locator("#holdout")).to_contain_text(compare_journals(journals).sentences[0])


def test_text_stays_text_and_another_tools_log_is_labelled_without_being_changed(view, journals, tmp_path):
    key = "sk-" + "a1" * 16
    finished(journals, MARKUP, rule({"step": 1}, {"nudge": "<img src=x>"}), script=[bash(MARKUP), MARKUP])
    other = made([(MARKUP, MARKUP, key)], None, "other", MARKUP, model=MARKUP, patch=f"+{MARKUP}{key}")
    log = saved(journals / "other.jsonl", [other]).read_bytes()
    (journals / "<img src=x>.jsonl").write_text('{"messages": [oops\n')
    page = view()
    expect(page.locator("#faults")).to_contain_text("<img src=x>.jsonl")
    for name in ("onerror", "other"):
        page.goto(view.server.url)
        page.locator("#runs").get_by_role("link", name=name).click()
        page.locator("#tree .entry").first.click()
        expect(page.locator("#step")).to_contain_text(MARKUP.replace("\u202e", "\\u202e"))
        assert (page.locator("img").count(), page.title()) == (0, "Runs · guardrail")
    assert key[:12] not in page.content()
    page.get_by_role("button", name="Pass").click()
    expect(page.locator("#run-head")).to_contain_text("✓ pass")
    assert json.loads((tmp_path / "labels.json").read_text())["labels"] == {"other": True}
    assert (journals / "other.jsonl").read_bytes() == log


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_can_be_read_and_tapped_on_a_phone(view, journals, tmp_path, scheme):
    forked(journals, tmp_path / "work")
    finished(journals, "a-very-long-name-" * 6, STUCK, success=False)
    OpenRun(journals, "live").step()
    page = view(**PHONE, color_scheme=scheme)
    expect(page.locator("#runs a")).to_have_count(3)
    assert_readable(page)
    assert smallest_side(page, "#runs a, button, select") >= 32
    assert page.locator("#rules a").evaluate_all("all => all.every(a => a.getClientRects().length === 1)")
    page.get_by_role("link", name="forked").tap()
    page.locator('#tree [data-step="2"]').tap()
    expect(page.locator("#step h3")).to_contain_text("Step 2 (abandoned)")
    assert_readable(page)
    assert smallest_side(page, "button:not(.link)") >= 40


def test_a_run_opens_with_its_request_evidence_and_diff_and_each_attempt_has_its_own(
    view, journals, tmp_path
):
    steps = retried(journals, tmp_path / "work")
    next(steps)
    page = view()
    page.get_by_role("link", name="retried").click()
    expect(page.locator("#diff .added")).to_have_text(["+wrong", "+pass"])
    assert page.inner_text("#request") == "Fix the bug in a.txt."
    assert "No evidence" in page.inner_text("#verdicts")
    assert page.locator("#diff").bounding_box()["y"] < page.locator("#risk").bounding_box()["y"]
    list(steps)
    expect(page.locator("#run-head")).to_contain_text("finished")
    expect(page.locator("#diff .added")).to_have_text(["+right"])
    first, second = page.locator(".attempt").all()
    expect(first.locator(".added")).to_have_text(["+wrong", "+pass"])
    expect(second.locator(".added")).to_have_text(["+right"])
    assert re.search(
        r"(?s)abandoned.*By mine.*rejected.*old test file was edited: tests/test_a.py", first.inner_text()
    )
    assert re.search(r"(?s)kept.*By large. It won because.*accepted", second.inner_text())
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    first.get_by_role("button").click()
    expect(page.locator("#step")).to_be_focused()
    expect(page.locator("#step")).to_be_in_viewport()
    page.get_by_label("Earlier step").click(force=True)
    expect(page.get_by_label("Earlier step")).to_be_focused()
    page.click("#back")
    expect(page.locator("#costs tbody tr")).to_have_text(
        [re.compile(r"large.*\$0.04$"), re.compile(r"mine.*\$0.004$")]
    )
    page.goto(f"{view.server.url}#run=unknown")
    expect(page.locator("#offline")).to_contain_text("no such run")


def test_any_range_of_days_can_be_chosen_and_an_old_date_has_its_year(view, journals):
    for name, started in (
        ("now", datetime.now()),
        ("day-before", datetime.now() - timedelta(days=1)),
        ("old", datetime(2020, 5, 5, 23)),
    ):
        run = {"run_id": name, "started": started.isoformat(), "messages": made(["ls"]).messages}
        (journals / f"{name}.jsonl").write_text(json.dumps(run))
    page = view()
    page.get_by_label("Started").select_option("yesterday")
    expect(page.locator("#runs a")).to_have_text(["day-before"])
    for field in ("from", "to"):
        page.fill(f"[name={field}]", "2020-05-05")
    expect(page.locator("#runs a")).to_have_text(["old"])
    assert "2020" in page.inner_text("#runs [data-name=Started]")


def test_a_click_survives_a_redraw_between_its_press_and_its_release(view, journals):
    live = OpenRun(journals, "live").step()
    page = view()
    page.get_by_role("link", name="live").hover()
    page.mouse.down()
    live.step()
    page.wait_for_timeout(1200)
    page.mouse.up()
    expect(page.locator("#step h3")).to_contain_text("Step 2")


def test_approve_takes_no_tap_as_it_appears_and_its_call_can_be_read_whole_on_a_phone(view, journals):
    page = view(**PHONE)
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    asking = Asking(journals, order="a long line of text, " * 8 + "\nmore" * 18 + " the end")
    approve = page.get_by_role("button", name="Approve")
    # The tap lands in the frame in which the button appears.
    under_finger = """() => {
      const button = document.querySelector(".question .primary");
      if (!button) return false;
      const box = button.getBoundingClientRect();
      return [button.disabled, document.elementFromPoint(box.x + 5, box.y + 5) === button];
    }"""
    assert page.wait_for_function(under_finger).json_value() == [True, False]
    assert page.locator(".question pre").evaluate("pre => pre.scrollHeight <= pre.clientHeight")
    assert_readable(page)
    approve.tap()
    asking.join(60)
    assert asking.denied == {}


def test_a_server_that_hangs_is_noticed(view, journals, monkeypatch):
    page = view()
    expect(page.locator("#runs")).to_contain_text("No runs yet")
    released = threading.Event()
    monkeypatch.setattr(RunIndex, "refresh", lambda _: released.wait(60) and [])
    expect(page.locator("#offline")).to_contain_text("does not answer")
    page.set_viewport_size({"width": 390, "height": 400})
    page.locator("#holdout").scroll_into_view_if_needed()
    expect(page.locator("#offline")).to_be_in_viewport()
    released.set()
    expect(page.locator("#offline")).to_be_hidden()


def test_what_the_reviewer_found_is_shown_with_the_evidence(view, journals):
    finished(journals, "reviewed", script=["Done."])
    finding = {
        "test": "test_empty",
        "quote": "an empty cart is free",
        "error": "KeyError",
        "state": "failing",
    }
    review = Result("review", "review", "rejected", "1 finding.", details={"findings": [finding]})
    verdict = asdict(Verdict(checks=(review,)))
    append_to_journal(next(journals.iterdir()), {"type": "verdict", "number": 1, **verdict})
    page = view()
    expect(page.locator("#runs")).to_contain_text("✗ rejected1 finding.")
    page.get_by_role("link", name="reviewed").click()
    expect(page.locator("#verdicts")).to_contain_text("The reviewer's test test_empty: failing")
    assert "an empty cart is free" in page.inner_text("#verdicts")
    assert "No diff was recorded" in page.inner_text("#diff")


def test_the_attempts_of_a_launch_stand_side_by_side_and_lead_to_each_other(view, journals):
    shutil.copytree(Path(__file__).parents[1] / "formats/1-added/launch", journals, dirs_exist_ok=True)
    page = view()
    expect(page.locator("#runs [data-name=State] small")).to_have_text(
        ["attempt 2, the best of 2", "attempt 1, not chosen"]
    )
    page.locator("#runs a").first.click()
    expect(page.locator("#diff .added")).to_have_text(["+    return 2"])
    assert "None is no list" in page.inner_text("#verdicts")
    best, other = page.locator(".attempt").all()
    assert re.search(r"(?s)Attempt 2 .the best.*Why it came first: No other was accepted", best.inner_text())
    assert re.search(
        r"(?s)not chosen.*test_total.*old test file was edited: test_shop.py", other.inner_text()
    )
    other.get_by_role("link").click()
    expect(page.locator("#work")).to_contain_text("This attempt was not chosen")
    expect(page.locator("#diff .added")).to_have_text(["+    pass"])


def test_a_verdict_is_shown_until_the_files_change(view, journals, tmp_path):
    (work := tmp_path / "work").mkdir()
    guard = guard_with(rule({"step": 1, "check_passes": False}, "nudge"), check="grep -q right a.txt")
    for name, last in (("looked", "ls"), ("edited", "echo again > a.txt")):
        (work / "a.txt").write_text("start")
        play(guard, [bash("echo wrong > a.txt"), bash(last), "Done."], work, journal=journals, run_id=name)
    page = view()
    page.get_by_role("link", name="looked").click()
    expect(page.locator("#verdicts")).to_contain_text(re.compile("rejected.*from an earlier step", re.DOTALL))
    page.goto(f"{view.server.url}#run=edited")
    expect(page.locator("#verdicts")).to_contain_text("No evidence")


def test_a_dead_agents_page_claims_no_work_under_way_and_no_stop(view, journals):
    with in_own_process(journals, "run = OpenRun(journal, 'doomed').step()"):
        page = view()
        page.get_by_role("link", name="doomed").click()
        expect(page.locator("#work")).to_contain_text("Evidence so far")
    expect(page.locator("#run-head")).to_contain_text("its process has ended")
    expect(page.locator("#work")).not_to_contain_text("so far")
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#stop")
    expect(page.locator("#status")).to_contain_text("Not done: nobody received the stop")


def test_the_figures_on_the_page_are_those_of_the_runs(view, journals):
    # A step has 1,100 tokens, and costs $0.002 with the model `mine`.
    finished(journals, "nudged", STUCK, success=True)
    finished(journals, "shadowed", {**STUCK, "shadow": True}, success=False)
    finished(journals, "unpriced", script=["Done."], model="unheard-of")
    page = view()
    expect(page.locator("#tiles dd")).to_have_text(
        [
            "33 finished",
            "1 of 21 without a label",
            "11 held back, 0 marked wrong",
            "$0.0169,900 tokens; 1 run with no price",
        ]
    )
    expect(page.locator("#rules td")).to_have_text(["stuck", "nudge", "1", "1", "1", "0"])
    expect(page.locator("#costs td")).to_have_text(
        ["mine", "2", "8", "8,800", "$0.016", "unheard-of", "1", "1", "1,100", "unknown"]
    )
    assert page.inner_text("#findings").startswith("2 of 3 runs repeated the same calls")


def test_a_fork_abandons_nothing_before_it_chooses_and_its_attempts_keep_their_numbers(view, journals):
    fork = rule({"step": 1}, {"fork": {"from": "start", "steps": 1, "branches": 3}})
    live = OpenRun(journals, "forking", fork, files="none").step(3)
    page = view()
    page.get_by_role("link", name="forking").click()
    expect(page.locator(".attempt h4").first).to_have_text("Attempt 1 (set aside)")
    page.locator('#tree [data-step="2"]').click()
    expect(page.locator("#step h3")).to_contain_text("Step 2 (set aside)")
    assert not re.search("abandoned|was kept", page.inner_text("#run-body"), re.IGNORECASE)
    live.step(2).run.close()
    expect(page.locator(".attempt h4")).to_have_text(
        ["Attempt 1 (abandoned)", "Attempt 2 (kept)", "Attempt 3 (abandoned)", "Attempt 4 (abandoned)"]
    )
    assert "Branch 1 of the fork" in page.locator(".attempt").nth(1).inner_text()


def test_the_request_has_all_that_the_user_said_and_nothing_that_the_guard_said(view, journals):
    script = [bash("ls"), "Done.", bash("rm b.txt"), "Deleted."]
    live = OpenRun(journals, "talk", rule({"step": 1}, "nudge"), script=script, turns="many")
    live.messages = [{"role": "user", "content": "Fix a.txt.\n\n[guardrail] A reviewer found a fault."}]
    live.step(2).messages.append({"role": "user", "content": "Now delete b.txt."})
    live.step(2)
    log = made(["ls"], None, "log")
    log.messages = [*log.messages, live.messages[-4], *live.messages[-3:]]
    saved(journals / "log.jsonl", [log])
    page = view()
    for name in ("log", "talk"):
        page.goto(f"{view.server.url}#run={name}")
        expect(page.locator("#run-head h2")).to_contain_text(name)
        expect(page.locator("#later-requests")).to_have_text("Now delete b.txt.")
    assert page.inner_text("#request") == "Fix a.txt."
    expect(page.locator("#work")).to_contain_text("for the latest turn only")
    live.run.close()
    expect(page.locator("#work")).not_to_contain_text("latest turn")


def test_changed_lines_that_look_like_a_header_are_shown_as_changes(view, journals):
    patch = "--- a/q.sql\n+++ b/q.sql\n@@ -1,2 +1,2 @@\n--- old note\n+++ count\n select 1;\n"
    saved(journals / "log.jsonl", [made(["ls"], None, "log", patch=patch)])
    page = view()
    page.get_by_role("link", name="log").click()
    expect(page.locator("#diff .removed")).to_have_text(["--- old note"])
    expect(page.locator("#diff .added")).to_have_text(["+++ count"])


def test_an_unknown_step_is_named_only_while_the_address_has_it(view, journals):
    finished(journals, "short")
    page = view()
    page.goto(f"{view.server.url}#run=short&step=99")
    expect(page.get_by_text("This run has no step 99")).to_be_in_viewport()
    page.locator('#tree [data-step="1"]').click()
    expect(page.get_by_text("has no step")).to_have_count(0)


def test_a_run_that_hangs_is_not_blamed_on_the_server(view, journals):
    with in_own_process(journals, "asking = Asking(journal)") as process:
        page = view()
        approve = page.get_by_role("button", name="Approve")
        expect(approve).to_be_enabled()
        process.send_signal(signal.SIGSTOP)
        page.evaluate("""() => new MutationObserver(() => (window.blamed = true))
          .observe(document.getElementById("offline"), { childList: true })""")
        approve.click()
        expect(page.locator("#status")).to_contain_text("Not done: nobody received the answer")
        assert not page.evaluate("window.blamed")


def test_a_run_that_was_closed_in_mid_work_says_so(view, journals):
    OpenRun(journals, "cut").step(2).run.close()
    OpenRun(journals, "talk", script=["Done."], turns="many").step().run.close()
    page = view()
    expect(page.locator("#runs [data-name=State] small")).to_have_text(["ended with no final answer", ""])
    page.get_by_role("link", name="cut").click()
    expect(page.locator("#run-head")).to_contain_text("no final answer")


def test_the_attempts_of_a_launch_can_be_told_apart_while_they_run(view, journals):
    for number in ("1", "2"):
        OpenRun(journals, f"0000000{number}", tags={"attempt": number}).step()
    page = view(**PHONE)
    expect(page.locator("#runs a")).to_have_text(["Fix the bug in a.txt."] * 2)
    assert sorted(page.locator("#runs [data-name=State] small").all_inner_texts()) == [
        "attempt 1",
        "attempt 2",
    ]


def test_a_second_fork_does_not_give_the_first_ones_reason_for_its_branch(view, journals):
    fork = {"fork": {"from": "here", "steps": 1, "branches": 2}}
    live = OpenRun(journals, "twice", rule({"step": {"at_least": 1}}, fork, cooldown=0), files="none")
    while len(live.run.interventions) < 2:
        live.step()
    page = view()
    page.get_by_role("link", name="twice").click()
    under_way = page.locator(".attempt", has_text="(under way)")
    expect(under_way).to_be_visible()
    assert not re.search("It won|No check told", under_way.inner_text())
