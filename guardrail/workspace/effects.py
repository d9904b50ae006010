"""What an agent's calls can have changed: which files, and what restoring files would not undo.

The latter is a barrier. No rollback, retry or fork crosses one.
"""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from guardrail.rules.policy import Policy
from guardrail.trajectory.acts.act import MOST_FILES, Act, names
from guardrail.trajectory.acts.calls import KNOWN, UNKNOWN, tool_key
from guardrail.trajectory.acts.shell import commands
from guardrail.trajectory.step import Call, Step
from guardrail.trajectory.transcript import NOT_RUN, Checkpoint
from guardrail.workspace.snapshots import parents

# Programs that write no file, whatever their arguments.
_READERS = names(
    "cat cd cmp cut diff du echo egrep false fgrep grep head ls nl printf pwd sleep stat tail test tr true wc"
    " which ["
)
# Programs that write no file if the whole command has this form.
_READING = re.compile(
    r"sed -n [\d,$p;]+(?: [^-\s]\S*)*"
    r"|(?:find|rg)(?!.* (?:-delete|-exec|-ok|-fls|-fprint|--pre))(?: .*)?"
    r"|git (?:--no-pager )?(?:status|diff|log|show|grep|blame|ls-files|rev-parse)"
    r"(?!.* (?:--output|-O))(?: .*)?"
)
# The tools of well-known agents, as `tool_key` spells them.
_STARTS_SUBAGENT = names("task agent spawnagent invokeagent newtask")
_CONTINUES_SUBAGENT = names("sendinput resumeagent followuptask")
_ENDS_SUBAGENT = names("closeagent interruptagent")
_SUBAGENT_TOOLS = _STARTS_SUBAGENT | _CONTINUES_SUBAGENT | _ENDS_SUBAGENT
_USES_GIT = re.compile(r"\b(?:git|gh|glab|jj)\b")


class Writes(NamedTuple):
    """What the agent can have written in some span of time."""

    named: frozenset[str] = frozenset()  # the files that its calls say they write, as the calls spell them
    any_file: bool = False
    git: bool = False  # HEAD, a branch or the index
    commands: str | None = ""  # the text of its shell commands, or None if that is unknown

    def paths_in(self, root: str, paths: Iterable[str]) -> set[str]:
        """Those of the `paths` in the workspace `root` that are named, or are folders above a named file."""
        exact = set()
        endings = []  # of names that do not start at the root, since the agent may be in any folder
        for name in map(os.path.expanduser, self.named):
            for spelling in (name, os.path.realpath(os.path.join(root, name))):
                if spelling.startswith(f"{root}/"):
                    exact.add(spelling.removeprefix(f"{root}/").lower())
            if not name.startswith(f"{root}/"):
                endings.append("/" + name.rpartition("../")[2].lstrip("/").lower())
        found = set()
        for path in paths:
            own = f"/{path.lower()}"
            if own[1:] in exact or any(own.endswith(end) or end.endswith(own) for end in endings):
                found |= {path, *parents(path)}
        return found


NOTHING = Writes()
ANYTHING = Writes(any_file=True, git=True, commands=None)


def writes_of(steps: Iterable[Step], besides: Writes = NOTHING) -> Writes:
    """What the calls of these steps can have written, together with the writes `besides`."""
    parts = [besides]
    for step in steps:
        if step.opaque:
            parts.append(ANYTHING)
        else:
            parts += map(_of_call, step.calls)
    texts = [part.commands for part in parts]
    joined = None if None in texts else "\n".join(filter(None, texts))
    return Writes(
        named=frozenset(name for part in parts for name in part.named),
        any_file=any(part.any_file for part in parts),
        git=any(part.git for part in parts),
        commands=joined,
    )


def between_calls(path: Sequence[Checkpoint], subagents_finished: bool) -> Writes:
    """What the jobs and subagents of this request can write while none of its calls is running."""
    writes = NOTHING
    for checkpoint in reversed(path):
        if checkpoint.person_texts and checkpoint is not path[-1]:
            break
        for call in checkpoint.step.calls:
            tool = tool_key(call.name)
            if tool in _CONTINUES_SUBAGENT:
                return ANYTHING
            if tool in _STARTS_SUBAGENT:
                if call.side_effect and not subagents_finished:
                    return ANYTHING
            elif call.awaits_verdict and not call.ran_tests:  # it left a job running
                writes = Writes(any_file=True)
    return writes


