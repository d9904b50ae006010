import json
from dataclasses import replace

import pytest
from browser import chromium

from guardrail import InputError
from guardrail.cli.reports import show
from guardrail.experiments.answer import answer
from guardrail.experiments.figures import Firing, Trial
from guardrail.report import Table

STUCK = (Firing(3, "stuck", "nudge"),)


def arm(name, verdicts, first=0, **fields):
    """`verdicts` has a word for each task and a letter for each trial: Pass, Fail, or no verdict."""
    return [
        Trial(name, f"t{task}", number, {"P": True, "F": False}.get(letter), **{"tokens": 100, **fields})
        for task, word in enumerate(verdicts.split(), first)
        for number, letter in enumerate(word)
    ]


def test_an_arm_has_its_rates_and_its_bill():
    trials = arm("off", "PPF FFF", cost=1.0, seconds=2.0) + arm("off", "PPP", 2, cost=4.0, tokens=400)
    off = answer(trials, control="off").arms["off"]
    assert (off.passes, off.trials, off.success.value) == (5, 9, 5 / 9)
    assert off.pass_at_k == pytest.approx({1: 5 / 9, 2: 2 / 3, 3: 2 / 3})
    assert off.pass_hat_k == pytest.approx({1: 5 / 9, 2: 4 / 9, 3: 1 / 3})
    assert (off.tokens.mean, off.tokens.sd, off.tokens.median, off.seconds.mean) == (200, 150, 100, 2)
    assert (off.cost_per_solved, off.tokens_per_solved) == (18 / 5, 1800 / 5)


def test_the_sentences_say_helps_hurts_or_cannot_tell():
    trials = arm("off", "F " * 20 + "P " * 20) + arm("good", "P " * 40) + arm("bad", "F " * 40, fired=STUCK)
    found = answer(trials + arm("near", "P " + "F " * 19 + "P " * 20), control="off")
    assert [c.verdict for c in found.comparisons] == ["helps", "hurts", "cannot tell yet"]
    assert found.sentences[0].startswith("good helps: +50.0 points")
    assert found.sentences[1].endswith("Do not intervene this way.")
    assert f"about {found.comparisons[2].needed.tasks:,} tasks." in found.sentences[2]


def test_the_trials_needed_would_settle_it():
    def compared(copies):
        trials = arm("off", "F F F P P P P P P P " * copies) + arm("on", "P P F F P P P P P P " * copies)
        return answer(trials, control="off").comparisons[0]

    # McNemar: (1.96 + 0.84)² * 0.3 of pairs that disagree / 0.1²
    assert compared(2).needed.trials == pytest.approx(235, abs=2)
    assert compared(24).verdict == "helps"


def test_several_arms_widen_the_intervals_but_for_the_primary():
    trials = arm("off", "F " * 5 + "P " * 30) + [t for name in "abc" for t in arm(name, "P " * 35)]
    assert [c.verdict for c in answer(trials, control="off").comparisons] == ["cannot tell yet"] * 3
    verdicts = [c.verdict for c in answer(trials, control="off", primary="b").comparisons]
    assert verdicts == ["cannot tell yet", "helps", "cannot tell yet"]


def test_each_rule_has_its_recovered_and_disrupted_runs():
    both = (*STUCK, Firing(5, "late", "stop"), Firing(9, "stuck", "nudge"))
    trials = (
        arm("off", "F F P P")
        + arm("on", "P P", fired=STUCK)
        + arm("on", "F", 2, fired=both)
        + arm("on", "P", 3)
    )
    (found,) = answer(trials, control="off").comparisons
    assert (found.fired, found.recovered, found.disrupted) == (3, 2, 1)
    assert [(r.rule, r.fired, r.recovered, r.disrupted) for r in found.rules] == [
        ("late", 1, 0, 1),
        ("stuck", 3, 2, 1),
    ]
    (apart,) = answer(trials, control="off", paired=False).comparisons
    assert (apart.recovered, apart.rules[0].disrupted) == (None, None)
    assert answer(trials, control="off", apart=["on"]).comparisons == [apart]


