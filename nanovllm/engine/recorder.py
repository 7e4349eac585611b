"""Records the engine's steps for a trace. It runs between two steps, so it does as little as it can."""

import itertools
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from nanovllm.engine.loop import Watcher
from nanovllm.engine.request import Request, State
from nanovllm.engine.scheduler import ScheduledStep, Scheduler

# A trace keeps its latest steps, up to these limits. That is about 160 MB at most.
MAX_STEPS, MAX_CHUNKS, MAX_REQUESTS = 50_000, 2_000_000, 50_000
LABEL_TOKENS = 24  # a request is shown by its prompt's end, since prompts often begin alike


@dataclass(slots=True)
class RequestRecord:
    """Times are in seconds since the trace began."""

    number: int
    arrival: float
    prompt_length: int
    prompt_end: "array[int]"
    end: float | None = None


@dataclass(slots=True)
class StepRecord:
    """Requests are given by their numbers. `requests`, `starts` and `counts` have an entry for each chunk."""

    start: float
    requests: list[int]
    starts: list[int]
    counts: list[int]
    admitted: list[int]
    preempted: list[int]
    free_blocks: int
    end: float = 0.0
    finished: list[int] = field(default_factory=list)


class Recorder(Watcher):
    def __init__(self, count_free_blocks: Callable[[], int]) -> None:
        self.steps: deque[StepRecord] = deque()  # those that have ended
        self.requests: dict[int, RequestRecord] = {}  # by number
        self._count_free_blocks, self._began = count_free_blocks, time.perf_counter()
        self._numbers, self._num_chunks = itertools.count(), 0
        self._unfinished: dict[Request, RequestRecord] = {}
        self._number_of_row: dict[int, int] = {}
        self._running: dict[Request, None] = {}  # as of the latest launch
        self._num_preemptions = 0
        self._in_flight: dict[int, StepRecord] = {}  # by the id() of the step
        self._finished: list[int] = []  # since the last step ended

    def added(self, batch: list[Request]) -> None:
        if not self._unfinished:  # an idle engine collects its last step only now, which is not when it ended
            self._in_flight.clear()
        for request in batch:
            self._record_of(request)

    def launched(self, step: ScheduledStep, scheduler: Scheduler) -> None:
        plan, running = step.plan, scheduler.running
        # The newest running requests are those that this step admits. At first, all are new to the trace.
        count = len(plan.admitted) if self._number_of_row else len(running)
        newest = list(itertools.islice(reversed(running), count))[::-1]
        numbers = [self._record_of(request).number for request in newest]
        self._number_of_row.update(zip([request.row for request in newest], numbers))
        first_admitted = len(newest) - len(plan.admitted)
        preempted = []
        if scheduler.counters.preemptions != self._num_preemptions:
            self._num_preemptions, again = scheduler.counters.preemptions, set(newest[first_admitted:])
            preempted = [each for each in self._running if each.state is State.PREEMPTED or each in again]
            for request in preempted:
                del self._running[request]
        self._running.update(dict.fromkeys(newest))
        self._in_flight[id(step)] = StepRecord(
            self._now(),
            list(map(self._number_of_row.__getitem__, plan.rows)),
            plan.starts,  # not copied, since a plan does not change once it is launched
            plan.counts,
            numbers[first_admitted:],
            [self._record_of(request).number for request in preempted],
            self._count_free_blocks(),
        )

    def collected(self, step: ScheduledStep) -> None:
        if (record := self._in_flight.pop(id(step), None)) is None:
            return
        if self.steps:  # it was queued while the step before still ran
            record.start = max(record.start, self.steps[-1].end)
        record.end, record.finished, self._finished = self._now(), self._finished, []
        self.steps.append(record)
        self._num_chunks += len(record.requests)
        while len(self.steps) > MAX_STEPS or self._num_chunks > MAX_CHUNKS:
            self._num_chunks -= len(self.steps.popleft().requests)

    def finished(self, request: Request) -> None:
        self._running.pop(request, None)
        if record := self._unfinished.pop(request, None):
            record.end = self._now()
            self._finished.append(record.number)

    def _record_of(self, request: Request) -> RequestRecord:
        if (record := self._unfinished.get(request)) is None:
            length, number = request.prompt_length, next(self._numbers)
            end = request.token_ids[max(length - LABEL_TOKENS, 0) : length]
            record = RequestRecord(number, self._now(), length, end)
            self._unfinished[request] = self.requests[number] = record
            self.requests.pop(number - MAX_REQUESTS, None)
        return record

    def _now(self) -> float:
        return time.perf_counter() - self._began
