"""Set the alarm's threshold for a model from that model's own past runs, as their journals record them."""

import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from guardrail.monitor.classifier import Classifier, bare_name, conformal, runs_needed

MOST_RUNS = 200  # of one model, the latest first, so that the threshold follows a change in the work
MOST_JOURNALS = 1000  # of all models


class PastRun(NamedTuple):
    peak: float  # its highest risk
    success: bool | None
    stopped: bool = False  # by a rule


@dataclass(frozen=True, slots=True)
class Calibration:
    """The threshold in use for one model, and what it promises."""

    threshold: float
    false_alarms: float
    basis: Literal["passing runs", "all runs", "classifier"]
    runs: int = 0  # the model's own runs behind it; with the basis `classifier`, those found so far

    @property
    def promise(self) -> str:
        share = f"{self.false_alarms * 100:g}%"
        if self.basis == "passing runs":
            return f"about {share} of this model's passing runs alarm, going by its last {self.runs}"
        if self.basis == "all runs":
            return (
                f"about {share} of all this model's runs alarm, going by its last {self.runs};"
                f" with {runs_needed(self.false_alarms)} runs labelled as passing, it is a share of those"
            )
        return f"{share} false alarms holds only for the runs that the classifier was calibrated on"

    def advice(self, self_calibrating: bool) -> str:
        needed = runs_needed(self.false_alarms)
        remedy = (
            f"It will once the journals hold {needed} of its runs, and they hold {self.runs}"
            if self_calibrating
            else f"With `self_calibrate: true` and a journal folder, it does after {needed} runs"
        )
        return f"the false-alarm rate may not hold for this model. {remedy}; or see `guardrail calibrate`"


def calibration_for(
    model: str, folder: Path | None, classifier: Classifier, false_alarms: float
) -> Calibration:
    """The threshold for a run that is about to start.

    Args:
        model: The agent's model, or "" if it has no name.
        folder: The journals of past runs. With None, the classifier's own threshold is used.
        classifier: The classifier in use. Runs that other weights scored do not count.
        false_alarms: The share of runs that may alarm.
    """
    past = _past_runs(folder, bare_name(model), classifier.identity) if folder else ()
    return calibration_from(past, false_alarms, classifier.threshold(false_alarms))


def calibration_from(past: Iterable[PastRun], false_alarms: float, fallback: float) -> Calibration:
    """The threshold for `false_alarms` from the `past` runs, the latest first. With too few, `fallback`."""
    runs, needed = list(islice(past, MOST_RUNS)), runs_needed(false_alarms)
    if sum(1 for run in runs if run.success) >= needed:
        # A stopped run might have passed. Leaving those out would lower the threshold again and again.
        passing = sorted(run.peak for run in runs if run.success or run.stopped)
        return Calibration(conformal(passing, false_alarms), false_alarms, "passing runs", len(passing))
    if len(runs) >= needed:
        peaks = sorted(run.peak for run in runs)
        return Calibration(conformal(peaks, false_alarms), false_alarms, "all runs", len(runs))
    return Calibration(fallback, false_alarms, "classifier", len(runs))


def _past_runs(folder: Path, model: str, classifier: str) -> Iterator[PastRun]:
    journals = []
    for file in folder.glob("[!.]*.jsonl.gz"):
        with suppress(OSError):  # it may be pruned at this moment
            status = file.stat()
            journals.append((status.st_mtime_ns, status.st_size, file))
    for _, size, file in sorted(journals, reverse=True)[:MOST_JOURNALS]:
        if run := _read_journal(file, size, classifier).get(model):
            yield run


@lru_cache(maxsize=2 * MOST_JOURNALS)
def _read_journal(file: Path, size: int, classifier: str) -> dict[str, PastRun]:
    """By model. A label makes the file longer, so `size` tells the cache when to read it again."""
    peaks: dict[str, float] = {}
    model, end, success = "", None, None
    try:
        with gzip.open(file) as lines:
            start = json.loads(next(lines))
            if start["classifier"].rpartition("@")[2] != classifier.rpartition("@")[2]:
                return {}
            for record in map(json.loads, lines):
                if record["type"] == "step" and record.get("scored", True):
                    model = bare_name(record.get("model") or start["model"] or "")
                    peaks[model] = max(peaks.get(model, 0.0), float(record["risk"]))
                elif record["type"] == "end":
                    end = record
                elif record["type"] == "label":
                    success = record["success"]
    except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError, AttributeError, StopIteration):
        return {}  # not a journal, or a damaged one: the commands that read runs report those
    if end is None:
        return {}
    stopped = bool(end.get("stopped_by"))
    # The label is of the model that finished the work.
    return {name: PastRun(peak, success if name == model else None, stopped) for name, peak in peaks.items()}
