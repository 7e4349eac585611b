"""run-batch: the job, which reads and writes, and the replica, which runs an engine for it."""

import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from nanovllm.config import EngineConfig
from nanovllm.serving.batch.input_file import Task, read_lines, read_tasks
from nanovllm.serving.batch.output_file import OutputFile, Record, answered, failed
from nanovllm.serving.openai.bodies import Defaults

if TYPE_CHECKING:  # torch takes seconds to import, and a job on Ray has no use for it
    from nanovllm.engine.loop import Engine
    from nanovllm.engine.request import Request
    from nanovllm.serving.openai.completion import Completion

# A replica gets its lines a window at a time, and the next window when no more than one is left.
WINDOW_LINES, WINDOW_CHARS = 1024, 32 << 20
LINES_PER_STEP = 16  # tokenised while the device is busy, so that a new window does not stall it


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    resumed: int = 0  # those of both kinds that an earlier run wrote


class Job:
    """Hands out the lines that have no record yet, and writes the records that come back."""

    def __init__(self, source: Path, output: OutputFile, defaults: Defaults, seed: int | None) -> None:
        self.tally = Tally()
        self._source, self._output, self._defaults, self._seed = source, output, defaults, seed
        self._tasks = self._to_run()
        self._bar: tqdm | None = None  # it waits for the model's start-up lines
        self.upcoming = next(self._tasks, None)

    def window(self, num_replicas: int = 1) -> list[Task]:
        """The next lines that have no record yet. Empty at the end of the file."""
        if self._bar is None:
            total = sum(1 for _ in read_lines(self._source)) if self._source.is_file() else None
            done = self.tally.answered + self.tally.failed
            self._bar = tqdm(total=total, initial=done, desc="Batch", unit="req", dynamic_ncols=True)
        tasks, size = list[Task](), 0
        while self.upcoming and max(len(tasks) / WINDOW_LINES, size / WINDOW_CHARS) < num_replicas:
            tasks.append(self.upcoming)
            size += self.upcoming.size
            self.upcoming = next(self._tasks, None)
        return tasks

    def write(self, record: Record) -> None:
        self._output.write(record.text)
        self._count(record.failed)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _count(self, has_failed: bool) -> None:
        self.tally.failed += has_failed
        self.tally.answered += not has_failed
        if self._bar is not None:
            self._bar.update()

    def _to_run(self) -> Iterator[Task]:
        for task in read_tasks(self._source):
            if (has_failed := self._output.has_failed(task)) is not None:
                self.tally.resumed += 1
                self._count(has_failed)
            elif task.error:
                self.write(failed(task, task.error))
            else:
                body = self._defaults.fill(task.body)
                if self._seed is not None:
                    name = f"{self._seed}/{task.custom_id}".encode(errors="surrogatepass")
                    body.setdefault("seed", xxh3_64_intdigest(name))
                yield task._replace(body=body)


def run_batch(
    source: Path, target: Path, defaults: Defaults, seed: int | None, run: Callable[[Job], None]
) -> Tally:
    """`run` takes the job's windows, and gives it a record for each task."""
    if not source.exists() or source.is_dir():
        raise FileNotFoundError(f"the input {source} is not a file")
    if source.is_file() and target.exists() and target.samefile(source):
        raise ValueError(f"the output must not be the input, {source}")
    with closing(OutputFile(target)) as output, closing(Job(source, output, defaults, seed)) as job:
        if job.upcoming:  # else no model is needed
            run(job)
    return job.tally


def wants_more(num_lines: int, num_chars: int) -> bool:
    return num_lines <= WINDOW_LINES and num_chars <= WINDOW_CHARS


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Or each full collection would walk all of torch and transformers, while the device waits."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def run_here(config: EngineConfig, model_name: str, job: Job) -> None:
    with closing(Replica.load(config, model_name)) as replica, frozen_heap():
        replica.run(job)


class Replica:
    """An engine that turns tasks into records, in the job's process or in a Ray actor."""

    def __init__(self, engine: "Engine", model_name: str) -> None:
        from nanovllm.serving.openai.completion import Api

        self._engine, self._api = engine, Api(engine, model_name)
        self._unread: deque[Task] = deque()
        self._staged: list[Request] = []  # they join the engine together, so that it can order them by prefix
        self._calls: dict[int, tuple[Task, Completion]] = {}  # by line
        self._heard: deque[int] = deque()  # lines of which a request has ended

    @classmethod
    def load(cls, config: EngineConfig, model_name: str) -> "Replica":
        from nanovllm.engine.loop import Engine

        return cls(Engine(config), model_name)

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
        """Take these on too, and run for a step or for `seconds`. Returns the records of what has ended.

        If the engine fails, this raises: the lines are not to blame, and the next run must find them undone.
        """
        engine, deadline = self._engine, time.perf_counter() + seconds
        self._unread += tasks
        records: list[Record] = []
        while True:
            if self._unread:
                self._read(LINES_PER_STEP if engine.stats()["waiting"] else len(self._unread), records)
            if not engine.is_idle:
                engine.step()
            self._collect(records)
            if engine.is_idle or time.perf_counter() > deadline:
                return records

    def close(self) -> None:
        self._engine.close()

    def _read(self, count: int, records: list[Record]) -> None:
        for _ in range(min(count, len(self._unread))):
            task = self._unread.popleft()
            try:
                call = self._api.prepare(task.url, task.body)
            except ValueError as error:
                records.append(failed(task, str(error)))
                continue
            self._calls[task.line] = task, call
            for request in call.requests:
                request.listener = partial(self._hear, task.line)
            self._staged += call.requests
        if not self._unread:
            self._engine.add(self._staged)
            self._staged = []

    def _hear(self, line: int, request: "Request") -> None:
        self._heard.append(line)

    def _collect(self, records: list[Record]) -> None:
        while self._heard:
            line = self._heard.popleft()
            if line in self._calls and self._calls[line][1].has_ended:
                task, call = self._calls.pop(line)
                self._engine.cancel(call.requests)  # the others, if one has failed
                error = call.error
                records.append(failed(task, error, "server_error") if error else answered(task, call.reply()))
