"""What a request needs when the policy gives it to another model than the host's."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from guardrail.agent.parameters import after_refusal, fit
from guardrail.errors import InputError
from guardrail.trajectory.messages import Json, get, with_changes
from guardrail.util.log import logger

_FAMILIES = {"openai": re.compile(r"gpt-|chatgpt-|codex-|o\d"), "anthropic": re.compile(r"claude-")}
# With these, a provider refuses the request itself. The same request would be refused again.
_REFUSALS = (400, 401, 402, 403, 404, 413, 422)


def split_name(name: str) -> tuple[str | None, str]:
    """The API of the model `name`, if a prefix such as `openai:` or its family tells, and the bare name."""
    prefix, _, rest = name.partition(":")
    if rest and prefix in _FAMILIES:
        return prefix, rest
    return next((api for api, family in _FAMILIES.items() if family.match(name)), None), name


def require_api(names: Iterable[str], api: str, host: str) -> None:
    """Refuse any of the models `names` that `host` cannot reach, because it speaks only `api`."""
    for name in names:
        own_api, bare = split_name(name)
        if own_api not in (None, api):
            raise InputError(
                f"the policy asks for {name!r}, a model of the {own_api} API, which {host} cannot reach; "
                f"if your server offers it through the {api} API, write '{api}:{bare}'"
            )


def litellm_name(name: str, own: str) -> tuple[str, bool]:
    """LiteLLM's name for the model `name`, and whether its provider is that of the host's model, `own`.

    If it is not, the host's address and key must not be used for it.
    """
    own_provider = split_name(own)[0]
    if "/" in own:
        own_provider = own.partition("/")[0]
    api, bare = split_name(name)
    if bare == name and "/" in name:
        return name, name.partition("/")[0] == own_provider
    if bare == name and own_provider not in _FAMILIES:  # a cloud or a gateway may serve any family
        api = None
    provider = api or own_provider
    return "/".join(filter(None, (provider, bare))), provider == own_provider


def is_refusal(error: Any, status: int | None = None) -> bool:
    """Whether the provider refused the request. `error` is an exception, or came in a body with `status`."""
    status = status or get(error, "status_code")
    # OpenAI gives 429 to a request that is larger than the model's whole allowance for a minute.
    return status in _REFUSALS or (status == 429 and "Request too large" in str(error))


class ModelQuirks:
    """What each model needs changed in a request: by its provider's documents, and by its refusals so far."""

    def __init__(self) -> None:
        self.alternating: set[str | None] = set()  # the models that refused a note with no filler before it
        self.streams_usage = True  # until a server refuses `stream_options`
        self._refusals: dict[str, list[Json]] = {}

    def changes(self, model: str, request: Mapping[str, Any]) -> Json:
        """The fields to replace in `request` for `model`. Those that are None are to be left out."""
        changes = fit(model, request)
        for refusal in self._refusals.get(model, ()):
            changes |= after_refusal(with_changes(request, changes), refusal)
        return changes

    def learn(self, model: str | None, request: Mapping[str, Any], error: Any) -> bool:
        """Whether the `error` with which `model` refused `request` names something to change from now on."""
        if not model:
            return False
        refusal = {name: get(error, name) for name in ("param", "code")}
        refusal["message"] = str(get(error, "message") or error)
        before = self.changes(model, request)
        changes = after_refusal(with_changes(request, before), refusal)
        if changes.items() <= before.items():
            return False
        self._refusals.setdefault(model, []).append(refusal)
        logger().warning("guardrail.parameter_dropped", model=model, parameter=next(iter(changes)))
        return True
