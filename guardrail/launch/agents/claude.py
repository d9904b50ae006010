"""Claude Code. The `env` of its settings files outranks the environment, and `--settings` outranks those."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.launch.agents.base import ANTHROPIC_URL, AgentCommand, AgentInvocation, BaseUrls

BASE_URL = "ANTHROPIC_BASE_URL"
MANAGED_FOLDERS = (Path("/etc/claude-code"), Path("/Library/Application Support/ClaudeCode"))
_OTHER_CLOUDS = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "ANTHROPIC_GOOGLE_CLOUD")
_ELSEWHERE = ("--bg", "--background", "--cloud", "--environment", "--desktop", "--tmux")
_ABOUT_RESUMING = "To resume, leave out the `--settings` that Claude Code suggests: that file was temporary."
_USE_HOOKS = "`guardrail hook` can still nudge and stop it."


class ClaudeCode(AgentCommand):
    title = "Claude Code"
    judge = "claude"
    headless_form = 'claude -p "TASK"'

    @property
    def is_interactive(self) -> bool:
        return not self.flag("-p", "--print")

    def workspace(self) -> Path:
        if flag := self.flag("-w", "--worktree"):
            cause = f"{flag} makes it work in a new folder"
            raise self.refusal(cause, "Make the worktree, and launch in it.")
        return self.folder

    def upstreams(self, given: BaseUrls) -> BaseUrls:
        if flag := self.flag(*_ELSEWHERE):
            raise self.refusal(f"{flag} runs the session in another process", "Leave that flag out.")
        for path in _managed_files():
            if BASE_URL in _variables_in(_read(path)):
                raise self.refusal(f"{path} sets {BASE_URL}, and nothing may override it", _USE_HOOKS)
        variables = {**self.environment, **self._settings_variables()}
        for switch in (f"CLAUDE_CODE_USE_{cloud}" for cloud in _OTHER_CLOUDS):
            if variables.get(switch, "").strip().lower() in ("1", "true", "yes", "on"):
                raise self.refusal(f"with {switch} it calls that cloud's own API", _USE_HOOKS)
        if variables.get("ANTHROPIC_UNIX_SOCKET"):
            raise self.refusal("with ANTHROPIC_UNIX_SOCKET it calls no base URL", _USE_HOOKS)
        # Before a person trusts a folder, it sends no key to a URL that the folder names. `-p` asks nobody.
        naming = [path for path in self._project_files if BASE_URL in _variables_in(_read(path))]
        if naming and self.is_interactive and not given.anthropic:
            projects = _read(self._state_file).get("projects") or {}
            known = (projects.get(str(folder)) or {} for folder in (self.folder, *self.folder.parents))
            if not any(project.get("hasTrustDialogAccepted") for project in known):
                cause = f"{naming[-1]} sets {BASE_URL}, and you have not yet trusted this folder"
                raise self.refusal(cause, "Run `claude` here once, or name the URL with --anthropic-url.")
        return BaseUrls(anthropic=given.anthropic or variables.get(BASE_URL) or ANTHROPIC_URL)

    def pointed_at(self, server: str, scratch: Path) -> AgentInvocation:
        # The hint headers say which requests are titles, suggestions and compactions.
        variables = {BASE_URL: server, "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1"}
        if not variables.keys() & self._settings_variables():
            return AgentInvocation(self.arguments, variables)
        # Only the last `--settings` counts, so ours includes the user's. It is a file since it may hold keys.
        settings = {**self._flag_settings, "env": _variables_in(self._flag_settings) | variables}
        path = scratch / "settings.json"
        path.write_text(json.dumps(settings), encoding="utf-8")
        advice = _ABOUT_RESUMING if self.is_interactive else None
        return AgentInvocation(["--settings", str(path), *self.without("--settings")], variables, advice)

    def program_with_provider(self, given: BaseUrls) -> list[str]:
        words = [*self.program, *self.words_of("--settings", "--setting-sources")]
        if given.anthropic:
            return ["env", f"{BASE_URL}={given.anthropic}", *words]
        return words

    def _settings_variables(self) -> dict[str, str]:
        """The variables that its settings lay over the environment."""
        variables: dict[str, str] = {}
        if self.environment.get("CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST"):  # they cannot choose the provider
            return variables
        paths = [self._state_file]
        if "user" in self._sources:
            folder = self.environment.get("CLAUDE_CONFIG_DIR") or self.home / ".claude"
            paths.append(self.folder / folder / "settings.json")
        files = map(_read, [*paths, *self._project_files])
        for settings in (*files, self._flag_settings, *map(_read, _managed_files())):
            variables |= _variables_in(settings)
        return variables

    @property
    def _sources(self) -> list[str]:
        if self.flag("--restricted"):
            return []
        chosen = self.option("--setting-sources")
        if chosen is None:
            return ["user", "project", "local"]
        return chosen.replace(" ", "").split(",")

    @property
    def _project_files(self) -> list[Path]:
        """The project's settings files, each outranking those before it."""
        folders = (self.folder, *self.folder.parents)
        repository = next((folder for folder in folders if (folder / ".git").exists()), self.folder)
        files = [
            ("project", self.folder / ".claude/settings.json"),
            ("local", self.folder / ".claude/settings.local.json"),
            ("local", repository / ".claude/settings.local.json"),
        ]
        return [path for source, path in files if source in self._sources]

    @property
    def _state_file(self) -> Path:
        return self.folder / (self.environment.get("CLAUDE_CONFIG_DIR") or self.home) / ".claude.json"

    @cached_property
    def _flag_settings(self) -> dict[str, Any]:
        given = self.option("--settings") or "{}"
        if given.lstrip().startswith("{"):
            return _parse(given, "--settings")
        path = self.folder / given
        return _parse(path.read_text(encoding="utf-8-sig", errors="replace"), path)


def _managed_files() -> list[Path]:
    return [
        path
        for folder in MANAGED_FOLDERS
        for path in (folder / "managed-settings.json", *sorted(folder.glob("managed-settings.d/*.json")))
    ]


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    return _parse(path.read_text(encoding="utf-8-sig", errors="replace"), path)


def _parse(text: str, source: str | Path) -> dict[str, Any]:
    """Broken settings are refused: they may name a gateway, whose key must not go to another URL."""
    try:
        settings = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise InputError(f"this is not valid JSON: {error.msg}", source, error.lineno) from None
    if not isinstance(settings, dict) or not isinstance(settings.get("env") or {}, dict):
        raise InputError("the settings, and `env` in them, must be JSON objects", source)
    return settings


def _variables_in(settings: dict[str, Any]) -> dict[str, str]:
    given = settings.get("env") or {}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}
