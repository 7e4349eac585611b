"""Tensor parallelism, from rank 0: start the other ranks, send them each call, and notice when one dies."""

import ctypes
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

from nanovllm.log import logger
from nanovllm.models.loading.checkpoint import Checkpoint
from nanovllm.models.ranks import Ranks
from nanovllm.options.engine_config import EngineConfig
from nanovllm.runtime.control.control import Control
from nanovllm.runtime.runner import Launched
from nanovllm.step import StepResult

COLLECTIVE_TIMEOUT = timedelta(minutes=30)  # for a rank that is alive but slow, as when it loads weights
GRACE_SECONDS = 0.3  # after a failure, how long the watcher waits for its effects on the other ranks
CLOSE_SECONDS = 5  # for a step in flight, when the engine is closed
CONNECT_HINT_SECONDS = 60  # connecting takes a few seconds. After this long, the log suggests a cause
# We turn these off. With them, torch ends the process when a rank is lost, and rank 0 is the user's process.
_NCCL_SWITCHES = (
    "ASYNC_ERROR_HANDLING", "ENABLE_MONITORING", "DUMP_ON_TIMEOUT", "BLOCKING_WAIT", "RETHROW_CUDA_ERRORS",
)  # fmt: skip
_P2P_HINT = (
    "the ranks are still connecting. Where GPUs cannot reach each other's memory, as in many virtual "
    "machines, NCCL waits for ever: press Ctrl-C, and start again with NCCL_P2P_DISABLE=1"
)


class Report(NamedTuple):
    """A message from a worker. It is sent as a plain tuple, because importing this module may have failed."""

    state: Literal["ready", "failed", "died"]
    error: str = ""
    trace: str = ""
    is_value_error: bool = False  # the cause is a bad checkpoint or option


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
    """Connect to the other ranks through a file. The caller's default process group is left alone.

    NCCL sets itself up in its first collective. So call `barrier` next, before measuring memory or capturing.
    """
    size, c10d = len(devices), torch._C._distributed_c10d
    store = dist.FileStore(os.path.join(folder, "store"), size)
    store.set_timeout(COLLECTIVE_TIMEOUT)
    options: Any
    if devices[rank].type == "cuda" and len(set(devices)) == size:  # NCCL cannot put two ranks on one card
        options = c10d.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        arguments: list[Any] = [store, rank, size, options]
        if c10d.ProcessGroupNCCL is getattr(c10d, "ProcessGroupNCCL2", None):  # as in torch 2.16
            # This one must be told its device. It would also connect at once, before anyone could abort it.
            options.lazy_init = True
            arguments.append(devices[rank])
        with _environment({f"TORCH_NCCL_{name}": "0" for name in _NCCL_SWITCHES}):
            return Ranks(rank, size, c10d.ProcessGroupNCCL(*arguments))
    gloo: Any = c10d.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = COLLECTIVE_TIMEOUT, [gloo.create_device("127.0.0.1")]
    return Ranks(rank, size, gloo(store, rank, size, options))


