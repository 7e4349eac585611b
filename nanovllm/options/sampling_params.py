"""How one request chooses its tokens, and when it stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nanovllm.options import checks
from nanovllm.options.structured_outputs import StructuredOutputsParams, as_structured_outputs

MAX_SAMPLES = 65_536
MAX_BIASES = 1024  # entries of logit_bias
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 4096, 256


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
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None  # the number of alternatives; 0 gives only the token's own
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None

    def __post_init__(self) -> None:
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty)
        self.repetition_penalty = checks.positive("repetition_penalty", self.repetition_penalty)
        checks.flag("include_stop_str_in_output", self.include_stop_str_in_output)
        checks.flag("ignore_eos", self.ignore_eos)
        checks.flag("skip_special_tokens", self.skip_special_tokens)
        self.seed = checks.integer_or_none("seed", self.seed)
        for name in "max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget":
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
        if self.structured_outputs is not None:
            self.structured_outputs = as_structured_outputs(self.structured_outputs)
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if self.allowed_token_ids is not None:
            if not (ids := _as_list("allowed_token_ids", self.allowed_token_ids)):
                raise checks.refuse("allowed_token_ids", "a non-empty list", ids)
            self.allowed_token_ids = [checks.integer("each of allowed_token_ids", id_, 0) for id_ in ids]
        if self.bad_words is not None:
            self.bad_words = _bad_words(self.bad_words)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []


def _biases(given: Any) -> dict[int, float]:
    """As in vLLM, an id may be text, like every key in JSON, and a bias is clamped to [-100, 100]."""
    if not isinstance(given, Mapping):
        raise checks.refuse("logit_bias", "a dict from token ids to numbers", given)
    checks.integer("the number of entries in logit_bias", len(given), 0, MAX_BIASES)
    biases = {}
    for key, value in given.items():
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        id_ = checks.integer("each id of logit_bias", int(key) if is_digits else key, 0)
        is_infinite = isinstance(value, float) and abs(value) == float("inf")
        bias = value if is_infinite else checks.number("each value of logit_bias", value)
        biases[id_] = min(max(bias, -100.0), 100.0)
    return biases


def _bad_words(given: Any) -> list[str]:
    words = _as_list("bad_words", given)
    checks.integer("the number of bad_words", len(words), 0, MAX_BAD_WORDS)
    for word in words:
        if not checks.text("each of bad_words", word).strip():
            raise checks.refuse("each of bad_words", "more than white space", word)
        checks.integer("the length of each of bad_words", len(word), 1, MAX_BAD_WORD_LENGTH)
    return words


def _as_list(name: str, values: Any) -> list[Any]:
    if not isinstance(values, list | tuple | set | frozenset | range):
        raise checks.refuse(name, "a list", values)
    return list(values)