def _of_call(call: Call) -> Writes:
    named = frozenset(call.edited)
    if call.hosted:
        return NOTHING
    if call.side_effect == UNKNOWN:
        return ANYTHING._replace(named=named)
    if call.command is not None:
        if call.name != "exec" and _only_reads(call.command):  # `exec` may hold a patch beside its commands
            return NOTHING
        git = call.kind in ("run", "setup") or bool(_USES_GIT.search(call.command))
        return Writes(named, any_file=True, git=git, commands=call.command)
    built_in = tool_key(call.name) in KNOWN and call.name != "exec"
    if call.kind in ("read", "search") or (built_in and call.kind == "other" and not call.waits):
        return NOTHING
    if built_in and call.kind == "edit" and 0 < len(call.files) < MOST_FILES:
        return Writes(frozenset(call.files))
    return ANYTHING._replace(named=named)


def _only_reads(text: str) -> bool:
    # A redirection writes, and a substitution runs another command.
    if re.search(r"[>`]|[$<]\(", re.sub(r"\d?>&\d|[\d&]?> ?/dev/null", "", text)) or not text.strip():
        return False
    act = Act()
    for command in commands(text, act):
        if not (command.words[0] in _READERS or _READING.fullmatch(" ".join(command.words))):
            return False
    return not act.side_effect


class Subagent(NamedTuple):
    """What a subagent's run has told the run that started it."""

    seen_at: int  # how many steps the latter had taken by then
    finished: bool
    barrier: str | None  # a step of its own that cannot be undone


def barrier(path: Sequence[Checkpoint], policy: Policy, subagents: Mapping[str, Subagent] = {}) -> str | None:
    """Describe a call in these steps that restoring files would not undo, if there is one.

    A call to a subagent is none if the guard has seen all that the subagent did, and that holds none.
    """
    seen, all_seen = _subagents_of(path, subagents)
    for subagent in seen:
        if subagent.barrier:
            return f"a subagent's {subagent.barrier}"
        if not subagent.finished:
            return "a subagent is still at work"
    for checkpoint in reversed(path):
        for call in checkpoint.step.calls:
            if (call.result or "").startswith(NOT_RUN):
                continue
            if policy.is_irreversible(call.name):
                return f"step {checkpoint.number} called {call.name}, which is irreversible"
            if call.side_effect and not (all_seen and _is_to_subagent(call, _SUBAGENT_TOOLS)):
                return f"step {checkpoint.number} cannot be undone ({call.side_effect}: {call.name})"
        # Codex gives a subagent's report as an item of its own.
        is_report = all_seen and set(checkpoint.opaque_parts) == {"agent_message"}
        if checkpoint.opaque and (checkpoint.step.ending == "unknown" or not is_report):
            return f"step {checkpoint.number} has {checkpoint.opaque}"
    return None


def subagents_finished(path: Sequence[Checkpoint], subagents: Mapping[str, Subagent]) -> bool:
    """Whether every subagent that these steps have started is known to have finished."""
    seen, all_seen = _subagents_of(path, subagents)
    return all_seen and all(subagent.finished for subagent in seen)


def _subagents_of(
    path: Sequence[Checkpoint], subagents: Mapping[str, Subagent]
) -> tuple[list[Subagent], bool]:
    """The subagents that worked during these steps, and whether each call that starts one has one."""
    if not subagents:
        return [], False
    calls = [(checkpoint.number, call) for checkpoint in path for call in checkpoint.step.calls]
    numbers = [number for number, call in calls if _is_to_subagent(call, _SUBAGENT_TOOLS)]
    if not numbers:
        return [], False
    # A step is counted once its results are in, which is after its subagent has begun.
    seen = [subagent for subagent in list(subagents.values()) if subagent.seen_at >= numbers[0] - 1]
    started = sum(_is_to_subagent(call, _STARTS_SUBAGENT) for _, call in calls)
    return seen, len(seen) >= max(started, 1)


def _is_to_subagent(call: Call, tools: Collection[str]) -> bool:
    """Whether the call ran, and is to one of the agent's own `tools`. A server's tool may have any name."""
    ran = not (call.result or "").startswith(NOT_RUN)
    return ran and tool_key(call.name) in tools and not (call.name.startswith("mcp__") or call.hosted)
