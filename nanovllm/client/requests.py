"""Validates prompts and turns them into RequestSpecs, so that nothing unchecked reaches the device."""

import itertools
import secrets
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from nanovllm.client.image_prompts import ImagePrompts, split_prompt
from nanovllm.engine.caches.image_rows import PromptImage
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.vision.pictures import Picture
from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.step import Limits
from nanovllm.text.chat import Chat
from nanovllm.text.constraints.constraint import Rules
from nanovllm.text.constraints.rules import RuleFactory
from nanovllm.text.messages import as_list, images_in, is_conversation, is_message, plain_conversation
from nanovllm.text.parser import ReplyFormat
from nanovllm.text.tokenizer import Tokenizer

Prompt = str | list[int] | Mapping[str, Any]
Conversation = list[dict[str, Any]]
Encoder = Callable[[Any], Any]  # turns what a caller gave into a Prompt or a Conversation

MAX_SHARED_PARAMS = 1024  # copies that a call keeps to share. Its source may be endless
_NO_IDS: frozenset[int] = frozenset()


class RequestSpec(NamedTuple):
    """A checked request, as its caller keeps it. The engine works on a Request of its own."""

    prompt_ids: "array[int]"  # never changed: the `n` samples of a prompt share them
    params: SamplingParams
    max_length: int = 0  # of the prompt and the output together
    stop_ids: frozenset[int] = frozenset()
    noise_key: int = 0
    first_scored: int | None = None  # prompt tokens from this position on get log-probabilities
    rules: Rules | None = None  # which tokens it may sample, if not all
    reply_format: ReplyFormat | None = None  # for a conversation
    is_json: bool = False  # whether its answer must be JSON. With tools, `params` has only their grammar
    images: Sequence[PromptImage] = ()
    error: str | None = None  # for an invalid prompt that was skipped: it only keeps its place in the outputs
    offsets: bool = False  # fill in Update.offsets, which takes one decoder call for each token
    is_pooled: bool = False  # it returns a vector, and generates nothing


def skipped(name: str, error: ValueError, params: SamplingParams, skip_invalid: bool) -> RequestSpec:
    """The stand-in for an invalid prompt, if the caller allows one."""
    if not skip_invalid:
        raise ValueError(f"{name}: {error}") from None
    return RequestSpec(array("i"), params, is_json=_is_json(params), error=str(error))


def _is_json(params: SamplingParams) -> bool:
    form: Any = params.structured_outputs
    return bool(form and (form.json or form.json_object))


