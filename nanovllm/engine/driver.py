"""The only code that steps the engine. It has no thread of its own: whoever waits for a result steps."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

from nanovllm.engine.loop import Engine, Executor
from nanovllm.engine.request import Request
from nanovllm.engine.scheduler import Scheduler

T = TypeVar("T")


class _InsideStep(RuntimeError):
    """Waiting for a step is impossible: this thread is in the middle of one."""


class Driver:
    """Shares one engine between threads.

    Changes are posted as commands, which run between two steps. Posting never blocks, so an event loop or a
    finalizer may do it.
    """

    def __init__(self, executor: Executor, scheduler: Scheduler) -> None:
        self._engine = Engine(executor, scheduler)
        self._lock = threading.RLock()  # a signal handler that calls us must not wait for its own thread
        self._in_turn = False
        self._commands: deque[Callable[[], object]] = deque()
        self._closed = False

    @property
    def is_idle(self) -> bool:
        return self._engine.is_idle and not self._commands

    def check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this LLM has been closed")

    def add(self, requests: list[Request]) -> None:
        self._commands.append(partial(self._engine.add, requests))

    def cancel(self, requests: list[Request]) -> None:
        self._commands.append(partial(self._engine.cancel, requests))

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` between two steps, and return its result."""
        self.check_open()
        results: list[T] = []
        self._commands.append(lambda: results.append(command()))
        self.run_until(lambda: results)
        return results[0]

    def change(self, command: Callable[[], None], drop_cache: bool = True) -> None:
        """Run `command` between two steps. If it raises, only this call does, whichever thread ran it."""
        errors: list[BaseException] = []

        def guarded() -> None:
            try:
                if drop_cache:
                    self._engine.drop_cache()
            except BaseException as error:  # a step has failed, so its requests must too
                errors.append(error)
                self._engine.fail_all(f"the engine failed: {error!r}")
                return
            try:
                command()
            except BaseException as error:
                errors.append(error)

        self.call(guarded)
        if errors:
            raise errors.pop()

    def run_until(self, done: Callable[[], object]) -> None:
        """Run commands and steps until `done()`. If one raises, all requests fail, and so does this call."""
        while not done():
            with _deferred_interrupt() as interrupted:
                while not (interrupted or done()):
                    # A thread that holds the lock steps our requests too, so check `done` now and then.
                    if self._lock.acquire(timeout=0.005):
                        try:
                            self._take_turn(done)
                        finally:
                            self._lock.release()

    def step(self) -> None:
        """Run the commands, and then one step if there are requests. It fails as `run_until` does."""
        with self._lock:
            self._take_turn(lambda: self._engine.is_idle)

    def close(self, free: Callable[[], None]) -> None:
        """End all requests, and then call `free`."""

        def command() -> None:
            try:
                self._engine.fail_all("the engine was closed")
                free()
            finally:
                self._closed = True

        self._commands.append(command)
        with suppress(_InsideStep):  # then the command runs once the step has ended
            self.run_until(lambda: self._closed)

    def _take_turn(self, done: Callable[[], object]) -> None:
        if self._in_turn:
            raise _InsideStep("this LLM was called from inside one of its own steps, as by a signal handler")
        try:
            self._in_turn = True
            # Only the commands that are there now, so that a flood of arrivals cannot delay the step.
            for _ in range(len(self._commands)):
                if not self._closed:
                    self._commands.popleft()()
            if not done():
                self.check_open()
                self._engine.step()
        except BaseException as error:
            self._engine.fail_all(f"the engine failed: {error!r}")
            raise
        finally:
            self._in_turn = False


@contextmanager
def _deferred_interrupt() -> Iterator[list[Any]]:
    """Delay Ctrl-C until the step has ended, which saves the prefix cache and other threads' requests.

    Yields a list that is empty until Ctrl-C is pressed. A second Ctrl-C is not delayed.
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
