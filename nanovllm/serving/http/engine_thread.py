"""Steps the engine in a thread of its own, and wakes the event loop at most once a step.

The two threads share the GIL, and the GPU goes idle if the host is a few milliseconds late. So the more
streams there are, the more tokens each of their chunks carries.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nanovllm.frontend.client import EngineClient
from nanovllm.frontend.updates import Update
from nanovllm.log import logger
from nanovllm.serving.openai.completion import Completion

CHUNKS_PER_SECOND = 500  # shared by all streams. A single stream gets each token at once


class EngineThread:
    """The public methods are for the event loop's thread."""

    def __init__(self, client: EngineClient) -> None:
        self.failure: str | None = None  # from a failed step until a request next ends well
        self.num_open = 0  # requests whose handlers have not returned
        self._client = client
        self._num_streamed = 0
        self._has_work, self._stopping = threading.Event(), False
        self._to_wake: set[asyncio.Event] = set()  # used only by the engine's thread
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, completion: Completion) -> Iterator[asyncio.Event]:
        """Submit the completion, and cancel it on leaving. The event is set whenever it gets an update."""
        news, count = asyncio.Event(), len(completion.specs)

        def deliver(update: Update) -> None:
            completion.receive(update)
            self._to_wake.add(news)
            if update.finish_reason and not update.error:
                self.failure = None

        to = completion.subscription()._replace(deliver=deliver, interval=self._seconds_between_chunks)
        self.num_open += count
        self._num_streamed += count * to.stream
        handles = self._client.submit(completion.specs, to)
        self._has_work.set()
        try:
            yield news
        finally:
            self.num_open -= count
            self._num_streamed -= count * to.stream
            self._client.cancel(handles)
            self._has_work.set()

    def fail_all(self, message: str) -> None:
        self._client.fail_all(message)
        self._has_work.set()

    def stop(self) -> None:
        self._stopping = True
        self._has_work.set()
        self._thread.join()

    def _seconds_between_chunks(self) -> float:
        return (self._num_streamed - 1) / CHUNKS_PER_SECOND

    def _run(self) -> None:
        while not self._stopping:
            if self._client.is_idle:
                self._has_work.wait()
                self._has_work.clear()
            try:
                self._client.step()
            except Exception as error:
                self.failure = f"the engine failed: {error!r}"
                logger.exception("the engine failed, and so did all its requests")
            if self._to_wake:
                with suppress(RuntimeError):  # the event loop has closed
                    self._loop.call_soon_threadsafe(_set_all, self._to_wake)
                self._to_wake = set()


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
