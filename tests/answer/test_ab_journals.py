import pytest

from guardrail import Guard, InputError
from guardrail.experiments.journals import compare_journals
from guardrail.testing import ScriptedModel, call


def traffic(folder, runs, name="mine", label=True, **keys):
    """A scripted agent that passes only if it is nudged, or in every fourth run."""
    guard = Guard({"name": name, "rules": [{"name": "early", "when": {"step": 1}, "do": "nudge"}], **keys})
    for i in range(runs):
        model = ScriptedModel([call("bash", command="ls"), "Done."])
        run = guard.run(
            lambda messages, _, model=model: model.step(messages, lambda *_: "app.py"),
            [{"role": "user", "content": "Fix it."}],
            journal=folder,
            run_id=f"{name}-{keys}-{i}",
        )
        if label:
            run.label(success=bool(run.interventions) or i % 4 == 0)


@pytest.mark.parametrize("text", [True, False])
def test_guarded_runs_meet_the_held_out_ones(tmp_path, text):
    traffic(tmp_path, 60, holdout=0.3, journal_text=text)
    found = compare_journals(tmp_path, price=2.0)
    held_out, guarded = found.arms.values()
    (comparison,) = found.comparisons
    assert (held_out.trials + guarded.trials, guarded.success.value, comparison.verdict) == (60, 1, "helps")
    assert comparison.difference.value == 1 - held_out.success.value
    assert (comparison.rules[0].fired, comparison.rules[0].control_runs) == (guarded.trials, held_out.trials)
    assert guarded.cost.mean == pytest.approx(guarded.tokens.mean * 2e-6) and guarded.tokens.mean > 0


def test_a_dry_run_shows_where_rules_would_fire_and_never_joins_a_later_control(tmp_path):
    traffic(tmp_path, 8, holdout=1.0)
    dry = compare_journals(tmp_path)
    assert (dry.comparisons, dry.tables[0].rows) == ([], [["early", 8, "25%"]])
    assert "nothing to compare" in dry.html()
    traffic(tmp_path, 12, holdout=0.5)
    found = compare_journals(tmp_path)
    assert sum(arm.trials for arm in found.arms.values()) == 12
    assert "Left out: 8 runs whose `holdout` left nothing to chance." in found.notes


def test_each_policy_has_its_own_control(tmp_path):
    for name in "ab":
        traffic(tmp_path, 12, name, holdout=0.5)
    pairs = [(c.arm, c.against) for c in compare_journals(tmp_path).comparisons]
    assert pairs == [("a", "a, held out"), ("b", "b, held out")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [({}, "set `holdout: 0.1`"), ({"holdout": 0.5, "label": False}, "no run has a label")],
)
def test_journals_that_cannot_answer_say_what_they_lack(tmp_path, options, cause):
    traffic(tmp_path, 2, **options)
    with pytest.raises(InputError, match=cause):
        compare_journals(tmp_path)


def test_the_command_reads_a_folder_of_journals(tmp_path, quick_cli):
    traffic(tmp_path, 40, holdout=0.5)
    assert "mine helps" in quick_cli("ab", "--journals", tmp_path).stdout


def test_the_page_never_takes_the_place_of_an_input(tmp_path, quick_cli):
    traffic(tmp_path, 6, holdout=0.5)
    journal = next(tmp_path.glob("*.gz"))
    before = journal.read_bytes()
    ran = quick_cli("ab", "--journals", tmp_path, "--html", journal)
    assert (ran.returncode, journal.read_bytes()) == (2, before) and "already uses that file" in ran.stderr


def test_a_holdout_that_cannot_tell_yet_is_kept_and_its_arms_are_not_called_equal(tmp_path):
    traffic(tmp_path, 24, holdout=0.3, rules=[])
    page = compare_journals(tmp_path).html()
    assert "Keep the holdout for now." in page and "tasks." in page and "trials in each arm" not in page
