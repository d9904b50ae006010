"""opencode. Its providers have base URLs of their own, which `OPENCODE_CONFIG_CONTENT` overrides."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from guardrail.errors import InputError
from guardrail.launch.agents.base import ANTHROPIC_URL, OPENAI_URL, AgentCommand, AgentInvocation, BaseUrls

_INLINE = "OPENCODE_CONFIG_CONTENT"
_USUAL_URLS = {"openai": OPENAI_URL, "anthropic": f"{ANTHROPIC_URL}/v1"}
_API_OF_PACKAGE = {
    "@ai-sdk/openai": "openai",
    "@ai-sdk/openai-compatible": "openai",
    "@ai-sdk/anthropic": "anthropic",
}


class Opencode(AgentCommand):
    title = "opencode"
    headless_form = 'opencode run "TASK"'

    @property
    def is_interactive(self) -> bool:
        return not self.flag("run")

    def workspace(self) -> Path:
        return self.folder / (self.option("--dir") or "")

    def upstreams(self, given: BaseUrls) -> BaseUrls:
        if self.flag("--attach") or [*self.arguments[:1]] == ["attach"]:
            raise self.refusal("this runs the session in another process", "Run it in this terminal.")
        name = self._provider_name
        provider = (self._config.get("provider") or {}).get(name) or {}
        url = (provider.get("options") or {}).get("baseURL")
        if not url and name in _USUAL_URLS:
            url = self.environment.get(f"{name.upper()}_BASE_URL") or _USUAL_URLS[name]
        api = _API_OF_PACKAGE.get(provider.get("npm") or f"@ai-sdk/{name}")
        if api == "openai" and (given.openai or url):
            return BaseUrls(openai=given.openai or url)
        # Its Anthropic client takes the version as part of the base URL.
        if api == "anthropic" and (given.anthropic or str(url).rstrip("/").endswith("/v1")):
            return BaseUrls(anthropic=given.anthropic or str(url).rstrip("/").removesuffix("/v1"))
        advice = (
            f"In its config, give it `options.baseURL`, and as `npm` one of {', '.join(_API_OF_PACKAGE)}."
        )
        raise self.refusal(f"the API or the base URL of its provider {name!r} is unknown", advice)

    def pointed_at(self, server: str, scratch: Path) -> AgentInvocation:
        try:
            config = json.loads(self.environment.get(_INLINE) or "{}")
        except json.JSONDecodeError as error:
            raise InputError(f"this is not plain JSON: {error.msg}", _INLINE) from None
        provider = config.setdefault("provider", {}).setdefault(self._provider_name, {})
        provider.setdefault("options", {})["baseURL"] = f"{server}/v1"
        config["enabled_providers"] = [self._provider_name]  # a model of any other would not be guarded
        return AgentInvocation(self.arguments, {_INLINE: json.dumps(config)})

    @property
    def _provider_name(self) -> str:
        model: str | None = self.option("-m", "--model") or self._config.get("model")
        if not model:
            raise self.refusal("it is unknown which provider it will call", "Give it `-m PROVIDER/MODEL`.")
        return model.partition("/")[0]

    @cached_property
    def _config(self) -> dict[str, Any]:
        """Its settings from all their sources, as it reads them itself."""
        try:
            return dict(json.loads(self.output_of("debug", "config")))
        except json.JSONDecodeError:
            raise self.refusal("its settings cannot be read", "See `opencode debug config`.") from None
