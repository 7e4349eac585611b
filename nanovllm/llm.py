"""The Python interface."""

import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from nanovllm import checks
from nanovllm.config import EngineConfig
from nanovllm.engine.driver import Driver
from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request
from nanovllm.frontend.outputs import (
    Delta,
    Output,
    Result,
    Score,
    make_delta,
    make_output,
    make_result,
    make_score,
)
from nanovllm.frontend.progress import Progress
from nanovllm.frontend.prompts import Conversation, Prompt, RequestFactory, as_prompts
from nanovllm.frontend.scoring import scoring_requests
from nanovllm.log import show_log_unless_configured
from nanovllm.retrieval.prompts import DEFAULT_TEMPLATE, OrderMemory, PromptBuilder, RetrievalPrompt
from nanovllm.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None

MIN_WINDOW = 256  # generate_iter reads this many requests at a time, or max_num_seqs if that is more


class LLM:
    """A model, loaded and ready to generate. docs/api.md lists the options. Any thread may call it."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model, **options)
        show_log_unless_configured()
        self._engine = engine = Engine(config)
        self._driver = Driver(engine)
        self._factory = RequestFactory(engine)
        self._orders = OrderMemory(engine.limits.block_size, lambda key: key in engine.scheduler.pool)
        self._finalizer = weakref.finalize(self, self._driver.close)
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
        self._driver.check_open()
        return self._run(
            self._factory.for_batch(as_prompts(prompts), sampling_params, skip_invalid), use_tqdm
        )

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        skip_invalid: bool = False,
    ) -> Result:
        """Answer one conversation or many."""
        self._driver.check_open()
        if not isinstance(messages, list | tuple):
            raise checks.refuse("messages", "a list of messages, or a list of such lists", messages)
        if not isinstance(chat_template_kwargs, Mapping | None):
            raise checks.refuse("chat_template_kwargs", "a dict", chat_template_kwargs)
        conversations = [messages] if messages and isinstance(messages[0], Mapping) else messages
        encode = partial(self._engine.tokenizer.encode_chat, template_kwargs=chat_template_kwargs)
        samples = self._factory.for_batch(list(conversations), sampling_params, skip_invalid, encode)
        return self._run(samples, use_tqdm)

    def stream(self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None) -> Iterator[Delta]:
        """Yield each token and its text as it comes. Leaving the loop cancels the rest."""
        self._driver.check_open()
        samples = self._factory.for_batch(as_prompts(prompts), sampling_params)
        return self._stream([request for each in samples for request in each])

    def generate_iter(
        self,
        prompts: Iterable[Prompt | Conversation],
        sampling_params: SamplingParams | Iterable[SamplingParams] | None = None,
        *,
        skip_invalid: bool = False,
    ) -> Iterator[tuple[int, Output]]:
        """Read prompts or conversations a window at a time, and yield (index, output) as each ends.

        If a prompt is invalid, or reading one fails, those before it are still yielded before the error.
        """
        self._driver.check_open()
        return self._iterate(self._factory.for_iterable(prompts, sampling_params, skip_invalid))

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
        self._driver.check_open()
        tokenizer = self._engine.tokenizer
        builder = PromptBuilder(tokenizer, system, template, annotate_order, chat_template_kwargs)
        prompts, run_order = builder.build(questions, documents, titles, reorder, self._orders)
        samples = self._factory.for_batch(prompts, sampling_params, skip_invalid, RetrievalPrompt.token_ids)
        result = self._run(samples, use_tqdm, start, run_order)
        orders = (prompt.order for prompt, each in zip(prompts, samples) for _ in each)
        for output, order in zip(result["outputs"], orders):
            output["document_order"] = order.copy()
        for index in run_order:
            self._orders.remember(prompts[index], samples[index][0].keys)
        return result

    def score(
        self, contexts: Prompt | Sequence[Prompt], continuations: Prompt | Sequence[Prompt]
    ) -> list[Score]:
        """Each continuation's log-probability after its context, and whether greedy decoding gives it."""
        self._driver.check_open()
        requests = scoring_requests(self._factory, contexts, continuations)
        ended: list[Request] = []
        try:
            self._driver.submit(requests, ended.append)
            self._driver.run_until(lambda: len(ended) == len(requests))
        finally:
            self._driver.cancel(requests)
        return [make_score(request) for request in requests]

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer, or None if the checkpoint has none."""
        return self._engine.tokenizer.transformers

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        """The sampling values of the checkpoint's generation_config.json."""
        return self._factory.default_params(**overrides)

    def stats(self) -> dict[str, int]:
        return self._driver.call(self._engine.stats)

    def reset_prefix_cache(self) -> None:
        self._driver.call(self._engine.reset_prefix_cache)
        self._orders.clear()

    def close(self) -> None:
        """Free the model, the cache and any workers. Dropping the last reference does the same."""
        self._finalizer()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        samples: list[list[Request]],
        use_tqdm: bool,
        start: float | None = None,
        run_order: list[int] | None = None,
    ) -> Result:
        """`samples[i]` are prompt i's requests. `run_order` changes the queue, not the outputs."""
        requests = [request for each in samples for request in each]
        queue = [request for index in run_order for request in samples[index]] if run_order else requests
        start = start or time.perf_counter()
        ended: deque[Request] = deque()
        outputs: dict[Request, Output] = {}
        progress = Progress(len(requests), self._engine.counters) if use_tqdm else None
        try:
            self._driver.submit(queue, ended.append)
            while len(outputs) < len(requests):
                self._driver.run_until(lambda: ended or (progress and progress.is_due()))
                num_ended = len(ended)
                for _ in range(num_ended):  # detokenise now, while the device runs the next step
                    request = ended.popleft()
                    outputs[request] = make_output(request, self._engine.tokenizer)
                if progress:
                    progress.update(num_ended)
        finally:
            self._driver.cancel(requests)
            if progress:
                progress.close()
        return make_result(requests, [outputs[request] for request in requests], start)

    def _stream(self, requests: list[Request]) -> Iterator[Delta]:
        for index, request in enumerate(requests):
            request.index, request.streamed = index, True
            if request.detokenizer is None:
                request.detokenizer = self._engine.tokenizer.detokenizer(request.token_ids, request.params)
        deltas: deque[Delta] = deque()
        num_open = len(requests)
        try:
            self._driver.submit(requests, lambda request: deltas.append(make_delta(request)))
            while num_open:
                self._driver.check_open()
                self._driver.run_until(lambda: deltas)
                num_open -= deltas[0]["finish_reason"] is not None
                yield deltas.popleft()
        finally:
            self._driver.cancel(requests)

    def _iterate(self, source: Iterator[Request]) -> Iterator[tuple[int, Output]]:
        size = max(MIN_WINDOW, self._engine.limits.max_num_seqs)
        ended: deque[Request] = deque()
        unyielded: dict[Request, int] = {}  # with the index of its output
        indices, exhausted, failure = itertools.count(), False, None
        try:
            while unyielded or not exhausted:
                self._driver.check_open()
                if len(unyielded) <= size and not exhausted:
                    window: list[Request] = []
                    try:
                        window.extend(itertools.islice(source, size))
                    except Exception as error:
                        failure = error
                    exhausted = len(window) < size
                    unyielded.update(zip(window, indices))
                    self._driver.submit(window, ended.append)
                else:
                    self._driver.run_until(lambda: ended)
                    request = ended.popleft()
                    yield unyielded.pop(request), make_output(request, self._engine.tokenizer)
            if failure:
                raise failure
        finally:
            self._driver.cancel(unyielded)
            failure = None  # its traceback holds this frame, and that cycle would keep the model alive
