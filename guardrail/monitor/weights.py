"""A logistic model of failure, over a run's features and the words that its agent has used."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from guardrail.monitor.features import ALIKE, in_words
from guardrail.util.text import quote

QUIET_TERMS = 30  # keeps the first few words of a run from weighing as much as a whole vocabulary
DIGITS = 4
REASONS, WORDS_SHOWN, SLIGHT = 3, 4, 0.05


@dataclass(frozen=True, slots=True)
class Weights:
    """Log odds = bias + sum of weight * log(1 + feature) + sum of the used words' weights * word_scale."""

    bias: float = 0.0
    features: dict[str, float] = field(default_factory=dict)
    typical: dict[str, float] = field(default_factory=dict)  # mean of log(1 + feature): where reasons start
    words: dict[str, float] = field(default_factory=dict)

    def plus(self, other: "Weights", times: float) -> "Weights":
        """The weights whose log odds are these ones' plus so many times the other's."""

        def added(ours: dict[str, float], theirs: dict[str, float]) -> dict[str, float]:
            sums = {key: ours.get(key, 0) + times * theirs.get(key, 0) for key in ours | theirs}
            return {key: round(total, DIGITS) for key, total in sums.items()}

        bias = round(self.bias + times * other.bias, DIGITS)
        features, words = added(self.features, other.features), added(self.words, other.words)
        return Weights(bias, features, other.typical | self.typical, words)


def word_scale(terms_used: int) -> float:
    return 1 / math.sqrt(terms_used + QUIET_TERMS)


class Score:
    """The running score of one run."""

    def __init__(self, weights: Weights):
        self._weights = weights
        self._known: list[str] = []
        self._sum, self._used = 0.0, 0

    def add(self, features: Mapping[str, float], new_terms: Collection[str]) -> float:
        """The risk after one more step."""
        weights = self._weights
        known = sorted(weights.words.keys() & new_terms)  # a fixed order, so that every process sums alike
        self._known += known
        self._sum += sum([weights.words[term] for term in known])
        self._used += len(new_terms)
        odds = weights.bias + self._sum * word_scale(self._used)
        odds += sum([weight * math.log1p(features[name]) for name, weight in weights.features.items()])
        return 1 / (1 + math.exp(-max(odds, -50.0)))

    def mark(self) -> tuple[int, int]:
        """This moment, for `reasons` to look back on."""
        return len(self._known), self._used

    def reasons(self, features: Mapping[str, float], mark: tuple[int, int]) -> tuple[str, ...]:
        weights, known = self._weights, self._known[: mark[0]]
        pushes: defaultdict[str, list[tuple[float, str]]] = defaultdict(list)
        for name, weight in weights.features.items():
            excess = math.log1p(features[name]) - weights.typical.get(name, 0)
            pushes[ALIKE.get(name, name)].append(
                (weight * excess, in_words(name, features[name], excess < 0))
            )
        heaviest = sorted(known, key=weights.words.__getitem__, reverse=True)[:WORDS_SHOWN]
        if worst := [term for term in heaviest if weights.words[term] > 0]:
            shown = ", ".join(map(quote, worst))
            push = sum(map(weights.words.__getitem__, known)) * word_scale(mark[1])
            pushes["words"].append((push, f"wording common in failing runs ({shown})"))
        totals = [(sum(push for push, _ in alike), max(alike)[1]) for alike in pushes.values()]
        return tuple(reason for total, reason in sorted(totals, reverse=True)[:REASONS] if total > SLIGHT)
