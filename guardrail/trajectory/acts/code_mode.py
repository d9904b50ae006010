"""The tool calls in a JavaScript snippet, which is how Codex's `exec` tool makes all of them."""

import re
from collections.abc import Iterator
from typing import Any

from guardrail.trajectory.acts.results import unescape

_TEXT = re.compile(
    r"""`(?:[^`\\]++|\\.)*+`?|"(?:[^"\\\n]++|\\.)*+"?|'(?:[^'\\\n]++|\\.)*+'?|//[^\n]*+|§""", re.DOTALL
)
_VALUE = r"(?:String\.raw)?(§\d++|[\w$]++)\s{0,40}+"
_CALL = re.compile(
    rf"\btools(?:\.(\w++)|\[(§\d++)\])\s{{0,9}}+\(\s{{0,40}}+(?:(\{{[^{{}}]{{0,500}}+)|{_VALUE}\))?"
)
_PROPERTY = re.compile(rf"(?<![\w$§])(§\d++|\w++)\s{{0,40}}+(?::\s{{0,40}}+{_VALUE})?(?=[,}}]|$)")
_ASSIGNED = re.compile(rf"(?<![\w$])([\w$]++)\s{{0,9}}+=\s{{0,40}}+{_VALUE}(?![\w$]*+[+.(\[])")
_LISTED = re.compile(r"(?:[\[,]|\bcmd:)\s{0,40}+(§\d++)\s{0,40}+(?=[\],}])")


class Snippet:
    """The snippet is not run or parsed. Each string becomes §n, so that no text is taken for code."""

    def __init__(self, source: str):
        self._strings: dict[str, str] = {}
        self._code = _TEXT.sub(self._put_aside, source)
        self._variables: dict[str, str] = {}

    def calls(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each tool with those of its arguments that are plain text, or variables that hold plain text."""
        done = 0
        for call in _CALL.finditer(self._code):
            self._variables.update(_ASSIGNED.findall(self._code, done, call.start()))
            done = call.start()
            name, quoted_name, fields, only = call.groups()
            given = {"input": only} if only else {}
            for key, value in _PROPERTY.findall(fields or ""):
                given[self._strings.get(key, key)] = value or key
            texts = {key: self._strings.get(self._variables.get(word, word)) for key, word in given.items()}
            known = {key: text for key, text in texts.items() if text is not None}
            yield name or self._strings.get(quoted_name, ""), known

    def listed_strings(self) -> list[str]:
        """The strings in its arrays, from which a script that loops takes its commands or a patch's lines."""
        return [self._strings.get(mark, "") for mark in _LISTED.findall(self._code)]

    def _put_aside(self, found: re.Match[str]) -> str:
        if found[0][0] in "/§":
            return ""
        raw = found.string.endswith("String.raw", 0, found.start())
        mark = f"§{len(self._strings)}"
        self._strings[mark] = found[0][1:-1] if raw else unescape(found[0][1:-1])
        return mark
