"""The states of the files that runs go through: where they split, merge, and split again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement, groupby
from math import comb

from guardrail.analysis.runs import Profile
from guardrail.trajectory.patches import fingerprint
from guardrail.util.text import shared_length

START = fingerprint("")
COURSES = {
    "identical": "went through the same states",
    "absorbed": "diverged, and ended in the same state",
    "sustained": "diverged, and never matched again",
    "reconverged": "diverged, matched again, and diverged again",
    "same_end": "ended in the same state (final patch only)",
    "different_end": "ended in different states (final patch only)",
}
# Whether a difference mattered. Only the labels decide: similar patches can behave differently.
STAKES = ("benign", "fatal", "both_failed", "unlabelled")

Path = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Attractor:
    """A changed state that most of a task's runs pass through."""

    state: str
    runs: int
    of: int
    passed: int
    failed: int
    final_states: int  # in which those runs end


@dataclass(frozen=True, slots=True)
class Convergence:
    traced: bool  # whether states are known after each step, or only at the end
    paths: Sequence[Path | None]  # for each run, the start and then each state that it entered
    pairs: Counter[tuple[str, str]]  # by course and stake
    attractors: Sequence[Attractor]

    @property
    def final(self) -> list[str]:
        """The last state of each run that records one."""
        return [path[-1] for path in self.paths if path]


def convergence(runs: Sequence[Profile]) -> Convergence:
    # A journal's fingerprints and a patch's are not comparable, so use the kind that more runs have.
    with_states = sum(bool(run.states) for run in runs)
    traced = with_states >= max(sum(run.patch is not None for run in runs), 1)
    paths = [_path(run, traced) for run in runs]
    known = [(path, run.success) for path, run in zip(paths, runs, strict=True) if path]
    alike = Counter(known)
    pairs = Counter[tuple[str, str]]()
    for one, other in combinations_with_replacement(alike, 2):
        count = comb(alike[one], 2) if one == other else alike[one] * alike[other]
        if count:
            pairs[course(one[0], other[0], traced), _stake(one[1], other[1])] += count
    return Convergence(traced, paths, pairs, _attractors(known))


def course(one: Path, other: Path, traced: bool = True) -> str:
    """Steps that change no file do not count, so a slower run has not diverged."""
    if not traced:
        if one[-1] == other[-1]:
            return "same_end"
        return "different_end"
    if one[-1] == other[-1]:
        if one == other:
            return "identical"
        return "absorbed"
    shared = shared_length(one, other)
    if set(one[shared:]) & set(other[shared:]):
        return "reconverged"
    return "sustained"


def _path(run: Profile, traced: bool) -> Path | None:
    if traced and run.states:
        return tuple(state for state, _ in groupby([START, *run.states]))
    if not traced and run.patch:
        return tuple(dict.fromkeys([START, run.patch]))
    return None


def _stake(one: bool | None, other: bool | None) -> str:
    if one is None or other is None:
        return "unlabelled"
    if one != other:
        return "fatal"
    if one:
        return "benign"
    return "both_failed"


def _attractors(known: Sequence[tuple[Path, bool | None]]) -> list[Attractor]:
    visits = Counter(state for path, _ in known for state in dict.fromkeys(path) if state != START)
    found = []
    for state, runs in visits.most_common():
        if runs > max(len(known) / 2, 1):
            labels = Counter(success for path, success in known if state in path)
            ends = {path[-1] for path, _ in known if state in path}
            found.append(Attractor(state, runs, len(known), labels[True], labels[False], len(ends)))
    return found
