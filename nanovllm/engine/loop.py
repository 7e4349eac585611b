"""The engine's loop. The host plans and launches a step, and only then reads the result of the one before.

    host     plan 1 | plan 2, collect 1 | plan 3, collect 2 | ...
    device          | step 1            | step 2            | step 3

So the device rarely waits for Python. The cost is that the host sees a stop token one step late, and
the token that the extra step samples for that request is dropped.
"""

import math
import time
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Protocol

from nanovllm.engine.request import Request, State
from nanovllm.engine.scheduler import Counters, ScheduledStep, Scheduler
from nanovllm.step import NOT_FINITE, Masks, StepPlan, StepResult


class StepRunner(Protocol):
    """Passes each call to the Runner, or with tensor parallelism to the Runner of every GPU.

    Both calls queue work on the device, and return without waiting for it. They are separate because
    sampling may depend on the token before, as under a grammar, while the forward pass need not wait.
    """

    def forward(self, plan: StepPlan) -> None:
        """Start the model's forward pass."""

    def sample(self, masks: Masks | None) -> Callable[[], StepResult]:
        """Start sampling from that forward pass. Returns a function that waits for the result."""


class Watcher:
    """Is told what the engine does, as for a trace. This one ignores it."""

    def added(self, batch: list[Request]) -> None: ...

    def launched(self, step: ScheduledStep, scheduler: Scheduler) -> None: ...

    def collected(self, step: ScheduledStep) -> None: ...

    def finished(self, request: Request) -> None: ...


class Engine:
    """The caller tokenizes and checks prompts, gives them to add(), and calls step() until `is_idle`.

    Requests report through their listeners, from inside step(). Only one thread may call at a time.
    If step() raises, the caller must call fail_all(), which starts again with empty caches.
    """

    def __init__(self, executor: StepRunner, new_scheduler: Callable[[Counters], Scheduler]) -> None:
        self.counters, self.watcher = Counters(), Watcher()
        self.scheduler = new_scheduler(self.counters)
        self._executor, self._new_scheduler = executor, new_scheduler
        # Separate from the scheduler's queues: an exception may occur while a request is between two of them.
        self._unfinished: dict[Request, None] = {}
        self._in_flight: tuple[ScheduledStep, Callable[[], StepResult]] | None = None

    @property
    def is_idle(self) -> bool:
        return not self._unfinished

    def add(self, batch: list[Request]) -> None:
        self._unfinished.update(dict.fromkeys(batch))
        self.scheduler.add(batch)
        self.watcher.added(batch)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Safe between any two steps. Listeners are not called."""
        for request in requests:
            if request in self._unfinished:
                self.scheduler.remove(request)
                request.finish_reason = "cancelled"
                self.watcher.finished(request)
                del self._unfinished[request]

    def step(self) -> None:
        if self.scheduler.must_wait():
            self._collect()
        launched = None
        if step := self.scheduler.plan():
            self.watcher.launched(step, self.scheduler)
            self._executor.forward(step.plan)
            launched = step, self._executor.sample(self._masks(step))
        self._collect()  # the step before, while the device has this one to run
        self._in_flight = launched
        for cache in self.scheduler.caches:
            for request in cache.take_failed():
                if not request.finish_reason:
                    self._finish(request, "error")

    def drop_cache(self) -> None:
        """Forget all keys and values, as before the weights change. Running requests compute theirs again."""
        self._collect()
        for request in reversed(list(self.scheduler.running)):
            self.scheduler.preempt(request)
        self.scheduler.clear_prefix_cache()

    def fail_all(self, message: str) -> None:
        """End every request. After an exception, the scheduler and the KV cache may be inconsistent."""
        self.scheduler = self._new_scheduler(self.counters)
        failed, self._unfinished, self._in_flight = self._unfinished, {}, None
        for request in failed:
            request.state, request.finish_reason, request.error = State.FINISHED, "error", message
            self.watcher.finished(request)
            request.listener(request)

    def _masks(self, step: ScheduledStep) -> Masks | None:
        """The tokens that constrained requests may sample, if any. The forward pass runs meanwhile."""
        if not any(map(attrgetter("constraint"), step.sampled)):
            return None
        self._collect()  # a mask depends on the token before
        masks, failures = step.masks()
        for request, cause in failures:
            request.error = cause
            self._finish(request, "error")
        return masks

    def _collect(self) -> None:
        """Wait for the step in flight, and give its results to the requests that have not finished since."""
        if self._in_flight is None:
            return
        (step, wait), self._in_flight = self._in_flight, None
        result = step.accept(wait())
        now = time.perf_counter()
        for request, readout in zip(step.scored, result.readouts):
            if request.finish_reason:
                continue
            if isinstance(readout, list):
                request.prompt_logprobs += readout
                if not all(math.isfinite(score.own) for score in readout):
                    self._fail_not_finite(request)
            elif math.isfinite(readout.sum()):
                request.vector = readout
                self._finish(request, "stop")
            else:
                self._fail_not_finite(request)
        for i, (request, token_id) in enumerate(zip(step.sampled, result.token_ids)):
            if request.finish_reason:
                continue
            if token_id == NOT_FINITE:
                self._fail_not_finite(request)
            elif request.params.max_tokens == 0:  # it only wanted its prompt scored
                self._finish(request, "length")
            else:
                self.counters.generated_tokens += 1
                if request.params.logprobs is not None:
                    request.logprobs.append(result.logprobs[i])
                if reason := request.record(token_id, now):
                    self._finish(request, reason)
                elif request.streamed:
                    request.listener(request)
        self.watcher.collected(step)

    def _fail_not_finite(self, request: Request) -> None:
        request.error = "the model's logits were NaN or infinite; if it runs in float16, try dtype='bfloat16'"
        request.prompt_logprobs.clear()
        self._finish(request, "error")

    def _finish(self, request: Request, reason: str) -> None:
        self.scheduler.remove(request)
        request.finish_reason, request.constraint = reason, None
        self.watcher.finished(request)
        request.listener(request)
        del self._unfinished[request]  # last, so that fail_all() finds it if the listener is interrupted
