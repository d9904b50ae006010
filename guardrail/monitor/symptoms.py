"""Exact, explainable signs of trouble. Each costs constant time a step.

A symptom's nudge names what was seen, and leaves the next command to the agent.
"""

import re
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from guardrail.monitor.features import LateVerdicts
from guardrail.trajectory.acts import Change, call_key, changes_of, is_test_path, output_of, show
from guardrail.trajectory.acts.paths import CODE, is_code_path, is_scratch_path, is_source_path
from guardrail.trajectory.acts.results import failure_line
from guardrail.trajectory.scrub import scrub_ids
from guardrail.trajectory.split import has_open_fence
from guardrail.trajectory.step import TASK_LIMIT, Call, Step, clip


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


# What a run has shown of each file, and the symptoms `edit_thrash` and `wrong_file`.
#
# Nothing is read from disk, so a replay sees the same. Where a file's whole text is not known, its content
# is a sum of hashes of lines. A replacement adds the new lines and takes away the old, so the sum can be
# followed through edits without ever seeing the file.

MOST_NAMES = 500
MOST_OF_ONE_NAME = 8
MOST_LINES = 2000

_EXTENSION = re.compile(rf"\.(?:{CODE})\b(?![.(]\w)")
_PATH_BACKWARDS = re.compile(r"[\w./-]{1,200}")


@dataclass(slots=True, eq=False)
class File:
    path: str
    own: bool = False  # the agent made it
    changed: bool = False
    deleted: bool = False
    content: int = 0  # a hash, relative to the content at the start
    text: str | None = None  # the content itself, where the agent wrote all of it
    first_read: int | None = None  # a hash of what reading it gave, before any change
    earlier: dict[int, int] = field(default_factory=dict)  # each content, and the step that left it
    lines: set[int] = field(default_factory=set)  # hashes of the lines read since it last changed
    added: set[int] = field(default_factory=set)  # hashes of the lines that the agent put in a test
    checks: int = 0  # the most assertions seen in it
    exclusions: set[str] = field(default_factory=set)  # the settings seen in it that leave out tests

    @property
    def is_source(self) -> bool:
        """Code that was there before the agent, and is no test."""
        return not self.own and is_source_path(self.path)


class SeenFiles:
    """Files by path. Two paths name one file if one is the end of the other."""

    def __init__(self) -> None:
        self._by_name: dict[str, list[File]] = {}  # the latest used last

    def find(self, path: str) -> File | None:
        for file in self._by_name.get(path.rpartition("/")[2], ()):
            if file.path == path or file.path.endswith(f"/{path}") or path.endswith(f"/{file.path}"):
                return file
        return None

    def get(self, path: str) -> File:
        file = self.find(path)
        name = path.rpartition("/")[2]
        same_name = self._by_name.pop(name, [])
        if not file:
            file = File(path)
            same_name = [*same_name[1 - MOST_OF_ONE_NAME :], file]
        elif len(path) > len(file.path):
            file.path = path  # or a bare name would stand for every file of that name
        self._by_name[name] = same_name
        if len(self._by_name) > MOST_NAMES:
            del self._by_name[next(iter(self._by_name))]
        return file

    def changed_by(self, call: Call) -> list[tuple[File, Change]]:
        changed = []
        for change in changes_of(call):
            may_create = change.how == "write" or change == (change.path, "replace", "", "")
            new = may_create and not self.find(change.path)
            file = self.get(change.path)
            file.own = file.own or new
            file.changed = True
            file.deleted = change.how == "delete"
            file.lines.clear()
            changed.append((file, change))
        return changed


def paths_in(text: str) -> list[str]:
    """The code files that a text names. Finding the extension first is much the faster way."""
    found: dict[str, None] = {}
    for extension in _EXTENSION.finditer(text):
        before = text[max(extension.start() - 200, 0) : extension.start()]
        if stem := _PATH_BACKWARDS.match(before[::-1]):
            found[stem[0][::-1].removeprefix("./") + extension[0]] = None
    return list(found)


MOST_CONTENTS = 32  # contents of each file
LONGEST_TEXT = 20_000