def test_an_infrastructure_error_is_no_failure_and_takes_its_pair_with_it():
    trials = (
        arm("off", "P F P")
        + arm("on", "P")
        + arm("on", "?", 1, error="timeout", retried=2)
        + arm("on", "?", 2)
    )
    found = answer(trials, control="off")
    on, (comparison,) = found.arms["on"], found.comparisons
    assert (on.success.value, on.errors, on.ungraded, comparison.trials, comparison.difference.value) == (
        1,
        1,
        1,
        1,
        0,
    )
    assert "on: 1 trial left out for errors. An error is no failure." in found.notes


def test_failures_are_counted_by_step_trouble_and_ending():
    trials = arm("off", "FFP", steps=9, outcome="step limit", trouble="loop", trouble_step=4) + arm(
        "off", "F", 1, steps=2
    )
    failures = answer(trials, control="off").arms["off"].failures
    assert (failures.by_outcome, failures.by_last_step) == ({"step limit": 2, "finished": 1}, {2: 1, 9: 2})
    assert (failures.by_trouble, failures.by_trouble_step) == ({"loop": 2}, {4: 2})


def test_only_a_capability_task_that_never_failed_in_five_trials_graduates():
    trials = arm("off", "PPPPP PPPP PPPPPF") + arm("off", "PPPPP", 3, kind="regression")
    assert answer(trials, control="off").arms["off"].graduates == ["t0"]


def test_guarded_arms_also_meet_the_retries_control():
    trials = arm("off", "F F") + arm("on", "P P") + arm("retries", "P F")
    found = answer(trials, control="off", also_against=["retries"]).comparisons
    pairs = [(c.arm, c.against, c.difference.value) for c in found]
    assert pairs == [("on", "off", 1), ("retries", "off", 0.5), ("on", "retries", 0.5)]


def test_a_misnamed_control_is_refused():
    with pytest.raises(InputError, match="did you mean 'off'"):
        answer(arm("off", "P"), control="of")


@pytest.mark.parametrize("verdicts", ["?", "P", "F", "PP PP", "FF FF", "P? ?F"])
@pytest.mark.parametrize("holdouts", [None, {"on": "off"}])
def test_any_thin_result_can_be_shown_in_every_form(verdicts, holdouts, tmp_path, capsys):
    found = answer(
        arm("off", verdicts, tokens=0) + arm("on", verdicts, fired=STUCK), control="off", holdouts=holdouts
    )
    show(found.report(), True, tmp_path / "answer.html")
    assert json.loads(capsys.readouterr().out)["comparisons"][0]["verdict"] == "cannot tell yet"
    show(found.report())
    assert "on: cannot tell yet" in capsys.readouterr().out
    assert "on: cannot tell yet" in (tmp_path / "answer.html").read_text()


def test_names_stay_text_in_the_terminal_and_the_page(tmp_path, capsys):
    name = "<img src=x onerror=alert(1)>[red]\x1b[2J"
    trials = arm("off", "PF FF PP", steps=4) + arm(
        name, "PP FP PP", steps=6, fired=(Firing(1, name, "nudge"),)
    )
    trials = [replace(trial, outcome=name, trouble=name, trouble_step=2) for trial in trials]
    found = answer(trials, control="off", name=name, notes=[name], tables=[Table(name, [name], [[name]])])
    show(found.report(), html=tmp_path / "answer.html")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed and "[red]" in printed
    with chromium() as browser:
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "answer.html").as_uri())
        assert page.locator("img").count() == 0 and len(requests) == 1
        assert page.inner_text("h1").startswith("A/B test: <img src=x")
        assert page.locator(".plot").count() == 7


def test_an_arm_that_hurts_may_be_worth_its_saving_in_dollars_alone():
    cheap = arm("cheap", "P " * 20 + "F " * 20, cost=0.1, fired=STUCK)
    (sentence,) = answer(arm("off", "P " * 40, cost=1.0) + cheap, control="off").sentences
    assert sentence.startswith("cheap hurts") and sentence.endswith("unless the saving is worth that.")
