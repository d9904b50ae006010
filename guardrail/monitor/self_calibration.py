"""Set the alarm's threshold for a model from its own past runs in the same project.

The record of those runs is a file in the state folder for each project, model and classifier. Each line is
JSON with `format` and a random `entry` that names the run. It gives either the run's highest risk as `peak`,
with `stopped`, or a label as `success`. Processes only append to it, so they need no lock.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

from guardrail.monitor.classifier import SHIPPED, Classifier, bare_name, conformal, runs_needed
from guardrail.util.files import project_of, state_folder, write_atomically

FORMAT = 1
FOLDER = "calibration"
MOST_RUNS = 200  # only the latest count, so that the threshold follows a change in the work
MOST_LINES = MOST_RUNS + 100  # a record is cut back when it has more
_WHOLE_LINE = re.compile(rb'\{"format": %d, "entry": "\w+"[^{}\n]*\}' % FORMAT)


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
    # What this run will add to the record, and where.
    record: str | None = field(default=None, compare=False, repr=False)
    entry: str = field(default="", compare=False, repr=False)
    peak: float | None = field(default=None, compare=False, repr=False)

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

    @property
    def advice(self) -> str:
        remedy = "With `self_calibrate: true`, it does"
        if self.record:
            remedy = f"It sets itself, and has seen {self.runs} runs. It holds"
        return (
            f"the false-alarm rate may not hold for this model. {remedy} after"
            f" {runs_needed(self.false_alarms)} runs; or see `guardrail calibrate`"
        )

    def with_risk(self, risk: float) -> "Calibration":
        """After a step with this risk. Steps that are later undone count too, since they could alarm."""
        if self.peak is None or risk > self.peak:
            return replace(self, peak=risk)
        return self

    def remember(self, **fields: Any) -> None:
        """Add `fields` to this run's entry in the record."""
        if self.record and self.peak is not None:
            add_to_record(self.record, self.entry, **fields)


def calibration_for(
    model: str, project: Path | None, classifier: Classifier, false_alarms: float
) -> Calibration:
    """The threshold for a run that is about to start.

    Args:
        model: The agent's model, or "" if it has no name.
        project: The folder that the agent works in. With None, past runs are neither read nor recorded.
        classifier: The classifier in use. Runs that other weights scored do not count.
        false_alarms: The share of runs that may alarm.
    """
    fallback = classifier.threshold(false_alarms)
    if project is None or not false_alarms:
        return Calibration(fallback, false_alarms, "classifier")
    code = getattr(classifier.model, "__code__", None)  # functions of one name, such as lambdas, may differ
    scorer = (classifier.identity.rpartition("@")[2], code and (code.co_filename, code.co_firstlineno))
    record = hashlib.sha256(ascii((project_of(project), bare_name(model), scorer)).encode()).hexdigest()[:24]
    past = _past_runs(record)
    # A threshold that the user calibrated on this model stands until the record has as many runs.
    is_users = classifier.name not in SHIPPED and classifier.knows(model)
    if is_users and len(past) < min(len(classifier.peaks), MOST_RUNS):
        found = Calibration(fallback, false_alarms, "classifier", len(past))
    else:
        found = calibration_from(past, false_alarms, fallback)
    return replace(found, record=record, entry=secrets.token_hex(6))


def calibration_from(past: Iterable[PastRun], false_alarms: float, fallback: float) -> Calibration:
    """The threshold for `false_alarms` from the `past` runs, the latest first. With too few, `fallback`."""
    runs = list(islice(past, MOST_RUNS))
    needed = runs_needed(false_alarms)
    if sum(1 for run in runs if run.success) >= needed:
        # A stopped run might have passed. Leaving those out would lower the threshold again and again.
        passing = sorted(run.peak for run in runs if run.success or run.stopped)
        return Calibration(conformal(passing, false_alarms), false_alarms, "passing runs", len(passing))
    if len(runs) >= needed:
        peaks = sorted(run.peak for run in runs)
        return Calibration(conformal(peaks, false_alarms), false_alarms, "all runs", len(runs))
    return Calibration(fallback, false_alarms, "classifier", len(runs))


def add_to_record(record: str, entry: str, **fields: Any) -> None:
    """Append a line. Without a state folder that can be written, the classifier's threshold stays in use."""
    if not re.fullmatch(r"[0-9a-f]{24}", record):  # it may come from a journal, and must not be a path
        return
    with suppress(OSError):
        _file(record).parent.mkdir(0o700, parents=True, exist_ok=True)
        with _file(record).open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format": FORMAT, "entry": entry, **fields}) + "\n")


def _past_runs(record: str) -> list[PastRun]:
    """The latest first. Lines that a crash tore, or that a newer release wrote, are passed over."""
    try:
        lines = _WHOLE_LINE.findall(_file(record).read_bytes())
        parsed = json.loads(b"[%b]" % b",".join(lines))  # several times quicker than line by line
    except (OSError, ValueError):
        return []
    entries: dict[str, dict[str, Any]] = {}
    for fields in parsed:
        entries[fields["entry"]] = entries.get(fields["entry"], {}) | fields
    latest = [fields for fields in entries.values() if isinstance(fields.get("peak"), float)][-MOST_RUNS:]
    if len(lines) > MOST_LINES:
        with suppress(OSError):
            write_atomically(_file(record), "".join(f"{json.dumps(run)}\n" for run in latest).encode())
    return [PastRun(run["peak"], run.get("success"), run.get("stopped", False)) for run in reversed(latest)]


def _file(record: str) -> Path:
    return Path(state_folder(), FOLDER, f"{record}.jsonl")
