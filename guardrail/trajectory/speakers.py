"""Who speaks in the user's role: a person, a harness, the guard, or the output of a fenced command."""

import json
import re

from guardrail.trajectory.dialects import ParsedMessage

# Anything not known to be a notice counts as a person, since a person's words are never dropped.
_NOTICE = re.compile(
    r"\s*(?:\[guardrail\]|<(?:system_warning|environment_context|returncode|warning)>"
    r"|<(?:user_instructions|turn_aborted|task-notification|subagent_notification)>|# AGENTS\.md instructions"
    r"|Please always provide EXACTLY ONE action|Format error:|Tool call error:|Invalid tool payload"
    r"|Please continue working on the task on whatever approach|SYSTEM WARNING:|litellm\.\w+Error"
    r"|Your output was not formatted correctly|No \w+ code block was found|Could not extract function"
    r"|The last command <command>|Stop hook feedback:|Previous response had parsing errors:"
    r"|Another language model started to solve this problem|Attached media from tool result:"
    r"|Continue if you have next steps, or stop and ask|What did we do so far\?\Z)"
)
# Claude Code joins these to whatever else the message holds, which may be a person's own words.
_PREAMBLE = re.compile(
    r"\s*(?:<(system-reminder|local-command-\w+|command-(?:name|message|args))>.*?(?:</\1>|\Z)"
    r"|Tool loaded\.)",
    re.DOTALL,
)
_SKILL = "Base directory for this skill:"
_PERSON_BREAKS_IN = re.compile(
    r"The user sent a new message while you were working|\[Request interrupted by user"
)
_OUTPUT = re.compile(
    r"<returncode>|<output>|^\W{0,3}(?:observation|(?:code |test |command )?output|stdout|stderr"
    r"|execution (?:result|logs)|exit[ _]?(?:code|status)|return[ _]?code)\b"
    r"|^Traceback \(most recent|^\(Open file:|^bash-\$",
    re.IGNORECASE | re.MULTILINE,
)
_FENCE = re.compile(r"^[ \t]{0,8}```([\w+-]{0,40})[ \t]{0,8}\r?$", re.MULTILINE)
_TOOL_OF_FENCE = dict.fromkeys(("bash", "sh", "shell", "zsh", "console", "mswea_bash_command"), "bash") | {
    "": "bash",
    "py": "python",
    "python": "python",
}


def is_notice(text: str) -> bool:
    """Whether `text`, a user message's, comes from a harness or from the guard."""
    start = 0
    while preamble := _PREAMBLE.match(text, start):
        start = preamble.end()
    if start or text.startswith(_SKILL):
        rest = text[start:].strip()
        return (not rest or rest.startswith(_SKILL)) and not _PERSON_BREAKS_IN.search(text)
    return bool(_NOTICE.match(text))


def is_person(message: ParsedMessage) -> bool:
    """Whether `message`, which is not a fenced command's output, holds a person's words."""
    spoken = message.role == "user" or (message.role == "tool" and bool(message.text))
    return spoken and not is_notice(message.text)


def call_in_text(reply: str, answer: str, established: bool) -> tuple[str, dict[str, str], str] | None:
    """The tool, arguments and remaining prose of a call that `reply` makes in Terminus's JSON or a fence.

    `answer` and `established` are as for `fenced_call`.
    """
    if typed := _terminus_call(reply):
        keys, prose = typed
        return "bash", {"keystrokes": keys}, prose
    if "```" in reply and (fenced := fenced_call(reply, answer, established)):
        tool, command, prose = fenced
        return tool, {"command" if tool == "bash" else "code": command}, prose
    return None


def has_open_fence(text: str) -> bool:
    """Whether `text` ends inside a code block."""
    return text.count("```") % 2 == 1 and f"\n{text}".count("\n```") % 2 == 1


def _terminus_call(reply: str) -> tuple[str, str] | None:
    """The keys to type and the prose, if `reply` is Terminus's JSON and does more than say it is done."""
    if '"commands"' not in reply:
        return None
    try:
        sent, _ = json.JSONDecoder().raw_decode(reply, reply.index("{"))
        keys = "".join(command["keystrokes"] for command in sent["commands"])
        prose = f"{sent['analysis']}\n{sent['plan']}"
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return None if sent.get("task_complete") and not keys else (keys, prose)


def fenced_call(reply: str, answer: str, established: bool) -> tuple[str, str, str] | None:
    """The tool, the command and the remaining prose, if `answer` is the output of a fence in `reply`.

    A shell fence always counts. Other code is often only shown to a person, so it counts only if the
    answer looks like output, or if `established` says that the run has used fenced commands before.
    """
    reads_as_output = bool(_OUTPUT.search(answer[:300]) or _OUTPUT.search(answer[-300:]))
    if is_notice(answer) and not reads_as_output and not answer.startswith("The last command"):
        return None
    marks = list(_FENCE.finditer(reply))
    if len(marks) % 2 and reads_as_output:  # small models often end without closing the fence
        marks = list(_FENCE.finditer(reply := reply.removesuffix("```") + "\n```"))
    fences = [(a, b) for a, b in zip(marks[::2], marks[1::2], strict=False) if a[1] in _TOOL_OF_FENCE]
    shell = [(a, b) for a, b in fences if a[1] and _TOOL_OF_FENCE[a[1]] == "bash"]
    if not shell and not (fences and (established or reads_as_output)):
        return None
    opening, closing = (shell or fences)[-1]
    prose = reply[: opening.start()] + reply[closing.end() :]
    return _TOOL_OF_FENCE[opening[1]], reply[opening.end() : closing.start()].strip(), prose.strip()
