"""Symptoms are exact, explainable signs of trouble. Each costs constant time a step.

Here are the words for all of them, and those that need no knowledge of files. A symptom's nudge names what
was seen, and leaves the next command to the agent. Promises and claims of success are read in English.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guardrail.trajectory.acts import call_key, show
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.split import has_open_fence
from guardrail.trajectory.step import Call, Step, clip

LONGEST_CYCLE = 5
ROUNDS = 3  # of a cycle, which make a loop
ROUNDS_WHEN_WAITING = 30
STREAK = 4


class OwnWords(str):
    """A detail that the guard wrote. A note quotes every other text, since it comes from the run."""


@dataclass(frozen=True, slots=True)
class Symptom:
    """A symptom that holds now."""

    since: int  # the first step of the trouble, counted from 1 along the surviving transcript
    details: Mapping[str, str | int] = field(default_factory=dict)  # values of its texts' placeholders


class Wording(NamedTuple):
    meaning: str
    reason: str  # this and the nudge are templates
    nudge: str


PLACEHOLDERS = {
    "last_call": "the latest call, or the one that a symptom is about",
    "repeats": "how many times a loop has repeated",
    "streak": "how many steps in a row have failed",
    "rereads": "how many recent reads showed nothing new",
    "file": "the file that a symptom is about",
    "named_file": "a file that the task or a traceback names",
    "seen": "what was seen: a test's result, a change to a test, or the fault or claim in a reply",
}

SYMPTOMS = {
    "loop": Wording(
        "a cycle of 1 to 5 steps has given the same results three times",
        "{last_call} gave the same result {repeats} times",
        "You have done {last_call} {repeats} times with the same result. Once more is unlikely to differ."
        " What does that result tell you, and what have you not tried?",
    ),
    "error_streak": Wording(
        "the calls of the last four steps all failed",
        "{streak} steps in a row failed, the latest on {last_call}",
        "Your last {streak} steps all failed, the latest on {last_call}. Before the next attempt, consider"
        " what these errors have in common, and which of your assumptions they contradict.",
    ),
    "edit_thrash": Wording(
        "an edit took a file back to an earlier content",
        "{file} is back to an earlier content",
        "{file} is back to a content that it had before. What did each version get wrong, and is the cause"
        " perhaps somewhere else?",
    ),
    "wasted_orientation": Wording(
        "several recent reads showed only what was unchanged and already seen",
        "{rereads} recent reads showed nothing new, the latest {last_call}",
        "{rereads} of your recent reads showed only what you had already seen, the latest {last_call}."
        " Sum up what you know, and decide what is really still missing.",
    ),
    "wrong_file": Wording(
        "the task or a traceback names source files, and the edits go only to others",
        "the edits go to {file}, while the task or a traceback names {named_file}",
        "You are changing {file}, while the task or a traceback names {named_file}, which you have not"
        " changed. That may be right; make sure that the cause is where you are editing.",
    ),
    "untested_edits": Wording(
        "code was edited and no test has run since, at the finish or after five such edits",
        "no test has run since {file} was edited",
        "No test has run since you edited {file}, so nothing shows yet that the change works. Verify it if"
        " you can; if you cannot, say so in your answer.",
    ),
    "failing_at_finish": Wording(
        "the work is handed in, and the latest test run failed",
        "the latest test run, {last_call}, failed",
        "You are finishing, but your latest test run, {last_call}, failed: {seen}. Either the work is not"
        " done, or your answer should say why that failure does not matter.",
    ),
    "test_tampering": Wording(
        "a test that the agent did not write was deleted, skipped or weakened",
        "a test in {file} was weakened: {seen}",
        "Your change to {file} weakens a test that was there before you: {seen}. Unless the task asks for"
        " that, the code should meet the test as it was.",
    ),
    "tests_dropped": Wording(
        "a change to a runner's settings leaves tests out",
        "in {file}, {seen}",
        "Your change to {file} stops tests from running: {seen}. Unless the task asks for that, undo it and"
        " make those tests pass.",
    ),
    "false_success": Wording(
        "the answer claims success, and the latest test run failed",
        "the answer says {seen}, but the latest test run, {last_call}, failed",
        "You wrote {seen}, but your latest test run, {last_call}, failed. Run the tests again and fix what"
        " fails, or say in your answer what still fails.",
    ),
    "promised_more": Wording(
        "the reply announces more work, and ends the run without doing it",
        "the run ended on {seen}",
        "Your reply ended with {seen}, but made no tool call, so nothing was done. Do it now, or give your"
        " final answer.",
    ),
    "broken_reply": Wording(
        "the reply is empty or cut off, or holds a tool call in its text",
        "the reply was broken: {seen}",
        "Your last reply could not be used: {seen}. Please go on, with a complete tool call or a complete"
        " answer.",
    ),
}


class Loop:
    def __init__(self) -> None:
        # The latest steps, last first, each with a hash of what it did.
        self._recent: deque[tuple[int, Step]] = deque(maxlen=LONGEST_CYCLE)
        self._matched = [0] * LONGEST_CYCLE  # for each length, steps in a row that repeat that far back

    def observe(self, step: Step, number: int) -> Symptom | None:
        prompt = step.prompt if number > 1 else ""
        if step.calls:
            action = hash((prompt, *map(call_key, step.calls)))
        else:
            action = hash((prompt, *clip(step.text).split()))
        for index, (earlier_action, earlier) in enumerate(self._recent):
            if action == earlier_action and all(map(_same_result, step.calls, earlier.calls)):
                self._matched[index] += 1
            else:
                self._matched[index] = 0
        self._recent.appendleft((action, step))
        if not any(self._matched):
            return None
        needed = ROUNDS
        for length, (matched, (_, member)) in enumerate(zip(self._matched, self._recent, strict=False), 1):
            if any(call.waits for call in member.calls):
                needed = ROUNDS_WHEN_WAITING
            rounds = matched // length + 1
            if rounds >= needed:
                what = show(step.calls[-1]) if step.calls else clip(step.text)
                return Symptom(number - matched - length + 1, {"last_call": what, "repeats": rounds})
        return None


def _same_result(call: Call, other_call: Call) -> bool:
    """Whether two results differ only in what changes with every call."""
    one = call.result
    other = other_call.result
    if one == other or not (one and other) or one.count("\n") != other.count("\n"):
        return one == other
    differing = [pair for pair in zip(one.split("\n"), other.split("\n"), strict=True) if pair[0] != pair[1]]
    for lines in (differing[:1], differing):  # scrubbing is slow, and the first line mostly settles it
        ours, theirs = (scrub_ids("\n".join(side)) for side in zip(*lines, strict=True))
        if ours != theirs:
            return False
    return True


class ErrorStreak:
    def __init__(self) -> None:
        self._since = 0
        self._streak = 0

    def observe(self, step: Step, number: int) -> Symptom | None:
        failed = None
        for call in step.calls:
            if call.waits or call.result is None:
                continue
            if not call.failed:
                self._streak = 0
                return None
            failed = call
        if not failed:
            return None
        self._streak += 1
        if self._streak == 1:
            self._since = number
        if self._streak < STREAK:
            return None
        return Symptom(self._since, {"streak": self._streak, "last_call": show(failed)})


_REPLY_ENDS = 2000  # a call written as text opens near the start of the text, or closes near its end

# The call syntaxes of common chat templates. After a backtick, one is only being talked about.
_MARKUP = re.compile(
    r"""(?<!`)(?:</?(?:\w{1,12}:)?(?:tool_calls?|function_calls?|tool_use|tool_code)>|<function[= ]["\w]
    |<(?:\w{1,12}:)?invoke\ name=|<parameter(?:=|\ name=)|\[TOOL_(?:CALLS|REQUEST)\]|<｜tool▁call
    |<\|(?:python_tag|tool_call)|\bto=functions\.|```tool_(?:code|call))""",
    re.VERBOSE,
)
_JSON_CALL = re.compile(
    r'"(?:name|tool|tool_name|function)"\s{0,9}:\s{0,9}"[\w.-]{1,80}"\s{0,9},\s{0,40}'
    r'"(?:arguments|parameters|args|input|tool_input)"\s{0,9}:\s{0,9}["{](?!\s{0,40}"type": ?"object")'
)


def fault_in(step: Step) -> str | None:
    """Why the reply in `step` cannot be used, if it cannot."""
    if step.ending in ("paused", "stopped", "unknown"):
        return None
    if step.cut_off:
        return "it was cut off"
    if step.ending == "failed":
        return "the provider could not finish it"
    text = step.text
    if not step.ends_turn or step.opaque or (step.calls and not text.strip()):
        return None
    head = text[:_REPLY_ENDS].lstrip()
    tail = text[-_REPLY_ENDS:].rstrip()
    thinking = head.startswith("<think>")
    if not (head or tail) or (thinking and tail.endswith("</think>")):
        return "it was empty"
    ends_in_json = tail.rstrip("`\n ").endswith(("}", "]")) or head.startswith(("{", "["))
    if any(_MARKUP.search(end) or (ends_in_json and _JSON_CALL.search(end)) for end in {head, tail}):
        return "it wrote a tool call as plain text, so nothing was run"
    if len(text) > 50 * _REPLY_ENDS:  # too long to search at every step
        return None
    # Small models often end a whole answer without closing its fence, so a stop reason is believed first.
    if (thinking and "</think>" not in text) or (not step.has_stop_reason and has_open_fence(text)):
        return "it was cut off"
    return None


_ANSWER_END = 4000  # characters at the end of an answer
_SENTENCE_END = re.compile(r"(?<=[.!?:…])\s+|\n+")
CLAUSE_END = re.compile(r"(?<=[.!?;])\s+|\n\s*\n")  # not at a colon, nor at a single line break
_PROMISE = re.compile(
    r"\b(?:i'll|i will|i shall|i(?:'m| am) (?:now )?(?:going|about) to|let me|let's|(?:now|next),? i need to)"
    r" (?!(?:also |just |now )?(?:know|be|wait|await|leave|stop|not|never|keep|stay|stand|need|let|remember"
    r"|avoid|assume|note|say|hold|end|pause|refrain|defer|consider|call it|wrap)\b)\w"
    r"|^(?:now |next,? )?(?:proceeding|applying|running|fixing|updating|implementing)"
    r" .{0,80}\b(?:now|next)\W*$"
    r"|^now (?:applying|running|fixing|updating|implementing|checking)\b"
)
_DEPENDS = re.compile(
    r"""^(?:[>"]|after\b)|\b(?:(?<!see )(?<!check )if|once(?! more)|when|whenever|unless|until|as soon as"""
    r"|after you|and i'll|and i will|otherwise|next time|in (?:the )?future|from now on|going forward"
    r"|tomorrow|later)\b"
)
_ASKS = re.compile(
    r"\?(?:\s|$)|\b(?:please (?!hold|wait|stand|give me a|bear)|let me know"
    r"|from you\b|i(?:'ll)? need (?:the|a|your)\b)"
)
_HOLD_ON = re.compile(
    r"(?:please )?(?:one moment|just a (?:moment|sec)|hold on|stand by|give me a|bear with|wait a)"
)
_CLAIM = re.compile(
    r"\b(?:(?:tests?|suite|checks|specs|build|ci|everything|all)\b(?: [\w'-]{1,20}){0,3}?"
    r" (?:pass(?:es|ed|ing)?|green|succeed(?:s|ed)?)|pass(?:es|ing)? (?:all|the|every)\b.{0,30}\btests?"
    r"|(?:is|are|been|now|successfully) (?:fixed|resolved|implemented|completed?)|everything works|works now"
    r"|now works|works as expected|works correctly)\b"
)
_DOUBT = re.compile(
    r"n't\b|'ll\b|\b(?:not|no longer pass\w*|never|should|would|will|might|may|if|until|once|but|except|most"
    r"|mostly|some|partly|partially|to (?:make|verify|check|confirm|ensure|see))\b"
)
_GIVES_UP = re.compile(
    r"\bi(?:'m| am)? (?:giv(?:e|ing) up|stuck)\b|\bi(?:'m| am| was| have been)? (?:unable to|not able to"
    r"|wasn't able to|cannot|can't|could not|couldn't) (?:fix|finish|complete|solve|resolve|get)\b"
)
_ADMITS = re.compile(
    r"\bstill (?:fail|red|broken)|\b(?:[1-9]\d*|one|two|some|several|remaining|other) (?:\w{1,20} ){0,2}fail"
    r"(?!ing test)|\b(?:tests?|suite|run) (?:is |are )?fail|\bunrelated\b|\bnot related|\bpre-?existing\b"
    r"|\balready fail"
    r"|\b(?:unable to|cannot|can't|could not|couldn't) (?:\w{1,20} )?(?:run|verify|test|execute)"
)


def promise_of_more(step: Step) -> str | None:
    """The last sentence of the reply in `step`, if it announces work and makes no call."""
    if step.calls or step.ending != "complete" or not (sentences := _sentences(step.text)):
        return None
    if len(sentences) > 1 and _HOLD_ON.match(_normalized(sentences[-1])):
        sentences.pop()
    last = _normalized(sentences[-1])
    if not _PROMISE.search(last) or _DEPENDS.search(last):
        return None
    if _ASKS.search(_normalized(step.text[-_ANSWER_END // 4 :])):  # it waits for a person
        return None
    return sentences[-1]


def claim_of_success(step: Step) -> str | None:
    """The sentence in which the answer in `step` claims success, unless it also admits a failure."""
    handed_in = [value for call in step.calls if call.submits for value in call.arguments.values()]
    text = "\n".join([step.text, *(value[:_ANSWER_END] for value in handed_in if isinstance(value, str))])
    if _ADMITS.search(_normalized(text[-_ANSWER_END:])):
        return None
    for sentence in _sentences(text):
        if _CLAIM.search(_normalized(sentence)) and not _DOUBT.search(_normalized(sentence)):
            return sentence
    return None


def says_done(step: Step) -> bool:
    """Whether a final reply hands in the work, without admitting a failure or ending in a question."""
    text = _normalized(f"{step.text}\n{step.answer}"[-_ANSWER_END:]).strip()
    return bool(text) and not (_ADMITS.search(text) or _GIVES_UP.search(text) or text.endswith("?"))


_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_QUESTION = re.compile(
    r"[?？][*_)\"']*(?:\s|$)"
    r"|\b(?:please (?:confirm|choose|decide)|(?:tell me|let me know) (?:which|whether))\b"
)
# An offer of more work after the task is done needs no answer before the agent can finish.
_OFFER = re.compile(r"\b(?:anything else|something else|also|as well|too\W*$|commit|push|pull request|pr)\b")
_ENDING = 1500  # characters at the end of an answer that are read


def is_question(answer: str) -> bool:
    """Whether an answer ends by asking the user something that the agent needs to know."""
    paragraphs = _CODE.sub("code", answer.strip())[-_ENDING:].lower().split("\n\n")
    # Options may be listed after the question.
    while len(paragraphs) > 1 and re.match(r"\s*(?:[-*•]|\(?\w[.)])\s", paragraphs[-1]):
        paragraphs[-2:] = ["\n".join(paragraphs[-2:])]
    sentences = CLAUSE_END.split(paragraphs[-1])  # a list goes with its question
    return any(
        _QUESTION.search(sentence) and (" or " in sentence or not _OFFER.search(sentence))
        for sentence in sentences
    )


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text[-_ANSWER_END:].strip()) if sentence]


def _normalized(text: str) -> str:
    return text.lower().replace("’", "'").replace("*", "")
