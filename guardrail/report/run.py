"""One run as the JSON that `run_viewer.js` draws, for the reports and for `guardrail view`."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from guardrail.monitor.classifier import SHIPPED, Classifier, load_classifier
from guardrail.monitor.divergence import move_of
from guardrail.monitor.monitor import Reading
from guardrail.monitor.symptoms import SYMPTOMS
from guardrail.replay import score
from guardrail.rules.policy import Policy
from guardrail.trajectory.messages import Json, Message, ToolRequest, parse_message
from guardrail.trajectory.patches import edits_to_old_tests
from guardrail.trajectory.recorded import Guarded, JournalStep, RecordedRun
from guardrail.trajectory.split import Span, spans, take_result
from guardrail.trajectory.step import Call, Step
from guardrail.trajectory.transcript import NOTE_MARK
from guardrail.trajectory.verdict import Verdict
from guardrail.util.redaction import Redactor

_BETWEEN_STEPS = {"role": "system", "content": ""}  # keeps two replies in a row from being read as one


def run_json(run: RecordedRun, policy: Policy, classifier: Classifier) -> Json:
    """Every step of `run` in full, without API keys.

    Args:
        run: A journal, whose own risks are shown, or another log.
        policy: Gives the kinds of tools, and the rate of false alarms.
        classifier: Scores a log. It also explains the risks of a journal that it scored.
    """
    return runs_json([run], policy, classifier)[0]


def runs_json(runs: Iterable[RecordedRun], policy: Policy, classifier: Classifier) -> list[Json]:
    """`run_json` for each. What they have in common is redacted once."""
    return list(Redactor().json([_unredacted(run, policy, classifier) for run in runs]))


def _unredacted(run: RecordedRun, policy: Policy, classifier: Classifier) -> Json:
    if run.guarded:
        data = _journal(run, run.guarded, policy, classifier)
    else:
        data = _log(run, policy, classifier)
    symptoms = {name for step in data["steps"] for name in step["symptoms"]}
    data["meanings"] = {name: SYMPTOMS[name].meaning for name in sorted(symptoms & SYMPTOMS.keys())}
    # A report holds many runs, so it saves the room of empty values.
    data["steps"] = [
        {name: value for name, value in step.items() if value or name in ("parent", "risk")}
        for step in data["steps"]
    ]
    data["id"] = run.run_id
    data["request"] = own_request(run)
    return data


def own_request(run: RecordedRun) -> str:
    """The request, without the review's findings that `launch` may have added to it."""
    return run.request.partition(f"\n\n{NOTE_MARK}")[0]


def _log(run: RecordedRun, policy: Policy, classifier: Classifier) -> Json:
    scored = score(run, policy, classifier)
    opening, *replies = spans(run.messages)
    before = opening.messages
    steps = []
    for parent, (span, step, reading) in enumerate(zip(replies, scored.steps, scored.readings, strict=True)):
        texts = _texts(step, span, before)
        steps.append({"parent": parent, **texts, **_scores(reading), "reasons": reading.reasons})
        # A command in a code fence makes no request, and the next message is its output.
        is_fenced = len(step.calls) > len(_requests(span))
        before = span.messages[span.replies + is_fenced :]
    return {
        "steps": steps,
        "later_requests": [step.prompt for step in scored.steps[1:] if step.prompt],
        "after": _said(before),
        "acts": [],
        "attempts": [{**_work(run.patch, None), "kept": True}],
        "threshold": classifier.threshold(policy.false_alarms),
    }


def _journal(run: RecordedRun, guarded: Guarded, policy: Policy, given: Classifier) -> Json:
    name = guarded.classifier.partition("@")[0]
    classifier = given
    if given.identity != guarded.classifier and name in SHIPPED:
        classifier = load_classifier(name)
    explains = classifier.identity == guarded.classifier
    policy = policy.model_copy(update={"tools": run.tools_with(policy.tools)})

    steps = [
        {
            **_scores(step),
            "parent": step.parent,
            "abandoned": not step.survived,
            "model": step.model,
            "verdict": step.verdict and _verdict(step.verdict),
        }
        for step in guarded.steps
    ]
    # The reasons for a risk depend on the steps that led to it, so each branch is read from the start.
    for head in _heads(guarded):
        cut = {step.number: spans(step.messages) for step in guarded.path_to(head)}
        cut = {number: found for number, found in cut.items() if found[-1].replies}  # these have text
        messages = [message for found in cut.values() for message in (_BETWEEN_STEPS, *found[-1].messages)]
        scored = score(RecordedRun(messages), policy, classifier)
        for number, step, reading in zip(cut, scored.steps, scored.readings, strict=True):
            *earlier, own = cut[number]
            steps[number - 1] |= _texts(step, own, [message for span in earlier for message in span.messages])
            if explains:
                steps[number - 1]["reasons"] = reading.reasons

    # The transcript may begin with the turns before this run.
    standing = sum(step.survived for step in guarded.steps)
    later = run.steps()[-standing:][1:]
    decisions = sorted((*guarded.interventions, *guarded.held), key=lambda decision: decision.step)
    data = {
        "guarded": True,
        "later_requests": [step.prompt for step in later if standing and step.prompt],
        "ended": guarded.outcome is not None,
        "steps": steps,
        "after": _said(run.messages[sum(len(step.messages) for step in guarded.steps if step.survived) :]),
        "acts": [asdict(decision) for decision in decisions],
        "attempts": _attempts(run, guarded),
    }
    if not explains:
        data["unexplained"] = guarded.classifier
    if launch := guarded.launch:
        attempts = [
            {**_work(each.patch, each.verdict), "name": each.name, "run_ids": each.run_ids}
            for each in launch.attempts
        ]
        data["launch"] = {"attempts": attempts, "own": launch.own, "why": launch.why}
    return data


