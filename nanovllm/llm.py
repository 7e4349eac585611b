"""The Python interface."""

import os
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from nanovllm.client import calls
from nanovllm.client.client import EngineClient
from nanovllm.client.outputs import (
    Chosen,
    Delta,
    Output,
    Result,
    Score,
    make_chosen,
)
from nanovllm.client.requests import Conversation, Prompt, as_prompts
from nanovllm.client.scoring import choosing_requests, scoring_requests
from nanovllm.log import show_log_unless_configured
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.retrieval.prompts import DEFAULT_TEMPLATE, OrderMemory, PromptBuilder, RetrievalPrompt
from nanovllm.text.chat import Chat, ChatOptions

Params = SamplingParams | Sequence[SamplingParams] | None
Inputs = Prompt | Conversation | Sequence[Prompt | Conversation]
T = TypeVar("T")


class LLM:
    """A model, loaded and ready to generate. docs/api.md lists the options. Any thread may call it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model, **options)
        show_log_unless_configured()
        self._client = client = EngineClient(config)
        self._factory = client.factory
        self._orders = OrderMemory(client.limits.block_size, client.is_cached)
        self._finalizer = weakref.finalize(self, client.close)
        self._finalizer.atexit = False  # the process's end frees everything, and workers follow their parent

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        skip_invalid: bool = False,
    ) -> Result:
        """Complete one prompt or many. Each is text, a list of ids or {"prompt_token_ids": [...]}."""
        self._client.check_open()
        samples = self._factory.for_batch(as_prompts(prompts), sampling_params, skip_invalid)
        return calls.generate(self._client, samples, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Result:
        """Answer one conversation or many. Each output has a `message` that can be appended to it."""
        self._client.check_open()
        chat = self._chat(chat_options)
        samples = self._factory.for_conversations(messages, sampling_params, skip_invalid, chat)
        return calls.generate(self._client, samples, use_tqdm)

    def stream(self, prompts: Inputs, sampling_params: Params = None, **chat_options: Any) -> Iterator[Delta]:
        """Yield each token and its text as it comes. Leaving the loop cancels the rest."""
        self._client.check_open()
        samples = self._factory.for_batch(as_prompts(prompts), sampling_params, chat=self._chat(chat_options))
        return self._keep_open(calls.stream(self._client, [spec for each in samples for spec in each]))

    def generate_iter(
        self,
        prompts: Iterable[Prompt | Conversation],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Iterator[tuple[int, Output]]:
        """Read prompts or conversations a window at a time, and yield (index, output) as each ends.

        If a prompt is invalid, or reading one fails, those before it are still yielded before the error.
        """
        self._client.check_open()
        specs = self._factory.for_iterable(prompts, sampling_params, skip_invalid, self._chat(chat_options))
        return self._keep_open(calls.iterate(self._client, specs))

    def generate_with_context(
        self,
        questions: str | Sequence[str],
        documents: Sequence[str] | Sequence[Sequence[str]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        system: str | None = None,
        reorder: bool = True,
        annotate_order: bool = False,
        template: str = DEFAULT_TEMPLATE,
        titles: Sequence[str] | Sequence[Sequence[str] | None] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        skip_invalid: bool = False,
    ) -> Result:
        """Answer each question from its documents, which are reordered so that prompts share prefixes.

        `documents[i]` are question i's texts, best first, and `titles[i]` their names. `template` is the
        user's message. Each output's `document_order` holds indices into `documents[i]`.
        """
        start = time.perf_counter()
        self._client.check_open()
        tokenizer = self._client.tokenizer
        builder = PromptBuilder(tokenizer, system, template, annotate_order, chat_template_kwargs)
        prompts, run_order = builder.build(questions, documents, titles, reorder, self._orders)
        samples = self._factory.for_batch(prompts, sampling_params, skip_invalid, RetrievalPrompt.token_ids)
        result = calls.generate(self._client, samples, use_tqdm, start, run_order)
        orders = (prompt.order for prompt, each in zip(prompts, samples) for _ in each)
        for output, order in zip(result["outputs"], orders):
            output["document_order"] = order.copy()
        for index in run_order:
            self._orders.remember(prompts[index], samples[index][0].prompt_ids)
        return result

    def score(
        self, contexts: Inputs, continuations: Prompt | Sequence[Prompt], **chat_options: Any
    ) -> list[Score]:
        """Each continuation's log-probability after its context, and whether greedy decoding gives it."""
        self._client.check_open()
        specs = scoring_requests(self._factory, self._chat(chat_options), contexts, continuations)
        return calls.score(self._client, specs)

    def choose(
        self, prompts: Inputs, choices: Sequence[str] | Sequence[Sequence[str]], **chat_options: Any
    ) -> list[Chosen]:
        """For each prompt, the likeliest of the choices and the probability of each."""
        self._client.check_open()
        all_choices, specs = choosing_requests(self._factory, self._chat(chat_options), prompts, choices)
        scores = iter(calls.score(self._client, specs))
        return [make_chosen(own, [next(scores) for _ in own]) for own in all_choices]

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the checkpoint has none."""
        return self._client.tokenizer.public

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The sampling values of the checkpoint's generation_config.json."""
        return self._factory.default_params(**overrides)

    def stats(self) -> dict[str, int]:
        return self._client.stats()

    def reset_prefix_cache(self) -> None:
        self._client.reset_prefix_cache()
        self._orders.clear()

    def update_weights(self, source: str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]) -> None:
        """Overwrite any of the weights, from a folder or from (name, tensor) under transformers' names."""
        self._client.update_weights(source)
        self._orders.clear()

    def sleep(self, level: int = 1) -> None:
        """Free the GPU. Level 1 moves the weights to the host. Level 2 drops them, until they are updated."""
        self._client.sleep(level)
        self._orders.clear()

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        """Take the memory back: that of "weights", that of "kv_cache", or by default both."""
        self._client.wake_up(tags)

    @property
    def is_sleeping(self) -> bool:
        return bool(self._client.executor.status.asleep)

    def close(self) -> None:
        """Free the model, the cache and any workers. Dropping the last reference does the same."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat(self, options: dict[str, Any]) -> Chat:
        return Chat(self._client.tokenizer, ChatOptions(**options), self._client.config.tool_call_parser)

    def _keep_open(self, items: Iterator[T]) -> Iterator[T]:
        """The generator refers to `self`, so an LLM that is only used through it is not closed."""
        yield from items
