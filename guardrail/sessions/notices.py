"""Notices tell the person at an agent's screen what the guard did and found, in front of the next reply.

The agent keeps them in its transcript. They are taken out of every later request, so no model sees them.
"""

from collections.abc import Mapping
from typing import Any

from guardrail.run import Answer, NextStep, Replace, Run, Stop
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.verdict import Verdict
from guardrail.util.text import count, first_few, shorten
from guardrail.verdicts import reviewer

REASON_LIMIT = 200
VERDICT_LIMIT = 4000
FILES_SHOWN = 5
NEXT_BRANCH = "The attempt above is set aside, and its changes are undone. The next one starts."
NOT_CHECKED_YET = (
    "Not checked yet, since a background task is running. The work is checked when it ends, or at exit."
)
_ABOUT_FILES = {
    "files": "Files restored: {}.",
    "unsure": "You may have edited {} too; `guardrail undo` brings a file back.",
    "others_edits": "Your edits were kept: {}.",
    "not_restored": "Not restored: {}.",
}
_TOLD = ("rollback", "retry", "fork", "switch_model")  # without a notice, the screen would mislead


def news(run: Run, step: NextStep) -> list[str]:
    """What the person should know of `step`, which `run` has just taken."""
    sentences = list(map(outcome_of, step.settled))
    if (
        run.forking
        and isinstance(step, Replace)
        and all(made.action != "fork" for made in step.interventions)
    ):
        sentences.append(NEXT_BRANCH)
    for made in step.interventions:
        if made.action == "fork" and run.forking:  # by its end, a commit may be long gone
            sentences.append(describe(made) + _restored({"git": made.details.get("git")}))
        elif made.action in _TOLD:
            sentences.append(describe(made))
        sentences.append(outcome_of(made))
    sentences += [describe_held(held) for held in step.held if held.action in _TOLD]
    if isinstance(step, Answer | Stop):
        sentences += verdict_lines(run.evidence)
    return [sentence for sentence in sentences if sentence]


def describe(made: Intervention) -> str:
    """What `made` did, and why."""
    details = made.details
    reason = made.reason.removeprefix("the work was handed in; ")
    reason = shorten(reason, REASON_LIMIT).rstrip(".")
    undone = count(details.get("steps_undone", 0), "step")
    did = {
        "nudge": "Sent the agent a note",
        "edit_context": "Edited what the model sees",
        "rollback": f"Took back {undone}",
        "retry": f"Took back {undone}, and started again with {details.get('model') or 'the same model'}",
        "fork": "Began several attempts, to keep the best",
        "switch_model": f"Went on with {details.get('model')}",
        "stop": "Stopped the run",
        "deny": "Denied a call",
        "ask": "Asked before a call",
    }.get(made.action, made.action)
    sentence = f"{did} (rule {made.rule}: {reason})."
    if made.action == "fork":
        return sentence
    return sentence + _restored(details)


def outcome_of(made: Intervention) -> str | None:
    """Which attempt stands, once the fork `made` is over, or if the retry `made` was itself taken back."""
    details = made.details
    if why_not := details.get("best_not_kept"):
        return f"The best attempt could not be put back, because {why_not}."
    if "kept_attempt" in details:
        restored = _restored(details["kept"])
        why = "since the provider refused the retry" if details.get("refused") else "which was better"
        return f"Went back to attempt {details['kept_attempt']}, {why}.{restored}"
    if "winner" in details:
        kept = f"attempt {details['winner']}" if details["winner"] else "the work from before the attempts"
        early = ""
        if "ended_early" in details:
            early = f"The attempts ended early, because {details['ended_early']}. "
        return f"{early}Kept {kept}, and took back the rest.{_restored(details)}"
    return None


def describe_held(held: Intervention) -> str:
    """Why the action `held` was not carried out."""
    return f"No {held.action} by rule {held.rule}, because {held.held}."


def describe_verdict(verdict: Verdict) -> str:
    """The status of the work that stands and its evidence. If it is unchecked, also what to do."""
    text = verdict.describe()
    if verdict.status == "unchecked":
        advice = [check.reason for check in verdict.checks if check.reason and check.reason not in text]
        text = " ".join([text, *advice])
    elif any(check.status == "rejected" and not check.summary for check in verdict.checks):
        text = " ".join([text, *verdict.reasons[:1]])
    return shorten(text, VERDICT_LIMIT)


def verdict_lines(verdict: Verdict | None) -> list[str]:
    """`describe_verdict`, and then a reviewer's findings with the commands that apply them."""
    if verdict is None:
        return []
    lines = [describe_verdict(verdict)]
    for check in verdict.checks:
        if check.kind == "review":
            lines += reviewer.lines(check)
    return lines


def _restored(details: Mapping[str, Any]) -> str:
    """Sentences on the files and Git's state after a restore, each with a space before it."""
    sentences = [
        template.format(first_few(details[key], FILES_SHOWN))
        for key, template in _ABOUT_FILES.items()
        if details.get(key)
    ]
    if git := details.get("git"):
        sentences.append(f"Git: {'; '.join(git)}.")
    return "".join(f" {sentence}" for sentence in sentences)
