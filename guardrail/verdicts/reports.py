"""Read single tests from a runner: from its own report, or else from what it prints.

The reports are the hooks' lines, Jest's and Go's JSON, and JUnit XML.
To support another runner, write a function from its output to its results, and add it to READERS.
"""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, get_args
from xml.etree import ElementTree

from guardrail.verdicts.results import Outcome, SuiteResults, Test

_DETAIL_LENGTH = 2000
_JEST_OUTCOMES: dict[str, Outcome] = {"passed": "passed", "failed": "failed"}
_JUNIT_OUTCOMES: dict[str, Outcome] = {"skipped": "skipped", "error": "failed", "failure": "failed"}
_GO_OUTCOMES: dict[str, Outcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
LINE_LENGTH = 1000  # the rest of a line is not read, which keeps the patterns fast
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_TIME = re.compile(r"^\[?(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d:\d\d[\d.Z]*\]? ?", re.MULTILINE)
# As pnpm, Turborepo, Lerna, Yarn, concurrently and Compose mark the lines of each package.
_PREFIX = re.compile(r"(?:(\S+) [\w:-]+:|([@\w./-]+)(?::[\w:-]+)?:|\[([^\]]+)\]:?|(\S+) +\|)(?: |$)")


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
            if found := document and _jest_report(document, str(line.get("root"))):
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


def _jest_report(document: bytes, root: str) -> SuiteResults | None:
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
            detail = next(panics, "") or _go_error(package, output) or printed[package, ""]
            results.add(package, Test("not_loaded", detail=detail.strip()))
    broken = re.findall(r"(?m)^FAIL\t(\S+) \[\w+ failed\]$", report.decode(errors="replace") + output)
    results.tests |= {name: Test("not_loaded", detail=_go_error(name, output)) for name in broken}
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


# What runners print.


def plain(output: str) -> str:
    return "".join(f"{line[:LINE_LENGTH].rstrip()}\n" for line in _COLOUR.sub("", output).splitlines())


def read_console(text: str, known: Collection[str] = ()) -> SuiteResults | None:
    """The results in `plain` output, except those of the runners `known`. None if it shows no runner."""
    text = _TIME.sub("", text)
    streams = defaultdict(list)
    for line in text.splitlines():
        if prefix := _PREFIX.match(line):
            streams[f"{prefix[prefix.lastindex or 0]}: "].append(line[prefix.end() :])
    texts = {"": text} | {label: "\n".join([*lines, ""]) for label, lines in streams.items() if lines[1:]}

    whole = None
    for label, part in texts.items():
        for runner, read in READERS.items():
            if runner not in known and (found := read(part)):
                whole = whole or SuiteResults()
                whole.extend(found, label)
    return whole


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
    return "\n".join([line.strip() for line in text.splitlines() if line.strip()][:lines])


def _counted(results: SuiteResults, passed: int, skipped: int = 0) -> SuiteResults:
    """Add the tests that a runner counts and does not name."""
    results.unnamed = max(passed - len(results.passed_names), 0)
    for number in range(len(results.skipped), min(skipped, 10_000)):
        results.add(f"skipped test {number + 1}", Test("skipped"))
    return results


def _pytest(text: str) -> SuiteResults | None:
    # What tests print may look like results.
    text = re.sub(r"(?m)^-+ Captured .+ -+\n(?:(?![_=]+ .+ [_=]+$).*\n)*", "", text)
    summaries = _find(r"^=* ?(?:\d+ [a-z ]+,? |no tests ran )+in [\d.]+ ?s(?:econds)?\b.*", text)
    marks = "".join(found[1] for found in _find(r"^(?:\S+ )?([.FEsxXu,-]+) +\[ *\d+%\]$", text))
    if not (summaries or marks or _find("^=+ short test summary info ", text)):  # -qq prints no totals
        return None
    details = {
        heading[1]: _brief("\n".join(line[1] for line in _find(r"^E +(.*)", body)))
        for heading, body in _sections(r"^_+ (?:ERROR (?:at \w+ of|collecting) )?(\S.*?[^_]) _+$", text)
    }
    test = r"(?P<name>[^\s:][^:\n]*?(?:::[^\s\[]+(?:\[.*?\])?)?)"
    outcome = r"(?P<word>PASSED|FAILED|ERROR|SUBFAILED.*?[)\]](?= \S+::))"
    summary_line = rf"^(?:\[gw\d+\] \[.{{4}}\] )?{outcome} {test}(?: - (?P<error>.*))?$"
    verbose_line = r"^(?P<name>\S+::.+?) (?P<word>PASSED|FAILED|ERROR)(?P<error>)(?: +\[.+\])?$"

    results = SuiteResults(stopped=bool(_find(r"^!+ (?:stopping after|Interrupted|.*Exit: )", text)))
    named_as_passed = set()
    for line in _find(verbose_line, text) + _find(summary_line, text):
        name = line["name"]
        in_file = name.partition("::")[2].replace("::", ".")
        error = details.get(in_file or name) or _brief(line["error"] or "")
        if line["word"] == "PASSED":
            named_as_passed.add(name)
            results.tests.setdefault(name, Test("passed"))
        elif in_file:
            results.tests[name] = Test("failed", detail=error)
        elif " " not in name or name.endswith(".py"):  # anything else is a line of some log
            results.tests[name] = Test("not_loaded", detail=error)
    if not results.errors:  # the list of failures is switched off, so only their headings name them
        results.tests |= {name: Test("failed", detail=error) for name, error in details.items() if error}
    for line in _find(r"^SKIPPED \[\d+\] ([^:\n]+):\d+: (.*)", text):
        results.add(f"{line[1]}::skipped", Test("skipped", detail=line[2]))
    passed = marks.count(".")
    skipped = marks.count("s")
    if summaries:
        passed = _count("passed", summaries)
        skipped = _count("skipped", summaries)
    passed -= len(named_as_passed & results.failed.keys())  # these failed in a subtest or a teardown
    return _counted(results, passed, skipped)


def _unittest(text: str) -> SuiteResults | None:
    """Also Django's runner, which extends unittest's."""
    summaries = _find(r"^Ran (\d+) tests? in [\d.]+s\n\n(?:.*\n){0,50}?(?:OK|FAILED|NO TESTS RAN)(.*)", text)
    if not summaries:
        return None
    results = SuiteResults()
    for heading, body in _sections(r"^={70}\n(?:FAIL|ERROR): (\S+) \((\S+)\)", text):
        method = heading[1]
        place = heading[2].removesuffix(f".{method}")
        traceback = body.partition(f"\n{'-' * 70}\nRan ")[0].rpartition('\n  File "')[2]
        error = _brief(re.sub(r"\A.*\n(?: .*\n)*", "", traceback))
        if place.endswith("_FailedTest"):
            results.tests[method] = Test("not_loaded", detail=error)
        elif method in ("setUpClass", "setUpModule"):
            results.tests[place] = Test("not_loaded", detail=error)
        elif method not in ("tearDownClass", "tearDownModule"):  # their tests have run
            results.tests.setdefault(f"{place}.{method}", Test("failed", detail=error))

    def total(word: str) -> int:
        return sum(int(number) for line in summaries for number in re.findall(rf"{word}=(\d+)", line[2]))

    import_errors = len(_find(r"^ERROR: \S+ \(unittest\.loader\._FailedTest", text))  # these count as run
    others = total("skipped") + total("expected failures") + total("unexpected successes") + import_errors
    return _counted(
        results, sum(int(line[1]) for line in summaries) - len(results.failed) - others, total("skipped")
    )


def _jest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^Tests: +(?:.*, )?\d+ total$", text)):
        return None
    results = SuiteResults(stopped=bool(_find(r"^Test Suites: .* \d+ of \d+ total$", text)))
    for file, report in _sections(r"^ ?(PASS|FAIL) +(?:\./)?(.+?)(?: \([\d.]+ m?s.*\))?$", text):
        for title, body in _sections(r"^  ● (.+)", report):
            if title[1] == "Test suite failed to run":
                results.tests[file[2]] = Test("not_loaded", detail=_brief(body, 2))
            elif file[1] == "FAIL" and title[1] != "Console":
                name = f"{file[2]} > {title[1].replace(' › ', ' > ')}"
                results.tests.setdefault(name, Test("failed", detail=_brief(body)))
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _vitest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ +Tests  (?:\d+ .*\(\d+\)|no tests)$", text)):
        return None
    results = SuiteResults()
    suites = "".join(body for title, body in _sections(r"^⎯+ Failed (\w+)", text) if title[1] == "Suites")
    # Tests with the same error are listed together, above one copy of it.
    for group in _find(r"((?:^ FAIL  .+\n)+)(.*)", text):
        for line in group[1].splitlines():
            name = re.sub(r" \[ .+ \]$", "", line.removeprefix(" FAIL  "))
            outcome: Outcome = "not_loaded" if f"{line}\n" in suites else "failed"
            results.tests[name] = Test(outcome, detail=group[2])
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _mocha(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^  \d+ passing \(\S+\)\n(?:  \d+ (?:pending|failing)\n)*", text)):
        return None
    results = SuiteResults()
    for _, report in _sections(r"^  \d+ failing$", text):
        for title, body in _sections(r"^  \d+\) ((?:.+\n){0,12}?.+):$", report.partition(" passing (")[0]):
            name = " > ".join(line.strip() for line in title[1].splitlines())
            results.add(name, Test("failed", detail=_brief(body)))
    return _counted(results, _count("passing", summaries), _count("pending", summaries))


def _node_spec(text: str) -> SuiteResults | None:
    """node:test's `spec` reporter, its default from Node 23 on."""
    if not (summaries := _find(r"^ℹ pass (\d+)$", text)):
        return None
    results = SuiteResults()
    for _, report in _sections(r"^✖ failing tests:$", text):
        for title, body in _sections(r"^(?:test at (.+):\d+:\d+\n)?✖ (.+?) \([\d.]+ms\)$", report):
            results.add(" > ".join(filter(None, title.groups())), Test("failed", detail=_brief(body, 2)))
    return _counted(results, sum(int(line[1]) for line in summaries))


def _uvu(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^  Total: +(\d+)\n  Passed: +(\d+)\n  Skipped: +(\d+)$", text)):
        return None
    results = SuiteResults()
    for title, body in _sections(r'^ +FAIL +(?:(.+?) +)?"(.+)"$', text):
        results.add(" > ".join(filter(None, title.groups())), Test("failed", detail=_brief(body, 1)))
    return _counted(results, sum(int(line[2]) for line in summaries), sum(int(line[3]) for line in summaries))


def _bun(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ *\d+ pass\n(?: *\d+ \w.*\n){1,7}Ran \d+ tests? across", text)):
        return None
    results = SuiteResults(stopped="Bailed out after" in text)
    listing = re.sub(r"(?ms)^\d+ tests? (?:failed|skipped|todo):$.*?^ *\d+ pass$", "", text)
    for file, report in _sections(r"^(?:::group::)?(\S+\.[cm]?[jt]sx?):$", listing):
        begin = 0
        for line in _find(r"^\((pass|fail|skip)\) (.+?)(?: \[[\d.]+m?s\])?$", report):
            error = report[begin : line.start()].partition("error: ")[2]
            results.add(f"{file[1]} > {line[2]}", Test(_OUTCOMES[line[1]], detail=_brief(error)))
            begin = line.end()
        if "# Unhandled error between tests" in report:
            results.add(file[1], Test("not_loaded", detail=_brief(report.partition("error: ")[2], 1)))
    return _counted(results, _count("pass\n", summaries))


def _tap(text: str) -> SuiteResults | None:
    """Subtests are indented, and come before the line of their parent. tape names its tests in comments."""
    lines = _find(r"^( *)(?:(not ok|ok)(?: \d+| -|$)(?: -)? ?(.*)|# ?(?:Subtest: )?(.+)|1\.\.(\d+).*)$", text)
    plans = [int(line[5]) for line in lines if line[5] and not line[1]]
    if not (_find(r"^TAP version \d+$", text) or (plans and any(line[2] for line in lines))):
        return None
    finished = sum(1 for line in lines if line[2] and not line[1])
    results = SuiteResults(stopped=not plans or finished < sum(plans) or bool(_find(r"^ *Bail out!", text)))
    uses_headings = not _find(r"^ *(?:not ok|ok) \d+ - ", text)
    heading = ""
    waiting: list[tuple[int, str, Test]] = []  # each with its depth, until its parents are known
    ends = [line.start() for line in lines[1:]] + [len(text)]
    for line, end in zip(lines, ends, strict=False):
        if line[4] and uses_headings:
            heading = f"{line[4]} > "
        if not line[2]:
            continue
        title, *directive = re.split(r"(?i)(?:^|\s)# *(?:skip|todo)\S*", line[3], maxsplit=1)
        title = re.sub(r" # time=\S+$| {$", "", title).strip() or "ok"
        outcome = "skipped" if directive else _OUTCOMES[line[2]]
        block = text[line.end() : min(end, line.end() + 10 * LINE_LENGTH)]
        said = _find(r"^ *(?:error|message|expected|actual|found|wanted): +(?:[|>]-?\n)?(.+)", block)
        detail = "\n".join(each[0].strip() for each in said[:3])
        if directive:
            detail = directive[0].strip()

        depth = len(line[1])
        children = []
        while waiting and waiting[-1][0] > depth:
            children.append(waiting.pop())
        waiting += [(depth, f"{title} > {name}", test) for _, name, test in reversed(children)]
        is_explained = outcome != "failed" or any(test.outcome == "failed" for *_, test in children)
        if not (children and is_explained):
            waiting.append((depth, heading + title, Test(outcome, detail=detail)))
    for _, name, test in waiting:
        results.add(name, test)
    return results


def _go(text: str) -> SuiteResults | None:
    packages = _find(r"^(?:ok  |FAIL)\t(\S+)(?:\t(?:[\d.]+s|\(cached\)).*| \[(\w+ failed)\])$", text)
    if not packages:
        return None
    results = SuiteResults()
    begin = 0
    for package in packages:  # a package's name follows its tests
        report = text[begin : package.start()]
        begin = package.end()
        logs = {heading[1]: body for heading, body in _sections(r"^=== \w+ +(\S+)\n", report)}  # with -v
        for heading, body in _sections(r"^ *--- (PASS|FAIL|SKIP): (\S+) \(.*\n", report):
            said = _find(r"^(?: +(?! |--- )|panic: ).+", logs.get(heading[2], body))
            detail = ""
            if heading[1] != "PASS":
                detail = _brief("\n".join(line[0] for line in said))
            results.add(f"{package[1]} > {heading[2]}", Test(_OUTCOMES[heading[1].lower()], detail=detail))
        if package[2]:
            results.add(package[1], Test("not_loaded", detail=_go_error(package[1], text) or package[2]))
        elif package[0].startswith("FAIL") and not _find("^FAIL$", report):  # it died before its last test
            panics = _find(r"^panic: .+", report)
            detail = panics[0][0] if panics else report[-240:]
            results.add(package[1], Test("not_loaded", detail=detail))
    if "=== RUN" not in text:  # without -v, all that is known is which packages pass
        results.unnamed = sum(package[0].startswith("ok") for package in packages)
    return results


def _go_error(package: str, text: str) -> str:
    errors = _find(rf"^# {re.escape(package)}\b.*\n(.+)", text) or _find(r"^(\S+\.go:.+)", text)
    return errors[0][1] if errors else ""


def _cargo(text: str) -> SuiteResults | None:
    summaries = _find(r"^test result: \w+\. \d+ passed;.*", text)
    started = _find(r"^running \d+ tests?$", text)
    if not (summaries or started) or _find(r"^ +Starting \d+ tests? across", text):  # nextest quotes these
        return None
    # Without --no-fail-fast, Cargo ends at the first target that fails, and lists none.
    fails_fast = "error: test failed" in text and not _find(r"^error: \d+ targets? failed", text)
    results = SuiteResults(stopped=fails_fast or len(summaries) < len(started))
    # With -q no target is named, so all of the output is one section.
    for target, report in _sections(r"\A|^ +(?:Running (?:.*/)?([^/\s]+)-\w+\)?|Doc-tests .+)$", "\n" + text):
        prefix = f"{target[1]} > " if target[1] else ""
        report = re.sub(r" \(line \d+\)", "", report)  # a doc test's line moves with any edit
        for line in _find(
            r"^test (.+?)(?: - should panic| - compile(?: fail)?)? \.\.\. (ok|ignored)\b,? ?(.*)", report
        ):
            results.add(prefix + line[1], Test(_OUTCOMES[line[2]], detail=line[3]))
        errors = {title[1]: body for title, body in _sections(r"^---- (.+) stdout ----\n", report)}
        for listing in _find(r"^failures:\n((?:    .+\n)+)", report):
            for name in map(str.strip, listing[1].splitlines()):
                results.add(prefix + name, Test("failed", detail=_panic(errors.get(name, ""))))
    return _counted(results, _count("passed", summaries), _count("ignored", summaries))


def _nextest(text: str) -> SuiteResults | None:
    if not (summaries := _find(r"^ +Summary \[.*\] (\d+/)?\d+ tests? run: .*", text)):
        return None
    results = SuiteResults(stopped=any(line[1] for line in summaries))
    status = r"^ +(?:TRY \d+ )?(PASS|LEAK|FAIL|TIMEOUT|ABORT|SIG\w+) \[.*?\] (?:\([^)]*\) )?(\S+) (.+)$"
    for line, body in _sections(status, text[: summaries[-1].start()]):
        outcome: Outcome = "passed" if line[1] in ("PASS", "LEAK") else "failed"
        results.tests[f"{line[2]} > {line[3].strip()}"] = Test(outcome, detail=_panic(body))
    return _counted(results, _count("passed", summaries), _count("skipped", summaries))


def _panic(text: str) -> str:
    error = re.split(r"\n *(?:stack backtrace:|note: |failures:)", text.split("panicked at ")[-1])[0]
    return _brief(error, 4)


_OUTCOMES: dict[str, Outcome] = {
    "pass": "passed",
    "ok": "passed",
    "fail": "failed",
    "not ok": "failed",
    "skip": "skipped",
    "ignored": "skipped",
}
READERS: dict[str, Callable[[str], SuiteResults | None]] = {
    "pytest": _pytest,
    "unittest": _unittest,
    "jest": _jest,
    "vitest": _vitest,
    "mocha": _mocha,
    "node": _node_spec,
    "tap": _tap,
    "uvu": _uvu,
    "bun": _bun,
    "go": _go,
    "cargo": _cargo,
    "nextest": _nextest,
}
