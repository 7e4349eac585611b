"""Threads for the work that would block the event loop: parsing, tokenizing, and writing large replies.

A lane is a queue with its own threads. Large jobs share one thread, so only one at a time takes its memory,
and small jobs never wait for them. A job that is cancelled before its turn never runs.
"""

import asyncio
import ctypes
import gc
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
CheckCancelled = Callable[[], None]  # a job calls it now and then. It raises if nobody waits any more

SMALL_BYTES = 64 << 10
# A chat template is a program, and may never end. It is stopped after the first of these times, and
# started again in the lane for large jobs, where it has the second.
TEMPLATE_SECONDS = 0.04, 2.0
TRIM_SECONDS = 1  # after the last large request, until its memory goes back to the system
_SMALL_THREADS = 4  # a short body can be slow too, if it has a grammar to compile


class _Stopped(BaseException):
    """Not an Exception, so that no handler on the way takes it for the template's own error."""


class Lanes:
    """For the event loop's thread."""

    def __init__(self) -> None:
        self._lanes = ThreadPoolExecutor(_SMALL_THREADS), ThreadPoolExecutor(1)
        self._trim: asyncio.TimerHandle | None = None

    async def run(self, size: int, work: Callable[[CheckCancelled], T]) -> T:
        """`size` is about how many bytes the work reads or writes."""
        is_waiting = True

        def check_cancelled() -> None:
            if not is_waiting:
                raise _Stopped

        try:
            for lane, seconds in list(zip(self._lanes, TEMPLATE_SECONDS))[size > SMALL_BYTES :]:
                with suppress(_Stopped):
                    return await asyncio.wrap_future(lane.submit(_watched, work, check_cancelled, seconds))
        finally:
            is_waiting = False
        raise ValueError(f"the chat template did not end within {TEMPLATE_SECONDS[1]:g} seconds")

    def return_memory_soon(self) -> None:
        """This is a large job too, so it comes after a cancelled one that is still running."""
        if self._trim:
            self._trim.cancel()
        self._trim = asyncio.get_running_loop().call_later(TRIM_SECONDS, self._lanes[1].submit, _trim)


def _watched(work: Callable[[CheckCancelled], T], check_cancelled: CheckCancelled, seconds: float) -> T:
    """Do the work, and check before each line of a chat template. Tracing affects this thread alone."""
    deadline = 0.0

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal deadline
        if frame.f_code.co_filename != "<template>":  # Jinja's name for its code
            return None
        # The template is being loaded, or begins to render. A generator that is resumed has a tracer already.
        if frame.f_code.co_name in ("<module>", "root") and frame.f_trace is None:
            deadline = time.monotonic() + seconds
        return on_line

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        check_cancelled()
        if time.monotonic() > deadline:
            raise _Stopped
        return on_line

    sys.settrace(on_call)
    try:
        return work(check_cancelled)
    finally:
        sys.settrace(None)


def _trim() -> None:
    gc.collect()  # an idle process never collects
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory, and tokenizing takes 100 bytes a character
        ctypes.CDLL(None).malloc_trim(0)
