"""Labels from outside the logs: a SWE-bench report, a sheet, or the file that the console saves."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from guardrail.errors import InputError, too_new
from guardrail.trajectory.messages import dig
from guardrail.trajectory.readers.fields import label_from, warn
from guardrail.trajectory.readers.records import values_in
from guardrail.trajectory.readers.sheets import label_rows, read_content
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.files import write_atomically
from guardrail.util.text import quote

FORMAT = 1
MARK = "guardrail_labels"
MAX_BYTES = 32_000_000
_PASSED = ("resolved_ids", "resolved")
# An empty patch resolves nothing. An error of the harness says nothing of the run, so it is no label.
_FAILED = ("unresolved_ids", "unresolved", "empty_patch_ids", "no_generation")


def read_labels(path: str | os.PathLike[str]) -> dict[str, bool]:
    """The labels in the file at `path`, by run id, by task id, or by `task id/trial`."""
    return Labeller(path).labels


def write_labels(path: Path, labels: Mapping[str, bool]) -> None:
    write_atomically(path, json.dumps({MARK: FORMAT, "labels": labels}, indent=1).encode())


def is_report(value: Any) -> bool:
    return any(isinstance(dig(value, key), list) for key in _PASSED)


class Labeller:
    """Gives runs the labels in the file at `path`, and says afterwards if they fitted badly."""

    def __init__(self, path: str | os.PathLike[str]):
        self.labels: dict[str, bool] = {}
        self._tasks: dict[str, str] = {}  # by run id
        file = Path(path)
        self._path = file
        self._uses = Counter[str]()
        content = read_content(file, MAX_BYTES)
        rows: Iterator[tuple[int | None, str, Any, str]]
        if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")):
            rows = ((None, name, value, "") for name, value in _from_json(content, file))
        else:
            rows = label_rows(content, file)
        for line, name, value, task in rows:
            try:
                success = label_from(value)
            except InputError as error:
                raise InputError(error.cause, file, line) from None
            if success is not None and self.labels.setdefault(name, success) != success:
                raise InputError(f"{quote(name)} is given both as a pass and as a failure", file, line)
            if task:
                self._tasks[name] = task
        if not self.labels:
            raise InputError("holds no labels", file)

    def label(self, run: RecordedRun) -> None:
        run.task_id = run.task_id or self._tasks.get(run.run_id)
        run.success = self.verdict(run.run_id, run.task_id, run.trial, run.success)

    def verdict(
        self, run_id: str, task_id: str | None, trial: int | None = None, default: bool | None = None
    ) -> bool | None:
        """The label of `run_id`, or else of that `trial` of `task_id`, or of the task, or `default`."""
        for name in (run_id, f"{task_id}/{trial}", task_id):
            if name is not None and name in self.labels:
                self._uses[name] += 1
                return self.labels[name]
        return default

    def report(self) -> None:
        if not self._uses:
            example = quote(next(iter(self.labels)))
            warn(f"no run has any of these ids, such as {example}, as its run id or task id", self._path)
            return
        name, runs = self._uses.most_common(1)[0]
        if runs > 1:
            advice = "if they are separate trials, label each by its run_id"
            warn(f"{runs} runs took the one label of {quote(name)}; {advice}", self._path)


def _from_json(content: bytes, file: Path) -> Iterator[tuple[str, Any]]:
    """Each id with its label."""
    for record in values_in(content):
        if record.fault:
            raise InputError(record.fault, file, record.line)
        report = record.value
        if (version := dig(report, MARK)) is not None:
            if version != FORMAT:
                raise InputError(too_new(version, FORMAT), file)
            if not isinstance(report.get("labels"), dict):
                raise InputError("`labels` should give true or false for each run id", file)
            yield from report["labels"].items()
        elif is_report(report):
            lists = {key: report[key] for key in (*_PASSED, *_FAILED) if isinstance(report.get(key), list)}
            if "unresolved_ids" not in lists and "unresolved" not in lists:
                warn("has no unresolved_ids; a run that it does not name stays unlabelled", file)
            for key, names in lists.items():
                yield from ((str(name).strip(), key in _PASSED) for name in names)
        elif isinstance(report, dict) and all(
            isinstance(_resolved(value), bool) for value in report.values()
        ):
            yield from ((name, _resolved(value)) for name, value in report.items())
        else:
            raise InputError("not a SWE-bench report: it has no list of resolved_ids", file, record.line)


def _resolved(value: Any) -> Any:
    """The harness's report on a single instance has an object where a plain table has the label."""
    if isinstance(value, dict):
        return value.get("resolved")
    return value
