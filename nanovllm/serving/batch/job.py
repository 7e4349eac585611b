"""A batch job: which lines of the input still have to run, and where their records go."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from nanovllm.log import logger
from nanovllm.serving.apis.bodies import EMBEDDINGS, Defaults
from nanovllm.serving.batch.fingerprints import defaults_fingerprint
from nanovllm.serving.batch.input_file import Task, read_lines, read_tasks
from nanovllm.serving.batch.output_file import OutputFile, Record, failed
from nanovllm.serving.batch.resuming import ResumeCheck

# A replica (one engine) gets its lines a window at a time, and the next window when no more than one is left.
WINDOW_LINES, WINDOW_CHARS = 1024, 32 << 20


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    resumed: int = 0  # those of both kinds that an earlier run wrote


class Job:
    """Hands out the lines that have no record yet, and writes the records that come back."""

    def __init__(
        self, source: Path, output: OutputFile, defaults: Defaults, seed: int | None, check: ResumeCheck
    ) -> None:
        self.tally = Tally()
        self._source, self._output, self._defaults, self._seed = source, output, defaults, seed
        self._check = check
        self._model: str | None = None  # its fingerprint
        self._tasks = self._to_run()
        self._bar: tqdm | None = None  # it waits for the model's start-up lines
        self.upcoming = next(self._tasks, None)

    def use_model(self, fingerprint: str) -> None:
        """Each replica's model must be announced here before it gets any line."""
        self._check.setting("model", fingerprint)
        if self._model not in (None, fingerprint):
            raise ValueError("two replicas have different files for the model: give every node the same")
        self._model = fingerprint

    def window(self, num_replicas: int = 1) -> list[Task]:
        """The next lines that have no record yet. Empty at the end of the file."""
        if self._bar is None:
            total = sum(1 for _ in read_lines(self._source)) if self._source.is_file() else None
            done = self.tally.answered + self.tally.failed
            self._bar = tqdm(total=total, initial=done, desc="Batch", unit="req", dynamic_ncols=True)
        tasks, size = list[Task](), 0
        while (task := self.upcoming) and max(len(tasks) / WINDOW_LINES, size / WINDOW_CHARS) < num_replicas:
            tasks.append(task._replace(fingerprints={**task.fingerprints, **self._check.settings}))
            size += task.size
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
        for task in read_tasks(self._source, self._output.has_numbered):
            if earlier := self._output.record_of(task):
                self.tally.resumed += 1
                self._count(earlier.failed)
            elif task.error:
                self.write(failed(task, task.error))
            elif task.url == EMBEDDINGS:  # nothing is sampled
                yield task
            else:
                body = self._defaults.fill(task.body)
                if self._seed is not None:
                    name = f"{self._seed}/{task.custom_id}".encode(errors="surrogatepass")
                    body.setdefault("seed", xxh3_64_intdigest(name))
                yield task._replace(body=body)


def run_batch(
    source: Path,
    target: Path,
    defaults: Defaults,
    seed: int | None,
    run: Callable[[Job], None],
    identify_model: Callable[[], str] | None = None,
    force_resume: bool = False,
    options: str = "",
) -> Tally:
    """`run` takes the job's windows, and gives it a record for each task.

    `identify_model` gives the model's fingerprint, and `options` is that of the engine's options. Nothing is
    written until the earlier records are checked.
    """
    if not source.exists() or source.is_dir():
        raise FileNotFoundError(f"the input {source} is not a file")
    if source.is_file() and target.exists() and target.samefile(source):
        raise ValueError(f"the output must not be the input, {source}")
    with ExitStack() as stack:
        output = stack.enter_context(closing(OutputFile(target)))
        check = ResumeCheck(output, force_resume)
        if output.earlier:
            if not source.is_file():  # a pipe can be read only once
                copy = stack.enter_context(tempfile.NamedTemporaryFile())
                shutil.copyfileobj(stack.enter_context(source.open("rb")), copy)
                copy.flush()
                source = Path(copy.name)
            check.lines(read_tasks(source, output.has_numbered))
        check.setting("defaults", defaults_fingerprint(defaults, seed))
        check.setting("options", options)
        if output.settings["model"] and identify_model:
            try:
                check.setting("model", identify_model())
            except FileNotFoundError as error:  # a complete job needs no model, and Ray's nodes have theirs
                logger.warning("the model cannot be compared here with that of the records: %s", error)
        output.repair()
        job = stack.enter_context(closing(Job(source, output, defaults, seed, check)))
        if job.upcoming:
            run(job)
    return job.tally


def wants_more(num_lines: int, num_chars: int) -> bool:
    return num_lines <= WINDOW_LINES and num_chars <= WINDOW_CHARS