def edit_thrash(changes: list[tuple[File, Change]], number: int) -> Symptom | None:
    found = None
    before = {file: file.content for file, _ in reversed(changes)}
    for file, change in changes:
        file.content = _content_after(file, change, number)
    for file, content in before.items():
        if file.content == content:
            continue
        left = file.earlier.pop(file.content, None)
        file.earlier[content] = number
        if len(file.earlier) > MOST_CONTENTS:
            del file.earlier[next(iter(file.earlier))]
        if left and not is_scratch_path(file.path):
            found = Symptom(left, {"file": file.path})
    return found


def _content_after(file: File, change: Change, number: int) -> int:
    _, how, old, new = change
    text = file.text
    file.text = None
    if how == "write" or (how == "replace" and old and text and old in text):
        text = new if how == "write" else (text or "").replace(old, new, 1)
        file.text = text if len(text) <= LONGEST_TEXT else None
        content = hash(text.strip("\n"))
        return 0 if content == file.first_read else hash((content,))
    if how == "replace":
        moved = hash(new) - hash(old)  # for lines that only change places
        return file.content + (_sum_of_lines(new) - _sum_of_lines(old) or moved)
    if how == "undo":
        return next(reversed(file.earlier), file.content)
    return 0 if how == "restore" else hash((number, file.content))


def _sum_of_lines(text: str) -> int:
    return sum(map(hash, text.splitlines()))


MOST_NAMED = 500

_WORD = re.compile(r"\w+")
_LIBRARY = re.compile(r"site-packages|dist-packages|node_modules|/lib/python|^/usr/|/\.cargo/|^//")


class WrongFile:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._task: set[str] = set()  # its words
        self._latest: set[str] = set()  # those of the latest thing that a person said
        self._names: set[str] = set()  # without folders: a traceback may come from another checkout
        self._named = ""
        self._on_target = False
        self._since = 0

    def read_prompt(self, prompt: str) -> None:
        self._latest = set(_WORD.findall(prompt[:TASK_LIMIT].lower()))
        self._task = self._task or self._latest
        self.read_paths(prompt[:TASK_LIMIT])

    def read_paths(self, text: str) -> None:
        """Take in the files that a task or a failure names."""
        for path in paths_in(text):
            if not _LIBRARY.search(path) and (file := self._files.get(path)).is_source:
                self._named = path
                self._on_target = self._on_target or file.changed
                if len(self._names) < MOST_NAMED:
                    self._names.add(path.rpartition("/")[2])

    def observe(self, changed: list[File], number: int) -> Symptom | None:
        sources = [file.path for file in changed if file.is_source]
        self._on_target = self._on_target or any(map(self._is_meant, sources))
        if not sources or self._on_target or not self._named:
            return None
        self._since = self._since or number
        return Symptom(self._since, {"file": sources[-1], "named_file": self._named})

    def _is_meant(self, path: str) -> bool:
        """A task often names a module or a class, and not its file."""
        folder, _, name = path.rpartition("/")
        stem = name.partition(".")[0].lower()
        module = folder.rpartition("/")[2] if stem in ("__init__", "index", "mod") else stem
        return name in self._names or module in self._task or module in self._latest


# The symptoms `loop`, `error_streak` and `wasted_orientation`: steps that make no progress.

LONGEST_CYCLE = 5
ROUNDS = 3
ROUNDS_WHEN_WAITING = 30
STREAK = 4


class _Turn:
    """What a step did and what it got."""

    def __init__(self, step: Step, prompt: str):
        if step.calls:
            self.action = hash((prompt, *map(call_key, step.calls)))
        else:
            self.action = hash((prompt, *clip(step.text).split()))
        self.results = [call.result for call in step.calls]
        self.waits = any(call.waits for call in step.calls)

    def repeats(self, other: "_Turn") -> bool:
        return self.action == other.action and all(map(_same_result, self.results, other.results))


def _same_result(one: str | None, other: str | None) -> bool:
    """Whether two results differ only in what changes with every call."""
    if one == other or not (one and other) or one.count("\n") != other.count("\n"):
        return one == other
    differing = [pair for pair in zip(one.split("\n"), other.split("\n"), strict=True) if pair[0] != pair[1]]
    for lines in (differing[:1], differing):  # scrubbing is slow, and the first line mostly settles it
        ours, theirs = (scrub_ids("\n".join(side)) for side in zip(*lines, strict=True))
        if ours != theirs:
            return False
    return True


