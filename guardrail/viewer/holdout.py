"""What the held-out runs say so far. The comparison is that of `guardrail ab --journals`."""

from collections.abc import Sequence
from typing import Any

from guardrail.errors import InputError
from guardrail.experiments.figures import Firing, Trial
from guardrail.experiments.journals import LiveTrial, compare_live_trials
from guardrail.viewer.summary import RunOverview

PEEKING = (
    "This answer changes as runs arrive, and at times will look sure by chance."
    " Decide at a number of runs that you chose beforehand."
)


def holdout_answer(runs: Sequence[RunOverview]) -> dict[str, Any]:
    """The `comparisons` of guarded with held-out `runs`, and `notes`, which say why if there are none."""
    trials = [
        LiveTrial(run.holdout, run.held_out, _trial(run, number))
        for number, run in enumerate(runs)
        if run.is_journal
    ]
    try:
        answer = compare_live_trials(trials)
    except InputError as error:
        return {"comparisons": [], "notes": [f"Not known yet: {error}."]}
    comparisons = [
        {"verdict": comparison.verdict, "sentence": sentence}
        for comparison, sentence in zip(answer.comparisons, answer.sentences, strict=True)
    ]
    notes = list(answer.notes)
    if comparisons:
        notes.append(PEEKING)
    return {"comparisons": comparisons, "notes": notes}


def _trial(run: RunOverview, number: int) -> Trial:
    return Trial(
        run.policy or "",
        run.task_id or run.run_id,
        number,
        run.success,
        run.steps,
        run.tokens,
        run.cost,
        outcome=run.outcome or "unfinished",
        fired=tuple(Firing(made.step, made.rule, made.action) for made in (*run.fired, *run.held)),
        estimated=run.estimated,
    )
