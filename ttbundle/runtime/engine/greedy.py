"""Finding or removing a request's sampling settings, which a drafter would silently ignore."""

from collections.abc import Mapping
from typing import Any

_ROUTES = (
    "/completions",
    "/completions/batch",
    "/responses",
    "/messages",
    "/chat",
    "/invocations",
    "/generate",
)
_NESTED = "sampling_params"
"""Where /generate takes its settings. The other routes accept this key and ignore it."""

_Neutral = Mapping[str, tuple[object, ...]]
"""Maps each setting to the values at which it has no effect. A dotted name is a nested key."""
_RANDOM: _Neutral = {"temperature": (0,), "top_p": (1,), "top_k": (0, -1), "min_p": (0,)}
_RESHAPING: _Neutral = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "use_beam_search": (False,),
    "logit_bias": ({},),
}
_CONSTRAINING: _Neutral = {
    "min_tokens": (0,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "thinking_token_budget": (),
    "structured_outputs": ({},),
    "response_format.type": ("text",),
    "text.format.type": ("text",),
    "output_config.format": (),
    # vLLM forces a call of a tool with a grammar.
    "tool_choice.type": ("auto", "none"),
}


def generates(path: str) -> bool:
    """Return whether the route at `path` generates text."""
    return path.rstrip("/").endswith(_ROUTES)


def sampling_settings(request: Mapping[str, Any]) -> list[str]:
    """Return the settings under which this request's answer would differ from the greedy one."""
    found = []
    for settings in _levels(request):
        greedy = settings.get("temperature") == 0 or settings.get("top_k") == 1
        found += _in_effect(settings, {**({} if greedy else _RANDOM), **_RESHAPING, "n": (1,)})
    return found + constraints(request)


def constraints(request: Mapping[str, Any]) -> list[str]:
    """Return the settings that restrict the answer's form. Even --force-greedy refuses a request with one."""
    return [name for settings in _levels(request) for name in _in_effect(settings, _CONSTRAINING)]


def as_greedy(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return the request with greedy decoding in place of its sampling settings."""
    outer, *nested = (
        {name: value for name, value in settings.items() if name not in _RANDOM and name not in _RESHAPING}
        # Left out, these two would come from the model's generation_config.json.
        | {"temperature": 0, "repetition_penalty": 1}
        for settings in _levels(request)
    )
    return outer | {_NESTED: nested[0]} if nested else outer


def _levels(request: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [request, request[_NESTED]] if isinstance(request.get(_NESTED), dict) else [request]


def _in_effect(settings: Mapping[str, Any], neutral: _Neutral) -> list[str]:
    found = []
    for path, values in neutral.items():
        value: Any = settings
        for key in path.split("."):
            # A string may replace a whole object, as in `"tool_choice": "required"`.
            value = value.get(key) if isinstance(value, Mapping) else value
        if value not in (None, *values):
            found.append(path.partition(".")[0])
    return found
