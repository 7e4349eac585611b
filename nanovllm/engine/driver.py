"""Shares one engine between callers. There is no background thread: whoever waits for a result steps it."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request

T = TypeVar("T")


class _InsideStep(RuntimeError):
    """Waiting for a step is impossible: this thread is in the middle of one."""


class Driver:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lock = threading.RLock()  # a signal handler that calls us must not wait for its own thread
        self._in_turn = False
        self._commands: deque[Callable[[], object]] = deque()
        self._closed = False

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this LLM has been closed")

    def post(self, command: Callable[[], object]) -> None:
        """Have `command` run before the next step. It never blocks, so even a finaliser may call it."""
        self._commands.append(command)

    def submit(self, requests: list[Request], listener: Callable[[Request], None]) -> None:
        """Those that have ended already, as invalid ones have, go straight to the listener."""
        for request in requests:
            request.listener = listener
            if request.finish_reason:
                listener(request)
        self.post(partial(self._engine.add, [r for r in requests if not r.finish_reason]))

    def cancel(self, requests: Iterable[Request]) -> None:
        self.post(partial(self._engine.cancel, [r for r in requests if not r.finish_reason]))

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` between two steps, and return its result."""
        self.check_open()
        results: list[T] = []
        self.post(lambda: results.append(command()))
        self.run_until(lambda: results)
        return results[0]

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            with _deferred_interrupt() as interrupted:
                while not (interrupted or done()):
                    # While another thread steps, it does our work too: see now and then if that is done.
                    if self._lock.acquire(timeout=0.005):
                        try:
                            self._take_turn(done)
                        finally:
                            self._lock.release()

    def close(self) -> None:
        self.post(self._close)
        with suppress(_InsideStep):  # then it closes when the step is whole
            self.run_until(lambda: self._closed)

    def _take_turn(self, done: Callable[[], object]) -> None:
        if self._in_turn:
            raise _InsideStep("this LLM was called from inside one of its own steps, as by a signal handler")
        try:
            self._in_turn = True
            self._run_commands()
            if not done():
                self.check_open()
                self._engine.step()
        finally:
            self._in_turn = False

    def _run_commands(self) -> None:
        try:
            while self._commands and not self._closed:
                self._commands.popleft()()
        except BaseException as error:
            self._engine.fail_all(f"the engine failed: {error!r}")
            raise

    def _close(self) -> None:
        try:
            self._engine.close()
        finally:
            self._closed = True


@contextmanager
def _deferred_interrupt() -> Iterator[list[Any]]:
    """Hold Ctrl-C back until the step is whole: that saves the cache, and other threads' requests.

    Yields a list that stays empty until then. A second Ctrl-C does not wait.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield []
        return
    held: list[tuple[int, Any]] = []

    def hold(number: int, frame: Any) -> None:
        held.append((number, frame))
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])
