"""What an analysis found, and its limits, in sentences."""

from collections.abc import Iterator

from guardrail.analysis.alignment import MAX_STEPS
from guardrail.analysis.figures import Figures
from guardrail.analysis.tasks import TaskRuns
from guardrail.report import percent, points
from guardrail.util.text import count, quote


def findings(analysis: Figures) -> list[str]:
    """Two sentences for each agent, then more on each, then the limits. No figure mixes agents."""
    agents = analysis.by_agent.items()
    return [
        *(sentence for name, own in agents for sentence in summary(name, own)),
        *(f"{agent_name(name)}: {s}" if len(agents) > 1 else s for name, own in agents for s in details(own)),
        *cautions(analysis),
    ]


def summary(name: str, own: Figures) -> list[str]:
    """How reliable the agent `name` is, by its `own` figures, and what goes with its failures."""
    return [_reliability(agent_name(name), own), _failure(own)]


def details(own: Figures) -> list[str]:
    """The lesser findings about one agent."""
    return [sentence for part in (_tries, _columns, _modes, _effects, _states) for sentence in part(own)]


def agent_name(name: str) -> str:
    return name or "The agent"


def task_finding(task: TaskRuns) -> str:
    if not task.mixed:
        return "This task lacks either a passing or a failing run, so its steps are not compared."
    if not task.points:
        return "Passing and failing runs took the same steps here, by kind and target."
    point = task.points[0]
    column, tested = point.column, [run for run in task.runs if run.success is not None and run.moves]
    others = sum(bool(run.success) for run in tested) - column.passed
    good, bad = point.passing[0], point.failing[0]
    said = (
        f"The runs diverge most clearly at step {good.number} of the passing run below, and step"
        f" {bad.number} of the failing one. With {quote(column.what)} there,"
        f" {column.passed} of {len(column.side)} passed, and without it {others} of"
        f" {len(tested) - len(column.side)} (p = {column.corrected:.2g}, corrected within the task)."
    )
    if point.significant:
        return f"{said} That is significant."
    if not task.can_show:
        return f"{said} {len(tested)} runs are too few to tell this from chance."
    return f"{said} That could be chance, among all the steps and tasks tested."


def _reliability(name: str, own: Figures) -> str:
    totals, consistency = own.correctness, own.consistency
    if not (labelled := totals.passed + totals.failed):
        return f"{name} has {count(totals.runs, 'run')}, and none has a verdict."
    passed = (
        f"{name} passed {totals.passed:,} of {count(labelled, 'run')} ({totals.passed / labelled:.0%})"
        f" on {count(own.tasks_at_k[1], 'task')}"
    )
    if not consistency.repeated:
        return f"{passed}; no task was run twice, so its consistency is unknown."
    if own.tasks_at_k[1] == 1:
        return f"{passed}."
    return (
        f"{passed}; of the {consistency.repeated:,} that it ran more than once, it always passed"
        f" {consistency.always_pass:,}, always failed {consistency.always_fail:,}, and did both on"
        f" {consistency.mixed:,}."
    )


def _failure(own: Figures) -> str:
    if own.correctness.pass_rate is None:
        return "Give --labels to see what goes with failure."
    if not own.correctness.failed:
        return "No run failed."
    if not own.consistency.mixed:
        return "What goes with failure cannot be told, since no task has both a passing and a failing run."
    signs = []
    if held := [effect for effect in own.effects if effect.held]:
        # The risk says that a run will fail, and not what is wrong with it.
        first = next((effect for effect in held if effect.feature not in ("risk", "alarm")), held[0])
        level = "lower" if first.effect > 0 else "higher"
        signs.append(f"within a task, failure goes with {level} {first.feature}: {first.meaning}")
    if shown := [task for task in own.tasks if task.points and task.points[0].significant]:
        good, bad = shown[0].points[0].passing[0], shown[0].points[0].failing[0]
        where = f"in {len(shown):,} tasks, " if len(shown) > 1 else ""
        signs.append(
            f"{where}one step tells passes from failures: in"
            f" {quote(shown[0].task_id)}, passing runs go on to {quote(str(good.move or 'end'))}, and failing"
            f" runs to {quote(str(bad.move or 'end'))}"
        )
    if not signs:
        return "Nothing clearly goes with failure: no step and no signal stands out from chance."
    said = "; ".join(signs)
    return f"{said[0].upper()}{said[1:]}."


