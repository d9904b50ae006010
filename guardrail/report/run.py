"""One run as the JSON that `run_viewer.js` draws, for the reports and for `guardrail view`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from guardrail.monitor.classifier import SHIPPED, Classifier, load_classifier
from guardrail.monitor.divergence import move_of
from guardrail.monitor.monitor import Monitor, Reading
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.rules.policy import Policy
from guardrail.trajectory.dialects import ParsedMessage
from guardrail.trajectory.notes import NOTE_MARK
from guardrail.trajectory.patches import edits_to_old_tests
from guardrail.trajectory.recorded import Guarded, Intervention, JournalStep, RecordedRun
from guardrail.trajectory.split import (
    ParsedStep,
    Span,
    parse,
    person_texts_in,
    prompt_from,
    spans,
    take_result,
)
from guardrail.trajectory.step import Call, Kind, Step
from guardrail.trajectory.verdict import Verdict
from guardrail.util.redaction import Redactor

Json = dict[str, Any]


@dataclass(frozen=True)
class _TreeStep:
    """A step with its whole text, which a `Step` clips."""

    parent: int
    before: Sequence[ParsedMessage]  # what came between the parent's results and this reply
    span: Span
    parsed: ParsedStep | None  # None where a journal holds no text


def run_json(run: RecordedRun, policy: Policy, classifier: Classifier) -> Json:
    """Every step of `run` in full, without API keys.

    Args:
        run: A journal, whose own risks are shown, or another log.
        policy: Gives the kinds of tools, and the rate of false alarms.
        classifier: Scores a log. It also explains the risks of a journal that it scored.
    """
    guarded = run.guarded
    tools = run.tools_with(policy.tools)
    scorer: Classifier | None = classifier
    if guarded:
        tree = _journal_tree(guarded, tools)
        scorer = _scorer_of(guarded, classifier)
        decisions = sorted((*guarded.interventions, *guarded.held), key=lambda decision: decision.step)
        attempts = _attempts(run, guarded)
        threshold = None
    else:
        tree = _log_tree(run, tools)
        decisions = []
        attempts = [_work(run.patch, None) | {"kept": True}]
        threshold = classifier.threshold(policy.false_alarms)
    readings = {}
    if scorer and run.messages:
        readings = _readings(tree, scorer, policy.false_alarms)

    steps = []
    for number, step in enumerate(tree, 1):
        shown = {"parent": step.parent, **_texts(step)}
        if reading := readings.get(number):
            shown |= {**_scores(reading), "reasons": list(reading.reasons)}
        if guarded:
            shown |= _from_journal(guarded.steps[number - 1])
        steps.append({name: value for name, value in shown.items() if value or name in ("parent", "risk")})
    symptoms = {name for step in steps for name in step.get("symptoms", ())}
    data = {
        "steps": steps,
        "after": _said(_after_last_step(run, tools)),
        "acts": [_decision(decision) for decision in decisions],
        "request": run.request,
        "attempts": attempts,
        "guarded": bool(guarded),
        "threshold": threshold,
        "unexplained": guarded.classifier if guarded and not scorer else None,
        "meanings": {name: SYMPTOMS[name].meaning for name in sorted(symptoms & SYMPTOMS.keys())},
    }
    return dict(Redactor().json(data))


def _log_tree(run: RecordedRun, tools: Mapping[str, Kind]) -> list[_TreeStep]:
    opening, *rest = spans(run.messages)
    before = opening.parsed
    person_texts = person_texts_in(opening.parsed)
    style = ""
    tree = []
    for parent, span in enumerate(rest):
        parsed = parse(span, prompt_from(person_texts), style, tools)
        tree.append(_TreeStep(parent, before, span, parsed))
        before = span.parsed[parsed.length :]
        person_texts = parsed.person_texts
        style = parsed.style
    return tree


def _journal_tree(guarded: Guarded, tools: Mapping[str, Kind]) -> list[_TreeStep]:
    tree: list[_TreeStep] = []
    for step in guarded.steps:
        *earlier, span = spans(step.messages)
        before = [message for part in earlier for message in part.parsed]
        parent = tree[step.parent - 1].parsed if step.parent else None
        person_texts = parent.person_texts if parent else ()
        style = parent.style if parent else ""
        parsed = None
        if span.replies:
            prompt = prompt_from((*person_texts, *person_texts_in(before)))
            parsed = parse(span, prompt, style, tools)
        tree.append(_TreeStep(step.parent, before, span, parsed))
    return tree


def _after_last_step(run: RecordedRun, tools: Mapping[str, Kind]) -> Sequence[ParsedMessage]:
    last = spans(run.messages)[-1]
    return last.parsed[parse(last, "", "", tools).length :] if last.replies else last.parsed


def _scorer_of(guarded: Guarded, given: Classifier) -> Classifier | None:
    """The classifier that gave a journal its risks, if it is at hand."""
    name = guarded.classifier.partition("@")[0]
    known = [given, load_classifier(name)] if name in SHIPPED else [given]
    return next((classifier for classifier in known if classifier.identity == guarded.classifier), None)


def _readings(tree: Sequence[_TreeStep], classifier: Classifier, false_alarms: float) -> dict[int, Reading]:
    """A reading depends on the steps that led to it, so each branch is read from the start."""
    readings: dict[int, Reading] = {}
    for last in range(len(tree), 0, -1):
        if last in readings:
            continue
        path = [last]
        monitor = Monitor(classifier, false_alarms)
        while parent := tree[path[-1] - 1].parent:
            path.append(parent)
        for number in reversed(path):
            parsed = tree[number - 1].parsed
            step = parsed.step if parsed else Step()
            readings[number] = monitor.observe(step)
    return readings


def _scores(source: Reading | JournalStep) -> Json:
    return {"risk": round(100 * source.risk), "alarm": source.alarm, "symptoms": list(source.symptoms)}


def _from_journal(step: JournalStep) -> Json:
    shown = {**_scores(step), "abandoned": not step.survived, "model": step.model}
    if step.verdict:
        shown["verdict"] = _verdict(step.verdict)
    return shown


def _attempts(run: RecordedRun, guarded: Guarded) -> list[Json]:
    """Each line of steps that was kept or abandoned, with its own diff and verdict."""
    kept = max((step.number for step in guarded.steps if step.survived), default=0)
    parents = {step.parent for step in guarded.steps}
    heads = [step.number for step in guarded.steps if step.number not in parents or step.number == kept]
    if not kept:
        heads.append(0)  # the start is what was kept
    attempts = []
    earlier: set[int] = set()
    for head in heads:
        path = guarded.path_to(head)
        own = [step for step in path if step.number not in earlier]
        earlier.update(step.number for step in path)
        patch = run.patch if head == kept and run.patch is not None else guarded.patch_at(head)
        if not path and not any(step.diffs is not None for step in guarded.steps):
            patch = run.patch
        verdict = path[-1].verdict if path else None
        attempts.append(
            {
                **_work(patch, verdict),
                "steps": [step.number for step in own],
                "models": list(dict.fromkeys(step.model for step in own if step.model)),
                "kept": head == kept,
            }
        )
    return attempts


def _work(patch: str | None, verdict: Verdict | None) -> Json:
    return {
        "patch": patch,
        "old_tests": edits_to_old_tests(patch or ""),
        "verdict": verdict and _verdict(verdict),
    }


def _verdict(verdict: Verdict) -> Json:
    checks = [
        {**check.as_json(), "summary": check.summary, "findings": check.details.get("findings", [])}
        for check in verdict.checks
    ]
    return {
        "status": verdict.status,
        "checks": checks,
        "signals": verdict.signals,
        "reasons": verdict.reasons,
    }


def _texts(step: _TreeStep) -> Json:
    if not step.parsed:
        return {}
    read = step.parsed.step
    calls = [
        [_in_full(call), output, call.failed]
        for call, output in zip(read.calls, _outputs(step), strict=False)
    ]
    return {"move": str(move_of(read)), "before": _said(step.before), "thought": read.thought, "calls": calls}


def _outputs(step: _TreeStep) -> Iterator[str | None]:
    """The whole result of each call, in the order of the calls."""
    messages = step.span.parsed
    replies = step.span.replies
    results = [result for part in messages for result in (*part.hosted_results, *part.results)]
    for request in (r for part in messages[:replies] for r in (*part.hosted_requests, *part.requests)):
        result = take_result(request, results)
        yield result.text if result else None
    # A command in a code fence makes no request, and its output is the next message.
    yield from (message.text for message in messages[replies : replies + 1])


def _in_full(call: Call) -> str:
    lines = [call.command or call.name]
    for name, value in call.arguments.items():
        if value == call.command:
            continue
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        lines.append(f"{name}: {value}")
    return "\n".join(lines)


def _said(messages: Sequence[ParsedMessage]) -> list[tuple[str, str]]:
    """Who wrote each message, and its text."""
    said: list[tuple[str, str]] = []
    for message in messages:
        if message.text:
            author = "guard" if message.text.startswith(NOTE_MARK) else message.role
            said.append((author, message.text))
    return said


def _decision(decision: Intervention) -> Json:
    keys = ("step", "action", "rule", "reason", "held")
    return {**{key: getattr(decision, key) for key in keys}, "details": dict(decision.details)}
