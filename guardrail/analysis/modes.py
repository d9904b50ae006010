"""Recurring failure modes: the divergence points of all tasks, clustered by TF-IDF and named."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from guardrail.analysis.collect import SpooledRuns
from guardrail.analysis.excerpts import action
from guardrail.analysis.tasks import DivergencePoint, StepAtColumn, TaskRuns
from guardrail.util.text import shorten

MODES = {
    "search strategy": "looked for it another way",
    "wasted orientation": "kept looking around, where passing runs got on with the work",
    "wrong file": "read or edited another file",
    "early edit": "edited, where passing runs were still finding out",
    "skipped check": "went on, where passing runs ran or tested something",
    "different check": "ran or tested something else",
    "extra checking": "ran or tested something, where passing runs did not need to",
    "set-up detour": "differed over installing or configuring",
    "early answer": "answered or stopped, where passing runs went on",
    "overrun": "went on, where passing runs answered or stopped",
    "different tool call": "called another tool, or the same with other arguments",
    "different order": "took the same step at another time",
}
_LOOKS, _CHECKS = ("read", "search"), ("test", "run")
_WORD = re.compile(r"[a-z][a-z_]{2,30}")
_MAX_CLUSTERS, _EXAMPLES = 16, 3


@dataclass(frozen=True, slots=True)
class ModeExample:
    task_id: str
    agent: str
    passing_run: str
    passing_step: int
    passing: str  # what it did there
    failing_run: str
    failing_step: int
    failing: str


@dataclass(frozen=True, slots=True)
class Mode:
    name: str
    meaning: str  # what the failing runs did
    points: int
    share: float
    significant: int  # of its points
    fit: float  # the share of its points that the name describes
    terms: Sequence[str]
    examples: Sequence[ModeExample]


def contrast(point: DivergencePoint) -> str:
    """The name for what the typical failing run did, beside the typical passing one."""
    good, bad = _kind(point.passing[0]), _kind(point.failing[0])
    if point.passing[0].move == point.failing[0].move:
        return "different order"
    rules = (
        ("early answer", bad == "end" != good or point.failing[0].move is None),
        ("overrun", good == "end" != bad or point.passing[0].move is None),
        ("set-up detour", "setup" in (good, bad)),
        ("search strategy", good in _LOOKS and bad in _LOOKS and "search" in (good, bad)),
        ("wrong file", good == bad and good in ("read", "edit") and _is_file(point.failing[0])),
        ("search strategy", good == bad == "read"),
        ("wasted orientation", bad in _LOOKS),
        ("different check", good in _CHECKS and bad in _CHECKS),
        ("skipped check", good in _CHECKS),
        ("early edit", bad == "edit" and good in _LOOKS),
        ("extra checking", bad in _CHECKS),
    )
    return next((name for name, holds in rules if holds), "different tool call")


def failure_modes(tasks: Sequence[TaskRuns], shelf: SpooledRuns) -> list[Mode]:
    """Each task gives its strongest point. A cluster is named after the contrast most common in it."""
    found = [(task, task.points[0]) for task in tasks if task.points]
    examples = [_example(task, point, shelf) for task, point in found]
    points = [point for _, point in found]
    words = [{*_words("pass", e.passing), *_words("fail", e.failing)} for e in examples]
    contrasts, members = [contrast(point) for point in points], dict[str, list[int]]()
    for cluster in _clusters(points, words):
        members.setdefault(Counter(contrasts[i] for i in cluster).most_common(1)[0][0], []).extend(cluster)
    modes, overall = [], Counter(word for bag in words for word in bag)
    for name, cluster in members.items():
        fitting = [i for i in sorted(cluster) if contrasts[i] == name]
        used = Counter(word for i in cluster for word in words[i])
        terms = sorted((w for w in used if used[w] > 1), key=lambda w: (-(used[w] ** 2) / overall[w], w))
        share, significant = len(cluster) / len(points), sum(points[i].significant for i in cluster)
        fit, shown = len(fitting) / len(cluster), [examples[i] for i in fitting[:_EXAMPLES]]
        modes.append(Mode(name, MODES[name], len(cluster), share, significant, fit, terms[:6], shown))
    return sorted(modes, key=lambda mode: (-mode.points, mode.name))


def _clusters(points: Sequence[DivergencePoint], words: Sequence[set[str]]) -> list[list[int]]:
    if len(points) < 2:
        return [[0]] if points else []
    from sklearn.cluster import KMeans  # a second to import, and only needed here
    from sklearn.feature_extraction.text import TfidfVectorizer

    # Kinds weigh more than words, which would otherwise sort the points by repository.
    kinds = [(_kind(point.passing[0]), _kind(point.failing[0])) for point in points]
    documents = [
        [f"pass={good}", f"fail={bad}", f"{good}>{bad}"] * 4 + sorted(bag)
        for (good, bad), bag in zip(kinds, words, strict=True)
    ]
    counts = Counter(term for document in documents for term in set(document))
    vectors = TfidfVectorizer(analyzer=lambda terms: [t for t in terms if counts[t] > 1 or ">" in t])
    with warnings.catch_warnings(action="ignore"):  # KMeans warns about identical points
        labels = KMeans(min(len(set(kinds)), _MAX_CLUSTERS), n_init=5, random_state=0).fit_predict(
            vectors.fit_transform(documents)
        )
    return [np.flatnonzero(labels == label).tolist() for label in np.unique(labels)]


def _example(task: TaskRuns, point: DivergencePoint, shelf: SpooledRuns) -> ModeExample:
    def describe(turn: StepAtColumn) -> tuple[str, int, str]:
        did = shorten(action(shelf.step(turn.run, turn.index))) if turn.move else "(had ended)"
        return turn.run.run_id, turn.number, did

    return ModeExample(task.task_id, task.agent, *describe(point.passing[0]), *describe(point.failing[0]))


def _words(side: str, did: str) -> list[str]:
    return [f"{side}:{word}" for word in _WORD.findall(did.lower())[:8]]


def _kind(turn: StepAtColumn) -> str:
    return "end" if turn.move is None or turn.move.kind == "reply" else turn.move.kind


def _is_file(turn: StepAtColumn) -> bool:
    return turn.move is not None and " " not in turn.move.target
