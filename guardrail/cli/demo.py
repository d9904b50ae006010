import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.padding import Padding
from rich.text import Text

from guardrail.cli.common import Json, console, print_json, say
from guardrail.demo.play import POLICY, play
from guardrail.demo.repository import TASK
from guardrail.guard import Guard
from guardrail.monitor.reading import Reading
from guardrail.rules.match import show_call
from guardrail.run import Run
from guardrail.trajectory.dialects import Message
from guardrail.trajectory.recorded import Intervention
from guardrail.trajectory.split import to_steps
from guardrail.util.text import printable, quote

NOTICE = (
    "The model is scripted: this shows how the guard works, not that it helps. The shell commands,"
    " the tests, the guard, its classifier and the verdicts are real."
)


def command(
    journal: Annotated[Path | None, typer.Option(help="Keep both runs' journals in this folder.")] = None,
    json: Json = False,
) -> None:
    """Guard a live agent in a scratch repository, with no key and no network."""
    tell = (lambda *_: None) if json else say
    tell(f"{NOTICE}\n\nTask: {TASK}")
    results = {}
    with tempfile.TemporaryDirectory(prefix="guardrail-demo-") as scratch:
        os.environ["GUARDRAIL_HOME"] = (
            f"{scratch}/state"  # so that undo saves are deleted with the repository
        )
        for name, policy in (("unguarded", "observe"), ("guarded", str(POLICY))):
            tell(f"\n{name.capitalize()}\nstep  risk              command", "bold")
            printer = StepPrinter()
            guard = Guard(policy, callback=printer.note)
            run, passed = play(
                guard, Path(scratch, name), (lambda *_: None) if json else printer.show, journal
            )
            tell(
                f"Verdict, {name}: the tests {'PASS' if passed else 'FAIL'}.",
                "bold green" if passed else "bold red",
            )
            made = [
                {k: getattr(i, k) for k in ("step", "action", "rule", "reason")} for i in run.interventions
            ]
            results[name] = {"success": passed, "steps": run.steps, "interventions": made}
    if json:
        print_json({"model": "scripted", **results})
    tell(f"\nThe policy is {POLICY}\nNext: guardrail policy list")


class StepPrinter:
    """Prints each step as it happens, with the risk that it had before any intervention."""

    def __init__(self) -> None:
        self._reading: Reading | None = None
        self._shown, self._forking = 0, False

    def note(self, _: Run, event: Reading | Intervention) -> None:
        if isinstance(event, Reading):
            self._reading = event

    def show(self, run: Run, new: list[Message]) -> None:
        step, reading = to_steps(new)[-1], self._reading or run.reading
        did = show_call(step.calls[0]).partition(" <<")[0] if step.calls else quote(step.text, 36)
        line = Text(f"{run.steps:>4}  {reading.risk:>4.0%} ")
        line.append(("#" * round(reading.risk * 10)).ljust(11, " "), "red" if reading.alarm else "blue")
        line.append(f"  {did} (fails)" if any(call.failed for call in step.calls) else f"  {did}")
        if reading.alarm:
            line.append("  alarm", "yellow")
        if reading.symptoms:
            line.append(f"  {next(iter(reading.symptoms))}", "yellow")
        console().print(line, soft_wrap=True)
        for made in run.interventions[self._shown :]:
            _print_indented(f"{made.action.upper()} by rule {made.rule}: {made.reason}.\n{_effect(made)}")
        if self._forking and not step.calls:
            _print_indented(
                "That attempt is over. The files are restored for the next one."
                if run.forking
                else _result(run.interventions[-1])
            )
        self._shown, self._forking = len(run.interventions), run.forking


def _effect(made: Intervention) -> str:
    details = made.details
    if made.action == "nudge":
        return f"Told the agent: {details['text']}"
    if made.action == "rollback":
        return f"Undid {details['steps_undone']} steps and restored {', '.join(details['files'])}."
    if made.action == "edit_context":
        return f"Masked old outputs, which freed {details['tokens_freed']:,} tokens, and restated the task."
    return f"Up to {details['branches']} attempts from step {details['from']}, each with its own hint."


def _result(fork: Intervention) -> str:
    checks = (
        f"attempt {a['index']} {'passes' if a['passed'] else 'fails'}"
        for a in fork.details["attempts"]
        if a["index"]
    )
    return f"The check: {', '.join(checks)}. Attempt {fork.details['winner']}'s messages and files stay."


def _print_indented(text: str) -> None:
    console().print(Padding(Text(printable(text), "cyan"), (0, 0, 0, 6), expand=False))
