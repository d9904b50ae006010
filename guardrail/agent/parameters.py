"""Changes a request's parameters so that another model takes it.

Each function returns the fields of the request to replace. Those that are None are to be left out.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from guardrail.trajectory.messages import Json, blocks_of, get, text_of, with_changes

TOKEN_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
SAMPLING = (
    *("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty"),
    *("logit_bias", "logprobs", "top_logprobs"),
)
OPTIONAL = (
    *(*SAMPLING, "stop", "reasoning", "reasoning_effort", "verbosity", "service_tier", "speed"),
    *("prediction", "prompt_cache_retention", "parallel_tool_calls"),
)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
MIN_THINKING_BUDGET = 1024
THINKING_BUDGET = 16_000  # in place of adaptive thinking, if `max_tokens` has room

# Such as claude-3-7-sonnet, claude-opus-4-5-20251101 or us.anthropic.claude-haiku-4-5.
_CLAUDE = re.compile(r"claude-(?:([a-z]+)-)?(\d+)(?:[-.](\d)(?!\d))?")
_GPT = re.compile(r"(?:^|[:/])(?:gpt-(\d)(?:\.(\d+))?|o\d)(?!\d)")
_REFUSAL = re.compile(r"unsupported|not support|deprecated|not permitted|cannot|only be set", re.IGNORECASE)
_MOST_TOKENS = re.compile(r"max_tokens: \d+ > (\d+)|supports at most (\d+) completion tokens")


def fit(model: str, request: Mapping[str, Any]) -> Json:
    """What `model` needs changed in `request`, by its provider's documents. An unknown one needs nothing."""
    if claude := _CLAUDE.search(model):
        changes = _for_claude(claude[1] or "", (int(claude[2]), int(claude[3] or 0)), request)
    elif gpt := _GPT.search(model):
        version = (int(gpt[1]), int(gpt[2] or 0)) if gpt[1] else None
        changes = _for_openai(model, version, request)
    else:
        changes = {}
    changes |= without_thinking_edits({**request, **changes})
    return {name: value for name, value in changes.items() if value != request.get(name)}


def without_thinking_edits(request: Mapping[str, Any]) -> Json:
    """Anthropic refuses the context edit that clears thinking, unless thinking is on."""
    if get(request.get("thinking"), "type") in ("enabled", "adaptive"):
        return {}
    return _without_context_edits(request, "clear_thinking")


def after_refusal(request: Mapping[str, Any], error: Any) -> Json:
    """What a provider's `error` says must change in `request`. It is an SDK's exception or a JSON object."""
    message = str(get(error, "message") or error)
    if most := _MOST_TOKENS.search(message):
        return _with_token_limit(request, int(most[1] or most[2]))
    if not _REFUSAL.search(f"{get(error, 'code')} {message}"):
        return {}
    named = str(get(error, "param")).partition(".")[0]
    if named == "max_tokens" and request.get("max_tokens"):
        return {"max_tokens": None, "max_completion_tokens": request["max_tokens"]}
    for name in OPTIONAL:
        is_named = name == named or re.search(rf"[`'\"]{name}[`'\".]", message)
        if is_named and request.get(name) is not None:
            return {name: None}
    return {}


def _for_claude(family: str, version: tuple[int, int], request: Mapping[str, Any]) -> Json:
    changes = _with_token_limit(request, _claude_token_limit(family, version))
    changes["speed"] = None  # few models have the fast mode, and it costs more

    forces_tool = get(request.get("tool_choice"), "type") in ("any", "tool")
    refuses_that = version >= (5, 5) or (version >= (5, 1) and family in ("fable", "mythos"))
    if forces_tool and refuses_that and family != "haiku":
        changes["tool_choice"] = {"type": "auto"}
    thinking = _claude_thinking(family, version, {**request, **changes})
    changes["thinking"] = thinking

    if version >= (4, 7):
        changes |= dict.fromkeys(SAMPLING)
    elif request.get("temperature") is not None:
        changes["top_p"] = None  # it takes only one of the two

    if version < (4, 5) or (version == (4, 5) and family != "opus"):
        efforts: Sequence[str] = ()
    elif version == (4, 5) or (version >= (5, 0) and get(thinking, "type") in ("disabled", "between_tools")):
        efforts = ("low", "medium", "high")
    elif version == (4, 6):
        efforts = ("low", "medium", "high", "max")
    else:
        efforts = EFFORTS[2:]
    if output := request.get("output_config"):
        inner = {"effort": _nearest_effort(output.get("effort"), efforts)}
        if version < (4, 7):
            inner["task_budget"] = None
        changes["output_config"] = with_changes(output, inner) or None

    if version < (4, 6):
        changes |= _without_context_edits(request, "compact")
    if version < (4, 8) and "system" in request and "messages" in request:
        changes["messages"] = []  # it takes no system message within a conversation, so the user says it
        for message in request["messages"]:
            if get(message, "role") != "system":
                changes["messages"].append(message)
            elif text := text_of(get(message, "content")):
                reminder = f"<system-reminder>\n{text}\n</system-reminder>"
                changes["messages"].append({"role": "user", "content": reminder})
    return changes


