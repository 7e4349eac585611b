"""How one request chooses its tokens, and when it stops."""

from collections.abc import Sequence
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
        self.seed = checks.integer_or_none("seed", self.seed)
        for name in "max_tokens", "logprobs", "prompt_logprobs":
            setattr(self, name, checks.integer_or_none(name, getattr(self, name), 0))
        keep = self.truncate_prompt_tokens
        self.truncate_prompt_tokens = checks.integer_or_none("truncate_prompt_tokens", keep, 1)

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


def _as_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise checks.refuse(name, "a list", values)
    return list(values)
