"""Ids for runs and tasks, where a log has none of its own."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path

from guardrail.trajectory.readers import harbor
from guardrail.trajectory.readers.notices import warn
from guardrail.trajectory.recorded import RecordedRun
from guardrail.util.text import quote

_INSTANCE = re.compile(r"[A-Za-z0-9][\w.-]{0,60}__[\w.-]{1,80}-\d{1,7}(?=$|\.)")  # owner__repository-123


class Namer:
    """Names the runs of one reading."""

    def __init__(self) -> None:
        self._seen = Counter[str]()
        self._warned = False

    def name(self, run: RecordedRun) -> None:
        source = Path(run.source)
        if not run.guarded and (trial := harbor.trial_of(source)):
            harbor.add_trial(run, trial)
        if not run.guarded and not run.task_id:
            run.task_id = _task_in(source)
        given = run.run_id
        run.run_id = given or _from_content(run)
        self._seen[run.run_id] += 1
        if (count := self._seen[run.run_id]) == 1:
            return
        if not given:
            run.run_id += f"-{count}"
        elif not self._warned:
            warn(f"more than one run has the id {quote(given)}; each is counted", source)
            self._warned = True


def _from_content(run: RecordedRun) -> str:
    """The same wherever the file is, and however it is packed or laid out."""
    content = json.dumps([run.messages, run.trial], sort_keys=True)
    return f"{run.task_id or 'run'}-{hashlib.sha256(content.encode()).hexdigest()[:8]}"


def _task_in(source: Path) -> str | None:
    """Harnesses name a run's file or folder after its SWE-bench instance."""
    found = _INSTANCE.match(source.name) or _INSTANCE.match(source.resolve().parent.name)
    return found[0] if found else None
