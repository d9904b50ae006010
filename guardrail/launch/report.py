"""What `check` and `launch` found: as lines for a terminal, as JSON, as Markdown, and in journals."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from guardrail.attempts import Attempt, Result, Verdict
from guardrail.launch.checker import Checker
from guardrail.run import Run
from guardrail.trajectory.journal import append_to_journal, find_journals
from guardrail.trajectory.messages import to_json
from guardrail.util.redaction import Redactor
from guardrail.util.text import count, first_few, printable
from guardrail.verdicts import reviewer
from guardrail.workspace import Restored

NAMES_SHOWN = 30  # in each list of a report
_ABOUT_FINDING = {"quote": "The request says", "error": "The error", "dispute": "The author"}
_ACTIVE = re.compile(r"(?P<code>(?<!`)`[^`]+`(?!`))|(?P<markup>[\\`*<\[&]|^[#>+=~-])|@|:(?=//)|www(?=\.)")


@dataclass
class Outcome:
    attempts: list[Attempt]  # the best first
    why: str = ""  # the first one won
    patch: str = ""  # the first one's changes
    # Of attempts that ran in private copies:
    installed: Restored | None = None  # what bringing the first one into the folder did
    not_installed: str | None = None  # why that was not possible
    patches: dict[str, Path] = field(default_factory=dict)  # of those that were not installed, by name

    @property
    def verdict(self) -> Verdict:
        return self.attempts[0].verdict

    def as_json(self) -> dict[str, Any]:
        attempts = [attempt.verdict.as_json() for attempt in self.attempts]
        return {"best": self.attempts[0].name, "attempts": attempts}

    def lines(self) -> Iterator[str]:
        if len(self.attempts) == 1:
            yield self.verdict.describe()
        else:
            yield f"The best is attempt {self.attempts[0].name}. {self.why}"
            for attempt in self.attempts:
                yield f"  {attempt.name}: {attempt.verdict.describe()}"
        for check in self.verdict.checks:
            if check.kind == "review":
                yield from (f"  {line}" for line in reviewer.lines(check))
        if self.not_installed:
            yield f"Nothing was installed, because {self.not_installed}."
        elif self.installed and self.installed.save:
            changes = [first_few(self.installed.changed, 5), *self.installed.git]
            yield f"Installed attempt {self.attempts[0].name}: {'; '.join(filter(None, changes))}."
        if self.installed and self.installed.not_restored:
            yield f"Not brought into the folder: {first_few(self.installed.not_restored, 5)}."
        for name, path in self.patches.items():
            yield f"Attempt {name} is kept as a patch: {path}"

    def markdown(self, cost: str) -> str:
        """The report. `cost` is a sentence on what the work and its verdict cost."""
        winner = self.attempts[0]
        parts = [f"# guardrail: {self.verdict.status}", _inline(self.verdict.summary)]
        if winner.task:
            parts += ["## The request", _block(winner.task)]
        if winner.answer:
            parts += ["## The author's answer", _block(winner.answer)]
        files = []
        for section in re.split(r"(?m)^diff --git ", self.patch)[1:]:
            header, _, hunks = section.partition("\n@@")
            line = _code(re.split(r' "?b/', header.partition("\n")[0])[-1].removesuffix('"'))
            if hunks:
                line += " (+{} -{})".format(hunks.count("\n+"), hunks.count("\n-"))
            files.append(line)
        parts += ["## What changed", _list(files) or "No file changed."]
        if self.verdict.checks:
            parts.append("## Checks")
        for check in self.verdict.checks:
            parts += _evidence(check)
        if len(self.attempts) > 1:
            parts += [f"## Why attempt {_code(winner.name)} won", _inline(self.why)]
            rows = [
                f"{_code(each.name)}: {each.verdict.status}. {_inline(each.verdict.summary)}"
                for each in self.attempts
            ]
            parts.append(_list(rows))
        parts += ["## Cost", cost]
        return Redactor().text("\n\n".join(filter(None, parts))) + "\n"


def record_outcome(
    outcome: Outcome, checker: Checker, runs: Mapping[str, Sequence[Run]], journals: Path | None
) -> None:
    """Add `outcome` to the journals of `runs`, which are by their attempt's name. A run's page shows it."""
    if not journals:
        return
    keeps_text = checker.context.policy.journal_text
    with checker.context.log.catch("journal"):
        attempts = []
        owners = {}
        for index, attempt in enumerate(outcome.attempts):
            verdict = attempt.verdict
            if keeps_text:
                patch = checker.workspace.diff(str(checker.start.snapshot), str(attempt.snapshot))
                work = Redactor().json({"verdict": to_json(asdict(verdict)), "patch": patch})
            else:
                fields = ("name", "kind", "status", "seconds", "passed", "skipped")
                checks = [{name: getattr(check, name) for name in fields} for check in verdict.checks]
                work = {"verdict": {"signals": verdict.signals, "checks": checks, "changed": verdict.changed}}
            run_ids = [run.run_id for run in runs[attempt.name]]
            attempts.append({"name": attempt.name, "run_ids": run_ids, **work})
            owners.update(dict.fromkeys(run_ids, index))

        record = {"type": "launch", "attempts": attempts}
        if keeps_text:
            why = outcome.why
            if outcome.not_installed:
                why += f" Nothing was installed, because {outcome.not_installed}."
            record["why"] = Redactor().text(why)
        # Runs can share an id, and this launch's is the newest.
        found = [pair for pair in find_journals(journals) if pair[1]["run_id"] in owners]
        files = {start["run_id"]: file for file, start in sorted(found, key=lambda pair: pair[1]["started"])}
        for run_id, file in files.items():
            append_to_journal(file, {**record, "own": owners[run_id]})


def _evidence(check: Result) -> Iterator[str]:
    status = "skipped" if check.skipped else check.status
    yield f"### {_inline(check.name)}: {status}"
    if check.command:
        passed = "" if check.passed is None else f", and {count(check.passed, 'test')} passed"
        yield f"{_code(check.command)} took {check.seconds:.1f} s{passed}."
    yield _inline(check.summary)
    if check.reason and check.reason not in check.summary:
        yield _inline(check.reason)
    if check.kind == "judge":
        yield _inline(check.details.get("reasons", ""))
    if check.kind == "review":
        for finding in check.details.get("findings", ()):
            yield f"**{finding['state'].capitalize()}:** {_code(finding['test'])}"
            for key, title in _ABOUT_FINDING.items():
                if finding.get(key):
                    yield f"- {title}: {_inline(finding[key])}"
        return
    groups = {
        "New failures": check.new_failures,
        "Fixed": check.fixed,
        "Failed before too": check.old_failures,
    }
    for title, names in groups.items():
        if names:
            yield f"{title}:\n\n{_list([_code(name) for name in names])}"


def _list(items: Sequence[str]) -> str:
    lines = [f"- {item}" for item in items[:NAMES_SHOWN]]
    if len(items) > NAMES_SHOWN:
        lines.append(f"- and {len(items) - NAMES_SHOWN:,} more")
    return "\n".join(lines)


# Text from an agent, a test or a user must stay text: it makes no link, image, tag or mention.


def _inline(text: str) -> str:
    def harmless(found: re.Match[str]) -> str:
        if found["code"]:
            return found[0]
        if found["markup"]:
            return f"\\{found[0]}"
        return f"{found[0]}\N{ZERO WIDTH SPACE}"

    return _ACTIVE.sub(harmless, printable(" ".join(text.split())))


def _code(text: str) -> str:
    line = printable(" ".join(text.split()))
    if "`" not in line:
        return f"`{line}`"
    return f"{_fence(line)} {line} {_fence(line)}"


def _block(text: str) -> str:
    return f"{_fence(text)}text\n{printable(text.strip())}\n{_fence(text)}"


def _fence(text: str) -> str:
    """More backticks than any run of them in `text`."""
    return "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
