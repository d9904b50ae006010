"""`analyze`, and its report."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any
from urllib.parse import urlencode

from guardrail.analysis.alignment import MAX_STEPS
from guardrail.analysis.effects import LEVEL, Effect, policy_text
from guardrail.analysis.figures import Figures
from guardrail.analysis.modes import contrast
from guardrail.analysis.page import draw_tasks
from guardrail.analysis.runs import File, PolicySource, Profiler, Runs, collect, recorded
from guardrail.analysis.states import COURSES
from guardrail.analysis.tasks import StepAtColumn, TaskRuns, tasks_of
from guardrail.errors import InputError
from guardrail.monitor.classifier import Source
from guardrail.monitor.features import CLASSIC
from guardrail.report import (
    UNKNOWN,
    Details,
    Heading,
    Link,
    Part,
    Plot,
    Report,
    Sentence,
    Table,
    Tone,
    number,
    percent,
    points,
    svg,
)
from guardrail.util.text import count, quote

_ROWS = 10
_KS = (1, 2, 3, 4, 5, 8, 10, 20, 50, 100)


def analyze(
    runs: Runs,
    *,
    labels: File | None = None,
    policy: PolicySource = None,
    classifier: Source | None = None,
    tasks: Sequence[str] = (),
    pool_agents: bool = False,
) -> "Analysis":
    """Find where runs of a task diverge, and whether it matters.

    Args:
        runs: A file or folder of recorded runs, or a list of paths and of runs from `read_runs`.
        labels: A SWE-bench report or a CSV that says which runs passed.
        policy: A policy whose `tools`, `classifier`, `false_alarms` and `prices` are used to read the runs.
        classifier: The source of `risk` and `alarm`, in place of the policy's.
        tasks: Task ids to keep. By default, all.
        pool_agents: Compare a task's runs across agents and models, not separately for each.
    """
    profiler = Profiler(policy, classifier)
    profiles, spool = collect(recorded(runs, labels, tasks), profiler)
    if not profiles:
        raise InputError("there are no runs to analyse")
    named = None
    if isinstance(classifier, str | os.PathLike):
        named = os.path.abspath(classifier) if os.path.isfile(classifier) else os.fspath(classifier)
    return Analysis(tasks_of(profiles, pool_agents), profiler, spool, named)


@dataclass(repr=False)
class Analysis(Figures):
    """What `analyze` returns: the figures, and the same as sentences, a page or JSON."""

    classifier: str | None  # the name or path to write in a suggested policy, if it overrides the policy's

    @property
    def findings(self) -> list[str]:
        """Two sentences for each agent, then more on each, then the limits. No figure mixes agents."""
        found = [sentence for name in self.by_agent for sentence in self._summary(name)]
        for name, own in self.by_agent.items():
            prefix = f"{name or 'The agent'}: " if len(self.by_agent) > 1 else ""
            found += [prefix + sentence for sentence in _details(own)]
        return [*found, *_cautions(self)]

    def suggested_policy(self) -> str:
        """YAML, with each rule's evidence in a comment."""
        labelled = self.correctness.passed + self.correctness.failed
        return policy_text(self.suggestions, self.profiler.policy, self.classifier, labelled)

    def html(self) -> str:
        """The report, as one page that opens offline."""
        return self.report().html()

    def to_json(self) -> dict[str, Any]:
        """What `guardrail analyze --json` prints."""
        return {
            "findings": self.findings,
            **_figures_json(self),
            "agents": [{"agent": name, **_figures_json(own)} for name, own in self.by_agent.items()],
            "modes": [asdict(mode) for mode in self.modes],
            "pairs": self.pairs,
            "suggestions": [asdict(suggestion) for suggestion in self.suggestions],
            "tasks": [_task_json(task) for task in self.tasks],
        }

    def report(self) -> Report:
        parts: list[Part] = [Sentence(" ".join(self._summary(name)), "finding") for name in self.by_agent]
        parts += [Plot(lambda: draw_tasks(self)), Heading("Across tasks", "agents"), _agents_table(self)]
        for name, own in self.by_agent.items():
            if len(self.by_agent) > 1:
                parts.append(Heading(name or "The agent"))
            parts += [Sentence(sentence) for sentence in _details(own)]
            parts += [*_effect_parts(own), *_mode_parts(own), *_consistency_parts(own)]
        if self.suggestions:
            parts.append(Details("The policy that these runs suggest", [self.suggested_policy()]))
        parts += [Sentence(caution, "note") for caution in _cautions(self)]

        # A task that several agents ran counts once.
        tasks = {(run.task_id or run.place, run.benchmark) for run in self.runs}
        subtitle = f"{count(len(self.runs), 'run')} of {count(len(tasks), 'task')}"
        if len(self.by_agent) > 1:
            subtitle += f" by {len(self.by_agent)} agents"
        elif self.tasks[0].agent:
            subtitle += f" by {self.tasks[0].agent}"
        return Report("Where the runs diverge", parts, self.to_json, subtitle)

    def _summary(self, name: str) -> list[str]:
        own = self.by_agent[name]
        reliability = _reliability(name or "The agent", own)
        if handed_over := sum(run.started_by == name and run.success is not None for run in self.runs):
            # Its hard runs are the ones that are missing, so the first rate flatters it.
            passed = own.correctness.passed
            begun = passed + own.correctness.failed + handed_over
            reliability += (
                f" That leaves out {count(handed_over, 'run')} that another model had to finish. With them,"
                f" it passed {passed:,} of {begun:,} ({passed / begun:.0%}) by itself."
            )
        return [reliability, _signs_of_failure(own)]


