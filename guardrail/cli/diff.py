"""`guardrail diff`."""

import json
from typing import Annotated

import typer

from guardrail.analysis.difference import ByteDifference, Difference, diff
from guardrail.analysis.states import COURSES
from guardrail.cli.common import Json, Labels, SkipBroken, print_json, say, show_table
from guardrail.cli.output import PolicyToRead
from guardrail.util.text import count, shorten

_RUN = "A file or folder with one run, or FILE#RUN_ID."
_VERDICTS = {True: "passed", False: "failed", None: "no verdict"}
_ROWS = 20


def command(
    a: Annotated[str, typer.Argument(metavar="A", help=_RUN)],
    b: Annotated[str, typer.Argument(metavar="B", help=_RUN)],
    labels: Labels = None,
    policy: PolicyToRead = None,
    skip_broken: SkipBroken = False,
    as_json: Json = False,
) -> None:
    """Show the first difference between two runs, and its likely source."""
    found = diff(a, b, labels=labels, policy=policy, skip_broken=skip_broken)
    if as_json:
        print_json(found.to_json())
        return
    for name, side in (("A", found.a), ("B", found.b)):
        say(f"{name}: {shorten(side.run_id)} ({count(side.steps, 'step')}, {_VERDICTS[side.success]})")
    if found.identical:
        say("\nTheir messages match byte for byte.", "bold")
    elif found.byte:
        _show_byte(found.byte)
    else:
        say("\nTheir messages differ only in keys or tokens, which are not shown.", "bold")
    _show_actions(found)
    if found.files:
        say(f"Their files {COURSES[found.files]}.")


def _show_byte(byte: ByteDifference) -> None:
    place = f"byte {byte.offset:,} of {shorten(byte.field)}" if byte.field else "as a whole"
    say(f"\nFirst differing byte: step {byte.step}, message {byte.message}, {place}", "bold")
    before = _escaped(byte.before)[-30:]
    for name, text in (("A", byte.a), ("B", byte.b)):
        say(f"  {name}: {before}{_escaped(text)[:44] or '(ends)'}")
    say(f"     {' ' * len(before)}^")
    say(f"Likely source: {byte.meaning}.")


def _show_actions(found: Difference) -> None:
    if not found.action:
        say("" if found.identical else "\nEvery step takes the same action in both.")
        return
    say(f"\nFirst differing action: step {found.action.step}", "bold")
    for name, did in (("A", found.action.a), ("B", found.action.b)):
        say(f"  {name}: " + ("(has ended)" if did is None else did.replace("\n", "\n     ")))
    say()
    first = max(found.action.step - 3, 0)
    rows = [
        (row.step_a or "", row.a or "", "=" if row.a == row.b else "≠", row.step_b or "", row.b or "")
        for row in found.alignment[first : first + _ROWS]
    ]
    title = "Aligned by kind and target"
    if len(rows) < len(found.alignment):
        title += f" ({len(rows)} of {len(found.alignment)} columns; --json has all)"
    show_table(title, ("Step", "A", "", "Step", "B"), rows)


def _escaped(text: str) -> str:
    """On one line and in ASCII, so that the mark below it lines up and no difference is invisible."""
    return json.dumps(text)[1:-1].replace('\\"', '"')
