"""The answer in words, the same for the terminal and the page."""

from collections.abc import Collection, Iterable, Iterator

from guardrail.experiments.results.figures import AnswerFigures, ArmSummary, Comparison
from guardrail.experiments.statistics import ALPHA
from guardrail.report import percent, points
from guardrail.util.text import count, dollars

NONE = "–"
# What the page adds to a note that holds the phrase.
_EXPLANATIONS = {
    "left out for infrastructure": "The provider or the sandbox failed, not the agent, so these count as"
    " neither passes nor failures.",
    " retried.": "A temporary fault of the provider or the sandbox is not held against the arm.",
    "no verdict": "Nobody has said whether these passed. If they differ from the rest, the rates are off.",
    "Arms shared steps": "That only made the experiment cheaper. Each arm's figures are what it would have"
    " spent alone.",
    "artifacts are missing": "An artifact is the copy of a trial's final files. Without it the stored verdict"
    " still counts, but cannot be checked or graded again.",
    "have not run yet": "The answer may change. The same command runs them.",
    "out of fold": "So the classifier cannot look better for having seen the task's runs.",
    "which flatters it": "It has seen how runs of those tasks end, so it would do worse on new tasks.",
    "not calibrated": "The alarm may fire in more, or fewer, of the passing runs than the policy asks for.",
    "share recorded runs": "A retry plays another recording of the task, so its trials are not independent.",
    "left nothing to chance": "Only runs that could have been either guarded or held out compare fairly.",
}


def headline(answer: AnswerFigures) -> str | None:
    if not (best := answer.best):
        return None

    def figures(names: Iterable[str]) -> str:
        return "; ".join(f"{name} solves {_success_and_cost(answer.arms[name])}" for name in names)

    if best.arm is None:
        advice = f"Stay with {answer.control}" if answer.control in best.tied else "Choose any of them"
        tie = f"{_and(best.tied)} tie: these trials do not tell them apart."
        return f"{tie} {advice} for now. {figures(best.tied)}."
    others = [name for name, arm in answer.arms.items() if name != best.arm and arm.success]
    rival = best.dearer[0] if best.dearer else max(others, key=lambda name: _rate(answer.arms[name]))
    why = f"ties with {_and(best.dearer)} in success, and costs less" if best.dearer else "solves most"
    return f"Choose {best.arm}, which {why}: {figures([best.arm, rival])}."


def _success_and_cost(arm: ArmSummary) -> str:
    about = "an estimated " if arm.estimated else ""
    if arm.cost_per_solved is not None:
        return f"{percent(_rate(arm))} at {about}{dollars(arm.cost_per_solved)} per solved task"
    if arm.tokens_per_solved:
        return f"{percent(_rate(arm))} at {about}{amount(arm.tokens_per_solved)} tokens per solved task"
    return percent(_rate(arm))


def _rate(arm: ArmSummary) -> float:
    return arm.passes / arm.trials


def _and(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def sentence(c: Comparison) -> str:
    if not (d := c.difference):
        return f"{c.arm}: cannot tell yet. No trial of it can be compared with one of {c.against}."
    size = f"{points(d.value)} points of success against {c.against} ({points(d.low)} to {points(d.high)})"
    if (tokens := c.token_change) and abs(tokens.value) >= 0.005:
        size += f", with {abs(tokens.value):.0%} {'more' if tokens.value > 0 else 'fewer'} tokens"
        size += " (estimated)" if c.estimated else ""
    if c.needed:
        idle = " No rule fired." if c.recovered == c.disrupted == c.fired == 0 else ""
        return (
            f"{c.arm}: cannot tell yet. {size}.{idle} To find a difference of"
            f" {c.needed.effect * 100:.1f} points would take about {c.needed.trials:,} trials of it,"
            f" on {c.needed.tasks:,} tasks."
        )
    if c.verdict == "helps" or not c.fired:
        return f"{c.arm} {c.verdict}: {size}."
    saves = any(spent and spent.high < 0 for spent in (tokens, c.per_solved_change))
    unless = ", unless the saving is worth that" if saves else ""
    return f"{c.arm} hurts: {size}. Do not intervene this way{unless}."


def method(answer: AnswerFigures) -> str:
    design = {
        "paired": "Each trial and its control are one run until a rule first fires.",
        "independent": "The arms ran apart, and are compared task by task.",
        "holdout": "Each run was either guarded or held out.",
    }[answer.design]
    compared = (c for c in answer.comparisons if c.against == answer.control and c.difference)
    if answer.design == "paired" and (apart := [c.arm for c in compared if c.recovered is None]):
        design += f" That does not hold for {_and(apart)}, which shared no steps with the control."
    text = f"{design} Intervals are {1 - ALPHA:.0%}, clustered by task"
    if len(answer.comparisons) < 2:
        return f"{text}."
    text += f"; those of differences are widened for {len(answer.comparisons)} comparisons"
    return f"{text}, but for the primary one, {answer.primary}." if answer.primary else f"{text}."


def gaps(arms: Collection[ArmSummary]) -> Iterator[str]:
    """Notes on the trials that the figures leave out."""
    for arm in arms:
        if arm.errors:
            yield f"{arm.name}: {count(arm.errors, 'trial')} left out for infrastructure errors."
        if arm.ungraded:
            yield f"{arm.name}: {count(arm.ungraded, 'trial')} left out for having no verdict."
        if arm.retried:
            yield f"{arm.name}: {count(arm.retried, 'infrastructure error')} retried."
        if arm.cost and arm.unpriced:
            yield f"{arm.name}: the cost leaves out {count(arm.unpriced, 'trial')} for which it is unknown."
    if guessed := [arm.name for arm in arms if arm.estimated]:
        yield (
            f"Tokens marked ~ are estimated from the text, in {_and(guessed)}, and so is any cost made from"
            " them. The real figures can be many times higher: record each step's `usage`."
        )


def explanation(note: str) -> str:
    """What `note` means for the answer, where it does not say so itself."""
    return next((text for phrase, text in _EXPLANATIONS.items() if phrase in note), "")


def label(answer: AnswerFigures, c: Comparison) -> str:
    return c.arm if c.against == answer.control else f"{c.arm} against {c.against}"


def change(share: float) -> str:
    return f"{round(share * 100, 1 if abs(share) < 0.1 else None) + 0.0:+,g}%"


def amount(value: float | None) -> str:
    if value is None:
        return NONE
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}" if value >= 1e-4 or not value else f"{value:.6f}"
