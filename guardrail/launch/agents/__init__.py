"""Tells which agent a command starts."""

import re
import shutil
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from guardrail.errors import InputError
from guardrail.launch.agents.base import AgentCommand
from guardrail.launch.agents.claude import ClaudeCode
from guardrail.launch.agents.codex import Codex
from guardrail.launch.agents.opencode import Opencode

# By the name of the program, or of its npm package without the scope.
_AGENTS: dict[str, type[AgentCommand]] = {
    "claude": ClaudeCode,
    "claude-code": ClaudeCode,
    "codex": Codex,
    "opencode": Opencode,
    "opencode-ai": Opencode,
}
_RUNNERS = ("npx", "bunx", "pnpx", "pnpm", "yarn", "nice", "nohup", "timeout", "time", "caffeinate")
_ASSIGNMENT = re.compile(r"\w+=")


def recognise(words: Sequence[str], environment: Mapping[str, str], folder: Path) -> AgentCommand:
    """The command `words`, to be run with `environment` in `folder`."""
    if not words:
        raise InputError("name the agent's command, as in `guardrail launch -- claude`")
    variables = dict(environment)
    if words[0] == "env":  # it would undo the variables that are set for the agent
        assignments = list(takewhile(_ASSIGNMENT.match, words[1:]))
        rest = words[1 + len(assignments) :]
        if rest and not rest[0].startswith("-"):
            words = rest
            variables |= dict(word.split("=", 1) for word in assignments)
    program = folder / words[0] if "/" in words[0] else words[0]
    if not shutil.which(program, path=variables.get("PATH")):
        raise InputError(f"there is no program {words[0]!r} to run")

    for at, word in enumerate(words, 1):
        if agent := _AGENTS.get(Path(word).name.partition("@")[0]):
            return agent(words[:at], words[at:], variables, folder)
        if Path(words[0]).name not in _RUNNERS:
            break
    return AgentCommand(words[:1], words[1:], variables, folder)
