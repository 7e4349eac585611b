"""Tensor parallelism, from rank 0: start the other ranks, send them each plan, and notice when one dies."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist

from nanovllm.config import EngineConfig
from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.ranks import Ranks
from nanovllm.runtime.build import build_runner
from nanovllm.runtime.runner import Runner
from nanovllm.step import StepPlan, StepResult

COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # for a rank that is alive but slow, as when it loads weights
GRACE_SECONDS = 0.3
# Left on, torch answers a lost rank by ending the whole process, and rank 0 is the user's.
_NCCL_SWITCHES = "ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "BLOCKING_WAIT"


class Report(NamedTuple):
    """What a worker's pipe says. It comes as a plain tuple, since the failure may be in importing torch."""

    state: Literal["ready", "failed", "died"]
    error: str = ""
    trace: str = ""


def rank_devices(first: torch.device, size: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * size
    if first.index + size > torch.cuda.device_count():
        raise ValueError(
            f"tensor_parallel_size={size} needs {size} GPUs from {first} on, "
            f"but there are {torch.cuda.device_count()} in all"
        )
    return [torch.device("cuda", first.index + rank) for rank in range(size)]


def connect(folder: str, rank: int, devices: list[torch.device]) -> Ranks:
    """Meet the other ranks through a file. The caller's default process group is left alone."""
    size, c10d = len(devices), torch._C._distributed_c10d
    store = dist.FileStore(os.path.join(folder, "store"), size)
    store.set_timeout(COLLECTIVE_TIMEOUT)
    options: Any
    if devices[rank].type == "cuda" and len(set(devices)) == size:  # NCCL cannot put two ranks on one card
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        with _environment({f"TORCH_NCCL_{name}": "0" for name in _NCCL_SWITCHES}):
            ranks = Ranks(rank, size, c10d.ProcessGroupNCCL(store, rank, size, options))
    else:
        gloo: Any = c10d.ProcessGroupGloo
        options = gloo._Options()
        options._timeout, options._devices = COLLECTIVE_TIMEOUT, [gloo.create_device("127.0.0.1")]
        ranks = Ranks(rank, size, gloo(store, rank, size, options))
    # NCCL sets itself up in its first collective. That must precede measuring memory, and any capture.
    ranks.barrier(devices[rank])
    return ranks


class Workers:
    """Owns the other ranks' processes and rank 0's runner, whose graphs must die before the communicator.

    Once anything has gone wrong the ranks are out of step for good, and every later launch says why.
    """

    runner: Runner

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, devices: list[torch.device]) -> None:
        self._folder, self._device = tempfile.mkdtemp(prefix="nanovllm-"), devices[0]
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}  # in order of rank
        self._ranks = Ranks()
        self._num_ready = 0  # workers that are about to connect; the watcher counts them
        self._stopped = threading.Event()
        self._failure = ""  # set before _stopped
        self._watcher = threading.Thread(target=self._watch, name="nanovllm-watcher", daemon=True)
        try:
            with self._stopping_on_error():
                self._start(replace(config, model=str(config.model)), checkpoint, devices)
        except RuntimeError:
            if ": ValueError: " in self._failure:  # a bad checkpoint or option, whichever rank saw it first
                raise ValueError(self._failure) from None
            raise

    def launch(self, plan: StepPlan) -> Callable[[], StepResult]:
        self._check()
        message = pickle.dumps(plan, pickle.HIGHEST_PROTOCOL)
        with self._stopping_on_error():
            for pipe in self._processes:
                pipe.send_bytes(message)
            launched = self.runner.launch(plan)

        def result() -> StepResult:
            if launched.event:
                launched.event.synchronize()  # if a worker dies, the watcher's abort ends this wait
            self._check()  # and then the step's results are garbage
            return launched.result()

        return result

    def close(self) -> None:
        try:
            if self._device.type == "cuda" and not self._stopped.is_set():
                # A step in flight still writes to the workers' memory.
                torch.cuda.default_stream(self._device).synchronize()
        finally:
            self._stop("the engine has been closed")

    def _start(self, config: EngineConfig, checkpoint: Checkpoint, devices: list[torch.device]) -> None:
        for rank in range(1, len(devices)):
            pipe, far_end = Pipe()
            with far_end:
                arguments = map(str, (far_end.fileno(), os.getpid(), self._folder))
                self._processes[pipe] = subprocess.Popen(
                    [sys.executable, "-m", "nanovllm.runtime.parallel.worker", *arguments],
                    env=_worker_environment(len(devices)),
                    stdin=subprocess.DEVNULL,
                    pass_fds=[far_end.fileno()],
                    start_new_session=True,  # so that Ctrl-C reaches rank 0 alone
                )
            with suppress(OSError):  # it has died already, as the watcher will find
                pipe.send((rank, devices, config, checkpoint))
        self._watcher.start()
        self._wait_until(lambda: self._num_ready == len(self._processes))
        connected: Future[Ranks] = Future()

        def meet() -> None:
            try:
                connected.set_result(connect(self._folder, 0, devices))
            except Exception as error:
                connected.set_exception(error)

        # Nothing can interrupt the wait for a rank that dies just now, so a thread that we can leave does it.
        threading.Thread(target=meet, name="nanovllm-connect", daemon=True).start()
        self._wait_until(connected.done)
        self._ranks = replace(connected.result(), stopped=self._stopped)
        self.runner = build_runner(config, checkpoint, self._device, self._ranks)
        self._ranks.barrier(self._device)
        self._check()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        while not (done() or self._stopped.wait(0.01)):
            pass
        self._check()

    def _check(self) -> None:
        if self._stopped.is_set():
            self._stop(self._failure)
            raise RuntimeError(self._failure)

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A broken pipe or collective is only a symptom: give the watcher time to find the cause.
            is_symptom = isinstance(error, RuntimeError | ConnectionError) and self._stopped.wait(2)
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)  # they hold the graphs
            self._stop(f"rank 0 was cut short by {error!r}, so its workers were stopped: create a new LLM")
            if is_symptom:
                raise RuntimeError(self._failure) from None
            raise

    def _watch(self) -> None:
        """Sleeps until a worker fails or is stopped. Then it frees rank 0 from whatever it is waiting in."""
        pipes = list(self._processes)
        reports: dict[Connection, Report] = {}  # of trouble
        while not reports:
            heard = _listen(wait(pipes))
            reports = {pipe: report for pipe, report in heard.items() if report.state != "ready"}
            self._num_ready += len(heard) - len(reports)
        if not self._stopped.is_set():
            # A death makes the survivors' collectives fail too, and their reports may come first.
            time.sleep(GRACE_SECONDS)
            reports |= _listen(wait([pipe for pipe in pipes if pipe not in reports], 0))
            dead = [pipe for pipe, report in reports.items() if report.state == "died"]
            culprit = (dead or list(reports))[0]
            self._fail(self._describe(culprit, reports[culprit]))
            time.sleep(GRACE_SECONDS)  # a collective that began before that must get past torch's lock
        if self._ranks.group is not None and self._device.type == "cuda":
            # This frees NCCL's kernels at once, but returns only when the graphs that hold them are gone.
            self._ranks.group.abort()

    def _describe(self, pipe: Connection, report: Report) -> str:
        name = f"tensor-parallel rank {list(self._processes).index(pipe) + 1}"
        if report.state == "failed":
            logger.debug("%s failed:\n%s", name, report.trace)
            return f"{name} failed: {report.error}"
        code = self._processes[pipe].wait()
        return f"{name} died: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"

    def _fail(self, reason: str) -> None:
        """The part of _stop() that the watcher may do too: it waits for nothing."""
        self._failure = self._failure or reason
        self._stopped.set()
        for process in self._processes.values():
            process.kill()  # workers hold nothing worth saving, and may be stuck in a collective

    def _stop(self, reason: str) -> None:
        self._fail(reason)
        vars(self).pop("runner", None)  # if there is one: the watcher's abort waits for its graphs to go
        for process in self._processes.values():
            process.wait()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(10)
        if not self._watcher.is_alive():
            self._ranks = Ranks()
            for pipe in self._processes:
                pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _listen(pipes: list[Any]) -> dict[Connection, Report]:
    reports = {}
    for pipe in pipes:
        try:
            reports[pipe] = Report(*pipe.recv())
        except (EOFError, OSError):
            reports[pipe] = Report("died")
    return reports


def _worker_environment(size: int) -> dict[str, str]:
    """Workers import what we did, however the caller found it, and share the cores."""
    root, paths = str(Path(__file__).parents[3]), [os.path.abspath(path) for path in sys.path]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(paths if root in paths else [root, *paths]),
        "PYTHONSAFEPATH": "1",
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // size, 1)),
    }


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)
