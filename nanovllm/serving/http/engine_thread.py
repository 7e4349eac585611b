"""Steps the engine in a thread of its own, and wakes the event loop at most once a step.

The two threads share the GIL, and the GPU goes idle if the host is a few milliseconds late. So the more
streams there are, the more tokens each of their chunks carries.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nanovllm.client.client import EngineClient, Handle
from nanovllm.client.updates import Update
from nanovllm.log import logger
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.http.replies import update_bytes

CHUNKS_PER_SECOND = 500  # shared by all streams. A single stream gets each token at once


class Run:
    """Gives a completion's choices to the engine, at most one full batch at a time.

    So a request with a thousand choices does not put them all in front of the next client's request.
    """

    def __init__(self, client: EngineClient, completion: Completion, wake_engine: Callable[[], None]) -> None:
        self.news = asyncio.Event()
        self.handles: list[Handle] = []
        self.to = completion.subscription()
        self._client, self._completion, self._wake_engine = client, completion, wake_engine
        self._num_ended = self._num_bytes = 0  # written only by the engine's thread
        self._num_bytes_seen = 0

    def receive(self, update: Update) -> None:
        self._num_bytes += update_bytes(self._completion, update)
        self._completion.receive(update)
        self._num_ended += update.finish_reason is not None

    def submit(self) -> None:
        first, end = len(self.handles), self._num_ended + self._client.limits.max_num_seqs
        if specs := self._completion.specs[first:end]:
            self.handles += self._client.submit(specs, self.to, first)
            self._wake_engine()

    async def wait(self) -> None:
        """Until there are new updates."""
        await self.news.wait()
        self.news.clear()
        self.submit()

    def new_bytes(self) -> int:
        """About how much JSON the updates since the last call will make."""
        seen, self._num_bytes_seen = self._num_bytes_seen, self._num_bytes
        return self._num_bytes_seen - seen


class EngineThread:
    """The public methods are for the event loop's thread."""

    def __init__(self, client: EngineClient) -> None:
        self.failure: str | None = None  # from a failed step until a request next ends well
        self._client = client
        self._num_streamed = 0
        self._has_work, self._stopping = threading.Event(), False
        self._to_wake: set[asyncio.Event] = set()  # used only by the engine's thread
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    @contextmanager
    def running(self, completion: Completion) -> Iterator[Run]:
        """Submit the completion, and cancel it on leaving."""
        run = Run(self._client, completion, self._has_work.set)
        to = run.to
        num_streamed = to.stream * min(len(completion.specs), self._client.limits.max_num_seqs)

        def deliver(update: Update) -> None:
            run.receive(update)
            self._to_wake.add(run.news)
            if update.finish_reason and not update.error:
                self.failure = None

        run.to = to._replace(deliver=deliver, interval=self._seconds_between_chunks)
        self._num_streamed += num_streamed
        try:
            run.submit()
            yield run
        finally:
            self._num_streamed -= num_streamed
            self._client.cancel(run.handles)
            self._has_work.set()
            run.to, run.handles = to, []  # they refer to `run`, and a cycle would delay freeing the reply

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
