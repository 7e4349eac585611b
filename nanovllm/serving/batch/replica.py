"""A replica: one engine that turns a job's tasks into records, in the job's process or in a Ray actor."""

import gc
from contextlib import closing
from typing import NamedTuple

from nanovllm.client.client import Client
from nanovllm.serving.apis.api import Api
from nanovllm.serving.apis.completion import Completion
from nanovllm.serving.batch.input_file import Task
from nanovllm.serving.batch.job import Job, wants_more
from nanovllm.serving.batch.output_file import Record, answered, failed


def run_here(job: Job, model_name: str) -> None:
    job.use_model(job.local_model)
    with closing(Client(job.config)) as client:
        gc.freeze()  # a full collection would walk all of torch and transformers, and stall the GPU
        Replica(client, model_name).run(job)


class _Line(NamedTuple):
    task: Task
    completion: Completion
    numbers: range  # of its requests


class Replica:
    def __init__(self, client: Client, model_name: str) -> None:
        self._api, self._call = Api(client, model_name), client.submit([])
        self._tasks: dict[int, Task] = {}  # those that have no record yet, by their line
        self._lines: dict[int, _Line] = {}  # the same, by the numbers of their requests

    def run(self, job: Job) -> None:
        while job.upcoming or self._tasks:
            refused = self.add(job.window()) if job.upcoming and wants_more(self._tasks.values()) else []
            for record in refused or self.collect():
                job.write(record)

    def add(self, tasks: list[Task]) -> list[Record]:
        """Returns the records of those that are refused."""
        prepared, refused = [], []
        for task in tasks:
            try:
                prepared.append((task, self._api.prepare(task.url, task.body)))
            except ValueError as error:
                refused.append(failed(task, str(error)))
        # All at once, so that the engine can order them by prefix.
        numbers = self._call.add([spec for _, completion in prepared for spec in completion.specs])
        for task, completion in prepared:
            count = len(completion.specs)
            line, numbers = _Line(task, completion, numbers[:count]), numbers[count:]
            self._tasks[task.line] = task
            self._lines.update(dict.fromkeys(line.numbers, line))
        return refused

    def collect(self, timeout: float | None = None) -> list[Record]:
        """Wait until a request ends. Returns the records of the tasks that are complete now.

        If the engine fails, this raises. The lines did not cause that, so the next run must find them undone.
        """
        records = []
        for update in self._call.wait(timeout):
            if line := self._lines.get(update.number):
                line.completion.receive(update._replace(number=update.number - line.numbers.start))
                if line.completion.has_ended:
                    records.append(self._record(line))
        return records

    def _record(self, line: _Line) -> Record:
        self._call.cancel(line.numbers)  # its other choices, if one has failed
        del self._tasks[line.task.line]
        for number in line.numbers:
            del self._lines[number]
        if error := line.completion.error:
            return failed(line.task, error, "server_error")
        return answered(line.task, line.completion.reply())
