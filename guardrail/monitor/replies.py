"""Replies that are broken, promise more work, or claim success. Promises and claims are read in English."""

import re

from guardrail.trajectory.split import has_open_fence
from guardrail.trajectory.step import Step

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


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text[-_ANSWER_END:].strip()) if sentence]


def _normalized(text: str) -> str:
    return text.lower().replace("’", "'").replace("*", "")
