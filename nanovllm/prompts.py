"""The door: what callers give becomes checked requests here, so nothing unchecked reaches the device."""

import itertools
import secrets
from array import array
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from nanovllm import checks
from nanovllm.engine import Engine
from nanovllm.sampling_params import SamplingParams
from nanovllm.scheduling.request import Request

Prompt = str | list[int] | Mapping[str, Any]
Conversation = list[dict[str, Any]]


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and isinstance(value[0], Mapping)
        and "role" in value[0]
    )


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if isinstance(prompts, bytes | bytearray | Set) or not isinstance(prompts, Iterable):
        raise checks.refuse("prompts", "a prompt or a list of prompts", prompts)
    prompts = list(prompts)
    return [prompts] if prompts and isinstance(prompts[0], int | np.integer) else prompts


class RequestFactory:
    def __init__(self, engine: Engine) -> None:
        self._tokenizer, self._checkpoint = engine.tokenizer, engine.checkpoint
        self._max_model_len = engine.limits.max_model_len
        self._vocab_size = engine.checkpoint.model.vocab_size
        eos_ids = engine.checkpoint.eos_ids | engine.tokenizer.eos_ids
        self._eos_ids = frozenset(id_ for id_ in eos_ids if id_ < self._vocab_size)
        self._seed = secrets.randbits(64) if engine.config.seed is None else engine.config.seed
        self._num_unseeded = itertools.count()

    def default_params(self, **overrides: Any) -> SamplingParams:
        return SamplingParams(**{**self._checkpoint.sampling_defaults, **overrides})

    def own_params(self, params: Any) -> SamplingParams:
        """A checked copy, so that the caller may go on changing theirs."""
        if params is None:
            return self.default_params()
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams, or one for each prompt", params)
        return replace(params)

    def params_for(self, params: Any, num_prompts: int) -> list[SamplingParams]:
        if not isinstance(params, list | tuple):
            return [self.own_params(params)] * num_prompts
        if len(params) != num_prompts:
            raise ValueError(
                f"got {len(params)} SamplingParams for {num_prompts} prompts: give one, or one each"
            )
        return [self.own_params(each) for each in params]

    def tokenize_texts(self, prompts: list[Any]) -> list[Any]:
        """Replace the texts among `prompts` by their ids. One call uses all cores, unlike one for each."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        try:
            encoded = iter(self._tokenizer.encode_batch(texts) if texts else ())
        except ValueError:
            return prompts  # requests() will find out whose fault it is
        return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]

    def requests(self, prompt: Any, params: SamplingParams, streamed: bool = False) -> list[Request]:
        """The `params.n` requests of one prompt. Raises a ValueError if they could never run."""
        ids = self.token_ids(prompt)
        if params.truncate_prompt_tokens:
            ids = ids[-params.truncate_prompt_tokens :]
        room = self._max_model_len - len(ids)
        if room < (0 if params.max_tokens == 0 else 1):
            raise ValueError(
                f"its {len(ids)} tokens leave no room to generate in max_model_len={self._max_model_len}; "
                "shorten it, or set truncate_prompt_tokens"
            )
        # A request that only scores samples a token like any other, and the engine drops it.
        max_length = len(ids) + max(1, room if params.max_tokens is None else min(room, params.max_tokens))
        stop_ids = frozenset() if params.ignore_eos else self._eos_ids
        if params.stop_token_ids:
            checks.integer("each of stop_token_ids", max(params.stop_token_ids), 0, self._vocab_size - 1)
            stop_ids |= frozenset(params.stop_token_ids)
        if params.min_tokens and len(stop_ids) == self._vocab_size:
            raise ValueError("min_tokens leaves nothing to generate, since every token is a stop token")
        seed = f"{self._seed:x}/{next(self._num_unseeded)}" if params.seed is None else f"{params.seed:x}"
        return [
            Request(
                ids[:],
                params,
                max_length,
                stop_ids,
                noise_key=xxh3_64_intdigest(f"{seed}#{sample}".encode()),
                next_scored=1 if params.prompt_logprobs is not None and len(ids) > 1 else None,
                streamed=streamed,
                detokenizer=self._tokenizer.detokenizer(ids, params) if streamed or params.stop else None,
            )
            for sample in range(params.n)
        ]

    def token_ids(self, prompt: Any) -> "array[int]":
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt)
        elif isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
            prompt = prompt["prompt_token_ids"]
        if hasattr(prompt, "tolist"):
            prompt = prompt.tolist()
        if is_conversation(prompt) or is_conversation([prompt]):
            raise ValueError("it is a chat message or a conversation, which chat() takes")
        if not isinstance(prompt, list | tuple | range):
            raise checks.refuse("it", "text, a list of token ids or {'prompt_token_ids': [...]}", prompt)
        if not prompt:
            raise ValueError("it has no tokens")
        try:
            ids = array("i", prompt)
            # Read as unsigned, a negative id is a huge one. And array() would take True for 1.
            valid = np.frombuffer(ids, np.uint32).max() < self._vocab_size and not isinstance(prompt[0], bool)
        except (TypeError, OverflowError):
            valid = False
        if not valid:
            for position, id_ in enumerate(prompt):
                checks.integer(f"the token id at position {position}", id_, 0, self._vocab_size - 1)
        return ids


def refused(error: ValueError, params: SamplingParams) -> list[Request]:
    """Stand-ins that keep an invalid prompt's places among the outputs."""
    return [Request(array("i"), params, 0, finish_reason="error", error=str(error)) for _ in range(params.n)]
