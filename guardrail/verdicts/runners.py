"""Read the results of single tests from what test runners print, and from JUnit XML.

To support another runner, write a function from the output to its results, and add it to READERS.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from xml.etree import ElementTree

from guardrail.util.text import shorten
from guardrail.verdicts.results import SuiteResults, combined

ERROR_LENGTH = 240
LINE_LENGTH = 1000  # the rest of a line is not read, which keeps the patterns fast
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read_results(code: int | None, output: str, reports: Iterable[bytes] = ()) -> SuiteResults:
    """The results of a check, from its exit `code`, its `output`, and the XML `reports` that it wrote."""
    output = _COLOUR.sub("", output)
    text = "".join(f"{line[:LINE_LENGTH].rstrip()}\n" for line in output.splitlines())
    results = combined(
        list(filter(None, map(_junit, reports)))
        or list(filter(None, (read(text) for read in READERS)))
        or filter(None, [_junit(_printed_xml(output))])
    )
    lines = [shorten(line, ERROR_LENGTH) for line in text.splitlines()[-40:] if line]
    results.code, results.output = code, "\n".join(lines[-8:])
    return results


def _find(pattern: str, text: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, text, re.MULTILINE))


def _sections(heading: str, text: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each heading, with the text between it and the next."""
    headings = _find(heading, text)
    ends = [found.start() for found in headings[1:]] + [len(text)]
    return ((found, text[found.end() : end]) for found, end in zip(headings, ends, strict=False))


def _count(word: str, summaries: Iterable[re.Match[str]]) -> int:
    """The sum of the numbers before a word, as in `3 passed`."""
    return sum(int(number) for line in summaries for number in re.findall(rf"(\d+) (?:{word})", line[0]))


def _brief(text: str, lines: int = 3) -> str:
    return shorten(" ".join([line for line in text.splitlines() if line.strip()][:lines]), ERROR_LENGTH)


def _all_named(names: list[str], passed: int) -> list[str] | None:
    return names if len(names) >= passed else None


def _pytest(text: str) -> SuiteResults | None:
    # What tests print may look like results.
    text = re.sub(r"(?m)^-+ Captured .+ -+\n(?:(?![_=]+ .+ [_=]+$).*\n)*", "", text)
    summaries = _find(r"^=* ?(?:\d+ [a-z ]+,? |no tests ran )+in [\d.]+ ?s(?:econds)?\b.*", text)
    marks = "".join(found[1] for found in _find(r"^(?:\S+ )?([.FEsxXu,-]+) +\[ *\d+%\]$", text))
    if not (summaries or marks or " short test summary info " in text):  # -qq prints no totals
        return None
    details = {
        heading[1]: _brief("\n".join(line[1] for line in _find(r"^E +(.*)", body)))
        for heading, body in _sections(r"^_+ (?:ERROR (?:at \w+ of|collecting) )?(\S.*?[^_]) _+$", text)
    }
    test = r"(?P<name>[^\s:][^:\n]*?(?:::[^\s\[]+(?:\[.*?\])?)?)"
    outcome = r"(?P<word>PASSED|FAILED|ERROR|SUBFAILED.*?[)\]](?= \S+::))"
    summary_line = rf"^(?:\[gw\d+\] \[.{{4}}\] )?{outcome} {test}(?: - (?P<error>.*))?$"
    verbose_line = r"^(?P<name>\S+::.+?) (?P<word>PASSED|FAILED|ERROR)(?P<error>)(?: +\[.+\])?$"
    results, names = SuiteResults(), set()
    for line in _find(verbose_line, text) + _find(summary_line, text):
        name = line["name"]
        in_file = name.partition("::")[2].replace("::", ".")
        error = details.get(in_file or name) or _brief(line["error"] or "")
        if line["word"] == "PASSED":
            names.add(name)
        elif in_file:
            results.failed[name] = error
        elif " " not in name or name.endswith(".py"):  # anything else is a line of some log
            results.not_loaded[name] = error
    if not results.errors:  # the list of failures is switched off, so only their headings name them
        results.failed = {name: error for name, error in details.items() if error}
    passed = _count("passed", summaries) if summaries else marks.count(".") or len(names)
    results.passed = passed - len(names & results.failed.keys())  # these failed in a subtest or a teardown
    results.passed_names = _all_named(sorted(names - results.failed.keys()), results.passed)
    results.skipped = _count("skipped", summaries) if summaries else marks.count("s")
    return results


def _unittest(text: str) -> SuiteResults | None:
    """Also Django's runner, which extends unittest's."""
    summaries = _find(r"^Ran (\d+) tests? in [\d.]+s\n\n(?:.*\n){0,50}?(?:OK|FAILED|NO TESTS RAN)(.*)", text)
    if not summaries:
        return None
    results = SuiteResults()
    for heading, body in _sections(r"^={70}\n(?:FAIL|ERROR): (\S+) \((\S+)\)", text):
        method, place = heading[1], heading[2].removesuffix(f".{heading[1]}")
        traceback = body.partition(f"\n{'-' * 70}\nRan ")[0].rpartition('\n  File "')[2]
        error = _brief(re.sub(r"\A.*\n(?: .*\n)*", "", traceback))
        if place.endswith("_FailedTest"):
            results.not_loaded[method] = error
        elif method in ("setUpClass", "setUpModule"):
            results.not_loaded[place] = error
        elif method not in ("tearDownClass", "tearDownModule"):  # their tests have run
            results.failed.setdefault(f"{place}.{method}", error)

    def total(word: str) -> int:
        return sum(int(number) for line in summaries for number in re.findall(rf"{word}=(\d+)", line[2]))

    import_errors = len(_find(r"^ERROR: \S+ \(unittest\.loader\._FailedTest", text))  # these count as run
    results.skipped = total("skipped")
    others = results.skipped + total("expected failures") + total("unexpected successes") + import_errors
    results.passed = max(sum(int(line[1]) for line in summaries) - len(results.failed) - others, 0)
    return results


