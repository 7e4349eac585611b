"""A replica: one engine that turns a job's tasks into records, in the job's process or in a Ray actor."""

import gc
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from nanovllm.client.client import Client
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.job import Job, wants_more
from nanovllm.serving.batch.output_file import Record, answered, failed


def run_here(config: EngineConfig, model_name: str, identify_model: Callable[[], str], job: Job) -> None:
    job.use_model(identify_model())
    with closing(Client(config)) as client:
        gc.freeze()  # a full collection would walk all of torch and transformers, and stall the GPU
        Replica(client, model_name).run(job)


class _Line(NamedTuple):
    task: Task
    completion: Completion
    numbers: range  # of its requests


class Replica:
    def __init__(self, client: Client, model_name: str) -> None:
        self._api, self._call = Api(client, model_name), client.submit([])
        self._lines: dict[int, _Line] = {}  # those that have no record yet, by the numbers of their requests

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
        """Add these tasks, and wait until one ends, or for `seconds`. Returns the new records.

        If the engine fails, this raises. The lines did not cause that, so the next run must find them undone.
        """
        records, deadline = self._add(tasks), time.perf_counter() + seconds
        while self._lines and (time.perf_counter() < deadline if seconds else not records):
            for update in self._call.wait(max(deadline - time.perf_counter(), 0) if seconds else None):
                if line := self._lines.get(update.number):
                    line.completion.receive(update._replace(number=update.number - line.numbers.start))
                    if line.completion.has_ended:
                        records.append(self._record(line))
        return records

    def _add(self, tasks: list[Task]) -> list[Record]:
        """Returns the records of those that are refused."""
        prepared, refused = [], []
        for task in tasks:
            try:
                prepared.append((task, self._api.prepare(task.url, task.body)))
            except ValueError as error:
                refused.append(failed(task, str(error)))
        if prepared:  # all at once, so that the engine can order them by prefix
            numbers = self._call.add([spec for _, completion in prepared for spec in completion.specs])
            for task, completion in prepared:
                count = len(completion.specs)
                line, numbers = _Line(task, completion, numbers[:count]), numbers[count:]
                self._lines.update(dict.fromkeys(line.numbers, line))
        return refused

    def _record(self, line: _Line) -> Record:
        self._call.cancel(line.numbers)  # its other choices, if one has failed
        for number in line.numbers:
            del self._lines[number]
        if error := line.completion.error:
            return failed(line.task, error, "server_error")
        return answered(line.task, line.completion.reply())
