"""Counts what the open requests hold, and refuses a request that there is no room for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.exceptions import HTTPException

from nanovllm.serving.http.lanes import SMALL_BYTES

MAX_HELD_BYTES = 256 << 20  # of all bodies and replies. Beyond it, only small requests are taken


@dataclass
class Capacity:
    """The limits, and the sums over all tickets. For the event loop's thread."""

    max_queue: int
    max_requests: int
    max_body_bytes: int
    after_large: Callable[[], None]
    num_bytes: int = 0
    num_choices: int = 0
    num_requests: int = 0


class Ticket:
    """What one request holds, until it is closed."""

    def __init__(self, capacity: Capacity) -> None:
        self._all, self._num_bytes, self._is_large = capacity, 0, False
        self._num_choices = 0  # 0 while its body arrives, and 1 until that has been parsed

    def hold_bytes(self, count: int) -> None:
        """Count this many more. It never refuses, since they exist already: see `expect_bytes`."""
        self._num_bytes += count
        self._all.num_bytes += count
        self._is_large |= self._num_bytes > SMALL_BYTES

    @contextmanager
    def holding(self, num_bytes: int) -> Iterator[None]:
        self.hold_bytes(num_bytes)
        yield
        self.hold_bytes(-num_bytes)

    def expect_body(self, size: int) -> None:
        if size > self._all.max_body_bytes:
            raise HTTPException(413, f"the body is larger than {self._all.max_body_bytes >> 20} MiB")
        self.expect_bytes(size)

    def expect_bytes(self, total: int) -> None:
        """Refuse a request that will hold `total` bytes, if that is large and the server is full."""
        self._is_large |= total > SMALL_BYTES
        if total > SMALL_BYTES and self._all.num_bytes > MAX_HELD_BYTES:
            raise _busy(f"open requests hold more than {MAX_HELD_BYTES >> 20} MiB")

    def hold_choices(self, total: int) -> None:
        if total > (most := self._all.max_queue):
            raise HTTPException(400, f"{total} choices are more than the queue holds (--max-queue {most})")
        if self._all.num_choices - self._num_choices + total > most:
            raise _busy(f"the queue is full (--max-queue {most})")
        if not self._num_choices and self._all.num_requests >= (most := self._all.max_requests):
            raise _busy(f"the server has file descriptors for {most} requests (ulimit -n)")
        self._all.num_requests += not self._num_choices
        self._all.num_choices += total - self._num_choices
        self._num_choices = total

    def close(self) -> None:
        self._all.num_bytes -= self._num_bytes
        self._all.num_choices -= self._num_choices
        self._all.num_requests -= self._num_choices > 0
        if self._is_large:
            self._all.after_large()


def _busy(message: str) -> HTTPException:
    return HTTPException(429, message, {"Retry-After": "1"})
