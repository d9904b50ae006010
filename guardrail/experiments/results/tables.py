"""The answer in tables, the same for the terminal and the page."""

from collections.abc import Callable, Mapping, Sequence
from statistics import quantiles

from guardrail.experiments.results.figures import GRADUATION_TRIALS, AnswerFigures, ArmSummary, Distribution
from guardrail.experiments.results.sentences import NONE, amount, change, label
from guardrail.experiments.statistics import Interval
from guardrail.report import Table, percent, points
from guardrail.util.text import count

LISTED = 20


def arms(answer: AnswerFigures) -> Table:
    rows = [[name, answer.descriptions[name]] for name in answer.arms if name in answer.descriptions]
    return Table("What each arm does", ["Arm", "Does"], rows, words=2)


def success(answer: AnswerFigures) -> Table:
    k = min((max(arm.pass_at_k) for arm in answer.arms.values() if len(arm.pass_at_k) > 1), default=0)
    rows = [
        [arm.name, f"{arm.passes:,}/{arm.trials:,}", with_interval(arm.success, percent)]
        + ([percent(arm.pass_at_k.get(k)), percent(arm.pass_hat_k.get(k))] if k else [])
        for arm in answer.arms.values()
    ]
    return Table("Success", ["Arm", "Passed", "Rate", *([f"pass@{k}", f"pass^{k}"] if k else [])], rows)


def differences(answer: AnswerFigures) -> Table:
    rows = [
        [
            label(answer, c),
            with_interval(c.difference, points),
            _marked(with_interval(c.token_change, change), c.estimated),
            count(c.fired, "run"),
        ]
        for c in answer.comparisons
    ]
    return Table(f"Against {answer.control}", ["Arm", "Success, points", "Tokens", "Fired in"], rows)


def rules(answer: AnswerFigures) -> Table:
    own = [c for c in answer.comparisons if c.against == answer.control or answer.design == "holdout"]
    found = [(c.arm, rule) for c in own for rule in c.rules]
    title, columns = "Runs in which each rule fired", ["Arm", "Rule", "Runs", "Passed"]
    rows: list[list[object]] = [[arm, r.rule, r.fired, percent(r.passed / r.fired)] for arm, r in found]
    for row, (_, r) in zip(rows, found, strict=True):
        unguarded = percent((r.control_passed or 0) / r.control_runs) if r.control_runs else NONE
        extra = {"paired": [unguarded, r.recovered, r.disrupted], "holdout": [r.control_runs, unguarded]}
        row += [NONE if figure is None else figure for figure in extra.get(answer.design, [])]
    named = {"paired": ["Unguarded", "Recovered", "Disrupted"], "holdout": ["Held out", "Of those, passed"]}
    return Table(title, columns + named.get(answer.design, []), rows, words=2)


def spending(answer: AnswerFigures) -> Table:
    columns = {
        name.capitalize(): [
            _marked(_spread(getattr(arm, name)), arm.estimated and name in ("tokens", "cost"))
            for arm in answer.arms.values()
        ]
        for name in ("steps", "tokens", "cost", "seconds")
    }
    return _where_known("Spent on a trial: mean ± standard deviation", answer, columns)


def per_solved(answer: AnswerFigures) -> Table:
    columns = {
        "Tokens": [_marked(amount(arm.tokens_per_solved), arm.estimated) for arm in answer.arms.values()],
        "Cost": [_marked(amount(arm.cost_per_solved), arm.estimated) for arm in answer.arms.values()],
    }
    return _where_known("Per solved task", answer, columns)


def failures(answer: AnswerFigures) -> Table:
    rows = [
        [
            name,
            _commonest(f.by_outcome),
            _commonest(f.by_trouble),
            _middle(f.by_trouble_step),
            _middle(f.by_last_step),
        ]
        for name, arm in answer.arms.items()
        if (f := arm.failures).by_outcome
    ]
    columns = ["Arm", "Ended", "First symptom", "At step", "Last step"]
    table = Table("Where failed runs cluster: median step (middle half)", columns, rows, words=3)
    return table if answer.troubles_compare else table.without("First symptom", "At step")


def graduates(answer: AnswerFigures) -> Table:
    arms = [arm for arm in answer.arms.values() if arm.graduates]
    everywhere = (
        {task for task in arms[0].graduates if all(task in a.graduates for a in arms)} if arms else set()
    )
    rows = [[", ".join(arm.name for arm in arms), _some(sorted(everywhere))]] if everywhere else []
    rows += [[arm.name, _some(rest)] for arm in arms if (rest := sorted({*arm.graduates} - everywhere))]
    title = f"Ready to graduate to regression tasks: never failed in {GRADUATION_TRIALS} or more trials"
    return Table(title, ["In", "Tasks"], rows, words=2)


def kinds(answer: AnswerFigures) -> Table:
    def passed(arm: ArmSummary, kind: str) -> str:
        tasks = [task for task in arm.tasks.values() if task.kind == kind]
        return f"{sum(task.passes for task in tasks):,}/{sum(task.trials for task in tasks):,}"

    rows = [
        [arm.name, passed(arm, "capability"), passed(arm, "regression")]
        for arm in answer.arms.values()
        if any(task.kind == "regression" for task in arm.tasks.values())
    ]
    return Table("Trials passed, by kind of task", ["Arm", "Capability", "Regression"], rows)


def every(answer: AnswerFigures) -> list[Table]:
    ours = (arms, success, differences, rules, spending, per_solved, failures, kinds, graduates)
    return [table for table in (*(make(answer) for make in ours), *answer.tables) if table.rows]


def with_interval(interval: Interval | None, show: Callable[[float], str]) -> str:
    return f"{show(interval.value)} ({show(interval.low)} to {show(interval.high)})" if interval else NONE


def _marked(cell: str, estimated: int) -> str:
    return f"~{cell}" if estimated and cell != NONE else cell


def _spread(spread: Distribution | None) -> str:
    return f"{amount(spread.mean)} ± {amount(spread.sd)}" if spread else NONE


def _where_known(title: str, answer: AnswerFigures, columns: Mapping[str, Sequence[str]]) -> Table:
    known = {name: cells for name, cells in columns.items() if set(cells) != {NONE}}
    return Table(
        title, ["Arm", *known], list(zip(answer.arms, *known.values(), strict=True)) if known else []
    )


def _commonest(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name}: {number:,}" for name, number in list(counts.items())[:2]) or NONE


def _middle(counts: Mapping[int, int]) -> str:
    steps = [step for step, number in counts.items() for _ in range(number)]
    if len(set(steps)) < 2:
        return str(steps[0]) if steps else NONE
    return "{1:.0f} ({0:.0f} to {2:.0f})".format(*quantiles(steps, method="inclusive"))


def _some(names: Sequence[str]) -> str:
    rest = f", and {len(names) - LISTED:,} more in the JSON" if len(names) > LISTED else ""
    return ", ".join(names[:LISTED]) + rest