def _tries(own: Figures) -> Iterator[str]:
    any_of, all_of, tasks = own.level_curves
    if (k := min(len(any_of), 5)) > 1:
        yield (
            f"In {k} tries at a task, the chance that any passes is {percent(any_of[k])}, and that all do is"
            f" {percent(all_of[k])}, over {count(tasks, 'task')}."
        )


def _columns(own: Figures) -> Iterator[str]:
    if weak := sum(not task.can_show for task in own.tasks if task.mixed and task.tested.columns):
        yield (
            f"In {weak:,} of {count(own.consistency.mixed, 'task')} with both outcomes, the runs are too few"
            " to show anything. Record more runs of each task."
        )


def _modes(analysis: Figures) -> Iterator[str]:
    if recurring := [mode for mode in analysis.modes[:3] if mode.points > 1]:
        total, sure = (sum(getattr(mode, n) for mode in analysis.modes) for n in ("points", "significant"))
        caution = "" if sure == total else f" {sure or 'None'} of the {total:,} points are significant."
        shares = ", ".join(f"{mode.name} ({mode.share:.0%})" for mode in recurring)
        yield f"The tasks' divergence points cluster mostly as {shares}.{caution}"


def _effects(analysis: Figures) -> Iterator[str]:
    held = [effect for effect in analysis.effects if effect.held]
    for effect in held[:3]:
        yield (
            f"Within a task, runs higher in {effect.feature} ({effect.meaning}) pass"
            f" {'more' if effect.effect > 0 else 'less'} often: {points(effect.effect)} points"
            f" ({points(effect.low)} to {points(effect.high)}) over {effect.tasks:,} tasks."
        )
    tested = count(len(analysis.effects), "signal")
    if held:
        yield f"{len(held)} of {tested} held up. Only an A/B test can show that acting on one helps."
    elif analysis.effects:
        caution = ", but that takes about a dozen mixed tasks" if analysis.consistency.mixed < 12 else ""
        yield f"None of {tested} held up as a sign of passing or failing{caution}."


def _states(analysis: Figures) -> Iterator[str]:
    def pairs(stake: str, *courses: str) -> int:
        return sum(analysis.pairs[course][stake] for course in courses)

    apart = ("absorbed", "sustained", "reconverged", "different_end")
    benign, fatal, both = (pairs(stake, *apart) for stake in ("benign", "fatal", "both_failed"))
    if total := benign + fatal + both:
        yield (
            f"The files diverged in {count(total, 'pair')} of runs: benign in {benign / total:.0%} (both"
            f" passed), fatal in {fatal / total:.0%} (only one did)."
        )
    if odd := pairs("fatal", "identical", "absorbed", "same_end"):
        yield (
            f"In {count(odd, 'pair')} of runs the same change got different verdicts: the grader is flaky, or"
            " judges more than the changed lines."
        )


def cautions(analysis: Figures) -> Iterator[str]:
    """What the figures leave out, or cannot show."""
    runs, totals = [run for task in analysis.tasks for run in task.runs], analysis.correctness
    if totals.unlabelled and totals.pass_rate is not None:
        yield f"Pass rates leave out the {count(totals.unlabelled, 'run')} without a verdict."
    if any(run.task_id is None for run in runs):
        yield "A run with no task_id counts as a task of its own."
    if len(analysis.by_agent) > 1:
        yield "Each agent's runs are compared only with its own. --pool-agents compares across agents."
    if estimated := analysis.consistency.estimated:
        yield f"Tokens are estimated from the text in {count(estimated, 'run')} without the provider's usage."
    if 0 < (unpriced := sum(run.cost is None for run in runs)) < len(runs):
        yield f"Figures on cost leave out {count(unpriced, 'run')} whose cost is unknown."
    if guided := sum(run.intervened for run in runs):
        yield f"A guard intervened in {count(guided, 'run')}. Abandoned steps are not compared."
    if long := sum(len(run.moves) > MAX_STEPS for run in runs):
        yield f"Of {count(long, 'long run')}, only the first {MAX_STEPS:,} steps are aligned."
    risky = any(effect.held and effect.feature in ("risk", "alarm") for effect in analysis.effects)
    if risky and any(analysis.profiler.classifier.trained_on(task.task_id) for task in analysis.tasks):
        yield "The classifier was trained on some of these tasks, so risk and alarm look too good."
