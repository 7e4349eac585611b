"""The `speculative_config` option. Its keys are vLLM's, except for `adaptive` and `num_kvcache_blocks`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nanovllm.options import checks

MAX_SPECULATIVE_TOKENS = 64
MAX_LOOKUP = 64
_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization", "num_kvcache_blocks"),
}
_COMMON_KEYS = "method", "num_speculative_tokens", "adaptive"


@dataclass(frozen=True)
class SpeculativeConfig:
    """docs/speculation.md describes each key."""

    method: str
    num_speculative_tokens: int = 15  # on a GPU, a step of up to 16 tokens costs little more than one of 2
    adaptive: bool = True
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 8
    model: str = ""
    revision: str | None = None
    quantization: str | None = None
    num_kvcache_blocks: int | None = None

    def as_dict(self) -> dict[str, Any]:
        """The keys that its method takes, with the defaults filled in."""
        return {key: getattr(self, key) for key in _COMMON_KEYS + _KEYS[self.method]}


def read_speculative_config(given: Any) -> SpeculativeConfig:
    if not isinstance(given, Mapping):
        raise checks.refuse("speculative_config", "a dict, such as {'method': 'ngram'}", given)
    values = {key: value for key, value in given.items() if value is not None}
    method = values.setdefault("method", "draft_model" if "model" in values else None)
    checks.choice("speculative_config's method", method, _KEYS)
    for key in values:
        checks.choice(f"a key of speculative_config for {method!r}", key, _COMMON_KEYS + _KEYS[method])

    def count(key: str, low: int, high: int, default: int) -> int:
        values[key] = checks.integer(f"speculative_config's {key}", values.get(key, default), low, high)
        return values[key]

    defaults = SpeculativeConfig(method)
    count("num_speculative_tokens", 1, MAX_SPECULATIVE_TOKENS, defaults.num_speculative_tokens)
    shortest = count("prompt_lookup_min", 1, MAX_LOOKUP, defaults.prompt_lookup_min)
    if values.get("prompt_lookup_max") == 1 and given.get("prompt_lookup_min") is None:
        shortest = values["prompt_lookup_min"] = 1
    count("prompt_lookup_max", shortest, MAX_LOOKUP, max(shortest, defaults.prompt_lookup_max))
    checks.flag("speculative_config's adaptive", values.get("adaptive", True))
    if method == "draft_model":
        if not isinstance(model := values.get("model"), str | os.PathLike) or model == "":
            raise checks.refuse("speculative_config's model", "a folder or a Hugging Face id", model)
        values["model"] = os.fspath(model)
        checks.integer_or_none("speculative_config's num_kvcache_blocks", values.get("num_kvcache_blocks"), 1)
    return SpeculativeConfig(**values)
