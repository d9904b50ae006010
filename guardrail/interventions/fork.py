"""Make several attempts from one checkpoint, and keep the best.

`plan` starts the first branch. `after_step` decides whether the running branch has ended. `end_branch`
then starts the next one or calls `conclude`, which installs the winner. `parallel.py` runs the branches
at once, under the same rules.
"""

from collections.abc import Sequence
from dataclasses import replace

from guardrail.attempts import Attempt, Ending, Ranking, best, named_selectors
from guardrail.attempts.choice import verified
from guardrail.errors import Held
from guardrail.interventions.rollback import (
    CHECK_UNKNOWN,
    about_files,
    best_not_kept,
    left_behind,
    locate,
    path_to,
    require_room,
    restore_details,
    what_was_tried,
)
from guardrail.monitor.monitor import Reading
from guardrail.rules.match import Match
from guardrail.rules.rule import Fork
from guardrail.state.run_state import Details, ForkState, Plan, RunState
from guardrail.state.signals import agrees, update_confidence
from guardrail.trajectory.transcript import Checkpoint
from guardrail.trajectory.verdict import Verdict
from guardrail.verdicts.judge import Comparison
from guardrail.workspace import Restored

LOOP_GRACE = 3  # steps that a branch gets to leave a loop that began before it
HINTS = (
    "Before you go on, question the assumption that you were most sure of.",
    "Look for the cause somewhere you have not looked yet.",
    "Reproduce the problem in the smallest way you can, and let that guide the change.",
    "Read the task again, and look for a simpler way to do what it asks.",
    "Work back from what a correct result would look like.",
)
# Where the selectors cannot tell attempts apart, the one whose ending comes first here wins.
_PREFERRED: Sequence[Ending] = ("finished", "steps", "forked", "cut", "hopeless", "stopped")


def plan(state: RunState, match: Match, options: Fork) -> Plan:
    # Without a note, an agent cannot go on from its own final answer. It can only give it again.
    point = options.origin
    if point == "here" and state.answered and not options.note:
        point = 1
    origin = locate(state, match, point)
    undone = state.history.steps[origin:]
    if state.answered and not (undone or options.note):
        raise Held("there is no checkpoint to answer again from")
    state.require_extra_steps(max(len(undone), 1))
    lesson = what_was_tried(undone, match) if undone else f"Noticed: {match.reason}."
    fork = ForkState(
        rule=match.rule.name,
        options=options,
        origin=origin,
        first=replace(state.as_attempt(_own_ending(state, match.reading) or "forked"), name="0"),
        lesson=lesson,
        hints=[match.fill(hint) for hint in options.hints] or list(HINTS),
    )
    _require_room(state, fork, 1)
    if "check" in options.select and "check" in state.verifiers.by_key and undone and fork.base.files:
        fork.first = tested(state, fork, fork.first)
        if fork.first.passed is None:
            raise Held(CHECK_UNKNOWN)  # good work could lose
    return Plan({"from": fork.base.number, "branches": options.branches}, lambda: _begin(state, fork))


def _begin(state: RunState, fork: ForkState) -> Details:
    state.files.begin_fork(f"fork by rule {fork.rule}")
    details = {}
    if fork.options.parallel and state.driven:
        state.switch_to(fork.first.path)  # no longer answered; `Run.drive` now starts the branches
    else:
        if fork.options.parallel:
            state.log.warn_once("parallel", "guardrail.branches_in_turn", why="parallel needs guard.run")
        try:
            details = _start_next_branch(state, fork)
        except Held:
            abandon(state)
            raise
    state.fork = fork
    return details


def _start_next_branch(state: RunState, fork: ForkState) -> Details:
    restored = state.files.restore(fork.base, f"fork by rule {fork.rule}")
    state.branch += 1
    state.switch_to(start_of_branch(state, fork, state.branch, restored))
    state.chosen_model = fork.first.model  # which wrote those messages
    state.use_model(model_of(state, fork, state.branch))
    return _add_restore(fork, restored)


def _add_restore(fork: ForkState, restored: Restored | None) -> Details:
    """The details of this restore, with the paths of the fork's earlier ones. Any may be a person's edit."""
    details = restore_details(restored)
    for key in ("files", "unsure", "others_edits"):
        if earlier := fork.restored.get(key):
            details[key] = sorted({*earlier, *details.get(key, ())})
    if "git" in fork.restored:  # where an earlier restore left a branch is no longer true
        details.setdefault("git", [])
    fork.restored = details
    return details


def model_of(state: RunState, fork: ForkState, index: int) -> str | None:
    models = fork.options.models
    if models:
        return state.policy.resolve_model(models[(index - 1) % len(models)])
    return fork.first.model


