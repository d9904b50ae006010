"""The page of `guardrail ab`, in a browser."""

from dataclasses import replace

import pytest
from browser import DESKTOP, PHONE, assert_readable
from made_runs import made, saved

from guardrail.experiments.answer import answer
from guardrail.experiments.figures import Firing, Trial
from guardrail.experiments.recorded import compare_recorded


def trials(arm, passes, **fields):
    return [
        Trial(arm, f"t{task}", number, (task + number) % 10 < passes, 9, 1000, trouble_step=4, **fields)
        for task in range(30)
        for number in range(3)
    ]


@pytest.mark.parametrize(
    "screen", [DESKTOP, {**PHONE, "color_scheme": "dark"}], ids=["desktop", "dark phone"]
)
def test_the_page_opens_with_the_arm_to_choose_and_can_be_read(open_page, tmp_path, screen):
    guarded = trials("forking", 8, trouble="loop", fired=(Firing(4, "stuck", "fork"),))
    lost = replace(guarded[0], number=9, success=None, error="timed out")
    does = {"plain": "The agent alone.", "forking": "Forks on a loop."}
    found = answer([*trials("plain", 3, trouble="loop"), *guarded, lost], control="plain", descriptions=does)
    (path := tmp_path / "answer.html").write_text(found.html(), encoding="utf-8")
    page = open_page(path.as_uri(), **screen)
    assert page.inner_text("main > :first-child").startswith("Choose forking")
    assert "Forks on a loop." in page.get_by_label("What each arm does").inner_text()
    assert "An error is no failure" in page.inner_text(".sentence-note")
    assert page.locator(".plot:visible").count() == 7
    assert_readable(page)


def test_arms_with_different_alarms_show_the_same_first_trouble(tmp_path):
    runs = [made(["ls", *["cat a"] * 3], bool(i % 2), str(i), f"t{i // 2}") for i in range(8)]
    late = [{"name": "late", "when": {"step": {"above": 50}, "loop": True}, "do": "stop"}]
    policies = [{"name": f"p{i}", "false_alarms": rate, "rules": late} for i, rate in enumerate((0.01, 0.99))]
    found = compare_recorded([saved(tmp_path / "runs.jsonl", runs)], policies)
    assert [arm.failures.by_trouble_step for arm in found.arms.values()] == [{4: 4}] * 3
    assert found.descriptions["p0"] == (
        "When step is above 50 and a cycle of 1 to 5 steps has given the same results three times:"
        " stop (rule late). With false_alarms: 0.01."
    )


def test_the_figures_on_the_page_are_those_of_the_trials_in_the_unit_of_their_cost(open_page, tmp_path):
    plain = trials("plain", 3, cost=2.0)
    dear = trials("dear", 6, cost=3.0, fired=(Firing(4, "stuck", "retry"),))
    found = answer(plain + dear, control="plain", cost_unit="processor seconds")
    (path := tmp_path / "answer.html").write_text(found.html(), encoding="utf-8")
    page = open_page(path.as_uri())

    def rows(title):
        found = page.get_by_label(title, exact=True).locator("tbody tr").all_inner_texts()
        return [[cell.partition(" (")[0] for cell in row.split("\t")] for row in found]

    assert [row[:3] for row in rows("Trials that passed")] == [
        ["plain", "27/90", "30%"],
        ["dear", "54/90", "60%"],
    ]
    assert rows("Against plain") == [["dear", "+30.0", "+50%", "+0%", "90 runs"]]
    assert rows("Per solved task") == [["plain", "3.33k", "6.67"], ["dear", "1.67k", "5"]]
    assert rows("Runs in which each rule fired") == [["dear", "stuck", "90", "60%", "30%", "27", "0"]]
    text = page.inner_text("main")
    assert "5 processor seconds per solved task" in text and "at 50% more cost" in text
    assert "$" not in text and "dollars" not in text and "change in tokens" not in text


def test_failed_runs_are_all_counted_and_their_steps_are_ones_that_they_reached():
    endings = {"finished": 1, "step limit": 9, "time limit": 9, "context full": 1}
    found = answer(
        [Trial("a", end, 1, False, steps, outcome=end) for end, steps in endings.items()], control="a"
    )
    (table,) = (part for part in found.report().parts if getattr(part, "title", "").startswith("Failed runs"))
    assert table.rows == [["a", "finished: 1, step limit: 1, other: 2", "1 (1 to 9)"]]


def test_arms_are_shown_in_the_unit_that_they_were_ranked_by():
    found = answer(trials("plain", 3, cost=2.0) + trials("local", 6), control="plain")
    assert found.headline.count("tokens per solved task") == 2


def test_a_change_in_cost_that_two_tasks_cannot_bound_says_so():
    costs = {("plain", "a"): 1, ("plain", "b"): 1, ("dear", "a"): 1, ("dear", "b"): 9}
    found = answer([Trial(*key, 1, True, cost=cost) for key, cost in costs.items()], control="plain")
    assert "+400% (too few tasks)" in found.html() and "left is cheaper" not in found.html()


def test_long_names_of_arms_stay_distinct_in_every_plot_on_a_phone(open_page, tmp_path):
    names = [f"nudge-with-the-longer-note-version-{end}" for end in ("alpha", "beta")]
    found = answer(trials("plain", 3) + trials(names[0], 4) + trials(names[1], 5), control="plain")
    (path := tmp_path / "answer.html").write_text(found.html(), encoding="utf-8")
    page = open_page(path.as_uri(), **PHONE)
    for plot in page.locator(".plot:visible").all_text_contents():
        assert names[0] in plot and names[1] in plot


def test_a_single_arm_is_not_said_to_share_steps_with_a_control():
    page = answer(trials("plain", 3), control="plain").html()
    assert "nothing to compare plain with" in page and "Each trial and its control" not in page
