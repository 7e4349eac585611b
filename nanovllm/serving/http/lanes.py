"""Threads for the work that would block the event loop: parsing, tokenizing, and writing large replies.

A lane is a queue with its own threads. Large jobs share one thread, so only one at a time takes its memory,
and small jobs never wait for them. A job that is cancelled before its turn never runs.
"""

import asyncio
import ctypes
import gc
import math
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from jinja2.sandbox import SandboxedEnvironment

T = TypeVar("T")

SMALL_BYTES = 64 << 10
# A chat template is a program, and may never end. It is stopped after the first of these times, and
# started again in the lane for large jobs, where it has the second.
TEMPLATE_SECONDS = 0.04, 2.0
TRIM_SECONDS = 1  # after the last large request, until its memory goes back to the system
_SMALL_THREADS = 4  # a short body can be slow too, if it has a grammar to compile
_LONGEST_GAP = 0.01  # seconds between two operations of a template. A longer one was other work


class _Job(threading.local):
    """What a thread is working on. Outside the lanes, nothing is ever stopped."""

    is_cancelled = threading.Event()
    seconds_left = math.inf  # for its chat template
    last_check = 0.0


_job = _Job()


class _Stopped(BaseException):
    """Not an Exception, so that no handler on the way takes it for the template's own error."""


class Lanes:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._lanes = ThreadPoolExecutor(_SMALL_THREADS), ThreadPoolExecutor(1)
        self._trim: asyncio.TimerHandle | None = None

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is about how many bytes the work reads or writes."""
        is_cancelled = threading.Event()

        def start(seconds: float) -> T:
            _job.is_cancelled, _job.seconds_left, _job.last_check = is_cancelled, seconds, time.monotonic()
            return work()

        try:
            for lane, seconds in list(zip(self._lanes, TEMPLATE_SECONDS))[size > SMALL_BYTES :]:
                with suppress(_Stopped):
                    return await asyncio.wrap_future(lane.submit(start, seconds))
        finally:
            is_cancelled.set()
        raise ValueError(f"the chat template did not end within {TEMPLATE_SECONDS[1]:g} seconds")

    def return_memory_soon(self) -> None:
        """This is a large job too, so it comes after a cancelled one that is still running."""
        if self._trim:
            self._trim.cancel()
        self._trim = asyncio.get_running_loop().call_later(TRIM_SECONDS, self._lanes[1].submit, _trim)


def check_cancelled() -> None:
    """A job calls this now and then. It raises if nobody waits for the job any more."""
    if _job.is_cancelled.is_set():
        raise _Stopped


def watch_templates() -> None:
    """Make Jinja's sandbox ask the lane before each call and look-up. It affects the whole process.

    sys.settrace could do the same, but since Python 3.12 that slows every thread, the engine's too.
    """

    def checked(method: Callable[..., Any]) -> Callable[..., Any]:
        def check_first(*args: Any, **kwargs: Any) -> Any:
            check_cancelled()
            before, _job.last_check = _job.last_check, time.monotonic()
            _job.seconds_left -= min(_job.last_check - before, _LONGEST_GAP)
            if _job.seconds_left < 0:
                raise _Stopped
            return method(*args, **kwargs)

        return check_first

    for name in "call", "getattr", "getitem":
        setattr(SandboxedEnvironment, name, checked(getattr(SandboxedEnvironment, name)))


def _trim() -> None:
    gc.collect()  # an idle process never collects
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory, and tokenizing takes 100 bytes a character
        ctypes.CDLL(None).malloc_trim(0)