def _reliability(name: str, own: Figures) -> str:
    totals = own.correctness
    consistency = own.consistency
    labelled = totals.passed + totals.failed
    if not labelled:
        return f"{name} has {count(totals.runs, 'run')}, and none has a label."
    tasks = own.curves.tasks_at_k[1]
    passed = f"{name} passed {totals.passed:,} of {count(labelled, 'run')} ({totals.passed / labelled:.0%})"
    passed += f" on {count(tasks, 'task')}"
    if not consistency.repeated:
        return f"{passed}; no task was run twice, so its consistency is unknown."
    if tasks == 1:
        return f"{passed}."
    return (
        f"{passed}; of the {consistency.repeated:,} that it ran more than once, it always passed"
        f" {consistency.always_pass:,}, always failed {consistency.always_fail:,}, and did both on"
        f" {consistency.mixed:,}."
    )


def _signs_of_failure(own: Figures) -> str:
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
        signs.append(f"Within a task, failure goes with {level} {first.feature}: {first.meaning}.")
    if shown := [task for task in own.tasks if task.points and task.points[0].significant]:
        point = shown[0].points[0]
        good, bad = (quote(str(side[0].move or "end")) for side in (point.passing, point.failing))
        signs.append(
            f"In {count(len(shown), 'task')}, one step tells passes from failures: in"
            f" {quote(shown[0].task_id)}, passing runs go on to {good}, and failing runs to {bad}."
        )
    if not signs:
        return "Nothing clearly goes with failure: no step and no signal stands out from chance."
    return " ".join(signs)


def _details(own: Figures) -> Iterator[str]:
    """The lesser findings about one agent."""
    any_of, all_of, tasks = own.level_curves
    if (k := min(len(any_of), 5)) > 1:
        yield (
            f"In {k} tries at a task, the chance that any passes is {percent(any_of[k])}, and that all do is"
            f" {percent(all_of[k])}, over {count(tasks[k], 'task')}."
        )
    if weak := sum(not task.can_show for task in own.tasks if task.mixed and task.tested.columns):
        yield (
            f"In {weak:,} of {count(own.consistency.mixed, 'task')} with both outcomes, the runs are too few"
            " to show anything. Record more runs of each task."
        )
    if recurring := [mode for mode in own.modes[:3] if mode.points > 1]:
        shares = ", ".join(f"{mode.name} ({mode.share:.0%})" for mode in recurring)
        significant = sum(mode.significant for mode in own.modes)
        total = sum(mode.points for mode in own.modes)
        yield (
            f"The commonest ways in which failing runs diverge: {shares}. The divergence is significant in"
            f" {significant:,} of {count(total, 'task')}."
        )

    held = [effect for effect in own.effects if effect.held]
    for effect in held[:3]:
        direction = "more" if effect.effect > 0 else "less"
        yield (
            f"Within a task, runs with a higher {effect.feature} pass {direction} often. Their pass rate"
            f" differs by {points(effect.effect)} points ({points(effect.low)} to {points(effect.high)}),"
            f" over {effect.tasks:,} tasks. This signal means: {effect.meaning}."
        )
    tested = count(len(own.effects), "signal")
    if held:
        yield f"{len(held)} of {tested} held up. Only an A/B test can show that acting on one helps."
    elif own.effects:
        caution = ""
        if own.consistency.mixed < 12:
            caution = ", but that takes about a dozen tasks with both outcomes"
        yield f"None of {tested} held up as a sign of passing or failing{caution}."

    def pairs(stake: str, *courses: str) -> int:
        return sum(own.pairs[course][stake] for course in courses)

    apart = ("absorbed", "sustained", "reconverged", "different_end")
    benign, fatal, both = (pairs(stake, *apart) for stake in ("benign", "fatal", "both_failed"))
    if total := benign + fatal + both:
        yield (
            f"The files diverged in {count(total, 'pair')} of runs: benign in {benign / total:.0%} (both"
            f" passed), fatal in {fatal / total:.0%} (only one did)."
        )
    if odd := pairs("fatal", "identical", "absorbed", "same_end"):
        yield (
            f"In {count(odd, 'pair')} of runs the same change got different labels: the grader is flaky, or"
            " looks at more than the changed lines."
        )


