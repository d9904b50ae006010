"""Test the files that a request starts from, once, and tell when their environment has changed since.

The environment is what snapshots leave out: installed packages, built files, local settings and variables.
"""

import hashlib
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from guardrail.attempts import Context
from guardrail.verdicts.evidence import Evidence
from guardrail.verdicts.results import SuiteResults
from guardrail.verdicts.running import Project, Runner, Running
from guardrail.workspace import CannotCheck

_RECENT_KEPT = 8
# What running tests or tools leaves behind, and no test reads.
_LEFT_BEHIND = re.compile(
    r"\.git|__pycache__|\.\w+_cache|\.cache|\.coverage.*|coverage|htmlcov|\.nyc_output|\.hypothesis|\.vite.*"
    r"|target|\.guardrail.*|\.claude|.*\.(?:log|jsonl|tsbuildinfo)"
)


class Start:
    """The results of the check `name` on the start, `old`: of all its tests, or of some test `files`."""

    def __init__(self, context: Context, name: str, runner: Runner):
        self._context = context
        self._name = name
        self._runner = runner
        self._started: set[str] = set()  # the keys of its own among the cache's pending runs
        self._lock = threading.RLock()
        self._packages: str | None = None  # as they were when the request began
        self._root: Path | None = None  # of a project whose environment can be seen from here
        if context.checks_locally(context.files.where):
            self._root = Path(context.files.where or ".").expanduser().absolute()

    def begin(self, old: Project) -> None:
        """Test it in the background, before the agent can change what it depends on."""
        workspace = old.attempt.files.workspace
        # In a container, or through the user's runner, it could get in the agent's way.
        if not (self._root and workspace and old.attempt.snapshot):
            return
        self._packages = _installed(self._root, old)
        # An earlier state, as under `guardrail check`, meets the environment as the work has left it.
        if running := self.run(old, agent_works=workspace.snapshot() == old.attempt.snapshot):
            running.wait_for_copy()  # a larger environment is copied while the model writes its first reply

    def close(self) -> None:
        with self._lock:
            starts = [self._context.cache.pending.pop(key, None) for key in self._started]
            self._started.clear()
        for running in filter(None, starts):
            running.cancel()

    def known(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        return self._context.cache.get(self._key(old, files), SuiteResults)

    def has_begun(self, old: Project) -> bool:
        cache = self._context.cache
        return self._key(old) in cache.values or self._key(old) in cache.pending

    def run(self, old: Project, files: Collection[str] = (), agent_works: bool = False) -> Running | None:
        """The run that gives the results, or None if they are known."""
        cache = self._context.cache
        key = self._key(old, files)

        def keep(results: SuiteResults) -> None:
            results.environment = environment
            results.packages_changed |= self.packages_changed(old)
            results.is_late = results.packages_changed or not agent_works
            cache.once(key, SuiteResults, lambda: results)
            if not (files or results.packages_changed):
                self.remember(old, results)
            if agent_works:
                self._announce(old, results)

        with self._lock:
            if key in cache.values:
                return None
            if key not in cache.pending:
                environment = self.environment(old)
                if not files and (earlier := cache.recent.get(self._recent_key(old, environment))):
                    keep(replace(earlier))
                    return None
                cache.pending[key] = self._runner.start(old, files, None, agent_works, keep)
                self._started.add(key)
            running: Running = cache.pending[key]
            return running

    def wait(self, old: Project, files: Collection[str] = ()) -> SuiteResults | None:
        """None if the start cannot be tested, where the present files may still be."""
        running = self.run(old, files)
        if not running:
            return self.known(old, files)
        try:
            self._runner.wait(running, None)
            return running.future.result()
        except CannotCheck:
            return None
        except BaseException:
            self.close()
            raise

    def remember(self, project: Project, results: SuiteResults) -> None:
        """Keep results for a later request that starts from these files and this environment."""
        if results.environment and results.has_evidence and not results.timed_out:
            recent = self._context.cache.recent
            recent[self._recent_key(project, results.environment)] = replace(results, syntax_errors={})
            for key in list(recent)[:-_RECENT_KEPT]:
                recent.pop(key, None)

    def environment(self, project: Project) -> str:
        """A hash of the whole environment, or nothing if it cannot be seen."""
        if not self._root:
            return ""
        variables = [f"{name}={value}" for name, value in sorted(os.environ.items())]
        files = _entries(self._root, "", project.files.paths, depth=40)
        return _hash([_installed(self._root, project), *variables, *files])

    def packages_changed(self, project: Project) -> bool:
        """Whether a package manager has installed, upgraded or removed something since the request began."""
        return bool(self._root and self._packages and _installed(self._root, project) != self._packages)

    def _announce(self, old: Project, results: SuiteResults) -> None:
        evidence = Evidence(self._context, old, old, [], results, results, results)
        summary = evidence.reason or evidence.counts()
        fields = {"check": self._name, "command": old.command, "summary": summary}
        if evidence.reason:
            self._context.log.warn_once("check", "guardrail.check_ready", **fields, works=False)
        else:
            self._context.log.event("info", "guardrail.check_ready", **fields, works=True)

    def _key(self, old: Project, files: Collection[str] = ()) -> str:
        return " ".join(["start", self._name, str(old.attempt.snapshot), *files])

    def _recent_key(self, project: Project, environment: str) -> str:
        policy = self._context.policy
        sandbox = (policy.check_sandbox, policy.check_network, policy.check_env, policy.check_mounts)
        return repr((self._root, project.attempt.snapshot, project.steps, sandbox, environment))


def _installed(root: Path, project: Project) -> str:
    """A quick hash of the installed packages."""
    folders = set()
    for member in project.members:
        if member.kind == "node":
            folders.add(root / member.folder / "node_modules")
        elif member.environment or member.kind == "python":
            folders.update(member.site_packages(root))
    return _hash(entry for folder in sorted(folders) for entry in _entries(folder, "", (), depth=2))


def _entries(folder: Path | str, prefix: str, captured: Collection[str], depth: int) -> Iterator[str]:
    """A line for each file under `folder` but the `captured` ones, which differs once it is written."""
    with suppress(OSError), os.scandir(folder) as listing:
        for entry in sorted(listing, key=lambda entry: entry.name):
            path = prefix + entry.name
            if path in captured or _LEFT_BEHIND.fullmatch(entry.name):
                continue
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ino}"
            elif depth > 1:
                yield from _entries(entry.path, f"{path}/", captured, depth - 1)


def _hash(lines: Iterable[str]) -> str:
    return hashlib.sha256(os.fsencode("\n".join(lines))).hexdigest()[:16]
