"""A replica: one engine that turns a job's tasks into records, in the job's process or in a Ray actor."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.job import Job, wants_more
from nanovllm.serving.batch.output_file import Record, answered, failed

if TYPE_CHECKING:  # torch takes seconds to import, and a job that is complete or runs on Ray does not need it
    from nanovllm.client.client import EngineClient, Handle
    from nanovllm.client.updates import Update
    from nanovllm.serving.apis.completion import Completion

LINES_PER_STEP = 16  # are tokenized while the device is busy, so that a new window does not stall it


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Freeze existing objects, so that garbage collection does not stall the GPU."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def run_here(config: EngineConfig, model_name: str, identify_model: Callable[[], str], job: Job) -> None:
    job.use_model(identify_model())
    with closing(Replica.load(config, model_name)) as replica, frozen_heap():
        replica.run(job)


@dataclass
class _Line:
    task: Task
    completion: "Completion"
    handles: list["Handle"] = field(default_factory=list)


class Replica:
    def __init__(self, client: "EngineClient", model_name: str) -> None:
        from nanovllm.serving.apis.api import Api

        self._client, self._api = client, Api(client, model_name)
        self._unread: deque[Task] = deque()
        self._staged: list[_Line] = []  # submitted together, so that the engine can order them by prefix
        self._ended: deque[_Line] = deque()

    @classmethod
    def load(cls, config: EngineConfig, model_name: str) -> "Replica":
        from nanovllm.client.client import EngineClient

        return cls(EngineClient(config), model_name)

    def run(self, job: Job) -> None:
        sizes: dict[int, int] = {}  # of the lines that have no record yet
        total = 0
        while True:
            tasks = job.window() if wants_more(len(sizes), total) else []
            sizes.update((task.line, task.size) for task in tasks)
            total += sum(task.size for task in tasks)
            if not sizes:
                return
            for record in self.work(tasks):
                job.write(record)
                total -= sizes.pop(record.line)

    def work(self, tasks: list[Task], seconds: float = 0) -> list[Record]:
        """Add these tasks, and run for one step or for `seconds`. Returns the records of those that ended.

        If the engine fails, this raises. The lines did not cause that, so the next run must find them undone.
        """
        client, deadline = self._client, time.perf_counter() + seconds
        self._unread += tasks
        records: list[Record] = []
        while True:
            if self._unread:
                self._read(LINES_PER_STEP if client.peek_stats()["waiting"] else len(self._unread), records)
            client.step()
            while self._ended:
                records.append(self._record(self._ended.popleft()))
            if client.is_idle or time.perf_counter() > deadline:
                return records

    def close(self) -> None:
        self._client.close()

    def _read(self, count: int, records: list[Record]) -> None:
        for _ in range(min(count, len(self._unread))):
            task = self._unread.popleft()
            try:
                self._staged.append(_Line(task, self._api.prepare(task.url, task.body)))
            except ValueError as error:
                records.append(failed(task, str(error)))
        if not self._unread:
            self._submit(self._staged)
            self._staged = []

    def _submit(self, lines: list[_Line]) -> None:
        entries = []
        for line in lines:
            to = line.completion.subscription()._replace(deliver=partial(self._deliver, line), stream=False)
            entries += [(spec, to, number) for number, spec in enumerate(line.completion.specs)]
        handles = iter(self._client.submit_all(entries))
        for line in lines:
            line.handles = [next(handles) for _ in line.completion.specs]

    def _deliver(self, line: _Line, update: "Update") -> None:
        if not line.completion.has_ended:
            line.completion.receive(update)
            if line.completion.has_ended:
                self._ended.append(line)

    def _record(self, line: _Line) -> Record:
        handles, line.handles = line.handles, []  # they refer to the line, and a cycle would delay freeing it
        if error := line.completion.error:
            self._client.cancel(handles)  # its other choices
            return failed(line.task, error, "server_error")
        return answered(line.task, line.completion.reply())
