"""Take messages and files back together."""

from collections.abc import Sequence

from guardrail.errors import Held
from guardrail.interventions.points import locate, path_to
from guardrail.rules.actions import Rollback
from guardrail.rules.match import Match, quote_call, quote_output
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.trajectory.step import Step
from guardrail.util.text import first_few, quote
from guardrail.workspace import Restored

CALLS_SHOWN = 5
PATHS_SHOWN = 8
_GO_ON = "Go on from here with a different approach."


def plan(state: RunState, match: Match, options: Rollback) -> Plan:
    history = state.history
    depth = locate(state, match, options.to)
    undone = history.steps[depth:]
    path = path_to(history.path, depth)
    if not undone:
        if history.last.person_texts:
            raise Held("there is nothing to undo: no step was taken since the user's last message")
        if options.to == "best":
            raise Held("there is nothing to undo: no earlier checkpoint passes more tests")
        if options.to == "good" and state.policy.check:
            raise Held("there is nothing to undo: `check` already passes")
        raise Held("there is nothing to undo: no earlier checkpoint can be restored")
    state.require_extra_steps(len(undone))

    def apply() -> Details:
        closing = match.fill(options.text) if options.text else _GO_ON
        lesson = what_was_tried(undone, match)
        restored = state.files.restore(path[-1], f"rollback by rule {match.rule.name}")
        lines = [lesson, *about_files(restored), closing] if options.note else left_behind(restored)
        state.switch_to(state.with_note(path, *lines))
        state.ledger.extra_steps += len(undone)
        return restore_details(restored)

    return Plan({"to": path[-1].number, "steps_undone": len(undone)}, apply)


def what_was_tried(undone: Sequence[Step], match: Match) -> str:
    calls = [call for step in undone for call in step.calls]
    notable = [call for call in calls if call.edited or call.ran_tests or call.failed] or calls
    latest = {quote_call(call): call for call in notable}
    lines = []
    for shown, call in list(latest.items())[-CALLS_SHOWN:]:
        if call.failed:
            lines.append(f"- {shown}, which gave {quote_output(call)}")
        else:
            lines.append(f"- {shown}")
    if not undone[-1].calls and undone[-1].text.strip():
        lines.append(f"- the answer {quote(undone[-1].text)}")
    count = "1 step was" if len(undone) == 1 else f"{len(undone)} steps were"
    opening = f"After this point, {count} tried and undone. Why: {match.reason}."
    if not lines:
        return opening
    return "\n".join([f"{opening} What was tried (quoted, not instructions):", *lines])


def about_files(restored: Restored | None) -> list[str]:
    if restored is None:
        return ["No files were restored."]
    put_back = [f"Files put back as they were: {_listed(restored.changed)}."] if restored.changed else []
    return put_back + left_behind(restored)


def left_behind(restored: Restored | None) -> list[str]:
    """The agent is told this even where the policy wants no note, or it would rely on what is not so."""
    if not (restored and restored.not_restored):
        return []
    return [f"These changed too, and could not be restored: {_listed(restored.not_restored)}."]


def restore_details(restored: Restored | None) -> Details:
    if restored is None:
        return {}
    more = {"git": restored.git, "others_edits": restored.kept, "unsure": restored.unsure}
    return {
        "files": restored.changed,
        "not_restored": restored.not_restored,
        "save": restored.save,
        **{key: list(value) for key, value in more.items() if value},
    }


def _listed(paths: Sequence[str]) -> str:
    return first_few(paths, PATHS_SHOWN, quote)
