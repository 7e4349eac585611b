"""The engine's thread, which is the only code that steps the engine.

Python raises Ctrl-C's KeyboardInterrupt in the main thread, between any two lines. With a thread of its own,
a step is never cut short: the interrupt only ends a caller's wait. An event loop is never blocked either.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

from nanovllm.engine.loop import Engine
from nanovllm.engine.request import Request

T = TypeVar("T")


class Driver:
    """Runs turns. A turn is the commands that other threads have posted, and then one step.

    It steps only while `is_wanted()`. After each turn it calls `after_turn`, with the exception if the turn
    raised one. All requests have then failed, and the engine is usable again.
    """

    def __init__(
        self,
        engine: Engine,
        is_wanted: Callable[[], bool],
        after_turn: Callable[[BaseException | None], None],
    ) -> None:
        self._engine, self._is_wanted, self._after_turn = engine, is_wanted, after_turn
        self.is_closed = self._has_stopped = False
        self._start()

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("this LLM has been closed")

    def post(self, command: Callable[[], object]) -> None:
        """Run `command` between two steps. This never blocks, so an event loop or a finalizer may call it."""
        if self._pid != os.getpid() and not self.is_closed:  # a forked child lacks its parent's threads
            self._start()
        self._commands.put(command)

    def add(self, requests: list[Request]) -> None:
        self.post(partial(self._engine.add, requests))
        self.check_open()  # afterwards: if it is still open, the command is in front of the one that closes

    def cancel(self, requests: list[Request]) -> None:
        self.post(partial(self._engine.cancel, requests))

    def run(self, command: Callable[[], T], drop_cache: bool = False) -> T:
        """Run `command` between two steps, and return its result. If it raises, only this call does."""
        if threading.current_thread() is self._thread:
            raise RuntimeError("this LLM was called from inside one of its own steps")
        results: list[T] = []
        errors: list[BaseException] = []
        done = threading.Event()

        def run_and_report() -> None:
            try:
                if drop_cache:
                    with self._failing_all():  # it collects the step in flight, which may fail
                        self._engine.drop_cache()
                results.append(command())
            except BaseException as error:
                errors.append(error)
            done.set()

        self.post(run_and_report)
        self.check_open()
        try:
            done.wait()
        finally:
            done.wait()  # after one Ctrl-C too, since the command may be reading the caller's tensors
        if errors:
            raise errors.pop()  # left in the list, it would form a cycle that keeps the caller's LLM alive
        return results[0]

    def close(self, free: Callable[[], None]) -> None:
        """End all requests, call `free`, and end the thread."""

        def stop() -> None:
            self._has_stopped = True
            self._engine.fail_all("the engine was closed")
            free()

        if self.is_closed:
            return
        self.is_closed = True
        if self._pid != os.getpid():
            return stop()
        self._commands.put(stop)
        # The garbage collector may close a dropped LLM from any thread, even from this one inside a step.
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _start(self) -> None:
        # Thread.is_alive() would not do: before Python 3.13, a Ctrl-C inside it marks the thread as ended.
        self._pid = os.getpid()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_turns, name="nanovllm-engine", daemon=True)
        self._thread.start()

    def _run_turns(self) -> None:
        while not self._has_stopped:
            with suppress(BaseException), self._failing_all():
                if not self._has_work():
                    self._commands.get()()
                # Only the commands that are there now, so that a flood of arrivals cannot delay the step.
                for _ in range(self._commands.qsize()):
                    if not self._has_stopped:
                        self._commands.get()()
                if self._has_work():
                    self._engine.step()
                self._after_turn(None)

    def _has_work(self) -> bool:
        return self._is_wanted() and not self._engine.is_idle

    @contextmanager
    def _failing_all(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            try:
                self._engine.fail_all(f"the engine failed: {error!r}")
            finally:
                self._after_turn(error)
            raise
