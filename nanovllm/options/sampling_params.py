"""How one request chooses its tokens, and when it stops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from nanovllm.options import checks
from nanovllm.options.checks import Count, Flag, Integer, Number, Positive, Text, parsed_as
from nanovllm.options.structured_outputs import StructuredOutputsParams, as_structured_outputs

MAX_SAMPLES = 65_536
MAX_BIASES = 1024  # entries of logit_bias
MAX_BAD_WORDS, MAX_BAD_WORD_LENGTH = 4096, 256

_Share = Annotated[Number, Field(ge=0, le=1)]
_Words = Annotated[Text, Field(min_length=1)]
_STOP = parsed_as(_Words | list[_Words], "a non-empty string or a list of them")
_BadWord = Annotated[Text, Field(max_length=MAX_BAD_WORD_LENGTH, pattern=r"\S")]
_BAD_WORDS = parsed_as(Annotated[list[_BadWord], Field(max_length=MAX_BAD_WORDS)])
# As in vLLM, an id may be text, like every key in JSON, and a bias is clamped to [-100, 100].
_BiasedId = Annotated[Count, BeforeValidator(lambda x: int(x) if isinstance(x, str) and x.isdecimal() else x)]
_Bias = Annotated[Number, BeforeValidator(lambda x: min(max(x, -100), 100) if isinstance(x, Real) else x)]
_BIASES = parsed_as(Annotated[dict[_BiasedId, _Bias], Field(max_length=MAX_BIASES)])


@dataclass(kw_only=True)
class SamplingParams:
    """Every field is checked here, and again when a call takes its own copy. See docs/api.md."""

    temperature: Annotated[Number, Field(ge=0)] = 1.0  # 0 is greedy
    top_p: _Share = 1.0
    top_k: Annotated[Integer, Field(ge=-1)] = 0  # 0 or -1 is off
    min_p: _Share = 0.0
    n: Annotated[Positive, Field(le=MAX_SAMPLES)] = 1
    seed: Integer | None = None
    max_tokens: Count | None = 256  # None: until EOS or the context's end; 0: only score the prompt
    min_tokens: Count = 0
    stop: Annotated[str | Sequence[str], _STOP] | None = None
    stop_token_ids: Annotated[Sequence[int], parsed_as(list[Count])] | None = None
    include_stop_str_in_output: Flag = False
    ignore_eos: Flag = False
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    repetition_penalty: Annotated[Number, Field(gt=0)] = 1.0
    logprobs: Count | None = None  # the number of alternatives; 0 gives only the token's own
    prompt_logprobs: Count | None = None
    skip_special_tokens: Flag = True
    truncate_prompt_tokens: Annotated[Integer, Field(ge=-1)] | None = None  # -1: as many as fit
    structured_outputs: Annotated[StructuredOutputsParams | Mapping[str, Any], parsed_as(Any)] | None = None
    logit_bias: Annotated[Mapping[int, float], _BIASES] | None = None
    allowed_token_ids: Annotated[Sequence[int], parsed_as(list[Count])] | None = None
    bad_words: Annotated[Sequence[str], _BAD_WORDS] | None = None
    thinking_token_budget: Count | None = None
    cache_salt: _Words | None = None  # only requests with the same salt share the prefix cache

    def __post_init__(self) -> None:
        checks.parse_fields(self, SamplingParams)
        if self.max_tokens == 0 and self.prompt_logprobs is None:
            raise ValueError("max_tokens=0 generates nothing: set prompt_logprobs to score the prompt")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise checks.refuse("min_tokens", "at most max_tokens", self.min_tokens)
        if self.truncate_prompt_tokens == 0:
            raise checks.refuse("truncate_prompt_tokens", "at least 1, or -1", 0)
        if self.allowed_token_ids == []:
            raise checks.refuse("allowed_token_ids", "a non-empty list", [])
        if self.structured_outputs is not None:
            self.structured_outputs = as_structured_outputs(self.structured_outputs)

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def prompt_tokens_kept(self, max_model_len: int) -> int:
        """What `truncate_prompt_tokens` keeps. -1 leaves room for the reply, up to half of the context."""
        if self.truncate_prompt_tokens != -1:
            return self.truncate_prompt_tokens or max_model_len
        reply = 1 if self.max_tokens is None else self.max_tokens
        return max_model_len - min(reply, max_model_len // 2)