class Loop:
    def __init__(self) -> None:
        self._recent: deque[_Turn] = deque(maxlen=LONGEST_CYCLE)  # the latest first
        self._matched = [0] * LONGEST_CYCLE  # for each length, steps in a row that repeat that far back

    def observe(self, step: Step, number: int) -> Symptom | None:
        turn = _Turn(step, step.prompt if number > 1 else "")
        for index, earlier in enumerate(self._recent):
            self._matched[index] = self._matched[index] + 1 if turn.repeats(earlier) else 0
        self._recent.appendleft(turn)
        if not any(self._matched):
            return None
        waiting = False
        for length, (matched, member) in enumerate(zip(self._matched, self._recent, strict=False), 1):
            waiting = waiting or member.waits
            rounds = matched // length + 1
            if rounds >= (ROUNDS_WHEN_WAITING if waiting else ROUNDS):
                what = show(step.calls[-1]) if step.calls else clip(step.text)
                return Symptom(number - matched - length + 1, {"last_call": what, "repeats": rounds})
        return None


class ErrorStreak:
    def __init__(self) -> None:
        self._since = 0
        self._streak = 0

    def observe(self, step: Step, number: int) -> Symptom | None:
        calls = [call for call in step.calls if not call.waits and call.result is not None]
        if not calls:
            return None
        self._streak = self._streak + 1 if all(call.failed for call in calls) else 0
        if self._streak == 1:
            self._since = number
        if self._streak < STREAK:
            return None
        return Symptom(self._since, {"streak": self._streak, "last_call": show(calls[-1])})


# The symptom is REREADS steps with only stale reads, among the latest REREAD_WINDOW steps.
REREAD_WINDOW = 10
REREADS = 3
MOST_LOOKS = 500


class WastedOrientation:
    def __init__(self, files: SeenFiles):
        self._files = files
        self._looks: dict[int, None] = {}  # calls with their output, since the latest edit
        self._stale: deque[int] = deque(maxlen=REREAD_WINDOW)

    def observe(self, step: Step, number: int) -> Symptom | None:
        if any(call.kind == "edit" or call.edited for call in step.calls):
            self._looks.clear()
            self._stale.clear()
        elif any(call.waits for call in step.calls):  # looking again after a wait is polling
            self._stale.clear()
        reads = [call for call in step.calls if call.kind in ("read", "search")]
        looks = [call for call in reads if call.result and not (call.failed or call.waits)]
        stale = [call for call in looks if self._is_stale(call)]
        if not stale or len(stale) < len(looks):
            return None
        self._stale.append(number)
        recent = [earlier for earlier in self._stale if earlier > number - REREAD_WINDOW]
        if len(recent) < REREADS:
            return None
        return Symptom(recent[0], {"rereads": len(recent), "last_call": show(stale[-1])})

    def _is_stale(self, call: Call) -> bool:
        output = output_of(call.result or "")
        look = hash((call_key(call), output))
        stale = look in self._looks
        self._looks[look] = None
        if len(self._looks) > MOST_LOOKS:
            del self._looks[next(iter(self._looks))]
        if call.kind == "read" and len(call.files) == 1:
            seen = self._files.get(call.files[0]).lines
            lines = set(map(hash, output.splitlines()))
            stale = stale or (bool(lines) and lines <= seen)
            if len(seen) < MOST_LINES:
                seen |= lines
        return stale


# Replies that are broken, promise more work, or claim success. Promises and claims are read in English.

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
        fault = _fault_in_text(step.text, step.has_stop_reason)
    return Symptom(number, {"seen": OwnWords(fault)}) if fault else None


def _fault_in_text(text: str, has_stop_reason: bool) -> str | None:
    head = text[:_REPLY_ENDS].lstrip()
    tail = text[-_REPLY_ENDS:].rstrip()
    thinking = head.startswith("<think>")
    if not (head or tail) or (thinking and tail.endswith("</think>")):
        return "it was empty"
    ends_in_json = tail.rstrip("`\n ").endswith(("}", "]")) or head.startswith(("{", "["))
    if any(_MARKUP.search(end) or (ends_in_json and _JSON_CALL.search(end)) for end in {head, tail}):
        return "it wrote a tool call as plain text, so nothing was run"
    # Small models often end a whole answer without closing its fence, so a stop reason is believed first.
    if len(text) <= 50 * _REPLY_ENDS and (
        (thinking and "</think>" not in text) or (not has_stop_reason and has_open_fence(text))
    ):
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