def _claude_token_limit(family: str, version: tuple[int, int]) -> int:
    if version >= (4, 6):
        return 128_000
    if family == "opus" and version < (4, 5):
        return 32_000
    if version >= (3, 7):
        return 64_000
    if version >= (3, 5):
        return 8192
    return 4096


def _claude_thinking(family: str, version: tuple[int, int], request: Mapping[str, Any]) -> Json | None:
    thinking: Json | None = request.get("thinking")
    if not thinking or version < (3, 7):
        return None
    kind = thinking.get("type")
    if kind in ("disabled", "between_tools"):
        if family == "sonnet" and version >= (5, 5):
            return {"type": "between_tools"}
        if family in ("fable", "mythos") or (family == "opus" and version >= (5, 5)):  # it always thinks
            return None
        return {"type": "disabled"}

    others = {name: value for name, value in thinking.items() if name not in ("type", "budget_tokens")}
    if version >= (4, 7) or (version == (4, 6) and kind == "adaptive"):
        return {"type": "adaptive", **others}
    max_tokens = request.get("max_tokens") or 2 * THINKING_BUDGET
    budget = thinking.get("budget_tokens") or min(THINKING_BUDGET, max_tokens // 2)
    budget = max(min(budget, max_tokens - 1), MIN_THINKING_BUDGET)
    if budget >= max_tokens or get(request.get("tool_choice"), "type") in ("any", "tool"):
        return {"type": "disabled"}
    return {"type": "enabled", "budget_tokens": budget, **others}


def _without_context_edits(request: Mapping[str, Any], prefix: str) -> Json:
    edits = blocks_of(get(request.get("context_management"), "edits"))
    kept = [edit for edit in edits if not str(get(edit, "type")).startswith(prefix)]
    if len(kept) == len(edits):
        return {}
    if not kept:
        return {"context_management": None}
    return {"context_management": {**request["context_management"], "edits": kept}}


def _for_openai(model: str, version: tuple[int, int] | None, request: Mapping[str, Any]) -> Json:
    """`version` is None for the o series."""
    changes = _with_token_limit(request, _openai_token_limit(model, version))
    if version is None or version < (5, 0):
        changes["verbosity"] = None
        if get(request.get("text"), "verbosity"):
            changes["text"] = with_changes(request["text"], {"verbosity": None}) or None
    efforts = _openai_efforts(model, version)
    if not efforts:
        included = [name for name in request.get("include") or () if not name.startswith("reasoning.")]
        return {**changes, "reasoning": None, "reasoning_effort": None, "include": included or None}

    is_chat = "messages" in request
    asked = request.get("reasoning_effort") or get(request.get("reasoning"), "effort")
    effort = _nearest_effort(asked, efforts)
    only_on_request = version is not None and version < (5, 5) and "none" in efforts
    reasons = effort != "none" and not (effort is None and only_on_request)
    # From 5.4 on, Chat Completions takes tools only with reasoning off. 5.5 is the exception.
    limits_tools = version is not None and version >= (5, 4) and version != (5, 5) and "none" in efforts
    if is_chat and reasons and limits_tools and request.get("tools"):
        effort = "none"
        reasons = False
    if request.get("reasoning"):
        changes["reasoning"] = with_changes(request["reasoning"], {"effort": effort})
    else:
        changes["reasoning_effort"] = effort

    if reasons:
        changes |= dict.fromkeys((*SAMPLING, "stop", "prediction"))
    if is_chat and request.get("max_tokens"):
        changes["max_completion_tokens"] = changes.get("max_tokens", request["max_tokens"])
        changes["max_tokens"] = None
    return changes


def _openai_efforts(model: str, version: tuple[int, int] | None) -> Sequence[str]:
    """The efforts that the model reasons at. There are none if it does not reason."""
    if version is None:
        return ("low", "medium", "high")
    if version < (5, 0) or "gpt-5-chat" in model:
        return ()
    if "-chat" in model:
        return ("medium",)
    if "-pro" in model and version == (5, 0):
        return ("high",)
    if "-pro" in model:
        return ("medium", "high", "xhigh")
    if "-codex" in model and version < (5, 3):
        return ("low", "medium", "high")
    if version == (5, 0):
        return ("minimal", "low", "medium", "high")
    if version == (5, 1):
        return ("none", "low", "medium", "high")
    if version < (5, 6):
        return ("none", "low", "medium", "high", "xhigh")
    always_reasons = version >= (6, 0) and not re.search(r"gpt-6-sol|-luna|-terra", model)
    if always_reasons:
        return EFFORTS[2:]
    return ("none", *EFFORTS[2:])


def _openai_token_limit(model: str, version: tuple[int, int] | None) -> int:
    if version is None:
        return 100_000
    if "-chat" in model or "gpt-4o" in model:
        return 16_384
    if version >= (5, 0):
        return 128_000
    if version == (4, 1):
        return 32_768
    return 4096


def _nearest_effort(asked: str | None, efforts: Sequence[str]) -> str | None:
    if asked not in EFFORTS or not efforts:
        return None
    return min(efforts, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(asked)))


def _with_token_limit(request: Mapping[str, Any], most: int) -> Json:
    return {name: most for name in TOKEN_LIMITS if (request.get(name) or 0) > most}
