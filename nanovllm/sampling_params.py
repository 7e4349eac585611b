"""How one request chooses its tokens, and when it stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nanovllm import checks

MAX_SAMPLES = 65_536


@dataclass(kw_only=True)
class SamplingParams:
    """Every field is checked here, and again when a call takes its own copy. See docs/api.md."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 is off
    min_p: float = 0.0
    n: int = 1
    seed: int | None = None
    max_tokens: int | None = 256  # None: until EOS or the context's end; 0: only score the prompt
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # the number of alternatives; 0 gives only the token's own
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.positive("top_p", self.top_p, high=1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty)
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        checks.flag("ignore_eos", self.ignore_eos)
        checks.flag("skip_special_tokens", self.skip_special_tokens)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed)
        for name, low in (
            ("max_tokens", 0),
            ("logprobs", 0),
            ("prompt_logprobs", 0),
            ("truncate_prompt_tokens", 1),
        ):
            if getattr(self, name) is not None:
                setattr(self, name, checks.integer(name, getattr(self, name), low))

        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError("max_tokens=0 generates nothing: set prompt_logprobs to score the prompt")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refuse("min_tokens", "at most max_tokens", self.min_tokens)
        if self.stop is not None and not isinstance(self.stop, str):
            self.stop = _as_list("stop", self.stop)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise checks.refuse("stop", "a non-empty string or a list of them", self.stop)
        if self.stop_token_ids is not None:
            ids = _as_list("stop_token_ids", self.stop_token_ids)
            self.stop_token_ids = [checks.integer("each of stop_token_ids", id_, 0) for id_ in ids]

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def checkpoint_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """The sampling values that a generation_config.json sets."""
    names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
    values = {name: generation_config[name] for name in names if generation_config.get(name) is not None}
    if generation_config.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        SamplingParams(**values)
    except ValueError as error:
        raise ValueError(f"generation_config.json: {error}") from None
    return values


def _as_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise checks.refuse(name, "a list", values)
    return list(values)