def _cautions(analysis: Figures) -> Iterator[str]:
    """What the figures leave out, or cannot show."""
    runs = analysis.runs
    totals = analysis.correctness
    if totals.unlabelled and totals.pass_rate is not None:
        yield f"Pass rates leave out the {count(totals.unlabelled, 'run')} without a label."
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


def _agents_table(analysis: Figures) -> Table:
    rows = []
    for name, own in analysis.by_agent.items():
        totals = own.correctness
        cost = UNKNOWN
        if totals.cost_per_pass is not None:
            cost = f"${number(totals.cost_per_pass)}{_if_cost_is_estimated(own)}"
        passed = f"{totals.passed:,} of {totals.passed + totals.failed:,}"
        agreement = percent(own.consistency.same_verdict), number(own.consistency.final_states)
        tasks = f"{len(own.tasks):,}"
        rows.append((name or "(not named)", tasks, passed, percent(totals.pass_rate), *agreement, cost))
    columns = ("Agent", "Tasks", "Runs passed", "Mean over tasks", "Two runs agree", "Final states per task")
    return Table("Correctness and consistency", (*columns, "Cost per pass"), rows).without_unknown()


def _effect_parts(own: Figures) -> Iterator[Part]:
    if not own.effects:
        return

    def row(effect: Effect) -> svg.Row:
        tone: Tone = "good" if effect.effect > 0 else "bad"
        if not effect.held:
            tone = "plain"
        return svg.Row(effect.feature, effect.effect, effect.low, effect.high, tone)

    def table(title: str, effects: Sequence[Effect]) -> Table:
        rows = []
        for effect in effects:
            interval = UNKNOWN
            if effect.low is not None:
                interval = f"{points(effect.low)} to {points(effect.high)}"
            held = "yes" if effect.held else "no"
            p = f"{effect.corrected_p:.2g}"
            rows.append((effect.feature, effect.meaning, points(effect.effect), interval, p, held))
        columns = ("Signal", "Meaning", "Points", "95% interval", "Corrected p", "Held up")
        return Table(title, columns, rows, words=2)

    rows = [row(effect) for effect in sorted(own.effects[:20], key=lambda effect: effect.effect)]
    main = [e for rank, e in enumerate(own.effects) if rank < _ROWS or e.held or e.feature in CLASSIC]
    yield Heading("Effects of signals", level=3)
    yield Sentence(
        "An effect is the pass rate of a task's runs above a signal's median, minus that of the rest. It"
        f" holds up if its corrected p is at most {LEVEL}, and it appears in both halves of the tasks."
        " Intervals are not corrected.",
        "method",
    )
    yield Plot(lambda: svg.interval_plot(rows, "change in pass rate, in points; a triangle held up"))
    yield table("Change in pass rate above a task's median", main).without("Meaning")
    yield Details(f"All {len(own.effects)} signals, and what they mean", [table("Signals", own.effects)])


