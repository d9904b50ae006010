"""A rule that matched, put into words."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from guardrail.monitor.monitor import Reading
from guardrail.monitor.symptoms import OwnWords, Symptom
from guardrail.rules.rule import (
    Action,
    Rule,
    Test,
    built_in_symptoms,
    is_about_call,
    is_users_signal,
    is_verdict,
    symptom_names,
)
from guardrail.rules.values import fill
from guardrail.trajectory.step import Call, Step
from guardrail.trajectory.verdict import VERDICT_SIGNALS
from guardrail.util.redaction import Redactor
from guardrail.util.text import QUOTE_LIMIT, quote, shorten

_AT_RISK = (
    "This run resembles runs that failed: {reasons}. Take stock: what do you know for certain,"
    " what have you only assumed, and does your approach still fit the task?"
)
_NOTICED = "Noticed: {reason}. Consider whether your approach still fits the task."
REASON_LIMIT = 800


@dataclass(frozen=True)
class Match:
    rule: Rule
    tests: Mapping[str, Test]  # those of the rule's that hold
    reading: Reading
    signals: Mapping[str, float]
    step: Step
    findings: Mapping[str, str]  # by verdict: why it turns the work down

    @cached_property
    def symptoms(self) -> dict[str, Symptom]:
        """Those that the rule asked for."""
        return {name: self.reading.symptoms[name] for name in self.tests if name in self.reading.symptoms}

    @property
    def on_risk(self) -> bool:
        alarm = self.tests.get("alarm")
        risk = self.tests.get("risk")
        return bool((alarm and alarm.equals) or (risk and (risk.above or risk.at_least)))

    @cached_property
    def reason(self) -> str:
        # Beside a symptom or the risk, a bound on the step only limits the rule, and explains nothing.
        names = [n for n in self.tests if n != "step" or not (self.symptoms or self.on_risk)]
        clauses = dict.fromkeys(clause for name in names if (clause := self._clause(name)))
        return "; ".join(clauses) or "the rule's conditions hold"

    @property
    def default_nudge(self) -> str:
        known = built_in_symptoms()
        texts = [fill(known[n].nudge, self._values(s)) for n, s in self.symptoms.items() if n in known]
        if found := self._findings:
            texts += [f"{text}\n{VERDICT_SIGNALS[name].advice}" for name, text in found.items()]
            return "\n".join(texts)
        if texts:
            return " ".join(texts)
        if self.on_risk:
            return self.fill(_AT_RISK)
        return self.fill(_NOTICED)

    @property
    def _findings(self) -> dict[str, str]:
        """What the rule's verdicts found. Beside a regression, tests that failed before are not listed."""
        found = {name: self.findings[name] for name in self.tests if name in self.findings}
        if "regression" in found:
            found.pop("check_passes", None)
        return found

    def fill(self, template: str) -> str:
        values = self._values(*self.reading.symptoms.values(), *self.symptoms.values())
        return fill(
            template, {**values, "reason": self.reason, "verdict": "\n".join(self._findings.values())}
        )

    def reply(self, action: Action) -> str | None:
        if action.stop and action.stop.reply:
            return self.fill(action.stop.reply)
        return None

    def _clause(self, name: str) -> str:
        if symptom := self.symptoms.get(name):
            if wording := built_in_symptoms().get(name):
                return fill(wording.reason, self._values(symptom))
            if symptom.details:
                return f"{name}: {quote(str(symptom.details['seen']))}"
            return name
        if is_verdict(name):
            found = shorten(self._findings.get(name, "").partition("\n\n")[0], REASON_LIMIT).rstrip(".")
            return found[:1].lower() + found[1:]
        if is_about_call(name):
            test = self.tests[name]
            if name == "tool":
                return f"the tool is {quote(self.step.calls[-1].name)}"
            if name == "matches":
                return f"its arguments hold {' or '.join(map(quote, test.contains or ()))}"
            if not test.equals:
                return ""
            if name == "irreversible":
                return "it cannot be undone"
            return "the same call was made before"
        if name == "agrees" and not is_users_signal(name):
            if self.signals[name]:
                return "an earlier attempt agrees"
            return "no earlier attempt agrees"
        if name == "sent_back":
            return ""
        if name in ("alarm", "risk") and self.on_risk:
            return fill("the risk of failure is {risk} ({reasons})", self._values())
        if name == "final":
            if self.signals[name]:
                return "the work was handed in"
            return ""
        if name in ("alarm", *symptom_names()):  # their absence explains nothing
            return ""
        return f"{name} is {_number(self.signals[name])}"

    @cached_property
    def _common_values(self) -> dict[str, str]:
        values = {name: _number(value) for name, value in self.signals.items()}
        values.update(rule=self.rule.name, risk=f"{self.reading.risk:.0%}", repeats="1")
        values["reasons"] = "; ".join(self.reading.reasons) or "no single sign stands out"
        if self.step.calls:
            values["last_call"] = quote_call(self.step.calls[-1])
            values["last_output"] = quote_output(self.step.calls[-1])
        return values

    def _values(self, *symptoms: Symptom) -> dict[str, str]:
        values = dict(self._common_values)
        for symptom in symptoms:
            for name, value in symptom.details.items():
                is_quoted = isinstance(value, str) and not isinstance(value, OwnWords)
                values[name] = quote(str(value)) if is_quoted else str(value)
        return values


def show_call(call: Call) -> str:
    return call.command or f"{call.name} {json.dumps(call.arguments, ensure_ascii=False, default=str)}"


def quote_call(call: Call, limit: int = QUOTE_LIMIT) -> str:
    return quote(show_call(call), limit)


def quote_output(call: Call, limit: int = QUOTE_LIMIT) -> str:
    """The end of a result, where verdicts and errors stand."""
    line = " ".join(Redactor().text(call.result or "").split())  # before the cut, which may halve a key
    if len(line) > limit:
        line = "…" + line[1 - limit :].partition(" ")[2]
    return quote(line, limit)


def _number(value: float) -> str:
    if abs(value) >= 100:
        return f"{value:.0f}"
    return f"{round(value, 2):g}"
