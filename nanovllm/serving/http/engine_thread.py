"""Steps the engine in a thread of its own, and wakes the event loop as seldom as it can.

The two threads share the GIL, and the device runs dry if the host is a few milliseconds late. So a token
costs nothing here: a handler that has just written pauses, and then reads all that has come meanwhile.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue

from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request
from nanovllm.log import logger
from nanovllm.serving.openai.completion import Completion

CHUNKS_PER_SECOND = 500  # shared by all streams. A lone one never pauses, so it gets each token


class EngineThread:
    """All methods are for the event loop's thread."""

    def __init__(self, engine: Engine) -> None:
        self.failure: str | None = None  # from a failed step until a request next ends well
        self.num_open = 0  # requests whose handlers have not returned
        self._engine = engine
        self._num_streamed = 0
        self._commands: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._to_wake: set[asyncio.Event] = set()  # the engine thread's
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, call: Completion) -> Iterator[asyncio.Event]:
        """The event is set when a request ends, or gives its first token to a stream. Leaving cancels."""
        news, count = asyncio.Event(), len(call.requests)
        for request in call.requests:
            request.listener, request.streamed = partial(self._hear, news), call.ask.stream
        self._commands.put(partial(self._engine.add, call.requests))
        self.num_open += count
        self._num_streamed += count * call.ask.stream
        try:
            yield news
        finally:
            self.num_open -= count
            self._num_streamed -= count * call.ask.stream
            self._commands.put(partial(self._engine.cancel, call.requests))

    async def next_chunk_due(self, call: Completion, news: asyncio.Event) -> None:
        """Wait for new tokens, and at least for this stream's turn. A request's end cuts that short."""

        def listen() -> None:
            for request in call.requests:
                request.streamed = True
            if any(choice.has_news() for choice in call.choices):
                for request in call.requests:
                    request.streamed = False
                news.set()

        turn = self._loop.call_later((self._num_streamed - 1) / CHUNKS_PER_SECOND, listen)
        try:
            await news.wait()
        finally:
            turn.cancel()

    def fail_all(self, message: str) -> None:
        self._commands.put(partial(self._engine.fail_all, message))

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def _hear(self, news: asyncio.Event, request: Request) -> None:
        request.streamed = False
        self._to_wake.add(news)
        if request.finish_reason and not request.error:
            self.failure = None

    def _run(self) -> None:
        engine = self._engine
        while True:
            try:
                # No more than are there now, so that a flood of arrivals cannot hold up the steps.
                for _ in range(self._commands.qsize() or engine.is_idle):
                    if (command := self._commands.get()) is None:
                        return
                    command()
                if not engine.is_idle:
                    engine.step()
            except Exception as error:
                self.failure = f"the engine failed: {error!r}"
                engine.fail_all(self.failure)
                logger.exception("the engine failed, and with it the requests that it held")
            if self._to_wake:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(_set_all, self._to_wake)
                self._to_wake = set()


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
