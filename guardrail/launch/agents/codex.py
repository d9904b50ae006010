"""Codex. It takes its provider from `config.toml`, a profile and `-c`, and never from a project's files."""

import json
import re
import secrets
import subprocess
import tomllib
from functools import cached_property
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.launch.agents.base import OPENAI_URL, AgentCommand, AgentInvocation, BaseUrls
from guardrail.trajectory.messages import dig

CHATGPT_URL = "https://chatgpt.com/backend-api/codex"
SYSTEM_FOLDER = Path("/etc/codex")
_CONFIG = ("-c", "--config")
_PROFILE = ("-p", "--profile")
_WITH_API_KEY = re.compile("API key configured|Logged in using an API key")
_CONFIG_IS_CURRENT = re.compile(r"--config <\S+\s+(?!Deprecated)\w")  # in its help
_DEFINE_PROVIDER = "Define a provider with a `base_url` under `model_providers`, and choose that one."


class Codex(AgentCommand):
    title = "Codex"
    judge = "codex"
    headless_form = 'codex exec "TASK"'

    @property
    def is_interactive(self) -> bool:
        return not self.flag("exec", "e", "review")

    def workspace(self) -> Path:
        if self.flag("--worktree"):
            cause = "--worktree makes it work in a new folder"
            raise self.refusal(cause, "Make the worktree, and launch in it.")
        return self.folder / (self.option("-C", "--cd") or "")

    def upstreams(self, given: BaseUrls) -> BaseUrls:
        if self.flag("--remote", "--cloud") or [*self.arguments[:1]] in (["cloud"], ["app"]):
            raise self.refusal("this runs the session in another process", "Run it in this terminal.")
        if self.flag("--oss"):
            raise self.refusal("--oss also calls the local server's own API", _DEFINE_PROVIDER)
        name = self._provider_name
        provider = self._config.get("model_providers", {}).get(name, {})
        if name != "openai" and (not provider or "aws" in provider or "." in name or "bedrock" in name):
            raise self.refusal(
                f"its provider {name!r} has no base URL that can be replaced", _DEFINE_PROVIDER
            )
        if dig(self._managed, *self._url_key):
            cause = f"{SYSTEM_FOLDER / 'managed_config.toml'} sets its base URL, and nothing may override it"
            raise self.refusal(cause, "An administrator can point that URL at `guardrail serve`.")
        if url := given.openai or dig(self._config, *self._url_key):
            return BaseUrls(openai=url)
        if name == "openai" or provider.get("requires_openai_auth"):
            return BaseUrls(openai=self._url_for_login())
        return BaseUrls(openai=OPENAI_URL)

    def pointed_at(self, server: str, scratch: Path) -> AgentInvocation:
        url = f"{server}/v1"
        local = []  # the shared background server would not use our URL
        if self.is_interactive and "--no-daemon" in self._help and not self.flag("--no-daemon"):
            local.append("--no-daemon")
        # Codex saves a person's choices, such as a model or a trusted folder, in the profile that is in use.
        # Ours is temporary, so there `-c` is better for as long as it exists.
        saves_choices = self.is_interactive or self.flag("--trust")
        if not (saves_choices and "--config" in self._help) and (profile := self._profile(url)):
            return AgentInvocation([*local, *profile, *self.without(*_PROFILE)], {})
        # Ours follows the user's last `-c`: some versions drop those before a subcommand that has its own.
        at = max((option.end for option in self.options(*_CONFIG)), default=0)
        ours = ["-c", self._url_setting(url)]
        return AgentInvocation([*local, *self.arguments[:at], *ours, *self.arguments[at:]], {})

    def program_with_provider(self, given: BaseUrls) -> list[str]:
        words = [*self.program, *self.words_of(*_CONFIG, *_PROFILE)]
        if not given.openai:
            return words
        if profile := self._profile(given.openai):
            return [*self.program, *profile]
        return [*words, "-c", self._url_setting(given.openai)]

    def _profile(self, url: str) -> list[str] | None:
        """The flag for a temporary profile: the user's own, with the base URL `url`. None if `-c` must do.

        Codex deprecates `-c` since 0.177, and a base URL has no flag of its own.
        """
        outranked = self.options(*_CONFIG) or self.flag("--ignore-user-config")
        is_supported = ".config.toml" in self._help and not _CONFIG_IS_CURRENT.search(self._help)
        # A file in the project would count as the agent's work, and be missing from a private copy.
        if outranked or not is_supported or self._home.resolve().is_relative_to(self.folder.resolve()):
            return None
        name = f"guardrail-{secrets.token_hex(8)}"
        path = self._home / f"{name}.config.toml"
        settings = _override(self._url_setting(url))
        if own := self.option(*_PROFILE):
            settings = _merged(_read(self._home / f"{own}.config.toml"), settings)
        # Before it saves a choice, Codex checks the profile by itself, and a provider must have a name.
        for key, provider in settings.get("model_providers", {}).items():
            provider["name"] = dig(self._config, "model_providers", key, "name") or key
        self._temporary.append(path)
        try:
            self._home.mkdir(parents=True, exist_ok=True)
            path.touch(0o600)  # the URL has a secret in it
            path.write_text("\n".join(_assignments(settings)), encoding="utf-8")
        except OSError:
            return None
        return ["--profile", name]

    def _url_setting(self, url: str) -> str:
        return f"{'.'.join(self._url_key)}={json.dumps(url)}"

    @cached_property
    def _help(self) -> str:
        return self.output_of("--help")

    @property
    def _home(self) -> Path:
        return self.folder / (self.environment.get("CODEX_HOME") or self.home / ".codex")

    @property
    def _provider_name(self) -> str:
        return str(self._config.get("model_provider") or "openai")

    @property
    def _url_key(self) -> tuple[str, ...]:
        if self._provider_name == "openai":
            return ("openai_base_url",)
        return ("model_providers", self._provider_name, "base_url")

    def _url_for_login(self) -> str:
        """A ChatGPT log-in has a URL of its own. Codex is asked, since the log-in may be in a keyring."""
        unattended = not self.is_interactive  # then nobody can log in during the session
        has_key = unattended and self.environment.get("CODEX_API_KEY")
        status = "" if has_key else self.output_of("login", "status", errors=subprocess.STDOUT)
        if _WITH_API_KEY.search(status) or (unattended and "Logged in" not in status):
            # Only older versions read this variable, but the key of someone who sets it is for that URL.
            return self.environment.get("OPENAI_BASE_URL") or OPENAI_URL
        if "using ChatGPT" in status:
            return CHATGPT_URL
        cause = "it is not logged in with ChatGPT or an API key, so its provider's URL is unknown"
        raise self.refusal(cause, "Run `codex login` first, or name the URL with --openai-url.")

    @cached_property
    def _managed(self) -> dict[str, Any]:
        return _read(SYSTEM_FOLDER / "managed_config.toml")

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Its settings, with each layer over those before it."""
        config = _read(SYSTEM_FOLDER / "config.toml")
        if not self.flag("--ignore-user-config"):
            config = _merged(config, _read(self._home / "config.toml"))
        if profile := self.option(*_PROFILE) or config.get("profile"):
            in_older_form = (config.get("profiles") or {}).get(profile) or {}
            config = _merged(config, _read(self._home / f"{profile}.config.toml") or in_older_form)
        for option in self.options(*_CONFIG):
            config = _merged(config, _override(option.value))
        config = _merged(config, self._managed)
        providers = config.get("model_providers", {})
        if not (isinstance(providers, dict) and all(isinstance(each, dict) for each in providers.values())):
            raise InputError("in Codex's settings, `model_providers` must hold a table for each provider")
        return config


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"this is not valid TOML: {error}", path) from None


def _override(text: str) -> dict[str, Any]:
    """The settings in one `-c a.b=value`. A value that is not TOML is a string."""
    path, _, written = text.partition("=")
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except tomllib.TOMLDecodeError:
        value = written.strip().strip("\"'")
    first, *rest = path.strip().split(".")
    for key in reversed(rest):
        value = {key: value}
    return {first: value}


def _assignments(table: dict[str, Any]) -> list[str]:
    """The keys and values of `table`, each as a line of TOML."""
    return [f"{_toml(key)} = {_toml(value)}" for key, value in table.items()]


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(_assignments(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
    return str(value)  # a number, a date or a time


def _merged(lower: dict[str, Any], upper: dict[str, Any]) -> dict[str, Any]:
    merged = lower | upper
    for key, value in upper.items():
        if isinstance(value, dict) and isinstance(lower.get(key), dict):
            merged[key] = _merged(lower[key], value)
    return merged
