"""Writes a run's journal, and logs and traces its decisions."""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

from guardrail.monitor.monitor import Reading
from guardrail.state.run_state import NO_READING, Details, RunState
from guardrail.trajectory.journal import Journal, Record
from guardrail.trajectory.messages import Message, parse_message, to_json
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.step import GAP
from guardrail.trajectory.verdict import Verdict
from guardrail.util.log import RunLog
from guardrail.util.process import this_process
from guardrail.util.redaction import Redactor

OUTPUT_LIMIT = 100_000  # characters of one tool output that a journal keeps


@dataclass
class Recorder:
    """A fault in the journal is logged, and changes nothing else in the run."""

    log: RunLog
    keeps_text: bool
    journal: Journal | None = None
    # By step, as it was recorded. A checkpoint's snapshot is taken again when the user writes.
    _snapshots: dict[int, str] = field(default_factory=dict)
    agent_process: str | None = None  # if the run is a proxy's

    def client(self, process: str | None) -> None:
        if self.journal and process != self.agent_process:
            self.agent_process = process
            self.journal.add({"type": "client", "client": process})
            self.flush()

    def step(self, state: RunState, reading: Reading, latest: bool) -> None:
        """Record the last step. The files are known only for the `latest` of several that came at once."""
        if not self.journal:
            return
        parent, last = state.history.path[-2:]
        signals = state.spend.signals(state.history.size)
        record: Record = {
            "type": "step",
            "number": last.number,
            "parent": parent.number,
            "process": this_process(),
            "files": None,
            "risk": reading.risk,
            "alarm": reading.alarm,
            "scored": reading is not NO_READING,
            "final": last.final,
            "tokens": signals["tokens"],
            "elapsed": round(signals["elapsed"], 3),
            "symptoms": list(reading.symptoms),
            "features": {name: round(value, 4) for name, value in reading.features.items()},
        }
        call = next((call for call in reversed(state.spend.calls) if call.step == last.number), None)
        if call:  # a state of the first release has none
            usage = {name: getattr(call.usage, name) for name in ("input", "output", "cached", "cache_write")}
            record.update(model=call.model, usage=usage, estimated=state.spend.estimated)
        with self.log.catch("journal"):
            record["cost"] = state.cost
            if last.number in state.spend.step_costs:
                record["own_cost"] = state.spend.step_costs[last.number]
        if latest:
            with self.log.catch("workspace"):
                record["files"] = state.files.fingerprint(last.files)
                record.update(self._diffs(state))
        with self.log.catch("journal"):
            record["messages"] = self._messages(
                [*parent.messages[parent.length :], *last.messages[: last.length]]
            )
        self.journal.add(record)

    def decision(self, state: RunState, decision: Intervention, logged: bool = True) -> None:
        fields = {"step": decision.step, "action": decision.action, "rule": decision.rule}
        texts = {"reason": decision.reason, "held": decision.held}
        if logged:
            self.log.event(
                "info", "guardrail.decision", **fields, **texts, error=decision.details.get("error")
            )
        if self.journal:
            kept = self._texts(texts) or {"reason": "", "held": decision.held and "held"}
            details = self._details(decision.details)
            head = state.history.last.number
            self.journal.add({"type": "decision", **fields, **kept, "details": details, "head": head})
        if trace := sys.modules.get("opentelemetry.trace"):  # no span can be current unless it was imported
            attributes = {**fields, **self.log.redacted(texts), "run_id": self.log.run_id}
            with suppress(Exception):
                span = trace.get_current_span()
                span.add_event("guardrail.decision", {k: v for k, v in attributes.items() if v})

    def verdicts(self, state: RunState) -> None:
        """Record the verdicts that are new."""
        while state.new_verdicts:
            number = state.new_verdicts.pop(0)
            if self.journal and number and (verdict := state.verdicts.get(number)):
                self.journal.add({"type": "verdict", "number": number, **self._verdict(verdict)})

    def result_of(self, action: str, state: RunState, details: Details) -> None:
        """Record which attempt of a fork or of the retries was kept."""
        if self.journal:
            head = state.history.last.number
            self.journal.add({"type": f"{action}_end", "details": self._details(details), "head": head})

    def label(self, success: bool) -> None:
        if self.journal:
            self.journal.add({"type": "label", "success": success})
            self.flush()

    def end(self, state: RunState) -> None:
        if not self.journal:
            return
        first = state.history.path[0]
        last = state.history.last
        record: Record = {
            "type": "end",
            "outcome": state.outcome,
            "stopped_by": state.stop and state.stop.rule,
            "head": last.number,
            "confidence": state.confidence,
            "calibrations": {model: asdict(found) for model, found in state.calibrations.items()},
            "estimated": state.spend.estimated,
            "tokens": state.spend.tokens,
            "guard_tokens": state.spend.guard_tokens,
        }
        with self.log.catch("journal"):
            record["cost"] = state.cost
            record["messages"] = self._messages(last.messages[last.length :])
            record.update(
                self._texts({"patch": state.files.diff(state.files.baseline(first, last), last.files)})
            )
        self.journal.add(record)
        self.flush()
        with self.log.catch("journal"):
            self.journal.compress()

    def flush(self) -> None:
        if self.journal:
            with self.log.catch("journal"):
                if self.journal.restore_if_lost():
                    why = "the journal was removed or cut short, and has been written again"
                    self.log.warn_once("journal lost", "guardrail.journal_restored", part="journal", why=why)
                self.journal.flush()

    def _diffs(self, state: RunState) -> Record:
        """For each file that the last step changed, its diff from the start. Readers join those of a path."""
        first, *between, last = state.history.path
        if not (self.keeps_text and first.files and last.files):
            return {}
        parent = next((checkpoint for checkpoint in reversed(between) if checkpoint.files), first)
        before = self._snapshots.get(parent.number) or parent.files or first.files
        self._snapshots[last.number] = last.files
        if before == last.files:
            return {"diffs": {}}
        diffs = state.files.file_diffs(first.files, before, last.files)
        # The keys are digests, since redaction reads no key and a file's name may be private too.
        keyed = {hashlib.sha256(os.fsencode(path)).hexdigest()[:12]: diff for path, diff in diffs.items()}
        return {"diffs": self.log.redactor.json(_clipped(keyed))}

    def _messages(self, messages: Sequence[Message]) -> list[Any]:
        if not self.keeps_text:
            return []
        kept = []
        for message in messages:
            if parse_message(message).role == "tool":
                kept.append(_clipped(to_json(message)))
            else:
                kept.append(to_json(message))
        return list(self.log.redactor.json(kept))

    def _texts(self, fields: dict[str, Any]) -> dict[str, Any]:
        if not self.keeps_text:
            return {}
        return self.log.redacted(fields)

    def _verdict(self, verdict: Verdict) -> Record:
        """Its texts are redacted, or left out if they may not or cannot be kept."""
        texts = self._texts({"verdict": to_json(asdict(verdict))}).get("verdict")
        if isinstance(texts, dict):
            return texts
        fields = ("name", "kind", "status", "seconds", "passed", "signals", "skipped")
        checks = [{name: getattr(check, name) for name in fields} for check in verdict.checks]
        return {"signals": verdict.signals, "checks": checks, "changed": verdict.changed}

    def _details(self, details: Mapping[str, Any]) -> Details:
        numbers = {
            k: v for k, v in details.items() if isinstance(v, int | float) or k in ("attempts", "merged")
        }
        return {**numbers, **self._texts({k: v for k, v in details.items() if k not in numbers})}


def _clipped(value: Any) -> Any:
    if isinstance(value, str) and len(value) > OUTPUT_LIMIT:
        # Redacted with a margin before the cut, which may halve a key.
        half = OUTPUT_LIMIT // 2
        reach = OUTPUT_LIMIT // 2 + 1000
        return Redactor().text(value[:reach])[:half] + GAP + Redactor().text(value[-reach:])[-half:]
    if isinstance(value, dict):
        return {key: _clipped(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_clipped(part) for part in value]
    return value
