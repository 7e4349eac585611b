"""Threads for the work that would block the event loop: parsing, tokenizing, and writing large replies.

A lane is a queue with its own threads. Large jobs share one thread, so only one at a time takes its memory,
and small jobs never wait for them. A job that is cancelled before its turn never runs.
"""

import asyncio
import ctypes
import gc
import platform
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, TypeVar

T = TypeVar("T")

SMALL_BYTES = 64 << 10
BYTES_PER_SECOND = 1 << 16  # a job lets smaller ones pass for as long as its size takes at this rate
# A chat template is a program, and may never end. It is stopped after the first of these times, and
# started again in the lane for large jobs, where it has the second.
TEMPLATE_SECONDS = 0.04, 2.0
TRIM_SECONDS = 1  # after the last large request, until its memory goes back to the system
_SMALL_THREADS = 4  # a short body can be slow too, if it has a grammar to compile
_CHECK_SECONDS = 0.02


class _Interrupted(BaseException):
    """Not an Exception, so that no handler on the way takes it for the template's own error."""


@dataclass(order=True)
class _Job:
    turn: float
    work: Callable[[], Any] | None = field(compare=False)  # None once nobody waits for it
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = field(compare=False)
    template_seconds: float = field(compare=False)  # that are left


class Lanes:
    """`check_cancelled` is for a job's own code. The other methods are for the event loop's thread."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._small, self._large = PriorityQueue[_Job](), PriorityQueue[_Job]()
        self._running: dict[int, _Job] = {}  # by the id of its thread
        self._lock = threading.Lock()  # a job cannot end while its thread is being interrupted
        self._timer: asyncio.TimerHandle | None = None
        self._trim: asyncio.Task[None] | None = None
        for lane in [self._small] * _SMALL_THREADS + [self._large]:
            threading.Thread(target=self._work, args=(lane,), name="lane", daemon=True).start()

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is about how many bytes the work reads or writes."""
        attempts = list(zip((self._small, self._large), TEMPLATE_SECONDS))
        for lane, seconds in attempts[size > SMALL_BYTES :]:
            job = _Job(time.monotonic() + size / BYTES_PER_SECOND, work, self._loop.create_future(), seconds)
            lane.put(job)
            self._timer = self._timer or self._loop.call_later(_CHECK_SECONDS, self._check)
            try:
                result, error = await job.outcome
            finally:
                job.work = None
            if error is None:
                return result
            if not isinstance(error, _Interrupted):
                raise error
        raise ValueError(f"the chat template did not end within {TEMPLATE_SECONDS[1]:g} seconds")

    def check_cancelled(self) -> None:
        """Ends the calling job, if nobody waits for it any more."""
        if (job := self._running.get(threading.get_ident())) and job.work is None:
            raise _Interrupted

    def return_memory_soon(self) -> None:
        """This is a large job too, so it comes after a cancelled one that is still running."""

        async def trim() -> None:
            await asyncio.sleep(TRIM_SECONDS)
            await self.run(SMALL_BYTES + 1, _return_memory)

        if self._trim:
            self._trim.cancel()
        self._trim = asyncio.create_task(trim())

    async def drain(self) -> None:
        """Python must not exit while a thread is inside the tokenizer's native code."""
        while self._timer:
            await asyncio.sleep(_CHECK_SECONDS)

    def _work(self, lane: PriorityQueue[_Job]) -> None:
        while True:
            self._do(lane.get())
            lane.task_done()

    def _do(self, job: _Job) -> None:
        if (work := job.work) is None:
            return
        thread = threading.get_ident()
        outcome: tuple[Any, BaseException | None]
        try:
            try:
                self._running[thread] = job
                outcome = work(), None
            finally:
                with self._lock:
                    self._running.pop(thread, None)
        except BaseException as error:
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)  # they hold the parsed body
            outcome = None, error
        self._loop.call_soon_threadsafe(_settle, job, outcome)

    def _check(self) -> None:
        """Stop templates that are cancelled or out of time. Other work ends by itself, and may hold locks."""
        with self._lock:
            for thread, job in list(self._running.items()):
                if _is_in_template(thread):
                    job.template_seconds -= _CHECK_SECONDS
                    if job.work is None or job.template_seconds <= 0:
                        del self._running[thread]
                        interrupt = ctypes.pythonapi.PyThreadState_SetAsyncExc
                        interrupt(ctypes.c_ulong(thread), ctypes.py_object(_Interrupted))
        is_busy = self._small.unfinished_tasks or self._large.unfinished_tasks
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check) if is_busy else None


def _settle(job: _Job, outcome: tuple[Any, BaseException | None]) -> None:
    if not job.outcome.cancelled():
        job.outcome.set_result(outcome)


def _return_memory() -> None:
    gc.collect()  # an idle process never collects
    if platform.libc_ver()[0] == "glibc":  # it keeps freed memory, and tokenizing takes 100 bytes a character
        ctypes.CDLL(None).malloc_trim(0)


def _is_in_template(thread: int) -> bool:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return any(frame.f_code.co_filename == "<template>" for frame, _ in frames)  # Jinja's name for its code