def _scores(source: Reading | JournalStep) -> Json:
    return {"risk": round(100 * source.risk), "alarm": source.alarm, "symptoms": list(source.symptoms)}


def _heads(guarded: Guarded) -> dict[int, bool]:
    """The last step of each attempt, and whether that attempt was kept. 0 stands for the start."""
    kept = max((step.number for step in guarded.steps if step.survived), default=0)
    parents = {step.parent for step in guarded.steps}
    numbers = [*(step.number for step in guarded.steps), 0]
    heads = [number for number in numbers if number == kept or number not in parents]
    # In the order in which they began, so that an attempt keeps its number when it wins and goes on.
    heads.sort(key=lambda head: [*(step.number for step in guarded.path_to(head)), math.inf])
    return {head: head == kept for head in heads}


def _attempts(run: RecordedRun, guarded: Guarded) -> list[Json]:
    """Each line of steps that was kept or abandoned, with its own diff and verdict."""
    attempts = []
    earlier: set[int] = set()
    for head, kept in _heads(guarded).items():
        path = guarded.path_to(head)
        own = [step for step in path if step.number not in earlier]
        earlier.update(step.number for step in path)
        patch = guarded.patch_at(head)
        if kept and (run.patch is not None or all(step.diffs is None for step in guarded.steps)):
            patch = run.patch
        attempt = {
            **_work(patch, None),
            "steps": [step.number for step in own],
            "models": list(dict.fromkeys(step.model for step in own if step.model)),
            "kept": kept,
        }
        # A verdict still says something while the files stay as they were.
        for step in path:
            if step.verdict and (step is path[-1] or (step.files and step.files == path[-1].files)):
                attempt |= {"verdict": _verdict(step.verdict), "checked_earlier": step.number != head}
        attempts.append(attempt)
    return attempts


def _work(patch: str | None, verdict: Verdict | None) -> Json:
    old_tests = edits_to_old_tests(patch or "")
    return {"patch": patch, "old_tests": old_tests, "verdict": verdict and _verdict(verdict)}


def _verdict(verdict: Verdict) -> Json:
    checks = [
        {
            **check.as_json(),
            "summary": check.summary,
            "skipped": check.skipped,
            "findings": check.details.get("findings", []),  # a reviewer's
            "reasons": check.details.get("reasons", ""),  # a judge's
        }
        for check in verdict.checks
    ]
    return {
        "status": verdict.status,
        "checks": checks,
        "signals": verdict.signals,
        "reasons": verdict.reasons,
    }


def _texts(step: Step, span: Span, before: Sequence[Message]) -> Json:
    """A `Step` clips its results, so they are taken from its `span`."""
    results = [result for part in span.parsed for result in (*part.hosted_results, *part.results)]
    outputs = [(result := take_result(request, results)) and result.text for request in _requests(span)]
    outputs += [message.text for message in span.parsed[span.replies :][:1]]  # of a fenced command
    calls = [[_in_full(call), output, call.failed] for call, output in zip(step.calls, outputs, strict=False)]
    return {"move": str(move_of(step)), "before": _said(before), "thought": step.thought, "calls": calls}


def _requests(span: Span) -> list[ToolRequest]:
    reply = span.parsed[: span.replies]
    return [request for part in reply for request in (*part.hosted_requests, *part.requests)]


def _in_full(call: Call) -> str:
    lines = [call.command or call.name]
    for name, value in call.arguments.items():
        if value == call.command:
            continue
        if not isinstance(value, str):
            value = json.dumps(value, ensure_ascii=False, default=str)
        lines.append(f"{name}: {value}")
    return "\n".join(lines)


def _said(messages: Sequence[Message]) -> list[tuple[str, str]]:
    """Who wrote each message, and its text."""
    said = []
    for message in map(parse_message, messages):
        if message.text.startswith(NOTE_MARK):
            said.append(("guard", message.text))
        elif message.text:
            said.append((message.role, message.text))
    return said