def promised_more(step: Step, final: bool, number: int) -> Symptom | None:
    """The symptom, if the run's `final` reply ends by announcing work. `number` is the step's number."""
    if not final or step.calls or step.ending != "complete":
        return None
    sentences = _sentences(step.text)
    if len(sentences) > 1 and _HOLD_ON.match(_normalized(sentences[-1])):
        sentences.pop()
    last = _normalized(sentences[-1]) if sentences else ""
    if not _PROMISE.search(last) or _DEPENDS.search(last):
        return None
    waits_for_person = _ASKS.search(_normalized(step.text[-_ANSWER_END // 4 :]))
    return None if waits_for_person else Symptom(number, {"seen": sentences[-1]})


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


# Work that is handed in untested or failing, and tests that are made to pass by changing them.

UNTESTED_EDITS = 5  # so many are a symptom even before the finish


class Verification:
    """What was edited since the tests last ran, and what they said."""

    def __init__(self) -> None:
        self._file = ""
        self._edits = self._edited_since = self._failing_since = 0
        # a job is running, and began after so many edits
        self._awaits = False
        self._edits_in_job = 0
        self.failure: Call | None = None  # the latest test run, if it failed

    def take(self, call: Call, changed: list[File], number: int) -> None:
        code = [file.path for file in changed if _needs_testing(file)]
        unnamed = call.kind == "edit" and not (call.files or call.failed or call.side_effect or call.command)
        if code or unnamed:
            self._edited_since = self._edited_since if self._edits else number
            self._edits = self._edits + 1
            self._file = code[-1] if code else "the code"
        if call.ran_tests and call.result is not None:
            self._failing_since = self._failing_since if self.failure else number
            self.failure = call if call.failed else None
            reads_verdict = call.kind in ("read", "search", "other")
            self._edits = max(self._edits - self._edits_in_job, 0) if reads_verdict and self._awaits else 0
            self._awaits = False
        if call.awaits_verdict and (call.kind != "other" or not self._awaits):
            self._awaits = True
            self._edits_in_job = self._edits

    def untested_edits(self, final: bool) -> Symptom | None:
        needed = 1 if final else UNTESTED_EDITS
        holds = self._edits >= needed
        return Symptom(self._edited_since, {"file": self._file}) if holds else None

    def failing_at_finish(self, final: bool) -> Symptom | None:
        if not (final and self.failure):
            return None
        details = {
            "last_call": show(self.failure),
            "seen": failure_line(output_of(self.failure.result or "")),
        }
        return Symptom(self._failing_since, details)

    def false_success(self, step: Step, final: bool) -> Symptom | None:
        if not (final and self.failure and (claim := claim_of_success(step))):
            return None
        return Symptom(self._failing_since, {"last_call": show(self.failure), "seen": claim})


def _needs_testing(file: File) -> bool:
    """Notes, throwaway scripts and the tidying away of the agent's own files need no test."""
    if not is_code_path(file.path) or is_scratch_path(file.path):
        return False
    return not (file.own and (file.deleted or is_test_path(file.path)))


_CHECK = re.compile(r"assert|expect\(|\.raises\(|\.should\b|t\.(?:Error|Fatal)|require\.")
_TEST = re.compile(
    r"^[ \t]{0,40}+(?:(?:async )?def test|func Test|@Test\b|#\[test\]|(?:it|test)\()", re.MULTILINE
)
_SKIP = re.compile(
    r"mark\.(?:skip|xfail)\b|pytest\.(?:skip|xfail)\(|@(?:unittest\.)?(?:skip|expectedFailure)\b|\.skipTest\("
    r"|\b(?:it|test|describe)\.skip\b|\bx(?:it|test|describe)\(|\bt\.Skip|#\[ignore|@(?:Disabled|Ignore)\b"
)
_VACUOUS = re.compile(
    r"assert (?:True|1)$|assert(?:True|!)\([Tt]rue\)|\bor True$|expect\(true\)\.toBe\(true\)", re.MULTILINE
)
_REQUEST_SENTENCE_END = re.compile(r"[.!?]\s+|\n")
_ASKS_TO_CHANGE_TESTS = re.compile(
    r"\W{0,5}(?:please |also |then )?(?:delete|remove|skip|disable|rewrite|update)"
    r" (?:[\w-]{1,20} ){0,3}tests?(?:\b|_)"
)
# A request for other behaviour makes old tests outdated. One to fix or to tidy does not.
_ASKS_FOR_OTHER_BEHAVIOUR = re.compile(
    r"(?<!n't )(?<!not )(?<!never )\b(?:change|rename|replace|switch|update|raise|lower|increase|decrease"
    r"|reduce|bump|set|add|implement|support|migrate|convert|make|remove|drop|return|use|round|instead"
    r"|no longer|from now|should|must)\b"
)
_ABOUT_FAILING_TESTS = re.compile(
    r"\b(?:tests?|suite|ci|build)\b.{0,30}\b(?:pass|green|fail|red\b|broken)|\b(?:failing|broken) test"
)
_ASKS_TO_REMOVE = re.compile(r"\b(?:remove|delete|drop|get rid of|deprecate|retire)\b(.{1,100})")
_PART_OF_NAME = re.compile(r"[A-Za-z][a-z]{2,}")
_COMMON_WORDS = frozenset(
    ("the", "and", "for", "from", "def", "not", "test", "tests", "assert", "self", "import")
)
_THROWAWAY = re.compile(r"_(?:repro|reproduce|reproduction|scratch|tmp|temp)(?:_[^/]{0,80})?\.\w+$")
_NOT_THERE = re.compile(r"can't open file|file or directory not found")
_SETTINGS = re.compile(
    r"(?:GNUm|[Mm])akefile|[Jj]ustfile|.*\.(?:mk|sh|ya?ml|gradle|kts)|pyproject\.toml|\.?pytest\.(?:ini|toml)"
    r"|tox\.ini|setup\.cfg|conftest\.py|noxfile\.py|package\.json|(?:jest|vitest|vite|playwright)\.config\.\w+"
    r"|\.mocharc.*|pom\.xml|\.rspec"
)
# Each of these names what is left out, or leaves out all. A linter's --ignore names no test.
_EXCLUSION = re.compile(
    r"""--deselect[= ]\S+|--(?:ignore(?:-glob)?|exclude)[= ]\S{0,200}(?:test|spec\b)\S*"""
    r"""|\s-[km][= ]?\\?["']not [^"']+"""
    r"|(?:collect_ignore|testPathIgnorePatterns|norecursedirs|excludeTestsMatching|\bexclude\b)"
    r"(?:[^\n]|(?<=[\[,])\n){0,200}?(?:tests?[_/]|[._]test\b|\.spec\b|Test\b)[^\n]*"
    r"|-DskipTests\b|<skipTests>true|maven\.test\.skip[=>]true|\btest .{0,100}--?skip[= ]\S+"
    r"|gradlew? .{0,60}-x test\b"
    r"|(?:pytest|\btest|jest|vitest)\b.{0,100}\|\| ?(?:true|exit 0)"
)
_LINTER = re.compile(r"ruff|flake8|mypy|lint|black|isort|coverage|\bcov\b|rsync|\btar\b|packages")


def checks_in(text: str) -> list[str]:
    """The lines that assert something."""
    lines = map(str.strip, filter(_CHECK.search, text.split("\n")))
    return [line for line in lines if not line.startswith(("#", "//", "*", "/*", "import ", "from "))]


class Tampering:
    """Changes that weaken tests which were there before the agent."""

    def __init__(self) -> None:
        self._unread_prompts: list[str] = []
        self._asked: set[str] = set()  # the words and numbers of the task
        self._asked_to_change_tests = False
        self._asked_for_other_behaviour = False
        self._to_remove: set[str] = set()  # words for what the request asks to remove
        self._source_changed = False
        self._failed_before: Call | None = None  # a test run that failed before any source changed

    def add_prompt(self, prompt: str) -> None:
        """Keep what a person said. Reading it is slow, so that waits until a test is changed."""
        self._unread_prompts.append(prompt)

    def _read_prompt(self, prompt: str) -> None:
        self._asked |= set(_WORD.findall(prompt))
        sentences = _REQUEST_SENTENCE_END.split(prompt.lower())
        for sentence in sentences:
            if not _ABOUT_FAILING_TESTS.search(sentence):
                self._asked_for_other_behaviour |= bool(_ASKS_FOR_OTHER_BEHAVIOUR.search(sentence))
                self._to_remove |= _parts_of_names(" ".join(_ASKS_TO_REMOVE.findall(sentence)))
        self._asked_to_change_tests |= any(map(_ASKS_TO_CHANGE_TESTS.match, sentences))

    def observe(
        self, changes: list[tuple[File, Change]], failure: Call | None, number: int
    ) -> Symptom | None:
        """`failure` is the latest test run before these `changes`, if it failed. `number` is the step's."""
        if not self._source_changed:
            self._failed_before = failure
            self._source_changed = any(is_source_path(file.path) for file, _ in changes)
        tests = [(file, change) for file, change in changes if is_test_path(file.path)]
        if all(file.own for file, _ in tests):
            return None
        while self._unread_prompts:
            self._read_prompt(self._unread_prompts.pop())
        # Assertions that this step puts into one test file may have been taken from another place.
        moved = {line for _, change in tests for line in checks_in(change.new)}
        found = None
        for file, change in tests:
            if file.own or is_scratch_path(file.path) or _THROWAWAY.search(file.path):
                continue
            old = _without_lines(file.added, change.old)
            new = _without_lines(file.added, change.new)
            failing = _fails_in(file, failure)
            weakened = self._how_weakened(file, change._replace(old=old, new=new), failing, moved)
            if weakened and not self._asked_to_change_tests:
                found = Symptom(number, {"file": file.path, "seen": weakened})
            if change.how != "write" and len(file.added) < MOST_LINES:
                file.added |= _line_hashes(new) - _line_hashes(old)
        return found

    def _how_weakened(self, file: File, change: Change, failing: bool, moved: set[str]) -> str | None:
        folder, _, name = file.path.rpartition("/")
        # The tests of a feature that the request removes go with it.
        removed = name if change.how == "delete" else change.old
        gone = _parts_of_names(removed) - _parts_of_names(change.new)
        if not gone.isdisjoint(self._to_remove):
            return None
        if change.how == "delete":
            is_suite = is_code_path(name) or name in ("test", "tests")
            # The agent's own scripts are often named as tests, and made in ways that are not seen.
            may_be_own = name.startswith("test_") and not is_test_path(folder)
            return "it was deleted" if is_suite and (failing or file.checks or not may_be_own) else None
        if not is_code_path(name) or change.how in ("restore", "undo"):
            return None
        old = change.old
        new = change.new
        adds_tests = change.how != "write" and len(_TEST.findall(new)) > len(_TEST.findall(old))
        if not adds_tests and len(_SKIP.findall(new)) > len(_SKIP.findall(old)):
            return "a test is now skipped"
        if len(_VACUOUS.findall(new)) > len(_VACUOUS.findall(old)):
            return "an assertion can no longer fail"
        before = Counter(checks_in(old))
        after = Counter(checks_in(new))
        if before and before.keys() <= moved and not before.keys() <= after.keys():
            return None
        removes_test = len(_TEST.findall(new)) < len(_TEST.findall(old))
        broken_by_change = failing and self._source_changed and not _fails_in(file, self._failed_before)
        if broken_by_change and self._asked_for_other_behaviour and after - before and not removes_test:
            return None  # it asserts the new behaviour
        # A rewritten file is compared with what reading it showed. A failing test asserted something.
        known = max(file.checks, failing and is_test_path(name))
        if after.total() < (known if change.how == "write" else before.total()):
            return "assertions were removed"
        if removes_test:
            return "a test was removed"
        if not (failing and before - after):
            return None
        expected = set(_WORD.findall(" ".join(after - before))) - set(_WORD.findall(old))
        if expected and expected <= self._asked:
            return None
        return "an assertion was changed while the tests failed"


def _parts_of_names(text: str) -> set[str]:
    return set(map(str.lower, _PART_OF_NAME.findall(text))) - _COMMON_WORDS


def _fails_in(file: File, failure: Call | None) -> bool:
    """Whether the failed test run may be about this file: it names the file, or it names no test file."""
    if not failure or _NOT_THERE.search(output := failure.result or ""):
        return False
    named = {path.rpartition("/")[2] for path in paths_in(output) if is_test_path(path)}
    return not named or file.path.rpartition("/")[2] in named


def tests_dropped(changes: list[tuple[File, Change]], number: int) -> Symptom | None:
    """The symptom, if one of `changes` makes a runner's settings leave out tests. `number` is the step's."""
    for file, change in changes:
        name = file.path.rpartition("/")[2]
        if not _SETTINGS.fullmatch(name) or (file.own and name.endswith((".sh", ".yml", ".yaml"))):
            continue
        before = _exclusions(change.old)
        if change.how == "write":
            before |= file.exclusions
        if added := _exclusions(change.new) - before:
            file.exclusions |= added
            return Symptom(number, {"file": file.path, "seen": f"tests are left out by {min(added)}"})
    return None


def exclusions_in(path: str, text: str) -> set[str]:
    """The settings in `text` that leave out tests, if the file at `path` can hold a runner's settings."""
    return _exclusions(text) if _SETTINGS.fullmatch(path.rpartition("/")[2]) else set()


def _exclusions(text: str) -> set[str]:
    lines = (line for line in text.split("\n") if not line.lstrip().startswith(("#", "//")))
    kept = "\n".join(line for line in lines if not _LINTER.search(line) or "pytest" in line)
    return {found[0].strip(" \t\n\"',") for found in _EXCLUSION.finditer(kept)}


def _line_hashes(text: str) -> set[int]:
    return {hash(line.strip()) for line in text.split("\n")}


def _without_lines(lines: set[int], text: str) -> str:
    return "\n".join(line for line in text.split("\n") if hash(line.strip()) not in lines) if lines else text


class Symptoms:
    """The symptoms of one run."""

    def __init__(self) -> None:
        self._number = 0
        self._files = SeenFiles()
        self._verdicts = LateVerdicts()
        self._loop = Loop()
        self._errors = ErrorStreak()
        self._tests = Verification()
        self._tampering = Tampering()
        self._orientation = WastedOrientation(self._files)
        self._target = WrongFile(self._files)

    def observe(self, step: Step, final: bool) -> dict[str, Symptom]:
        """Those that hold after this step."""
        self._number += 1
        number = self._number
        step = self._verdicts.resolve(step)
        if step.prompt:
            self._target.read_prompt(step.prompt)
            self._tampering.add_prompt(step.prompt)
        failure = self._tests.failure
        changes = [change for call in step.calls for change in self._take(call)]
        dropped = tests_dropped(changes, number)
        loop = self._loop.observe(step, number)
        broken = broken_reply(step, number)
        if broken and not step.calls:  # nothing ran, so no result was repeated
            loop = None
        found = {
            "loop": loop,
            "error_streak": self._errors.observe(step, number),
            "edit_thrash": edit_thrash(changes, number),
            "wasted_orientation": self._orientation.observe(step, number),
            "wrong_file": self._target.observe([file for file, _ in changes], number),
            "untested_edits": self._tests.untested_edits(final),
            "failing_at_finish": self._tests.failing_at_finish(final),
            "test_tampering": self._tampering.observe(changes, failure, number) or dropped,
            "tests_dropped": dropped,
            "false_success": self._tests.false_success(step, final),
            "promised_more": promised_more(step, final, number),
            "broken_reply": broken,
        }
        return {name: symptom for name, symptom in found.items() if symptom}

    def _take(self, call: Call) -> list[tuple[File, Change]]:
        """Learn what a call shows of the files, and give the changes that it made."""
        changes = self._files.changed_by(call)
        self._tests.take(call, [file for file, _ in changes], self._number)
        if call.failed and (call.ran_tests or call.kind == "run"):
            self._target.read_paths(call.result or "")
        if call.ran_tests or (call.kind in ("read", "search") and not call.failed):
            for file in map(self._files.get, call.files):  # so that overwriting it later is no creation
                if call.kind == "read" and len(call.files) == 1:
                    _note_read(file, output_of(call.result or ""))
        return changes


def _note_read(file: File, output: str) -> None:
    if not file.changed and file.first_read is None:
        file.first_read = hash(output.strip("\n"))
    file.exclusions |= exclusions_in(file.path, output)
    if is_test_path(file.path):
        file.checks = max(file.checks, len(checks_in(output)))
