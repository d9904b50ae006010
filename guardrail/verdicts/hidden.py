"""Tell which tests fail or skip for lack of what the sandbox hides, and which line of policy they need."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from guardrail.rules.policy import Policy
from guardrail.verdicts.results import SuiteResults

_NO_NETWORK = re.compile(
    r"name resolution|Name or service not known|nodename nor servname|Network is unreachable|getaddrinfo"
    r"|\bENOTFOUND|EAI_AGAIN|ENETUNREACH|no such host|dial (?:tcp|udp)[: ].*lookup|Could not resolve host"
    r"|failed to lookup address|NameResolutionError|gaierror|could not translate host name",
    re.IGNORECASE,
)
_NO_SERVICE = re.compile(
    r"Connection refused|ECONNREFUSED|Connect call failed|connection attempts failed|Error 111 connecting"
    r"|Can't connect to|Is the server running|ConnectionRefused|fetch failed"
    r"|connect EACCES|Permission denied$",  # under Landlock
    re.IGNORECASE,
)
_SKIPS_OFFLINE = re.compile(
    r"\b(?:network|internet|offline|online|(?:un)?reachable)\b|(?:not|n't|unable to|failed to|no) connect"
    r"|(?:postgres|redis|mysql|mongo|database|server|service).* (?:not (?:running|listening|up)|down)\b"
    r"|\brunning (?:postgres|redis|mysql|mongo|database|server)",
    re.IGNORECASE,
)
# A skip with a vaguer reason counts if the test's code tries a connection.
_SKIPS_FOR_LACK = re.compile(
    r"(?i)^$|\b(?:no|needs?|requires?)\b|available|postgres|redis|database|server|service"
)
_CONNECTS = re.compile(
    r"create_connection|connect_ex|\.connect\(\(|gethostbyname|urlopen|net\.(?:Dial|connect)|\.ping\("
)
_WRITES_OUTSIDE = re.compile(r"(?i)Read-only file system|Permission denied\W.{0,12}/tmp/[^/]+$")
_READS_VARIABLE = re.compile(
    r"""(?:environ(?:\.get)?|[gG]etenv|LookupEnv|env::var\w*|\benv)(?:[(\[]\s*["']|\.)([A-Za-z_]\w*)"""
    r"""|["']([A-Za-z_]\w*)["'] (?:not )?in os\.environ"""
)
_MISSING_PATH = re.compile(r"""(?<![\w/.:])((?:~|/)[^\s'"`:,()]*/[^\s'"`:,()]+)""")
_IS_MISSING = re.compile(
    r"No such file|ENOENT|not found|n[o']t exist|missing|denied|\bno\b|needs", re.IGNORECASE
)
_EVERYDAY = re.compile(
    r"_|PATH|HOME|USER|LOGNAME|SHELL|TERM|PWD|OLDPWD|SHLVL|LANG|LC_\w+|TMPDIR|CI|PYTHON\w+"
)
_NEVER_HIDDEN = re.compile(r"^/(?:usr|lib|proc|dev|sys)|/bin/|/lib/python|node_modules")


class Hidden:
    """What one run's sandbox hid.

    Args:
        policy: Says what is shown already.
        results: Say whether the run had a sandbox, and which variables it did not get.
        root: The project's folder.
    """

    def __init__(self, policy: Policy, results: SuiteResults, root: Path):
        self._policy = policy
        self._sandboxed = results.sandboxed
        self._variables = {name for name in results.hidden_variables if not _EVERYDAY.fullmatch(name)}
        self._root = root
        self._read: dict[str, set[str]] = {}

    def line_for(
        self, detail: str, is_skip: bool = False, sources: Sequence[str] = (), is_old: bool = True
    ) -> str | None:
        """The line of policy that a test needs, if its error or its reason to skip points to one.

        Args:
            detail: That error or reason.
            is_skip: It was skipped.
            sources: The code of the test and its fixtures, for a message that names no cause.
            is_old: It did not pass at the start either. If it did, only a clear sign excuses it.
        """
        policy = self._policy
        named = self._variables.intersection(re.findall(r"\w+", detail))
        if named := {name for name in named if name.isupper()}:
            return _line("check_env", [*policy.check_env, *sorted(named)])
        if self._sandboxed and not policy.check_network:
            is_offline = is_skip and _SKIPS_OFFLINE.search(detail)
            is_refused = is_old and _NO_SERVICE.search(detail)
            is_vague = is_skip and is_old and _SKIPS_FOR_LACK.search(detail)
            tries_to_connect = is_vague and any(map(_CONNECTS.search, sources))
            if _NO_NETWORK.search(detail) or is_offline or is_refused or tries_to_connect:
                return "check_network: true"
        if self._sandboxed and _WRITES_OUTSIDE.search(detail) and is_old:
            return "check_sandbox: false"
        if self._sandboxed and (paths := self._missing_paths(detail)):
            return _line("check_mounts", [*policy.check_mounts, *paths])
        if is_old and (read := {name for source in sources for name in self._read_by(source)}):
            return _line("check_env", [*policy.check_env, *sorted(read)])
        return None

    def _read_by(self, source: str) -> set[str]:
        if source not in self._read:
            self._read[source] = {name for pair in _READS_VARIABLE.findall(source) for name in pair}
        return self._read[source] & self._variables

    def _missing_paths(self, detail: str) -> list[str]:
        """The paths that a message misses, and that the machine has."""
        found = []
        shown = [self._root, *(Path(path).expanduser().absolute() for path in self._policy.check_mounts)]
        for line in filter(_IS_MISSING.search, detail.splitlines()):
            for path in _MISSING_PATH.findall(line):
                real = Path(os.path.expanduser(path))
                is_shown = any(map(real.is_relative_to, shown)) or _NEVER_HIDDEN.search(path)
                if os.path.exists(real) and not is_shown:
                    found.append(re.sub(f"^{re.escape(str(Path.home()))}/", "~/", path))
        return list(dict.fromkeys(found))


def _line(key: str, values: Collection[str]) -> str:
    return f"{key}: [{', '.join(map(str, values))}]"


def joined_lines(lines: Collection[str]) -> list[str]:
    """One line for each key, with the values of all."""
    lists: dict[str, list[str]] = {}
    for line in sorted(lines):
        key, _, values = line.partition(": [")
        if values:
            lists.setdefault(key, []).extend(values.removesuffix("]").split(", "))
    joined = [_line(key, dict.fromkeys(values)) for key, values in lists.items()]
    return [*joined, *sorted({line for line in lines if ": [" not in line})]
