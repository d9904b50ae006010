"""The model client: the OpenAI Chat and Anthropic Messages APIs, through their own SDKs."""

import functools
import importlib
import math
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TYPE_CHECKING, Any

from guardrail.errors import GuardrailError, InputError
from guardrail.trajectory.messages import Json, to_json
from guardrail.util.redaction import Redactor
from guardrail.util.text import shorten

if TYPE_CHECKING:
    import tenacity


PROVIDERS = ("openai", "anthropic")
NO_REPLY = "(no reply)"  # stands for an empty reply, which providers refuse in a later request
LONGEST_WAIT = 600  # seconds between two attempts
_BASH = {"name": "bash", "description": "Run a command in a new shell, in the working folder."}
_COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
_NOT_SENT = ("usage", "finish_reason")  # kept on a reply for the guard to read
# Providers share no error code for a transcript that is too long, so only the message can tell.
_TOO_LONG = re.compile(
    r"context[ _](?:length|window|size|limit)|(?:prompt|input) is too long"
    r"|maximum (?:number of tokens|prompt length)",
    re.IGNORECASE,
)


class ModelError(GuardrailError):
    """A model or an agent program gave no usable reply, and trying again did not or cannot help."""


class ContextFull(ModelError):
    """The transcript is too long for the model. This counts against the agent, unlike other errors."""


def model_name(name: str) -> str:
    """Check that `name` says which provider serves the model."""
    provider, _, rest = name.partition(":")
    if provider not in PROVIDERS or not rest:
        raise InputError(f"write a model as openai:NAME or anthropic:NAME, not {name!r}")
    return name


def same_provider(name: str, like: str) -> str:
    """A policy's model `name` with its provider, which must be that of the agent's own model, `like`."""
    provider = like.partition(":")[0]
    own = name.partition(":")[0]
    if own == provider:
        return name
    if own in PROVIDERS:
        raise InputError(f"the policy names {name}, but the agent calls only {provider}'s API")
    return f"{provider}:{name}"


def is_retryable(status: int) -> bool:
    """Whether a request that got this HTTP status may work if it is made again."""
    return status in (408, 409, 429) or status >= 500


@dataclass
class Model:
    name: str
    base_url: str | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    attempts: int = 4
    timeout: float | None = None  # seconds for all the attempts of one request
    retried: int = 0

    @property
    def provider(self) -> str:
        return model_name(self.name).partition(":")[0]

    def connect(self) -> Any:
        """The SDK's client. A missing package or key is refused here."""
        variable = f"{self.provider.upper()}_API_KEY"
        url = self.base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL")
        if url and not url.startswith(("http://", "https://")):
            raise InputError(f"a base URL begins with http:// or https://, unlike {url!r}")
        key = os.environ.get(variable) or None
        has_token = self.provider == "anthropic" and os.environ.get("ANTHROPIC_AUTH_TOKEN")
        if not (key or has_token):
            if not url:
                raise InputError(f"set {variable}, or give the base URL of a server that needs no key")
            key = "unused"
        client = _client(self.provider, url, key)
        if self.timeout:
            return client.with_options(timeout=self.timeout)
        return client

    def ask(
        self,
        messages: Sequence[Json],
        *,
        bash: bool = False,
        seed: int | None = None,
        amend: Callable[..., Json] = dict,
    ) -> Json:
        """The reply to `messages`, with its `usage` and `finish_reason`.

        `bash` offers the model that tool. `seed` goes to providers that take one. `amend` may change the
        request's settings.
        """
        client = self.connect()
        sdk = importlib.import_module(self.provider)
        sent = [{key: part for key, part in m.items() if key not in _NOT_SENT} for m in messages]
        extra = dict(self.sampling)  # in the body, since the SDKs name only their own providers' settings
        thinking = {}
        if self.provider == "anthropic" and "thinking" in extra:
            thinking["thinking"] = extra.pop("thinking")
        request = amend(model=self.name.partition(":")[2], extra_body=extra, **thinking)
        ask = _ask_openai if self.provider == "openai" else _ask_anthropic

        def may_pass(error: BaseException) -> bool:
            return isinstance(error, sdk.APIConnectionError) or is_retryable(getattr(error, "status_code", 0))

        again = retrying(self.attempts, self.timeout, may_pass)
        try:
            reply: Json = again(ask, client, request, sent, bash, seed)
            return reply
        except sdk.APIError as error:
            cause = Redactor().text(f"{self.name} at {client.base_url.host}: {error}")
            if getattr(error, "status_code", None) in (400, 413, 422) and _TOO_LONG.search(cause):
                raise ContextFull(shorten(cause, 400)) from None
            raise ModelError(shorten(cause, 400)) from None
        finally:
            self.retried += again.statistics["attempt_number"] - 1


