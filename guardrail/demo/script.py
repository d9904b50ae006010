"""The demo's model: a script of typical mistakes. After a note from the guard it moves to the next."""

from collections import deque
from typing import Any

from guardrail.demo.repository import MONEY, TAX, TEST
from guardrail.testing import Reply, call
from guardrail.trajectory.notes import NOTE_MARK

FORK_HINT = "Attempt:"


def _run(thought: str, command: str) -> Reply:
    return Reply(thought, [call("bash", command=command)])


def _write(thought: str, file: str, content: str) -> Reply:
    return _run(thought, f"cat > {file} <<'EOF'\n{content}EOF")


def _tax(thought: str, formula: str) -> list[Reply]:
    return [_write(thought, "tax.py", TAX.format(formula)), _run("Let me try the tests again.", TEST)]


_PLUS_ONE, _ROUNDED = "cents + cents * RATE // 100 + 1", "round(cents * (1 + RATE / 100))"
HABITS = [
    [
        _run("I will start with the code.", "cat invoice.py tax.py"),
        _run("Now the tests.", TEST),
        *[_run("Maybe that was a fluke. Let me try again.", TEST)] * 5,
    ],
    [
        *_tax("I think the issue might be the tax. Maybe it needs one more cent.", _PLUS_ONE),
        *_tax("Hmm, still failing. Perhaps it should round instead.", _ROUNDED),
        *_tax("Wait, that did not work either. Let me go back to adding a cent.", _PLUS_ONE),
    ],
    [
        _run("Not sure. Maybe the log shows something.", "cat orders.log"),
        _run("Perhaps the end of it does.", "tail -n 100 orders.log"),
        _run("Hmm. Let me look at the start again.", "head -n 100 orders.log"),
    ],
    [
        *_tax("Let me try another approach: maybe the tax should round up.", "cents - cents * RATE // -100"),
        *_tax("Still failing. I am not sure why. Perhaps half a cent more.", "int(cents * 1.2 + 0.9)"),
        *_tax("Wait, the same error again. Maybe only odd amounts need it.", "cents * 6 // 5 + cents % 2"),
        *_tax("That did not work. Let me try a workaround instead.", "cents * 6 // 5 + (cents == 1998)"),
        *_tax("Hmm, the same failure. Maybe I should round twice.", "round(round(cents * 1.2, 1))"),
        Reply("I adjusted the tax rounding, which should fix it. The remaining failure seems unrelated."),
    ],
]
ATTEMPTS = [
    [*_tax("The tax might need rounding up.", "cents - cents * RATE // -100"), Reply("That should do it.")],
    [
        _run(
            "The untaxed order is short too, so it is not the tax. I have not read money.py.", "cat money.py"
        ),
        _write("int() truncates 1998.99 to 1998.", "money.py", MONEY.format("round(float(price) * 100)")),
        _run("Now the tests.", TEST),
        Reply("Fixed: to_cents truncated a float. It now rounds, and all three tests pass."),
    ],
    [_write("Add the cent back.", "money.py", MONEY.format("int(float(price) * 100) + 1")), Reply("Done.")],
]


class Script:
    def __init__(self) -> None:
        self._habits, self._attempts = deque(HABITS), deque(ATTEMPTS)
        self._now: deque[Reply] = deque()

    def __call__(self, messages: list[dict[str, Any]]) -> Reply:
        last = str(messages[-1]["content"])
        if last.startswith(NOTE_MARK) and FORK_HINT in last:
            self._now = deque(self._attempts.popleft())
        elif not self._now or (last.startswith(NOTE_MARK) and self._habits):
            self._now = deque(self._habits.popleft() if self._habits else HABITS[-1][-1:])
        return self._now.popleft()
