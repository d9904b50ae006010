"""What an analysis found, and its limits, in sentences."""

from collections.abc import Iterator

from guardrail.analysis.alignment import MAX_STEPS
from guardrail.analysis.figures import Figures
from guardrail.analysis.tasks import TaskRuns
from guardrail.report.svg import percent, points
from guardrail.util.text import count, quote


def findings(analysis: Figures) -> list[str]:
    parts = (_outcomes, _columns, _modes, _effects, _states, _cautions)
    return [sentence for part in parts for sentence in part(analysis)]


def task_finding(task: TaskRuns) -> str:
    if not task.mixed:
        return "This task lacks either a passing or a failing run, so its steps are not compared."
    if not task.points:
        return "Passing and failing runs took the same steps here, by kind and target."
    point = task.points[0]
    column, tested = point.column, [run for run in task.runs if run.success is not None and run.moves]
    others = sum(bool(run.success) for run in tested) - column.passed
    said = (
        f"The runs diverge most clearly at column {column.index + 1}: with {quote(column.what)} there,"
        f" {column.passed} of {len(column.side)} passed, and without it {others} of"
        f" {len(tested) - len(column.side)} (p = {column.corrected:.2g}, corrected within the task)."
    )
    if point.significant:
        return f"{said} That is significant."
    if not task.can_show:
        return f"{said} {len(tested)} runs are too few to tell this from chance."
    return f"{said} That could be chance, among all the columns and tasks tested."


def _outcomes(analysis: Figures) -> Iterator[str]:
    totals, consistency = analysis.correctness, analysis.consistency
    if totals.pass_rate is None:
        yield "No run has a verdict. Give --labels to see which differences matter."
        return
    over = f", as a mean over {analysis.tasks_at_k[1]:,} tasks" if analysis.tasks_at_k[1] > 1 else ""
    yield (
        f"Correctness: {totals.passed:,} of {count(totals.passed + totals.failed, 'labelled run')} passed."
        f" The pass rate is {percent(totals.pass_rate)}{over}."
    )
    if not consistency.repeated:
        yield "No agent has two labelled runs of one task, so consistency and divergence cannot be measured."
        if any(run.task_id is None for task in analysis.tasks for run in task.runs):
            yield "A run with no task_id counts as a task of its own."
        return
    k = max(k for k, tasks in analysis.tasks_at_k.items() if k <= 5 and 2 * tasks >= consistency.repeated)
    repeated = count(consistency.repeated, "repeated task")
    yield (
        f"Consistency: outcomes are mixed in {consistency.mixed:,} of {repeated}."
        f" In {k} tries, the chance that any passes is {percent(analysis.pass_at_k[k])}, and that all do is"
        f" {percent(analysis.pass_hat_k[k])}."
    )


def _columns(analysis: Figures) -> Iterator[str]:
    if not (mixed := [task for task in analysis.tasks if task.mixed]):
        return
    shown = [task for task in mixed if task.points and task.points[0].significant]
    weak = sum(not task.can_show for task in mixed if task.tested.columns)
    if shown:
        good, bad = shown[0].points[0].passing[0], shown[0].points[0].failing[0]
        where = f"In {len(shown):,} of {len(mixed):,} mixed tasks, one" if len(mixed) > 1 else "One"
        yield (
            f"{where} step tells passes from failures beyond chance."
            f" In {quote(shown[0].task_id)}, passing runs go on to"
            f" {quote(str(good.move or 'end'))}, and failing runs to {quote(str(bad.move or 'end'))}."
        )
    else:
        yield "No single step tells passes from failures, after correction for multiple tests."
    if weak:
        yield (
            f"In {weak:,} of {count(len(mixed), 'mixed task')} the runs are too few to show anything."
            " Record more runs of each task."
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


def _cautions(analysis: Figures) -> Iterator[str]:
    runs, totals = [run for task in analysis.tasks for run in task.runs], analysis.correctness
    if totals.unlabelled and totals.pass_rate is not None:
        yield f"Pass rates leave out the {count(totals.unlabelled, 'run')} without a verdict."
    if len({task.task_id for task in analysis.tasks}) < len(analysis.tasks) and len(analysis.agents) > 1:
        yield (
            f"The runs come from {len(analysis.agents)} agents or models, and a task counts once for each."
            " --pool-agents compares across them."
        )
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