def _mode_parts(own: Figures) -> Iterator[Part]:
    if not own.modes:
        return
    yield Heading("Recurring failure modes", level=3)
    modes = [(m.name, m.meaning, f"{m.share:.0%}", m.points, m.significant) for m in own.modes]
    yield Table("Failure modes", ("Mode", "Failing runs", "Share", "Tasks", "Significant"), modes, 2)

    links = {task.task_id: _link(task) for task in own.tasks}
    examples = []
    for mode in own.modes[:3]:
        example = mode.examples[0]
        passing = f"step {example.passing_step}: {example.passing}"
        failing = f"step {example.failing_step}: {example.failing}"
        examples.append((mode.name, links[example.task_id], passing, failing))
    yield Table("Examples", ("Mode", "Task", "A passing run", "A failing run"), examples, 4)

    rows = []
    for task in [task for task in own.tasks if task.points][:_ROWS]:
        point = task.points[0]
        significant = "yes" if point.significant else "no"
        if not task.can_show:
            significant = "too few runs"
        moves = (side[0].move or "(ended)" for side in (point.passing, point.failing))
        passed = f"{task.passes} of {task.labelled}"
        rows.append((_link(task), *moves, passed, significant))
    columns = ("Task", "Passing runs", "Failing runs", "Passed", "Significant")
    yield Table("Clearest divergence points", columns, rows, 3)


def _consistency_parts(own: Figures) -> Iterator[Part]:
    yield Heading("Consistency", level=3)
    any_of, all_of, tasks = own.level_curves
    if len(any_of) > 1:
        curves = {"pass@k: any passes": any_of, "pass^k: all pass": all_of}
        yield Plot(lambda: svg.line_plot(curves, "k, the number of tries"))
    if any_of:
        title = (
            f"Passes in k runs, over the {count(tasks[1], 'task')} with at least {count(len(any_of), 'run')}"
        )
        passes = [(k, f"{any_of[k]:.3f}", f"{all_of[k]:.3f}") for k in any_of if k in _KS or k == len(any_of)]
        yield Table(title, ("k", "pass@k (any passes)", "pass^k (all pass)"), passes)

    consistency = own.consistency
    tokens = "tokens (estimated)" if consistency.estimated else "tokens"
    spreads = {
        "steps": consistency.steps,
        tokens: consistency.tokens,
        f"cost in dollars{_if_cost_is_estimated(own)}": consistency.cost,
    }
    rows = [
        (label, number(spread.p10), number(spread.median), number(spread.p90), percent(spread.within_task))
        for label, spread in spreads.items()
        if spread
    ]
    yield Table("Spread", ("Per run", "10th percentile", "Median", "90th", "Deviation within a task"), rows)

    pairs = [
        (COURSES[course], *(f"{pairs:,}" for pairs in stakes.values()))
        for course, stakes in own.pairs.items()
        if any(stakes.values())
    ]
    columns = ("Their files", "Benign: both pass", "Fatal: one fails", "Both fail", "Unlabelled")
    yield Table("Pairs of runs of one task", columns, pairs)

    attractors = [
        (_link(task), a.state[:7], f"{a.runs} of {a.of}", a.passed, a.failed, a.final_states)
        for task in own.tasks
        for a in task.states.attractors[:1]
    ]
    head = ("Task", "State", "Runs through it", "Passed", "Failed", "Final states after it")
    yield Table("Attractor states", head, attractors[:_ROWS], 2)


def _link(task: TaskRuns) -> Link:
    return Link(task.task_id, f"#{urlencode({'task': task.key, 'at': 'task'})}")


def _if_cost_is_estimated(own: Figures) -> str:
    if any(run.journal and run.estimated and run.cost for run in own.runs):
        return " (estimated)"
    return ""


def _figures_json(own: Figures) -> dict[str, Any]:
    curves = own.curves._asdict()
    return {
        **{name: {str(k): value for k, value in curve.items()} for name, curve in curves.items()},
        "correctness": asdict(own.correctness),
        "consistency": asdict(own.consistency),
        "effects": [asdict(effect) for effect in own.effects],
    }


def _task_json(task: TaskRuns) -> dict[str, Any]:
    def steps(side: Sequence[StepAtColumn]) -> list[dict[str, Any]]:
        return [{"run_id": s.run.run_id, "step": s.index + 1, "move": s.move and str(s.move)} for s in side]

    return {
        "task_id": task.task_id,
        "agent": task.agent,
        "runs": len(task.runs),
        "passed": task.passes,
        "failed": task.labelled - task.passes,
        "final_states": len(set(task.states.final)) or None,
        "can_show": task.can_show,
        "points": [
            {
                "column": point.column.index + 1,
                "contrast": contrast(point),
                "p": point.column.p,
                "corrected_p": point.column.corrected,
                "significant": point.significant,
                "passing": steps(point.passing),
                "failing": steps(point.failing),
            }
            for point in task.points
        ],
        "pairs": [{"course": c, "stake": stake, "pairs": n} for (c, stake), n in task.states.pairs.items()],
        "attractors": [asdict(attractor) for attractor in task.states.attractors],
    }