def _jest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^Tests: +(?:.*, )?\d+ total$", text)):
        return None
    results = SuiteResults(passed=_count("passed", summaries), skipped=_count("skipped", summaries))
    for file, report in _sections(r"^ ?(PASS|FAIL) +(?:\./)?(.+?)(?: \([\d.]+ m?s.*\))?$", text):
        for title, body in _sections(r"^  ● (.+)", report):
            if title[1] == "Test suite failed to run":
                results.not_loaded[file[2]] = _brief(body, 2)
            elif file[1] == "FAIL" and title[1] != "Console":
                results.failed.setdefault(f"{file[2]} > {title[1].replace(' › ', ' > ')}", _brief(body))
    return results


def _vitest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ +Tests  (?:\d+ .*\(\d+\)|no tests)$", text)):
        return None
    results = SuiteResults(passed=_count("passed", summaries), skipped=_count("skipped", summaries))
    suites = "".join(body for title, body in _sections(r"^⎯+ Failed (\w+)", text) if title[1] == "Suites")
    # Tests with the same error are listed together, above one copy of it.
    for group in _find(r"((?:^ FAIL  .+\n)+)(.*)", text):
        for line in group[1].splitlines():
            errors = results.not_loaded if f"{line}\n" in suites else results.failed
            errors[re.sub(r" \[ .+ \]$", "", line.removeprefix(" FAIL  "))] = _brief(group[2])
    return results


def _go(text: str) -> SuiteResults | None:
    packages = _find(r"^(?:ok  |FAIL)\t(\S+)(?:\t(?:[\d.]+s|\(cached\)).*| \[(\w+ failed)\])$", text)
    if not packages:
        return None
    results, names, begin = SuiteResults(), [], 0
    for package in packages:  # a package's name follows its tests
        report, begin = text[begin : package.start()], package.end()
        logs = {heading[1]: body for heading, body in _sections(r"^=== \w+ +(\S+)\n", report)}  # with -v
        for heading, body in _sections(r"^ *--- (PASS|FAIL|SKIP): (\S+) \(.*\n", report):
            name = f"{package[1]} > {heading[2]}"
            if heading[1] == "PASS":
                names.append(name)
            elif heading[1] == "SKIP":
                results.skipped += 1
            else:
                said = _find(r"^(?: +(?! |--- )|panic: ).+", logs.get(heading[2], body))
                results.failed[name] = _brief("\n".join(line[0] for line in said))
        if package[2]:
            errors = _find(rf"^# {re.escape(package[1])}\b.*\n(.+)", text) or _find(r"^(\S+\.go:.+)", text)
            results.not_loaded[package[1]] = _brief(errors[0][1]) if errors else package[2]
        elif package[0].startswith("FAIL") and not _find("^FAIL$", report):  # it died before its last test
            panics = _find(r"^panic: .+", report)
            results.not_loaded[package[1]] = _brief(panics[0][0] if panics else report[-ERROR_LENGTH:])
    if "=== RUN" in text:
        results.passed, results.passed_names = len(names), names
    return results


def _cargo(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^test result: \w+\. \d+ passed;.*", text)):
        return None
    results, names = SuiteResults(skipped=_count("ignored", summaries)), []
    # With -q no target is named, so all of the output is one section.
    for target, report in _sections(r"\A|^ +(?:Running (?:.*/)?([^/\s]+)-\w+\)?|Doc-tests .+)$", "\n" + text):
        prefix = f"{target[1]} > " if target[1] else ""
        report = re.sub(r" \(line \d+\)", "", report)  # a doc test's line moves with any edit
        for line in _find(r"^test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. ok$", report):
            names.append(prefix + line[1])
        errors = {title[1]: body for title, body in _sections(r"^---- (.+) stdout ----\n", report)}
        for listing in _find(r"^failures:\n((?:    .+\n)+)", report):
            for name in map(str.strip, listing[1].splitlines()):
                error = re.split(r"\n(?:stack backtrace:|note: |failures:)", errors.get(name, ""))[0]
                results.failed[prefix + name] = _brief(error.split("panicked at ")[-1], 4)
    results.passed = _count("passed", summaries)
    results.passed_names = _all_named(names, results.passed)
    return results


def _printed_xml(output: str) -> bytes:
    """The reports that a check printed, as one document."""
    end = output.find(">", output.rfind("</testsuite")) + 1
    printed = re.sub(r"<\?xml[^<>]*>", "", output[output.find("<testsuite") : end])
    return f"<testsuites>{printed}</testsuites>".encode(errors="replace") if "</testsuite" in printed else b""


def _junit(document: bytes) -> SuiteResults | None:
    root = None
    with suppress(ElementTree.ParseError, LookupError, ValueError):
        root = ElementTree.fromstring(document)
    if root is None or root.tag not in ("testsuite", "testsuites"):
        return None
    results, names = SuiteResults(), []
    for suite in root.iter():
        for case in suite.iterfind("testcase"):
            name = f"{case.get('classname') or suite.get('name', '')}.{case.get('name', '')}".lstrip(".")
            if faults := case.findall("failure") + case.findall("error"):
                results.failed[name] = _brief(faults[0].get("message") or faults[0].text or "")
            elif case.find("skipped") is not None:
                results.skipped += 1
            else:
                names.append(name)
    results.passed_names = [name for name in names if name not in results.failed]
    results.passed = len(results.passed_names)
    return results


READERS: tuple[Callable[[str], SuiteResults | None], ...] = (_pytest, _unittest, _jest, _vitest, _go, _cargo)
