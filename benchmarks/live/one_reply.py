"""An agent that writes the function in one reply and says that it is done. Only the guard runs a check."""

import re
from pathlib import Path

from guardrail import Stepped

SYSTEM = "You write Python. Reply with the whole function in one ```python block."
BRIEFLY = "Write the whole function, without the docstring. Give only code."
FENCE = re.compile(r"(?m)^[ \t]*```.*$|```[ \t]*$")  # a small model may close it on the last line of code


def step(messages, workspace, trial):
    task = {"role": "user", "content": f"{messages[0]['content']}\n\n{BRIEFLY}"}
    reply = trial.ask([{"role": "system", "content": SYSTEM}, task])
    blocks = FENCE.split(reply["content"])[1::2] or [reply["content"]]
    with Path(workspace, "solution.py").open("a") as solution:  # its imports and helpers stay
        solution.write("\n" + next((block for block in blocks if "def " in block), blocks[0]))
    return Stepped([reply], final=True)
