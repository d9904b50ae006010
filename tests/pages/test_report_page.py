import re
from dataclasses import replace

import pytest
from browser import PHONE, assert_readable, expect, smallest_side
from fleet import forked
from made_runs import hedgers, journal, made, parting, saved
from scripts import bash, play

from guardrail import Guard
from guardrail.analysis import analyze
from guardrail.analysis import page as layout

MARKUP = "</script><!--<img src=x onerror=document.title=1>[bold red]{{7*7}}\x1b[2J"
KEY = "sk-" + "a1" * 16


@pytest.fixture
def show(open_page, tmp_path):
    def opened(runs, **screen):
        (path := tmp_path / "report.html").write_text(analyze(runs).html(), encoding="utf-8")
        return open_page(path.as_uri(), **screen)

    return opened


def marked_up():
    def steps(i):
        return [(MARKUP, f"cat '{i}{MARKUP}' {KEY}", f"{MARKUP} {KEY} \ud800")]

    return [made(steps(i), bool(i), f"{i}{MARKUP}", MARKUP, model=MARKUP, patch=MARKUP) for i in range(2)]


def test_findings_lead_and_a_click_shows_a_step(show):
    page = show(parting())
    assert "tells passes from failures" in page.locator("main > :first-child").inner_text()
    assert page.locator("#alignment .badge").all_inner_texts() == ["✓ pass"] * 5 + ["✗ fail"] * 5
    assert page.locator(".test-bar.sure").count() == 1
    page.get_by_label("task-2, step 3").click()
    assert page.locator("#step pre").all_inner_texts() == ["(none)", "cat right.py", "output of cat right.py"]
    page.locator("#risk .dot").nth(3).click()
    assert page.locator("#step pre").nth(1).inner_text() == "pytest"


def test_the_keyboard_reaches_every_step(show):
    page = show(parting())
    page.focus("#sort-choice")
    for key in ("Tab", "ArrowUp", "Home", "ArrowRight"):
        page.keyboard.press(key)
    assert page.locator(":focus").get_attribute("aria-label") == "task-8, step 2: read main.py"
    for key in ("Tab", "End"):
        page.keyboard.press(key)
    assert page.locator("#step pre").first.inner_text() == "Done."


def test_runs_sort_by_a_feature_and_tasks_can_be_changed(show):
    page = show(parting() + [made(["ls"] * n, True, f"long-{n}", "other") for n in (2, 5, 3)])
    page.select_option("#task-choice", index=1)
    page.select_option("#sort-choice", label="length")
    assert page.locator("#alignment .id").all_inner_texts() == ["long-5", "long-3", "long-2"]


@pytest.mark.parametrize("text", [True, False], ids=["with text", "numbers only"])
def test_a_journal_shows_its_intervention_its_branch_and_its_states(show, tmp_path, text):
    guard = Guard({"journal_text": text, "rules": [{"when": {"step": 3}, "do": {"rollback": {"to": 2}}}]})
    journal(Guard("observe"), tmp_path, "plain", "ad", True)
    page = show(journal(guard, tmp_path, "guarded", "abce", False))
    assert page.locator("#acts").inner_text().startswith("Step 3: rollback")
    assert page.locator("#risk .dot.abandoned").count() == 2
    page.locator("#risk .dot.abandoned").first.click()
    assert ("Write b." if text else "not recorded") in page.locator("#step").inner_text()
    assert (page.locator(".state").count(), page.locator(".state.attractor").count()) == (4, 1)


def test_text_from_a_run_stays_text_in_the_page(show):
    page = show(marked_up())
    assert page.locator("#step pre").first.inner_text() == MARKUP.replace("\x1b", "\\u001b")
    assert (page.locator("img").count(), page.title()) == (0, "Where the runs diverge · guardrail")
    assert KEY[:12] not in page.content()


def test_text_from_a_run_stays_text_in_the_terminal(quick_cli, tmp_path):
    path = saved(tmp_path / "runs.jsonl", marked_up())
    for shown in (quick_cli("analyze", path), quick_cli("diff", f"{path}#0{MARKUP}", f"{path}#1{MARKUP}")):
        assert "[bold red]{{7*7}}\\x1b[2J" in shown.stdout
        assert "\x1b" not in shown.stdout
        assert KEY[:12] not in shown.stdout