def retrying(
    attempts: int, timeout: float | None, when: Callable[[BaseException], bool]
) -> "tenacity.Retrying":
    """Calls a function up to `attempts` times within `timeout` seconds, while `when` holds for its error."""
    import tenacity  # most runs call no model, and every run imports this file

    def wait(state: tenacity.RetryCallState) -> float:
        response = getattr(state.outcome and state.outcome.exception(), "response", None)
        asked = retry_after(getattr(response, "headers", {}))
        if asked is None:
            return tenacity.wait_random_exponential(multiplier=0.5, min=0.25)(state)
        return min(asked, LONGEST_WAIT)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(when),
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_before_delay(timeout or math.inf),
        wait=wait,
        reraise=True,
    )


@functools.cache
def _client(provider: str, url: str | None, key: str | None) -> Any:
    try:
        sdk = importlib.import_module(provider)
    except ImportError:
        raise InputError(f"this model needs the {provider} package: pip install {provider}") from None
    client = sdk.OpenAI if provider == "openai" else sdk.Anthropic
    return client(base_url=url, api_key=key, max_retries=0, timeout=600)


def _ask_openai(client: Any, request: Json, messages: list[Json], bash: bool, seed: int | None) -> Json:
    request = dict(request)
    if bash:
        request["tools"] = [{"type": "function", "function": {**_BASH, "parameters": _COMMAND}}]
    if seed is not None:
        request["seed"] = seed
    response = client.chat.completions.create(messages=messages, **request)
    if not getattr(response, "choices", None):
        raise ModelError(f"{client.base_url.host} sent no chat completion; is the base URL right?")
    choice = response.choices[0]
    # Empty text stays: DeepSeek refuses a later request that lacks the reply's `reasoning_content`.
    reply = {key: part for key, part in to_json(choice.message).items() if part not in (None, [])}
    if not reply.get("content"):
        reply["content"] = None if "tool_calls" in reply else NO_REPLY
    return {
        **reply,
        "role": "assistant",
        "usage": to_json(response.usage),
        "finish_reason": choice.finish_reason,
    }


def _ask_anthropic(client: Any, request: Json, messages: list[Json], bash: bool, _seed: int | None) -> Json:
    request = {"max_tokens": 8192, **request}
    if len(messages) > 1:  # writing to the cache costs extra, and a lone question is not continued
        request.setdefault("cache_control", {"type": "ephemeral"})
    if bash:
        request["tools"] = [{**_BASH, "input_schema": _COMMAND}]
    if messages[0]["role"] == "system":
        request["system"] = messages[0]["content"]
        messages = messages[1:]
    response = to_json(client.messages.create(messages=messages, **request))
    if not (isinstance(response, dict) and "content" in response):
        raise ModelError(f"{client.base_url.host} sent no message; is the base URL right?")
    blocks = [block for block in response["content"] if block["type"] != "text" or block["text"].strip()]
    return {
        "role": "assistant",
        "content": blocks or NO_REPLY,
        "usage": response.get("usage"),
        "finish_reason": response.get("stop_reason"),
    }


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response's `headers` ask a client to wait: a number, milliseconds or a date."""
    for header, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(ValueError):
            if (number := float(headers.get(header, ""))) >= 0:
                return number * unit
    try:
        date = parsedate_to_datetime(headers.get("retry-after", ""))
    except (ValueError, OverflowError):
        return None
    return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
