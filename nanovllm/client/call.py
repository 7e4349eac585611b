"""A caller's requests, and the way that their updates take from the engine's thread to that caller."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from nanovllm.client.requests import RequestSpec
from nanovllm.client.updates import Update
from nanovllm.engine.driver import Driver
from nanovllm.engine.request import Request

Deliver = Callable[[Update], None]


class Inbox:
    """The engine's thread puts a call's updates here, once a turn, and the call's reader takes them."""

    def __init__(self, is_paced: bool) -> None:
        self.is_paced = is_paced
        self.turns: SimpleQueue[list[Update]] = SimpleQueue()
        self.errors: list[BaseException] = []  # of steps that failed while the call wanted them
        self.loop: asyncio.AbstractEventLoop | None = None  # of a reader that awaits
        self.has_news = asyncio.Event()


class Dispatcher:
    """Collects the updates of a turn, and then wakes their readers. Only the engine's thread calls it.

    A reader that wakes takes the GIL from the engine. So none is woken in the middle of a step, and an event
    loop is woken once, however many of its tasks have news.
    """

    def __init__(self) -> None:
        self.wanting: set[Inbox] = set()  # the engine steps while there is one
        self._news: defaultdict[Inbox, list[Update]] = defaultdict(list)

    def deliver(self, inbox: Inbox, update: Update) -> None:
        self._news[inbox].append(update)

    def after_turn(self, error: BaseException | None) -> None:
        news, self._news = self._news, defaultdict(list)
        if error:
            for inbox in self.wanting:
                inbox.errors.append(error)
                news.setdefault(inbox, [])
        events = defaultdict(list)
        for inbox, updates in news.items():
            if inbox.is_paced:
                self.wanting.discard(inbox)
            inbox.turns.put(updates)
            if inbox.loop:
                events[inbox.loop].append(inbox.has_news)
        for loop, own in events.items():
            with suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(_set_all, own)


class Call:
    """What Client.submit returns. It is for one thread or task.

        with client.submit(specs) as call:
            for updates in call:

    Each round gives all the updates that are new, and the loop ends when every request has finished. If a
    step raises, so does the loop. Leaving the `with` block cancels the requests that have not finished.
    """

    def __init__(
        self,
        driver: Driver,
        dispatcher: Dispatcher,
        make_request: Callable[[int, RequestSpec, Deliver], Request],
        is_paced: bool,
    ) -> None:
        self._driver, self._dispatcher, self._make_request = driver, dispatcher, make_request
        self._inbox = Inbox(is_paced)
        self._num_added = 0
        self._unfinished: dict[int, Request | None] = {}  # by number, until the last update has been read

    @property
    def num_unfinished(self) -> int:
        return len(self._unfinished)

    def add(self, specs: Sequence[RequestSpec]) -> range:
        """Queue more requests, which are ordered by prefix together. Returns their numbers."""
        numbers = range(self._num_added, self._num_added + len(specs))
        self._num_added = numbers.stop
        deliver = partial(self._dispatcher.deliver, self._inbox)
        requests, skipped = [], []
        for number, spec in zip(numbers, specs):
            if spec.error:
                skipped.append(Update(number, finish_reason="error", error=spec.error))
            else:
                requests.append(self._make_request(number, spec, deliver))
            self._unfinished[number] = None if spec.error else requests[-1]
        if skipped:
            self._inbox.turns.put(skipped)
        if not self._inbox.is_paced:
            self._want_steps()
        self._driver.add(requests)
        return numbers

    def cancel(self, numbers: Iterable[int]) -> None:
        """Stop these requests before the next step. They give no more updates."""
        if requests := [request for number in numbers if (request := self._unfinished.pop(number, None))]:
            self._driver.cancel(requests)

    def wait(self, timeout: float | None = None) -> list[Update]:
        """The new updates, as soon as there are any. There may be none, as after `timeout` seconds."""
        if self._inbox.is_paced and self._inbox.turns.empty():
            self._want_steps()
        try:
            updates = self._inbox.turns.get(timeout=timeout)
        except Empty:
            return []
        for _ in range(self._inbox.turns.qsize()):
            updates += self._inbox.turns.get()
        if self._inbox.errors:
            raise self._inbox.errors.pop()
        updates = [update for update in updates if update.number in self._unfinished]
        for update in updates:
            if update.finish_reason:
                del self._unfinished[update.number]
        return updates

    async def wait_async(self) -> list[Update]:
        self._inbox.loop = asyncio.get_running_loop()
        while self._inbox.turns.empty():
            await self._inbox.has_news.wait()
            self._inbox.has_news.clear()
        return self.wait()

    def close(self) -> None:
        if not self._driver.is_closed:
            self.cancel(list(self._unfinished))
            self._driver.post(partial(self._dispatcher.wanting.discard, self._inbox))

    def __iter__(self) -> Iterator[list[Update]]:
        while self._unfinished:
            yield self.wait()

    def __enter__(self) -> "Call":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _want_steps(self) -> None:
        self._driver.post(partial(self._dispatcher.wanting.add, self._inbox))


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
