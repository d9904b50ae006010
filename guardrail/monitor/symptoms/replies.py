"""Replies that are broken, promise more work, or claim success. Promises and claims are read in English."""

import re

from guardrail.monitor.reading import OwnWords, Symptom
from guardrail.trajectory.split import has_open_fence
from guardrail.trajectory.step import Step

_ENDS = 2000  # a call written as text opens near the start of the text, or closes near its end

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


def broken_reply(step: Step, number: int) -> Symptom | None:
    """The symptom, if the reply in `step` cannot be used. `number` is the step's number in the run."""
    if step.ending in ("paused", "stopped", "unknown"):
        return None
    if step.cut_off:
        fault: str | None = "it was cut off"
    elif step.ending == "failed":
        fault = "the provider could not finish it"
    elif not step.ends_turn or step.opaque or (step.calls and not step.text.strip()):
        fault = None
    else:
        fault = _fault(step.text, step.has_stop_reason)
    return Symptom(number, {"seen": OwnWords(fault)}) if fault else None


def _fault(text: str, has_stop_reason: bool) -> str | None:
    head = text[:_ENDS].lstrip()
    tail = text[-_ENDS:].rstrip()
    thinking = head.startswith("<think>")
    if not (head or tail) or (thinking and tail.endswith("</think>")):
        return "it was empty"
    ends_in_json = tail.rstrip("`\n ").endswith(("}", "]")) or head.startswith(("{", "["))
    if any(_MARKUP.search(end) or (ends_in_json and _JSON_CALL.search(end)) for end in {head, tail}):
        return "it wrote a tool call as plain text, so nothing was run"
    # Small models often end a whole answer without closing its fence, so a stop reason is believed first.
    if len(text) <= 50 * _ENDS and (
        (thinking and "</think>" not in text) or (not has_stop_reason and has_open_fence(text))
    ):
        return "it was cut off"
    return None


_READ = 4000  # characters at the end of an answer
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
_ADMITS = re.compile(
    r"\bstill (?:fail|red|broken)|\b(?:[1-9]\d*|one|two|some|several|remaining|other) (?:\w{1,20} ){0,2}fail"
    r"(?!ing test)|\b(?:tests?|suite|run) (?:is |are )?fail|\bunrelated\b|\bnot related|\bpre-?existing\b"
    r"|\balready fail"
    r"|\b(?:unable to|cannot|can't|could not|couldn't) (?:\w{1,20} )?(?:run|verify|test|execute)"
)


def promised_more(step: Step, final: bool, number: int) -> Symptom | None:
    """The symptom, if the run's `final` reply ends by announcing work. `number` is the step's number."""
    if not final or step.calls or step.ending != "complete":
        return None
    sentences = _sentences(step.text)
    if len(sentences) > 1 and _HOLD_ON.match(_plain(sentences[-1])):
        sentences.pop()
    last = _plain(sentences[-1]) if sentences else ""
    if not _PROMISE.search(last) or _DEPENDS.search(last):
        return None
    waits_for_person = _ASKS.search(_plain(step.text[-_READ // 4 :]))
    return None if waits_for_person else Symptom(number, {"seen": sentences[-1]})


def claim_of_success(step: Step) -> str | None:
    """The sentence in which the answer in `step` claims success, unless it also admits a failure."""
    handed_in = [value for call in step.calls if call.submits for value in call.arguments.values()]
    text = "\n".join([step.text, *(value[:_READ] for value in handed_in if isinstance(value, str))])
    if _ADMITS.search(_plain(text[-_READ:])):
        return None
    for sentence in _sentences(text):
        if _CLAIM.search(_plain(sentence)) and not _DOUBT.search(_plain(sentence)):
            return sentence
    return None


def says_done(step: Step) -> bool:
    """Whether a final reply hands in the work, without admitting a failure or ending in a question."""
    text = _plain(f"{step.text}\n{step.answer}"[-_READ:]).strip()
    return bool(text) and not (_ADMITS.search(text) or text.endswith("?"))


def _sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text[-_READ:].strip()) if sentence]


def _plain(text: str) -> str:
    return text.lower().replace("’", "'").replace("*", "")
