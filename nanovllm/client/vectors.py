"""Requests that return a vector, and generate nothing: embeddings, and a classifier's logits."""

import functools
from array import array
from collections.abc import Callable
from typing import Any, TypedDict

import numpy as np

from nanovllm.client.requests import RequestFactory, RequestSpec
from nanovllm.client.updates import Update
from nanovllm.options import checks
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.text.chat import Chat

_PARAMS = SamplingParams(temperature=0, seed=0, max_tokens=1)


class Classified(TypedDict):
    label: str
    probabilities: list[float]
    logits: list[float]


class Embedder:
    """The checked options of one call."""

    def __init__(
        self, factory: RequestFactory, dimensions: int | None, truncate_prompt_tokens: int | None
    ) -> None:
        self._factory, self._pooling = factory, factory.checkpoint.pooling
        if self._pooling.refusal:
            raise ValueError(f"this checkpoint cannot embed: {self._pooling.refusal}")
        width = factory.checkpoint.model.hidden_size
        self.dimensions = width if dimensions is None else checks.integer("dimensions", dimensions, 1, width)
        self._max_tokens = self._pooling.max_tokens
        if truncate_prompt_tokens is not None:
            params = SamplingParams(truncate_prompt_tokens=truncate_prompt_tokens)
            is_context = params.truncate_prompt_tokens == -1
            self._max_tokens = factory.max_model_len if is_context else params.truncate_prompt_tokens

    def requests(self, prompts: list[Any]) -> list[RequestSpec]:
        texts = [prompt for prompt in prompts if isinstance(prompt, str)]
        encoded = iter(self._encode(texts) if texts else ())
        ids = [next(encoded) if isinstance(prompt, str) else prompt for prompt in prompts]
        return _requests(self._factory, ids, self._cut)

    def vector(self, update: Update) -> np.ndarray:
        """It is cut before it is normalized, so that its length is 1 again."""
        vector = _vector_of(update)[: self.dimensions]
        return vector / max(np.linalg.norm(vector), 1e-12) if self._pooling.normalizes else vector

    def _encode(self, texts: list[str]) -> list[list[int]]:
        tokenizer, prefix = self._factory.tokenizer, self._pooling.prefix
        if self._pooling.lowercases:
            prefix, texts = prefix.lower(), [text.lower() for text in texts]
        if not self._pooling.uses_chat_template:
            return tokenizer.encode_batch([prefix + text for text in texts])
        system = [{"role": "system", "content": prefix}] if prefix else []
        conversations = [[*system, {"role": "user", "content": text}] for text in texts]
        return [tokenizer.encode_chat(each, {"add_generation_prompt": False}) for each in conversations]

    def _cut(self, prompt: Any) -> "array[int]":
        """Keep the text's start, and the end token that the model was trained to be read at."""
        ids = self._factory.token_ids(self._encode([prompt])[0] if isinstance(prompt, str) else prompt)
        if self._max_tokens is None or len(ids) <= self._max_tokens:
            return ids
        ending = self._ending[-self._max_tokens :]
        return ids[: self._max_tokens - len(ending)] + array("i", ending)

    @functools.cached_property
    def _ending(self) -> list[int]:
        """What is added after any text: the tokens in which two different texts end alike."""
        if self._factory.tokenizer.backend is None:
            return []
        first, second = self._encode(["a", "b"])
        count = next((i for i, (a, b) in enumerate(zip(first[::-1], second[::-1])) if a != b), 0)
        return first[len(first) - count :]


class Classifier:
    def __init__(self, factory: RequestFactory, chat: Chat) -> None:
        self._factory, self._chat = factory, chat
        self._labels, self._pooling = factory.checkpoint.model.labels, factory.checkpoint.pooling
        if not self._labels:
            raise ValueError("classify() needs a ...ForSequenceClassification checkpoint: try choose()")

    def requests(self, prompts: list[Any]) -> list[RequestSpec]:
        prompts = self._factory.tokenize_texts(prompts)
        return _requests(self._factory, prompts, self._without_padding, self._chat)

    def result(self, update: Update) -> Classified:
        logits, is_softmax = _vector_of(update).astype(np.float64), self._pooling.labels_are_exclusive
        total = np.logaddexp.reduce(logits) if is_softmax else np.logaddexp(logits, 0)
        label, probabilities = self._labels[logits.argmax()], np.exp(logits - total)
        return Classified(label=label, probabilities=probabilities.tolist(), logits=logits.tolist())

    def _without_padding(self, prompt: Any) -> "array[int]":
        """As in transformers, even if that drops a last EOS, which many checkpoints also pad with."""
        if self._chat.applies_to(prompt):
            text, encode = self._chat.render(prompt)
            prompt = encode(text)
        ids = self._factory.token_ids(prompt)
        while len(ids) > 1 and ids[-1] == self._pooling.pad_id:
            ids.pop()
        return ids


def _requests(
    factory: RequestFactory, prompts: list[Any], encode: Callable[[Any], Any], chat: Chat | None = None
) -> list[RequestSpec]:
    specs = []
    for index, prompt in enumerate(prompts):
        try:
            prompt, pictures = factory.without_images(prompt, chat)
            ids = encode(prompt)
            ids, images = factory.images.widen(ids, pictures) if pictures else (ids, ())
            if len(ids) > factory.max_model_len:
                raise ValueError(f"its {len(ids)} tokens exceed max_model_len={factory.max_model_len}")
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
        specs.append(RequestSpec(ids, _PARAMS, len(ids) + 1, images=images, is_pooled=True))
    return specs


def _vector_of(update: Update) -> np.ndarray:
    if update.vector is None:
        raise RuntimeError(f"prompt {update.number}: {update.error}")
    return update.vector