def test_a_page_that_is_full_says_what_it_left_out(show, monkeypatch):
    monkeypatch.setattr(layout, "MAX_TASKS", 2)
    monkeypatch.setattr(layout, "TEXT_BYTES", 16_000)
    page = show([run for name in "abc" for run in parting(name)])
    assert "draws 2 of 3 tasks" in (said := page.locator("#left-out").inner_text())
    assert "text for 1 of them" in said
    page.select_option("#task-choice", index=1)
    assert "left out" in page.locator("#step").inner_text()


def test_a_long_step_opens_in_full_even_when_it_is_compressed(show, monkeypatch):
    monkeypatch.setattr(layout, "PLAIN_BYTES", 0)
    output = "".join(f"línea {i}\n" for i in range(5000))
    page = show([made([("", "cat big.txt", output)], bool(i), f"run-{i}") for i in range(2)])
    expect(page.locator("#step pre")).to_have_count(3)
    assert page.locator("#step pre").last.text_content() == output


def test_the_task_the_run_and_the_step_survive_a_reload_and_back(show):
    page = show(parting("first") + parting("a b&c#d"))
    page.select_option("#task-choice", label="first · 5 of 10 pass")
    page.get_by_label("first-4, step 2").click()
    page.get_by_role("link", name="Across tasks").click()
    page.get_by_label("Clearest divergence").get_by_role("link", name="a b&c#d").click()
    expect(page.locator("#run-title")).to_contain_text("a b&c#d-1")
    expect(page.locator("#task-choice")).to_be_in_viewport()
    for move in (page.go_back, page.go_back, page.reload):
        move()
        expect(page.locator("#run-title")).to_contain_text("first-4")
        assert page.inner_text("#task-choice option:checked").startswith("first")
        assert page.inner_text("#step h3").startswith("Step 2 ")
        assert page.locator("#alignment .id").first.inner_text() == "first-0"


def test_a_click_on_a_long_runs_curve_opens_that_very_step(show):
    page = show([made([f"cat {i}.py" for i in range(400)], False)])
    for number in (1, 200, 399):
        (dot := page.locator("#risk .dot").nth(number - 1)).scroll_into_view_if_needed()
        box = dot.bounding_box()
        for below in (0, 25):
            page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2 + below)
            expect(page.locator("#step h3")).to_contain_text(f"Step {number} ")


def test_the_steps_where_runs_part_stand_side_by_side_under_the_runs_own_numbers(show, tmp_path):
    back = Guard({"rules": [{"when": {"step": 1}, "do": {"rollback": {"to": "start"}}}]})
    for number in range(10):
        script = [bash("pwd"), bash("ls"), bash(f"cat {'wrong' if number % 2 else 'right'}.py"), "Done."]
        (work := tmp_path / f"work-{number}").mkdir()
        run, _ = play(back, script, work, journal=tmp_path / "j", run_id=f"r{number}", task_id="task")
        run.label(success=not number % 2)
    page = show(tmp_path / "j")
    good, bad = page.locator("#parting > div").all()
    assert re.search(r"r0, step 3.*cat right.py", good.inner_text(), re.DOTALL)
    assert re.search(r"r1, step 3.*cat wrong.py", bad.inner_text(), re.DOTALL)
    assert good.bounding_box()["y"] == bad.bounding_box()["y"]
    assert "step 3 of the passing run" in page.inner_text("#task-finding") and page.inner_text(
        "#step h3"
    ).startswith("Step 3")
    assert page.locator("#ruler span").all_inner_texts() == ["step", "2", "3", "4"]
    assert "step 3: cat wrong.py" in page.get_by_label("Examples").inner_text()


