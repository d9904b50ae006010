"""Take out of a text what differs between two runs of the same command."""

import re
from functools import lru_cache

_REACH = 200  # no volatile text is longer
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_CLOCK = r"\d\d?:\d\d:\d\d(?:[.,]\d{1,9})?(?: ?[AP]M)?(?:Z| ?[+-]\d\d:?\d\d| UTC| GMT)?"
_UNIT = r"(?:[nuµm]?s|secs?|(?:milli)?seconds?|mins?|minutes?)"

# Every repeat is bounded, so the cost is linear on any text.
_VOLATILE = re.compile(
    rf"""(?=[\dA-Za-z/])(?<![A-Za-z\d])(?:
     (?P<uuid>[\da-fA-F]{{8}}(?:-[\da-fA-F]{{4}}){{3}}-[\da-fA-F]{{12}})
    |(?P<address>0x[\da-fA-F]{{6,16}}\b|(?<=\w@)[\da-f]{{6,8}}\b)
    |(?P<date>\d{{4}}[-/]\d\d[-/]\d\d(?:[T ](?:{_CLOCK.replace(" ", "[ ]")}|\d\d:\d\d))?
      |(?:[A-Z][a-z]{{2}},?[ ])?(?:{_MONTH}[ ]{{1,2}}\d\d?|\d\d?[ ]{_MONTH}[ ]\d{{4}})[ ]\d\d:\d\d(?::\d\d)?)
    |(?P<time>{_CLOCK.replace(" ", "[ ]")}|\d\d:\d\d[ ]min\b
      |(?:\d{{1,3}}h[ ]?)?(?:\d{{1,3}}m[ ]?)?\d{{1,9}}(?:[.,]\d{{1,18}})?[ ]?{_UNIT}\b
      |(?:duration|elapsed)\w{{0,8}}"?[:=]?[ ]?\d{{1,9}}(?:\.\d{{1,18}})?(?:[ ]?{_UNIT}\b)?)
    |(?P<tmp>tmp(?=[a-z_]{{0,7}}\d|[a-z_]{{8}}\b)[a-z\d_]{{8}}\b|tmp\.[A-Za-z\d]{{10}}\b|pytest-\d{{1,9}}(?=[/\\])
      |go-build\d{{1,12}}|/var/folders/\w{{2}}/\w{{1,40}}/T|(?<=/tmp/)[\w.-]{{0,40}}?[-_.](?=[A-Za-z_]{{0,11}}\d)\w{{6,12}}(?=/))
    |(?P<id>(?:Chunk[ ]ID:|(?:pid|PID)[:=]?|random[ ]seed:|randomly-seed=)[ ]{{0,9}}[\da-f]{{1,12}}\b
      |(?:localhost|127\.0\.0\.1):[3-6]\d{{4}}\b))""",
    re.VERBOSE,
)

# What a tool makes anew for each call. These are wider than the above, and only serve to compare results.
_LABELLED = re.compile(
    r"""(?<![a-z\d])((?:(?:p|pg|pp|t)ids?|attempt|ts|ref|reference|\w{1,20}?_(?:ms|at)
      |(?:process|job|task|thread|request|req|trace|span|run|call|session|cell|chunk|shell|execution|exec|log
        |invocation|correlation|transaction|operation|error|incident|query|ticket)[ _-]?(?:id|number)
      |[a-z]{0,20}?(?:duration|elapsed|latency|took|time|seconds|secs|millis)[a-z_]{0,12}
      |(?:process|job|worker|thread|request|session)(?:[ ]group)?(?=["']?[ :=\#]{1,3}["']?[\w-]{3})
     )["']?[ :=\#]{1,3}["']?|\[\d\d?\][ ](?=\d{3})|(?<=\d:)[ ]{1,6}(?=\d{2,7}[ ](?:Killed|Aborted|Segm))
    )[a-z_-]{0,12}+\d[\w.-]{0,60}|(?<=\w\[)\d{2,7}(?=\]:)|(?<![\w.])1\d{9}(?:\d{3}|\.\d{1,9})?\b""",
    re.VERBOSE | re.IGNORECASE,
)
_RANDOM = re.compile(
    r"(?<![A-Za-z\d])(?:(?=[a-f]{0,60}\d)(?=\d{0,60}[a-f])[\da-f]{6,64}(?![A-Za-z\d])"
    r"|(?=[A-Za-z\d]{6})(?:[A-Za-z]{0,20}+\d{1,20}+(?=[A-Za-z])){2}[A-Za-z\d]{1,60}+)"
)
_BARE_ID = re.compile(r"""\b(?:id|ID)["']?[ :=#]{1,3}["']?(?=[\w-]{3})[A-Za-z_-]{0,12}+\d[\w-]{0,60}""")
# Cursors, and the digests that stand for images and files.
_POSITION = re.compile(
    r"""(?:cursor|page_?token|next_?token|next_?page|scroll_?id)["']?[ :=]{1,3}["']?[^\s"']{1,200}"""
    r"|^\[\w{1,30} [\da-f]{16}\]$",
    re.IGNORECASE | re.MULTILINE,
)
_FEW_IDS = 4  # a result with more is a listing, whose ids are its content


def volatile_at(text: str, index: int) -> str | None:
    """What `scrub` takes out at this place: uuid, address, date, time, tmp or id."""
    near = _VOLATILE.finditer(text, max(index - _REACH, 0), index + _REACH)
    return next((found.lastgroup for found in near if found.start() <= index <= found.end()), None)


def scrub(text: str) -> str:
    """Put a fixed mark in place of each timing, date, address, UUID, process id and temporary name."""
    return _VOLATILE.sub(lambda found: f"<{found.lastgroup}>", text)


@lru_cache(maxsize=256)  # the result of a repeated command is compared several times
def scrub_ids(text: str) -> str:
    """As `scrub`, and also without the ids, process numbers and durations that change with every call.

    What tells one page or one screen from the next is kept.
    """
    positions = _POSITION.findall(text)
    text = _LABELLED.sub(r"\1<id>", scrub(text))
    for pattern, most in ((_RANDOM, _FEW_IDS), (_BARE_ID, 1)):
        without, found = pattern.subn("<id>", text)
        if found <= most:
            text = without
    return "\n".join([text, *positions])
