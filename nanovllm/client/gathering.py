"""What a method of LLM asks of the engine: a Gather, which returns once, or a Feed, which yields.

A method only prepares one of the two. LLM then runs it in the caller's thread, and AsyncLLM in a task.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Generic, TypeVar

from nanovllm.client.call import Call
from nanovllm.client.client import Client
from nanovllm.client.progress import REFRESH_SECONDS, progress_bar
from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update

T = TypeVar("T")
Item = TypeVar("Item")

MAX_IMAGE_BYTES = 256 << 20  # a Feed reads on only while it holds less, and then up to twice as much


class Gather(Generic[T]):
    """`build` makes an item of each request as it ends, while the device runs the next step.

    `finish` makes the result, from all updates and items in the order of `specs`.
    """

    def __init__(
        self,
        specs: Sequence[RequestSpec],
        build: Callable[[RequestSpec, Update], Item],
        finish: Callable[[list[Update], list[Item]], T],
        use_tqdm: bool,
    ) -> None:
        self._specs, self._build, self._finish, self.use_tqdm = specs, build, finish, use_tqdm
        self._updates: list[Any] = [None] * len(specs)
        self._items: list[Any] = [None] * len(specs)

    def run(self, client: Client) -> T:
        with client.submit([]) as call:
            call.add(self._specs)  # inside, so that Ctrl-C cancels them
            with self._progress(client) as advance:
                while call.num_unfinished:
                    advance(self._receive(call.wait(REFRESH_SECONDS)))
        return self._finish(self._updates, self._items)

    async def run_async(self, client: Client) -> T:
        with client.submit(self._specs) as call, self._progress(client) as advance:
            while call.num_unfinished:
                advance(self._receive(await call.wait_async()))
        return self._finish(self._updates, self._items)

    def _progress(self, client: Client) -> AbstractContextManager[Callable[[int], None]]:
        return (
            progress_bar(len(self._specs), client.peek_stats)
            if self.use_tqdm
            else nullcontext(lambda _: None)
        )

    def _receive(self, updates: list[Update]) -> int:
        for update in updates:
            self._updates[update.number] = update
            self._items[update.number] = self._build(self._specs[update.number], update)
        return len(updates)


class Feed(Generic[T]):
    """Yields what `build` makes of each update. With `stream`, a request has an update for each token.

    It reads `window` requests from `specs` whenever no more than that many are unfinished. If reading fails,
    the requests before the failure still run to their end.
    """

    def __init__(
        self,
        specs: Iterable[RequestSpec],
        window: int,
        build: Callable[[RequestSpec, Update], T],
        stream: bool = False,
    ) -> None:
        self._source, self._window, self._build, self._stream = iter(specs), window, build, stream
        self._unfinished: dict[int, RequestSpec] = {}  # by number
        self._is_exhausted = False
        self._image_bytes = 0  # that the unfinished requests keep alive
        self._errors: list[Exception] = []

    def run(self, client: Client) -> Iterator[T]:
        # Paced, so that between two items the caller may update the weights or sleep, with no step running.
        with client.submit([], stream=self._stream, is_paced=True) as call, self._raising_at_the_end():
            while self._unfinished or not self._is_exhausted:
                client.check_open()
                if self._wants_more():
                    self._add(call, self._read())
                else:
                    yield from map(self._item, call.wait())

    async def run_async(self, client: Client) -> AsyncGenerator[T, None]:
        with client.submit([], stream=self._stream) as call, self._raising_at_the_end():
            while self._unfinished or not self._is_exhausted:
                if self._wants_more():
                    # A stream's requests are ready, and must not wait for the threads that tools run in.
                    self._add(call, self._read() if self._stream else await asyncio.to_thread(self._read))
                else:
                    for update in await call.wait_async():
                        yield self._item(update)

    def _wants_more(self) -> bool:
        has_room = len(self._unfinished) <= self._window and self._image_bytes <= MAX_IMAGE_BYTES
        return has_room and not self._is_exhausted

    def _read(self) -> list[RequestSpec]:
        specs: list[RequestSpec] = []
        try:
            for spec in self._source:
                specs.append(spec)
                self._image_bytes += _image_bytes(spec)
                if len(specs) == self._window or self._image_bytes > 2 * MAX_IMAGE_BYTES:
                    return specs
        except Exception as error:
            self._errors.append(error)
        self._is_exhausted = True
        return specs

    def _add(self, call: Call, specs: list[RequestSpec]) -> None:
        self._unfinished.update(zip(call.add(specs), specs))

    def _item(self, update: Update) -> T:
        spec = self._unfinished[update.number]
        if update.finish_reason:
            del self._unfinished[update.number]
            self._image_bytes -= _image_bytes(spec)
        return self._build(spec, update)

    @contextmanager
    def _raising_at_the_end(self) -> Iterator[None]:
        try:
            yield
            if self._errors:
                raise self._errors[0]
        finally:
            self._errors.clear()  # a traceback refers to this object, and that cycle would keep the LLM alive


def _image_bytes(spec: RequestSpec) -> int:
    return sum(image.picture.num_bytes for image in spec.images) if spec.images else 0
