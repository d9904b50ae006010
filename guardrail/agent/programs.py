"""Agents that are programs: Claude Code, Codex, or a command. How each is started, and its output read."""

import json
import math
import re
import secrets
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from guardrail.agent.model import ModelError
from guardrail.rules.policy import Agent
from guardrail.trajectory.messages import Json, get, usage_of
from guardrail.trajectory.step import Usage

ROLE = "GUARDRAIL_ROLE"  # set for a program that the guard starts, so that no guard starts inside it
LONGEST_ARGUMENT = 131_000  # bytes; Linux refuses more
_SETTINGS = {".claude", ".codex", ".mcp.json", "AGENTS.md", "AGENTS.override.md", "CLAUDE.md"}

# A program's own settings may point it at this process's proxy, which must know it from a guarded agent.
OWN_MARK = f"guardrail-{secrets.token_hex(8)}"


def marked(prompt: str) -> str:
    return f"{prompt}\n\n(Reference: {OWN_MARK})\n"


def is_agent_setting(path: str) -> bool:
    """Whether an agent program takes settings or instructions from this path in a project.

    A judge or reviewer gets these as they were at the start, so that the work's author cannot steer it.
    """
    return not _SETTINGS.isdisjoint(path.split("/"))


class Charge(NamedTuple):
    model: str
    usage: Usage


@dataclass
class Command:
    """A user's command. It says nothing of its cost, and all that it prints is its reply."""

    agent: Agent
    charges: list[Charge] = field(default_factory=list)  # one for each model call seen so far

    def script(self, prompt: str, edits: bool, dollars: float) -> str:
        """The shell script that starts it, with the prompt on standard input and in `$GUARDRAIL_PROMPT`.

        Args:
            prompt: What it is asked.
            edits: Whether it needs to run commands and change files.
            dollars: What it may spend; infinite if there is no limit.
        """
        first, *others = str(self.agent.command).split("{task}")
        if not others:
            return first
        if len(prompt.encode()) > LONGEST_ARGUMENT:
            raise ModelError("the prompt is too long for {task}; leave that out, and read standard input")
        # The prompt holds text that an agent wrote, so the shell must never parse it.
        script = first
        for rest in others:
            quote = _open_quote(script)
            script += f'{quote}"$prompt"{quote}{rest}'
        return f'prompt=$(cat "$GUARDRAIL_PROMPT")\n{script}'

    def read(self, line: str) -> None:
        """Take a line of its standard output or standard error, as soon as it is written."""

    def reply(self, output: str) -> str:
        """Its final answer, from all of its standard output. Raises `ModelError` if it reports a failure."""
        return output

    def _charge_rest(self, model: str, total: Usage) -> None:
        """Charge what the program's own total holds beyond the calls that were seen."""
        seen = [charge.usage for charge in self.charges if charge.model == model]
        rest = Usage(
            input=max(total.input - sum(usage.input for usage in seen), 0),
            output=max(total.output - sum(usage.output for usage in seen), 0),
            cached=max(total.cached - sum(usage.cached for usage in seen), 0),
            cache_write=max(total.cache_write - sum(usage.cache_write for usage in seen), 0),
        )
        if rest.input or rest.output:
            self.charges.append(Charge(model, rest))


@dataclass
class ClaudeCode(Command):
    message: Json = field(default_factory=dict)  # the reply that is being streamed

    def script(self, prompt: str, edits: bool, dollars: float) -> str:
        # Safe mode runs no hooks, plugins or MCP servers. Unlike `--bare`, it keeps the log-in.
        words = ["-p", "--safe-mode", "--no-session-persistence", "--permission-prompts", "none"]
        words += ["--output-format", "stream-json", "--verbose", "--include-partial-messages"]
        if edits:
            words += ["--tools", "Bash,Read,Edit,Write,Glob,Grep", "--allowedTools", "Bash"]
            words += ["--permission-mode", "acceptEdits"]
        else:
            words += ["--tools", ""]
        if dollars < math.inf:
            words += ["--max-budget-usd", f"{dollars:.9f}"]
        if self.agent.program_model:
            words += ["--model", self.agent.program_model]
        return f"{self.agent.executable or 'claude'} {shlex.join(words)}"

    def read(self, line: str) -> None:
        record = next(_records(line), {})
        event = record.get("event", {})
        if get(event, "type") == "message_start":
            self.message = event["message"]
        elif get(event, "type") == "message_delta":
            counts = {key: count for key, count in event["usage"].items() if count is not None}
            if usage := usage_of({**self.message["usage"], **counts}):
                self.charges.append(Charge(self.message["model"], usage))
        elif record.get("type") == "result":
            for model, total in record.get("modelUsage", {}).items():
                cached = total["cacheReadInputTokens"]
                written = total["cacheCreationInputTokens"]
                usage = Usage(total["inputTokens"] + cached + written, total["outputTokens"], cached, written)
                self._charge_rest(model.removesuffix("[1m]"), usage)

    def reply(self, output: str) -> str:
        text = ""
        for record in _records(output):
            if record.get("type") == "result":
                text = record.get("result") or " ".join(record.get("errors", ()))
                if record.get("is_error"):
                    raise ModelError(text or record["subtype"])
        return text


class Codex(Command):
    def script(self, prompt: str, edits: bool, dollars: float) -> str:
        words = ["exec", "--json", "--ephemeral", "--skip-git-repo-check", "--disable", "hooks"]
        words += ["--sandbox", "workspace-write" if edits else "read-only"]
        if self.agent.program_model:
            words += ["--model", self.agent.program_model]
        # Its JSON names no model, and counts tokens only at the end. Its log has both for each call.
        log = "RUST_LOG=error,codex_otel.trace_safe=info NO_COLOR=1"
        return f"{log} {self.agent.executable or 'codex'} {shlex.join(words)} -"

    def read(self, line: str) -> None:
        record = next(_records(line), {})
        if record.get("type") == "turn.completed" and not self.charges:
            total = record["usage"]
            usage = Usage(total["input_tokens"], total["output_tokens"], total.get("cached_input_tokens", 0))
            self._charge_rest(self.agent.program_model or "codex", usage)
        elif not record and "event.kind=response.completed input_token_count=" in line:
            fields = dict(re.findall(r"(\w+)=(\S+)", line))
            kinds = ("input", "output", "cached", "cache_write")
            counts: Json = {kind: int(fields.get(f"{kind}_token_count", 0)) for kind in kinds}
            self.charges.append(Charge(fields["model"], Usage(**counts)))

    def reply(self, output: str) -> str:
        text = ""
        for record in _records(output):
            if record.get("type") == "turn.failed":
                raise ModelError(record["error"]["message"])
            if record.get("type") == "item.completed" and record["item"]["type"] == "agent_message":
                text = record["item"]["text"]
        return text


def program_for(agent: Agent) -> Command:
    programs: dict[str | None, type[Command]] = {"claude": ClaudeCode, "codex": Codex}
    return programs.get(agent.program, Command)(agent)


def _records(output: str) -> Iterator[dict[str, Any]]:
    """The JSON objects among the lines. Programs also print warnings."""
    for line in output.split("\n"):
        if line.startswith("{"):
            with suppress(ValueError):
                yield json.loads(line)


def _open_quote(script: str) -> str:
    """The quotation mark that is open at the end of a piece of shell script, or nothing."""
    for quote in ("", '"', "'"):
        with suppress(ValueError):
            shlex.split(script + quote)
            return quote
    return ""
