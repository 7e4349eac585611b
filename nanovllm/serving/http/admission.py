"""Counts what the open requests hold, and refuses a request that there is no room for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from nanovllm.serving.http.lanes import SMALL_BYTES

MAX_HELD_BYTES = 256 << 20  # of all bodies and replies. Beyond it, only small requests are taken


@dataclass
class Ticket:
    """What one request holds."""

    num_bytes: int = 0
    num_choices: int = 0  # 0 while its body arrives, and 1 until that has been parsed
    is_large: bool = False


class Admission:
    """For the event loop's thread."""

    def __init__(self, max_queue: int, max_requests: int, after_large: Callable[[], None]) -> None:
        self._max_queue, self._max_requests, self._after_large = max_queue, max_requests, after_large
        self.num_bytes = self.num_choices = self._num_requests = 0

    @contextmanager
    def ticket(self) -> Iterator[Ticket]:
        ticket = Ticket()
        try:
            yield ticket
        finally:
            self.num_bytes -= ticket.num_bytes
            self.num_choices -= ticket.num_choices
            self._num_requests -= ticket.num_choices > 0
            if ticket.is_large:
                self._after_large()

    def hold_bytes(self, ticket: Ticket, count: int) -> None:
        """Count this many more. It never refuses, since they exist already: see `expect_bytes`."""
        ticket.num_bytes += count
        self.num_bytes += count
        ticket.is_large |= ticket.num_bytes > SMALL_BYTES

    def expect_bytes(self, ticket: Ticket, total: int) -> None:
        """Refuse a request that will hold `total` bytes, if that is large and the server is full."""
        if total > SMALL_BYTES:
            ticket.is_large = True
            if self.num_bytes > MAX_HELD_BYTES:
                raise _busy(f"open requests hold more than {MAX_HELD_BYTES >> 20} MiB")

    def hold_choices(self, ticket: Ticket, total: int) -> None:
        if total > (most := self._max_queue):
            raise HTTPException(400, f"{total} choices are more than the queue holds (--max-queue {most})")
        if self.num_choices - ticket.num_choices + total > most:
            raise _busy(f"the queue is full (--max-queue {most})")
        if not ticket.num_choices:
            if self._num_requests >= self._max_requests:
                raise _busy(f"the server has file descriptors for {self._max_requests} requests (ulimit -n)")
            self._num_requests += 1
        self.num_choices += total - ticket.num_choices
        ticket.num_choices = total


def _busy(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": "1"})