def _require_room(state: RunState, fork: ForkState, index: int) -> None:
    """A branch is expected to be like the first attempt, or where that has no steps, like the last step."""
    steps = fork.first.path[fork.origin + 1 :] or fork.first.path[-1:]
    if isinstance(fork.options.steps, int):
        steps = steps[: fork.options.steps]
    require_room(state, steps, fork.first.answered, model_of(state, fork, index))


def _has_room(state: RunState, fork: ForkState, index: int) -> bool:
    try:
        _require_room(state, fork, index)
    except Held:
        return False
    return within_budget(state, fork, [1])


def start_of_branch(
    state: RunState, fork: ForkState, index: int, restored: Restored | None = None
) -> list[Checkpoint]:
    path = path_to(fork.first.path, fork.origin)
    lines = left_behind(restored)
    if fork.options.note:
        files = about_files(restored) if restored else []
        lines = [fork.lesson, *files, fork.hints[(index - 1) % len(fork.hints)]]
    return state.with_note(path, *lines)


def after_step(state: RunState, fork: ForkState, reading: Reading) -> Details | None:
    """End the running branch if it is time. Returns the fork's details if that ends the fork."""
    ending = ending_of(state, fork, reading)
    next_length = len(state.history.steps) - fork.origin + 1
    if limit := state.limit_reached():
        state.limit = limit
        return end_branch(state, fork, ending or "cut", last=True)
    if not (ending or state.history.last.open or within_budget(state, fork, [next_length])):
        ending = "cut"
    if not ending:
        return None
    refused = state.history.last.step.ending == "stopped"  # the model is not asked again
    return end_branch(state, fork, ending, last=refused)


def ending_of(state: RunState, fork: ForkState, reading: Reading) -> Ending | None:
    """Why the branch in `state` ends at this step, apart from the budget."""
    length = len(state.history.steps) - fork.origin
    if passed_barrier(state, fork):
        return "barrier"
    if state.stop:
        return "stopped"
    if state.history.last.open and not state.answered:
        return None
    if (state.answered or length >= LOOP_GRACE) and (ending := _own_ending(state, reading)):
        return ending
    if isinstance(fork.options.steps, int) and length >= fork.options.steps:
        return "steps"
    return None


def _own_ending(state: RunState, reading: Reading) -> Ending | None:
    """How the attempt ended by its own doing. The first attempt is judged like any branch."""
    if state.answered:
        unusable = "broken_reply" in reading.symptoms or state.history.last.step.ending == "stopped"
        if unusable:
            return "hopeless"
        return "finished"
    if "loop" in reading.symptoms:
        return "hopeless"
    return None


def passed_barrier(state: RunState, fork: ForkState) -> bool:
    """Whether the branch can no longer be undone: the user wrote in it, or it made an irreversible call."""
    since = state.history.path[fork.origin :]
    user_wrote = not since or sum(len(c.person_texts) for c in since) > len(fork.base.person_texts)
    return user_wrote or bool(state.barrier_in(since[1:]))


def caused_refusal(state: RunState, fork: ForkState) -> bool:
    """Whether a refused request is the fork's doing: it chose the model, or the branch has only its note."""
    has_just_begun = len(state.history.steps) <= fork.origin
    return bool(state.chosen_model or has_just_begun) and not passed_barrier(state, fork)


def within_budget(state: RunState, fork: ForkState, running: Sequence[int]) -> bool:
    """Whether branches of these lengths keep to the budget, even if the shortest attempt wins."""
    shortest = min([*running, *map(fork.length, _candidates(fork))], default=0)
    return sum(map(fork.length, fork.attempts)) + sum(running) - shortest <= state.extra_steps_left


def end_branch(state: RunState, fork: ForkState, ending: Ending, last: bool = False) -> Details | None:
    """Start the next branch, unless this was the `last`. Returns the fork's details if it is over."""
    if passed_barrier(state, fork):
        ending = "barrier"
    try:
        attempt = tested(state, fork, state.as_attempt(ending))
        fork.branches.append(attempt)
        if wins_at_once(state, fork, attempt):
            return conclude(state, fork, attempt)
        if last or state.branch == fork.options.branches or not _has_room(state, fork, state.branch + 1):
            return conclude(state, fork)
        try:
            _start_next_branch(state, fork)
        except Held as held:
            return {**conclude(state, fork), "ended_early": str(held)}
        return None
    except BaseException:
        abandon(state)
        raise


def tested(state: RunState, fork: ForkState, attempt: Attempt) -> Attempt:
    """The attempt with its result on the tests at the fork's origin, if the fork selects by `check`."""
    if "check" not in fork.options.select or attempt.ending in ("raised", "barrier"):
        return attempt
    return state.verifiers.test(attempt, _origin(state, fork))


def _origin(state: RunState, fork: ForkState) -> Attempt:
    return replace(state.attempt_at(fork.first.path[: fork.origin + 1]), environment="")


