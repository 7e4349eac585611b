"""A batch job: which lines of the input still have to run, and where their records go."""

import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path

from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from nanovllm.log import logger
from nanovllm.options.engine_config import EngineConfig
from nanovllm.serving.apis.bodies import EMBEDDINGS, Defaults
from nanovllm.serving.batch.fingerprints import command_fingerprints, model_fingerprints
from nanovllm.serving.batch.input_file import Task, read_lines, read_tasks
from nanovllm.serving.batch.output_file import OutputFile, Record, failed
from nanovllm.serving.batch.resuming import ResumeCheck

# A replica (one engine) gets its lines a window at a time, and the next window when no more than one is left.
WINDOW_LINES, WINDOW_CHARS = 1024, 32 << 20


class Job:
    """Hands out the lines that have no record yet, and writes the records that come back.

    Nothing is written until the earlier records are checked.
    """

    def __init__(
        self, source: Path, output: OutputFile, config: EngineConfig, defaults: Defaults, force_resume: bool
    ) -> None:
        self.config, self._source, self._output, self._defaults = config, source, output, defaults
        self.num_answered = self.num_failed = 0
        self.num_resumed = 0  # those of both kinds that an earlier run wrote
        self._model: dict[str, str] | None = None  # the replicas' fingerprints
        self._bar: tqdm | None = None  # it waits for the model's start-up lines
        self._check = check = ResumeCheck(output, force_resume)
        if output.earlier:
            check.lines(read_tasks(source, output.has_numbered))
        check.settings(command_fingerprints(config, defaults))
        if output.settings["model"]:
            try:
                check.settings(self.local_model)
            except FileNotFoundError as error:  # a complete job needs no model, and Ray's nodes have theirs
                logger.warning("the model cannot be compared here with that of the records: %s", error)
        output.repair()
        self._tasks = self._to_run()
        self.upcoming = next(self._tasks, None)

    @cached_property
    def local_model(self) -> dict[str, str]:
        """The fingerprints of this machine's copy, which take a read of all its files."""
        return model_fingerprints(self.config)

    def use_model(self, fingerprints: dict[str, str]) -> None:
        """Each replica's model must be announced here before it gets any line."""
        self._check.settings(fingerprints)
        if self._model not in (None, fingerprints):
            raise ValueError("two replicas have different files for the model: give every node the same")
        self._model = fingerprints

    def window(self, num_replicas: int = 1) -> list[Task]:
        """The next lines that have no record yet. Empty at the end of the file."""
        if self._bar is None:
            total = sum(1 for _ in read_lines(self._source)) if self._source.is_file() else None
            done = self.num_answered + self.num_failed
            self._bar = tqdm(total=total, initial=done, desc="Batch", unit="req", dynamic_ncols=True)
        tasks, size = list[Task](), 0
        while (task := self.upcoming) and max(len(tasks) / WINDOW_LINES, size / WINDOW_CHARS) < num_replicas:
            tasks.append(task._replace(fingerprints={**task.fingerprints, **self._check.own}))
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
        self.num_failed += has_failed
        self.num_answered += not has_failed
        if self._bar is not None:
            self._bar.update()

    def _to_run(self) -> Iterator[Task]:
        for task in read_tasks(self._source, self._output.has_numbered):
            if earlier := self._output.record_of(task):
                self.num_resumed += 1
                self._count(earlier.failed)
            elif task.error:
                self.write(failed(task, task.error))
            elif task.url == EMBEDDINGS:  # nothing is sampled
                yield task
            else:
                body = self._defaults.fill(task.body)
                if (seed := self.config.seed) is not None:
                    name = f"{seed}/{task.custom_id}".encode(errors="surrogatepass")
                    body.setdefault("seed", xxh3_64_intdigest(name))
                yield task._replace(body=body)


@contextmanager
def open_job(
    source: Path, target: Path, config: EngineConfig, defaults: Defaults, force_resume: bool = False
) -> Iterator[Job]:
    if not source.exists() or source.is_dir():
        raise FileNotFoundError(f"the input {source} is not a file")
    if source.is_file() and target.exists() and target.samefile(source):
        raise ValueError(f"the output must not be the input, {source}")
    with ExitStack() as stack:
        output = stack.enter_context(closing(OutputFile(target)))
        if output.earlier and not source.is_file():  # resuming reads it twice, and a pipe can be read once
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            shutil.copyfileobj(stack.enter_context(source.open("rb")), copy)
            copy.flush()
            source = Path(copy.name)
        yield stack.enter_context(closing(Job(source, output, config, defaults, force_resume)))


def wants_more(unfinished: Collection[Task]) -> bool:
    return len(unfinished) <= WINDOW_LINES and sum(task.size for task in unfinished) <= WINDOW_CHARS
