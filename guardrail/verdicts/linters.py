"""Type checkers and linters as verifiers. Only a finding that is new since the start counts."""

import os
import posixpath
import re
import shlex
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path

from guardrail.attempts import Attempt, Context, Result
from guardrail.errors import Held
from guardrail.trajectory.verdict import CHECK_SIGNALS, Status
from guardrail.util.redaction import Redactor
from guardrail.util.text import count, first_few, quote, shorten
from guardrail.util.threads import in_background
from guardrail.verdicts.linter_tools import (
    CLIPPY,
    MYPY,
    Finding,
    Tool,
    declared_commands,
    with_report,
)
from guardrail.verdicts.places import Folder, Place, open_place
from guardrail.verdicts.projects import MANIFESTS, Files, Member, find_members, from_root
from guardrail.verdicts.static import package_to_install
from guardrail.workspace import CannotCheck, Ran
from guardrail.workspace.copies import ToolCaches

Settings = Mapping[str, str | None]  # the text that each file is to have, or None to remove it

FINDINGS_IN_A_NOTE = 12
# A type checker is several times quicker on the work with the cache from its run on the start. The changed
# files get a new time, since mypy misses an edit of the same size in the same second.
_SAVE_CACHE = '[ "$(du -sm "$cache" | cut -f1)" -lt 200 ] && tar -cf "$cache.tar" -C "$cache" .'
_LOAD_CACHE = 'xargs -0 touch -c -- <"$cache.changed" && tar -xf "$cache.tar" -C "$cache"'
_CARGO_LINTS = re.compile(r"(?ms)^\[(?:workspace\.)?lints\b.*?(?=^\[|\Z)")


@dataclass(frozen=True)
class Linted:
    """What one run of a tool found."""

    findings: tuple[Finding, ...] = ()  # their paths are from the project's root
    problem: str | None = None  # why it did not read all the files


