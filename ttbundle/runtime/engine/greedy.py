"""A drafter decodes greedily whatever a request says. These rules keep that from passing in silence."""

from __future__ import annotations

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

# Each setting with the values at which it does nothing.
_RANDOM: Mapping[str, tuple[object, ...]] = {
    "temperature": (0,),
    "top_p": (1,),
    "top_k": (0, -1),
    "min_p": (0,),
}
_RESHAPING: Mapping[str, tuple[object, ...]] = {
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "use_beam_search": (False,),
    "logit_bias": ({},),
}


def generates(path: str) -> bool:
    return path.rstrip("/").endswith(_ROUTES)


def sampling_settings(request: Mapping[str, Any]) -> list[str]:
    """The settings under which this request's answer would differ from the greedy one."""
    if isinstance(request.get(_NESTED), dict):
        request = request[_NESTED]
    greedy = request.get("temperature") == 0 or request.get("top_k") == 1
    neutral = {**({} if greedy else _RANDOM), **_RESHAPING, "n": (1,)}
    return [name for name, values in neutral.items() if request.get(name) not in (None, *values)]


def as_greedy(request: Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(request.get(_NESTED), dict):
        return {**request, _NESTED: _greedy(request[_NESTED])}
    return _greedy(request)


def _greedy(settings: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in settings.items() if name not in _RANDOM and name not in _RESHAPING}
    # Left out, these two would come from the model's generation_config.json.
    return {**kept, "temperature": 0, "repetition_penalty": 1}