def _detached(specs: list[RequestSpec]) -> list[RequestSpec]:
    for image in specs[0].images:
        image.picture.detach()
    return specs


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt or many, as a list."""
    prompts = list(_as_iterable(as_list(prompts)))
    return [prompts] if prompts and isinstance(prompts[0], int | np.integer) else prompts


def as_conversations(messages: Any) -> list[Any]:
    """One conversation or many, as a list."""
    if isinstance(messages, str | bytes | Mapping | Set) or not isinstance(messages, Iterable):
        raise checks.refuse("messages", "a list of messages, or a list of such lists", messages)
    conversations = list(_as_iterable(messages))
    return [conversations] if conversations and isinstance(conversations[0], Mapping) else conversations


def _as_iterable(prompts: Any) -> Iterable[Any]:
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        return _rows(prompts)
    if isinstance(prompts, str | Mapping) or is_conversation(prompts):
        return [prompts]
    if hasattr(prompts, "columns"):  # a loop over a data frame gives the names of its columns
        raise ValueError("prompts must be one column of a data frame, not the whole frame")
    if isinstance(prompts, bytes | bytearray | Set) or not isinstance(prompts, Iterable):
        raise checks.refuse("prompts", "a prompt or a list of prompts", prompts)
    return prompts


def _rows(encoding: Mapping[str, Any]) -> list[Any]:
    """The prompts in what a transformers tokenizer returns, without their padding."""
    rows, masks = as_list(encoding["input_ids"]), as_list(encoding.get("attention_mask"))
    if not (isinstance(rows, list) and rows and isinstance(as_list(rows[0]), list)):
        rows, masks = [rows], masks and [masks]
    try:
        pairs = zip(rows, masks or (), strict=True)
        return [[id_ for id_, used in zip(*pair, strict=True) if used] for pair in pairs] if masks else rows
    except (TypeError, ValueError):
        raise ValueError("attention_mask must have the shape of input_ids") from None


class RequestFactory:
    """Any thread may call it."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, limits: Limits, seed: int | None
    ) -> None:
        self.tokenizer, self.checkpoint, self.max_model_len = tokenizer, checkpoint, limits.max_model_len
        self.images = ImagePrompts(checkpoint.vision, tokenizer, limits)
        self._vocab_size = checkpoint.model.vocab_size
        eos_ids = checkpoint.eos_ids | tokenizer.eos_ids
        self._eos_ids = frozenset(id_ for id_ in eos_ids if id_ < self._vocab_size)
        self._rules = RuleFactory(tokenizer, self._vocab_size, self._eos_ids)
        self._seed = secrets.randbits(64) if seed is None else seed
        self._num_unseeded = itertools.count()

    def default_params(self, **overrides: Any) -> SamplingParams:
        return SamplingParams(**{**self.checkpoint.sampling_defaults, **overrides})

    def for_batch(
        self,
        prompts: list[Any],
        params: Any,
        skip_invalid: bool = False,
        encode: Encoder | None = None,
        chat: Chat | None = None,
    ) -> list[list[RequestSpec]]:
        """Each prompt's requests. `params` is one SamplingParams, a list with one for each, or None.

        With `chat`, a prompt may be a conversation.
        """
        if isinstance(params, list | tuple) and len(params) != len(prompts):
            counts = f"{len(params)} SamplingParams for {len(prompts)} prompts"
            raise ValueError(f"got {counts}: give one, or one each")
        prompts = prompts if encode else self.tokenize_texts(prompts)
        return list(self._for_each(prompts, params, skip_invalid, encode, chat))

    def for_conversations(
        self, messages: Any, params: Any, skip_invalid: bool, chat: Chat
    ) -> list[list[RequestSpec]]:
        """As `for_batch`, but a prompt that is not a conversation is invalid."""
        return self.for_batch(as_conversations(messages), params, skip_invalid, plain_conversation, chat)

    def for_iterable(
        self, prompts: Iterable[Any], params: Any, skip_invalid: bool, chat: Chat
    ) -> Iterator[RequestSpec]:
        """The requests of prompts or conversations, read as needed. So is an iterable of `params`."""
        samples = self._for_each(_as_iterable(prompts), params, skip_invalid, None, chat)
        return itertools.chain.from_iterable(map(_detached, samples))

    def _for_each(
        self, prompts: Any, params: Any, skip_invalid: bool, encode: Encoder | None, chat: Chat | None
    ) -> Iterator[list[RequestSpec]]:
        is_shared = isinstance(params, Mapping) or not isinstance(params, Iterable)
        all_params = itertools.repeat(self._own_params(params)) if is_shared else self._own_copies(params)

        def read() -> Iterator[list[RequestSpec]]:
            for index, prompt in enumerate(prompts):
                if (own := next(all_params, None)) is None:
                    raise ValueError(f"prompt {index}: there are more prompts than SamplingParams")
                try:
                    prompt = encode(prompt) if encode else prompt
                    if chat and chat.applies_to(prompt):
                        specs = self.chat_requests(prompt, own, chat)
                    else:
                        specs = self.requests(prompt, own)
                except ValueError as error:
                    specs = [skipped(f"prompt {index}", error, own, skip_invalid)] * own.n
                yield specs
            if not is_shared and next(all_params, None):
                raise ValueError("there are more SamplingParams than prompts")

        return read()  # not a generator itself, so that shared `params` are copied at once

    def requests(
        self,
        prompt: Any,
        params: SamplingParams,
        reply: ReplyFormat | None = None,
        pictures: Sequence[Picture] = (),
    ) -> list[RequestSpec]:
        """The `params.n` requests of one prompt. Raises a ValueError if they could never run."""
        if not self.checkpoint.model.has_lm_head:
            method = "classify()" if self.checkpoint.model.labels else "embed()"
            raise ValueError(f"this checkpoint has no lm_head, so it cannot generate text: use {method}")
        ids, images = self.with_images(prompt, pictures)
        if params.truncate_prompt_tokens:
            cut = max(len(ids) - params.prompt_tokens_kept(self.max_model_len), 0)
            if any(image.start < cut < image.end for image in images):
                raise ValueError("truncate_prompt_tokens would cut an image in two")
            ids = ids[cut:]
            images = [image._replace(start=image.start - cut) for image in images if image.start >= cut]
        room = self.max_model_len - len(ids)
        if room < (0 if params.max_tokens == 0 else 1):
            raise ValueError(
                f"its {len(ids)} tokens leave no room to generate in max_model_len={self.max_model_len}; "
                "shorten it, or set truncate_prompt_tokens"
            )
        # A request that only scores samples a token like any other, and the engine drops it.
        max_length = len(ids) + max(1, room if params.max_tokens is None else min(room, params.max_tokens))
        grammar = reply.grammar if reply else params.structured_outputs
        stop_ids = _NO_IDS if params.ignore_eos and not grammar else self._eos_ids
        if params.stop_token_ids:
            checks.integer("each of stop_token_ids", max(params.stop_token_ids), 0, self._vocab_size - 1)
            stop_ids |= frozenset(params.stop_token_ids)
        if params.min_tokens and len(stop_ids) == self._vocab_size:
            raise ValueError("min_tokens leaves nothing to generate, since every token is a stop token")
        if params.stop and self.tokenizer.transformers is None:
            raise ValueError("stop strings need a tokenizer, and this checkpoint has none")
        # In hex, since Python will not print every int in decimal.
        seed = f"{self._seed:x}/{next(self._num_unseeded)}" if params.seed is None else f"{params.seed:x}"
        noise_keys = [xxh3_64_intdigest(f"{seed}#{sample}".encode()) for sample in range(params.n)]
        first_scored = 1 if params.prompt_logprobs is not None and len(ids) > 1 else None
        rules = self._rules.rules(ids, params, reply)
        is_json = _is_json(params)
        return [
            RequestSpec(ids, params, max_length, stop_ids, key, first_scored, rules, reply, is_json, images)
            for key in noise_keys
        ]

    def chat_requests(self, messages: Any, params: SamplingParams, chat: Chat) -> list[RequestSpec]:
        """The same for a conversation."""
        _, pictures = self.without_images(messages, chat)
        specs = self.requests(*chat.prompt(messages, params), pictures)
        return [spec._replace(is_json=True) for spec in specs] if _is_json(params) else specs

    def without_images(self, prompt: Any, chat: Chat | None = None) -> tuple[Any, list[Picture]]:
        """The prompt, in which each image is still one placeholder, and its images.

        A conversation's images are read only with its `chat`, which says whether it may name files.
        """
        sources: list[Any] = []
        if isinstance(prompt, Mapping):
            prompt, sources = split_prompt(prompt)
        elif chat and is_conversation(prompt):
            sources = images_in(plain_conversation(prompt))
        return prompt, self.images.read(sources, is_remote=bool(chat and chat.is_remote))

    def with_images(
        self, prompt: Any, pictures: Sequence[Picture] = ()
    ) -> tuple["array[int]", Sequence[PromptImage]]:
        """A prompt's ids and images. Those are its own "multi_modal_data", or else `pictures`."""
        if isinstance(prompt, Mapping):
            prompt, pictures = self.without_images(prompt)
        ids = self.token_ids(prompt)
        return self.images.widen(ids, pictures) if pictures else (ids, ())

    def token_ids(self, prompt: Any) -> "array[int]":
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        elif isinstance(prompt, Mapping) and "prompt_token_ids" in prompt:
            prompt = prompt["prompt_token_ids"]
        elif isinstance(prompt, Mapping) and "input_ids" in prompt:
            prompt = _rows(prompt)
        prompt = as_list(prompt)
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], list):
            (prompt,) = prompt  # a batch of one, as with return_tensors="pt"
        if is_message(prompt) or is_conversation(prompt):
            raise ValueError("it is a chat message or a conversation, which chat() takes")
        if not isinstance(prompt, list | tuple | range):
            raise checks.refuse("it", "text, a list of token ids or {'prompt_token_ids': [...]}", prompt)
        if not prompt:
            raise ValueError("it has no tokens")
        try:
            ids = array("i", struct.pack(f"{len(prompt)}i", *prompt))  # twice as fast as array("i", prompt)
            # 0 and 1 are suspects too, since pack() takes True for 1. They and negative ids wrap around here.
            suspects = (np.frombuffer(ids, np.uint32) - 2 >= self._vocab_size - 2).nonzero()[0].tolist()
            wrong = [i for i in suspects if isinstance(prompt[i], bool | np.bool_) or ids[i] not in (0, 1)]
        except (TypeError, struct.error):
            wrong = list(range(len(prompt)))
        for position in wrong:
            checks.integer(f"the token id at position {position}", prompt[position], 0, self._vocab_size - 1)
        return ids

    def _own_copies(self, all_params: Iterable[Any]) -> Iterator[SamplingParams]:
        """Equal ones share a copy, since checking one takes longer than checking a short prompt."""
        latest: dict[int | None, SamplingParams] = {}  # by max_tokens, which often differs among prompts
        for each in all_params:
            try:
                is_known = isinstance(each, SamplingParams) and each == latest.get(each.max_tokens)
            except (TypeError, ValueError):  # a field has been set to an array
                is_known = False
            own = latest[each.max_tokens] if is_known else self._own_params(each)
            if len(latest) == MAX_SHARED_PARAMS:
                latest.clear()
            latest[own.max_tokens] = own
            yield own

    def _own_params(self, params: Any) -> SamplingParams:
        """A checked copy, so that the caller may go on changing theirs.

        It is never of a subclass, which a tensor-parallel worker could not import from the caller's script.
        """
        if params is None:
            return self.default_params()
        if not isinstance(params, SamplingParams):
            raise checks.refuse("sampling_params", "a SamplingParams, or one for each prompt", params)
        return SamplingParams(**{field.name: getattr(params, field.name) for field in fields(SamplingParams)})

    def tokenize_texts(self, prompts: list[Any]) -> list[Any]:
        """Replace the texts among `prompts` by their ids. One call uses all cores, unlike one for each."""
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        try:
            encoded = iter(self.tokenizer.encode_batch(texts) if texts else ())
        except ValueError:
            return prompts  # requests() will raise the same error again, for the prompt that caused it
        return [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
