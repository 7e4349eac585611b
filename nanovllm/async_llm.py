"""LLM for asyncio. Each method is LLM's, with the same arguments, and waits without blocking the loop."""

import asyncio
import copy
import functools
import inspect
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, aclosing
from typing import Any, Concatenate, ParamSpec, TypeVar

from nanovllm.client.gathering import Feed, Gather
from nanovllm.client.trace import Trace
from nanovllm.llm import LLM
from nanovllm.options.sampling_params import SamplingParams

T = TypeVar("T")
P = ParamSpec("P")
Awaited = Coroutine[Any, Any, T]


def _returns(method: Callable[Concatenate[LLM, P], T]) -> Callable[Concatenate[Any, P], Awaited[T]]:
    """For a method that prepares a Gather. There is no progress bar unless it is asked for."""
    signature = inspect.signature(method)

    @functools.wraps(method)
    def start(self: "AsyncLLM", /, *args: P.args, **kwargs: P.kwargs) -> Awaited[T]:
        use_tqdm = signature.bind(self, *args, **kwargs).arguments.get("use_tqdm", False)
        return self._gather(_bound(method, self._llm, *args, **kwargs), use_tqdm)

    return start


def _yields(
    method: Callable[Concatenate[LLM, P], Iterator[T]],
) -> Callable[Concatenate[Any, P], AsyncIterator[T]]:
    """For a method that prepares a Feed."""

    @functools.wraps(method)
    def start(self: "AsyncLLM", /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[T]:
        return self._feed(_bound(method, self._llm, *args, **kwargs))

    return start


def _bound(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """The part of a method that prepares. By the time it runs, the caller may have reused its arguments."""
    return functools.partial(
        inspect.unwrap(method), *map(_own, args), **{k: _own(v) for k, v in kwargs.items()}
    )


def _own(value: Any) -> Any:
    """A copy of SamplingParams or a list. It goes one level deeper for a batch of those."""
    if isinstance(value, list) and value and isinstance(value[0], SamplingParams | list):
        return list(map(copy.copy, value))
    return copy.copy(value) if isinstance(value, SamplingParams | list) else value


def _in_thread(method: Callable[Concatenate[LLM, P], T]) -> Callable[Concatenate[Any, P], Awaited[T]]:
    """For a method that submits no request, and only waits for the step to end."""

    @functools.wraps(method)
    async def run(self: "AsyncLLM", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, self._llm, *args, **kwargs)

    return run


class AsyncLLM:
    """Any number of tasks share the engine's steps. Cancelling a task cancels its requests."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._llm = LLM(model, **options)
        # It tokenizes and checks prompts. With one thread, calls get their seeds in the order of arrival.
        # A forked child has none of its parent's threads, so there is one for each process id.
        self._preparer = functools.cache(lambda _: ThreadPoolExecutor(1, "nanovllm-prepare"))

    generate = _returns(LLM.generate)
    chat = _returns(LLM.chat)
    generate_with_context = _returns(LLM.generate_with_context)
    score = _returns(LLM.score)
    choose = _returns(LLM.choose)
    embed = _returns(LLM.embed)
    classify = _returns(LLM.classify)
    stream = _yields(LLM.stream)
    generate_iter = _yields(LLM.generate_iter)
    stats = _in_thread(LLM.stats)
    reset_prefix_cache = _in_thread(LLM.reset_prefix_cache)
    update_weights = _in_thread(LLM.update_weights)
    sleep = _in_thread(LLM.sleep)
    wake_up = _in_thread(LLM.wake_up)
    close = _in_thread(LLM.close)

    @property
    def tokenizer(self) -> Any:
        return self._llm.tokenizer

    @property
    def is_sleeping(self) -> bool:
        return self._llm.is_sleeping

    def default_sampling_params(self, **overrides: Any) -> SamplingParams:
        return self._llm.default_sampling_params(**overrides)

    def trace(self) -> AbstractContextManager[Trace]:
        return self._llm.trace()

    async def __aenter__(self) -> "AsyncLLM":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _gather(self, prepare: Callable[[], Gather[T]], use_tqdm: bool) -> T:
        gather = await self._prepare(prepare)
        gather.use_tqdm = use_tqdm
        return await gather.run_async(self._llm._client)

    async def _feed(self, prepare: Callable[[], Feed[T]]) -> AsyncIterator[T]:
        async with aclosing((await self._prepare(prepare)).run_async(self._llm._client)) as items:
            async for item in items:
                yield item

    async def _prepare(self, work: Callable[[], T]) -> T:
        self._llm._client.check_open()
        return await asyncio.wrap_future(self._preparer(os.getpid()).submit(work))
