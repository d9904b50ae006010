"""The page of `guardrail ab`, in a browser."""

from dataclasses import replace

import pytest
from browser import DESKTOP, PHONE, assert_readable
from made_runs import made, saved

from guardrail.experiments.recorded import compare_recorded
from guardrail.experiments.results.answer import answer
from guardrail.experiments.results.trial import Firing, Trial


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
    assert "neither passes nor failures" in page.inner_text("#notes")
    assert page.locator("svg:visible").count() == 7
    assert_readable(page)


def test_arms_with_different_alarms_show_the_same_first_trouble(tmp_path):
    runs = [made(["ls", *["cat a"] * 3], bool(i % 2), str(i), f"t{i // 2}") for i in range(8)]
    late = [{"name": "late", "when": {"step": {"above": 50}, "loop": True}, "do": "stop"}]
    policies = [{"name": f"p{i}", "false_alarms": rate, "rules": late} for i, rate in enumerate((0.01, 0.99))]
    found = compare_recorded([saved(tmp_path / "runs.jsonl", runs)], policies)
    assert [arm.failures.by_trouble_step for arm in found.arms.values()] == [{4: 4}] * 3
    assert found.descriptions["p0"] == (
        "When step is above 50 and a cycle of 1 to 5 steps has given the same results three times:"
        " stop (rule late)."
    )


def test_old_results_that_count_alarms_as_trouble_draw_no_chart_of_it():
    page = answer(trials("a", 3, trouble="loop") + trials("b", 3, trouble="alarm"), control="a").html()
    assert "had shown a symptom" not in page and "had ended by each step" in page