def wins_at_once(state: RunState, fork: ForkState, attempt: Attempt) -> bool:
    if attempt.ending == "barrier":
        return True
    if not _ends_search(state, fork, attempt):
        return False
    attempt = verified(attempt, state.start, state.verifiers)
    state.keep_verdict(attempt)
    return attempt.verdict.status != "rejected"


def _ends_search(state: RunState, fork: ForkState, attempt: Attempt) -> bool:
    if fork.options.stop_on_agreement and agrees(state, attempt, fork.attempts, fork.origin):
        return True
    if fork.options.end_early and attempt.passed and fork.base.files is not None:
        origin = _origin(state, fork)
        return not state.verifiers.test(origin, origin).passed
    return False


def conclude(state: RunState, fork: ForkState, winner: Attempt | None = None) -> Details:
    """Choose the winner, unless it is given, and install its files and messages."""
    if winner is None and any(attempt.ending != "raised" for attempt in fork.branches):
        ranking = _rank(state, fork)
    else:
        ranking = Ranking([winner or fork.first])
    winner = ranking.winner
    restored = None
    not_installed = {}
    # A branch that passed a barrier is in place already, with whatever the user has done to the files since.
    if not (winner.ending == "barrier" and state.branch > 0):
        try:
            restored = state.files.restore(winner.path[-1], f"end of fork by rule {fork.rule}")
        except Held as held:  # the attempt whose files are in the workspace stands
            not_installed = best_not_kept(state, held)
            winner = fork.branches[-1] if state.branch else fork.first
    path = list(winner.path)
    if restored and restored.not_restored:
        with state.log.catch("check"):
            _check_as_installed(state, fork, winner)
    continues = not (winner.answered or winner.stop or path[-1].open)
    if continues and (lines := left_behind(restored)):
        path = state.with_note(path, "Other attempts were made here, and undone.", *lines)
    state.switch_to(path, winner.answered, winner.stop)
    update_confidence(state, winner, fork.attempts, fork.origin)
    state.fork = None
    state.branch = 0
    state.chosen_model = winner.model
    state.ledger.extra_steps += sum(map(fork.length, fork.attempts)) - fork.length(winner)
    for rule in state.policy.rules:
        if rule.name == fork.rule:
            state.ledger.start_cooldown(rule, state.spend.steps)
    details = {
        "winner": winner.index,
        "attempts": [_summary(fork, a) for a in fork.attempts if a.index or fork.length(a)],
        "merged": [[attempt.index for attempt in group] for group in ranking.merged],
        "decided_by": ranking.decided_by,
        **_add_restore(fork, restored),
        **not_installed,
    }
    if ranking.reasons:
        details["reasons"] = ranking.reasons
    with state.log.catch("workspace"):
        details["save"] = state.files.end_fork()
    return details


def _check_as_installed(state: RunState, fork: ForkState, winner: Attempt) -> None:
    """Some of the winner's files did not arrive, so the results that it had in its branch no longer hold."""
    state.environment_may_have_changed()
    state.verdicts.pop(winner.path[-1].number, None)
    winner = replace(winner, files=state.files, environment=state.environment, verdict=Verdict())
    if winner.passed is not None:
        winner = tested(state, fork, winner)
    if winner.index:
        position = [branch.index for branch in fork.branches].index(winner.index)
        fork.branches[position] = winner
    else:
        fork.first = winner


def abandon(state: RunState) -> None:
    """After a fault, go on with the present messages and files, which still belong together."""
    state.fork = None
    state.branch = 0
    state.files.end_fork()


def _candidates(fork: ForkState) -> list[Attempt]:
    return [attempt for attempt in fork.attempts if attempt.ending != "raised" and fork.length(attempt)]


def _rank(state: RunState, fork: ForkState) -> Ranking:
    options = fork.options
    attempts = sorted(_candidates(fork), key=lambda a: (_PREFERRED.index(a.ending), not a.index, a.index))
    attempts = [state.with_verdict(attempt) for attempt in attempts]
    viable = [each for each in attempts if each.passed or each.ending not in ("hopeless", "stopped")]
    config = state.policy.judge_of(options)
    judge = Comparison(config, state.ask, state.log) if config else None
    selectors = named_selectors(options.select, judge, fork.origin, options.timeout)
    ranking = best(viable or attempts, state.start, state.verifiers, selectors)
    if judge:
        ranking.reasons = judge.reasons
    for attempt in ranking.attempts:
        state.keep_verdict(attempt)
    return ranking


def _summary(fork: ForkState, attempt: Attempt) -> Details:
    summary: Details = {
        "index": attempt.index,
        "head": attempt.path[-1].number,
        "steps": fork.length(attempt),
        "ending": attempt.ending,
        "passed": attempt.passed,
    }
    if fork.options.models:
        summary["model"] = attempt.model
    return summary
