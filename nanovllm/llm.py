"""The Python interface. A method prepares a Gather or a Feed of requests, and `@runs` makes it run them."""

import functools
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from nanovllm.client.client import Client
from nanovllm.client.gathering import Feed, Gather
from nanovllm.client.outputs import Chosen, Delta, Output, Result, Score, make_delta, make_output, make_result
from nanovllm.client.requests import Conversation, Prompt, RequestSpec, as_prompts
from nanovllm.client.scoring import choosing, scoring
from nanovllm.client.trace import Trace
from nanovllm.client.updates import Update
from nanovllm.client.vectors import Classified, Classifier, Embedder
from nanovllm.log import show_log_unless_configured
from nanovllm.options import checks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.options.sampling_params import SamplingParams
from nanovllm.retrieval.prompts import DEFAULT_TEMPLATE, OrderMemory, PromptBuilder, RetrievalPrompt
from nanovllm.text.chat import Chat, ChatOptions

Params = SamplingParams | Sequence[SamplingParams] | None
Inputs = Prompt | Conversation | Sequence[Prompt | Conversation]
T = TypeVar("T", covariant=True)
P = ParamSpec("P")
Self = TypeVar("Self", bound="LLM")

MIN_WINDOW = 256  # generate_iter reads this many requests at a time, or max_num_seqs if that is more


class Runnable(Protocol[T]):
    def run(self, client: Client) -> T: ...


