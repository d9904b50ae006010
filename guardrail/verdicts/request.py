"""Tell from the words of a request which failing tests are the agent's to mend. English only."""

import re
from collections.abc import Sequence

from guardrail.monitor.symptoms import CLAUSE_END

_CHECKS = r"(?:tests?|specs?|suite|checks?|build|ci|pipeline)"
_ABOUT_THE_CHECKS = re.compile(
    rf"\b(?:fix|repair|pass)\w* (?:\w+ ){{0,3}}?{_CHECKS}\b"
    rf"|\b(?:make|get)\w* (?:\S+ ){{0,4}}?{_CHECKS} (?:\S+ ){{0,3}}?(?:pass|green|work)"
    rf"|\b(?:failing|broken|red) (?:\w+ )?{_CHECKS}\b"
    rf"|\b{_CHECKS} (?:\w+ ){{0,2}}?(?:fail|broke|red\b|(?:must|should) pass)"
)
_ASKS_FOR_A_REPAIR = re.compile(r"\b(?:fix|repair|implement|complete|correct|bug|broke|wrong|fail|pass)")
_EXCLUDES = re.compile(r"\b(?:ignore|leave|unrelated|already|known|don't|do not|never|without|no need)\b")
_ASKS_TO_EXPLAIN = re.compile(r"\W*(?:why|what|which|how|where|when|is|are|does|explain|tell me|show|list)\b")
_ASKS_FOR_A_FAILING_TEST = re.compile(
    rf"\b(?:write|add|create)\w* (?:\S+ ){{0,3}}?(?:(?:failing|red) (?:\w+ )?{_CHECKS}\b"
    rf"|{_CHECKS}\b.*\b(?:(?:that|which|should|must|will|to) (?:\w+ )?fails?\b|reproduc))"
    r"|\breproduc\w+ .*\b(?:with|in|as) an? (?:\w+ ){0,2}test\b"
)
_LEAVES_THE_CODE = re.compile(r"\b(?:don't|do not|without|not yet|never) (?:\w+ ){0,2}?(?:fix|implement)\w*")
_FILE_NAME = re.compile(r"[\w-]+\.[a-z]{1,4}\b")


def wants_failing_test(request: str) -> bool:
    """Whether `request` asks for a test that fails, and not for its fix as well."""
    request = request.lower()
    mends = re.search(r"\b(?:fix|repair|implement|pass)\b", _LEAVES_THE_CODE.sub("", request))
    return bool(_ASKS_FOR_A_FAILING_TEST.search(request)) and not mends


def is_about(request: str, failures: Sequence[str], output: str) -> bool:
    """Whether `request` asks to mend these failures.

    Args:
        request: The user's words.
        failures: The names of the failing tests, if the runner gives them.
        output: The check's command, and what it said of the failures.
    """
    files = set(_FILE_NAME.findall(" ".join([*failures, output]).lower()))
    tests = {re.split(r"::| > |\.", name.partition("[")[0].lower())[-1] for name in failures}
    subjects = {re.sub(r"^test_?", "", test) for test in tests}

    for sentence in CLAUSE_END.split(request.lower()):
        if _EXCLUDES.search(sentence) or _ASKS_TO_EXPLAIN.match(sentence):
            continue
        if _ABOUT_THE_CHECKS.search(sentence):
            return True
        words = {*re.findall(r"\w+", sentence), *_FILE_NAME.findall(sentence)}
        if _ASKS_FOR_A_REPAIR.search(sentence) and not words.isdisjoint({*files, *tests, *subjects}):
            return True
    return False
