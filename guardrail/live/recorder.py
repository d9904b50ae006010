"""All that a run tells the world: its journal, the log and the current span."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from guardrail.interventions.scene import Details, Scene
from guardrail.interventions.trail import UNREAD
from guardrail.monitor.reading import Reading
from guardrail.rules.policy import Policy
from guardrail.trajectory.dialects import Message, plain, view
from guardrail.trajectory.journal import Journal, Record
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.step import GAP
from guardrail.util.log import logger
from guardrail.util.redaction import Redactor

OUTPUT_LIMIT = 100_000  # characters of one tool output that a journal keeps


@dataclass
class Recorder:
    run_id: str
    policy: Policy
    redactor: Redactor
    journal: Journal | None = None
    logged: set[str] = field(default_factory=set)  # what has been warned of already
    faults: int = 0

    @contextmanager
    def shield(self, part: str) -> Iterator[None]:
        """The guard's own failure does not stop the agent."""
        try:
            yield
        except Exception as error:
            if self.policy.on_error == "raise":
                raise
            self.faults += 1
            place = traceback.extract_tb(error.__traceback__)[-1]  # no locals, which may hold secrets
            cause, at = f"{type(error).__name__}: {error}", f"{place.filename}:{place.lineno}"
            self.once(part, "error", "guardrail.fault", part=part, error=cause, at=at)

    def once(self, key: str, level: str, event: str, **fields: Any) -> None:
        if key not in self.logged:
            self.logged.add(key)
            self._log(level, event, fields)

    def step(self, scene: Scene, reading: Reading, files: str | None) -> None:
        if not self.journal:
            return
        parent, last = scene.trail.path[-2:]
        signals = scene.bill.signals(scene.trail.size)
        record: Record = {"type": "step", "number": last.number, "parent": parent.number, "files": files}
        record.update(risk=reading.risk, alarm=reading.alarm, scored=reading is not UNREAD, final=last.final)
        record.update(tokens=signals["tokens"], elapsed=round(signals["elapsed"], 3))
        record["symptoms"] = list(reading.symptoms)
        record["features"] = {name: round(value, 4) for name, value in reading.features.items()}
        if usage := last.step.usage:
            record["usage"] = {"input": usage.input, "output": usage.output}
        with self.shield("journal"):
            record["messages"] = self._kept(
                [*parent.messages[parent.length :], *last.messages[: last.length]]
            )
        self.journal.add(record)

    def decision(self, made: Intervention, head: int) -> None:
        fields = {"step": made.step, "action": made.action, "rule": made.rule}
        words = {"reason": made.reason, "held": made.held}
        self._log("info", "guardrail.decision", {**fields, **words, "error": made.details.get("error")})
        if self.journal:
            kept = self._worded(words) or {"reason": "", "held": made.held and "held"}
            self.journal.add(
                {"type": "decision", **fields, **kept, "details": self._details(made.details), "head": head}
            )
        if trace := sys.modules.get("opentelemetry.trace"):  # no span can be current unless it was imported
            attributes = {**fields, **self._worded(words, always=True), "run_id": self.run_id}
            with suppress(Exception):
                trace.get_current_span().add_event(
                    "guardrail.decision", {k: v for k, v in attributes.items() if v}
                )

    def fork_end(self, details: Details, head: int) -> None:
        if self.journal:
            self.journal.add({"type": "fork_end", "details": self._details(details), "head": head})

    def end(self, scene: Scene, outcome: str | None, stopped_by: str | None) -> None:
        if not self.journal:
            return
        first, last = scene.trail.path[0], scene.trail.last
        record: Record = {"type": "end", "outcome": outcome, "stopped_by": stopped_by, "head": last.number}
        record.update(tokens=scene.bill.tokens, guard_tokens=scene.bill.guard_tokens)
        with self.shield("journal"):
            record["messages"] = self._kept(last.messages[last.length :])
            record.update(self._worded({"patch": scene.files.diff(first.files, last.files)}))
        self.journal.add(record)
        with self.shield("journal"):
            self.journal.compress()

    def flush(self) -> None:
        if self.journal:
            with self.shield("journal"):
                self.journal.flush()

    def _kept(self, messages: Sequence[Message]) -> list[Any]:
        if not self.policy.journal_text:
            return []
        kept = (_clipped(plain(m)) if view(m).role == "tool" else plain(m) for m in messages)
        return list(self.redactor.json(list(kept)))

    def _worded(self, fields: dict[str, Any], always: bool = False) -> dict[str, Any]:
        """Texts, redacted; none where only numbers are kept, or where the user's `redact` fails."""
        if always or self.policy.journal_text:
            with suppress(Exception):
                return dict(self.redactor.json(fields))
            return dict.fromkeys((key for key, value in fields.items() if value), "[redact failed]")
        return {}

    def _details(self, details: Any) -> Details:
        numbers = {
            k: v for k, v in details.items() if isinstance(v, int | float) or k in ("attempts", "merged")
        }
        return {**numbers, **self._worded({k: v for k, v in details.items() if k not in numbers})}

    def _log(self, level: str, event: str, fields: dict[str, Any]) -> None:
        words = self._worded(
            {key: fields[key] for key in ("reason", "held", "error") if fields.get(key)}, True
        )
        fields = {key: value for key, value in {**fields, **words}.items() if value is not None}
        with suppress(Exception):  # a closed stream or a broken processor has nowhere else to be reported
            getattr(logger(), level)(event, run_id=self.run_id, **fields)


def _clipped(value: Any) -> Any:
    if isinstance(value, str) and len(value) > OUTPUT_LIMIT:
        return value[: OUTPUT_LIMIT // 2] + GAP + value[-OUTPUT_LIMIT // 2 :]
    if isinstance(value, dict):
        return {key: _clipped(part) for key, part in value.items()}
    return [_clipped(part) for part in value] if isinstance(value, list) else value
