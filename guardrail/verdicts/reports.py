"""Read single tests from runners' own reports: the hooks' lines, Jest's and Go's JSON, and JUnit XML."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any, get_args
from xml.etree import ElementTree

from guardrail.verdicts.console import go_build_error, plain
from guardrail.verdicts.results import Outcome, SuiteResults, Test

_DETAIL_LENGTH = 2000
_JEST_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed"}
_JUNIT_OUTCOMES: dict[str, Outcome] = {"skipped": "skipped", "error": "failed", "failure": "failed"}
_GO_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}


def read_hooks(report: bytes, read: Callable[[str], bytes | None]) -> tuple[SuiteResults, set[str]]:
    """The results in the report that `hooks` describes, and the runners that gave them.

    Args:
        report: The JSON lines.
        read: Returns another file in the report's folder.
    """
    results = SuiteResults()
    unfinished = Counter[str]()
    for line in _objects(report):
        if "json" in line:
            document = read(posixpath.basename(str(line["json"])))
            if found := document and _jest(document, str(line.get("root"))):
                results.extend(found)
                unfinished[str(line.get("begin"))] += 0
        elif "begin" in line:
            unfinished[str(line["begin"])] += 1
        elif "end" in line:
            unfinished[str(line["end"])] -= 1
        elif "unused" in line:
            results.unused[str(line["unused"])] = str(line.get("loaded"))
        elif line.get("outcome") in get_args(Outcome):
            faults = line["faults"] if isinstance(line.get("faults"), int) else 0
            detail = plain(str(line.get("detail", ""))).strip()
            results.add(
                str(line.get("name")), Test(line["outcome"], str(line.get("file", "")), detail, faults)
            )
    results.stopped = any(number > 0 for number in unfinished.values())
    return results, set(unfinished)


def _objects(lines: bytes) -> Iterator[dict[str, Any]]:
    """The last line is cut short if the runner was killed, and Go prints some errors as plain text."""
    for line in lines.decode(errors="replace").split("\n"):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict):
            yield value


def _jest(document: bytes, root: str) -> SuiteResults | None:
    """Vitest writes the same format."""
    results = SuiteResults()
    try:
        for suite in sorted(json.loads(document)["testResults"], key=lambda suite: suite["name"]):
            file = posixpath.relpath(suite["name"], root)
            cases = suite["assertionResults"]
            for case in cases:
                name = " > ".join(filter(None, [file, *case["ancestorTitles"], case["title"]]))
                outcome = _JEST_OUTCOMES.get(case["status"], "skipped")
                results.add(name, Test(outcome, file, _message("".join(case.get("failureMessages") or ()))))
            if suite["status"] == "failed" and all(case["status"] != "failed" for case in cases):
                results.add(file, Test("not_loaded", file, _message(suite.get("message") or "")))
    except (ValueError, LookupError, TypeError):
        return None
    return results


def _message(error: str) -> str:
    lines = (line.strip() for line in plain(error).splitlines())
    said = (line for line in lines if line and not line.startswith(("at ", "● Test suite failed")))
    return "\n".join(said)[:_DETAIL_LENGTH]


def read_go(report: bytes, output: str) -> SuiteResults | None:
    """The events of `go test -json`. The compiler's errors are among them, or in `output`."""
    results = SuiteResults()
    printed: dict[tuple[str, str], str] = defaultdict(str)
    running = set()
    events = list(_objects(report))
    output += "".join(str(event.get("Output")) for event in events if event.get("Action") == "build-output")
    for event in events:
        package = str(event.get("Package"))
        test = str(event.get("Test", ""))
        action = event.get("Action")
        if action == "output":
            text = str(event.get("Output")).lstrip(" ")
            if not text.startswith(("=== ", "--- ")):
                printed[package, test] = (printed[package, test] + text)[:_DETAIL_LENGTH]
        elif action == "run":
            running.add((package, test))
        elif action in _GO_OUTCOMES and test:
            running.discard((package, test))
            detail = printed[package, test].strip() if action != "pass" else ""
            results.add(f"{package} > {test}", Test(_GO_OUTCOMES[action], detail=detail))
        elif action == "fail" and not re.search("^FAIL$", printed[package, ""], re.MULTILINE):
            # It did not build, or died before its last test.
            panics = (text for (place, _), text in printed.items() if place == package and "panic: " in text)
            detail = next(panics, "") or go_build_error(package, output) or printed[package, ""]
            results.add(package, Test("not_loaded", detail=detail.strip()))
    broken = re.findall(r"(?m)^FAIL\t(\S+) \[\w+ failed\]$", report.decode(errors="replace") + output)
    results.tests |= {name: Test("not_loaded", detail=go_build_error(name, output)) for name in broken}
    return results if events or broken else None


def printed_xml(output: str) -> bytes:
    """The reports that a check printed, as one document."""
    if "</testsuite" not in output:
        return b""
    end = output.find(">", output.rfind("</testsuite")) + 1
    printed = re.sub(r"<\?xml[^<>]*>", "", output[output.find("<testsuite") : end])
    return f"<testsuites>{printed}</testsuites>".encode(errors="replace")


def read_junit(document: bytes, folder: str | None = None) -> SuiteResults | None:
    """With `folder`, it is bun's report from there, whose suites are files and then `describe` blocks."""
    try:
        root = ElementTree.fromstring(document)
    except (ElementTree.ParseError, LookupError, ValueError):
        return None
    if root.tag not in ("testsuite", "testsuites"):
        return None
    results = SuiteResults()
    waiting: list[tuple[ElementTree.Element, list[str]]] = [(root, [])]
    while waiting:
        suite, titles = waiting.pop()
        inner = reversed([*suite.findall("testsuites"), *suite.findall("testsuite")])
        waiting += [(each, [*titles, each.get("name", "")]) for each in inner]
        for case in suite.iterfind("testcase"):
            file = ""
            name = f"{case.get('classname') or suite.get('name', '')}.{case.get('name', '')}".lstrip(".")
            if folder is not None and titles:
                file = posixpath.normpath(posixpath.join(folder, titles[0]))
                name = " > ".join([file, *titles[1:], case.get("name", "")])
            test = Test("passed", file)
            for tag, outcome in _JUNIT_OUTCOMES.items():
                if (mark := case.find(tag)) is not None:
                    test = Test(outcome, file, (mark.get("message") or mark.text or "")[:_DETAIL_LENGTH])
            results.add(name, test)
    return results