@dataclass(frozen=True)
class Linter:
    """A verifier that runs `command` in `member`. After `context`, its fields are a `LintCommand`'s."""

    context: Context
    name: str
    command: str
    tool: Tool
    member: Member
    optional: bool
    takes_new_members: bool
    _places: list[Place] = field(default_factory=list)
    _caches: dict[str, Path] = field(default_factory=dict)  # as its run on the start left them
    _closed: threading.Event = field(default_factory=threading.Event)

    @property
    def label(self) -> str:
        if self.optional:
            return self.name
        return self.tool.name

    def __call__(self, work: Attempt, start: Attempt) -> Result:
        began = time.monotonic()
        self._closed.clear()  # the run may only have been suspended
        changed = list(work.changed_files(start) or ())
        if not changed:  # an answer to a question does not wait for the start's result
            return replace(self.result([], [], []), status="unchanged", summary="")
        known = self.context.cache.get(self._key(start), Linted)
        if self.optional and known and known.problem and not known.findings:
            return self._unchecked(known.problem)  # nothing could be compared, so no answer waits for it

        old_files = Files.of_attempt(start)
        files = Files.of_attempt(work)
        settings = self._start_settings(changed, old_files, files)
        added: list[Finding] = []
        if not (settings or any(path.endswith(self.tool.suffixes) for path in changed)):
            before = now = self.at_start(start)
        else:
            now = self.read(work, start, changed, settings)
            added = list(self._in_new_members(work, start, changed, old_files, files))
            now = replace(
                now, findings=(*now.findings, *(each for each in added if each not in now.findings))
            )
            before = self.at_start(start)
        new, old, fixed = compare(before.findings, now.findings, old_files, files)
        if settings and any(each.code in self.tool.setup_codes for each in new):
            still_found = self.read(work, start, changed, {}).findings
            new = [each for each in new if each.code not in self.tool.setup_codes or each in still_found]

        # A package that is not installed leaves the types of a whole file unknown.
        root = self.context.files.root
        lacks = partial(package_to_install, members=[self.member], old=old_files, new=files, root=root)
        lacking = {each.path: package for each in new if (package := lacks(each.message))}
        new = [each for each in new if each.path not in lacking]
        if lacking and not new:
            reason = f"{self.label} lacks {quote(min(lacking.values()))}. Install it first."
            return replace(self._unchecked(reason), reason=reason, skipped=False)

        # If the tool stopped early at the start, what it finds now may have been there all along.
        problem = before.problem if new else now.problem
        result = self._unchecked(problem) if problem else self.result(new, old, fixed)
        if any(each in added for each in new):  # its own command and folder would mislead
            whole = replace(self, name=self.tool.name, command=self.tool.name)
            result = replace(whole.result(new, old, fixed), name=self.name)
        return replace(result, seconds=time.monotonic() - began)

    def at_start(self, start: Attempt) -> Linted:
        return self.context.cache.once(self._key(start), Linted, partial(self.read, start, start, [], {}))

    def begin(self, start: Attempt) -> None:
        """Read the start while the agent works, unless that could get in the agent's way."""
        if self.context.checks_locally(self.context.files.where):
            in_background(partial(self.at_start, start), Exception)

    def close(self) -> None:
        self._closed.set()
        while self._places:
            self._places.pop().cancel()

    def _in_new_members(
        self, work: Attempt, start: Attempt, changed: Sequence[str], old_files: Files, files: Files
    ) -> Iterator[Finding]:
        """The findings in packages that the start lacks, and that no linter was made for."""
        if not self.takes_new_members:
            return
        manifests = [path for path in changed if posixpath.basename(path) in MANIFESTS[self.tool.kind]]
        folders = {posixpath.dirname(path) for path in manifests if _is_in_new_package(path, old_files)}
        if not folders:
            return
        # Code that has moved there brings its old findings, which another linter may have seen.
        old_lines = {line.strip() for path in changed for line in old_files.text(path).split("\n")}
        members = find_members(files, self.context.files.where, self.context.files.original)
        for member, tool, command in declared_commands(files, members):
            if tool is self.tool and member.folder in folders:
                linter = replace(self, name=member.folder, command=command, member=member, _caches={})
                found = linter.read(work, start, changed, {}).findings
                if all(each.code not in tool.setup_codes for each in found):  # else it is not installed yet
                    own = (each for each in found if each.line and member.holds(each.path))
                    yield from (each for each in own if _line_of(each, files) not in old_lines)

    def _key(self, start: Attempt) -> str:
        return f"linter {self.name} {self.command} {start.snapshot}"

    def _start_settings(self, changed: Sequence[str], old_files: Files, files: Files) -> Settings:
        """The changed files of settings, each with its text at the start, so that silencing hides nothing."""
        settings: dict[str, str | None] = {}
        patterns = [f"*/{name}" for name in (*self.tool.settings, *self.tool.shared_settings)]
        for path in changed:
            if self.tool is CLIPPY and posixpath.basename(path) == "Cargo.toml" and path in files.paths:
                # The rest of this file is needed for the build.
                old_lints = "\n".join(_CARGO_LINTS.findall(old_files.text(path)))
                settings[path] = f"{_CARGO_LINTS.sub('', files.text(path))}\n{old_lints}"
            elif any(fnmatch(f"/{path}", pattern) for pattern in patterns):
                if path in old_files.paths:
                    settings[path] = old_files.text(path)
                elif not _is_in_new_package(path, old_files):
                    settings[path] = None
        return settings

    def _execute(self, place: Place, start: Attempt, changed: Sequence[str]) -> tuple[Ran, str]:
        """How the tool ended, and its report. With nothing `changed`, the place has the start."""
        archives = self.context.cache.archives
        command = with_report(self.command, self.tool)
        # A command's output is cut short, and a report may be long.
        lines = [f"scratch={from_root(str(place.scratch))}", 'echo "$PWD"']
        is_local_copy = not (isinstance(place, Folder) or place.remote)
        has_own_cache = re.search(r" (?:-b|--build)\b", command) or (
            self.tool is MYPY and Path(str(place.where), self.member.folder, ".mypy_cache").is_dir()
        )
        caches = self.tool.cache_flags and is_local_copy and not has_own_cache
        if caches:
            command += f" {self.tool.cache_flags}"
            lines.append('cache="$scratch/cache"; mkdir "$cache"')
        if caches and (archive := archives.get(self._key(start))):
            place.write(place.scratch / "cache.tar", archive)
            place.write(place.scratch / "cache.changed", os.fsencode("\0".join(changed)))
            lines.append(_LOAD_CACHE)
        elif caches and not changed:
            lines.append(f"trap {shlex.quote(_SAVE_CACHE)} EXIT")
        lines.append(self.member.shell(f'NO_COLOR=1 {command} >"$scratch/report"'))

        ran = place.run("\n".join(lines), self.context.policy.check_timeout)
        if caches and not changed and ran.code is not None:
            archives[self._key(start)] = place.read(place.scratch / "cache.tar") or b""
        return ran, (place.read(place.scratch / "report") or b"").decode(errors="replace")

    def read(self, attempt: Attempt, start: Attempt, changed: Sequence[str], settings: Settings) -> Linted:
        timeout = self.context.policy.check_timeout
        try:
            attempt = _with_files(attempt, settings)
            caches = ToolCaches(self._caches, are_written=not changed)
            with open_place(self.context, attempt, [self.member], not changed, caches) as place:
                self._places.append(place)
                if self._closed.is_set():
                    raise Held("the request is over")
                ran, report = self._execute(place, start, changed)
        except CannotCheck as error:
            return Linted(problem=str(error))
        if all(each is not place for each in self._places):  # it was cut short, so nothing is remembered
            raise Held("the request is over")
        if ran.code is None:
            return Linted(problem=f"It took more than {timeout:g} seconds. Raise `check_timeout`.")

        folder, _, errors = ran.output.partition("\n")
        output = f"{report}\n{errors}"
        if ran.code == 127 or re.search(r"(?m)^\S+: No module named \w+$", errors):
            return Linted(problem="It is not installed.")

        problem = f"It exits with {ran.code}: {quote(errors.strip() or output.strip())}."
        try:
            found, complete = self.tool.read(output, ran.code)
        except (ValueError, LookupError, TypeError, AttributeError):  # it printed no report
            return Linted(problem=problem)
        root = f"{folder}/"
        findings = []
        for each in found:
            path = posixpath.normpath(posixpath.join(root, self.member.folder, each.path)).removeprefix(root)
            message = Redactor().text(each.message.replace(root, ""))
            findings.append(each._replace(path=path, message=message))
        if complete and (findings or ran.code == 0):
            return Linted(tuple(findings))
        if findings:
            problem = f"It stops at {_describe(findings[0])}."
        return Linted(tuple(findings), problem)

    def _unchecked(self, problem: str) -> Result:
        if self.optional:
            reason = f"{self.label} was skipped. {problem}"
        else:
            reason = f"{self.label} could not check the work. {problem} Fix that, or change `check`."
        result = Result(self.name, "linter", "unchecked", command=self.command, reason=reason)
        return replace(result, signals=dict.fromkeys(CHECK_SIGNALS), skipped=self.optional)

    def result(self, new: list[Finding], old: list[Finding], fixed: list[Finding]) -> Result:
        signals = {"regression": bool(new), "check_passes": not new, "unsolved": bool(new)}
        summary = f"{self.label} finds nothing new."
        findings = {}
        if new:
            lines = [_describe(each) for each in new]
            summary = f"{self.label} has {count(len(new), 'new finding')}: {first_few(lines, 3)}."
            if len(lines) > FINDINGS_IN_A_NOTE:
                lines[FINDINGS_IN_A_NOTE:] = [f"and {len(lines) - FINDINGS_IN_A_NOTE:,} more"]
            note = f"{quote(self.command)} finds these, and did not at the start:\n- " + "\n- ".join(lines)
            findings = dict.fromkeys(signals, note)
        if old:
            summary += f" It still has {count(len(old), 'old finding')}."
        status: Status = "rejected" if self.context.rejects(signals) else "accepted"
        return Result(
            self.name,
            "linter",
            status,
            summary=summary,
            command=self.command,
            new_failures=tuple(map(_describe, new)),
            old_failures=tuple(map(_describe, old)),
            fixed=tuple(map(_describe, fixed)),
            signals=signals,
            findings=findings,
        )


