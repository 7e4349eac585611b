"""The `speculative_config` option. Its keys are vLLM's, except for `adaptive`."""

import os
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from nanovllm.options import checks
from nanovllm.options.checks import Flag, Location, Positive

_Tokens = Annotated[Positive, Field(le=64)]
_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization", "num_kvcache_blocks"),
    "mtp": (),
}
_COMMON_KEYS = "method", "num_speculative_tokens", "adaptive"


@dataclass(frozen=True)
class SpeculativeConfig:
    """docs/speculation.md describes each key."""

    method: str
    num_speculative_tokens: _Tokens = 15  # on a GPU, a step of 16 tokens costs little more than one of 2
    adaptive: Flag = True
    prompt_lookup_min: _Tokens = 1
    prompt_lookup_max: _Tokens = 8
    model: str = ""
    revision: str | None = None
    quantization: Any = None
    num_kvcache_blocks: Positive | None = None

    def as_dict(self) -> dict[str, Any]:
        """The keys that its method takes, with the defaults filled in."""
        return {key: getattr(self, key) for key in _COMMON_KEYS + _KEYS[self.method]}


def read_speculative_config(given: Any) -> SpeculativeConfig:
    given = checks.parse("speculative_config", given, dict)
    values = {key: value for key, value in given.items() if value is not None}
    method = values.setdefault("method", "draft_model" if "model" in values else None)
    checks.choice("speculative_config.method", method, _KEYS)
    if method == "mtp":  # each token takes a pass, and a head is trained for only a few
        values.setdefault("num_speculative_tokens", 3)
    for key in values:
        checks.choice(f"a key of speculative_config for {method!r}", key, _COMMON_KEYS + _KEYS[method])
    if method == "draft_model":
        values["model"] = os.fspath(checks.parse("speculative_config.model", given.get("model"), Location))
    settings = checks.parse("speculative_config", values, SpeculativeConfig)
    shortest, longest = settings.prompt_lookup_min, settings.prompt_lookup_max
    if "prompt_lookup_max" in values:
        checks.integer("speculative_config.prompt_lookup_max", longest, shortest)
    return replace(settings, prompt_lookup_max=max(shortest, longest))
