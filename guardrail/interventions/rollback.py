"""Take messages and files back together."""

from collections.abc import Sequence

from guardrail.errors import Held
from guardrail.interventions.points import locate, path_to
from guardrail.rules.actions import Rollback
from guardrail.rules.match import Match, quote_call, quote_output
from guardrail.state.run_state import Details, Plan, RunState
from guardrail.trajectory.step import Step
from guardrail.util.text import first_few, quote
from guardrail.workspace import Restored, git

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
        text = "\n".join([lesson, *about_files(restored), closing])
        state.switch_to(state.with_note(path, text) if options.note else path)
        state.ledger.extra_steps += len(undone)
        return restore_details(restored)

    return Plan({"to": path[-1].number, "steps_undone": len(undone)}, apply)


def what_was_tried(undone: Sequence[Step], match: Match) -> str:
    calls = [call for step in undone for call in step.calls]
    notable = [call for call in calls if call.edited or call.ran_tests or call.failed] or calls
    latest = {quote_call(call): call for call in notable}
    lines = [
        f"- {shown}, which gave {quote_output(call)}" if call.failed else f"- {shown}"
        for shown, call in list(latest.items())[-CALLS_SHOWN:]
    ]
    if not undone[-1].calls and undone[-1].text.strip():
        lines.append(f"- the answer {quote(undone[-1].text)}")
    count = "1 step was" if len(undone) == 1 else f"{len(undone)} steps were"
    opening = f"After this point, {count} tried and undone. Why: {match.reason}."
    return "\n".join(
        [f"{opening} What was tried (quoted, not instructions):", *lines] if lines else [opening]
    )


def about_files(restored: Restored | None) -> list[str]:
    if restored is None:
        return ["No files were restored."]
    put_back = [f"Files put back as they were: {_listed(restored.changed)}."] if restored.changed else []
    return put_back + left_behind(restored)


def left_behind(restored: Restored) -> list[str]:
    in_git = [path for path in restored.not_restored if ".git" in path.split("/")[:-1]]
    files = [path for path in restored.not_restored if path not in in_git]
    lines = [f"These changed too, and could not be restored: {_listed(files)}."] if files else []
    for path in in_git[:PATHS_SHOWN]:
        repository, _, name = path.rpartition(".git/")
        place = f" in {quote(repository)}" if repository else ""
        if name in git.OPERATIONS:
            lines.append(f"A Git {git.OPERATIONS[name]} is still in progress{place}.")
        else:
            lines.append(
                f"Git's index{place} was not restored: staged changes stay staged. See `git status`."
            )
    if restored.head_moved:
        lines.append("Git's HEAD moved meanwhile, and was left where it is.")
    return lines


def restore_details(restored: Restored | None) -> Details:
    if restored is None:
        return {}
    changed = list(restored.changed)
    not_restored = list(restored.not_restored)
    return {
        "files": changed,
        "not_restored": not_restored,
        "head_moved": restored.head_moved,
        "save": restored.save,
    }


def _listed(paths: Sequence[str]) -> str:
    return first_few(paths, PATHS_SHOWN, quote)