def runs(prepare: Callable[Concatenate[Self, P], Runnable[T]]) -> Callable[Concatenate[Self, P], T]:
    @functools.wraps(prepare)
    def method(self: Self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._client.check_open()
        return prepare(self, *args, **kwargs).run(self._client)

    return method


class LLM:
    """A model, loaded and ready to generate. docs/api.md lists the options. Any thread may call it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model, **options)
        show_log_unless_configured()
        self._client = client = Client(config)
        self._factory = client.factory
        self._orders = OrderMemory(client.limits.block_size, client.is_cached, client.limits.lookahead)

    @runs
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        skip_invalid: bool = False,
    ) -> Gather[Result]:
        """Complete one prompt or many. Each is text, a list of ids or {"prompt_token_ids": [...]}."""
        samples = self._factory.for_batch(as_prompts(prompts), sampling_params, skip_invalid)
        return _generating(samples, use_tqdm)

    @runs
    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Gather[Result]:
        """Answer one conversation or many. Each output has a `message` that can be appended to it."""
        chat = self._chat(chat_options)
        samples = self._factory.for_conversations(messages, sampling_params, skip_invalid, chat)
        return _generating(samples, use_tqdm)

    @runs
    def stream(self, prompts: Inputs, sampling_params: Params = None, **chat_options: Any) -> Feed[Delta]:
        """Yield each token and its text as it comes. Leaving the loop cancels the rest."""
        samples = self._factory.for_batch(as_prompts(prompts), sampling_params, chat=self._chat(chat_options))
        specs = [spec for each in samples for spec in each]
        return Feed(specs, len(specs) + 1, make_delta, stream=True)

    @runs
    def generate_iter(
        self,
        prompts: Iterable[Prompt | Conversation],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Feed[tuple[int, Output]]:
        """Read prompts or conversations a window at a time, and yield (index, output) as each ends.

        If a prompt is invalid, or reading one fails, those before it are still yielded before the error.
        """
        specs = self._factory.for_iterable(prompts, sampling_params, skip_invalid, self._chat(chat_options))
        window = max(MIN_WINDOW, self._client.limits.max_num_seqs)
        return Feed(specs, window, lambda spec, update: (update.number, make_output(spec, update)))

    @runs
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
    ) -> Gather[Result]:
        """Answer each question from its documents, which are reordered so that prompts share prefixes.

        `documents[i]` are question i's texts, best first, and `titles[i]` their names. `template` is the
        user's message. Each output's `document_order` holds indices into `documents[i]`.
        """
        start = time.perf_counter()
        tokenizer = self._client.tokenizer
        builder = PromptBuilder(tokenizer, system, template, annotate_order, chat_template_kwargs)
        # With no prefix cache, another order could change an answer and would save nothing.
        reorder = checks.flag("reorder", reorder) and self._client.config.enable_prefix_caching
        prompts, run_order = builder.build(questions, documents, titles, reorder, self._orders)
        samples = self._factory.for_batch(prompts, sampling_params, skip_invalid, RetrievalPrompt.token_ids)
        owners = [index for index in run_order for _ in samples[index]]  # each request's question

        def finish(updates: list[Update], outputs: list[Output]) -> Result:
            for index in run_order:
                self._orders.remember(prompts[index], samples[index][0].prompt_ids)
            for index, output in zip(owners, outputs):
                output["document_order"] = prompts[index].order.copy()
            as_asked = sorted(range(len(owners)), key=owners.__getitem__)
            return make_result([updates[i] for i in as_asked], [outputs[i] for i in as_asked], start)

        return Gather([spec for index in run_order for spec in samples[index]], make_output, finish, use_tqdm)

    @runs
    def score(
        self,
        contexts: Inputs,
        continuations: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = False,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Gather[list[Score]]:
        """Each continuation's log-probability after its context, and whether greedy decoding gives it."""
        chat = self._chat(chat_options)
        return scoring(self._factory, chat, contexts, continuations, use_tqdm, skip_invalid)

    @runs
    def choose(
        self,
        prompts: Inputs,
        choices: Sequence[str] | Sequence[Sequence[str]],
        *,
        use_tqdm: bool = False,
        skip_invalid: bool = False,
        **chat_options: Any,
    ) -> Gather[list[Chosen]]:
        """For each prompt, the likeliest of the choices and the probability of each."""
        if isinstance(given := chat_options.get("chat_template_kwargs") or {}, Mapping):
            # A choice is scored at once, where a reasoning model would only want to open its reasoning.
            chat_options["chat_template_kwargs"] = {"enable_thinking": False, **given}
        return choosing(self._factory, self._chat(chat_options), prompts, choices, use_tqdm, skip_invalid)

    @runs
    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> Gather[np.ndarray]:
        """A float32 row for each prompt: its last token's state, as the checkpoint's files ask for it."""
        embedder = Embedder(self._factory, dimensions, truncate_prompt_tokens)
        return Gather(
            embedder.requests(as_prompts(prompts)),
            lambda _, update: embedder.vector(update),
            lambda _, vectors: np.array(vectors, np.float32).reshape(-1, embedder.dimensions),
            use_tqdm,
        )

    @runs
    def classify(
        self, prompts: Inputs, *, use_tqdm: bool = True, **chat_options: Any
    ) -> Gather[list[Classified]]:
        """A classifier's or a reward model's result for each text or conversation."""
        classifier = Classifier(self._factory, self._chat({"add_generation_prompt": False, **chat_options}))
        specs = classifier.requests(as_prompts(prompts))
        return Gather(specs, lambda _, update: classifier.result(update), lambda _, items: items, use_tqdm)

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the checkpoint has none."""
        return self._client.tokenizer.public

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The sampling values of the checkpoint's generation_config.json."""
        return self._factory.default_params(**overrides)

    def stats(self) -> dict[str, int]:
        return self._client.stats()

    def trace(self) -> AbstractContextManager[Trace]:
        """Record the steps that run inside the `with` block, whichever thread's requests they serve."""
        return self._client.trace()

    def reset_prefix_cache(self) -> None:
        self._client.reset_prefix_cache()
        self._orders.clear()

    def update_weights(self, source: Any) -> None:
        """Overwrite weights, from a transformers or PEFT model, a folder, or any (name, tensor) pairs."""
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
        self._client.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _chat(self, options: dict[str, Any]) -> Chat:
        return Chat(self._client.tokenizer, ChatOptions(**options), self._client.config.tool_call_parser)


def _generating(samples: list[list[RequestSpec]], use_tqdm: bool) -> Gather[Result]:
    finish = functools.partial(make_result, start=time.perf_counter())
    return Gather([spec for each in samples for spec in each], make_output, finish, use_tqdm)