def _is_in_new_package(path: str, old_files: Files) -> bool:
    """Settings in a new folder can hide nothing that was checked before, and its code may need them."""
    folder = posixpath.dirname(path)
    if not folder or "/." in f"/{folder}":
        return False
    return not any(other.startswith(f"{folder}/") for other in old_files.paths)


def _with_files(attempt: Attempt, texts: Settings) -> Attempt:
    """`attempt` with these files replaced, or with None removed."""
    if not texts:
        return attempt
    with attempt.copy() as copy:
        for path, text in texts.items():
            copy.run(f"rm -f -- {shlex.quote(path)}", 60)  # it may have become a link
            if text is not None:
                copy.write(path, text.encode())
        return replace(attempt, snapshot=copy.snapshot())


def compare(
    before: Sequence[Finding], now: Sequence[Finding], old_files: Files, files: Files
) -> tuple[list[Finding], list[Finding], list[Finding]]:
    """The findings that are new, those that were there before, and those that are gone.

    Each old finding excuses one present finding, however its line was moved or edited.
    """

    @cache
    def lines(state: Files, path: str) -> list[str]:
        return [line.strip() for line in state.text(path).split("\n")]

    @cache
    def edits(path: str) -> Sequence[tuple[str, int, int, int, int]]:
        return SequenceMatcher(None, lines(old_files, path), lines(files, path)).get_opcodes()

    def text(state: Files, found: Finding) -> str:
        return "".join(lines(state, found.path)[found.line - 1 : found.line])

    def wording(found: Finding) -> str:
        return re.sub(r"\d+", "0", found.message)  # it may name a line or a length

    def same_line(state: Files, found: Finding) -> Hashable:
        return found.path, wording(found), text(state, found)

    def moved_line(state: Files, found: Finding) -> Hashable:
        return text(state, found) or wording(found)

    def edited_line(state: Files, found: Finding) -> Hashable:
        ends = [old_end for _, _, old_end, _, _ in edits(found.path)]
        if state is files:
            ends = [new_end for *_, new_end in edits(found.path)]
        return found.path, wording(found), sum(end < found.line for end in ends)

    # What snapshots leave out, such as a build folder, is not part of the work.
    gone = [each for each in before if not each.line or each.path in old_files.paths]
    new = [each for each in now if not each.line or each.path in files.paths]
    old = []
    identities: tuple[Callable[[Files, Finding], Hashable], ...] = (same_line, moved_line, edited_line)
    for identity in identities:
        unmatched = defaultdict(list)
        for each in gone:
            unmatched[each.code, identity(old_files, each)].append(each)
        still_new = []
        for each in new:
            if same := unmatched[each.code, identity(files, each)]:
                same.pop(0)
                old.append(each)
            else:
                still_new.append(each)
        new = still_new
        gone = [each for group in unmatched.values() for each in group]
    return new, sorted(old), sorted(gone)


def _line_of(found: Finding, files: Files) -> str:
    return "".join(files.text(found.path).split("\n")[found.line - 1 : found.line]).strip()


def _describe(found: Finding) -> str:
    place = f"{found.path}:{found.line}" if found.line else found.path
    return f"{place}: {shorten(found.message).rstrip('.')} [{found.code}]"
