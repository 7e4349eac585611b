"""LLM and SamplingParams with vLLM's defaults, arguments and outputs."""

import copy
import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any, TypedDict

from nanovllm import llm
from nanovllm.client.gathering import Gather
from nanovllm.client.requests import RequestSpec, as_prompts
from nanovllm.client.updates import Update
from nanovllm.client.vectors import Classifier, Embedder
from nanovllm.compat.vllm_outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    make_completion,
    make_logprobs,
    make_metrics,
)
from nanovllm.options import sampling_params
from nanovllm.options.vllm_names import translate
from nanovllm.text.spelling import Spelling

_SPECULATION = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


class RequestOutputKind(Enum):
    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams(sampling_params.SamplingParams):
    max_tokens: int | None = 16
    # The others cannot change what `generate` returns.
    detokenize: bool = True  # there is text either way
    spaces_between_special_tokens: bool = True  # vLLM's fast tokenizers add none either way
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE  # only for vLLM's streams
    extra_args: dict[str, Any] | None = None  # only for its plugins, which LLM refuses
    flat_logprobs: bool = False
    skip_clone: bool = False

    def __post_init__(self) -> None:
        for name in "logprobs", "prompt_logprobs":
            if isinstance(count := getattr(self, name), bool):
                setattr(self, name, int(count))
        super().__post_init__()
        if self.seed == -1:
            self.seed = None

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


@dataclass(kw_only=True)
class PoolingParams:
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None


class LLM(llm.LLM):
    """`generate`, `chat`, `embed` and `classify` return vLLM's outputs. The other methods are our own."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        if options.get("tokenizer") == model:
            del options["tokenizer"]
        self._uses_generation_config = options.get("generation_config") != "vllm"
        if not self._uses_generation_config:
            del options["generation_config"]
        speculation = {key: options.pop(name, None) for name, key in _SPECULATION.items()}
        if given := {key: value for key, value in speculation.items() if value is not None}:
            options["speculative_config"] = {**(options.get("speculative_config") or {}), **given}
        super().__init__(model, **{"seed": 0, **translate(options)})
        self._spelling, self._request_ids = Spelling(self._client.tokenizer), itertools.count()

    def generate(  # type: ignore[override]
        self, prompts: Any, sampling_params: llm.Params = None, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        if unknown := translate(options):
            raise TypeError(f"generate() has no argument {next(iter(unknown))!r}")
        prompts = [_unwrap(prompt) for prompt in as_prompts(prompts)]
        samples = self._factory.for_batch(prompts, self._or_default(sampling_params))
        texts = [each.get("prompt") if isinstance(each, Mapping) else each for each in prompts]
        return self._run(samples, [each if isinstance(each, str) else None for each in texts], use_tqdm)

    def chat(  # type: ignore[override]
        self, messages: Any, sampling_params: llm.Params = None, use_tqdm: bool = True, **options: Any
    ) -> list[RequestOutput]:
        chat = self._chat(translate(options))
        samples = self._factory.for_conversations(messages, self._or_default(sampling_params), False, chat)
        texts = [self._client.tokenizer.decode(each[0].prompt_ids) for each in samples]
        return self._run(samples, texts, use_tqdm)

    def embed(  # type: ignore[override]
        self,
        prompts: Any,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
    ) -> list[PoolingRequestOutput]:
        params = pooling_params or PoolingParams()
        limit = truncate_prompt_tokens or params.truncate_prompt_tokens
        embedder = Embedder(self._factory, params.dimensions, limit)
        specs = embedder.requests([_unwrap(prompt) for prompt in as_prompts(prompts)])
        return self._pool(specs, lambda update: EmbeddingOutput(embedder.vector(update).tolist()), use_tqdm)

    def classify(self, prompts: Any, *, use_tqdm: bool = True) -> list[PoolingRequestOutput]:  # type: ignore[override]
        classifier = Classifier(self._factory, self._chat({"add_generation_prompt": False}))
        specs = classifier.requests([_unwrap(prompt) for prompt in as_prompts(prompts)])
        return self._pool(
            specs, lambda u: ClassificationOutput(classifier.result(u)["probabilities"]), use_tqdm
        )

    def get_tokenizer(self) -> Any:
        return self.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """Unlike `default_sampling_params`, this obeys `max_new_tokens` and ignores `do_sample`."""
        stored = self._client.checkpoint.generation_config if self._uses_generation_config else {}
        names = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
        values = {name: stored.get(name) for name in names} | {"max_tokens": stored.get("max_new_tokens")}
        return SamplingParams(**{name: value for name, value in values.items() if value is not None})

    def reset_prefix_cache(self) -> bool:  # type: ignore[override]
        super().reset_prefix_cache()
        return True  # vLLM says whether it could

    def exit(self) -> None:
        """nano-vllm's name for close()."""
        self.close()

    def _or_default(self, params: llm.Params) -> llm.Params:
        return self.get_default_sampling_params() if params is None else params

    def _gather(self, specs: list[RequestSpec], build: Callable[..., Any], use_tqdm: bool) -> Any:
        """For each request in turn, its update and what `build` makes of it."""
        self._client.check_open()
        return Gather(specs, build, zip, bool(use_tqdm)).run(self._client)

    def _pool(
        self, specs: list[RequestSpec], read: Callable[[Update], Any], use_tqdm: bool
    ) -> list[PoolingRequestOutput]:
        finished = self._gather(specs, lambda _, update: read(update), use_tqdm)
        return [
            PoolingRequestOutput(str(number), outputs, spec.prompt_ids.tolist(), update.num_cached_tokens)
            for spec, (update, outputs), number in zip(specs, finished, self._request_ids)
        ]

    def _run(
        self, samples: list[list[RequestSpec]], texts: Sequence[str | None], use_tqdm: bool
    ) -> list[RequestOutput]:
        build, arrival = partial(make_completion, self._spelling), (time.time(), time.perf_counter())
        finished = self._gather([spec for each in samples for spec in each], build, use_tqdm)
        results = []
        for specs, text in zip(samples, texts):
            updates, outputs = zip(*itertools.islice(finished, len(specs)))
            for index, output in enumerate(outputs):
                output.index = index
            ids, first, scores = specs[0].prompt_ids.tolist(), updates[0], None
            if (count := specs[0].params.prompt_logprobs) is not None:
                scores = [None, *make_logprobs(self._spelling, ids[1:], first.prompt_logprobs, count)]
            id_, metrics = str(next(self._request_ids)), make_metrics(updates, *arrival)
            results.append(
                RequestOutput(id_, text, ids, scores, [*outputs], first.num_cached_tokens, metrics)
            )
        return results


def _unwrap(prompt: Any) -> Any:
    """The text of a TextPrompt without images. Any unknown key in a prompt's dict is refused."""
    if not isinstance(prompt, Mapping):
        return prompt
    keys = {key for key in prompt if prompt[key] is not None}
    if extra := sorted(keys - {"prompt", "prompt_token_ids", "multi_modal_data"}):
        raise ValueError(f"a prompt has {extra[0]!r}, but nanovllm takes only text, token ids and images")
    return prompt["prompt"] if keys == {"prompt"} else prompt