def test_agents_are_never_pooled_in_the_page_or_the_terminal(show, quick_cli, tmp_path):
    hedging = [replace(run, model="hedger") for run in hedgers()]
    once = [made(["ls"], i < 27, f"once-{i}", f"task-{i}", model="steady") for i in range(30)]
    page = show(hedging + once)
    first, second = page.locator(".sentence-finding").all_inner_texts()
    assert first.startswith("hedger passed 90 of 180 runs (50%) on 30 tasks;")
    assert "failure goes with higher hedging" in first
    assert second.startswith("steady passed 27 of 30 runs (90%) on 30 tasks; no task was run twice")
    assert "210 runs of 30 tasks by 2 agents" in page.inner_text("header")
    printed = quick_cli("analyze", saved(tmp_path / "runs.jsonl", hedging + once)).stdout
    assert printed.startswith(f"{first}\n{second}")
    for text in (page.inner_text("main"), printed):
        assert "117" not in text and "60 tasks" not in text
        assert "over the 30 tasks with at least 6 runs" in text


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_report_can_be_read_and_tapped_on_a_phone(show, tmp_path, scheme):
    forked(tmp_path / "j", tmp_path / "work").label(success=True)
    page = show([*hedgers(15), *parting(), tmp_path / "j"], **PHONE, color_scheme=scheme)
    assert page.locator(".plot:visible").count() > 1
    assert smallest_side(page, "button.cell") >= 40
    page.select_option(
        "#task-choice", label=page.locator("#task-choice option", has_text="words").inner_text()
    )
    page.get_by_label("forked, step 4").tap()
    expect(page.locator("#step")).to_contain_text("echo right")
    assert_readable(page)


def test_focus_follows_a_link_and_back_returns_to_it(show):
    page = show(parting("first") + parting("second"))
    link = page.get_by_label("Clearest divergence").get_by_role("link", name="second")
    link.scroll_into_view_if_needed()
    before = page.evaluate("scrollY")
    link.click()
    expect(page.locator("#task")).to_be_focused()
    page.go_back()
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == before > 0


def test_an_unknown_task_or_run_in_the_address_is_named(show):
    page = show(parting())
    expect(page.locator("#not-found")).to_be_empty()
    unknown = {"task=task&run=gone": "no run gone", "task=other": "the task other", "step=99": "no step 99"}
    for address, words in unknown.items():
        page.goto(f"{page.url.partition('#')[0]}#{address}")
        expect(page.locator("#not-found")).to_contain_text(words)
        expect(page.locator("#not-found")).to_be_in_viewport()


def test_long_names_of_runs_are_shown_whole_on_a_phone(show):
    runs = [
        replace(run, run_id=f"{n % 2}-night-batch-of-the-second-of-may-{n}")
        for n, run in enumerate(parting())
    ]
    page = show(runs, **PHONE)
    names = page.locator("#alignment .id")
    expect(names).to_have_count(10)
    assert names.evaluate_all("all => all.every(node => node.scrollWidth <= node.clientWidth)")


def test_the_figures_on_the_page_are_those_of_the_runs(show):
    steps = {"a": [1, 3, 5, 7], "b": [2, 4]}
    runs = [
        made(["ls"] * n, n < 5, f"{task}{n}", task, cost=n / 10) for task, own in steps.items() for n in own
    ]
    page = show(runs)

    def rows(title):
        found = page.get_by_label(title).locator("tbody tr").all_inner_texts()
        return [row.split("\t") for row in found]

    # Task a passes 2 of 4 and task b 2 of 2. Of a's 6 pairs, 2 agree. All runs cost $2.20.
    assert rows("Correctness") == [["(not named)", "2", "4 of 6", "75%", "66.7%", "$0.55"]]
    assert rows("Passes in k runs") == [["1", "0.750", "0.750"], ["2", "0.917", "0.583"]]
    assert [row[:4] for row in rows("Spread")[::2]] == [
        ["steps", "2.5", "4.5", "7"],
        ["cost in dollars", "0.15", "0.35", "0.6"],
    ]


def test_the_menu_of_tasks_counts_no_unlabelled_run_as_failed(show):
    labels = {"a": [True, False, None], "b": [None, None]}
    page = show(
        [made(["ls"], ok, f"{task}{i}", task) for task in labels for i, ok in enumerate(labels[task])]
    )
    expect(page.locator("#task-choice option")).to_have_text(["a · 1 of 2 pass", "b · no labels"])