class Workers:
    """Owns the other ranks' processes, and rank 0's Control.

    That is here because its CUDA graphs must be freed before NCCL's communicator is.
    After any failure the ranks may have run different collectives, so every later call raises that failure.
    """

    control: Control

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, devices: list[torch.device]) -> None:
        self._folder, self._device = tempfile.mkdtemp(prefix="nanovllm-"), devices[0]
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}  # in order of rank
        self._ranks = Ranks()
        self._pid = os.getpid()
        self._num_ready = 0  # workers that are about to connect; the watcher counts them
        self._stopped = threading.Event()
        self._failure = ""  # set before _stopped
        self._failure_is_value_error = False
        self._watcher = threading.Thread(target=self._watch, name="nanovllm-watcher", daemon=True)
        try:
            with self._stopping_on_error():
                self._start(replace(config, model=str(config.model), adapter=None), checkpoint, devices)
        except RuntimeError:
            if self._failure_is_value_error:  # raise the same type whichever rank saw the problem first
                raise ValueError(self._failure) from None
            raise

    def call(self, method: str, *args: Any) -> Any:
        """Call a method of Control on every rank. Returns rank 0's result, and does not wait for the rest."""
        self.check()
        message = pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)
        with self._stopping_on_error():
            for pipe in self._processes:
                pipe.send_bytes(message)
            return getattr(self.control, method)(*args)

    def result(self, launched: Launched) -> StepResult:
        self.check()
        with self._stopping_on_error():
            if launched.event:
                self._ranks.wait_for(launched.event)
        self.check()  # after an abort, the step's results are invalid
        return launched.result()

    def close(self) -> None:
        if os.getpid() != self._pid:
            # The workers are the parent's. And freeing the group would wait for threads that a fork lacks.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        try:
            if self._device.type == "cuda" and not self._stopped.is_set():
                # A step in flight still writes to the workers' memory.
                self._ranks.wait_for(torch.cuda.default_stream(self._device), CLOSE_SECONDS)
        finally:
            self._stop("the engine has been closed")

    def check(self) -> None:
        self.check_process()
        if self._stopped.is_set():
            self._stop(self._failure)
            raise RuntimeError(self._failure)

    def check_process(self) -> None:
        """A forked child shares the pipes and sockets, so its calls would be mixed with the parent's."""
        if os.getpid() != self._pid:
            raise RuntimeError(
                "a tensor-parallel LLM works only in the process that created it, and this is a fork of that "
                "process: use threads, or create the LLM in the child"
            )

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
        connected: Future[None] = Future()

        def meet() -> None:
            try:
                with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                    # The watcher must know the group before the first collective, or it could not abort that.
                    self._ranks = replace(connect(self._folder, 0, devices), stopped=self._stopped)
                    self._ranks.barrier(self._device)
                connected.set_result(None)
            except Exception as error:
                connected.set_exception(error)

        # If a rank dies now, connect() blocks and cannot be interrupted. So it runs in its own thread.
        threading.Thread(target=meet, name="nanovllm-connect", daemon=True).start()
        hint_time = time.monotonic() + CONNECT_HINT_SECONDS
        self._wait_until(lambda: connected.done() or time.monotonic() > hint_time)
        if not connected.done() and self._device.type == "cuda":
            logger.warning(_P2P_HINT)
        self._wait_until(connected.done)
        connected.result()
        self.control = Control(config, checkpoint, self._device, self._ranks)
        self._ranks.barrier(self._device)
        self.check()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        while not (done() or self._stopped.wait(0.01)):
            pass
        self.check()

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # A broken pipe or collective usually means that a worker failed. Let the watcher find which.
            is_symptom = isinstance(error, RuntimeError | ConnectionError) and self._stopped.wait(2)
            for cause in filter(None, (error, error.__context__)):
                traceback.clear_frames(cause.__traceback__)  # they hold the graphs
            self._stop(f"rank 0 was cut short by {error!r}, so its workers were stopped: create a new LLM")
            if is_symptom:
                raise RuntimeError(self._failure) from None
            raise

    def _watch(self) -> None:
        """The watcher thread. When a worker fails or is stopped, it aborts rank 0's pending collectives."""
        pipes = list(self._processes)
        reports: dict[Connection, Report] = {}  # those that say "failed" or "died"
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
            self._failure_is_value_error = reports[culprit].is_value_error
            self.fail(self._describe(culprit, reports[culprit]))
            time.sleep(GRACE_SECONDS)  # let a collective that has just begun release torch's lock
        if self._ranks.group is not None and self._device.type == "cuda":
            # This ends NCCL's kernels at once, but returns only when the graphs that use them are freed.
            self._ranks.group.abort()

    def _describe(self, pipe: Connection, report: Report) -> str:
        name = f"tensor-parallel rank {list(self._processes).index(pipe) + 1}"
        if report.state == "failed":
            logger.debug("%s failed:\n%s", name, report.trace)
            return f"{name} failed: {report.error}"
        code = self._processes[pipe].wait()
        return f"{name} died: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"

    def fail(self, reason: str) -> None:
        """The part of _stop() that any thread may do: it waits for nothing.

        It leaves no process and no file, since the program may exit before the rest of _stop() has run.
        """
        self._failure = self._failure or reason
        self._stopped.set()
        for process in self._processes.values():
            process.kill()  # workers hold nothing worth saving, and may be stuck in a collective
        shutil.rmtree(self._folder, ignore_errors=True)

    def _stop(self, reason: str) -> None:
        self.fail(reason)
        vars(self).pop("control", None)  # if there is one: the watcher's abort waits for its graphs to go
        for process in self._processes.values():
            process.wait()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(10)
        if not self._watcher.is_alive():
            self._ranks = Ranks()
            for pipe in self._processes:
                pipe.close()
        shutil.rmtree(self._folder, ignore_errors=True)  # a worker may have written there as it was killed


def _listen(pipes: list[Any]) -> dict[Connection, Report]:
    reports = {}
    for pipe in pipes:
        try:
            reports[pipe] = Report(*pipe.recv())
        except (EOFError, OSError):
            reports[pipe] = Report("died")
    return reports


def _worker_environment(size: int) -> dict[str, str]:
    """Workers get our sys.path, so that they import the same code, and an equal share of the cores."""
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
